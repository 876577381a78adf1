"""The estimators on a card, beside rl-triton and a copy: the card's time, and a caller's."""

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
ROTATED_BYTES = 200 << 20  # Four times the card's cache.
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
        graph.replay()  # Keeps the card busy while the host submits the timed replay.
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


def on_the_card(report: Report, device: str) -> None:
    if device == "cpu":
        return
    peer, table = report.peer("rl_triton"), {}
    for lanes, steps in SHAPES:
        calls = contenders(lanes, steps, device, peer)
        table[lanes, steps] = {
            name: device_time(partial(cloned, call), lanes * steps) for name, call in calls.items()
        }
    names = table[SHAPES[0]]
    rows = [{"B×T": f"{b}×{t}"} | {n: x.get(n, "") for n in names} for (b, t), x in table.items()]
    report.table("Device time, µs. 'their' is rl-triton; the copy moves 22 bytes a step", rows)
    for name in ("gae", "vtrace") if peer else ():
        ratios = [x[name] / x[f"their {name}"] for x in table.values() if "their gae" in x]
        report.at_most(f"{name} / rl-triton, device time, worst shape", max(ratios), 1)
    for lanes, steps in [(65536, 32), (16384, 512)]:
        times = table[lanes, steps]
        report.at_most(f"gae / copy at {lanes}×{steps}", times["gae"] / times["copy"], 1.25)
    wide = [x["time-major"] / x["gae"] for (lanes, _), x in table.items() if lanes >= 4096]
    report.at_most("time-major / rows, worst shape from 4,096 lanes", max(wide), 1.7)


def for_the_caller(report: Report, device: str) -> None:
    if device == "cpu":
        return
    calls: dict[str, Call] = dict(contenders(8, 128, device, report.peer("rl_triton")))
    reward, value, next_value, done, terminated = problem(8, 128, device)
    after = {"reward": reward, "state_value": next_value, "done": done, "terminated": terminated}
    data = TensorDict({"state_value": value, "next": after}, [8, 128], device)
    times = race(calls | {"GAETransform": partial(GAETransform(GAMMA, LMBDA), data)})
    report.table("Wall time of a call at 8×128, µs", [{n: t * 1e6 for n, t in times.items()}])
    if "their gae" in times:
        report.at_most("small gae / rl-triton, wall time", times["gae"] / times["their gae"], 0.6)


if __name__ == "__main__":
    main(on_the_card, for_the_caller)
