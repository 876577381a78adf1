"""Scoring step by step: each step comes with its own stored state, a chunk of steps at a time."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_traj.kernels import with_rank
from torchrl_traj.schema import Leaves, Path, differs, moved
from torchrl_traj.scoring._model import Model
from torchrl_traj.scoring._segments import Timeline
from torchrl_traj.scoring._source import Inputs, Source

_CPU_ROWS = 8192  # More rows at once only push a module's activations out of the cache.

Work = tuple[Inputs, Tensor | range]  # which inputs, at which steps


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
        if model.critic is None:
            return {path: self._by_step(x) for path, x in self._run(model, [own]).items()}
        fresh = self._unlike_following(model)
        lacking = self._source.lacks_next(model.next_inputs, fresh)
        if self._timeline is not None and lacking.any():  # A linked step's is the following one.
            kept = ~(lacking & self._timeline().joined(over_lost_lives=False).view(-1)[fresh])
            fresh, lacking = fresh[kept], lacking[kept]
        if model.actor is None:
            found = self._run(model, [own, (model.next_inputs, fresh)])
            later = {path: x[count:] for path, x in found.items()}
        else:
            found = self._run(model, [own])
            later = self._run(model, [(model.next_inputs, fresh)], acting=False)
        scores = {path: self._by_step(x[:count]) for path, x in found.items()}
        for path, x in later.items():
            value = scores[path]
            x = value.index_select(0, fresh).where(with_rank(lacking, x.ndim), x)
            next_value = value.roll(-self._ring.lanes, 0).index_copy_(0, fresh, x)
            if self._usable is not None:
                next_value.masked_fill_(with_rank(~self._usable, next_value.ndim), 0)
            scores[model.heads[path]] = next_value
        return scores

    def _run(self, model: Model, work: list[Work], acting: bool = True) -> Leaves:
        """The model's results for each part of ``work``, end to end.

        A call costs the same on a card however few its rows are, so a chunk may span two parts.
        """
        size = min(self._chunk_size, _CPU_ROWS) if model.device.type == "cpu" else self._chunk_size
        total, home = sum(len(steps) for _, steps in work), self._ring.device
        results: Leaves = {}
        pieces: list[Leaves] = []
        done = waiting = 0

        def flush() -> None:
            nonlocal done, waiting
            # Always copies, since a module may work in place.
            leaves = {path: torch.cat([piece[path] for piece in pieces]) for path in pieces[0]}
            pieces.clear()
            for path, x in model(leaves, [max(waiting, 1)], acting).items():
                if path not in results:
                    results[path] = x.new_empty(total, *x.shape[1:], device=home)
                results[path][done : done + waiting] = moved(x[:waiting], home)
            done, waiting = done + waiting, 0

        for inputs, steps in work:
            start = 0
            while start < len(steps):
                stop = min(start + size - waiting, len(steps))
                piece = self._source.inputs(inputs, steps[start:stop])
                if pieces and _kinds(piece) != _kinds(pieces[0]):
                    flush()
                pieces.append(piece)
                del piece
                waiting, start = waiting + stop - start, stop
                if waiting == size:
                    flush()
        if not total:  # Nothing is usable, but the columns still need their shapes.
            example = self._source.inputs(work[0][0], range(1))
            pieces.append({path: torch.zeros_like(x) for path, x in example.items()})
        if pieces:
            flush()
        return results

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
