"""The inner loops, written once for each back end: Numba, Triton and plain PyTorch. Internal."""

from torchrl_traj.kernels._backends import backend_setting, on_backend
from torchrl_traj.kernels._recurrence import (
    GAE,
    NAMES,
    RESULTS,
    RETRACE,
    RETURNS,
    VTRACE,
    Operand,
    Problem,
    Ratio,
    Solver,
    with_rank,
)

__all__ = [
    "GAE",
    "NAMES",
    "RESULTS",
    "RETRACE",
    "RETURNS",
    "VTRACE",
    "Operand",
    "Problem",
    "Ratio",
    "Solver",
    "backend_setting",
    "on_backend",
    "with_rank",
]
