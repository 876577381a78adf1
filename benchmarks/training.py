"""What a learner waits for: refresh, and an epoch of minibatches."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from harness import Report, main, race, steps
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives.value import GAE

from torchrl_traj import GAETransform, TopKAdvantageSampler, TrajectoryBuffer, refresh, trajectories


def scoring(report: Report, device: str) -> None:
    data, buffer = steps(64, 1024, device), TrajectoryBuffer(64 * 1024, device=device)
    buffer.extend(data)
    critic = ValueOperator(MLP(17, 1, num_cells=[64, 64], device=device))
    ours = partial(refresh, critic=critic, transform=GAETransform(0.99, 0.95))
    stock = partial(GAE, gamma=0.99, lmbda=0.95, value_network=critic, device=device)
    runners = {
        "one critic pass": partial(critic, data.copy()),
        "refresh, buffer": partial(ours, buffer),
        "refresh, rollout": partial(ours, data.copy()),
        "stock GAE": partial(stock(), data.copy()),
        "stock GAE, shifted=True": partial(stock(shifted=True), data.copy()),
    }
    with torch.no_grad():
        expected = runners["stock GAE"]()["advantage"]
        for result in (trajectories(ours(buffer)), runners["refresh, rollout"]()):
            torch.testing.assert_close(result["advantage"], expected, atol=1e-3, rtol=1e-3)
        times = race(runners, rounds=31)
    ratios = {name: time / times["one critic pass"] for name, time in times.items()}
    rows = [{"": name, "ms": times[name] * 1e3, "critic passes": ratios[name]} for name in times]
    report.table("Scoring 64×1024 steps with a 64×64 MLP critic", rows)
    if device == "cpu":
        worst = max(ratios["refresh, buffer"], ratios["refresh, rollout"])
        report.at_most("refresh / one critic pass", worst, 1.15)


def scoring_on_the_gpu(report: Report, device: str) -> None:
    """A legged robot's rollout: 4096×24 steps of 48 floats, and a 512-256-128 critic."""
    if device == "cpu":
        return
    data, buffer = steps(4096, 24, device, width=48), TrajectoryBuffer(4096 * 24, device=device)
    buffer.extend(data)
    critic = ValueOperator(MLP(48, 1, num_cells=[512, 256, 128], device=device))
    stock = GAE(gamma=0.99, lmbda=0.95, value_network=critic, device=device, shifted=True)
    runners = {
        "one critic pass": partial(critic, data.copy()),
        "refresh": partial(refresh, buffer, critic=critic, transform=GAETransform(0.99, 0.95)),
        "stock GAE, shifted=True": partial(stock, data.copy()),
    }
    with torch.no_grad():
        stock.shifted, found = False, trajectories(runners["refresh"]())["advantage"]
        torch.testing.assert_close(found, stock(data.copy())["advantage"], atol=1e-3, rtol=1e-3)
        stock.shifted = True
        times = race(runners)
    report.table("Scoring 4096×24 steps, µs", [{name: t * 1e6 for name, t in times.items()}])
    report.at_most("refresh / one critic pass", times["refresh"] / times["one critic pass"], 1.5)


def epochs(report: Report, device: str) -> None:
    """Ours select 65,536 of 262,144 steps anew for each epoch; stock holds only those served."""
    count, size = 64 * 1024, 256
    sampler = TopKAdvantageSampler(count)
    buffer = TrajectoryBuffer(4 * count, sampler=sampler, batch_size=size, device=device)
    for _ in range(4):
        data = steps(64, 1024, device).set("advantage", torch.randn(64, 1024, 1))
        buffer.extend(data, continues=False)
    stock = TensorDictReplayBuffer(  # A flat storage is TorchRL's fastest.
        storage=LazyTensorStorage(count, device=device),
        sampler=SamplerWithoutReplacement(),
        batch_size=size,
    )
    stock.extend(data.reshape(-1).clone())
    first = buffer[0, 0]["advantage"]
    columns = [x.flatten(0, 1) for x in buffer[:].values(True, True)]

    def selecting_again() -> Any:
        buffer.set_at_("advantage", first, (0, 0))  # An edit makes it select again.
        return buffer

    def bare() -> Any:
        chosen = torch.randperm(count, device=device).mul_(4).split(size)
        return ([x.index_select(0, rows) for x in columns] for rows in chosen)

    sources = {
        "stock SamplerWithoutReplacement": lambda: stock,
        "loader": lambda: buffer.loader(size, reuse="topk"),
        "TopKAdvantageSampler": selecting_again,
        "bare gather": bare,
    }
    best = buffer["advantage"].abs().flatten().sort().values[-count:]
    for name in ("loader", "TopKAdvantageSampler"):
        served = torch.cat([batch["advantage"] for batch in sources[name]()])
        assert torch.equal(served.abs().flatten().sort().values, best)
    times = race({name: lambda s=source: sum(1 for _ in s()) for name, source in sources.items()})
    ratios = {name: times["stock SamplerWithoutReplacement"] / times[name] for name in times}
    rows = [{"": name, "ms": times[name] * 1e3, "speed-up": ratios[name]} for name in times]
    report.table("An epoch of 256 minibatches of 256 steps, selection included", rows)
    for name in ("loader", "TopKAdvantageSampler"):
        report.at_most(f"{name} epoch / bare gather", times[name] / times["bare gather"], 1.25)


if __name__ == "__main__":
    main(scoring, scoring_on_the_gpu, epochs)
