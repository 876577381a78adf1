"""The state of a ``TrajectoryBuffer``: its columns, write head, rollouts and side arrays."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import LazyMemmapStorage

from torchrl_traj.buffer._admission import Write, once_paths
from torchrl_traj.buffer._arena import Arena
from torchrl_traj.buffer._memory import check_room
from torchrl_traj.buffer._once import OnceColumns, SideStore
from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._columns import Columns, Groups, Leaves, assemble, take_apart
from torchrl_traj.ring._continuity import jumps, observation_paths
from torchrl_traj.ring._keys import Keys, Path, show
from torchrl_traj.ring._ring import Ring
from torchrl_traj.ring._scores import Ledger
from torchrl_traj.ring._sources import empty_ring
from torchrl_traj.windows._reader import Reader
from torchrl_traj.windows._streams import Stream

_EARLY_WRITES = 8


class _Counter:
    """An attribute in the tape's header, which all processes that share the buffer see."""

    def __init__(self, slot: int) -> None:
        self._slot = slot

    def __get__(self, tape: Tape, owner: type) -> int:
        return tape.header[self._slot]

    def __set__(self, tape: Tape, value: int) -> None:
        tape.header[self._slot] = value


class Tape:
    """Every method is called under the buffer's lock.

    Rows are numbered from the last ``clear``; row n lives at physical row ``n % rows``.
    """

    rows = _Counter(0)  # 0 until the storage is allocated
    lanes = _Counter(1)
    written = _Counter(2)  # the number of the next row
    first = _Counter(3)  # the number of the oldest row that is held
    rollouts = _Counter(4)
    total = _Counter(5)  # rows ever written
    writes = _Counter(6)
    generation = _Counter(7)  # moves when row numbers start again
    has_cuts = _Counter(8)

    def __init__(
        self,
        storage: Any,
        writer: Any,
        keys: Keys,
        streams: Sequence[Stream],
        store_once: list[Path],
        max_rollouts: int | None,
        num_envs: int | None,
        looks_ahead: bool,
    ) -> None:
        self.storage, self.writer, self.keys = storage, writer, keys
        self.streams, self.store_once, self.looks_ahead = streams, store_once, looks_ahead
        self.max_rollouts, self.num_envs = max_rollouts, num_envs
        self.reach = max((stream.reach for stream in streams), default=0)
        self.ledger = Ledger(storage, watching=False)
        self.warned = False
        self._arena = Arena()
        if isinstance(storage, LazyMemmapStorage):
            self._arena.move_to_files()
        self.bind()

    @torch.inference_mode(False)
    def bind(self) -> None:
        """Finds the arrays: after they were made, moved, or joined by a column."""
        arena = self._arena
        self.header: Any = memoryview(arena.array("header", [9], torch.int64).numpy())  # type: ignore[arg-type]
        self.columns: Columns | None = None
        self.stores: dict[Path, SideStore] = {}
        self._ring: tuple[int, Ring] | None = None
        if not self.rows:
            return
        leaves, groups, _ = take_apart(_torchrl.contents(self.storage))
        leaves = {path: leaf.as_subclass(Tensor) for path, leaf in leaves.items()}
        self.device = device = next(iter(leaves.values())).device
        required = arena.note("required", [list(p) for p in leaves if p not in self.ledger.stale])
        self.optional = set(leaves) - set(map(tuple, required))
        for number, path in enumerate(sorted(once_paths(self.store_once, list(leaves)))):
            self.stores[path] = SideStore(arena, f"once{number}", leaves[path[1:]])
        self.columns = (
            OnceColumns(leaves, groups, self.stores) if self.stores else Columns(leaves, groups)
        )
        self.reader = Reader(self.columns, self.streams)
        shape = self.rows, self.lanes
        self.marks = {"cut": arena.array("cut", shape, torch.bool, device)}
        if self.streams:
            self.marks["start"] = arena.array("start", shape, torch.bool, device)
        self.continuing = arena.array("continuing", [self.lanes], torch.bool, device)
        self._begins = arena.array("begins", [self.rows], torch.int64).numpy()  # by rollout % rows

    def sync(self) -> None:
        """Takes notice of what other processes did."""
        if self.columns is None and self.rows:
            self.bind()
        if self.ledger.stale and self.ledger.seen != self.total:
            self.ledger.catch_up(self.ring())

    def ring(self, horizon: int = 0) -> Ring:
        revision = _torchrl.revision(self.storage)
        if (
            self._ring is not None
            and self._ring[0] == revision
            and self._ring[1].horizon == horizon
        ):
            return self._ring[1]
        if self.columns is None and self.rows:
            self.bind()
        if self.columns is None:
            return empty_ring(self.keys)
        rows, written = self.rows, self.written
        if written and _torchrl.last_row(self.storage) != (written - 1) % rows:
            raise RuntimeError(
                "Another buffer wrote to this TrajectoryBuffer's storage. Others may read it, but "
                "write through the TrajectoryBuffer alone; empty() makes it usable again."
            )
        marks = {n: x.view(-1) for n, x in self.marks.items() if n != "cut" or self.has_cuts}
        ring = Ring(
            self.columns, self.keys, self.device, rows, self.lanes,
            oldest=self.first % rows, length=written - self.first, written=self.total,
            reach=self.reach, horizon=horizon, marks=marks,
        )  # fmt: skip
        self._ring = revision, ring
        return ring

    def allocate(self, leaves: Leaves, groups: Groups) -> None:
        """Makes columns like the ``[T, lanes, ...]`` tensors, unless the storage has them."""
        storage = self.storage
        if _torchrl.contents(storage) is None:
            skipped = once_paths(self.store_once, list(leaves))
            device = (
                next(iter(leaves.values())).device if storage.device == "auto" else storage.device
            )
            row = {
                path: torch.zeros(leaf.shape[1:], dtype=leaf.dtype, device=device)
                for path, leaf in leaves.items()
                if path not in skipped
            }
            lanes = len(next(iter(row.values())))
            if not (isinstance(storage, LazyMemmapStorage) or _torchrl.allocates_anywhere(storage)):
                check_room(storage.max_size, sum(x.nbytes for x in row.values()) // lanes, device)
            with torch.inference_mode(False):
                _torchrl.allocate(storage, assemble(row, groups, [lanes], device))
        self.rows, self.lanes = _torchrl.contents(storage).shape
        self.bind()
        if self.ledger.watching:
            _torchrl.share_contents(storage)

    def add_scores(self, path: Path, like: Tensor) -> None:
        """Adds a column that writes need not supply. ``like`` is ``[T, lanes, ...]``."""
        shape = torch.Size([self.rows, self.lanes, *like.shape[2:]])
        _torchrl.add_column(self.storage, path, shape, like.dtype)
        self.bind()
        self.ledger.track(self.ring(), path)

    def drop_scores(self, path: Path) -> None:
        _torchrl.remove_column(self.storage, path)
        self.ledger.stale.pop(path, None)
        self.ledger.prints.pop(path, None)
        self.bind()

    def waiting(self) -> Tensor | bool:
        """By lane, whether the next unmasked step starts an episode."""
        return ~self.continuing if self.streams and self.columns is not None else True

    def store(self, write: Write, continues: bool, new_rollout: bool) -> Tensor:
        """Stores an admitted write, and returns its cells."""
        if self.columns is None:
            self.allocate(write.leaves, write.groups)
        assert self.columns is not None
        rows, lanes, begin, steps = self.rows, self.lanes, self.written, write.steps
        # The rows that will be overwritten leave first, so an interrupted write shows no garbage.
        self.first = max(self.first, begin + steps - rows)
        follows = self.first < begin
        if write.cut is not None or (follows and not continues):
            self.has_cuts = True
        self._ring = None

        target = Ring(self.columns, self.keys, self.device, rows, lanes, begin % rows, steps)
        columns = self.columns.leaves
        for times, physical in target.runs():
            whole = times.stop - times.start == steps
            for path, leaf in write.leaves.items():
                if path not in self.stores:
                    columns[path][physical].copy_(leaf if whole else leaf[times])
            if self.has_cuts:
                self.marks["cut"][physical] = False if write.cut is None else write.cut[times]
            if write.start is not None:
                self.marks["start"][physical] = write.start[times]
        cells = target.cells(torch.arange(steps * lanes, device=self.device))
        for path, store in self.stores.items():
            store.release(cells)
            store.write(cells, write.leaves[path[1:]], write.leaves[path])
            if follows:
                store.join((cells[:lanes] - lanes) % (rows * lanes), write.leaves[path[1:]][0])
        if write.waiting is not None:
            self.continuing.copy_(~write.waiting)
        if follows and not continues:
            self.marks["cut"][(begin - 1) % rows] = True

        if new_rollout or not self.rollouts:
            self._begins[self.rollouts % rows] = begin
            self.rollouts += 1
        self.move_head(begin + steps, steps)
        for path in self.ledger.stale:
            self.ledger.settle(self.ring(), path, steps, supplied=path in write.leaves)
        self.writes += 1
        return cells

    def move_head(self, written: int, added: int) -> None:
        """Publishes rows up to ``written``, and lets the rollouts beyond ``max_rollouts`` go."""
        limit = self.max_rollouts
        if limit is not None and limit <= min(self.rollouts, self.rows):
            self.first = max(self.first, int(self._begins[(self.rollouts - limit) % self.rows]))
        self.written, self.total = written, self.total + added
        _torchrl.set_cursors(self.storage, self.writer, written, self.rows, self.lanes, added)

    def check_seam(self, steps: int) -> None:
        """Warns once if an early write of ``steps`` rows is linked to, but does not continue."""
        if self.warned or self.writes > _EARLY_WRITES or self.written - self.first <= steps:
            return
        ring = self.ring()
        stop = (ring.length - steps) * ring.lanes
        linked = ring.span(torch.arange(stop - ring.lanes, stop, device=ring.device), 0, 1).link[0]
        for path in observation_paths(ring):
            if (jumps(ring, path, stop - ring.lanes, stop) & linked).any():
                self.warned = True
                warnings.warn(
                    f"This write is linked to the one before, but its first {show(path)} is not "
                    "that one's last next observation. If it is a separate rollout, pass "
                    "continues=False, or record is_init or trajectory ids.",
                    stacklevel=4,
                )
                return

    def bounds(self, newest: int | None = None) -> list[int]:
        """The times at which the held rollouts, or the ``newest`` few, begin; then the length."""
        if self.written == self.first:
            return [0]
        count = min(self.rollouts, self.rows, newest or self.rows)
        begins = (
            self._begins[np.arange(self.rollouts - count, self.rollouts) % self.rows] - self.first
        )
        oldest = max(int(np.searchsorted(begins, 0, side="right")) - 1, 0)
        return [*begins[oldest:].clip(min=0).tolist(), self.written - self.first]

    def set_bounds(self, begins: Sequence[int]) -> None:
        """Replaces the rollouts by those that begin at these row numbers."""
        self._begins[: len(begins)] = begins
        self.rollouts = len(begins)

    def clear(self) -> None:
        self.sync()
        self.written = self.first = self.rollouts = self.writes = 0
        self.generation += 1
        if self.columns is not None:
            self.continuing.zero_()
            for store in self.stores.values():
                store.release(slice(None))
            self.move_head(0, 0)

    def share(self) -> None:
        """Moves everything to where other processes can reach it."""
        if self._arena.folder is None:
            private = self._arena.move_to_files()
            self._arena.array("header", [9], torch.int64).copy_(private["header"])
            self.bind()
            self._arena.fill(private)
        _torchrl.share_contents(self.storage)
        self.ledger.watch(self.ring())

    def __getstate__(self) -> dict[str, Any]:
        bound = ("header", "columns", "stores", "reader", "marks", "continuing", "_begins", "_ring")
        return {name: value for name, value in self.__dict__.items() if name not in bound}
