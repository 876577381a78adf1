"""Taking steps in: whole episodes and a simulator's tensors; and windows that look ahead."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from buffer import bare_gather, full
from harness import Report, main, race, resident, steps, turn
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage

from torchrl_traj import FutureWindows, Recorder, TrajectoryBuffer, episodes


def dataset(size: int, device: str = "cpu") -> Iterator[TensorDict]:
    """Episodes of 20 to 1,000 steps."""
    while size > 0:
        length = min(int(torch.randint(20, 1001, ())), size)
        size -= length
        episode = steps(1, length, device, done=0)[0].rename(None)
        episode["next", "done"][-1] = episode["next", "terminated"][-1] = True
        yield episode


def loading(report: Report, device: str) -> None:
    """Both sides fill memory that they have just asked for."""
    given = list(dataset(1 << 20, device))

    def ours(lanes: int) -> TrajectoryBuffer:
        buffer = TrajectoryBuffer((1 << 20) + 1000 * lanes, num_envs=lanes, device=device)
        buffer.add_episodes(given)
        return buffer

    for lanes in (1, 64):
        assert sorted(map(len, episodes(ours(lanes)))) == sorted(map(len, given))
    runners = {
        "1 lane": lambda: ours(1),
        "64 lanes": lambda: ours(64),
        "torch.cat": lambda: torch.cat(given),
    }
    times = race(runners)
    report.table("add_episodes of 1M steps, ms", [{name: t * 1e3 for name, t in times.items()}])
    for name in ("1 lane", "64 lanes"):
        report.at_most(f"add_episodes, {name} / torch.cat", times[name] / times["torch.cat"], 3)


def streaming(report: Report, device: str) -> None:
    """Memory that is the process's own; the system caches the memmap's pages as it likes."""
    if device != "cpu":
        return
    size, used = 10 << 20, []

    def watched() -> Iterator[TensorDict]:
        for number, episode in enumerate(dataset(size)):
            if number % 1000 == 999:
                used.append(resident("RssAnon"))
            yield episode

    with tempfile.TemporaryDirectory() as folder:
        buffer = TrajectoryBuffer(storage=LazyMemmapStorage(size, ndim=2, scratch_dir=folder))
        buffer.add_episodes(watched())
        assert len(buffer) == size
    report.at_most(
        "MB that memory grows by, over 10M steps into a memmap", (max(used) - used[0]) / 1e6, 16
    )


def futures(report: Report, device: str) -> None:
    buffer = full(
        1 << 20, steps(64, 4096, device), future=FutureWindows({"action": 16}), batch_size=256
    )
    actions, others = buffer.storage[:]["action"].flatten(0, 1), bare_gather(buffer, 256)
    batch, offsets = buffer.sample(), torch.arange(16, device=device) * 64
    cells = (batch["index"][:, :1] * 64 + batch["index"][:, 1:] + offsets) % len(actions)
    real = batch["action_future_mask"]
    assert real.float().mean() > 0.9 and torch.equal(
        batch["action_future"][real], actions[cells][real]
    )

    def bare() -> Any:
        firsts = torch.randint(len(actions) - 16 * 64, (256, 1), device=device)
        return others(), actions.index_select(0, (firsts + offsets).view(-1))

    times = race({"ours": buffer.sample, "bare": bare}, rounds=31)
    report.at_most("256 future windows of 16 / bare gather", times["ours"] / times["bare"], 1.5)


def recording(report: Report, device: str) -> None:
    """32 appends of 4,096 lanes, with observations of 48 floats."""
    step, recorder = steps(4096, 1, device, width=48)[:, 0].clone(), Recorder(4096)
    entries = {name: step[name] for name in ("observation", "action")}
    entries |= {name: step["next", name] for name in ("reward", "terminated")}
    entries |= {"truncated": step["next", "done"], "next_observation": step["next", "observation"]}
    columns = [(x.new_zeros(32, *x.shape), x) for x in entries.values()]

    def ours() -> None:
        for _ in range(32):
            recorder.append(**entries)

    def bare() -> None:
        for row in range(32):
            for column, x in columns:
                column[row].copy_(x)

    ours()
    assert torch.equal(recorder.to_tensordict()["observation"][:, 31], step["observation"])
    turns: dict[str, list[float]] = {"ours": [], "bare": []}
    for _ in range(41):
        recorder.reset()
        for name, runner in (("ours", ours), ("bare", bare)):
            turns[name].append(turn(runner, 1))
    times = {name: statistics.median(seconds) for name, seconds in turns.items()}
    report.table(
        "Recorder.append of 4,096 lanes, µs", [{n: t * 1e6 / 32 for n, t in times.items()}]
    )
    report.at_most("Recorder.append / copy_", times["ours"] / times["bare"], 1.5)


if __name__ == "__main__":
    main(loading, streaming, futures, recording)
