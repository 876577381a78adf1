"""The work that a GPU would do, counted in the emulator of ``tests/``. It needs no GPU.

Instructions a byte bound a large draw's time, and instructions a warp a small one's.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import Report, main
from tensordict import TensorDict

from torchrl_traj import HistoryWindows, NStep, TrajectoryBuffer, TrajectorySliceSampler, functional

sys.path.append(str(Path(__file__).parents[1]))


def emulated(make: Callable[[], Callable[[], Any]]) -> tuple[Any, list]:
    """The result and the launches of the second call of what ``make`` gives."""
    from tests.emulator import emulate

    with emulate() as launches:
        call = make()
        call()
        launches.clear()
        return call(), launches


def rollout(lanes: int, length: int, shape: tuple[int, ...], dtype: torch.dtype) -> TensorDict:
    states = torch.randint(200, (lanes, length + 1, *shape)).to(dtype)
    done = torch.rand(lanes, length, 1) < 0.005
    after = {"reward": torch.rand(lanes, length, 1), "done": done, "terminated": done}
    entries = {"observation": states[:, :-1], "action": torch.rand(lanes, length, 12)}
    entries["next"] = after | {"observation": states[:, 1:]}
    return TensorDict(entries, [lanes, length]).contiguous()


def draws(report: Report, device: str) -> None:
    vectors, frames = rollout(4, 256, (48,), torch.float32), rollout(1, 32, (84, 84), torch.uint8)
    stacks = {"history": HistoryWindows({"observation": 4}), "store_once": ["observation"]}
    rows = []
    for name, data, count, options, target in [
        ("1,024 3-step transitions", vectors, 1024, {"n_step": NStep(3, 0.99)}, 4),
        ("16 slices of 64", vectors, 1024, {"sampler": TrajectorySliceSampler(64)}, 5),
        ("16 3-step stacks", frames, 16, {"n_step": NStep(3, 0.99), **stacks}, 3),
    ]:

        def make(data: Any = data, count: int = count, options: Any = options) -> Any:
            buffer = TrajectoryBuffer(data.numel(), batch_size=count, **options)
            buffer.extend(data)
            return buffer.sample

        batch, launches = emulated(make)
        row, lane = batch["index"].unbind(-1)
        assert torch.equal(batch["observation"], data["observation"][lane, row])
        per_byte = 32 * sum(x.instructions for x in launches) / batch.bytes()
        per_warp = sum(x.instructions // (x.blocks * x.warps) for x in launches)
        rows.append({"": name, "launches": len(launches), "a byte": per_byte, "a warp": per_warp})
        report.at_most(f"GPU instructions a byte, {name}", per_byte, target)
        if "slices" in name:
            report.at_most(f"GPU instructions a warp, {name}", per_warp, 2500)
    report.table("PTX instructions of a draw", rows)


def sectors(report: Report, device: str) -> None:
    rows = []
    for length in (512, 511):
        x, done = torch.rand(16, length), torch.rand(16, length) < 0.01

        def gae(x: Any = x, done: Any = done) -> Any:
            return functional.gae(x, x, x, done, done, gamma=0.99, lmbda=0.95, time_dim=1)

        result, (launch,) = emulated(lambda gae=gae: gae)
        torch.testing.assert_close(result, gae(), rtol=1e-4, atol=1e-4)
        rows.append({"steps a row": length, "ratio": 32 * launch.sectors / (22 * x.numel())})
    report.table("Bytes of the sectors that gae touches, over the 22 a step that it needs", rows)
    report.at_most("gae on rows of 511: sectors touched / needed", rows[-1]["ratio"], 1.3)


if __name__ == "__main__":
    main(draws, sectors)
