"""Making ages on CUDA, without waiting for the card."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_traj.kernels import _jobs, plain
from torchrl_traj.kernels._jobs import SimpleFlags, TwinRecord
from torchrl_traj.kernels._ring import Ages, Rule, Seam, Twin
from torchrl_traj.kernels.gpu import _trust
from torchrl_traj.kernels.gpu._ages_kernels import compare, make_ages
from torchrl_traj.kernels.gpu._launch import THREADS, Launch, grid_for, table

_NUMBERS_AT_ONCE = 512
_LONGEST = 256  # rows. One thread passes along them, where PyTorch works on all at once.


class Ager:
    def __init__(self, rule: Rule, ages: Ages) -> None:
        self._rule, self._ages, self._flags = rule, ages, SimpleFlags.of(rule)
        self._launch = Launch(make_ages, ages.age.device, BLOCK=THREADS)

    def __call__(
        self, row: int, steps: int, follows: bool, kept: int, first: int, seam: Seam | None = None
    ) -> None:
        rule, ages = self._rule, self._ages
        if self._flags is None or steps > _LONGEST:
            return plain.make_ages(rule, ages, row, steps, follows, kept, first, seam)
        renumbered = None
        if rule.ends:
            renumbered = plain.renumbered(rule, plain.cells_in_rows(ages, row - 1, steps + 1))
        self._launch(
            grid_for(ages.lanes), ages.age, ages.memory, ages.marks, ages.rows, ages.lanes,
            *self._flags, 0 if renumbered is None else renumbered.data_ptr(),
            row, steps, int(follows), kept, first,
            0 if seam is None or seam.jumps is None else seam.jumps.data_ptr(),
            0 if seam is None else seam.tally.data_ptr(),
        )  # fmt: skip


def ager(rule: Rule, ages: Ages) -> _jobs.Ager:
    if SimpleFlags.of(rule) is not None:
        _trust.check(_trust.ages, Ager, plain.ager, ages.age.device)
    return Ager(rule, ages)


class Comparer:
    def __init__(self, twins: Sequence[Twin], ages: Ages) -> None:
        device = ages.age.device
        records = table(filter(None, map(TwinRecord.of, twins)), device)
        self._twins = twins  # The kernel has only the addresses of their tensors.
        self._fixed, self._grid = (records, len(twins), ages.rows, ages.lanes), (ages.lanes, 1)
        self._jumps = ages.marks.new_empty(ages.lanes)
        self._launch = Launch(compare, device, BLOCK=_NUMBERS_AT_ONCE)

    def __call__(self, row: int) -> Tensor:
        self._launch(self._grid, *self._fixed, row, self._jumps)
        return self._jumps.view(torch.bool)


def comparer(twins: Sequence[Twin], ages: Ages) -> _jobs.Comparer:
    if not all(map(TwinRecord.of, twins)):
        return plain.comparer(twins, ages)
    _trust.check(_trust.comparisons, Comparer, plain.comparer, ages.age.device)
    return Comparer(twins, ages)
