"""The readers: beside their libraries' bare reads, beside LeRobot's cameras, and their memory."""

from __future__ import annotations

import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from harness import Report, main, peak, race
from torch.utils.data import default_collate

from torchrl_traj import TrajectoryBuffer, read

CAMERA, FPS = "observation.images.top", 10
OFFSETS = {"observation.state": [-1, 0], "action": range(-1, 15)}
LEROBOT_LENGTH, D4RL_LENGTH, EPISODES_IN_A_TABLE = 250, 1000, 2000


def write_d4rl(folder: Path, steps: int) -> Path:
    """HalfCheetah's sizes, compressed as D4RL's own scripts do it."""
    rng = np.random.default_rng(0)
    states = rng.standard_normal((steps + 1, 17), np.float32)
    columns = {"observations": states[:-1], "next_observations": states[1:]}
    columns |= {"actions": states[1:, :6], "rewards": states[1:, 0]}
    columns |= {"terminals": np.zeros(steps, bool)}
    columns |= {"timeouts": np.arange(steps) % D4RL_LENGTH == D4RL_LENGTH - 1}
    with h5py.File(folder / "d4rl.hdf5", "w") as file:
        for name, x in columns.items():
            file.create_dataset(name, data=x, compression="gzip")
    return folder / "d4rl.hdf5"


def write_lerobot_tables(root: Path, steps: int) -> Path:
    """Version 3, with a row group for each episode as LeRobot writes it, and no camera."""
    rng, count = np.random.default_rng(0), steps // LEROBOT_LENGTH
    numbers, t = np.arange(count), np.arange(steps)
    columns: dict[str, Any] = {
        name: pyarrow.FixedSizeListArray.from_arrays(rng.random(steps * 14, np.float32), 14)
        for name in OFFSETS
    }
    columns |= {"frame_index": t % LEROBOT_LENGTH, "episode_index": t // LEROBOT_LENGTH, "index": t}
    columns |= {"timestamp": np.float32(t % LEROBOT_LENGTH / FPS), "task_index": t * 0}
    episodes = {"episode_index": numbers, "length": np.full(count, LEROBOT_LENGTH)}
    episodes |= {"data/chunk_index": numbers * 0, "data/file_index": numbers // EPISODES_IN_A_TABLE}
    for folder in ("data", "meta/episodes/0"):
        (root / folder).mkdir(parents=True)
    write, size = pyarrow.parquet.write_table, EPISODES_IN_A_TABLE * LEROBOT_LENGTH
    for number, start in enumerate(range(0, steps, size)):
        part = pyarrow.table(columns).slice(start, size)
        write(part, root / f"data/{number:03}.parquet", row_group_size=LEROBOT_LENGTH)
    write(pyarrow.table(episodes), root / "meta/episodes/0/0.parquet")
    write(pyarrow.table({"task_index": [0], "task": ["move"]}), root / "meta/tasks.parquet")
    info = {"codebase_version": "v3.0", "fps": FPS, "features": {}, "total_episodes": count}
    info["data_path"] = "data/{file_index:03d}.parquet"
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def bare_d4rl(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return {name: x[:] for name, x in file.items()}["actions"]


def bare_lerobot(root: Path) -> np.ndarray:
    """File by file, which is faster than ``read_table`` of the folder."""
    files = map(pyarrow.parquet.ParquetFile, sorted((root / "data").iterdir()))
    table = pyarrow.concat_tables([file.read(use_threads=False) for file in files])
    return table["action"].combine_chunks().flatten().to_numpy()


FORMATS = {
    "D4RL": (write_d4rl, bare_d4rl, read.d4rl),
    "LeRobot": (write_lerobot_tables, bare_lerobot, read.lerobot),
}


def tables(report: Report, device: str) -> None:
    rows = []
    for name, (write, bare, reader) in FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            rows.append({"format": name} | _beside_bare(write(Path(folder), 10**6), bare, reader))
        report.at_most(f"reading {name}, over a bare read", rows[-1]["reader / bare"], 3)
    report.table("Reading 1M steps", rows)


def _beside_bare(path: Path, bare: Callable, reader: Callable) -> dict[str, float]:
    def loaded() -> TrajectoryBuffer:
        return TrajectoryBuffer.from_episodes(reader(path), next_keys=())

    assert np.array_equal(loaded()["action"].view(-1), bare(path).reshape(-1))
    runners = {"bare": lambda: bare(path), "reader": lambda: sum(1 for _ in reader(path))}
    times = race(runners | {"from_episodes": loaded}, rounds=5)
    ratios = {f"{name} / bare": times[name] / times["bare"] for name in ("reader", "from_episodes")}
    return {"bare, ms": times["bare"] * 1e3} | ratios


def _beyond_the_buffer(reader: Callable, path: Path) -> float:
    """The most megabytes that loading needs beside the buffer. It runs in a new process."""
    TrajectoryBuffer.from_episodes([next(iter(reader(path)))], next_keys=())  # Loads the kernels.
    kept = []
    used = peak(lambda: kept.append(TrajectoryBuffer.from_episodes(reader(path), next_keys=())))
    columns = sum(x.nbytes for x in kept[0].storage[:].values(True, True))
    return (used - columns - 5 * len(kept[0])) / 1e6  # A buffer has 5 more bytes for each step.


def memory(report: Report, device: str) -> None:
    rows = []
    for name, (write, _, reader) in FORMATS.items():
        found = {}
        for steps in (500_000, 5_000_000):
            context = multiprocessing.get_context("spawn")
            with tempfile.TemporaryDirectory() as folder, context.Pool(1) as pool:
                path = write(Path(folder), steps)
                found[f"{steps:,} steps"] = pool.apply(_beyond_the_buffer, (reader, path))
        rows.append({"format": name} | found)
        small, large = found.values()
        report.at_most(f"memory of {name}'s reader, at ten times the episodes", large / small, 1.25)
    report.table("MB at the peak of from_episodes, beyond the buffer", rows)


def _write_with_camera(lerobot: Any, root: Path) -> None:
    """PushT's sizes: 96×96 frames in LeRobot's default codec."""
    features = {name: {"dtype": "float32", "shape": (14,), "names": None} for name in OFFSETS}
    axes = ["height", "width", "channels"]
    features[CAMERA] = {"dtype": "video", "shape": (96, 96, 3), "names": axes}
    writer = lerobot.LeRobotDataset.create("local/benchmark", FPS, features=features, root=root)
    for number in range(20):
        for t in range(100):
            image = np.zeros((96, 96, 3), np.uint8)
            image[t // 2 : t // 2 + 16, 4 * number : 4 * number + 16] = 255
            frame = {name: torch.randn(14).numpy() for name in OFFSETS}
            writer.add_frame(frame | {CAMERA: image, "task": "move"})
        writer.save_episode()
    writer.finalize()


def camera(report: Report, device: str) -> None:
    if (lerobot := report.peer("lerobot.datasets.lerobot_dataset")) is None:
        return
    with tempfile.TemporaryDirectory() as folder:
        _write_with_camera(lerobot, root := Path(folder, "dataset"))
        robot = read.lerobot(root)
        cameras = robot.cameras(offsets=[-1, 0])
        ours = TrajectoryBuffer.from_episodes(
            robot, next_keys=(), offsets=OFFSETS, transform=cameras
        ).dataset()
        items = torch.randint(len(ours), (64,)).tolist()
        open_files = len(os.listdir("/proc/self/fd"))
        found = ours.__getitems__(items)
        report.at_most(
            "files left open by a batch", len(os.listdir("/proc/self/fd")) - open_files, 1
        )

        seconds = {name: [x / FPS for x in steps] for name, steps in OFFSETS.items()}
        options = {"delta_timestamps": seconds | {CAMERA: [-1 / FPS, 0]}, "return_uint8": True}
        runners = {"ours, with PyAV": lambda: ours.__getitems__(items)}
        for decoder in ("pyav", "torchcodec"):
            theirs = lerobot.LeRobotDataset(
                "local/benchmark", root=root, video_backend=decoder, **options
            )
            runners[decoder] = lambda theirs=theirs: default_collate(theirs.__getitems__(items))
            expected = runners[decoder]()
            assert torch.equal(found["action_window"], expected["action"])
            assert (found[CAMERA].int() - expected[CAMERA]).abs().max() <= 2
        times = race(runners)
    report.table("A batch of 64 with two frames, ms", [{n: t * 1e3 for n, t in times.items()}])
    speed = times["pyav"] / times["ours, with PyAV"]
    report.at_least("a batch with a camera, speed over LeRobotDataset with PyAV", speed, 10)


if __name__ == "__main__":
    main(tables, memory, camera)
