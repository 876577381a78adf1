"""Epochs of minibatches for on-policy learners that reuse experience."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj._checks import one_of, whole
from torchrl_traj.buffer._batches import gather, index_of
from torchrl_traj.buffer._view import at_home
from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._ring import Ring
from torchrl_traj.ring._scores import UNSCORED_POLICIES, NothingToDraw, candidates
from torchrl_traj.samplers._base import Draw, no_usable_step, require_steps, shuffled
from torchrl_traj.samplers._topk import top_steps


class _Request(NamedTuple):
    num_rollouts: int
    reuse: str
    unscored: str


class _Moment(NamedTuple):
    """What step numbers meant when they were chosen."""

    revision: int
    horizon: int
    generation: int
    first: int


class _Selection(NamedTuple):
    moment: _Moment
    steps: Tensor
    served: int  # how many of them an epoch serves


class Loader:
    """Made by :meth:`TrajectoryBuffer.loader`. The buffer keeps no state for it."""

    def __init__(
        self,
        buffer: Any,
        batch_size: int | None = None,
        *,
        num_rollouts: int = 1,
        reuse: str = "topk",
        drop_last: bool = True,
        unscored: str = "raise",
    ) -> None:
        self._buffer, self._drop_last = buffer, drop_last
        self._batch_size = None if batch_size is None else whole("batch_size", batch_size)
        self._request = _Request(
            whole("num_rollouts", num_rollouts),
            one_of("reuse", reuse, ("topk", "random", "none")),
            one_of("unscored", unscored, UNSCORED_POLICIES),
        )
        self._selection: _Selection | None = None
        newest = at_home(buffer, _newest_size, self._request.num_rollouts)
        if newest:
            self._batches(newest)

    def _batches(self, count: int) -> int:
        if self._batch_size is None:
            return 1
        if self._drop_last and count < self._batch_size:
            raise ValueError(
                f"batch_size={self._batch_size} leaves the epoch empty: it has {count} steps, and "
                "drop_last=True. Use a smaller batch, more rollouts, or drop_last=False."
            )
        return count // self._batch_size if self._drop_last else -(-count // self._batch_size)

    def _selected(self) -> _Selection:
        known = None if self._selection is None else self._selection.moment
        self._selection = at_home(self._buffer, _select, self._request, known) or self._selection
        assert self._selection is not None
        return self._selection

    def __len__(self) -> int:
        return self._batches(self._selected().served)

    def __iter__(self) -> Iterator[TensorDictBase]:
        selection = self._selected()
        batches = self._batches(selection.served)
        steps, index = at_home(self._buffer, _shuffle, selection)
        size = self._batch_size or selection.served
        for chosen, where in list(zip(steps.split(size), index.split(size)))[:batches]:
            batch = at_home(self._buffer, _serve, chosen, where, selection.moment)
            if batch is not None:
                yield batch


def sizes(tape: Any, newest: int | None = None) -> list[int]:
    """The unmasked steps of each rollout that is held, or of the ``newest`` few."""
    ring, bounds = tape.ring(), torch.tensor(tape.bounds(newest))
    if not ring.size or "mask" not in ring.flag_paths:
        return (bounds.diff() * ring.lanes).tolist()
    start = int(bounds[0])
    mask = ring.stretch(ring.flag_paths["mask"], start * ring.lanes, ring.size)
    per_row = mask.reshape(ring.length - start, ring.lanes, -1).bool().any(2).sum(1).cpu()
    return torch.cat([per_row.new_zeros(1), per_row.cumsum(0)])[bounds - start].diff().tolist()


def _newest_size(buffer: Any, num_rollouts: int) -> int:
    with _torchrl.Lock(buffer):
        return sum(sizes(buffer._tape, num_rollouts))


def _now(buffer: Any, ring: Ring) -> _Moment:
    tape = buffer._tape
    return _Moment(_torchrl.revision(tape.storage), ring.horizon, tape.generation, tape.first)


def _select(buffer: Any, request: _Request, known: _Moment | None) -> _Selection | None:
    """The steps that epochs draw from, or None if the ``known`` selection still holds."""
    with _torchrl.Lock(buffer):
        tape, ring = buffer._tape, buffer._current_ring()
        require_steps(ring)
        now = _now(buffer, ring)
        if now == known:
            return None
        count = sum(sizes(tape, request.num_rollouts))
        within = None
        if request.reuse == "none":
            first = tape.bounds(request.num_rollouts)[0] * ring.lanes
            within = torch.arange(ring.size, device=ring.device) >= first
        allowed = candidates(tape.storage, ring, request.unscored, within, learning=True)
        if not count:
            raise NothingToDraw("The newest rollouts are all padding. Raise num_rollouts.")
        if request.reuse == "topk":
            steps = top_steps(ring, allowed, count)
        else:
            steps = allowed.nonzero().view(-1)
        if not len(steps):
            raise no_usable_step(ring)
        return _Selection(now, steps, min(count, len(steps)))


def _shuffle(buffer: Any, selection: _Selection) -> tuple[Tensor, Tensor]:
    with buffer._unprefetched(), _torchrl.Lock(buffer):
        steps = shuffled(selection.steps, _torchrl.options(buffer)["generator"])[: selection.served]
        ring = buffer._current_ring()
        return steps, index_of(
            ring, steps + (selection.moment.first - buffer._tape.first) * ring.lanes
        )


def _serve(buffer: Any, steps: Tensor, index: Tensor, moment: _Moment) -> TensorDictBase | None:
    """The batch of those ``steps`` that no write has displaced since ``moment``."""
    with _torchrl.Lock(buffer):
        tape, ahead = buffer._tape, buffer._lookahead()
        ring = tape.ring(ahead.horizon if ahead else 0)
        now = _now(buffer, ring)
        if now != moment:
            if now.generation != moment.generation:
                return None
            steps = steps + (moment.first - now.first) * ring.lanes
            kept = ring.usable(steps)
            steps, index = steps[kept], index[kept]
            if not len(steps):
                return None
        batch = gather(tape, ring, Draw(steps), ahead, index)
    return buffer._deliver(batch)
