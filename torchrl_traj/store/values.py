"""The values that make up a store's state beside its arrays, and where its write head is."""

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
from torchrl_traj.ring.windows import Span, Stream
from torchrl_traj.tensors import Groups, Leaves, under


class Settings(NamedTuple):
    """What the constructor fixed."""

    keys: Keys
    streams: Sequence[Stream]
    store_once: list[Path]
    max_rollouts: int | None
    num_envs: int | None
    looks_ahead: bool  # Draws are n-step transitions.
    spans: Sequence[Span] = ()
    targets: tuple[Target, ...] = ()
    relabeller: Relabeller | None = None
    sums: tuple[Path, ...] = ()  # what n-step transitions sum beside the reward

    @property
    def reach(self) -> int:
        return max((stream.reach for stream in self.streams), default=0)

    def pooled(self, paths: Iterable[Path]) -> list[Path]:
        """The tensors that ``store_once`` names, as their paths under "next"."""
        return [("next", *path) for path in under(paths, self.store_once)]


class Counters(NamedTuple):
    """Where a store stands. A change takes effect when its counters are published, all at once.

    Rows are numbered from the last clear, and row n lies at the physical row ``n % rows``. The
    store holds the rows from ``oldest_row`` up to, but not including, ``next_row``.
    """

    oldest_row: int = 0
    next_row: int = 0
    rows_written: int = 0  # It counts all rows ever written, so a clear does not reset it.
    torchrl_write_count: int = 0  # It counts them too, but ``empty`` may reset it.
    rollout_count: int = 0
    write_calls: int = 0  # It counts the calls that wrote rows, since the last clear or load.

    change_count: int = (
        0  # It counts the calls that changed anything: writes, edits, clears, loads.
    )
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
    has_journal: bool = False  # A ``put`` is under way, which others can finish from its file.
    has_foreign_write: bool = False  # Another buffer has written to the storage.
    has_episodes: bool = False  # ``add_episodes`` has written, so a collector may bring more flags.
    is_dataset: bool = False  # ``from_episodes`` chose the capacity, so no step may be displaced.

    def with_oldest_row(self, oldest_row: int) -> Counters:
        """It is quicker than ``_replace``, and a full ring needs it at every write."""
        _, *others = self
        return Counters._make((oldest_row, *others))


class Column(NamedTuple):
    name: str  # of its side arrays
    shape: tuple[int, ...]  # of one entry
    dtype: torch.dtype
    score: bool  # Writes may leave it out.
    borrowed: bool  # TorchRL's storage allocated it. Otherwise it is a side array too.
    # Added by ``write_back``. Unlike a score, its absence does not make a step need ``refresh``.
    optional: bool = False


class Layout(NamedTuple):
    """Which arrays there are. It is replaced, never changed, so that processes can follow."""

    number: int
    rows: int
    lanes: int
    columns: dict[Path, Column]
    groups: Groups
    pools: dict[Path, PoolLayout]  # by the key under "next"

    def names(self) -> set[str]:
        names = {"ring", f"layout-{self.number}", *(c.name for c in self.columns.values())}
        return names.union(*((pool.name, pool.entries) for pool in self.pools.values()))

    def successor(self, **changes: Any) -> Layout:
        return self._replace(number=unused_number(), **changes)


class PoolLayout(NamedTuple):
    name: str  # of its side arrays, but for the entries
    entries: str
    capacity: int


def unused_number() -> int:
    """A number that no process has used."""
    return uuid.uuid4().int >> 66 | 1


class Put(NamedTuple):
    """A prepared ``put``."""

    layout: Layout
    values: Leaves
    cells: Tensor | None
    stale: Tensor  # without ``cells``, by time: which rows stay stale
    after: Counters
    lanes: Tensor | None  # those whose flags it edits, if any


# Where the write head is: by our own counters, or by TorchRL's.


def head_of(now: Counters, table: Table, horizon: int = 0) -> Head:
    length = now.next_row - now.oldest_row
    return Head(
        oldest=now.oldest_row % table.rows,
        length=length,
        reach=table.reach,
        horizon=horizon,
        parity=now.write_calls % 2,
        serial=now.rows_written - length,
        edits=now.boundary_version,
        intact=not now.oldest_row,
        identity=now.identity,
    )


def stock_head(table: Table, size: int, cursor: int, written: int = 0) -> Head:
    """For a storage of ``size`` steps that fills row ``cursor`` next, after ``written`` rows."""
    length = min(-(-size // table.lanes), table.rows)
    oldest = cursor if length == table.rows else 0
    return Head(oldest, length, serial=written - length, intact=written <= length)
