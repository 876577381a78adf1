import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.data import RandomSampler

from tests import reference
from tests.world import MASK, World, assert_near, assert_same, cases, locate, uids, worlds
from torchrl_traj import HistoryWindows, NStep, StepSampler, TrajectoryBuffer, Window, trajectories

PADS = st.sampled_from(["zeros", "repeat"])


@st.composite
def streams(draw):
    return {
        key: Window(draw(st.integers(1, 3)), draw(st.integers(late, 2)), squeeze=False)
        for key, late in (("observation", 0), ("action", 1), (("next", "reward"), 1))
    }


def check_windows(batch, lanes, windows, pad, n=1):
    where = locate(lanes)
    for step in batch.reshape(-1)[batch[MASK].reshape(-1)].unbind(0):
        lane, t = where[int(step["observation"])]
        for (key, w), field in zip(windows.items(), ("uid", "uid", "reward")):
            name = f"{key if isinstance(key, str) else key[-1]}_history"
            shape = (w.length, w.offset, pad == "repeat", field)
            assert step[name].flatten().tolist() == reference.window(lane, t, *shape)
            following = reference.window(lane, reference.endpoint(lane, t, n), *shape, True)
            assert step["next", name].flatten().tolist() == following


@given(
    worlds(), streams(), PADS, st.lists(st.integers(1, 5), min_size=1, max_size=7), st.booleans()
)
def test_rebuilt_windows_match_a_loop(device, world, windows, pad, writes, once):
    history = HistoryWindows(windows, pad)
    options = {"history": history, "store_once": ["observation"] * once, "device": device}
    buffer = TrajectoryBuffer(9 * len(world.lanes), sampler=RandomSampler(), **options)
    for steps in writes:
        buffer.extend(world.rollout(steps))
    lanes, where = world.held(9), locate(world.held(9))
    for batch in (trajectories(buffer), buffer[:], buffer.sample(20)):
        flat = batch.reshape(-1)
        valid = [reference.usable(*where[uid], history.max_reach) for uid in uids(flat)]
        assert flat[MASK].tolist() == valid
        check_windows(batch, lanes, windows, pad)


@given(streams(), PADS, st.integers(0, 99))
def test_stacker_and_build_agree(windows, pad, seed):
    world, history = World(3, seed), HistoryWindows(windows, pad)
    data = world.rollout(12)
    built, stacker = history.build(data), history.stacker(3)
    assert "observation_history" not in data
    check_windows(built, world.lanes, windows, pad)
    for t in range(12):
        before = data[:, t - 1]  # At t = 0 it is ignored, as after any reset.
        if t:
            stacker.reset(before["next", "done"].numpy())
        step = {
            "observation": data["observation"][:, t].numpy(),
            "action": before["action"].tolist(),
        }
        online = stacker.push(step | {("next", "reward"): before["next", "reward"]})
        assert_same(
            online,
            built[:, t].select(*[f"{n}_history" for n in ("observation", "action", "reward")]),
        )
    index = (torch.tensor([2, 0]), torch.tensor([5, 11]))
    assert_same(history.build(data, index), built[index])


def test_a_stream_left_out_adds_zeros():
    stacker = HistoryWindows({"x": 3}).stacker(1)
    for step in ({"x": [1.0]}, {}, {"x": [3.0]}):
        windows = stacker.push(step)
    assert windows["x_history"].tolist() == [[1, 0, 3]]
    for bad, error in (
        ({"y": [1.0]}, KeyError),
        ({"x": [1.0, 2.0]}, ValueError),
        ({"x": [[1.0, 2.0]]}, ValueError),
    ):
        with pytest.raises(error):
            stacker.push(bad)
    assert stacker.push({"x": [4.0]})["x_history"].tolist() == [[0, 3, 4]]


@pytest.mark.parametrize("case", cases("mushroom_rl"))
def test_mushroom_rl(case, device):
    data, expected = World(1).rollout(len(case["x"])), case["expected"]
    data["observation"] = torch.tensor(case["x"]).view(1, -1, 1)
    for name in ("reward", "done", "terminated"):
        data["next", name] = torch.tensor(case[name]).view(1, -1, 1)

    def everything(**options):
        buffer = TrajectoryBuffer(
            case["capacity"], sampler=StepSampler(False), device=device, **options
        )
        for step in data.unbind(1):
            buffer.add(step, continues=True)  # The case has no next observations.
        return {int(s["observation"]) - 1: s for s in buffer.sample(99).unbind(0)}

    steps = everything(
        history=HistoryWindows({"observation": Window(case["length"], case["offset"])})
    )
    for step, window in zip(expected["window_step"], expected["window"]):
        assert_near(steps[step]["observation_history"], window)
    steps = everything(n_step=NStep(case["n"], case["gamma"], "drop"))
    assert sorted(steps) == expected["nstep_step"]
    for step, reward, end in zip(
        *[expected[f"nstep_{name}"] for name in ("step", "reward", "endpoint")]
    ):
        assert_near(steps[step]["next", "reward"], reward)
        assert steps[step]["endpoint_index"].tolist() == [end % case["capacity"], 0]


def test_early_frames_are_drawn():
    data = World(1, ending=0.0).rollout(7)
    data["next", "done"][0, 4] = True
    buffer = TrajectoryBuffer(20, history=HistoryWindows({"observation": 3}))
    buffer.extend(data)
    stacks = set(map(tuple, buffer.sample(300)["observation_history"][..., 0].tolist()))
    assert stacks == {(0, 0, 1), (0, 1, 2), (1, 2, 3), (2, 3, 4), (3, 4, 5), (0, 0, 6), (0, 6, 7)}


def test_written_windows_are_checked_and_dropped():
    history = HistoryWindows({"observation": 3})
    buffer, data = TrajectoryBuffer(20, history=history), World(2).rollout(5)
    for wrong in (HistoryWindows({"observation": 3}, "repeat"), HistoryWindows({"observation": 2})):
        with pytest.raises(ValueError, match="observation_history.*rebuilt"):
            buffer.extend(wrong.build(data))
    assert len(buffer) == 0
    buffer.extend(history.build(data))
    assert "observation_history" not in buffer.storage[:]
    assert_same(trajectories(buffer), history.build(data))


def test_no_streams_change_nothing():
    data, history = World(2).rollout(5), HistoryWindows({})
    buffer = TrajectoryBuffer(20, history=history)
    buffer.extend(data)
    assert_same(history.build(data), data)
    assert_same(trajectories(buffer), data)


def test_bad_input():
    for bad in (
        {"x": 0},
        {"action": Window(2)},
        {("next", "reward"): Window(1)},
        {"x": 2, ("next", "x"): 2},
    ):
        with pytest.raises(ValueError):
            HistoryWindows(bad)
    data = World(2).rollout(2)
    with pytest.raises(KeyError, match="pixels"):
        TrajectoryBuffer(20, history=HistoryWindows({"pixels": 2})).extend(data)
    with pytest.raises(ValueError, match="Raise capacity to at least 8"):
        TrajectoryBuffer(6, history=HistoryWindows({"observation": 4})).extend(data)
