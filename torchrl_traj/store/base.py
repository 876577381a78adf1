"""What samplers, ``refresh`` and the rest may ask of stored steps, whichever buffer holds them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torchrl.data import TensorStorage

from torchrl_traj.checks import is_shortage
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import hard_flag
from torchrl_traj.kernels.operands import Slicing, Update
from torchrl_traj.keys import END_FLAGS, REWRITTEN, Keys, Path, named, overlaid, path_of, show
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.store.priorities import Priorities
from torchrl_traj.tensors import Leaves, moved, under

Result = TypeVar("Result")
UNSCORED_POLICIES = ("raise", "skip")


class NothingToDraw(RuntimeError):
    """There is no batch to serve now, though there may be after a write or a ``refresh``."""


class Unscored(NothingToDraw):
    """There are steps to draw, but some wait for a ``refresh``."""


class Store(ABC):
    """The state of one storage. Call every method inside ``locked()``.

    A *score* column is one that ``refresh`` made. Writes may leave it out, and its rows are then
    *stale*: they read NaN, or 0, until they are scored.
    """

    stale: dict[Path, Tensor]  # for each score column, bool by physical row, on the CPU
    optional_columns: Collection[Path] = ()  # those of them that ``write_back`` made
    _unfinished: Callable[[], object] | None = None
    _renamed: tuple[Table, dict[Hashable, Table]] | None = None  # a table, and its ``under_keys``
    _scored: tuple[Hashable, Ring] | None = None  # the last ``scored_steps``, and what it was for

    @property
    @abstractmethod
    def storage(self) -> TensorStorage: ...

    @abstractmethod
    def locked(self) -> AbstractContextManager[object]:
        """Keeps other threads and processes out. A thread may enter it again."""

    @abstractmethod
    def ring(self, keys: Keys | None = None, one_step: bool = False) -> Ring:
        """The steps held now. ``one_step`` ignores what n-step returns need of a step."""

    @abstractmethod
    def put(
        self,
        values: Leaves,
        cells: Tensor | None = None,
        refreshing: bool = False,
        unscored: Tensor | None = None,
    ) -> None:
        """Overwrites entries at 1-D ``cells``, or as ``[length, lanes, ...]`` at all steps.

        An entry that is not stored yet becomes a score column. ``values`` share no memory with
        the store. Rows with ``[length, lanes]`` steps that are ``unscored`` stay stale. When
        ``refreshing``, the ``columns_to_widen`` are replaced by float32 ones.
        """

    def columns_to_widen(self, table: Table, values: Leaves) -> list[Path]:
        """The half-precision columns that cannot hold a refresh's ``values``, and are replaced.

        A stock buffer has none, since its next write of half precision would then fail.
        """
        return []

    @abstractmethod
    def stamp(self, paths: Iterable[Path] = ()) -> Hashable:
        """Changes when the steps held, their flags, or one of these columns may have."""

    @abstractmethod
    def priorities(self, ring: Ring) -> Priorities:
        """Those of a ring that has columns."""

    @abstractmethod
    def edits(self) -> Hashable:
        """Changes with whatever is neither a write nor in the log of the ``priorities``."""

    def prioritize(self, ring: Ring, slicing: Slicing, update: Update) -> Tensor | None:
        """Stores an update, and gives what ``TreeKernels.update`` does."""
        return self.run(self.priorities(ring).update(ring, slicing, update))

    @abstractmethod
    def refreshes(self) -> tuple[int, int]:
        """How many refreshes there were, and how many rows had been written by the last."""

    @abstractmethod
    def check_links(self) -> None:
        """Call it before a read that follows links. Raises if most steps have lost theirs."""

    @abstractmethod
    def why_unlinked(self) -> str:
        """What to add to an error if there is nothing to draw."""

    def run(self, change: Callable[[], Result]) -> Result:
        """Runs ``change`` to its end, even if it is interrupted.

        It must only assign what was prepared, so that running it again does no harm. Whoever
        reads the store before it has ended, such as a signal handler, runs it first.
        """
        try:
            self._unfinished = change
            result = change()
            self._unfinished = None
            return result
        except BaseException:
            self.finish()
            raise

    def begin(self, change: Callable[[], object]) -> None:
        """Leaves a ``change`` for ``finish``, which every read calls first."""
        self._unfinished = change

    def finish(self) -> None:
        if (change := self._unfinished) is not None:
            try:
                change()
            except Exception as error:
                if not is_shortage(error):  # Any other fault would recur for ever.
                    self._unfinished = None
                raise
            self._unfinished = None

    def under_keys(self, table: Table, keys: Keys | None) -> Table:
        """The store's ``table``, for a reader that has names of its own."""
        if keys is None or keys is table.keys:
            return table
        if self._renamed is None or self._renamed[0] is not table:
            self._renamed = table, {}
        _, variants = self._renamed
        if (found := variants.get((keys, named(keys)))) is None:
            found = table.variant(table.leaves, overlaid(table.keys, keys))
            variants[keys, named(keys)] = found
        return found

    def scored_steps(self, ring: Ring, unscored: str) -> Ring:
        """The ring to draw from: unscored steps raise or, with "skip", count as padding."""
        stamp = self.stamp(self.stale)
        now = stamp, ring.table, ring.head, unscored
        if self._scored is None or self._scored[0] != now:
            scored = ring
            if self.unscored(ring) is not None:
                scored = ring.restricted(candidates(self, ring, unscored, training=True), stamp)
            self._scored = now, scored
        return self._scored[1]

    def unscored(self, ring: Ring, training: bool = True, by: Path | None = None) -> Tensor | None:
        """By step, whether it lacks scores; None if no step does.

        Ranking needs only a fresh advantage, or ``by``, or every score column if that is not
        stored. Training also needs the others in the rows that were written after the last refresh.
        """
        table, advantage, result = ring.table, by or path_of(ring.keys, "advantage"), None
        recent = ring.written - self.refreshes()[1] if training else 0
        for path in self.stale:
            decisive = path == advantage or not table.has(advantage)
            aside = path[0] == REWRITTEN or (path in self.optional_columns and path != advantage)
            if aside or not (decisive or recent):
                continue
            since = 0 if decisive else max(ring.length - recent, 0)
            if (steps := self.lacking(ring, path, since)) is not None:
                result = steps if result is None else result | steps
        return result

    def lacking(self, ring: Ring, path: Path, since: int = 0) -> Tensor | None:
        """By step, whether an entry is stale, from the time ``since`` on; None if no row is."""
        if path not in self.stale or not ring.table.has(path):
            return None
        rows = np.roll(self.stale[path].numpy(), -ring.head.oldest)[: ring.length]
        rows[:since] = False
        if not rows.any():
            return None
        steps = moved(torch.from_numpy(rows.repeat(ring.lanes)), ring.device)
        if ring.table.like(path).is_floating_point():  # Values that were set by hand count.
            steps = steps & ring.column(path).isnan().reshape(ring.size, -1).any(1)
        return steps


def candidates(
    store: Store,
    ring: Ring,
    unscored: str,
    since: int = 0,
    training: bool = False,
    by: Path | None = None,
) -> Tensor | None:
    """By step from the time ``since`` on, whether it is usable and scored; None if each is."""
    stale = store.unscored(ring.since(since) if since else ring, training, by)
    if stale is None and ring.all_usable:
        return None
    usable = ring.usable(ring.grid(since).view(-1) if since else None)
    if stale is None:
        return usable
    count = int((stale & usable).sum())
    if count and unscored == "raise":
        raise Unscored(
            f"{count} steps are unscored: they were written after the last refresh, it lacked the "
            "actor or critic that its transform needs, or a module with memory lacks their "
            "episode's start. Call refresh(buffer, ...) first, or leave them out with "
            'unscored="skip", for loader or one of this package\'s samplers.'
        )
    if count and count == int(usable.sum()):
        raise NothingToDraw(f"All {count} steps are unscored. Call refresh(buffer, ...) first.")
    return usable & ~stale


def stale_rows(ring: Ring, unscored: Tensor | None) -> Tensor:
    """Which rows stay stale after a ``put`` at all steps."""
    if unscored is None:
        return torch.zeros(ring.length, dtype=torch.bool, device="cpu")
    return unscored.any(1).cpu()


def blank(dtype: torch.dtype) -> float:
    """What a stale entry reads."""
    return float("nan") if dtype.is_floating_point else 0


def fitted(
    values: Leaves, ring: Ring, cells: Tensor | None, widened: Collection[Path] = ()
) -> Leaves:
    """The values of a ``put`` on the store's device, in their columns' dtypes and shapes.

    Those whose columns are to be ``widened`` keep their own dtype.
    """
    table, result = ring.table, {}
    batch = (ring.length, ring.lanes) if cells is None else cells.shape
    for path, x in values.items():
        if path in table.rebuilt or path in table.pools or ("next", *path) in table.pools:
            raise ValueError(
                f"{show(path)} is rebuilt on each read, as a window or by store_once, so it "
                "cannot be edited in place. Leave it out, or write it under another key."
            )
        if path in table.texts:
            raise text_edit(path)
        x = moved(x.detach(), ring.device)
        if path in [table.flag_paths.get(field) for field in (*END_FLAGS, "mask")]:
            hard_flag(show(path), x)
        if table.has(path):
            like = table.like(path)
            if math.prod(like.shape[2:]) != math.prod(x.shape[len(batch) :]):
                raise ValueError(
                    f"The new {show(path)} has shape {list(x.shape[len(batch) :])} a step, but the "
                    f"stored one has {list(like.shape[2:])}. Name another key for it."
                )
            x = x if path in widened else x.to(like.dtype)
            x = x.reshape(*batch, *like.shape[2:])
        elif clash := under(table.paths, [path]) + [p for p in table.paths if under([path], [p])]:
            raise ValueError(f"{show(path)} clashes with the stored {show(clash[0])}. Rename it.")
        result[path] = x
    return result


def text_edit(path: Path) -> TypeError:
    return TypeError(f"{show(path)} is text, which cannot be edited in place. Leave it out.")


def fill(column: Tensor, oldest: int, x: Tensor, cells: Tensor | None) -> None:
    """Stores one of the values of a ``put``."""
    if cells is None:
        plain.fill_rows(column, oldest, x)
    else:
        lanes = column.shape[1]
        plain.indexable(column)[cells // lanes, cells % lanes] = plain.indexable(x)
