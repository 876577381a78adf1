"""Computes ages and marks, and compares observations between writes, in Numba.

It repeats the boundary rule of ``plain/links.py`` for the usual flags, which have one bool for each
step. Other flags go to plain PyTorch. ``kernels/operands.py`` defines ages, marks and cells.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels import jobs, plain
from torchrl_traj.kernels.cpu.held import RING, CpuRing, rings_of
from torchrl_traj.kernels.cpu.intrinsics import (
    BYTE,
    INT32,
    INT64,
    address,
    clear,
    compiled,
    helper,
    inline,
    kernel,
    read,
    record,
    table,
    write,
)
from torchrl_traj.kernels.jobs import PairRecord, SimpleFlags
from torchrl_traj.kernels.operands import (
    CUT_AFTER,
    CUT_BEFORE,
    DONE,
    MOST_AGE,
    RESUMES,
    START,
    TERMINATED,
    Ages,
    Head,
    ObservationPair,
    Rule,
    Seam,
)


@inline
def _is_set(flag: int, cell: int) -> bool:
    """Returns whether the flag column at an address is set at a cell; False if the address is 0."""
    return flag != 0 and read(flag, cell, BYTE) != 0


@inline
def _parted_by_id(flags: SimpleFlags, before: int, cell: int) -> bool:
    ids = flags.traj_ids
    return ids != 0 and read(ids, before, INT64) != read(ids, cell, INT64)


@inline
def _count(counts: int, before: int, cell: int, linked: bool, real: bool) -> None:
    """Writes a cell's age: one more than at ``before`` if linked, 0 if not, and -1 on padding."""
    count = min(read(counts, before, INT32) + 1, MOST_AGE) if linked else 0
    write(counts, cell, np.int32(count if real else -1))


@kernel
def _make_ages(
    ring: CpuRing,
    flags: SimpleFlags,
    renumbers: int,
    row: int,
    steps: int,
    follows: int,
    kept: int,
    first: int,
    jumps: int,
    tally: int,
) -> int:
    """Does the work of ``jobs.AgeUpdater``, which explains the arguments, and returns 1.

    ``renumbers`` says that a link may survive a change of trajectory id (see ``Rule.ends``). If
    such a change occurs in these rows, the kernel writes nothing and returns 0, so that plain
    PyTorch can decide. ``jumps`` and ``tally`` are the addresses of a ``Seam``'s tensors, or 0.
    """
    cells = ring.rows * ring.lanes
    for at in range(row * ring.lanes, (row + steps * renumbers) * ring.lanes):
        before, cell = (at - ring.lanes) % cells, at % cells
        if _parted_by_id(flags, before, cell) and not _is_set(flags.is_init, cell):
            return 0

    cuts = strays = 0
    for _ in range(steps):
        back = ring.lanes if row else ring.lanes - cells
        for cell in range(row * ring.lanes, (row + 1) * ring.lanes):
            before = cell - back
            earlier, was_real = read(ring.marks, before, BYTE), read(ring.age, before, INT32) >= 0
            marks = read(ring.marks, cell, BYTE) & kept | first
            real, is_init = (
                not flags.mask or _is_set(flags.mask, cell),
                _is_set(flags.is_init, cell),
            )

            done, terminated = _is_set(flags.done, cell), _is_set(flags.terminated, cell)
            if not flags.done:
                done = _is_set(flags.truncated, cell)
            elif not flags.terminated:
                terminated = done and not _is_set(flags.truncated, cell)
            marks |= (done or terminated) * DONE | terminated * TERMINATED

            if flags.is_init:
                marks = marks & ~START | is_init * START
            elif follows and not kept & START:
                marks |= START if earlier & (DONE if was_real else START) else 0

            cut = earlier & CUT_AFTER != 0 or marks & CUT_BEFORE != 0
            resumes = follows != 0 and was_real and real and not (cut or is_init)
            resumes = resumes and (flags.is_init != 0 or earlier & DONE == 0)
            if resumes and _parted_by_id(flags, before, cell):
                resumes = False
                strays += earlier & DONE == 0
            if resumes and _is_set(jumps, cell - row * ring.lanes):
                resumes, marks = False, marks | CUT_BEFORE
                cuts += 1
            linked = resumes and earlier & DONE == 0
            write(ring.marks, cell, np.uint8(marks | resumes * RESUMES))
            _count(ring.age, before, cell, linked, real)
            if ring.memory != ring.age:
                _count(ring.memory, before, cell, resumes, real)
        row = row + 1 if row + 1 < ring.rows else 0
        follows, first, jumps = 1, 0, 0
    if tally:
        has_ends = (flags.done | flags.terminated | flags.truncated) != 0
        write(tally, 0, read(tally, 0, INT64) + cuts)
        write(tally, 1, read(tally, 1, INT64) + strays * has_ends)
    return 1


class AgeUpdater:
    """Implements ``jobs.AgeUpdater`` for flags that have one bool for each step."""

    def __init__(self, rule: Rule, ages: Ages, flags: SimpleFlags) -> None:
        self._rule, self._ages = rule, ages
        self._fixed = rings_of(ages)(Head(0, 0)), flags, bool(rule.ends)
        self._kernel = compiled(_make_ages, ring=RING, flags=flags)

    def __call__(
        self, row: int, steps: int, follows: bool, kept: int, first: int, seam: Seam | None = None
    ) -> None:
        jumps = 0 if seam is None or seam.jumps is None else seam.jumps.data_ptr()
        tally = 0 if seam is None else seam.tally.data_ptr()
        if not self._kernel(*self._fixed, row, steps, follows, kept, first, jumps, tally):
            plain.make_ages(self._rule, self._ages, row, steps, follows, kept, first, seam)


def age_updater(rule: Rule, ages: Ages) -> jobs.AgeUpdater:
    flags = SimpleFlags.of(rule)
    return plain.age_updater(rule, ages) if flags is None else AgeUpdater(rule, ages, flags)


@inline
def _same_bytes(one: int, other: int, size: int) -> bool:
    unequal = 0
    for word in range(size // 8):
        unequal |= read(one, word, INT64) ^ read(other, word, INT64)
    for byte in range(size - size % 8, size):
        unequal |= read(one, byte, BYTE) ^ read(other, byte, BYTE)
    return unequal == 0


@inline
def _bits(start: int, size: int) -> int:
    """Returns the ``size`` bytes at an address as a little-endian integer."""
    bits = 0
    for byte in range(size):
        bits |= np.int64(read(start, byte, BYTE)) << 8 * byte  # type: ignore[assignment]
    return bits


@helper
def _unlike(pair: PairRecord, following: int, own: int, before: int) -> bool:
    """Returns whether the observations at two addresses differ, as ``plain.unlike`` does.

    It compares floats by their bits: NaN equals NaN, and 0 equals -0. ``before`` is the cell whose
    end flags apply.
    """
    sign = 1 << 8 * pair.element - 1
    differs, is_given = False, pair.infinity == 0
    for i in range(pair.numbers):
        a = _bits(following + i * pair.element, pair.element)
        b = _bits(own + i * pair.element, pair.element)
        same = a == b
        if pair.infinity:
            a, b = a & ~sign, b & ~sign
            same = same or min(a, b) > pair.infinity or a | b == 0
            is_given = is_given or a <= pair.infinity
        flag = before * pair.agents + i * pair.agents // pair.numbers
        differs = differs or not (
            same or _is_set(pair.ended, flag) or _is_set(pair.also_ended, flag)
        )
        if differs and is_given:
            return True
    return False


@kernel
def _compare(
    observation_pairs: int, count: int, rows: int, lanes: int, jumps: int, row: int
) -> int:
    """Sets ``jumps`` for each lane in which ``row`` does not continue the row before."""
    clear(jumps, lanes)
    for index in range(count):
        pair = record(PairRecord, observation_pairs, index)
        size = pair.numbers * pair.element
        for lane in range(lanes):
            before = place = (row - 1 if row else rows - 1) * lanes + lane
            if pair.entry_ids:
                entry_id = read(pair.entry_ids, before, INT64)
                if not entry_id:
                    continue
                place = 2 * lanes + (entry_id - 1) % pair.capacity
            following, own = pair.following + place * size, pair.own + (row * lanes + lane) * size
            if not _same_bytes(following, own, size) and _unlike(pair, following, own, before):
                write(jumps, lane, np.uint8(1))
    return count


class Comparer:
    """Implements ``jobs.Comparer``. Each call overwrites the result of the one before."""

    def __init__(self, records: list[PairRecord], ages: Ages) -> None:
        self._table, self._kernel = table(records), compiled(_compare)
        self._jumps = ages.marks.new_empty(ages.lanes, dtype=torch.bool)
        shape = ages.rows, ages.lanes
        self._fixed = address(self._table), len(records), *shape, self._jumps.data_ptr()

    def __call__(self, row: int) -> Tensor:
        self._kernel(*self._fixed, row)
        return self._jumps


def comparer(observation_pairs: Sequence[ObservationPair], ages: Ages) -> jobs.Comparer:
    records = [found for pair in observation_pairs if (found := PairRecord.of(pair))]
    return (
        Comparer(records, ages)
        if len(records) == len(observation_pairs)
        else plain.comparer(observation_pairs, ages)
    )
