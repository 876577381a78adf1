"""Reads RLDS, the format of Open X-Embodiment, where an episode's last row is its final state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays


def rlds(episodes: Iterable[Mapping[str, Any]], keep_last_row: bool = False) -> Reader:
    """Reads the episodes of an RLDS dataset.

    An episode is terminated if "is_terminal" is set in its last row or in the row before, and is
    truncated otherwise.

    Args:
        episodes: an iterable of mappings, each with an iterable of rows under "steps", as
            ``tensorflow_datasets`` gives them.
        keep_last_row: whether each episode's last row is a step. By RLDS's rules, that row holds
            only the final observation, so by default a reward there is an error. Many robot
            datasets have a whole step there. With True, that step is kept, and the episodes have no
            final observations.

    Example:
        >>> rows = [{"observation": t, "action": 10 + t, "is_terminal": t == 2} for t in range(3)]
        >>> (episode,) = rlds([{"steps": rows}])
        >>> episode["observation"], episode["action"], episode["terminated"]
        (array([0, 1, 2]), array([10, 11]), array([False,  True]))
    """
    return Reader(partial(_episodes, arrays.Source(episodes), keep_last_row))


def _episodes(episodes: arrays.Source, keep_last_row: bool) -> Iterator[Episode]:
    for position, episode in enumerate(episodes):
        if isinstance(episode["steps"], Mapping):
            raise TypeError(
                "The 'steps' of an RLDS episode must be an iterable that gives one row at a time, "
                "but got a mapping of columns."
            )
        given = [arrays.each_array(np.array, row) for row in episode["steps"]]
        if not given:
            raise ValueError(
                f"Episode {position} has no rows. If its 'steps' is an iterator, it may have been "
                "read already; use a list instead."
            )
        try:
            rows = arrays.each_array(lambda *values: np.stack(values), *given)
            terminated = _take_flags(rows)
        except (KeyError, ValueError) as error:
            raise ValueError(
                f"The rows of episode {position} do not fit together: {error}"
            ) from error
        if keep_last_row:
            yield rows | arrays.ending(len(given), terminated)
        elif "reward" in rows and np.nan_to_num(rows["reward"][-1]).any():
            raise ValueError(
                f"By RLDS's rules, the last row of episode {position} holds only the final "
                "observation, but it has a reward. If last rows are steps, as in many robot "
                "datasets, pass keep_last_row=True. If that reward means nothing, set it to 0."
            )
        elif len(given) > 1:
            steps = arrays.rows(rows, slice(-1)) | arrays.ending(len(given) - 1, terminated)
            yield steps | {"observation": rows["observation"]}


def _take_flags(rows: Episode) -> bool:
    """Removes RLDS's flags from the rows of an episode, and returns whether it is terminated."""
    if arrays.flags("is_first", rows.pop("is_first", [True]))[1:].any():
        raise ValueError("A row after the first has 'is_first'.")
    arrays.last_flag("is_last", rows.pop("is_last", [True]))
    is_terminal = arrays.flags("is_terminal", rows.pop("is_terminal", [False]))
    # Datasets set the flag on the last row (the final state), or on the row before it (the step
    # that led there). Either means that the episode is terminated.
    is_terminal[-1] = is_terminal[-2:].any()
    return arrays.last_flag("is_terminal", is_terminal)
