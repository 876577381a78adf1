# mypy: allow-untyped-defs
"""What ages tell of the steps that are held, in Triton. ``plain.Held`` explains each answer.

Each function takes a vector of steps. One that is not held, -1 say, reads as padding.
"""

from typing import NamedTuple

import triton.language as tl

from torchrl_traj.kernels import operands
from torchrl_traj.kernels.gpu.launch import helper

START = tl.constexpr(operands.START)
TERMINATED = tl.constexpr(operands.TERMINATED)


class GpuRing(NamedTuple):
    """``Ages`` and a ``Head``. A kernel takes these fields as its first arguments."""

    ages: tl.tensor
    memory: tl.tensor
    marks: tl.tensor
    chain: tl.tensor  # or None
    rows: tl.tensor
    lanes: tl.tensor
    oldest: tl.tensor
    size: tl.tensor  # the steps held
    reach: tl.tensor
    horizon: tl.tensor


def ring_of(ages: operands.Ages, head: operands.Head) -> GpuRing:
    return GpuRing(
        ages.age, ages.memory, ages.marks, ages.chain, ages.rows, ages.lanes,
        head.oldest, head.length * ages.lanes, head.reach, head.horizon,
    )  # fmt: skip


@helper
def is_held(ring, step):
    return (step >= 0) & (step < ring.size)


@helper
def cell_of(ring, step):
    cell = step + ring.oldest * ring.lanes
    return tl.where(cell >= ring.rows * ring.lanes, cell - ring.rows * ring.lanes, cell)


@helper
def _at(ring, array, step, absent):
    return tl.load(array + cell_of(ring, step), mask=is_held(ring, step), other=absent)


@helper
def marked(ring, step, bit):
    return (_at(ring, ring.marks, step, 0) & bit) != 0


@helper
def age(ring, step):
    return _at(ring, ring.ages, step, -1).to(tl.int64)


@helper
def behind(ring, step):
    return tl.minimum(_at(ring, ring.memory, step, -1).to(tl.int64), step // ring.lanes)


@helper
def ahead(ring, step, limit):
    found = tl.zeros_like(step)
    span = tl.minimum(limit, ring.rows).to(tl.int64)
    while span > 0:
        half = (span + 1) // 2
        further = found + half
        found = tl.where(age(ring, step + further * ring.lanes) >= further, further, found)
        span -= half
    return found


@helper
def usable_behind(ring, step, limit):
    linked = tl.minimum(tl.minimum(age(ring, step), step // ring.lanes), limit)
    if ring.reach != 0:
        depth = behind(ring, step)
        whole = marked(ring, step - depth * ring.lanes, START)
        linked = tl.where(whole, linked, tl.minimum(linked, depth - ring.reach))
    return linked


@helper
def usable(ring, step):
    result = usable_behind(ring, step, 0) >= 0
    if ring.horizon > 1:
        rest = ahead(ring, step, ring.horizon - 1)
        ends = marked(ring, step + rest * ring.lanes, TERMINATED)
        result = result & ((rest == ring.horizon - 1) | ends)
    return result


@helper
def _gain(ring, step, other):
    """What the count of the chain gains from a step to another."""
    return _at(ring, ring.chain, other, 0) - _at(ring, ring.chain, step, 0)


@helper
def along_chain(ring, step, count):
    if ring.chain is None:
        return step + count * ring.lanes
    else:
        found = step % ring.lanes + tl.zeros_like(step + count)
        span = (ring.size // ring.lanes).to(tl.int64)
        while span > 0:
            half = (span + 1) // 2
            further = found + half * ring.lanes
            found = tl.where(_gain(ring, step, further - ring.lanes) < count, further, found)
            span -= half
        return found


@helper
def chain_ahead(ring, step, limit):
    if ring.chain is None:
        return ahead(ring, step, limit)
    else:
        return _gain(ring, step, along_chain(ring, step, limit + 1) - ring.lanes)


@helper
def opens_chain(ring, step):
    if ring.chain is None:
        return usable_behind(ring, step, 1) == 0
    else:
        before = along_chain(ring, step, -1)
        return (_gain(ring, before, step) != 1) | (usable_behind(ring, before, 0) < 0)
