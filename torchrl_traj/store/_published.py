"""The state of a ``TrajectoryBuffer``'s store: reading it, and publishing the next."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torchrl.data import LazyMemmapStorage, RoundRobinWriter, TensorStorage

from torchrl_traj import compat
from torchrl_traj.kernels import Head
from torchrl_traj.schema import Keys, Path, overlaid
from torchrl_traj.store._arrays import Arrays
from torchrl_traj.store._columns import Columns
from torchrl_traj.store._priorities import Priorities
from torchrl_traj.store._sharing import Sharing
from torchrl_traj.store._store import Store
from torchrl_traj.store._values import Counters, Layout, Put, Settings
from torchrl_traj.timeline import Ring, Table

JOURNAL = "ring.journal"


class Published(Store):
    """The counters in force, and the arrays that they name.

    Args:
        horizon: gives the future that a step needs at present, which n-step returns set.
    """

    # What each process has for itself. One that joins starts from these, and finds the rest.
    now = Counters()
    columns: Columns | None = None
    _known: tuple[Counters, Ring] | None = None

    def __init__(
        self,
        storage: TensorStorage,
        writer: RoundRobinWriter,
        settings: Settings,
        horizon: Callable[[], int] = int,
    ) -> None:
        self.storage, self.writer, self.settings, self._horizon = storage, writer, settings, horizon
        self.arrays, self.stale = Arrays(), {}
        if isinstance(storage, LazyMemmapStorage):
            self.arrays = self.arrays.in_files()
        self._sharing: Sharing | None = None
        self._threads = threading.RLock()

    @cached_property
    def _cursors(self) -> compat.Cursors:
        return compat.Cursors(self.storage, self.writer)

    # Reading

    def locked(self) -> AbstractContextManager[object]:
        return self._threads if self._sharing is None else self._sharing.acquire(self._follow)

    @abstractmethod
    def _apply(self, put: Put) -> None: ...

    def _take_in_edits(self, columns: Columns) -> None:
        """Makes the ages anew, after flags were edited in place."""
        now, table = self.now, columns.table
        after = now._replace(changes=now.changes + 1, edits=now.edits + 1)
        lanes = torch.arange(table.lanes, device=table.device)
        self._commit(Put(columns.layout, {}, None, torch.zeros(0), after, lanes))

    def _commit(self, put: Put) -> None:
        if self._sharing is not None:
            self._sharing.save(JOURNAL, put)
        self._whole(partial(self._apply, put))

    def _follow(self) -> None:
        """Catches up with other processes, and finishes the ``put`` of one that died in it."""
        assert self._sharing is not None
        self._unfinished = None
        if (now := self._sharing.counters()).journal:
            self._whole(partial(self._apply, self._sharing.load(JOURNAL)))
        elif now != self.now:
            self.now = now

    def current(self) -> Columns | None:
        """The columns of the published state, which ``now`` then is too."""
        if self._unfinished is not None:
            self._finish()
        if self._sharing is not None and (now := self._sharing.counters()) != self.now:
            self.now = now
        columns, number = self.columns, self.now.layout
        if number and (columns is None or columns.layout.number != number):
            columns = self._bind(self._layout_numbered(number))
        elif columns is not None and columns.have_moved():
            columns = self._bind(columns.layout)
        return columns if number else None

    def _layout_numbered(self, number: int) -> Layout:
        if self._sharing is not None:
            return self._sharing.load(f"layout-{number}")
        return self._published_layout

    def _bind(self, layout: Layout) -> Columns:
        columns = Columns(layout, self.arrays, self.storage, self.settings)
        if self.writer.tracks_generations:
            compat.set_generations(self.writer, self._generations(layout))
        self._known, self.stale, self.notes = None, columns.stale, columns.notes
        self.columns = columns
        self.arrays.keep(layout.names(), delete=False)
        return columns

    def _generations(self, layout: Layout) -> Tensor:
        return self.arrays.bare("ring.generations", [layout.rows], torch.int64)

    def readable_columns(self) -> Columns | None:
        """``current``, with ages that are true to the flags. Raises if the steps are spoiled."""
        columns = self.current()
        if columns is not None and self.now.spoiled:
            raise RuntimeError(
                "Another buffer wrote to this TrajectoryBuffer's storage. Others may read it, but "
                "write through the TrajectoryBuffer alone; empty() makes it usable again."
            )
        if columns is not None and columns.flags_were_edited():
            self._take_in_edits(columns)
        return columns

    def ring(self, keys: Keys | None = None, one_step: bool = False) -> Ring:
        columns, now = self.readable_columns(), self.now
        if columns is None:
            return Ring(Table({}, {}, overlaid(self.settings.keys, keys)), Head(0, 0))
        horizon, known = 0 if one_step else self._horizon(), self._known
        if known is None or known[0] is not now or known[1].head.horizon != horizon:
            known = self._known = now, Ring(columns.table, head_of(now, columns.table, horizon))
        return known[1] if keys is None else Ring(columns.table.under_keys(keys), known[1].head)

    def stamp(self, paths: Iterable[Path] = ()) -> Hashable:
        columns, now = self.current(), self.now
        versions = columns and [
            columns.versions[columns.slot[p]] for p in paths if p in columns.slot
        ]
        foreign = compat.revision(self.storage) - now.changes  # Edits that went past the buffer.
        return id(self), now.total, now.first, now.edits, now.refreshes, foreign, *(versions or ())

    def priorities(self, ring: Ring) -> Priorities:
        assert self.columns is not None
        return self.columns.priorities

    def edits(self) -> Hashable:
        return self.now.edits, compat.revision(self.storage) - self.now.changes

    def refreshes(self) -> tuple[int, int]:
        return self.now.refreshes, self.now.refreshed

    def bounds(self, newest: int | None = None) -> list[int]:
        """The times at which the held rollouts, or the ``newest`` few, begin; then the length."""
        columns = self.current()
        return [0] if columns is None else columns.bounds(self.now, newest)

    def sizes(self, newest: int | None = None) -> list[int]:
        """The unmasked steps of each rollout that is held, or of the ``newest`` few."""
        ring, bounds = self.ring(), self.bounds(newest)
        if not ring.size or "mask" not in ring.table.flag_paths:
            return [(stop - start) * ring.lanes for start, stop in pairwise(bounds)]
        mask = ring.column(ring.table.mask_path, bounds[0] * ring.lanes)
        per_row = mask.reshape(ring.length - bounds[0], ring.lanes, -1).bool().any(2).sum(1).cpu()
        ends = np.concatenate([[0], per_row.numpy().cumsum()])
        return np.diff(ends[np.array(bounds) - bounds[0]]).tolist()

    @property
    def columns_may_change(self) -> bool:
        """A collector primes a shared buffer with a dummy, whose keys may not be its workers'."""
        return bool(self.now.primed) and self._sharing is not None

    # Publishing

    def _publish(self, counters: Counters) -> None:
        if self._sharing is not None:
            self._sharing.publish(counters)
        self.now = counters

    def _publish_with(self, layout: Layout, counters: Counters) -> None:
        """Publishes counters that may name a new layout, whose arrays are ready."""
        if self._sharing is not None and layout.number != self._sharing.counters().layout:
            self._sharing.save(f"layout-{layout.number}", layout)
        self._published_layout = layout
        self._publish(counters._replace(layout=layout.number))
        self.arrays.keep(layout.names(), delete=True)

    def _adopt(self, layout: Layout) -> Columns:
        """Changes to a layout that holds the same steps."""
        self._whole(partial(self._publish_with, layout, self.now))
        return self._bind(layout)

    def move_cursors(self, changed: bool = True) -> None:
        """Makes TorchRL's own view of the storage agree with the published state."""
        if (columns := self.columns) is not None:
            now, layout = self.now, columns.layout
            self._cursors.move(now.written, layout.rows, layout.lanes, now.write_count, changed)

    def mark_update(self, index: object) -> None:
        """Called by TorchRL after a write of its own to the storage."""
        with self.locked():
            self.current()
            self._publish(self.now._replace(spoiled=1, changes=self.now.changes + 1))


def head_of(now: Counters, table: Table, horizon: int = 0) -> Head:
    length = now.written - now.first
    oldest = now.first % table.rows
    counts = now.parity, now.total - length, now.edits
    return Head(oldest, length, table.reach, horizon, *counts, not now.first)
