"""Some episodes of another store: its columns, under ages that make the other steps padding."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from typing import NoReturn

import torch
from torch import Tensor
from torchrl.data import TensorStorage

from torchrl_traj.kernels import plain
from torchrl_traj.schema import Keys, Path
from torchrl_traj.store._arrays import Arrays
from torchrl_traj.store._columns import Columns
from torchrl_traj.store._own import OwnStore
from torchrl_traj.store._priorities import Priorities
from torchrl_traj.timeline import Ring, Table

# Below this share of the steps, a list of them is quicker to draw from than all are to try. It
# takes 8 bytes a step of the subset.
_SPARSE = 1 / 3


class SubsetStore(OwnStore):
    """``storage`` stays empty: it only lets TorchRL's code find this store.

    Args:
        first, length: of its segments among the steps of ``parent``, which is locked.
    """

    def __init__(
        self, storage: TensorStorage, parent: OwnStore, first: Tensor, length: Tensor
    ) -> None:
        self._storage, self.settings = weakref.ref(storage), parent.settings
        self.tracks_generations = False
        self.pid, self._parent, self._count = parent.pid, parent, int(length.sum())
        ring = parent.ring()
        self._made_for = _steps_stamp(parent)
        self._age = _ages_of(ring, first, length)
        self._priorities = Priorities(Arrays(), ring.table.rows, ring.lanes, ring.device)
        self._priorities.load(ring, parent.priorities(ring).saved(ring))
        self._last: tuple[Ring, Ring] | None = None  # the parent's ring, and this store's

    def locked(self) -> AbstractContextManager[object]:
        return self._parent.locked()

    def current(self) -> Columns | None:
        self.ring()
        return self.columns

    def ring(self, keys: Keys | None = None, one_step: bool = False) -> Ring:
        parent = self._parent
        whole = parent.ring(one_step=one_step)
        if self._last is None or self._last[0] is not whole:
            if _steps_stamp(parent) != self._made_for:
                raise RuntimeError(
                    "The steps of this subset's parent have changed. Take the subset again."
                )
            self.now, self.columns = parent.now, parent.columns
            self.stale, self.optional_columns = parent.stale, parent.optional_columns
            self._last = whole, Ring(self._table_for(whole), whole.head)
        ring = self._last[1]
        return ring if keys is None else Ring(self.under_keys(ring.table, keys), ring.head)

    def _table_for(self, whole: Ring) -> Table:
        if self._last is not None and self._last[0].table is whole.table:
            return self._last[1].table
        return whole.table.restricted(self._age, is_sparse=self._count < _SPARSE * whole.size)

    def stamp(self, paths: Iterable[Path] = ()) -> Hashable:
        return id(self), self._parent.stamp(paths)

    def priorities(self, ring: Ring) -> Priorities:
        return self._priorities

    def edits(self) -> Hashable:
        return self._parent.now.changes, self._parent.edits()

    def bounds(self, newest: int | None = None) -> list[int]:
        return [0, self.ring().length]

    def sizes(self, newest: int | None = None) -> list[int]:
        return [self.size]

    @property
    def size(self) -> int:
        self.ring()
        return self._count

    def put(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A subset is read-only. Change its parent, whose values it shares.")


def _steps_stamp(store: OwnStore) -> Hashable:
    return store.now.total, store.now.first, store.now.edits


@torch.inference_mode(False)
def _ages_of(ring: Ring, first: Tensor, length: Tensor) -> Tensor:
    """By cell: the ring's own ages on these segments, and -1 elsewhere."""
    edges = torch.zeros((ring.length + 1) * ring.lanes, dtype=torch.int8, device=ring.device)
    edges[first] = 1
    edges[first + length * ring.lanes] -= 1
    inside = edges.view(-1, ring.lanes).cumsum(0, dtype=torch.int8)[:-1].bool()
    age = ring.ages().age
    result = torch.full_like(age, -1)
    by_row = result.view(ring.table.rows, ring.lanes)
    plain.fill_rows(by_row, ring.head.oldest, ring.by_time(age).where(inside, -1))
    return result
