"""Writes and draws on a GPU, in wall time: beside bare indexing, stock TorchRL and FastTD3."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from buffer import bare_gather, check
from harness import Report, at_rest, main, race, steps
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler
from torchrl.envs import CatFrames

from torchrl_traj import HistoryWindows, NStep, TrajectoryBuffer, TrajectorySliceSampler


class Sizes(NamedTuple):
    lanes: int = 4096
    rows: int = 512
    batch: int = 32_768
    slices: int = 64
    slice_len: int = 32
    stacks: int = 256
    frame: int = 84


SMALL = Sizes(lanes=2, rows=16, batch=8, slices=2, slice_len=4, stacks=2, frame=4)
WIDTH = 48  # floats in an observation


def ours(data: TensorDict, **options: Any) -> TrajectoryBuffer:
    """A ring that has wrapped. The first step of ``data`` lies in its middle row."""
    buffer = TrajectoryBuffer(data.numel(), device=data.device, **options)
    buffer.extend(data[:, : data.shape[1] // 2])
    buffer.extend(data, continues=False)
    return buffer


def stock(data: TensorDict, **options: Any) -> ReplayBuffer:
    storage = LazyTensorStorage(data.numel(), ndim=data.ndim, device=data.device)
    buffer = ReplayBuffer(storage=storage, **options)
    buffer.extend(data)
    return buffer


def as_fast_td3(step: TensorDict) -> TensorDict:
    after = step["next"]
    outcome = {"observations": after["observation"], "rewards": after["reward"][:, 0]}
    outcome["dones"] = after["done"][:, 0].long()
    outcome["truncations"] = (after["done"] & ~after["terminated"])[:, 0].long()
    entries = {"observations": step["observation"], "actions": step["action"], "next": outcome}
    return TensorDict(entries, step.shape, step.device)


def fast_td3(peer: Any, data: TensorDict, n: int) -> Any:
    (lanes, rows), actions = data.shape, data["action"].shape[-1]
    buffer = peer.SimpleReplayBuffer(
        lanes, rows, WIDTH, actions, WIDTH, n_steps=n, device=data.device
    )
    for step in data.unbind(1):
        buffer.extend(as_fast_td3(step))
    return buffer


def compare(report: Report, title: str, runners: dict[str, Callable]) -> None:
    times = race(runners, rounds=1 if report.small else 9)
    report.table(f"{title}, µs", [{name: time * 1e6 for name, time in times.items()}])
    for name in [name for name in times if name != "ours"]:
        report.at_most(
            f"{title} / {name}", times["ours"] / times[name], 1.2 if name == "bare" else 1
        )


def transitions(report: Report, device: str) -> None:
    sizes, peer = SMALL if report.small else Sizes(), report.peer("fast_td3.fast_td3_utils")
    data = steps(sizes.lanes, sizes.rows, device, width=WIDTH)
    for n in (1, 3):
        buffer = ours(data, batch_size=sizes.batch, n_step=NStep(n, 0.99) if n > 1 else None)
        check(buffer, buffer.sample())
        runners = {"ours": buffer.sample, "bare": bare_gather(buffer, sizes.batch)}
        # TorchRL makes n-step transitions as it writes, so its draw is the same for any n.
        runners["stock TorchRL"] = stock(data.reshape(-1), batch_size=sizes.batch).sample
        if peer is not None:
            runners["FastTD3"] = partial(fast_td3(peer, data, n).sample, sizes.batch // sizes.lanes)
        compare(report, f"{sizes.batch} {n}-step transitions", runners)

    buffer, stored = ours(data), data.transpose(0, 1).contiguous()
    feed = [step.contiguous() for step in at_rest(data[:, :64]).unbind(1)]
    row, lane = buffer.add(feed[0]).unbind(-1)
    assert torch.equal(buffer.storage[:]["action"][row, lane], feed[0]["action"])
    pairs = [(stored[key], x) for key, x in feed[0].items(True, True)]
    rows, theirs = itertools.cycle(range(sizes.rows)), stock(data.reshape(-1))

    def bare() -> None:
        row = next(rows)
        for column, x in pairs:
            column[row].copy_(x)

    def fed(write: Callable, feed: list[TensorDict]) -> Callable:
        following = itertools.cycle(feed)
        return lambda: write(next(following))

    runners = {
        "ours": fed(buffer.add, feed),
        "bare": bare,
        "stock TorchRL": fed(theirs.extend, feed),
    }
    if peer is not None:
        runners["FastTD3"] = fed(
            fast_td3(peer, data[:, :8], 1).extend, list(map(as_fast_td3, feed))
        )
    compare(report, f"add of {sizes.lanes} lanes", runners)


def slices(report: Report, device: str) -> None:
    sizes = SMALL if report.small else Sizes()
    data, count = (
        steps(sizes.lanes, sizes.rows // 2, device, width=WIDTH),
        sizes.slices * sizes.slice_len,
    )
    buffer = ours(data, batch_size=count, sampler=TrajectorySliceSampler(sizes.slice_len))
    check(buffer, batch := buffer.sample())
    assert torch.equal(batch["observation"][:, 1:], batch["next", "observation"][:, :-1])
    sampler = SliceSampler(slice_len=sizes.slice_len, end_key=("next", "done"), cache_values=True)
    runners = {"ours": buffer.sample, "bare": bare_gather(buffer, sizes.slices, sizes.slice_len)}
    runners["stock TorchRL"] = stock(data, sampler=sampler, batch_size=count).sample
    compare(report, f"{sizes.slices} slices of {sizes.slice_len}", runners)


def stacks(report: Report, device: str) -> None:
    sizes = SMALL if report.small else Sizes(lanes=16)
    data = steps(sizes.lanes, sizes.rows, device, done=0.002)
    shape = sizes.lanes, sizes.rows + 1, 1, sizes.frame, sizes.frame
    frames = torch.randint(256, shape, dtype=torch.uint8, device=device)
    data["observation"], data["next", "observation"] = frames[:, :-1], frames[:, 1:]
    data = data.contiguous()
    options = {"history": HistoryWindows({"observation": 4}), "store_once": ["observation"]}
    buffer = ours(data, batch_size=sizes.stacks, n_step=NStep(3, 0.99), **options)
    batch = buffer.sample()
    row, lane = batch["index"].unbind(-1)
    time = (row - sizes.rows // 2) % sizes.rows
    assert torch.equal(batch["observation_history"][:, -1], frames[lane, time])
    after = frames[lane, time + batch["steps_to_next_obs"][:, 0]]
    assert torch.equal(batch["next", "observation_history"][:, -1], after)

    flat = frames.flatten(0, 1)
    others = [x.flatten(0, 1) for x in data.values(True, True) if x.dtype is not torch.uint8]

    def bare() -> list[torch.Tensor]:  # the same bytes: two stacks and two frames a step
        cells = torch.randint(data.numel(), (10 * sizes.stacks,), device=device)
        return [
            flat.index_select(0, cells),
            *[x.index_select(0, cells[: sizes.stacks]) for x in others],
        ]

    transform, sampler = CatFrames(
        4, dim=-3, in_keys=["observation"], reset_key="_reset"
    ).make_rb_transform_and_sampler(sizes.stacks)
    data["collector", "traj_ids"] = torch.arange(sizes.lanes, device=device)[:, None].expand(
        data.shape
    )
    theirs = stock(data.reshape(-1), sampler=sampler, batch_size=sizes.stacks)
    theirs.append_transform(transform)
    runners = {"ours": buffer.sample, "bare": bare, "stock TorchRL": theirs.sample}
    compare(report, f"{sizes.stacks} 3-step stacks of {sizes.frame}×{sizes.frame}", runners)


if __name__ == "__main__":
    main(transitions, slices, stacks)
