"""Observations and actions: as environments have them, and under TorchRL's keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.kernels.backends import check_values
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import Path, show
from torchrl_traj.tensors import Leaves, moved

# Observations and actions of all lanes: arrays or tensors, in dicts and tuples of any depth.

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


def tensor_device(value: Batch) -> torch.device | None:
    """Where its tensors are, if it has any."""
    return next((x.device for x in arrays_in(value) if isinstance(x, Tensor)), None)


def copied(value: Batch) -> Batch:
    """A batch that the environment cannot overwrite."""
    if type(value) is np.ndarray:
        return value.copy()
    return mapped(lambda x: x.detach().clone() if isinstance(x, Tensor) else np.array(x), value)


def on_host(value: Batch) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)


def for_env(actions: Batch, device: torch.device | None) -> Batch:
    """Actions as tensors on ``device`` or, without one, as arrays."""
    if isinstance(actions, tuple):
        return tuple(for_env(part, device) for part in actions)
    if not isinstance(actions, _ARRAYS) and isinstance(actions, (Mapping, TensorDictBase)):
        return {key: for_env(part, device) for key, part in actions.items()}
    return on_host(actions) if device is None else moved(torch.as_tensor(actions).detach(), device)


def changed(old: Batch, new: Batch) -> np.ndarray:
    """Which lanes differ."""

    def differing(a: Batch, b: Batch) -> np.ndarray:
        a, b = on_host(a), on_host(b)
        return ((a != b) & (a == a)).reshape(len(a), -1).any(1)

    return np.any(arrays_in(mapped(differing, old, new)), 0)


def chosen(lanes: Tensor | np.ndarray, new: Batch, old: Batch) -> Batch:
    """``new`` in the lanes of a mask, and ``old`` elsewhere. It never waits for a GPU."""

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


# Observations and actions under the keys that TorchRL's GymWrapper gives them.

OBSERVATION, ACTION, ACTION_MASK = ("observation",), ("action",), ("action_mask",)


def check_space(space: spaces.Space, role: str) -> None:
    """Refuses a space whose values have no one shape."""
    if isinstance(space, (spaces.Sequence, spaces.Graph, spaces.OneOf)):
        raise TypeError(
            f"The {role} space has a {type(space).__name__}, whose values vary in shape, but every "
            "step of a rollout has the same. Pad them to one shape in a wrapper."
        )
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            check_space(part, role)


def is_stack(space: spaces.Space) -> bool:
    """Whether it is a tuple of like parts, which become one tensor."""
    if not isinstance(space, spaces.Tuple):
        return False
    kinds = {(type(part), part.shape, part.dtype) for part in space}
    return len(kinds) == 1 and space[0].shape is not None


def _entries(value: Batch, space: spaces.Space | None, path: Path) -> Leaves:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OSU":
            raise TypeError(
                f"{show(path[: len(path) - (not value.ndim)])} holds text or objects, and rollouts "
                "hold numbers. Drop it with FilterObservation, or encode it in a wrapper."
            )
        return {path: torch.from_numpy(value)}
    if isinstance(value, Tensor):
        return {path: value}
    parts = {
        str(name): x
        for name, x in (enumerate(value) if isinstance(value, tuple) else value.items())
    }
    if space is not None and is_stack(space):
        return {path: torch.stack(list(map(torch.as_tensor, parts.values())), 1)}
    leaves: Leaves = {}
    for name, x in parts.items():
        inner = space.get(name) if isinstance(space, spaces.Dict) else None
        leaves |= _entries(x, inner, (*path, name))
    return leaves


def observation_entries(observation: Batch, space: spaces.Space) -> Leaves:
    """They share the memory of ``observation``. A dictionary's entries lie at the root."""
    if not isinstance(observation, dict) or isinstance(space, spaces.Tuple):
        return _entries(observation, space, OBSERVATION)
    leaves = _entries(observation, space, ())
    if "state" in observation and "observation" not in observation:
        return {OBSERVATION + p[1:] if p[0] == "state" else p: x for p, x in leaves.items()}
    return leaves


class Actions:
    """The entries of an action, and the way between them and the environment's form."""

    def __init__(self, space: spaces.Space, single_space: spaces.Space, lanes: int) -> None:
        self._space, self._single, self._lanes = space, single_space, lanes
        self._root = () if isinstance(single_space, spaces.Dict) else ACTION
        self._spaces = dict(_spaces_of(single_space, self._root))
        self.zeros = {path: _zeros(space, lanes) for path, space in self._spaces.items()}
        # A discrete action is an index from 0, which the environment may count from elsewhere.
        starts = {path: _start(space) for path, space in self._spaces.items()}
        self._starts = {path: start for path, start in starts.items() if start.any()}

    def seed(self, seed: int) -> None:
        self._space.seed(seed)

    def random(self, mask: Tensor | None) -> Leaves:
        """Uniform actions, among those that any ``mask`` allows."""
        if mask is None:
            drawn = _entries(self._space.sample(), self._single, self._root)
            return drawn | {path: drawn[path] - start for path, start in self._starts.items()}
        (path, like), *others = self.zeros.items()
        if others or like.is_floating_point() or mask.shape[:-1] != like.shape:
            raise ValueError(
                f"Random actions cannot keep to an action_mask of shape {list(mask.shape[1:])} in "
                f"{self._single}. It needs one flag for each choice of a discrete action."
            )
        luck = np.where(on_host(mask), self._space.np_random.random(tuple(mask.shape)), -1)
        return {path: torch.from_numpy(luck.argmax(-1)).to(like.dtype)}

    def log_probs(self, drawn: Leaves, written: Leaves, mask: Tensor | None) -> Leaves:
        """Those of ``random``'s actions, under the keys and in the shapes that a policy has."""
        by_number = {
            path: _log_densities(space, drawn[path].double())
            if mask is None
            else -mask.count_nonzero(-1).clamp(min=1).double().log()
            for path, space in self._spaces.items()
        }
        results = {}
        for key, like in written.items():
            if not key[-1].endswith("log_prob"):
                continue
            own = by_number.get((*key[:-1], key[-1].removesuffix("_log_prob")))
            heads = list(by_number.values()) if own is None else [own]
            if len(heads) == 1 and heads[0].numel() == like.numel():
                results[key] = heads[0].view(like.shape).to(like)
            else:  # One number stands for several: for those of each agent, or for all.
                sums = [x.reshape(like.numel(), -1).sum(1) for x in heads]
                results[key] = torch.stack(sums).sum(0).view(like.shape).to(like)
        return results

    def for_env(self, entries: Leaves, space: Any = None, path: Path | None = None) -> Batch:
        """The action among a policy's ``entries``. Raises if it has the wrong keys or shapes."""
        space, path = (self._single, self._root) if path is None else (space, path)
        if path not in self.zeros:
            if isinstance(space, spaces.Dict):
                return {
                    name: self.for_env(entries, part, (*path, name)) for name, part in space.items()
                }
            return tuple(self.for_env(entries, x, (*path, str(at))) for at, x in enumerate(space))
        if path not in entries:
            raise KeyError(
                f"The policy wrote no {show(path)}. After it, the step has "
                f"{', '.join(map(show, entries))}. Change its out_keys."
            )
        action, like = entries[path], self.zeros[path]
        if action.is_floating_point() and isinstance(space, spaces.MultiBinary):
            check_values((action != 0) & (action != 1), partial(_refuse_fractions, path))
            action = action.to(like.dtype)  # Bernoulli draws floats.
        rounds = action.is_floating_point() and not like.is_floating_point()
        if action.shape != like.shape or rounds:
            raise ValueError(
                f"The policy's {show(path)} is {action.dtype} {list(action.shape)}, but the "
                f"environment takes {like.dtype} {list(like.shape)}. A discrete action is an "
                "index, not one-hot."
            )
        action = action.clone()  # The environment may clip it in place.
        if path in self._starts:
            action = action + moved(self._starts[path], action.device)
        return action.unbind(1) if is_stack(space) else action


def _refuse_fractions(path: Path, odd: Tensor) -> None:
    if odd.numpy().any():
        raise ValueError(f"The policy's {show(path)} must be 0 or 1 in a MultiBinary space.")


def _zeros(space: Any, lanes: int) -> Tensor:
    if isinstance(space, spaces.Tuple):
        return torch.stack([_zeros(part, lanes) for part in space], 1)
    return torch.from_numpy(np.zeros((lanes, *space.shape), space.dtype))


def _start(space: Any) -> Tensor:
    if isinstance(space, spaces.Tuple):
        return torch.stack([_start(part) for part in space])
    return torch.tensor(getattr(space, "start", 0))


def _spaces_of(space: Any, path: Path) -> list[tuple[Path, Any]]:
    """The space of each tensor of an action."""
    if is_stack(space) or not isinstance(space, (spaces.Dict, spaces.Tuple)):
        return [(path, space)]
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return [found for name, part in parts for found in _spaces_of(part, (*path, str(name)))]


def _log_densities(space: Any, x: Tensor) -> Tensor:
    """Of each number of ``[lanes, ...]`` actions, under the law by which Gymnasium samples."""
    if isinstance(space, spaces.Tuple):
        return torch.stack([_log_densities(*pair) for pair in zip(space, x.unbind(1))], 1)
    if not isinstance(space, spaces.Box):
        choices = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        count = torch.as_tensor(space.n if choices is None else choices, dtype=torch.float64)
        return (-count.log()).expand(x.shape).contiguous()
    low, high = [torch.tensor(bound, dtype=torch.float64) for bound in (space.low, space.high)]
    uniform = -(high - low + int(np.issubdtype(space.dtype, np.integer))).log()
    exponential = (low - x).where(low.isfinite(), x - high)
    normal = -0.5 * (x.square() + math.log(2 * math.pi))
    unbounded = exponential.where(low.isfinite() | high.isfinite(), normal)
    return uniform.where(low.isfinite() & high.isfinite(), unbounded)
