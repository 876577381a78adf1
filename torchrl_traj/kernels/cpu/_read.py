"""Walking and gathering in Numba. The kernel moves bytes, so one compilation serves any columns."""

from __future__ import annotations

import functools
import math
from array import array

import numba
import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels._jobs import (
    END_PLACE,
    NOTE_WORDS,
    PADDING,
    PLACE,
    SEEN,
    TAKE_RECORD,
    VALID,
    Reading,
    Results,
)
from torchrl_traj.kernels._ring import BEGINS, BURN_IN, LEARNING, MASKED, OPENS, Head
from torchrl_traj.kernels.cpu._intrinsics import (
    compiled,
    helper,
    inline,
    kernel,
    move,
    prefetch,
    read,
    write,
)
from torchrl_traj.kernels.cpu._rule import (
    Ring,
    cell_at,
    complete,
    copy_entry,
    number,
    open_ring,
    request_state,
    row_at,
    state,
    walk,
    word,
)
from torchrl_traj.kernels.cpu._threads import in_threads, shares

_CACHED_BYTES = 1 << 16  # Results of a block of steps, whose sources then stay in the cache.
_BYTES_PER_THREAD = 1 << 22
_AHEAD = 24  # Entries that are being loaded while one is copied.


@inline
def _note(
    ring: Ring, step: int, role: int, n: int, sight: int, checks: int, serial: int, notes: int
) -> None:
    """Walks from a step, and writes the words whose offsets ``_jobs`` names."""
    t, lane = divmod(step, ring.lanes)
    held = t < ring.length
    t = t if held else 0
    behind, ahead, seen, valid = 0, 0, 0, role & LEARNING != 0
    if checks or ring.reach or sight or n > 1:
        bits = state(ring, t, lane)
        behind, oldest = walk(ring, t, lane, bits, ring.reach, -1)
        seen, newest = walk(ring, t, lane, bits, max(n, sight) - 1, 1)
        ahead, seen = min(seen, n - 1), seen if role and held and not bits & MASKED else -1
        if checks:
            valid = held and complete(ring, bits, behind, oldest, ahead, newest)
    flags = valid | (role & BURN_IN != 0) << 8 | (role & OPENS != 0) << 16 | (role == 0) << 24
    flags |= (role & BEGINS != 0) << 32
    row, end, lasting = row_at(ring, t), row_at(ring, t + ahead), serial * ring.lanes + step
    words = row, lane, end, lane, ahead + 1, behind, t, lasting, flags, seen
    for index in range(NOTE_WORDS):
        write(notes, index, words[index])


@inline
def _source(ring: Ring, record: int, notes: int, slot: int, parity: int) -> int:
    """The address of one entry of a take, or 0 if it is zeros."""
    column, size, lag = number(record, 0), number(record, 1), number(record, 2) + slot
    lane, depth, t = number(notes, 1), number(notes, 5), number(notes, 6)
    if number(record, 13):
        t, lag = t + max(min(slot, number(notes + SEEN, 0)), 0), number(record, 2)
    if number(record, 4):
        t, depth = t + number(notes, 4) - 1, depth + number(notes, 4) - 1
    if (lag < -depth and not number(record, 5)) or (
        number(record, 6) and not word(notes + VALID, 1)
    ):
        return 0
    if lag > 0:
        following, slots, capacity = number(record, 7), number(record, 8), number(record, 9)
        if not slots:
            return following + cell_at(ring, t, lane) * size
        if t == ring.length - 1:
            return following + (parity * ring.lanes + lane) * size
        entry = number(slots, cell_at(ring, t, lane))
        if entry:
            return following + (2 * ring.lanes + (entry - 1) % capacity) * size
    return column + cell_at(ring, t + max(lag, -depth), lane) * size


@inline
def _copy_entries(column: int, size: int, places: int, lanes: int, steps: int, target: int) -> None:
    """Copies a column's entries at the (row, lane) that each step's notes have at ``places``."""
    for i in range(-_AHEAD, steps):
        if i + _AHEAD < steps:
            later = places + 8 * NOTE_WORDS * (i + _AHEAD)
            at = (number(later, 0) * lanes + number(later, 1)) * size
            prefetch(column, at)
            if size > 8:
                prefetch(column, at + min(size, 128) - 1)
        if i >= 0:
            own = places + 8 * NOTE_WORDS * i
            at = (number(own, 0) * lanes + number(own, 1)) * size
            copy_entry(target + i * size, column + at, size)


@helper
def _gather(ring: Ring, record: int, notes: int, steps: int, target: int, parity: int) -> None:
    """Fills one result for a block of steps."""
    size, count, note = number(record, 1), number(record, 3), number(record, 12)
    stride = 8 * NOTE_WORDS
    if note == SEEN:
        for i in range(steps):
            for slot in range(count):
                write(
                    target, i * count + slot, np.uint8(slot <= number(notes + i * stride + SEEN, 0))
                )
    elif note >= 0:
        if size == 1 and count == 1:
            for i in range(steps):
                move(target + i, notes + i * stride + note, 1)
        else:
            for i in range(steps):
                for slot in range(count):
                    copy_entry(target + (i * count + slot) * size, notes + i * stride + note, size)
    elif count == 1 and not (number(record, 2) | number(record, 6)):  # There is nothing to decide.
        places = notes + (END_PLACE if number(record, 4) else PLACE)
        # With a constant for the size, the compiler makes a loop for it.
        if size == 1:
            _copy_entries(number(record, 0), 1, places, ring.lanes, steps, target)
        elif size == 4:
            _copy_entries(number(record, 0), 4, places, ring.lanes, steps, target)
        else:
            _copy_entries(number(record, 0), size, places, ring.lanes, steps, target)
    else:
        for i in range(steps):
            own = notes + i * stride
            if i + _AHEAD < steps:
                later = _source(ring, record, own + _AHEAD * stride, count - 1, parity)
                prefetch(later, 0)
                prefetch(later, min(size, 128) - 1)
            for slot in range(count):
                at = target + (i * count + slot) * size
                source = _source(ring, record, own, slot, parity)
                if source:
                    copy_entry(at, source, size)
                else:
                    _clear(at, size)
    exponent, unit = number(record, 10), number(record, 11)
    if not exponent:
        return
    for i in range(steps):
        if word(notes + i * stride + PADDING, 1):
            for element in range(target + i * count * size, target + (i + 1) * count * size, unit):
                if word(element, unit) & exponent == exponent:  # NaN or infinity
                    _clear(element, unit)


@inline
def _clear(address: int, size: int) -> None:
    for byte in range(size):
        write(address, byte, np.uint8(0))


@inline
def _sum(
    ring: Ring, notes: int, gamma: float, reward: int, width: int, wide: int, total: int
) -> None:
    for k in range(width):
        result, discount = 0.0, 1.0
        for lag in range(number(notes, 4)):
            at = cell_at(ring, number(notes, 6) + lag, number(notes, 1)) * width + k
            term = read(reward, at, 0.0) if wide else np.float64(read(reward, at, np.float32(0)))
            result, discount = result + discount * term, discount * gamma
        if wide:
            write(total, k, result)
        else:
            write(total, k, np.float32(result))


@kernel
def _read(
    gamma: float, table: int, oldest: int, held: int, reach: int, horizon: int, parity: int,
    serial: int, n: int, steps: int, roles: int, targets: int, records: int, count: int,
    sight: int, checks: int, block: int, reward: int, width: int, wide: int,
    start: int, stop: int,
) -> int:  # fmt: skip
    ring = open_ring(table, oldest, held, reach, horizon)
    scratch = np.empty(block * NOTE_WORDS, np.int64)
    notes = np.int64(scratch.ctypes.data)
    for begin in range(start, stop, block):
        size = min(block, stop - begin)
        for i in range(-8, size):
            if i + 8 < size and (checks or reach or sight or n > 1):
                t, lane = divmod(number(steps, begin + i + 8), ring.lanes)
                for near in range(
                    max(t - min(reach, 4), 0), min(t + max(min(n, 4), min(sight, 16)), held)
                ):
                    request_state(ring, near, lane)
                    prefetch(reward, cell_at(ring, near, lane) * width * (4 << wide))
            if i >= 0:
                role = word(roles + begin + i, 1) if roles else LEARNING
                step, own = number(steps, begin + i), notes + 8 * NOTE_WORDS * i
                _note(ring, step, role, n, sight, checks, serial, own)
        for i in range(size if reward else 0):
            total = number(targets, count) + (begin + i) * width * (4 << wide)
            _sum(ring, notes + 8 * NOTE_WORDS * i, gamma, reward, width, wide, total)
        for result in range(count):
            record = records + 8 * TAKE_RECORD * result
            target = number(targets, result) + begin * number(record, 1) * number(record, 3)
            _gather(ring, record, notes, size, target, parity)
    return scratch[0]  # Reading it here keeps it alive until its address is no longer in use.


class Reader:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._kernel = reading, compiled(_read, numba.float64)
        records, reward = reading.table(), reading.reward
        self._rule = array("q", reading.rule.table())
        self._records = array("q", [field for record in records for field in record])
        self._bytes = max(sum(record[1] * record[3] for record in records), 1)
        self._results, self._table = Results(reading), self._rule.buffer_info()[0]
        self._fixed = (
            *(self._records.buffer_info()[0], len(records), reading.sight, reading.checks),
            min(max(_CACHED_BYTES // self._bytes, 1), 256),
            *((0, 0, 0) if reward is None else (reward.data_ptr(), math.prod(reward.shape[1:]))),
            *(() if reward is None else (reward.dtype is torch.float64,)),
        )

    def __call__(
        self, head: Head, steps: Tensor, roles: Tensor | None, n: int, gamma: float, pin: bool
    ) -> list[Tensor]:
        count = steps.numel()
        size = count * self._bytes
        if size >> 20:
            _keep_mapped(size >> 20)
        results = self._results(steps.shape, pin)
        targets = array("q", [result.data_ptr() for result in results])
        arguments = (
            gamma, self._table, *head[:6], n, steps.data_ptr(),
            0 if roles is None else roles.data_ptr(), targets.buffer_info()[0], *self._fixed,
        )  # fmt: skip
        threads = size // _BYTES_PER_THREAD
        if threads <= 1 or (threads := min(threads, torch.get_num_threads())) == 1:
            self._kernel(*arguments, 0, count)
        else:
            in_threads(self._kernel, [(*arguments, *part) for part in shares(count, threads, 1)])
        return results


reader = Reader


@functools.cache
def _keep_mapped(megabytes: int) -> None:
    """Lets a freed batch of this size serve the next one, whose page faults would triple its cost.

    glibc hands free memory back to the system once it exceeds twice the largest block freed so
    far, counting blocks up to 32 MiB. A batch is several blocks, so one untouched block of its
    whole size is freed here.
    """
    torch.empty(min(megabytes, 31) << 20, dtype=torch.uint8, device="cpu")
