# mypy: allow-untyped-defs
"""The boundary rule in Triton, for a vector of steps. docs/boundaries.md states it.

Addresses are 64-bit integers, so that one compilation serves any columns. A ``ring`` is a tuple:
the address of ``Rule.table``, then rows, lanes, oldest, length, reach and horizon. ``on`` marks the
steps that a function is to work on.
"""

import triton
import triton.language as tl

from torchrl_traj.kernels import _ring

CUT, SEVERED, START = map(tl.constexpr, (_ring.CUT, _ring.SEVERED, _ring.START))
DONE, MASKED, INIT = map(tl.constexpr, (_ring.DONE, _ring.MASKED, _ring.INIT))
TERMINATED, NOT_TERMINAL = map(tl.constexpr, (_ring.TERMINATED, _ring.NOT_TERMINAL))
RULE_HEADER, FLAG_RECORD = map(tl.constexpr, (_ring.RULE_HEADER, _ring.FLAG_RECORD))
PAIR_RECORD = tl.constexpr(_ring.PAIR_RECORD)


def kernel(function):
    """``triton.jit``, for a kernel whose compilation depends on none of its numbers."""
    varying = [name for name in function.__annotations__ if name.islower()]
    return triton.jit(function, do_not_specialize=varying)


@triton.jit
def pointer(address, dtype: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def number(table, index):
    return tl.load(pointer(table, tl.int64) + index)


@triton.jit
def word(address, size, on):
    """The ``size`` bytes at each address, as an integer."""
    if size == 1:
        x = tl.load(pointer(address, tl.uint8), mask=on, other=0).to(tl.int64)
    elif size == 8:
        x = tl.load(pointer(address, tl.int64), mask=on, other=0)
    elif size == 4:
        x = tl.load(pointer(address, tl.uint32), mask=on, other=0).to(tl.int64)
    else:
        x = tl.load(pointer(address, tl.uint16), mask=on, other=0).to(tl.int64)
    return x


@triton.jit
def put_word(address, x, size, on):
    if size == 1:
        tl.store(pointer(address, tl.uint8), x.to(tl.uint8), mask=on)
    elif size == 8:
        tl.store(pointer(address, tl.int64), x, mask=on)
    elif size == 4:
        tl.store(pointer(address, tl.uint32), x.to(tl.uint32), mask=on)
    else:
        tl.store(pointer(address, tl.uint16), x.to(tl.uint16), mask=on)


@triton.jit
def widest_word(multiples):
    """The largest of 1, 2, 4 and 8 that divides all the numbers that were ORed together."""
    return (multiples | 8) & -(multiples | 8)


@triton.jit
def chosen(addresses, later, index):
    """One of two tuples of addresses, counted end to end."""
    result = addresses[0].to(tl.int64)
    for i in tl.static_range(len(addresses)):
        result = tl.where(index == i, addresses[i].to(tl.int64), result)
        result = tl.where(index == len(addresses) + i, later[i].to(tl.int64), result)
    return result


@triton.jit
def some(flags):
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def truth(comparison):
    """A comparison of scalars. Triton's interpreter would broadcast it bare as an integer."""
    return tl.where(comparison, True, False)


@triton.jit
def open_ring(table, oldest, length, reach, horizon):
    return table, number(table, 0), number(table, 1), oldest, length, reach, horizon


@triton.jit
def row_at(ring, t):
    row = ring[3] + t
    return tl.where(row >= ring[1], row - ring[1], row)


@triton.jit
def cell_at(ring, t, lane):
    return row_at(ring, t) * ring[2] + lane


@triton.jit
def state(ring, t, lane, on):
    """The bits of each step. What lies outside the ring counts as masked."""
    on = on & (t >= 0) & (t < ring[4])
    cell, marks = cell_at(ring, t, lane), number(ring[0], 3)
    bits = tl.load(pointer(marks + cell, tl.uint8), on & truth(marks != 0), 0).to(tl.int64)
    for flag in range(number(ring[0], 2)):
        record = ring[0] + 8 * (RULE_HEADER + FLAG_RECORD * flag)
        size, agents, holds = number(record, 1), number(record, 2), on
        for agent in range(agents):
            x = word(number(record, 0) + (cell * agents + agent) * size, size, on)
            holds = holds & (((x & number(record, 3)) != 0) == (number(record, 4) != 0))
        bits = bits | tl.where(holds, number(record, 5), 0)
    return tl.where(on, bits, MASKED)


@triton.jit
def terminal(bits):
    return (bits & (TERMINATED | NOT_TERMINAL)) == TERMINATED


@triton.jit
def renumbered(ring, cell, later, on):
    """Whether the environment went on from each cell to the next, though its id changed."""
    ends, ended = number(ring[0], 9), on & ~on
    for pair in range(ends + number(ring[0], 10)):
        record = ring[0] + 8 * (RULE_HEADER + FLAG_RECORD * number(ring[0], 2) + PAIR_RECORD * pair)
        told, found, size = number(record, 0), number(record, 1), number(record, 2)
        unit, differs = widest_word(told | found | size), on & ~on
        for offset in range(0, size, unit):
            other = word(found + later * size + offset, unit, on & truth(found != 0))
            differs = differs | (word(told + cell * size + offset, unit, on) != other)
        ended = tl.where(truth(pair < ends), ended | differs, ended & ~differs)
    return ended


@triton.jit
def goes_on(ring, t, lane, here, after, stops):
    """Whether step t+1, whose state is ``after``, continues t, whose state is ``here``."""
    link = ((here & (MASKED | CUT | stops)) == 0) & ((after & (MASKED | INIT | SEVERED)) == 0)
    ids, size, stride = number(ring[0], 4), number(ring[0], 5), number(ring[0], 6)
    if ids != 0:
        cell, later = cell_at(ring, t, lane), cell_at(ring, t + 1, lane)
        changed = word(ids + cell * stride, size, link) != word(ids + later * stride, size, link)
        link = link & ~changed
        if number(ring[0], 9) != 0:  # noqa: SIM102  Triton evaluates both sides of an "and".
            if some(changed):
                link = link | renumbered(ring, cell, later, changed)
    return link


@triton.jit
def linked(ring, t, lane, here, after):
    return goes_on(ring, t, lane, here, after, DONE)


@triton.jit
def walk(ring, t, lane, bits, limit, on, WAY: tl.constexpr):
    """Follows up to ``limit`` links, WAY being 1 or -1. Returns how many, and the last state.

    Backwards it sees as windows do: over a done step too, if ``is_init`` says that no reset came.
    """
    count = tl.zeros_like(t)
    on = on & (count < limit)
    while some(on):
        at = t + WAY * count
        other = state(ring, at + WAY, lane, on)
        if WAY > 0:
            on = linked(ring, at, lane, bits, other)
        else:
            on = goes_on(ring, at - 1, lane, other, bits, (1 - number(ring[0], 8)) * DONE)
        bits, count = tl.where(on, other, bits), count + on.to(tl.int64)
        on = on & (count < limit)
    return count, bits


@triton.jit
def begins_episode(ring, t, lane, bits, intact, on):
    begins = (bits & START) != 0
    if number(ring[0], 7) == 0:
        begins = on & truth(intact != 0)
        on = on & (t > 0)
        while some(on):
            t = t - 1
            earlier = state(ring, t, lane, on)
            begins = tl.where((earlier & MASKED) == 0, (earlier & DONE) != 0, begins)
            on = on & ((earlier & MASKED) != 0) & (t > 0)
    return begins


@triton.jit
def complete(ring, bits, behind, oldest, ahead, newest):
    """Whether each step is usable, given its walks in both directions."""
    has_past = (behind >= ring[5]) | ((oldest & START) != 0)
    has_future = (ahead >= ring[6] - 1) | terminal(newest)
    return ((bits & MASKED) == 0) & has_past & has_future


@triton.jit
def usable(ring, t, lane, bits, on):
    behind, oldest = walk(ring, t, lane, bits, ring[5], on, -1)
    ahead, newest = walk(ring, t, lane, bits, ring[6] - 1, on, 1)
    return on & complete(ring, bits, behind, oldest, ahead, newest)


@triton.jit
def onward(ring, t, lane, bits, cross, on):
    """The step after each usable one in its chain: whether there is one, its time and its state,
    and whether it starts an episode."""
    later = t + 1
    after = state(ring, later, lane, on)
    link = linked(ring, t, lane, bits, after)
    crossing = on & truth(cross != 0) & ((bits & (DONE | CUT)) == DONE)
    skipping = crossing & ((after & (MASKED | CUT | SEVERED)) == MASKED) & (later < ring[4])
    while some(skipping):
        later = later + skipping.to(tl.int64)
        after = tl.where(skipping, state(ring, later, lane, skipping), after)
        skipping = skipping & ((after & (MASKED | CUT | SEVERED)) == MASKED) & (later < ring[4])
    starts = truth(number(ring[0], 7) == 0) | ((after & START) != 0)
    crossing = crossing & ((after & (MASKED | SEVERED)) == 0) & starts
    return link | crossing, later, after, crossing


@triton.jit
def opens_chain(ring, t, lane, cross, on):
    """Whether each step, if it is usable, is the first of its chain."""
    before = t - 1
    earlier = state(ring, before, lane, on)
    skipping = on & truth(cross != 0) & ((earlier & MASKED) != 0) & (before > 0)
    while some(skipping):
        before = before - skipping.to(tl.int64)
        earlier = tl.where(skipping, state(ring, before, lane, skipping), earlier)
        skipping = skipping & ((earlier & MASKED) != 0) & (before > 0)
    going = onward(ring, before, lane, earlier, cross, usable(ring, before, lane, earlier, on))
    return on & ~(going[0] & (going[1] == t))
