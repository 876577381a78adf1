"""Writing rows in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_traj.kernels._jobs import Copy
from torchrl_traj.kernels._ring import START, Head, Rule
from torchrl_traj.kernels.plain._read import coordinates
from torchrl_traj.kernels.plain._rule import awaiting, cells_of, links, shifted


def fill_rows(column: Tensor, row: int, values: Tensor) -> None:
    """Copies ``[T, ...]`` values into ``[rows, ...]`` from ``row`` on, and around its end."""
    fitting = min(len(values), len(column) - row)
    column[row : row + fitting].copy_(values[:fitting])
    if fitting < len(values):
        column[: len(values) - fitting].copy_(values[fitting:])


def waiting_after(rule: Rule, row: int) -> Tensor:
    """By lane, whether the next unmasked step after a physical row starts an episode."""
    found = links(rule, Head(row, 1))
    assert found.start is not None
    return found.done[0].where(found.mask[0], found.start[0])


def mark_starts(rule: Rule, head: Head, waiting: Tensor | None) -> None:
    """Derives START for the rows of ``head`` from their flags, and ``waiting`` for the first.

    Without ``waiting``, the first row keeps its marks, as does each step that follows a cut.
    """
    assert rule.marks is not None
    found, marks = links(rule, head), rule.marks.view(rule.rows, rule.lanes)
    assert found.start is not None and found.cut is not None
    starts = awaiting(found.done, found.mask, found.start[0] if waiting is None else waiting)[0]
    if waiting is None:
        starts = found.start.where(shifted(found.cut, True), starts)
    rows = torch.arange(head.oldest, head.oldest + head.length, device=rule.device) % rule.rows
    marks[rows] = marks[rows] & (255 - START) | starts.to(torch.uint8) * START


class Writer:
    def __init__(self, rule: Rule, copies: Sequence[Copy]) -> None:
        self._rule, self._copies = rule, copies

    def __call__(
        self, sources: Sequence[Tensor], row: int, steps: int, marks: Tensor | None, first: int
    ) -> Tensor:
        rule, head = self._rule, Head(row, steps)
        assert rule.marks is not None
        for (column, *strides), source in zip(self._copies, sources):
            grid = column.unflatten(0, (rule.rows, rule.lanes))
            values = source.detach().as_strided(
                (steps, *grid.shape[1:]), (*strides, *grid.stride()[2:])
            )
            fill_rows(grid, row, values)
        bits = rule.marks.new_zeros(steps, rule.lanes) if marks is None else marks.clone()
        bits[0] |= first
        fill_rows(rule.marks.view(rule.rows, rule.lanes), row, bits)
        if rule.marks_starts and marks is None:
            mark_starts(rule, head, waiting_after(rule, (row - 1) % rule.rows))
        written = torch.arange(steps * rule.lanes, device=rule.device)
        return coordinates(rule, cells_of(rule, head, written))


writer = Writer
