"""Episodes as users have them, TensorDicts or dicts of arrays, each as a 1-D ``Write``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import NoneType
from typing import TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.datasets.conventions import (
    NAMES,
    NextKeys,
    episode_starts,
    is_of_steps,
    laid_out,
    moved_entries,
    renamed,
    with_next_groups,
)
from torchrl_traj.datasets.flags import truncated_at_jumps
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import hard_flag
from torchrl_traj.keys import (
    END_FLAGS,
    INDEX,
    Keys,
    Path,
    as_path,
    flag_paths,
    named,
    path_of,
    paths_of,
    show,
)
from torchrl_traj.ring.ring import rollout_ring, runs_of
from torchrl_traj.store.checks import Write, checked_write, write_of
from torchrl_traj.tensors import (
    TEXT,
    Leaves,
    take_apart_with_text,
    tensors_of,
    texts_of,
    time_dim_of,
    under,
)
from torchrl_traj.text import numbered

Episodes: TypeAlias = Iterable[object] | TensorDictBase | Mapping[str, object]

_MINARI_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")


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


class EpisodeReader:
    """Reads episodes of any form and convention.

    Args:
        next_keys: the entries that get a next one, where an episode has one more than its steps.
        likes: the columns of the store that they are for, if it has any.
        cleans: even TensorDicts in TorchRL's form get the usual names.
    """

    def __init__(self, keys: Keys, next_keys: NextKeys, likes: Leaves, cleans: bool) -> None:
        self._keys, self.next_keys, self.likes, self.cleans = keys, next_keys, likes, cleans
        self._named = {path[0] for field in named(keys) for path in paths_of(keys, field)}
        self._ends = [path_of(keys, field) for field in END_FLAGS]
        self.knows_ends = True  # Each episode's last step is known, even if it has no flags.
        self.jumps = 0  # how many links of flat data were cut, since the observations jump

    def each(self, episodes: Episodes) -> Iterator[object]:
        """The given episodes, or those that lie end to end in flat data. ``read`` takes them."""
        if not is_flat(episodes):
            yield from episodes
        elif whole := self.flat(episodes):
            yield from self._split(whole)

    def flat(self, data: object) -> Write | None:
        if isinstance(data, TensorDictBase):
            return self._of_tensordict(data, time_dim_of(data) or 0)
        assert isinstance(data, Mapping)
        if "next" not in data and all(isinstance(x, Mapping) for x in data.values()):
            raise TypeError("This looks like a dict of episodes. Pass its values().")
        return self._of_mapping(data)

    def _split(self, whole: Write) -> Iterator[Write]:
        """By a convention's marks of episodes if there are any, and by the boundary rule."""
        starts, is_foreign = episode_starts(whole), self._is_foreign(whole)
        if starts is not None and is_foreign:
            real = link = torch.ones_like(starts)
        else:
            whole = self._in_usual_layout(whole) if is_foreign else whole
            flags = flag_paths(self._keys, whole.leaves.__contains__)
            self.knows_ends = starts is not None or bool(flags.keys() & {"traj_ids", "is_init"})
            if not self.knows_ends:
                whole, self.jumps = truncated_at_jumps(whole, self._keys)
            links = rollout_ring(_grids(whole), whole.groups, self._keys).links()
            real, link = links.mask, links.link
        if starts is not None:
            link = link & ~starts.roll(-1, 0).to(link.device)
            link[-1] = False
        grids = _grids(whole)
        for first, length in zip(*[x.tolist() for x in runs_of(real, link)]):
            time, lane = divmod(first, whole.lanes)
            leaves = {path: x[time : time + length, lane] for path, x in grids.items()}
            yield whole._replace(leaves=leaves, batch=torch.Size([length]), time_dim=0)

    def rows(self, episode: object) -> Write | None:
        """An episode with TorchRL's names, in its own layout. None if it has no rows."""
        if isinstance(episode, Write):
            return episode
        if isinstance(episode, TensorDictBase):
            if len(episode.batch_size) != 1:
                raise ValueError(f"An episode has one batch dim, got {list(episode.shape)}.")
            return self._of_tensordict(episode, 0)
        if all(hasattr(episode, name) for name in _MINARI_FIELDS):
            episode = {name: _tuples_as_groups(getattr(episode, name)) for name in _MINARI_FIELDS}
        if not isinstance(episode, Mapping):
            raise TypeError(
                f"An episode is a TensorDict or a dict of arrays, got {type(episode).__name__}."
            )
        return self._of_mapping(episode)

    def read(self, episode: object) -> Write | None:
        """An episode's steps. None if it has none."""
        write = self.rows(episode)
        if write is None:
            return None
        if not self._is_foreign(write):
            return self._with_outcomes_next(write) if self.cleans or self.likes else write
        write = self._in_usual_layout(write)
        if write.steps:
            _check_single(write, self._keys)
        return write if write.steps else None

    def _of_tensordict(self, data: TensorDictBase, time_dim: int) -> Write | None:
        if not data.batch_size.numel():
            return None
        # In TorchRL's own data, "index" is where a buffer has stored or found the step.
        if INDEX in data and "next" not in data and "index_serial" not in data:
            data = data.exclude(INDEX).set(NAMES["index"], data.get(INDEX))
        write = write_of(data, time_dim, self._keys)
        _check_outcomes_are_numbers(write)
        if self.cleans or self.likes or self._is_foreign(write):
            return self._noting_change(write, renamed(write, self._kept()))
        return write

    def _of_mapping(self, data: Mapping) -> Write | None:
        self.cleans, kept = True, self._kept()
        strings: dict[int, str] = {}
        found = Write({}, {}, torch.Size(), 0, strings)
        _gather({k: data[k] for k in data if is_of_steps(k) or k in kept}, (), found, strings)
        found = renamed(found, kept | {"index"} if "index_serial" in data else kept)
        _check_outcomes_are_numbers(found)
        write = _with_equal_lengths(found, self._keys, self.next_keys)
        return checked_write(write, self._keys) if write.steps else None

    def _kept(self) -> set[str]:
        return self._named | {path[0] for path in self.likes}

    def _is_foreign(self, write: Write) -> bool:
        """Data is in TorchRL's layout if it has an end flag where TorchRL, or the store, has."""
        has_ends = any([path in write.leaves for path in self._ends])
        return not has_ends and write.leaves.keys() != self.likes.keys()

    def _in_usual_layout(self, write: Write) -> Write:
        result = laid_out(write, self.next_keys, self._kept())
        return self._noting_change(write, self._with_outcomes_next(result))

    def _noting_change(self, given: Write, result: Write) -> Write:
        self.cleans = self.cleans or given.leaves.keys() != result.leaves.keys()
        return result

    def _with_outcomes_next(self, write: Write) -> Write:
        """Moves a reward and end flags from the root to where they belong, if none is there."""
        moves: dict[Path, Path] = {}
        for paths in ([path_of(self._keys, "reward")], self._ends):
            belongs = not self.likes or any([path in self.likes for path in paths])
            if belongs and not any([path in write.leaves for path in paths]):
                moves |= {path[1:]: path for path in paths if path[0] == "next"}
        return moved_entries(write, moves)


def _grids(write: Write) -> Leaves:
    return {path: write.grid(path) for path in write.leaves}


def _check_outcomes_are_numbers(write: Write) -> None:
    for path in texts_of(write.groups):
        if path[-1] in ("reward", *END_FLAGS) and path[:-1] in ((), ("next",)):
            raise TypeError(f"{show(path)} is text, but must be numbers. Convert it.")


def _check_single(write: Write, keys: Keys) -> None:
    """Refuses an episode that its own flags would split."""
    paths = flag_paths(keys, write.leaves.__contains__)
    ends = {field: write.leaves[paths[field]] for field in END_FLAGS if field in paths}
    if not ends:
        return
    for field, x in ends.items():
        hard_flag(show(paths[field]), x)
    flags = {field: x.reshape(write.steps, -1).bool() for field, x in ends.items()}
    done = plain.endings(flags)[0].all(1)[:-1]
    if "mask" in paths:  # Padding may follow its end.
        done = done & write.leaves[paths["mask"]].reshape(write.steps, -1).bool().any(1)[1:].to(
            done
        )
    if done.any():
        raise ValueError(
            f"It ends at step {int(done.nonzero()[0])}, before its last step, {write.steps - 1}. "
            "If the flag marks success, as robomimic's 'dones' does, rename it, or cut the episode "
            "there. If these are several episodes end to end, pass them as one dict, not in a list."
        )


def _tuples_as_groups(value: object) -> object:
    """Minari gives a Tuple space as a tuple of arrays, whose parts are no steps."""
    if isinstance(value, tuple):
        value = {str(place): x for place, x in enumerate(value)}
    if isinstance(value, dict):
        return {name: _tuples_as_groups(x) for name, x in value.items()}
    return value


def _gather(values: Mapping, prefix: Path, into: Write, strings: dict[int, str]) -> None:
    """Adds nested arrays and text to the leaves and groups of a write."""
    for key, value in values.items():
        path = prefix + as_path(key)
        if hasattr(value, "__array__") and not isinstance(value, (Tensor, Mapping)):
            value = np.asarray(value)  # as from HDF5 or pandas
        value = _decoded(path, value)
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


def _decoded(path: Path, value: object) -> object:
    """HDF5 and TensorFlow give text as bytes."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        value = value.tolist()
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], (bytes, str, NoneType)):
        value = [_decoded(path, x) for x in value]
        if len({isinstance(x, str) for x in value}) > 1:
            raise TypeError(f'{show(path)} is text at only some steps. Give the others "".')
    if not isinstance(value, bytes):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise TypeError(
            f"{show(path)} is bytes that are not UTF-8 text. Decode it, or leave it out. For "
            "encoded images, store their numbers, and decode them in a transform."
        ) from None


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
