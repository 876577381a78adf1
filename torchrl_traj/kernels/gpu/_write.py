"""Writing rows on CUDA: one launch copies, and one serves each ``store_once`` column."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_traj.kernels import _jobs, plain
from torchrl_traj.kernels._jobs import Copy
from torchrl_traj.kernels._ring import Pool
from torchrl_traj.kernels.gpu import _trust
from torchrl_traj.kernels.gpu._copy import MOST_UNITS, CopyTables, blocks_for
from torchrl_traj.kernels.gpu._copy_kernels import scatter
from torchrl_traj.kernels.gpu._launch import Launch
from torchrl_traj.kernels.gpu._pool_kernels import keep

_WORDS_COMPARED_AT_ONCE = 512


class Writer:
    def __init__(self, rows: int, lanes: int, copies: Sequence[Copy]) -> None:
        self._rows, self._lanes, self._copies = rows, lanes, copies
        device = copies[0].column.device
        records = [copy.record() for copy in copies]
        self._tables = CopyTables(records, [copy.size // copy.unit for copy in records], device)
        self._launch = Launch(scatter, device)

    def __call__(self, sources: Sequence[Tensor], row: int, steps: int, index: Tensor) -> None:
        count = steps * self._lanes
        index_blocks, addresses = blocks_for(count), [source.data_ptr() for source in sources]
        for blocks, tables, some in self._tables.launches(count, addresses):
            place = self._rows, self._lanes, row, steps
            if blocks + index_blocks:
                self._launch(
                    (blocks + index_blocks, 1), *tables, *place, index, index_blocks, *some
                )
            index_blocks = 0


class Keeper:
    def __init__(self, device: torch.device) -> None:
        self._launch = Launch(keep, device, BLOCK=_WORDS_COMPARED_AT_ONCE)

    def __call__(
        self, copy: Copy, source: Tensor, pool: Pool, counter: Tensor,
        row: int, steps: int, follows: bool, parity: int,
    ) -> None:  # fmt: skip
        record, lanes = copy.record(), pool.lanes
        self._launch(
            ((steps + follows) * lanes, 1), len(pool.slots) // lanes, lanes, row, steps,
            int(follows), parity, source.data_ptr(), record.time_stride, record.lane_stride,
            record.column, record.size, pool.slots, pool.entries.data_ptr(), pool.capacity, counter,
        )  # fmt: skip


def writer(rows: int, lanes: int, copies: Sequence[Copy]) -> _jobs.Writer:
    if max(lanes, *[copy.column[0].nbytes for copy in copies]) > MOST_UNITS:
        return plain.Writer(rows, lanes, copies)
    _trust.check(_trust.writes, Writer, plain.Writer, copies[0].column.device)
    return Writer(rows, lanes, copies)


def keeper(device: torch.device) -> Keeper:
    _trust.check(_trust.keeps, Keeper, None, device)
    return Keeper(device)
