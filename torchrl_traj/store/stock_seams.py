"""Cuts links between the writes of a *stock* buffer, which is one of TorchRL's own.

A *seam* is where a write meets the one before, and the link there is cut if the observations do not
agree. A stock buffer reports each write, and we only note its position. The observations are
compared at the next read, so that writes stay cheap.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels.operands import CUT_BEFORE, Seam
from torchrl_traj.keys import Keys, Path
from torchrl_traj.observations import require_observations
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.saving.state import State
from torchrl_traj.store.arrays import Arrays
from torchrl_traj.store.seams import STOCK_ADVICE, Seams

_NO_CELLS = torch.zeros(0, dtype=torch.int64, device="cpu")


class _Write(NamedTuple):
    # It counts from when the buffer was built or emptied, and includes this write.
    rows_written: int
    steps: int  # It is the number of steps in this write, over all lanes.


class _Comparison(NamedTuple):
    """The objects that compare the seams of the table ``stored`` under these ``keys``.

    ``marked`` has the same columns, and the side arrays in which ``seams`` records its cuts.
    """

    stored: Table
    keys: Keys
    marked: Table
    seams: Seams


class StockSeams:
    """Remembers the writes that were not compared yet, and the cuts that were found."""

    _marks_to_clear: np.ndarray | Tensor

    def __init__(self) -> None:
        self._arrays = Arrays()
        self._waiting: deque[_Write] = deque()
        # So many rows had been written at the last read. The marks of later rows are outdated.
        self._rows_marked = 0
        self._replaced: set[Path] = set()  # These entries were edited since the last seam.
        self._comparison: _Comparison | None = None
        self._marks: Tensor | None = None
        # Cuts from a checkpoint wait here until the storage's shape is known.
        self._loaded_cuts: Tensor | None = None

    def marks(self, cells: int, device: torch.device) -> Tensor:
        """Returns a byte for each cell, with ``CUT_BEFORE`` set if the link to that step is cut."""
        self._marks = self._arrays.bare("ring.marks", [cells], torch.uint8, device)
        # NumPy clears a few cells several times faster.
        self._marks_to_clear = self._marks.numpy() if self._marks.is_cpu else self._marks
        return self._marks

    def note_write(self, rows_written: int, steps: int, capacity: int) -> None:
        self._waiting.append(_Write(rows_written, steps))
        if len(self._waiting) > capacity:  # The steps of the oldest write are gone.
            self._waiting.popleft()

    def note_replaced(self, paths: Iterable[Path]) -> None:
        self._replaced.update(path[1:] if path[0] == "next" else path for path in paths)

    def catch_up(self, ring: Ring, keys: Keys | None, scores: Collection[Path]) -> None:
        """Compares the seams of the writes since the last read, and marks the links that are cut.

        Without ``keys``, it only clears the marks of the new rows.
        """
        is_current = ring.written == self._rows_marked and not self._waiting
        if not ring.size or (is_current and self._loaded_cuts is None):
            return
        marks = self._marks
        assert marks is not None  # The store called ``marks`` when it built this ring's table.
        if self._loaded_cuts is not None:
            self._restore(self._loaded_cuts, marks)
        writes = self._writes_since_emptied(ring.lanes)
        is_later = ring.written >= self._rows_marked
        first_new = max(self._rows_marked - ring.head.serial, 0) if is_later else 0
        cells = self._marks_to_clear
        for _, rows in ring.runs(first_new):
            cells[rows.start * ring.lanes : rows.stop * ring.lanes] = 0
        if keys is not None and writes:
            self._compare(ring, writes, self._comparison_for(ring.table, keys, scores))
        self._waiting.clear()
        self._rows_marked = ring.written

    def _writes_since_emptied(self, lanes: int) -> list[int]:
        """Returns the number of the first row of each write that has not been compared yet.

        An emptied buffer may count its rows from 0 again. The writes before that are left out.
        """
        begins: list[int] = []
        end = self._rows_marked
        for write in self._waiting:
            begin = write.rows_written - write.steps // lanes
            if begin < end:
                begins, self._rows_marked = [], 0
            begins.append(begin)
            end = write.rows_written
        return begins

    def _comparison_for(self, stored: Table, keys: Keys, scores: Collection[Path]) -> _Comparison:
        known = self._comparison
        if known is None or known.stored.leaves is not stored.leaves or known.keys is not keys:
            require_observations(stored.stored, keys)

            def side_array(name: str, dtype: torch.dtype) -> Tensor:
                cells = stored.rows * stored.lanes
                return self._arrays.bare(f"ring.{name}", [cells], dtype, stored.device)

            marked = Table(stored.leaves, stored.groups, keys, side_array=side_array)
            seams = Seams(marked, scores, self._arrays, STOCK_ADVICE)
            known = self._comparison = _Comparison(stored, keys, marked, seams)
        return known

    def _compare(self, ring: Ring, begins: list[int], comparison: _Comparison) -> None:
        """Cuts the links whose observations differ, at each of the row numbers in ``begins``."""
        seams, age_updater = comparison.seams, comparison.marked.age_source.age_updater
        for begin in begins:
            time = begin - ring.head.serial
            comparer = seams.comparer(tuple(x for x in seams.replaceable if x in self._replaced))
            self._replaced.clear()
            if comparer is not None and 0 < time < ring.length:
                # The second call goes on from the ages of the row before, which count the linked
                # steps behind each of its steps. So the first call computes those.
                age_updater(ring.row(time - 1), 1, follows=False, kept=CUT_BEFORE, first=0)
                seam = Seam(comparer(ring.row(time)), seams.tally)
                age_updater(ring.row(time), 1, follows=True, kept=0, first=0, seam=seam)
        seams.note_written(ring.written * ring.lanes, ring.size)

    @property
    def seams(self) -> Seams | None:
        """The object that counts the cuts, or None until something has been compared."""
        return None if self._comparison is None else self._comparison.seams

    @property
    def has_waiting_writes(self) -> bool:
        return bool(self._waiting)

    def state_dict(self) -> State:
        """Returns the cuts. Call ``catch_up`` first, because uncompared writes are not saved."""
        cells = self._loaded_cuts
        if cells is None:
            marks = _NO_CELLS if self._marks is None else self._marks
            cells = (marks & CUT_BEFORE).nonzero().view(-1).cpu()
        replaced = sorted(map(list, self._replaced))
        return {"cut_before": cells, "rows_written": self._rows_marked, "replaced": replaced}

    def load_state_dict(self, state: State | None) -> None:
        """Loads the cuts. With None, which checkpoints of earlier releases give, no link is cut."""
        state = state or {"cut_before": _NO_CELLS, "rows_written": 0, "replaced": []}
        self._waiting.clear()
        self._loaded_cuts, self._replaced = state["cut_before"], set(map(tuple, state["replaced"]))
        self._rows_marked = state["rows_written"]

    def _restore(self, cells: Tensor, marks: Tensor) -> None:
        marks.copy_(cuts_before(cells, len(marks)) * CUT_BEFORE)
        tally = self._arrays.bare("ring.tally", [2], torch.int64, marks.device)
        tally.copy_(torch.tensor([len(cells), 0], device="cpu"))
        self._loaded_cuts = self._comparison = None


def cuts_before(cells: Tensor, count: int) -> Tensor:
    """Returns a bool for each of a storage's ``count`` cells, which is True at ``cells``."""
    if len(cells) and not 0 <= cells.min() <= cells.max() < count:
        raise ValueError(
            "The sampler's checkpoint was saved with a larger storage than this one. Load the "
            "checkpoint that was saved with this buffer."
        )
    return torch.zeros(count, dtype=torch.bool, device="cpu").index_fill_(0, cells.cpu(), True)
