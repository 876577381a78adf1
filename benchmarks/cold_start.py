"""What compiling costs a prioritized buffer of 3-step stacks: its first writes and draws.

Without a GPU, Triton compiles for sm_90 in the emulator of ``tests/``, whose own time is left out.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import Report, main, steps

from torchrl_traj import HistoryWindows, NStep, PrioritizedStepSampler, TrajectoryBuffer


def cpu_seconds() -> float:
    """Of this process and of the compilers that it has run."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def first_use(device: str, draws_first: bool) -> None:
    data = steps(4, 20, device)
    if draws_first:  # Another program uses the kernels in another order.
        plain = TrajectoryBuffer(80, device=device, sampler=PrioritizedStepSampler())
        plain.extend(data)
        plain.sample(8)
    options = {"history": HistoryWindows({"observation": 4}), "store_once": ["observation"]}
    sampler, n_step = PrioritizedStepSampler(), NStep(3, 0.99)
    buffer = TrajectoryBuffer(80, device=device, sampler=sampler, n_step=n_step, **options)
    for step in data.unbind(1)[:10]:
        buffer.add(step)
    for _ in range(2):
        batch = buffer.sample(8)
        buffer.update_tensordict_priority(batch.set("td_error", batch["next", "reward"]))


def child(target: str, order: str) -> None:
    """Prints the CPU seconds of ``first_use`` on a device, or in the "emulator"."""
    context: Any = contextlib.nullcontext([])
    if target == "emulator":
        sys.path.append(str(Path(__file__).parents[1]))
        from tests.emulator import emulate

        context = emulate()
    start = cpu_seconds()
    with context as launches:
        first_use("cpu" if target == "emulator" else target, order == "draws first")
    print(cpu_seconds() - start - sum(launch.seconds for launch in launches))


def compiling(report: Report, device: str) -> None:
    rows = []
    for name, target in (("Numba", "cpu"), ("Triton", "emulator" if device == "cpu" else device)):
        with tempfile.TemporaryDirectory() as cache:

            def run(order: str, target: str = target, cache: str = cache) -> tuple[float, int]:
                env = os.environ | {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
                command = [sys.executable, __file__, "--child", target, order]
                seconds = float(subprocess.check_output(command, env=env).split()[-1])
                files = [x for x in Path(cache).rglob("*") if x.suffix in (".nbc", ".cubin")]
                return seconds, len(files)

            (cold, kernels), (warm, _), (_, later) = map(run, ["usual", "usual", "draws first"])
        rows.append({"": name, "kernels": kernels, "empty caches": cold, "warm caches": warm})
        report.at_most(f"CPU seconds of first writes and draws, {name}", cold, 11)
        report.at_most(f"kernels after another program / before, {name}", later / kernels, 1)
    report.table("CPU seconds of the first writes and draws", rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(*sys.argv[2:])
    else:
        main(compiling)
