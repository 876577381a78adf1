"""Multi-agent PPO on VMAS's navigation task, with a central critic. Needs the multiagent extra.

python examples/multi_agent_ppo.py           # returns near 3: all three reach their goals
python examples/multi_agent_ppo.py --blind   # the control, whose agents see nothing
"""

from __future__ import annotations

import argparse
import logging

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import Compose, ObservationNorm, StepCounter, VmasEnv, set_exploration_type
from torchrl.modules import MultiAgentMLP, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from tqdm import tqdm

from torchrl_traj import (
    GAETransform,
    Keys,
    RhoTransform,
    StandardizeTransform,
    TrajectoryBuffer,
    refresh,
)

ENVS, STEPS, AGENTS = 128, 16, 3
OBSERVATION, LOGITS = ("agents", "observation"), ("agents", "logits")
# Rewards and scores are per agent. The end flags stay the environment's, and are broadcast.
FIELDS = "reward action action_log_prob target_log_prob value rho advantage value_target"
KEYS = Keys(**{field: ("agents", field) for field in FIELDS.split()})


def run(arguments: list[str] | None = None) -> float:
    """Trains, and gives an agent's mean return in new episodes."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blind", action="store_true", help="all observations are 0")
    parser.add_argument("--reuse", default="random", choices=["topk", "random", "none"])
    parser.add_argument("--frames", type=int, default=60_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)

    options = {"continuous_actions": False, "categorical_actions": True, "n_agents": AGENTS}
    env = VmasEnv("navigation", num_envs=ENVS, device=args.device, seed=args.seed, **options)
    sight = ObservationNorm(0.0, 0.0 if args.blind else 1.0, [OBSERVATION])
    env = env.append_transform(Compose(StepCounter(max_steps=48), sight))
    torch.manual_seed(args.seed)

    def network(outputs: int, out_key: tuple[str, str], central: bool) -> TensorDictModule:
        inputs = env.observation_spec[OBSERVATION].shape[-1]
        shared = {"share_params": True, "num_cells": [64, 64], "device": args.device}
        body = MultiAgentMLP(inputs, outputs, AGENTS, centralized=central, **shared)
        return TensorDictModule(body, [OBSERVATION], [out_key])

    actor = ProbabilisticActor(
        network(env.full_action_spec[KEYS.action].space.n, LOGITS, central=False),
        in_keys={"logits": LOGITS},
        out_keys=[KEYS.action],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = network(1, KEYS.value, central=True)
    size, rounds = ENVS * STEPS, max(args.frames // (ENVS * STEPS), 1)
    collector = Collector(env, actor, frames_per_batch=size, total_frames=rounds * size)

    buffer = TrajectoryBuffer(
        2 * size, keys=KEYS, device=args.device, transform=StandardizeTransform()
    )
    epoch = buffer.loader(512, reuse=args.reuse)
    score = Compose(RhoTransform(), GAETransform(gamma=0.9, lmbda=0.9))
    loss = ClipPPOLoss(actor, critic, entropy_coeff=0.001, loss_critic_type="l2")
    names = {
        field: getattr(KEYS, field) for field in ("action", "value", "advantage", "value_target")
    }
    loss.set_keys(sample_log_prob=KEYS.target_log_prob, **names)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-3)
    for rollout in tqdm(collector, total=rounds, unit="rollout"):
        buffer.extend(rollout)
        refresh(buffer, actor=actor, critic=critic, transform=score)
        for batch in (batch for _ in range(3) for batch in epoch):
            batch[KEYS.advantage] *= batch[KEYS.rho]
            terms = loss(batch)
            optimizer.zero_grad()
            (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimizer.step()

    with torch.no_grad(), set_exploration_type("deterministic"):
        after = env.rollout(48, actor, break_when_any_done=False)["next"]
    collector.shutdown()
    first_episode = after["done"].cumsum(1) - after["done"].long() == 0
    return (after[KEYS.reward] * first_episode.unsqueeze(2)).sum(1).mean().item()


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    print(f"evaluation return: {run():.2f}")
