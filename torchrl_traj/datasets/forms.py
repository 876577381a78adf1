"""Reads episodes in the forms that users pass, and turns each into a 1-D ``Write``.

An episode may be a TensorDict, a dict of arrays, or Minari's ``EpisodeData``. A ``Write`` is a flat
dictionary of tensors with their batch shape. Data is *flat* if it is one TensorDict or dict in
which the episodes lie end to end. It is *foreign* if it is not in TorchRL's layout. The *outcomes*
are the reward and the end flags.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
from tensordict import TensorDictBase

from torchrl_traj.datasets import ambiguity, names
from torchrl_traj.datasets.flags import truncated_at_jumps
from torchrl_traj.datasets.mappings import (
    as_floats,
    dtypes_of_lists,
    float64_lists,
    gather,
    tuples_as_groups,
    with_equal_lengths,
)
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import require_binary
from torchrl_traj.keys import (
    END_FLAGS,
    INDEX,
    Keys,
    Path,
    flag_paths,
    named,
    path_of,
    paths_of,
    show,
)
from torchrl_traj.observations import observations_by_name, observations_with_next
from torchrl_traj.ring.ring import rollout_ring, runs_of
from torchrl_traj.store.checks import Write, checked_write, write_of
from torchrl_traj.tensors import (
    Leaves,
    texts_of,
    time_dim_of,
)

Episodes: TypeAlias = Iterable[object] | TensorDictBase | Mapping[str, object]

_MINARI_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")


@contextmanager
def naming_the_episode(position: int, outcome: str) -> Iterator[None]:
    """Adds the episode's position to an error from the block. ``outcome`` says what was stored."""
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        kind = next(k for k in (KeyError, TypeError, ValueError) if isinstance(error, k))
        cause = error.args[0] if error.args else ""
        raise kind(f"Episode {position} was refused{outcome}. {cause}") from error


def is_flat(episodes: Episodes) -> bool:
    """Returns whether the episodes lie end to end in one TensorDict or dict, and must be split.

    It raises if it is given a path in place of episodes.
    """
    if isinstance(episodes, (str, os.PathLike)):
        raise TypeError(
            f"Expected episodes, got the path {str(episodes)!r}. Pass it to its reader, such as "
            "read.d4rl, or to TrajectoryBuffer.open if dumps saved it."
        )
    return isinstance(episodes, (TensorDictBase, Mapping))


class EpisodeReader:
    """Reads episodes of any supported form, and gives their entries TorchRL's names.

    Args:
        keys: the buffer's key names.
        next_keys: the entries that get a next entry if an episode has one more row of them than it
            has steps. With None, every entry with such a row gets one.
        templates: an empty tensor for each column of the target store, if it has columns yet.
        cleans: whether even TensorDicts in TorchRL's layout get the standard names. The reader
            turns this on when it meets a dict, or has to rename an entry.
        goal_sources: the entries that goals are taken from. They get a next entry whenever any
            other entry does.
    """

    def __init__(
        self,
        keys: Keys,
        next_keys: Sequence[Path] | None,
        templates: Leaves,
        cleans: bool,
        goal_sources: Sequence[Path] = (),
    ) -> None:
        self._keys, self.next_keys, self.templates, self.cleans = keys, next_keys, templates, cleans
        self._goal_sources = goal_sources
        self._named = {path[0] for field in named(keys) for path in paths_of(keys, field)}
        self._ends = [path_of(keys, field) for field in END_FLAGS]
        # Whether each episode's last step is known, even if the data has no end flags.
        self.knows_ends = True
        self._list_dtypes: Leaves = {}  # See ``dtypes_of_lists``.
        # The number of places where flat data was split because a next observation differed from
        # the following step's observation.
        self.jumps = 0

    def each(self, episodes: Episodes) -> Iterator[object]:
        """Yields the episodes one at a time, to be passed to ``read``. Flat data is split first."""
        if not is_flat(episodes):
            self._list_dtypes = dtypes_of_lists(episodes) if isinstance(episodes, Sequence) else {}
            yield from episodes
        elif whole := self.flat(episodes):
            yield from self._split(whole)

    def flat(self, data: object) -> Write | None:
        """Converts flat data to one ``Write`` without splitting it. Returns None if it is empty."""
        if isinstance(data, TensorDictBase):
            return self._of_tensordict(data, time_dim_of(data) or 0, is_flat=True)
        assert isinstance(data, Mapping)
        if "next" not in data and all(isinstance(x, Mapping) for x in data.values()):
            raise TypeError(
                "Every value of this dict is itself a dict, so it looks like a dict of episodes. "
                "Pass its values() instead."
            )
        return self._of_mapping(data, is_flat=True)

    def _split(self, whole: Write) -> Iterator[Write]:
        """Yields the episodes of flat data.

        They are split at "episode_index" and "episode_starts", and by the flags. Foreign data that
        has one of those two keys is split by it alone.
        """
        starts, is_foreign = names.episode_starts(whole), self._is_foreign(whole)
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
        """Returns an episode with TorchRL's names but in its own layout, or None if it is empty."""
        if isinstance(episode, Write):
            return episode
        if isinstance(episode, TensorDictBase):
            if len(episode.batch_size) != 1:
                raise ValueError(
                    "An episode must have one batch dim, for time, but this one has batch shape "
                    f"{list(episode.shape)}."
                )
            return self._of_tensordict(episode, 0)
        if all(hasattr(episode, name) for name in _MINARI_FIELDS):
            episode = {name: tuples_as_groups(getattr(episode, name)) for name in _MINARI_FIELDS}
        if not isinstance(episode, Mapping):
            raise TypeError(
                "An episode must be a TensorDict or a dict of arrays, got "
                f"{type(episode).__name__}."
            )
        return self._of_mapping(episode)

    def read(self, episode: object) -> Write | None:
        """Returns an episode's steps in TorchRL's layout, or None if it has no steps."""
        write = self.rows(episode)
        if write is None:
            return None
        if not self._is_foreign(write):
            return self._with_outcomes_next(write) if self.cleans or self.templates else write
        if (starts := names.episode_starts(write)) is not None and starts[1:].any():
            row = int(starts[1:].flatten().nonzero()[0]) + 1
            raise ValueError(
                "Its 'episode_index' or 'episode_starts' shows that another episode begins at its "
                f"row {row}. If several episodes lie end to end, pass them as one dict, not in a "
                "list."
            )
        write = self._in_usual_layout(write)
        if write.steps:
            _check_single(write, self._keys)
        return write if write.steps else None

    def _of_tensordict(
        self, data: TensorDictBase, time_dim: int, is_flat: bool = False
    ) -> Write | None:
        if not data.batch_size.numel():
            return None
        # In TorchRL's own data, "index" is the step's position in a buffer. In any other data it is
        # the dataset's own entry, and is kept under another name.
        if INDEX in data and "next" not in data and "index_serial" not in data:
            data = data.exclude(INDEX).set(names.TORCHRL_NAMES["index"], data.get(INDEX))
        write = write_of(data, time_dim, self._keys)
        _check_outcomes_are_numbers(write)
        if self.cleans or self.templates or self._is_foreign(write):
            write = self._noting_change(write, self._renamed(write, self._kept()))
        self._check_layout(write, self._has_next(write), is_flat)
        return write

    def _of_mapping(self, data: Mapping, is_flat: bool = False) -> Write | None:
        self.cleans, kept = True, self._kept()
        strings: dict[int, str] = {}
        found = Write({}, {}, torch.Size(), 0, strings)
        by_step = {
            name: data[name] for name in data if names.is_by_step(name, data) or name in kept
        }
        gather(
            by_step, (), found, strings, self._list_dtypes | float64_lists(by_step, self.templates)
        )
        found = self._renamed(found, kept | {"index"} if "index_serial" in data else kept)
        _check_outcomes_are_numbers(found)
        for path in found.leaves.keys() & self.templates.keys():
            found.leaves[path] = as_floats(found.leaves[path], self.templates[path].dtype)
        next_keys = None
        if self.next_keys is not None:
            next_keys = names.after_renaming(self._next_keys_or([]), found.leaves)
        write = with_equal_lengths(found, self._keys, next_keys)
        if not write.steps:
            return None
        has_one_more = any(x.ndim and len(x) > write.steps for x in found.leaves.values())
        self._check_layout(write, has_one_more or self._has_next(write), is_flat)
        return checked_write(write, self._keys)

    def _may_be_ambiguous(self, write: Write) -> bool:
        """Returns whether the keys could have the special meanings that other projects give them.

        They cannot in data that has "episode_index", or end flags under "next". There, every other
        entry is an ordinary column.
        """
        has_torchrls_flags = any(path in write.leaves for path in self._ends if path[0] == "next")
        return names.EPISODE_INDEX not in write.leaves and not has_torchrls_flags

    def _renamed(self, write: Write, kept: set[str]) -> Write:
        if self._may_be_ambiguous(write):
            ambiguity.refuse_ambiguous_names(write.leaves, self._keys, kept)
        return names.renamed(write, kept, ambiguity.has_reward(write.leaves, self._keys))

    def _has_next(self, write: Write) -> bool:
        return bool(observations_with_next(write.leaves, self._keys))

    def _check_layout(self, write: Write, has_next: bool, is_flat: bool) -> None:
        """Raises if the data looks like TD-MPC2's, or is flat and shows no episode ends."""
        if not has_next and self._may_be_ambiguous(write):
            ambiguity.refuse_first_row_of_nan(write, self._keys)
        if is_flat:
            ambiguity.refuse_flat_data_without_ends(write, self._keys, has_next)

    def _kept(self) -> set[str]:
        """Returns the top-level names of ``keys`` and of the store, which are never renamed."""
        return self._named | {path[0] for path in self.templates}

    def _is_foreign(self, write: Write) -> bool:
        """Returns True unless the data has an end flag of ``keys``, or exactly the store's keys."""
        has_ends = any([path in write.leaves for path in self._ends])
        return not has_ends and write.leaves.keys() != self.templates.keys()

    def _in_usual_layout(self, write: Write) -> Write:
        """Converts foreign data to TorchRL's layout, with the outcomes under "next"."""
        next_keys = self._next_keys_or(observations_by_name(write.leaves, self._keys))
        result = names.without_starts(names.with_dotted_next(write, bool(next_keys)), self._kept())
        return self._noting_change(write, self._with_outcomes_next(result))

    def _next_keys_or(self, default: list[Path]) -> list[Path]:
        """Returns ``next_keys`` or else ``default``, plus the goal sources for a new store."""
        chosen = default if self.next_keys is None else self.next_keys
        return [*chosen, *self._goal_sources] if chosen and not self.templates else [*chosen]

    def _noting_change(self, given: Write, result: Write) -> Write:
        """Returns ``result``, and sets ``cleans`` if its keys differ from those of ``given``."""
        self.cleans = self.cleans or given.leaves.keys() != result.leaves.keys()
        return result

    def _with_outcomes_next(self, write: Write) -> Write:
        """Moves the reward and the end flags from the root to "next", unless they are there."""
        moves: dict[Path, Path] = {}
        for paths in ([path_of(self._keys, "reward")], self._ends):
            belongs = not self.templates or any([path in self.templates for path in paths])
            if belongs and not any([path in write.leaves for path in paths]):
                moves |= {path[1:]: path for path in paths if path[0] == "next"}
        return names.moved_entries(write, moves)


def _grids(write: Write) -> Leaves:
    return {path: write.grid(path) for path in write.leaves}


def _check_outcomes_are_numbers(write: Write) -> None:
    for path in texts_of(write.groups):
        if path[-1] in ("reward", *END_FLAGS) and path[:-1] in ((), ("next",)):
            raise TypeError(
                f"{show(path)} is text, but rewards and end flags must be numbers. Convert it."
            )


def _check_single(write: Write, keys: Keys) -> None:
    """Raises if an episode has an end flag before its last step."""
    paths = flag_paths(keys, write.leaves.__contains__)
    ends = {field: write.leaves[paths[field]] for field in END_FLAGS if field in paths}
    if not ends:
        return
    for field, x in ends.items():
        require_binary(show(paths[field]), x)
    flags = {field: x.reshape(write.steps, -1).bool() for field, x in ends.items()}
    done = plain.endings(flags)[0].all(1)[:-1]
    if "mask" in paths:  # An end flag that is followed by padding is not an error.
        is_real = write.leaves[paths["mask"]].reshape(write.steps, -1).bool().any(1)
        done = done & is_real[1:].to(done.device)
    if done.any():
        raise ValueError(
            f"Its end flags say that it ends at step {int(done.nonzero()[0])}, before its last "
            f"step, {write.steps - 1}. If the flag marks success, rename it, as read.robomimic "
            "does with 'dones'. If these are several episodes end to end, pass them as one dict, "
            "not in a list."
        )
