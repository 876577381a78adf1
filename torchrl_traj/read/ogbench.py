"""OGBench's npz files: all states end to end, with "terminals" on each trajectory's last row."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays, files


def ogbench(path: files.PathLike) -> Reader:
    """The trajectories of one of OGBench's npz files. All end by truncation.

    A trajectory's last row gives the final observation, and the final "qpos" and other states. The
    action in that row led to no recorded state, and is left out.

    Example:
        >>> TrajectoryBuffer.from_episodes(read.ogbench("antmaze.npz"))  # doctest: +SKIP
    """
    file = files.existing(path)
    return Reader(partial(_episodes, file), partial(_lengths, file))


def _stops(columns: arrays.Columns) -> np.ndarray:
    return arrays.stops_after(arrays.flags("terminals", columns["terminals"][:]))


def _lengths(file: Path) -> list[int]:
    with files.npz_arrays(file) as columns:
        return [rows - 1 for rows in arrays.lengths_of(_stops(columns))]


def _episodes(file: Path) -> Iterator[Episode]:
    with files.npz_arrays(file) as columns:
        arrays.count_rows(columns)
        if {"rewards", "next_observations", "valids"} & columns.keys():
            raise ValueError(f"It has {sorted(columns)}, so it is not a file as OGBench saves it.")
        stops = _stops(columns)
        del columns["terminals"]
        for states in arrays.split(columns, stops):
            actions = states.pop("actions")[:-1]
            if len(actions):
                yield states | {"actions": actions} | arrays.ending(len(actions), terminated=False)
