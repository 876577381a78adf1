"""Whole iterations of PPO and DQN: collecting, scoring, drawing and learning.

Each side trains networks of its own, of the same sizes, with a learning rate so small that its
episodes stay as long as the others'. All step the same ``SyncVectorEnv`` of 16 lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from harness import Report, main, race
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torch.distributions import Categorical, Normal
from torchrl import data as stock_data
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper
from torchrl.modules import (
    EGreedyModule,
    IndependentNormal,
    ProbabilisticActor,
    QValueActor,
    ValueOperator,
)
from torchrl.objectives import ClipPPOLoss, DQNLoss, SoftUpdate, value

from torchrl_traj import GAE, TrajectoryBuffer
from torchrl_traj.gym import VectorCollector

LANES, STEPS, EPOCHS, MINIBATCHES, RATE = 16, 128, 4, 4, 1e-7
SIZE = LANES * STEPS


def make_envs(name: str, mode: str = "SameStep") -> gym.vector.VectorEnv:
    return gym.make_vec(name, LANES, "sync", {"autoreset_mode": mode})


def mlp(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


def stock_collector(envs: gym.vector.VectorEnv, policy: nn.Module, frames: int) -> Iterator:
    env = GymWrapper(envs, categorical_action_encoding=True)
    options = {"frames_per_batch": frames, "auto_register_policy_transforms": False}
    return iter(Collector(env, policy, **options))


def torchrl_ppo(name: str, ours: bool, mode: str = "SameStep", compiled: bool = False) -> Callable:
    envs = make_envs(name, mode)
    inputs, space = envs.single_observation_space.shape[0], envs.single_action_space
    if isinstance(space, gym.spaces.Discrete):
        body, names, distribution = mlp(inputs, int(space.n)), ["logits"], Categorical
    else:
        body = nn.Sequential(mlp(inputs, 1), AddStateIndependentNormalScale(1))
        names, distribution = ["loc", "scale"], IndependentNormal
    module = TensorDictModule(body, ["observation"], names)
    actor = ProbabilisticActor(module, names, distribution_class=distribution, return_log_prob=True)
    critic = ValueOperator(mlp(inputs, 1))
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True)
    optimizer = torch.optim.Adam(loss.parameters(), RATE, fused=True)
    factors = {"gamma": 0.99, "lmbda": 0.95, "value_network": critic}
    if ours:
        rollouts, gae = iter(VectorCollector(envs, actor, frames_per_batch=SIZE)), GAE(**factors)
        buffer = TrajectoryBuffer(SIZE)
        minibatches = buffer.loader(num_minibatches=MINIBATCHES)
    else:
        rollouts, gae = stock_collector(envs, actor, SIZE), value.GAE(**factors, vectorized=True)
        buffer = minibatches = stock_data.ReplayBuffer(
            storage=stock_data.LazyTensorStorage(SIZE),
            sampler=stock_data.SamplerWithoutReplacement(),
            batch_size=SIZE // MINIBATCHES,
        )

    def total(batch: Any) -> Tensor:
        terms = loss(batch)
        return terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]

    objective = torch.compile(total) if compiled else total

    def iteration() -> int:
        rollout, served = gae(next(rollouts)), 0
        buffer.extend(rollout if ours else rollout.reshape(-1))
        for _ in range(EPOCHS):
            for batch in minibatches:
                learn(optimizer, objective(batch))
                served += len(batch)
        return served

    return iteration


def learn(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
    optimizer.step()


def bare_ppo(name: str) -> Callable:
    """In the style of CleanRL: plain tensors, and a time limit counts as a termination."""
    envs = make_envs(name)
    inputs, space = envs.single_observation_space.shape[0], envs.single_action_space
    discrete = isinstance(space, gym.spaces.Discrete)
    actor, critic = mlp(inputs, int(space.n) if discrete else 1), mlp(inputs, 1)
    log_std = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.Adam(
        [*actor.parameters(), *critic.parameters(), log_std], RATE, fused=True
    )
    seen, actions = torch.zeros(STEPS + 1, LANES, inputs), torch.zeros(STEPS, LANES, *space.shape)
    actions = actions.long() if discrete else actions
    log_probs, rewards, dones, values = torch.zeros(4, STEPS, LANES)
    seen[-1] = torch.from_numpy(envs.reset()[0])

    def distribution(x: Tensor) -> Any:
        return Categorical(logits=actor(x)) if discrete else Normal(actor(x), log_std.exp())

    def joint(x: Tensor) -> Tensor:
        return x if discrete else x.sum(-1)

    @torch.no_grad()
    def collect() -> Tensor:
        seen[0] = seen[-1]
        for t in range(STEPS):
            policy, values[t] = distribution(seen[t]), critic(seen[t]).flatten()
            actions[t] = action = policy.sample()
            log_probs[t] = joint(policy.log_prob(action))
            observation, reward, terminated, truncated, _ = envs.step(action.numpy())
            seen[t + 1], rewards[t] = torch.from_numpy(observation), torch.from_numpy(reward)
            dones[t] = torch.from_numpy(terminated | truncated)
        advantages, later, following = torch.zeros_like(rewards), 0, critic(seen[-1]).flatten()
        for t in reversed(range(STEPS)):
            going = 1 - dones[t]
            delta = rewards[t] + 0.99 * following * going - values[t]
            advantages[t] = later = delta + 0.99 * 0.95 * going * later
            following = values[t]
        return advantages

    def iteration() -> int:
        advantages, served = collect(), 0
        columns = [
            x.flatten(0, 1)
            for x in (seen[:-1], actions, log_probs, advantages, advantages + values)
        ]
        for _ in range(EPOCHS):
            for rows in torch.randperm(SIZE).chunk(MINIBATCHES):
                observation, action, old, advantage, target = [x[rows] for x in columns]
                policy = distribution(observation)
                ratio = (joint(policy.log_prob(action)) - old).exp()
                advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
                gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
                error = (critic(observation).flatten() - target).square().mean()
                learn(optimizer, error / 2 - gain - 0.01 * joint(policy.entropy()).mean())
                served += len(rows)
        return served

    return iteration


def sb3_ppo(sb3: Any, name: str) -> Callable:
    from stable_baselines3.common.env_util import make_vec_env

    options = {"n_steps": STEPS, "batch_size": SIZE // MINIBATCHES, "n_epochs": EPOCHS}
    fused = {"optimizer_kwargs": {"fused": True}}
    model = sb3.PPO(
        "MlpPolicy", make_vec_env(name, LANES), RATE, **options, policy_kwargs=fused, device="cpu"
    )

    def iteration() -> int:
        before = model.num_timesteps
        model.learn(SIZE, reset_num_timesteps=False)
        return (model.num_timesteps - before) * EPOCHS

    return iteration


def ppo(report: Report, device: str) -> None:
    sb3 = report.peer("stable_baselines3")
    for name, target in (("CartPole-v1", 2.2), ("Pendulum-v1", 1.6)):
        runners = {
            "ours": torchrl_ppo(name, ours=True),
            "ours, loss compiled": torchrl_ppo(name, ours=True, compiled=True),
            "stock TorchRL": torchrl_ppo(name, ours=False),
            "stock TorchRL, resetting the lanes itself": torchrl_ppo(name, False, "Disabled"),
            "stock TorchRL, loss compiled": torchrl_ppo(name, ours=False, compiled=True),
            "bare loop": bare_ppo(name),
        }
        runners |= {"Stable-Baselines3": sb3_ppo(sb3, name)} if sb3 else {}
        assert {runner() for runner in runners.values()} == {SIZE * EPOCHS}
        times = race(runners, rounds=15)
        ratios = {key: time / times["ours"] for key, time in times.items()}
        rows = [{"": key, "ms": times[key] * 1e3, "/ ours": ratios[key]} for key in times]
        report.table(f"A PPO iteration on {name}", rows)
        report.at_least(f"PPO, {name}: over stock TorchRL", ratios["stock TorchRL"], target)
        report.at_least(f"PPO, {name}: over a bare loop", ratios["bare loop"], 0.95)
        ahead = ratios["bare loop"] / ratios["ours, loss compiled"]
        report.at_least(f"PPO, {name}: compiled, over a bare loop", ahead, 1)
        if sb3:
            report.at_least(f"PPO, {name}: over Stable-Baselines3", ratios["Stable-Baselines3"], 1)


def torchrl_dqn(collector: Callable, buffer: Any, flat: bool) -> Callable:
    """Four steps of each lane, and one update on 256 transitions."""
    spec = stock_data.Categorical(2)
    actor = QValueActor(mlp(4, 2), spec=spec)
    policy = TensorDictSequential(actor, EGreedyModule(spec, eps_init=0.5))
    rollouts, loss = collector(make_envs("CartPole-v1"), policy), DQNLoss(actor, action_space=spec)
    optimizer, target = (
        torch.optim.Adam(loss.parameters(), RATE, fused=True),
        SoftUpdate(loss, tau=0.01),
    )

    def iteration() -> int:
        buffer.extend(next(rollouts).reshape(-1) if flat else next(rollouts))
        learn(optimizer, loss(batch := buffer.sample(256))["loss"])
        target.step()
        return len(batch)

    return iteration


def dqn(report: Report, device: str) -> None:
    def vector(envs: Any, policy: nn.Module) -> Iterator:
        return iter(VectorCollector(envs, policy, frames_per_batch=4 * LANES))

    stock = partial(stock_collector, frames=4 * LANES)
    flat = stock_data.ReplayBuffer(storage=stock_data.LazyTensorStorage(100_000))
    runners = {
        "ours": torchrl_dqn(vector, TrajectoryBuffer(100_000), flat=False),
        "our buffer, TorchRL's collector": torchrl_dqn(stock, TrajectoryBuffer(100_000), False),
        "stock TorchRL": torchrl_dqn(stock, flat, flat=True),
    }
    assert np.all([runner() == 256 for runner in runners.values() for _ in range(20)])
    times = race(runners, rounds=31)
    rows = [{"": key, "ms": t * 1e3, "/ ours": t / times["ours"]} for key, t in times.items()]
    report.table("A DQN iteration on CartPole-v1", rows)


if __name__ == "__main__":
    main(ppo, dqn)
