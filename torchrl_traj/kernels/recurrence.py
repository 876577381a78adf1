"""The recurrence ``x = b + a * <x>`` that every estimator solves, and its operands' layout.

``<x>`` is x at the next step if the two steps are linked, which means that no episode boundary or
padding separates them. Otherwise it is 0. V is the value, and V' the next value. With
``delta = r + gamma * V' - V``, ``w = min(rho, rho_max)`` and ``c = min(rho, c_max)``, the *kinds*
of estimator are:

* RETURNS: ``a = gamma * w``, ``b = V + w * (r + gamma * (0 if linked else V') - V)``; gives x.
* GAE: ``a = gamma * lmbda``, ``b = delta``; gives x and V + x.
* VTRACE: ``a = gamma * lmbda * c``, ``b = w * delta``; gives ``w * (ahead - V)`` and V + x.
* UNWEIGHTED: V-trace's recurrence; gives ``ahead - V`` and V + x.
* RETRACE: V-trace's recurrence, with q for V and both caps 1; gives ``ahead``.

Here ``ahead = r + gamma * V' + gamma * lmbda * <x>``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

RETURNS, GAE, VTRACE, RETRACE, UNWEIGHTED = range(5)
RESULTS = (1, 2, 2, 1, 2)  # How many results each kind gives.

NAMES = ("reward", "value", "next_value", "done", "terminated", "rho", "mask", "gamma", "lmbda")
FLAGS = (3, 4, 6)  # The positions in NAMES of done, terminated and mask.

Operand = Tensor | float | None
Cap = Tensor | float  # An upper limit on rho. Only plain PyTorch takes a tensor, of shape [].
# A solver takes the operands in the order of NAMES, then rho_max and c_max.
Solver = Callable[[Sequence[Operand], float, float], Sequence[Tensor]]


class Problem(NamedTuple):
    """An estimator's kind and time axis, and the shape and dtype of its results.

    The operands broadcast to ``shape``.
    """

    kind: int
    time_dim: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Returns ``tensor`` with trailing axes of size 1 added, until it has ``rank`` axes."""
    for _ in range(rank - tensor.ndim):
        tensor = tensor.unsqueeze(-1)
    return tensor


class Dense:
    """One memory layout without gaps for all operands, with the axes in the order of ``example``.

    Kernels see it as ``[outer, steps, inner]``, where ``steps`` is the time axis. An operand with
    another layout is copied into this one.
    """

    def __init__(self, example: Tensor, shape: Sequence[int], time_dim: int = 0) -> None:
        self.shape, self.device = tuple(shape), example.device
        order = list(range(len(shape)))
        if example.numel() == math.prod(shape) and not example.is_contiguous():
            strides = with_rank(example, len(shape)).stride()
            order.sort(key=lambda axis: -strides[axis])
        sizes = [shape[axis] for axis in order]
        self.strides = tuple(math.prod(sizes[order.index(a) + 1 :]) for a in range(len(shape)))
        self.size = math.prod(shape)
        self.steps, self.inner = (shape[time_dim], self.strides[time_dim]) if shape else (1, 1)
        self.outer = self.size // (self.steps * self.inner)

    def holds(self, x: Tensor) -> bool:
        """Returns whether ``x`` has this layout already, so that a kernel can read it in place."""
        axes = zip(x.shape, x.stride(), self.strides)
        alike = all(size == 1 or found == wanted for size, found, wanted in axes)
        return alike and x.numel() == self.size and not x.is_neg()

    def empty(self, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device=self.device)

    def copy(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.empty(dtype).copy_(with_rank(x.detach(), len(self.shape)))
