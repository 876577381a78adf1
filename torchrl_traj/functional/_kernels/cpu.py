"""The CPU back end: lays operands out for the Numba kernels, and shares the work among threads."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.functional._kernels import cpu_kernels, plain
from torchrl_traj.functional._problem import FLAGS, RESULTS, RETURNS, Problem

# PyTorch's vectorized exp is faster than the scalar one that Numba calls.
ratio = plain.ratio

_STEPS_PER_THREAD = 1 << 19  # Less work than this does not repay starting a thread.
_LARGE = 1 << 15
_ZERO: dict[torch.dtype, Any] = {torch.float32: np.float32(0), torch.float64: np.float64(0)}


def solve(problem: Problem) -> list[Tensor]:
    kind, operands, rho_max, c_max, time_dim, shape, dtype = problem
    order = _memory_order(operands[0], shape)
    if kind == RETURNS and operands[5] is None:
        operands = [operands[0], None, *operands[2:]]

    dense = []  # Keeps converted operands alive while the kernel reads their addresses.
    arguments: list[Any] = []
    for position, operand in enumerate(operands):
        if operand is not None and type(operand) is not float:
            wanted = torch.bool if position in FLAGS else dtype
            if operand.dtype is not wanted:
                operand = operand.to(wanted)
            if operand.shape != shape:
                operand = operand.expand(shape)
            if order:
                operand = operand.permute(order)
            operand = operand.contiguous().resolve_neg()
            dense.append(operand)
            operand = operand.data_ptr()
        arguments.append(operand)
    if order:
        shape, time_dim = tuple(shape[axis] for axis in order), order.index(time_dim)

    results = _allocate(RESULTS[kind], dense[0])
    second = results[1].data_ptr() if len(results) == 2 else None
    arguments += rho_max, c_max, results[0].data_ptr(), second, _ZERO[dtype]
    ops = cpu_kernels.Operands._make(arguments)
    _run(ops, math.prod(shape[:time_dim]), shape[time_dim], math.prod(shape[time_dim + 1 :]))
    if order:
        back = [order.index(axis) for axis in range(len(order))]
        return [result.permute(back) for result in results]
    return results


def _memory_order(reward: Tensor, shape: Sequence[int]) -> list[int]:
    """The reward's axes from outermost to innermost; empty if they are in that order already."""
    if reward.is_contiguous() or reward.shape != shape:
        return []
    strides = reward.stride()
    return sorted(range(len(shape)), key=lambda axis: -strides[axis])


def _allocate(count: int, like: Tensor) -> list[Tensor]:
    size = like.numel()
    if size < _LARGE:
        return [torch.empty_like(like) for _ in range(count)]
    # Page faults on fresh memory cost more than the scan. malloc keeps one freed block for the
    # next call where it would hand two back to the system, and NumPy asks for huge pages. The gap
    # keeps the two results in different cache sets when the size is a power of two.
    gap = 272
    block = np.empty((count, size + gap), _ZERO[like.dtype].dtype)
    return [torch.from_numpy(row[:size].reshape(like.shape)) for row in block]


def _run(ops: cpu_kernels.Operands, outer: int, steps: int, inner: int) -> None:
    """Scans contiguous ``[outer, steps, inner]`` operands."""
    threads = outer * steps * inner // _STEPS_PER_THREAD
    if threads <= 1 or (threads := min(threads, torch.get_num_threads())) == 1:
        if inner == 1:
            cpu_kernels.rows(ops, 0, outer * steps, steps)
        else:
            cpu_kernels.lanes(ops, 0, outer, steps, inner, 0, inner)
    elif inner == 1:
        # Splits fall on whole vectors, so rounding does not depend on the number of threads.
        parts = _split(outer, threads, cpu_kernels.WIDTH)
        _in_threads(cpu_kernels.rows, [(ops, lo * steps, hi * steps, steps) for lo, hi in parts])
    elif outer >= threads:
        parts = _split(outer, threads, 1)
        _in_threads(cpu_kernels.lanes, [(ops, *part, steps, inner, 0, inner) for part in parts])
    else:
        parts = _split(inner, threads, 256)
        _in_threads(cpu_kernels.lanes, [(ops, 0, outer, steps, inner, *part) for part in parts])


def _split(total: int, parts: int, multiple: int) -> list[tuple[int, int]]:
    size = -(-total // (parts * multiple)) * multiple
    return [(start, min(start + size, total)) for start in range(0, total, size)]


def _in_threads(kernel: Callable[..., None], calls: list[tuple[Any, ...]]) -> None:
    """Runs the calls side by side. No pool outlives them, so forks and other callers are safe."""
    errors: list[BaseException] = []

    def work(arguments: tuple[Any, ...]) -> None:
        try:
            kernel(*arguments)
        except BaseException as error:
            errors.append(error)

    helpers = [threading.Thread(target=work, args=(call,)) for call in calls[1:]]
    for helper in helpers:
        helper.start()
    work(calls[0])
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
