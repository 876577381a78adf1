"""Scores each step on its own, from its stored inputs and any stored recurrent state.

The modules get a chunk of steps at a time. A *row* is one input of such a call. V is a step's
value, and V' is that of its next observation. V' is copied from the following step's V wherever
their inputs are equal, so the critic runs about once for each step.
"""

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

_CPU_ROWS = 8192  # Larger calls only push a module's activations out of the CPU's cache.
# A module should get at most 1.25 rows for each step. It needs one for V. It needs another for V'
# at an episode's end and at a lane's last step, which makes 1 + 1/10 + 1/16 for episodes of 10
# steps and lanes of 16. One padded call can replace several small ones, as long as the rows for
# each step stay within this number.
_PADDED_UP_TO = 1.2
# The smallest call has this share of the steps. Two such calls of padding still fit within 1.25.
_SMALLEST_SHARE = 1 / 24

Work = tuple[Inputs, Tensor | range]  # This says which inputs to read, and at which steps.


class CallSizes(NamedTuple):
    """Holds the only three batch sizes that a module gets, so it compiles at most three times.

    They do not depend on how many steps the buffer holds at the moment, or on how many of those end
    an episode.
    """

    small: int
    medium: int
    large: int

    @classmethod
    def between(cls, fewest_steps: int, most_steps: int, chunk_size: int) -> CallSizes:
        """Chooses sizes for data that has ``fewest_steps`` to ``most_steps`` usable steps."""
        large = math.ceil(most_steps / math.ceil(most_steps / chunk_size))
        small = max(int(min(fewest_steps, large) * _SMALLEST_SHARE), 1)
        if fewest_steps == most_steps and (together := most_steps + 2 * small) <= chunk_size:
            return cls(small, most_steps, together)  # V and V' then mostly share one call.
        return cls(small, math.isqrt(small * large), large)

    def next_for(self, rows: int, most_padding: int) -> int:
        """Returns the size of the next call, given how many ``rows`` are left to score."""
        for size in self:
            if rows <= size and (size == self.small or size - rows <= most_padding):
                return size
        return max(size for size in self if size <= rows)


class Stepwise:
    """Scores the steps of a source one by one.

    Results are ``[ring.size, ...]`` in step order, and 0 at steps that are not usable. ``timeline``
    is None if the steps do not follow each other in time.
    """

    def __init__(
        self, source: Source, chunk_size: int, timeline: Callable[[], Timeline] | None
    ) -> None:
        self._timeline = timeline
        self._source, self._ring, self._chunk_size = source, source.ring, chunk_size
        self._usable: Tensor | None = None
        self._steps: Tensor | range = range(self._ring.size)
        if not self._ring.all_usable:
            usable = self._ring.usable()
            if len(steps := usable.nonzero().view(-1)) < self._ring.size:
                self._usable, self._steps = usable, steps

    def scores(self, model: Model) -> Leaves:
        """Returns the model's values, next values and log-probabilities at every step."""
        own, count = (model.inputs, self._steps), len(self._steps)
        spare = int(count * _PADDED_UP_TO) - count
        if model.critic is None:
            return {path: self._by_step(x) for path, x in self._run(model, [own], spare).items()}
        needs_next = self._unlike_following(model)
        lacking = self._source.lacks_next(model.next_inputs, needs_next)
        # A linked step without a next observation takes V' from the following step.
        if self._timeline is not None and lacking.any():
            kept = ~(lacking & self._timeline().joined(over_lost_lives=False).view(-1)[needs_next])
            needs_next, lacking = needs_next[kept], lacking[kept]
        spare = max(spare - len(needs_next), 0)
        if model.actor is None:
            found = self._run(model, [own, (model.next_inputs, needs_next)], spare)
            later = {path: x[count:] for path, x in found.items()}
        else:
            found = self._run(model, [own], spare // 2)
            later = self._run(model, [(model.next_inputs, needs_next)], spare // 2, acting=False)
        scores = {path: self._by_step(x[:count]) for path, x in found.items()}
        for path, x in later.items():
            value = scores[path]
            x = value.index_select(0, needs_next).where(with_rank(lacking, x.ndim), x)
            next_value = value.roll(-self._ring.lanes, 0).index_copy_(0, needs_next, x)
            if self._usable is not None:
                next_value.masked_fill_(with_rank(~self._usable, next_value.ndim), 0)
            scores[model.heads[path]] = next_value
        return scores

    def _run(
        self, model: Model, work: list[Work], most_padding: int, acting: bool = True
    ) -> Leaves:
        """Returns the model's results for all the parts of ``work``, concatenated."""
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
        """Returns copies of ``size`` rows of ``work`` from ``start``, and how many are real.

        The others are padding. It repeats the first row, since a module may refuse inputs that no
        step has. A chunk may span two parts of ``work``, because on a GPU a small call costs as
        much as a large one.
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
        """Expands one result for each usable step to one for each step, with 0 at the others."""
        if isinstance(self._steps, range):
            return x
        return x.new_zeros(self._ring.size, *x.shape[1:]).index_copy_(0, self._steps, x)

    def _unlike_following(self, model: Model) -> Tensor:
        """Returns the usable steps whose V' cannot be copied from the following step.

        Either no usable step follows, or its inputs differ from this step's next inputs.
        """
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
