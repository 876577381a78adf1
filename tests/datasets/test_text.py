"""Entries that are a ``str`` for each step."""

import copy
import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import RewardScaling

from tests.world import MASK, World, uids
from torchrl_traj import (
    FutureWindows,
    GAETransform,
    Goal,
    HistoryWindows,
    MixedBuffer,
    NStep,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    describe,
    episodes,
    refresh,
    trajectories,
)


def label(uid):
    return f"step {uid} 雪"


def with_text(data, text=label):
    """Each step's ``task`` tells its observation."""
    rows = [NonTensorStack(*[text(int(x)) for x in lane]) for lane in data["observation"][..., 0]]
    return data.set("task", NonTensorStack(*rows))


def texts(data, key="task"):
    return np.array(data.get(key).tolist(), dtype=object).reshape(-1).tolist()


def assert_labelled(data):
    assert data.get("task").batch_size == data.batch_size
    assert texts(data) == [label(int(x)) for x in data["observation"].cpu().reshape(-1)]


def wrapped(world=None, **options):
    world = world or World(2, ending=0.2)
    buffer = TrajectoryBuffer(None if "storage" in options else 20, **options)
    for _ in range(4):
        buffer.extend(with_text(world.rollout(4)))
    return buffer


def held_texts(buffer):
    return {entry.text.decode() for entry in buffer._store.arrays.strings.entries()}


@given(st.lists(st.text(st.characters(), max_size=20), min_size=1, max_size=6))
def test_any_text_comes_back_equal(given):
    given = [*given, "", "'; DROP TABLE strings; --", '"\0\n', "\ud800", "nan"]
    buffer = TrajectoryBuffer.from_episodes([{"action": range(len(given)), "task": given}])
    twin = TrajectoryBuffer(len(given))
    twin.load_state_dict(buffer.state_dict())
    assert texts(trajectories(twin)) == given
    batch = buffer.sample(20)
    assert list(batch["task"]) == [given[number] for number in batch["action"]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_step": NStep(3, 0.5)},
        {"sampler": TrajectorySliceSampler(2, burn_in=1, pad=True)},
        {"history": HistoryWindows({"observation": 2}), "future": FutureWindows({"action": 2})},
        {"goals": {"goal": Goal("observation", future=1.0)}, "store_once": ["observation"]},
    ],
)
def test_every_read_gives_each_step_its_own(device, options):
    buffer = wrapped(device=device, **options)
    for data in (buffer.sample(16), buffer[:, 2:5], buffer[1, 3], trajectories(buffer)):
        assert_labelled(data)
    for data in (*episodes(buffer), *buffer.loader(4, reuse="none")):
        assert_labelled(data)
    assert buffer["task"] == buffer[:]["task"]


def test_a_next_text_is_that_of_the_n_step_endpoint():
    episode = {"observation": {"x": torch.arange(6.0), "text": list("abcdef")}, "reward": [1] * 5}
    buffer = TrajectoryBuffer.from_episodes([episode], n_step=NStep(2, 1.0))
    batch = buffer.sample(30)
    ends = (batch["observation", "x"] + 2).clamp(max=5).long()
    assert list(batch["next", "observation", "text"]) == ["abcdef"[end] for end in ends]


def test_editing_one_text_of_a_batch_changes_no_other():
    buffer = TrajectoryBuffer.from_episodes([{"action": [0, 1], "task": "same"}])
    batch = buffer.sample(3)
    batch["task"][0] = "mine"
    assert list(batch["task"]) == ["mine", "same", "same"]
    assert list(pickle.loads(pickle.dumps(batch.lock_().clone()))[1:]["task"]) == ["same"] * 2
    assert list(buffer.sample(2)["task"]) == ["same"] * 2


@pytest.mark.parametrize("options", [{}, {"max_rollouts": 2}, {"shared": True}])
def test_only_the_texts_of_present_steps_are_held(options):
    buffer = wrapped(**options)
    assert held_texts(buffer) == set(texts(trajectories(buffer)))
    buffer.empty()
    assert not held_texts(buffer)


def test_a_text_that_recurs_outlives_its_first_step():
    buffer, world = TrajectoryBuffer(4), World(1)
    for text in "abbbacccc":
        buffer.extend(with_text(world.rollout(1), lambda _, text=text: text))
        assert held_texts(buffer) == set(texts(trajectories(buffer)))
    assert held_texts(buffer) == {"c"}


def test_streamed_episodes_keep_their_texts_in_every_lane(monkeypatch):
    monkeypatch.setattr("torchrl_traj.datasets.packing._BYTES_AT_ONCE", 50)
    dataset = ({"action": [n] * (1 + n % 7), "task": f"task {n}"} for n in range(40))
    buffer = TrajectoryBuffer(60, num_envs=3)
    with pytest.raises(ValueError, match="The first 12 are stored"):
        buffer.add_episodes(dataset)
    data = trajectories(buffer).reshape(-1)
    real = data[MASK].tolist()
    assert texts(data) == [f"task {n}" * x for n, x in zip(data["action"].tolist(), real)]
    assert held_texts(buffer) == set(texts(data)) - {""}


@pytest.mark.parametrize("memmap", [False, True])
def test_checkpoints_and_copies_keep_text(memmap, tmp_path):
    def options():
        return {"storage": LazyMemmapStorage(20, ndim=2)} if memmap else {"capacity": 20}

    world = World(2, ending=0.2)
    buffer, loaded = (
        wrapped(world, **({} if not memmap else options())),
        TrajectoryBuffer(**options()),
    )
    buffer.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert buffer.state_dict()["version"] == 2 and not list(tmp_path.rglob("*.pickle"))
    more = with_text(world.rollout(3))
    for twin in (
        loaded,
        copy.deepcopy(buffer),
        pickle.loads(pickle.dumps(buffer)),
        buffer + buffer,
    ):
        twin.extend(more)
        assert_labelled(trajectories(twin))
        assert held_texts(twin) == set(texts(trajectories(twin)))


def test_a_checkpoint_without_text_is_still_version_1_and_fits_no_text():
    numbers = TrajectoryBuffer(20)
    numbers.extend(World(2).rollout(4).set("task", torch.ones(2, 4, dtype=torch.int64)))
    assert numbers.state_dict()["version"] == 1
    with pytest.raises(ValueError, match="its text is"):
        wrapped().load_state_dict(numbers.state_dict())


def test_the_first_checkpoint_with_text_still_opens():
    buffer = TrajectoryBuffer(20)
    buffer.loads(Path(__file__).parent / "version_2")
    assert_labelled(trajectories(buffer))
    buffer.extend(with_text(World(2).rollout(3)))
    assert len(buffer) == 20 and held_texts(buffer) == set(texts(trajectories(buffer)))


def write_more(buffer):
    assert_labelled(buffer.sample(8))
    buffer.extend(with_text(World(2).rollout(3), lambda uid: f"child {uid}"), continues=False)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_processes_share_text(method):
    buffer = wrapped().share()
    child = multiprocessing.get_context(method).Process(target=write_more, args=(buffer,))
    child.start(), child.join(120)
    newest = trajectories(buffer)[:, -3:]
    assert child.exitcode == 0
    assert texts(newest) == [f"child {int(x)}" for x in newest["observation"].reshape(-1)]


def test_transforms_and_mixes_keep_text():
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(8))
    stock.extend(with_text(World(2).rollout(4)).reshape(-1))
    own = wrapped(transform=RewardScaling(0, 2, in_keys=[("next", "reward")]))
    assert_labelled(MixedBuffer({"own": own, "stock": stock}, {"own": 0.5, "stock": 0.5}).sample(8))


@pytest.mark.parametrize("options", [{}, {"buffer_transforms": True}])
def test_a_critic_reads_text(options):
    def value(tasks):
        return torch.tensor([[float(task.split()[1])] for task in tasks])

    dataset = [{"observation": torch.arange(4.0)[:, None], "reward": [1] * 3}]
    dataset[0]["task"] = [label(n) for n in range(4)]
    buffer = TrajectoryBuffer.from_episodes(dataset, transform=(lambda x: x) if options else None)
    critic = TensorDictModule(value, ["task"], ["state_value"])
    refresh(buffer, critic=critic, transform=GAETransform(gamma=1.0, lmbda=0.0), **options)
    assert uids(trajectories(buffer)[0]) == buffer["state_value"].view(-1).tolist() == [0, 1, 2]
    assert buffer["advantage"].view(-1).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("x" * 65537, ValueError, "'task' has a text of 65,537 characters.*65,536"),
        (b"bytes", TypeError, "'task' is a non-tensor"),
        (torch.zeros(2, 1, dtype=torch.int64), TypeError, "'task' is a tensor, but earlier"),
    ],
    ids=["long", "bytes", "tensor"],
)
def test_other_things_are_refused_and_nothing_is_lost(text, error, message):
    buffer, data = wrapped(), World(2).rollout(1)
    before, data["task"] = texts(trajectories(buffer)), text
    with pytest.raises(error, match=message):
        buffer.extend(data)
    assert texts(trajectories(buffer)) == before


def test_two_texts_with_one_number_are_refused(monkeypatch):
    class Constant:
        def digest(self):
            return b"collides"

    monkeypatch.setattr("torchrl_traj.text.hashlib.blake2b", lambda *_, **__: Constant())
    buffer = TrajectoryBuffer.from_episodes([{"action": [0], "task": "one"}], capacity=9)
    with pytest.raises(ValueError, match="same 63-bit hash"):
        buffer.add_episodes([{"action": [0], "task": "two"}])
    assert texts(trajectories(buffer)) == ["one"]


def test_text_is_neither_edited_nor_windowed():
    buffer = wrapped()
    buffer[:, :2] = buffer[:, :2]
    for edit in (
        lambda: buffer.__setitem__((0, 0), TensorDict(task="other")),
        lambda: buffer.__setitem__("task", "other"),
        lambda: buffer.set_("task", torch.zeros(10, 2, dtype=torch.int64)),
        lambda: wrapped(future=FutureWindows({"task": 2})),
        lambda: wrapped(goals={"goal": Goal("task", future=1.0)}),
    ):
        with pytest.raises(TypeError, match="'task' is text"):
            edit()
    assert_labelled(trajectories(buffer))
    assert " text " in describe(buffer)
