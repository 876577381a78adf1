"""``OwnStore``, which holds the steps of a ``TrajectoryBuffer`` and applies each change to them.

A step's *age* is the number of links behind it in its episode, from which readers find every
boundary. Its *marks* are bits that record cut links and episode starts.
"""

from __future__ import annotations

import os
import pathlib
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from itertools import pairwise
from multiprocessing.context import get_spawning_popen
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor
from torchrl.data import LazyMemmapStorage, RoundRobinWriter, TensorStorage

from torchrl_traj import compat
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.operands import CUT_AFTER, CUT_BEFORE, SAVED_MARKS, START, Head
from torchrl_traj.keys import INDEX, Keys, Path, flag_paths, merged_keys
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.store.arrays import Arrays
from torchrl_traj.store.base import Store, fill, fitted, stale_rows
from torchrl_traj.store.columns import Columns, first_layout, score_column, widened_column
from torchrl_traj.store.priorities import Change, Priorities
from torchrl_traj.store.sharing import Sharing
from torchrl_traj.store.stock import StockStore
from torchrl_traj.store.values import Counters, Layout, Put, Settings, head_of, unused_number
from torchrl_traj.tensors import Groups, Leaves, outgrows

_JOURNAL = "ring.journal"
_CPU = torch.device("cpu")
FORKED_UNSHARED = (
    "This buffer was forked without being shared, so it cannot stay in step with the other "
    "process. Pass shared=True, or call share() before starting the process, or give the process "
    "a copy()."
)


_NO_WRITER = RoundRobinWriter(compilable=True)
_stores: weakref.WeakSet[OwnStore] = weakref.WeakSet()


def _after_fork() -> None:
    for store in _stores:
        store.after_fork()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_after_fork)


class OwnStore(Store):
    """The published ``Counters`` of a buffer, and the ``Columns`` that they describe.

    There are four kinds of change: ``append`` (in ``write.py``), ``put``, ``clearing`` and
    ``replacing``. Each first does all that can fail, and takes effect when it publishes new
    counters. The last three overwrite steps that are held, so they go through ``run``, which
    completes them after an interruption.

    The storage holds its store, so the store refers to the storage and its writer weakly.

    Args:
        horizon: returns how many linked steps a step needs ahead of it. N-step returns set
            this, and it may change.
    """

    # Each process has its own values of these. One that is given a shared store starts from these
    # defaults, and finds the published state in ``catch_up``.
    counters = Counters()
    columns: Columns | None = None
    # The counters at the last call of ``ring``, and the ring that was built from them.
    _last_ring: tuple[Counters | None, Ring | None] = None, None
    # For an unshared memmap storage, ``oldest_row`` and ``change_count`` in a mapped file. A forked
    # child shares the storage's files, and sees from these that its own counters are outdated.
    _on_disk: np.ndarray | None = None
    # The data folder of the checkpoint whose files are the columns, after
    # ``TrajectoryBuffer.open``.
    opened: pathlib.Path | None = None
    # The key that ``buffer[key]`` last read, and the ``change_count`` at that time.
    last_read_by_key: tuple[Path, int] | None = None
    saved_capacity = 0  # If opened, it is the capacity of the buffer that saved the checkpoint.

    def __init__(
        self,
        storage: TensorStorage,
        writer: RoundRobinWriter,
        settings: Settings,
        horizon: Callable[[], int] = int,
    ) -> None:
        self._storage, self._writer = weakref.ref(storage), weakref.ref(writer)
        self.settings, self._horizon, self.stale = settings, horizon, {}
        self.tracks_generations = writer.tracks_generations
        self.counters = Counters(identity=unused_number())
        self.arrays = Arrays()
        if isinstance(storage, LazyMemmapStorage):
            self.arrays.disk = pathlib.Path(storage.scratch_dir or tempfile.gettempdir())
            self._on_disk = self.arrays.bare("ring.changes", [2], torch.int64).numpy()
        if compat.has_default_files(storage):
            compat.keep_files(storage)
        self._sharing: Sharing | None = None
        self._threads, self.pid = threading.RLock(), os.getpid()
        self.lock_rank = unused_number()  # See ``lock_together``.
        _stores.add(self)

    @property
    def storage(self) -> TensorStorage:
        return self._storage()

    @property
    def writer(self) -> RoundRobinWriter:
        """The buffer's writer, or a stand-in if only a stock buffer still reads the storage."""
        return self._writer() or _NO_WRITER

    @property
    def capacity(self) -> int:
        """The capacity in steps.

        An opened checkpoint maps only the rows that were saved, but its copies get this capacity.
        """
        return self.saved_capacity or self.storage.max_size

    @property
    def is_shared(self) -> bool:
        return self._sharing is not None

    def after_fork(self) -> None:
        # A thread that held the lock does not exist in the child, and would never release it.
        self._threads = threading.RLock()
        if self.columns is not None:
            self.columns.plans.clear()  # The child's first write must be checked.

    @cached_property
    def _cursors(self) -> compat.Cursors:
        return compat.Cursors(self.storage, self.writer)

    def locked(self) -> AbstractContextManager[object]:
        return self._threads if self._sharing is None else self._sharing.acquire(self._follow)

    def _follow(self) -> None:
        """Takes the counters that other processes published, and finishes a dead one's ``put``."""
        assert self._sharing is not None
        if (counters := self._sharing.counters()) != self.counters:
            self._unfinished = None  # Another process has changed the store since.
        if counters.has_journal:
            self.run(partial(self._apply, self._sharing.load(_JOURNAL, Put)))
        elif counters != self.counters:
            self.counters = counters

    def catch_up(self) -> Columns | None:
        """Finishes an interrupted change, takes in other processes' changes, and gives the columns.

        Afterwards ``counters`` is the published state. It returns None while there are no columns.
        """
        if self._unfinished is not None:
            self.finish()
        if self._sharing is not None and (counters := self._sharing.counters()) != self.counters:
            self.counters = counters
        columns, number = self.columns, self.counters.layout_number
        if number and (columns is None or columns.layout.number != number):
            columns = self._bind(self._layout_numbered(number))
        elif columns is not None and columns.have_moved():
            columns = self._bind(columns.layout)
        return columns if number else None

    def _layout_numbered(self, number: int) -> Layout:
        if self._sharing is not None:
            return self._sharing.load(f"layout-{number}", Layout)
        return self._published_layout

    def _bind(self, layout: Layout) -> Columns:
        """Builds the ``Columns`` of a layout, and starts to use them."""
        return self._use(Columns(layout, self.arrays, self.storage, self.settings))

    def _use(self, columns: Columns) -> Columns:
        """Makes these the columns of this process's store and storage."""
        layout = columns.layout
        columns.show_in(self.storage)
        if self.tracks_generations:
            compat.set_generations(self.writer, self.generations(layout))
        self._last_ring = None, None
        self.stale, self.optional_columns = columns.stale, columns.optional_columns
        self.columns = columns
        self.arrays.keep(layout.names(), delete=False)
        return columns

    def generations(self, layout: Layout) -> Tensor:
        """Returns TorchRL's generation of each physical row, which is -1 until it is written."""
        return self.arrays.bare("ring.generations", [layout.rows], torch.int64)

    def sync_columns(self) -> Columns | None:
        """Calls ``catch_up``, and recomputes episode boundaries if a flag was edited in place.

        It returns the columns, or None while there are none. It raises if another buffer has
        written to this storage, or if this process is a fork whose parent has changed the files.
        """
        columns = self.catch_up()
        if self.counters.has_foreign_write and columns is not None:
            raise RuntimeError(
                "Another buffer wrote to this TrajectoryBuffer's storage, so its episode "
                "boundaries cannot be trusted. Other buffers may read the storage, but only the "
                "TrajectoryBuffer may write to it. Call empty() to make it usable again."
            )
        if self._on_disk is not None and os.getpid() != self.pid:
            inherited = self.counters.oldest_row, self.counters.change_count
            if tuple(self._on_disk) != inherited:
                raise RuntimeError(FORKED_UNSHARED)
        if columns is not None and columns.flags_were_edited():
            self._commit_flag_edits(columns)
        return columns

    def ring(self, keys: Keys | None = None, one_step: bool = False) -> Ring:
        """Returns the steps held now, after ``sync_columns`` has committed any pending change."""
        columns, counters = self.sync_columns(), self.counters
        if columns is None:
            return Ring(Table({}, {}, merged_keys(self.settings.keys, keys)), Head(0, 0))
        horizon = 0 if one_step else self._horizon()
        cached_for, ring = self._last_ring
        if ring is None or cached_for is not counters or ring.head.horizon != horizon:
            ring = Ring(columns.table, head_of(counters, columns.table, horizon))
            self._last_ring = counters, ring
        return ring if keys is None else Ring(self.under_keys(columns.table, keys), ring.head)

    def stamp(self, paths: Iterable[Path] = ()) -> Hashable:
        columns, counters = self.catch_up(), self.counters
        versions = columns and [
            columns.versions[columns.version_index[p]] for p in paths if p in columns.version_index
        ]
        # This counts the edits that were made through the storage, and not through the buffer.
        foreign = compat.revision(self.storage) - counters.change_count
        return (
            id(self),
            counters.rows_written,
            counters.oldest_row,
            counters.boundary_version,
            counters.refresh_count,
            foreign,
            *(versions or ()),
        )

    def steps_stamp(self) -> Hashable:
        """Returns a value that changes with the held steps and their links.

        Unlike ``stamp``, it is the same in all processes that share the store.
        """
        return self.counters.rows_written, self.counters.oldest_row, self.counters.boundary_version

    def priorities(self, ring: Ring) -> Priorities:
        assert self.columns is not None
        return self.columns.priorities

    def edits(self) -> Hashable:
        foreign_edits = compat.revision(self.storage) - self.counters.change_count
        return self.counters.boundary_version, foreign_edits

    def refreshes(self) -> tuple[int, int]:
        return self.counters.refresh_count, self.counters.rows_written_at_refresh

    def check_links(self) -> None:
        if (columns := self.columns) is not None:
            counters, table = self.counters, columns.table
            if columns.seams.may_be_mostly_unlinked(counters.rows_held * table.lanes):
                ring = Ring(table, head_of(counters, table))
                columns.seams.check(ring, counters.next_row * table.lanes)

    def why_unlinked(self) -> str:
        if (columns := self.columns) is None or not columns.seams.tally[0]:
            return ""
        ring = Ring(columns.table, head_of(self.counters, columns.table))
        return columns.seams.cause_of_cuts(ring)

    def bounds(self, newest: int | None = None) -> list[int]:
        """Returns the time at which each held rollout begins, followed by the number of rows held.

        With ``newest``, only that many of the newest rollouts are listed.
        """
        columns = self.catch_up()
        return [0] if columns is None else columns.bounds(self.counters, newest)

    def sizes(self, newest: int | None = None) -> list[int]:
        """Returns the number of unmasked steps in each held rollout, or in the ``newest`` few."""
        ring, bounds = self.ring(), self.bounds(newest)
        if not ring.size or "mask" not in ring.table.flag_paths:
            return [(stop - start) * ring.lanes for start, stop in pairwise(bounds)]
        mask = ring.column(ring.table.mask_path, bounds[0] * ring.lanes)
        per_row = mask.reshape(ring.length - bounds[0], ring.lanes, -1).bool().any(2).sum(1).cpu()
        ends = np.concatenate([[0], per_row.numpy().cumsum()])
        return np.diff(ends[np.array(bounds) - bounds[0]]).tolist()

    @property
    def columns_may_change(self) -> bool:
        """Whether the next write may have other keys than the columns.

        TorchRL's collectors write one dummy batch to a shared buffer, and then empty it. The keys
        of that batch may differ from those that their workers write.
        """
        return self.counters.had_dummy_write and self._sharing is not None

    @property
    def device(self) -> torch.device:
        """The device of the columns, or the CPU while there are none."""
        return _CPU if self.columns is None else self.columns.table.device

    @property
    def size(self) -> int:
        """The number of steps that are held, padding included."""
        columns = self.catch_up()
        return 0 if columns is None else self.counters.rows_held * columns.layout.lanes

    def publish(self, counters: Counters) -> None:
        """Puts new counters in force, for this process and any that share the store."""
        if self._sharing is not None:
            self._sharing.publish(counters)
        elif self._on_disk is not None:
            self._on_disk[:] = counters.oldest_row, counters.change_count
        self.counters = counters

    def _share_layout(self, layout: Layout) -> None:
        """Saves a new layout for other processes. Call it before the counters name the layout."""
        if self._sharing is not None and layout.number != self.counters.layout_number:
            self._sharing.save(f"layout-{layout.number}", layout)

    def _publish_with(self, layout: Layout, counters: Counters) -> None:
        """Publishes counters that may name a new layout, whose arrays are ready."""
        self._published_layout = layout
        self.publish(counters._replace(layout_number=layout.number))
        self.arrays.keep(layout.names(), delete=True)

    def prepare_columns(self, layout: Layout) -> Columns:
        """Allocates every array that a layout needs. The store does not use them yet."""
        columns = Columns(layout, self.arrays, self.storage, self.settings)
        columns.table.age_source.age_updater  # noqa: B018 (It is made at first use.)
        if self.tracks_generations and not self.counters.layout_number:
            self.generations(layout).fill_(-1)
        self._share_layout(layout)
        return columns

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Surrounds a change of layout, and frees its arrays if it fails before taking effect."""
        self.require_writable()
        storage, columns, size = self.storage, self.catch_up(), self.storage.max_size
        layout, was_allocated = self.counters.layout_number, compat.contents(storage) is not None
        try:
            yield
        except BaseException:
            if (
                self._unfinished is None
                and self.counters.layout_number == layout
                and self.columns is columns
            ):
                self.arrays.keep(columns.layout.names() if columns else {"ring"}, delete=True)
                if not was_allocated and not compat.allocates_in_any_process(storage):
                    compat.deallocate(storage, size)
            raise

    def adopt(self, layout: Layout) -> Columns:
        """Switches to another layout of the same steps, and returns its columns."""
        columns, counters = self.prepare_columns(layout), self.counters

        def change() -> None:
            self._use(columns)
            self._publish_with(layout, counters)

        self.run(change)
        return columns

    def move_cursors(self, changed: bool = True) -> None:
        """Makes the length and the cursors that TorchRL keeps agree with the published counters."""
        if (columns := self.columns) is not None:
            counters, layout = self.counters, columns.layout
            self._cursors.move(
                counters.next_row, layout.rows, layout.lanes, counters.torchrl_write_count, changed
            )

    def mark_update(self, index: object) -> None:
        """Records that another buffer wrote to the storage. TorchRL calls this after its writes."""
        with self.locked():
            self.catch_up()
            change_count = self.counters.change_count + 1
            self.publish(self.counters._replace(has_foreign_write=True, change_count=change_count))

    @property
    def is_read_only(self) -> bool:
        return self.opened is not None

    @property
    def is_outdated(self) -> bool:
        """Whether this is the store of a subset whose parent's steps have changed."""
        return False

    def require_writable(self) -> None:
        if self.opened is not None:
            raise TypeError(
                f"This buffer is read-only, because it was opened from {self.opened.parent}. To "
                "change the steps, work on its copy(), or read the checkpoint into a new buffer "
                "with loads."
            )

    def first_layout(
        self, templates: Leaves, groups: Groups, scores: Mapping[Path, bool]
    ) -> Layout:
        """Returns an empty store's layout, with columns like the ``[T, lanes, ...]`` tensors."""
        layout = first_layout(self.storage, self.arrays, self.settings, templates, groups, scores)
        if self._sharing is not None:
            compat.share_contents(self.storage)
        return layout

    def allocate(self, templates: Leaves, groups: Groups, scores: Mapping[Path, bool]) -> Columns:
        """Gives an empty store its ``first_layout``."""
        with self.preparing():
            return self.adopt(self.first_layout(templates, groups, scores))

    def columns_to_widen(self, table: Table, values: Leaves) -> list[Path]:
        stored = values.keys() & table.leaves.keys()
        return [path for path in stored if outgrows(values[path].dtype, table.template(path).dtype)]

    def put(
        self,
        values: Leaves,
        cells: Tensor | None = None,
        refreshing: bool = False,
        unscored: Tensor | None = None,
    ) -> None:
        self.require_writable()
        ring, columns, counters = self.ring(), self.columns, self.counters
        assert columns is not None
        widened = self.columns_to_widen(ring.table, values) if refreshing else []
        values, layout = fitted(values, ring, cells, widened), columns.layout
        rank = 2 if cells is None else 1
        new = {
            path: score_column(self.arrays, layout, x.shape[rank:], x.dtype, ring.device)
            for path, x in values.items()
            if path not in layout.columns
        }
        new = {path: column._replace(optional=not refreshing) for path, column in new.items()}
        new |= {path: widened_column(layout.columns[path]) for path in widened}
        layout = layout.successor(columns=layout.columns | new) if new else layout
        flags = flag_paths(ring.keys, layout.columns.__contains__) | ring.table.flag_paths
        edited = any(path in values for path in (*flags.values(), *ring.table.rule_paths))
        after = counters._replace(
            change_count=counters.change_count + 1,
            boundary_version=counters.boundary_version + edited,
        )
        if refreshing:
            after = after._replace(
                refresh_count=counters.refresh_count + 1,
                rows_written_at_refresh=counters.rows_written,
            )
        lanes = None
        if edited and cells is not None and not new:
            lanes = (cells % ring.lanes).unique()
        elif edited:
            lanes = torch.arange(ring.lanes, device=ring.device)
        self._commit(Put(layout, values, cells, stale_rows(ring, unscored), after, lanes))

    def _commit_flag_edits(self, columns: Columns) -> None:
        """Recomputes the ages of all lanes, after flags were edited in place."""
        counters, table = self.counters, columns.table
        after = counters._replace(
            change_count=counters.change_count + 1, boundary_version=counters.boundary_version + 1
        )
        lanes = torch.arange(table.lanes, device=table.device)
        self._commit(Put(columns.layout, {}, None, torch.zeros(0), after, lanes))

    def _commit(self, put: Put) -> None:
        """Applies a ``put``. A shared store first saves it as a journal for other processes."""
        if self._sharing is not None:
            self._share_layout(put.layout)
            self._sharing.save(_JOURNAL, put)
        self.run(partial(self._apply, put))

    def _apply(self, put: Put) -> None:
        """Stores the values of a ``put``, and publishes its counters. It can safely run twice."""
        layout, values, cells, stale, after, lanes = put
        if self._sharing is not None:
            self._sharing.publish(self._sharing.counters()._replace(has_journal=True))
        columns = self.columns
        if columns is None or columns.layout.number != layout.number or columns.have_moved():
            columns = self._bind(layout)
        table, head = columns.table, head_of(after, columns.table)
        if columns.priorities.followed:
            tree_indices = (
                None if cells is None else cells % table.lanes * table.rows + cells // table.lanes
            )
            columns.priorities.note(tree_indices)
        for path, x in values.items():
            columns.versions[columns.version_index[path]] = after.change_count
            fill(table.leaves[path], head.oldest, x, cells)
            if cells is None and path in columns.stale:
                plain.fill_rows(columns.stale[path], head.oldest, stale & x.is_floating_point())
        if lanes is not None and len(lanes) and head.length:
            _renew_ages(table, head, lanes)
        columns.note_flags()
        self._publish_with(layout, after)
        self.move_cursors()

    def clearing(self, keep_write_count: bool = False) -> Change:
        """Returns a change, for ``run``, that empties the store."""
        self.require_writable()
        columns, counters = self.catch_up(), self.counters
        after = self._emptied()._replace(
            torchrl_write_count=counters.torchrl_write_count * keep_write_count
        )
        if counters.had_dummy_write or (counters.write_calls == 1 and not counters.reset_count):
            after = after._replace(had_dummy_write=True)

        def change() -> None:
            if columns is not None and self.tracks_generations:
                generations = self.generations(columns.layout)
                generations[generations >= 0] += 1
            if columns is not None:
                columns.priorities.forget()
                columns.seams.restart(None, written=0, held=0)
            self.publish(after)
            if columns is not None and columns.table.texts:
                self.arrays.strings.release(after.rows_written)
            self.move_cursors()

        return change

    def _emptied(self) -> Counters:
        """Returns the counters that the store has once it is emptied."""
        counters = self.counters
        return Counters(
            rows_written=counters.rows_written,
            change_count=counters.change_count + 1,
            reset_count=counters.reset_count + 1,
            boundary_version=counters.boundary_version + 1,
            refresh_count=counters.refresh_count,
            rows_written_at_refresh=counters.rows_written_at_refresh,
            layout_number=counters.layout_number,
            identity=counters.identity,
        )

    def replacing(self, columns: Columns, counters: Counters, fill: Change) -> Change:
        """Returns a change, for ``run``, that replaces all the steps.

        The change switches to the prepared ``columns``, calls ``fill`` to copy the steps into them,
        and publishes the ``counters``. If this process is killed meanwhile, others find the store
        empty.
        """
        empty = self._emptied()
        after = counters._replace(
            change_count=empty.change_count + 1,
            reset_count=empty.reset_count,
            boundary_version=empty.boundary_version,
            identity=unused_number(),
        )

        def change() -> None:
            self.publish(empty)
            self._use(columns)
            fill()
            columns.note_flags()
            self._publish_with(columns.layout, after)
            self.move_cursors()

        return change

    def note_episodes(self) -> None:
        self.publish(self.counters._replace(has_episodes=True))

    def note_dataset(self) -> None:
        self.publish(self.counters._replace(is_dataset=True))

    def take_over(self, ring: Ring, stale: dict[Path, Tensor]) -> None:
        """Adopts the steps that a stock buffer left in the storage, as the first rollout."""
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
            columns.table.age_source.ages.marks.copy_(ring.ages().marks & CUT_BEFORE)
            make_ages(columns.table, ring.head, has_starts=False)
            counters = self.counters._replace(
                oldest_row=first,
                next_row=first + length,
                rows_written=length,
                torchrl_write_count=length,
                rollout_count=1,
                change_count=1,
            )
            self.publish(counters)
            self.move_cursors()

    def share(self) -> None:
        """Moves the whole state to where processes that start afterwards can reach it."""
        columns = self.catch_up()
        arrays = self.arrays.shared()
        if columns is not None and columns.table.texts:
            arrays.strings.add(self.arrays.strings.entries())
        sharing = Sharing(arrays)
        if columns is not None:
            sharing.save(f"layout-{columns.layout.number}", columns.layout)
        sharing.publish(self.counters)

        def change() -> None:
            self.arrays, self._sharing, self._on_disk = arrays, sharing, None
            if columns is not None:
                self._bind(columns.layout)
            compat.share_storage(self.storage, self.writer)

        self.run(change)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """Pickles this store for a spawned process. Any other copy becomes a ``StockStore``."""
        if get_spawning_popen() is None:
            return (
                object.__new__,
                (StockStore,),
                {"storage": self.storage, "seen": 0, "refreshed": 0},
            )
        names = (
            "storage",
            "writer",
            "tracks_generations",
            "settings",
            "pid",
            "lock_rank",
            "_horizon",
            "arrays",
            "_sharing",
        )
        return object.__new__, (OwnStore,), {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, object]) -> None:
        self._storage = weakref.ref(state.pop("storage"))
        self._writer = weakref.ref(state.pop("writer"))
        vars(self).update(state, stale={})


def lock_together(stores: Iterable[OwnStore], stack: ExitStack) -> None:
    """Locks several stores until the ``stack`` closes.

    Every thread and process locks them in the order of their ``lock_rank``, which never changes, so
    they cannot deadlock.
    """
    for store in sorted(stores, key=attrgetter("lock_rank")):
        stack.enter_context(store.locked())


def make_ages(table: Table, head: Head, has_starts: bool) -> None:
    """Computes the ages of all held steps from their flags and marks.

    The marks must already record the cut links and, if ``has_starts``, the episode starts.
    """
    kept = SAVED_MARKS if has_starts else CUT_AFTER | CUT_BEFORE
    first = START * (head.intact and not has_starts)
    table.age_source.age_updater(head.oldest, head.length, False, kept, first)


def _renew_ages(table: Table, head: Head, lanes: Tensor) -> None:
    """Recomputes the ages of the ``lanes`` whose flags were edited."""
    rule, ages = table.rule, table.age_source.ages
    if len(lanes) == table.lanes:
        make_ages(table, head, has_starts=True)
    else:
        plain.make_ages(rule, ages, head.oldest, head.length, False, SAVED_MARKS, 0, lanes=lanes)
    if table.keeps_starts:
        plain.renew_starts(ages, head, lanes)
