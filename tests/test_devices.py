"""Data, modules, indices and generators on any mix of devices give the one-device result."""

import pytest
import torch
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import RandomSampler, SamplerWithoutReplacement, SliceSampler
from torchrl.envs import Compose, GymEnv
from torchrl.modules import ValueOperator

from tests.conftest import ON_GPU
from tests.world import (
    BUFFERS,
    World,
    assert_near,
    assert_same,
    discrete_actor,
    make_buffer,
    seeded,
)
from torchrl_traj import (
    GAETransform,
    HistoryWindows,
    Keys,
    NStep,
    Recorder,
    ReturnsTransform,
    RhoTransform,
    StepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    VTraceTransform,
    describe,
    plot,
    refresh,
    trajectories,
)
from torchrl_traj.buffer.batches import deliver

pytestmark = pytest.mark.quick_on_stand_ins
HISTORY = HistoryWindows({"observation": 2, "action": 1})
SCORE = Compose(RhoTransform(), ReturnsTransform(0.9, True), VTraceTransform(0.9))
# What lies on the second device.
MIXES = {
    "policy": lambda key: key in ("action", "action_log_prob"),
    "observations": lambda key: "observation" in key,
    "one flag": lambda key: key == ("next", "done"),
    "reward": lambda key: "reward" in key,
    "all": lambda key: True,
}


def rollout():
    data = World(2, is_init=True, ids=True, padding=0.1).rollout(9)
    return data.update({"action": data["action"] % 2, "action_log_prob": -torch.rand(2, 9)})


def models(device):
    torch.manual_seed(0)
    actor, critic = discrete_actor(nn.Linear(1, 2)), ValueOperator(nn.Linear(1, 1))
    return {"actor": actor.to(device), "critic": critic.to(device)}


@pytest.fixture(params=MIXES)
def pair(request, second):
    """A rollout on the CPU, and the same one on two devices."""
    data = rollout()
    mixed = data.clone()
    for key in filter(MIXES[request.param], data.keys(True, True)):
        mixed[key] = data[key].to(second)
    return data, mixed


def assert_close(found, expected):
    for key, value in expected.items(True, True):
        assert_near(found[key], value, 1e-4)


def test_the_second_device_refuses_to_mix(second):
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2) + torch.ones(2, device=second)


def test_writes_go_to_the_store(pair, device):
    buffers = [
        TrajectoryBuffer(16, device=where, history=HISTORY, store_once=["observation"])
        for where in ("cpu", device)
    ]
    for buffer, data in zip(buffers, pair):
        buffer.extend(HISTORY.build(data[:, :5]).set("collector", data[:, :5]["collector"]))
        buffer.extend(data[:, 5:8])
        buffer.add(data[:, 8])
    assert_same(*map(trajectories, buffers))
    assert {x.device for x in buffers[1].sample(3).values(True, True)} == {torch.device(device)}


def test_refresh_puts_results_beside_the_reward(pair, device):
    data, mixed = pair
    before = {key: x.device for key, x in mixed.items(True, True)}
    refresh(mixed, **models(device), transform=SCORE)
    assert_close(mixed, refresh(data, **models("cpu"), transform=SCORE))
    for key, x in mixed.items(True, True):
        assert x.device == before.get(key, before["next", "reward"]), key


def test_transforms_put_results_beside_the_reward(pair, second):
    data, mixed = pair
    refresh(data, **models("cpu"))
    for key in ("state_value", ("next", "state_value"), "target_log_prob"):
        mixed[key] = data[key].to(second)
    assert_close(SCORE(mixed), SCORE(data))
    assert mixed["rho"].device == mixed["advantage"].device == mixed["next", "reward"].device


@pytest.mark.parametrize("windows", [HISTORY, NStep(3, 0.5)], ids=["history", "n_step"])
def test_windows(pair, windows, device):
    data, mixed = pair
    assert_same(windows.build(mixed), windows.build(data))
    index = torch.tensor([1, 0]), torch.tensor([4, 7])
    assert_same(windows.build(mixed, (index[0].to(device), index[1])), windows.build(data, index))


def test_describe_and_plot(pair):
    assert describe(pair[1]) == describe(pair[0])
    pictures = [plot(data).axes[0].images[0].get_array() for data in pair]
    assert (pictures[0] == pictures[1]).all()


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("stored_there", [False, True])
def test_a_store_is_scored_by_modules_elsewhere(kind, stored_there, second):
    store, modules = (second, "cpu") if stored_there else ("cpu", second)
    data, buffer = rollout(), make_buffer(kind, 18, store)
    buffer.extend(data.clone())
    refresh(buffer, **models(modules), transform=SCORE)
    assert_close(trajectories(buffer), refresh(data, **models("cpu"), transform=SCORE))
    assert trajectories(buffer)["advantage"].device == torch.device(store)
    assert "unmasked" in describe(buffer) and plot(buffer, k=2).axes


@pytest.mark.parametrize(
    "sampler",
    [
        StepSampler,
        lambda: StepSampler(replacement=False),
        lambda: TopKAdvantageSampler(6),
        lambda: TrajectorySliceSampler(2, burn_in=1, pad=True),
        RandomSampler,
        SamplerWithoutReplacement,
        lambda: SliceSampler(slice_len=2, end_key=("next", "done"), strict_length=False),
    ],
)
@pytest.mark.parametrize("source", ["cpu", pytest.param("cuda", marks=ON_GPU)])
def test_a_generator_serves_a_store_anywhere(sampler, source, device):
    data, batches = refresh(rollout(), **models("cpu"), transform=SCORE), []
    for _ in range(2):
        generator = torch.Generator(source).manual_seed(3)
        buffer = TrajectoryBuffer(18, device=device, sampler=sampler(), generator=generator)
        buffer.extend(data)
        batches.append([buffer.sample(4), *buffer.loader(4, reuse="random")])
    for first, again in zip(*batches, strict=True):
        assert first["observation"].device == torch.device(device)
        assert_same(first, again)


def test_indices_and_edits_from_another_device(second, device):
    there = "cpu" if device == second else second
    data, buffer = rollout(), TrajectoryBuffer(18, device=device)
    buffer.extend(data)
    lanes, rows = torch.tensor([1, 0], device=there), torch.tensor([2, 5], device=there)
    assert_same(buffer[lanes, rows], data[[1, 0], [2, 5]])
    buffer.set_at_("action", torch.tensor([7, 8], device=there), (rows, lanes))
    buffer[lanes, rows + 1] = buffer[lanes, rows].select("action").to(there)
    assert buffer[lanes, rows + 1]["action"].tolist() == [7, 8]
    buffer.set_("action", torch.full((9, 2), 4, device=there))
    assert (buffer["action"] == 4).all()


@pytest.mark.parametrize("how", ["dumps", "state_dict", "sum"])
@pytest.mark.parametrize("from_there", [False, True])
def test_a_checkpoint_loads_on_another_device(how, from_there, second, tmp_path):
    old, new = [
        TrajectoryBuffer(
            18,
            device=where,
            sampler=TopKAdvantageSampler(8),
            history=HISTORY,
            store_once=["observation"],
            generator=seeded(),
        )
        for where in ([second, "cpu"] if from_there else ["cpu", second])
    ]
    old.extend(rollout())
    refresh(old, critic=models("cpu")["critic"], transform=GAETransform(0.9, 0.9)).sample(4)
    if how == "dumps":
        old.dumps(tmp_path)
        new.loads(tmp_path)
    elif how == "state_dict":
        new.load_state_dict(old.state_dict())
    else:
        new = new + old
    assert_same(trajectories(new), trajectories(old))
    assert trajectories(new)["action"].device != trajectories(old)["action"].device
    if how != "sum":
        assert_same(new.sample(4), old.sample(4))


@pytest.mark.parametrize("first", [False, True])
def test_a_recorder_and_a_stacker_take_either_device(first, second):
    buffer, stacker = TrajectoryBuffer(9), HISTORY.stacker(2)
    recorder = Recorder(2, buffer)
    for step, there in enumerate([first, not first, first]):
        where = second if there else "cpu"
        x, action = torch.full((2, 1), float(step)), torch.tensor([0, 1], device=where)
        windows = stacker.push({"observation": x.to(where), "action": action.cpu()})
        stacker.reset(torch.tensor([False, True], device=where))
        recorder.append(
            observation=x,
            action=action,
            reward=None if step else torch.ones(2, device=where),
            next_observation=x.to(where) + 1,
            terminated=[False, False],
            truncated=action == 2,
            env_ids=action,
        )
    for lane in (0, 1):
        recorder.set_rewards(lane, torch.tensor([2.0, 3.0], device=second))
    assert "6 unmasked" in describe(recorder)
    recorder.flush()
    assert buffer["next", "reward"].flatten().tolist() == [1, 2, 3] * 2
    assert windows["observation_history"].flatten().tolist() == [1, 2, 0, 2]


@pytest.mark.parametrize("policy_device", [pytest.param("cuda", marks=ON_GPU)])
def test_a_cpu_environment_with_a_gpu_policy(policy_device, device):
    history = HistoryWindows({"observation": 3, "action": 1})
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    buffer = TrajectoryBuffer(99, device=device, history=history, store_once=["observation"])
    for data in Collector(
        env.append_transform(history.transform()),
        discrete_actor(nn.Linear(4, 2)).to(policy_device),
        frames_per_batch=30,
        total_frames=90,
        policy_device=policy_device,
    ):
        buffer.extend(data)
    assert_same(trajectories(buffer)[0, -30:].select(*data.keys(True, True)), data)


def test_a_batch_that_a_transform_has_moved_is_not_pinned(second):
    buffer = TrajectoryBuffer(10, pin_memory=True, transform=lambda batch: batch.to(second))
    batch = World(2).rollout(3).to("cpu")
    assert deliver(buffer, Keys(), batch)["observation"].device == torch.device(second)
