"""Batches of 256 with goals, and from a mix of buffers, beside bare indexing and the peers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from buffer import bare_gather
from harness import Report, main, race
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.data.replay_buffers import SubgoalTriplet
from torchrl.data.replay_buffers.her import HERReplayBuffer
from torchrl.data.replay_buffers.offline_to_online import OfflineToOnlineReplayBuffer

from torchrl_traj import Goal, MixedBuffer, TrajectoryBuffer

SIZE, BATCH = 100_000, 256


def dataset(length: int, device: str) -> TensorDict:
    """Episodes like a robot arm's: states of 25 floats, goals of 3, and actions of 4."""
    states, done = torch.randn(SIZE + 1, 25), (torch.arange(1, SIZE + 1) % length == 0)[:, None]
    wanted = torch.randn(SIZE // length, 3).repeat_interleave(length, 0)
    own, after = [
        {"observation": x.clone(), "achieved_goal": x[:, :3].clone(), "desired_goal": wanted}
        for x in (states[:-1], states[1:])
    ]
    after |= {"reward": -torch.ones(SIZE, 1), "done": done, "terminated": done & False}
    return TensorDict(own | {"action": torch.randn(SIZE, 4), "next": after}, [SIZE], device)


def ours(data: TensorDict, **options: Any) -> TrajectoryBuffer:
    buffer = TrajectoryBuffer(SIZE, num_envs=1, device=data.device, **options)
    buffer.extend(data)
    return buffer


def stock(kind: Callable, data: TensorDict, **options: Any) -> ReplayBuffer:
    buffer = kind(storage=LazyTensorStorage(SIZE, device=data.device), **options)
    buffer.extend(data.clone())
    return buffer


def reward(achieved: Tensor, goal: Tensor) -> Tensor:
    return -(torch.linalg.vector_norm(achieved - goal, dim=-1) > 0.05).float()


def sb3_hindsight(her: Any, data: TensorDict) -> Callable:
    import gymnasium as gym

    def compute(name: str, achieved: np.ndarray, goal: np.ndarray, *_: Any, **__: Any) -> list:
        return [-(np.linalg.norm(achieved - goal, axis=-1) > 0.05).astype(np.float32)]

    names, box = ("observation", "achieved_goal", "desired_goal"), partial(gym.spaces.Box, -9, 9)
    space = gym.spaces.Dict({name: box(data[name].shape[1:]) for name in names})
    peer = her.HerReplayBuffer(
        SIZE + 1, space, box((4,)), SimpleNamespace(env_method=compute), "cpu"
    )
    arrays = data.cpu().unsqueeze(1).numpy()
    for t in range(SIZE):
        pair = [{name: part[name][t] for name in names} for part in (arrays, arrays["next"])]
        outcome = [arrays["next"][name][t, 0] for name in ("reward", "done")]
        peer.add(*pair, arrays["action"][t], *outcome, [{}])
    return partial(peer.sample, BATCH)


def compare(
    report: Report, title: str, runners: dict[str, Callable], base: str = "bare", target: float = 2
) -> dict[str, float]:
    times = race(runners, rounds=31)
    rows = [{"": name, "µs": t * 1e6, f"/ {base}": t / times[base]} for name, t in times.items()]
    report.table(title, rows)
    report.at_most(f"{title} / {base}", times["ours"] / times[base], target)
    return times


def hindsight(report: Report, device: str) -> None:
    her = report.peer("stable_baselines3.her")
    for length in (50, 5000):
        data, goal = (
            dataset(length, device),
            Goal("achieved_goal", future=0.8, keep=0.2, reward=reward),
        )
        buffer = ours(data, goals={"desired_goal": goal}, batch_size=BATCH)
        batch = buffer.sample()
        new = batch[batch["desired_goal_mask"]]
        later = new["index"][:, 0] + new["desired_goal_offset"] - 1
        assert torch.equal(new["desired_goal"], data["next", "achieved_goal"][later])
        assert torch.equal(new["next", "reward"][:, 0] == 0, new["desired_goal_offset"] == 1)

        def stock_reward(steps: TensorDict) -> Tensor:
            return reward(steps["achieved_goal"], steps["desired_goal"]).unsqueeze(-1)

        runners = {
            "ours": buffer.sample,
            "bare": bare_gather(buffer, BATCH),
            "the reward function alone": partial(
                reward, batch["achieved_goal"], batch["desired_goal"]
            ),
            "TorchRL": stock(partial(HERReplayBuffer, stock_reward), data, batch_size=BATCH).sample,
        }
        runners |= {"Stable-Baselines3": sb3_hindsight(her, data)} if her else {}
        compare(report, f"Hindsight replay, episodes of {length}", runners)


def offline_goals(report: Report, device: str) -> None:
    """As in OGBench's agents: a goal for the value, one for the actor, and a subgoal."""
    data = dataset(1000, device)
    goals = {
        "value_goal": Goal("observation", current=0.2, future=0.5, random=0.3, discount=0.99),
        "actor_goal": Goal("observation", future=1),
        "subgoal": Goal("observation", steps=25, before="actor_goal"),
    }
    buffer = ours(data, goals=goals, batch_size=BATCH)
    batch = buffer.sample(out=buffer.sample())
    assert torch.equal(batch["subgoal_offset"], batch["actor_goal_offset"].clamp(max=25))
    columns = {key: x.cpu().numpy() for key, x in data.items(True, True)}
    ends, random = np.flatnonzero(columns["next", "done"]), np.random.default_rng(0)

    def by_hand() -> list[np.ndarray]:
        steps, kind = random.integers(SIZE, size=BATCH), random.random(BATCH)
        last = ends[np.searchsorted(ends, steps)]
        value = np.minimum(steps + random.geometric(0.01, BATCH), last)
        value = np.where(
            kind < 0.2, steps, np.where(kind < 0.7, value, random.integers(SIZE, size=BATCH))
        )
        actor = random.integers(steps, last + 1)
        states = [
            columns["observation"].take(at, 0)
            for at in (value, actor, np.minimum(steps + 25, actor))
        ]
        return [x.take(steps, 0) for x in columns.values()] + states

    triplets = stock(TensorDictReplayBuffer, data, batch_size=BATCH, sample_unit=SubgoalTriplet())
    runners = {"ours": buffer.sample, "bare": bare_gather(buffer, BATCH), "NumPy by hand": by_hand}
    out = batch.select(*columns, *goals)  # the entries that ``by_hand`` gives
    runners |= {"with out=": partial(buffer.sample, out=out)}
    runners |= {"TorchRL's SubgoalTriplet": triplets.sample}
    times = compare(report, "Two goals and a subgoal", runners)
    report.at_most("the same with out= / by hand", times["with out="] / times["NumPy by hand"], 1)


def mixing(report: Report, device: str) -> None:
    data = dataset(1000, device)
    members = {"offline": ours(data), "online": ours(data)}
    mix = MixedBuffer(members, {"offline": 0.5, "online": 0.5}, batch_size=BATCH)
    batch = mix.sample(out=mix.sample())
    assert batch["source"].sum() == BATCH // 2
    assert torch.equal(batch["observation"], data["observation"][batch["index"][:, 0]])
    theirs = OfflineToOnlineReplayBuffer(
        stock(ReplayBuffer, data), online_capacity=SIZE, batch_size=BATCH
    )
    theirs.extend(data.clone())

    def by_hand() -> TensorDict:
        halves = [member.sample(BATCH // 2) for member in members.values()]
        return torch.cat(halves)[torch.randperm(BATCH, device=device)]

    runners = {"ours": mix.sample, "one draw": partial(members["online"].sample, BATCH)}
    runners |= {"by hand": by_hand, "TorchRL's OfflineToOnlineReplayBuffer": theirs.sample}
    runners |= {"with out=": partial(mix.sample, out=batch)}
    times = compare(report, "A mix of two buffers", runners, "one draw", target=2.5)
    report.at_most("the same with out= / one draw", times["with out="] / times["one draw"], 2)


if __name__ == "__main__":
    main(hindsight, offline_goals, mixing)
