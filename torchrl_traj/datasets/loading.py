"""``from_episodes``: measuring a dataset, and making a buffer that holds it."""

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
from torchrl_traj.checks import MOST_LANES, optional, whole
from torchrl_traj.datasets.forms import EpisodeReader, Episodes, is_flat, naming_the_episode
from torchrl_traj.datasets.reader import Reader
from torchrl_traj.keys import DEFAULT_KEYS, Key, Keys, Path, as_path, checked_keys, show
from torchrl_traj.store.view import call_with_buffer, own_store
from torchrl_traj.windows.history import HistoryWindows, streams_of

WriteEpisodes = Callable[[ReplayBuffer, Episodes, list[Path] | None], None]


def next_paths(next_keys: Key | Iterable[Key] | None) -> list[Path] | None:
    if next_keys is None:
        return None
    paths = [as_path(key) for key in ([next_keys] if isinstance(next_keys, str) else next_keys)]
    for path in paths:
        if path[0] == "next":
            raise ValueError(f"next_keys takes keys without 'next', got {show(path)}.")
    return paths


def listed(episodes: Episodes) -> Sequence[object]:
    """A generator's episodes are copied, since it may fill the same arrays again."""
    if isinstance(episodes, Sequence):
        return episodes
    return list(map(_copied, episodes))


def _copied(value: object) -> object:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, TensorDictBase):  # Its own clone refuses wide unsigned integers.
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
    measures = options.get("capacity") is None and options.get("storage") is None
    if measures:
        can_measure = is_flat(episodes) or (isinstance(episodes, Reader) and episodes.lengths)
        episodes = episodes if can_measure else listed(episodes)
        options = options | {"capacity": _capacity(episodes, next_keys, options)}
    buffer = build(**options)
    if compat.ray_actor(buffer) is not None and not is_flat(episodes):
        episodes = listed(episodes)  # The actor may lack this machine's files.
    call_with_buffer(buffer, _fill, write, episodes, next_keys, measures)
    return buffer


def _fill(
    buffer: ReplayBuffer,
    write: WriteEpisodes,
    episodes: Episodes,
    next_keys: list[Path] | None,
    is_measured: bool,
) -> None:
    write(buffer, episodes, next_keys)
    if not len(buffer):
        raise ValueError("from_episodes needs at least one step, but got none.")
    if is_measured:
        store = own_store(buffer)
        with store.locked():
            store.note_dataset()


def _capacity(episodes: Episodes, next_keys: list[Path] | None, options: dict[str, Any]) -> int:
    keys = checked_keys(options.get("keys")) or DEFAULT_KEYS
    lanes = optional(partial(whole, most=MOST_LANES))("num_envs", options.get("num_envs")) or 1
    lengths = _lengths(episodes, keys, next_keys, splits=lanes > 1)
    if not any(lengths):
        raise ValueError("from_episodes needs at least one step, but got none.")
    # An episode goes to the shortest lane, which is no longer than the mean.
    longest = max(lengths)
    rows = (sum(lengths) - longest) // lanes + longest
    if isinstance(history := options.get("history"), HistoryWindows):  # They may add a padding row.
        rows = max(rows, *[stream.reach for stream in streams_of(history, keys)]) + 1
    return rows * lanes


def _lengths(
    episodes: Episodes, keys: Keys, next_keys: list[Path] | None, splits: bool
) -> list[int]:
    """At least each episode's steps. Unless it ``splits``, flat data counts as one episode."""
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
