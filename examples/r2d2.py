"""A recurrent DQN in the style of R2D2, on CartPole with its velocities hidden.

It draws slices by priority, warms the memory up on a burn-in, and writes fresh states back.

python examples/r2d2.py
python examples/r2d2.py --no-memory   # the control
"""

from __future__ import annotations

import argparse
import copy
import logging

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from tqdm import trange

from torchrl_traj import PrioritizedTrajectorySliceSampler, TrajectoryBuffer, functional
from torchrl_traj.gym import RecordTrajectories

ENVS, HIDDEN, SLICE, BURN_IN, GAMMA = 16, 64, 8, 4, 0.98


def make_envs() -> gym.vector.VectorEnv:
    """Shows the cart's position and the pole's angle, and pays 0.1 a step."""

    def hide(env: gym.Env) -> gym.Env:
        space, scale = gym.spaces.Box(-np.inf, np.inf, (2,)), np.float32([2, 20])
        env = gym.wrappers.TransformObservation(env, lambda x: x[::2] * scale, space)
        return gym.wrappers.TransformReward(env, lambda reward: reward / 10)

    reset = {"autoreset_mode": "SameStep"}
    return gym.make_vec("CartPole-v1", ENVS, "sync", vector_kwargs=reset, wrappers=[hide])


class QNetwork(nn.Module):
    def __init__(self, remembers: bool) -> None:
        super().__init__()
        self.remembers, self.cell = remembers, nn.GRUCell(2, HIDDEN)
        self.head = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 3))

    def absorb(self, observation: Tensor, memory: Tensor) -> Tensor:
        return self.cell(observation, memory if self.remembers else None)

    def values(self, memory: Tensor) -> Tensor:
        value, advantages = self.head(memory).split([1, 2], -1)
        return value + advantages - advantages.mean(-1, keepdim=True)

    def forward(self, slices: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """Along slices: the memory before each step, its Q-values, and those of the next step."""
        observations, stored, first = slices["observation"], slices["memory"], slices["is_init"]
        memory, before, after = stored[:, 0], [], []
        for t in range(slices.shape[1]):
            with torch.set_grad_enabled(torch.is_grad_enabled() and t >= BURN_IN):
                before.append(stored[:, t].where(first[:, t], memory))
                after.append(memory := self.absorb(observations[:, t], before[-1]))
        now = torch.stack(after, 1)
        with torch.no_grad():
            later = self.absorb(slices["next", "observation"].flatten(0, 1), now.flatten(0, 1))
        return torch.stack(before, 1), self.values(now), self.values(later.view_as(now)).detach()


def learn(buffer: TrajectoryBuffer, network: QNetwork, target: QNetwork) -> Tensor:
    """The loss on one batch. Its steps get their new priorities and memories."""
    slices = buffer.sample(32 * SLICE)
    slices["memory"], values, next_values = network(slices)
    after, real = slices["next"], slices["collector", "mask"]
    with torch.no_grad():
        bootstrap = target(slices)[2].gather(-1, next_values.argmax(-1, keepdim=True))
        outcome = (
            after["reward"],
            bootstrap.roll(1, 1),
            bootstrap,
            after["done"],
            after["terminated"],
        )
        # With V at each step set to V' of the step before, this is Peng's Q(lambda).
        wanted = functional.gae(*outcome, gamma=GAMMA, lmbda=0.8, time_dim=1, mask=real)[1]
    slices["td_error"] = error = (values.gather(-1, slices["action"][..., None]) - wanted)[..., 0]
    buffer.update_tensordict_priority(slices)
    buffer.write_back(slices, "memory")
    return (slices["priority_weight"] * error.square())[real].mean()


def train(network: QNetwork, frames: int, seed: int, device: str) -> None:
    sampler = PrioritizedTrajectorySliceSampler(SLICE, burn_in=BURN_IN, pad=True)
    buffer = TrajectoryBuffer(30_000, sampler=sampler, device=device)
    envs = RecordTrajectories(make_envs(), buffer, flush_every=4)
    target, rounds = copy.deepcopy(network), max(frames // ENVS, 1)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, rounds // 2)

    observation, memory = envs.reset(seed=seed * ENVS)[0], torch.zeros(ENVS, HIDDEN, device=device)
    for step in trange(rounds, unit="step"):
        with torch.no_grad():
            updated = network.absorb(torch.tensor(observation, device=device), memory)
            explores = torch.rand(ENVS) < max(1 - 5 * step / rounds, 0.03)
            action = torch.randint(2, [ENVS]).where(
                explores, network.values(updated).argmax(-1).cpu()
            )
        observation, _, terminated, truncated, _ = envs.step(action, memory=memory)
        memory = updated.masked_fill(
            torch.tensor(terminated | truncated, device=device)[:, None], 0
        )
        if step >= 16 and step % 2:
            optimizer.zero_grad()
            learn(buffer, network, target).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            for slow, fast in zip(target.parameters(), network.parameters()):
                slow.data.lerp_(fast.data, 0.05)


@torch.no_grad()
def evaluate(network: QNetwork) -> float:
    """CartPole's own return, which is the length of an episode."""
    envs, memory = make_envs(), torch.zeros(ENVS, HIDDEN)
    observation, lengths, alive = envs.reset(seed=10_000)[0], np.zeros(ENVS), np.ones(ENVS, bool)
    while alive.any():
        memory = network.absorb(torch.tensor(observation), memory)
        observation, _, terminated, truncated, _ = envs.step(
            network.values(memory).argmax(-1).numpy()
        )
        lengths += alive
        alive &= ~(terminated | truncated)
    return lengths.mean()


def run(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-memory", action="store_true", help="forget after every step")
    parser.add_argument("--frames", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    torch.manual_seed(args.seed)
    network = QNetwork(remembers=not args.no_memory).to(args.device)
    train(network, args.frames, args.seed, args.device)
    return evaluate(network.cpu())


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    print(f"evaluation return: {run():.1f}")
