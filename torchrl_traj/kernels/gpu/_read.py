"""Reading on CUDA: one launch finds the entries, and one copies them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchrl_traj.kernels import _jobs, plain
from torchrl_traj.kernels._jobs import Draw, Lookahead, Reading, Results, Share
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
        self, head: Head, draw: Draw, ahead: Lookahead, pin: bool, share: Share | None = None
    ) -> list[Tensor]:
        steps, roles, odds, _, seed = draw
        width = 1 if roles is None else steps.shape[-1]
        rows = steps.numel() // width
        count = width * (rows if share is None else share.order.numel())
        outputs = self._results.allocate(steps.shape, False) if share is None else share.outputs
        results, goal_numbers, goal_flags = outputs
        if not count:
            return results
        addresses, notes = self._results.addresses(results)
        order = (0, 0) if share is None else (share.order.data_ptr(), share.start)
        chances = 0, 0, 0, 0.0
        if odds is not None:
            chances = odds.chances.data_ptr(), odds.least.data_ptr(), odds.least.numel(), odds.beta
        found = steps.new_empty(max(count * self._entries, 1))
        self._find(
            grid_for(count), *ring_of(self._ages, head), head.parity,
            head.first_serial(self._ages.lanes), steps, 0 if roles is None else roles.data_ptr(),
            rows, width, *order, *chances, count, ahead.n, ahead.gamma, found, *notes, *self._fixed,
            seed, goal_numbers, None if goal_flags is None else goal_flags.view(torch.uint8),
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
