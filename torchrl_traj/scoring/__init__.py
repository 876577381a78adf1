"""``refresh``: scoring stored steps with the current model."""

from torchrl_traj.scoring._model import device_of
from torchrl_traj.scoring._recurrent import within
from torchrl_traj.scoring._refresh import refresh, rollout_scores
