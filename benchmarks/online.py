"""PPO on HalfCheetah: the collector beside a bare loop, and iterations beside CleanRL's style.

An iteration is CleanRL's: 2,048 steps, GAE, and 10 epochs of 32 minibatches, with two tanh layers
of 64. All sides step a ``SyncVectorEnv``, and have a learning rate too small to change their
episodes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import gymnasium as gym
import numpy as np
import torch
from harness import Report, main, race
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.distributions import Normal
from torchrl import data as stock_data
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss, value
from whole_runs import learn, mlp, stock_collector

from torchrl_traj import GAE, TrajectoryBuffer
from torchrl_traj.gym import VectorCollector

SIZE, EPOCHS, MINIBATCHES, RATE = 2048, 10, 32, 1e-7
INPUTS, ACTIONS = 17, 6
FACTORS = {"gamma": 0.99, "lmbda": 0.95}


def make_envs(lanes: int, mode: str = "SameStep") -> gym.vector.VectorEnv:
    return gym.make_vec("HalfCheetah-v5", lanes, "sync", {"autoreset_mode": mode})


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean, self.value = mlp(INPUTS, ACTIONS), mlp(INPUTS, 1)
        self.log_scale = nn.Parameter(torch.zeros(ACTIONS))
        self.optimizer = torch.optim.Adam(self.parameters(), RATE, fused=True)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        loc = self.mean(observation)
        return loc, self.log_scale.exp().expand_as(loc)

    def actor(self) -> nn.Module:
        module = TensorDictModule(self, ["observation"], ["loc", "scale"])
        return ProbabilisticActor(
            module, ["loc", "scale"], distribution_class=IndependentNormal, return_log_prob=True
        )

    def update(
        self, seen: Tensor, action: Tensor, old: Tensor, gain: Tensor, target: Tensor
    ) -> int:
        """One step on PPO's loss, written by hand."""
        ratio = (Normal(*self(seen)).log_prob(action).sum(1) - old).exp()
        gain = (gain - gain.mean()) / (gain.std() + 1e-8)
        objective = torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
        learn(self.optimizer, (self.value(seen).flatten() - target).square().mean() / 2 - objective)
        return len(seen)


def stock_rollouts(agent: Agent, lanes: int, mode: str, frames: int) -> Iterator:
    envs = gym.wrappers.vector.DtypeObservation(make_envs(lanes, mode), np.float32)
    return stock_collector(envs, agent.actor(), frames)


def collecting(report: Report, device: str) -> None:
    def bare(lanes: int, steps: int) -> Callable[[], int]:
        envs, agent = make_envs(lanes), Agent()
        seen = [envs.reset(seed=0)[0]]

        @torch.no_grad()
        def collect() -> int:
            for _ in range(steps):
                loc, scale = agent(torch.from_numpy(seen.pop()).float())
                seen.append(envs.step((loc + scale * torch.randn_like(loc)).numpy())[0])
            return steps * lanes

        return collect

    def taking(rollouts: Iterator) -> Callable[[], int]:
        return lambda: next(rollouts)["action_log_prob"].numel()

    rows = []
    for lanes, steps, target in ((1, 512, 2.0), (16, 128, 1.2)):
        frames = lanes * steps
        collector = VectorCollector(make_envs(lanes), Agent().actor(), frames_per_batch=frames)
        runners = {
            "bare": bare(lanes, steps),
            "ours": taking(iter(collector)),
            "stock": taking(stock_rollouts(Agent(), lanes, "Disabled", frames)),
        }
        assert {runner() for runner in runners.values()} == {frames}
        times = race(runners, rounds=15)
        ratios = {name: times[name] / times["bare"] for name in ("ours", "stock")}
        rows.append({"lanes": lanes, "bare, µs a step": times["bare"] / steps * 1e6} | ratios)
        report.at_most(f"collecting from {lanes} HalfCheetahs, over bare", ratios["ours"], target)
    report.table("Collecting, over a loop that only steps, runs the network and adds noise", rows)


def clean_rl(lanes: int) -> Callable[[], int]:
    """Plain tensors, and a time limit counts as a termination."""
    envs, agent, steps = make_envs(lanes), Agent(), SIZE // lanes
    seen, actions = torch.zeros(steps + 1, lanes, INPUTS), torch.zeros(steps, lanes, ACTIONS)
    log_probs, rewards, dones, values, gains = torch.zeros(5, steps, lanes)
    seen[-1] = torch.from_numpy(envs.reset()[0])

    @torch.no_grad()
    def collect() -> None:
        seen[0] = seen[-1]
        for t in range(steps):
            distribution, values[t] = Normal(*agent(seen[t])), agent.value(seen[t]).flatten()
            actions[t] = action = distribution.sample()
            log_probs[t] = distribution.log_prob(action).sum(1)
            observation, reward, terminated, truncated, _ = envs.step(action.numpy())
            seen[t + 1], rewards[t] = torch.from_numpy(observation), torch.from_numpy(reward)
            dones[t] = torch.from_numpy(terminated | truncated)
        later, following = 0, agent.value(seen[-1]).flatten()
        for t in reversed(range(steps)):
            going = 1 - dones[t]
            delta = rewards[t] + 0.99 * following * going - values[t]
            gains[t] = later = delta + 0.99 * 0.95 * going * later
            following = values[t]

    def iteration() -> int:
        collect()
        columns = [x.flatten(0, 1) for x in (seen[:-1], actions, log_probs, gains, gains + values)]
        epochs = [torch.randperm(SIZE).chunk(MINIBATCHES) for _ in range(EPOCHS)]
        return sum(agent.update(*[x[rows] for x in columns]) for epoch in epochs for rows in epoch)

    return iteration


def with_torchrl(lanes: int, ours: bool, by_hand: bool) -> Callable[[], int]:
    agent = Agent()
    critic = ValueOperator(agent.value)
    loss = ClipPPOLoss(
        agent.actor(), critic, normalize_advantage=True, entropy_bonus=False, functional=False
    )
    if ours:
        rollouts = iter(VectorCollector(make_envs(lanes), agent.actor(), frames_per_batch=SIZE))
        gae, buffer = GAE(**FACTORS, value_network=critic), TrajectoryBuffer(SIZE)
        minibatches = buffer.loader(num_minibatches=MINIBATCHES)
    else:
        rollouts = stock_rollouts(agent, lanes, "Disabled", SIZE)  # its fastest mode
        gae = value.GAE(**FACTORS, value_network=critic, vectorized=True)
        buffer = minibatches = stock_data.ReplayBuffer(
            storage=stock_data.LazyTensorStorage(SIZE),
            sampler=stock_data.SamplerWithoutReplacement(),
            batch_size=SIZE // MINIBATCHES,
        )
    needed = "observation", "action", "action_log_prob", "advantage", "value_target"

    def update(batch: dict[str, Tensor]) -> int:
        if by_hand:
            seen, action, old, gain, target = [batch[key] for key in needed]
            return agent.update(seen, action, old, gain.flatten(), target.flatten())
        terms = loss(batch)
        learn(agent.optimizer, terms["loss_objective"] + terms["loss_critic"])
        return len(batch)

    def iteration() -> int:
        with torch.no_grad():
            rollout = gae(next(rollouts))
        buffer.extend(rollout if ours else rollout.reshape(-1).select(*needed))
        return sum(update(batch) for _ in range(EPOCHS) for batch in minibatches)

    return iteration


def iterations(report: Report, device: str) -> None:
    for lanes, target in ((1, 1.0), (16, 0.9)):
        runners = {
            "a CleanRL-style loop": clean_rl(lanes),
            "ours, the same loss": with_torchrl(lanes, ours=True, by_hand=True),
            "ours, ClipPPOLoss": with_torchrl(lanes, ours=True, by_hand=False),
            "stock TorchRL, ClipPPOLoss": with_torchrl(lanes, ours=False, by_hand=False),
        }
        assert {runner() for runner in runners.values()} == {SIZE * EPOCHS}
        times, shape = race(runners, rounds=7), f"{lanes}×{SIZE // lanes}"
        ratios = {name: time / times["a CleanRL-style loop"] for name, time in times.items()}
        rows = [{"": name, "s": times[name], "/ the loop": ratios[name]} for name in times]
        report.table(f"A PPO iteration on HalfCheetah, {shape}", rows)
        report.at_most(f"PPO, HalfCheetah, {shape}", ratios["ours, the same loss"], target)


if __name__ == "__main__":
    main(collecting, iterations)
