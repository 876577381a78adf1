"""Reads TD-MPC2's episodes, where row t has the action and reward that *led to* state t."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays

_OF_THE_STEP_BEFORE = ("action", "reward", "terminated")


def td_mpc2(episodes: Iterable[Mapping[str, Any]] | Mapping[str, Any]) -> Reader:
    """Reads TD-MPC2's episodes, and aligns each action and reward with the observation before it.

    In TD-MPC2's layout, an episode's first row holds only an observation, and has NaN for its
    reward or its action.

    Args:
        episodes: the ``[episodes, rows]`` TensorDict that you loaded from one of TD-MPC2's files,
            or one TensorDict or dict in which episodes lie end to end, or an iterable of either
            kind.

    Example:
        >>> (episode,) = td_mpc2({"obs": [0, 1, 2], "action": [np.nan, 10, 11]})
        >>> episode["obs"], episode["action"]
        (array([0, 1, 2]), array([10., 11.]))
    """
    if isinstance(episodes, (str, os.PathLike)):
        raise TypeError(
            "read.td_mpc2 does not take a path, because TD-MPC2's files are pickles, which can "
            "run any code. If you trust this file, pass torch.load(path, weights_only=False)."
        )
    parts = [episodes] if isinstance(episodes, Mapping) else episodes
    return Reader(partial(_episodes, arrays.Source(parts)))


def _episodes(parts: arrays.Source) -> Iterator[Episode]:
    for part in parts:
        is_stacked = isinstance(part, TensorDictBase) and part.ndim > 1
        columns = arrays.each_array(arrays.as_numpy, part.reshape(-1) if is_stacked else part)
        count = arrays.count_rows(columns)
        # Check the reward too: early releases of TD-MPC2 put a random action into the first row,
        # and only later ones put NaN.
        given = [columns[name] for name in ("reward", "action") if name in columns]
        is_first = np.any([np.isnan(x).reshape(count, -1).all(1) for x in given], axis=0)
        if not is_first.any() or not is_first[:: part.shape[-1] if is_stacked else count].all():
            raise ValueError(
                "An episode of TD-MPC2 begins with a row whose reward or action is NaN, but this "
                "one does not. If its rows are steps already, pass it to from_episodes as it is."
            )
        for rows in arrays.split(columns, arrays.stops_after(np.roll(is_first, -1))):
            if steps := arrays.count_rows(rows) - 1:
                episode = arrays.rows(rows, slice(-1))
                episode |= {name: rows[name][1:] for name in _OF_THE_STEP_BEFORE if name in rows}
                episode |= {name: x for name, x in rows.items() if name in ("obs", "observation")}
                terminated = arrays.last_flag("terminated", episode.get("terminated", [False]))
                yield episode | arrays.ending(steps, terminated)
