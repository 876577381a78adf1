"""Copies new rows into the ring's columns, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_traj.kernels.jobs import Copy
from torchrl_traj.kernels.plain.held import coordinates


def fill_rows(column: Tensor, row: int, values: Tensor) -> None:
    """Copies ``[T, ...]`` values into a ``[rows, ...]`` column from ``row`` on, wrapping around."""
    count, room = values.shape[0], column.shape[0] - row
    if count <= room:
        column[row : row + count] = values
    else:
        column[row:], column[: count - room] = values[:room], values[room:]


class Writer:
    """Implements ``jobs.Writer`` with one strided copy for each column."""

    def __init__(self, rows: int, lanes: int, copies: Sequence[Copy]) -> None:
        self._rows, self._lanes, self._copies = rows, lanes, copies

    def __call__(self, sources: Sequence[Tensor], row: int, steps: int, index: Tensor) -> None:
        rows, lanes = self._rows, self._lanes
        for copy, source in zip(self._copies, sources):
            # The column's version counter is how edits in place are detected. Writing through
            # ``data`` leaves it unchanged, as a compiled kernel does.
            grid = copy.column.data.unflatten(0, (rows, lanes))
            strides = copy.time_stride, copy.lane_stride, *grid.stride()[2:]
            fill_rows(grid, row, source.detach().as_strided((steps, *grid.shape[1:]), strides))
        cells = torch.arange(row * lanes, (row + steps) * lanes, device=grid.device)
        index.copy_(coordinates(cells % (rows * lanes), lanes))


writer = Writer


def pool_writer(device: torch.device) -> None:
    """Returns None: this back end has no ``PoolWriter``, so the store fills the pool itself."""
