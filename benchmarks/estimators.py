"""The estimators beside TorchRL, rlax, a copy and a Python loop; float32 [B, T, 1], 1% done."""

from __future__ import annotations

import math
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from harness import CORES, Report, all_cores, main, race
from torch import Tensor
from torchrl.objectives.value import functional as stock

from torchrl_traj import functional

SHAPES = [(8, 128), (64, 1024), (4096, 32), (4096, 128), (1024, 1024), (1, 100_000)]
GAMMA, LMBDA = 0.99, 0.95
close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3)


def problem(lanes: int, steps: int, device: str, time_dim: int = 1) -> list[Tensor]:
    """Reward, value, next value, done and terminated, in a form that every peer can solve."""
    values, done = torch.randn(lanes, steps + 1, 1), torch.rand(lanes, steps, 1) < 0.01
    parts = [torch.randn(lanes, steps, 1), values[:, :-1], values[:, 1:], done, done.clone()]
    return [x.movedim(1, time_dim).contiguous().to(device) for x in parts]


def gae(inputs: list[Tensor], time_dim: int = 1) -> Any:
    return partial(functional.gae, *inputs, gamma=GAMMA, lmbda=LMBDA, time_dim=time_dim)


def against_torchrl(report: Report, device: str) -> None:
    def vtrace(inputs: list[Tensor], target: Tensor, behavior: Tensor) -> Any:
        rho = functional.rho(target, behavior)
        return functional.vtrace(*inputs, rho=rho, gamma=GAMMA, time_dim=1)

    rows = []
    for lanes, steps in SHAPES:
        inputs = reward, value, next_value, *flags = problem(lanes, steps, device)
        theirs = value, next_value, reward, *flags
        logs = [-torch.rand_like(reward) for _ in range(2)]
        runners = {
            "gae": gae(inputs),
            "loop": partial(stock.generalized_advantage_estimate, GAMMA, LMBDA, *theirs),
            "vec": partial(stock.vec_generalized_advantage_estimate, GAMMA, LMBDA, *theirs),
            "vtrace": partial(vtrace, inputs, *logs),
            "their vtrace": partial(stock.vtrace_advantage_estimate, GAMMA, *logs, *theirs),
        }
        for ours, peer in (("gae", "loop"), ("gae", "vec"), ("vtrace", "their vtrace")):
            close(runners[ours](), runners[peer]())
        times = race(runners, rounds=3 if steps > 10_000 else 9)
        rows.append(
            {
                "B×T": f"{lanes}×{steps}",
                "gae, µs": times["gae"] * 1e6,
                "gae, speed-up": min(times["loop"], times["vec"]) / times["gae"],
                "rho + vtrace, µs": times["vtrace"] * 1e6,
                "vtrace, speed-up": times["their vtrace"] / times["vtrace"],
            }
        )
    report.table("Against TorchRL's faster function, batch-major", rows)
    for name in ("gae", "vtrace"):
        ratios = [row[f"{name}, speed-up"] for row in rows]
        report.at_least(
            f"{name} speed-up over TorchRL, worst shape", min(ratios), 3 if device == "cpu" else 1
        )


def against_rlax(report: Report, device: str) -> None:
    if device != "cpu" or (rlax := report.peer("rlax")) is None:
        return
    import jax

    def lane(reward: Any, values: Any, done: Any) -> Any:
        discount = GAMMA * (1.0 - done)
        advantage = rlax.truncated_generalized_advantage_estimation(reward, discount, LMBDA, values)
        return advantage, advantage + values[:-1]

    def wait(function: Any, arrays: list) -> Any:
        return jax.block_until_ready(function(*arrays))

    layouts, rows = {"batch-major": 1, "time-major": 0}, []
    for lanes, steps in SHAPES:
        rows.append({"B×T": f"{lanes}×{steps}"})
        for layout, dim in layouts.items():
            inputs = reward, value, next_value, done, _ = problem(lanes, steps, device, dim)
            values = torch.cat([value, next_value.narrow(dim, -1, 1)], dim)
            arrays = [jax.numpy.array(x.squeeze(-1).numpy()) for x in (reward, values, done)]
            jitted = jax.jit(jax.vmap(lane, 1 - dim, 1 - dim))
            runners = {"ours": gae(inputs, dim), "rlax": partial(wait, jitted, arrays)}
            close(torch.stack(runners["ours"]())[..., 0], torch.tensor(np.stack(runners["rlax"]())))
            times = race(runners)
            rows[-1][f"{layout}, µs"] = times["ours"] * 1e6
            rows[-1][f"{layout}, speed-up"] = times["rlax"] / times["ours"]
    report.table("gae against jitted rlax, in the same layout", rows)
    for layout in layouts:
        mean = geometric_mean(row[f"{layout}, speed-up"] for row in rows)
        report.at_least(f"gae speed-up over rlax, {layout}, geomean", mean, 1)
        report.at_least(f"the same at 8×128, {layout}", rows[0][f"{layout}, speed-up"], 1.5)


def against_a_copy(report: Report, device: str) -> None:
    """A step has 14 bytes to read and 8 to write: the traffic of copying 11."""
    if device != "cpu":
        return
    rows = []
    for lanes, steps in [(4096, 128), (1024, 1024), (16384, 512)]:
        source = torch.ones(lanes * steps * 11, dtype=torch.uint8, device=device)
        inputs = problem(lanes, steps, device)
        turned = [x.transpose(0, 1).contiguous() for x in inputs]
        runners = {"batch-major": gae(inputs), "time-major": gae(turned, 0)}
        close(runners["batch-major"]()[0], runners["time-major"]()[0].transpose(0, 1))
        times = race(runners | {"copy": partial(source.clone().copy_, source)})
        rows.append({"B×T": f"{lanes}×{steps}", "copy, µs": times["copy"] * 1e6})
        rows[-1] |= {f"{name} / copy": times[name] / times["copy"] for name in runners}
        if len(CORES) > 1:
            for name, runner in runners.items():
                with all_cores():
                    pair = race({n: partial(threaded, runner, n) for n in (1, 2)})
                rows[-1][f"{name}, 2 threads' speed-up"] = pair[1] / pair[2]
    report.table("gae against a copy of the bytes it must move", rows)
    worst = max(row["time-major / copy"] for row in rows)
    report.at_most("time-major gae / copy, worst shape", worst, 2.5)
    report.at_most("batch-major gae / copy at 4096×128", rows[0]["batch-major / copy"], 2.5)


def threaded(runner: Any, threads: int) -> None:
    torch.set_num_threads(threads)
    runner()
    torch.set_num_threads(1)


def against_a_loop(report: Report, device: str) -> None:
    """The loop visits each step of the same tensors, as hand-written trajectory code does."""
    if device != "cpu":
        return
    inputs, logs = problem(64, 1024, device), [-torch.rand(64, 1024, 1) for _ in range(2)]

    def ours() -> Any:
        rho = functional.rho(*logs)
        return rho, functional.returns(*inputs, gamma=GAMMA, rho=rho, time_dim=1), gae(inputs)()[0]

    def loop(columns: list, exp: Any) -> list:
        reward, value, next_value, done, _, target, behavior = columns
        results, later, advantage = [], 0.0, 0.0
        for t in reversed(range(len(reward))):
            bootstrap = 0.0 if done[t] else next_value[t]
            if done[t] or t % 1024 == 1023:
                later, advantage = bootstrap, 0.0
            rho = exp(target[t] - behavior[t])
            later = value[t] + min(rho, 1.0) * (reward[t] + GAMMA * later - value[t])
            advantage = reward[t] + GAMMA * bootstrap - value[t] + GAMMA * LMBDA * advantage
            results.append((rho, later, advantage))
        return results[::-1]

    flat = [x.flatten() for x in inputs + logs]
    loops = {
        "tensors": partial(loop, flat, torch.exp),
        "lists of floats": partial(loop, [x.tolist() for x in flat], math.exp),
    }
    for runner in loops.values():
        close(torch.stack(ours(), -1).view(-1, 3), torch.tensor(runner()))
    times = race(loops | {"ours": ours}, rounds=3)
    rows = [{"loop over": name, "speed-up": times[name] / times["ours"]} for name in loops]
    report.table("rho + returns + gae on 65,536 steps against a per-step Python loop", rows)
    report.at_least("speed-up over a per-step loop on tensors", rows[0]["speed-up"], 1000)


if __name__ == "__main__":
    main(against_torchrl, against_rlax, against_a_copy, against_a_loop)
