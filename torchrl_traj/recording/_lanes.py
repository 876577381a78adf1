"""Steps packed lane by lane, in storage that is allocated ahead."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels import with_rank
from torchrl_traj.schema import Leaves, Path, moved


class Lanes:
    """Lane b holds its steps in rows ``0:counts[b]`` of ``[rows, lanes, ...]`` columns.

    Everything that steers a write stays on the host, so no step waits for a GPU.
    """

    NOTES = ("real", "restart", "pending")  # unmasked; first after a reset; without its reward

    def __init__(self, lanes: int, rows: int) -> None:
        self.counts = np.zeros(lanes, np.int64)
        self.notes = {name: np.zeros((rows, lanes), bool) for name in self.NOTES}
        self._all = np.arange(lanes)
        self.columns: Leaves = {}
        self.device = torch.device("cpu")
        self.graphs: list[tuple[Path, np.ndarray, np.ndarray, Tensor]] = []  # key, rows, lanes

    def on_device(self, array: np.ndarray) -> Tensor:
        return moved(torch.from_numpy(array.copy()), self.device)

    def add_column(self, path: Path, like: Tensor) -> None:
        shape = (*self.notes["real"].shape, *like.shape[1:])
        with torch.inference_mode(False):
            self.columns[path] = torch.zeros(shape, dtype=like.dtype, device=self.device)

    def reserve(self, rows: int) -> None:
        have = len(self.notes["real"])
        if rows > have:
            more = max(rows - have, have)
            self.notes = {name: np.pad(x, ((0, more), (0, 0))) for name, x in self.notes.items()}
            with torch.inference_mode(False):
                for path, x in self.columns.items():
                    self.columns[path] = torch.cat([x, x.new_zeros(more, *x.shape[1:])])

    def push(self, leaves: Leaves, lanes: np.ndarray | None, **notes: np.ndarray | bool) -> None:
        """Appends one step to ``lanes``, or to all."""
        top = int(self.counts.max())
        self.reserve(top + 1)
        level = lanes is None and self.counts.min() == top
        chosen = slice(None) if lanes is None else lanes
        lanes, rows = self._all if lanes is None else lanes, self.counts[chosen].copy()
        where = top if level else (self.on_device(rows), self.on_device(lanes))
        for path, leaf in leaves.items():
            column = self.columns[path]
            if leaf.device != self.device or leaf.dtype is not column.dtype:
                leaf = moved(leaf, self.device).to(column.dtype)
            if leaf.requires_grad:
                if torch.is_grad_enabled():
                    self.graphs.append((path, rows, lanes, leaf.clone()))
                leaf = leaf.detach()
            column[where] = leaf
        for name, note in notes.items():
            self.notes[name][top if level else (rows, lanes)] = note
        self.counts[chosen] += 1

    def note(self, name: str, counts: np.ndarray) -> np.ndarray:
        """A note on the first ``counts`` steps of each lane, as ``[max(counts), lanes]``."""
        rows = counts.max()
        return self.notes[name][:rows] & (np.arange(rows)[:, None] < counts)

    def read(self, counts: np.ndarray, graphs: bool) -> Leaves:
        """The first ``counts`` steps of each lane, padded with zeros; perhaps views."""
        rows = int(counts.max())
        leaves = {path: column[:rows] for path, column in self.columns.items()}
        if counts.min() < rows:
            held = self.on_device(np.arange(rows)[:, None] < counts)
            leaves = {
                p: x.where(with_rank(held, x.ndim), x.new_zeros(())) for p, x in leaves.items()
            }
        for path in {entry[0] for entry in self.graphs} if graphs else ():
            _, at, lanes, values = zip(*[entry for entry in self.graphs if entry[0] == path])
            where = tuple(self.on_device(np.concatenate(part)) for part in (at, lanes))
            leaves[path] = leaves[path].index_put(where, torch.cat(values))
        return leaves

    def drop(self, counts: np.ndarray) -> None:
        """Removes the first ``counts`` steps of each lane."""
        self.counts = self.counts - counts
        left = int(self.counts.max())
        if left:
            rows = np.minimum(np.arange(left)[:, None] + counts, len(self.notes["real"]) - 1)
            lanes = np.arange(len(counts))
            where = self.on_device(rows), self.on_device(lanes)
            for column in self.columns.values():
                column[:left] = column[where]
            for note in self.notes.values():
                note[:left] = note[rows, lanes]
        graphs, self.graphs = self.graphs, []
        for path, rows, lanes, values in graphs if left else ():
            rows = rows - counts[lanes]
            kept = np.flatnonzero(rows >= 0)
            if kept.size:
                self.graphs.append((path, rows[kept], lanes[kept], values[self.on_device(kept)]))

    def place(self, other: Lanes, first: int) -> None:
        """Copies ``other``'s steps into the lanes from ``first`` on."""
        rows, lanes = int(other.counts.max()), slice(first, first + len(other.counts))
        self.reserve(rows)
        self.counts[lanes] = other.counts
        for name, note in other.notes.items():
            self.notes[name][:rows, lanes] = note[:rows]
        for path, column in other.columns.items():
            if path not in self.columns:
                self.add_column(path, column[0])
            self.columns[path][:rows, lanes] = column[:rows]
        self.graphs += [(p, at, ids + first, x.to(self.device)) for p, at, ids, x in other.graphs]
