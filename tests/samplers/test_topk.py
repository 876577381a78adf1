import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import ON_GPU
from tests.world import BUFFERS, MASK, World, identity_critic, make_buffer, seeded, uids, worlds
from torchrl_traj import GAETransform, TopKAdvantageSampler, refresh, trajectories


def epoch(buffer):
    return [uid for batch in buffer for uid in uids(batch)]


def scored(buffer):
    return refresh(buffer, critic=identity_critic(), transform=GAETransform(0.9, 0.8))


def ranked(world, steps):
    data = world.rollout(steps)
    return data.set("advantage", data["observation"].clone())


@pytest.mark.parametrize("kind", BUFFERS)
@given(
    worlds(), st.lists(st.integers(2, 5), min_size=1, max_size=5), st.integers(1, 25), st.booleans()
)
def test_selection_matches_a_sort(kind, device, world, writes, k, signed):
    sampler = TopKAdvantageSampler(k, signed=signed)
    buffer = make_buffer(kind, 7 * len(world.lanes), device, sampler=sampler, batch_size=4)
    for steps in writes:
        data = world.rollout(steps)
        buffer.extend(data.set("advantage", data["next", "reward"] + torch.tensor([-1.0, 1.0])))

    def score(step):
        return sum(x if signed else abs(x) for x in (step.reward - 1, step.reward + 1))

    steps = [
        (score(s), t, b, s.uid)
        for b, lane in enumerate(world.held(7))
        for t, s in enumerate(lane)
        if s.mask
    ]
    if steps:
        assert sorted(epoch(buffer)) == sorted(uid for *_, uid in sorted(steps)[-k:])
    else:
        with pytest.raises(RuntimeError, match="masked"):
            buffer.sample()


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("prefetch", [None, 2])
def test_epochs(kind, prefetch):
    buffer = make_buffer(
        kind, 40, sampler=TopKAdvantageSampler(10), batch_size=4, prefetch=prefetch
    )
    buffer.extend(ranked(World(2), 20))
    first, second = epoch(buffer), epoch(buffer)
    assert first != second
    assert sorted(first) == sorted(set(second))
    assert sorted(len(buffer.sample()) for _ in range(6)) == [2, 2, 4, 4, 4, 4]
    if kind == "ours" or not prefetch:
        assert sorted(uids(buffer.sample()) + epoch(buffer)) == sorted(first)


@pytest.mark.parametrize(("fraction", "count"), [(0.07, 7), (0.071, 8), (1e-12, 1), (1, 100)])
def test_fraction_rounds_up(fraction, count):
    buffer = make_buffer(
        "plain", 100, sampler=TopKAdvantageSampler(fraction=fraction), batch_size=100
    )
    buffer.extend(ranked(World(2), 50))
    assert len(buffer.sample()) == count


def test_drop_last():
    buffer = make_buffer("ours", 40, sampler=TopKAdvantageSampler(10, drop_last=True), batch_size=4)
    buffer.extend(ranked(World(2), 20))
    assert [len(batch) for batch in buffer] == [4, 4]
    with pytest.raises(RuntimeError, match="drop_last"), pytest.warns(match="conflicting"):
        buffer.sample(11)


@pytest.mark.parametrize("kind", BUFFERS)
def test_any_change_selects_anew(kind):
    world, buffer = World(2), make_buffer(kind, 12, sampler=TopKAdvantageSampler(2), batch_size=1)
    buffer.extend(ranked(world, 6))
    buffer.sample()
    advantage = torch.zeros(6, 2, 1)
    advantage[0] = 1
    buffer.set_("advantage", advantage)
    assert set(epoch(buffer)) == {lane[0].uid for lane in world.lanes}
    buffer.empty()
    with pytest.raises(RuntimeError, match="empty"):
        buffer.sample()


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("memmap", [False, True])
@pytest.mark.parametrize("how", ["live", "loads", "state_dict", "pickle"])
@pytest.mark.filterwarnings("ignore:Loading the storage")
def test_unscored_steps_are_never_served(kind, memmap, how, tmp_path):
    if memmap and how == "pickle" and kind != "ours":
        pytest.skip("TorchRL cannot pickle a temporary memmap")

    def make():
        return make_buffer(kind, 12, memmap=memmap, sampler=TopKAdvantageSampler(99), batch_size=4)

    world, original = World(2), make()
    original.extend(world.rollout(6))
    scored(original).extend(world.rollout(2))
    buffer = (
        pickle.loads(pickle.dumps(original))
        if how == "pickle"
        else original
        if how == "live"
        else make()
    )
    if how == "loads":
        original.dumps(tmp_path)
        buffer.loads(tmp_path)
    elif how == "state_dict":
        buffer.load_state_dict(original.state_dict())
    buffer.extend(world.rollout(2))
    with pytest.raises(RuntimeError, match="8 steps are unscored.*refresh"):
        buffer.sample()
    assert trajectories(buffer)["state_value"].isnan().sum() == 8
    buffer.sampler.unscored = "skip"
    assert set(epoch(buffer)) == {step.uid for lane in world.lanes for step in lane[4:6]}
    assert len(epoch(scored(buffer))) == 12


@pytest.mark.parametrize("kind", BUFFERS)
def test_refilling_after_empty_is_unscored(kind):
    buffer = make_buffer(kind, 12, sampler=TopKAdvantageSampler(3), batch_size=3)
    buffer.extend(World(2).rollout(6))
    scored(buffer).empty()
    buffer.extend(World(2).rollout(6))
    with pytest.raises(RuntimeError, match="12 steps are unscored"):
        buffer.sample()


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("from_the_start", [False, True])
def test_columns_that_the_data_brings_are_never_stale(kind, from_the_start):
    world, buffer = World(2), make_buffer(kind, 12, sampler=TopKAdvantageSampler(1), batch_size=1)
    buffer.extend(ranked(world, 6) if from_the_start else world.rollout(6))
    data = ranked(world, 2)
    data["advantage"] *= 1000
    scored(buffer).extend(data)
    assert buffer.sample()["advantage"] == data["advantage"].max()


def test_errors_name_their_cause():
    buffer = make_buffer("plain", 12, sampler=TopKAdvantageSampler(1), batch_size=1)
    data = World(2).rollout(3)
    buffer.extend(data)
    with pytest.raises(KeyError, match="advantage.*refresh"):
        buffer.sample()
    data["advantage"] = torch.tensor([[1, float("nan"), 2], [0, 0, float("nan")]])
    data[MASK] = torch.tensor([[True, False, True], [True] * 3])
    buffer = make_buffer("plain", 12, sampler=TopKAdvantageSampler(1), batch_size=1)
    buffer.extend(data)
    with pytest.raises(ValueError, match="NaN at 1 steps"):
        buffer.sample()
    for bad in (
        {},
        {"k": 1, "fraction": 0.5},
        {"k": 0},
        {"fraction": 0},
        {"k": 1, "unscored": "no"},
    ):
        with pytest.raises(ValueError):
            TopKAdvantageSampler(**bad)


@pytest.mark.parametrize("kind", BUFFERS)
def test_resumes_in_mid_epoch(kind, tmp_path):
    buffer, twin = [
        make_buffer(
            kind, 40, sampler=TopKAdvantageSampler(20), batch_size=3, generator=seeded(seed)
        )
        for seed in (0, 1)
    ]
    buffer.extend(World(2).rollout(20))
    scored(buffer).sample()
    buffer.dumps(tmp_path)
    twin.loads(tmp_path)
    assert [uids(twin.sample()) for _ in range(12)] == [uids(buffer.sample()) for _ in range(12)]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
def test_an_epoch_makes_no_host_sync(device):
    buffer = make_buffer("ours", 40, device, sampler=TopKAdvantageSampler(20), batch_size=4)
    buffer.extend(ranked(World(2), 20))
    buffer.sample()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(buffer)) == 4
    finally:
        torch.cuda.set_sync_debug_mode("default")
