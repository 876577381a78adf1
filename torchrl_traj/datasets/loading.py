"""Implements ``from_episodes``: measures a dataset, builds a buffer for it, and fills it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.checks import MOST_LANES, integer, optional
from torchrl_traj.datasets.forms import EpisodeReader, Episodes, is_flat, naming_the_episode
from torchrl_traj.datasets.reader import Reader
from torchrl_traj.keys import DEFAULT_KEYS, Key, Keys, Path, as_path, checked_keys, show
from torchrl_traj.store.view import call_with_buffer, own_store
from torchrl_traj.windows.history import HistoryWindows, streams_of

WriteEpisodes = Callable[[ReplayBuffer, Episodes, list[Path] | None], None]


def next_paths(next_keys: Key | Iterable[Key] | None) -> list[Path] | None:
    """Checks the ``next_keys`` argument, and returns its keys as tuples. None stays None."""
    if next_keys is None:
        return None
    paths = [as_path(key) for key in ([next_keys] if isinstance(next_keys, str) else next_keys)]
    for path in paths:
        if path[0] == "next":
            raise ValueError(
                f"next_keys takes keys without 'next', got {show(path)}. Name the entry that "
                "should get a next entry, such as 'observation'."
            )
    return paths


def listed(episodes: Episodes) -> Sequence[object]:
    """Returns the episodes as a sequence.

    Those of a generator are copied, because it may reuse the same arrays for its next episode.
    """
    if isinstance(episodes, Sequence):
        return episodes
    return list(map(_copied, episodes))


def _copied(value: object) -> object:
    if isinstance(value, Tensor):
        return value.detach().clone()
    # TensorDict's own ``clone`` fails on unsigned integers wider than a byte.
    if isinstance(value, TensorDictBase):
        return value.detach().apply(Tensor.clone, filter_empty=False)
    if isinstance(value, Mapping):
        return {key: _copied(x) for key, x in value.items()}
    return copy.deepcopy(value) if isinstance(value, (np.ndarray, list)) else value


def from_episodes(
    build: Callable[..., ReplayBuffer],
    write: WriteEpisodes,
    episodes: Episodes,
    next_keys: list[Path] | None,
    options: dict[str, Any],
) -> ReplayBuffer:
    """Builds a buffer with ``build(**options)``, and fills it by calling ``write``.

    If ``options`` gives neither a capacity nor a storage, the episodes are measured first.
    """
    measures = options.get("capacity") is None and options.get("storage") is None
    if measures:
        can_measure = is_flat(episodes) or (isinstance(episodes, Reader) and episodes.lengths)
        episodes = episodes if can_measure else listed(episodes)
        options = options | {"capacity": _capacity(episodes, next_keys, options)}
    buffer = build(**options)
    if compat.ray_actor(buffer) is not None and not is_flat(episodes):
        # The Ray actor may run where the dataset's files cannot be read.
        episodes = listed(episodes)
    call_with_buffer(buffer, _fill, write, episodes, next_keys, measures)
    return buffer


def _fill(
    buffer: ReplayBuffer,
    write: WriteEpisodes,
    episodes: Episodes,
    next_keys: list[Path] | None,
    is_measured: bool,
) -> None:
    """Writes the episodes. If the capacity was measured, later writes may not overwrite them."""
    write(buffer, episodes, next_keys)
    if not len(buffer):
        raise ValueError("from_episodes needs at least one step, but got none.")
    if is_measured:
        store = own_store(buffer)
        with store.locked():
            store.note_dataset()


def _capacity(episodes: Episodes, next_keys: list[Path] | None, options: dict[str, Any]) -> int:
    """Returns a capacity, in steps, that holds the episodes once they are packed in lanes."""
    keys = checked_keys(options.get("keys")) or DEFAULT_KEYS
    lanes = optional(partial(integer, most=MOST_LANES))("num_envs", options.get("num_envs")) or 1
    lengths = _lengths(episodes, keys, next_keys, splits=lanes > 1)
    if not any(lengths):
        raise ValueError("from_episodes needs at least one step, but got none.")
    # Each episode goes to the shortest lane, which is no longer than the mean of the lanes. So the
    # worst case is that the longest episode comes last.
    longest = max(lengths)
    rows = (sum(lengths) - longest) // lanes + longest
    # With history windows, loading may end with one extra row of padding.
    if isinstance(history := options.get("history"), HistoryWindows):
        rows = max(rows, *[stream.reach for stream in streams_of(history, keys)]) + 1
    return rows * lanes


def _lengths(
    episodes: Episodes, keys: Keys, next_keys: list[Path] | None, splits: bool
) -> list[int]:
    """Returns an upper bound on each episode's number of steps.

    Unless ``splits`` is True, flat data (episodes that lie end to end) counts as one episode.
    """
    if isinstance(episodes, Reader) and episodes.lengths:
        return list(episodes.lengths())
    reader = EpisodeReader(keys, next_keys, templates={}, cleans=True)
    if is_flat(episodes) and not splits:
        flat = reader.flat(episodes)
        return [flat.batch.numel() if flat else 0]
    lengths = []
    for position, episode in enumerate(reader.each(episodes)):
        if isinstance(episode, TensorDictBase):
            lengths.append(episode.batch_size.numel())
            continue
        with naming_the_episode(position, ""):
            write = reader.rows(episode)
        lengths.append(write.steps if write else 0)
    return lengths
