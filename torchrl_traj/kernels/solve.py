"""Checks an estimator's operands, and hands them to a back end's scan.

``recurrence.py`` gives the equations. A call's *signature* is the shapes, strides, dtypes and
devices of its operands, with its settings. Shapes are checked and a solver is built once for each
signature. Under ``torch.compile``, the scan is one custom operation, which hides the kernels from
the compiler.
"""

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
from torchrl_traj.checks import nonnegative, zero_to_one
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import (
    backend_setting,
    bare_values,
    check_values,
    is_differentiated,
    is_transformed,
    on_backend,
    require_binary,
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


# For each kind of estimator, the positions in NAMES of the tensors that must be given.
_REQUIRED = ((0, 3, 4), (0, 1, 2, 3, 4), *[(0, 1, 2, 3, 4, 5)] * 3)


def pose(kind: int, operands: Sequence[Operand], time_dim: int) -> Problem:
    """Checks the operands' types, shapes and devices, and returns their ``Problem``."""
    tensors = [*operands[:7], *[x if isinstance(x, Tensor) else None for x in operands[7:]]]
    shape, same_rank = broadcast(NAMES, tensors, _REQUIRED[kind])
    rank = len(shape)
    if not isinstance(time_dim, int):
        raise TypeError(f"time_dim must be an integer, got {time_dim!r}.")
    if not -rank <= time_dim < rank:
        raise ValueError(
            f"The inputs are shaped {list(shape)}, so they have no axis {time_dim}. "
            "Set time_dim to the index of their time axis, such as 1 for [B, T, ...]."
        )
    if time_dim < 0 and not same_rank:
        raise ValueError(
            f"time_dim={time_dim} is ambiguous, because the inputs have different numbers of "
            "axes. Count the time axis from the left, such as time_dim=1 for [B, T, ...]."
        )
    return Problem(kind, time_dim % rank, shape, result_dtype(operands[:3]))


def result_dtype(operands: Sequence[Operand]) -> torch.dtype:
    """Returns float64 if any of these operands is float64, and otherwise float32."""
    double = [x for x in operands if isinstance(x, Tensor) and x.dtype is torch.float64]
    return torch.float64 if double else torch.float32


def checked_factor(name: str, factor: Operand, reward: Operand) -> float | Tensor:
    """Returns ``gamma`` or ``lmbda`` as a float or a tensor, after checking that it is in [0, 1].

    As in PyTorch, a scalar tensor may be on the CPU, whichever device ``reward`` is on.
    """
    factor = _from_numpy(factor)
    if not isinstance(factor, Tensor):
        return zero_to_one(name, factor)
    if not torch.compiler.is_compiling():  # Reading a tensor's values would break the graph.
        if factor.is_cpu and factor.ndim == 0 and not is_differentiated(factor):
            return zero_to_one(name, factor)
        if (values := bare_values(factor)).numel():
            check_values(torch.stack(torch.aminmax(values)), partial(_check_extremes, name))
    return factor.to(reward.device) if factor.ndim == 0 and isinstance(reward, Tensor) else factor


def checked_cap(name: str, cap: Cap) -> Cap:
    """Returns an upper limit on a probability ratio, after checking that it is 0 or more.

    A tensor becomes a float, unless it is being differentiated or compiled.
    """
    cap = _from_numpy(cap)
    if not isinstance(cap, Tensor) or cap.numel() != 1:
        return nonnegative(name, cap)
    if not torch.compiler.is_compiling():
        if not is_differentiated(cap):
            return nonnegative(name, cap)
        check_values(bare_values(cap).min(), partial(_check_cap, name))
    return cap.reshape(())


def _from_numpy(number: Given) -> Given | Tensor:
    """Turns a NumPy number into a tensor under ``torch.compile``.

    The compiler presents such a number as an array whose value it does not know.
    """
    is_array = torch.compiler.is_compiling() and isinstance(number, np.ndarray)
    return torch.as_tensor(number) if is_array else number


def _check_cap(name: str, least: Tensor) -> None:
    nonnegative(name, least.tolist())


def _check_extremes(name: str, extremes: Tensor) -> None:
    for extreme in extremes.tolist():
        zero_to_one(name, extreme)


def broadcast(
    names: Sequence[str], tensors: Sequence[Operand], required: Sequence[int]
) -> tuple[tuple[int, ...], bool]:
    """Returns the shape that the tensors broadcast to, and whether their ranks agree.

    Axes line up from the left, unlike PyTorch's, and scalars fit any rank. It raises if the tensors
    are on different devices, or if one at a position in ``required`` is missing.
    """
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
                    "Axes are matched from the left, and their sizes must be equal or 1."
                )
            if size != 1:
                sizes[axis] = size
    return tuple(sizes), all(tensor.ndim in (0, rank) for _, tensor in given)


Signature = tuple[object, ...]

_MOST_SOLVERS = 512  # Without a limit, ever new episode lengths would fill the memory.
_solvers: dict[Signature, Solver] = {}


def solve(
    kind: int, operands: list[Operand], time_dim: int, rho_max: Cap = 1.0, c_max: Cap = 1.0
) -> Sequence[Tensor]:
    """Returns the results of an estimator. ``operands`` are in the order of ``NAMES``."""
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
            require_binary(NAMES[at], operands[at])
    if not (isinstance(rho_max, float) and isinstance(c_max, float)):
        return plain.solve(pose(kind, operands, time_dim), needed, rho_max, c_max)
    signature = _signature(operands, kind, time_dim, type(time_dim))
    if (solver := _solvers.get(signature)) is not None:
        return solver(needed, rho_max, c_max)
    problem = pose(kind, operands, time_dim)
    if not signature or 0 in problem.shape or _is_subclass(operands):
        return plain.solve(problem, needed, rho_max, c_max)

    def first_call(backend: ModuleType) -> Sequence[Tensor]:
        """Builds and runs a solver, and caches it only after it has worked."""
        solver = backend.solver(problem, needed)
        results = solver(needed, rho_max, c_max)
        if len(_solvers) >= _MOST_SOLVERS:
            _solvers.clear()
        _solvers[signature] = solver
        return results

    assert isinstance(operands[0], Tensor)
    return on_backend(operands[0].device, "scan", first_call)


def ratio(target: Tensor, behavior: Tensor, limit: Cap) -> Tensor:
    """Returns the probability ratio ``exp(clamp(target - behavior, -limit, limit))``."""
    operands = [target, behavior]
    shape, _ = broadcast(("log_prob", "behavior_log_prob"), operands, required=(0, 1))
    target, behavior = [with_rank(x, len(shape)).to(result_dtype(operands)) for x in operands]
    limit = limit.to(target) if isinstance(limit, Tensor) else as_traced(limit, target)
    return (target - behavior).clamp(-limit, limit).exp_()  # type: ignore[arg-type]


def _needed(kind: int, operands: list[Operand]) -> list[Operand]:
    """Returns the operands, without the value if it cancels out, as in returns without rho."""
    if kind == RETURNS and operands[5] is None:
        return [operands[0], None, *operands[2:]]
    return operands


def _signature(operands: Sequence[Operand], *settings: object) -> Signature:
    """Returns the cache key of a call: all that the checks and the solver depend on.

    It is empty if PyTorch must see each operation, so that no compiled kernel may be used.
    """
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
    """Returns whether an operand overrides dispatch, so that a kernel cannot read its memory."""
    hooks = [type(x).__torch_dispatch__ for x in operands if isinstance(x, Tensor)]
    return any(hook is not Tensor.__torch_dispatch__ for hook in hooks)


def _traced(
    kind: int, operands: list[Operand], time_dim: int, rho_max: Cap, c_max: Cap
) -> Sequence[Tensor]:
    """Solves under ``torch.compile``, as one custom operation where that is possible.

    That operation has no rules for derivatives or ``vmap``, and takes its caps as floats. The plain
    PyTorch scan handles the other cases.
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
    """Turns a float that varies between compiled calls into a tensor like ``like``.

    The compiler can treat such a float as an input of the graph when it is multiplied by a tensor.
    Most other operations would recompile for each of its values.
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
