"""Plain PPO, with TorchRL's loss, for any Gymnasium task with vector states and discrete actions.

python examples/ppo.py
"""

from __future__ import annotations

import argparse
import logging

import gymnasium as gym
import torch
from tensordict.nn import TensorDictModule
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from tqdm import tqdm

from torchrl_traj import GAE, StandardizeTransform, TrajectoryBuffer
from torchrl_traj.gym import VectorCollector

ENVS, STEPS, EPOCHS, MINIBATCHES = 16, 64, 4, 8


def run(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--frames", type=int, default=120_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    torch.manual_seed(args.seed)

    envs = gym.make_vec(args.env, ENVS)
    inputs, actions = envs.single_observation_space.shape[0], int(envs.single_action_space.n)
    logits = TensorDictModule(MLP(inputs, actions, num_cells=[64, 64]), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    ).to(args.device)
    critic = ValueOperator(MLP(inputs, 1, num_cells=[64, 64])).to(args.device)

    collector = VectorCollector(
        envs,
        actor,
        frames_per_batch=ENVS * STEPS,
        total_frames=args.frames,
        seed=args.seed * ENVS,
        track_episodes=True,
    )
    gae = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    buffer = TrajectoryBuffer(ENVS * STEPS, device=args.device, transform=StandardizeTransform())
    loss = ClipPPOLoss(actor, critic, entropy_coeff=0.005, loss_critic_type="l2")
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(collector))

    returns: list[float] = []
    for rollout in (bar := tqdm(collector, unit="rollout")):
        rollout["next", "reward"] *= 0.1  # Small values are easier for the critic to learn.
        buffer.extend(gae(rollout))
        for _ in range(EPOCHS):
            for batch in buffer.loader(num_minibatches=MINIBATCHES):
                terms = loss(batch)
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
        schedule.step()
        returns += rollout["next", "episode_reward"][rollout["next", "done"]].tolist()
        bar.set_postfix_str(f"return {torch.tensor(returns[-20:]).mean():.1f}", refresh=False)
    collector.shutdown()
    return torch.tensor(returns[-20:]).mean().item()


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)  # The networks are too small to gain from more.
    print(f"return of the last 20 episodes: {run():.1f}")
