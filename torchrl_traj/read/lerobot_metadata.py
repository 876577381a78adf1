"""Reads a LeRobot dataset's "meta" folder, which says where each episode's data is stored."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchrl_traj.read import files

_VERSIONS = ("v2.0", "v2.1", "v3.0")  # The first two differ only in their statistics.


class Video(NamedTuple):
    """Says where one camera's frames are stored. Each field has one element for each episode."""

    file: np.ndarray  # The name of the video file, relative to the dataset's folder.
    start: np.ndarray  # The time in that file at which the episode begins, in seconds.
    stop: np.ndarray  # The time at which the next episode in that file may begin.


class Metadata:
    """The metadata of a dataset. Its arrays have one element for each episode, in table order."""

    numbers: np.ndarray  # The "episode_index" of each episode.
    lengths: np.ndarray
    tables: list[str]  # The names of the Parquet files that hold the steps, in order.
    tasks: dict[int, str]  # The text of each task, by its "task_index".
    videos: dict[str, Video]  # The videos of each camera, by the camera's name.

    def __init__(self, root: Path) -> None:
        self.root, file = root, files.existing(root / "meta/info.json")
        with files.reading(file):
            info = json.loads(file.read_bytes())
            version, storage = info["codebase_version"], info.get("storage_format")
            if version not in _VERSIONS or storage not in (None, "lerobot"):
                raise ValueError(
                    f"It has version {version} and storage format {storage}, but this reader "
                    f"supports only versions {', '.join(_VERSIONS)}, stored in Parquet and MP4 "
                    "files."
                )
            self.fps, self.features = float(info["fps"]), info["features"]
            kinds = {name: feature["dtype"] for name, feature in self.features.items()}
            self.cameras = [name for name, kind in kinds.items() if kind in ("video", "image")]
            video_cameras = [name for name in self.cameras if kinds[name] == "video"]
            read_episodes = self._read_version_3 if version == "v3.0" else self._read_version_2
            read_episodes(info, video_cameras)
            if len(self.numbers) != info["total_episodes"]:
                raise ValueError(
                    f"It counts {info['total_episodes']} episodes, but {len(self.numbers)} are "
                    f"listed in {file.parent}."
                )

    def _read_version_2(self, info: dict[str, Any], video_cameras: list[str]) -> None:
        """Reads the metadata of version 2, in which each episode has its own table and videos."""
        tasks = _json_lines(self.root / "meta/tasks.jsonl", "task_index", "task")
        lengths = _json_lines(self.root / "meta/episodes.jsonl", "episode_index", "length")
        self.tasks, numbers = tasks, sorted(lengths)
        self.numbers = np.array(numbers, np.int64)
        self.lengths = np.array([lengths[number] for number in numbers], np.int64)
        places = [{"episode_index": n, "episode_chunk": n // info["chunks_size"]} for n in numbers]
        self.tables = [info["data_path"].format(**place) for place in places]
        start, stop = np.zeros(len(numbers)), np.full(len(numbers), np.inf)
        self.videos = {}
        for name in video_cameras:
            names = [info["video_path"].format(video_key=name, **place) for place in places]
            self.videos[name] = Video(np.array(names, object), start, stop)

    def _read_version_3(self, info: dict[str, Any], video_cameras: list[str]) -> None:
        """Reads the metadata of version 3, in which many episodes share a table and a video."""
        tasks = _parquet_columns([self.root / "meta/tasks.parquet"], None)
        # The task's text is the index of a pandas table. Only later releases of LeRobot give that
        # index a name.
        texts = tasks["task" if "task" in tasks else "__index_level_0__"]
        self.tasks = dict(zip(tasks["task_index"].tolist(), texts))

        fields = ["episode_index", "length", "data/chunk_index", "data/file_index"]
        of_videos = "chunk_index", "file_index", "from_timestamp", "to_timestamp"
        fields += [f"videos/{name}/{field}" for name in video_cameras for field in of_videos]
        listed = sorted((self.root / "meta/episodes").glob("*/[!.]*.parquet"))
        if not listed:
            raise FileNotFoundError(f"{self.root / 'meta/episodes'} holds no Parquet files.")
        episodes = _parquet_columns(listed, fields)
        order = episodes["episode_index"].argsort()
        episodes = {field: x[order] for field, x in episodes.items()}
        self.numbers = episodes["episode_index"].astype(np.int64)
        self.lengths = episodes["length"].astype(np.int64)

        def names(template: str, group: str, **more: str) -> list[str]:
            places = zip(episodes[f"{group}/chunk_index"], episodes[f"{group}/file_index"])
            return [
                template.format(chunk_index=int(chunk), file_index=int(file), **more)
                for chunk, file in places
            ]

        self.tables = list(dict.fromkeys(names(info["data_path"], "data")))
        self.videos = {
            name: Video(
                file=np.array(names(info["video_path"], f"videos/{name}", video_key=name), object),
                start=episodes[f"videos/{name}/from_timestamp"],
                stop=episodes[f"videos/{name}/to_timestamp"],
            )
            for name in video_cameras
        }

    def file(self, name: str) -> Path:
        """Returns the path of a dataset's file. Raises if it is missing or outside the root."""
        return files.existing(files.inside(self.root, name))

    def is_depth_camera(self, name: str) -> bool:
        about = self.features[name].get("info") or self.features[name].get("video_info") or {}
        return bool(about.get("is_depth_map") or about.get("video.is_depth_map"))


def _json_lines(file: Path, key: str, value: str) -> dict[int, Any]:
    """Returns a dict from the field ``key`` to the field ``value`` of each line of a JSONL file."""
    with files.reading(file), file.open(encoding="utf-8-sig") as lines:
        return {row[key]: row[value] for row in map(json.loads, filter(str.strip, lines))}


def _parquet_columns(found: list[Path], names: list[str] | None) -> dict[str, np.ndarray]:
    """Returns the columns ``names`` (all of them, for None), concatenated over the files."""
    parts = []
    for file in found:
        with files.reading(file), files.library("pyarrow.parquet").ParquetFile(file) as content:
            table = content.read(names)
            parts.append({name: table[name].to_numpy() for name in names or table.column_names})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
