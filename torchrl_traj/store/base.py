"""The interface through which samplers and ``refresh`` reach the steps of any buffer.

A *cell* is the position ``row * lanes + lane`` in the storage. A *step* is the same count in time
order, from the oldest row. A step is *unscored* if it lacks the values or advantages that
``refresh`` has stored for other steps.
"""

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
from torchrl_traj.kernels.backends import require_binary
from torchrl_traj.kernels.operands import Slicing, Update
from torchrl_traj.keys import END_FLAGS, REWRITTEN, Keys, Path, merged_keys, named, path_of, show
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.store.priorities import Priorities
from torchrl_traj.tensors import Leaves, moved, under

Result = TypeVar("Result")
UNSCORED_POLICIES = ("raise", "skip")


class NothingToDraw(RuntimeError):
    """Raised when no batch can be drawn yet. A write or a ``refresh`` may change that."""


class Unscored(NothingToDraw):
    """Raised when there are steps to draw, but some of them need a ``refresh`` first."""


class Store(ABC):
    """The state of one storage. Call every method inside ``locked()``.

    A *score* column is one that ``refresh`` or ``write_back`` added. Writes may leave it out, and
    the rows that they write are then *stale* in that column: they read NaN, or 0 if the column is
    not floating point, until they are scored.
    """

    # For each score column, a bool on the CPU for each physical row, True if the row is stale.
    stale: dict[Path, Tensor]
    optional_columns: Collection[Path] = ()  # These score columns were made by ``write_back``.
    # A change that has begun but not ended. See ``run``.
    _unfinished: Callable[[], object] | None = None
    # The table that ``under_keys`` was last given, and the variants that it made of it.
    _renamed: tuple[Table, dict[Hashable, Table]] | None = None
    # The state for which ``scored_steps`` was last computed, and its result.
    _scored: tuple[Hashable, Ring] | None = None

    @property
    @abstractmethod
    def storage(self) -> TensorStorage: ...

    @abstractmethod
    def locked(self) -> AbstractContextManager[object]:
        """Returns a context that keeps other threads and processes out. It is reentrant."""

    @abstractmethod
    def ring(self, keys: Keys | None = None, one_step: bool = False) -> Ring:
        """Returns the steps that are held at this moment.

        Args:
            keys: names that override the store's own for this reader.
            one_step: if True, a step is usable even without the later steps that its n-step
                return needs.
        """

    @abstractmethod
    def put(
        self,
        values: Leaves,
        cells: Tensor | None = None,
        refreshing: bool = False,
        unscored: Tensor | None = None,
    ) -> None:
        """Overwrites entries of steps that are already stored.

        Args:
            values: the new entries, which must share no memory with the store. An entry that is
                not stored yet becomes a score column.
            cells: the 1-D cells to overwrite. With None, all steps are overwritten, and the
                values are shaped ``[length, lanes, ...]`` in time order.
            refreshing: whether ``refresh`` is the caller. If so, the ``columns_to_widen`` are
                replaced by float32 ones.
            unscored: ``[length, lanes]`` flags of the steps that got no scores. A row with such
                a step stays stale.
        """

    def columns_to_widen(self, table: Table, values: Leaves) -> list[Path]:
        """Returns the half-precision columns that must become float32 to hold these ``values``.

        A stock buffer returns none, because its next write of half precision would then fail.
        """
        return []

    @abstractmethod
    def stamp(self, paths: Iterable[Path] = ()) -> Hashable:
        """Returns a value against which a caller can cache what it derives from the steps.

        It changes whenever the held steps, their flags, or a column in ``paths`` may have changed.
        """

    @abstractmethod
    def priorities(self, ring: Ring) -> Priorities:
        """Returns the priorities of the steps. The ``ring`` must have columns."""

    @abstractmethod
    def edits(self) -> Hashable:
        """Returns a value that changes with each edit that a sampler cannot follow step by step.

        Those are the changes other than writes and those in the log of the ``priorities``.
        """

    def prioritize(self, ring: Ring, slicing: Slicing, update: Update) -> Tensor | None:
        """Stores new priorities, and returns the result of ``TreeKernels.update``."""
        return self.run(self.priorities(ring).update(ring, slicing, update))

    @abstractmethod
    def refreshes(self) -> tuple[int, int]:
        """Returns the number of refreshes, and how many rows had been written at the last one."""

    @abstractmethod
    def check_links(self) -> None:
        """Raises if most steps are not linked to the next, although no episode ends there.

        Call it before a read that follows links, such as one of n-step returns or slices.
        """

    @abstractmethod
    def why_unlinked(self) -> str:
        """Returns why links were cut between writes, or "", to add to a ``NothingToDraw``."""

    def run(self, change: Callable[[], Result]) -> Result:
        """Runs ``change`` to its end, even if it is interrupted, as by Ctrl-C.

        The change must only assign what was prepared, so that running it again does no harm. Code
        that reads the store before the change has ended, such as a signal handler, runs it first.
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
        """Registers a ``change`` without running it. Every read calls ``finish``, which runs it."""
        self._unfinished = change

    def finish(self) -> None:
        """Runs the unfinished change, if any. It stays pending if memory or disk space runs out."""
        if (change := self._unfinished) is not None:
            try:
                change()
            except Exception as error:
                if not is_shortage(error):  # Any other error would recur at every read.
                    self._unfinished = None
                raise
            self._unfinished = None

    def under_keys(self, table: Table, keys: Keys | None) -> Table:
        """Returns a cached variant of ``table`` in which a reader's ``keys`` override its own."""
        if keys is None or keys is table.keys:
            return table
        if self._renamed is None or self._renamed[0] is not table:
            self._renamed = table, {}
        _, variants = self._renamed
        if (found := variants.get((keys, named(keys)))) is None:
            found = table.variant(table.leaves, merged_keys(table.keys, keys))
            variants[keys, named(keys)] = found
        return found

    def scored_steps(self, ring: Ring, unscored: str) -> Ring:
        """Returns the ring to draw from.

        Unscored steps raise an error or, if ``unscored`` is "skip", count as padding.
        """
        stamp = self.stamp(self.stale)
        state = stamp, ring.table, ring.head, unscored
        if self._scored is None or self._scored[0] != state:
            scored = ring
            if (stale := self.unscored(ring)) is not None:
                allowed = _without_unscored(self, ring, ring.usable(), stale, unscored)
                scored = ring.restricted(allowed, gaps=stale, edits=stamp)
            self._scored = state, scored
        return self._scored[1]

    def unscored(self, ring: Ring, training: bool = True, by: Path | None = None) -> Tensor | None:
        """Returns a bool for each step that is True if it lacks scores, or None if no row does.

        To be ranked, a step needs only its advantage, or the column ``by`` if that is given. If
        that column is not stored, the step needs every score column. For ``training``, the steps
        that were written after the last refresh need the other score columns too.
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
        """Returns a bool for each step that is True if its entry at ``path`` is stale.

        Rows before the time ``since`` count as fresh. The result is None if no row is stale.
        """
        if path not in self.stale or not ring.table.has(path):
            return None
        rows = np.roll(self.stale[path].numpy(), -ring.head.oldest)[: ring.length]
        rows[:since] = False
        if not rows.any():
            return None
        steps = moved(torch.from_numpy(rows.repeat(ring.lanes)), ring.device)
        # In a stale row, a value that is not NaN, such as one set by hand, counts as a score.
        if ring.table.template(path).is_floating_point():
            times = np.flatnonzero(rows)
            start, stop = int(times[0]) * ring.lanes, int(times[-1] + 1) * ring.lanes
            scores = ring.column(path, start, stop)
            steps[start:stop] &= scores.isnan().reshape(stop - start, -1).any(1)
        return steps


def drawable_steps(
    store: Store,
    ring: Ring,
    unscored: str,
    since: int = 0,
    training: bool = False,
    by: Path | None = None,
) -> Tensor | None:
    """Returns a bool for each step from time ``since`` on: whether it is usable and scored.

    The result is None if every step is known to be both. If ``unscored`` is "raise", a usable step
    without scores raises ``Unscored``. ``training`` and ``by`` are as for ``Store.unscored``.
    """
    stale = store.unscored(ring.since(since) if since else ring, training, by)
    if stale is None and ring.all_usable:
        return None
    usable = ring.usable(ring.grid(since).view(-1) if since else None)
    return usable if stale is None else _without_unscored(store, ring, usable, stale, unscored, by)


def _without_unscored(
    store: Store, ring: Ring, usable: Tensor, stale: Tensor, unscored: str, by: Path | None = None
) -> Tensor:
    """Returns which steps are ``usable`` and not ``stale``, or raises as ``unscored`` asks."""
    count = int((stale & usable).sum())
    if count and unscored == "raise":
        raise _unscored_error(store, ring, stale & usable, by)
    if count and count == int(usable.sum()):
        raise NothingToDraw(
            f"All {count} steps are unscored, so none is left to draw. Call refresh(buffer, ...) "
            "first."
        )
    return usable & ~stale


def _unscored_error(store: Store, ring: Ring, unscored: Tensor, by: Path | None) -> Unscored:
    """Returns an error that says why steps have no scores, and what to do about it.

    ``unscored`` has a bool for each step, from any time up to the newest.
    """
    count, ranked = int(unscored.sum()), by or path_of(ring.keys, "advantage")
    _, rows_at_refresh = store.refreshes()
    new_steps = max(ring.written - rows_at_refresh, 0) * ring.lanes
    new = int(unscored[max(len(unscored) - new_steps, 0) :].sum())
    # The store does not record which of these two reasons a refresh had.
    left_out = (
        "Either that call lacked the actor or critic that its transform needs, or a module with "
        "memory needs the start of their episode, which the buffer does not hold."
    )
    if not rows_at_refresh and ranked in store.optional_columns:
        cause = f"they have no {show(ranked)}, which was stored only for other steps."
        advice = "Store it for them too, with write_back or refresh"
    elif not rows_at_refresh:
        cause = "they lack scores that other steps had, and no refresh has run on them."
        advice = "Call refresh(buffer, ...)"
    elif new == count:
        cause = "they were added after the last refresh."
        advice = "Call refresh(buffer, ...) again"
    else:
        cause = f"{new} were added after the last refresh, and " if new else ""
        cause += "it gave the others no scores." if new else "the last refresh gave them no scores."
        cause += f" {left_out}"
        advice = "Call refresh(buffer, ...) with the transform and every module that it needs"
    return Unscored(
        f"{count} steps are unscored: {cause} {advice}, or leave them out by passing "
        'unscored="skip" to loader or to one of this package\'s samplers.'
    )


def stale_rows(ring: Ring, unscored: Tensor | None) -> Tensor:
    """Returns, in time order, whether each row stays stale after a ``put`` at all steps."""
    if unscored is None:
        return torch.zeros(ring.length, dtype=torch.bool, device="cpu")
    return unscored.any(1).cpu()


def blank(dtype: torch.dtype) -> float:
    """Returns the value that a stale entry of this dtype holds."""
    return float("nan") if dtype.is_floating_point else 0


def fitted(
    values: Leaves, ring: Ring, cells: Tensor | None, widened: Collection[Path] = ()
) -> Leaves:
    """Checks the values of a ``put``, and converts them to their columns' device, dtype and shape.

    A value whose column is among the ``widened`` keeps its own dtype.
    """
    table, result = ring.table, {}
    batch = (ring.length, ring.lanes) if cells is None else cells.shape
    for path, x in values.items():
        if path in table.rebuilt or path in table.pools or ("next", *path) in table.pools:
            raise ValueError(
                f"{show(path)} cannot be edited in place, because it is rebuilt on each read, as a "
                "window or by store_once. Leave it out, or write it under another key."
            )
        if path in table.texts:
            raise text_edit(path)
        x = moved(x.detach(), ring.device)
        if path in [table.flag_paths.get(field) for field in (*END_FLAGS, "mask")]:
            require_binary(show(path), x)
        if table.has(path):
            like = table.template(path)
            if math.prod(like.shape[2:]) != math.prod(x.shape[len(batch) :]):
                raise ValueError(
                    f"The new {show(path)} has shape {list(x.shape[len(batch) :])} for each step, "
                    f"but the stored one has {list(like.shape[2:])}. Write it under another key."
                )
            x = x if path in widened else x.to(like.dtype)
            x = x.reshape(*batch, *like.shape[2:])
        elif clash := under(table.paths, [path]) + [p for p in table.paths if under([path], [p])]:
            raise ValueError(
                f"{show(path)} clashes with the stored {show(clash[0])}: one key cannot name both "
                "a tensor and a group of entries. Write it under another key."
            )
        result[path] = x
    return result


def text_edit(path: Path) -> TypeError:
    """Returns the error for an attempt to edit a text column."""
    return TypeError(f"{show(path)} is text, which cannot be edited in place. Leave it out.")


def fill(column: Tensor, oldest: int, x: Tensor, cells: Tensor | None) -> None:
    """Writes ``x`` into a column at ``cells`` or, with None, into the rows from ``oldest`` on."""
    if cells is None:
        plain.fill_rows(column, oldest, x)
    else:
        lanes = column.shape[1]
        plain.indexable(column)[cells // lanes, cells % lanes] = plain.indexable(x)
