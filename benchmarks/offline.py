"""An offline run: a dataset's batches, and opening 2 GB in place."""

from __future__ import annotations

import tempfile

import torch
from harness import Report, main, race, resident
from tensordict import TensorDictBase
from torch.utils.data import DataLoader
from torchrl.data import LazyMemmapStorage

from torchrl_traj import TrajectoryBuffer

OFFSETS = {"observation.state": [-1, 0], "action": range(-1, 15)}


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
    main(batches, opening)
