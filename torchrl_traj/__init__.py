"""Exact, fast trajectories for TorchRL replay buffers.

The names below, ``torchrl_traj.functional`` and ``torchrl_traj.gym`` are the public API.
"""

from torchrl_traj import functional
from torchrl_traj.advantages import GAE, VTrace
from torchrl_traj.buffer import MixedBuffer, TrajectoryBuffer, episodes, trajectories
from torchrl_traj.checkpoint import migrations
from torchrl_traj.goals import Goal
from torchrl_traj.inspection import describe, episode_table, plot, statistics
from torchrl_traj.recording import Recorder
from torchrl_traj.samplers import (
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    Steps,
    StepSampler,
    TopKAdvantageSampler,
    TrajectorySampler,
    TrajectorySliceSampler,
)
from torchrl_traj.schema import Keys
from torchrl_traj.scoring import refresh
from torchrl_traj.transforms import (
    GAETransform,
    ReturnsTransform,
    RhoTransform,
    StandardizeTransform,
    VTraceTransform,
)
from torchrl_traj.windows import FutureWindows, HistoryWindows, NStep, Window

migrations.serve_released_names()

__all__ = [
    "FutureWindows",
    "GAE",
    "GAETransform",
    "Goal",
    "HistoryWindows",
    "Keys",
    "MixedBuffer",
    "NStep",
    "PrioritizedStepSampler",
    "PrioritizedTrajectorySliceSampler",
    "Recorder",
    "ReturnsTransform",
    "RhoTransform",
    "StandardizeTransform",
    "StepSampler",
    "Steps",
    "TopKAdvantageSampler",
    "TrajectoryBuffer",
    "TrajectorySampler",
    "TrajectorySliceSampler",
    "VTrace",
    "VTraceTransform",
    "Window",
    "describe",
    "episode_table",
    "episodes",
    "functional",
    "plot",
    "refresh",
    "statistics",
    "trajectories",
]
