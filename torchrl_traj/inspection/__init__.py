"""Looking at a rollout, a buffer or a recorder."""

from torchrl_traj.inspection._describe import describe
from torchrl_traj.inspection._episodes import episode_table
from torchrl_traj.inspection._plot import plot
from torchrl_traj.inspection._statistics import statistics
