"""RLDS, the layout of Open X-Embodiment: each episode has "steps", whose last row is a state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays


def rlds(episodes: Iterable[Mapping[str, Any]], keep_last_row: bool = False) -> Reader:
    """The episodes of an RLDS dataset. One is terminated if its last row has "is_terminal".

    Args:
        episodes: mappings whose "steps" is an iterable of rows, as ``tensorflow_datasets`` gives.
        keep_last_row: by RLDS's rules, the last row holds only the final observation, so a reward
            there is an error. Many robot datasets have a whole step there. With True, the last row
            is a step in every episode, and there are no final observations.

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
            raise TypeError('An RLDS episode\'s "steps" must give one row at a time, not columns.')
        given = [arrays.each_array(np.array, row) for row in episode["steps"]]
        if not given:
            raise ValueError(f"Episode {position} has no rows. An iterator gives its rows once.")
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
    # On the last row it marks the final state, and on the row before, the step that led there.
    is_terminal[-1] = is_terminal[-2:].any()
    return arrays.last_flag("is_terminal", is_terminal)
