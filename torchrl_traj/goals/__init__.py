"""Goals that are drawn with each batch, and the rewards and ends that follow from them."""

from torchrl_traj.goals._goal import Goal, targets_of
from torchrl_traj.goals._relabel import relabeller_of
