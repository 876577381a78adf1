"""Draws steps and slices in proportion to their priorities, and updates those priorities.

The steps' priorities belong to the buffer's ``Store``. Each sampler derives a sum tree from them,
and updates only the parts of it that have changed. A *candidate* is a slice that may be drawn,
encoded as one integer (see ``Slicing``). A single step is a slice of length 1.
"""

from __future__ import annotations

import math
import warnings
from abc import abstractmethod
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import PrioritizedSampler, TensorStorage
from torchrl.data.replay_buffers import Sampler

from torchrl_traj import compat
from torchrl_traj.checks import Checked, finite, zero_to_one
from torchrl_traj.kernels.backends import before_call, check_values, is_asynchronous
from torchrl_traj.kernels.jobs import Draw
from torchrl_traj.kernels.operands import (
    LEAST_PRIORITY,
    DrawProbabilities,
    Head,
    Slicing,
    StepPriorities,
    SumTree,
    Update,
    Weighting,
)
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import Key, Keys, Path, as_path, path_or_none, require, show, skip_path
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import mask_within_steps
from torchrl_traj.samplers.base import Progress, RingSampler
from torchrl_traj.samplers.slices import TrajectorySliceSampler
from torchrl_traj.samplers.topk import mean_of_real
from torchrl_traj.saving.state import State
from torchrl_traj.skipping import skip_flags
from torchrl_traj.store.base import Store, drawable_steps
from torchrl_traj.store.stock import store_of
from torchrl_traj.tensors import moved, own_copy


class _Known(NamedTuple):
    """Records the state of the store when the sum tree was last updated."""

    subject: Hashable  # This is all that the tree depends on, besides the steps and priorities.
    head: Head  # This says which rows were held.
    place: tuple[int, int]  # This is the position in the store's log of priority updates.


class PriorityTree:
    """Keeps the sum tree from which one sampler draws, in one process.

    It is only a cache, and can be rebuilt from the store.
    """

    def __init__(self, store: Store, ring: Ring, by: Path | None, eps: float) -> None:
        table, self._by, self._eps = ring.table, by, eps
        self._home = store, table.rows, table.lanes, table.device, eps
        self._tree = SumTree(table.rows * table.lanes, table.device)
        with torch.inference_mode(False):
            size = table.rows * table.lanes + 1 if by else 0
            self._ranked = torch.ones(size, dtype=torch.float32, device=table.device)
        self._known: _Known | None = None

    def serves(self, store: Store, ring: Ring, eps: float) -> bool:
        """Returns whether the tree was built for this store, its size and device, and ``eps``."""
        return self._home == (store, ring.table.rows, ring.lanes, ring.device, eps)

    def weighting(
        self, store: Store, ring: Ring, slicing: Slicing, alpha: float, eta: float
    ) -> Weighting:
        """Brings the tree up to date, and returns what the kernels need to draw from it."""
        head, priorities, known = ring.head, store.priorities(ring), self._known
        if self._by:
            values = StepPriorities(self._ranked, self._ranked[-1:], unfilled=ring.length)
        else:
            values = priorities.pending(ring)
        weighting = Weighting(alpha, eta, values, self._tree)
        edits = head.edits, store.edits()
        subject = slicing, alpha, eta, ring.keys, head.reach, head.horizon, edits
        changed, is_lost, place = priorities.changed_since(
            known.place if known and known.subject == subject else None
        )
        if known is None or is_lost:
            self._known, times = None, [(0, ring.table.rows)]
        else:
            times = _times_changed(known.head, ring)
        if changed.size or times:
            if self._by:
                self._rank(store, ring, changed.parts(), times)
            ring.tree_kernels(slicing).update_tree(head, weighting, changed, times)
            if not self._by:
                priorities.note_filled(ring)
        self._known = _Known(subject, head, place)
        return weighting

    def _rank(
        self, store: Store, ring: Ring, changed: list[Tensor], times: list[tuple[int, int]]
    ) -> None:
        """Recomputes the priorities of the steps that changed, from the column ``by``."""
        table, rows = ring.table, ring.table.rows
        assert self._by is not None
        path = (
            require(ring.keys, "advantage", table.has) if self._by == ("advantage",) else self._by
        )
        if path not in table.leaves:
            raise KeyError(
                f"The sampler draws by {show(path)}, which is not stored. Write it with refresh."
            )
        if not table.is_restricted and store.unscored(ring, False, path) is not None:
            drawable_steps(store, ring, "raise", by=path)
        column, mask = table.leaves[path].detach(), table.inner_mask(path)

        def priorities(row: Tensor | slice, lane: Tensor | slice) -> Tensor:
            """Returns the mean magnitude plus ``eps``. A mean that is not finite counts as 0."""
            rank = 2 if isinstance(row, slice) else 1
            x, real = (
                column[row, lane],
                None if mask is None else mask[row, lane].flatten(0, rank - 1),
            )
            mean = mean_of_real(x.flatten(0, rank - 1).float().abs(), real).view(x.shape[:rank])
            return mean.nan_to_num_(0.0, 0.0).add_(max(self._eps, LEAST_PRIORITY))

        for start, stop in times:
            for _, some in ring.runs(start, min(stop, ring.length)):
                self._ranked[:-1].view(table.lanes, rows)[:, some] = priorities(some, slice(None)).T
        for tree_indices in changed:
            self._ranked[tree_indices] = priorities(
                tree_indices % rows, tree_indices // rows % table.lanes
            )


def _times_changed(then: Head, ring: Ring) -> list[tuple[int, int]]:
    """Returns the (start, stop) ranges of time that the writes since ``then`` have affected.

    Their steps were added or dropped, or gained or lost a neighbour that they need to be usable.
    """
    now, rows = ring.head, ring.table.rows
    dropped, kept = now.serial - then.serial, then.serial + then.length - now.serial
    if not dropped and kept == now.length:
        return []
    if dropped < 0 or not 0 < kept <= now.length:
        return [(0, rows)]
    times = [(max(kept - max(now.horizon, 1), 0), now.length)]
    if dropped:
        times += [(0, min(now.reach + 1, now.length)), (max(rows - dropped, now.length), rows)]
    return [(start, stop) for start, stop in times if start < stop]


_STEPS = Slicing()


class Prioritized(RingSampler):
    """The base class of the two prioritized samplers.

    The priorities belong to the store, so they are shared and saved with its steps.
    """

    requires_shared_state = False
    # TorchRL's buffers read these two attributes. An update with a priority of NaN is skipped.
    reduction, default_priority = "max", math.nan
    alpha = Checked(finite)
    beta = Checked(finite)
    eps = Checked(finite)
    eta = Checked(zero_to_one, default=1.0)
    _priority_tree: PriorityTree | None = None

    def _prioritize_by(self, alpha: float, beta: float, eps: float, by: Key | None) -> None:
        self.alpha, self.beta, self.eps = alpha, beta, eps
        self._by = None if by is None else as_path(by)

    @property
    def by(self) -> Key | None:
        """The entry from which priorities are taken, or None if they come from updates."""
        return self._by[0] if self._by and len(self._by) == 1 else self._by

    @abstractmethod
    def _slicing(self, ring: Ring) -> Slicing: ...

    def _settings(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("alpha", "beta", "eps", "by")}

    def _weighting(self, store: Store, ring: Ring) -> Weighting:
        """Returns the up-to-date sampling weights, and raises if there is nothing to draw."""
        tree, slicing = self._priority_tree, self._slicing(ring)
        if tree is None or not tree.serves(store, ring, self.eps):
            tree = self._priority_tree = PriorityTree(store, ring, self._by, self.eps)
        weighting = tree.weighting(store, ring, slicing, self.alpha, self.eta)
        if ring.all_usable and (slicing.pad or slicing.length == 1):
            has_candidates = True
        elif is_asynchronous(ring.device):
            has_candidates = not ring.table.is_sparse and ring.drawer(slicing).is_sure(ring.head)
        else:
            has_candidates = not weighting.tree.is_empty()
        # A uniform draw settles whether a valid slice exists, and raises with the reason if not.
        if not has_candidates:
            self._draw_candidates(store, ring, slicing, 1, torch.Generator())
        return weighting

    def _probe(self, store: Store, ring: Ring, batch_size: int) -> None:
        self._weighting(store, ring)

    def _pick(self, store: Store, ring: Ring, count: int) -> tuple[Tensor, DrawProbabilities]:
        """Draws ``count`` candidate slices, and returns them with their probabilities."""
        weighting, rng = self._weighting(store, ring), self._rng
        source = ring.device if rng is None else rng.device
        uniforms = torch.rand(2, count, generator=rng, dtype=torch.float64, device=source)
        tree_kernels = ring.tree_kernels(self._slicing(ring))
        return tree_kernels.pick(ring.head, weighting, moved(uniforms, ring.device), self.beta)

    def update_priority(
        self, index: Tensor | int, priority: Tensor | float, *, storage: TensorStorage | None = None
    ) -> None:
        """Sets priorities for a TorchRL buffer. Call the buffer's ``update_priority`` instead.

        Args:
            index: the steps' indices in the storage, as in a batch's ``index``.
            priority: the new priority of each step, or one number for all.
            storage: the buffer's storage, with which the priorities are kept. It is required.
        """
        if storage is None:
            raise TypeError(
                "The sampler's update_priority got no storage, but the priorities are kept with "
                "the stored steps. Call the buffer's update_priority instead."
            )
        store, index = store_of(storage), torch.as_tensor(index)
        batch, key = compat.batch_being_prioritized()
        with store.locked():
            serial = path_or_none(store.ring(self.keys).keys, "index_serial")
            if batch is not None and serial is not None and serial in batch:
                update_from_batch(self, store, batch, key)
            # TorchRL's buffer constructor sets the default priority (NaN) at a flat index of all
            # stored steps, even in a 2-D storage. That call is ignored.
            elif (
                storage.ndim == 1
                or index.shape != (len(storage),)
                or not torch.as_tensor(priority).isnan().all()
            ):
                update_at(self, store, index, priority)

    def _learning(self, index: Tensor) -> Tensor | None:
        """Returns which slots of a batch's ``[..., 2]`` index are learning steps.

        The result is flat. It is None if the index does not show that.
        """
        return None

    def _empty(self) -> None:
        super()._empty()
        if self._stock_store is not None:
            self._stock_store.forget_priorities()

    def _resume(self, progress: Progress) -> None:
        """Does nothing, since draws depend only on the store and the random generator."""

    def state_dict(self) -> State:
        """Returns ``alpha``, ``beta`` and, for a TorchRL buffer, priorities and unscored steps."""
        return super().state_dict() | {"alpha": self.alpha, "beta": self.beta}

    def load_state_dict(self, state_dict: State) -> None:
        """Restores the sampler. The state of another kind of sampler resets this one.

        Args:
            state_dict: what ``state_dict`` returned.
        """
        super().load_state_dict(state_dict)
        self.alpha = state_dict.get("alpha", self.alpha)
        self.beta = state_dict.get("beta", self.beta)

    def __getstate__(self) -> State:
        return super().__getstate__() | {"_priority_tree": None}


# TorchRL's ``update_tensordict_priority`` does nothing unless the sampler is a PrioritizedSampler.
PrioritizedSampler.register(Prioritized)


class PrioritizedStepSampler(Prioritized):
    """Draws ``[batch_size]`` usable steps in proportion to ``priority ** alpha``.

    A step's priority is ``abs(td_error) + eps``, where ``td_error`` comes from a priority update or
    was written with the step. A step without one gets the greatest priority in the buffer. Batches
    have the importance weight ``priority_weight``, which is ``probability ** -beta``, scaled so
    that the greatest in the batch is 1.

    Args:
        alpha: the exponent of the priorities. 0 draws uniformly. It may be set between draws.
        beta: the exponent of the importance weights. 1 corrects fully for the priorities. It may be
            set between draws.
        eps: a number that is added to every priority, so that each step can be drawn.
        by: an entry, such as "advantage", to take the priorities from. A step's priority is then
            the mean absolute value of that entry plus ``eps``, and updates are ignored.
        unscored: what to do about steps that were written after the last ``refresh``, and so have
            no values yet. "raise" raises an error, and "skip" leaves them out.
        keys: the names of the entries. By default they are those of the ``TrajectoryBuffer``.

    Example:
        >>> buffer = TrajectoryBuffer(100, sampler=PrioritizedStepSampler(alpha=1.0, eps=0.0))
        >>> _ = buffer.extend(rollout(lanes=1, steps=3))  # observations 1, 2, 3
        >>> batch = buffer.sample(64)
        >>> buffer.update_tensordict_priority(batch.set("td_error", batch["observation"] == 2))
        >>> buffer.sample(64)["observation"].unique()
        tensor([2.])
    """

    def __init__(
        self,
        alpha: float = 0.6,
        beta: float = 0.4,
        *,
        eps: float = 1e-6,
        by: Key | None = None,
        unscored: str = "raise",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(keys, unscored)
        self._prioritize_by(alpha, beta, eps, by)

    def _slicing(self, ring: Ring) -> Slicing:
        return _STEPS

    def _shape_of_draws(self, batch_size: int) -> tuple[int, ...]:
        return (batch_size,)

    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw:
        steps, probabilities = self._pick(store, ring, batch_size)
        return Draw(steps, probabilities=probabilities)


class PrioritizedTrajectorySliceSampler(Prioritized, TrajectorySliceSampler):
    """Draws slices of consecutive steps in proportion to ``priority ** alpha``.

    A slice's priority is ``eta * max + (1 - eta) * mean`` of the priorities of its learning steps,
    as in R2D2. Steps get their priorities as in :class:`PrioritizedStepSampler`, and batches are
    laid out as by :class:`TrajectorySliceSampler`.

    Args:
        slice_len: the number of learning steps in a slice. ``batch_size`` counts these steps, and
            must be a multiple of it.
        alpha: the exponent of the priorities. 0 draws uniformly.
        beta: the exponent of the importance weights in ``priority_weight``.
        eta: the weight of the maximum in a slice's priority, in [0, 1].
        eps: a number that is added to every step's priority.
        by: an entry, such as "advantage", whose mean absolute value plus ``eps`` is a step's
            priority. Updates are then ignored.
        burn_in: the number of earlier steps to put before each slice. Missing ones are padding.
        pad: whether to also draw slices that overhang an episode's stored steps, and pad them.
        cross_episodes: whether a slice may continue from a done step into the next episode.
        unscored: what to do about steps that were written after the last ``refresh``, and so have
            no values yet. "raise" raises an error, and "skip" leaves them out.
        keys: the names of the entries. By default they are those of the ``TrajectoryBuffer``.

    Example:
        >>> buffer = TrajectoryBuffer(100, sampler=PrioritizedTrajectorySliceSampler(4, burn_in=2))
        >>> _ = buffer.extend(rollout(lanes=2, steps=10))
        >>> buffer.sample(12)["priority_weight"].shape
        torch.Size([3, 6])
    """

    def __init__(
        self,
        slice_len: int,
        alpha: float = 0.6,
        beta: float = 0.4,
        *,
        eta: float = 0.9,
        eps: float = 1e-6,
        by: Key | None = None,
        burn_in: int = 0,
        pad: bool = False,
        cross_episodes: bool = False,
        unscored: str = "raise",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(
            slice_len,
            burn_in=burn_in,
            pad=pad,
            cross_episodes=cross_episodes,
            unscored=unscored,
            keys=keys,
        )
        self._prioritize_by(alpha, beta, eps, by)
        self.eta = eta

    def _slicing(self, ring: Ring) -> Slicing:
        if self.uniform_over != "windows":
            raise ValueError(
                "Prioritized slices are drawn by priority, so uniform_over cannot be changed. Set "
                "it back to 'windows', or use a TrajectorySliceSampler."
            )
        return TrajectorySliceSampler._slicing(self, ring)

    def _settings(self) -> dict[str, object]:
        return TrajectorySliceSampler._settings(self) | super()._settings() | {"eta": self.eta}

    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw:
        self._check_batch_size(batch_size)
        candidates, probabilities = self._pick(store, ring, batch_size // self.slice_len)
        return ring.slices(self._slicing(ring), candidates)._replace(probabilities=probabilities)

    def _learning(self, index: Tensor) -> Tensor | None:
        if index.ndim != 3 or index.shape[1] != self.burn_in + self.slice_len:
            return None
        learning = index.new_zeros(index.shape[:2], dtype=torch.bool)
        learning[:, self.burn_in] = True
        later, before = index[:, self.burn_in + 1 :], index[:, self.burn_in : -1]
        moved_on = later[..., 0] != before[..., 0]  # Padding repeats the row before it.
        learning[:, self.burn_in + 1 :] = moved_on
        return learning.view(-1)


def is_prioritized(sampler: Sampler) -> bool:
    """Returns whether this is one of this package's two prioritized samplers."""
    return Prioritized in type(sampler).__mro__


def has_own_priorities(sampler: Sampler) -> bool:
    """Returns whether this is a TorchRL sampler that keeps priorities itself, in one process."""
    return isinstance(sampler, PrioritizedSampler) and not is_prioritized(sampler)


def update_from_batch(sampler: Prioritized, store: Store, batch: TensorDictBase, key: Key) -> None:
    """Sets priorities from the entry ``key`` of a sampled batch. The store must be locked."""
    if not isinstance(batch, TensorDictBase):
        raise TypeError(f"Expected a sampled TensorDict, got {type(batch).__name__}.")
    errors, ring = compat.entry_at(batch, as_path(key)), store.ring(sampler.keys)
    if not isinstance(errors, Tensor):
        raise KeyError(
            f"The batch has no {key!r}. TorchRL's losses write it into the batch that they are "
            "given, so pass that batch, not the loss's output. Or set the entry yourself."
        )
    if batch.ndim == 1 and (skip := skip_path(ring.keys, batch.__contains__)):
        # A skipped step has no TD error, so it gets an error of 0. If it kept its initial priority,
        # it would be drawn often.
        skipped = skip_flags(skip, batch.get(skip), batch.shape)
        errors = errors.masked_fill(with_rank(moved(skipped, errors.device), errors.ndim), 0)
        drawn = batch.get(ring.table.mask_path)
        batch = batch.copy().set(ring.table.mask_path, drawn | with_rank(skipped, drawn.ndim))
    mask = compat.entry_at(batch, ring.table.mask_path)
    if mask is not None and (mask := mask_within_steps(mask, errors, batch.ndim)) is not None:
        errors = errors.where(with_rank(moved(mask, errors.device).bool(), errors.ndim), 0)
    if errors.numel() and ring.size and _takes_updates(sampler):
        _update(sampler, store, ring, *ring.named_by(batch, "update_tensordict_priority"), errors)


def update_at(sampler: Prioritized, store: Store, index: object, errors: Tensor | float) -> None:
    """Sets the priorities at the storage coordinates ``index``. The store must be locked."""
    ring, flat = store.ring(sampler.keys), store.storage.ndim == 1
    if isinstance(index, tuple):
        index = torch.stack(torch.broadcast_tensors(*map(torch.as_tensor, index)), -1)
    index, errors = moved(torch.as_tensor(index), ring.device), torch.as_tensor(errors)
    index = torch.stack([index, index * 0], -1) if flat else index
    if index.shape[-1:] != (2,) or index.is_floating_point() or index.dtype is torch.bool:
        raise ValueError("index must hold integer (row, lane) pairs, as a batch's 'index' does.")
    shape, count = index.shape[:-1], index.numel() // 2
    if errors.numel() == 1:
        errors = errors.view(()).expand(count)
    elif errors.shape[: len(shape)] != shape and not (
        errors.ndim == 1 and count and not len(errors) % count
    ):
        raise ValueError(
            f"priority has shape {list(errors.shape)}, but the index names {list(shape)} steps. "
            "Give one for each, or one number."
        )
    if not count or not ring.table.leaves:
        return
    places = index.reshape(-1, 2).long().contiguous()
    refuse = partial(_refuse_out_of_range, ring.table.rows, ring.lanes)
    if not is_asynchronous(ring.device):
        found = places.numpy()
        refuse(torch.from_numpy((found < 0) | (found >= (ring.table.rows, ring.lanes))))
    if errors.numel() and ring.size and _takes_updates(sampler):
        out_of_range = _update(sampler, store, ring, places, sampler._learning(index), errors)
        if out_of_range is not None:
            check_values(out_of_range, refuse)


def _refuse_out_of_range(rows: int, lanes: int, out_of_range: Tensor) -> None:
    if out_of_range.numpy().any():
        raise IndexError(
            f"The index leaves the storage, which has {rows} rows of {lanes} lanes. Pass the "
            "'index' of a batch that was drawn from this buffer."
        )


def _update(
    sampler: Prioritized,
    store: Store,
    ring: Ring,
    steps: Tensor,
    wanted: Tensor | None,
    errors: Tensor,
) -> Tensor | None:
    """Stores new priorities for the ``wanted`` ones of ``steps``, or for all if that is None.

    Returns None, or flags for coordinates outside the storage, which the caller can check later.
    """
    before_call(ring.device, "An update of priorities")
    errors = moved(errors.detach(), ring.device).float().reshape(steps.shape[0], -1).contiguous()
    errors = own_copy(errors) if compat.is_zero_tensor(errors) else errors
    update = Update(steps, wanted, errors, max(sampler.eps, LEAST_PRIORITY))
    return store.prioritize(ring, sampler._slicing(ring), update)


def _takes_updates(sampler: Prioritized) -> bool:
    """Returns whether the sampler uses priority updates, and warns if it does not."""
    if sampler.by is not None:
        warnings.warn(
            f"The sampler draws by {sampler.by!r}, so it ignores priority updates.", stacklevel=1
        )
    return sampler.by is None
