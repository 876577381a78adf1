"""Converts observations and actions between an environment's form and TorchRL's keys.

A *lane* is one environment of the vector environment. The environment's form is a ``Batch``.
TorchRL's form is a flat dictionary from key paths to tensors, called *entries*, with the keys that
TorchRL's ``GymWrapper`` would use.
"""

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

# The observations or actions of all lanes: arrays or tensors, in dicts and tuples of any depth.
Batch = Any
_ARRAYS = (np.ndarray, Tensor)


def _parts(value: Batch) -> dict[str, Batch] | None:
    """Returns the members of a dict or tuple by name, or None if ``value`` is neither."""
    if isinstance(value, _ARRAYS):
        return None
    if isinstance(value, tuple):
        return {str(position): part for position, part in enumerate(value)}
    if isinstance(value, (Mapping, TensorDictBase)):
        return {str(key): part for key, part in value.items()}
    return None


def mapped(function: Callable[..., Batch], value: Batch, *others: Batch) -> Batch:
    """Applies ``function`` to each array in ``value`` and the matching arrays in ``others``.

    The result is nested like ``value``, except that tuples become dicts with keys "0", "1", ...
    """
    if (parts := _parts(value)) is None:
        return function(value, *others)
    rest = [_parts(other) or {} for other in others]
    return {
        name: mapped(function, x, *[other[name] for other in rest]) for name, x in parts.items()
    }


def arrays_in(value: Batch) -> list[Batch]:
    """Returns all arrays and tensors in a nested batch, as a flat list."""
    parts = _parts(value)
    return [value] if parts is None else [x for part in parts.values() for x in arrays_in(part)]


def tensor_device(value: Batch) -> torch.device | None:
    """Returns the device of the first tensor in a batch, or None if it has no tensors."""
    return next((x.device for x in arrays_in(value) if isinstance(x, Tensor)), None)


def copied(value: Batch) -> Batch:
    """Returns a copy of a batch, which the environment cannot overwrite."""
    if type(value) is np.ndarray:
        return value.copy()
    return mapped(lambda x: x.detach().clone() if isinstance(x, Tensor) else np.array(x), value)


def on_host(value: Batch) -> np.ndarray:
    """Returns ``value`` as a NumPy array. For a GPU tensor, this waits for the device."""
    return value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)


def for_env(actions: Batch, device: torch.device | None) -> Batch:
    """Returns the actions as tensors on ``device``, or as NumPy arrays if that is None."""
    if isinstance(actions, tuple):
        return tuple(for_env(part, device) for part in actions)
    if not isinstance(actions, _ARRAYS) and isinstance(actions, (Mapping, TensorDictBase)):
        return {key: for_env(part, device) for key, part in actions.items()}
    return on_host(actions) if device is None else moved(torch.as_tensor(actions).detach(), device)


def changed(old: Batch, new: Batch) -> np.ndarray:
    """Returns a mask of the lanes in which two batches differ. NaNs in ``old`` are ignored."""

    def differing(a: Batch, b: Batch) -> np.ndarray:
        a, b = on_host(a), on_host(b)
        return ((a != b) & (a == a)).reshape(len(a), -1).any(1)

    return np.any(arrays_in(mapped(differing, old, new)), 0)


def chosen(lanes: Tensor | np.ndarray, new: Batch, old: Batch) -> Batch:
    """Returns ``new`` where the mask ``lanes`` is True, and ``old`` elsewhere.

    If ``old`` holds tensors, this never waits for a GPU.
    """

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


OBSERVATION, ACTION, ACTION_MASK = ("observation",), ("action",), ("action_mask",)


def check_space(space: spaces.Space, role: str) -> None:
    """Raises if the values of a space vary in shape. ``role`` is "observation" or "action"."""
    if isinstance(space, (spaces.Sequence, spaces.Graph, spaces.OneOf)):
        raise TypeError(
            f"The {role} space has a {type(space).__name__}, whose values vary in shape, but all "
            "steps of a rollout must have the same shape. Pad the values to a fixed shape in an "
            "environment wrapper."
        )
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            check_space(part, role)


def is_stack(space: spaces.Space) -> bool:
    """Returns whether ``space`` is a Tuple whose parts are stacked into one tensor.

    That is so if all parts have the same type, shape and dtype.
    """
    if not isinstance(space, spaces.Tuple):
        return False
    kinds = {(type(part), part.shape, part.dtype) for part in space}
    return len(kinds) == 1 and space[0].shape is not None


def _entries(value: Batch, space: spaces.Space | None, path: Path) -> Leaves:
    """Flattens a batch into tensors, under keys that begin with ``path``."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OSU":
            raise TypeError(
                f"{show(path[: len(path) - (not value.ndim)])} holds text or objects, but a "
                "rollout can hold only numbers. Drop it with Gymnasium's FilterObservation, or "
                "encode it as numbers in an environment wrapper."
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
    """Returns an observation's entries. They share its memory, except for stacked Tuples.

    The members of a dictionary go to the root, and its "state" is renamed to "observation" if that
    name is free. Any other observation goes under "observation".
    """
    if not isinstance(observation, dict) or isinstance(space, spaces.Tuple):
        return _entries(observation, space, OBSERVATION)
    leaves = _entries(observation, space, ())
    if "state" in observation and "observation" not in observation:
        return {OBSERVATION + p[1:] if p[0] == "state" else p: x for p, x in leaves.items()}
    return leaves


class Actions:
    """Converts a policy's actions to the environment's form, and draws random actions.

    ``zeros`` holds a ``[lanes, ...]`` tensor of zeros for each entry of an action, and so gives the
    keys, shapes and dtypes that the environment expects.
    """

    def __init__(self, space: spaces.Space, single_space: spaces.Space, lanes: int) -> None:
        self._space, self._single, self._lanes = space, single_space, lanes
        self._root = () if isinstance(single_space, spaces.Dict) else ACTION
        self._spaces = dict(_spaces_of(single_space, self._root))
        self.zeros = {path: _zeros(space, lanes) for path, space in self._spaces.items()}
        # Our discrete actions count from 0, but a space may have another ``start``.
        starts = {path: _start(space) for path, space in self._spaces.items()}
        self._starts = {path: start for path, start in starts.items() if start.any()}

    def seed(self, seed: int) -> None:
        self._space.seed(seed)

    def random(self, mask: Tensor | None) -> Leaves:
        """Draws random actions from the space, or uniformly from those that ``mask`` allows."""
        if mask is None:
            drawn = _entries(self._space.sample(), self._single, self._root)
            return drawn | {path: drawn[path] - start for path, start in self._starts.items()}
        (path, like), *others = self.zeros.items()
        if others or like.is_floating_point():
            raise ValueError(
                "Random actions can follow an action_mask only if the action is one discrete "
                f"tensor, but the action space is {self._single}. Use a policy, or remove the "
                "action_mask."
            )
        if mask.shape[:-1] != like.shape:
            raise ValueError(
                f"Random actions cannot follow an action_mask of shape {list(mask.shape[1:])} in "
                f"the action space {self._single}. Give the mask the shape of the action, plus a "
                "last dim with one flag for each choice."
            )
        scores = np.where(on_host(mask), self._space.np_random.random(tuple(mask.shape)), -1)
        return {path: torch.from_numpy(scores.argmax(-1)).to(like.dtype)}

    def log_probs(self, drawn: Leaves, written: Leaves, mask: Tensor | None) -> Leaves:
        """Returns the log-probabilities of random actions, with the policy's keys and shapes.

        Args:
            drawn: the actions that ``random`` returned.
            written: the policy's outputs. Each key that ends in "log_prob" gets a result.
            mask: the action mask that was given to ``random``, if any.
        """
        per_element = {
            path: _log_densities(space, drawn[path].double())
            if mask is None
            else -mask.count_nonzero(-1).clamp(min=1).double().log()
            for path, space in self._spaces.items()
        }
        results = {}
        for key, like in written.items():
            if not key[-1].endswith("log_prob"):
                continue
            own = per_element.get((*key[:-1], key[-1].removesuffix("_log_prob")))
            heads = list(per_element.values()) if own is None else [own]
            if len(heads) == 1 and heads[0].numel() == like.numel():
                results[key] = heads[0].view(like.shape).to(like)
            else:  # The policy has one joint log-probability, either per agent or per lane.
                sums = [x.reshape(like.numel(), -1).sum(1) for x in heads]
                results[key] = torch.stack(sums).sum(0).view(like.shape).to(like)
        return results

    def for_env(self, entries: Leaves, space: Any = None, path: Path | None = None) -> Batch:
        """Returns the action among a policy's ``entries``, in the environment's form.

        It raises if the action has the wrong keys, shapes or kind of dtype. ``space`` and ``path``
        are only for the recursion into Dict and Tuple spaces.
        """
        space, path = (self._single, self._root) if path is None else (space, path)
        if path not in self.zeros:
            if isinstance(space, spaces.Dict):
                return {
                    name: self.for_env(entries, part, (*path, name)) for name, part in space.items()
                }
            return tuple(self.for_env(entries, x, (*path, str(at))) for at, x in enumerate(space))
        if path not in entries:
            raise KeyError(
                f"The policy wrote no {show(path)}, which the environment needs as its action. "
                f"After the policy ran, the step had {', '.join(map(show, entries))}. Change the "
                "policy's out_keys."
            )
        action, like = entries[path], self.zeros[path]
        if action.is_floating_point() and isinstance(space, spaces.MultiBinary):
            check_values((action != 0) & (action != 1), partial(_refuse_fractions, path))
            action = action.to(like.dtype)  # A Bernoulli distribution returns floats.
        would_round = action.is_floating_point() and not like.is_floating_point()
        if action.shape != like.shape or would_round:
            raise ValueError(
                f"The policy's {show(path)} is {action.dtype} {list(action.shape)}, but the "
                f"environment takes {like.dtype} {list(like.shape)}. Change the policy's output to "
                "match. A discrete action must be an index, not one-hot."
            )
        action = action.clone()  # The environment may clip it in place.
        if path in self._starts:
            action = action + moved(self._starts[path], action.device)
        return action.unbind(1) if is_stack(space) else action


def _refuse_fractions(path: Path, not_binary: Tensor) -> None:
    if not_binary.numpy().any():
        raise ValueError(
            f"The policy's {show(path)} must be 0 or 1 in a MultiBinary space, but it has other "
            "values. Sample or round the action in the policy."
        )


def _zeros(space: Any, lanes: int) -> Tensor:
    if isinstance(space, spaces.Tuple):
        return torch.stack([_zeros(part, lanes) for part in space], 1)
    return torch.from_numpy(np.zeros((lanes, *space.shape), space.dtype))


def _start(space: Any) -> Tensor:
    """Returns the value from which a discrete space counts, or 0 for other spaces."""
    if isinstance(space, spaces.Tuple):
        return torch.stack([_start(part) for part in space])
    return torch.tensor(getattr(space, "start", 0))


def _spaces_of(space: Any, path: Path) -> list[tuple[Path, Any]]:
    """Returns the key and the space of each tensor of an action."""
    if is_stack(space) or not isinstance(space, (spaces.Dict, spaces.Tuple)):
        return [(path, space)]
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return [found for name, part in parts for found in _spaces_of(part, (*path, str(name)))]


def _log_densities(space: Any, x: Tensor) -> Tensor:
    """Returns the log-density of each element of ``[lanes, ...]`` actions from ``space.sample``.

    Gymnasium samples an element of a Box uniformly if it has two finite bounds, from a shifted
    exponential distribution if it has one, and from a standard normal distribution if it has none.
    """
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
