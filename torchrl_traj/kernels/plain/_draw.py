"""Drawing windows and laying slices out, in plain PyTorch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels._ring import (
    BEGINS,
    BURN_IN,
    LEARNING,
    OPENS,
    Head,
    Rule,
    Slicing,
    integers,
)
from torchrl_traj.kernels.plain._rule import (
    episode_starts,
    latest,
    linked_ahead,
    links_and_usable,
    positions,
    shifted,
)


class Windows(NamedTuple):
    """Every valid window of a ring, found by a scan."""

    anchors: Tensor  # of those without overhang
    openings: Tensor  # the anchors that may have one
    longest: int  # the most steps that a window could have without padding

    def draw(self, length: int, count: int, rng: torch.Generator | None) -> Tensor:
        anchors, openings, _ = self
        picks = integers(len(anchors) + len(openings) * (length - 1), count, rng, anchors.device)
        windows = anchors[picks.clamp(max=len(anchors) - 1)] * length
        if len(openings) and length > 1:
            rest = (picks - len(anchors)).clamp(min=0)
            overhanging = openings[rest // (length - 1)] * length + rest % (length - 1) + 1
            windows = windows.where(picks < len(anchors), overhanging)
        return windows


def all_windows(rule: Rule, head: Head, slicing: Slicing) -> Windows:
    found, usable = links_and_usable(rule, head)
    anchors, openings, longest = usable, usable[:0], int(usable.any())
    if slicing.length > 1:
        joined = found.joins(usable, slicing.cross)
        if slicing.pad:
            openings = usable & ~joined
        else:
            onward = ((joined | ~found.mask) if slicing.cross else joined).roll(-1, 0)
            onward[-1] = False
            count = usable.cumsum(0)
            room = (count.gather(0, positions(count) + linked_ahead(onward)) - count + 1) * usable
            anchors, longest = room >= slicing.length, int(room.max())
    return Windows(
        anchors.reshape(-1).nonzero()[:, 0], openings.reshape(-1).nonzero()[:, 0], longest
    )


class Drawer:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule

    def draw(
        self, head: Head, slicing: Slicing, count: int, rng: torch.Generator | None
    ) -> Tensor | None:
        """Proposes in three growing rounds, while that costs less than a scan."""
        size, parts = head.length * self._rule.lanes, []
        for proposals in (count + count // 2 + 8, 8 * count + 64, 64 * count + 512):
            if proposals * (slicing.length + head.reach + head.horizon) > size:
                break
            parts.append(self._accepted(head, slicing, proposals, rng)[:count])
            count -= len(parts[-1])
            if not count:
                return torch.cat(parts)
        return None

    def _accepted(
        self, head: Head, slicing: Slicing, proposals: int, rng: torch.Generator | None
    ) -> Tensor:
        length, size, device = slicing.length, head.length * self._rule.lanes, self._rule.device
        if slicing.pad:  # One proposal in ``length`` has no overhang; the others need an opening.
            windows = integers(size * length, proposals * length, rng, device)
            usable, opens = self.opening(head, windows // length, slicing.cross)
            return windows[usable & (opens | (windows % length == 0))]
        anchors = integers(size, proposals, rng, device)
        return anchors[self.follow(head, slicing, anchors)[1][-1]] * length

    def opening(self, head: Head, anchors: Tensor, cross: bool) -> tuple[Tensor, Tensor]:
        """Whether each anchor is usable, and whether it is the first step of its chain."""
        before = 1
        while True:
            found, usable = links_and_usable(self._rule, head, anchors, before=before)
            hidden = usable[-1] & ~found.mask[:-1].any(0)  # by padding, so that we look further
            if not cross or not (hidden & (anchors >= (before + 1) * self._rule.lanes)).any():
                return usable[-1], ~found.joins(usable, cross)[-1]
            before *= 4

    def follow(
        self, head: Head, slicing: Slicing, anchors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Up to ``length`` steps of each anchor's chain, as ``[length, anchors]``.

        Returns:
            Their time after the anchor, whether they exist, and whether they start an episode.
        """
        rule, length, width = self._rule, slicing.length, slicing.length
        skips = slicing.cross and "mask" in rule.flags
        while True:
            found, usable = links_and_usable(rule, head, anchors, after=width - 1)
            broken = ~found.joins(usable, slicing.cross)
            if skips:
                broken &= found.mask
            broken[0] = ~usable[0]
            alive = latest(broken) < 0
            member = alive & usable
            count = member.sum(0)
            beyond = anchors // rule.lanes + width < head.length
            if not skips or not (alive[-1] & (count < length) & beyond).any():
                break
            width *= 2  # Padding took up some of the rows that were looked at.
        slots = positions(member)[:length]
        if skips:
            offsets = (~member).to(torch.uint8).argsort(dim=0, stable=True)[:length]
        else:
            offsets = slots.expand(-1, len(anchors))
        starts = ~shifted(found.link, False).gather(0, offsets) & (slots > 0)
        return offsets, slots < count, starts

    def lay_out(self, head: Head, slicing: Slicing, windows: Tensor) -> tuple[Tensor, Tensor]:
        anchors, length = windows // slicing.length, slicing.length
        offsets, real, starts = self.follow(head, slicing, anchors)
        real &= positions(real) < length - windows % length
        offsets = offsets.where(real, offsets.gather(0, real.sum(0, keepdim=True) - 1))
        warming = torch.zeros_like(real)
        if slicing.burn_in:
            found, usable = links_and_usable(self._rule, head, anchors, before=slicing.burn_in)
            depth = (found.link & usable)[:-1].flip(0).cumprod(0).sum(0)
            lead = torch.arange(-slicing.burn_in, 0, device=windows.device).unsqueeze(1)
            offsets = torch.cat([lead.maximum(-depth), offsets])
            warming = torch.cat([lead >= -depth, warming])
            idle = real.new_zeros(slicing.burn_in, len(anchors))
            real, starts = torch.cat([idle, real]), torch.cat([idle, starts])
        present = real | warming
        opens = present & (starts | ~shifted(present, False))
        steps = anchors + offsets * self._rule.lanes
        begins = opens & episode_starts(self._rule, head, steps.view(-1)).view(steps.shape)
        roles = real * LEARNING + warming * BURN_IN + opens * OPENS + begins * BEGINS
        return steps.T.contiguous(), roles.T.to(torch.uint8).contiguous()


drawer = Drawer
