"""Reads LeRobot's datasets: Parquet tables with a row for each step, and their cameras."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from torchrl_traj.datasets.reader import Episode, Reader
from torchrl_traj.read import arrays, files
from torchrl_traj.read.lerobot_cameras import CHECKSUM, Cameras
from torchrl_traj.read.lerobot_metadata import Metadata

_ROWS_AT_ONCE = 1 << 15


def lerobot(root: files.PathLike) -> LeRobot:
    """Reads the episodes of a LeRobot dataset of version 2.1 or 3.

    Each episode has every column except the cameras, the text of each step's "task", and a
    "dataset_checksum" by which the cameras recognize their own dataset's steps. LeRobot stores no
    final observations, so pass ``next_keys`` to ``from_episodes``. To get camera frames, call the
    result's ``cameras`` method, which returns a transform that decodes the frames of each batch.

    Args:
        root: the path of the dataset's folder, which contains "meta/info.json".

    Example:
        >>> TrajectoryBuffer.from_episodes(read.lerobot("pusht/"), next_keys=())  # doctest: +SKIP
    """
    return LeRobot(Metadata(files.existing(root)))


class LeRobot(Reader):
    """The reader that ``read.lerobot`` returns. It iterates over episodes, and decodes cameras."""

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(partial(_episodes, metadata), metadata.lengths.tolist)
        self._metadata = metadata

    def cameras(
        self, names: str | Iterable[str] | None = None, offsets: Iterable[int] | None = None
    ) -> Cameras:
        """Returns a transform that adds each camera to a batch, as uint8 ``[*batch, C, H, W]``.

        The transform finds the frames by the batch's "episode_index", "frame_index" and
        "timestamp", and raises if its "dataset_checksum" is that of another dataset. It keeps no
        file open between batches, so it can be sent to any worker process. Padding steps get frames
        of zeros.

        Args:
            names: the cameras to decode. By default, all are decoded except depth cameras.
            offsets: the frames to give for each step, counted in steps from it, such as
                ``[-1, 0]``. Each camera is then shaped ``[*batch, len(offsets), C, H, W]``. An
                offset that falls outside the episode gives the episode's first or last frame.
        """
        first_episode = next(_split_tables(self._metadata), {})
        return Cameras(self._metadata, _checksum(self._metadata, first_episode), names, offsets)


def _episodes(metadata: Metadata) -> Iterator[Episode]:
    checksum = None
    for episode in _split_tables(metadata):
        if checksum is None:
            checksum = _checksum(metadata, episode)
        yield episode | {CHECKSUM: np.full(len(episode["episode_index"]), checksum, np.int64)}


def _checksum(metadata: Metadata, first_episode: Episode) -> int:
    """Returns a checksum of the episodes' lengths, and of the numbers in the first episode.

    LeRobot gives a dataset no identifier, and each numbers its episodes from 0. The lengths alone
    are not enough, since simulated datasets often have the same ones. The path would change when
    the dataset is moved.
    """
    checksum = zlib.crc32(metadata.lengths.tobytes())
    for _, column in sorted(first_episode.items()):
        if column.dtype != object:
            checksum = zlib.crc32(column.tobytes(), checksum)
    return checksum


def _split_tables(metadata: Metadata) -> Iterator[Episode]:
    """Splits the tables' rows at the metadata's episode lengths, and checks each split."""
    listed = zip(metadata.numbers.tolist(), metadata.lengths.tolist())
    number, length = next(listed, (None, 0))
    held: Episode = {}  # These rows have been read, and belong to episodes not yet yielded.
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
    """Returns the message for a table whose rows disagree with the metadata."""
    if number is None:
        return "It has rows after the last episode that the metadata lists."
    return (
        f"The metadata says that its next {length} rows are episode {number}, but they are missing "
        "or have another 'episode_index'."
    )


def _blocks(file: files.PathLike, metadata: Metadata) -> Iterator[Episode]:
    """Yields a table's rows in blocks, without the cameras and with each row's "task" text."""
    with files.library("pyarrow.parquet").ParquetFile(file, pre_buffer=False) as content:
        names = [name for name in content.schema_arrow.names if name not in metadata.cameras]
        for batch in content.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False):
            block = {name: _as_array(name, batch[name]) for name in names}
            tasks, task_of_row = np.unique(block["task_index"], return_inverse=True)
            texts = np.array([metadata.tasks[task] for task in tasks.tolist()], object)
            yield block | {"task": texts[task_of_row.reshape(-1)]}


def _as_array(name: str, column: Any) -> np.ndarray:
    """Converts an Arrow column to NumPy. Nested lists become axes.

    Records, such as language annotations, become JSON text.
    """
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
            raise ValueError(f"Its column {name!r} does not have the same shape in every row.")
        shape.append(int(sizes[:1].sum()))
    if pyarrow.types.is_string(values.type) or pyarrow.types.is_large_string(values.type):
        values = values.fill_null("")
    return values.to_numpy(zero_copy_only=False, writable=True).reshape(shape)
