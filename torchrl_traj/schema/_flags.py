"""Which entries of the data the boundary rule reads."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping

from torch import Tensor

from torchrl_traj.schema._keys import Has, Keys, Path, locate, path_of, show

# True on a step whose link to the next was cut by ``extend(..., continues=False)`` or ``+``.
CUT_KEY: Path = ("collector", "cut")

_NOT_OBSERVED = {"reward", "done", "terminated", "truncated", "is_init", "policy_version"}

END_FLAGS = ("done", "terminated", "truncated")
FLAG_FIELDS = (*END_FLAGS, "mask", "is_init", "traj_ids")


def flag_paths(keys: Keys, has: Has) -> dict[str, Path]:
    """The entries that the rule reads, among those that the data has."""
    found = {field: locate(keys, field, has) for field in FLAG_FIELDS}
    if found["done"] and found["terminated"]:
        found["truncated"] = None
    if found["is_init"] and keys.episode_start and has(path := path_of(keys, "episode_start")):
        found["episode_start"] = path
    lacks_ids = found["traj_ids"] is None and keys.traj_ids is not None
    if lacks_ids and keys.env_index and has(path := path_of(keys, "env_index")):
        found["traj_ids"] = path
    found["cut"] = CUT_KEY if has(CUT_KEY) else None
    return {field: path for field, path in found.items() if path is not None}


def observations(likes: Mapping[Path, Tensor], keys: Keys) -> list[Path]:
    """The entries that have a twin under "next"; those named like observations, if any are."""
    twins = [
        path
        for path, x in likes.items()
        if ("next", *path) in likes
        and path[-1] not in _NOT_OBSERVED
        and path != path_of(keys, "value")
        and x.shape == likes[("next", *path)].shape
    ]
    return list(filter(is_named_observation, twins)) or twins


def is_named_observation(path: Path) -> bool:
    return any([part.startswith(("obs", "pixels")) for part in path])


def compared(likes: Mapping[Path, Tensor], keys: Keys, batch_dims: int) -> dict[Path, list[Path]]:
    """The observations that tell if a step continues another, each with its agents' end flags.

    An agent's reset changes what all of them share, so if some have such flags, only those count.
    """
    found = {path: _ends_of_agents(likes, path, batch_dims) for path in observations(likes, keys)}
    return {path: ends for path, ends in found.items() if ends} or found


def _ends_of_agents(likes: Mapping[Path, Tensor], path: Path, batch_dims: int) -> list[Path]:
    """Those of the nearest group around an observation that has a flag for each of its agents."""
    shape = likes[path].shape[batch_dims:]
    for depth in reversed(range(len(path))):
        flags = [flag for name in END_FLAGS if (flag := ("next", *path[:depth], name)) in likes]
        agents = math.prod(likes[flags[0]].shape[batch_dims:]) if flags else 1
        if agents > 1 and agents in itertools.accumulate(shape, operator.mul):
            return flags[:1] if flags[0][-1] == "done" else flags
    return []


def renumbering(
    likes: Mapping[Path, Tensor], keys: Keys, batch_dims: int, always: bool = False
) -> tuple[list[Path], dict[Path, list[Path]]]:
    """The entries that tell a new trajectory id from a new trajectory: end flags, and observations.

    TorchRL's collector gives a new id after any end flag, one agent's too. The environment went on
    if the next observations are the following step's. Unless ``always``, only data with flags for
    each agent needs these.
    """
    ends = [path for path in likes if path[0] == "next" and path[-1] in END_FLAGS]
    agents = [len(p) > 2 or math.prod(likes[p].shape[batch_dims:]) > 1 for p in ends]
    if not (any(agents) or (always and ends)):
        return [], {}
    return ends, compared(likes, keys, batch_dims)


def require_end_flags(fields: dict[str, Path], keys: Keys, who: str) -> None:
    if not [field for field in END_FLAGS if field in fields]:
        done, terminated, truncated = [show(path_of(keys, field)) for field in END_FLAGS]
        raise KeyError(
            f"{who} must know where episodes end, but the data has none of {done}, {terminated} "
            f"and {truncated}. Add one, or name it with Keys(done=...)."
        )
