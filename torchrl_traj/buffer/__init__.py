"""``TrajectoryBuffer``, and the functions that work on a whole buffer."""

from torchrl_traj.buffer._buffer import TrajectoryBuffer
from torchrl_traj.buffer._mixed import MixedBuffer
from torchrl_traj.buffer._trajectories import episodes, trajectories
