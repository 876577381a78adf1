"""Observations and actions of all lanes: arrays or tensors, in dicts and tuples of any depth."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.kernels import with_rank
from torchrl_traj.schema import moved

Batch = Any
_ARRAYS = (np.ndarray, Tensor)


def _parts(value: Batch) -> dict[str, Batch] | None:
    if isinstance(value, _ARRAYS):
        return None
    if isinstance(value, tuple):
        return {str(position): part for position, part in enumerate(value)}
    if isinstance(value, (Mapping, TensorDictBase)):
        return {str(key): part for key, part in value.items()}
    return None


def mapped(function: Callable[..., Batch], value: Batch, *others: Batch) -> Batch:
    """``function`` of each array, and of its like in the ``others``, as nested dicts."""
    if (parts := _parts(value)) is None:
        return function(value, *others)
    rest = [_parts(other) or {} for other in others]
    return {
        name: mapped(function, x, *[other[name] for other in rest]) for name, x in parts.items()
    }


def arrays_in(value: Batch) -> list[Batch]:
    parts = _parts(value)
    return [value] if parts is None else [x for part in parts.values() for x in arrays_in(part)]


def copied(value: Batch) -> Batch:
    """A batch that the environment cannot overwrite."""
    return mapped(lambda x: x.detach().clone() if isinstance(x, Tensor) else np.array(x), value)


def on_host(value: Batch) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)


def for_env(actions: Batch, device: torch.device | None) -> Batch:
    """Actions as tensors on ``device`` or, without one, as arrays."""
    if isinstance(actions, tuple):
        return tuple(for_env(part, device) for part in actions)
    if isinstance(actions, Mapping) and not isinstance(actions, TensorDictBase):
        return {key: for_env(part, device) for key, part in actions.items()}
    if isinstance(actions, TensorDictBase):
        return for_env(dict(actions.items()), device)
    return on_host(actions) if device is None else moved(torch.as_tensor(actions).detach(), device)


def changed(old: Batch, new: Batch) -> np.ndarray:
    """Which lanes differ."""

    def differing(a: Batch, b: Batch) -> np.ndarray:
        a, b = on_host(a), on_host(b)
        return ((a != b) & (a == a)).reshape(len(a), -1).any(1)

    return np.any(arrays_in(mapped(differing, old, new)), 0)


def chosen(lanes: Tensor | np.ndarray, new: Batch, old: Batch) -> Batch:
    """``new`` in the lanes of a mask, and ``old`` elsewhere. It never waits for a card."""

    def choose(b: Batch, a: Batch) -> Batch:
        if isinstance(b, Tensor):
            mask, a = [moved(torch.as_tensor(x), b.device) for x in (lanes, a)]
            return a.to(b.dtype).where(with_rank(mask, b.ndim), b)
        result = b.copy()
        result[on_host(lanes)] = on_host(a)[on_host(lanes)]
        return result

    return mapped(choose, old, new)


def with_lanes(batch: Batch, lanes: Batch, values: Batch) -> Batch:
    """Writes ``values`` into ``batch[lanes]``, in place."""

    def put(x: Batch, value: Batch) -> Batch:
        x[lanes] = torch.as_tensor(value).to(x) if isinstance(x, Tensor) else on_host(value)
        return x

    return mapped(put, batch, values)
