"""A2C in a hand-written Gymnasium loop, learning from what a Recorder kept of each step.

python examples/a2c_vector_env.py
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from torchrl.modules import MLP
from tqdm import trange

from torchrl_traj import GAETransform, Recorder

ENVS, STEPS = 16, 16


def train(name: str, frames: int, seed: int, device: str) -> nn.Module:
    envs = gym.make_vec(name, ENVS, "sync", vector_kwargs={"autoreset_mode": "Disabled"})
    inputs, actions = envs.single_observation_space.shape[0], int(envs.single_action_space.n)
    actor, critic = MLP(inputs, actions, num_cells=[64, 64]), MLP(inputs, 1, num_cells=[64, 64])
    parameters = [*actor.to(device).parameters(), *critic.to(device).parameters()]
    optimizer, updates = torch.optim.Adam(parameters, 2e-3), max(frames // (ENVS * STEPS), 1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, updates)
    recorder, gae = Recorder(ENVS), GAETransform(gamma=0.99, lmbda=0.95)

    observation = torch.tensor(envs.reset(seed=seed * ENVS)[0], device=device)
    for _ in trange(updates, unit="update"):
        for _ in range(STEPS):
            policy = Categorical(logits=actor(observation))
            action = policy.sample()
            after, reward, terminated, truncated, _ = envs.step(action.cpu().numpy())
            recorder.append(
                observation=observation,
                action=action,
                reward=reward / 10,
                next_observation=after,
                terminated=terminated,
                truncated=truncated,
                action_log_prob=policy.log_prob(action),  # These three keep their graph.
                entropy=policy.entropy(),
                state_value=critic(observation),
            )
            if (terminated | truncated).any():
                after, _ = envs.reset(options={"reset_mask": terminated | truncated})
            observation = torch.tensor(after, device=device)

        data = recorder.to_tensordict()
        recorder.reset()
        data["next", "state_value"] = critic(data["next", "observation"])
        gae(data)
        gain = data["advantage"].squeeze(-1) * data["action_log_prob"] + 0.001 * data["entropy"]
        error = (data["state_value"] - data["value_target"]).square()
        optimizer.zero_grad()
        (error.mean() / 2 - gain.mean()).backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        schedule.step()
    return actor


def evaluate(name: str, act: Callable[[gym.Env, np.ndarray], int]) -> float:
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(name))
    env.action_space.seed(0)
    for episode in range(20):
        observation, ends = env.reset(seed=10_000 + episode)[0], [False]
        while not any(ends):
            observation, _, *ends, _ = env.step(act(env, observation))
    return float(np.mean(env.return_queue))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1", help="with vector states, discrete actions")
    parser.add_argument("--frames", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="of the networks")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    actor = train(args.env, args.frames, args.seed, args.device).cpu()
    control = evaluate(args.env, lambda env, _: env.action_space.sample())
    learned = evaluate(args.env, lambda _, x: actor(torch.tensor(x)).argmax().item())
    print(f"random policy: {control:.1f}")
    print(f"evaluation return: {learned:.1f}")


if __name__ == "__main__":
    main()
