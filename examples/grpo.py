"""GRPO on CartPole: no critic, only the returns of whole episodes that start from one state.

python examples/grpo.py
python examples/grpo.py --shuffled   # a control: each episode gets another's advantage
"""

from __future__ import annotations

import argparse
import logging

import gymnasium as gym
import torch
from tensordict.nn import TensorDictModule
from torchrl.modules import MLP, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from tqdm import tqdm

from torchrl_traj import GroupAdvantageTransform, TrajectoryBuffer
from torchrl_traj.gym import VectorCollector, evaluate

EPISODES, GROUP_SIZE, LONGEST, EPOCHS = 16, 8, 500, 4


def run(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=150_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shuffled", action="store_true")
    args = parser.parse_args(arguments)
    torch.manual_seed(args.seed)

    # A group needs a seed for each lane, which a SyncVectorEnv takes.
    envs = gym.make_vec("CartPole-v1", EPISODES, vectorization_mode="sync")
    logits = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    collector = VectorCollector(
        envs,
        actor,
        episodes_per_batch=EPISODES,
        group_size=GROUP_SIZE,
        total_frames=args.frames,
        seed=args.seed,
    )
    group_advantage = GroupAdvantageTransform()
    buffer = TrajectoryBuffer(EPISODES * LONGEST, max_rollouts=1)
    loss = ClipPPOLoss(actor, None, entropy_bonus=False)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3)

    with tqdm(total=args.frames, unit="step") as bar:
        for episodes in collector:
            episodes = group_advantage(episodes)
            if args.shuffled:
                others = episodes["advantage"][torch.randperm(EPISODES), :1]
                episodes["advantage"] = others.expand_as(episodes["advantage"])
            buffer.add_episodes(episodes)
            for _ in range(EPOCHS):
                for batch in buffer.loader(whole_episodes=True):
                    optimizer.zero_grad()
                    loss(batch)["loss_objective"].backward()
                    optimizer.step()
            mean_return = episodes["next", "reward"].sum() / EPISODES  # Padding has no reward.
            bar.set_postfix_str(f"return {mean_return:.1f}", refresh=False)
            bar.update(int(episodes["collector", "mask"].sum()))
    scores = evaluate(envs, actor, episodes=EPISODES, seed=10**6)
    collector.shutdown()
    return scores["return"].mean().item()


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)  # The network is too small to gain from more.
    print(f"evaluation return: {run():.1f}")
