"""Serves selected steps in epochs, for the samplers and for ``loader``.

An epoch serves each selected step once, in a new random order. A ``Ring`` is the steps that a
buffer holds at one moment, numbered in time order. A selection may also hold candidate slices, each
encoded as one integer (see ``Slicing``).
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.checks import Checked, boolean
from torchrl_traj.kernels.jobs import Draw
from torchrl_traj.kernels.operands import Head
from torchrl_traj.keys import Path, paths_of
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import Progress, RingSampler, no_usable_step
from torchrl_traj.saving.state import State
from torchrl_traj.store.base import NothingToDraw, Store
from torchrl_traj.tensors import moved


class Selection(NamedTuple):
    """Holds the steps that were chosen at one moment."""

    stamp: Hashable  # As long as the store has this stamp, choosing again gives the same steps.
    steps: Tensor  # These are step numbers in ascending order, or candidate slices.
    head: Head  # This says which rows were held then, which the step numbers depend on.


def select(
    store: Store,
    ring: Ring,
    reads: Iterable[Path],
    choose: Callable[[], Tensor],
    known: Selection | None,
) -> Selection:
    """Returns ``known``, or calls ``choose`` if the steps or the columns in ``reads`` changed."""
    stamp = store.stamp([*reads, *paths_of(ring.keys, "skip")]), ring.head
    return known if known and known.stamp == stamp else Selection(stamp, choose(), ring.head)


def shuffled(steps: Tensor, rng: torch.Generator | None) -> Tensor:
    source = steps.device if rng is None else rng.device
    order = torch.randperm(len(steps), generator=rng, device=source)
    return steps.index_select(0, moved(order, steps.device))


def surviving(selection: Selection, steps: Tensor, ring: Ring, length: int = 1) -> Tensor:
    """Renumbers a selection's ``steps`` for a later ring, and drops those that are not usable.

    For candidate slices, ``length`` is the slice length.
    """
    then, now = selection.head, ring.head
    if then == now:
        return steps
    steps = moved(steps, ring.device) + (then.serial - now.serial) * ring.lanes * length
    return steps[(steps >= 0) & ring.usable(steps.clamp(min=0) // length)]


def batch_count(count: int, batch_size: int, drop_last: bool) -> int:
    """Returns the number of batches in an epoch of ``count`` steps or slices."""
    return count // batch_size if drop_last else -(-count // batch_size)


def steps_among(ring: Ring, allowed: Tensor | None, since: int = 0) -> Tensor:
    """Returns the ``allowed`` steps from the time ``since`` on, and raises if there are none.

    ``allowed`` has a flag for each step from that time on. None allows them all.
    """
    first = since * ring.lanes
    steps = ring.grid(since).view(-1) if allowed is None else allowed.nonzero().view(-1) + first
    if not len(steps):
        raise no_usable_step(ring)
    return steps


class EpochSampler(RingSampler):
    """Serves each selected step once in each epoch.

    A write, a refresh or a different selection ends the epoch early.
    """

    drop_last = Checked(boolean, default=False)
    ran_out = False
    _selection: Selection | None = None
    _refreshes = 0

    @abstractmethod
    def _select(self, store: Store, ring: Ring) -> Tensor:
        """Returns the steps to serve, in ascending order."""

    def _reads(self, store: Store, ring: Ring) -> list[Path]:
        """Returns the columns, other than flags, on which ``_select`` depends."""
        return []

    def _empty(self) -> None:
        super()._empty()
        self._selection, self.ran_out = None, False
        self._selected: Tensor | None = None
        self._rest: Tensor | None = None  # These are the steps that this epoch has yet to serve.
        self._written = self._refreshes = 0  # These are the store's counts when the epoch began.
        self._remaining_batches = RingSampler._remaining_batches

    def _probe(self, store: Store, ring: Ring, batch_size: int) -> None:
        self._update_selection(store, ring, batch_size)

    def _update_selection(self, store: Store, ring: Ring, batch_size: int) -> None:
        """Brings the selection up to date, and ends the current epoch if it has changed."""
        choose = partial(self._select, store, ring)
        selection = select(store, ring, self._reads(store, ring), choose, self._selection)
        if selection is not self._selection:
            # A stamp does not survive saving and loading, so we compare the selected steps.
            counts = ring.written, store.refreshes()[0]
            goes_on = (
                self._selected is not None
                and (self._written, self._refreshes) == counts
                and torch.equal(self._selected.to(ring.device), selection.steps)
            )
            self._rest = self._rest.to(ring.device) if goes_on and self._rest is not None else None
            self._selected, (self._written, self._refreshes) = selection.steps, counts
            self._selection = selection
        self._require_a_batch(len(selection.steps), batch_size)

    def _require_a_batch(self, selected: int, batch_size: int) -> None:
        if self.drop_last and selected < batch_size:
            raise NothingToDraw(
                f"{selected} steps are selected, too few for a batch of {batch_size} with "
                "drop_last=True. Use a smaller batch, select more steps, or pass drop_last=False."
            )

    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw:
        self._update_selection(store, ring, batch_size)
        assert self._selected is not None
        smallest = batch_size if self.drop_last else 1
        if self._rest is None or self._rest.shape[0] < smallest:
            self._rest = shuffled(self._selected, self._rng)
        return self._next_batch(self._rest, batch_size)

    def _next_batch(self, rest: Tensor, batch_size: int) -> Draw:
        self._rest = rest[batch_size:]
        self._remaining_batches = batch_count(self._rest.shape[0], batch_size, self.drop_last)
        self.ran_out = not self._remaining_batches
        return Draw(rest[:batch_size])

    def _epoch_state(self) -> Progress:
        return {
            "selected": self._selected,
            "rest": self._rest,
            "written": self._written,
            "refreshes": self._refreshes,
            "ran_out": self.ran_out,
        }

    def _resume(self, progress: Progress) -> None:
        self._empty()
        if progress is not None:
            self._selected, self._rest = progress["selected"], progress["rest"]
            self._written, self._refreshes = progress["written"], progress.get("refreshes", 0)
            self.ran_out = progress["ran_out"]

    def __getstate__(self) -> State:
        return super().__getstate__() | {"_selection": None}
