"""``store_once``: a next observation is kept only where it is not the following step's own."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels import Copy, Head, Keeper, Later, Pool, plain
from torchrl_traj.schema import differs
from torchrl_traj.store._arrays import Arrays, new_name
from torchrl_traj.store._values import PoolLayout
from torchrl_traj.timeline import Ring

_COMPARED_AT_ONCE = 1 << 22  # elements
_SPARE_ROWS = 24  # Room that a card's pool has for writes whose counts the host has not yet seen.


class Kept(NamedTuple):
    """The entries that a write will put into a pool."""

    positions: Tensor  # ``time * lanes + lane``, with time 0 the row before the write
    entries: Tensor


class PoolKeeper:
    """Fills a ``kernels.Pool``. What it writes is read only once the write's rows are published.

    A card counts its entries itself. The host then knows only bounds on their number, and asks
    for the count, without waiting, when those come near the capacity.
    """

    def __init__(self, arrays: Arrays, layout: PoolLayout, column: Tensor) -> None:
        rows, lanes, *shape = column.shape
        name, device = layout.name, column.device
        self.layout, self._arrays, self._column = layout, arrays, column
        slots = arrays.bare(f"{name}.slots", [rows * lanes], torch.int64, device)
        size = [2 * lanes + layout.capacity, *shape]
        self.pool = Pool(slots, arrays.bare(layout.entries, size, column.dtype, device), lanes)
        self._counter = arrays.bare(f"{name}.counter", [1], torch.int64, device)
        # At least and at most how many entries were ever taken.
        self._taken = arrays.bare(f"{name}.taken", [2], torch.int64).numpy().data
        # By physical row: no entry of this row, or of a later one, has a lower number.
        self._floors = arrays.bare(f"{name}.floors", [rows], torch.int64).numpy()
        self._asked: tuple[int, Later] | None = None

    def _floor(self, head: Head) -> int:
        return int(self._floors[head.oldest]) if head.length else self._taken[0]

    def has_room(self, head: Head, steps: int) -> bool:
        """Whether the pool can take ``steps`` rows whatever they hold, as far as the host knows."""
        room = self.pool.capacity - (steps * self.pool.lanes + self._taken[1] - self._floor(head))
        if self._asked is not None and (room < 0 or self._asked[1].ready()):
            (most, later), self._asked = self._asked, None
            count = int(later.get())
            self._taken[0], self._taken[1] = count, count + self._taken[1] - most
            return self.has_room(head, steps)
        if self._asked is None and room < _SPARE_ROWS * 2 // 3 * self.pool.lanes:
            self._asked = self._taken[1], Later(self._counter)
        return room >= 0

    def keep_on_card(
        self, keeper: Keeper, copy: Copy, source: Tensor, row: int, steps: int, head: Head
    ) -> None:
        """Takes the next entries of rows that were just written. ``has_room`` was True."""
        self._taken[1] += steps * self.pool.lanes
        self._start_rows(row, steps, self._taken[0])
        keeper(copy, source, self.pool, self._counter, row, steps, head.length > 0, head.parity)

    def compare(self, head: Head, present: Tensor, following: Tensor) -> Kept:
        """Which of ``[T, lanes, ...]`` next entries, and of the newest row's, must be kept."""
        lanes, steps = self.pool.lanes, len(present)
        front = self.pool.entries[head.parity * lanes : (head.parity + 1) * lanes]
        pairs = [(0, front, present[0])] if head.length else []
        chunk = max(_COMPARED_AT_ONCE // max(present[0].numel(), 1), 1)
        for t in range(1, steps, chunk):
            own = present[t : t + chunk]
            pairs.append((t, following[t - 1 : t - 1 + len(own)], own))
        positions, entries = [self._counter[:0]], [plain.indexable(front[:0])]
        for t, nexts, own in pairs:
            nexts, own = [x.flatten(0, x.ndim - front.ndim) for x in (nexts, own)]
            if len(unlike := differs(nexts, own).nonzero().view(-1)):
                positions.append(unlike + t * lanes)
                entries.append(plain.indexable(nexts)[unlike])
        return Kept(torch.cat(positions), torch.cat(entries))

    def resized_for(self, head: Head, count: int, on_card: bool) -> PoolLayout:
        """A layout with this pool's entries and room for ``count`` more; perhaps its own."""
        if self._taken[0] != self._taken[1]:
            self._taken[0] = self._taken[1] = int(self._counter)
            self._asked = None
        floor, taken, layout = self._floor(head), self._taken[0], self.layout
        needed = taken - floor + count + on_card * _SPARE_ROWS * self.pool.lanes
        if needed <= layout.capacity <= 4 * needed + 64:
            return layout
        spare = min(needed // 4, max(len(self.pool.slots) - needed, 0))
        layout = layout._replace(entries=new_name(), capacity=needed + spare + 1)
        old, new = self.pool, PoolKeeper(self._arrays, layout, self._column).pool
        source, target = plain.indexable(old.entries), plain.indexable(new.entries)
        target[: 2 * old.lanes] = source[: 2 * old.lanes]
        chunk = max(_COMPARED_AT_ONCE // max(source[0].numel(), 1), 1)
        for numbers in torch.arange(floor, taken, device=source.device).split(chunk):
            target[new.place(numbers)] = source[old.place(numbers)]
        return layout

    def keep(self, kept: Kept, newest: Tensor, row: int, steps: int, head: Head) -> None:
        """Stores what ``compare`` found, and the ``newest`` next entries, for rows from ``row``."""
        pool, lanes, taken = self.pool, self.pool.lanes, self._taken[0]
        count, slots = len(kept.positions), pool.slots.view(-1, lanes)
        self._start_rows(row, steps, taken)
        # The row before is included, unless this write replaces it.
        plain.fill_rows(slots, (row - 1) % len(slots), slots.new_zeros(()).expand(steps, lanes))
        if count:
            self._taken[1] = taken + count
            self._counter.fill_(taken + count)
            self._taken[0] = taken + count
            numbers = torch.arange(taken, taken + count, device=slots.device)
            plain.indexable(pool.entries)[pool.place(numbers)] = kept.entries
            pool.slots[(kept.positions + (row - 1) * lanes) % len(pool.slots)] = numbers + 1
        spare = 1 - head.parity
        pool.entries[spare * lanes : (spare + 1) * lanes] = newest

    def _start_rows(self, row: int, steps: int, floor: int) -> None:
        self._floors[row : row + steps] = floor
        self._floors[: max(row + steps - len(self._floors), 0)] = floor

    def saved(self, ring: Ring, filled: int) -> tuple[Tensor, Tensor]:
        """As saved: by cell, 1 + an index into a list of entries, or 0; and that list."""
        pool, lanes = self.pool, ring.lanes
        slots = torch.zeros(filled * lanes, dtype=torch.int32, device=ring.device)
        if not ring.size:
            return slots, pool.entries[:0]
        cells = ring.cells(ring.grid().view(-1))
        older = cells[:-lanes][pool.slots[cells[:-lanes]] > 0]
        front = torch.arange(lanes, device=ring.device) + ring.head.parity * lanes
        places = torch.cat([pool.place(pool.slots[older] - 1), front])
        slots[torch.cat([older, cells[-lanes:]])] = torch.arange(1, len(places) + 1).to(slots)
        return slots, plain.indexable(pool.entries)[places].view(pool.entries.dtype)


def loaded_pool(
    arrays: Arrays, column: Tensor, head: Head, slots: Tensor, entries: Tensor
) -> PoolLayout:
    """A new pool, with parity 0, from what ``PoolKeeper.saved`` gave."""
    rows, lanes = column.shape[:2]
    cells = (torch.arange(head.length * lanes, device="cpu") + head.oldest * lanes) % (rows * lanes)
    held = slots.cpu()[cells].long() - 1
    positions = (held[:-lanes] >= 0).nonzero().view(-1)
    layout = PoolLayout(new_name(), new_name(), len(positions) + 1)
    if head.length:
        found = plain.indexable(entries)
        older, newest = [
            found[at.to(found.device)].to(column.device) for at in (held[positions], held[-lanes:])
        ]
        keeper = PoolKeeper(arrays, layout, column)
        kept = Kept((positions + lanes).to(column.device), older)
        keeper.keep(kept, newest.view(column.dtype), head.oldest, head.length, Head(0, 0, parity=1))
        # Each row's own floor, so that the entries leave as their rows do.
        floors = torch.searchsorted(positions, torch.arange(head.length, device="cpu") * lanes)
        keeper._floors[(np.arange(head.length) + head.oldest) % rows] = floors.numpy()
    return layout
