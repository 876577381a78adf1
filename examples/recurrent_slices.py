"""A GRU agent trained by PPO on slices with burn-in, on CartPole with its velocities hidden.

python examples/recurrent_slices.py
python examples/recurrent_slices.py --no-memory   # the control
"""

from __future__ import annotations

import argparse

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Categorical
from tqdm import trange

from torchrl_traj import GAETransform, TrajectoryBuffer, TrajectorySliceSampler
from torchrl_traj.gym import RecordTrajectories

ENVS, STEPS, HIDDEN, SLICE, BURN_IN = 32, 32, 64, 8, 4


def make_envs() -> gym.vector.VectorEnv:
    """Shows the cart's position and the pole's angle, and pays 0.1 a step."""

    def hide(env: gym.Env) -> gym.Env:
        space, scale = gym.spaces.Box(-np.inf, np.inf, (2,)), np.float32([2, 20])
        env = gym.wrappers.TransformObservation(env, lambda x: x[::2] * scale, space)
        return gym.wrappers.TransformReward(env, lambda reward: reward / 10)

    reset = {"autoreset_mode": "SameStep"}
    return gym.make_vec("CartPole-v1", ENVS, "sync", vector_kwargs=reset, wrappers=[hide])


class Agent(nn.Module):
    def __init__(self, remembers: bool) -> None:
        super().__init__()
        self.remembers, self.cell = remembers, nn.GRUCell(2, HIDDEN)
        self.head = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 3))

    def absorb(self, observation: Tensor, memory: Tensor) -> Tensor:
        return self.cell(observation, memory if self.remembers else None)

    def decide(self, memory: Tensor) -> tuple[Categorical, Tensor]:
        logits, value = self.head(memory).split([2, 1], -1)
        return Categorical(logits=logits), value

    def replay(self, slices: TensorDictBase) -> tuple[Categorical, Tensor, Tensor]:
        """The policy, V and V' along slices. Each starts from the memory stored when acting."""
        observations, stored, first = slices["observation"], slices["memory"], slices["is_init"]
        memory, memories = stored[:, 0], []
        for t in range(slices.shape[1]):
            with torch.set_grad_enabled(t >= BURN_IN):  # Burn-in only brings it up to date.
                memory = self.absorb(observations[:, t], stored[:, t].where(first[:, t], memory))
            memories.append(memory)
        now = torch.stack(memories, 1)
        with torch.no_grad():
            after = self.absorb(slices["next", "observation"].flatten(0, 1), now.flatten(0, 1))
        return *self.decide(now), self.decide(after.view_as(now))[1]


def train(agent: Agent, frames: int, seed: int, device: str) -> None:
    sampler = TrajectorySliceSampler(SLICE, burn_in=BURN_IN, pad=True)
    buffer = TrajectoryBuffer(ENVS * (STEPS + BURN_IN), sampler=sampler, device=device)
    envs = RecordTrajectories(make_envs(), buffer, flush_every=STEPS)
    gae, rounds = GAETransform(gamma=0.98, lmbda=0.95), max(frames // (ENVS * STEPS), 1)
    optimizer = torch.optim.Adam(agent.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, rounds)

    observation, memory = envs.reset(seed=seed * ENVS)[0], torch.zeros(ENVS, HIDDEN).to(device)
    for _ in trange(rounds, unit="rollout"):
        with torch.no_grad():
            for _ in range(STEPS):
                updated = agent.absorb(torch.tensor(observation, device=device), memory)
                policy = agent.decide(updated)[0]
                action = policy.sample()
                observation, _, terminated, truncated, _ = envs.step(
                    action, memory=memory, action_log_prob=policy.log_prob(action)
                )
                ended = torch.tensor(terminated | truncated, device=device)
                memory = updated.masked_fill(ended[:, None], 0)

        for _ in range(12):
            slices = buffer.sample(64 * SLICE)
            policy, slices["state_value"], slices["next", "state_value"] = agent.replay(slices)
            real = gae(slices)["collector", "mask"]  # False on burn-in and padding.
            ratio = (policy.log_prob(slices["action"]) - slices["action_log_prob"])[real].exp()
            advantage = slices["advantage"][real].squeeze(-1)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            error = (slices["state_value"] - slices["value_target"])[real].square().mean()
            optimizer.zero_grad()
            (error - gain - 0.01 * policy.entropy()[real].mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
        schedule.step()


@torch.no_grad()
def evaluate(agent: Agent) -> float:
    """CartPole's own return, which is the length of an episode."""
    envs, memory = make_envs(), torch.zeros(ENVS, HIDDEN)
    observation, lengths, alive = envs.reset(seed=10_000)[0], np.zeros(ENVS), np.ones(ENVS, bool)
    while alive.any():
        memory = agent.absorb(torch.tensor(observation), memory)
        observation, _, terminated, truncated, _ = envs.step(agent.decide(memory)[0].mode.numpy())
        lengths += alive
        alive &= ~(terminated | truncated)
    return lengths.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-memory", action="store_true", help="forget after every step")
    parser.add_argument("--frames", type=int, default=250_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    agent = Agent(remembers=not args.no_memory).to(args.device)
    train(agent, args.frames, args.seed, args.device)
    print(f"evaluation return: {evaluate(agent.cpu()):.1f}")


if __name__ == "__main__":
    main()
