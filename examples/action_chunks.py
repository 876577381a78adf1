"""Imitation with action chunks, from a Minari dataset that it records. Needs the offline extra.

python examples/action_chunks.py              # CartPole, where the demonstrator reaches 500
python examples/action_chunks.py --epochs 0   # the control
"""

from __future__ import annotations

import argparse
import logging
import os
import tempfile
from collections.abc import Iterator

import gymnasium as gym
import minari
import numpy as np
import torch
from minari.data_collector import EpisodeBuffer
from tensordict import TensorDict
from torch import nn

from torchrl_traj import FutureWindows, TrajectoryBuffer

CHUNK, EXECUTED = 8, 2  # The policy plans 8 actions, takes 2, and then looks again.


def record(seed: int) -> minari.MinariDataset:
    """Episodes of a linear controller, from wide starts and with uneven time limits."""
    env, random, episodes = gym.make("CartPole-v1"), np.random.default_rng(seed), []
    for number in range(200):
        observation, _ = env.reset(seed=seed * 1000 + number, options={"low": -0.15, "high": 0.15})
        seen, steps = [observation], []
        for left in reversed(range(random.integers(20, 120))):
            action = int(observation @ [0.1, 0.4, 3.0, 1.0] > 0)
            observation, reward, terminated, _, _ = env.step(action)
            seen.append(observation), steps.append((action, reward, terminated, not left))
            if terminated:
                break
        names = ("actions", "rewards", "terminations", "truncations")
        columns = dict(zip(names, map(list, zip(*steps))))
        episodes.append(EpisodeBuffer(observations=np.stack(seen), **columns))
    about = {"algorithm_name": "linear controller", "description": "Demonstrations of CartPole."}
    return minari.create_dataset_from_buffers("cartpole/linear-v0", episodes, env, env, **about)


def as_tensordicts(dataset: minari.MinariDataset) -> Iterator[TensorDict]:
    """Minari keeps one observation more than steps."""
    for episode in dataset.iterate_episodes():
        after = {
            "observation": episode.observations[1:],
            "reward": episode.rewards[:, None].astype(np.float32),
            "terminated": episode.terminations[:, None],
            "truncated": episode.truncations[:, None],
        }
        entries = {"observation": episode.observations[:-1], "action": episode.actions}
        yield TensorDict(entries | {"next": after}, [len(episode)])


@torch.no_grad()
def evaluate(policy: nn.Module) -> float:
    envs = gym.make_vec("CartPole-v1", 16)
    observation, lengths, alive = envs.reset(seed=10**6)[0], np.zeros(16), np.ones(16, bool)
    while alive.any():
        for action in (policy(torch.from_numpy(observation)) > 0).long().T[:EXECUTED]:
            observation, _, terminated, truncated, _ = envs.step(action.numpy())
            lengths += alive
            alive &= ~(terminated | truncated)
    return lengths.mean()


def run(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    torch.manual_seed(args.seed)

    buffer = TrajectoryBuffer(24_000, future=FutureWindows({"action": CHUNK}), device=args.device)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        buffer.add_episodes(as_tensordicts(record(args.seed)))

    layers = nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, CHUNK)
    policy = nn.Sequential(*layers).to(args.device)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    for _ in range(args.epochs):
        for batch in buffer.loader(256, reuse="none"):
            errors = nn.functional.binary_cross_entropy_with_logits(
                policy(batch["observation"]), batch["action_future"].float(), reduction="none"
            )
            optimizer.zero_grad()
            errors[batch["action_future_mask"]].mean().backward()  # False past an episode's end.
            optimizer.step()
    return evaluate(policy.cpu())


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    print(f"evaluation return: {run():.1f}")
