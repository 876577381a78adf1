"""n-step DQN on stacked observations, with each frame stored once.

python examples/dqn_history.py               # CartPole with its velocities hidden
python examples/dqn_history.py --prioritized
python examples/dqn_history.py --window 1    # the control
python examples/dqn_history.py --env ALE/Pong-v5 --frames 20000   # needs the atari extra
"""

from __future__ import annotations

import argparse
import logging

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, GymWrapper, SerialEnv
from torchrl.modules import MLP, ConvNet, EGreedyModule, QValueModule
from torchrl.objectives import DQNLoss, SoftUpdate
from tqdm import tqdm

from torchrl_traj import (
    HistoryWindows,
    NStep,
    PrioritizedStepSampler,
    TrajectoryBuffer,
    Window,
    describe,
)

ENVS, STEPS, GAMMA = 4, 16, 0.99


def single_env(name: str) -> EnvBase:
    if name.startswith("ALE/"):
        import ale_py

        gym.register_envs(ale_py)
        env = gym.wrappers.AtariPreprocessing(gym.make(name, frameskip=1))  # 84 x 84 bytes
    else:
        env = gym.make(name)
    if name.startswith("CartPole"):
        space, scale = gym.spaces.Box(-np.inf, np.inf, (2,)), np.float32([2, 20])
        env = gym.wrappers.TransformObservation(env, lambda x: x[::2] * scale, space)
    return GymWrapper(env, categorical_action_encoding=True)


class QNetwork(nn.Module):
    """Reads windows of vectors, or of grey images as channels."""

    def __init__(self, rank: int, actions: int) -> None:
        super().__init__()
        self.body = ConvNet(None, 3, [32, 64, 64], [8, 4, 3], [4, 2, 1]) if rank == 2 else None
        self.head = MLP(None, actions, num_cells=[128, 128], activation_class=nn.ReLU)

    def forward(self, window: Tensor) -> Tensor:
        return self.head(window.flatten(-2) if self.body is None else self.body(window / 255))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--window", type=int, default=4)
    parser.add_argument("--n-step", type=int, default=5)
    parser.add_argument("--prioritized", action="store_true", help="draw by TD error")
    parser.add_argument("--frames", type=int, default=60_000)
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="of the network")
    args = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.manual_seed(args.seed)

    env = SerialEnv(ENVS, lambda: single_env(args.env))
    (key,) = env.observation_spec.keys()
    rank = env.observation_spec[key].ndim - 1
    if rank == 1:
        torch.set_num_threads(1)
    # One description serves the policy while it acts, and the buffer when it rebuilds.
    history = HistoryWindows({key: Window(args.window, squeeze=False)}, pad="repeat")
    env = env.append_transform(history.transform())
    env.set_seed(args.seed)
    buffer = TrajectoryBuffer(
        args.capacity,
        sampler=PrioritizedStepSampler() if args.prioritized else None,
        batch_size=128 if rank == 1 else 32,
        history=history,
        n_step=NStep(args.n_step, GAMMA),
        store_once=[key],
    )

    network = QNetwork(rank, env.action_spec.space.n).to(args.device)
    greedy = TensorDictSequential(
        TensorDictModule(network, [f"{key}_history"], ["action_value"]),
        QValueModule(action_space="categorical"),
    )
    greedy(env.reset().to(args.device))  # Gives the lazy layers their sizes.
    explore = EGreedyModule(env.action_spec, 1.0, 0.02, args.frames // 5, device=args.device)
    collector = Collector(
        env,
        TensorDictSequential(greedy, explore),
        frames_per_batch=ENVS * STEPS,
        total_frames=-(-args.frames // (ENVS * STEPS)) * ENVS * STEPS,
        policy_device=args.device,
        auto_register_policy_transforms=False,
    )
    loss = DQNLoss(greedy, action_space="categorical", double_dqn=True, loss_function="smooth_l1")
    loss.make_value_estimator(gamma=GAMMA)
    target = SoftUpdate(loss, tau=0.02)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3 if rank == 1 else 1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(collector))

    for rollout in tqdm(collector, total=len(collector), unit="rollout"):
        buffer.extend(rollout)
        explore.step(rollout.numel())
        for _ in range(8):
            optimizer.zero_grad()
            batch = buffer.sample().to(args.device)
            loss(batch)["loss"].backward()  # It reads priority_weight, and writes td_error.
            if args.prioritized:
                # DQNLoss gives the squared error.
                buffer.update_tensordict_priority(batch.set("td_error", batch["td_error"].sqrt()))
            optimizer.step()
            target.step()
        schedule.step()
    print(describe(buffer))

    env, returns = single_env(args.env).append_transform(history.transform()), []
    env.set_seed(10_000 + args.seed)
    with torch.no_grad():
        for _ in range(10 if rank == 1 else 1):
            episode = env.rollout(10_000, greedy, auto_cast_to_device=True)
            returns.append(episode["next", "reward"].sum().item())
    print(f"evaluation return: {np.mean(returns):.1f}")


if __name__ == "__main__":
    main()
