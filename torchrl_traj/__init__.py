"""Exact, fast trajectories for TorchRL replay buffers.

The names below, and those of ``functional``, ``read`` and ``gym``, are the public API.
"""

from torchrl_traj import functional, migrations, read
from torchrl_traj.advantages import GAE, VTrace
from torchrl_traj.buffer.buffer import TrajectoryBuffer
from torchrl_traj.buffer.contents import episodes, trajectories
from torchrl_traj.datasets.episode_table import episode_table
from torchrl_traj.datasets.statistics import statistics
from torchrl_traj.goals.goal import Goal
from torchrl_traj.groups import GroupAdvantageTransform
from torchrl_traj.inspection.describe import describe
from torchrl_traj.inspection.plot import plot
from torchrl_traj.keys import Keys
from torchrl_traj.mixing.mix import MixedBuffer
from torchrl_traj.recorder import Recorder
from torchrl_traj.samplers.custom import Steps, TrajectorySampler
from torchrl_traj.samplers.prioritized import (
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
)
from torchrl_traj.samplers.slices import TrajectorySliceSampler
from torchrl_traj.samplers.steps import StepSampler
from torchrl_traj.samplers.topk import TopKAdvantageSampler
from torchrl_traj.scoring.refresh import refresh
from torchrl_traj.transforms import (
    GAETransform,
    ReturnsTransform,
    RhoTransform,
    StandardizeTransform,
    VTraceTransform,
)
from torchrl_traj.windows.ahead import FutureWindows, NStep
from torchrl_traj.windows.history import HistoryWindows, Window

__version__ = "0.3.0"

__all__ = [
    "FutureWindows",
    "GAE",
    "GAETransform",
    "Goal",
    "GroupAdvantageTransform",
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
    "read",
    "refresh",
    "statistics",
    "trajectories",
]

migrations.serve_released_names()
migrations.save_under(__name__, __all__)
