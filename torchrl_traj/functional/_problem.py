"""Checking an estimator's operands, and finding the shape and dtype of its results."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torchrl_traj._checks import unit
from torchrl_traj.kernels import NAMES, Operand, Problem, check_values

# By kind, the positions in NAMES of the tensors that must be given.
_REQUIRED = ((0, 3, 4), (0, 1, 2, 3, 4), *[(0, 1, 2, 3, 4, 5)] * 3)


def pose(kind: int, operands: Sequence[Operand], time_dim: int) -> Problem:
    """Checks all that does not depend on the operands' values."""
    tensors = [*operands[:7], *[x if isinstance(x, Tensor) else None for x in operands[7:]]]
    shape, same_rank = broadcast(NAMES, tensors, _REQUIRED[kind])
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
    return Problem(kind, time_dim % rank, shape, result_dtype(operands[:3]))


def result_dtype(operands: Sequence[Operand]) -> torch.dtype:
    double = [x for x in operands if isinstance(x, Tensor) and x.dtype is torch.float64]
    return torch.float64 if double else torch.float32


def checked_factor(name: str, factor: Operand) -> float | Tensor:
    """``gamma`` or ``lmbda``, as a float or a tensor in [0, 1]."""
    if not isinstance(factor, Tensor):
        return unit(name, factor)
    if not factor.numel() or torch.compiler.is_compiling():  # Looking would break the graph.
        return factor
    if factor.is_cpu and factor.ndim == 0 and not factor.requires_grad:
        return unit(name, factor)
    check_values(torch.stack(torch.aminmax(factor.detach())), partial(_check_extremes, name))
    return factor


def _check_extremes(name: str, extremes: Tensor) -> None:
    for extreme in extremes.tolist():
        unit(name, extreme)


def broadcast(
    names: Sequence[str], tensors: Sequence[Operand], required: Sequence[int]
) -> tuple[tuple[int, ...], bool]:
    """The shape of the tensors, lined up from the left, and whether their ranks agree."""
    given: list[tuple[str, Tensor]] = []
    for position, (name, tensor) in enumerate(zip(names, tensors)):
        if isinstance(tensor, Tensor):
            given.append((name, tensor))
            if tensor.device != given[0][1].device:
                raise ValueError(
                    f"{name} is on {tensor.device}, but {names[0]} is on {given[0][1].device}. "
                    "Move all inputs to one device."
                )
        elif tensor is not None or position in required:
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")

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
    return tuple(sizes), all(tensor.ndim in (0, rank) for _, tensor in given)
