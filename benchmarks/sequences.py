"""Recurrent training: scoring by sequence, its memory, and an epoch of slices."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from harness import Report, main, peak, race, steps
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import LSTMModule, set_recurrent_mode
from torchrl.objectives.value import GAE

from torchrl_traj import GAETransform, TrajectoryBuffer, refresh, trajectories

HIDDEN, STATES = 128, ["recurrent_state_h", "recurrent_state_c"]


def lstm_critic(device: str) -> TensorDictSequential:
    return TensorDictSequential(
        LSTMModule(17, HIDDEN, in_key="observation", out_key="features"),
        TensorDictModule(torch.nn.Linear(HIDDEN, 1), ["features"], ["state_value"]),
    ).to(device)


def holding(data: TensorDict) -> TrajectoryBuffer:
    buffer = TrajectoryBuffer(data.numel(), device=data.device)
    buffer.extend(data)
    return buffer


def scoring(report: Report, device: str) -> None:
    data, critic = steps(64, 1024, device), lstm_critic(device)
    data["is_init"] = (
        data["next", "done"].roll(1, 1).index_fill(1, torch.tensor([0], device=device), True)
    )
    stateful = data.clone()
    for key in STATES:
        stateful[key], stateful["next", key] = torch.zeros(2, 64, 1024, 1, HIDDEN, device=device)
    ours = partial(refresh, critic=critic, transform=GAETransform(0.99, 0.95), sequences=True)
    gae = GAE(
        gamma=0.99,
        lmbda=0.95,
        value_network=critic,
        deactivate_vmap=True,
        shifted=True,
        device=device,
    )
    given = stateful.clone().set(("next", "is_init"), data["is_init"])

    def stock() -> Any:
        with set_recurrent_mode(True):
            return gae(given.copy())

    runners = {
        "one bare pass of the LSTM": partial(critic[0].lstm, data["observation"]),
        "refresh": partial(ours, holding(data)),
        "refresh, replacing stored states": partial(ours, holding(stateful)),
        "stock GAE, shifted=True": stock,
    }
    with torch.no_grad():
        expected = set_recurrent_mode(True)(critic)(given.copy())["state_value"]
        for name in ("refresh", "refresh, replacing stored states"):
            found = trajectories(runners[name]())["state_value"]
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
        times = race(runners)
    ratios = {name: time / times["one bare pass of the LSTM"] for name, time in times.items()}
    rows = [{"": name, "ms": times[name] * 1e3, "passes": ratios[name]} for name in times]
    report.table(f"Scoring 64×1024 steps in uneven episodes with an LSTM of {HIDDEN}", rows)
    for name in ("refresh", "refresh, replacing stored states"):
        report.at_most(f"{name} / one LSTM pass", ratios[name], 1.4)


def memory(report: Report, device: str) -> None:
    """One lane is a single episode, and the others' last about 50 steps."""
    if device != "cpu":
        return
    critic, rows = lstm_critic(device), []
    for length in (1024, 1024, 10_240):  # The first run loads the kernels.
        data = steps(64, length, done=0.02)
        data["next", "done"][0] = data["next", "terminated"][0] = False
        work = partial(refresh, holding(data), critic=critic, transform=GAETransform(0.99, 0.95))
        rows.append({"steps": data.numel(), "peak, MB": peak(work) / 1e6})
    report.table("Peak memory of refresh by sequence", rows[1:])
    growth = (
        (rows[2]["peak, MB"] - rows[1]["peak, MB"]) * 1e6 / (rows[2]["steps"] - rows[1]["steps"])
    )
    report.at_most("bytes for each further step; an LSTM output has 512", growth, 64)


def epochs(report: Report, device: str) -> None:
    """65,536 steps, cut anew for each epoch; the bare gather moves as many slots."""
    data = steps(64, 1024, device).set("advantage", torch.randn(64, 1024, 1))
    buffer, rows = holding(data), []
    columns = [x.flatten(0, 1) for x in buffer.storage[:].values(True, True)]
    offsets = torch.arange(32, device=device) * 64
    for reuse, cross in (("none", False), ("none", True), ("topk", False)):
        options = {"reuse": reuse, "slice_len": 32, "cross_episodes": cross, "drop_last": False}
        served = torch.cat(list(buffer.loader(2048, **options)))
        assert len(served["index"][served["collector", "mask"]].unique(dim=0)) == 65_536

        def bare(count: int = len(served)) -> int:
            firsts = torch.randint(65_536 - 32 * 64, (count, 1), device=device)
            batches = [(part + offsets).view(-1) for part in firsts.split(64)]
            return sum(
                1 for _ in ([x.index_select(0, cells) for x in columns] for cells in batches)
            )

        times = race(
            {"ours": lambda o=options: sum(1 for _ in buffer.loader(2048, **o)), "bare": bare}
        )
        rows.append({"reuse": reuse, "cross_episodes": cross, "ms": times["ours"] * 1e3})
        rows[-1]["/ bare gather"] = times["ours"] / times["bare"]
    report.table("An epoch of slices of 32, 64 a batch", rows)
    report.at_most("an epoch of slices / bare gather", rows[0]["/ bare gather"], 1.4)


if __name__ == "__main__":
    main(scoring, memory, epochs)
