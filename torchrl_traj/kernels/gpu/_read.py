"""Reading on CUDA: one launch finds the entries, and one copies them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchrl_traj.kernels import _jobs, plain
from torchrl_traj.kernels._jobs import Reading, Results
from torchrl_traj.kernels._ring import Ages, Head
from torchrl_traj.kernels.gpu import _trust
from torchrl_traj.kernels.gpu._copy import MOST_UNITS, CopyTables
from torchrl_traj.kernels.gpu._copy_kernels import gather
from torchrl_traj.kernels.gpu._find_kernels import find
from torchrl_traj.kernels.gpu._launch import THREADS, Launch, grid_for, table
from torchrl_traj.kernels.gpu._ring import ring_of


class Reader:
    def __init__(self, ages: Ages, reading: Reading) -> None:
        device, reward = ages.age.device, reading.reward
        self._ages, self._reading, self._results = ages, reading, Results(reading, device)
        routes, takes = reading.records()
        self._entries = sum(route.times for route in routes)  # that are found for each step
        self._tables = CopyTables(takes, [take.times * take.units for take in takes], device)
        self._fixed = (
            table(routes, device),
            len(routes),
            reading.sight,
            int(reading.checks),
            0 if reward is None else reward.data_ptr(),
            0 if reward is None else math.prod(reward.shape[1:]),
            int(reward is not None and reward.dtype is torch.float64),
            table(reading.aims, device) if reading.aims else None,
            len(reading.aims),
        )
        self._find = Launch(find, device, BLOCK=THREADS)
        self._gather = Launch(gather, device, PADDED=reading.sliced)

    def __call__(
        self, head: Head, steps: Tensor, roles: Tensor | None, n: int, gamma: float, pin: bool,
        seed: Tensor | None = None,
    ) -> list[Tensor]:  # fmt: skip
        count, results = steps.numel(), self._results(steps.shape, False)
        addresses, notes = self._results.addresses(results)
        goals: tuple[Tensor | int | None, ...] = None, None, None, 1
        if seed is not None:
            numbers, flags, more = self._results.for_goals(steps.shape, False)
            width = steps.shape[-1] if self._reading.sliced else 1
            goals, results = (seed, numbers, flags.view(torch.uint8), width), results + more
        if not count:
            return results
        found = steps.new_empty(max(count * self._entries, 1))
        self._find(
            grid_for(count), *ring_of(self._ages, head), head.parity,
            head.first_serial(self._ages.lanes), steps, 0 if roles is None else roles.data_ptr(),
            count, n, gamma, found, *notes, *self._fixed, *goals,
        )  # fmt: skip
        for blocks, tables, targets in self._tables.launches(count, addresses):
            if blocks:
                self._gather((blocks, 1), *tables, found, count, *targets)
        return results


def reader(ages: Ages, reading: Reading) -> _jobs.Reader:
    if any(take.column[0].nbytes > MOST_UNITS for take in reading.takes):
        return plain.Reader(ages, reading)
    _trust.check(
        _trust.reads, Reader, plain.Reader, ages.age.device, reading.sliced, bool(reading.aims)
    )
    return Reader(ages, reading)
