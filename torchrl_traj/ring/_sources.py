"""Rings over the two things that hold steps: a TorchRL storage, and a rollout."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._columns import Columns, Groups, Leaves, home_device, take_apart
from torchrl_traj.ring._keys import DEFAULT_KEYS, Keys, overlaid
from torchrl_traj.ring._ring import Ring


def empty_ring(keys: Keys) -> Ring:
    return Ring(Columns({}, {}), keys, torch.device("cpu"), rows=1, lanes=1, oldest=0, length=0)


def owner_of(storage: Any) -> Any:
    """The ``TrajectoryBuffer`` that writes ``storage``, if one does."""
    return next((e for e in _torchrl.attached(storage) if hasattr(e, "_current_ring")), None)


def storage_ring(storage: Any, keys: Keys | None = None) -> Ring:
    """What a storage holds now, whoever wrote it."""
    owner = owner_of(storage)
    if owner is None:
        return stock_ring(storage, keys or DEFAULT_KEYS)
    ring = owner._current_ring()
    return ring if keys is None else dataclasses.replace(ring, keys=overlaid(ring.keys, keys))


def stock_ring(storage: Any, keys: Keys) -> Ring:
    """What a storage holds, by TorchRL's own cursors."""
    contents = _torchrl.contents(storage)
    if contents is None:
        return empty_ring(keys)
    leaves, groups, _ = take_apart(contents)
    if storage.ndim == 1:
        leaves = {path: leaf.unsqueeze(1) for path, leaf in leaves.items()}
    rows, lanes = (*contents.shape, 1)[:2]
    length = min(-(-len(storage) // lanes), rows)
    head, written = _torchrl.write_head(storage, rows)
    oldest = head if length == rows else 0
    return Ring(
        Columns(leaves, groups), keys, _device(leaves), rows, lanes, oldest, length, written
    )


def time_dim_of(data: TensorDictBase, given: int | None = None) -> int | None:
    """``given``, else the dim named "time", else the last of two or more; None if unknown."""
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"Expected a TensorDict, got {type(data).__name__}.")
    if given is not None:
        if not -data.ndim <= given < data.ndim:
            raise ValueError(f"time_dim={given} is no batch dim of data shaped {list(data.shape)}.")
        return given % data.ndim
    names = data.names
    if "time" in names:
        return names.index("time")
    return data.ndim - 1 if data.ndim > 1 else None


def require_time_dim(data: TensorDictBase, who: str, given: int | None = None) -> int:
    dim = time_dim_of(data, given)
    if dim is None:
        raise ValueError(
            f"{who} runs along time, but this batch of shape {list(data.shape)} has no dim named "
            '"time" and may be shuffled. For a buffer, use refresh(buffer, transform=...), or '
            'sample slices. If the steps are in order, call data.refine_names("time") or, for a '
            "transform, pass time_dim=0."
        )
    return dim


def time_major(tensor: Tensor, batch: torch.Size, time_dim: int) -> Tensor:
    """``[*batch, ...]`` as ``[T, lanes, ...]``."""
    tensor = tensor.movedim(time_dim, 0) if time_dim else tensor
    if len(batch) == 2:
        return tensor
    lanes = math.prod(batch[:time_dim] + batch[time_dim + 1 :])
    return tensor.reshape(batch[time_dim], lanes, *tensor.shape[len(batch) :])


def leaves_ring(leaves: Leaves, groups: Groups, keys: Keys) -> Ring:
    """A ring that holds exactly these ``[T, lanes, ...]`` tensors."""
    if not leaves:
        raise ValueError("The data holds no tensors.")
    length, lanes = next(iter(leaves.values())).shape[:2]
    device = home_device(leaves, keys)
    columns = Columns(leaves, groups, device)
    return Ring(columns, keys, device, length, lanes, 0, length, length)


def rollout_ring(data: TensorDictBase, time_dim: int, keys: Keys) -> tuple[Ring, Tensor]:
    """A ring over a rollout, and the step at each of the rollout's positions."""
    leaves, groups, _ = take_apart(data)
    batch = data.batch_size
    ring = leaves_ring({p: time_major(x, batch, time_dim) for p, x in leaves.items()}, groups, keys)
    lanes = batch[:time_dim] + batch[time_dim + 1 :]
    return ring, ring.grid().T.reshape(ring.length, *lanes).movedim(0, time_dim)


def _device(leaves: Leaves) -> torch.device:
    return next((leaf.device for leaf in leaves.values()), torch.device("cpu"))
