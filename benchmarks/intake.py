"""Recording a simulator's tensors, and windows that look ahead."""

from __future__ import annotations

import statistics
from typing import Any

import torch
from buffer import bare_gather, full
from harness import Report, main, race, steps, turn

from torchrl_traj import FutureWindows, Recorder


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
    main(futures, recording)
