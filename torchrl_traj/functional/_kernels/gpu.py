"""The CUDA back end: describes operands by their strides, and picks a Triton kernel and grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from torchrl_traj.functional._kernels import gpu_kernels
from torchrl_traj.functional._problem import RESULTS, RETURNS, Problem

INTERPRETED = not isinstance(gpu_kernels.lanes, triton.runtime.JITFunction)

_SHORT = 16  # Up to this many steps, a scan's shuffles cost more than a loop.
_MANY_LANES = 4096  # From this many time-major lanes on, a lane per thread fills the card.
_LANES_PER_BLOCK = 128
_TILE = 1024
_BLOCKS = 512  # Time is split until about this many blocks are at work.
_MAX_CHUNKS = 128


def ratio(
    target: Tensor, behavior: Tensor, limit: float, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    result = target.new_empty(shape, dtype=dtype)
    tensors = [t.expand(shape).unsqueeze(-1) for t in (target, behavior, result)]
    sizes, views = _views(tensors, len(shape))
    with _on(target):
        grid = (triton.cdiv(result.numel(), _TILE),)
        gpu_kernels.ratio[grid](*views, sizes, result.numel(), limit, LANES=_TILE)
    return result


def solve(problem: Problem) -> list[Tensor]:
    kind, operands, rho_max, c_max, time_dim, shape, dtype = problem
    if kind == RETURNS and operands[5] is None:
        operands = [operands[0], None, *operands[2:]]
    tensors = [x.expand(shape) if isinstance(x, Tensor) else None for x in operands]
    reward = operands[0].expand(shape)
    results = [torch.empty_like(reward, dtype=dtype) for _ in range(RESULTS[kind])]
    sizes, views = _views([*tensors, results[0], results[-1]], time_dim)
    gamma, lmbda = [x if isinstance(x, float) else 1.0 for x in operands[7:]]
    steps, lanes = shape[time_dim], math.prod(sizes)
    arguments = (*views, sizes, lanes, steps, gamma, lmbda, rho_max, c_max)
    time_major = reward.stride(time_dim) > 1

    with _on(reward):
        if steps <= _SHORT or (time_major and lanes >= _MANY_LANES):
            grid = (triton.cdiv(lanes, _LANES_PER_BLOCK),)
            gpu_kernels.lanes[grid](*arguments, KIND=kind, LANES=_LANES_PER_BLOCK)
        else:
            _scan_tiles(arguments, kind, lanes, steps, time_major, results[0])
    return results


def _scan_tiles(
    arguments: tuple[Any, ...], kind: int, lanes: int, steps: int, time_major: bool, like: Tensor
) -> None:
    widest = _TILE // min(triton.next_power_of_2(lanes), 16) if time_major else _TILE
    width = min(triton.next_power_of_2(steps), widest)
    height = _TILE // width
    groups, tiles = triton.cdiv(lanes, height), triton.cdiv(steps, width)
    wanted = min(_BLOCKS // groups, _MAX_CHUNKS) if tiles >= 4 else 1
    tiles_per_chunk = triton.cdiv(tiles, max(wanted, 1))
    chunks = triton.cdiv(tiles, tiles_per_chunk)
    launch = gpu_kernels.tiles[(groups, chunks)]
    constants = {"KIND": kind, "LANES": height, "STEPS": width}
    summaries = None
    if chunks > 1:
        summaries = like.new_empty(lanes, chunks, 3)
        launch(*arguments, summaries, tiles_per_chunk, SUMMARIZE=True, CHUNKS=1, **constants)
    slots = triton.next_power_of_2(chunks)
    launch(*arguments, summaries, tiles_per_chunk, SUMMARIZE=False, CHUNKS=slots, **constants)


def _views(tensors: Sequence[Tensor | None], time_dim: int) -> tuple[tuple[int, ...], list[Any]]:
    """Merges the axes that are not time as far as all strides allow.

    Returns:
        The merged sizes, innermost first, and each tensor as (tensor, time stride, *strides).
    """
    present = [tensor for tensor in tensors if tensor is not None]
    shape, strides = present[0].shape, [tensor.stride() for tensor in present]
    axes: list[int] = []
    sizes: list[int] = []
    for axis in sorted(range(len(shape)), key=strides[-1].__getitem__):
        if axis == time_dim or shape[axis] == 1:
            continue
        if axes and all(stride[axis] == stride[axes[-1]] * sizes[-1] for stride in strides):
            sizes[-1] *= shape[axis]
        else:
            axes.append(axis)
            sizes.append(shape[axis])
    if not axes:
        axes, sizes = [time_dim], [1]
    return tuple(sizes), [
        None if t is None else (t, *[t.stride(axis) for axis in (time_dim, *axes)]) for t in tensors
    ]


def _on(tensor: Tensor) -> AbstractContextManager[Any]:
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()
