"""Decides which entries of the data are its observations.

``Keys(observation=...)`` names them. Without it, they are guessed from their names, or from having
a *next entry*, which is the same key under "next". Every error that results from such a guess
includes ``OBSERVATION_ADVICE``. ``templates`` maps each key of the data to a tensor of its shape.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
import re
from collections.abc import Collection, Iterable, Mapping

from torch import Tensor

from torchrl_traj.keys import (
    BURN_IN_MASK,
    END_FLAGS,
    ENDPOINT,
    INDEX,
    STEPS_TO_NEXT,
    WEIGHT,
    Keys,
    Path,
    path_of,
    paths_of,
    show,
)
from torchrl_traj.tensors import under

OBSERVATION_ADVICE = "To say which entries are the observations, pass keys=Keys(observation=...)."

# These have a next entry in TorchRL's data, but are not observations.
_NOT_OBSERVED = {"reward", *END_FLAGS, "is_init", "policy_version"}
# Collectors, samplers and datasets add these to a batch. They are not observations either.
_BOOKKEEPING = (
    "next",
    "collector",
    "step_count",
    "episode_reward",
    *END_FLAGS,
    *INDEX,
    *WEIGHT,
    *STEPS_TO_NEXT,
    *ENDPOINT,
    *BURN_IN_MASK,
)
_LIKE_BOOKKEEPING = re.compile("(action|reward|timestamp).*|.*_(index|mask|offset)")


def has_observation_name(path: Path) -> bool:
    return any([part.startswith(("obs", "pixels")) for part in path])


def observations_by_name(paths: Iterable[Path], keys: Keys) -> list[Path]:
    """Returns the ``paths`` that ``keys`` names as observations.

    If ``keys.observation`` is None, returns those with a part that begins with "obs" or "pixels".
    """
    if keys.observation is not None:
        return under(paths, paths_of(keys, "observation"))
    return list(filter(has_observation_name, paths))


def require_observations(paths: Collection[Path], keys: Keys) -> None:
    """Raises if ``keys`` names an observation that is not among ``paths``."""
    for path in paths_of(keys, "observation"):
        if not under(paths, [path]):
            raise KeyError(
                f"Keys(observation=...) names {show(path)}, but the data has only "
                f"{', '.join(map(show, paths))}. A tuple is one nested key; give several as a list."
            )


def observations_with_next(templates: Mapping[Path, Tensor], keys: Keys) -> list[Path]:
    """Returns the observations that have a next entry of the same shape.

    If neither ``keys`` nor their names identify any, every entry with such a next entry counts,
    except for rewards, flags and values.
    """
    paired = [
        path
        for path, x in templates.items()
        if ("next", *path) in templates
        and path[-1] not in _NOT_OBSERVED
        and path != path_of(keys, "value")
        and x.shape == templates[("next", *path)].shape
    ]
    by_name = observations_by_name(paired, keys)
    return by_name if by_name or keys.observation is not None else paired


def next_at_root(templates: Mapping[Path, Tensor], keys: Keys) -> dict[Path, Path]:
    """Maps each observation ``x`` to the key ``next_x``, if the data has that in the same shape."""
    pairs = {path: (f"next_{path[0]}", *path[1:]) for path in observations_by_name(templates, keys)}
    return {
        path: following
        for path, following in pairs.items()
        if following in templates and templates[following].shape == templates[path].shape
    }


def observations_of_batch(paths: Iterable[Path], keys: Keys) -> list[Path]:
    """Guesses the observations of a batch that may have no next entries.

    It is for ``keys`` that name no observation. If no entry is named like one, every entry counts
    that is not known to be something else.
    """
    known = [path for field in dataclasses.fields(keys) for path in paths_of(keys, field.name)]
    known += [(name,) for name in _BOOKKEEPING]
    unknown = [
        path
        for path in paths
        if not under([path], known) and not _LIKE_BOOKKEEPING.fullmatch(path[-1])
    ]
    return list(filter(has_observation_name, unknown)) or unknown


def compared(
    templates: Mapping[Path, Tensor], keys: Keys, batch_dims: int
) -> dict[Path, list[Path]]:
    """Returns the observations that are compared to decide whether one step continues another.

    Each maps to the keys of its agents' end flags, if it has any. One agent's reset also changes
    the observations that all agents share. So if some observations have per-agent flags, only those
    are returned.
    """
    found = {
        path: _ends_of_agents(templates, path, batch_dims)
        for path in observations_with_next(templates, keys)
    }
    return {path: ends for path, ends in found.items() if ends} or found


def _ends_of_agents(templates: Mapping[Path, Tensor], path: Path, batch_dims: int) -> list[Path]:
    """Returns the end flags of the nearest group around ``path`` that has per-agent flags."""
    shape = templates[path].shape[batch_dims:]
    for depth in reversed(range(len(path))):
        flags = [flag for name in END_FLAGS if (flag := ("next", *path[:depth], name)) in templates]
        agents = math.prod(templates[flags[0]].shape[batch_dims:]) if flags else 1
        if agents > 1 and agents in itertools.accumulate(shape, operator.mul):
            return flags[:1] if flags[0][-1] == "done" else flags
    return []


def renumbering(
    templates: Mapping[Path, Tensor], keys: Keys, batch_dims: int, always: bool = False
) -> tuple[list[Path], dict[Path, list[Path]]]:
    """Returns the end flags and observations needed to tell whether a new id is a new trajectory.

    TorchRL's collector assigns a new trajectory id after any end flag, even that of a single agent.
    The environment did not reset if the next observations equal the following step's observations.
    Both results are empty for data without per-agent flags, unless ``always`` is True. The
    observations are in the form that ``compared`` returns.
    """
    ends = [path for path in templates if path[0] == "next" and path[-1] in END_FLAGS]
    agents = [len(p) > 2 or math.prod(templates[p].shape[batch_dims:]) > 1 for p in ends]
    if not (any(agents) or (always and ends)):
        return [], {}
    return ends, compared(templates, keys, batch_dims)
