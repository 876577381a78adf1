"""Dreamer's npz episodes, in which row t has the action and the reward that *led to* state t."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays, files

_OF_THE_STEP_BEFORE = ("action", "reward", "discount", "logprob")
_FLAGS = ("is_first", "is_last", "is_terminal")


def dreamer(folder: files.PathLike) -> Reader:
    """The episodes in a folder of npz files, as DreamerV2, ExORL and V-D4RL save them.

    Each action, reward and discount goes with the observation before it. Every other entry is a
    state, whose last row is the final one. An episode is terminated if its last row has
    "is_terminal" or, without that entry, a "discount" of 0.

    Example:
        >>> TrajectoryBuffer.from_episodes(read.dreamer("episodes/"))  # doctest: +SKIP
    """
    folder = files.existing(folder)
    found = sorted(folder.glob("[!.]*.npz"), key=lambda file: files.by_number(file.name))
    if not found:
        raise FileNotFoundError(f"{folder} holds no npz files. Name the folder of the episodes.")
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
            if "stepid" in rows or ("is_first" in rows and rows["is_first"][1:].any()):
                raise ValueError(
                    "It is not one episode. DreamerV3's own replay chunks have another layout."
                )
            if steps < 1:
                continue
            shapes = {name: x.shape[1:] for name, x in rows.items()}
            shapes_of_first = shapes_of_first or shapes
            if shapes != shapes_of_first:
                raise ValueError(f"Its rows have {shapes}, but earlier files' {shapes_of_first}.")
            if "is_terminal" in rows:
                terminated = arrays.last_flag("is_terminal", rows["is_terminal"])
            else:
                terminated = "discount" in rows and not rows["discount"][-1].any()
            states = {name: x for name, x in rows.items() if name not in _FLAGS}
            late = {name: rows[name][1:] for name in _OF_THE_STEP_BEFORE if name in rows}
            yield states | late | {"action": rows["action"][1:]} | arrays.ending(steps, terminated)
