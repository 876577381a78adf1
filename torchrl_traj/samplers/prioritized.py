"""Drawing steps and slices in proportion to their priorities."""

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
from torchrl_traj.checks import Checked, finite, unit
from torchrl_traj.kernels.backends import before_call, check_values, runs_ahead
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
from torchrl_traj.store.base import Store, candidates
from torchrl_traj.store.stock import store_of
from torchrl_traj.tensors import moved, own_copy

# Keeping the chances of a store's windows up to date, at a cost that follows what has changed.


class _Known(NamedTuple):
    """The moment at which the chances were last made."""

    subject: Hashable  # all that they depend on, beside the steps and their priorities
    head: Head
    place: tuple[int, int]  # how far the log had come


class PriorityTree:
    """One sampler's own, in one process. All of it can be made again from the store."""

    def __init__(self, store: Store, ring: Ring, by: Path | None, eps: float) -> None:
        table, self._by, self._eps = ring.table, by, eps
        self._home = store, table.rows, table.lanes, table.device, eps
        self._tree = SumTree(table.rows * table.lanes, table.device)
        with torch.inference_mode(False):
            size = table.rows * table.lanes + 1 if by else 0
            self._ranked = torch.ones(size, dtype=torch.float32, device=table.device)
        self._known: _Known | None = None

    def serves(self, store: Store, ring: Ring, eps: float) -> bool:
        return self._home == (store, ring.table.rows, ring.lanes, ring.device, eps)

    def weighting(
        self, store: Store, ring: Ring, slicing: Slicing, alpha: float, eta: float
    ) -> Weighting:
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
        """Takes the priorities of the steps that changed from the column ``by``."""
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
            candidates(store, ring, "raise", by=path)
        column, mask = table.leaves[path].detach(), table.inner_mask(path)

        def priorities(row: Tensor | slice, lane: Tensor | slice) -> Tensor:
            """A value that is not finite counts as 0."""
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
    """The (start, stop) times whose steps have come, gone, or gained or lost a neighbour."""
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
    """The priorities are the store's, so they are shared and saved with its steps."""

    requires_shared_state = False
    # TorchRL's buffers read these two. NaN stands for no priority, and is skipped.
    reduction, default_priority = "max", math.nan
    alpha = Checked(finite)
    beta = Checked(finite)
    eps = Checked(finite)
    eta = Checked(unit, default=1.0)
    _priority_tree: PriorityTree | None = None

    def _prioritize_by(self, alpha: float, beta: float, eps: float, by: Key | None) -> None:
        self.alpha, self.beta, self.eps = alpha, beta, eps
        self._by = None if by is None else as_path(by)

    @property
    def by(self) -> Key | None:
        """The column that gives the priorities, if updates do not."""
        return self._by[0] if self._by and len(self._by) == 1 else self._by

    @abstractmethod
    def _slicing(self, ring: Ring) -> Slicing: ...

    def _settings(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("alpha", "beta", "eps", "by")}

    def _weighting(self, store: Store, ring: Ring) -> Weighting:
        """Raises if there is nothing to draw."""
        keeper, slicing = self._priority_tree, self._slicing(ring)
        if keeper is None or not keeper.serves(store, ring, self.eps):
            keeper = self._priority_tree = PriorityTree(store, ring, self._by, self.eps)
        weighting = keeper.weighting(store, ring, slicing, self.alpha, self.eta)
        if ring.all_usable and (slicing.pad or slicing.length == 1):
            has_windows = True
        elif runs_ahead(ring.device):
            has_windows = not ring.table.is_sparse and ring.drawer(slicing).is_sure(ring.head)
        else:
            has_windows = not weighting.tree.is_empty()
        if not has_windows:  # The uniform draw makes sure, and says why there is none.
            self._windows(store, ring, slicing, 1, torch.Generator())
        return weighting

    def _probe(self, store: Store, ring: Ring, batch_size: int) -> None:
        self._weighting(store, ring)

    def _pick(self, store: Store, ring: Ring, count: int) -> tuple[Tensor, DrawProbabilities]:
        """Windows, and the chances with which they were drawn."""
        weighting, rng = self._weighting(store, ring), self._rng
        source = ring.device if rng is None else rng.device
        uniforms = torch.rand(2, count, generator=rng, dtype=torch.float64, device=source)
        tree_kernels = ring.tree_kernels(self._slicing(ring))
        return tree_kernels.pick(ring.head, weighting, moved(uniforms, ring.device), self.beta)

    def update_priority(
        self, index: Tensor | int, priority: Tensor | float, *, storage: TensorStorage | None = None
    ) -> None:
        """Called by TorchRL's buffers. See ``TrajectoryBuffer.update_priority``."""
        if storage is None:
            raise TypeError("Priorities lie with the steps. Call the buffer's update_priority.")
        store, index = store_of(storage), torch.as_tensor(index)
        batch, key = compat.batch_being_prioritized()
        with store.locked():
            serial = path_or_none(store.ring(self.keys).keys, "index_serial")
            if batch is not None and serial is not None and serial in batch:
                update_from_batch(self, store, batch, key)
            # TorchRL's constructor gives the default to a flat index of all that is stored.
            elif (
                storage.ndim == 1
                or index.shape != (len(storage),)
                or not torch.as_tensor(priority).isnan().all()
            ):
                update_at(self, store, index, priority)

    def _learning(self, index: Tensor) -> Tensor | None:
        """Which places of a batch's ``[..., 2]`` index are no padding; None if it cannot tell."""
        return None

    def _empty(self) -> None:
        super()._empty()
        if self._stock_store is not None:
            self._stock_store.forget_priorities()

    def _resume(self, progress: Progress) -> None:
        """Draws depend on nothing but the store and the generator."""

    def state_dict(self) -> State:
        """``alpha``, ``beta`` and, for a stock buffer, the priorities and the unscored steps."""
        return super().state_dict() | {"alpha": self.alpha, "beta": self.beta}

    def load_state_dict(self, state_dict: State) -> None:
        """The state of another kind of sampler starts this one afresh."""
        super().load_state_dict(state_dict)
        self.alpha = state_dict.get("alpha", self.alpha)
        self.beta = state_dict.get("beta", self.beta)

    def __getstate__(self) -> State:
        return super().__getstate__() | {"_priority_tree": None}


# TorchRL's ``update_tensordict_priority`` serves only samplers of this class.
PrioritizedSampler.register(Prioritized)


class PrioritizedStepSampler(Prioritized):
    """Draws ``[batch_size]`` usable steps in proportion to ``priority ** alpha``.

    A step's priority is ``|td_error| + eps``, from an update or from its write; without one, the
    greatest held. Batches have ``priority_weight``: chance ** -``beta``, scaled so that the
    batch's greatest is 1. ``alpha`` and ``beta`` may be set between draws.

    Args:
        by: take priorities from a column instead, as its mean magnitude plus ``eps``.
        unscored: "raise" on steps written after the last ``refresh``, or "skip" them.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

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
    """Draws ``TrajectorySliceSampler``'s windows in proportion to ``priority ** alpha``.

    A window's priority is ``eta * max + (1 - eta) * mean`` over its learning steps, as in R2D2. The
    other arguments are those of :class:`PrioritizedStepSampler` and of the uniform sampler.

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
            raise ValueError("Prioritized slices are drawn by priority, and have no uniform_over.")
        return TrajectorySliceSampler._slicing(self, ring)

    def _settings(self) -> dict[str, object]:
        return TrajectorySliceSampler._settings(self) | super()._settings() | {"eta": self.eta}

    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw:
        self._check_batch_size(batch_size)
        windows, probabilities = self._pick(store, ring, batch_size // self.slice_len)
        return ring.slices(self._slicing(ring), windows)._replace(probabilities=probabilities)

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
    """Whether it is one of our two."""
    return Prioritized in type(sampler).__mro__


def has_own_priorities(sampler: Sampler) -> bool:
    """Whether it is one of TorchRL's, which keep them in one process."""
    return isinstance(sampler, PrioritizedSampler) and not is_prioritized(sampler)


# TorchRL's two ways of updating priorities, as checked ``Update``s of a store.


def update_from_batch(sampler: Prioritized, store: Store, batch: TensorDictBase, key: Key) -> None:
    """Takes new priorities from a sampled batch, for a locked store."""
    if not isinstance(batch, TensorDictBase):
        raise TypeError(f"Expected a sampled TensorDict, got {type(batch).__name__}.")
    errors, ring = compat.entry_at(batch, as_path(key)), store.ring(sampler.keys)
    if not isinstance(errors, Tensor):
        raise KeyError(
            f"The batch has no {key!r}. TorchRL's losses write it into the batch that they are "
            "given: pass that, not the loss's output. Or set it yourself."
        )
    if batch.ndim == 1 and (skip := skip_path(ring.keys, batch.__contains__)):
        # A skipped step has no error. Left as it is, its first priority would get it drawn often.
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
    """Sets the priorities at storage coordinates, for a locked store."""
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
    refuse = partial(_refuse_strays, ring.table.rows, ring.lanes)
    if not runs_ahead(ring.device):
        found = places.numpy()
        refuse(torch.from_numpy((found < 0) | (found >= (ring.table.rows, ring.lanes))))
    if errors.numel() and ring.size and _takes_updates(sampler):
        strays = _update(sampler, store, ring, places, sampler._learning(index), errors)
        if strays is not None:
            check_values(strays, refuse)


def _refuse_strays(rows: int, lanes: int, strays: Tensor) -> None:
    if strays.numpy().any():
        raise IndexError(f"The index leaves the storage: {rows} rows of {lanes} lanes.")


def _update(
    sampler: Prioritized,
    store: Store,
    ring: Ring,
    steps: Tensor,
    wanted: Tensor | None,
    errors: Tensor,
) -> Tensor | None:
    before_call(ring.device, "An update of priorities")
    errors = moved(errors.detach(), ring.device).float().reshape(steps.shape[0], -1).contiguous()
    errors = own_copy(errors) if compat.is_zero_tensor(errors) else errors
    update = Update(steps, wanted, errors, max(sampler.eps, LEAST_PRIORITY))
    return store.prioritize(ring, sampler._slicing(ring), update)


def _takes_updates(sampler: Prioritized) -> bool:
    if sampler.by is not None:
        warnings.warn(
            f"The sampler draws by {sampler.by!r}, so it ignores priority updates.", stacklevel=1
        )
    return sampler.by is None
