"""Stacks of four 84×84 frames with 3-step returns: 100,000 steps in episodes of about 500."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from harness import Report, main, race, resident
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import CatFrames

from torchrl_traj import HistoryWindows, NStep, TrajectoryBuffer

STEPS, LANES, BATCH, FRAME, GAMMA = 100_000, 4, 256, (84, 84), 0.99


def episodes() -> Iterator[TensorDict]:
    """Each frame is filled with its time in the episode, modulo 250, plus 1."""
    generator, left = torch.Generator().manual_seed(0), STEPS
    while left:
        length = min(int(torch.randint(400, 600, (), generator=generator)), left)
        left -= length
        frames = (torch.arange(length + 1) % 250 + 1).byte().view(-1, 1, 1).repeat(1, *FRAME)
        done = (torch.arange(length) == length - 1).unsqueeze(1)
        after = {"pixels": frames[1:], "reward": torch.ones(length, 1), "done": done}
        action = torch.zeros(length, dtype=torch.long)
        entries = {"pixels": frames[:-1], "action": action, "next": after | {"terminated": done}}
        yield TensorDict(entries, [length], names=["time"])


def check(stacks: Any) -> None:
    """Frames follow each other, but for padding at an episode's start."""
    assert stacks.shape == (BATCH, 4, *FRAME), stacks.shape
    stamps = torch.as_tensor(stacks)[:, :, 0, 0].long()
    follows = stamps[:, 1:] == stamps[:, :-1] % 250 + 1
    assert follows.float().mean() > 0.95


def ours(device: str) -> tuple[Any, float]:
    data = torch.cat(list(episodes())).rename(None).view(LANES, -1)
    data["next", "done"][:, -1] = True

    def filled(steps: TensorDict) -> TrajectoryBuffer:
        options = {"history": HistoryWindows({"pixels": 4}), "n_step": NStep(3, GAMMA)}
        buffer = TrajectoryBuffer(steps.numel(), device=device, store_once=["pixels"], **options)
        for part in steps.split(100, 1):
            buffer.extend(part)
        return buffer

    filled(data[:, :100]).sample(1)  # Loads the compiler, whose memory is not the buffer's.
    before = resident()
    buffer = filled(data)
    batch = buffer.sample(BATCH)
    frames = (resident() - before) / (STEPS * FRAME[0] * FRAME[1])
    check(batch["pixels_history"])
    check(batch["next", "pixels_history"])
    now, later = [x["pixels_history"][:, -1, 0, :1].long() for x in (batch, batch["next"])]
    assert torch.equal((later - now) % 250, batch["steps_to_next_obs"])
    return buffer, frames


def cat_frames(report: Report) -> Any:
    stack = CatFrames(N=4, dim=-3, in_keys=["pixels"], out_keys=["stack"], reset_key="_reset")
    transform, sampler = stack.make_rb_transform_and_sampler(BATCH, traj_key="episode")
    storage = LazyTensorStorage(STEPS)
    buffer = ReplayBuffer(storage=storage, sampler=sampler, batch_size=BATCH)
    for number, episode in enumerate(episodes()):
        for key in ("pixels", ("next", "pixels")):
            episode[key] = episode[key].unsqueeze(1)
        buffer.extend(episode.set("episode", torch.full(episode.shape, number)).rename(None))
    buffer.append_transform(transform)
    warnings.filterwarnings("ignore", "The last dimension of the tensordict")
    check(buffer.sample()["stack"])
    return {"TorchRL CatFrames, n = 1": buffer.sample}


def tianshou(report: Report) -> Any:
    if (module := report.peer("tianshou.data")) is None:
        return {}
    buffer = module.ReplayBuffer(STEPS, stack_num=4, ignore_obs_next=True)
    for episode in episodes():
        for frame, done in zip(
            episode["pixels"].numpy(), episode["next", "done"].view(-1).tolist()
        ):
            buffer.add(module.Batch(obs=frame, act=0, rew=1.0, terminated=done, truncated=False))
    n_step_return = report.peer("tianshou.algorithm").Algorithm.compute_nstep_return

    def three_steps() -> Any:
        """As its DQN does it, but for reading the endpoint's next stack alone."""
        batch, index = buffer.sample(BATCH)

        def value(buffer: Any, ends: np.ndarray) -> torch.Tensor:
            batch.obs_next = buffer.get(buffer.next(ends), "obs")
            return torch.zeros(BATCH)

        return n_step_return(batch, buffer, index, value, GAMMA, 3)

    check(three_steps().obs_next)
    return {"tianshou, n = 3": three_steps, "tianshou, n = 1": partial(buffer.sample, BATCH)}


def cpprb(report: Report) -> Any:
    if (module := report.peer("cpprb")) is None:
        return {}
    fields = {"obs": {"shape": (*FRAME, 4), "dtype": np.uint8}, "act": {}, "rew": {}, "done": {}}
    buffer = module.ReplayBuffer(STEPS, fields, next_of="obs", stack_compress="obs")
    for episode in episodes():
        first, zeros = episode["pixels"][:1], np.zeros(len(episode))
        frames = torch.cat([first * 0] * 3 + [first, episode["next", "pixels"]])
        stacks = frames.unfold(0, 4, 1).numpy()
        done = episode["next", "done"].numpy()
        buffer.add(obs=stacks[:-1], next_obs=stacks[1:], act=zeros, rew=zeros + 1, done=done)
        buffer.on_episode_end()
    check(buffer.sample(BATCH)["obs"].transpose(0, 3, 1, 2))
    return {"cpprb, n = 1": partial(buffer.sample, BATCH)}


def stacks(report: Report, device: str) -> None:
    buffer, frames = ours(device)
    stored = buffer.storage[:]["pixels"].flatten(0, 1)
    # A batch has both stacks, and the two single frames that end them.
    lags = [torch.tensor(x, device=device) * LANES for x in ([0, 1, 2, 3], [3, 4, 5, 6], [3], [6])]

    def bare(count: int) -> Any:
        cells = torch.randint(STEPS - 7 * LANES, (count, 1), device=device)
        return [stored.index_select(0, (cells + part).view(-1)) for part in lags]

    def sample(count: int, n: int, out: TensorDict | None = None) -> Any:
        buffer.n_step.n = n
        return buffer.sample(count, out=out)

    # cpprb gives the two stacks without the single frames.
    out = sample(BATCH, 1).exclude("pixels", ("next", "pixels"))
    check(sample(BATCH, 1, out)["next", "pixels_history"])

    runners = {
        "ours, n = 3": partial(sample, BATCH, 3),
        "ours, n = 1": partial(sample, BATCH, 1),
        "ours with out=, stacks alone, n = 1": partial(sample, BATCH, 1, out),
        "bare gather of the same bytes": partial(bare, BATCH),
    }
    peers = cat_frames(report) | tianshou(report) | cpprb(report) if device == "cpu" else {}
    times = race(runners | peers, rounds=15)
    own = times["ours, n = 3"]
    rows = [{"": name, "ms": time * 1e3, "/ ours": time / own} for name, time in times.items()]
    report.table("A batch of 256 stacks and next stacks", rows)
    ratio = own / times["bare gather of the same bytes"]
    report.at_most("256 stacks / bare gather", ratio, 1.15 if device == "cpu" else 3)
    small = race({"ours": partial(sample, 32, 3), "bare": partial(bare, 32)}, rounds=15)
    ratio = small["ours"] / small["bare"]
    report.at_most("32 stacks / bare gather", ratio, 1.5 if device == "cpu" else 3)
    for name in peers:
        rival = "ours with out=, stacks alone" if name.startswith("cpprb") else "ours"
        speed_up = times[name] / times[f"{rival}{name[-7:]}"]
        report.at_least(f"stacks, speed-up over {name}", speed_up, 1)
    if device == "cpu":
        report.at_most("resident frames a step", frames, 1.05)


if __name__ == "__main__":
    main(stacks)
