# mypy: allow-untyped-defs
"""The Triton kernels that weigh windows, and draw by their masses."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.language import int64 as Int

from torchrl_traj.kernels import _lottery
from torchrl_traj.kernels.gpu._language import helper, kernel, pointer, thread_numbers, truth
from torchrl_traj.kernels.gpu._ring import Ring, along_chain, chain_ahead, opens_chain, usable

FAN_OUT = tl.constexpr(_lottery.FAN_OUT)
LOG_MOST_MASS = tl.constexpr(644)  # about that of MOST_MASS, and minus that of LEAST_MASS


class _Urn(NamedTuple):
    alpha: Any
    eta: Any
    priorities: Any
    length: Any


@helper
def _step_of(ring, slot):
    return (slot % ring.rows + ring.rows - ring.oldest) % ring.rows * ring.lanes + slot // ring.rows


@helper
def _slot_of(ring, step):
    return step % ring.lanes * ring.rows + (step // ring.lanes + ring.oldest) % ring.rows


@helper
def _priority(ring, urn, step, real):
    return tl.load(urn.priorities + _slot_of(ring, step), mask=real, other=1).to(tl.float64)


@helper
def _mass(urn, priority):
    power = tl.full((), urn.alpha, tl.float64) * tl.log(priority)
    return tl.exp(tl.minimum(tl.maximum(power, -LOG_MOST_MASS), LOG_MOST_MASS))


@helper
def _masses(ring, urn, anchor, share, PAD: tl.constexpr):
    """Adds up the valid windows at each anchor.

    Returns the sum, and the overhang and mass of the last window that starts at or below ``share``.
    """
    eta, last = tl.full((), urn.eta, tl.float64), urn.length - 1
    is_usable, room = usable(ring, anchor), chain_ahead(ring, anchor, last)
    if PAD:
        whole, cropped = is_usable, is_usable & opens_chain(ring, anchor)
    else:
        whole, cropped = is_usable & (room == last), is_usable & ~is_usable
    zero = tl.zeros_like(share)
    greatest, total, masses, chosen, overhang = zero, zero, zero, zero, tl.zeros_like(anchor)
    for k in range(urn.length):
        real = is_usable & (k <= room)
        value = tl.where(real, _priority(ring, urn, along_chain(ring, anchor, k), real), 0)
        greatest, total = tl.maximum(greatest, value), total + value
        mean = total / (tl.maximum(tl.minimum(k, room), 0) + 1)
        mass = _mass(urn, tl.where(is_usable, eta * greatest + (1 - eta) * mean, 1))
        valid = cropped | (whole & truth(last == k))
        takes = valid & (masses <= share)
        chosen, overhang = tl.where(takes, mass, chosen), tl.where(takes, last - k, overhang)
        masses += tl.where(valid, mass, 0)
    return masses, overhang, chosen


@kernel
def reweigh(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, alpha: tl.float64, eta: tl.float64, priorities, length: Int,
    masses, slots, count: Int, span: Int,
    SLICES: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each slot has a thread for each row of its span.

    For slices it has ``length`` more: one for the step after, which may have come to open a chain,
    and the rest for the steps before, whose windows reach into the span.
    """
    ring = Ring(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    urn = _Urn(alpha, eta, priorities, length)
    i, threads = thread_numbers(BLOCK), span + length if SLICES else span
    slot = tl.load(slots + i // threads, mask=i // threads < count, other=rows * lanes)
    first, job = _step_of(ring, slot), i % threads
    anchor = first + job * lanes
    if SLICES:
        origin = tl.where(job == span, anchor - lanes, first)
        beside = along_chain(ring, origin, tl.where(job == span, 1, span - job))
        anchor = tl.where(job < span, anchor, beside)
        mass, _overhang, _chosen = _masses(ring, urn, anchor, tl.zeros((BLOCK,), tl.float64), PAD)
    else:
        is_usable = usable(ring, anchor)
        mass = tl.where(is_usable, _mass(urn, _priority(ring, urn, anchor, is_usable)), 0)
    inside = (slot < rows * lanes) & (anchor >= 0) & (anchor < rows * lanes)
    tl.store(masses + _slot_of(ring, anchor), mass, mask=inside)


@kernel
def pick(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, alpha: tl.float64, eta: tl.float64, priorities, length: Int,
    levels, depth: Int, chances, count: Int, windows, masses,
    PAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """``levels`` holds the addresses of the tree's."""
    ring = Ring(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    i = thread_numbers(BLOCK)
    inside, slot = i < count, tl.zeros_like(i)
    top = tl.load(pointer(tl.load(levels + depth - 1), tl.float64) + tl.arange(0, FAN_OUT))
    target = tl.load(chances + i, mask=inside, other=0) * tl.sum(top)
    taken = tl.zeros_like(target)
    for above in range(depth):
        group = pointer(tl.load(levels + depth - 1 - above), tl.float64) + slot * FAN_OUT
        chosen, left, before = tl.zeros_like(i), target, tl.zeros_like(target)
        for child in tl.static_range(FAN_OUT):
            mass = tl.load(group + child)
            takes = (mass > 0) & (before <= target)
            chosen = tl.where(takes, child, chosen)
            left = tl.where(takes, target - before, left)
            taken = tl.where(takes, mass, taken)
            before += mass
        slot, target = slot * FAN_OUT + chosen, left
    anchor, overhang = _step_of(ring, slot), 0
    if PAD:
        share = tl.load(chances + count + i, mask=inside, other=0) * taken
        urn = _Urn(alpha, eta, priorities, length)
        _sum, overhang, taken = _masses(ring, urn, anchor, share, PAD)
    tl.store(windows + i, anchor * length + overhang, mask=inside)
    tl.store(masses + i, taken, mask=inside)
