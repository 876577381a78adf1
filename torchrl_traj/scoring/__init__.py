"""``refresh``: scoring stored steps with the current model."""

from torchrl_traj.scoring._refresh import refresh
