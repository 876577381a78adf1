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
    length: Any
    priorities: Any
    greatest: Any  # the priority of the steps from ``unfilled`` on, whatever is stored for them
    unfilled: Any


@helper
def step_of(ring, slot):
    return (slot % ring.rows + ring.rows - ring.oldest) % ring.rows * ring.lanes + slot // ring.rows


@helper
def slot_of(ring, step):
    return step % ring.lanes * ring.rows + (step // ring.lanes + ring.oldest) % ring.rows


@helper
def for_new_steps(greatest):
    value = tl.load(greatest)
    return tl.where(value > 0, value, 1.0)


@helper
def _priority(ring, weighting, step, real):
    is_stored = real & (step < weighting.unfilled)
    stored = tl.load(weighting.priorities + slot_of(ring, step), mask=is_stored, other=1)
    return tl.where(is_stored, stored, weighting.greatest).to(tl.float64)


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


@helper
def _run_of(ring, i, log, log_size, log_start, log_count, times, beside):
    """The run of steps of one lane that thread ``i`` serves: its first step and its length.

    Also the thread's place among those of the run, and whether there is such a run. Each logged
    slot is a run of one step. After those, each of the ``times`` has a run for each lane.
    """
    entry, job, span = i // (1 + beside), i % (1 + beside), tl.zeros_like(i) + 1
    cells = ring.rows * ring.lanes
    slot = tl.load(log + (log_start + entry) % log_size, mask=entry < log_count, other=cells)
    first, exists, rest = step_of(ring, slot), slot < cells, i - log_count * (1 + beside)
    for k in tl.static_range(0, len(times), 2):
        start, length = times[k], times[k + 1] - times[k]
        threads = tl.where(length > 0, length + beside, 0)
        here, each = (rest >= 0) & (rest < threads * ring.lanes), tl.maximum(threads, 1)
        first = tl.where(here, start * ring.lanes + rest // each, first)
        job, span = tl.where(here, rest % each, job), tl.where(here, length, span)
        exists, rest = exists | here, rest - threads * ring.lanes
    return first, span, job, exists


@kernel
def renew_chances(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, alpha: tl.float64, eta: tl.float64, length: Int, priorities, greatest,
    unfilled: Int, chances, log, log_size: Int, log_start: Int, log_count: Int,
    start0: Int, stop0: Int, start1: Int, stop1: Int, start2: Int, stop2: Int,
    SLICES: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each run of changed steps has a thread for each of them. It also fills in new priorities.

    For slices it has ``length`` more: one for the step after, which may have come to open a chain,
    and the rest for the steps before, whose windows reach into the run.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    weighting = _Weighting(
        alpha, eta, length, priorities, for_new_steps(greatest), unfilled * lanes
    )
    i, times = thread_numbers(BLOCK), (start0, stop0, start1, stop1, start2, stop2)
    beside = length if SLICES else 0
    first, span, job, exists = _run_of(ring, i, log, log_size, log_start, log_count, times, beside)
    anchor = first + job * lanes
    if SLICES:
        origin = tl.where(job == span, anchor - lanes, first)
        neighbour = along_chain(ring, origin, tl.where(job == span, 1, span - job))
        anchor = tl.where(job < span, anchor, neighbour)
        no_share = tl.zeros((BLOCK,), tl.float64)
        chance, _overhang, _chosen = _chances(ring, weighting, anchor, no_share, PAD)
    else:
        is_usable = usable(ring, anchor)
        priority = _priority(ring, weighting, anchor, is_usable)
        chance = tl.where(is_usable, _chance(weighting, priority), 0)
    inside, slot = exists & (anchor >= 0) & (anchor < rows * lanes), slot_of(ring, anchor)
    tl.store(chances + slot, chance, mask=inside)
    is_new = inside & (anchor >= weighting.unfilled) & (anchor < size)
    tl.store(priorities + slot, weighting.greatest + tl.zeros((BLOCK,), tl.float32), mask=is_new)


@helper
def _level(levels, number):
    return pointer(tl.load(levels + number), tl.float64)


@helper
def _sum_groups(x, levels, number, depth, first, slots):
    """Sums ``x`` in groups, and stores those as entries of a level from ``first`` on."""
    sums = tl.sum(tl.reshape(x, (x.shape[0] // FAN_OUT, FAN_OUT)), 1)
    if depth > number:
        at = first + tl.arange(0, sums.shape[0])
        tl.store(_level(levels, number) + at, sums, mask=(at << (4 * number)) < slots)
    return sums


@kernel
def sum_chances(levels, depth: Int, slots: Int):
    """Each block makes one sum of the highest level that a GPU keeps, and all sums below it."""
    TILE: tl.constexpr = FAN_OUT * FAN_OUT * FAN_OUT
    block, total = tl.program_id(0).to(tl.int64), tl.zeros((), tl.float64)
    for tile in range(block * FAN_OUT, tl.minimum((block + 1) * FAN_OUT, tl.cdiv(slots, TILE))):
        at = tile * TILE + tl.arange(0, TILE)
        x = tl.load(_level(levels, 0) + at, mask=at < slots, other=0)
        x = _sum_groups(x, levels, 1, depth, tile * FAN_OUT * FAN_OUT, slots)
        x = _sum_groups(x, levels, 2, depth, tile * FAN_OUT, slots)
        tile_sum = tl.sum(x)
        if depth > 3:
            tl.store(_level(levels, 3) + tile, tile_sum)
        total += tile_sum
    if depth > 4:
        tl.store(_level(levels, 4) + block, total)


@helper
def _descend(group, children, target):
    """The last child above 0 that starts at or below ``target``, its chance, and what is left."""
    chosen, left = tl.zeros(target.shape, tl.int64), target
    taken, before = tl.zeros_like(target), tl.zeros_like(target)
    for first in range(0, children, FAN_OUT):
        for child in tl.static_range(FAN_OUT):
            chance = tl.load(group + first + child)
            takes = (chance > 0) & (before <= target)
            chosen = tl.where(takes, first + child, chosen)
            left = tl.where(takes, target - before, left)
            taken = tl.where(takes, chance, taken)
            before += chance
    return chosen, taken, left


@kernel
def pick(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, alpha: tl.float64, eta: tl.float64, length: Int, priorities,
    levels, depth: Int, top_size: Int, uniforms, count: Int, windows, chances, least,
    PAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """``levels`` holds the addresses of the tree's. The highest is one group of ``top_size``."""
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    i = thread_numbers(BLOCK)
    inside, slot, total = i < count, tl.zeros_like(i), tl.zeros((FAN_OUT,), tl.float64)
    for first in range(0, top_size, FAN_OUT):
        total += tl.load(_level(levels, depth - 1) + first + tl.arange(0, FAN_OUT))
    target = tl.load(uniforms + i, mask=inside, other=0) * tl.sum(total)
    taken = tl.zeros_like(target)
    for above in range(depth):
        group = _level(levels, depth - 1 - above) + slot * FAN_OUT
        chosen, taken, target = _descend(group, tl.where(above == 0, top_size, FAN_OUT), target)
        slot = slot * FAN_OUT + chosen
    anchor, overhang = step_of(ring, slot), 0
    if PAD:
        share = tl.load(uniforms + count + i, mask=inside, other=0) * taken
        weighting = _Weighting(alpha, eta, length, priorities, 1.0, size)
        _sum, overhang, taken = _chances(ring, weighting, anchor, share, PAD)
    tl.store(windows + i, anchor * length + overhang, mask=inside)
    tl.store(chances + i, taken, mask=inside)
    tl.store(least + tl.program_id(0), tl.min(tl.where(inside, taken, float("inf"))))
