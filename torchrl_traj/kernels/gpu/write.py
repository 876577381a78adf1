# mypy: allow-untyped-defs
"""Writes rows on a GPU. One launch copies the columns, and one serves each ``store_once`` column.

A ``store_once`` column does not store a next entry that equals the following step's own entry. The
other next entries go to its *pool*. The pool's *front* is two rows that take turns to hold the next
entries of the newest row. See ``operands.Pool``.
"""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor
from triton.language import int64 as Int

from torchrl_traj.kernels import jobs, plain
from torchrl_traj.kernels.gpu import trust
from torchrl_traj.kernels.gpu.copy import MOST_UNITS, CopyTables, blocks_for, scatter
from torchrl_traj.kernels.gpu.launch import Launch, helper, kernel, pointer, some
from torchrl_traj.kernels.jobs import Copy
from torchrl_traj.kernels.operands import Pool


@helper
def _differ(one, other, words, WORD: tl.constexpr, BLOCK: tl.constexpr):
    """Returns whether the ``words`` integers at two addresses differ anywhere."""
    unlike = tl.zeros((BLOCK,), tl.int1)
    for begin in range(0, words, BLOCK):
        at = begin + tl.arange(0, BLOCK)
        x = tl.load(pointer(one, WORD) + at, mask=at < words, other=0)
        unlike |= x != tl.load(pointer(other, WORD) + at, mask=at < words, other=0)
    return some(unlike)


@helper
def _copy(source, target, words, WORD: tl.constexpr, BLOCK: tl.constexpr):
    for begin in range(0, words, BLOCK):
        at = begin + tl.arange(0, BLOCK)
        x = tl.load(pointer(source, WORD) + at, mask=at < words)
        tl.store(pointer(target, WORD) + at, x, mask=at < words)


@kernel
def keep(
    rows: Int,
    lanes: Int,
    row: Int,
    steps: Int,
    follows: Int,
    parity: Int,
    source: Int,
    time_stride: Int,
    lane_stride: Int,
    column: Int,
    size: Int,
    entry_ids,
    entries: Int,
    capacity: Int,
    counter,
    BLOCK: tl.constexpr,
):
    """Copies next entries to the pool, except those that equal the following step's own entry.

    Each block handles one step. Time -1 is the row before this write, whose next entries are in
    half ``parity`` of the pool's front. Those of the last row go to the other half.
    """
    block = tl.program_id(0).to(tl.int64)
    time, lane = block // lanes - follows, block % lanes
    nexts = source + time * time_stride + lane * lane_stride
    nexts = tl.where(time < 0, entries + (parity * lanes + lane) * size, nexts)
    wide = ((nexts | column | entries | size) & 7) == 0
    kept, place = time == steps - 1, (1 - parity) * lanes + lane
    if time < steps - 1:
        following = column + ((row + time + 1) % rows * lanes + lane) * size
        if wide:
            kept = _differ(nexts, following, size // 8, tl.int64, BLOCK)
        else:
            kept = _differ(nexts, following, size, tl.uint8, BLOCK)
        number = tl.zeros_like(time)
        if kept:
            number = tl.atomic_add(counter, 1) + 1
        tl.store(entry_ids + (row + rows + time) % rows * lanes + lane, number)
        place = 2 * lanes + (number - 1) % capacity
    if kept & wide:
        _copy(nexts, entries + place * size, size // 8, tl.int64, BLOCK)
    elif kept:
        _copy(nexts, entries + place * size, size, tl.uint8, BLOCK)


_WORDS_COMPARED_AT_ONCE = 512


class Writer:
    """Implements ``jobs.Writer``, with the kernel ``scatter``."""

    def __init__(self, rows: int, lanes: int, copies: Sequence[Copy]) -> None:
        self._rows, self._lanes, self._copies = rows, lanes, copies
        device = copies[0].column.device
        records = [copy.record() for copy in copies]
        self._tables = CopyTables(records, [copy.size // copy.unit for copy in records], device)
        self._launch = Launch(scatter, device)

    def __call__(self, sources: Sequence[Tensor], row: int, steps: int, index: Tensor) -> None:
        count = steps * self._lanes
        index_blocks, addresses = blocks_for(count), [source.data_ptr() for source in sources]
        for blocks, tables, given in self._tables.launches(count, addresses):
            place = self._rows, self._lanes, row, steps
            if blocks + index_blocks:
                self._launch(
                    (blocks + index_blocks, 1), *tables, *place, index, index_blocks, *given
                )
            index_blocks = 0  # Only the first launch writes the index.


class PoolWriter:
    """Implements ``jobs.PoolWriter``, with the kernel ``keep``."""

    def __init__(self, device: torch.device) -> None:
        self._launch = Launch(keep, device, BLOCK=_WORDS_COMPARED_AT_ONCE)

    def __call__(
        self,
        copy: Copy,
        source: Tensor,
        pool: Pool,
        counter: Tensor,
        row: int,
        steps: int,
        follows: bool,
        parity: int,
    ) -> None:
        record, lanes = copy.record(), pool.lanes
        self._launch(
            ((steps + follows) * lanes, 1),
            len(pool.entry_ids) // lanes,
            lanes,
            row,
            steps,
            int(follows),
            parity,
            source.data_ptr(),
            record.time_stride,
            record.lane_stride,
            record.column,
            record.size,
            pool.entry_ids,
            pool.entries.data_ptr(),
            pool.capacity,
            counter,
        )


def writer(rows: int, lanes: int, copies: Sequence[Copy]) -> jobs.Writer:
    """Returns a tested ``Writer``, or the plain one if the sizes are too large for the kernel."""
    if max(lanes, *[copy.column[0].nbytes for copy in copies]) > MOST_UNITS:
        return plain.Writer(rows, lanes, copies)
    trust.check(trust.writes, Writer, plain.Writer, copies[0].column.device)
    return Writer(rows, lanes, copies)


def pool_writer(device: torch.device) -> PoolWriter:
    """Returns a ``PoolWriter``, after testing its kernel on this device."""
    trust.check(trust.keeps, PoolWriter, None, device)
    return PoolWriter(device)
