"""Serving a selection of steps in shuffled epochs."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from torchrl_traj.ring._ring import Ring
from torchrl_traj.ring._scores import NothingToDraw
from torchrl_traj.samplers._base import Draw, RingSampler, fingerprint, shuffled


class EpochSampler(RingSampler):
    """Selects once per change of the buffer, and serves each selected step once an epoch."""

    drop_last = False
    ran_out = False

    @abstractmethod
    def _select(self, storage: Any, ring: Ring) -> Tensor:
        """The steps to serve, in ascending order."""

    def _storage_changed(self) -> None:
        self._selected_at: tuple[int, ...] | None = None
        self._selected: Tensor | None = None
        self._rest: Tensor | None = None  # of the epoch under way
        self._written = 0
        self._remaining_batches = RingSampler._remaining_batches

    def _empty(self) -> None:
        self._storage_changed()
        self.ran_out = False

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        """Called by TorchRL after a write."""
        super().mark_update(index, storage=storage)
        self._storage_changed()

    def _probe(self, storage: Any, ring: Ring, batch_size: int) -> None:
        now = fingerprint(storage, ring)
        if now != self._selected_at:
            selected = self._select(storage, ring)
            # A revision means nothing across a save and load, so the outcome is compared.
            resumed = (
                self._selected_at is None
                and self._selected is not None
                and self._written == ring.written
                and torch.equal(self._selected.to(ring.device), selected)
            )
            self._rest = self._rest.to(ring.device) if resumed and self._rest is not None else None
            self._selected, self._selected_at, self._written = selected, now, ring.written
        assert self._selected is not None
        if self.drop_last and len(self._selected) < batch_size:
            raise NothingToDraw(
                f"{len(self._selected)} steps are selected, too few for a batch of {batch_size} "
                "with drop_last=True. Use a smaller batch, select more, or pass drop_last=False."
            )

    def _draw(self, storage: Any, ring: Ring, batch_size: int) -> Draw:
        self._probe(storage, ring, batch_size)
        assert self._selected is not None
        smallest = batch_size if self.drop_last else 1
        if self._rest is None or self._rest.shape[0] < smallest:
            self._rest = shuffled(self._selected, self._rng)
        steps, self._rest = self._rest[:batch_size], self._rest[batch_size:]
        self._remaining_batches = (self._rest.shape[0] + batch_size - smallest) // batch_size
        self.ran_out = not self._remaining_batches
        return Draw(steps)

    def _progress(self) -> dict[str, Any] | None:
        return {
            "selected": self._selected,
            "rest": self._rest,
            "written": self._written,
            "ran_out": self.ran_out,
        }

    def _resume(self, progress: dict[str, Any] | None) -> None:
        self._empty()
        if progress is not None:
            self._selected, self._rest = progress["selected"], progress["rest"]
            self._written, self.ran_out = progress["written"], progress["ran_out"]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_selected_at": None}
