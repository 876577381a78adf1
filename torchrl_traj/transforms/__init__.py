"""TorchRL transforms over the estimators: TensorDict keys in, ``functional`` out."""

from torchrl_traj.transforms._estimators import GAETransform, ReturnsTransform, VTraceTransform
from torchrl_traj.transforms._rho import RhoTransform

__all__ = ["GAETransform", "ReturnsTransform", "RhoTransform", "VTraceTransform"]
