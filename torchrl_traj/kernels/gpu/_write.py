"""Writing rows on CUDA: one launch copies, one marks, and one serves each ``store_once`` column."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_traj.kernels._jobs import COPY_RECORD, Copy
from torchrl_traj.kernels._ring import Pool, Rule
from torchrl_traj.kernels.gpu._launch import launcher, table
from torchrl_traj.kernels.gpu._trust import trusted
from torchrl_traj.kernels.gpu._write_kernels import ADDRESSES, copy, keep, mark

_BLOCK = 512


class Writer:
    def __init__(self, rule: Rule, copies: Sequence[Copy]) -> None:
        self._rule, self._copies, device = rule, copies, rule.device
        records = [copy.record() for copy in copies]
        self._tables = table(rule.table(), device), table(sum(records, []), device)
        self._row_words = rule.lanes * max(-(-record[1] // 8) for record in records)
        self._copy, self._mark, self._keep = [
            launcher(k, device, _BLOCK) for k in (copy, mark, keep)
        ]

    def __call__(
        self, sources: Sequence[Tensor], row: int, steps: int, marks: Tensor | None, first: int
    ) -> Tensor:
        rule, count = self._rule, len(sources)
        index = torch.empty(steps * rule.lanes, 2, dtype=torch.int64, device=rule.device)
        addresses = [source.data_ptr() for source in sources] + [0] * ADDRESSES
        ring, records = self._tables[0].data_ptr(), self._tables[1].data_ptr()
        for at in range(0, count, ADDRESSES):
            self._copy(
                (-(-steps * self._row_words // _BLOCK), min(count - at, ADDRESSES)), (), ring, row,
                steps, records + 8 * COPY_RECORD * at, *addresses[at : at + ADDRESSES],
            )  # fmt: skip
        self._mark(
            (-(-steps * rule.lanes // _BLOCK), 1), (), ring, (row - 1) % rule.rows, steps,
            0 if marks is None else marks.data_ptr(), first, index.data_ptr(),
            int(rule.marks_starts and marks is None),
        )  # fmt: skip
        return index

    def keep(
        self, told: Copy, source: Tensor, pool: Pool, counter: Tensor,
        row: int, steps: int, follows: bool, parity: int,
    ) -> None:  # fmt: skip
        """Fills a pool for rows that were just written. See ``kernels.Keeper``."""
        column, size, *strides = told.record()
        self._keep(
            ((steps + follows) * pool.lanes, 1), (), self._tables[0].data_ptr(),
            (row - 1) % self._rule.rows, steps, int(follows), parity, source.data_ptr(), *strides,
            column, size, pool.slots.data_ptr(), pool.entries.data_ptr(), pool.capacity,
            counter.data_ptr(),
        )  # fmt: skip


def writer(rule: Rule, copies: Sequence[Copy]) -> Writer:
    return trusted(Writer, "write", rule.device)(rule, copies)
