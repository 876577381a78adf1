"""Cutting steps into slices that do not overlap. A piece is a window, as ``Slicing`` defines it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels.operands import Slicing
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import no_usable_step
from torchrl_traj.samplers.topk import ranking, refuse_nan


class Pieces(NamedTuple):
    windows: Tensor
    steps: Tensor  # those of all pieces, end to end

    def best(self, ring: Ring, count: int, length: int) -> Tensor:
        """The windows of greatest mean |advantage|, until they have ``count`` steps.

        The mean leaves skipped steps out.
        """
        scores = ranking(ring, self.steps)
        skipped, sizes = ring.skipped(), sizes_of(self.windows, length)
        counts = (
            torch.ones_like(scores, dtype=torch.bool) if skipped is None else ~skipped[self.steps]
        )
        scores = scores.where(counts, 0)
        refuse_nan(ring, scores)
        addends = torch.stack([scores.double().nan_to_num(posinf=1e290), counts.double()], 1)
        total, counted = torch.segment_reduce(addends, "sum", lengths=sizes, unsafe=True).unbind(1)
        score = total / counted.clamp(min=1)
        newest_first = self.windows.argsort(descending=True)
        order = newest_first[score[newest_first].argsort(descending=True, stable=True)]
        return enough(self.windows[order], count, length)


def sizes_of(windows: Tensor, length: int) -> Tensor:
    return length - windows % length


def enough(windows: Tensor, count: int, length: int) -> Tensor:
    """The fewest leading ``windows`` that have ``count`` steps, or all."""
    return windows[: int((sizes_of(windows, length).cumsum(0) < count).sum()) + 1]


def cut(ring: Ring, allowed: Tensor | None, slicing: Slicing, since: int = 0) -> Pieces:
    """Each chain of the ``allowed`` steps from the time ``since`` on, in pieces from its start."""
    steps = ring.grid(since).T.reshape(-1)  # lane by lane
    if allowed is not None:
        steps = steps[allowed.view(-1, ring.lanes).T.reshape(-1)]
    if not len(steps):
        raise no_usable_step(ring)
    held, gaps = ring.held(slicing.cross), steps.diff()
    if slicing.cross:
        joined = (held.chain(steps).diff() == 1) & (gaps % ring.lanes == 0)
    else:
        joined = (held.age(steps[1:]) > 0) & (gaps == ring.lanes)
    opens = torch.cat([joined.new_ones(1), ~joined])
    starts, length = opens.nonzero().view(-1), slicing.length
    stops = torch.cat([starts[1:], starts.new_full([1], len(steps))])
    counts = (stops - starts + length - 1) // length
    chain = torch.repeat_interleave(counts)
    number = torch.arange(len(chain), device=ring.device) - (counts.cumsum(0) - counts)[chain]
    first = starts[chain] + number * length
    overhang = (first + length - stops[chain]).clamp(min=0)
    return Pieces(steps[first] * length + overhang, steps)
