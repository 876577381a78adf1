# mypy: allow-untyped-defs
"""The Triton kernels that weigh windows, and draw by their masses."""

import triton
import triton.language as tl
from triton.language import int64 as Int

from torchrl_traj.kernels import _lottery
from torchrl_traj.kernels.gpu._rule import (
    MASKED,
    kernel,
    number,
    onward,
    open_ring,
    opens_chain,
    pointer,
    row_at,
    some,
    state,
    truth,
    usable,
)

FAN_OUT = tl.constexpr(_lottery.FAN_OUT)
LOG_MOST_MASS = tl.constexpr(644)  # about that of MOST_MASS, and minus that of LEAST_MASS


@triton.jit
def _place(ring, slot):
    """The time and lane of each slot."""
    return (slot % ring[1] + ring[1] - ring[3]) % ring[1], slot // ring[1]


@triton.jit
def _masses(ring, t, lane, length, pad, cross, alpha, eta, priorities, share, on):
    """Adds up the valid windows at each anchor.

    Returns the sum, and the overhang and mass of the last window that starts at or below ``share``.
    """
    alpha, eta = tl.full((), alpha, tl.float64), tl.full((), eta, tl.float64)
    bits = state(ring, t, lane, on)
    on = usable(ring, t, lane, bits, on)
    opens, real = opens_chain(ring, t, lane, cross, on & truth(pad != 0)), on
    zero = tl.zeros_like(share)
    greatest, total, count, masses, chosen, overhang = zero, zero, zero, zero, zero, t * 0
    for k in range(length):
        at = pointer(priorities, tl.float32) + lane * ring[1] + row_at(ring, t)
        value = tl.load(at, mask=real, other=0).to(tl.float64)
        greatest, total = tl.maximum(greatest, value), total + value
        count += real.to(tl.float64)
        priority = eta * greatest + (1 - eta) * total / tl.maximum(count, 1)
        power = alpha * tl.log(tl.where(on, priority, 1))
        mass = tl.exp(tl.minimum(tl.maximum(power, -LOG_MOST_MASS), LOG_MOST_MASS))
        valid = opens | (truth(length - 1 == k) & (real | (on & truth(pad != 0))))
        takes = valid & (masses <= share)
        chosen, overhang = tl.where(takes, mass, chosen), tl.where(takes, length - 1 - k, overhang)
        masses += tl.where(valid, mass, 0)
        real, t, bits, _crossed = onward(ring, t, lane, bits, cross, real & truth(length - 1 > k))
        real = real & truth(length - 1 > k)
    return masses, overhang, chosen


@kernel
def reweigh(
    alpha: tl.float64, eta: tl.float64, table: Int, oldest: Int, held: Int, reach: Int,
    horizon: Int, length: Int, pad: Int, cross: Int, priorities: Int, levels: Int, depth: Int,
    slots: Int, count: Int, span: Int, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each slot has ``span + length`` threads: for its rows, one step after, and steps before."""
    ring = open_ring(table, oldest, held, reach, horizon)
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    on, job = i // (span + length) < count, i % (span + length)
    slot = tl.load(pointer(slots, Int) + i // (span + length), mask=on, other=0)
    on = on & (slot < ring[1] * ring[2])
    t, lane = _place(ring, slot)
    t, way = t + tl.where(job > span, 0, tl.minimum(job, span - 1)), tl.where(job > span, -1, 1)
    wanted = tl.where(job < span, 0, tl.maximum(job - span, 1))
    if cross == 0:
        t += way * wanted
    else:
        walking = on & (wanted > 0)
        while some(walking):
            t += tl.where(walking, way, 0)
            wanted -= ((state(ring, t, lane, walking) & MASKED) == 0).to(tl.int64)
            walking = walking & (wanted > 0) & (t >= 0) & ((t < held) | (way < 0))
    on = on & (t >= 0) & (t < ring[1])
    share = tl.zeros((BLOCK,), tl.float64)
    masses = _masses(ring, t, lane, length, pad, cross, alpha, eta, priorities, share, on)[0]
    tl.store(pointer(number(levels, 0), tl.float64) + lane * ring[1] + row_at(ring, t), masses, on)


@kernel
def pick(
    alpha: tl.float64, eta: tl.float64, table: Int, oldest: Int, held: Int, reach: Int,
    horizon: Int, length: Int, pad: Int, cross: Int, priorities: Int, levels: Int, depth: Int,
    chances: Int, count: Int, windows: Int, masses: Int, BLOCK: tl.constexpr,
):  # fmt: skip
    ring = open_ring(table, oldest, held, reach, horizon)
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    on, slot = i < count, tl.zeros_like(i)
    top = tl.load(pointer(number(levels, depth - 1), tl.float64) + tl.arange(0, FAN_OUT))
    target = tl.load(pointer(chances, tl.float64) + i, mask=on, other=0) * tl.sum(top)
    for above in range(depth):
        group = pointer(number(levels, depth - 1 - above), tl.float64) + slot * FAN_OUT
        chosen, left, before = tl.zeros_like(i), target, tl.zeros_like(target)
        for child in tl.static_range(FAN_OUT):
            mass = tl.load(group + child)
            takes = (mass > 0) & (before <= target)
            chosen, left = tl.where(takes, child, chosen), tl.where(takes, target - before, left)
            before += mass
        slot, target = slot * FAN_OUT + chosen, left
    t, lane = _place(ring, slot)
    taken, overhang = tl.load(pointer(number(levels, 0), tl.float64) + slot), tl.zeros_like(i)
    if pad != 0:
        share = tl.load(pointer(chances, tl.float64) + count + i, mask=on, other=0) * taken
        found = _masses(ring, t, lane, length, pad, cross, alpha, eta, priorities, share, on)
        overhang, taken = found[1], found[2]
    tl.store(pointer(windows, Int) + i, (t * ring[2] + lane) * length + overhang, mask=on)
    tl.store(pointer(masses, tl.float64) + i, taken, mask=on)
