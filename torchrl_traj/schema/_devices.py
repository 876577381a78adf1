"""Settling devices, where data comes in."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from torchrl_traj.schema._keys import Keys, Path, path_of


def home_device(leaves: Mapping[Path, Tensor], keys: Keys) -> torch.device:
    """Where results for a rollout go: where its reward is or, without one, its first tensor."""
    reward = path_of(keys, "reward")
    candidates = [leaves.get(("next", *reward)), leaves.get(reward), *leaves.values()]
    return next((x.device for x in candidates if x is not None), torch.device("cpu"))


def moved(x: Tensor, device: torch.device) -> Tensor:
    """``x`` on ``device``. The host does not wait for a copy to a card from ordinary memory."""
    if x.device == device:
        return x
    # Pinned memory is read after the call has returned, by when the caller may have reused it.
    return x.to(device, non_blocking=x.is_cpu and device.type == "cuda" and not x.is_pinned())


def index_on(index: object, device: torch.device) -> object:
    """An index into a tensor, with any tensors in it on ``device``."""
    if isinstance(index, tuple):
        return tuple(index_on(part, device) for part in index)
    return moved(index, device) if isinstance(index, Tensor) else index


def own_copy(x: Tensor) -> Tensor:
    """A contiguous copy. Unlike ``clone``, it gives memory to autograd's zeros, which have none."""
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
