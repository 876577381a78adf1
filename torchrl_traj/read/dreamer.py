"""Reads Dreamer's npz episodes, where row t has the action and reward that *led to* state t."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays, files

_OF_THE_STEP_BEFORE = ("action", "reward", "discount", "logprob")
_FLAGS = ("is_first", "is_last", "is_terminal")


def dreamer(folder: files.PathLike) -> Reader:
    """Reads a folder with one npz file for each episode, as DreamerV2, ExORL and V-D4RL save them.

    These files store each action, reward and discount with the observation that it led to. The
    reader moves them one row back, to the observation in which the action was taken. Every other
    entry is treated as a state, whose last row is the final state. An episode is terminated if
    "is_terminal" is set in its last row or, in a file without that entry, if its last "discount" is
    0.

    Args:
        folder: the path of the folder that holds the npz files.

    Example:
        >>> TrajectoryBuffer.from_episodes(read.dreamer("episodes/"))  # doctest: +SKIP
    """
    folder = files.existing(folder)
    found = sorted(folder.glob("[!.]*.npz"), key=lambda file: files.by_number(file.name))
    if not found:
        raise FileNotFoundError(
            f"{folder} holds no npz files. Pass the folder that directly contains the episode "
            "files."
        )
    return Reader(partial(_episodes, found), partial(_lengths, found))


def _lengths(found: list[Path]) -> Iterator[int]:
    for file in found:
        with files.npz_arrays(file) as columns:
            yield arrays.count_rows(columns) - 1


def _episodes(found: list[Path]) -> Iterator[Episode]:
    shapes_of_first = None
    for file in found:
        with files.npz_arrays(file) as columns:
            steps, rows = arrays.count_rows(columns) - 1, arrays.rows(columns, slice(None))
            if "stepid" in rows:
                raise ValueError(
                    "It has 'stepid', so it is one of DreamerV3's replay chunks and not one "
                    "episode. This reader needs one episode in each file, in which row t has the "
                    "action that led to state t."
                )
            if "is_first" in rows and rows["is_first"][1:].any():
                raise ValueError(
                    "It is not one episode, because 'is_first' is set after its first row, as in "
                    "DreamerV3's replay chunks. This reader needs one episode in each file."
                )
            if steps < 1:
                continue
            shapes = {name: x.shape[1:] for name, x in rows.items()}
            shapes_of_first = shapes_of_first or shapes
            if shapes != shapes_of_first:
                raise ValueError(
                    f"Its rows have the keys and shapes {shapes}, but those of earlier files have "
                    f"{shapes_of_first}. All episodes must have the same."
                )
            if "is_terminal" in rows:
                terminated = arrays.last_flag("is_terminal", rows["is_terminal"])
            else:
                terminated = "discount" in rows and not rows["discount"][-1].any()
            states = {name: x for name, x in rows.items() if name not in _FLAGS}
            late = {name: rows[name][1:] for name in _OF_THE_STEP_BEFORE if name in rows}
            yield states | late | {"action": rows["action"][1:]} | arrays.ending(steps, terminated)
