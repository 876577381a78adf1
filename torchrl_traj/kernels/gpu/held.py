# mypy: allow-untyped-defs
"""Triton functions that find episode boundaries from the ages of a ring's steps.

A *step* is ``time * lanes + lane``, with time 0 the oldest row, and a *cell* is the same count over
physical rows. A step's *age* is the number of links behind it in its segment, or -1 on padding. A
*chain* is a run of steps along which a slice may pass: one segment, or several if slices may cross
episodes.

Each function takes a vector of steps. A step that is not held, such as -1, reads as padding.
``plain.Held`` has the same functions in PyTorch.
"""

from typing import NamedTuple

import triton.language as tl

from torchrl_traj.kernels import operands
from torchrl_traj.kernels.gpu.launch import helper

START = tl.constexpr(operands.START)
TERMINATED = tl.constexpr(operands.TERMINATED)


class GpuRing(NamedTuple):
    """The fields of an ``Ages`` and a ``Head``, which a kernel takes as its first arguments."""

    ages: tl.tensor
    memory: tl.tensor
    marks: tl.tensor
    chain: tl.tensor  # None unless slices may cross episodes
    rows: tl.tensor
    lanes: tl.tensor
    oldest: tl.tensor
    size: tl.tensor  # the number of steps that are held
    reach: tl.tensor
    horizon: tl.tensor


def ring_of(ages: operands.Ages, head: operands.Head) -> GpuRing:
    """Returns the arguments that describe a ring to a kernel."""
    return GpuRing(
        ages.age,
        ages.memory,
        ages.marks,
        ages.chain,
        ages.rows,
        ages.lanes,
        head.oldest,
        head.length * ages.lanes,
        head.reach,
        head.horizon,
    )


@helper
def is_held(ring, step):
    return (step >= 0) & (step < ring.size)


@helper
def cell_of(ring, step):
    cell = step + ring.oldest * ring.lanes
    return tl.where(cell >= ring.rows * ring.lanes, cell - ring.rows * ring.lanes, cell)


@helper
def _at(ring, array, step, absent):
    """Loads each step's value from an array by cell, or ``absent`` if the step is not held."""
    return tl.load(array + cell_of(ring, step), mask=is_held(ring, step), other=absent)


@helper
def marked(ring, step, bit):
    return (_at(ring, ring.marks, step, 0) & bit) != 0


@helper
def age(ring, step):
    return _at(ring, ring.ages, step, -1).to(tl.int64)


@helper
def behind(ring, step):
    """Returns how many held steps a history window may look back on; -1 on padding."""
    return tl.minimum(_at(ring, ring.memory, step, -1).to(tl.int64), step // ring.lanes)


@helper
def ahead(ring, step, limit):
    """Returns how many steps of its segment follow each step, up to ``limit``, by bisection."""
    found = tl.zeros_like(step)
    unsearched = tl.minimum(limit, ring.rows).to(tl.int64)
    while unsearched > 0:
        half = (unsearched + 1) // 2
        further = found + half
        found = tl.where(age(ring, step + further * ring.lanes) >= further, further, found)
        unsearched -= half
    return found


@helper
def usable_behind(ring, step, limit):
    """Returns how many steps of its segment precede each step and have their history.

    The result is at most ``limit``. It is negative if the step is padding, or lacks its history.
    """
    linked = tl.minimum(tl.minimum(age(ring, step), step // ring.lanes), limit)
    if ring.reach != 0:
        depth = behind(ring, step)
        whole = marked(ring, step - depth * ring.lanes, START)
        linked = tl.where(whole, linked, tl.minimum(linked, depth - ring.reach))
    return linked


@helper
def usable(ring, step):
    """Returns whether each step is unmasked, and has the history and future that reads need."""
    result = usable_behind(ring, step, 0) >= 0
    if ring.horizon > 1:
        rest = ahead(ring, step, ring.horizon - 1)
        ends = marked(ring, step + rest * ring.lanes, TERMINATED)
        result = result & ((rest == ring.horizon - 1) | ends)
    return result


@helper
def _gain(ring, step, other):
    """Returns how much the counter ``ring.chain`` grows from ``step`` to ``other``."""
    return _at(ring, ring.chain, other, 0) - _at(ring, ring.chain, step, 0)


@helper
def along_chain(ring, step, count):
    """Returns the step that lies ``count`` after each step in its chain, if that is long enough.

    If chains cross episodes, it bisects for the first step of the lane at which ``ring.chain`` has
    grown by ``count`` or more. If there is none, it returns the step after the newest.
    """
    if ring.chain is None:
        return step + count * ring.lanes
    else:
        found = step % ring.lanes + tl.zeros_like(step + count)
        unsearched = (ring.size // ring.lanes).to(tl.int64)
        while unsearched > 0:
            half = (unsearched + 1) // 2
            further = found + half * ring.lanes
            found = tl.where(_gain(ring, step, further - ring.lanes) < count, further, found)
            unsearched -= half
        return found


@helper
def chain_ahead(ring, step, limit):
    """Returns how many steps of its chain follow each usable step, up to ``limit``."""
    if ring.chain is None:
        return ahead(ring, step, limit)
    else:
        return _gain(ring, step, along_chain(ring, step, limit + 1) - ring.lanes)


@helper
def opens_chain(ring, step):
    """Returns whether each usable step is the first usable step of its chain."""
    if ring.chain is None:
        return usable_behind(ring, step, 1) == 0
    else:
        before = along_chain(ring, step, -1)
        return (_gain(ring, before, step) != 1) | (usable_behind(ring, before, 0) < 0)
