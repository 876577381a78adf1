"""PPO with experience reuse: keep a few rollouts, re-score them, train on the most telling steps.

python examples/ppo_reuse.py --env Pendulum-v1 --gamma 0.9 --frames 200000
"""

from __future__ import annotations

import argparse
import logging

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import DtypeObservation, FlattenObservation
from matplotlib.figure import Figure
from tensordict import TensorDictBase
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule, TensorDictModuleBase
from torch import nn
from torchrl.envs import Compose
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from tqdm import tqdm

from torchrl_traj import (
    GAETransform,
    ReturnsTransform,
    RhoTransform,
    StandardizeTransform,
    TrajectoryBuffer,
    refresh,
)
from torchrl_traj.gym import VectorCollector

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


def make_envs(name: str) -> gym.vector.VectorEnv:
    wrappers = [FlattenObservation, lambda env: DtypeObservation(env, "float32")]
    return gym.make_vec(name, ENVS, "sync", {"autoreset_mode": "SameStep"}, wrappers)


def make_models(
    envs: gym.vector.VectorEnv, device: str
) -> tuple[ProbabilisticActor, ValueOperator]:
    inputs, space = envs.single_observation_space.shape[0], envs.single_action_space

    def network(outputs: int) -> nn.Module:
        return MLP(inputs, outputs, num_cells=[64, 64], activation_class=nn.Tanh)

    if isinstance(space, gym.spaces.Box):
        body = nn.Sequential(
            network(space.shape[0]), AddStateIndependentNormalScale(space.shape[0])
        )
        names, distribution = ["loc", "scale"], TanhNormal
        options = {
            name: torch.tensor(getattr(space, name), device=device) for name in ("low", "high")
        }
    else:
        body, names, options = network(int(space.n)), ["logits"], {}
        distribution = torch.distributions.Categorical
    actor = ProbabilisticActor(
        TensorDictModule(body, in_keys=["observation"], out_keys=names),
        in_keys=names,
        distribution_class=distribution,
        distribution_kwargs=options,
        return_log_prob=True,
    )
    return actor.to(device), ValueOperator(network(1), in_keys=["observation"]).to(device)


class Explorer(TensorDictModuleBase):
    """Acts at random with probability ε, and records the log of μ = (1 − ε) π + ε / |A|.

    TorchRL's EGreedyModule would keep the log-probability of the action that it replaced.
    """

    in_keys, out_keys = ["observation"], ["action", "action_log_prob"]

    def __init__(
        self, actor: ProbabilisticActor, envs: gym.vector.VectorEnv, epsilon: float
    ) -> None:
        super().__init__()
        self.actor, self.actions, self.epsilon = actor, envs.action_space, epsilon
        space = envs.single_action_space
        self.volume = (
            int(space.n) if hasattr(space, "n") else float((space.high - space.low).prod())
        )

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        policy = self.actor.get_dist(data.select("observation"))
        action = policy.sample()
        explores = torch.rand(data.shape, device=action.device) < self.epsilon
        action[explores] = torch.from_numpy(self.actions.sample()).to(action)[explores]
        mixture = torch.tensor([1 - self.epsilon, self.epsilon / self.volume]).log()
        own, uniform = mixture.to(action.device)
        log_prob = torch.logaddexp(own + policy.log_prob(action), uniform)
        return data.update({"action": action, "action_log_prob": log_prob})


def train(args: argparse.Namespace, progress: bool = True) -> tuple[ProbabilisticActor, list]:
    """The trained actor, and (frames, return) of each training episode."""
    torch.manual_seed(args.seed)
    envs, size = make_envs(args.env), ENVS * STEPS
    actor, critic = make_models(envs, args.device)
    collector = VectorCollector(
        envs,
        Explorer(actor, envs, args.epsilon) if args.epsilon else actor,
        frames_per_batch=size,
        total_frames=args.frames,
        seed=args.seed * ENVS,
        track_episodes=True,
    )

    buffer = TrajectoryBuffer(size * args.rollouts, max_rollouts=args.rollouts, device=args.device)
    buffer.append_transform(StandardizeTransform())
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
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(collector))

    episodes = []
    bar = tqdm(collector, unit="rollout", disable=not progress)
    for iteration, rollout in enumerate(bar, 1):
        rollout["next", "reward"] *= 0.1  # Small values are easier for the critic to learn.
        buffer.extend(rollout)
        refresh(buffer, actor=actor, critic=critic, transform=score)
        for _ in range(args.epochs):
            for batch in minibatches:
                batch["advantage"] *= batch["rho"]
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
def evaluate(actor: ProbabilisticActor, args: argparse.Namespace) -> float:
    """The mean return of the policy's likeliest actions, over one new episode an environment."""
    envs, totals, going = make_envs(args.env), np.zeros(ENVS), np.ones(ENVS, bool)
    observation, _ = envs.reset(seed=1_000_000 + args.seed * ENVS)
    while going.any():
        *_, action, _ = actor(observation=torch.from_numpy(observation).to(args.device))
        observation, reward, terminated, truncated, _ = envs.step(action.cpu().numpy())
        totals += reward * going
        going &= ~(terminated | truncated)
    envs.close()
    return totals.mean()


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
