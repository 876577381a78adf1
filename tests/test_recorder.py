import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.world import BUFFERS, IDS, MASK, assert_same, make_buffer
from torchrl_traj import Recorder, ReturnsTransform, TrajectoryBuffer, refresh, trajectories
from torchrl_traj.recorder import Lanes


def step(recorder, values, ended=None, **changes):
    """One step in which each lane observes, does and earns its value."""
    arguments = {
        "observation": [[float(x)] for x in values],
        "action": list(values),
        "reward": [float(x) for x in values],
        "next_observation": [[x + 1.0] for x in values],
        "terminated": ended or [False] * len(values),
    }
    recorder.append(**arguments | changes)


def returns(data):
    return ReturnsTransform(1.0, bootstrap=False)(data)["returns"].squeeze(-1).tolist()


def test_it_writes_torchrls_keys_and_copies_its_input(device):
    recorder, frame = Recorder(2), torch.zeros(2, 3, device=device)
    for t in range(2):
        recorder.append(
            observation={"arm": {"angle": frame}, "goal": np.full(2, t)},
            action=np.array([0, 1]),
            reward=np.array([0.5, 1.0]),
            next_observation={"arm": {"angle": frame + 1}, "goal": np.full(2, t + 1)},
            terminated=[t == 0, False],
            truncated=np.array([0, t]),
            next_state_value=frame[:, :1],
        )
        frame += 1
    data = recorder.to_tensordict()
    assert (data.shape, data.names, str(data.device)) == ((2, 2), [None, "time"], device)
    assert data["observation", "arm", "angle"][0, :, 0].tolist() == [0, 1]
    assert data["next", "state_value"].shape == (2, 2, 1)
    assert (data["next", "reward"].dtype, data["next", "reward"].shape) == (
        torch.float32,
        (2, 2, 1),
    )
    assert data["next", "done"].tolist() == [[[True], [False]], [[False], [True]]]
    assert data["is_init"].tolist() == [[[True], [True]], [[True], [False]]]
    assert len(data[IDS].unique()) == 3


def test_uneven_lanes_are_packed_and_padded():
    recorder = Recorder(3)
    step(recorder, [1, 2], env_ids=[2, 0])
    step(recorder, [4], env_ids=[2])
    step(recorder, [8], [True], env_ids=torch.tensor([2]))
    data, flat = recorder.to_tensordict(), recorder.to_tensordict(flat=True)
    assert data[MASK].sum(1).tolist() == [1, 0, 3] and len(recorder) == 4
    assert returns(data) == [[2, 0, 0], [0, 0, 0], [13, 12, 8]]
    assert (returns(flat), flat.names) == ([2, 13, 12, 8], ["time"])


def test_late_rewards_hold_steps_back():
    buffer = TrajectoryBuffer(100)
    recorder = Recorder(2, buffer, flush_every=2)
    step(recorder, [1, 1], reward=None)
    step(recorder, [2, 2], [True, True], reward=None)
    recorder.set_rewards(0, [3, 4])
    with pytest.raises(RuntimeError, match=r"pending, in lanes \[1\]"):
        recorder.to_tensordict()
    recorder.flush()
    assert len(buffer) == 0
    recorder.set_rewards(1, np.array([5, 6]))
    assert (returns(trajectories(buffer)), len(recorder)) == ([[7, 4], [11, 6]], 0)


def test_a_backlog_larger_than_the_buffer_goes_in_pieces():
    buffer = TrajectoryBuffer(4)
    recorder = Recorder(1, buffer, flush_every=2)
    for x in range(11):
        step(recorder, [x], reward=None)
    recorder.set_rewards(0, list(range(11)))
    assert trajectories(buffer)["next", "reward"].flatten().tolist() == [7, 8, 9, 10]


def test_extras_keep_their_graph():
    recorder, weight = Recorder(2), torch.tensor(1.0, requires_grad=True)
    step(recorder, [1, 2], entropy=weight * torch.tensor([1.0, 2.0]))
    step(recorder, [3], env_ids=[1], entropy=weight * torch.tensor([4.0]))
    for flat in (False, True):
        total = recorder.to_tensordict(flat)["entropy"].sum()
        assert torch.autograd.grad(total, weight, retain_graph=True)[0] == 7


@pytest.mark.parametrize("kind", BUFFERS)
@given(data=st.data(), flush_every=st.integers(1, 5))
def test_flushing_loses_and_joins_nothing(kind, data, flush_every):
    buffer = make_buffer(kind, 600)
    flushed, kept, counts = Recorder(3, buffer, flush_every=flush_every), Recorder(3), [0, 0, 0]
    subsets = st.lists(st.integers(0, 2), min_size=1, unique=True)
    for lanes in data.draw(st.lists(subsets, min_size=1, max_size=25)):
        ended = [data.draw(st.booleans()) for _ in lanes]
        for recorder in (flushed, kept):
            step(recorder, [counts[lane] for lane in lanes], ended, env_ids=lanes)
        counts = [count + (lane in lanes) for lane, count in enumerate(counts)]
    flushed.flush(pad=True)
    assert_same(trajectories(buffer).exclude("index"), kept.to_tensordict())
    assert kind != "ours" or buffer.sizes == [sum(counts)]


def test_flush_ends_a_rollout_and_padding_cuts_the_shorter_lanes():
    buffer = TrajectoryBuffer(100)
    recorder = Recorder(2, buffer)
    step(recorder, [1, 1])
    step(recorder, [2], env_ids=[0])
    recorder.flush(pad=True)
    step(recorder, [3, 2])
    recorder.flush()
    refresh(buffer, transform=ReturnsTransform(1.0, bootstrap=False))
    assert trajectories(buffer)["returns"].squeeze(-1).tolist() == [[6, 5, 3], [1, 0, 2]]
    assert buffer.sizes == [3, 2]


def test_ids_stay_unique_across_resets_and_sums():
    a, b = Recorder(2), Recorder(1)
    step(a, [1, 2])
    before = a.to_tensordict()[IDS]
    a.reset()
    assert len(a) == 0
    step(a, [3, 4])
    assert len(torch.cat([before, a.to_tensordict()[IDS]]).unique()) == 4
    step(b, [5], [True])
    step(b, [6])
    flat = (a + b).to_tensordict(flat=True)
    assert (returns(flat), len(flat[IDS].unique())) == ([3, 4, 5, 6], 4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda r: step(r, [1, 2, 3], entropy=[0.0] * 3), "leading dim must be 2"),
        (lambda r: step(r, [1, 2]), "lacks 'entropy'"),
        (lambda r: step(r, [1, 2], entropy=[0.0] * 2, new=[0, 0]), "has 'new'"),
        (lambda r: step(r, [1, 2], entropy=[[0.0]] * 2), "'entropy' has shape"),
        (lambda r: step(r, [1, 2], entropy=["a", "b"]), "'entropy' must be a tensor"),
        (lambda r: step(r, [1, 2], env_ids=[1, 1]), "repeated"),
        (lambda r: step(r, [1], env_ids=[2]), r"Unknown env_ids \[2\]"),
        (lambda r: r.set_rewards(0, [1.0]), "0 pending steps"),
        (lambda r: r.flush(), "buffer"),
    ],
)
def test_bad_input_loses_nothing(fault, message):
    recorder = Recorder(2)
    step(recorder, [1, 2], entropy=[0.5, 0.5])
    before = recorder.to_tensordict()
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        fault(recorder)
    assert_same(recorder.to_tensordict(), before)


def test_steps_that_the_buffer_refuses_stay():
    recorder = Recorder(2, TrajectoryBuffer(100, num_envs=3), flush_every=1)
    with pytest.raises(ValueError, match="2 lanes"):
        step(recorder, [1, 2])
    assert len(recorder) == 2


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_no_host_sync_a_step():
    recorder, x = Recorder(2), torch.zeros(2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(40):
            recorder.append(observation=x, action=x, reward=x, next_observation=x, terminated=x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(recorder) == 80


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_pinned_tensor_may_be_reused_at_once():
    lanes, source = Lanes(1, 64), torch.zeros(1, 1 << 18).pin_memory()
    lanes.device = torch.device("cuda:0")
    lanes.add_column(("x",), source)
    for number in range(64):
        lanes.push({("x",): source.fill_(number)}, None)
    assert lanes.columns["x",].mean((1, 2)).tolist() == list(range(64))
