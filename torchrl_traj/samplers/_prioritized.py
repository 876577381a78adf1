"""Drawing steps and slices in proportion to their priorities."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torchrl.data import PrioritizedSampler, TensorStorage
from torchrl.data.replay_buffers import Sampler

from torchrl_traj import compat
from torchrl_traj._checks import Checked, finite, unit
from torchrl_traj.kernels import Odds, Slicing, Weighting, runs_ahead
from torchrl_traj.samplers._base import Progress, RingSampler
from torchrl_traj.samplers._slices import TrajectorySliceSampler
from torchrl_traj.samplers._tree import TreeKeeper
from torchrl_traj.samplers._updates import update_at, update_from_batch
from torchrl_traj.schema import Key, Keys, as_path, moved, path_or_none
from torchrl_traj.store import Store, store_of
from torchrl_traj.timeline import Draw, Ring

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
    _tree_keeper: TreeKeeper | None = None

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
        keeper, slicing = self._tree_keeper, self._slicing(ring)
        if keeper is None or not keeper.serves(store, ring, self.eps):
            keeper = self._tree_keeper = TreeKeeper(store, ring, self._by, self.eps)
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

    def _pick(self, store: Store, ring: Ring, count: int) -> tuple[Tensor, Odds]:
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

    def state_dict(self) -> dict[str, Any]:
        """``alpha``, ``beta`` and, for a stock buffer, the priorities and the unscored steps."""
        return super().state_dict() | {"alpha": self.alpha, "beta": self.beta}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state of another kind of sampler starts this one afresh."""
        super().load_state_dict(state_dict)
        self.alpha = state_dict.get("alpha", self.alpha)
        self.beta = state_dict.get("beta", self.beta)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tree_keeper": None}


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

    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw:
        steps, odds = self._pick(store, ring, batch_size)
        return Draw(steps, odds=odds)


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
        return TrajectorySliceSampler._slicing(self, ring)

    def _settings(self) -> dict[str, object]:
        return TrajectorySliceSampler._settings(self) | super()._settings() | {"eta": self.eta}

    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw:
        self._check_batch_size(batch_size)
        windows, odds = self._pick(store, ring, batch_size // self.slice_len)
        return ring.slices(self._slicing(ring), windows)._replace(odds=odds)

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
