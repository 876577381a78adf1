"""Draws slices uniformly and lists their steps, in plain PyTorch.

A *candidate* is a slice that may be drawn, encoded as ``anchor * length + overhang``.
``Slicing`` in ``kernels/operands.py`` explains that, and what a chain is.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels.jobs import Slicer
from torchrl_traj.kernels.operands import (
    BEGINS,
    BURN_IN,
    LEARNING,
    OPENS,
    START,
    Ages,
    Head,
    Slicing,
    integers,
)
from torchrl_traj.kernels.plain.held import Held


class Candidates(NamedTuple):
    """All valid candidate slices of a ring, found by a scan of its ages."""

    anchors: Tensor  # the anchors of the slices without overhang
    openings: Tensor  # the anchors that begin a chain, whose slices may also have an overhang
    # 0 if no step is usable. Otherwise, if no slice is valid, the length of the longest one that
    # would be.
    longest: int
    # In a draw by segment, the anchors are the segments' first steps, and these are their lengths.
    sizes: Tensor | None = None

    def draw(self, slicing: Slicing, lanes: int, count: int, rng: torch.Generator | None) -> Tensor:
        """Draws ``count`` of the slices uniformly or, with ``sizes``, a segment first for each."""
        anchors, openings, length = self.anchors, self.openings, slicing.length
        if self.sizes is not None:
            segments = integers(len(anchors), count, rng, anchors.device)
            sizes = self.sizes[segments]
            choices = sizes + length - 1 if slicing.pad else sizes - length + 1
            place = integers(1 << 62, count, rng, anchors.device) % choices
            inside, overhang = place.where(place < sizes, 0), (place - sizes + 1).clamp(min=0)
            return (anchors[segments] + inside * lanes) * length + overhang
        if length == 1:
            return anchors.index_select(0, integers(len(anchors), count, rng, anchors.device))
        picks = integers(len(anchors) + len(openings) * (length - 1), count, rng, anchors.device)
        candidates = anchors[picks.clamp(max=len(anchors) - 1)] * length
        if len(openings):
            rest = (picks - len(anchors)).clamp(min=0)
            overhanging = openings[rest // (length - 1)] * length + rest % (length - 1) + 1
            candidates = candidates.where(picks < len(anchors), overhanging)
        return candidates


def all_candidates(ages: Ages, slicing: Slicing, head: Head) -> Candidates:
    """Lists every valid candidate slice. Its cost grows with the number of steps held."""
    held = Held(ages, head)
    if slicing.by_segment:
        return _segments(held, slicing)
    steps = torch.arange(held.size, device=ages.age.device)
    steps = steps[held.usable(steps)]
    if slicing.pad or not len(steps):
        return Candidates(steps, steps[held.opens_chain(steps)], min(len(steps), 1))
    room = held.chain_ahead(steps, slicing.length - 1) + 1
    return Candidates(steps[room == slicing.length], steps.new_empty(0), int(room.max()))


def _segments(held: Held, slicing: Slicing) -> Candidates:
    """Lists the first usable step and the length of each segment that holds a valid slice."""
    age, head, lanes = held.ages.age, held.head, held.lanes
    # A segment's first usable step is at most ``head.reach`` steps after the segment's start, or
    # after the oldest row. So only those steps are tested.
    young = ((age >= 0) & (age <= head.reach)).nonzero().view(-1)
    young = (young - head.oldest * lanes) % len(age)
    early = torch.arange(min(head.reach + 1, head.length) * lanes, device=age.device)
    steps = torch.cat([early, young[(young >= len(early)) & (young < held.size)]])
    steps = steps[held.usable(steps) & held.opens_chain(steps)]
    sizes = held.ahead(steps, head.length) + 1
    fits = sizes > slicing.neighbours_needed
    return Candidates(steps[fits], steps[:0], int(sizes.max()) if len(steps) else 0, sizes[fits])


class Drawer:
    """Draws candidate slices by rejection sampling. See ``jobs.Drawer``."""

    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        self._ages, self._slicing = ages, slicing

    def __call__(self, head: Head, count: int, rng: torch.Generator | None) -> Tensor | None:
        """Proposes slices in up to three growing rounds, as long as that is cheaper than a scan."""
        held, slicing, parts = Held(self._ages, head), self._slicing, []
        if slicing.by_segment:  # Proposals would rarely hit a segment's start, and a scan is cheap.
            return None
        for proposals in (count + count // 2 + 8, 8 * count + 64, 64 * count + 512):
            if proposals * (slicing.length + head.reach + head.horizon) > held.size:
                break
            parts.append(_accepted(held, slicing, proposals, rng)[:count])
            count -= len(parts[-1])
            if not count:
                return torch.cat(parts)
        return None

    def is_sure(self, head: Head) -> bool:
        return False


drawer = Drawer


def _accepted(held: Held, slicing: Slicing, proposals: int, rng: torch.Generator | None) -> Tensor:
    """Proposes candidate slices at random, and returns those that are valid."""
    length, device = slicing.length, held.ages.age.device
    # One proposal in ``length`` has no overhang. The others are valid only at a chain's start.
    if slicing.pad:
        candidates = integers(held.size * length, proposals * length, rng, device)
        anchors = candidates // length
        fits = held.opens_chain(anchors) | (candidates % length == 0)
        return candidates[held.usable(anchors) & fits]
    anchors = integers(held.size, proposals, rng, device)
    fits = held.chain_ahead(anchors, length - 1) == length - 1
    return anchors[held.usable(anchors) & fits] * length


def slicer(ages: Ages, slicing: Slicing) -> Slicer:
    return partial(_lay_out, ages, slicing)


def _lay_out(ages: Ages, slicing: Slicing, head: Head, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the step and the role of each slot of these candidate slices."""
    held, length, candidates = Held(ages, head), slicing.length, candidates.unsqueeze(1)
    anchors = candidates // length
    first = -held.usable_behind(anchors, slicing.burn_in).clamp(min=0)
    last = held.chain_ahead(anchors, length - 1).minimum(length - 1 - candidates % length)
    slots = torch.arange(-slicing.burn_in, length, device=candidates.device)
    nearest = slots.clamp(first, last)  # Padding repeats the nearest real step.
    steps = held.along_chain(anchors, nearest).where(nearest > 0, anchors + nearest * held.lanes)
    opens = (slots == first) | (held.age(steps) == 0)
    roles = torch.where(slots < 0, BURN_IN, LEARNING)
    roles = roles + opens * (OPENS + held.marked(steps, START) * BEGINS)
    return steps, (roles * (slots == nearest)).to(torch.uint8)
