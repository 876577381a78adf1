"""Plain PyTorch: the reference for the other back ends, and the fallback on any device."""

from torchrl_traj.kernels.plain._scan import ratio, solve

__all__ = ["ratio", "solve"]
