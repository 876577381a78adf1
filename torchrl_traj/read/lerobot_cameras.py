"""The transform that adds the frames of a LeRobot dataset's cameras to a batch."""

from __future__ import annotations

import io
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_traj.keys import keys_in_force, path_or_none
from torchrl_traj.read import files
from torchrl_traj.read.lerobot_metadata import Metadata
from torchrl_traj.read.video import frames_at

CHECKSUM = "dataset_checksum"
_FIELDS = (CHECKSUM, "episode_index", "frame_index", "timestamp")
# Pairs of a position in the list of requested frames, and that ``[H, W, C]`` frame.
Frames = Iterator[tuple[int, np.ndarray]]


class Cameras:
    """The transform that ``read.lerobot(...).cameras()`` returns.

    A frame that occurs several times in a batch is decoded only once.

    Attributes:
        out_keys: the names of the cameras, which are also the keys that it adds to a batch.
    """

    def __init__(
        self,
        metadata: Metadata,
        checksum: int,
        names: str | Iterable[str] | None,
        offsets: Iterable[int] | None,
    ) -> None:
        self._metadata, self._checksum = metadata, checksum
        in_colour = [name for name in metadata.cameras if not metadata.is_depth_camera(name)]
        self.out_keys = (
            in_colour if names is None else [names] if isinstance(names, str) else [*names]
        )
        if not self.out_keys or not set(self.out_keys) <= set(in_colour):
            raise KeyError(
                f"names must be one or more of the colour cameras of {metadata.root}, which are "
                f"{in_colour}, but got {self.out_keys}."
            )
        self._offsets = None if offsets is None else list(map(operator.index, offsets))
        if self._offsets == []:
            raise ValueError("offsets must have at least one step, such as [-1, 0], or be None.")
        for name in metadata.videos.keys() & self.out_keys:
            for video in set(metadata.videos[name].file):
                # Report a missing video here, and not in the middle of an epoch.
                metadata.file(video)
        self._first_rows = metadata.lengths.cumsum() - metadata.lengths
        # For cameras whose images are stored in the tables: the cumulative number of rows at the
        # end of each table.
        self._table_stops = np.zeros(0, np.int64)
        if set(self.out_keys) - metadata.videos.keys():
            self._table_stops = np.cumsum([_rows_in(metadata.file(x)) for x in metadata.tables])

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        is_real = _real_steps(batch)
        episode, frame, seconds = self._steps(batch, is_real)
        last = self._metadata.lengths[episode] - 1
        moves = (frame + np.array(self._offsets or [0])).clip(0, last) - frame
        rows, first, inverse = np.unique(
            self._first_rows[episode] + frame + moves, return_index=True, return_inverse=True
        )
        episodes = np.broadcast_to(episode, moves.shape).reshape(-1)[first]
        seconds = (seconds + moves / self._metadata.fps).reshape(-1)[first]
        window = [] if self._offsets is None else [len(self._offsets)]
        # For each step and offset, the position of its frame among the distinct frames. Padding
        # gets -1, which stands for a frame of zeros.
        frame_ids = np.full((len(is_real), moves.shape[1]), -1)
        frame_ids[is_real] = inverse.reshape(moves.shape)
        places = frame_ids.reshape(-1).tolist()
        for name in self.out_keys:
            is_video = name in self._metadata.videos
            found = (
                self._of_videos(name, episodes, seconds)
                if is_video
                else self._of_tables(name, rows)
            )
            by_place = dict(found)
            if not by_place:
                raise ValueError("The batch is all padding, so it has no frame to decode.")
            by_place[-1] = np.zeros_like(by_place[0])
            frames = torch.from_numpy(np.stack([by_place[place] for place in places]))
            # The channels stay last in memory, which spares a slow copy and suits convolutions.
            batch.set(name, frames.view(*batch.shape, *window, *frames.shape[1:]).movedim(-1, -3))
        return batch

    def _steps(self, batch: TensorDictBase, is_real: np.ndarray) -> list[np.ndarray]:
        """Returns three ``[steps, 1]`` arrays that locate the steps that are not padding.

        They are the episode's position in the metadata, the frame index, and the timestamp.
        """
        if lacking := [name for name in _FIELDS if name not in batch]:
            raise KeyError(
                f"The cameras need {lacking} to find each step's frames, but the batch lacks them. "
                "Keep those entries when you load the episodes."
            )
        checksum, number, frame, seconds = [
            batch[name].numpy(force=True).reshape(-1, 1)[is_real] for name in _FIELDS
        ]
        if (checksum != self._checksum).any():
            raise ValueError(
                f"These cameras belong to {self._metadata.root}, but the batch has steps of "
                "another dataset, or of this one before it was changed. Load each dataset into a "
                "buffer of its own, with its own cameras, and combine those in a MixedBuffer."
            )
        numbers, lengths = self._metadata.numbers, self._metadata.lengths
        episode = numbers.searchsorted(number).clip(max=len(numbers) - 1)
        is_unknown = (numbers[episode] != number) | (frame < 0) | (frame >= lengths[episode])
        if is_unknown.any():
            raise ValueError(
                f"The dataset in {self._metadata.root} has no frame {frame[is_unknown][0]} of an "
                f"episode {number[is_unknown][0]}. Do not change the steps' indices."
            )
        return [episode, frame, seconds]

    def _of_videos(self, name: str, episodes: np.ndarray, seconds: np.ndarray) -> Frames:
        """Yields the frames of camera ``name`` at ``seconds`` into each of ``episodes``."""
        video, tolerance = self._metadata.videos[name], 0.5 / self._metadata.fps
        names, times = video.file[episodes], video.start[episodes] + seconds
        for own_name in dict.fromkeys(names):
            file, places = self._metadata.file(own_name), np.flatnonzero(names == own_name)
            with files.reading(file):
                is_beyond = times[places] > video.stop[episodes[places]] - tolerance
                if is_beyond.any():
                    number = self._metadata.numbers[episodes[places][is_beyond][0]]
                    raise ValueError(
                        f"It has fewer frames of episode {number} than that episode has steps."
                    )
                places = places[times[places].argsort()]
                yield from zip(places.tolist(), frames_at(file, times[places].tolist(), tolerance))

    def _of_tables(self, name: str, rows: np.ndarray) -> Frames:
        """Yields the images that the tables hold at ``rows``, which count over all tables.

        Parquet can only be read by whole row groups, so each group is read once for a batch.
        """
        for table, places, rows_in_table in _grouped(rows, self._table_stops):
            file = self._metadata.file(self._metadata.tables[table])
            with files.reading(file), files.library("pyarrow.parquet").ParquetFile(file) as content:
                sizes = [
                    content.metadata.row_group(n).num_rows for n in range(content.num_row_groups)
                ]
                for group, own, rows_in_group in _grouped(rows_in_table, np.cumsum(sizes)):
                    column = content.read_row_group(group, [name], use_threads=False)[name]
                    images = map(self._image, column.take(rows_in_group).to_pylist())
                    yield from zip(places[own].tolist(), images)

    def _image(self, cell: dict[str, Any]) -> np.ndarray:
        """Decodes a table cell, which holds either the bytes of an image file or its name."""
        source = io.BytesIO(cell["bytes"]) if cell["bytes"] else self._metadata.file(cell["path"])
        with files.library("PIL.Image").open(source, formats=["PNG", "JPEG"]) as image:
            pixels = np.asarray(image.convert("RGB") if image.mode == "P" else image)
        if pixels.dtype != np.uint8:
            raise ValueError(
                f"It has an image of dtype {pixels.dtype}, but only uint8 images are supported."
            )
        return np.atleast_3d(pixels)


def _real_steps(batch: TensorDictBase) -> np.ndarray:
    """Returns a bool for each step of the flattened batch, which is False on padding."""
    path = path_or_none(keys_in_force(None), "mask")
    mask = None if path is None else batch.get(path, None)
    if mask is None:
        return np.ones(batch.numel(), bool)
    is_real = mask.reshape(batch.numel(), -1).any(1)
    # Burn-in steps are masked for the loss, but the network still needs their frames.
    if "burn_in_mask" in batch:
        is_real |= batch["burn_in_mask"].reshape(-1)
    return is_real.numpy(force=True).astype(bool)


def _rows_in(table: Path) -> int:
    with files.reading(table):
        return files.library("pyarrow.parquet").read_metadata(table).num_rows


def _grouped(rows: np.ndarray, stops: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Sorts ``rows`` into consecutive groups, where ``stops`` has the row after each group's last.

    For each group that holds some of them, yields the group's number, their positions in ``rows``,
    and their row numbers within the group.
    """
    groups = stops.searchsorted(rows, side="right")
    for group in np.unique(groups).tolist():
        places = np.flatnonzero(groups == group)
        yield group, places, rows[places] - (stops[group - 1] if group else 0)
