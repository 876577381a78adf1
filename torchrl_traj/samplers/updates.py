"""What samplers are told: of new priorities, in TorchRL's two ways, and of new steps."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data.replay_buffers import Sampler

from torchrl_traj import compat
from torchrl_traj.kernels.backends import before_call, check_values, runs_ahead
from torchrl_traj.kernels.operands import LEAST_PRIORITY, Slicing, Update
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import Key, Keys, as_path
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import mask_within_steps
from torchrl_traj.samplers.base import is_ours
from torchrl_traj.store.base import Store
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.values import head_of
from torchrl_traj.tensors import moved, own_copy


class Updated(Protocol):
    """What an update asks of its sampler."""

    keys: Keys | None
    eps: float

    @property
    def by(self) -> Key | None: ...

    def _slicing(self, ring: Ring) -> Slicing: ...

    def _learning(self, index: Tensor) -> Tensor | None: ...


def update_from_batch(sampler: Updated, store: Store, batch: TensorDictBase, key: Key) -> None:
    """Takes new priorities from a sampled batch, for a locked store."""
    if not isinstance(batch, TensorDictBase):
        raise TypeError(f"Expected a sampled TensorDict, got {type(batch).__name__}.")
    errors, ring = compat.entry_at(batch, as_path(key)), store.ring(sampler.keys)
    if not isinstance(errors, Tensor):
        raise KeyError(
            f"The batch has no {key!r}. TorchRL's losses write it into the batch that they are "
            "given: pass that, not the loss's output. Or set it yourself."
        )
    mask = compat.entry_at(batch, ring.table.mask_path)
    if mask is not None and (mask := mask_within_steps(mask, errors, batch.ndim)) is not None:
        errors = errors.where(with_rank(moved(mask, errors.device).bool(), errors.ndim), 0)
    if errors.numel() and ring.size and _takes_updates(sampler):
        _update(sampler, store, ring, *ring.named_by(batch, "update_tensordict_priority"), errors)


def update_at(sampler: Updated, store: Store, index: object, errors: Tensor | float) -> None:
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
    sampler: Updated,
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


def _takes_updates(sampler: Updated) -> bool:
    if sampler.by is not None:
        warnings.warn(
            f"The sampler draws by {sampler.by!r}, so it ignores priority updates.", stacklevel=1
        )
    return sampler.by is None


def announce(sampler: Sampler, store: OwnStore, index: Tensor) -> None:
    """Tells TorchRL's samplers of new steps at ``[n, 2]`` coordinates, as its writer would."""
    sampler.mark_update(index, storage=store.storage)
    for reader in compat.attached(store.storage):
        if reader is not store:
            reader.mark_update(index)
    sampler.extend(index)


def restart(sampler: Sampler, store: OwnStore) -> None:
    """Makes a sampler treat all that is held as newly written."""
    compat.reset_sampler(sampler)
    now, columns = store.now, store.columns  # ``ring()`` may not be called during a change.
    if columns and now.first < now.written and not is_ours(sampler):
        ring = Ring(columns.table, head_of(now, columns.table))
        announce(sampler, store, ring.index(ring.grid().view(-1)))
