"""Each step's priority, and a log of which steps changed, so that samplers can follow cheaply."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torchrl_traj.kernels import Slicing, Update, plain
from torchrl_traj.store._arrays import Arrays
from torchrl_traj.timeline import Ring

Change = Callable[[], None]

_LONGEST_LOG = 1 << 16
# What the host knows. All zeros is a store whose steps have no priorities.
_FILLED, _LOGGED, _LOGGING, _REWRITES, _KEPT, _UPDATING = range(6)


class Priorities:
    """Arrays are made at first use. Priorities lie by slot, as ``kernels.Weighting`` has them.

    A new step gets the greatest priority so far. That changes only in an update, so the step is
    given it when priorities are next used, and a write need not know of them.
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

    def current(self, ring: Ring) -> Tensor:
        """The priorities, with one for each step that ``ring`` holds."""
        header = self._header
        if header[_FILLED] != ring.written or not header[_KEPT]:
            if not header[_KEPT]:
                self._greatest.fill_(1)
            known = header[_FILLED] - ring.head.serial if header[_KEPT] else 0
            for _, rows in ring.runs(known if 0 <= known <= ring.length else 0):
                self._by_lane()[:, rows] = self._greatest
            header[_FILLED], header[_KEPT] = ring.written, 1
        return self._values

    def _by_lane(self) -> Tensor:
        return self._values[:-1].view(self.lanes, self.rows)

    def update(self, ring: Ring, slicing: Slicing, update: Update) -> Change:
        """A change that stores an update."""
        stored, header, tree_kernels = self.current(ring), self._header, ring.tree_kernels(slicing)
        if header[_UPDATING]:
            self.note(None)

        def change() -> None:
            header[_UPDATING] = 1  # If this process dies here, the others start anew.
            slots = tree_kernels.update(ring.head, update, stored, self._greatest)
            self.note(slots)
            header[_UPDATING] = 0

        return change

    def note(self, slots: Tensor | None) -> None:
        """Logs these slots, or all, as changed, if anyone follows the log."""
        header = self._header
        if not header[_LOGGING]:
            return
        if slots is None or slots.shape[0] > self._log.shape[0]:
            header[_REWRITES] += 1
        else:
            plain.fill_rows(self._log, header[_LOGGED] % self._log.shape[0], slots)
            header[_LOGGED] += slots.shape[0]

    @property
    def followed(self) -> bool:
        return bool(self._header[_LOGGING])

    def changed_since(
        self, place: tuple[int, int] | None
    ) -> tuple[list[Tensor] | None, tuple[int, int]]:
        """The slots that were logged since a place in the log, or None for all; and its end."""
        header, size = self._header, self._log.shape[0]
        if header[_UPDATING]:
            header[_REWRITES], header[_UPDATING] = header[_REWRITES] + 1, 0
        header[_LOGGING], now = 1, (header[_REWRITES], header[_LOGGED])
        if place is None or place[0] != now[0] or now[1] - place[1] > size:
            return None, now
        start, stop = place[1] % size, place[1] % size + now[1] - place[1]
        parts = [self._log[start:stop]] if start < stop else []
        return parts + [self._log[: stop - size]] if stop > size else parts, now

    def forget(self) -> None:
        self._header[_KEPT] = 0
        self.note(None)

    def saved(self, ring: Ring) -> dict[str, Tensor] | None:
        """``[length, lanes]`` priorities in time order, and the greatest so far; None if unused."""
        if not self._header[_KEPT]:
            return None
        self.current(ring)
        return {"values": ring.in_order(self._by_lane().T), "greatest": self._greatest}

    def load(self, ring: Ring, saved: dict[str, Tensor] | None) -> None:
        """Gives the newest steps of ``ring`` what ``saved`` gave."""
        self.forget()
        if saved is not None:
            values = saved["values"][max(len(saved["values"]) - ring.length, 0) :]
            self._greatest.copy_(saved["greatest"])
            self._header[_FILLED], self._header[_KEPT] = ring.head.serial, 1
            self.current(ring)
            row = ring.row(ring.length - len(values))
            plain.fill_rows(self._by_lane().T, row, values)
