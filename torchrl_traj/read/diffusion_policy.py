"""Reads Diffusion Policy's zarr stores.

The steps lie end to end in the group "data", and "meta/episode_ends" says where to split them.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays, files


def diffusion_policy(path: files.PathLike) -> Reader:
    """Reads the episodes of one of Diffusion Policy's zarr stores.

    Each episode has every array of the store's "data" group. It ends by truncation, and has no
    final observation.

    Args:
        path: the path of the store, which is a folder or a zip file.

    Example:
        >>> TrajectoryBuffer.from_episodes(read.diffusion_policy("pusht.zarr"))  # doctest: +SKIP
    """
    file = files.existing(path)
    return Reader(partial(_episodes, file), partial(_lengths, file))


def _lengths(file: Path) -> list[int]:
    with _opened(file) as root:
        return arrays.lengths_of(_without_pickle(root["meta/episode_ends"])[:])


def _episodes(file: Path) -> Iterator[Episode]:
    with _opened(file) as root:
        columns, stops = _columns(root["data"]), _without_pickle(root["meta/episode_ends"])[:]
        count = arrays.count_rows(columns)
        if (np.diff(stops, prepend=0) < 0).any() or stops[-1:].sum() != count:
            raise ValueError(
                "Its 'meta/episode_ends' must never decrease, and must end at the number of "
                f"steps, {count}."
            )
        for steps in arrays.split(columns, stops):
            yield steps | arrays.ending(arrays.count_rows(steps), terminated=False)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    zarr = files.library("zarr")
    stores = zarr.storage
    with files.reading(file):
        store = stores.LocalStore(file) if file.is_dir() else stores.ZipStore(file, mode="r")
        yield zarr.open_group(store, mode="r")
        store.close()


def _columns(group: Any) -> dict[str, Any]:
    found = {name: _without_pickle(array) for name, array in group.arrays()}
    return dict(sorted((found | {name: _columns(x) for name, x in group.groups()}).items()))


def _without_pickle(array: Any) -> Any:
    """Returns a zarr array, or raises if its metadata names the codec that unpickles data."""
    metadata = {name: x for name, x in array.metadata.to_dict().items() if name != "attributes"}
    if "pickle" in json.dumps(metadata, default=repr).lower():
        raise ValueError(
            f"Its array {array.path} is stored as a pickle, which could run any code when it is "
            "loaded. Save it again as a numeric array."
        )
    return array
