"""Slices from a large ring that is being written, and how often a Recorder should write."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from harness import Report, at_rest, main, race, steps
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

from torchrl_traj import Recorder, TrajectoryBuffer, TrajectorySliceSampler, trajectories

LANES, SLICES, LENGTH = 64, 64, 32
TARGETS = {1 << 20: (6, 2), 1 << 23: (20, 6)}


def write_and_draw(buffer: Any, data: Any, slices: int = SLICES) -> Any:
    buffer.extend(data.copy())
    return buffer.sample(slices * LENGTH)


def slices(report: Report, device: str) -> None:
    rows = []
    for size, targets in TARGETS.items():
        storage = partial(LazyTensorStorage, size, ndim=2, device=device)
        stock = SliceSampler(slice_len=LENGTH, end_key=("next", "done"))
        buffers = {
            "stock": TensorDictReplayBuffer(storage=storage(), sampler=stock),
            "ours": TrajectoryBuffer(storage=storage(), sampler=TrajectorySliceSampler(LENGTH)),
            "by episode": TrajectoryBuffer(
                storage=storage(), sampler=TrajectorySliceSampler(LENGTH, uniform_over="episodes")
            ),
            "inside": TensorDictReplayBuffer(
                storage=storage(), sampler=TrajectorySliceSampler(LENGTH)
            ),
        }
        # Each write ends where it began, so any write may follow any other.
        large, small = steps(LANES, 1024, device), steps(LANES, 4, device)
        for data in (large, small):
            data["observation"][:, 0] = data["next", "observation"][:, -1] = 0
        for buffer in buffers.values():
            for _ in range(size // large.numel() + 1):
                buffer.extend(large.copy())
            batch = write_and_draw(buffer, small).reshape(SLICES, LENGTH)
            assert torch.equal(batch["observation"][:, 1:], batch["next", "observation"][:, :-1])

        columns = [x.flatten(0, 1) for x in buffers["ours"].storage[:].values(True, True)]
        offsets = torch.arange(LENGTH, device=device) * LANES

        def floor(columns: list = columns, offsets: Any = offsets, size: int = size) -> Any:
            cells = torch.randint(size - LENGTH * LANES, (SLICES, 1), device=device) + offsets
            return [x.index_select(0, cells.view(-1)) for x in columns]

        runners = {name: partial(write_and_draw, buffer, small) for name, buffer in buffers.items()}
        times = race(runners | {"floor": floor}, rounds=15)
        ratios = [times["stock"] / times[name] for name in ("ours", "inside")]
        rows.append(
            {
                "steps": f"{size >> 20}M",
                "stock SliceSampler, ms": times["stock"] * 1e3,
                "TrajectoryBuffer, ms": times["ours"] * 1e3,
                'with uniform_over="episodes", ms': times["by episode"] * 1e3,
                "our sampler in a stock buffer, ms": times["inside"] * 1e3,
                "bare index_select, ms": times["floor"] * 1e3,
            }
        )
        for where, ratio, target in zip(("TrajectoryBuffer", "a stock buffer"), ratios, targets):
            report.at_least(f"slices speed-up in {where}, {size >> 20}M steps", ratio, target)
        ratio = times["stock"] / times["by episode"]
        report.at_least(f"slices by episode, speed-up, {size >> 20}M steps", ratio, 10)
    report.table("A write of 64×4 steps, then a draw of 64 slices of 32", rows)


def endless_episodes(report: Report, device: str) -> None:
    large, small = [at_rest(steps(LANES, length, device, done=0)) for length in (625, 4)]
    small["observation"] = small["next", "observation"] = large["observation"][:, :4]
    rows = []
    for size in (40_000, 4_000_000):
        runners = {}
        for uniform_over in ("episodes", "windows"):
            sampler = TrajectorySliceSampler(LENGTH, uniform_over=uniform_over)
            buffer = TrajectoryBuffer(size, sampler=sampler, device=device)
            for _ in range(size // large.numel() + 1):
                buffer.extend(large)
            assert len(buffer.sample(256 * LENGTH)["index"][..., 1].unique()) > LANES // 2
            runners[uniform_over] = partial(write_and_draw, buffer, small, slices=256)
        times = race(runners, rounds=15)
        rows.append({"steps": size} | {f"by {name}, ms": x * 1e3 for name, x in times.items()})
    report.table("A write, then 256 slices, where no episode ends", rows)
    growth = rows[1]["by episodes, ms"] / rows[0]["by episodes, ms"]
    report.at_most("slices of endless episodes, 4M steps over 40,000", growth, 1.25)


def flushing(report: Report, device: str) -> None:
    data = steps(LANES, 256, device)
    data["observation"][:, 0] = data["next", "observation"][:, -1] = 0
    arguments = [
        {
            "observation": step["observation"],
            "action": step["action"],
            "reward": step["next", "reward"],
            "next_observation": step["next", "observation"],
            "terminated": step["next", "terminated"],
        }
        for step in data.unbind(1)
    ]

    def record(recorder: Recorder) -> None:
        for step in arguments:
            recorder.append(**step)

    runners = {}
    for every in (1, 4, 16, 32, 128):
        recorder = Recorder(LANES, TrajectoryBuffer(1 << 18, device=device), flush_every=every)
        runners[every] = partial(record, recorder)
        runners[every]()
        assert torch.equal(trajectories(recorder.buffer)["action"], data["action"])
    rows = [
        {"flush_every": every, "steps a second": data.numel() / time}
        for every, time in race(runners).items()
    ]
    report.table("Recording 64 lanes into a TrajectoryBuffer", rows)


if __name__ == "__main__":
    main(slices, endless_episodes, flushing)
