"""LeRobot's datasets: Parquet tables with a row for each step, and cameras beside them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays, files
from torchrl_traj.read.lerobot_cameras import Cameras
from torchrl_traj.read.lerobot_metadata import Metadata

_ROWS_AT_ONCE = 1 << 15


def lerobot(root: files.PathLike) -> LeRobot:
    """The episodes in the folder of a LeRobot dataset, of version 2.1 or 3.

    They have every column but the cameras, and the text of each step's "task". LeRobot stores no
    final observations, so pass ``next_keys`` to ``from_episodes``. The result's ``cameras`` method
    gives a transform that decodes a batch's frames.

    Example:
        >>> TrajectoryBuffer.from_episodes(read.lerobot("pusht/"), next_keys=())  # doctest: +SKIP
    """
    return LeRobot(Metadata(files.existing(root)))


class LeRobot(Reader):
    """What ``read.lerobot`` returns."""

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(partial(_episodes, metadata), metadata.lengths.tolist)
        self._metadata = metadata

    def cameras(
        self, names: str | Iterable[str] | None = None, offsets: Iterable[int] | None = None
    ) -> Cameras:
        """A transform that adds each camera to a batch, as uint8 ``[*batch, C, H, W]``.

        It finds the frames by the batch's "episode_index", "frame_index" and "timestamp". It keeps
        no file open between batches, so it can go to any worker. Padding gets zeros.

        Args:
            names: the cameras to decode; by default, all but those that record depth.
            offsets: steps before or after each step, such as ``[-1, 0]``. A camera is then
                ``[*batch, len(offsets), C, H, W]``. Beyond its episode, an offset gives the
                episode's first or last frame.
        """
        return Cameras(self._metadata, names, offsets)


def _episodes(metadata: Metadata) -> Iterator[Episode]:
    """Cuts the rows of all tables at the lengths that the metadata lists, and checks each cut."""
    listed = zip(metadata.numbers.tolist(), metadata.lengths.tolist())
    number, length = next(listed, (None, 0))
    held: Episode = {}  # The rows that have been read, and belong to episodes still to come.
    for table in metadata.tables:
        file = metadata.file(table)
        with files.reading(file):
            for block in _blocks(file, metadata):
                held = {n: np.concatenate([held[n], block[n]]) for n in held} if held else block
                while held and len(held["episode_index"]) >= length:
                    episode = arrays.rows(held, slice(length))
                    if number is None or (episode["episode_index"] != number).any():
                        raise ValueError(_unlike_the_metadata(number, length))
                    yield episode
                    is_used_up = len(held["episode_index"]) == length
                    held = {} if is_used_up else arrays.rows(held, slice(length, None))
                    number, length = next(listed, (None, 0))
    if number is not None:
        raise ValueError(f"{file} cannot be read. {_unlike_the_metadata(number, length)}")


def _unlike_the_metadata(number: int | None, length: int) -> str:
    if number is None:
        return "It has rows after the last episode that the metadata lists."
    return f"By the metadata, its next {length} rows are episode {number}, but they are not."


def _blocks(file: files.PathLike, metadata: Metadata) -> Iterator[Episode]:
    with files.library("pyarrow.parquet").ParquetFile(file, pre_buffer=False) as content:
        names = [name for name in content.schema_arrow.names if name not in metadata.cameras]
        for batch in content.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False):
            block = {name: _as_array(name, batch[name]) for name in names}
            tasks, task_of_row = np.unique(block["task_index"], return_inverse=True)
            texts = np.array([metadata.tasks[task] for task in tasks.tolist()], object)
            yield block | {"task": texts[task_of_row.reshape(-1)]}


def _as_array(name: str, column: Any) -> np.ndarray:
    """Nested lists become axes. Records, such as annotations in language, become JSON text."""
    pyarrow = files.library("pyarrow")
    levels = [column.storage if isinstance(column, pyarrow.ExtensionArray) else column]
    while hasattr(levels[-1], "value_lengths"):
        levels.append(levels[-1].flatten())
    *lists, values = levels
    if pyarrow.types.is_struct(values.type):
        return np.array([json.dumps(row, default=str) for row in column.to_pylist()], object)
    shape = [len(column)]
    for level in lists:
        sizes = level.value_lengths().to_numpy(zero_copy_only=False)
        if level.null_count or (sizes != sizes[:1]).any():
            raise ValueError(f"Its {name!r} does not have the same shape in every row.")
        shape.append(int(sizes[:1].sum()))
    if pyarrow.types.is_string(values.type) or pyarrow.types.is_large_string(values.type):
        values = values.fill_null("")
    return values.to_numpy(zero_copy_only=False, writable=True).reshape(shape)
