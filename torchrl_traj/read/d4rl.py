"""D4RL's HDF5 files: all steps end to end, with "terminals" and "timeouts" at episode ends."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays, files


def d4rl(path: files.PathLike) -> Reader:
    """The episodes of one of D4RL's HDF5 files, with next observations.

    If the file has no "next_observations", each step takes the following step's observation. An
    episode's last step is then left out, unless it is terminated. If the file has them, an episode
    also ends where one is not the following step's observation. "metadata" is left out.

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
            elif rows["terminals"][-1]:  # Nothing bootstraps here, so the last observation serves.
                final = np.concatenate([rows["observations"], rows["observations"][-1:]])
                yield _with_end_flags(rows) | {"observations": final}
            elif len(rows["terminals"]) > 1:
                steps = _with_end_flags(arrays.rows(rows, slice(-1)))
                yield steps | {"observations": rows["observations"]}


def _with_end_flags(rows: Episode) -> Episode:
    steps = {name: x for name, x in rows.items() if name not in ("terminals", "timeouts")}
    return steps | arrays.ending(len(rows["rewards"]), terminated=rows["terminals"][-1].item())
