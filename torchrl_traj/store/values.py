"""The immutable records that, with the arrays, make up a store's state.

``head_of`` and ``stock_head`` find which rows a ring holds, from our counters or from TorchRL's.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_traj.goals.relabel import Relabeller
from torchrl_traj.kernels.operands import Head
from torchrl_traj.keys import Keys, Path
from torchrl_traj.ring.table import Table
from torchrl_traj.ring.targets import Target
from torchrl_traj.ring.windows import OffsetWindow, Stream
from torchrl_traj.tensors import Groups, Leaves, under


class Settings(NamedTuple):
    """The arguments of a buffer's constructor that its store needs. They never change."""

    keys: Keys
    streams: Sequence[Stream]  # These describe the history windows.
    store_once: list[Path]
    max_rollouts: int | None
    num_envs: int | None
    looks_ahead: bool  # It is True if draws are n-step transitions.
    offset_windows: Sequence[OffsetWindow] = ()  # These describe the offset and future windows.
    targets: tuple[Target, ...] = ()
    relabeller: Relabeller | None = None  # It chooses new goals, if the buffer has any.
    sums: tuple[Path, ...] = ()  # N-step transitions sum these entries, as they do the reward.

    @property
    def reach(self) -> int:
        """How many steps back the history windows look."""
        return max((stream.reach for stream in self.streams), default=0)

    def pooled(self, paths: Iterable[Path]) -> list[Path]:
        """Returns the path under "next" of each of the ``paths`` that ``store_once`` covers."""
        return [("next", *path) for path in under(paths, self.store_once)]


class Counters(NamedTuple):
    """The counts and flags of a store. A change takes effect when it publishes new ones.

    To *publish* counters is to replace all of them by one assignment, so no reader sees half a
    change.

    Rows are numbered from the last clear, and row n lies at the physical row ``n % rows``. The
    store holds the rows from ``oldest_row`` up to, but not including, ``next_row``.
    """

    oldest_row: int = 0
    next_row: int = 0
    rows_written: int = 0  # It counts all rows ever written, so a clear does not reset it.
    torchrl_write_count: int = 0  # It counts them too, but ``empty`` may reset it.
    rollout_count: int = 0  # It is the number that the next rollout gets.
    write_calls: int = 0  # It counts the calls that wrote rows, since the last clear or load.

    change_count: int = 0  # It counts the writes, edits, clears and loads.
    change_count_at_last_write: int = 0
    reset_count: int = 0  # It counts clears and loads, after which row numbers mean other steps.
    boundary_version: int = 0  # It goes up with each reset, and with each edit of a flag.
    refresh_count: int = 0
    rows_written_at_refresh: int = 0

    layout_number: int = 0  # It names the ``Layout`` in force, and is 0 before there is one.
    identity: int = 0  # It tells this store's steps from another's. A load gives a new one.

    # TorchRL's collectors write one dummy batch and then empty the buffer. The next write may have
    # other keys.
    had_dummy_write: bool = False
    # A ``put`` is under way. If its process dies, another can finish it from the journal file.
    has_journal: bool = False
    has_foreign_write: bool = False  # Another buffer has written to the storage.
    has_episodes: bool = False  # ``add_episodes`` has written, so a collector may bring more flags.
    is_dataset: bool = False  # ``from_episodes`` chose the capacity, so no step may be displaced.

    @property
    def rows_held(self) -> int:
        return self.next_row - self.oldest_row

    def with_oldest_row(self, oldest_row: int) -> Counters:
        """Returns a copy with another ``oldest_row``.

        A full ring needs this at every write, and it is quicker than ``_replace``.
        """
        return tuple.__new__(Counters, (oldest_row, *self[1:]))


class Column(NamedTuple):
    """Describes the array that stores one entry of every step."""

    name: str  # The names of its side arrays begin with this.
    shape: tuple[int, ...]  # It is the shape of one step's entry.
    dtype: torch.dtype
    # It is True if writes may leave the column out, as for those that ``refresh`` adds.
    score: bool
    # It is True if TorchRL's storage allocated the column, and False if it is a side array.
    borrowed: bool
    # It is True if ``write_back`` added the column. A step that lacks it does not need ``refresh``.
    optional: bool = False


class Layout(NamedTuple):
    """Lists a store's columns and pools.

    A layout is replaced and never changed, so another process can tell by its ``number`` whether it
    has the one in force.
    """

    number: int
    rows: int
    lanes: int
    columns: dict[Path, Column]
    groups: Groups
    pools: dict[Path, PoolLayout]  # These are the ``store_once`` pools, by their key under "next".

    def names(self) -> set[str]:
        """Returns the names, up to the first dot, of the arrays and files that this layout uses."""
        names = {"ring", f"layout-{self.number}", *(c.name for c in self.columns.values())}
        return names.union(*((pool.name, pool.entries) for pool in self.pools.values()))

    def successor(self, **changes: Any) -> Layout:
        """Returns a copy with these changes and a new number."""
        return self._replace(number=unused_number(), **changes)


class PoolLayout(NamedTuple):
    """Describes the arrays that hold the next entries of one ``store_once`` column."""

    name: str  # The names of its bookkeeping arrays begin with this.
    entries: str  # It names the array of entries, which is replaced when the pool is resized.
    capacity: int  # So many entries fit, not counting those of the newest row.


def unused_number() -> int:
    """Returns a random positive number of up to 62 bits, which no process will have used."""
    return uuid.uuid4().int >> 66 | 1


class Put(NamedTuple):
    """A checked call of ``Store.put``, with all that any process needs to apply it."""

    layout: Layout
    values: Leaves
    cells: Tensor | None
    stale: Tensor  # Without ``cells``, it says in time order which rows stay stale.
    after: Counters  # These are published once the values are stored.
    lanes: Tensor | None  # These lanes have their flags edited. It is None if none has.


def head_of(counters: Counters, table: Table, horizon: int = 0) -> Head:
    """Returns which rows of ``table`` are held, according to the counters of an ``OwnStore``."""
    length = counters.rows_held
    return Head(
        oldest=counters.oldest_row % table.rows,
        length=length,
        reach=table.reach,
        horizon=horizon,
        parity=counters.write_calls % 2,
        serial=counters.rows_written - length,
        edits=counters.boundary_version,
        intact=not counters.oldest_row,
        identity=counters.identity,
    )


def stock_head(table: Table, size: int, cursor: int, written: int = 0) -> Head:
    """Returns which rows of ``table`` are held, according to the counters of a stock buffer.

    The storage holds ``size`` steps, fills row ``cursor`` next, and has taken ``written`` rows.
    """
    length = min(-(-size // table.lanes), table.rows)
    oldest = cursor if length == table.rows else 0
    return Head(oldest, length, serial=written - length, intact=written <= length)
