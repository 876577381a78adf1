"""Sharing the columns of a read or a write among launches of a copy kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchrl_traj.kernels.gpu._copy_kernels import COLUMNS, UNITS
from torchrl_traj.kernels.gpu._launch import table

MOST_UNITS = (1 << 32) - UNITS.value  # of one entry, and of lanes: the kernels divide in 32 bits


class CopyTables:
    """A record for each column, and how many units it has for each step."""

    def __init__(
        self, records: Sequence[Sequence[int]], units: Sequence[int], device: torch.device
    ) -> None:
        # Most blocks then find their column at the first look.
        order = sorted(range(len(units)), key=lambda column: -units[column])
        self._parts = []
        for start in range(0, len(order), COLUMNS):
            columns = order[start : start + COLUMNS]
            counts = [units[column] for column in columns]
            tables = table([records[c] for c in columns], device), table([counts], device)
            self._parts.append((columns, counts, tables))

    def launches(
        self, steps: int, addresses: list[int]
    ) -> Iterator[tuple[int, tuple[Tensor, Tensor], list[int]]]:
        """For each: its number of blocks, its two tables, and ``COLUMNS`` of the addresses."""
        for columns, counts, tables in self._parts:
            blocks = sum([blocks_for(count * steps) for count in counts])
            yield blocks, tables, [addresses[c] for c in columns] + [0] * (COLUMNS - len(columns))


def blocks_for(units: int) -> int:
    return -(-units // UNITS.value)
