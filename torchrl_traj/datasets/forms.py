"""Episodes as users have them, TensorDicts or dicts of arrays, each as a 1-D ``Write``."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.keys import END_FLAGS, Has, Keys, Path, as_path, named, path_of, paths_of, show
from torchrl_traj.ring.ring import rollout_ring, runs_of
from torchrl_traj.store.checks import Write, checked_write, write_of
from torchrl_traj.tensors import (
    TEXT,
    Groups,
    Leaves,
    take_apart_with_text,
    tensors_of,
    time_dim_of,
    under,
)
from torchrl_traj.text import numbered

Episodes: TypeAlias = Iterable[object] | TensorDictBase | Mapping[str, object]

_MINARI_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
_SINGULAR = {  # Minari's names, and D4RL's
    "observations": "observation",
    "actions": "action",
    "rewards": "reward",
    "terminations": "terminated",
    "terminals": "terminated",
    "truncations": "truncated",
    "timeouts": "truncated",
    "dones": "done",
}


@contextmanager
def naming_the_episode(position: int, outcome: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        kind = next(k for k in (KeyError, TypeError, ValueError) if isinstance(error, k))
        cause = error.args[0] if error.args else ""
        raise kind(f"Episode {position} was refused{outcome}. {cause}") from error


def is_flat(episodes: Episodes) -> bool:
    """Whether the episodes lie end to end, for the boundary rule to split."""
    return isinstance(episodes, (TensorDictBase, Mapping))


def flat_write(data: object, keys: Keys, next_keys: Sequence[Path] | None) -> Write | None:
    if not isinstance(data, TensorDictBase):
        assert isinstance(data, Mapping)
        if "next" not in data and all(isinstance(x, Mapping) for x in data.values()):
            raise TypeError("This looks like a dict of episodes. Pass its values().")
        return episode_write(data, keys, next_keys)
    return write_of(data, time_dim_of(data) or 0, keys) if data.batch_size.numel() else None


def segments_of(whole: Write, keys: Keys) -> Iterator[Write]:
    grids = {path: whole.grid(path) for path in whole.leaves}
    links = rollout_ring(grids, whole.groups, keys).links()
    for first, length in zip(*[x.tolist() for x in runs_of(links.mask, links.link)]):
        time, lane = divmod(first, whole.lanes)
        leaves = {path: x[time : time + length, lane] for path, x in grids.items()}
        yield whole._replace(leaves=leaves, batch=torch.Size([length]), time_dim=0)


def episode_write(episode: object, keys: Keys, next_keys: Sequence[Path] | None) -> Write | None:
    """None for an episode without steps."""
    if isinstance(episode, Write):
        return episode
    if isinstance(episode, TensorDictBase):
        if len(episode.batch_size) != 1:
            raise ValueError(f"An episode has one batch dim, got {list(episode.shape)}.")
        return write_of(episode, 0, keys) if episode.batch_size[0] else None
    if all(hasattr(episode, name) for name in _MINARI_FIELDS):
        episode = {name: _tuples_as_groups(getattr(episode, name)) for name in _MINARI_FIELDS}
    if not isinstance(episode, Mapping):
        raise TypeError(
            f"An episode is a TensorDict or a dict of arrays, got {type(episode).__name__}."
        )
    strings: dict[int, str] = {}
    found = Write({}, {}, torch.Size(), 0, strings)
    _gather(episode, (), found, strings)
    write = _with_equal_lengths(renamed(found, keys), keys, next_keys)
    return checked_write(write, keys) if write.steps else None


def _tuples_as_groups(value: object) -> object:
    """Minari gives a Tuple space as a tuple of arrays, whose parts are no steps."""
    if isinstance(value, tuple):
        value = {str(place): x for place, x in enumerate(value)}
    if isinstance(value, dict):
        return {name: _tuples_as_groups(x) for name, x in value.items()}
    return value


def renamed(write: Write, keys: Keys, kept: Collection[str] = ()) -> Write:
    """Plural names become TorchRL's, and "next_x" beside "x" becomes ``("next", "x")``."""
    roots = {path[0] for path in write.leaves}
    if not any([name in _SINGULAR or name.startswith("next_") for name in roots]):
        return write
    kept = {*kept, *(path[0] for field in named(keys) for path in paths_of(keys, field))}

    def singular(name: str) -> str:
        return name if name in kept or _SINGULAR.get(name) in roots else _SINGULAR.get(name, name)

    def new(path: Path) -> Path:
        name, present = path[0], path[0].removeprefix("next_")
        is_next = name != present and present in roots and name not in kept
        return ("next", singular(present), *path[1:]) if is_next else (singular(name), *path[1:])

    leaves: Leaves = {}
    for path, x in write.leaves.items():
        if new(path) in leaves:
            raise KeyError(f"{show(path)} and another entry both mean {show(new(path))}. Drop one.")
        leaves[new(path)] = x
    return write._replace(leaves=leaves, groups={new(p): x for p, x in write.groups.items()})


def _gather(values: Mapping, prefix: Path, into: Write, strings: dict[int, str]) -> None:
    """Adds nested arrays and text to the leaves and groups of a write."""
    for key, value in values.items():
        path = prefix + as_path(key)
        if hasattr(value, "__array__") and not isinstance(value, (Tensor, Mapping)):
            value = np.asarray(value)  # as from HDF5 or pandas
        if isinstance(value, bytes):
            raise TypeError(f"{show(path)} is bytes. Decode it to a str.")
        if isinstance(value, TensorDictBase):
            leaves, groups, others = take_apart_with_text(value, strings)
            for other in others:
                raise TypeError(f"{show(path + other)} is neither a tensor nor text. Leave it out.")
            into.leaves.update({path + inner: x for inner, x in leaves.items()})
            into.groups.update({path + p: TEXT for p, extra in groups.items() if extra == TEXT})
            into.groups[path] = tuple(value.batch_size[1:])
        elif isinstance(value, Mapping):
            _gather(value, path, into, strings)
        elif (numbers := numbered(path, value, strings)) is not None:
            into.leaves[path], into.groups[path] = numbers, TEXT
        else:
            into.leaves.update(tensors_of({path: value}, {}))


def _with_equal_lengths(found: Write, keys: Keys, next_keys: Sequence[Path] | None) -> Write:
    """An entry with one more gives next entries too.

    A single value serves all steps, but a single reward or end flag is the last step's.
    """
    lengths = {path: len(x) for path, x in found.leaves.items() if x.ndim}
    if not lengths:
        raise ValueError("It has no array with an entry for each step.")
    fields = [path_of(keys, field) for field in ("reward", *END_FLAGS)]
    outcomes = [name for field in fields for name in (field, field[1:] or field)]
    names = [path_of(keys, "action"), *outcomes, ("next",)]
    exact = [path for name in names for path in under(lengths, [name])]
    measure = exact[0] if exact else min(lengths, key=lengths.__getitem__)
    steps, leaves, groups = lengths[measure], {}, dict(found.groups)
    if next_keys is None:  # With its whole group, so that a constant in it gets a next entry.
        next_keys = [path[:1] for path, length in lengths.items() if length == steps + 1]
    for path, x in found.leaves.items():
        may_lead = path not in exact and ("next", *path) not in found.leaves
        if not x.ndim and path in outcomes:
            leaves[path] = x * (torch.arange(steps, device=x.device) == steps - 1)
        elif x.ndim and len(x) == steps:
            leaves[path] = x
        elif not x.ndim or (len(x) == steps + 1 and may_lead):
            x = x if x.ndim else x.expand(steps + 1)
            leaves[path] = x[:-1]
            if may_lead and under([path], next_keys):
                leaves[("next", *path)] = x[1:]
        else:
            raise ValueError(
                f"{show(path)} has {len(x)} entries, but {show(measure)} has {steps}. Give one for "
                "each step; only an observation may have one more."
            )
    return found._replace(
        leaves=leaves, groups=with_next_groups(groups, leaves), batch=torch.Size([steps])
    )


def with_next_groups(groups: Groups, leaves: Leaves) -> Groups:
    """A next entry is text, or lies among agents, if the present one does."""
    twins = {("next", *path): extra for path, extra in groups.items() if extra}
    return {path: extra for path, extra in twins.items() if under(leaves, [path])} | groups


def with_outcomes_next(write: Write, keys: Keys, belongs: Has) -> Write:
    """Moves a reward and end flags from the root to where they ``belong``, if none is there."""
    leaves = write.leaves
    moves: dict[Path, Path] = {}
    for fields in (["reward"], END_FLAGS):
        paths = [path_of(keys, field) for field in fields]
        if not any([path in leaves for path in paths]) and any(map(belongs, paths)):
            moves |= {path[1:]: path for path in paths if path[0] == "next"}
    if moves.keys().isdisjoint(leaves):
        return write
    return write._replace(leaves={moves.get(path, path): x for path, x in leaves.items()})
