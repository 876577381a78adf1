"""``TrajectoryBuffer``, and the functions that work on a whole buffer."""

from torchrl_traj.buffer._buffer import TrajectoryBuffer
from torchrl_traj.buffer._refresh import refresh
from torchrl_traj.buffer._view import trajectories

__all__ = ["TrajectoryBuffer", "refresh", "trajectories"]
