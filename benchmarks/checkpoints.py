"""``dumps`` and ``loads`` of 2 GB: their time beside a plain copy, their memory and descriptors."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import Report, main, race, resident, steps
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage

from torchrl_traj import HistoryWindows, PrioritizedStepSampler, TrajectoryBuffer

BYTES, LANES = 2 << 30, 64


def filled(make: Callable[[int], TrajectoryBuffer], width: int, stored: int) -> TrajectoryBuffer:
    """A wrapped buffer of 2 GB, of whose steps' observations ``stored`` take up room."""
    data = steps(LANES, 256, width=width)
    buffer = make(BYTES // (4 * (stored * width + 7) + 2))
    for _ in range(buffer.storage.max_size // data.numel() + 2):
        buffer.extend(data, continues=False)
    return buffer


def speed(report: Report, device: str) -> None:
    saved = filled(partial(TrajectoryBuffer, device=device), width=17, stored=2)
    loaded = TrajectoryBuffer(saved.storage.max_size, device=device)
    columns = list(saved.storage[:].values(True, True))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def plain_copy() -> None:
            for number, column in enumerate(columns):
                with (folder / "new").open("wb") as file:
                    file.write(column.cpu().numpy().data)
                    file.flush()
                    os.fsync(file.fileno())
                (folder / "new").replace(folder / f"{number}.bin")

        runners = {
            "dumps": partial(saved.dumps, folder / "saved"),
            "loads": partial(loaded.loads, folder / "saved"),
            "plain copy": plain_copy,
        }
        times = race(runners, rounds=5)
    assert all(map(torch.equal, columns, loaded.storage[:].values(True, True)))
    report.table("A buffer of 2 GB, seconds", [times])
    for name in ("dumps", "loads"):
        report.at_most(f"{name} / a plain copy with syncs", times[name] / times["plain copy"], 1.5)


def greatest(measure: Callable[[], int], work: Callable[[], Any]) -> int:
    """How far ``measure`` rises during ``work``, by a look every millisecond."""
    seen, done = [measure()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            seen.append(measure())

    (watcher := threading.Thread(target=watch)).start()
    work()
    done.set()
    watcher.join()
    return max(seen) - seen[0]


def own_memory() -> int:
    """Without the pages of mapped files, which the system takes back when it needs them."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def memory(report: Report, device: str) -> None:
    """For memmaps with history windows, ``store_once`` and priorities."""

    def make(capacity: int) -> TrajectoryBuffer:
        return TrajectoryBuffer(
            storage=LazyMemmapStorage(capacity, ndim=2),
            sampler=PrioritizedStepSampler(),
            history=HistoryWindows({"observation": 2}),
            store_once=["observation"],
        )

    rows = []
    for width in (400, 33):
        saved = filled(make, width, stored=1)
        saved.update_priority(torch.tensor([[0, 0]]), 2.0)
        loaded, row = make(saved.storage.max_size), {"steps": len(saved)}
        with tempfile.TemporaryDirectory() as folder:
            for name, work in {"dumps": saved.dumps, "loads": loaded.loads}.items():
                resident()
                row[f"{name}, MB"] = greatest(own_memory, partial(work, folder)) / 1e6
        assert torch.equal(loaded[:, 5]["next", "observation"], saved[:, 5]["next", "observation"])
        rows.append(row)
    report.table("Memory that saving and loading a memmap of 2 GB take", rows)
    most = max(row[f"{name}, MB"] for row in rows for name in ("dumps", "loads"))
    report.at_most("MB for dumps or loads of a memmap", most, 100)


def descriptors(report: Report, device: str) -> None:
    def count() -> int:
        return len(os.listdir("/proc/self/fd"))

    rows = []
    for keys in (10, 1000):
        saved, loaded = TrajectoryBuffer(1 << 12), TrajectoryBuffer(1 << 12)
        saved.extend(
            TensorDict({str(n): torch.randn(1, 1 << 12) for n in range(keys)}, [1, 1 << 12])
        )
        with tempfile.TemporaryDirectory() as folder:
            works = {"dumps": partial(saved.dumps, folder), "loads": partial(loaded.loads, folder)}
            rows.append({"keys": keys} | {name: greatest(count, x) for name, x in works.items()})
    report.table("Descriptors that are open at once", rows)
    report.at_most("descriptors for 1,000 keys", max(rows[-1]["dumps"], rows[-1]["loads"]), 4)


if __name__ == "__main__":
    main(speed, memory, descriptors)
