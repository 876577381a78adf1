"""Copies new rows into the ring's columns, in Numba.

The kernel copies raw bytes, so one compilation serves columns of any shape and dtype.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from torch import Tensor

from torchrl_traj.kernels.cpu.intrinsics import (
    INT64,
    address,
    compiled,
    copy_entry,
    kernel,
    move,
    read,
    record,
    table,
    write,
)
from torchrl_traj.kernels.jobs import Copy, CopyRecord
from torchrl_traj.kernels.plain import write as plain

# A source whose time axis is innermost is transposed in strips of this many rows, which stay in the
# CPU's cache.
_ROWS_AT_ONCE = 16


@kernel
def _write(
    rows: int, lanes: int, copies: int, count: int, sources: int, row: int, steps: int, index: int
) -> int:
    """Copies ``steps`` rows of ``count`` columns, and writes each step's (row, lane) to ``index``.

    ``copies`` is the address of the ``CopyRecord`` table, and ``sources`` that of an array with the
    address of each source.
    """
    time = 0
    while time < steps:
        strip = min(_ROWS_AT_ONCE, steps - time, rows - row)
        for column in range(count):
            copy = record(CopyRecord, copies, column)
            source = read(sources, column, INT64) + time * copy.time_stride
            target, row_size = copy.column + row * lanes * copy.size, lanes * copy.size
            if copy.lane_stride == copy.size:
                for t in range(strip):
                    move(target + t * row_size, source + t * copy.time_stride, row_size)
                continue
            for lane in range(lanes):
                for t in range(strip):
                    entry = source + t * copy.time_stride + lane * copy.lane_stride
                    copy_entry(target + t * row_size + lane * copy.size, entry, copy.size)
        for t in range(strip):
            for lane in range(lanes):
                at = 2 * ((time + t) * lanes + lane)
                write(index, at, row + t)
                write(index, at + 1, lane)
        time, row = time + strip, (row + strip) % rows
    return steps


class Writer:
    """Implements ``jobs.Writer`` with one kernel call for all columns."""

    def __init__(self, rows: int, lanes: int, copies: Sequence[Copy]) -> None:
        self._copies, self._kernel = copies, compiled(_write)
        self._table = table(copy.record() for copy in copies)
        self._fixed = rows, lanes, address(self._table), len(copies)

    def __call__(self, sources: Sequence[Tensor], row: int, steps: int, index: Tensor) -> None:
        addresses = array("q", [*map(Tensor.data_ptr, sources)])
        self._kernel(*self._fixed, address(addresses), row, steps, index.data_ptr())


writer, pool_writer = Writer, plain.pool_writer
