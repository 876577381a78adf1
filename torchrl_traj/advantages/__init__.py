"""``GAE`` and ``VTrace``: TorchRL's classes, over our scoring, rule and kernels."""

from torchrl_traj.advantages._gae import GAE
from torchrl_traj.advantages._vtrace import VTrace
