"""A prioritized draw and its update, beside bare indexing and cpprb; and their memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from buffer import LENGTH, SLICES, bare_gather, check, full
from harness import Report, main, race, resident, steps

from torchrl_traj import (
    NStep,
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    TrajectoryBuffer,
)


def one_round(buffer: TrajectoryBuffer, fixed: bool = False) -> Callable[[], None]:
    batch = buffer.sample(out=buffer.sample())
    check(buffer, batch)
    errors = torch.rand(batch.shape, device=batch.device) * 2
    out = batch if fixed else None

    def once() -> None:
        buffer.update_tensordict_priority(buffer.sample(out=out).set("td_error", errors))

    return once


def cpprb(report: Report, buffer: TrajectoryBuffer) -> dict[str, Any]:
    """It makes n-step transitions when it is written, so a draw only gathers them."""
    if (module := report.peer("cpprb")) is None:
        return {}
    stored = buffer.storage[:].reshape(-1).flatten_keys("_")
    fields = {key: {"shape": x.shape[1:], "dtype": x.numpy().dtype} for key, x in stored.items()}
    peer, errors = module.PrioritizedReplayBuffer(len(stored), fields), np.random.rand(256) * 2
    peer.add(**stored.numpy())
    return {"cpprb": lambda: peer.update_priorities(peer.sample(256)["indexes"], errors)}


def rounds(report: Report, device: str) -> None:
    data, rows = steps(64, 4096, device), []
    for name, shape, target, make in [
        (
            "256 3-step transitions",
            (256, 1),
            3,
            lambda: {"sampler": PrioritizedStepSampler(), "n_step": NStep(3, 0.99)},
        ),
        (
            "64 slices of 32",
            (SLICES, LENGTH),
            3,
            lambda: {"sampler": PrioritizedTrajectorySliceSampler(LENGTH)},
        ),
    ]:
        runners: dict[str, Any] = {}
        for size in (1, 8):
            buffer = full(size << 20, data, batch_size=shape[0] * shape[1], **make())
            runners |= {
                f"ours, {size}M": one_round(buffer),
                f"bare, {size}M": bare_gather(buffer, *shape),
            }
            if size == 1:
                runners["with out=, 1M"] = one_round(buffer, fixed=True)
            if (size, shape[1], device) == (1, 1, "cpu"):
                runners |= cpprb(report, buffer)
        times = race(runners, rounds=21)
        names = ("ours, 1M", "with out=, 1M", "bare, 1M", "cpprb", "ours, 8M", "bare, 8M")
        rows.append({"": name} | {key: times[key] * 1e6 if key in times else "" for key in names})
        report.at_most(
            f"{name}, drawn and updated / bare", times["ours, 1M"] / times["bare, 1M"], target
        )
        report.at_most("the same with out=", times["with out=, 1M"] / times["bare, 1M"], 2.5)
        grown = times["ours, 8M"] - max(times["bare, 8M"] - times["bare, 1M"], 0)
        report.at_most(
            "the same at 8M, less what bare loses / at 1M", grown / times["ours, 1M"], 1.5
        )
    report.table("A prioritized draw and its update, µs", rows)


def memory(report: Report, device: str) -> None:
    if device != "cpu":
        return
    data = steps(64, 4096)
    one_round(
        full(1 << 18, data, sampler=PrioritizedStepSampler(), batch_size=256)
    )()  # Loads kernels.
    buffer = full(8 << 20, data, batch_size=256)
    before = resident()
    buffer.set_sampler(PrioritizedStepSampler())
    one_round(buffer)()
    report.at_most("bytes of priorities a step", (resident() - before) / len(buffer), 16)


if __name__ == "__main__":
    main(rounds, memory)
