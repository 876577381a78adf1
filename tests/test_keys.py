import dataclasses
import pickle

import pytest
import torch

from tests.world import World, assert_near, identity_critic
from torchrl_traj import (
    GAETransform,
    Keys,
    ReturnsTransform,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    refresh,
)


def test_keys_are_immutable_values():
    keys = Keys(reward="r", action_log_prob=["a", ("b", "c")])
    with pytest.raises(dataclasses.FrozenInstanceError):
        keys.reward = "s"
    assert {keys: 1}[pickle.loads(pickle.dumps(keys))] == 1
    assert repr(dataclasses.replace(Keys(), rho="w")) == "Keys(rho='w')"
    for bad in ({"reward": ["a"]}, {"done": 3}, {"rewards": "r"}):
        with pytest.raises(TypeError):
            Keys(**bad)


def test_a_named_key_must_exist_even_under_its_default_name():
    transform = ReturnsTransform(
        0.5, bootstrap=False, keys=Keys(traj_ids=("collector", "traj_ids"))
    )
    with pytest.raises(KeyError, match="traj_ids"):
        transform(World(1).rollout(3))


def test_a_flag_named_without_next_is_not_read_from_the_root():
    data = World(1, ending=1.0).rollout(3).exclude(("next", "terminated"))
    data["next", "over"] = data.pop(("next", "done"))
    data["over"] = torch.zeros(1, 3, 1, dtype=torch.bool)
    ReturnsTransform(0.5, bootstrap=False, keys=Keys(done="over"))(data)
    assert_near(data["returns"], data["next", "reward"])


def test_a_buffer_hands_its_keys_to_its_parts():
    data = World(2).rollout(6)
    expected = refresh(data.clone(), critic=identity_critic(), transform=GAETransform(0.9, 0.8))
    data.rename_key_(("next", "reward"), ("next", "pay"))
    keys = Keys(reward=("next", "pay"), advantage=("scores", "a"))
    buffer = TrajectoryBuffer(20, keys=keys, sampler=TopKAdvantageSampler(1), batch_size=1)
    buffer.extend(data)
    refresh(buffer, critic=identity_critic(), transform=GAETransform(0.9, 0.8))
    assert_near(buffer.sample()["scores", "a"].abs(), expected["advantage"].abs().max())
