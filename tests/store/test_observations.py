"""Which entries are compared at seams, in our buffers and stock ones; and what only looks alike."""

import pickle

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from tests.world import BUFFERS, World, assert_near, assert_same, make_buffer, uids
from torchrl_traj import (
    GAETransform,
    Keys,
    NStep,
    StepSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    episodes,
    refresh,
    trajectories,
)

ZERO_CRITIC = TensorDictModule(torch.zeros_like, ["observation"], ["state_value"])


def steps(first, count, name="observation", shift=0.0):
    """One lane that counts up. ``shift`` moves all of its observations."""
    seen = torch.arange(first, first + count).view(1, count, 1) + shift
    after = {name: seen + 1, "reward": torch.ones_like(seen), "done": seen < -1e9}
    return TensorDict({name: seen, "next": after}, [1, count])


def lengths(buffer):
    return [len(segment) for segment in episodes(buffer)]


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("wrapped", [False, True])
def test_separate_writes_are_not_linked(kind, wrapped, backend_device):
    buffer = make_buffer(kind, 8, backend_device, sampler=TrajectorySliceSampler(3))
    for data in [steps(-50, 3), steps(-20, 2)] * wrapped + [steps(0, 4), steps(100, 2)]:
        buffer.extend(data)
        buffer.sample(3)
    buffer.extend(steps(102, 2))
    assert set(uids(buffer.sample(120)[:, 0])) == {0, 1, 100, 101}
    refresh(buffer, critic=ZERO_CRITIC, transform=GAETransform(1.0, 1.0))
    assert_near(trajectories(buffer)["advantage"], [4, 3, 2, 1, 4, 3, 2, 1])


@pytest.mark.parametrize("kind", ["tensordict", "plain"])
@pytest.mark.parametrize("seed", range(6))
def test_a_stock_buffer_has_the_links_of_ours(kind, seed):
    options = {"ids": seed % 2, "is_init": seed % 3 == 0, "padding": 0.1 * (seed > 2)}
    worlds = [World(3, seed=seed + other, **options) for other in range(2)]
    ours, stock = [make_buffer(x, 45, sampler=StepSampler()) for x in ("ours", kind)]
    for turn in range(25):
        data = worlds[turn % 5 > 2].rollout(2 + turn % 4)
        for buffer in (ours, stock):
            buffer.empty() if turn == 11 else buffer.extend(data.clone())
        if turn % 3 == 0:
            assert list(map(uids, episodes(stock))) == list(map(uids, episodes(ours)))


@pytest.mark.parametrize("way", ["dumps", "state_dict", "pickle", "storage"])
@pytest.mark.parametrize("into", ["tensordict", "ours"])
def test_a_stock_buffers_cuts_are_saved(way, into, tmp_path):
    saved, loaded = [make_buffer(x, 10, sampler=StepSampler()) for x in ("tensordict", into)]
    for first in (0, 100, 200):
        saved.extend(steps(first, 4))
    if way == "dumps":
        saved.dumps(tmp_path), loaded.loads(tmp_path)
    elif way == "state_dict":
        loaded.load_state_dict(saved.state_dict())
    elif way == "pickle":
        loaded = pickle.loads(pickle.dumps(saved))
    else:
        loaded = TrajectoryBuffer(storage=saved.storage)
    assert lengths(loaded) == [2, 4, 4]
    loaded.extend(steps(300, 3))
    assert lengths(loaded) == [3, 4, 3]


@pytest.mark.parametrize("kind", BUFFERS)
def test_no_observation_compares_nothing(kind):
    buffer = make_buffer(kind, 8, sampler=StepSampler(keys=Keys(observation=())))
    buffer.extend(steps(0, 4)), buffer.extend(steps(100, 4))
    assert lengths(buffer) == [8]


def test_a_stock_buffer_whose_writes_never_agree_names_its_own_cure():
    buffer = make_buffer("plain", 200, sampler=TrajectorySliceSampler(3))
    for first in range(150):
        buffer.extend(steps(first, 1, shift=first / 7))
    with pytest.raises(RuntimeError, match=r"149 of 150 .*'observation'.*Keys\(observation=\(\)\)"):
        buffer.sample(3)


def looping(buffer, start, count, drift=0.0, **options):
    for first in range(start, start + count):
        buffer.add(steps(first, 1, shift=drift * first)[:, 0], **options)


def test_the_guard_goes_by_the_steps_held(backend_device):
    buffer = TrajectoryBuffer(120, n_step=NStep(3, 1.0), device=backend_device)
    for first in range(0, 2000, 100):
        buffer.extend(steps(first, 100))
    looping(buffer, 2000, 50, drift=0.125)
    buffer.sample(1)
    looping(buffer, 2050, 70, drift=0.125)
    with pytest.raises(RuntimeError, match="119 of 120 steps are not linked"):
        buffer.sample(1)
    looping(buffer, 2120, 70, drift=0.125, continues=True)
    assert buffer.sample(50)["steps_to_next_obs"].max() == 3


def test_cuts_that_were_asked_for_do_not_count_beside_earlier_ones():
    buffer = TrajectoryBuffer(200, n_step=NStep(3, 1.0))
    looping(buffer, 0, 400, drift=0.125)
    looping(buffer, 400, 150, continues=False)
    assert buffer.sample(50)["steps_to_next_obs"].max() == 1


def with_q(first):
    """A target network's ``q`` is stored as the next entry, and is not the following one."""
    data = steps(first, 1, name="state")[:, 0]
    return data.update({"q": torch.rand(1, 2), ("next", "q"): torch.rand(1, 2)})


def test_an_entry_that_only_looks_like_an_observation_is_named(tmp_path):
    guessing = TrajectoryBuffer(100, n_step=NStep(3, 1.0))
    told = TrajectoryBuffer(100, n_step=NStep(3, 1.0), keys=Keys(observation="state"))
    for first in range(150):
        guessing.add(with_q(first)), told.add(with_q(first))
    with pytest.raises(RuntimeError, match=r"first 'q' was not .*Keys\(observation=\.\.\.\)"):
        guessing.sample(1)
    assert lengths(told) == [100]
    told.dumps(tmp_path)
    reopened = TrajectoryBuffer.open(tmp_path).copy()
    reopened.add(with_q(150)), reopened.add(with_q(500))
    assert lengths(reopened) == [99, 1]


def test_an_entry_that_is_only_named_like_an_observation_is_left_out():
    buffer = TrajectoryBuffer(8, keys=Keys(observation="state"))
    for first in (0, 2, 50):
        noise = {"obstacles": torch.rand(1, 2), ("next", "obstacles"): torch.rand(1, 2)}
        buffer.extend(steps(first, 2, name="state").update(noise))
    assert lengths(buffer) == [4, 2]


def test_one_tensor_for_both_observations_is_named_as_the_cause():
    buffer, simulator = TrajectoryBuffer(200, n_step=NStep(3, 1.0)), torch.zeros(1, 1)
    for _ in range(150):
        simulator += 1
        step = steps(0, 1)[:, 0]
        buffer.add(step.update({"observation": simulator, ("next", "observation"): simulator}))
    with pytest.raises(RuntimeError, match="overwrites the tensor.*Clone it") as caught:
        buffer.sample(1)
    assert "continues" not in str(caught.value)


def test_named_observations_get_next_entries_from_a_dataset():
    episode = {"state": [1.0, 2, 3], "obstacles": [0, 0, 1], "action": [0] * 3, "terminated": True}
    held = trajectories(TrajectoryBuffer.from_episodes([episode], keys=Keys(observation="state")))
    assert held["next", "state"].tolist() == [[2, 3, 3]] and "obstacles" not in held["next"]
    plain = TrajectoryBuffer.from_episodes([episode], keys=Keys(observation=()))
    assert_same(trajectories(plain), held.exclude(("next", "state")))


def test_a_named_observation_must_exist():
    with pytest.raises(KeyError, match=r"names \('state', 'q'\).*several as a list"):
        TrajectoryBuffer(8, keys=Keys(observation=("state", "q"))).add(with_q(0))
    with pytest.raises(ValueError, match="without 'next'"):
        Keys(observation=("next", "state"))


@pytest.mark.parametrize("reads", [False, True])
def test_an_emptied_stock_buffer_forgets_its_cuts(reads):
    buffer = make_buffer("plain", 20, sampler=StepSampler())
    buffer.extend(steps(0, 2)), buffer.extend(steps(100, 2))
    assert not reads or lengths(buffer) == [2, 2]
    buffer.empty(), buffer.extend(steps(0, 8))
    assert lengths(buffer) == [8]


def test_a_next_observation_at_the_root_is_compared_too(backend_device):
    buffer = TrajectoryBuffer(8, device=backend_device)
    for first in (-9, 0, 3, 100):
        buffer.extend(steps(first, 3).rename_key_(("next", "observation"), "next_observation"))
    assert lengths(buffer) == [5, 3]
