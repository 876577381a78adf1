"""Finding the time dim of a TensorDict."""

from __future__ import annotations

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj import compat


def time_dim_of(data: TensorDictBase, given: int | None = None) -> int | None:
    """``given``, else the dim named "time", else the last of two or more; None if unknown."""
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"Expected a TensorDict, got {type(data).__name__}.")
    if given is not None:
        if not -data.ndim <= given < data.ndim:
            raise ValueError(f"time_dim={given} is no batch dim of data shaped {list(data.shape)}.")
        return given % data.ndim
    names = compat.dim_names(data)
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
