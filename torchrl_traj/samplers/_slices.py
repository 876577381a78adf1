"""Sampling windows of consecutive steps.

A *chain* is a maximal run of steps that a slice may pass along: a segment or, with
``cross_episodes``, several. A window is an *anchor*, its first real step, and an *overhang*, the
slots that it loses before the chain's start; one integer, ``anchor * slice_len + overhang``.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_traj._checks import whole
from torchrl_traj.ring._boundary import ahead, latest, positions, require_end_flags, shifted
from torchrl_traj.ring._columns import Leaves, spread
from torchrl_traj.ring._keys import Keys, path_of
from torchrl_traj.ring._ring import Ring
from torchrl_traj.ring._scores import NothingToDraw
from torchrl_traj.samplers._base import (
    Draw,
    RingSampler,
    by_rejection,
    fingerprint,
    integers,
    no_usable_step,
)


class TrajectorySliceSampler(RingSampler):
    """Draws ``[batch_size // slice_len, burn_in + slice_len]`` steps, uniformly over windows.

    The last dim is named "time". The mask is True on real learning steps, ``burn_in_mask`` on real
    burn-in steps, and ``is_init`` on each slice's first real step and on episode starts inside it.
    Padding repeats a real step, with any NaN or infinity set to 0.

    Args:
        slice_len: learning steps a slice. ``batch_size`` counts these, and is a multiple of it.
        burn_in: steps before the window, from its segment; missing ones are padding.
        pad: also draw windows that overhang a segment's ends, cropped and left-aligned, so that
            every step is equally likely to be learned from.
        cross_episodes: let windows pass from a done step to the next episode's start.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

    Example:
        >>> sampler = TrajectorySliceSampler(4, burn_in=2)
        >>> buffer = TrajectoryBuffer(100, sampler=sampler, batch_size=12)
        >>> _ = buffer.extend(rollout(lanes=2, steps=10))
        >>> buffer.sample().shape
        torch.Size([3, 6])
    """

    def __init__(
        self,
        slice_len: int,
        *,
        burn_in: int = 0,
        pad: bool = False,
        cross_episodes: bool = False,
        keys: Keys | None = None,
    ) -> None:
        super().__init__(keys)
        self.slice_len = whole("slice_len", slice_len)
        self.burn_in = whole("burn_in", burn_in, 0)
        self.pad, self.cross_episodes = bool(pad), bool(cross_episodes)

    def _settings(self) -> dict[str, Any]:
        names = ("slice_len", "burn_in", "pad", "cross_episodes")
        return {name: getattr(self, name) for name in names}

    def _storage_changed(self) -> None:
        self._scanned: tuple[tuple[int, ...], Tensor, Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_scanned": None}

    def _check_batch_size(self, batch_size: int) -> None:
        if batch_size % self.slice_len:
            raise ValueError(
                f"batch_size counts steps and must be a multiple of slice_len={self.slice_len}, "
                f"got {batch_size}. For {batch_size} slices, pass {batch_size * self.slice_len}."
            )

    def _probe(self, storage: Any, ring: Ring, batch_size: int) -> None:
        self._windows(storage, ring, 1, torch.Generator())

    def _draw(self, storage: Any, ring: Ring, batch_size: int) -> Draw:
        self._check_batch_size(batch_size)
        windows = self._windows(storage, ring, batch_size // self.slice_len, self._rng)
        anchors = windows // self.slice_len
        slots = torch.arange(self.slice_len, device=ring.device).unsqueeze(1)
        if self.pad or self.cross_episodes:
            offsets, real, starts = self._follow(ring, anchors)
            real &= slots < self.slice_len - windows % self.slice_len
            offsets = offsets.minimum(offsets.gather(0, real.sum(0, keepdim=True) - 1))
        else:
            offsets = slots.expand(-1, len(anchors))
            real = torch.ones(offsets.shape, dtype=torch.bool, device=ring.device)
            starts = ~real
        warming = torch.zeros_like(real)
        if self.burn_in:
            span, usable = ring.survey(anchors, before=self.burn_in)
            depth = (span.link & usable)[:-1].flip(0).cumprod(0).sum(0)
            lead = torch.arange(-self.burn_in, 0, device=ring.device).unsqueeze(1)
            offsets = torch.cat([lead.maximum(-depth), offsets])
            warming = torch.cat([lead >= -depth, warming])
            idle = real.new_zeros(self.burn_in, len(anchors))
            real, starts = torch.cat([idle, real]), torch.cat([idle, starts])
        present = real | warming
        is_init = present & (starts | ~shifted(present, False))
        steps, real, warming, is_init = [
            x.T.contiguous() for x in (anchors + offsets * ring.lanes, real, warming, is_init)
        ]
        return Draw(steps, partial(self._finish, ring, real, warming, is_init))

    def _finish(
        self, ring: Ring, real: Tensor, warming: Tensor, is_init: Tensor, leaves: Leaves
    ) -> Leaves:
        changes: Leaves = {}
        if self.pad or self.burn_in:
            present = real | warming
            for path, x in leaves.items():
                if x.is_floating_point() and not (x.is_cpu and x.sum().isfinite()):
                    changes[path] = x.where(spread(present, x), x.nan_to_num(0.0, 0.0, 0.0))
        mask, init = path_of(ring.keys, "mask"), path_of(ring.keys, "is_init")
        changes[mask] = leaves[mask].bool() & spread(real, leaves[mask]) if mask in leaves else real
        like = leaves.get(init, is_init.unsqueeze(-1))
        changes[init] = spread(is_init, like).expand_as(like).contiguous()
        changes["burn_in_mask",] = warming
        return changes

    def _windows(self, storage: Any, ring: Ring, count: int, rng: torch.Generator | None) -> Tensor:
        if not ring.flag_paths.keys() & {"traj_ids", "is_init"}:
            require_end_flags(ring.flag_paths, ring.keys, "TrajectorySliceSampler")
        length = self.slice_len

        def propose(proposals: int) -> Tensor:
            if self.pad:  # One proposal in slice_len has no overhang; the others need a start.
                windows = integers(ring.size * length, proposals * length, rng, ring.device)
                usable, first = self._opening(ring, windows // length)
                return windows[usable & (first | (windows % length == 0))]
            anchors = integers(ring.size, proposals, rng, ring.device)
            return anchors[self._whole(ring, anchors)] * length

        def exact(needed: int) -> Tensor:
            anchors, firsts = self._scan(storage, ring)
            picks = integers(len(anchors) + len(firsts) * (length - 1), needed, rng, ring.device)
            windows = anchors[picks.clamp(max=len(anchors) - 1)] * length
            if len(firsts) and length > 1:
                rest = (picks - len(anchors)).clamp(min=0)
                overhanging = firsts[rest // (length - 1)] * length + rest % (length - 1) + 1
                windows = windows.where(picks < len(anchors), overhanging)
            return windows

        return by_rejection(count, ring.size // length, propose, exact)

    def _scan(self, storage: Any, ring: Ring) -> tuple[Tensor, Tensor]:
        """The anchors of all windows without overhang, and those that may have one."""
        now = fingerprint(storage, ring)
        if self._scanned is None or self._scanned[0] != now:
            span, usable = ring.survey()
            joined = span.joins(usable, self.cross_episodes)
            if not usable.any():
                raise no_usable_step(ring)
            anchors, firsts = usable, usable & ~joined & self.pad
            if not self.pad:
                passes = (joined | ~span.mask) if self.cross_episodes else joined
                onward = passes.roll(-1, 0)
                onward[-1] = False
                count = usable.cumsum(0)
                room = (count.gather(0, positions(count) + ahead(onward)) - count + 1) * usable
                anchors = room >= self.slice_len
                if not anchors.any():
                    raise NothingToDraw(
                        f"No window of slice_len={self.slice_len} steps fits: the longest run of "
                        f"linked steps has {int(room.max())}. Use a shorter slice_len, pad=True "
                        "or cross_episodes=True, or write more steps."
                    )
            anchors, firsts = [x.reshape(-1).nonzero().view(-1) for x in (anchors, firsts)]
            self._scanned = now, anchors, firsts
        return self._scanned[1:]

    def _whole(self, ring: Ring, anchors: Tensor) -> Tensor:
        """Whether ``slice_len`` steps of one chain begin at each anchor."""
        if self.cross_episodes:
            return self._follow(ring, anchors)[1][-1]
        span, usable = ring.survey(anchors, after=self.slice_len - 1)
        return usable.all(0) & span.link[:-1].all(0)

    def _opening(self, ring: Ring, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each anchor is usable, and whether it is the first step of its chain."""
        before = 1
        while True:
            span, usable = ring.survey(anchors, before=before)
            if not self.cross_episodes:
                break
            undecided = usable[-1] & ~span.mask[:-1].any(0) & (anchors >= (before + 1) * ring.lanes)
            if not undecided.any():  # Else padding hides the step before: look further.
                break
            before *= 4
        return usable[-1], ~span.joins(usable, self.cross_episodes)[-1]

    def _follow(self, ring: Ring, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Up to ``slice_len`` steps of each anchor's chain, as ``[slice_len, anchors]``.

        Returns:
            Their time after the anchor, whether they exist, and whether they start an episode.
        """
        length = width = self.slice_len
        skips = self.cross_episodes and "mask" in ring.flag_paths
        while True:
            span, usable = ring.survey(anchors, after=width - 1)
            broken = ~span.joins(usable, self.cross_episodes)
            if skips:
                broken &= span.mask
            broken[0] = ~usable[0]
            alive = latest(broken) < 0
            member = alive & usable
            count = member.sum(0)
            beyond = anchors + width * ring.lanes < ring.size
            if not skips or not (alive[-1] & (count < length) & beyond).any():
                break
            width *= 2  # Padding took up some of the span.
        slots = positions(member)[:length]
        if skips:
            offsets = (~member).to(torch.uint8).argsort(dim=0, stable=True)[:length]
        else:
            offsets = slots.expand(-1, len(anchors))
        real = slots < count
        starts = ~shifted(span.link, False).gather(0, offsets) & (slots > 0)
        return offsets.where(real, width), real, starts
