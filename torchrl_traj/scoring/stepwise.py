"""Scoring step by step: each step comes with its own stored state, a chunk of steps at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import Path
from torchrl_traj.scoring.model import Model
from torchrl_traj.scoring.sequences import Timeline
from torchrl_traj.scoring.source import Inputs, Source
from torchrl_traj.tensors import Leaves, differs, moved

_CPU_ROWS = 8192  # More rows at once only push a module's activations out of the cache.
# A module is to see at most 1.25 rows a step. It needs one for V. It needs another for V' at an
# episode's end and at a lane's last step, which makes 1 + 1/10 + 1/16 at the limits in the manual.
# Padding up to a larger call, which spares several small ones, may bring the rows a step to this:
_PADDED_UP_TO = 1.2
# The smallest call has this share of the steps, so padding it twice adds less than is left.
_SMALLEST_SHARE = 1 / 24

Work = tuple[Inputs, Tensor | range]  # which inputs, at which steps


class CallSizes(NamedTuple):
    """The only numbers of rows that a module is called with, so that it compiles three times.

    They do not depend on how many steps are held now, or on how many of those end an episode.
    """

    small: int
    medium: int
    large: int

    @classmethod
    def between(cls, fewest_steps: int, most_steps: int, chunk_size: int) -> CallSizes:
        """For data that has from ``fewest_steps`` to ``most_steps`` usable steps over a run."""
        large = math.ceil(most_steps / math.ceil(most_steps / chunk_size))
        small = max(int(min(fewest_steps, large) * _SMALLEST_SHARE), 1)
        if fewest_steps == most_steps and (together := most_steps + 2 * small) <= chunk_size:
            return cls(small, most_steps, together)  # V and V' then mostly share one call.
        return cls(small, math.isqrt(small * large), large)

    def next_for(self, rows: int, most_padding: int) -> int:
        """The size of the next call, when so many ``rows`` are left to score."""
        for size in self:
            if rows <= size and (size == self.small or size - rows <= most_padding):
                return size
        return max(size for size in self if size <= rows)


class Stepwise:
    """Results are ``[ring.size, ...]`` in step order, and 0 at steps that are not usable."""

    def __init__(
        self, source: Source, chunk_size: int, timeline: Callable[[], Timeline] | None
    ) -> None:
        """Steps that are in no order have no ``timeline``."""
        self._timeline = timeline
        self._source, self._ring, self._chunk_size = source, source.ring, chunk_size
        self._usable: Tensor | None = None
        self._steps: Tensor | range = range(self._ring.size)
        if not self._ring.all_usable:
            usable = self._ring.usable()
            if len(steps := usable.nonzero().view(-1)) < self._ring.size:
                self._usable, self._steps = usable, steps

    def scores(self, model: Model) -> Leaves:
        own, count = (model.inputs, self._steps), len(self._steps)
        spare = int(count * _PADDED_UP_TO) - count
        if model.critic is None:
            return {path: self._by_step(x) for path, x in self._run(model, [own], spare).items()}
        fresh = self._unlike_following(model)
        lacking = self._source.lacks_next(model.next_inputs, fresh)
        if self._timeline is not None and lacking.any():  # A linked step's is the following one.
            kept = ~(lacking & self._timeline().joined(over_lost_lives=False).view(-1)[fresh])
            fresh, lacking = fresh[kept], lacking[kept]
        spare = max(spare - len(fresh), 0)
        if model.actor is None:
            found = self._run(model, [own, (model.next_inputs, fresh)], spare)
            later = {path: x[count:] for path, x in found.items()}
        else:
            found = self._run(model, [own], spare // 2)
            later = self._run(model, [(model.next_inputs, fresh)], spare // 2, acting=False)
        scores = {path: self._by_step(x[:count]) for path, x in found.items()}
        for path, x in later.items():
            value = scores[path]
            x = value.index_select(0, fresh).where(with_rank(lacking, x.ndim), x)
            next_value = value.roll(-self._ring.lanes, 0).index_copy_(0, fresh, x)
            if self._usable is not None:
                next_value.masked_fill_(with_rank(~self._usable, next_value.ndim), 0)
            scores[model.heads[path]] = next_value
        return scores

    def _run(
        self, model: Model, work: list[Work], most_padding: int, acting: bool = True
    ) -> Leaves:
        """The model's results for each part of ``work``, end to end."""
        ring, on_cpu = self._ring, model.device.type == "cpu"
        sizes = CallSizes.between(
            fewest_steps=self._source.fewest_steps,
            most_steps=ring.table.rows * ring.lanes,
            chunk_size=min(self._chunk_size, _CPU_ROWS) if on_cpu else self._chunk_size,
        )
        total = sum(len(steps) for _, steps in work)
        if not total:  # Nothing is usable, but the columns still need their shapes.
            example = self._source.inputs(work[0][0], range(1))
            blank = {path: x.new_zeros(sizes.small, *x.shape[1:]) for path, x in example.items()}
            found = model(blank, [sizes.small], acting)
            return {path: moved(x[:0], ring.device) for path, x in found.items()}
        results: Leaves = {}
        done = 0
        while done < total:
            size = sizes.next_for(total - done, most_padding)
            leaves, count = self._chunk(work, done, size)
            for path, x in model(leaves, [size], acting).items():
                if path not in results:
                    results[path] = x.new_empty(total, *x.shape[1:], device=ring.device)
                results[path][done : done + count] = moved(x[:count], ring.device)
            done += count
        return results

    def _chunk(self, work: list[Work], start: int, size: int) -> tuple[Leaves, int]:
        """Copies of ``size`` rows of ``work`` from ``start`` on, and how many are no padding.

        A call costs the same on a GPU however few its rows are, so a chunk may span two parts.
        Padding repeats the first row, since a module may refuse inputs that no step has.
        """
        pieces: list[Leaves] = []
        count = 0
        for inputs, steps in work:
            some = steps[start : start + size - count]
            start = max(start - len(steps), 0)
            if not len(some):
                continue
            piece = self._source.inputs(inputs, some)
            if pieces and _kinds(piece) != _kinds(pieces[0]):
                break
            pieces.append(piece)
            count += len(some)
        pieces.append({p: x[:1].expand(size - count, *x.shape[1:]) for p, x in pieces[0].items()})
        return {path: torch.cat([piece[path] for piece in pieces]) for path in pieces[0]}, count

    def _by_step(self, x: Tensor) -> Tensor:
        """From one result for each usable step to one for each step."""
        if isinstance(self._steps, range):
            return x
        return x.new_zeros(self._ring.size, *x.shape[1:]).index_copy_(0, self._steps, x)

    def _unlike_following(self, model: Model) -> Tensor:
        """The usable steps whose next inputs the critic does not get a step later."""
        ring, usable, followed = self._ring, self._usable, self._ring.size - self._ring.lanes
        unlike = torch.ones(ring.size, dtype=torch.bool, device=ring.device)
        unlike[:followed] = False if usable is None else ~usable[ring.lanes :]
        inputs = model.critic_inputs
        size = self._chunk_size * (1 if ring.device.type == "cpu" or ring.table.windows else 4)
        for start in range(0, followed, size):
            stop = min(start + size, followed)
            nexts = self._source.inputs(model.next_inputs, range(start, stop))
            found = self._source.inputs(inputs, range(start + ring.lanes, stop + ring.lanes))
            for path, x in found.items():
                y = nexts.get(path)
                alike = y is not None and x.dtype == y.dtype and x.numel() == y.numel()
                unlike[start:stop] |= differs(nexts[path], x) if alike else True
        return (unlike if usable is None else unlike & usable).nonzero().view(-1)


def _kinds(leaves: Leaves) -> dict[Path, tuple[torch.dtype, torch.Size]]:
    return {path: (x.dtype, x.shape[1:]) for path, x in leaves.items()}
