"""IMPALA on CartPole: workers act on slightly old weights, and V-trace corrects for the lag.

python examples/impala.py
"""

from __future__ import annotations

import argparse
import logging

import gymnasium as gym
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import MultiAsyncCollector
from torchrl.envs import Compose, EnvBase, GymEnv, GymWrapper, RewardScaling, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import A2CLoss
from tqdm import tqdm

from torchrl_traj import RhoTransform, VTraceTransform, refresh

WORKERS, LANES, STEPS = 2, 16, 20


def make_env() -> EnvBase:
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    envs = gym.make_vec("CartPole-v1", LANES, "sync", vector_kwargs={"autoreset_mode": "SameStep"})
    env = GymWrapper(envs, categorical_action_encoding=True)
    return env.append_transform(RewardScaling(0.0, 0.1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=320_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="of the learner; workers use the CPU")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    policy = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        policy, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    ).to(args.device)
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64])).to(args.device)
    updates = -(-args.frames // (LANES * STEPS))
    collector = MultiAsyncCollector(
        [make_env] * WORKERS,
        actor,
        frames_per_batch=LANES * STEPS,
        total_frames=updates * LANES * STEPS,
        device="cpu",
        num_sub_threads=1,
        auto_register_policy_transforms=False,
    )
    collector.set_seed(args.seed)
    vtrace = Compose(RhoTransform(), VTraceTransform(gamma=0.99, lmbda=0.95))
    loss = A2CLoss(actor, critic, functional=False, entropy_coeff=0.001, loss_critic_type="l2")
    optimizer = torch.optim.Adam(loss.parameters(), 1.5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, updates)

    for rollout in tqdm(collector, total=updates, unit="update"):
        # Scores the stored actions under the learner's weights, which have moved on since.
        rollout = rollout.clone().to(args.device)
        terms = loss(refresh(rollout, actor=actor, critic=critic, transform=vtrace))
        optimizer.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"] / 2 + terms["loss_entropy"]).backward()
        torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        collector.update_policy_weights_()
    collector.shutdown()

    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    env.set_seed(10_000 + args.seed)
    actor.cpu()
    with torch.no_grad(), set_exploration_type("deterministic"):
        returns = [env.rollout(500, actor)["next", "reward"].sum() for _ in range(10)]
    print(f"evaluation return: {torch.stack(returns).mean():.1f}")


if __name__ == "__main__":
    main()
