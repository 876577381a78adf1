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

# The values that make up the state of a TrajectoryBuffer, beside its arrays.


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
    """A change takes effect when its counters are published, all at once.

    Rows are numbered from the last ``clear``, and row n lives at physical row ``n % rows``.
    """

    first: int = 0  # the number of the oldest row that is held
    changes: int = 0  # calls that changed anything: writes, edits, clears and loads
    written: int = 0  # the number of the next row
    total: int = 0  # rows ever written; unlike ``written``, a clear does not reset it
    write_count: int = 0  # TorchRL's count of them, which ``empty`` may reset
    rollouts: int = 0
    writes: int = 0  # calls that wrote rows, since the last clear or restore
    parity: int = 0  # see ``Pool``
    last_write: int = 0  # ``changes`` after the newest write
    primed: int = 0  # There has been one write, and a clear since, as when a collector primes it.
    generation: int = 0  # moves when row numbers start again
    edits: int = 0  # moves with ``generation``, and when a flag is edited
    refreshes: int = 0
    refreshed: int = 0  # ``total`` at the last refresh
    layout: int = 0  # the number of the ``Layout``; 0 before there is one
    journal: int = 0  # A ``put`` is under way, and other processes can finish it from its file.
    spoiled: int = 0  # Another buffer has written to the storage.
    has_episodes: int = 0  # ``add_episodes`` has written, so a collector may bring more flags.
    is_dataset: int = 0  # ``from_episodes`` chose the capacity, so no write may displace a step.
    identity: int = 0  # see ``Head``; a restore gives a new one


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
    length = now.written - now.first
    return Head(
        oldest=now.first % table.rows,
        length=length,
        reach=table.reach,
        horizon=horizon,
        parity=now.parity,
        serial=now.total - length,
        edits=now.edits,
        intact=not now.first,
        identity=now.identity,
    )


def stock_head(table: Table, size: int, cursor: int, written: int = 0) -> Head:
    """For a storage of ``size`` steps that fills row ``cursor`` next, after ``written`` rows."""
    length = min(-(-size // table.lanes), table.rows)
    oldest = cursor if length == table.rows else 0
    return Head(oldest, length, serial=written - length, intact=written <= length)
