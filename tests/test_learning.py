"""Time limits are not terminations: a critic shows the difference."""

import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, RewardScaling
from torchrl.modules import ValueOperator

from torchrl_traj import GAETransform, Keys, TrajectoryBuffer, refresh

GAMMA = 0.9


def learned_value(keys):
    """Of a task that pays 1 a step and never ends, but is cut off every 5 steps."""
    env = GymEnv("Pendulum-v1", max_episode_steps=5).append_transform(RewardScaling(1.0, 0.0))
    env.set_seed(0)
    buffer = TrajectoryBuffer(128, keys=keys)
    for data in Collector(env, frames_per_batch=48, total_frames=192):
        buffer.extend(data)
    network = torch.nn.Linear(3, 1)
    # Only the bias learns: five steps show too little of the states to fit slopes stably.
    network.weight.requires_grad_(False).zero_()
    critic, optimizer = ValueOperator(network), torch.optim.SGD([network.bias], 0.03)
    for _ in range(120):
        refresh(buffer, critic=critic, transform=GAETransform(GAMMA, 0.95))
        for batch in buffer.loader(32, num_rollouts=3, reuse="random"):
            optimizer.zero_grad()
            (network(batch["observation"]) - batch["value_target"]).square().mean().backward()
            optimizer.step()
    return network(buffer[:]["observation"]).mean().item()


def test_a_critic_learns_the_endless_return_under_time_limits():
    assert learned_value(Keys()) == pytest.approx(1 / (1 - GAMMA), abs=0.1)


def test_it_does_not_when_time_limits_count_as_terminations():
    assert learned_value(Keys(terminated=("next", "done"))) < 3.5
