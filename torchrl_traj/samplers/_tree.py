"""Keeping the chances of a store's windows up to date, at a cost that follows what has changed."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels import LEAST_PRIORITY, Head, Slicing, StepPriorities, SumTree, Weighting
from torchrl_traj.samplers._topk import mean_of_real
from torchrl_traj.schema import Path, require, show
from torchrl_traj.store import Store, candidates
from torchrl_traj.timeline import Ring


class _Known(NamedTuple):
    """The moment at which the chances were last made."""

    subject: Hashable  # all that they depend on, beside the steps and their priorities
    head: Head
    place: tuple[int, int]  # how far the log had come


class TreeKeeper:
    """One sampler's own, in one process. All of it can be made again from the store."""

    def __init__(self, store: Store, ring: Ring, by: Path | None, eps: float) -> None:
        table, self._by, self._eps = ring.table, by, eps
        self._home = store, table.rows, table.lanes, table.device, eps
        self._tree = SumTree(table.rows * table.lanes, table.device)
        with torch.inference_mode(False):
            size = table.rows * table.lanes + 1 if by else 0
            self._ranked = torch.ones(size, dtype=torch.float32, device=table.device)
        self._known: _Known | None = None

    def serves(self, store: Store, ring: Ring, eps: float) -> bool:
        return self._home == (store, ring.table.rows, ring.lanes, ring.device, eps)

    def weighting(
        self, store: Store, ring: Ring, slicing: Slicing, alpha: float, eta: float
    ) -> Weighting:
        head, priorities, known = ring.head, store.priorities(ring), self._known
        if self._by:
            values = StepPriorities(self._ranked, self._ranked[-1:], unfilled=ring.length)
        else:
            values = priorities.pending(ring)
        weighting = Weighting(alpha, eta, values, self._tree)
        edits = head.edits, store.edits()
        subject = slicing, alpha, eta, ring.keys, head.reach, head.horizon, edits
        changed, is_lost, place = priorities.changed_since(
            known.place if known and known.subject == subject else None
        )
        if known is None or is_lost:
            self._known, times = None, [(0, ring.table.rows)]
        else:
            times = _times_changed(known.head, ring)
        if changed.size or times:
            if self._by:
                self._rank(store, ring, changed.parts(), times)
            ring.tree_kernels(slicing).update_tree(head, weighting, changed, times)
            if not self._by:
                priorities.note_filled(ring)
        self._known = _Known(subject, head, place)
        return weighting

    def _rank(
        self, store: Store, ring: Ring, changed: list[Tensor], times: list[tuple[int, int]]
    ) -> None:
        """Takes the priorities of the steps that changed from the column ``by``."""
        table, rows = ring.table, ring.table.rows
        assert self._by is not None
        path = (
            require(ring.keys, "advantage", table.has) if self._by == ("advantage",) else self._by
        )
        if path not in table.leaves:
            raise KeyError(
                f"The sampler draws by {show(path)}, which is not stored. Write it with refresh."
            )
        if not table.is_restricted and store.unscored(ring, False, path) is not None:
            candidates(store, ring, "raise", by=path)
        column, mask = table.leaves[path].detach(), table.inner_mask(path)

        def priorities(row: Tensor | slice, lane: Tensor | slice) -> Tensor:
            """A value that is not finite counts as 0."""
            rank = 2 if isinstance(row, slice) else 1
            x, real = (
                column[row, lane],
                None if mask is None else mask[row, lane].flatten(0, rank - 1),
            )
            mean = mean_of_real(x.flatten(0, rank - 1).float().abs(), real).view(x.shape[:rank])
            return mean.nan_to_num_(0.0, 0.0).add_(max(self._eps, LEAST_PRIORITY))

        for start, stop in times:
            for _, some in ring.runs(start, min(stop, ring.length)):
                self._ranked[:-1].view(table.lanes, rows)[:, some] = priorities(some, slice(None)).T
        for slots in changed:
            self._ranked[slots] = priorities(slots % rows, slots // rows % table.lanes)


def _times_changed(then: Head, ring: Ring) -> list[tuple[int, int]]:
    """The (start, stop) times whose steps have come, gone, or gained or lost a neighbour."""
    now, rows = ring.head, ring.table.rows
    dropped, kept = now.serial - then.serial, then.serial + then.length - now.serial
    if not dropped and kept == now.length:
        return []
    if dropped < 0 or not 0 < kept <= now.length:
        return [(0, rows)]
    times = [(max(kept - max(now.horizon, 1), 0), now.length)]
    if dropped:
        times += [(0, min(now.reach + 1, now.length)), (max(rows - dropped, now.length), rows)]
    return [(start, stop) for start, stop in times if start < stop]
