"""Reads Minari's datasets, with the keys that ``VectorCollector`` gives for their environment."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays, files


def minari(dataset: Any) -> Reader:
    """Reads the episodes of a Minari dataset, with the keys that ``VectorCollector`` would give.

    The episodes can therefore be mixed with rollouts of the same environment. The entries of a Dict
    space are placed at the root, its "state" is renamed "observation", and a discrete action counts
    from 0. Like the collector's rollouts, the episodes have no infos.

    Args:
        dataset: a ``MinariDataset``, or the id of one that has been downloaded.

    Example:
        >>> TrajectoryBuffer.from_episodes(read.minari("D4RL/door/human-v2"))  # doctest: +SKIP
    """
    if isinstance(dataset, str):
        dataset = files.library("minari").load_dataset(dataset)
    return Reader(partial(_episodes, dataset), partial(_lengths, dataset))


def _lengths(dataset: Any) -> list[int]:
    with files.reading(Path(dataset.storage.data_path)):
        found = dataset.storage.get_episode_metadata(dataset.episode_indices)
        return [int(metadata["total_steps"]) for metadata in found]


def _episodes(dataset: Any) -> Iterator[Episode]:
    with files.reading(Path(dataset.storage.data_path)):
        for episode in filter(len, dataset.iterate_episodes()):
            observations = _entries(episode.observations, dataset.observation_space, False)
            if not isinstance(episode.observations, dict):
                observations = {"observation": observations}
            elif "state" in observations and "observation" not in observations:
                observations["observation"] = observations.pop("state")
            actions = _entries(episode.actions, dataset.action_space, counts_from_zero=True)
            if not isinstance(episode.actions, dict):
                actions = {"action": actions}
            outcomes = {"reward": episode.rewards}
            outcomes |= arrays.ending(len(episode), terminated=episode.terminations[-1])
            steps = observations | actions | {"next": outcomes}
            if len(steps) < len(observations) + len(actions) + 1:
                raise ValueError(
                    "Two of its entries would have the same name at the root: "
                    f"{[*observations, *actions, 'next']}. Pass dataset.iterate_episodes() to "
                    "from_episodes instead, which keeps observations and actions in separate "
                    "groups."
                )
            yield steps


def _entries(value: Any, space: Any, counts_from_zero: bool) -> Any:
    """Converts the values of a Gymnasium space to arrays and nested dicts.

    A Tuple whose parts are alike is stacked. The parts of any other Tuple get the keys "0", "1" and
    so on. With ``counts_from_zero``, a discrete space's ``start`` is subtracted.
    """
    # This is imported here because it needs Gymnasium, which is installed with Minari.
    from torchrl_traj.gym.spaces import is_stack

    if isinstance(value, dict):
        return {name: _entries(x, space[name], counts_from_zero) for name, x in value.items()}
    if isinstance(value, tuple):
        parts = [_entries(x, part, counts_from_zero) for x, part in zip(value, space)]
        return np.stack(parts, 1) if is_stack(space) else {str(n): x for n, x in enumerate(parts)}
    return value - space.start if counts_from_zero and hasattr(space, "start") else value
