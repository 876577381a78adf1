"""Writing rows in Numba. The kernel moves bytes, so one compilation serves any columns."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels._jobs import COPY_RECORD, Copy
from torchrl_traj.kernels._ring import DONE, MASKED, START, Rule
from torchrl_traj.kernels.cpu._intrinsics import compiled, inline, kernel, move, write
from torchrl_traj.kernels.cpu._rule import (
    Ring,
    cell_at,
    copy_entry,
    number,
    open_ring,
    row_at,
    state,
    word,
)

_ROWS_AT_ONCE = 16  # A source that has time innermost is turned in strips that stay in the cache.


@inline
def _copy_column(ring: Ring, record: int, source: int) -> None:
    column, size = number(record, 0), number(record, 1)
    time_stride, lane_stride = number(record, 2), number(record, 3)
    for begin in range(1, ring.length, _ROWS_AT_ONCE):
        end = min(begin + _ROWS_AT_ONCE, ring.length)
        if lane_stride == size:
            for t in range(begin, end):
                target = column + cell_at(ring, t, 0) * size
                move(target, source + (t - 1) * time_stride, ring.lanes * size)
        else:
            for lane in range(ring.lanes):
                for t in range(begin, end):
                    entry = source + (t - 1) * time_stride + lane * lane_stride
                    copy_entry(column + cell_at(ring, t, lane) * size, entry, size)


@kernel
def _write(
    table: int, records: int, count: int, marks_starts: int,
    sources: int, before: int, steps: int, marks: int, first: int, index: int,
) -> int:  # fmt: skip
    """Time 0 is the physical row ``before`` the write, and its rows are times 1 to ``steps``."""
    ring = open_ring(table, before, steps + 1, 0, 0)
    for column in range(count):
        _copy_column(ring, records + 8 * COPY_RECORD * column, number(sources, column))
    for t in range(1, steps + 1):
        for lane in range(ring.lanes):
            at = (t - 1) * ring.lanes + lane
            bits = (word(marks + at, 1) if marks else 0) | (first if t == 1 else 0)
            if marks_starts and not marks:
                earlier = state(ring, t - 1, lane)
                if earlier & (START if earlier & MASKED else DONE):
                    bits |= START
            write(ring.marks, cell_at(ring, t, lane), np.uint8(bits))
            write(index, 2 * at, row_at(ring, t))
            write(index, 2 * at + 1, lane)
    return steps


class Writer:
    def __init__(self, rule: Rule, copies: Sequence[Copy]) -> None:
        self._rule, self._copies, self._kernel = rule, copies, compiled(_write)
        records = [field for copy in copies for field in copy.record()]
        self._tables = array("q", rule.table()), array("q", records)
        self._fixed = *[x.buffer_info()[0] for x in self._tables], len(copies), rule.marks_starts

    def __call__(
        self, sources: Sequence[Tensor], row: int, steps: int, marks: Tensor | None, first: int
    ) -> Tensor:
        rows, lanes, device = self._rule[:3]
        index = torch.empty(steps * lanes, 2, dtype=torch.int64, device=device)
        addresses = array("q", [source.data_ptr() for source in sources])
        self._kernel(
            *self._fixed, addresses.buffer_info()[0], (row - 1) % rows, steps,
            0 if marks is None else marks.data_ptr(), first, index.data_ptr(),
        )  # fmt: skip
        return index


writer = Writer
