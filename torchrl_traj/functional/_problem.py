"""Checked operands of the recurrence ``x = b + a * <x>``, which every estimator solves.

With ``delta = r + gamma * V' - V``, ``w = min(rho, rho_max)`` and ``c = min(rho, c_max)``:

* RETURNS: ``a = gamma * w``, ``b = V + w * (r + gamma * (0 if linked else V') - V)``; gives x.
* GAE: ``a = gamma * lmbda``, ``b = delta``; gives x and V + x.
* VTRACE: ``a = gamma * lmbda * c``, ``b = w * delta``; gives ``w * (ahead - V)`` and V + x.
* RETRACE: V-trace's recurrence, with q for V and both caps 1; gives ``ahead``.

Here ``ahead = r + gamma * V' + gamma * lmbda * <x>``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_traj._checks import unit

RETURNS, GAE, VTRACE, RETRACE = range(4)
RESULTS = (1, 2, 2, 1)

NAMES = ("reward", "value", "next_value", "done", "terminated", "rho", "mask", "gamma", "lmbda")
FLAGS = (3, 4, 6)
_REQUIRED = ((0, 3, 4), (0, 1, 2, 3, 4), (0, 1, 2, 3, 4, 5), (0, 1, 2, 3, 4, 5))


class Problem(NamedTuple):
    """One call of an estimator. Its tensors have the rank of ``shape`` and broadcast to it."""

    kind: int
    operands: list[Any]  # in the order of NAMES: tensors, None, or floats for gamma and lmbda
    rho_max: float
    c_max: float
    time_dim: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def pose(
    kind: int, operands: list[Any], time_dim: int, rho_max: float = 1.0, c_max: float = 1.0
) -> Problem:
    """Checks an estimator's arguments and brings them to one rank."""
    gamma = _factor("gamma", operands[7])
    lmbda = None if kind == RETURNS else _factor("lmbda", operands[8])
    operands[7] = gamma if isinstance(gamma, Tensor) else None
    operands[8] = lmbda if isinstance(lmbda, Tensor) else None
    operands, shape, same_rank = align(NAMES, operands, _REQUIRED[kind])
    if operands[7] is None:
        operands[7] = gamma
    if operands[8] is None:
        operands[8] = lmbda

    rank = len(shape)
    if not isinstance(time_dim, int):
        raise TypeError(f"time_dim must be an integer, got {time_dim!r}.")
    if not -rank <= time_dim < rank:
        raise ValueError(f"time_dim={time_dim} is no axis of inputs shaped {list(shape)}.")
    if time_dim < 0 and not same_rank:
        raise ValueError(
            f"time_dim={time_dim} is ambiguous, because the inputs differ in rank. "
            "Count it from the left: time_dim=1 for [B, T, ...]."
        )
    dtype = torch.float32
    for operand in operands[:3]:
        if operand is not None and operand.dtype is torch.float64:
            dtype = torch.float64
    return Problem(kind, operands, rho_max, c_max, time_dim % rank, shape, dtype)


def _factor(name: str, factor: Any) -> float | Tensor:
    if not isinstance(factor, Tensor):
        return unit(name, factor)
    # Looking at the values would stall a GPU, and break a compiled graph.
    if factor.is_cpu and factor.numel() and not torch.compiler.is_compiling():
        for extreme in torch.aminmax(factor.detach()):
            unit(name, extreme.item())
        if factor.ndim == 0 and not factor.requires_grad:
            return float(factor)
    return factor


def align(
    names: Sequence[str], tensors: list[Any], required: Sequence[int]
) -> tuple[list[Any], tuple[int, ...], bool]:
    """Gives tensors trailing axes up to one rank.

    Returns:
        The tensors, their broadcast shape, and whether their ranks agreed (scalars aside).
    """
    first, uniform = tensors[0], True
    if not isinstance(first, Tensor):
        raise TypeError(f"{names[0]} must be a tensor, got {type(first).__name__}.")
    shape, device = first.shape, first.device
    for position, tensor in enumerate(tensors):
        if tensor is None and position not in required:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{names[position]} must be a tensor, got {type(tensor).__name__}.")
        if tensor.device != device:
            raise ValueError(
                f"{names[position]} is on {tensor.device}, but {names[0]} is on {device}. "
                "Move all inputs to one device."
            )
        if tensor.shape != shape:
            uniform = False
    if uniform:
        return tensors, shape, True

    given = [(name, tensor) for name, tensor in zip(names, tensors) if tensor is not None]
    rank = max([tensor.ndim for _, tensor in given])
    sizes = [1] * rank
    for name, tensor in given:
        for axis, size in enumerate(tensor.shape):
            if size != 1 and sizes[axis] != 1 and size != sizes[axis]:
                shapes = ", ".join(f"{n} {list(t.shape)}" for n, t in given)
                raise ValueError(
                    f"{name} does not broadcast with the other inputs on axis {axis}: {shapes}. "
                    "Axes line up from the left, and must be equal or 1."
                )
            if size != 1:
                sizes[axis] = size
    same_rank = all(tensor.ndim in (0, rank) for _, tensor in given)
    padded = [
        t if t is None or t.ndim == rank else t[(...,) + (None,) * (rank - t.ndim)] for t in tensors
    ]
    return padded, tuple(sizes), same_rank
