import math

import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import Compose

from tests.world import MASK, World, assert_near, identity_critic
from torchrl_traj import (
    GAETransform,
    Keys,
    StandardizeTransform,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    refresh,
    trajectories,
)


def test_padding_counts_for_nothing():
    data = TensorDict(x=torch.tensor([[1.0], [math.nan], [5.0]]), batch_size=[3])
    data[MASK] = torch.tensor([True, False, True])
    assert_near(
        StandardizeTransform("x", eps=1.0)(data)["x"], [-2 / (8**0.5 + 1), 0, 2 / (8**0.5 + 1)]
    )


@pytest.mark.parametrize("mask", [[False, False], [True, False]])
def test_too_few_steps_give_zeros(mask):
    data = TensorDict({"advantage": torch.tensor([3.0, 4]), MASK: torch.tensor(mask)}, [2])
    assert StandardizeTransform(eps=0.0)(data)["advantage"].tolist() == [0, 0]


def test_in_refresh_and_on_padded_slices_of_a_wrapped_ring(backend_device):
    options = {"keys": Keys(advantage="gain"), "sampler": TrajectorySliceSampler(4, pad=True)}
    buffer = TrajectoryBuffer(
        30, device=backend_device, transform=StandardizeTransform(), **options
    )
    world, score = World(2, padding=0.2), Compose(GAETransform(0.9, 0.9), StandardizeTransform())
    for _ in range(3):
        buffer.extend(world.rollout(8))
        refresh(buffer, critic=identity_critic(), transform=score)
    for data in (trajectories(buffer), buffer.sample(24)):
        assert_near(torch.stack(torch.std_mean(data["gain"][data[MASK]])), [1, 0])
        assert not data["gain"][~data[MASK]].any()


def test_a_missing_entry_is_named():
    with pytest.raises(KeyError, match="no 'advantage'"):
        StandardizeTransform()(World(1).rollout(2))
