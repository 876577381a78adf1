"""Reads entries of an environment's ``info`` as tensors with one row for each lane.

A *lane* is one environment of the vector environment. A *stand-in* is the user's default value for
an entry. It is used where a lane's ``info`` lacks the entry, and it sets the entry's dtype and
shape. A *group* is a nested dictionary within ``info``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.gym.spaces import ACTION_MASK, Batch
from torchrl_traj.kernels.backends import check_values
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import Key, Path, as_path, show
from torchrl_traj.tensors import Leaves, moved

InfoKeys = Iterable[Key] | Mapping[Key, object]
StandIns = dict[Path, Tensor | None]  # The value is None for an entry that has no stand-in.
_GROUPS = (Mapping, TensorDictBase)


class Given(NamedTuple):
    """One entry of an ``info``, as the environment gave it."""

    values: Tensor
    lanes: Tensor | None  # A mask of the lanes that have the entry, or None if all have it.


def stand_ins_of(info_keys: InfoKeys) -> StandIns:
    """Converts the user's ``info_keys`` to a dictionary from each key path to its stand-in."""
    if not isinstance(info_keys, Mapping):
        names = [info_keys] if isinstance(info_keys, str) else info_keys
        return dict.fromkeys(map(as_path, names))
    return {
        as_path(key): None if value is None else _numbers(as_path(key), value)
        for key, value in info_keys.items()
    }


class InfoEntries:
    """Reads the same entries from the ``info`` of every step.

    A key that names a group selects all entries within it. With ``only_at_ends``, the entries are
    read, and required, only in lanes whose episode has just ended.
    """

    def __init__(
        self, stand_ins: StandIns, lanes: int, device: torch.device, only_at_ends: bool = False
    ) -> None:
        self._lanes, self._device, self._only_at_ends = lanes, device, only_at_ends
        self._unseen = [path for path, value in stand_ins.items() if value is None]
        self._stand_ins = {
            path: moved(value, device).expand(lanes, *value.shape)
            for path, value in stand_ins.items()
            if value is not None
        }
        # Zeros for each entry without a stand-in, in the shape and dtype in which it first came.
        self._zeros: Leaves = {}

    @property
    def paths(self) -> list[Path]:
        return list(self._zeros | self._stand_ins)

    def of_step(
        self, info: Batch, done: Tensor, real: Tensor, comes_of_reset: Callable[[str], bool]
    ) -> Leaves:
        """Returns the entries that describe a step, with zeros in the lanes that are padding.

        A lane that was reset within this step reports the values of the episode that ended.

        Args:
            info: the step's ``info``.
            done: a mask of the lanes whose episode ended.
            real: a mask that is False where the step only reset its lane.
            comes_of_reset: takes the name of an entry outside "final_info", and returns whether it
                belongs to the next episode in the lanes that were reset.
        """
        if self._only_at_ends and not done.any():
            return {}
        self._find_unseen(info)
        sources = {}
        for path in self.paths:
            own = self._given(info, path, ~done if comes_of_reset(path[0]) else None)
            sources[path] = [own, self._given(info, ("final_info", *path), done)]
        return self._read(sources, done if self._only_at_ends else real)

    def of_state(self, info: Batch, wanted: Tensor) -> Leaves:
        """Returns the entries that describe the observation which came with ``info``.

        Lanes outside the mask ``wanted`` get zeros.
        """
        self._find_unseen(info)
        return self._read({path: [self._given(info, path)] for path in self.paths}, wanted)

    def _find_unseen(self, info: Batch) -> None:
        """At the first read, finds the shape and dtype of each entry that has no stand-in."""
        for path in self._unseen:
            found = self._under(info, ("final_info", *path))
            found = {p[1:]: x for p, x in found.items()} | self._under(info, path)
            if not found:
                raise _missing_entry_error(path)
            self._zeros |= {p: torch.zeros_like(x.values) for p, x in found.items()}
        self._unseen = []

    def _under(self, info: Batch, path: Path) -> dict[Path, Given]:
        """Returns the result of ``entries_under``, with single numbers repeated for each lane."""
        found = entries_under(info, path, self._device)
        for inner, (values, lanes) in found.items():
            if values.shape[:1] == (self._lanes,):
                continue
            if values.numel() != 1:
                raise ValueError(
                    f"The info entry {show(inner)} has shape {list(values.shape)}, but it needs a "
                    f"row for each of the {self._lanes} environments, or one number for all of "
                    "them. Leave it out of info_keys, or reshape it in an environment wrapper."
                )
            found[inner] = Given(values.reshape(()).expand(self._lanes), lanes)
        return found

    def _given(self, info: Batch, path: Path, within: Tensor | None = None) -> Given | None:
        """Returns an entry, limited to the lanes of the mask ``within``, or None if absent."""
        given = self._under(info, path).get(path)
        if given is None or within is None:
            return given
        return Given(given.values, within if given.lanes is None else within & given.lanes)

    def _read(self, sources: dict[Path, list[Given | None]], wanted: Tensor) -> Leaves:
        """Merges each entry's ``sources`` into one tensor, with zeros outside ``wanted`` lanes.

        A later source overrides an earlier one. A wanted lane that no source covers gets the
        stand-in, and is an error if there is none.
        """
        leaves = {}
        for path, found in sources.items():
            stand_in = self._stand_ins.get(path)
            result, missing = self._zeros[path] if stand_in is None else stand_in, wanted
            for given in filter(None, found):
                lanes = wanted if given.lanes is None else given.lanes
                values = given.values
                if stand_in is not None:
                    values = _matched_to_stand_in(path, values, stand_in, lanes)
                result = values.where(with_rank(lanes, values.ndim), result)
                missing = missing & ~lanes
            if stand_in is None:
                check_values(missing, partial(_refuse_missing, path))
            result = result.bool() if path == ACTION_MASK else result
            leaves[path] = result.masked_fill(with_rank(~wanted, result.ndim), 0)
        return leaves


def info_entry(info: Batch, *names: str) -> Batch:
    """Returns the first of the named entries that ``info`` has, unconverted, or None.

    If ``info`` is a list with one dictionary per lane, the result is a list too.
    """
    for name in names:
        if isinstance(info, Mapping) and info.get(name) is not None:
            return info[name]
        if isinstance(info, (list, tuple)) and any(name in part for part in info):
            return [part.get(name) for part in info]
    return None


def entries_under(info: Batch, path: Path, device: torch.device) -> dict[Path, Given]:
    """Returns the entry at ``path``, or all entries of the group there.

    The tensors may share memory with the environment's arrays.
    """
    lanes = None
    for name in path:
        info, has = _child(info, name)
        if info is None:
            return {}
        if has is not None:
            has = moved(torch.as_tensor(has), device).bool()
            lanes = has if lanes is None else lanes & has
    if not (names := _names(info)):
        return {path: Given(moved(_by_lane(path, info), device), lanes)}
    found = {}
    for name in names:
        for inner, given in entries_under(info, (name,), device).items():
            both = [x for x in (lanes, given.lanes) if x is not None]
            found[(*path, *inner)] = Given(given.values, both[0] & both[-1] if both else None)
    return found


def _is_list(value: Batch) -> bool:
    """Returns whether ``value`` is a list or object array, with an object or None for each lane."""
    return isinstance(value, (list, tuple)) or getattr(value, "dtype", None) == np.dtype(object)


def _child(group: Batch, name: str) -> tuple[Batch, Batch]:
    """Returns a member of a group, and a mask of the lanes that have it. Either may be None."""
    if isinstance(group, _GROUPS):
        member, has = group.get(name, None), group.get(f"_{name}", None)
    elif _is_list(group):  # Gymnasium's DictInfoToList gives one dictionary per lane.
        member, has = [x.get(name) if isinstance(x, Mapping) else None for x in group], None
    else:
        return None, None
    if _is_list(member):
        has = np.array([x is not None for x in member])
        return member if has.any() else None, has
    return member, has


def _names(value: Batch) -> list[str]:
    """Returns the names of a group's members, or an empty list if ``value`` is not a group.

    Names that begin with an underscore are Gymnasium's masks, and are left out.
    """
    groups = [x for x in (value if _is_list(value) else [value]) if isinstance(x, _GROUPS)]
    names = dict.fromkeys(name for group in groups for name, _ in group.items())
    return [name for name in names if not name.startswith("_")]


def _by_lane(path: Path, values: Batch) -> Tensor:
    """Converts an entry to a tensor. In a list, the lanes that hold None get zeros."""
    if not _is_list(values):
        return _numbers(path, values)
    blank = np.zeros_like(next(x for x in values if x is not None))
    return _numbers(path, np.stack([blank if x is None else x for x in values]))


def _numbers(path: Path, value: Batch) -> Tensor:
    try:
        return torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"info_keys takes numbers and arrays, but {show(path)} is {value!r:.80}. Leave it out "
            "of info_keys, or convert it to a number in an environment wrapper."
        ) from error


def _matched_to_stand_in(path: Path, values: Tensor, stand_in: Tensor, lanes: Tensor) -> Tensor:
    """Returns ``values`` in the stand-in's shape and dtype, with zeros outside ``lanes``."""
    if values.numel() != stand_in.numel():
        raise ValueError(
            f"The info entry {show(path)} has shape {list(values.shape[1:])} for each environment, "
            "but its stand-in (the default value in info_keys) has shape "
            f"{list(stand_in.shape[1:])}. Give a stand-in of the same shape."
        )
    values = values.reshape(stand_in.shape)
    values = values.masked_fill(with_rank(~lanes, values.ndim), 0)
    return in_dtype(path, values, stand_in.dtype)


def in_dtype(path: Path, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts ``values`` to ``dtype``. Raises if an integer or bool dtype cannot hold them."""
    converted = values.to(dtype)
    if values.dtype is not dtype and not dtype.is_floating_point:
        check_values(converted != values, partial(_refuse_rounding, path, dtype))
    return converted


def _refuse_rounding(path: Path, dtype: torch.dtype, changed: Tensor) -> None:
    if changed.numpy().any():
        raise ValueError(
            f"The info entry {show(path)} has a value that {dtype} cannot hold. That dtype comes "
            "from the entry's stand-in (its default value in info_keys) or, if it has none, from "
            f"the first rollout. Give it a stand-in that is a float: info_keys={{{show(path)}: "
            "0.0}}."
        )


def _refuse_missing(path: Path, lanes: Tensor) -> None:
    if lanes.numpy().any():
        raise _missing_entry_error(path)


def _missing_entry_error(path: Path) -> KeyError:
    return KeyError(
        f"info_keys names {show(path)}, but the info of at least one environment has no such "
        "entry. Check its spelling, or give a default value that stands in for it: "
        f"info_keys={{{show(path)}: float('nan')}}."
    )
