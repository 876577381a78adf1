"""Prioritized sampling in plain PyTorch: stores priorities, updates the sum tree, and draws.

A *chance* is an unnormalized sampling probability, and a *tree index* is ``lane * rows + row``.
``kernels/operands.py`` defines these and the other terms, such as anchors and chains.
"""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from torchrl_traj.kernels.operands import (
    FAN_OUT,
    LEAST_CHANCE,
    MOST_CHANCE,
    MOST_PRIORITY,
    Ages,
    DrawProbabilities,
    Head,
    LoggedIndices,
    Slicing,
    StepPriorities,
    Times,
    Update,
    Weighting,
)
from torchrl_traj.kernels.plain.held import Held
from torchrl_traj.kernels.plain.write import fill_rows

_INDICES_AT_ONCE = 1 << 20


class TreeKernels:
    """Implements ``operands.TreeKernels``, which documents the public methods."""

    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        self._ages, self._slicing = ages, slicing

    def _tree_indices(self, head: Head, steps: Tensor) -> Tensor:
        rows, lanes = self._ages.rows, self._ages.lanes
        return steps % lanes * rows + (steps // lanes + head.oldest) % rows

    def _steps(self, head: Head, tree_indices: Tensor) -> Tensor:
        rows, lanes = self._ages.rows, self._ages.lanes
        return (tree_indices - head.oldest) % rows * lanes + tree_indices // rows

    def _chances(self, head: Head, weighting: Weighting, anchors: Tensor) -> Tensor:
        """Returns the chances of the candidate slices at these anchors, as ``[length, anchors]``.

        Row k is for the slice that may take k + 1 steps, whose overhang is ``length - 1 - k``. A
        slice that is not valid has 0.
        """
        held, length, eta = Held(self._ages, head), self._slicing.length, weighting.eta
        offsets = torch.arange(length, device=anchors.device).unsqueeze(1)
        real = (offsets <= held.chain_ahead(anchors, length - 1)) & held.usable(anchors)
        tree_indices = self._tree_indices(head, held.along_chain(anchors, offsets))
        values = weighting.priorities.values[tree_indices].double().where(real, 0.0)
        mean = values.cumsum(0) / real.cumsum(0).clamp(min=1)
        chances = (eta * values.cummax(0).values + (1 - eta) * mean) ** weighting.alpha
        valid = torch.zeros_like(real)
        if self._slicing.pad:
            valid[:] = real[0] & held.opens_chain(anchors)
        valid[-1] = real[0 if self._slicing.pad else -1]
        return chances.clamp(LEAST_CHANCE, MOST_CHANCE).where(valid, 0.0)

    def fill(self, head: Head, priorities: StepPriorities) -> None:
        rows, lanes = self._ages.rows, self._ages.lanes
        new = priorities.greatest.where(priorities.greatest > 0, 1).expand(
            head.length - priorities.unfilled, lanes
        )
        by_row = priorities.values[:-1].view(lanes, rows).T
        fill_rows(by_row, (head.oldest + priorities.unfilled) % rows, new)

    def update(
        self, head: Head, update: Update, priorities: StepPriorities, tree_indices: LoggedIndices
    ) -> Tensor | None:
        rows, lanes = self._ages.rows, self._ages.lanes
        values = update.errors.abs().amax(1).add_(update.eps)
        taken, strays = values <= MOST_PRIORITY, None
        if update.steps.ndim == 2:
            row, lane = update.steps.unbind(1)
            strays = (row < 0) | (row >= rows) | (lane < 0) | (lane >= lanes)
            steps = ((row - head.oldest) % rows * lanes + lane).masked_fill(strays, -1)
        else:
            steps = update.steps - head.first_serial(lanes)
        taken &= (steps >= 0) & (steps < head.length * lanes)
        if update.wanted is not None:
            taken &= update.wanted
        found, values = (
            self._tree_indices(head, steps).where(taken, rows * lanes),
            values.where(taken, 0.0),
        )
        priorities.values.scatter_reduce_(0, found, values, "amax", include_self=False)
        priorities.greatest.copy_(self._greatest(head, priorities.values))
        fill_rows(tree_indices.log, tree_indices.start, found)
        return strays

    def _greatest(self, head: Head, values: Tensor) -> Tensor:
        """Returns the greatest priority among the steps that some valid slice can contain."""
        held, needed = Held(self._ages, head), self._slicing.neighbours_needed
        steps = torch.arange(held.size, device=values.device)
        behind = held.usable_behind(steps, needed)
        counts = (behind >= 0) & (behind + held.ahead(steps, needed) >= needed)
        return values[self._tree_indices(head, steps)].where(counts, 0).max()

    def update_tree(
        self, head: Head, weighting: Weighting, tree_indices: LoggedIndices, times: Times
    ) -> None:
        rows, levels = self._ages.rows, weighting.tree.levels
        self.fill(head, weighting.priorities)
        for part in tree_indices.parts():
            self._renew(head, weighting, part, 1)
        lanes = torch.arange(self._ages.lanes, device=self._ages.age.device)
        for start, stop in times:
            self._renew(head, weighting, lanes * rows + (head.oldest + start) % rows, stop - start)
        for level, sums in pairwise(levels):
            torch.sum(level.view(-1, FAN_OUT), 1, out=sums[: len(level) // FAN_OUT])

    def _renew(
        self, head: Head, weighting: Weighting, tree_indices: Tensor, run_length: int
    ) -> None:
        """Recomputes the chances that depend on the ``run_length`` rows from each tree index on."""
        held, length = Held(self._ages, head), self._slicing.length
        size = self._ages.rows * held.lanes
        first = self._steps(head, tree_indices[tree_indices < size]).unsqueeze(1)
        own = first + torch.arange(run_length, device=tree_indices.device) * held.lanes
        # Slices with earlier anchors reach into these rows. The rows also decide whether the step
        # after them is the first of a chain.
        before = held.along_chain(first, -torch.arange(length, device=tree_indices.device))
        anchors = torch.cat([before, own, held.along_chain(own[:, -1:], 1)], 1)
        for some in anchors.clamp(0, size - 1).unique().split(max(_INDICES_AT_ONCE // length, 1)):
            chances = self._chances(head, weighting, some)
            weighting.tree.numbers[self._tree_indices(head, some)] = chances.cumsum(0)[-1]

    def pick(
        self, head: Head, weighting: Weighting, uniforms: Tensor, beta: float
    ) -> tuple[Tensor, DrawProbabilities]:
        levels, length = weighting.tree.levels, self._slicing.length
        tree_indices = torch.zeros_like(uniforms[0], dtype=torch.int64)
        target = uniforms[0] * levels[-1].sum()
        for level in reversed(levels):
            child, target = _first_above(level.view(-1, FAN_OUT)[tree_indices], target)
            tree_indices = tree_indices * FAN_OUT + child
        anchors = self._steps(head, tree_indices)
        chances = self._chances(head, weighting, anchors).T
        taken, _ = _first_above(chances, uniforms[1] * chances.sum(1))
        chances = chances.gather(1, taken.unsqueeze(1)).view(-1)
        return anchors * length + length - 1 - taken, DrawProbabilities(chances, chances, beta)


def _first_above(chances: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Finds in each row the element in which the running sum of ``chances`` passes ``target``.

    That is the last element above 0 that starts at or below ``target``, so rounding never selects
    an element of 0. Returns its index, and ``target`` minus the sum of the elements before it.
    """
    before = torch.nn.functional.pad(chances.cumsum(1)[:, :-1], (1, 0))
    order = torch.arange(chances.shape[1], device=chances.device)
    index = (order * ((chances > 0) & (before <= target.unsqueeze(1)))).amax(1)
    return index, target - before.gather(1, index.unsqueeze(1)).view(-1)


tree_kernels = TreeKernels
