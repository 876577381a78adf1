"""Chooses the back end for each call, and hides the kernels from ``torch.compile``."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchrl_traj._checks import one_of
from torchrl_traj.functional._kernels import plain
from torchrl_traj.functional._problem import RESULTS, Problem

_VARIABLE = "TORCHRL_TRAJ_BACKEND"
_MODULES = {"numba": "cpu", "triton": "gpu"}
_loaded: dict[str, ModuleType | Exception] = {}
_warned: set[str] = set()


def solve(problem: Problem) -> Sequence[Tensor]:
    """The results of an estimator."""
    operands = problem.operands
    if _needs_plain_ops(operands):
        return plain.solve(problem)
    if torch.compiler.is_compiling():
        tensors = [x if isinstance(x, Tensor) else None for x in operands]
        gamma, lmbda = [x if isinstance(x, float) else None for x in operands[7:]]
        kind, _, *settings = problem
        return _scan(tensors, gamma, lmbda, kind, *settings)
    if 0 in problem.shape:
        return plain.solve(problem)
    return _backend(operands[0]).solve(problem)


def ratio(
    target: Tensor, behavior: Tensor, limit: float, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """``exp(clamp(target - behavior, ±limit))``."""
    if torch.compiler.is_compiling() or _needs_plain_ops([target, behavior]) or 0 in shape:
        return plain.ratio(target, behavior, limit, shape, dtype)
    return _backend(target).ratio(target, behavior, limit, shape, dtype)


def _needs_plain_ops(operands: list[Any]) -> bool:
    """Whether PyTorch must see each operation: for gradients, ``vmap`` or a tensor subclass."""
    grad, eager = torch.is_grad_enabled(), not torch.compiler.is_compiling()
    for operand in operands:
        if isinstance(operand, Tensor):
            if grad and operand.requires_grad:
                return True
            if eager and type(operand).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                return True
    return eager and (forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def _backend(example: Tensor) -> ModuleType:
    native = "numba" if example.is_cpu else "triton" if example.is_cuda else "torch"
    forced = os.environ.get(_VARIABLE)
    name = one_of(_VARIABLE, forced, ("torch", "numba", "triton")) if forced else native
    if name == "torch":
        return plain
    if name not in _loaded:
        try:
            _loaded[name] = importlib.import_module(f"{__package__}._kernels.{_MODULES[name]}")
        except Exception as error:  # A broken install of a compiler raises more than ImportError.
            _loaded[name] = error
    module = _loaded[name]
    if isinstance(module, Exception):
        if forced:
            raise RuntimeError(
                f"{_VARIABLE}={name}, but that back end cannot load ({module!r}). "
                f"Install {name}, or unset the variable."
            ) from module
        if name not in _warned:
            _warned.add(name)
            warnings.warn(
                f"The {name} back end cannot load ({module!r}); using slower plain PyTorch.",
                stacklevel=4,
            )
        return plain
    if name != native and not (name == "triton" and module.INTERPRETED):
        raise RuntimeError(
            f"{_VARIABLE}={name} cannot run on {example.device} tensors. Unset the variable."
        )
    return module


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
    operands: list[Any] = [*tensors[:7], *factors]
    problem = Problem(kind, operands, rho_max, c_max, time_dim, tuple(shape), dtype)
    backend = plain if 0 in shape else _backend(operands[0])
    return [result.contiguous() for result in backend.solve(problem)]


@_scan.register_fake
def _scan_shapes(tensors: list[Any], gamma: Any, lmbda: Any, kind: int, *rest: Any) -> list[Tensor]:
    *_, shape, dtype = rest
    return [tensors[0].new_empty(shape, dtype=dtype) for _ in range(RESULTS[kind])]
