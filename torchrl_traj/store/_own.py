"""The store of a ``TrajectoryBuffer``. Nothing else changes its state."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.kernels import CUT, SAVED_MARKS, SEVERED, START, Head, plain
from torchrl_traj.schema import INDEX, Leaves, Path, flag_paths, path_of
from torchrl_traj.store._append import Appending
from torchrl_traj.store._columns import Columns, score_column
from torchrl_traj.store._priorities import Change
from torchrl_traj.store._published import head_of
from torchrl_traj.store._sharing import Sharing
from torchrl_traj.store._stock import StockStore
from torchrl_traj.store._store import fill, fitted, stale_rows
from torchrl_traj.store._values import Counters, Layout, Put
from torchrl_traj.store._write import Write
from torchrl_traj.timeline import Ring, Table


class OwnStore(Appending):
    """There are four changes: ``append``, ``put``, ``clear`` and ``restore``.

    Each prepares all that can fail, and takes effect when it publishes new ``Counters``. The last
    three overwrite what is held, so they run through ``_whole``.
    """

    def put(
        self,
        values: Leaves,
        cells: Tensor | None = None,
        refreshing: bool = False,
        unscored: Tensor | None = None,
    ) -> None:
        ring, columns, now = self.ring(), self.columns, self.now
        assert columns is not None
        values, layout = fitted(values, ring, cells), columns.layout
        rank = 2 if cells is None else 1
        new = {
            path: score_column(self.arrays, layout, x.shape[rank:], x.dtype, ring.device)
            for path, x in values.items()
            if path not in layout.columns
        }
        new = {path: column._replace(note=not refreshing) for path, column in new.items()}
        layout = layout.successor(columns=layout.columns | new) if new else layout
        flags = flag_paths(ring.keys, layout.columns.__contains__) | ring.table.flag_paths
        edited = any(path in values for path in (*flags.values(), *ring.table.rule_paths))
        after = now._replace(changes=now.changes + 1, edits=now.edits + edited)
        if refreshing:
            after = after._replace(refreshes=now.refreshes + 1, refreshed=now.total)
        lanes = None
        if edited and cells is not None and not new:
            lanes = (cells % ring.lanes).unique()
        elif edited:
            lanes = torch.arange(ring.lanes, device=ring.device)
        self._commit(Put(layout, values, cells, stale_rows(ring, unscored), after, lanes))

    def _apply(self, put: Put) -> None:
        layout, values, cells, stale, after, lanes = put
        if self._sharing is not None:
            self._sharing.publish(self._sharing.counters()._replace(journal=1))
        columns = self.columns
        if columns is None or columns.layout.number != layout.number or columns.have_moved():
            columns = self._bind(layout)
        table, head = columns.table, head_of(after, columns.table)
        if columns.priorities.followed:
            slots = (
                None if cells is None else cells % table.lanes * table.rows + cells // table.lanes
            )
            columns.priorities.note(slots)
        for path, x in values.items():
            columns.versions[columns.slot[path]] = after.changes
            fill(table.leaves[path], head.oldest, x, cells)
            if cells is None and path in columns.stale:
                plain.fill_rows(columns.stale[path], head.oldest, stale & x.is_floating_point())
        if lanes is not None and len(lanes) and head.length:
            _renew_ages(table, head, lanes)
        columns.note_flags()
        self._publish_with(layout, after)
        self.move_cursors()

    def clear(self, keep_write_count: bool = False, also: Change = lambda: None) -> None:
        """Forgets every step. ``also`` is the caller's part of the same change."""
        columns, now = self.current(), self.now
        after = self._emptied()._replace(write_count=now.write_count * keep_write_count)
        if now.primed or (now.writes == 1 and not now.generation):
            after = after._replace(primed=1)

        def change() -> None:
            if columns is not None and self.writer.tracks_generations:
                generations = self._generations(columns.layout)
                generations[generations >= 0] += 1
            if columns is not None:
                columns.priorities.forget()
            self._publish(after)
            self.move_cursors()
            also()

        self._whole(change)

    def _emptied(self) -> Counters:
        now = self.now
        return Counters(
            changes=now.changes + 1, total=now.total, generation=now.generation + 1,
            edits=now.edits + 1, refreshes=now.refreshes, refreshed=now.refreshed,
            layout=now.layout,
        )  # fmt: skip

    def restore(self, saved: Restored, also: Change) -> None:
        """Replaces everything. A process that is killed meanwhile leaves the store empty."""
        empty = self._emptied()
        after = saved.counters._replace(
            changes=empty.changes + 1, generation=empty.generation, edits=empty.edits
        )

        def change() -> None:
            if self._sharing is not None:
                self._sharing.publish(empty)
            columns = self._bind(saved.layout)
            for array, rows in saved.contents(columns):
                array[: len(rows)].copy_(rows)
            if self.writer.tracks_generations:
                self._generations(saved.layout).copy_(saved.generations)
            _make_ages(columns.table, head_of(after, columns.table), saved.has_starts)
            columns.note_flags()
            columns.priorities.load(
                Ring(columns.table, head_of(after, columns.table)), saved.priorities
            )
            self._publish_with(saved.layout, after)
            self.move_cursors()
            self._warned = False
            also()

        self._whole(change)

    def note_episodes(self) -> None:
        self._publish(self.now._replace(has_episodes=1))

    def make_room_for_flags(self, write: Write) -> None:
        """Adds the ids or the mask that a write brings, and that a dataset's steps came without."""
        ring = self.ring()
        for field in ("traj_ids", "mask") if ring.size else ():
            if (path := path_of(ring.keys, field)) in write.leaves and not ring.table.has(path):
                like = write.grid(path)
                shape = ring.length, ring.lanes, *like.shape[2:]
                self.put({path: like.new_full(shape, 1 if field == "mask" else -1)})

    def take_over(self, ring: Ring, stale: dict[Path, Tensor]) -> None:
        """Makes the steps that the storage holds already its first rollout."""
        columns = self.allocate(
            {path: x for path, x in ring.table.leaves.items() if path != INDEX},
            ring.table.groups,
            dict.fromkeys(stale, False),
        )
        for path in stale.keys() & columns.stale.keys():
            columns.stale[path].copy_(stale[path])
        if ring.length:
            first, length = ring.head.oldest, ring.length
            columns.begins[0] = first
            _make_ages(columns.table, ring.head, has_starts=False)
            counts = {"written": first + length, "total": length, "write_count": length}
            self._publish(self.now._replace(first=first, rollouts=1, changes=1, **counts))
            self.move_cursors()

    # Other processes

    def share(self) -> None:
        """Moves everything to where processes that start afterwards can reach it."""
        columns = self.current()
        arrays = self.arrays.in_files()
        sharing = Sharing(arrays)
        if columns is not None:
            sharing.save(f"layout-{columns.layout.number}", columns.layout)
        sharing.publish(self.now)

        def change() -> None:
            self.arrays, self._sharing = arrays, sharing
            if columns is not None:
                self._bind(columns.layout)
            compat.share_storage(self.storage, self.writer)

        self._whole(change)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """A child process gets this very store. Any other copy of the storage is a stock one."""
        if get_spawning_popen() is None:
            return (
                object.__new__,
                (StockStore,),
                {"storage": self.storage, "seen": 0, "refreshed": 0},
            )
        shared = ("storage", "writer", "settings", "_horizon", "arrays", "_sharing")
        return (
            object.__new__,
            (OwnStore,),
            {name: getattr(self, name) for name in shared} | {"stale": {}},
        )


def _make_ages(table: Table, head: Head, has_starts: bool) -> None:
    """For all that is held, whose marks have the cuts and perhaps the starts."""
    kept = SAVED_MARKS if has_starts else CUT | SEVERED
    first = START * (head.intact and not has_starts)
    table.age_keeper.ager(head.oldest, head.length, False, kept, first)


def _renew_ages(table: Table, head: Head, lanes: Tensor) -> None:
    """For the lanes whose flags an edit has touched."""
    rule, ages = table.rule, table.age_keeper.ages
    if len(lanes) == table.lanes:
        _make_ages(table, head, has_starts=True)
    else:
        plain.make_ages(rule, ages, head.oldest, head.length, False, SAVED_MARKS, 0, lanes)
    if table.keeps_starts:
        plain.renew_starts(ages, head, lanes)


class Restored(NamedTuple):
    """A prepared ``restore``."""

    layout: Layout
    counters: Counters
    generations: Tensor
    priorities: dict[str, Tensor] | None
    has_starts: bool  # The first release saved them only for history windows.
    contents: Callable[[Columns], list[tuple[Tensor, Tensor]]]  # arrays, and what each begins with
