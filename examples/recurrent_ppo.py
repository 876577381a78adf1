"""Recurrent PPO with reuse, on a task that needs memory: see a cue, wait, and then repeat it.

python examples/recurrent_ppo.py               # returns near 1
python examples/recurrent_ppo.py --no-memory   # the control, which can only guess: 0.25
"""

from __future__ import annotations

import argparse
import logging
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import Compose, EnvBase, GymWrapper, InitTracker, set_exploration_type
from torchrl.modules import MLP, LSTMModule, ProbabilisticActor, set_recurrent_mode
from torchrl.objectives import ClipPPOLoss
from tqdm import tqdm

from torchrl_traj import GAETransform, RhoTransform, StandardizeTransform, TrajectoryBuffer, refresh

ENVS, STEPS, CUES, HIDDEN, SLICE, BURN_IN = 32, 32, 4, 32, 8, 4


class Recall(gym.Env):
    """Shows a cue, then nothing for up to 8 steps, then a question. The right answer pays 1."""

    observation_space = gym.spaces.Box(0, 1, (CUES + 1,))
    action_space = gym.spaces.Discrete(CUES)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(CUES), self.np_random.integers(2, 10)
        return np.eye(CUES + 1, dtype=np.float32)[self.cue], {}

    def step(self, action: int) -> tuple:
        asked, self.left = self.left == 0, self.left - 1
        observation = np.float32([0] * CUES + [self.left == 0])
        return observation, float(asked and action == self.cue), bool(asked), False, {}


def make_env(device: str, seed: int) -> EnvBase:
    envs = gym.vector.SyncVectorEnv([Recall] * ENVS, autoreset_mode="SameStep")
    env = GymWrapper(envs, categorical_action_encoding=True, device=device)
    env.set_seed(seed * ENVS)
    return env.append_transform(InitTracker())


def make_network(name: str, outputs: int, out_key: str, remembers: bool) -> TensorDictSequential:
    """The actor and the critic have an LSTM each, and so need different keys for their states."""
    states, features = [f"{name}_h", f"{name}_c"], f"{name}_features"
    body = LSTMModule(
        CUES + 1,
        HIDDEN,
        in_keys=["observation", *states],
        out_keys=[features, *[("next", state) for state in states]],
    )
    if not remembers:
        body = TensorDictModule(nn.Linear(CUES + 1, HIDDEN), ["observation"], [features])
    head = TensorDictModule(MLP(HIDDEN, outputs, num_cells=[HIDDEN]), [features], [out_key])
    return TensorDictSequential(body, head)


def run(arguments: list[str] | None = None) -> float:
    """Trains, and gives the share of right answers in new episodes."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-memory", action="store_true", help="forget after every step")
    parser.add_argument("--reuse", default="topk", choices=["topk", "random", "none"])
    parser.add_argument("--frames", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    torch.manual_seed(args.seed)

    policy = make_network("actor", CUES, "logits", not args.no_memory)
    critic = make_network("critic", 1, "state_value", not args.no_memory).to(args.device)
    actor = ProbabilisticActor(
        policy, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    ).to(args.device)
    env, size = make_env(args.device, args.seed), ENVS * STEPS
    # With its primer, the critic's state is stored too: as zeros, until refresh fills it in.
    for network in () if args.no_memory else (policy, critic):
        env.append_transform(network[0].make_tensordict_primer())
    rounds = max(args.frames // size, 1)
    collector = Collector(env, actor, frames_per_batch=size, total_frames=rounds * size)

    buffer = TrajectoryBuffer(3 * size, device=args.device, transform=StandardizeTransform())
    epoch = buffer.loader(32 * SLICE, reuse=args.reuse, slice_len=SLICE, burn_in=BURN_IN)
    score = Compose(RhoTransform(), GAETransform(gamma=0.99, lmbda=0.95))
    loss = ClipPPOLoss(actor, critic, entropy_coeff=0.01, loss_critic_type="l2", functional=False)
    loss.set_keys(sample_log_prob="target_log_prob")
    optimizer = torch.optim.Adam(loss.parameters(), 1e-2)
    for rollout in tqdm(collector, total=rounds, unit="rollout"):
        buffer.extend(rollout)
        refresh(buffer, actor=actor, critic=critic, transform=score, sequences=True)
        for slices in epoch:
            slices["advantage"] *= slices["rho"]
            with set_recurrent_mode(True):
                terms = loss(slices)
            optimizer.zero_grad()
            (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimizer.step()

    env.set_seed(10_000 + args.seed * ENVS)
    with torch.no_grad(), set_exploration_type("deterministic"):
        after = env.rollout(100, actor, break_when_any_done=False)["next"]
    collector.shutdown()
    return after["reward"][after["done"]].mean().item()


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    print(f"evaluation return: {run():.2f}")
