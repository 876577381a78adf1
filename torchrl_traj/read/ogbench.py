"""Reads OGBench's npz files, where states lie end to end and "terminals" marks each final one."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays, files


def ogbench(path: files.PathLike) -> Reader:
    """Reads the trajectories of one of OGBench's npz files. All of them end by truncation.

    A trajectory's last row gives its final observation, and the final value of "qpos" and of the
    other states. The action in that row is left out, because the state that it led to is not
    recorded.

    Args:
        path: the path of the npz file.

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
            raise ValueError(
                f"It has {sorted(columns)}, but OGBench's own files have no 'rewards', "
                "'next_observations' or 'valids'. Pass the file as OGBench saves it, not a "
                "processed copy."
            )
        stops = _stops(columns)
        del columns["terminals"]
        for states in arrays.split(columns, stops):
            actions = states.pop("actions")[:-1]
            if len(actions):
                yield states | {"actions": actions} | arrays.ending(len(actions), terminated=False)
