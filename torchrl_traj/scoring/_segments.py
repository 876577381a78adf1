"""The segments that a module runs along, and whether it must."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.schema import BURN_IN_MASK, Path
from torchrl_traj.timeline import Ring, runs_of

_STEPS_AT_ONCE = 4096


class Segments(NamedTuple):
    """Runs of steps in one lane, longest first."""

    first: Tensor  # the step at which each begins
    length: Tensor
    begins_episode: Tensor
    terminated: Tensor  # at its last step

    def at(self, index: Tensor | slice) -> Segments:
        return Segments(*[x[index] for x in self])


class Order(NamedTuple):
    """What is known of the order of a ring's steps."""

    steps_per_lane: int | None = None  # for a rollout whose lanes lie end to end as one
    fault: ValueError | None = None  # why they cannot be taken as sequences


class Timeline:
    """The links of a ring as a module with memory sees them: burn-in steps are real too."""

    def __init__(self, ring: Ring, order: Order) -> None:
        if order.fault is not None:
            raise order.fault
        table = ring.table
        if table.has(BURN_IN_MASK) and "mask" in table.flag_paths:
            mask, warming = [
                table.leaves[path].bool().reshape(table.rows, table.lanes, -1)
                for path in (table.mask_path, BURN_IN_MASK)
            ]
            leaves = table.leaves | {table.mask_path: mask | warming}
            ring = Ring(table.variant(leaves, table.keys), ring.head)
        self._ring, self._steps_per_lane, self._links = ring, order.steps_per_lane, ring.links()
        self.real = ring.usable().view(ring.length, ring.lanes)

    def joined(self, over_lost_lives: bool) -> Tensor:
        """Whether each real step leads to another."""
        link = self._links.goes_on if over_lost_lives else self._links.link
        link = link & self.real & self.real.roll(-1, 0)
        if self._steps_per_lane:
            link[self._steps_per_lane - 1 :: self._steps_per_lane] = False
        return link

    def segments(self, over_lost_lives: bool) -> Segments:
        lanes = self._ring.lanes
        first, length = runs_of(self.real, self.joined(over_lost_lives))
        begins = self._links.start.reshape(-1)[first]
        if self._steps_per_lane and "is_init" not in self._ring.table.flag_paths:
            begins |= first % self._steps_per_lane == 0
        terminated = self._links.terminated.reshape(-1)[first + (length - 1) * lanes]
        found = Segments(first, length, begins, terminated)
        return found.at(length.argsort(descending=True, stable=True))

    def never_ran(self, state: Path) -> bool:
        """Whether a state is all zeros twice in a row, or wherever a running module leaves one."""
        ring = self._ring
        follows = self.joined(False).roll(1, 0).view(-1)
        blank = follows.clone()
        if state in ring.table.leaves:  # One number of each state rules out nearly all.
            first = ring.table.leaves[state].view(ring.table.rows, ring.lanes, -1)[..., 0]
            blank &= ring.in_order(first).reshape(-1) == 0
        for steps in blank.nonzero().view(-1).split(_STEPS_AT_ONCE):
            blank[steps] = self._is_blank(state, steps)
        twice = blank[ring.lanes :] & blank[: -ring.lanes]
        return bool(twice.any() or (blank.any() and torch.equal(blank, follows)))

    def lacks_memory(self, state: Path, segments: Segments) -> Tensor:
        """Which segments begin in mid-episode with no state, and no burn-in to rebuild it."""
        table, lacks = self._ring.table, ~segments.begins_episode
        if table.has(BURN_IN_MASK):
            return lacks & False
        for at in lacks.nonzero().view(-1).split(_STEPS_AT_ONCE) if table.has(state) else ():
            lacks[at] = self._is_blank(state, segments.first[at])
        return lacks

    def _is_blank(self, state: Path, steps: Tensor) -> Tensor:
        return ~self._ring.read(steps, [state])[state].unsqueeze(-1).flatten(1).bool().any(1)
