"""SAC on Pendulum that takes half of each batch from a dataset, which it records first.

python examples/offline_to_online.py
python examples/offline_to_online.py --offline 0   # the control: online steps alone
"""

from __future__ import annotations

import argparse
import logging
import math

import gymnasium as gym
import torch
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import Tensor, nn
from torchrl.data import Bounded
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from tqdm import tqdm

from torchrl_traj import MixedBuffer, NStep, TrajectoryBuffer
from torchrl_traj.gym import VectorCollector

GAMMA, GOOD_RETURN, UPDATES, TRIAL_EVERY = 0.98, -300, 10, 200


def make_envs(count: int) -> gym.vector.VectorEnv:
    return gym.make_vec("Pendulum-v1", count, "sync", {"autoreset_mode": "SameStep"})


def play(act: object, episodes: int, seed: int) -> TensorDictBase:
    """One episode of 200 steps in each lane."""
    policy = TensorDictModule(act, ["observation"], ["action"])
    options = {"frames_per_batch": 200 * episodes, "seed": seed}
    return next(iter(VectorCollector(make_envs(episodes), policy, **options)))


def demonstrate(observation: Tensor) -> Tensor:
    """A noisy controller that pumps energy in, and then balances at the top."""
    cos, sin, speed = observation.split(1, -1)
    pump = -speed.sign() * (speed**2 / 2 + 15 * (cos - 1))
    torque = (-10 * sin - 2 * speed).where(cos > 0.85, pump).clamp(-2, 2)
    return (torque + torch.randn_like(torque)).clamp(-2, 2)


def run(arguments: list[str] | None = None) -> float:
    """The online steps until the policy's mean action earns a good return; infinite if never."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--offline", type=float, default=0.5, help="the dataset's share")
    parser.add_argument("--frames", type=int, default=8000, help="the most online steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    torch.manual_seed(args.seed)

    options = {"n_step": NStep(3, GAMMA), "device": args.device}
    offline, online = TrajectoryBuffer(10_000, **options), TrajectoryBuffer(100_000, **options)
    offline.extend(play(demonstrate, episodes=50, seed=1000 * (args.seed + 1)))
    shares = {"offline": args.offline, "online": 1 - args.offline}
    mix = MixedBuffer({"offline": offline, "online": online}, shares, writes_to="online")

    sizes = {"num_cells": [64, 64], "activation_class": nn.ReLU}
    network = nn.Sequential(MLP(3, 2, **sizes), NormalParamExtractor()).to(args.device)
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=Bounded(-2, 2, (1,)),
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
    )
    critic = ValueOperator(MLP(4, 1, **sizes), ["observation", "action"])
    loss = SACLoss(actor, critic, alpha_init=0.2, loss_function="l2").to(args.device)
    loss.make_value_estimator(gamma=GAMMA)
    optimizer, target = torch.optim.Adam(loss.parameters(), 3e-3), SoftUpdate(loss, tau=0.02)

    def mean_action(observation: Tensor) -> Tensor:
        return 2 * network(observation.to(args.device))[0].tanh()

    collector = VectorCollector(
        make_envs(1), actor, frames_per_batch=UPDATES, total_frames=args.frames, seed=args.seed
    )
    batch = None  # The first draw makes it, and the later ones fill it in place.
    for rollout in tqdm(collector, unit="rollout"):
        mix.extend(rollout)
        for _ in range(UPDATES):
            batch = mix.sample(128, out=batch)
            terms = loss(batch.copy())  # It adds entries to its input, so it gets a shallow copy.
            optimizer.zero_grad()
            (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
            optimizer.step()
            target.step()
        if not len(online) % TRIAL_EVERY:
            rewards = play(mean_action, episodes=10, seed=10**6)["next", "reward"]
            if rewards.sum(1).mean() > GOOD_RETURN:
                return len(online)
    return math.inf


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    print(f"online steps to a return of {GOOD_RETURN}: {run()}")
