"""The estimators in Numba. ``kernels/recurrence.py`` gives the equations.

``_Solver`` lays the operands out for one of two kernels, and divides large inputs among short-lived
threads. Numba compiles one version of a kernel for each combination of operand types, so each
``is None`` in them is settled at compile time. The operands also tell which estimator is meant:
returns have no lmbda, GAE has no rho, and Retrace has no second result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels.cpu.intrinsics import (
    WIDTH,
    inline,
    kernel,
    opaque,
    prefetch,
    read,
    scan_vectors,
    write,
)
from torchrl_traj.kernels.recurrence import FLAGS, RESULTS, UNWEIGHTED, Dense, Operand, Problem

_BLOCK = 512  # The coefficients of this many steps stay in the first-level cache between passes.
_LINE = 64  # Bytes in a cache line.


class Operands(NamedTuple):
    """A kernel's inputs and outputs.

    Each is the address of a contiguous array, a constant, or None if it is absent. All the arrays
    have the same shape.
    """

    reward: int
    value: int | None
    next_value: int | None
    done: int
    terminated: int
    rho: int | None
    mask: int | None
    gamma: int | float
    lmbda: int | float | None
    rho_max: float
    c_max: float
    first: int  # the first result
    second: int | None  # the second result, if the estimator has one
    zero: np.floating  # a zero whose type gives the dtype of the arrays of numbers
    weighs: int | None  # If None, V-trace's advantage is not multiplied by the step's own rho.


@inline
def _flag(address: int | None, i: int, absent: int) -> bool:
    return read(address, i, np.uint8(absent)) != 0


@inline
def _open(ops: Operands, i: int) -> bool:
    """Returns whether step i is unmasked and not done. A link also needs an unmasked next step."""
    return _flag(ops.mask, i, 1) & ~(_flag(ops.done, i, 0) | _flag(ops.terminated, i, 0))


@inline
def _capped(ops: Operands, i: int, cap: float) -> float:
    """Returns ``min(rho, cap)`` at step i."""
    rho, limit = read(ops.rho, i, ops.zero), read(cap, i, ops.zero)
    return limit if rho > limit else rho


@inline
def _step(ops: Operands, i: int, link: bool) -> tuple[float, float, float]:
    """Returns the one-step target, the value, and the decay ``gamma * lmbda`` of step i."""
    zero = ops.zero
    gamma, next_value = read(ops.gamma, i, zero), read(ops.next_value, i, zero)
    unused = _flag(ops.terminated, i, 0) | (link & (ops.lmbda is None))
    target = read(ops.reward, i, zero) + gamma * (zero if unused else next_value)
    decay = gamma if ops.lmbda is None else gamma * read(ops.lmbda, i, zero)
    return target, read(ops.value, i, zero), decay


@inline
def _coefficients(ops: Operands, i: int, link: bool) -> tuple[float, float]:
    """Returns a and b of the recurrence at step i."""
    target, value, a = _step(ops, i, link)
    b = target - value
    if ops.rho is not None:
        a *= _capped(ops, i, ops.c_max)
        b *= _capped(ops, i, ops.rho_max)
        if ops.lmbda is None:
            b += value
    return a, b


@inline
def _emit(ops: Operands, i: int, x: float, following: float) -> None:
    """Writes the results of step i, from its x and the next step's, which is 0 without a link."""
    target, value, decay = _step(ops, i, False)
    first = x
    if ops.rho is not None and ops.lmbda is not None:
        first = target + decay * following
        if ops.second is not None:
            first -= value
            if ops.weighs is not None:
                first *= _capped(ops, i, ops.rho_max)
    real = _flag(ops.mask, i, 1)
    write(ops.first, i, first if real else ops.zero)
    write(ops.second, i, x + value if real else ops.zero)


@inline
def _request(ops: Operands, i: int, itemsize: int) -> None:
    """Prefetches ``_LINE`` steps of the arrays, from step i on."""
    prefetch(ops.done, i)
    prefetch(ops.terminated, i)
    prefetch(ops.mask, i)
    for line in range(itemsize):
        offset = i * itemsize + line * _LINE
        prefetch(ops.reward, offset)
        prefetch(ops.value, offset)
        prefetch(ops.next_value, offset)
        prefetch(ops.rho, offset)
        prefetch(ops.first, offset)
        prefetch(ops.second, offset)


@kernel
def scan_lanes(
    ops: Operands, start: int, stop: int, steps: int, inner: int, left: int, right: int
) -> None:
    """Scans ``[start:stop, :, left:right]`` of ``[outer, steps, inner]`` arrays backwards in time.

    The inner loop runs across lanes, so it can use vector instructions.
    """
    width = right - left
    # The carry is float64, or a long sum would lose the digits of each small reward.
    carry = np.zeros(width)
    for outer in range(start, stop):
        for t in range(steps - 1, -1, -1):
            base = opaque((outer * steps + t) * inner + left)
            inside = t < steps - 1
            ahead = inner if inside else 0
            for lane in range(width):
                i = base + lane
                link = inside & _open(ops, i) & _flag(ops.mask, i + ahead, 1)
                a, b = _coefficients(ops, i, link)
                later = carry[lane]
                following = later if link else 0.0
                x = b + a * following
                _emit(ops, i, read(x, i, ops.zero), read(following, i, ops.zero))
                carry[lane] = x


@kernel
def scan_rows(ops: Operands, start: int, stop: int, steps: int) -> None:
    """Scans backwards the rows of ``steps`` elements that lie end to end in ``[start:stop]``.

    Time is the innermost axis, so the vector instructions run along time.
    """
    a = np.full(_BLOCK, ops.zero)
    x = np.full(_BLOCK + 1, ops.zero)
    links = np.full(_BLOCK, np.uint8(0))
    carry = 0.0
    for block in range((stop - start - 1) // _BLOCK, -1, -1):
        base = opaque(start + block * _BLOCK)
        size = min(_BLOCK, stop - base)
        for j in range(min(size, stop - base - 1)):
            links[j] = _open(ops, base + j) & _flag(ops.mask, base + j + 1, 1)
        for j in range(steps - 1 - base % steps, size, steps):
            links[j] = 0
        for j in range(size):
            a[j], x[j] = _coefficients(ops, base + j, links[j] != 0)
        x[size] = carry
        for j in range((size - 1) // _LINE * _LINE, -1, -_LINE):
            # The hardware does not prefetch the next block, which lies before this one in memory.
            _request(ops, base - _BLOCK + j, x.itemsize)
            end = (min(j + _LINE, size) + WIDTH - 1) // WIDTH
            carry = scan_vectors(a, x, links, j // WIDTH, end, carry)
        for j in range(size):
            later = x[j + 1]
            _emit(ops, base + j, x[j], later if links[j] else ops.zero)


def shares(total: int, parts: int, multiple: int) -> list[tuple[int, int]]:
    """Splits ``range(total)`` into up to ``parts`` ranges (start, stop).

    Each start is a multiple of ``multiple``.
    """
    size = -(-total // (parts * multiple)) * multiple
    return [(start, min(start + size, total)) for start in range(0, total, size)]


def in_threads(kernel: Callable[..., object], calls: list[tuple[object, ...]]) -> None:
    """Calls ``kernel`` with each tuple of arguments in ``calls``, each in its own thread.

    No thread outlives the call, so it is safe with ``fork`` and with concurrent callers.
    """
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(kernel, *call) for call in calls[1:]]
        kernel(*calls[0])
    for future in futures:
        future.result()


_STEPS_PER_THREAD = 1 << 19  # Less work than this does not repay starting a thread.
_LARGE = 1 << 15  # Results with at least this many elements are allocated together, by NumPy.
_ZERO = {torch.float32: np.float32(0), torch.float64: np.float64(0)}


class _Solver:
    """Solves ``problem`` for operands that have the same layout and dtypes as ``operands``."""

    def __init__(self, problem: Problem, operands: Sequence[Operand]) -> None:
        assert isinstance(operands[0], Tensor)
        self._dense = dense = Dense(operands[0], problem.shape, problem.time_dim)
        self._dtype, self._count = problem.dtype, RESULTS[problem.kind]
        self._zero = _ZERO[problem.dtype]
        self._last = self._zero, None if problem.kind == UNWEIGHTED else 1
        # For each tensor operand: its position, and the dtype to copy it to, or None if the kernel
        # can read it in place.
        self._tensors: list[tuple[int, torch.dtype | None]] = []
        for at, x in enumerate(operands):
            if isinstance(x, Tensor):
                wanted = torch.bool if at in FLAGS else problem.dtype
                self._tensors.append((at, None if x.dtype is wanted and dense.holds(x) else wanted))
        example = [0 if isinstance(x, Tensor) else x for x in operands]
        example += 1.0, 1.0, 0, 0 if self._count == 2 else None, *self._last  # type: ignore[arg-type]
        kernel, sizes = (scan_rows, 3) if dense.inner == 1 else (scan_lanes, 6)
        # Calling the compiled version directly skips Numba's check of each argument's type.
        types = numba.typeof(Operands._make(example)), *[numba.intp] * sizes
        self._kernel = kernel.compile(types)

    def __call__(self, operands: Sequence[Operand], rho_max: float, c_max: float) -> list[Tensor]:
        arguments: list[object] = [*operands]
        copies = []  # This keeps the copies alive while the kernel reads their addresses.
        for at, dtype in self._tensors:
            x: Tensor = operands[at]  # type: ignore[assignment]
            if dtype is not None:
                copies.append(x := self._dense.copy(x, dtype))
            arguments[at] = x.data_ptr()
        results = self._allocate()
        second = results[1].data_ptr() if self._count == 2 else None
        self._run((*arguments, rho_max, c_max, results[0].data_ptr(), second, *self._last))
        return results

    def _allocate(self) -> list[Tensor]:
        dense = self._dense
        if dense.size < _LARGE:
            first = dense.empty(self._dtype)
            return [first, torch.empty_like(first)] if self._count == 2 else [first]
        # Page faults on fresh memory cost more than the scan. malloc keeps one freed block for the
        # next call where it would hand two back to the system, and NumPy asks for huge pages. The
        # gap keeps the two results in different cache sets when the size is a power of two.
        gap = 272
        block = np.empty((self._count, dense.size + gap), np.asarray(self._zero).dtype)
        return [torch.from_numpy(row).as_strided(dense.shape, dense.strides) for row in block]

    def _run(self, ops: tuple[object, ...]) -> None:
        """Runs the kernel, in several threads if the input is large enough."""
        dense, kernel = self._dense, self._kernel
        outer, steps, inner = dense.outer, dense.steps, dense.inner
        threads = dense.size // _STEPS_PER_THREAD
        if threads <= 1 or (threads := min(threads, torch.get_num_threads())) == 1:
            if inner == 1:
                kernel(ops, 0, outer * steps, steps)
            else:
                kernel(ops, 0, outer, steps, inner, 0, inner)
        elif inner == 1:
            # Splits fall on whole vectors, so rounding does not depend on the number of threads.
            parts = shares(outer, threads, WIDTH)
            in_threads(kernel, [(ops, lo * steps, hi * steps, steps) for lo, hi in parts])
        elif outer >= threads:
            parts = shares(outer, threads, 1)
            in_threads(kernel, [(ops, *part, steps, inner, 0, inner) for part in parts])
        else:
            parts = shares(inner, threads, 256)
            in_threads(kernel, [(ops, 0, outer, steps, inner, *part) for part in parts])


solver = _Solver
