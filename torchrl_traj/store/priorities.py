"""Stores each step's priority, and logs which steps changed, so that samplers update only those.

Priorities are ordered like the leaves of a sampler's sum tree: a step's *tree index* is
``lane * rows + row``.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels.operands import (
    LoggedIndices,
    Slicing,
    StepPriorities,
    TreeKernels,
    Update,
)
from torchrl_traj.ring.ring import Ring
from torchrl_traj.saving.state import Derived, State, pieces
from torchrl_traj.store.arrays import Arrays

Change = Callable[[], None]

_LONGEST_LOG = 1 << 16
# The fields of a header on the CPU. They are all 0 in a store whose steps have no priorities.
_FILLED = 0  # how many rows had been written when new steps last got their priority
_LOGGED = 1  # how many tree indices were ever logged
_LOGGING = 2  # whether a sampler reads the log
_REWRITES = 3  # how many changes were not logged, so that samplers had to read all priorities
_KEPT = 4  # whether the steps have priorities
_UPDATING = 5  # whether an update has begun and not ended


class Priorities:
    """The priorities of one store. Their arrays are allocated at first use.

    A new step gets the greatest priority held. That value changes only in an update, so new steps
    can be given it when priorities are next used, and a write does no work for them.
    """

    def __init__(self, arrays: Arrays, rows: int, lanes: int, device: torch.device) -> None:
        self._arrays, self.rows, self.lanes, self._device = arrays, rows, lanes, device
        self._header = arrays.bare("ring.priority_header", [6], torch.int64).numpy().data
        self._size = rows * lanes

    @cached_property
    def _values(self) -> Tensor:
        return self._arrays.bare("ring.priorities", [self._size + 1], torch.float32, self._device)

    @cached_property
    def _greatest(self) -> Tensor:
        return self._arrays.bare("ring.greatest_priority", [], torch.float32, self._device)

    @cached_property
    def _log(self) -> Tensor:
        size = min(self._size // 4 + 16, _LONGEST_LOG)
        return self._arrays.bare("ring.changed_slots", [size], torch.int64, self._device)

    def pending(self, ring: Ring) -> StepPriorities:
        """Returns what a kernel needs to give new steps a priority. Then call ``note_filled``."""
        header = self._header
        if not header[_KEPT]:
            self._greatest.fill_(1)
        known = header[_FILLED] - ring.head.serial if header[_KEPT] else 0
        unfilled = known if 0 <= known <= ring.length else 0
        return StepPriorities(self._values, self._greatest, unfilled)

    def note_filled(self, ring: Ring) -> None:
        """Records that every step of ``ring`` has a priority."""
        self._header[_FILLED], self._header[_KEPT] = ring.written, 1

    def _fill(self, ring: Ring, kernels: TreeKernels) -> None:
        if self._header[_FILLED] != ring.written or not self._header[_KEPT]:
            kernels.fill(ring.head, self.pending(ring))
            self.note_filled(ring)

    def _by_lane(self) -> Tensor:
        return self._values[:-1].view(self.lanes, self.rows)

    def update(self, ring: Ring, slicing: Slicing, update: Update) -> Callable[[], Tensor | None]:
        """Returns a change that stores an update and gives the result of ``TreeKernels.update``."""
        header, log, count = self._header, self._log, update.errors.shape[0]
        kernels = ring.tree_kernels(slicing)
        self._fill(ring, kernels)
        priorities = StepPriorities(self._values, self._greatest, unfilled=ring.length)
        logged, rewrites = header[_LOGGED], header[_REWRITES]
        if count <= log.shape[0] and not header[_UPDATING]:
            tree_indices, logged = LoggedIndices(log, logged % log.shape[0], count), logged + count
        else:
            tree_indices, rewrites = LoggedIndices(log.new_empty(count), 0, count), rewrites + 1

        def change() -> Tensor | None:
            # If this process dies here, the samplers of other processes read all priorities again.
            header[_UPDATING] = 1
            strays = kernels.update(ring.head, update, priorities, tree_indices)
            header[_LOGGED], header[_REWRITES], header[_UPDATING] = logged, rewrites, 0
            return strays

        return change

    def note(self, tree_indices: Tensor | None) -> None:
        """Logs these tree indices as changed, or all with None, if a sampler reads the log."""
        header = self._header
        if not header[_LOGGING]:
            return
        if tree_indices is None or tree_indices.shape[0] > self._log.shape[0]:
            header[_REWRITES] += 1
        else:
            plain.fill_rows(self._log, header[_LOGGED] % self._log.shape[0], tree_indices)
            header[_LOGGED] += tree_indices.shape[0]

    @property
    def followed(self) -> bool:
        """Whether a sampler reads the log."""
        return bool(self._header[_LOGGING])

    def changed_since(
        self, place: tuple[int, int] | None
    ) -> tuple[LoggedIndices, bool, tuple[int, int]]:
        """Returns what has changed since ``place``, a position that an earlier call returned.

        The result has the logged tree indices, a flag that is True if the log does not cover the
        changes so that all priorities must be read again, and the position for the next call.
        """
        header, log = self._header, self._log
        if header[_UPDATING]:
            header[_REWRITES], header[_UPDATING] = header[_REWRITES] + 1, 0
        header[_LOGGING], rewrites, logged = 1, header[_REWRITES], header[_LOGGED]
        known_rewrites, start = place or (-1, 0)
        if known_rewrites != rewrites or logged - start > log.shape[0]:
            return LoggedIndices(log, 0, 0), True, (rewrites, logged)
        return LoggedIndices(log, start % log.shape[0], logged - start), False, (rewrites, logged)

    def forget(self) -> None:
        self._header[_KEPT] = 0
        self.note(None)

    def saved(self, ring: Ring) -> State | None:
        """Returns the ``[length, lanes]`` priorities in time order, and the greatest of them.

        It returns None if priorities have not been used.
        """
        if not self._header[_KEPT]:
            return None
        self._fill(ring, plain.TreeKernels(ring.table.age_source.ages, Slicing()))
        by_row = self._by_lane().T

        def at_times(start: int, stop: int) -> Tensor:
            return torch.cat([by_row[:0], *[by_row[rows] for _, rows in ring.runs(start, stop)]])

        values = Derived((ring.length, self.lanes), torch.float32, at_times)
        return {"values": values, "greatest": self._greatest}

    def allocate(self) -> tuple[Tensor, ...]:
        """Allocates the arrays that ``load`` needs, so that it does not fail for want of them."""
        return self._values, self._greatest

    def load(self, ring: Ring, saved: State | None) -> None:
        """Gives the newest steps of ``ring`` the priorities that the method ``saved`` returned."""
        self.forget()
        if saved is None:
            return
        self._greatest.copy_(saved["greatest"])
        self._header[_FILLED], self._header[_KEPT] = ring.head.serial, 1
        self._fill(ring, plain.TreeKernels(ring.table.age_source.ages, Slicing()))
        first_time = ring.length - len(saved["values"])
        for times, values in pieces(saved["values"]):
            time = first_time + times.start
            held = values[max(-time, 0) :]
            plain.fill_rows(self._by_lane().T, ring.row(max(time, 0)), held)
