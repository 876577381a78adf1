"""Answers questions about one step's episode boundaries from the ring's ages, in Numba.

Most functions here match the method of the same name of ``plain.Held``, which documents it in full.
``kernels/operands.py`` defines cells, steps, ages, segments, chains and usable steps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torchrl_traj.kernels.cpu.intrinsics import BYTE, INT32, INT64, blank, inline, prefetch, read
from torchrl_traj.kernels.operands import START, TERMINATED, Ages, Head


class CpuRing(NamedTuple):
    """The addresses of the arrays of ``Ages``, the ring's shape, and fields of a ``Head``."""

    age: int
    memory: int
    marks: int
    chain: int  # 0 unless slices cross episodes
    rows: int
    lanes: int
    oldest: int
    size: int  # the number of steps that are held
    reach: int
    horizon: int


RING = blank(CpuRing)  # an example argument, from which ``compiled`` takes the type


def rings_of(ages: Ages) -> Callable[[Head], tuple[int, ...]]:
    """Returns a function that gives the fields of the ``CpuRing`` for a ``Head``."""
    arrays = [
        0 if x is None else x.data_ptr() for x in (ages.age, ages.memory, ages.marks, ages.chain)
    ]
    fixed, lanes = (*arrays, ages.rows, ages.lanes), ages.lanes
    return lambda head: (*fixed, head.oldest, head.length * lanes, head.reach, head.horizon)


@inline
def cell_of(ring: CpuRing, step: int) -> int:
    cell, cells = step + ring.oldest * ring.lanes, ring.rows * ring.lanes
    return cell - cells if cell >= cells else cell


@inline
def request(ring: CpuRing, step: int) -> None:
    """Prefetches the age of a step into the CPU's cache."""
    prefetch(ring.age, 4 * cell_of(ring, step))


@inline
def marked(ring: CpuRing, step: int, bit: int) -> bool:
    return read(ring.marks, cell_of(ring, step), BYTE) & bit != 0


@inline
def age(ring: CpuRing, step: int) -> int:
    return read(ring.age, cell_of(ring, step), INT32) if step < ring.size else -1


@inline
def behind(ring: CpuRing, step: int) -> int:
    """Returns how many held steps a history window may look back on, or -1 on padding."""
    depth = read(ring.memory, cell_of(ring, step), INT32)
    return depth if depth * ring.lanes <= step else step // ring.lanes


@inline
def ahead(ring: CpuRing, step: int, limit: int) -> int:
    """Returns how many steps of its segment follow a step, up to ``limit``, by binary search."""
    if limit <= 0 or age(ring, step + limit * ring.lanes) >= limit:
        return limit
    found, unsearched = 0, limit - 1
    while unsearched > 0:
        half = (unsearched + 1) // 2
        if age(ring, step + (found + half) * ring.lanes) >= found + half:
            found += half
        unsearched -= half
    return found


@inline
def usable_behind(ring: CpuRing, step: int, limit: int) -> int:
    """Returns how many steps before this one, up to ``limit``, are linked and have their history.

    The result is negative if the step itself is padding, or lacks its history.
    """
    linked = min(age(ring, step), limit)
    if linked * ring.lanes > step:
        linked = step // ring.lanes
    if linked < 0 or not ring.reach:
        return linked
    depth = behind(ring, step)
    if depth - ring.reach >= linked or marked(ring, step - depth * ring.lanes, START):
        return linked
    return depth - ring.reach


@inline
def usable(ring: CpuRing, step: int) -> bool:
    """Returns whether a step is unmasked, and has the past and future that reads need."""
    if usable_behind(ring, step, 0) < 0:
        return False
    rest = ahead(ring, step, ring.horizon - 1)
    return rest == ring.horizon - 1 or marked(ring, step + rest * ring.lanes, TERMINATED)


@inline
def _gain(ring: CpuRing, step: int, other: int) -> int:
    """Returns how much ``Ages.chain`` grows from ``step`` to ``other``."""
    own = read(ring.chain, cell_of(ring, step), INT64)
    return read(ring.chain, cell_of(ring, other), INT64) - own


@inline
def along_chain(ring: CpuRing, step: int, count: int) -> int:
    """Returns the step that lies ``count`` after this one in its chain, if the chain has it."""
    guess = step + count * ring.lanes
    if not ring.chain:
        return guess
    inside = ring.lanes <= guess < ring.size
    if inside and _gain(ring, step, guess - ring.lanes) < count <= _gain(ring, step, guess):
        return guess
    found, unsearched = step % ring.lanes, ring.size // ring.lanes
    while unsearched > 0:
        half = (unsearched + 1) // 2
        if _gain(ring, step, found + (half - 1) * ring.lanes) < count:
            found += half * ring.lanes
        unsearched -= half
    return found


@inline
def chain_ahead(ring: CpuRing, step: int, limit: int) -> int:
    """Returns how many steps of its chain follow a usable step, up to ``limit``."""
    if not ring.chain:
        return ahead(ring, step, limit)
    return _gain(ring, step, along_chain(ring, step, limit + 1) - ring.lanes)


@inline
def opens_chain(ring: CpuRing, step: int) -> bool:
    """Returns whether a usable step is the first usable one of its chain."""
    if not ring.chain:
        return usable_behind(ring, step, 1) == 0
    before = along_chain(ring, step, -1)
    return _gain(ring, before, step) != 1 or usable_behind(ring, before, 0) < 0
