import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.data import LazyTensorStorage, ListStorage, ReplayBuffer

from tests.world import BUFFERS, World, make_buffer, uids
from torchrl_traj import trajectories


def held_uids(world, rows):
    return [[step.uid for step in lane] for lane in world.held(rows)]


@pytest.mark.parametrize("kind", BUFFERS)
@given(st.integers(1, 3), st.integers(5, 9), st.lists(st.integers(2, 5), min_size=1, max_size=6))
def test_oldest_step_first(kind, device, lanes, rows, writes):
    world, buffer = World(lanes), make_buffer(kind, rows * lanes, device)
    for steps in writes:
        buffer.extend(world.rollout(steps))
    data = trajectories(buffer)
    assert uids(data) == held_uids(world, rows)
    assert data.names == [None, "time"]
    data["observation"].zero_()
    assert uids(trajectories(buffer)) == held_uids(world, rows)


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("memmap", [False, True])
@pytest.mark.parametrize("how", ["loads", "state_dict"])
@pytest.mark.parametrize("used", [False, True])
@pytest.mark.filterwarnings("ignore:Loading the storage")
def test_the_write_head_survives_a_load(kind, memmap, how, used, tmp_path):
    world = World(3)
    buffer, twin = [make_buffer(kind, 20, memmap=memmap) for _ in range(2)]  # 3 does not divide 20
    for _ in range(3):
        buffer.extend(world.rollout(3))
    if used:
        twin.extend(World(3).rollout(4))
    if how == "loads":
        buffer.dumps(tmp_path)
        twin.loads(tmp_path)
    else:
        twin.load_state_dict(buffer.state_dict())
    assert uids(trajectories(twin)) == held_uids(world, 7)
    twin.extend(world.rollout(2))
    assert uids(trajectories(twin)) == held_uids(world, 7)


def test_a_flat_storage_is_one_lane():
    world, buffer = World(1), make_buffer("tensordict", 8, ndim=1)
    for _ in range(3):
        buffer.extend(world.rollout(5)[0])
    assert uids(trajectories(buffer)) == held_uids(world, 8)


@pytest.mark.parametrize("kind", BUFFERS)
def test_a_second_buffer_reads_the_first_ones_head(kind):
    world, writer = World(2), make_buffer(kind, 10)
    reader = ReplayBuffer(storage=writer.storage)
    for _ in range(2):
        writer.extend(world.rollout(4))
    assert uids(trajectories(reader)) == held_uids(world, 5)


def test_non_tensor_entries_of_a_stock_buffer_come_along():
    buffer = make_buffer("plain", 4, ndim=1)
    for word in "abcdef":
        buffer.add(World(1).rollout(1)[0, 0].set("word", word))
    assert trajectories(buffer).get("word").tolist() == [list("cdef")]


def test_what_has_no_time_order_is_refused():
    with pytest.raises(TypeError, match="LazyTensorStorage"):
        trajectories(ReplayBuffer(storage=ListStorage(4)))
    with pytest.raises(RuntimeError, match="empty"):
        trajectories(make_buffer("ours", 4))
    for data in (World(2).rollout(3), torch.zeros(3)):
        buffer = ReplayBuffer(storage=LazyTensorStorage(8))
        buffer.extend(data)
        with pytest.raises(TypeError, match="ndim=2"):
            trajectories(buffer)
