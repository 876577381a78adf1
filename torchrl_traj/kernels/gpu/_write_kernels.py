# mypy: allow-untyped-defs
"""The Triton kernels that write rows."""

import triton.language as tl
from triton.language import int64 as Int

from torchrl_traj.kernels import _jobs
from torchrl_traj.kernels.gpu._rule import (
    DONE,
    MASKED,
    START,
    cell_at,
    chosen,
    kernel,
    number,
    open_ring,
    pointer,
    put_word,
    row_at,
    some,
    state,
    truth,
    widest_word,
    word,
)

ADDRESSES = 20  # Columns that one launch of ``copy`` fills.
COPY_RECORD = tl.constexpr(_jobs.COPY_RECORD)


@kernel
def copy(
    table: Int, row: Int, steps: Int, records: Int,
    a0: Int, a1: Int, a2: Int, a3: Int, a4: Int, a5: Int, a6: Int, a7: Int,
    a8: Int, a9: Int, a10: Int, a11: Int, a12: Int, a13: Int, a14: Int, a15: Int,
    a16: Int, a17: Int, a18: Int, a19: Int, BLOCK: tl.constexpr,
):  # fmt: skip
    """The grid's second axis is the column, whose source is among ``a0`` and the rest."""
    ring = open_ring(table, row, steps, 0, 0)
    addresses = (a0, a1, a2, a3, a4, a5, a6, a7, a8, a9)
    later = (a10, a11, a12, a13, a14, a15, a16, a17, a18, a19)
    source = chosen(addresses, later, tl.program_id(1))
    record = records + 8 * COPY_RECORD * tl.program_id(1)
    column, size = number(record, 0), number(record, 1)
    time_stride, lane_stride = number(record, 2), number(record, 3)
    unit = widest_word(column | source | size | time_stride | lane_stride)
    words = size // unit
    stride = tl.num_programs(0).to(tl.int64) * BLOCK
    for begin in range(tl.program_id(0).to(tl.int64) * BLOCK, steps * ring[2] * words, stride):
        at = begin + tl.arange(0, BLOCK)
        t, lane, offset = at // words // ring[2], at // words % ring[2], at % words * unit
        x = word(source + t * time_stride + lane * lane_stride + offset, unit, t < steps)
        put_word(column + cell_at(ring, t, lane) * size + offset, x, unit, t < steps)


@kernel
def mark(
    table: Int, before: Int, steps: Int, marks: Int, first: Int, index: Int, derives: Int,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Time 0 is the physical row ``before`` the write, and its rows are times 1 to ``steps``."""
    ring = open_ring(table, before, steps + 1, 0, 0)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    t, lane = at // ring[2] + 1, at % ring[2]
    inside = t <= steps
    bits = word(marks + at, 1, inside & truth(marks != 0)) | tl.where(t == 1, first, 0)
    # Other blocks are writing the marks of the new rows, so of those only the flags are used.
    back, looking = t - 1, inside & truth(derives != 0)
    while some(looking):
        earlier = state(ring, back, lane, looking)
        padding = (earlier & MASKED) != 0
        starts = tl.where(padding, (back == 0) & ((earlier & START) != 0), (earlier & DONE) != 0)
        bits |= tl.where(looking & starts, START, 0)
        back, looking = back - 1, looking & padding & (back > 0)
    put_word(number(table, 3) + cell_at(ring, t, lane), bits, 1, inside)
    put_word(index + 16 * at, row_at(ring, t), 8, inside)
    put_word(index + 16 * at + 8, lane, 8, inside)


@kernel
def keep(
    table: Int, before: Int, steps: Int, follows: Int, parity: Int,
    source: Int, time_stride: Int, lane_stride: Int, column: Int, size: Int,
    slots: Int, entries: Int, capacity: Int, counter: Int, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each block puts one step's next entry into the pool, unless the following step has it.

    Time 0 is the row ``before`` the write, whose entries wait in half ``parity`` of the front.
    """
    ring = open_ring(table, before, steps + 1, 0, 0)
    block = tl.program_id(0).to(tl.int64)
    t, lane = block // ring[2] + 1 - follows, block % ring[2]
    unit = widest_word(source | time_stride | lane_stride | column | size | entries)
    told = source + (t - 1) * time_stride + lane * lane_stride
    told = tl.where(t == 0, entries + (parity * ring[2] + lane) * size, told)
    offsets = tl.arange(0, BLOCK) * unit
    differs, place = t == steps, (1 - parity) * ring[2] + lane
    if t < steps:
        found = column + cell_at(ring, t + 1, lane) * size
        for begin in range(0, size, BLOCK * unit):
            at = begin + offsets
            differs |= some(word(told + at, unit, at < size) != word(found + at, unit, at < size))
        entry = tl.zeros_like(t)
        if differs:
            entry = tl.atomic_add(pointer(counter, Int), 1) + 1
        tl.store(pointer(slots, Int) + cell_at(ring, t, lane), entry)
        place = 2 * ring[2] + (entry - 1) % capacity
    if differs:
        for begin in range(0, size, BLOCK * unit):
            at = begin + offsets
            put_word(entries + place * size + at, word(told + at, unit, at < size), unit, at < size)
