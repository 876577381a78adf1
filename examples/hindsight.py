"""Hindsight replay on bit flipping (Andrychowicz et al., 2017), where rewards are very rare.

python examples/hindsight.py
python examples/hindsight.py --keep 1   # the control: no goal is replaced
"""

from __future__ import annotations

import argparse
import logging

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor
from torchrl.data import Categorical
from torchrl.modules import MLP, EGreedyModule, QValueModule
from torchrl.objectives import DQNLoss, SoftUpdate
from tqdm import tqdm

from torchrl_traj import Goal, TrajectoryBuffer
from torchrl_traj.gym import VectorCollector

BITS, ENVS = 15, 16


def reached(achieved: Tensor, goal: Tensor) -> Tensor:
    return (achieved == goal).all(-1)


def reward(achieved: Tensor, goal: Tensor) -> Tensor:
    return reached(achieved, goal).float() - 1


class BitFlipping(gym.Env):
    """Each action flips one bit. Every step costs 1, until the bits are the goal's."""

    action_space, bits = gym.spaces.Discrete(BITS), gym.spaces.Box(0, 1, (BITS,))
    observation_space = gym.spaces.Dict(achieved_goal=bits, desired_goal=bits)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, BITS)).astype(np.float32)
        return {"achieved_goal": self.state, "desired_goal": self.goal}, {}

    def step(self, action: int) -> tuple:
        self.state = np.abs(self.state - (np.arange(BITS) == action))
        done = bool((self.state == self.goal).all())
        return {"achieved_goal": self.state, "desired_goal": self.goal}, done - 1.0, done, False, {}


def make_envs() -> gym.vector.VectorEnv:
    makers = [lambda: gym.wrappers.TimeLimit(BitFlipping(), BITS)] * ENVS
    return gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")


def run(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=float, default=0.2, help="share of goals that stay")
    parser.add_argument("--frames", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    torch.manual_seed(args.seed)

    goal = Goal(
        "achieved_goal", keep=args.keep, future=1 - args.keep, reward=reward, terminated=reached
    )
    buffer = TrajectoryBuffer(100_000, goals={"desired_goal": goal}, device=args.device)

    network = MLP(2 * BITS, BITS, num_cells=[256], activation_class=torch.nn.ReLU)
    values = TensorDictModule(network, ["achieved_goal", "desired_goal"], ["action_value"])
    greedy = TensorDictSequential(values, QValueModule(action_space="categorical")).to(args.device)
    explore = EGreedyModule(Categorical(BITS), 0.2, 0.2, device=args.device)
    loss = DQNLoss(greedy, action_space="categorical", double_dqn=True)
    loss.make_value_estimator(gamma=0.9)
    optimizer, target = torch.optim.Adam(loss.parameters(), 3e-3), SoftUpdate(loss, tau=0.05)

    policy, size = TensorDictSequential(greedy, explore), ENVS * BITS
    options = {"frames_per_batch": size, "total_frames": args.frames, "seed": args.seed * ENVS}
    for rollout in tqdm(VectorCollector(make_envs(), policy, **options), unit="rollout"):
        buffer.extend(rollout)
        for _ in range(12):
            optimizer.zero_grad()
            loss(buffer.sample(256))["loss"].backward()
            optimizer.step()
            target.step()

    (trial,) = VectorCollector(
        make_envs(), greedy, frames_per_batch=10 * size, total_frames=1, seed=10**6
    )
    return (trial["next", "terminated"].sum() / trial["next", "done"].sum()).item()


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    print(f"share of goals reached: {run():.2f}")
