"""The Numba kernels of the estimators. ``_recurrence`` gives the equations.

Numba compiles one version per combination of operand types, so each ``is None`` below is settled
at compile time. The operands also tell the estimator: returns have no ``lmbda``, GAE has no
``rho``, and Retrace has no ``second`` result.

Numba's cache watches this file alone: touch it after editing ``_intrinsics``.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchrl_traj.kernels.cpu._intrinsics import (
    WIDTH,
    inline,
    kernel,
    opaque,
    prefetch,
    read,
    scan_vectors,
    write,
)

_BLOCK = 512  # Steps whose coefficients stay in the first-level cache between passes.
_LINE = 64  # Bytes in a cache line.


class Operands(NamedTuple):
    """Addresses of contiguous arrays of one shape, constants, or None for what is absent."""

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
    first: int
    second: int | None
    zero: np.floating  # Has the type of the arrays of numbers.
    weighs: int | None  # None leaves the step's own rho out of V-trace's advantage.


@inline
def _flag(address: int | None, i: int, absent: int) -> bool:
    return read(address, i, np.uint8(absent)) != 0


@inline
def _open(ops: Operands, i: int) -> bool:
    """Whether step i, for its own part, links to the next."""
    return _flag(ops.mask, i, 1) & ~(_flag(ops.done, i, 0) | _flag(ops.terminated, i, 0))


@inline
def _capped(ops: Operands, i: int, cap: float) -> float:
    rho, limit = read(ops.rho, i, ops.zero), read(cap, i, ops.zero)
    return limit if rho > limit else rho


@inline
def _step(ops: Operands, i: int, link: bool) -> tuple[float, float, float]:
    """The one-step target, the value, and the decay of step i."""
    zero = ops.zero
    gamma, next_value = read(ops.gamma, i, zero), read(ops.next_value, i, zero)
    unused = _flag(ops.terminated, i, 0) | (link & (ops.lmbda is None))
    target = read(ops.reward, i, zero) + gamma * (zero if unused else next_value)
    decay = gamma if ops.lmbda is None else gamma * read(ops.lmbda, i, zero)
    return target, read(ops.value, i, zero), decay


@inline
def _coefficients(ops: Operands, i: int, link: bool) -> tuple[float, float]:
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
    """Starts to load ``_LINE`` steps from i on."""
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
def lanes(
    ops: Operands, start: int, stop: int, steps: int, inner: int, left: int, right: int
) -> None:
    """Scans ``[start:stop, :, left:right]`` of time-major data, with a vector across lanes."""
    width = right - left
    carry = np.zeros(width)  # In float64, or a long sum would lose each small reward's digits.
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
def rows(ops: Operands, start: int, stop: int, steps: int) -> None:
    """Scans the rows that lie end to end in ``[start:stop]``, with a vector along time."""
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
            # The hardware does not foresee the next block, which lies before this one.
            _request(ops, base - _BLOCK + j, x.itemsize)
            end = (min(j + _LINE, size) + WIDTH - 1) // WIDTH
            carry = scan_vectors(a, x, links, j // WIDTH, end, carry)
        for j in range(size):
            later = x[j + 1]
            _emit(ops, base + j, x[j], later if links[j] else ops.zero)
