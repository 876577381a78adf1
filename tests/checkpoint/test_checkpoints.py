import copy
import io
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torchrl.checkpoint import Checkpoint
from torchrl.data import PrioritizedSampler, SamplerWithoutReplacement

from tests.world import World, assert_same, identity_critic, make_buffer, seeded, uids
from torchrl_traj import (
    GAETransform,
    HistoryWindows,
    NStep,
    Recorder,
    StepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    refresh,
    trajectories,
)

SAVED = Path(__file__).parent / "version_1"


def score(buffer):
    refresh(buffer, critic=identity_critic(), transform=GAETransform(0.5, 1.0))


def build(sampler=None, seed=0, capacity=24, **options):
    options = {
        "history": HistoryWindows({"observation": 2}),
        "store_once": ["observation"],
        "max_rollouts": 3,
    } | options
    sampler = sampler or TopKAdvantageSampler(9, unscored="skip")
    return make_buffer(
        "ours", capacity, sampler=sampler, batch_size=4, generator=seeded(seed), **options
    )


def write_unscored(buffer, data):
    buffer.extend(data)
    if isinstance(buffer.sampler, SamplerWithoutReplacement):  # it cannot pass over unscored steps
        score(buffer)


def in_mid_run(buffer):
    """Wrapped, cut, partly unscored, and in mid-epoch."""
    world = World(2, padding=0.1)
    for steps in (6, 5, 4):
        buffer.extend(world.rollout(steps), continues=steps != 4)
    score(buffer)
    write_unscored(buffer, world.rollout(2))
    buffer.sample()
    return world


def future(buffer, world):
    seen = [trajectories(buffer)] + [buffer.sample() for _ in range(4)]
    write_unscored(buffer, copy.deepcopy(world).rollout(3))
    seen += [trajectories(buffer), buffer.sample()]
    score(buffer)
    return [*seen, *buffer.loader(2), buffer.sample()]


def transfer(how, old, new, folder):
    if how == "dumps":
        old.dumps(folder)
        new.loads(folder)
    elif how == "state_dict":
        torch.save(old.state_dict(), stream := io.BytesIO())
        new.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    elif how in ("directory", "archive"):
        Checkpoint(format=how, part=old).save(folder / "run")
        Checkpoint(part=new).load(folder / "run")
    else:
        return pickle.loads(pickle.dumps(old)) if how == "pickle" else copy.deepcopy(old)
    return new


WAYS = ["dumps", "state_dict", "pickle", "deepcopy", "directory", "archive"]
SETUPS = {
    "topk": lambda: {"n_step": NStep(2, 0.9)},
    "prefetch": lambda: {"prefetch": 3},
    "memmap": lambda: {"memmap": True, "sampler": StepSampler(unscored="skip")},
    "slices": lambda: {"sampler": TrajectorySliceSampler(2, burn_in=1, pad=True, unscored="skip")},
    "stock": lambda: {"sampler": SamplerWithoutReplacement(), "max_rollouts": None},
}


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("setup", SETUPS)
def test_a_resumed_run_draws_what_an_unbroken_one_does(setup, how, tmp_path, device):
    if setup == "memmap" and device != "cpu":
        pytest.skip("a memmap is on the CPU")
    unbroken, stopped, new = [build(seed=s, device=device, **SETUPS[setup]()) for s in (0, 0, 9)]
    world, _ = in_mid_run(unbroken), in_mid_run(stopped)
    resumed = transfer(how, stopped, new, tmp_path)
    assert resumed.sizes == unbroken.sizes
    expected = future(unbroken, world)
    for buffer in (resumed, stopped):
        for found, wanted in zip(future(buffer, world), expected, strict=True):
            assert_same(found, wanted)


@pytest.mark.parametrize("how", WAYS)
def test_a_recorder_keeps_its_unwritten_steps(how, tmp_path):
    def step(recorder, x, reward):
        recorder.append(
            observation=[x, -x],
            action=[0, 1],
            reward=reward,
            next_observation=[x + 1, -x - 1],
            terminated=[x == 1, False],
        )

    old = Recorder(2)
    step(old, 1.0, [1.0, 2.0])
    step(old, 2.0, None)
    new = transfer(how, old, Recorder(2), tmp_path)
    for recorder in (old, new):
        recorder.set_rewards(0, [3.0])
        recorder.set_rewards(1, [4.0])
        step(recorder, 3.0, [5.0, 6.0])
    assert_same(new.to_tensordict(), old.to_tensordict())
    assert new.to_tensordict()["next", "reward"].flatten().tolist() == [1, 3, 5, 2, 4, 6]


def edit_manifest(folder, **changes):
    file = folder / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def largest(folder):
    return max(folder.glob("data-*/*.bin"), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: largest(f).write_bytes(largest(f).read_bytes()[:-1]), "truncated"),
        (lambda f: largest(f).write_bytes(largest(f).read_bytes()[::-1]), "checksum"),
        (lambda f: largest(f).unlink(), "missing"),
        (lambda f: (f / "manifest.json").write_text('{"format'), "truncated"),
        (lambda f: edit_manifest(f, batch_size=5), "checksum"),
        (lambda f: edit_manifest(f, version=3), "version 3.*Upgrade"),
        (lambda f: (shutil.rmtree(f), Recorder(2).dumps(f)), "not a torchrl_traj.TrajectoryBuffer"),
        (lambda f: shutil.rmtree(f), "not a checkpoint"),
        (lambda f: build(history=None).dumps(f), "its history"),
        (lambda f: build(store_once=()).dumps(f), "its store_once"),
        (lambda f: filled(build(capacity=30), World(2).rollout(3)).dumps(f), "capacity is 30"),
        (lambda f: filled(build(), World(3).rollout(3)).dumps(f), "lanes is 3"),
        (lambda f: filled(build(), World(2).rollout(3)).dumps(f), "lacks.*mask"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(spoil, message, tmp_path):
    buffer = build()
    world = in_mid_run(buffer)
    buffer.dumps(tmp_path)
    twin = buffer.copy()
    spoil(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        buffer.loads(tmp_path)
    for found, wanted in zip(future(buffer, world), future(twin, world), strict=True):
        assert_same(found, wanted)


def filled(buffer, data):
    buffer.extend(data)
    return buffer


@pytest.mark.parametrize("kind", ["plain", "tensordict"])
@pytest.mark.parametrize("how", ["dumps", "state_dict"])
@pytest.mark.parametrize("writes", [1, 3])
def test_a_stock_checkpoint_loads_with_its_write_head(kind, how, writes, tmp_path):
    world, stock = World(2), make_buffer(kind, 16)
    for _ in range(writes):
        stock.extend(world.rollout(3))
    buffer = transfer(how, stock, TrajectoryBuffer(16), tmp_path)
    buffer.extend(world.rollout(2))
    assert uids(trajectories(buffer)) == [[step.uid for step in lane] for lane in world.held(8)]


def test_priorities_survive(tmp_path):
    try:
        old, new = [make_buffer("ours", 8, sampler=PrioritizedSampler(8, 1, 1)) for _ in range(2)]
    except RuntimeError:
        pytest.skip("TorchRL's compiled extension does not load with this torch")
    data = World(2).rollout(4)
    old.extend(data.set("td_error", (data["action"] == data["action"][1, 2]) * 1e6))
    for buffer in (old, transfer("dumps", old, new, tmp_path)):
        assert set(buffer.sample(20)["action"].tolist()) == {data["action"][1, 2].item()}


@pytest.mark.parametrize("source", ["buffer", "buffer.pickle"])
def test_version_1_still_opens(source):
    """Never regenerate these files: they stand for what users have saved."""
    expected, buffer = build(n_step=NStep(2, 0.9)), build(seed=9, n_step=NStep(5, 0.1))
    world = in_mid_run(expected)
    if source == "buffer":
        buffer.loads(SAVED / source)
    else:
        buffer = pickle.loads((SAVED / source).read_bytes())
    assert (buffer.sizes, buffer.n_step.n) == (expected.sizes, 2)
    for found, wanted in zip(future(buffer, world), future(expected, world), strict=True):
        assert_same(found, wanted)


def test_a_version_1_recorder_still_opens():
    recorder = Recorder(2)
    recorder.loads(SAVED / "recorder")
    recorder.set_rewards(1, [7.0])
    data = recorder.to_tensordict(flat=True)
    assert data["observation"].tolist() == [1, 2, 4]
    assert data["next", "reward"].flatten().tolist() == [5, 6, 7]
    assert data["collector", "traj_ids"].tolist() == [0, 1, 3]


def test_version_1_pickles_of_the_other_parts_still_work():
    slices, steps, score, recorder = pickle.loads((SAVED / "parts.pickle").read_bytes())
    data = World(2, ending=0).rollout(5).set("action_log_prob", torch.zeros(2, 5))
    buffer = filled(
        TrajectoryBuffer(10, sampler=slices), data.set("target_log_prob", torch.zeros(2, 5))
    )
    refresh(buffer, critic=identity_critic(), transform=score)
    assert buffer.sample(4)["value_target"].shape == (2, 3, 1)
    buffer.set_sampler(steps)
    assert sorted(uids(buffer.sample(10))) == sorted(uids(data.reshape(-1)))
    assert recorder.to_tensordict()["observation"].tolist() == [[1], [2]]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_generator_of_an_absent_card_does_not_stop_a_load():
    saved, loaded = build(StepSampler()), build(StepSampler())
    saved.extend(World(2).rollout(5))
    state = saved.state_dict()
    state["generator"] = {"device": "cuda:0", "state": torch.zeros(16, dtype=torch.uint8)}
    with pytest.warns(UserWarning, match="generator is for cuda:0"):
        loaded.load_state_dict(state)
    assert_same(loaded.sample(), saved.sample())
