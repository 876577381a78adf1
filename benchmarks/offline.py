"""An offline run: a dataset's batches, a camera beside LeRobot, and opening 2 GB in place."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import Report, main, race, resident
from tensordict import TensorDictBase
from torch.utils.data import DataLoader, Dataset, default_collate
from torchrl.data import LazyMemmapStorage

from torchrl_traj import TrajectoryBuffer

OFFSETS = {"observation.state": [-1, 0], "action": range(-1, 15)}
CAMERA, FPS = "observation.images.top", 10


def episode(length: int, width: int = 14) -> dict:
    return {"observation.state": torch.randn(length, width), "action": torch.randn(length, 14)}


def batches(report: Report, device: str) -> None:
    given = [episode(200) for _ in range(500)]
    buffer = TrajectoryBuffer.from_episodes(given, next_keys=(), offsets=OFFSETS, device=device)
    dataset = buffer.dataset()
    assert torch.equal(dataset[201]["action_window"].cpu(), given[1]["action"][:16])
    items = torch.randint(len(dataset), (1000, 64)).tolist()  # as a DataLoader's sampler gives them

    def read() -> TensorDictBase:
        items.append(items.pop(0))
        return dataset.__getitems__(items[0])

    times = race({"__getitems__": read, "sample": lambda: buffer.sample(64)}, rounds=21)
    report.table("64 steps with two windows, µs", [{name: t * 1e6 for name, t in times.items()}])
    report.at_most("__getitems__ / sample", times["__getitems__"] / times["sample"], 1.3)


class Video:
    """Decodes each distinct frame of a batch once, in one call of LeRobot's own decoder."""

    def __init__(self, decoder: object) -> None:
        self.decoder = decoder

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        numbers, places = batch["dataset_index_window"].unique(return_inverse=True)
        return batch.set(CAMERA, self.decoder.get_frames_at(numbers).data[places] / 255)


def camera(report: Report, device: str) -> None:
    """PushT's sizes: 96×96 frames in LeRobot's default codec, and a window of two of them."""
    lerobot, codec = map(report.peer, ("lerobot.datasets.lerobot_dataset", "torchcodec.decoders"))
    if lerobot is None or codec is None:
        return
    import pyarrow.parquet

    features = {name: {"dtype": "float32", "shape": (14,), "names": None} for name in OFFSETS}
    axes = ["height", "width", "channels"]
    features[CAMERA] = {"dtype": "video", "shape": (96, 96, 3), "names": axes}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "dataset")
        writer = lerobot.LeRobotDataset.create("local/benchmark", FPS, features, root=root)
        for number in range(20):
            steps = episode(100)
            for t in range(100):
                image = np.zeros((96, 96, 3), np.uint8)
                image[t // 2 : t // 2 + 16, 4 * number : 4 * number + 16] = 255
                frame = {name: x[t].numpy() for name, x in steps.items()}
                writer.add_frame(frame | {CAMERA: image, "task": "move"})
            writer.save_episode()
        writer.finalize()

        table = pyarrow.parquet.read_table(root / "data")
        columns = {name: np.stack(table[name].to_numpy()) for name in table.column_names}
        (video,) = root.rglob("*.mp4")
        decode = Video(codec.VideoDecoder(video, seek_mode="approximate"))
        rows = []
        for with_camera in (True, False):
            offsets = OFFSETS | ({CAMERA: [-1, 0]} if with_camera else {})
            seconds = {name: [x / FPS for x in steps] for name, steps in offsets.items()}
            theirs = lerobot.LeRobotDataset("local/benchmark", root, delta_timestamps=seconds)
            if not with_camera:
                del theirs.meta.info["features"][CAMERA]
            ours = TrajectoryBuffer.from_episodes(
                columns,
                next_keys=(),
                offsets=OFFSETS | {"dataset_index": [-1, 0]},
                transform=decode if with_camera else None,
            )
            rows.append({"camera": with_camera} | _beside(ours.dataset(), theirs))
    report.table("A batch of 64 with windows, beside LeRobotDataset", rows)
    report.at_least("a batch with a camera, speed over LeRobotDataset", rows[0]["speed-up"], 3)


def _beside(ours: Dataset, theirs: Dataset) -> dict[str, float]:
    items = torch.randint(len(ours), (64,)).tolist()
    runners = {
        "ours": lambda: ours.__getitems__(items),
        "LeRobot": lambda: default_collate([theirs[item] for item in items]),
    }
    found, expected = runners["ours"](), runners["LeRobot"]()
    assert torch.equal(found["action_window"], expected["action"])
    assert CAMERA not in expected or torch.allclose(found[CAMERA], expected[CAMERA])
    times = race(runners)
    milliseconds = {f"{name}, ms": t * 1e3 for name, t in times.items()}
    return milliseconds | {"speed-up": times["LeRobot"] / times["ours"]}


def _with_memory(batch: TensorDictBase) -> int:
    assert batch["action_window"].shape == (64, 16, 14)
    return resident("RssAnon")


def opening(report: Report, device: str) -> None:
    """Private memory is RssAnon. The pages of mapped files are the system's, to keep or drop."""
    if device != "cpu":
        return
    rows = []
    for steps in (200_000, 2_000_000):  # of 1 kB
        with tempfile.TemporaryDirectory() as folder:
            given = (episode(200, width=241) for _ in range(steps // 200))
            storage = LazyMemmapStorage(steps, ndim=2)
            TrajectoryBuffer.from_episodes(given, next_keys=(), storage=storage).dumps(folder)
            del storage
            TrajectoryBuffer.open(folder, verify=False, offsets=OFFSETS).sample(
                64
            )  # Loads kernels.
            private, mapped = resident("RssAnon"), resident("RssFile")
            buffer = TrajectoryBuffer.open(folder, verify=False, offsets=OFFSETS)
            row = {"steps": steps, "mapped by open, MB": (resident("RssFile") - mapped) / 1e6}
            dataset = buffer.dataset()
            dataset.__getitems__(torch.randint(steps, (64,)).tolist())
            row["private, MB"] = (resident("RssAnon") - private) / 1e6
            for start in ("fork", "spawn"):
                loader = DataLoader(
                    dataset,
                    batch_size=64,
                    sampler=torch.randint(steps, (6400,)).numpy(),
                    collate_fn=_with_memory,
                    num_workers=1,
                    multiprocessing_context=start,
                )
                row[f"a worker under {start}, MB"] = max(loader) / 1e6
            rows.append(row)
    report.table("open(verify=False), dataset() and a first batch; then 100 in a worker", rows)
    small, large = rows
    report.at_most("MB of private memory to open 2 GB", large["private, MB"], 100)
    growth = max(large[name] - small[name] for name in large if name.startswith("a worker"))
    report.at_most("MB more for a worker, at ten times the steps", growth, 5)


if __name__ == "__main__":
    main(batches, camera, opening)
