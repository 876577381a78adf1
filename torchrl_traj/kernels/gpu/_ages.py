"""Making ages on CUDA, without waiting for the card."""

from __future__ import annotations

from torchrl_traj.kernels import _jobs, plain
from torchrl_traj.kernels._jobs import SimpleFlags
from torchrl_traj.kernels._ring import Ages, Rule
from torchrl_traj.kernels.gpu import _trust
from torchrl_traj.kernels.gpu._ages_kernels import make_ages
from torchrl_traj.kernels.gpu._launch import THREADS, Launch, grid_for

_LONGEST = 256  # rows. One thread passes along them, where PyTorch works on all at once.


class Ager:
    def __init__(self, rule: Rule, ages: Ages) -> None:
        self._rule, self._ages, self._flags = rule, ages, SimpleFlags.of(rule)
        self._launch = Launch(make_ages, ages.age.device, BLOCK=THREADS)

    def __call__(self, row: int, steps: int, follows: bool, kept: int, first: int) -> None:
        rule, ages = self._rule, self._ages
        if self._flags is None or steps > _LONGEST:
            return plain.make_ages(rule, ages, row, steps, follows, kept, first)
        renumbered = None
        if rule.ends:
            renumbered = plain.renumbered(rule, plain.cells_in_rows(ages, row - 1, steps + 1))
        self._launch(
            grid_for(ages.lanes), ages.age, ages.memory, ages.marks, ages.rows, ages.lanes,
            *self._flags, 0 if renumbered is None else renumbered.data_ptr(),
            row, steps, int(follows), kept, first,
        )  # fmt: skip


def ager(rule: Rule, ages: Ages) -> _jobs.Ager:
    if SimpleFlags.of(rule) is not None:
        _trust.check(_trust.ages, Ager, plain.ager, ages.age.device)
    return Ager(rule, ages)
