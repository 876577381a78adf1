"""What ages tell of the steps that are held, in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.kernels.operands import CUT_AFTER, CUT_BEFORE, START, TERMINATED, Ages, Head


def cells_of(head: Head, rows: int, lanes: int, steps: Tensor) -> Tensor:
    return (steps + head.oldest * lanes).remainder_(rows * lanes)


def coordinates(cells: Tensor, lanes: int) -> Tensor:
    """Physical ``[..., 2]`` (row, lane)."""
    return torch.stack([cells // lanes, cells % lanes], -1)


class Held:
    """Each method answers for ``steps`` of any shape, with no branch on the data."""

    def __init__(self, ages: Ages, head: Head) -> None:
        self.ages, self.head = ages, head
        self.lanes, self.size = ages.lanes, head.length * ages.lanes

    def cells(self, steps: Tensor) -> Tensor:
        return cells_of(self.head, self.ages.rows, self.lanes, steps)

    def marked(self, steps: Tensor, bit: int) -> Tensor:
        return (self.ages.marks[self.cells(steps)] & bit).bool()

    def age(self, steps: Tensor) -> Tensor:
        """A step beyond the newest counts as padding."""
        return self.ages.age[self.cells(steps)].where(steps < self.size, -1)

    def cut(self, steps: Tensor) -> Tensor:
        """Whether the link to the next step is cut, whatever the flags say."""
        later = steps + self.lanes
        return self.marked(steps, CUT_AFTER) | (
            self.marked(later, CUT_BEFORE) & (later < self.size)
        )

    def linked_behind(self, steps: Tensor) -> Tensor:
        """How many held steps of its segment precede each one; -1 on padding."""
        return self.age(steps).minimum(steps // self.lanes)

    def behind(self, steps: Tensor) -> Tensor:
        """How many held steps a history window may look back on; -1 on padding."""
        return self.ages.memory[self.cells(steps)].minimum(steps // self.lanes)

    def ahead(self, steps: Tensor, limit: int) -> Tensor:
        """How many steps of its segment follow each one, up to ``limit``: a search by halves."""
        found, span = torch.zeros_like(steps), min(limit, self.head.length)
        while span > 0:
            half = (span + 1) // 2
            further = found + half
            found = further.where(self.age(steps + further * self.lanes) >= further, found)
            span -= half
        return found

    def usable_behind(self, steps: Tensor, limit: int) -> Tensor:
        """How many steps of its segment, up to ``limit``, have their history and precede each one.

        It is negative where the step itself is padding, or lacks its history.
        """
        linked = self.linked_behind(steps).clamp(max=limit)
        if not self.head.reach:
            return linked
        depth = self.behind(steps)
        whole = self.marked(steps - depth * self.lanes, START)
        return linked.where(whole, linked.minimum(depth - self.head.reach))

    def usable(self, steps: Tensor) -> Tensor:
        """Whether each step is unmasked, and has the past and the future that the head asks for."""
        usable, wanted = self.usable_behind(steps, 0) >= 0, self.head.horizon - 1
        if wanted > 0:
            rest = self.ahead(steps, wanted)
            usable &= (rest == wanted) | self.marked(steps + rest * self.lanes, TERMINATED)
        return usable

    def chain(self, steps: Tensor) -> Tensor:
        assert self.ages.chain is not None
        return self.ages.chain[self.cells(steps)]

    def along_chain(self, steps: Tensor, count: Tensor | int) -> Tensor:
        """The step that lies ``count`` after each one in its chain, if that has so many.

        Where chains cross episodes, it is the first step of the lane whose ``chain`` has gained
        ``count`` or more, or the one beyond the newest.
        """
        if self.ages.chain is None:
            return steps + count * self.lanes
        own, found, span = self.chain(steps), steps % self.lanes, self.head.length
        while span > 0:
            half = (span + 1) // 2
            further = found + half * self.lanes
            found = further.where(self.chain(further - self.lanes) - own < count, found)
            span -= half
        return found

    def chain_ahead(self, steps: Tensor, limit: int) -> Tensor:
        """How many steps of its chain follow each usable one, up to ``limit``."""
        if self.ages.chain is None:
            return self.ahead(steps, limit)
        return self.chain(self.along_chain(steps, limit + 1) - self.lanes) - self.chain(steps)

    def opens_chain(self, steps: Tensor) -> Tensor:
        """Whether each usable step is the first usable one of its chain."""
        if self.ages.chain is None:
            return self.usable_behind(steps, 1) == 0
        before = self.along_chain(steps, -1)
        return (self.chain(steps) - self.chain(before) != 1) | (self.usable_behind(before, 0) < 0)
