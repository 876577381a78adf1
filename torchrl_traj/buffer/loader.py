"""``loader``: epochs of minibatches for on-policy learners that reuse experience."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.buffer.batches import deliver, gather
from torchrl_traj.buffer.out import batch_size_of, copy_back, out_for
from torchrl_traj.buffer.sampling import RandomState
from torchrl_traj.buffer.whole_episodes import (
    WHOLE_EPISODES,
    batches_by_length,
    held_episodes,
    padded,
)
from torchrl_traj.checks import MOST_BATCH, one_of, optional, truth, whole
from torchrl_traj.kernels.backends import before_call
from torchrl_traj.kernels.jobs import Draw
from torchrl_traj.kernels.operands import Slicing
from torchrl_traj.keys import Keys, path_of, paths_of
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import check_batch_size, explained, require_steps
from torchrl_traj.samplers.epochs import (
    Selection,
    batch_count,
    select,
    shuffled,
    steps_among,
    surviving,
)
from torchrl_traj.samplers.pieces import cut, enough
from torchrl_traj.samplers.slices import TrajectorySliceSampler, checked_slicing
from torchrl_traj.samplers.topk import top_steps
from torchrl_traj.store.base import UNSCORED_POLICIES, NothingToDraw, candidates
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.view import call_with_buffer, own_store
from torchrl_traj.tensors import take_apart


class _Wanted(NamedTuple):
    num_rollouts: int
    reuse: str
    unscored: str
    slicing: Slicing | None = None


class _Epoch(NamedTuple):
    selection: Selection
    steps: int  # how many an epoch serves
    generation: int  # the store's, which moves when it is cleared or loaded


class Loader:
    """Made by :meth:`TrajectoryBuffer.loader`. The buffer keeps no state for it."""

    _num_minibatches: int | None = None
    _out: TensorDictBase | None = None
    _epoch: _Epoch | None = None
    # Random slices differ in number, so an epoch of them is drawn as soon as its length is asked.
    _drawn: tuple[_Epoch, Tensor] | None = None
    _under_way: int | None = None  # the length of such an epoch

    def __init__(
        self,
        buffer: ReplayBuffer,
        batch_size: int | None = None,
        *,
        num_rollouts: int = 1,
        reuse: str = "none",
        drop_last: bool = True,
        unscored: str = "raise",
        slice_len: int | None = None,
        burn_in: int = 0,
        cross_episodes: bool = False,
        num_minibatches: int | None = None,
        out: TensorDictBase | None = None,
        whole_episodes: bool = False,
    ) -> None:
        cuts_slices = slice_len is not None or burn_in or cross_episodes
        if truth("whole_episodes", whole_episodes) and (cuts_slices or out is not None):
            raise ValueError(
                "whole_episodes=True serves batches of many shapes, with one episode in each row. "
                "Leave out slice_len, burn_in, cross_episodes and out."
            )
        if out is not None:
            steps_a_row = 1 if slice_len is None else whole("slice_len", slice_len)
            batch_size = batch_size_of(out, batch_size, steps_a_row)
            if num_minibatches is not None or not drop_last:
                raise ValueError(
                    "out has one size, but num_minibatches and drop_last=False serve batches of "
                    "several. Leave them out."
                )
        if batch_size is not None and num_minibatches is not None:
            raise ValueError("Give either batch_size or num_minibatches, not both.")
        self._num_minibatches = optional(whole)("num_minibatches", num_minibatches)
        self._buffer, self._drop_last, self._out = buffer, drop_last, out
        self._batch_size = (
            None if batch_size is None else whole("batch_size", batch_size, most=MOST_BATCH)
        )
        slicing = WHOLE_EPISODES if whole_episodes else None
        if slice_len is not None:
            like = TrajectorySliceSampler(slice_len, burn_in=burn_in)
            check_batch_size(like, self._batch_size or 0)
            slicing = Slicing(like.slice_len, like.burn_in, True, bool(cross_episodes))
        elif burn_in or cross_episodes:
            raise ValueError("burn_in and cross_episodes describe slices. Pass slice_len too.")
        self._request = _Wanted(
            whole("num_rollouts", num_rollouts),
            one_of("reuse", reuse, ("topk", "random", "none")),
            one_of("unscored", unscored, UNSCORED_POLICIES),
            slicing,
        )
        if not slicing and (
            newest := call_with_buffer(buffer, _newest_size, self._request.num_rollouts)
        ):
            self._batches(newest)

    def _batches(self, count: int) -> int:
        """How many batches there are in ``count`` steps, or slices."""
        unit = (
            "episodes" if self._serves_episodes else "slices" if self._request.slicing else "steps"
        )
        if self._batch_size is None:
            wanted = self._num_minibatches or 1
            if count < wanted:
                raise ValueError(
                    f"num_minibatches={wanted} is too many: the epoch has {count} {unit}. Use "
                    "fewer, or more rollouts."
                )
            return wanted
        if self._drop_last and count < self._rows:
            raise ValueError(
                f"batch_size={self._batch_size} leaves the epoch empty: it has {count} {unit}, "
                "and drop_last=True. Use a smaller batch, more rollouts, or drop_last=False."
            )
        return batch_count(count, self._rows, self._drop_last)

    @property
    def _serves_episodes(self) -> bool:
        return self._request.slicing == WHOLE_EPISODES

    def _split(self, order: Tensor) -> Sequence[Tensor]:
        """The steps, slices or episodes of each batch."""
        if self._serves_episodes:
            count = self._batches(len(order)) if self._batch_size is None else 0
            return batches_by_length(order, self._batch_size, count)
        batches = self._batches(len(order))
        if self._batch_size is None:
            return order.tensor_split(batches)
        return order.split(self._rows)[:batches]

    @property
    def _rows(self) -> int:
        slicing = self._request.slicing
        return (self._batch_size or 0) // (slicing.length if slicing else 1)

    def _planned(self) -> _Epoch:
        self._epoch = call_with_buffer(self._buffer, _plan_epoch, self._request, self._epoch)
        return self._epoch

    def _order(self, epoch: _Epoch) -> Tensor:
        if self._drawn is None or self._drawn[0].selection.stamp != epoch.selection.stamp:
            self._drawn = epoch, call_with_buffer(self._buffer, _shuffle, epoch, self._request)
        return self._drawn[1]

    def __len__(self) -> int:
        if self._under_way is not None:
            return self._under_way
        epoch = self._planned()
        if not self._request.slicing:
            return self._batches(epoch.steps)
        random = self._request.reuse == "random"
        return len(self._split(self._order(epoch) if random else epoch.selection.steps))

    def __iter__(self) -> Iterator[TensorDictBase]:
        epoch, slicing = self._planned(), self._request.slicing
        before = None if self._out is None else call_with_buffer(self._buffer, _random_state)
        order, self._drawn = self._order(epoch), None
        batches = self._split(order)
        if self._serves_episodes:
            numbers = call_with_buffer(self._buffer, _permutation, len(batches))
            batches = [batches[number] for number in numbers]
        moment = epoch._replace(selection=epoch.selection._replace(steps=torch.empty(0)))
        try:
            self._under_way = len(batches) if slicing and self._request.reuse == "random" else None
            if self._out is None:
                yield from self._new_batches(batches, moment)
            else:
                yield from self._filled_batches(order, moment, before)
        finally:
            self._under_way = None

    def _new_batches(self, batches: Sequence[Tensor], epoch: _Epoch) -> Iterator[TensorDictBase]:
        slicing = self._request.slicing
        for number, chosen in enumerate(batches):
            batch = call_with_buffer(self._buffer, _serve, chosen, epoch, slicing, number == 0)
            if batch is not None:
                yield batch

    def _filled_batches(
        self, order: Tensor, epoch: _Epoch, before: RandomState | None
    ) -> Iterator[TensorDictBase]:
        """``out``, again and again. Later steps move up for those that a write displaces.

        Args:
            before: the generator before the shuffle, for an ``out`` that takes no first batch.
        """
        buffer, slicing, rows, out = self._buffer, self._request.slicing, self._rows, self._out
        is_first = True
        while len(order) >= rows:
            try:
                batch = call_with_buffer(
                    buffer, _serve, order[:rows], epoch, slicing, is_first, out
                )
            except ValueError:
                if is_first:
                    call_with_buffer(buffer, _restore, before)
                raise
            if batch is None:
                order, epoch = call_with_buffer(buffer, _still_held, order, epoch, slicing)
                continue
            order, is_first = order[rows:], False
            yield batch if batch is out else copy_back(out, batch)

    def __getstate__(self) -> dict[str, object]:
        return {
            "_buffer": self._buffer,
            "_batch_size": self._batch_size,
            "_num_minibatches": self._num_minibatches,
            "_drop_last": self._drop_last,
            "_request": self._request,
            "_out": self._out,
        }


def _newest_size(buffer: ReplayBuffer, num_rollouts: int) -> int:
    store = own_store(buffer)
    with store.locked():
        return sum(store.sizes(num_rollouts))


@torch.compiler.disable
def _plan_epoch(buffer: ReplayBuffer, wanted: _Wanted, known: _Epoch | None) -> _Epoch:
    store = own_store(buffer)
    with store.locked():
        ring, count = store.ring(one_step=wanted.slicing is not None), 0
        require_steps(ring)
        before_call(ring.device, "A loader")

        def choose() -> Tensor:
            nonlocal count
            count = sum(store.sizes(wanted.num_rollouts))
            since = store.bounds(wanted.num_rollouts)[0] if wanted.reuse == "none" else 0
            is_whole = wanted.slicing == WHOLE_EPISODES
            allowed = (
                None if is_whole else candidates(store, ring, wanted.unscored, since, training=True)
            )
            if not count:
                raise NothingToDraw("The newest rollouts are all padding. Raise num_rollouts.")
            if (slicing := wanted.slicing) is not None:
                checked_slicing(ring, slicing)
                pieces = (
                    held_episodes(store, ring, wanted.unscored, since)
                    if is_whole
                    else cut(ring, allowed, slicing, since)
                )
                topk = wanted.reuse == "topk"
                return pieces.best(ring, count, slicing.length) if topk else pieces.windows
            newest = store.bounds(wanted.num_rollouts)[0]
            if (skipped := ring.skipped(newest)) is not None:
                count -= int((skipped & ring.links().mask[newest:].view(-1)).sum())
                allowed = ring.without_skipped(allowed, since)
            if not count:
                raise NothingToDraw("The newest rollouts are all skipped. Raise num_rollouts.")
            if wanted.reuse == "topk":
                return top_steps(ring, allowed, count)
            return steps_among(ring, allowed, since)

        reads = [path_of(ring.keys, "advantage"), *store.stale]
        try:
            selection = select(store, ring, reads, choose, known and known.selection)
        except NothingToDraw as error:
            raise explained(error, store) from None
        if known is not None and selection is known.selection:
            return known
        count = count if wanted.slicing else min(count, len(selection.steps))
        return _Epoch(selection, count, store.now.reset_count)


def _check_scored(batch: TensorDictBase, keys: Keys) -> None:
    """Refuses a stochastic policy's steps that would reach a loss with no advantage."""
    if any(path in batch for path in (path_of(keys, "advantage"), path_of(keys, "returns"))):
        return
    names = [path[-1] for path in take_apart(batch)[0]]
    if any(path in batch for path in paths_of(keys, "action_log_prob")) and not any(
        "advantage" in name for name in names
    ):
        raise ValueError(
            "These steps have a log-probability but no advantage, so a TorchRL loss would estimate "
            "one along the shuffled batch. Call refresh(buffer, critic=..., transform=...) first, "
            "and keep the advantage in any out=. For epochs that need no advantage, use "
            "StepSampler(replacement=False)."
        )


def _shuffle(buffer: ReplayBuffer, epoch: _Epoch, wanted: _Wanted) -> Tensor:
    with own_store(buffer).locked():
        order = shuffled(epoch.selection.steps, compat.generator_of(buffer))
    if wanted.slicing is None:
        return order[: epoch.steps]
    return enough(order, epoch.steps, wanted.slicing.length) if wanted.reuse == "random" else order


def _permutation(buffer: ReplayBuffer, count: int) -> list[int]:
    with own_store(buffer).locked():
        return shuffled(torch.arange(count, device="cpu"), compat.generator_of(buffer)).tolist()


def _random_state(buffer: ReplayBuffer) -> RandomState:
    return RandomState(compat.generator_of(buffer), own_store(buffer).device)


def _restore(buffer: ReplayBuffer, state: RandomState) -> None:
    state.restore(compat.generator_of(buffer))


def _survivors(
    store: OwnStore, ring: Ring, chosen: Tensor, epoch: _Epoch, slicing: Slicing | None
) -> Tensor:
    """Those steps or windows that no write has displaced since the epoch's plan."""
    if store.now.reset_count != epoch.generation:
        return chosen[:0]
    return surviving(epoch.selection, chosen, ring, slicing.length if slicing else 1)


def _still_held(
    buffer: ReplayBuffer, order: Tensor, epoch: _Epoch, slicing: Slicing | None
) -> tuple[Tensor, _Epoch]:
    """What is left of an epoch's order, and the epoch as if it had been planned now."""
    store = own_store(buffer)
    with store.locked():
        ring = store.ring(one_step=slicing is not None)
        renewed = epoch._replace(selection=epoch.selection._replace(head=ring.head))
        return _survivors(store, ring, order, epoch, slicing), renewed


def _serve(
    buffer: ReplayBuffer,
    chosen: Tensor,
    epoch: _Epoch,
    slicing: Slicing | None,
    is_first: bool,
    data: TensorDictBase | None = None,
) -> TensorDictBase | None:
    """The batch of those ``chosen`` that are still held; None if none is.

    If ``data`` is given, the batch is that, filled; and None unless all are still held.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_serve)(buffer, chosen, epoch, slicing, is_first, data)
    store = own_store(buffer)
    with store.locked():
        ring = store.ring(one_step=slicing is not None)
        before_call(ring.device, "A loader")
        held = _survivors(store, ring, chosen, epoch, slicing)
        if held.numel() < (1 if data is None else chosen.numel()):
            return None
        checks_scores = is_first and slicing is None
        if checks_scores and data is not None:
            _check_scored(data, ring.keys)
        out = out_for(data, ring.table, buffer.priority_key)
        if slicing == WHOLE_EPISODES:
            draw = padded(ring, held)
        else:
            draw = ring.slices(slicing, held) if slicing else Draw(held)
        batch = gather(buffer, store, ring, draw, out=out)
    batch = deliver(buffer, ring.keys, batch, out=out)
    if checks_scores and data is None and isinstance(batch, TensorDictBase):
        _check_scored(batch, ring.keys)
    return batch
