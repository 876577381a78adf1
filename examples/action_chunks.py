"""Imitation with action chunks, from demonstrations with instructions. Needs the offline extra.

It records a Minari dataset, splits it by episode, normalizes by the training part, and reports the
validation loss. A demonstration balances CartPole's pole where its instruction says.

python examples/action_chunks.py              # the demonstrator reaches 500
python examples/action_chunks.py --deaf       # a control: the policy is not told the instruction
python examples/action_chunks.py --epochs 0   # another
"""

from __future__ import annotations

import argparse
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence

import gymnasium as gym
import minari
import numpy as np
import torch
from minari.data_collector import EpisodeBuffer
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_traj import FutureWindows, TrajectoryBuffer, episode_table, statistics

CHUNK, EXECUTED = 8, 2  # The policy plans 8 actions, takes 2, and then looks again.
PLACES = {"balance on the left": -1.0, "balance on the right": 1.0}
INSTRUCTIONS = list(PLACES)


def record(seed: int) -> minari.MinariDataset:
    """Episodes of a linear controller, from wide starts and with uneven time limits."""
    env, random, episodes = gym.make("CartPole-v1"), np.random.default_rng(seed), []
    for number in range(200):
        observation, _ = env.reset(seed=seed * 1000 + number, options={"low": -0.15, "high": 0.15})
        seen, steps, place = [observation], [], PLACES[INSTRUCTIONS[number % 2]]
        for left in reversed(range(random.integers(20, 200))):
            action = int((observation - [place, 0, 0, 0]) @ [0.3, 0.5, 3.0, 1.0] > 0)
            observation, reward, terminated, _, _ = env.step(action)
            seen.append(observation), steps.append((action, reward, terminated, not left))
            if terminated:
                break
        names = ("actions", "rewards", "terminations", "truncations")
        columns = dict(zip(names, map(list, zip(*steps))))
        episodes.append(EpisodeBuffer(observations=np.stack(seen), **columns))
    about = {"algorithm_name": "linear controller", "description": "Demonstrations of CartPole."}
    return minari.create_dataset_from_buffers("cartpole/linear-v0", episodes, env, env, **about)


def with_instructions(dataset: minari.MinariDataset) -> Iterator[dict]:
    for episode in dataset.iterate_episodes():
        instruction = INSTRUCTIONS[episode.id % 2]
        yield {
            "observations": episode.observations,
            "actions": episode.actions,
            "instruction": instruction,
        }


class Policy(nn.Module):
    """Gives the logits of the next actions."""

    def __init__(self, mean: Tensor, std: Tensor, deaf: bool) -> None:
        super().__init__()
        self.mean, self.std, self.deaf = nn.Buffer(mean), nn.Buffer(std), deaf
        self.eyes, self.ears = nn.Linear(4, 128), nn.Embedding(len(INSTRUCTIONS), 128)
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, CHUNK))

    def forward(self, observation: Tensor, instructions: Sequence[str]) -> Tensor:
        words = [0 if self.deaf else INSTRUCTIONS.index(text) for text in instructions]
        heard = self.ears(torch.tensor(words, device=observation.device))
        return self.head(self.eyes((observation - self.mean) / self.std) + heard)


def loss_of(policy: Policy, batch: TensorDictBase) -> Tensor:
    logits = policy(batch["observation"], batch["instruction"])
    errors = nn.functional.binary_cross_entropy_with_logits(
        logits, batch["action_future"].float(), reduction="none"
    )
    return errors[batch["action_future_mask"]].mean()  # The mask is False past an episode's end.


@torch.no_grad()
def evaluate(policy: Policy) -> float:
    envs, instructions = gym.make_vec("CartPole-v1", 16), INSTRUCTIONS * 8
    observation, lengths, alive = envs.reset(seed=10**6)[0], np.zeros(16), np.ones(16, bool)
    while alive.any():
        plan = (policy(torch.from_numpy(observation), instructions) > 0).long()
        for action in plan.T[:EXECUTED]:
            observation, _, terminated, truncated, _ = envs.step(action.numpy())
            lengths += alive
            alive &= ~(terminated | truncated)
    return lengths.mean()


def run(arguments: list[str] | None = None) -> tuple[float, float]:
    """Returns the validation loss, and the evaluation return."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--deaf", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    torch.manual_seed(args.seed)

    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        buffer = TrajectoryBuffer.from_episodes(
            with_instructions(record(args.seed)),
            next_keys=(),
            future=FutureWindows({"action": CHUNK}),
            device=args.device,
        )
    count = len(episode_table(buffer))
    held_out = torch.randperm(count) < count // 10
    training, validation = buffer.subset(~held_out), buffer.subset(held_out)

    stats = statistics(training, "observation")["observation"]
    policy = Policy(stats["mean"], stats["std"], args.deaf).to(args.device)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    for _ in range(args.epochs):
        for batch in training.loader(256):
            optimizer.zero_grad()
            loss_of(policy, batch).backward()
            optimizer.step()
    (unseen,) = validation.loader()
    return loss_of(policy, unseen).item(), evaluate(policy.cpu())


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    validation_loss, mean_return = run()
    print(f"validation loss: {validation_loss:.3f}\nevaluation return: {mean_return:.1f}")
