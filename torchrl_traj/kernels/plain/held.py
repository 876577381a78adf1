"""Answers questions about episode boundaries from the ring's ages, in plain PyTorch.

``kernels/operands.py`` defines cells, steps, ages, segments, chains and usable steps.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.kernels.operands import CUT_AFTER, CUT_BEFORE, START, TERMINATED, Ages, Head


def cells_of(head: Head, rows: int, lanes: int, steps: Tensor) -> Tensor:
    """Converts steps, which are in time order, to cells, which are positions in memory."""
    return (steps + head.oldest * lanes).remainder_(rows * lanes)


def coordinates(cells: Tensor, lanes: int) -> Tensor:
    """Returns the physical (row, lane) of each cell, as ``[..., 2]``."""
    return torch.stack([cells // lanes, cells % lanes], -1)


class Held:
    """The steps that a ring holds at one moment, with queries about their boundaries.

    Each method takes ``steps`` of any shape. None branches on the data, so none waits for a GPU.
    """

    def __init__(self, ages: Ages, head: Head) -> None:
        self.ages, self.head = ages, head
        self.lanes, self.size = ages.lanes, head.length * ages.lanes

    def cells(self, steps: Tensor) -> Tensor:
        return cells_of(self.head, self.ages.rows, self.lanes, steps)

    def marked(self, steps: Tensor, bit: int) -> Tensor:
        return (self.ages.marks[self.cells(steps)] & bit).bool()

    def age(self, steps: Tensor) -> Tensor:
        """Returns each step's age. A step beyond the newest counts as padding, and has -1."""
        return self.ages.age[self.cells(steps)].where(steps < self.size, -1)

    def cut(self, steps: Tensor) -> Tensor:
        """Returns whether each step's link to the next is cut, whatever the flags say."""
        later = steps + self.lanes
        return self.marked(steps, CUT_AFTER) | (
            self.marked(later, CUT_BEFORE) & (later < self.size)
        )

    def linked_behind(self, steps: Tensor) -> Tensor:
        """Returns how many held steps of its segment precede each step, or -1 on padding."""
        return self.age(steps).minimum(steps // self.lanes)

    def behind(self, steps: Tensor) -> Tensor:
        """Returns how many held steps a history window may look back on, or -1 on padding."""
        return self.ages.memory[self.cells(steps)].minimum(steps // self.lanes)

    def ahead(self, steps: Tensor, limit: int) -> Tensor:
        """Returns how many steps of its segment follow each step, up to ``limit``.

        It is a binary search, since t is linked to t + k exactly if ``age[t + k] >= k``.
        """
        found, unsearched = torch.zeros_like(steps), min(limit, self.head.length)
        while unsearched > 0:
            half = (unsearched + 1) // 2
            further = found + half
            found = further.where(self.age(steps + further * self.lanes) >= further, found)
            unsearched -= half
        return found

    def usable_behind(self, steps: Tensor, limit: int) -> Tensor:
        """Counts the linked steps before each one that have their history, up to ``limit``.

        The result is negative where the step itself is padding, or lacks its history.
        """
        linked = self.linked_behind(steps).clamp(max=limit)
        if not self.head.reach:
            return linked
        depth = self.behind(steps)
        whole = self.marked(steps - depth * self.lanes, START)
        return linked.where(whole, linked.minimum(depth - self.head.reach))

    def usable(self, steps: Tensor) -> Tensor:
        """Returns whether each step is unmasked, and has the past and future that reads need."""
        usable, wanted = self.usable_behind(steps, 0) >= 0, self.head.horizon - 1
        if wanted > 0:
            rest = self.ahead(steps, wanted)
            usable &= (rest == wanted) | self.marked(steps + rest * self.lanes, TERMINATED)
        return usable

    def chain(self, steps: Tensor) -> Tensor:
        """Returns the running count ``Ages.chain`` at each step."""
        assert self.ages.chain is not None
        return self.ages.chain[self.cells(steps)]

    def along_chain(self, steps: Tensor, count: Tensor | int) -> Tensor:
        """Returns the step that lies ``count`` after each one in its chain, if the chain has it.

        Where chains cross episodes, the result is the first step of the lane whose ``chain`` count
        is greater by ``count`` or more. If there is none, it is the step after the newest.
        """
        if self.ages.chain is None:
            return steps + count * self.lanes
        own, found, unsearched = self.chain(steps), steps % self.lanes, self.head.length
        while unsearched > 0:
            half = (unsearched + 1) // 2
            further = found + half * self.lanes
            found = further.where(self.chain(further - self.lanes) - own < count, found)
            unsearched -= half
        return found

    def chain_ahead(self, steps: Tensor, limit: int) -> Tensor:
        """Returns how many steps of its chain follow each usable step, up to ``limit``."""
        if self.ages.chain is None:
            return self.ahead(steps, limit)
        return self.chain(self.along_chain(steps, limit + 1) - self.lanes) - self.chain(steps)

    def opens_chain(self, steps: Tensor) -> Tensor:
        """Returns whether each usable step is the first usable one of its chain."""
        if self.ages.chain is None:
            return self.usable_behind(steps, 1) == 0
        before = self.along_chain(steps, -1)
        return (self.chain(steps) - self.chain(before) != 1) | (self.usable_behind(before, 0) < 0)
