"""Looking at a rollout, a buffer or a recorder."""

from torchrl_traj.inspection._describe import describe
from torchrl_traj.inspection._plot import plot
