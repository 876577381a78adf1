"""Making ages in Numba, from flags of the usual kind. ``plain.links`` states the rule."""

from __future__ import annotations

import numpy as np

from torchrl_traj.kernels import _jobs, plain
from torchrl_traj.kernels._jobs import SimpleFlags
from torchrl_traj.kernels._ring import (
    CUT_AFTER,
    CUT_BEFORE,
    DONE,
    MOST_AGE,
    RESUMES,
    START,
    TERMINATED,
    Ages,
    Head,
    Rule,
)
from torchrl_traj.kernels.cpu._intrinsics import (
    BYTE,
    INT32,
    INT64,
    compiled,
    inline,
    kernel,
    read,
    write,
)
from torchrl_traj.kernels.cpu._ring import RING, CpuRing, rings_of


@inline
def _is_set(flag: int, cell: int) -> bool:
    return flag != 0 and read(flag, cell, BYTE) != 0


@inline
def _parted_by_id(flags: SimpleFlags, before: int, cell: int) -> bool:
    ids = flags.traj_ids
    return ids != 0 and read(ids, before, INT64) != read(ids, cell, INT64)


@inline
def _count(counts: int, before: int, cell: int, linked: bool, real: bool) -> None:
    count = min(read(counts, before, INT32) + 1, MOST_AGE) if linked else 0
    write(counts, cell, np.int32(count if real else -1))


@kernel
def _make_ages(
    ring: CpuRing, flags: SimpleFlags, renumbers: int,
    row: int, steps: int, follows: int, kept: int, first: int,
) -> int:  # fmt: skip
    """Returns 0, and makes nothing, if a rule that ``renumbers`` ids may have to."""
    cells = ring.rows * ring.lanes
    for at in range(row * ring.lanes, (row + steps * renumbers) * ring.lanes):
        before, cell = (at - ring.lanes) % cells, at % cells
        if _parted_by_id(flags, before, cell) and not _is_set(flags.is_init, cell):
            return 0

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
            parted = cut or is_init or _parted_by_id(flags, before, cell)
            resumes = follows != 0 and was_real and real and not parted
            linked = resumes and earlier & DONE == 0
            resumes = resumes if flags.is_init else linked
            write(ring.marks, cell, np.uint8(marks | resumes * RESUMES))
            _count(ring.age, before, cell, linked, real)
            if ring.memory != ring.age:
                _count(ring.memory, before, cell, resumes, real)
        row = row + 1 if row + 1 < ring.rows else 0
        follows, first = 1, 0
    return 1


class Ager:
    def __init__(self, rule: Rule, ages: Ages, flags: SimpleFlags) -> None:
        self._rule, self._ages = rule, ages
        self._fixed = rings_of(ages)(Head(0, 0)), flags, bool(rule.ends)
        self._kernel = compiled(_make_ages, ring=RING, flags=flags)

    def __call__(self, row: int, steps: int, follows: bool, kept: int, first: int) -> None:
        if not self._kernel(*self._fixed, row, steps, follows, kept, first):
            plain.make_ages(self._rule, self._ages, row, steps, follows, kept, first)


def ager(rule: Rule, ages: Ages) -> _jobs.Ager:
    flags = SimpleFlags.of(rule)
    return plain.ager(rule, ages) if flags is None else Ager(rule, ages, flags)
