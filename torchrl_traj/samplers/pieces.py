"""Cuts stored steps into *pieces*, which are slices that do not overlap.

A *candidate* is a slice that may be drawn, encoded as one integer, ``first_step * length +
overhang``, where the overhang is the number of its slots that are padding. A *chain* is a run of
steps that a slice may pass along: an episode's stored steps or, with ``cross_episodes``, several
episodes.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels.operands import Slicing
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import no_usable_step
from torchrl_traj.samplers.topk import ranking, refuse_nan


class Pieces(NamedTuple):
    """Holds slices that together cover some steps exactly once."""

    candidates: Tensor  # This has one integer for each piece.
    steps: Tensor  # These are the steps of all the pieces, concatenated.

    def best(self, ring: Ring, count: int, length: int) -> Tensor:
        """Returns the pieces of greatest mean absolute advantage, until they hold ``count`` steps.

        The mean leaves skipped steps out. Ties go to the newer piece.
        """
        scores = ranking(ring, self.steps)
        skipped, sizes = ring.skipped(), sizes_of(self.candidates, length)
        counts = (
            torch.ones_like(scores, dtype=torch.bool) if skipped is None else ~skipped[self.steps]
        )
        scores = scores.where(counts, 0)
        refuse_nan(ring, scores)
        addends = torch.stack([scores.double().nan_to_num(posinf=1e290), counts.double()], 1)
        total, counted = torch.segment_reduce(addends, "sum", lengths=sizes, unsafe=True).unbind(1)
        score = total / counted.clamp(min=1)
        newest_first = self.candidates.argsort(descending=True)
        order = newest_first[score[newest_first].argsort(descending=True, stable=True)]
        return enough(self.candidates[order], count, length)


def sizes_of(candidates: Tensor, length: int) -> Tensor:
    """Returns the number of real steps in each piece."""
    return length - candidates % length


def enough(candidates: Tensor, count: int, length: int) -> Tensor:
    """Returns the fewest leading pieces that hold ``count`` steps, or all if they hold fewer."""
    return candidates[: int((sizes_of(candidates, length).cumsum(0) < count).sum()) + 1]


def cut(ring: Ring, allowed: Tensor | None, slicing: Slicing, since: int = 0) -> Pieces:
    """Cuts each chain of ``allowed`` steps, from the time ``since`` on, into pieces.

    The cuts are measured from the chain's start, so only its last piece may be short.
    """
    steps = ring.grid(since).T.reshape(-1)  # This lists the steps lane by lane.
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
