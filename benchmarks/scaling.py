"""Memory and time as sizes grow, a long soak, and start-up. These run on the CPU, under Linux."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from estimators import SHAPES, gae, problem
from harness import Report, main, peak, resident, steps
from torchrl.data import LazyMemmapStorage
from torchrl.modules import MLP, ValueOperator

from torchrl_traj import (
    GAETransform,
    HistoryWindows,
    NStep,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    refresh,
)

START_UP = """
import time, torch, torchrl.data, torchrl.envs, torchrl.modules
start = time.perf_counter()
from torchrl_traj import functional
imported = time.perf_counter()
x = torch.ones(2, 3)
result = functional.gae(x, x, x, x < 0, x < 0, gamma=1.0, lmbda=1.0, time_dim=1)
print(imported - start, time.perf_counter() - imported)
assert result[0][0].tolist() == [3, 2, 1]
"""


def score(buffer: Any, inputs: int = 17) -> None:
    critic = ValueOperator(MLP(inputs, 1, num_cells=[16]))
    refresh(buffer, critic=critic, transform=GAETransform(0.99, 0.95))


def estimator_memory(report: Report, device: str) -> None:
    rows = []
    for lanes, length in SHAPES:
        rows.append({"B×T": f"{lanes}×{length}"})
        for factor in (1, 10):
            runner = gae(problem(lanes, length * factor, "cpu"))
            runner()
            rows[-1][f"at {factor}× T"] = peak(runner) / (lanes * length * factor)
    report.table("Peak extra bytes a step in gae, whose results take 8", rows)
    worst = max(row["at 10× T"] for row in rows)
    report.at_most("gae's peak bytes a step at ten times each size", worst, 16)


def costs(size: int) -> dict[str, float]:
    """Of filling, scoring and ranking a new buffer, for each step."""
    data, buffer, times = steps(64, 1024), TrajectoryBuffer(size), {}

    def fill() -> None:
        for _ in range(size // data.numel()):
            buffer.extend(data, continues=False)

    def rank() -> None:
        assert len(buffer.loader(256, reuse="topk")) == 256

    def work() -> None:
        for name, stage in {
            "extend": fill,
            "refresh": lambda: score(buffer),
            "top-K": rank,
        }.items():
            start = time.perf_counter()
            stage()
            times[f"{name}, ns"] = (time.perf_counter() - start) * 1e9 / size

    return {"peak bytes": peak(work) / size} | times | {"total, ns": sum(times.values())}


def stored_steps(report: Report, device: str) -> None:
    rounds = [{size: costs(size << 20) for size in (1, 10)} for _ in range(5)]
    small, large = rows = [
        {"steps": f"{size}M"}
        | {name: statistics.median(r[size][name] for r in rounds) for name in rounds[0][size]}
        for size in (1, 10)
    ]
    report.table("Cost for each stored step", rows)
    report.at_most("time a step, 10M / 1M", large["total, ns"] / small["total, ns"], 1.5)
    report.at_most("memory a step, 10M / 1M", large["peak bytes"] / small["peak bytes"], 1.1)


def memmap_refresh(report: Report, device: str) -> None:
    """The store's own pages belong to the system's file cache, so only the heap counts."""
    data, size = steps(64, 256), 1 << 20
    for key in ("observation", ("next", "observation")):
        data[key] = data[key].repeat(1, 1, 15)
    with tempfile.TemporaryDirectory() as folder:
        buffer = TrajectoryBuffer(storage=LazyMemmapStorage(size, ndim=2, scratch_dir=folder))
        for _ in range(size // data.numel()):
            buffer.extend(data, continues=False)
        score(buffer, 255)  # Maps every page, so that the peak below is the heap's.
        extra = peak(lambda: score(buffer, 255))
        assert buffer.sample(100)["advantage"].isfinite().all()
    row = {"store, MB": size * data.bytes() / data.numel() / 1e6, "peak extra, MB": extra / 1e6}
    chunk = 65_536 * data.bytes() / data.numel() / 1e6
    report.table("refresh over a memmap of 1M steps", [row | {"one chunk, MB": chunk}])


def soak(report: Report, device: str) -> None:
    buffer = TrajectoryBuffer(
        16_384,
        sampler=TopKAdvantageSampler(2048),
        batch_size=256,
        max_rollouts=3,
        history=HistoryWindows({"observation": 3}),
        n_step=NStep(3, 0.99),
        store_once=["observation"],
    )
    marks = {}
    for write in range(1, 2501):
        buffer.extend(steps(64, 64, done=0.01 * (write % 10)), continues=False)
        score(buffer)
        assert buffer.sample()["advantage"].isfinite().all()
        if write % 250 == 0:
            marks[write * 4096] = resident() / 1e6
    first, *_, last = marks
    rows = [{"steps written": f"{at:,}", "resident MB": marks[at]} for at in (first, last)]
    report.table("A soak through a ring of 16,384 steps, with every feature on", rows)
    report.at_most("MB gained from 1M to 10M steps", max(marks.values()) - marks[first], 5)


def start_up(report: Report, device: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        command, env = [sys.executable, "-c", START_UP], os.environ | {"NUMBA_CACHE_DIR": cache}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        runs = [subprocess.check_output(command, env=env).split() for _ in range(6)]
    cold, *warm = [list(map(float, run)) for run in runs]
    imported, called = map(statistics.median, zip(*warm))
    row = {"import": imported, "first call, warm cache": called, "first call, cold": cold[1]}
    report.table("Seconds beyond importing TorchRL", [row])
    report.at_most("seconds for import and a first call", imported + called, 1)


if __name__ == "__main__":
    main(estimator_memory, stored_steps, memmap_refresh, soak, start_up)
