"""``loader``: epochs of minibatches for on-policy learners that reuse experience."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj._checks import MOST_BATCH, one_of, whole
from torchrl_traj.buffer._core import Core
from torchrl_traj.kernels import refuse_capture
from torchrl_traj.samplers import (
    Selection,
    require_steps,
    select,
    shuffled,
    steps_among,
    surviving,
    top_steps,
)
from torchrl_traj.schema import path_of
from torchrl_traj.store import UNSCORED_POLICIES, NothingToDraw, at_home, candidates
from torchrl_traj.timeline import Draw


class _Wanted(NamedTuple):
    num_rollouts: int
    reuse: str
    unscored: str


class _Epoch(NamedTuple):
    selection: Selection
    served: int  # how many of the selected steps an epoch serves
    generation: int  # the store's, which moves when it is cleared or loaded


class Loader:
    """Made by :meth:`TrajectoryBuffer.loader`. The buffer keeps no state for it."""

    _epoch: _Epoch | None = None

    def __init__(
        self,
        buffer: ReplayBuffer,
        batch_size: int | None = None,
        *,
        num_rollouts: int = 1,
        reuse: str = "topk",
        drop_last: bool = True,
        unscored: str = "raise",
    ) -> None:
        self._buffer, self._drop_last = buffer, drop_last
        self._batch_size = (
            None if batch_size is None else whole("batch_size", batch_size, most=MOST_BATCH)
        )
        self._request = _Wanted(
            whole("num_rollouts", num_rollouts),
            one_of("reuse", reuse, ("topk", "random", "none")),
            one_of("unscored", unscored, UNSCORED_POLICIES),
        )
        if newest := at_home(buffer, _newest_size, self._request.num_rollouts):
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

    def __len__(self) -> int:
        self._epoch = at_home(self._buffer, _plan_epoch, self._request, self._epoch)
        return self._batches(self._epoch.served)

    def __iter__(self) -> Iterator[TensorDictBase]:
        batches, epoch = len(self), self._epoch
        assert epoch is not None
        steps = at_home(self._buffer, _shuffle, epoch)
        moment = epoch._replace(selection=epoch.selection._replace(steps=torch.empty(0)))
        for chosen in steps.split(self._batch_size or epoch.served)[:batches]:
            batch = at_home(self._buffer, _serve, chosen, moment)
            if batch is not None:
                yield batch

    def __getstate__(self) -> dict[str, object]:
        return {
            name: x for name, x in self.__dict__.items() if name not in ("_epoch", "_selection")
        }


def _newest_size(buffer: Core, num_rollouts: int) -> int:
    with buffer._store.locked():
        return sum(buffer._store.sizes(num_rollouts))


@torch.compiler.disable
def _plan_epoch(buffer: Core, wanted: _Wanted, known: _Epoch | None) -> _Epoch:
    store = buffer._store
    with store.locked():
        ring, count = store.ring(), 0
        require_steps(ring)

        def choose() -> Tensor:
            nonlocal count
            count, within = sum(store.sizes(wanted.num_rollouts)), None
            if wanted.reuse == "none" and (first := store.bounds(wanted.num_rollouts)[0]):
                within = ring.grid().view(-1) >= first * ring.lanes
            allowed = candidates(store, ring, wanted.unscored, within, training=True)
            if not count:
                raise NothingToDraw("The newest rollouts are all padding. Raise num_rollouts.")
            if wanted.reuse == "topk":
                return top_steps(ring, allowed, count)
            return steps_among(ring, allowed)

        reads = [path_of(ring.keys, "advantage"), *store.stale]
        selection = select(store, ring, reads, choose, known and known.selection)
        if known is not None and selection is known.selection:
            return known
        return _Epoch(selection, min(count, len(selection.steps)), store.now.generation)


def _shuffle(buffer: Core, epoch: _Epoch) -> Tensor:
    with buffer._at_rest():
        return shuffled(epoch.selection.steps, compat.options(buffer)["generator"])[: epoch.served]


def _serve(buffer: Core, steps: Tensor, epoch: _Epoch) -> TensorDictBase | None:
    """The batch of those ``steps`` that no write has displaced since the epoch was planned."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_serve)(buffer, steps, epoch)
    store = buffer._store
    with store.locked():
        ring = store.ring()
        refuse_capture(ring.device, "A loader")
        if store.now.generation != epoch.generation:
            return None
        steps = surviving(epoch.selection, steps, ring)
        if not steps.numel():
            return None
        batch = buffer._gather(ring, Draw(steps))
    return buffer._deliver(batch)
