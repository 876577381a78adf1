# mypy: allow-untyped-defs
"""The Triton kernels that walk from steps, and gather all their columns."""

import triton.language as tl
from triton.language import int64 as Int

from torchrl_traj.kernels import _jobs, _ring
from torchrl_traj.kernels.gpu._rule import (
    MASKED,
    cell_at,
    chosen,
    complete,
    kernel,
    number,
    open_ring,
    pointer,
    put_word,
    row_at,
    state,
    truth,
    walk,
    word,
)

ADDRESSES = 20  # Results that one launch of ``gather`` fills.
LEARNING, BURN_IN, OPENS = map(tl.constexpr, (_ring.LEARNING, _ring.BURN_IN, _ring.OPENS))
BEGINS, SEEN = tl.constexpr(_ring.BEGINS), tl.constexpr(_jobs.SEEN)
NOTE_WORDS, TAKE_RECORD = map(tl.constexpr, (_jobs.NOTE_WORDS, _jobs.TAKE_RECORD))


@kernel
def note(
    gamma: tl.float64, table: Int, oldest: Int, held: Int, reach: Int, horizon: Int, n: Int,
    serial: Int, steps: Int, roles: Int, count: Int, notes: Int, total: Int,
    sight: Int, checks: Int, reward: Int, width: Int, wide: Int, BLOCK: tl.constexpr,
):  # fmt: skip
    """Walks from each step, sums its rewards, and writes the words that ``_jobs`` names."""
    ring = open_ring(table, oldest, held, reach, horizon)
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = i < count
    step = tl.load(pointer(steps, Int) + i, mask=inside, other=0)
    role = tl.load(pointer(roles + i, tl.uint8), inside & truth(roles != 0), LEARNING)
    is_held = step // ring[2] < held
    t, lane = tl.where(is_held, step // ring[2], 0), step % ring[2]
    behind, ahead, valid = tl.zeros_like(t), tl.zeros_like(t), (role & LEARNING) != 0
    seen = tl.zeros_like(t)
    if (checks != 0) | (reach != 0) | (sight != 0) | (n > 1):
        bits = state(ring, t, lane, inside)
        behind, first = walk(ring, t, lane, bits, reach, inside, -1)
        seen, last = walk(ring, t, lane, bits, tl.maximum(n, sight) - 1, inside, 1)
        ahead = tl.minimum(seen, n - 1)
        seen = tl.where((role != 0) & is_held & ((bits & MASKED) == 0), seen, -1)
        if checks != 0:
            valid = is_held & complete(ring, bits, behind, first, ahead, last)
    flags = valid.to(Int) | ((role & BURN_IN) != 0).to(Int) << 8
    flags |= ((role & OPENS) != 0).to(Int) << 16 | (role == 0).to(Int) << 24
    flags |= ((role & BEGINS) != 0).to(Int) << 32
    row, end, lasting = row_at(ring, t), row_at(ring, t + ahead), serial * ring[2] + step
    words = row, lane, end, lane, ahead + 1, behind, t, lasting, flags, seen
    for index in tl.static_range(NOTE_WORDS):
        tl.store(pointer(notes, Int) + i * NOTE_WORDS + index, words[index], mask=inside)

    for k in range(width):
        result, discount = tl.zeros((BLOCK,), tl.float64), tl.full((), 1.0, tl.float64)
        for lag in range(tl.max(ahead) + 1):
            at, on = cell_at(ring, t + lag, lane) * width + k, inside & (lag <= ahead)
            if wide != 0:
                term = tl.load(pointer(reward, tl.float64) + at, mask=on, other=0)
            else:
                term = tl.load(pointer(reward, tl.float32) + at, mask=on, other=0).to(tl.float64)
            result += discount * term
            discount *= tl.full((), gamma, tl.float64)
        if wide != 0:
            tl.store(pointer(total, tl.float64) + i * width + k, result, mask=inside)
        else:
            tl.store(pointer(total, tl.float32) + i * width + k, result.to(tl.float32), mask=inside)


@kernel
def gather(
    table: Int, oldest: Int, held: Int, parity: Int, notes: Int, steps: Int, records: Int,
    a0: Int, a1: Int, a2: Int, a3: Int, a4: Int, a5: Int, a6: Int, a7: Int,
    a8: Int, a9: Int, a10: Int, a11: Int, a12: Int, a13: Int, a14: Int, a15: Int,
    a16: Int, a17: Int, a18: Int, a19: Int, BLOCK: tl.constexpr,
):  # fmt: skip
    """The grid's second axis is the result, whose address is among ``a0`` and the rest."""
    record = records + 8 * TAKE_RECORD * tl.program_id(1)
    size, count, unit = number(record, 1), number(record, 3), number(record, 11)
    words = size // unit
    begin = tl.program_id(0).to(tl.int64) * BLOCK
    if begin < steps * count * words:
        ring = open_ring(table, oldest, held, 0, 0)
        at = begin + tl.arange(0, BLOCK)
        inside = at < steps * count * words
        own, slot = notes + 8 * NOTE_WORDS * (at // words // count), at // words % count
        flags = word(own + 64, 8, inside)
        if number(record, 12) >= 0:
            source, real = own + number(record, 12), inside
        else:
            extra = tl.where(number(record, 4) != 0, word(own + 32, 8, inside) - 1, 0)
            lane, lag = word(own + 8, 8, inside), number(record, 2) + slot
            depth, t = word(own + 40, 8, inside) + extra, word(own + 48, 8, inside) + extra
            if number(record, 13) != 0:
                t += tl.maximum(tl.minimum(slot, word(own + SEEN, 8, inside)), 0)
                lag -= slot
            real = inside & ((lag >= -depth) | truth(number(record, 5) != 0))
            real = real & (truth(number(record, 6) == 0) | ((flags & 1) != 0))
            source = number(record, 0) + cell_at(ring, t + tl.maximum(lag, -depth), lane) * size
            following, slots, place = number(record, 7), number(record, 8), cell_at(ring, t, lane)
            aside = inside & (lag > 0)
            if slots != 0:
                entry, newest = word(slots + 8 * place, 8, aside), t == held - 1
                place = 2 * ring[2] + (entry - 1) % number(record, 9)
                place = tl.where(newest, parity * ring[2] + lane, place)
                aside = aside & (newest | (entry != 0))
            source = tl.where(aside, following + place * size, source)
        x, exponent = word(source + at % words * unit, unit, real), number(record, 10)
        if number(record, 12) == SEEN:
            x = (slot <= word(own + SEEN, 8, inside)).to(Int)
        padding = truth(exponent != 0) & ((flags >> 24 & 1) != 0)
        x = tl.where(padding & ((x & exponent) == exponent), 0, x)
        addresses = (a0, a1, a2, a3, a4, a5, a6, a7, a8, a9)
        later = (a10, a11, a12, a13, a14, a15, a16, a17, a18, a19)
        put_word(chosen(addresses, later, tl.program_id(1)) + at * unit, x, unit, inside)
