import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.world import World, assert_same, worlds
from torchrl_traj import HistoryWindows, TrajectoryBuffer, describe, trajectories


def test_the_final_observation_is_kept(device):
    data = World(1).rollout(3)
    data["observation"] = torch.tensor([1.0, 2, 50]).view(1, 3, 1)
    data["next", "observation"] = torch.tensor([2.0, 3, 51]).view(1, 3, 1)
    buffer = TrajectoryBuffer(9, store_once=["observation"], device=device)
    buffer.extend(data)
    assert trajectories(buffer)["next", "observation"].flatten().tolist() == [2, 3, 51]


@given(world=worlds(), rows=st.integers(5, 12), writes=st.lists(st.integers(1, 5), min_size=1))
def test_reads_are_those_of_a_plain_buffer(world, rows, writes, device):
    capacity = rows * len(world.lanes)
    plain = TrajectoryBuffer(capacity)
    once = TrajectoryBuffer(capacity, store_once=["observation"], device=device)
    for steps in writes:
        data = world.rollout(steps)
        plain.extend(data)
        once.extend(data)
        assert_same(once[:], plain[:])


def test_equal_means_equal_in_every_bit():
    data, buffer = World(1).rollout(3), TrajectoryBuffer(9, store_once=["observation"])
    data["observation"] = torch.tensor([1.0, 0.0, torch.nan]).view(1, 3, 1)
    data["next", "observation"] = torch.tensor([-0.0, torch.nan, 5]).view(1, 3, 1)
    buffer.extend(data)
    found, given = [x["next", "observation"].view(torch.int32) for x in (buffer[:], data)]
    assert torch.equal(found, given)


def test_the_side_store_is_freed_as_the_ring_turns():
    def side_bytes():
        line = re.search(r"\('next', 'observation'\).* ([\d,]+) bytes", describe(buffer))
        return int(line[1].replace(",", ""))

    world, buffer = World(2, ending=1.0), TrajectoryBuffer(1000, store_once=["observation"])
    for _ in range(30):
        buffer.extend(world.rollout(50))
    assert side_bytes() == 4000
    world.ending = 0
    for _ in range(12):
        buffer.extend(world.rollout(50))
    assert side_bytes() < 400


def test_bad_keys():
    with pytest.raises(ValueError, match="without 'next'"):
        TrajectoryBuffer(9, store_once=[("next", "observation")])
    with pytest.raises(KeyError, match=r"no \('next', 'action'\)"):
        TrajectoryBuffer(9, store_once=["action"]).extend(World(1).rollout(2))


def test_its_columns_cannot_be_edited():
    buffer, zeros = TrajectoryBuffer(4, store_once=["observation"]), torch.zeros(2, 2, 1)
    buffer.extend(World(2).rollout(2))
    for edit in (
        lambda key: buffer.set_(key, zeros),
        lambda key: buffer.set_at_(key, zeros[0, 0], (0, 0)),
        lambda key: buffer.update_({key: zeros}),
        lambda key: buffer.__setitem__(key, zeros),
    ):
        edit(("next", "reward"))
        with pytest.raises(ValueError, match="under store_once"):
            edit("observation")
    assert buffer["observation"].all() and not buffer["next", "reward"].any()


def test_naming_a_window_says_what_to_name():
    history = HistoryWindows({"observation": 2})
    buffer = TrajectoryBuffer(10, history=history, store_once=["observation_history"])
    with pytest.raises(KeyError, match="a window.*made of"):
        buffer.extend(World(1).rollout(3))
