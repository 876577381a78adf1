"""Implements ``store_once``, which stores a next observation only if no other step has it.

A step's next observation is usually the following step's observation. The exceptions, such as the
last observation of an episode, go into a ``Pool``. So do the next observations of the newest row,
which lie in one of two rows at the pool's front; ``Head.parity`` says in which.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import AsyncHostCopy
from torchrl_traj.kernels.jobs import Copy, PoolWriter
from torchrl_traj.kernels.operands import Head, Pool
from torchrl_traj.ring.ring import Ring
from torchrl_traj.saving.state import Derived
from torchrl_traj.store.arrays import Arrays, new_name
from torchrl_traj.store.values import PoolLayout
from torchrl_traj.tensors import differs

_COMPARED_AT_ONCE = 1 << 22  # It counts tensor elements.
# A pool on a GPU has so many spare rows, for writes whose entry counts the host has not yet seen.
_SPARE_ROWS = 24


class Kept(NamedTuple):
    """The entries that a write will put into a pool."""

    positions: Tensor  # Each is ``time * lanes + lane``, where time 0 is the row before the write.
    entries: Tensor


class Placed(NamedTuple):
    """A write's pool entries and their destinations, so that storing them allocates nothing."""

    entries: Tensor
    places: Tensor  # These are the indices that they get in ``Pool.entries``.
    cells: Tensor  # These are the cells, ``row * lanes + lane``, of the steps that they belong to.
    entry_ids: Tensor  # ``Pool.entry_ids`` gets these values at the ``cells``.
    taken: int  # The pool had taken so many entries before.


class OnceColumn:
    """Fills the ``Pool`` of one column. Readers see its writes once their rows are published.

    On a GPU, a kernel counts the entries. The host then knows only bounds on their number. When the
    upper bound nears the capacity, the host copies the count back, without waiting for it.
    """

    def __init__(self, arrays: Arrays, layout: PoolLayout, column: Tensor) -> None:
        rows, lanes, *shape = column.shape
        name, device = layout.name, column.device
        self.layout, self._arrays, self._column = layout, arrays, column
        entry_ids = arrays.bare(f"{name}.slots", [rows * lanes], torch.int64, device)
        size = [2 * lanes + layout.capacity, *shape]
        self.pool = Pool(entry_ids, arrays.bare(layout.entries, size, column.dtype, device), lanes)
        self._counter = arrays.bare(f"{name}.counter", [1], torch.int64, device)
        # A lower and an upper bound on how many entries the pool has ever taken.
        self._taken = arrays.bare(f"{name}.taken", [2], torch.int64).numpy().data
        # For each physical row, a *floor*: no entry of this row or of a later one has a lower
        # number.
        self._floors = arrays.bare(f"{name}.floors", [rows], torch.int64).numpy()
        # While the count is being copied to the host: the upper bound at that time, and the copy.
        self._asked: tuple[int, AsyncHostCopy] | None = None

    def _floor(self, head: Head) -> int:
        """Returns a number below which no held step needs an entry."""
        return int(self._floors[head.oldest]) if head.length else self._taken[0]

    def has_room(self, head: Head, steps: int) -> bool:
        """Returns True if the pool surely has room for ``steps`` rows, even if it must keep all."""
        room = self.pool.capacity - (steps * self.pool.lanes + self._taken[1] - self._floor(head))
        if self._asked is not None and (room < 0 or self._asked[1].ready()):
            (most, host_copy), self._asked = self._asked, None
            count = int(host_copy.get())
            self._taken[0], self._taken[1] = count, count + self._taken[1] - most
            return self.has_room(head, steps)
        if self._asked is None and room < _SPARE_ROWS * 2 // 3 * self.pool.lanes:
            self._asked = self._taken[1], AsyncHostCopy(self._counter)
        return room >= 0

    def keep_on_gpu(
        self, write: PoolWriter, copy: Copy, source: Tensor, row: int, steps: int, head: Head
    ) -> None:
        """Has a kernel store the next entries of the new rows. ``has_room`` must have been True."""
        self._taken[1] += steps * self.pool.lanes
        self._start_rows(row, steps, self._taken[0])
        write(copy, source, self.pool, self._counter, row, steps, head.length > 0, head.parity)

    def compare(self, head: Head, present: Tensor, following: Tensor) -> Kept:
        """Returns the next entries that differ from the following step's own, and so must be kept.

        ``present`` and ``following`` are a write's ``[T, lanes, ...]`` entries and next entries.
        The next entries of the newest stored row are compared too.
        """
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

    def resized_for(self, head: Head, count: int, on_gpu: bool) -> PoolLayout:
        """Returns the layout of a pool that holds these entries and has room for ``count`` more.

        That is this pool's layout, unless it is too small or much too large. Then a new array is
        allocated, and the entries are copied into it.
        """
        if self._taken[0] != self._taken[1]:
            self._taken[0] = self._taken[1] = int(self._counter)
            self._asked = None
        floor, taken, layout = self._floor(head), self._taken[0], self.layout
        needed = taken - floor + count + on_gpu * _SPARE_ROWS * self.pool.lanes
        if needed <= layout.capacity <= 4 * needed + 64:
            return layout
        spare = min(needed // 4, max(len(self.pool.entry_ids) - needed, 0))
        layout = layout._replace(entries=new_name(), capacity=needed + spare + 1)
        old, new = self.pool, OnceColumn(self._arrays, layout, self._column).pool
        source, target = plain.indexable(old.entries), plain.indexable(new.entries)
        target[: 2 * old.lanes] = source[: 2 * old.lanes]
        chunk = max(_COMPARED_AT_ONCE // max(source[0].numel(), 1), 1)
        for numbers in torch.arange(floor, taken, device=source.device).split(chunk):
            target[new.place(numbers)] = source[old.place(numbers)]
        return layout

    def placed(self, kept: Kept, row: int) -> Placed:
        """Finds places for what ``compare`` kept of a write at ``row``. The pool must have room."""
        pool, taken = self.pool, self._taken[0]
        numbers = torch.arange(taken, taken + len(kept.positions), device=pool.entry_ids.device)
        cells = (kept.positions + (row - 1) * pool.lanes) % len(pool.entry_ids)
        return Placed(kept.entries, pool.place(numbers), cells, numbers + 1, taken)

    def keep(self, placed: Placed, newest: Tensor, row: int, steps: int, head: Head) -> None:
        """Stores the ``placed`` entries of a write at ``row``, and its ``newest`` next entries."""
        pool, lanes = self.pool, self.pool.lanes
        self._start_rows(row, steps, placed.taken)
        # Clear the ids from the row before the write up to the write's last row but one. The last
        # row's next entries lie at the pool's front.
        entry_ids = pool.entry_ids.view(-1, lanes)
        before = (row - 1) % len(entry_ids)
        entry_ids[before : before + steps].zero_()
        entry_ids[: max(before + steps - len(entry_ids), 0)].zero_()
        self._store(placed)
        spare = 1 - head.parity
        pool.entries[spare * lanes : (spare + 1) * lanes].copy_(newest)

    def _store(self, placed: Placed) -> None:
        if count := len(placed.places):
            self._taken[1] = placed.taken + count
            self._counter.fill_(placed.taken + count)
            self._taken[0] = placed.taken + count
            plain.indexable(self.pool.entries)[placed.places] = placed.entries
            self.pool.entry_ids[placed.cells] = placed.entry_ids

    def _start_rows(self, row: int, steps: int, floor: int) -> None:
        self._floors[row : row + steps] = floor
        self._floors[: max(row + steps - len(self._floors), 0)] = floor

    def saved_entry_ids(self, ring: Ring, filled: int) -> Derived:
        """Returns the form of ``Pool.entry_ids`` that a checkpoint holds.

        For each cell of the first ``filled`` rows, that is 1 + an index into the pool's entries, or
        0 if the cell has no entry.
        """
        pool, lanes, head = self.pool, ring.lanes, ring.head

        def entry_ids(start: int, stop: int) -> Tensor:
            cells = torch.arange(start, stop, device=ring.device)
            steps, live = (
                (cells - head.oldest * lanes) % len(pool.entry_ids),
                pool.entry_ids[start:stop],
            )
            older = (pool.place(live - 1) + 1).where(live > 0, 0)
            newest = head.parity * lanes + cells % lanes + 1
            return older.where(steps < ring.size - lanes, newest).where(steps < ring.size, 0).int()

        return Derived((filled * lanes,), torch.int32, entry_ids)

    def load_rows(self, row: int, places: Tensor, entries: Tensor) -> None:
        """Stores ``entries[places]`` for the cells from ``row`` on. A place of -1 is skipped."""
        lanes, device = self.pool.lanes, self._column.device
        positions = (places >= 0).nonzero().view(-1)
        # Each row gets its own floor, so that its entries are freed when it is overwritten.
        firsts = torch.arange(0, len(places), lanes, device="cpu")
        floors = self._taken[0] + torch.searchsorted(positions, firsts)
        self._floors[row : row + len(floors)] = floors.numpy()
        found = plain.indexable(entries)[places[positions].to(entries.device)]
        self._store(self.placed(Kept(positions.to(device), found.to(device)), row + 1))


def loaded_pool(
    arrays: Arrays, column: Tensor, head: Head, entry_ids: Tensor | Derived, entries: Tensor
) -> PoolLayout:
    """Builds a pool, with parity 0, from ``saved_entry_ids`` and the entries that they index."""
    rows, lanes, *shape = column.shape
    if (entries.dtype, list(entries.shape[1:])) != (column.dtype, shape):
        raise TypeError("the entries of store_once do not fit their column")
    at_once = max(_COMPARED_AT_ONCE // (lanes * max(math.prod(shape), 16)), 1)

    def places(row: int, count: int) -> Tensor:
        return entry_ids[row * lanes : (row + count) * lanes].cpu().long() - 1

    older, time = [], 0  # ``older`` lists (first row, count) for the rows before the newest.
    while time < head.length - 1:
        row = (head.oldest + time) % rows
        count = min(at_once, head.length - 1 - time, rows - row)
        older.append((row, count))
        time += count
    capacity = sum(int((places(*run) >= 0).sum()) for run in older) + 1
    once = OnceColumn(arrays, PoolLayout(new_name(), new_name(), capacity), column)
    for row, count in older:
        once.load_rows(row, places(row, count), entries)
    if head.length:
        newest = (head.oldest + head.length - 1) % rows
        once.load_rows(newest, torch.full([lanes], -1, device="cpu"), entries)
        front = plain.indexable(entries)[places(newest, 1).to(entries.device)]
        plain.indexable(once.pool.entries)[:lanes] = front
    return once.layout
