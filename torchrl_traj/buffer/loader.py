"""``TrajectoryBuffer.loader``: epochs of minibatches, for on-policy learners that reuse data.

An epoch is planned by selecting its *items*, which are steps, slices or whole episodes. Each item
is one integer. ``Slicing`` says how a slice is encoded as one, which is called a *candidate*. The
items are shuffled and split into batches, and each batch is read when it is asked for.

The functions that take a buffer are run by ``call_with_buffer``, in its Ray actor if it has one.
"""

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
from torchrl_traj.checks import MOST_BATCH, boolean, integer, one_of, optional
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
from torchrl_traj.store.base import UNSCORED_POLICIES, NothingToDraw, drawable_steps
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.view import call_with_buffer, own_store
from torchrl_traj.tensors import take_apart


class _Wanted(NamedTuple):
    """The arguments of ``loader`` that decide which items an epoch has."""

    num_rollouts: int
    reuse: str
    unscored: str
    slicing: Slicing | None = None  # None if the items are single steps


class _Epoch(NamedTuple):
    """The plan of an epoch."""

    selection: Selection  # the items that it may serve
    steps: int  # how many steps it serves
    reset_count: int  # the store's ``reset_count``, which changes when it is emptied or loaded


class Loader:
    """The iterable of minibatches that :meth:`TrajectoryBuffer.loader` returns.

    That method explains the arguments. The loader holds all its own state, and the buffer none.
    """

    _num_minibatches: int | None = None
    _out: TensorDictBase | None = None
    _epoch: _Epoch | None = None
    # Slices differ in length, so with reuse="random" their number differs between epochs. Such an
    # epoch is therefore drawn as soon as ``len`` is called, and kept here for the next iteration.
    _drawn: tuple[_Epoch, Tensor] | None = None
    _under_way: int | None = None  # the number of batches, while such an epoch is being served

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
        if boolean("whole_episodes", whole_episodes) and (cuts_slices or out is not None):
            raise ValueError(
                "whole_episodes=True serves batches of many shapes, with one episode in each row. "
                "Leave out slice_len, burn_in, cross_episodes and out."
            )
        if out is not None:
            steps_per_row = 1 if slice_len is None else integer("slice_len", slice_len)
            batch_size = batch_size_of(out, batch_size, steps_per_row)
            if num_minibatches is not None:
                raise ValueError(
                    "out has one size, but num_minibatches can serve batches of several sizes. "
                    "Pass only one of the two."
                )
            if not drop_last:
                raise ValueError(
                    "out has one size, but drop_last=False can serve a smaller last batch. Pass "
                    "only one of the two."
                )
        if batch_size is not None and num_minibatches is not None:
            raise ValueError("Give either batch_size or num_minibatches, not both.")
        self._num_minibatches = optional(integer)("num_minibatches", num_minibatches)
        self._buffer, self._drop_last, self._out = buffer, drop_last, out
        self._batch_size = (
            None if batch_size is None else integer("batch_size", batch_size, most=MOST_BATCH)
        )
        slicing = WHOLE_EPISODES if whole_episodes else None
        if slice_len is not None:
            like = TrajectorySliceSampler(slice_len, burn_in=burn_in)
            check_batch_size(like, self._batch_size or 0)
            slicing = Slicing(like.slice_len, like.burn_in, True, bool(cross_episodes))
        elif burn_in or cross_episodes:
            raise ValueError("burn_in and cross_episodes apply only to slices. Pass slice_len too.")
        self._request = _Wanted(
            integer("num_rollouts", num_rollouts),
            one_of("reuse", reuse, ("topk", "random", "none")),
            one_of("unscored", unscored, UNSCORED_POLICIES),
            slicing,
        )
        if not slicing and (
            newest := call_with_buffer(buffer, _newest_size, self._request.num_rollouts)
        ):
            self._batches(newest)

    def _batches(self, count: int) -> int:
        """Returns the number of batches that ``count`` items make. Raises if they are too few."""
        unit = (
            "episodes" if self._serves_episodes else "slices" if self._request.slicing else "steps"
        )
        if self._batch_size is None:
            wanted = self._num_minibatches or 1
            if count < wanted:
                raise ValueError(
                    f"num_minibatches={wanted} is too many: the epoch has {count} {unit}. Use "
                    "fewer minibatches, or raise num_rollouts."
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
        """Splits an epoch's items into those of each batch."""
        if self._serves_episodes:
            count = self._batches(len(order)) if self._batch_size is None else 0
            return batches_by_length(order, self._batch_size, count)
        batches = self._batches(len(order))
        if self._batch_size is None:
            return order.tensor_split(batches)
        return order.split(self._rows)[:batches]

    @property
    def _rows(self) -> int:
        """The number of steps or slices in a full batch; 0 if there is no ``batch_size``."""
        slicing = self._request.slicing
        return (self._batch_size or 0) // (slicing.length if slicing else 1)

    def _planned(self) -> _Epoch:
        """Returns the plan of the next epoch, which is the last plan if that is still valid."""
        self._epoch = call_with_buffer(self._buffer, _plan_epoch, self._request, self._epoch)
        return self._epoch

    def _order(self, epoch: _Epoch) -> Tensor:
        """Returns the epoch's items in shuffled order, reusing any order that ``len`` has drawn."""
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
        # Serving needs to know only when the epoch was planned, and not all of its items.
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
        """Yields a new TensorDict for each batch, except those whose items were all displaced."""
        slicing = self._request.slicing
        for number, chosen in enumerate(batches):
            batch = call_with_buffer(self._buffer, _serve, chosen, epoch, slicing, number == 0)
            if batch is not None:
                yield batch

    def _filled_batches(
        self, order: Tensor, epoch: _Epoch, before: RandomState | None
    ) -> Iterator[TensorDictBase]:
        """Yields ``out`` for each batch, filled anew.

        ``out`` has a fixed size, so later items move up to replace those that a write displaces.

        Args:
            order: the epoch's items, shuffled.
            epoch: the plan that they come from.
            before: the random state before the shuffle. It is restored if the first batch does not
                fit ``out``.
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
    """Returns the number of unmasked steps in the newest ``num_rollouts`` rollouts."""
    store = own_store(buffer)
    with store.locked():
        return sum(store.sizes(num_rollouts))


@torch.compiler.disable
def _plan_epoch(buffer: ReplayBuffer, wanted: _Wanted, known: _Epoch | None) -> _Epoch:
    """Selects the items of an epoch. Returns ``known`` if what it depends on has not changed."""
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
                None
                if is_whole
                else drawable_steps(store, ring, wanted.unscored, since, training=True)
            )
            if not count:
                raise NothingToDraw(
                    "The newest rollouts are all padding, so the epoch has no steps. Raise "
                    "num_rollouts."
                )
            if (slicing := wanted.slicing) is not None:
                checked_slicing(ring, slicing)
                pieces = (
                    held_episodes(store, ring, wanted.unscored, since)
                    if is_whole
                    else cut(ring, allowed, slicing, since)
                )
                topk = wanted.reuse == "topk"
                return pieces.best(ring, count, slicing.length) if topk else pieces.candidates
            newest = store.bounds(wanted.num_rollouts)[0]
            if (skipped := ring.skipped(newest)) is not None:
                count -= int((skipped & ring.links().mask[newest:].view(-1)).sum())
                allowed = ring.without_skipped(allowed, since)
            if not count:
                raise NothingToDraw(
                    "The newest rollouts are all skipped, by the entry that Keys(skip=...) names, "
                    "so the epoch has no steps. Raise num_rollouts."
                )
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
        return _Epoch(selection, count, store.counters.reset_count)


def _check_scored(batch: TensorDictBase, keys: Keys) -> None:
    """Raises if a batch has a policy's log-probabilities, but no advantage or returns."""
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
    """Returns the selected items in random order, and only as many as the epoch serves."""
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
    """Returns those ``chosen`` items that no write has displaced since the epoch was planned."""
    if store.counters.reset_count != epoch.reset_count:
        return chosen[:0]
    return surviving(epoch.selection, chosen, ring, slicing.length if slicing else 1)


def _still_held(
    buffer: ReplayBuffer, order: Tensor, epoch: _Epoch, slicing: Slicing | None
) -> tuple[Tensor, _Epoch]:
    """Returns the items of ``order`` that are still held, and the epoch updated to match them."""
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
    """Returns the batch of those ``chosen`` items that are still held, or None if none is.

    If ``data`` (the user's ``out``) is given, it is filled and returned. It needs a full batch, so
    the result is then None unless all the items are still held.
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
