"""The study's environments, stepped with as little around them as possible."""

from __future__ import annotations

from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict

from .agent import Agent

ENVS = 8
REWARD_SCALE = 0.02  # It brings the values of all these tasks to a few units.


class Task(NamedTuple):
    env: str
    steps: int
    # The steps for one point of a learning curve. Every environment ends an episode within them.
    stride: int
    # The tasks of a family are tuned together, and share their settings.
    family: str


TASKS = {
    "HalfCheetah": Task("HalfCheetah-v5", 160_000, 8000, "MuJoCo"),
    "Hopper": Task("Hopper-v5", 160_000, 8000, "MuJoCo"),
    "Walker2d": Task("Walker2d-v5", 160_000, 8000, "MuJoCo"),
    "Acrobot": Task("Acrobot-v1", 40_000, 4000, "classic"),
}


class Environments:
    """ENVS copies of a task. `episodes` lists each one's (steps taken by its end, return)."""

    def __init__(self, name: str, seed: int) -> None:
        self.envs = [gym.make(name, disable_env_checker=True) for _ in range(ENVS)]
        first = [env.reset(seed=seed * ENVS + i)[0] for i, env in enumerate(self.envs)]
        self.observation = np.array(first, np.float32)
        self.actions = self.envs[0].action_space
        self.steps, self.totals = 0, np.zeros(ENVS)
        self.episodes: list[tuple[int, float]] = []

    def make_agent(self) -> Agent:
        discrete = isinstance(self.actions, gym.spaces.Discrete)
        outputs = int(self.actions.n) if discrete else self.actions.shape[0]
        return Agent(self.observation.shape[1], outputs, discrete)

    def rollout(self, agent: Agent, steps: int) -> TensorDict:
        shape = ENVS, steps // ENVS
        before, after = np.empty((2, *shape, self.observation.shape[1]), np.float32)
        reward = np.empty((*shape, 1), np.float32)
        terminated, truncated = np.empty((2, *shape, 1), bool)
        actions = []
        for t in range(shape[1]):
            before[:, t] = self.observation
            actions.append(agent.act(torch.from_numpy(self.observation)))
            sent = actions[-1].numpy()
            if not agent.discrete:
                sent = sent.clip(self.actions.low, self.actions.high)
            self.steps += ENVS
            for i, env in enumerate(self.envs):
                seen, earned, fell, timed_out, _ = env.step(sent[i])
                after[i, t], reward[i, t] = seen, earned * REWARD_SCALE
                terminated[i, t], truncated[i, t] = fell, timed_out
                self.totals[i] += earned
                if fell or timed_out:
                    self.episodes.append((self.steps, self.totals[i]))
                    seen, self.totals[i] = env.reset()[0], 0
                self.observation[i] = seen

        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        following = {"observation": after, "reward": reward, **flags}
        entries = {"observation": before, "action": torch.stack(actions, 1), "next": following}
        data = TensorDict(entries, shape, names=[None, "time"])
        flat = data["observation"].flatten(0, 1), data["action"].flatten(0, 1)
        return data.set("action_log_prob", agent.log_prob(*flat).view(shape))
