"""The estimators on a GPU, beside rl-triton and a copy: the GPU's time, and a caller's."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from estimators import GAMMA, LMBDA, close, gae, problem
from harness import Report, main, race
from tensordict import TensorDict
from torch import Tensor

from torchrl_traj import GAETransform, functional

SHAPES = [(8, 128), (4096, 24), (4096, 128), (16384, 16), (65536, 32), (1024, 1024)]
SHAPES += [(16384, 512), (512, 8192), (4096, 1000), (16, 65_536), (1, 1_000_000)]
SMALL_SHAPES = [(2, 8), (4, 12)]
ROTATED_BYTES = 200 << 20  # Four times an H100's cache.
Call = Callable[[], Any]


def device_time(make: Callable[[], Call], steps: int) -> float:
    """Median µs a call in a replayed graph. ``make`` gives a call on inputs of its own."""
    calls = [make() for _ in range(min(max(ROTATED_BYTES // (22 * steps), 2), 64))]
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call() for call in calls]  # Kept, so that results rotate too.
    times = []
    for _ in range(9):
        start, stop = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        graph.replay()  # Keeps the GPU busy while the host submits the timed replay.
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1e3 / len(results))
    return statistics.median(times)


def cloned(call: partial) -> Call:
    def fresh(x: Any) -> Any:
        return x.clone() if isinstance(x, Tensor) else x

    keywords = {name: fresh(x) for name, x in call.keywords.items()}
    return partial(call.func, *map(fresh, call.args), **keywords)


def contenders(lanes: int, steps: int, device: str, peer: Any) -> dict[str, partial]:
    """Calls that solve one problem, with terminations and time limits. They are checked here."""
    reward, value, next_value, done, _ = [x.squeeze(-1) for x in problem(lanes, steps, device)]
    terminated = done & (torch.rand_like(reward) < 0.5)
    inputs, logs = [reward, value, next_value, done, terminated], -torch.rand(2, lanes, steps)
    logs = logs.to(device)
    source = torch.ones(lanes * steps * 11, dtype=torch.uint8, device=device)
    calls = {
        "gae": gae(inputs),
        "time-major": gae([x.T.contiguous() for x in inputs], 0),
        "copy": partial(torch.clone, source),
        "vtrace's copy": partial(torch.clone, source.new_ones(lanes * steps * 13)),
        "vtrace": partial(
            functional.vtrace, *inputs, rho=functional.rho(*logs), gamma=GAMMA, time_dim=1
        ),
    }
    close(calls["gae"]()[0].cpu(), gae([x.cpu() for x in inputs])()[0])
    close(calls["gae"]()[0], calls["time-major"]()[0].T)
    # rl-triton compiles for minutes when a row of tens of thousands of steps fits one block.
    if peer is not None and not 16_384 < steps <= 131_072:
        truncated = done & ~terminated
        unfinished = truncated.clone()
        unfinished[:, -1] = True
        flags = terminated.float(), truncated.float()
        options = {"gamma": GAMMA, "bootstrap_values": next_value * unfinished}
        calls["their gae"] = partial(
            peer.compute_gae, reward, value, *flags, lambda_=LMBDA, **options
        )
        calls["their vtrace"] = partial(
            peer.compute_vtrace, *logs, value, reward, *flags, **options
        )
        close(calls["gae"]()[0], calls["their gae"]())
        close(calls["vtrace"]()[::-1], calls["their vtrace"]())
    return calls


def on_the_device(report: Report, device: str) -> None:
    peer, worst = report.peer("rl_triton"), {}
    for lanes, steps in SMALL_SHAPES if report.small else SHAPES:
        calls = contenders(lanes, steps, device, peer)
        if device == "cpu":  # It has no graphs.
            times = {name: 1e6 * time for name, time in race(calls, rounds=1).items()}
        else:
            times = {
                name: device_time(partial(cloned, x), lanes * steps) for name, x in calls.items()
            }
        report.table(f"Device time at {lanes}×{steps}, µs. 'their' is rl-triton", [times])
        pairs = [(name, f"their {name}", 1) for name in ("gae", "vtrace") if "their gae" in times]
        if report.small or lanes * steps >= 4096 * 128:
            pairs += [("gae", "copy", 1.25), ("vtrace", "vtrace's copy", 1.25)]
        for ours, other, target in pairs:
            ratio, key = times[ours] / times[other], (f"{ours} / {other}", target)
            worst[key] = max(worst.get(key, (0, "")), (ratio, f"{lanes}×{steps}"))
    for (name, target), (ratio, shape) in worst.items():
        report.at_most(f"{name}, device time, at the worst shape, {shape}", ratio, target)


def for_the_caller(report: Report, device: str) -> None:
    lanes, steps = SMALL_SHAPES[0] if report.small else SHAPES[0]
    calls: dict[str, Call] = dict(contenders(lanes, steps, device, report.peer("rl_triton")))
    reward, value, next_value, done, terminated = problem(lanes, steps, device)
    after = {"reward": reward, "state_value": next_value, "done": done, "terminated": terminated}
    data = TensorDict({"state_value": value, "next": after}, [lanes, steps], device)
    times = race(calls | {"GAETransform": partial(GAETransform(GAMMA, LMBDA), data)})
    report.table(
        f"Wall time of a call at {lanes}×{steps}, µs", [{n: t * 1e6 for n, t in times.items()}]
    )
    if "their gae" in times:
        report.at_most("small gae / rl-triton, wall time", times["gae"] / times["their gae"], 1)


if __name__ == "__main__":
    main(for_the_caller, on_the_device)
