# mypy: allow-untyped-defs
"""The Triton kernels that give windows their chances, and draw by them."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.language import int64 as Int

from torchrl_traj.kernels import _priorities
from torchrl_traj.kernels.gpu._language import helper, kernel, pointer, thread_numbers, truth
from torchrl_traj.kernels.gpu._ring import GpuRing, along_chain, chain_ahead, opens_chain, usable

FAN_OUT = tl.constexpr(_priorities.FAN_OUT)
LOG_MOST_CHANCE = tl.constexpr(644)  # about that of MOST_CHANCE, and minus that of LEAST_CHANCE


class _Weighting(NamedTuple):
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
def _priority(ring, weighting, step, real):
    return tl.load(weighting.priorities + _slot_of(ring, step), mask=real, other=1).to(tl.float64)


@helper
def _chance(weighting, priority):
    power = tl.full((), weighting.alpha, tl.float64) * tl.log(priority)
    return tl.exp(tl.minimum(tl.maximum(power, -LOG_MOST_CHANCE), LOG_MOST_CHANCE))


@helper
def _chances(ring, weighting, anchor, share, PAD: tl.constexpr):
    """Adds up the valid windows at each anchor.

    Returns the sum, and the overhang and chance of the last window that starts by ``share``.
    """
    eta, last = tl.full((), weighting.eta, tl.float64), weighting.length - 1
    is_usable, room = usable(ring, anchor), chain_ahead(ring, anchor, last)
    if PAD:
        whole, cropped = is_usable, is_usable & opens_chain(ring, anchor)
    else:
        whole, cropped = is_usable & (room == last), is_usable & ~is_usable
    zero = tl.zeros_like(share)
    greatest, total, chances, chosen, overhang = zero, zero, zero, zero, tl.zeros_like(anchor)
    for k in range(weighting.length):
        real = is_usable & (k <= room)
        value = tl.where(real, _priority(ring, weighting, along_chain(ring, anchor, k), real), 0)
        greatest, total = tl.maximum(greatest, value), total + value
        mean = total / (tl.maximum(tl.minimum(k, room), 0) + 1)
        chance = _chance(weighting, tl.where(is_usable, eta * greatest + (1 - eta) * mean, 1))
        valid = cropped | (whole & truth(last == k))
        takes = valid & (chances <= share)
        chosen, overhang = tl.where(takes, chance, chosen), tl.where(takes, last - k, overhang)
        chances += tl.where(valid, chance, 0)
    return chances, overhang, chosen


@kernel
def update_tree(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, alpha: tl.float64, eta: tl.float64, priorities, length: Int,
    chances, slots, count: Int, span: Int,
    SLICES: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each slot has a thread for each row of its span.

    For slices it has ``length`` more: one for the step after, which may have come to open a chain,
    and the rest for the steps before, whose windows reach into the span.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    weighting = _Weighting(alpha, eta, priorities, length)
    i, threads = thread_numbers(BLOCK), span + length if SLICES else span
    slot = tl.load(slots + i // threads, mask=i // threads < count, other=rows * lanes)
    first, job = _step_of(ring, slot), i % threads
    anchor = first + job * lanes
    if SLICES:
        origin = tl.where(job == span, anchor - lanes, first)
        beside = along_chain(ring, origin, tl.where(job == span, 1, span - job))
        anchor = tl.where(job < span, anchor, beside)
        chance, _overhang, _chosen = _chances(
            ring, weighting, anchor, tl.zeros((BLOCK,), tl.float64), PAD
        )
    else:
        is_usable = usable(ring, anchor)
        chance = tl.where(
            is_usable, _chance(weighting, _priority(ring, weighting, anchor, is_usable)), 0
        )
    inside = (slot < rows * lanes) & (anchor >= 0) & (anchor < rows * lanes)
    tl.store(chances + _slot_of(ring, anchor), chance, mask=inside)


@kernel
def pick(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, alpha: tl.float64, eta: tl.float64, priorities, length: Int,
    levels, depth: Int, uniforms, count: Int, windows, chances,
    PAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """``levels`` holds the addresses of the tree's."""
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    i = thread_numbers(BLOCK)
    inside, slot = i < count, tl.zeros_like(i)
    top = tl.load(pointer(tl.load(levels + depth - 1), tl.float64) + tl.arange(0, FAN_OUT))
    target = tl.load(uniforms + i, mask=inside, other=0) * tl.sum(top)
    taken = tl.zeros_like(target)
    for above in range(depth):
        group = pointer(tl.load(levels + depth - 1 - above), tl.float64) + slot * FAN_OUT
        chosen, left, before = tl.zeros_like(i), target, tl.zeros_like(target)
        for child in tl.static_range(FAN_OUT):
            chance = tl.load(group + child)
            takes = (chance > 0) & (before <= target)
            chosen = tl.where(takes, child, chosen)
            left = tl.where(takes, target - before, left)
            taken = tl.where(takes, chance, taken)
            before += chance
        slot, target = slot * FAN_OUT + chosen, left
    anchor, overhang = _step_of(ring, slot), 0
    if PAD:
        share = tl.load(uniforms + count + i, mask=inside, other=0) * taken
        weighting = _Weighting(alpha, eta, priorities, length)
        _sum, overhang, taken = _chances(ring, weighting, anchor, share, PAD)
    tl.store(windows + i, anchor * length + overhang, mask=inside)
    tl.store(chances + i, taken, mask=inside)
