"""Reads robomimic's and LIBERO's HDF5 files, which have a group "data/demo_N" for each episode."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays, files


def robomimic(path: files.PathLike) -> Reader:
    """Reads the demonstrations of a robomimic or LIBERO HDF5 file, in the order of their numbers.

    Each demonstration is one episode. It is terminated if "dones" is set at its last step, and is
    truncated otherwise. At earlier steps, "dones" marks success and does not end the episode, so
    the whole entry is kept under the name "success".

    Args:
        path: the path of the HDF5 file.

    Example:
        >>> TrajectoryBuffer.from_episodes(read.robomimic("lift.hdf5"))  # doctest: +SKIP
    """
    file = files.existing(path)
    return Reader(partial(_episodes, file), partial(_lengths, file))


def _lengths(file: Path) -> list[int]:
    with files.reading(file), files.library("h5py").File(file) as content:
        return [len(demo["actions"]) for demo in content["data"].values()]


def _episodes(file: Path) -> Iterator[Episode]:
    with files.reading(file), files.library("h5py").File(file) as content:
        demos = content["data"]
        for name in sorted(demos, key=files.by_number):
            if not len(demos[name]["actions"]):
                continue
            episode = arrays.rows(files.hdf5_arrays(demos[name], file.parent), slice(None))
            steps, terminated = arrays.count_rows(episode), False
            if "dones" in episode:
                dones = arrays.flags("dones", episode.pop("dones"))
                episode.setdefault("success", dones)
                terminated = dones[-1]
            yield episode | arrays.ending(steps, terminated)
