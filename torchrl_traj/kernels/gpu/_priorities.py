"""Priorities on a GPU. No call waits, and none takes more launches for a larger ring."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels._jobs import Odds
from torchrl_traj.kernels._priorities import (
    FAN_OUT,
    LoggedSlots,
    StepPriorities,
    Times,
    Update,
    Weighting,
)
from torchrl_traj.kernels._ring import Ages, Head, Slicing
from torchrl_traj.kernels.gpu import _trust
from torchrl_traj.kernels.gpu._launch import THREADS, Launch, grid_for
from torchrl_traj.kernels.gpu._priority_kernels import pick, renew_chances, sum_chances
from torchrl_traj.kernels.gpu._ring import ring_of
from torchrl_traj.kernels.gpu._update_kernels import (
    clear_slots,
    fill_new,
    raise_greatest,
    raise_slots,
)

# One launch can make so many levels of a tree. A draw passes along all of the highest of them.
_DEPTH = 5
_STEPS_A_BLOCK = 1024  # in the search for the greatest priority


class TreeKernels:
    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        self._ages, self._length, self._needed = ages, slicing.length, slicing.neighbours_needed
        device, slices = ages.age.device, slicing.length > 1
        pad = slices and slicing.pad
        self._beside = slicing.length if slices else 0  # threads a run, beside one for each step
        self._fill_new = Launch(fill_new, device, BLOCK=THREADS)
        self._clear_slots = Launch(clear_slots, device, BLOCK=THREADS)
        self._raise_slots = Launch(raise_slots, device, BLOCK=THREADS)
        self._raise_greatest = Launch(raise_greatest, device, BLOCK=_STEPS_A_BLOCK)
        self._renew_chances = Launch(renew_chances, device, SLICES=slices, PAD=pad, BLOCK=THREADS)
        self._sum_chances = Launch(sum_chances, device)
        self._pick = Launch(pick, device, PAD=pad, BLOCK=THREADS)

    def fill(self, head: Head, priorities: StepPriorities) -> None:
        if new := (head.length - priorities.unfilled) * self._ages.lanes:
            self._fill_new(grid_for(new), *ring_of(self._ages, head), *priorities)

    def update(
        self, head: Head, update: Update, priorities: StepPriorities, slots: LoggedSlots
    ) -> Tensor | None:
        ages, ring = self._ages, ring_of(self._ages, head)
        steps, wanted, errors, eps = update
        grid, paired = grid_for(len(errors)), steps.ndim == 2
        strays = errors.new_empty(grid[0], dtype=torch.uint8)
        log = slots.log, slots.log.numel(), slots.start
        shared = errors, *errors.shape, eps, priorities.values, *log
        self._clear_slots(
            grid, *ring, head.first_serial(ages.lanes), steps, int(paired),
            0 if wanted is None else wanted.data_ptr(), strays, priorities.greatest, *shared,
        )  # fmt: skip
        self._raise_slots(grid, ages.rows * ages.lanes, *shared)
        self._raise_greatest(
            grid_for(ring.size, _STEPS_A_BLOCK), *ring, self._needed,
            priorities.values, priorities.greatest,
        )  # fmt: skip
        return strays if paired else None

    def update_tree(
        self, head: Head, weighting: Weighting, slots: LoggedSlots, times: Times
    ) -> None:
        tree, beside = weighting.tree, self._beside
        threads = slots.size * (1 + beside)
        threads += self._ages.lanes * sum([stop - start + beside for start, stop in times])
        bounds = [time for pair in times for time in pair] + [0, 0] * (3 - len(times))
        self._renew_chances(
            grid_for(threads), *ring_of(self._ages, head), weighting.alpha, weighting.eta,
            self._length, *weighting.priorities, tree.numbers,
            slots.log, slots.log.numel(), slots.start, slots.size, *bounds,
        )  # fmt: skip
        count, depth = tree.levels[0].numel(), min(len(tree.levels), _DEPTH)
        self._sum_chances(grid_for(count, FAN_OUT ** (_DEPTH - 1)), tree.addresses, depth, count)

    def pick(
        self, head: Head, weighting: Weighting, uniforms: Tensor, beta: float
    ) -> tuple[Tensor, Odds]:
        count, tree = uniforms.shape[1], weighting.tree
        grid, depth = grid_for(count), min(len(tree.levels), _DEPTH)
        windows = tree.addresses.new_empty(count)
        odds = Odds(uniforms.new_empty(count), uniforms.new_empty(grid[0]), beta)
        self._pick(
            grid, *ring_of(self._ages, head), weighting.alpha, weighting.eta, self._length,
            weighting.priorities.values, tree.addresses, depth, tree.levels[depth - 1].numel(),
            uniforms, count, windows, odds.chances, odds.least,
        )  # fmt: skip
        return windows, odds


def tree_kernels(ages: Ages, slicing: Slicing) -> TreeKernels:
    _trust.check(
        _trust.picks, TreeKernels, plain.TreeKernels, ages.age.device, _trust.like(slicing)
    )
    return TreeKernels(ages, slicing)
