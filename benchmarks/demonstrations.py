"""Datasets of episodes: loading them, their table, subsets, statistics and text."""

from __future__ import annotations

import contextlib
import resource
import tempfile
import time
from collections.abc import Iterator

import torch
from harness import Report, main, race, resident, steps
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage

from torchrl_traj import TrajectoryBuffer, episode_table, statistics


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
    rows = []
    for millions, lanes in ((1, 1), (1, 64), (10, 1)):
        rows.append(row := _loading(millions << 20, lanes, device))
        report.at_most(f"from_episodes of {millions}M, {lanes} lanes / cat", row["/ cat"], 2)
    report.table("from_episodes", rows)


def _loading(size: int, lanes: int, device: str) -> dict:
    given = list(dataset(size, device))

    def ours() -> TrajectoryBuffer:
        return TrajectoryBuffer.from_episodes(given, num_envs=lanes, device=device)

    assert sorted(episode_table(ours())["length"].tolist()) == sorted(map(len, given))
    times = race({"ours": ours, "cat": lambda: torch.cat(given)}, rounds=5)
    ratio = times["ours"] / times["cat"]
    return {"steps": size, "lanes": lanes, "ms": times["ours"] * 1e3, "/ cat": ratio}


def views(report: Report, device: str) -> None:
    for millions in (1, 10):
        size = millions << 20
        buffer = TrajectoryBuffer.from_episodes(
            dataset(size, device), capacity=size, device=device, batch_size=256
        )
        _table(report, buffer, f"{millions}M")
        for share in (0.01, 0.3, 0.4, 0.9):
            _subset(report, buffer, share, f"a subset of {share:.0%} of {millions}M")


def _table(report: Report, buffer: TrajectoryBuffer, size: str) -> None:
    rewards = buffer["next", "reward"].view(-1)
    torch.testing.assert_close(
        episode_table(buffer)["return"].sum(), rewards.sum(), rtol=0, atol=0.1
    )
    times = race({"ours": lambda: episode_table(buffer), "cumsum": lambda: rewards.cumsum(0)})
    report.at_most(f"episode_table of {size} / cumsum", times["ours"] / times["cumsum"], 15)


def _subset(report: Report, buffer: TrajectoryBuffer, share: float, name: str) -> None:
    lengths = episode_table(buffer)["length"].cpu()
    chosen = torch.rand(len(lengths)) < share
    buffer.subset(chosen).sample()  # Loads the kernels.
    before, subset = resident(), buffer.subset(chosen)
    drawn = subset.sample()["index"][:, 0].cpu().contiguous()
    report.at_most(f"{name}: bytes a step", (resident() - before) / len(buffer), 8)
    assert chosen[torch.searchsorted(lengths.cumsum(0), drawn, right=True)].all()
    times = race({"subset": subset.sample, "parent": buffer.sample}, rounds=21)
    report.at_most(f"{name}: draw / the parent's", times["subset"] / times["parent"], 1.3)


def text(report: Report, device: str) -> None:
    given = list(dataset(1 << 17, device))
    plain = TrajectoryBuffer.from_episodes(given, device=device, batch_size=256)
    labelled = [x.copy().set_non_tensor("task", f"task {n % 50}") for n, x in enumerate(given)]
    worded = TrajectoryBuffer.from_episodes(labelled, device=device, batch_size=256)
    assert all(task.startswith("task ") for task in worded.sample()["task"])
    times = race({"with text": worded.sample, "without": plain.sample})
    report.table("sample(256), µs", [{name: t * 1e6 for name, t in times.items()}])
    report.at_most("a draw with text / without", times["with text"] / times["without"], 3)

    ring, used = TrajectoryBuffer(10_000, device=device), []
    for first in range(0, 1_000_000, 1000):
        tasks = [f"instruction number {n}" for n in range(first, first + 1000)]
        ring.add_episodes([{"action": torch.zeros(1000), "task": tasks}])
        used += [resident()] if first % 100_000 == 99_000 else []
    report.at_most("MB that a million distinct texts leave behind", (used[-1] - used[0]) / 1e6, 2)


@contextlib.contextmanager
def data_limit(more: int) -> Iterator[None]:
    """Lets the process allocate only so many more bytes. Mapped files do not count."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (resident("VmData") + more, before[-1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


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
        before, chunks = resident("RssAnon"), buffer.storage[:]["observation"][:, 0].split(1 << 16)
        start, found = time.perf_counter(), statistics(buffer, "observation")["observation"]
        seconds, grown = time.perf_counter() - start, resident("RssAnon") - before
        mean = sum(x.double().sum(0) for x in chunks) / size
        std = (sum(((x.double() - mean) ** 2).sum(0) for x in chunks) / (size - 1)).sqrt()
        error = max((found[name] - x).abs().max() for name, x in {"mean": mean, "std": std}.items())
        with data_limit(64 << 20):
            assert (statistics(buffer, "observation")["observation"] == found).all()
    report.note(
        f"statistics of a memmap of {size * 68 / 1e6:.0f} MB took {seconds:.2f} s, kept "
        f"{grown / 1e6:.1f} MB, and also ran with only 64 MB more memory allowed."
    )
    report.at_most("statistics: distance from float64 arithmetic", float(error), 1e-6)
    report.at_most(
        "MB that memory grows by, over 10M steps into a memmap", (max(used) - used[0]) / 1e6, 16
    )


if __name__ == "__main__":
    main(loading, views, text, streaming)
