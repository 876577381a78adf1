"""TorchRL transforms over the estimators: TensorDict keys in, ``functional`` out."""

from torchrl_traj.transforms._base import (
    Entries,
    ScoreTransform,
    fields_read,
    fields_written,
    parts_of,
)
from torchrl_traj.transforms._estimators import (
    AlongTime,
    GAETransform,
    ReturnsTransform,
    VTraceTransform,
    boundaries,
)
from torchrl_traj.transforms._rho import RhoTransform
from torchrl_traj.transforms._standardize import StandardizeTransform, standardized
