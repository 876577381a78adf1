"""``store_once``: a next observation is kept only where it is not the following step's own."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.buffer._arena import Arena
from torchrl_traj.ring._columns import Columns, Groups, Leaves, differs, spread
from torchrl_traj.ring._keys import Path


class SideStore:
    """The exceptions for one column. ``slots`` holds, by cell, 1 + an index into ``pool``, or 0.

    A private pool grows and shrinks. A pool in a file is sparse and sized for the worst case, so
    no process has to map it again; the lowest free slots are used first, so little is touched.
    """

    def __init__(self, arena: Arena, name: str, column: Tensor) -> None:
        self._arena, self._name, self._column = arena, name, column
        self._cells = column.shape[0] * column.shape[1]
        self.slots = arena.array(f"{name}.slots", [self._cells], torch.int32, column.device)
        self._size = arena.array(f"{name}.size", [1], torch.int64)  # of the pool's part in use
        self._open(self.size)

    @property
    def size(self) -> int:
        return int(self._size)

    def _open(self, size: int) -> None:
        column = self._column
        room = size if self._arena.folder is None else self._cells
        shape = [room, *column.shape[2:]]
        self.pool = self._arena.array(f"{self._name}.pool", shape, column.dtype, column.device)
        self._used = self._arena.array(f"{self._name}.used", [room], torch.bool, column.device)
        self._size[0] = size

    def _resize(self, size: int, kept: Tensor | slice) -> None:
        """Makes ``size`` slots, of which the first are the old ones at ``kept``."""
        pool, used = self.pool, self._used
        if self._arena.folder is None:
            self._arena.discard(f"{self._name}.pool")
            self._arena.discard(f"{self._name}.used")
        self._open(size)
        if self.pool is not pool:
            pool, used = pool[kept], used[kept]
            self.pool[: len(pool)], self._used[: len(used)] = pool, used

    def keep(self, cells: Tensor, entries: Tensor) -> None:
        """Stores ``entries`` for ``cells``, which have none."""
        size, count = self.size, len(cells)
        free = (~self._used[:size]).nonzero().view(-1)
        needed = size - len(free) + count
        if needed > size:
            self._resize(min(needed + needed // 4, self._cells), slice(0, size))
        elif self._arena.folder is None and size > 4 * needed + 64:
            self.slots.copy_(torch.cat([free.new_zeros(1), self._used.cumsum(0)])[self.slots])
            self._resize(2 * needed, self._used)
        if self.size != size:
            free = (~self._used[: self.size]).nonzero().view(-1)
        free = free[:count]
        self.pool[free] = entries
        self._used[free] = True
        self.slots[cells] = (free + 1).int()

    def release(self, cells: Tensor | slice) -> None:
        slots = self.slots[cells]
        self._used[slots[slots > 0] - 1] = False
        self.slots[cells] = 0

    def write(self, cells: Tensor, present: Tensor, following: Tensor) -> None:
        """Takes the ``[T, lanes, ...]`` entries and next entries that were written at ``cells``."""
        steps, lanes = present.shape[:2]
        differing = torch.ones(steps, lanes, dtype=torch.bool, device=present.device)
        chunk = max((1 << 22) // max(present[0].numel(), 1), 1)
        for start in range(0, steps - 1, chunk):
            stop = min(start + chunk, steps - 1)
            pair = [
                x.flatten(0, 1).to(self.pool.dtype)
                for x in (following[start:stop], present[start + 1 : stop + 1])
            ]
            differing[start:stop] = differs(*pair).view(-1, lanes)
        self.keep(cells[differing.view(-1).to(cells.device)], following[differing].to(self.pool))

    def join(self, cells: Tensor, present: Tensor) -> None:
        """Frees the entries of the once newest ``cells`` that ``present`` now repeats."""
        self.release(cells[~differs(self.pool[self.slots[cells] - 1], present.to(self.pool))])

    def correct(self, entries: Tensor, cells: Tensor) -> None:
        """Turns the ``entries`` of the steps that follow ``cells`` into their next entries."""
        slots = self.slots.index_select(0, cells)
        if not entries.is_cpu:  # Without a host sync.
            kept = self.pool.index_select(0, (slots - 1).clamp(min=0))
            entries.copy_(kept.where(spread(slots > 0, kept), entries))
        elif len(aside := slots.nonzero().view(-1)):
            entries[aside] = self.pool.index_select(0, slots[aside] - 1)

    def restore(self, slots: Tensor, pool: Tensor) -> None:
        """Replaces everything."""
        self.release(slice(None))
        self._resize(len(pool), slice(0, 0))
        self.slots[: len(slots)], self.pool[: len(pool)] = slots, pool
        self._used[self.slots[self.slots > 0] - 1] = True


class OnceColumns(Columns):
    """Columns that also serve the next entries which side stores stand in for."""

    def __init__(self, leaves: Leaves, groups: Groups, stores: dict[Path, SideStore]) -> None:
        super().__init__(leaves, groups)
        self.stores = stores  # by the path under "next"

    def paths(self) -> list[Path]:
        return [*self.leaves, *self.stores]

    def has(self, path: Path) -> bool:
        return path in self.leaves or path in self.stores

    def like(self, path: Path) -> Tensor:
        return self.leaves[path[1:] if path in self.stores else path]

    def take(self, path: Path, cells: Tensor | slice) -> Tensor:
        if path not in self.stores:
            return super().take(path, cells)
        if isinstance(cells, slice):
            cells = torch.arange(cells.start, cells.stop, device=self.like(path).device)
        entries = super().take(path[1:], self._following(path, cells))
        self.stores[path].correct(entries, cells)
        return entries

    def take_onward(self, path: Path, cells: Tensor) -> Tensor:
        store = self.stores.get(("next", *path))
        if store is None:
            return super().take_onward(path, cells)
        onward = torch.cat([cells[:, :-1], self._following(path, cells[:, -1:])], 1)
        entries = super().take(path, onward.view(-1)).unflatten(0, cells.shape)
        store.correct(entries[:, -1], cells[:, -1])
        return entries

    def _following(self, path: Path, cells: Tensor) -> Tensor:
        rows, lanes = self.like(path).shape[:2]
        return (cells + lanes).remainder_(rows * lanes)
