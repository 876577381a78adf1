"""PPO with experience reuse: keep a few rollouts, re-score them, train on the most telling steps.

python examples/ppo_reuse.py --env Pendulum-v1 --gamma 0.9 --frames 200000
"""

from __future__ import annotations

import argparse
import logging
import math
from typing import Any

import gymnasium as gym
import torch
from gymnasium.wrappers import DtypeObservation, FlattenObservation
from matplotlib.figure import Figure
from tensordict import TensorDictBase
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule, TensorDictModuleBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import (
    Compose,
    DoubleToFloat,
    EnvBase,
    GymWrapper,
    RewardScaling,
    RewardSum,
    set_exploration_type,
)
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from tqdm import tqdm

from torchrl_traj import GAETransform, ReturnsTransform, RhoTransform, TrajectoryBuffer, refresh

ENVS, STEPS, MINIBATCH, LEARNING_RATE = 16, 64, 128, 1e-3


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--reuse", default="topk", choices=["topk", "random", "none"])
    parser.add_argument("--rollouts", type=int, default=4, help="how many to keep")
    parser.add_argument("--frames", type=int, default=120_000)
    parser.add_argument("--epochs", type=int, default=4, help="passes after each rollout")
    parser.add_argument("--gamma", type=float, default=0.99)
    parser.add_argument("--epsilon", type=float, default=0.0, help="share of random actions")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--picture", default="ppo_reuse.png", help="where the curve goes")
    args = parser.parse_args(arguments)
    if not 0 <= args.epsilon <= 1:
        parser.error("--epsilon must lie in [0, 1]")
    if min(args.rollouts, args.frames, args.epochs) < 1:
        parser.error("--rollouts, --frames and --epochs must be at least 1")
    return args


class WithoutInfo(gym.Wrapper):
    """TorchRL would store each info entry, and fail on one whose dtype varies."""

    def reset(self, **options: Any) -> tuple:
        return self.env.reset(**options)[0], {}

    def step(self, action: Any) -> tuple:
        return *self.env.step(action)[:4], {}


def make_env(name: str, device: str, seed: int) -> EnvBase:
    reset = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    wrappers = [WithoutInfo, FlattenObservation, lambda env: DtypeObservation(env, "float32")]
    envs = gym.make_vec(name, ENVS, "sync", vector_kwargs=reset, wrappers=wrappers)
    env = GymWrapper(envs, categorical_action_encoding=True, device=device)
    env = env.append_transform(Compose(DoubleToFloat(), RewardSum(), RewardScaling(0.0, 0.1)))
    env.set_seed(seed)
    return env


def make_models(env: EnvBase) -> tuple[ProbabilisticActor, ValueOperator]:
    inputs, spec = env.observation_spec["observation"].shape[-1], env.action_spec_unbatched

    def network(outputs: int) -> nn.Module:
        return MLP(inputs, outputs, num_cells=[64, 64], activation_class=nn.Tanh)

    if spec.dtype.is_floating_point:
        body = nn.Sequential(network(spec.shape[0]), AddStateIndependentNormalScale(spec.shape[0]))
        names, distribution = ["loc", "scale"], TanhNormal
        options = {"low": spec.space.low, "high": spec.space.high}
    else:
        body, names, options = network(spec.space.n), ["logits"], {}
        distribution = torch.distributions.Categorical
    actor = ProbabilisticActor(
        TensorDictModule(body, in_keys=["observation"], out_keys=names),
        in_keys=names,
        distribution_class=distribution,
        distribution_kwargs=options,
        return_log_prob=True,
    )
    return actor.to(env.device), ValueOperator(network(1), in_keys=["observation"]).to(env.device)


class Explorer(TensorDictModuleBase):
    """Acts at random with probability ε, and records the log of μ = (1 − ε) π + ε / |A|.

    TorchRL's EGreedyModule would keep the log-probability of the action that it replaced.
    """

    in_keys, out_keys = ["observation"], ["action", "action_log_prob"]

    def __init__(self, actor: ProbabilisticActor, env: EnvBase, epsilon: float) -> None:
        super().__init__()
        self.actor, self.actions, self.epsilon = actor, env.action_spec, epsilon
        space = env.action_spec_unbatched.space
        self.volume = space.n if hasattr(space, "n") else float((space.high - space.low).prod())

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        policy = self.actor.get_dist(data.select("observation"))
        action = policy.sample()
        if self.epsilon:
            explores = torch.rand(data.shape, device=action.device) < self.epsilon
            action[explores] = self.actions.rand()[explores]
        mixture = torch.tensor([1 - self.epsilon, self.epsilon / self.volume]).log()
        own, uniform = mixture.to(action.device)
        log_prob = torch.logaddexp(own + policy.log_prob(action), uniform)
        return data.update({"action": action, "action_log_prob": log_prob})


def train(args: argparse.Namespace, progress: bool = True) -> tuple[ProbabilisticActor, list]:
    """The trained actor, and (frames, return) of each training episode."""
    torch.manual_seed(args.seed)
    env = make_env(args.env, args.device, args.seed * ENVS)
    actor, critic = make_models(env)
    size, iterations = ENVS * STEPS, math.ceil(args.frames / (ENVS * STEPS))
    collector = Collector(
        env,
        Explorer(actor, env, args.epsilon),
        frames_per_batch=size,
        total_frames=size * iterations,
        auto_register_policy_transforms=False,
    )

    buffer = TrajectoryBuffer(size * args.rollouts, max_rollouts=args.rollouts, device=args.device)
    minibatches = buffer.loader(MINIBATCH, reuse=args.reuse)
    score = Compose(
        RhoTransform(),
        ReturnsTransform(args.gamma, off_policy=True),
        GAETransform(args.gamma, lmbda=0.95),
    )
    # The ratio is clipped around the policy at the last refresh; rho carries the rest of π / μ.
    loss = ClipPPOLoss(actor, critic, entropy_coeff=0.005, loss_critic_type="l2")
    loss.set_keys(sample_log_prob="target_log_prob", value_target="returns")
    optimizer = torch.optim.Adam(loss.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, iterations)

    episodes = []
    bar = tqdm(collector, total=iterations, unit="rollout", disable=not progress)
    for iteration, rollout in enumerate(bar, 1):
        buffer.extend(rollout)
        refresh(buffer, actor=actor, critic=critic, transform=score)
        for _ in range(args.epochs):
            for batch in minibatches:
                advantage = batch["advantage"]
                advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
                batch["advantage"] = advantage * batch["rho"]
                terms = loss(batch)
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
        schedule.step()

        finished = rollout["next", "episode_reward"][rollout["next", "done"]]
        episodes += [(iteration * size, value) for value in finished.tolist()]
        if len(finished):
            bar.set_postfix_str(f"return {finished.mean():.1f}", refresh=False)
    collector.shutdown()
    return actor, episodes


@torch.no_grad()
@set_exploration_type("deterministic")
def evaluate(actor: ProbabilisticActor, args: argparse.Namespace) -> float:
    """The mean return of the policy's likeliest actions, over one new episode an environment."""
    env = make_env(args.env, args.device, 1_000_000 + args.seed * ENVS)
    totals, data = torch.full((ENVS, 1), math.nan, device=args.device), env.reset()
    while totals.isnan().any():
        step, data = env.step_and_maybe_reset(actor(data))
        totals = step["next", "episode_reward"].where(step["next", "done"] & totals.isnan(), totals)
    env.close()
    return totals.mean().item()


def main() -> None:
    args = parse()
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)  # The networks are too small to gain from more.
    actor, episodes = train(args)

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="frames", ylabel="episode return", title=f"{args.env}, reuse={args.reuse}")
    if episodes:
        frames, returns = torch.tensor(episodes).T
        axes.plot(frames, returns, ".", color="0.75", markersize=3)
        axes.plot(frames.unique(), [returns[frames == at].mean() for at in frames.unique()])
    figure.savefig(args.picture)
    print(f"learning curve: {args.picture}")
    print(f"evaluation return: {evaluate(actor, args):.2f}")


if __name__ == "__main__":
    main()
