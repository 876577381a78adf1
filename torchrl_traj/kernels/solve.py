"""From an estimator's operands to a back end's scan: checks and a plan, once for each signature."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from torchrl_traj import compat
from torchrl_traj.checks import nonnegative, unit
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import (
    backend_setting,
    bare_values,
    check_values,
    hard_flag,
    is_differentiated,
    is_transformed,
    on_backend,
)
from torchrl_traj.kernels.recurrence import (
    FLAGS,
    NAMES,
    RESULTS,
    RETURNS,
    Cap,
    Operand,
    Problem,
    Solver,
    with_rank,
)

Given = TypeVar("Given")

# Checking an estimator's operands, and finding the shape and dtype of its results.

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


def checked_factor(name: str, factor: Operand, reward: Operand) -> float | Tensor:
    """``gamma`` or ``lmbda``, as a float or a tensor in [0, 1].

    As in PyTorch, a tensor of one number may be on the CPU wherever the ``reward`` is.
    """
    factor = _from_numpy(factor)
    if not isinstance(factor, Tensor):
        return unit(name, factor)
    if not torch.compiler.is_compiling():  # Looking at its values would break the graph.
        if factor.is_cpu and factor.ndim == 0 and not is_differentiated(factor):
            return unit(name, factor)
        if (values := bare_values(factor)).numel():
            check_values(torch.stack(torch.aminmax(values)), partial(_check_extremes, name))
    return factor.to(reward.device) if factor.ndim == 0 and isinstance(reward, Tensor) else factor


def checked_cap(name: str, cap: Cap) -> Cap:
    """A limit of 0 or more on a ratio. A tensor stays one where a float would lose its history."""
    cap = _from_numpy(cap)
    if not isinstance(cap, Tensor) or cap.numel() != 1:
        return nonnegative(name, cap)
    if not torch.compiler.is_compiling():
        if not is_differentiated(cap):
            return nonnegative(name, cap)
        check_values(bare_values(cap).min(), partial(_check_cap, name))
    return cap.reshape(())


def _from_numpy(number: Given) -> Given | Tensor:
    """The compiler shows a NumPy number as an array, whose value it does not know."""
    is_array = torch.compiler.is_compiling() and isinstance(number, np.ndarray)
    return torch.as_tensor(number) if is_array else number


def _check_cap(name: str, least: Tensor) -> None:
    nonnegative(name, least.tolist())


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


# Checks and plans once for each signature of a call, and hides the kernels from torch.compile.

Signature = tuple[object, ...]

_MOST_PLANS = 512  # Episodes of ever new lengths must not fill the memory with plans.
_solvers: dict[Signature, Solver] = {}


def solve(
    kind: int, operands: list[Operand], time_dim: int, rho_max: Cap = 1.0, c_max: Cap = 1.0
) -> Sequence[Tensor]:
    """The results of an estimator. ``operands`` are in the order of ``NAMES``."""
    reward, *_, gamma, lmbda = operands
    if type(gamma) is not float or not 0.0 <= gamma <= 1.0:
        operands[7] = checked_factor("gamma", gamma, reward)
    if kind != RETURNS and (type(lmbda) is not float or not 0.0 <= lmbda <= 1.0):
        operands[8] = checked_factor("lmbda", lmbda, reward)
    if torch.compiler.is_compiling():
        return _traced(kind, operands, time_dim, rho_max, c_max)
    needed = _needed(kind, operands)
    for at in FLAGS:
        if getattr(operands[at], "dtype", torch.bool) is not torch.bool:
            hard_flag(NAMES[at], operands[at])
    if not (isinstance(rho_max, float) and isinstance(c_max, float)):
        return plain.solve(pose(kind, operands, time_dim), needed, rho_max, c_max)
    signature = _signature(operands, kind, time_dim, type(time_dim))
    if (solver := _solvers.get(signature)) is not None:
        return solver(needed, rho_max, c_max)
    problem = pose(kind, operands, time_dim)
    if not signature or 0 in problem.shape or _is_subclass(operands):
        return plain.solve(problem, needed, rho_max, c_max)

    def first_call(backend: ModuleType) -> Sequence[Tensor]:
        """The solver is kept once it has worked."""
        solver = backend.solver(problem, needed)
        results = solver(needed, rho_max, c_max)
        if len(_solvers) >= _MOST_PLANS:
            _solvers.clear()
        _solvers[signature] = solver
        return results

    assert isinstance(operands[0], Tensor)
    return on_backend(operands[0].device, "scan", first_call)


def ratio(target: Tensor, behavior: Tensor, limit: Cap) -> Tensor:
    """``exp(clamp(target - behavior, ±limit))``."""
    operands = [target, behavior]
    shape, _ = broadcast(("log_prob", "behavior_log_prob"), operands, required=(0, 1))
    target, behavior = [with_rank(x, len(shape)).to(result_dtype(operands)) for x in operands]
    limit = limit.to(target) if isinstance(limit, Tensor) else as_traced(limit, target)
    return (target - behavior).clamp(-limit, limit).exp_()  # type: ignore[arg-type]


def _needed(kind: int, operands: list[Operand]) -> list[Operand]:
    """Without rho, the value cancels out of the returns."""
    if kind == RETURNS and operands[5] is None:
        return [operands[0], None, *operands[2:]]
    return operands


def _signature(operands: Sequence[Operand], *settings: object) -> Signature:
    """All that checks and plans depend on. Empty if PyTorch must see each operation."""
    if is_transformed():
        return ()
    parts = [backend_setting(), *settings]
    for x in operands:
        parts.append(type(x))
        if isinstance(x, Tensor):
            if (x.requires_grad and torch.is_grad_enabled()) or compat.is_zero_tensor(x):
                return ()
            parts += x.shape, x.stride(), x.dtype, x.device, x.is_neg()
    return tuple(parts)


def _is_subclass(operands: Sequence[Operand]) -> bool:
    """Whether an operand has operations of its own, so that a kernel cannot read its memory."""
    hooks = [type(x).__torch_dispatch__ for x in operands if isinstance(x, Tensor)]
    return any(hook is not Tensor.__torch_dispatch__ for hook in hooks)


def _traced(
    kind: int, operands: list[Operand], time_dim: int, rho_max: Cap, c_max: Cap
) -> Sequence[Tensor]:
    """Under ``torch.compile``: one opaque operation, unless PyTorch must see inside it.

    That operation has no rules for derivatives or ``vmap``, so plain PyTorch serves those.
    """
    problem, reward = pose(kind, operands, time_dim), operands[0]
    assert isinstance(reward, Tensor)
    like = reward.new_ones((), dtype=problem.dtype)
    operands = [as_traced(x, like) for x in operands]
    rho_max, c_max = as_traced(rho_max, like), as_traced(c_max, like)
    tensors = [x if isinstance(x, Tensor) else None for x in operands]
    is_followed = any([x is not None and is_differentiated(x) for x in tensors])
    if is_followed or isinstance(rho_max, Tensor) or isinstance(c_max, Tensor):
        return plain.solve(problem, _needed(kind, operands), rho_max, c_max)
    gamma, lmbda = [x if isinstance(x, float) else None for x in operands[7:]]
    return _scan(tensors, gamma, lmbda, kind, rho_max, c_max, *problem[1:])


def as_traced(x: Given, like: Tensor) -> Given | Tensor:
    """Turns a float that varies between compiled calls into a tensor of the kind of ``like``.

    The compiler takes such a float as an input of a product. Given to most other operations, each
    of its values would be compiled anew.
    """
    if torch.compiler.is_compiling() and isinstance(x, float) and not has_static_value(x):
        return torch.ones((), dtype=like.dtype, device=like.device) * x
    return x


@torch.library.custom_op("torchrl_traj::scan", mutates_args=())
def _scan(
    tensors: list[Tensor | None],
    gamma: float | None,
    lmbda: float | None,
    kind: int,
    rho_max: float,
    c_max: float,
    time_dim: int,
    shape: list[int],
    dtype: torch.dtype,
) -> list[Tensor]:
    factors = [number if t is None else t for t, number in zip(tensors[7:], (gamma, lmbda))]
    results = solve(kind, [*tensors[:7], *factors], time_dim, rho_max, c_max)
    return [result.contiguous() for result in results]


@_scan.register_fake
def _scan_shapes(tensors: list[Tensor], *settings: object) -> list[Tensor]:
    _, _, kind, *_, shape, dtype = settings
    return [tensors[0].new_empty(shape, dtype=dtype) for _ in range(RESULTS[kind])]  # type: ignore[call-overload]
