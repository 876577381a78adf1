"""Which stored steps were written after the ``refresh`` that made their columns."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._boundary import positions
from torchrl_traj.ring._keys import Path, path_of
from torchrl_traj.ring._ring import Ring
from torchrl_traj.ring._sources import owner_of, storage_ring

UNSCORED_POLICIES = ("raise", "skip")


def blank(column: Tensor) -> float:
    """What an unscored entry reads."""
    return float("nan") if column.is_floating_point() else 0


class Ledger:
    """Follows the columns that ``refresh`` made in one storage, and blanks their stale rows.

    TorchRL leaves the old values in place when a write lacks a column, and tells nobody which
    columns a write had. So each row has a fingerprint: a written row that kept its fingerprint was
    not supplied. That also serves writes by other processes, which are noticed on the next read.
    """

    def __init__(self, storage: Any, watching: bool = True) -> None:
        self.storage, self.watching = storage, watching
        self.stale: dict[Path, Tensor] = {}  # bool by physical row
        self.prints: dict[Path, Tensor] = {}  # int64 by physical row
        self.seen = 0  # the ring's count of written rows when these were last right
        self.refreshed = 0  # that count at the last refresh

    @classmethod
    def of(cls, storage: Any, create: bool = False) -> Ledger | None:
        """The storage's ledger. For a stock buffer it is checkpointed through our samplers."""
        entities = _torchrl.attached(storage)
        owner = owner_of(storage)
        if owner is not None:
            return owner._tape.ledger
        ledger = next((entity for entity in entities if isinstance(entity, cls)), None)
        carriers = [s for s in _torchrl.samplers(storage) if hasattr(s, "_loaded_ledger")]
        loaded = next((s._loaded_ledger for s in carriers if s._loaded_ledger is not None), None)
        if ledger is None and (create or (loaded and loaded["columns"])):
            ledger = cls(storage)
            storage.attach(ledger)
        if ledger is not None and loaded is not None:
            ledger.load_state_dict(loaded, storage_ring(storage))
        for sampler in carriers:
            sampler._ledger, sampler._loaded_ledger = ledger, None
        return ledger

    @torch.inference_mode(False)
    def watch(self, ring: Ring) -> None:
        """Starts to keep fingerprints, since writes may now come unannounced."""
        self.watching = True
        for path in self.stale.keys() - self.prints.keys():
            self.prints[path] = _fingerprints(ring.columns.leaves[path])

    @torch.inference_mode(False)
    def track(self, ring: Ring, path: Path) -> None:
        """Follows a new column, which is stale for now."""
        self.stale[path] = torch.ones(ring.rows, dtype=torch.bool, device=ring.device)
        self.prints.pop(path, None)
        self.seen = ring.written
        if self.watching:
            self.watch(ring)

    def settle(self, ring: Ring, path: Path, count: int, supplied: bool) -> None:
        """Notes whether a column's newest ``count`` rows were just filled; blanks them if not."""
        for _, rows in ring.runs(ring.length - count):
            column = ring.columns.leaves[path][rows]
            self.stale[path][rows] = not supplied
            if not supplied:
                column.fill_(blank(column))
            if self.watching:
                self.prints[path][rows] = _fingerprints(column)
        self.seen = ring.written

    def mark_update(self, index: Any) -> None:
        """Called by TorchRL after each write to the storage in this process."""
        if self.stale:
            ring = storage_ring(self.storage)
            self.catch_up(ring, len(torch.atleast_1d(torch.as_tensor(index))) // ring.lanes)

    def catch_up(self, ring: Ring, at_least: int = 0) -> None:
        """Settles the rows that were written since the ledger last looked."""
        count = ring.written - self.seen if ring.written >= self.seen else ring.length
        count = min(max(count, at_least), ring.length)
        for path, stale in self.stale.items():
            if not (count and self.watching and ring.columns.has(path)):
                continue
            for _, rows in ring.runs(ring.length - count):
                column, prints = ring.columns.leaves[path][rows], self.prints[path]
                blanked = column.isnan().flatten(1).all(1)
                stale[rows] = blanked | (_fingerprints(column) == prints[rows])
                column[stale[rows]] = blank(column)
                prints[rows] = _fingerprints(column)
        self.seen = ring.written

    def unscored(self, ring: Ring, learning: bool = True) -> Tensor | None:
        """By step: its advantage is stale or, if none is stored, any column that refresh made.

        For ``learning``, not just ranking, any such column counts since the last refresh.
        """
        self.catch_up(ring)
        advantage = path_of(ring.keys, "advantage")
        result = None
        for path, stale in self.stale.items():
            decisive = path == advantage or not ring.columns.has(advantage)
            recent = ring.written - self.refreshed if learning else 0
            if ring.columns.has(path) and (decisive or recent):
                column, rows = ring.in_order(ring.columns.leaves[path]), ring.in_order(stale)
                if not decisive:
                    rows = rows & (positions(rows).view(-1) >= ring.length - recent)
                steps = rows.unsqueeze(1).expand(ring.length, ring.lanes)
                if column.is_floating_point() and steps.any():  # Values set by hand count.
                    steps = steps & column.isnan().reshape(ring.length, ring.lanes, -1).any(2)
                result = steps if result is None else result | steps
        return None if result is None else result.reshape(-1)

    def state_dict(self) -> dict[str, Any]:
        columns = [
            {"key": list(path), "stale": stale.clone(), "prints": self.prints[path].clone()}
            for path, stale in self.stale.items()
        ]
        return {"seen": self.seen, "refreshed": self.refreshed, "columns": columns}

    @torch.inference_mode(False)
    def load_state_dict(self, state: dict[str, Any], ring: Ring) -> None:
        saved = {tuple(column["key"]): column for column in state["columns"]}
        for path in self.stale.keys() - saved.keys():  # A stock load leaves these as they were.
            if ring.columns.has(path):
                column = ring.columns.leaves[path].fill_(blank(ring.columns.leaves[path]))
                self.stale[path][:], self.prints[path][:] = True, _fingerprints(column)
        for path, column in saved.items():
            self.stale[path] = column["stale"].to(ring.device, copy=True)
            self.prints[path] = column["prints"].to(ring.device, copy=True)
        self.seen, self.refreshed = state["seen"], state["refreshed"]

    def __getstate__(self) -> dict[str, Any]:
        # Each process keeps its own books; torch would share these tensors with a spawned one.
        clones = {
            name: {path: x.clone() for path, x in getattr(self, name).items()}
            for name in ("stale", "prints")
        }
        return self.__dict__ | clones


def _fingerprints(rows: Tensor) -> Tensor:
    rows = rows.as_subclass(Tensor).flatten(1)
    weights = torch.arange(1, 2 * rows.shape[1], 2, device=rows.device)
    parts = rows.split(max((1 << 20) // max(rows.shape[1], 1), 1))
    return torch.cat([(part.float().view(torch.int32) * weights).sum(1) for part in parts])


class NothingToDraw(RuntimeError):
    """There is no batch to serve now, though there may be after a write or a ``refresh``."""


def candidates(
    storage: Any, ring: Ring, unscored: str, within: Tensor | None = None, learning: bool = False
) -> Tensor:
    """By step, whether it is usable, ``within`` and scored, under the ``unscored`` policy."""
    usable = ring.usable() if within is None else ring.usable() & within
    ledger = Ledger.of(storage)
    stale = None if ledger is None else ledger.unscored(ring, learning)
    if stale is None:
        return usable
    count = int((stale & usable).sum())
    if count and unscored == "raise":
        raise NothingToDraw(
            f"{count} steps are unscored: they were written after the last refresh. Call "
            'refresh(buffer, ...) first, or leave them out with unscored="skip".'
        )
    if count and count == int(usable.sum()):
        raise NothingToDraw(f"All {count} steps are unscored. Call refresh(buffer, ...) first.")
    return usable & ~stale
