"""Reads D4RL's HDF5 files, where steps lie end to end and "terminals" or "timeouts" mark ends."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays, files


def d4rl(path: files.PathLike) -> Reader:
    """Reads the episodes of one of D4RL's HDF5 files, with their next observations.

    If the file has "next_observations", an episode also ends wherever one of them differs from the
    following step's observation. If it does not, each step's next observation is taken from the
    following step, and an episode's last step is left out unless it is terminated. The file's
    "metadata" is left out.

    Args:
        path: the path of the HDF5 file.

    Example:
        >>> TrajectoryBuffer.from_episodes(read.d4rl("hopper.hdf5"))  # doctest: +SKIP
    """
    file = files.existing(path)
    return Reader(partial(_episodes, file), partial(_lengths, file))


def _stops(data: Any) -> np.ndarray:
    is_last = arrays.flags("terminals", data["terminals"][:])
    if "timeouts" in data:
        is_last |= arrays.flags("timeouts", data["timeouts"][:])
    return arrays.stops_after(is_last)


def _lengths(file: Path) -> list[int]:
    with files.reading(file), files.library("h5py").File(file) as data:
        return arrays.lengths_of(_stops(data))


def _episodes(file: Path) -> Iterator[Episode]:
    with files.reading(file), files.library("h5py").File(file) as data:
        columns = files.hdf5_arrays(data, file.parent, leave_out=("metadata",))
        arrays.count_rows(columns)
        for rows in arrays.split(columns, _stops(columns)):
            if "next_observations" in rows:
                jumps = arrays.jumps(rows["observations"], rows["next_observations"])
                yield from map(_with_end_flags, arrays.split(rows, arrays.stops_after(jumps)))
            # A terminated step does not bootstrap, so it can repeat its own observation.
            elif rows["terminals"][-1]:
                final = np.concatenate([rows["observations"], rows["observations"][-1:]])
                yield _with_end_flags(rows) | {"observations": final}
            elif len(rows["terminals"]) > 1:
                steps = _with_end_flags(arrays.rows(rows, slice(-1)))
                yield steps | {"observations": rows["observations"]}


def _with_end_flags(rows: Episode) -> Episode:
    """Replaces an episode's "terminals" and "timeouts" with "terminated" and "truncated"."""
    steps = {name: x for name, x in rows.items() if name not in ("terminals", "timeouts")}
    return steps | arrays.ending(len(rows["rewards"]), terminated=rows["terminals"][-1].item())
