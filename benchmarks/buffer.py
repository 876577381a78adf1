"""``add`` and ``sample`` beside bare indexing of each column, and beside Stable-Baselines3."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from harness import Report, at_rest, main, race, steps
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from torchrl_traj import NStep, TrajectoryBuffer, TrajectorySliceSampler, trajectories

SLICES, LENGTH = 64, 32


def full(size: int, data: TensorDict, **options: Any) -> TrajectoryBuffer:
    buffer = TrajectoryBuffer(size, device=data.device, **options)
    for _ in range(size // data.numel() + 9):
        buffer.extend(data, continues=False)
    return buffer


def bare_gather(buffer: TrajectoryBuffer, count: int, length: int = 1) -> Callable[[], Any]:
    """Draws cells, blind to episodes, and takes each column there."""
    stored = buffer.storage[:]
    columns = [x.flatten(0, 1) for x in stored.values(True, True)]
    lanes, device = stored.shape[1], stored.device
    offsets, high = torch.arange(length, device=device) * lanes, stored.numel() - length * lanes

    def gather() -> Any:
        cells = torch.randint(high, (count,), device=device)
        if length > 1:
            cells = (cells.unsqueeze(1) + offsets).view(-1)
        return [x.index_select(0, cells) for x in columns]

    return gather


def check(buffer: TrajectoryBuffer, batch: TensorDict) -> None:
    stored = buffer.storage[:]
    ends = batch.get("endpoint_index", batch["index"])
    assert torch.equal(batch["observation"], stored["observation"][batch["index"].unbind(-1)])
    assert torch.equal(batch["next", "observation"], stored["next", "observation"][ends.unbind(-1)])


def sampling(report: Report, device: str) -> None:
    lanes, size, count = 64, 1 << 20, 256
    data, rows = steps(lanes, (1 << 18) // lanes, device), []
    for name, options, shape, target in [
        (f"sample({count})", {}, (count, 1), 1.4),
        ("the same, 3-step", {"n_step": NStep(3, 0.99)}, (count, 1), 1.7),
        ("64 slices of 32", {"sampler": TrajectorySliceSampler(LENGTH)}, (SLICES, LENGTH), 1.4),
        (
            "the same, padded",
            {"sampler": TrajectorySliceSampler(LENGTH, pad=True)},
            (SLICES, LENGTH),
            1.4,
        ),
    ]:
        buffer = full(size, data, batch_size=shape[0] * shape[1], **options)
        check(buffer, buffer.sample())
        times = race({"ours": buffer.sample, "bare": bare_gather(buffer, *shape)}, rounds=31)
        ratio = times["ours"] / times["bare"]
        rows.append(
            {"": name, "µs": times["ours"] * 1e6, "bare, µs": times["bare"] * 1e6, "ratio": ratio}
        )
        report.at_most(f"{name} / index_select", ratio, target)
    report.table(f"Draws from {size >> 20}M steps in {lanes} lanes", rows)


def into_fixed_memory(report: Report, device: str) -> None:
    """A CUDA graph's inputs stay where they are, so without ``out=`` each batch is copied there."""
    buffer = full(1 << 20, steps(64, 4096, device), batch_size=256)
    out = buffer.sample()
    check(buffer, buffer.sample(out=out))
    inputs = list(out.values(True, True))
    runners = {
        "sample(out=)": partial(buffer.sample, out=out),
        "sample": buffer.sample,
        "sample and update_": lambda: out.update_(buffer.sample()),
        "sample and _foreach_copy_": lambda: torch._foreach_copy_(
            inputs, list(buffer.sample().values(True, True))
        ),
    }
    times = race(runners, rounds=31)
    report.table("256 steps into fixed memory, µs", [{name: t * 1e6 for name, t in times.items()}])
    copying = min(times["sample and update_"], times["sample and _foreach_copy_"])
    report.at_most("sample(out=) / sample and a copy", times["sample(out=)"] / copying, 0.7)


def long_sums(report: Report, device: str) -> None:
    """Rewards of no numbers leave the sum out, and so show the cost of finding the endpoint."""
    data, runners = steps(64, 4096, device, done=0.001), {}
    for name, width in (("with the sum", 1), ("without it", 0)):
        data["next", "reward"] = data["next", "reward"][..., :width]
        for n in (3, 1000):
            buffer = full(1 << 20, data, batch_size=256, n_step=NStep(n, 0.99))
            check(buffer, buffer.sample())
            runners[name, n] = buffer.sample
    times = race(runners, rounds=21)
    rows = [{"": name, "n": n, "µs": time * 1e6} for (name, n), time in times.items()]
    report.table("256 n-step transitions, in episodes of about 1,000 steps", rows)
    growth = times["without it", 1000] / times["without it", 3]
    report.at_most("NStep(1000) / NStep(3), the sum aside", growth, 1.1)


def adding(report: Report, device: str) -> None:
    lanes = 64
    data = steps(lanes, 64, device)
    buffer, step = full(1 << 20, data), at_rest(data)[:, 0].clone()
    row, lane = buffer.add(step).unbind(-1)
    assert torch.equal(buffer.storage[:]["action"][row, lane], step["action"])
    stored = buffer.storage[:].clone()
    pairs = [(stored[key], x) for key, x in step.items(True, True)]
    rows = itertools.cycle(range(len(stored)))

    def bare() -> None:
        row = next(rows)
        for column, x in pairs:
            column[row].copy_(x)

    unchecked = full(1 << 20, data)
    runners = {
        "ours": partial(buffer.add, step),
        "with continues=True": partial(unchecked.add, step, continues=True),
        "bare": bare,
    }
    times = race(runners, rounds=61)
    report.table(f"add of {lanes} lanes, µs", [{name: time * 1e6 for name, time in times.items()}])
    report.at_most("add / copy_", times["ours"] / times["bare"], 1.5)
    seam = times["ours"] / times["with continues=True"]
    report.at_most("add / add that does not compare the seam", seam, 1.1)


def flattened(report: Report, device: str) -> None:
    """TorchRL's own programs write ``rollout.reshape(-1)``. Stock gets a flat storage, its best."""
    rows = []
    for lanes, length, has_ids in ((8, 4, True), (64, 64, True), (64, 64, False)):
        data = at_rest(steps(lanes, length, device, done=0))
        if has_ids:
            data["collector", "traj_ids"] = (
                torch.arange(lanes, device=device).repeat(length, 1).T.clone()
            )
        flat = data.reshape(-1).clone().rename(None)
        ours, shaped = [TrajectoryBuffer(1 << 17, num_envs=lanes, device=device) for _ in range(2)]
        stock = TensorDictReplayBuffer(storage=LazyTensorStorage(1 << 17, device=device))
        ours.extend(flat)
        assert torch.equal(trajectories(ours)["action"], data["action"])
        runners = {
            "flattened": partial(ours.extend, flat),
            "[B, T]": partial(shaped.extend, data),
            "stock": partial(stock.extend, flat.clone()),
        }
        times, name = race(runners, rounds=21), f"{lanes}×{length}{'' if has_ids else ', no ids'}"
        rows.append({"": name} | {kind: time * 1e6 for kind, time in times.items()})
        report.at_most(f"flattened / [B, T], {name}", times["flattened"] / times["[B, T]"], 1.5)
        report.at_most(f"flattened / stock, {name}", times["flattened"] / times["stock"], 1)
    report.table("extend, µs", rows)


def against_stable_baselines(report: Report, device: str) -> None:
    """Each side gets the step in its own form, and gives 256 transitions as tensors."""
    if device != "cpu" or (peer := report.peer("stable_baselines3.common.buffers")) is None:
        return
    from gymnasium.spaces import Box

    size, data, rows = 1 << 20, steps(1, 1 << 16), []
    step, spaces = (
        at_rest(data)[:, 0].clone(),
        [Box(-np.inf, np.inf, (width,)) for width in (17, 6)],
    )
    keys = ["observation", ("next", "observation"), "action", ("next", "reward"), ("next", "done")]
    arrays = [step[key].numpy() for key in keys]
    arrays[3:] = [x[:, 0] for x in arrays[3:]]
    for n in (1, 3):
        ours = full(size, data, n_step=NStep(n, 0.99) if n > 1 else None)
        kind = partial(peer.NStepReplayBuffer, n_steps=n) if n > 1 else peer.ReplayBuffer
        theirs = kind(size, *spaces, device="cpu")
        for name, key in zip(
            ("observations", "next_observations", "actions", "rewards", "dones"), keys
        ):
            column = getattr(theirs, name)
            column[:] = ours.storage[:][key].numpy().reshape(column.shape)
        theirs.full = True
        check(ours, ours.sample(256))
        assert theirs.sample(256).observations.shape == (256, 17)
        runners = {
            "ours": lambda ours=ours: (ours.add(step), ours.sample(256)),
            "theirs": lambda theirs=theirs: (theirs.add(*arrays, [{}]), theirs.sample(256)),
        }
        times = race(runners, rounds=31)
        rows.append({"n": n} | {f"{name}, µs": time * 1e6 for name, time in times.items()})
        report.at_most(
            f"add + sample / Stable-Baselines3, n = {n}", times["ours"] / times["theirs"], 0.667
        )
    report.table("add plus sample(256), one lane, beside Stable-Baselines3", rows)


if __name__ == "__main__":
    main(sampling, into_fixed_memory, long_sums, adding, flattened, against_stable_baselines)
