# mypy: disable-error-code="return-value"
"""The boundary rule in Numba, one step at a time. docs/boundaries.md states it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchrl_traj.kernels._ring import (
    CUT,
    DONE,
    FLAG_RECORD,
    INIT,
    MASKED,
    NOT_TERMINAL,
    PAIR_RECORD,
    RULE_HEADER,
    SEVERED,
    START,
    TERMINATED,
)
from torchrl_traj.kernels.cpu._intrinsics import helper, inline, move, prefetch, read


class Ring(NamedTuple):
    """The header of ``Rule.table``, the address of its records, and a ``Head``."""

    rows: int
    lanes: int
    flags: int
    marks: int
    ids: int
    id_size: int
    id_stride: int
    knows_starts: int
    has_init: int
    ends: int
    twins: int
    records: int
    oldest: int
    length: int
    reach: int
    horizon: int


@inline
def open_ring(table: int, oldest: int, length: int, reach: int, horizon: int) -> Ring:
    return Ring(
        number(table, 0), number(table, 1), number(table, 2), number(table, 3),
        number(table, 4), number(table, 5), number(table, 6), number(table, 7),
        number(table, 8), number(table, 9), number(table, 10),
        table + 8 * RULE_HEADER, oldest, length, reach, horizon,
    )  # fmt: skip


@inline
def number(table: int, index: int) -> int:
    return read(table, index, np.int64(0))


@inline
def word(address: int, size: int) -> int:
    """The ``size`` bytes at an address, as an integer."""
    if size == 1:
        return np.int64(read(address, 0, np.uint8(0)))
    if size == 8:
        return number(address, 0)
    if size == 4:
        return np.int64(read(address, 0, np.uint32(0)))
    return np.int64(read(address, 0, np.uint16(0)))


@inline
def copy_entry(target: int, source: int, size: int) -> None:
    """Copies ``size`` bytes. The commonest sizes need no call."""
    if size == 1:
        move(target, source, 1)
    elif size == 4:
        move(target, source, 4)
    elif size == 8:
        move(target, source, 8)
    elif 16 <= size <= 128:
        for offset in range(0, size - 16, 16):
            move(target + offset, source + offset, 16)
        move(target + size - 16, source + size - 16, 16)
    else:
        move(target, source, size)


@inline
def row_at(ring: Ring, t: int) -> int:
    row = ring.oldest + t
    return row - ring.rows if row >= ring.rows else row


@inline
def cell_at(ring: Ring, t: int, lane: int) -> int:
    return row_at(ring, t) * ring.lanes + lane


@inline
def request_state(ring: Ring, t: int, lane: int) -> None:
    """Starts to load what ``state`` will read."""
    cell = cell_at(ring, t, lane)
    prefetch(ring.marks, cell)
    prefetch(ring.ids, cell * ring.id_stride)
    for flag in range(ring.flags):
        record = ring.records + 8 * FLAG_RECORD * flag
        prefetch(number(record, 0), cell * number(record, 1) * number(record, 2))


@inline
def state(ring: Ring, t: int, lane: int) -> int:
    """The bits of a step. What lies outside the ring counts as masked."""
    if t < 0 or t >= ring.length:
        return MASKED
    cell = cell_at(ring, t, lane)
    bits = word(ring.marks + cell, 1) if ring.marks else 0
    for flag in range(ring.flags):
        record = ring.records + 8 * FLAG_RECORD * flag
        size, agents, wanted = number(record, 1), number(record, 2), number(record, 4) != 0
        at = number(record, 0) + cell * agents * size
        while agents and ((word(at, size) & number(record, 3)) != 0) == wanted:
            at, agents = at + size, agents - 1
        if not agents:
            bits |= number(record, 5)
    return bits


@inline
def terminal(bits: int) -> bool:
    return bits & (TERMINATED | NOT_TERMINAL) == TERMINATED


@helper
def renumbered(ring: Ring, cell: int, later: int) -> bool:
    """Whether the environment went on from a cell to the next, though its id changed."""
    ended = False
    for pair in range(ring.ends + ring.twins):
        record = ring.records + 8 * (FLAG_RECORD * ring.flags + PAIR_RECORD * pair)
        told, found, size = number(record, 0), number(record, 1), number(record, 2)
        differs = False
        for byte in range(size if ended or pair < ring.ends else 0):
            other = word(found + later * size + byte, 1) if found else 0
            differs |= word(told + cell * size + byte, 1) != other
        ended = ended or differs if pair < ring.ends else ended and not differs
    return ended


@inline
def goes_on(ring: Ring, t: int, lane: int, here: int, after: int, stops: int) -> bool:
    """Whether step t+1, whose state is ``after``, continues t, whose state is ``here``."""
    if here & (MASKED | CUT | stops) or after & (MASKED | INIT | SEVERED):
        return False
    if not ring.ids:
        return True
    cell, later = cell_at(ring, t, lane), cell_at(ring, t + 1, lane)
    own = word(ring.ids + cell * ring.id_stride, ring.id_size)
    same = own == word(ring.ids + later * ring.id_stride, ring.id_size)
    return same or (ring.ends > 0 and renumbered(ring, cell, later))


@inline
def linked(ring: Ring, t: int, lane: int, here: int, after: int) -> bool:
    return goes_on(ring, t, lane, here, after, DONE)


@helper
def walk(ring: Ring, t: int, lane: int, bits: int, limit: int, way: int) -> tuple[int, int]:
    """Follows up to ``limit`` links; ``way`` is 1 or -1. Returns how many, and the last state.

    Backwards it sees as windows do: over a done step too, if ``is_init`` says that no reset came.
    """
    count, stops = 0, 0 if way < 0 and ring.has_init else DONE
    while count < limit:
        other = state(ring, t + way, lane)
        here, after = (bits, other) if way > 0 else (other, bits)
        if not goes_on(ring, min(t, t + way), lane, here, after, stops):
            break
        t, bits, count = t + way, other, count + 1
    return count, bits


@helper
def begins_episode(ring: Ring, t: int, lane: int, bits: int, intact: int) -> bool:
    if ring.knows_starts:
        return bits & START != 0
    for before in range(t - 1, -1, -1):
        earlier = state(ring, before, lane)
        if not earlier & MASKED:
            return earlier & DONE != 0
    return intact != 0


@inline
def complete(ring: Ring, bits: int, behind: int, oldest: int, ahead: int, newest: int) -> bool:
    """Whether a step is usable, given its walks in both directions."""
    has_past = behind >= ring.reach or oldest & START != 0
    has_future = ahead >= ring.horizon - 1 or terminal(newest)
    return bits & MASKED == 0 and has_past and has_future


@helper
def usable(ring: Ring, t: int, lane: int, bits: int) -> bool:
    behind, oldest = walk(ring, t, lane, bits, ring.reach, -1)
    ahead, newest = walk(ring, t, lane, bits, ring.horizon - 1, 1)
    return complete(ring, bits, behind, oldest, ahead, newest)


@helper
def onward(ring: Ring, t: int, lane: int, bits: int, cross: int) -> tuple[int, int]:
    """The time and state of the step after a usable one in its chain; a time of -1 if none."""
    after = state(ring, t + 1, lane)
    if linked(ring, t, lane, bits, after):
        return t + 1, after
    if not cross or bits & (DONE | CUT) != DONE:
        return -1, 0
    t += 1
    while after & (MASKED | CUT | SEVERED) == MASKED and t < ring.length:
        t += 1
        after = state(ring, t, lane)
    if after & (MASKED | SEVERED) or (ring.knows_starts and not after & START):
        return -1, 0
    return t, after


@inline
def opens_chain(ring: Ring, t: int, lane: int, bits: int, cross: int) -> bool:
    """Whether a step, if it is usable, is the first of its chain."""
    before, earlier = t - 1, state(ring, t - 1, lane)
    if linked(ring, before, lane, earlier, bits):
        return ring.reach > 0 and not usable(ring, before, lane, earlier)
    while cross and earlier & MASKED and before > 0:
        before -= 1
        earlier = state(ring, before, lane)
    if not cross or not usable(ring, before, lane, earlier):
        return True
    return onward(ring, before, lane, earlier, cross)[0] != t
