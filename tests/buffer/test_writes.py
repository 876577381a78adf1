import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl.data import LazyTensorStorage

from tests import reference
from tests.world import MASK, World, assert_near, assert_same, identity_critic, make_buffer, uids
from torchrl_traj import (
    GAETransform,
    HistoryWindows,
    Keys,
    NStep,
    TrajectoryBuffer,
    refresh,
    trajectories,
)


def advantages(buffer):
    refresh(buffer, critic=identity_critic(), transform=GAETransform(0.5, 1.0))
    return trajectories(buffer)["advantage"]


@pytest.mark.parametrize("method", ["add", "extend"])
def test_one_step_at_a_time(method, device):
    data, buffer = World(2).rollout(4), TrajectoryBuffer(100, device=device)
    for t in range(4):
        buffer.add(data[:, t]) if method == "add" else buffer.extend(data[:, t : t + 1])
    assert_same(trajectories(buffer), data)
    assert buffer.sizes == ([8] if method == "add" else [2] * 4)


def test_time_is_found_by_name_and_other_dims_become_lanes():
    data = World(6).rollout(4)
    for given in (data.transpose(0, 1), data.reshape(2, 3, 4)):
        buffer = TrajectoryBuffer(100)
        buffer.extend(given)
        assert_same(trajectories(buffer), data)


def test_a_flat_write_must_say_that_it_is_time():
    data = World(1).rollout(4)
    named, unnamed = data[0], data[0].rename(None)
    with pytest.raises(ValueError, match="use add"):
        TrajectoryBuffer(9).extend(unnamed)
    with pytest.raises(ValueError, match="Use extend"):
        TrajectoryBuffer(9).add(named)
    for buffer, given in ((TrajectoryBuffer(9), named), (TrajectoryBuffer(9, num_envs=1), unnamed)):
        buffer.extend(given)
        assert_same(trajectories(buffer), data)


def test_it_stores_detached_copies_and_leaves_the_input_alone():
    data, buffer = World(2).rollout(3), TrajectoryBuffer(100)
    data["observation"] = data["observation"].requires_grad_() * 1
    before = data.detach().clone()
    buffer.extend(data.lock_())
    assert_same(data, before)
    data["next", "reward"].zero_()
    assert_same(trajectories(buffer), before)
    assert not buffer.sample(2)["observation"].requires_grad


def uneven_stack(data):
    return lazy_stack([data[0], data[1].set("only_here", torch.zeros(3))])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d[:1], "1 lanes.*holds 2"),
        (lambda d: d.exclude("action"), "lacks 'action'"),
        (lambda d: d.set("extra", d["action"]), "has 'extra'"),
        (lambda d: d.set("observation", torch.zeros(2, 3, 5)), r"'observation'.*\[5\].*\[1\]"),
        (lambda d: d.set("observation", d["observation"].double()), "float64.*float32"),
        (lambda d: d.set("action", d["action"].float()), "'action'.*float32.*int64"),
        (lambda d: torch.cat([d, d], 1), "12 steps.*capacity is 8"),
        (lambda d: d[:, :0], "at least one step"),
        (lambda d: d.set_non_tensor("note", {"not": "text"}), "'note' is a non-tensor"),
        (lambda d: d.to_dict(), "TensorDict"),
        (uneven_stack, "only_here"),
    ],
)
def test_a_bad_write_names_its_fault_and_changes_nothing(spoil, message, device):
    world, buffer = World(2), TrajectoryBuffer(8, device=device)
    buffer.extend(world.rollout(3))
    buffer.extend(world.rollout(3))
    before, data = trajectories(buffer), world.rollout(3)
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.extend(spoil(data.clone()))
    assert_same(trajectories(buffer), before)
    assert (buffer.sizes, len(buffer)) == ([2, 6], 8)
    buffer.extend(data)
    assert uids(trajectories(buffer)) == [[s.uid for s in lane] for lane in world.held(4)]


@pytest.mark.parametrize(
    "vary",
    [
        lambda d: d.set(("next", "reward"), d["next", "reward"].double()),
        lambda d: d.set(("next", "reward"), d["next", "reward"].squeeze(-1)),
        lambda d: d.apply(lambda x: x.to(torch.uint8) if x.dtype is torch.bool else x),
        lambda d: d.apply(lambda x: x.long().squeeze(-1) if x.dtype is torch.bool else x),
        lambda d: d.set(("next", "truncated"), d.pop(("next", "done")) & ~d["next", "terminated"]),
        lambda d: d.set(("next", "truncated"), d["next", "done"] & ~d.pop(("next", "terminated"))),
        lambda d: lazy_stack(d.unbind(0)),
        lambda d: lazy_stack(d.unbind(1), 1),
        lambda d: d.set(("sensors", "camera", "rgb"), torch.zeros(*d.shape, 2, 2)),
        lambda d: d.set(
            "action", TensorDict(a=d["action"], b=d["observation"], batch_size=d.shape)
        ),
    ],
)
def test_data_as_users_bring_it_gives_the_clean_result(vary):
    world, buffer = World(3, ending=0.3), TrajectoryBuffer(30)
    for _ in range(3):
        buffer.extend(vary(world.rollout(4)))
    assert_near(advantages(buffer), [reference.gae(lane, 0.5, 1.0) for lane in world.held(10)])


def test_ids_that_restart_do_not_join_episodes():
    world, buffer = World(2, ending=0.3, ids=True), TrajectoryBuffer(20)
    for _ in range(3):
        data = world.rollout(5)
        data["collector", "traj_ids"].zero_()
        buffer.extend(data)
    assert_near(advantages(buffer), [reference.gae(lane, 0.5, 1.0) for lane in world.held(10)])


def test_continues_false_cuts_the_link():
    world, buffer = World(2, ending=0), TrajectoryBuffer(12)
    for _ in range(3):
        buffer.extend(world.rollout(4), continues=False)
        for lane in world.lanes:
            lane[-1].cut = True
    expected = [reference.gae(lane, 0.5, 1.0) for lane in world.held(6)]
    assert_near(advantages(buffer), expected)
    assert_near(GAETransform(0.5, 1.0)(trajectories(buffer))["advantage"], expected)


def test_rollouts_and_their_limit(device):
    world, buffer = World(2, padding=0.3), TrajectoryBuffer(40, max_rollouts=2, device=device)
    masks = [world.rollout(steps) for steps in (9, 8, 3, 2)]
    for number, data in enumerate(masks):
        buffer.extend(data, new_rollout=number != 3)
    real = [int(data[MASK].sum()) for data in masks]
    assert (buffer.sizes, len(buffer)) == ([real[1], real[2] + real[3]], 26)
    held = {step.uid for lane in world.held(13) for step in lane}
    assert set(uids(buffer[:].reshape(-1))) == held
    assert set(uids(buffer.sample(500))) <= held


def test_a_capacity_that_cannot_fit_is_refused():
    buffer = TrajectoryBuffer(10**12)
    with pytest.raises(MemoryError, match="22000000000000 bytes.*LazyMemmapStorage"):
        buffer.extend(World(2).rollout(1))
    assert len(buffer) == 0


@pytest.mark.parametrize("kind", ["plain", "tensordict"])
def test_a_filled_stock_storage_is_taken_over(kind):
    world, stock = World(2), make_buffer(kind, 10)
    stock.extend(world.rollout(4))
    advantages(stock)
    stock.extend(world.rollout(2))
    buffer = TrajectoryBuffer(storage=stock.storage)
    buffer.extend(world.rollout(1))
    with pytest.raises(RuntimeError, match="6 steps are unscored"):
        len(buffer.loader(reuse="topk"))
    assert uids(trajectories(buffer)) == [[s.uid for s in lane] for lane in world.held(5)]


def test_indexing_is_physical_and_runs_no_transform_along_time():
    world, buffer = World(1, ending=0), TrajectoryBuffer(4)
    buffer.extend(world.rollout(3))
    buffer.extend(world.rollout(3))
    buffer.append_transform(GAETransform(0.5, 1.0))
    assert uids(buffer[:]) == [[5, 6, 3, 4]]
    assert "advantage" not in buffer[:]
    buffer[0, 1] = TensorDict(action=torch.tensor(-1))
    assert trajectories(buffer)["action"].tolist() == [[3, 4, 5, -1]]
    with pytest.raises(KeyError, match="'other' is not stored"):
        buffer["other"] = torch.zeros(1, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either capacity"),
        ({"capacity": 0}, "capacity must be at least 1"),
        ({"storage": LazyTensorStorage(9)}, "ndim=2"),
        (
            {"capacity": 9, "keys": Keys(done="a"), "n_step": NStep(2, 1, keys=Keys(done="b"))},
            "done is named both 'a' and 'b'",
        ),
        ({"capacity": 9, "max_rollouts": 0}, "max_rollouts"),
        ({"capacity": 9, "history": {"observation": 2}}, "HistoryWindows"),
        ({"capacity": 9, "shared": True, "compilable": True}, "compilable"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TrajectoryBuffer(**arguments)


def test_the_keys_of_its_parts_add_to_the_buffers():
    data = World(1, ending=0).rollout(3).set(("next", "cost"), torch.ones(1, 3, 1))
    n_step = NStep(3, 1.0, "drop", keys=Keys(reward="cost"))
    buffer = TrajectoryBuffer(9, keys=Keys(advantage="A"), n_step=n_step)
    buffer.extend(data)
    assert buffer.sample(1)["next", "cost"].item() == 3


def test_what_is_made_in_inference_mode_works_outside_it():
    world, buffer = World(2, ending=0.5), TrajectoryBuffer(40, store_once=["observation"])
    buffer.extend(world.rollout(2))
    advantages(buffer)
    with torch.inference_mode():
        buffer.extend(world.rollout(9))
        twins = [buffer, buffer.copy(), buffer + TrajectoryBuffer(40)]
    data = world.rollout(2)
    for twin in twins:
        twin.extend(data)
        assert_near(advantages(twin), [reference.gae(lane, 0.5, 1.0) for lane in world.lanes])


def test_a_sum_has_the_first_buffers_settings():
    data, stacked = World(2).rollout(4), TrajectoryBuffer(9, history=HistoryWindows({"action": 2}))
    stacked.extend(data)
    assert_same(trajectories(TrajectoryBuffer(9) + stacked), data)
