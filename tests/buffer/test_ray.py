"""Against a real local Ray."""

import sys
from pathlib import Path

import pytest
import torch

from tests import reference
from tests.counting import HISTORY, check, make_env, score
from tests.local_ray import local_ray
from tests.world import World, assert_near, assert_same, identity_critic, seeded, uids
from torchrl_traj import (
    GAETransform,
    Goal,
    MixedBuffer,
    NStep,
    PrioritizedStepSampler,
    Recorder,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    describe,
    episode_table,
    episodes,
    refresh,
    statistics,
    trajectories,
)

pytest.importorskip("ray")


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _ray():
    with local_ray():
        yield


def test_the_ray_of_these_tests_listens_on_loopback_and_has_no_need_to_ask_where_it_runs():
    psutil = sys.modules["psutil"]  # Ray brings its own.
    servers = psutil.Process().children(recursive=True)
    sockets = [x for server in servers for x in server.net_connections() if x.status == "LISTEN"]
    assert sockets and {x.laddr.ip for x in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    (head,) = [server for server in servers if server.name() == "gcs_server"]
    assert Path(head.environ()["HOME"], "ray_bootstrap_config.yaml").exists()


@pytest.fixture
def hosted():
    buffers = []

    def make(*args, **options):
        buffers.append(TrajectoryBuffer(*args, service_backend="ray", **options))
        return buffers[-1]

    yield make
    for buffer in buffers:
        buffer.shutdown()


def test_a_hosted_buffer_acts_like_a_local_one(hosted, tmp_path):
    options = {"history": HISTORY, "n_step": NStep(2, 0.5), "batch_size": 4, "max_rollouts": 2}
    remote, local = [
        make(20, sampler=TopKAdvantageSampler(6), generator=seeded(), **options)
        for make in (hosted, TrajectoryBuffer)
    ]
    world = World(2)
    for data in [world.rollout(4) for _ in range(3)]:
        for buffer in (remote, local):
            buffer.extend(data)
            refresh(buffer, critic=identity_critic(), transform=GAETransform(0.5, 1.0))
    expected = [reference.gae(lane, 0.5, 1.0, reach=2) for lane in world.held(8)]
    assert_near(trajectories(remote)["advantage"], expected)
    assert (remote.sizes, len(remote), describe(remote)) == ([8, 8], 16, describe(local))
    assert_same(remote.sample(), local.sample())
    assert_same(torch.cat(list(remote.loader(2))), torch.cat(list(local.loader(2))))
    remote.dumps(tmp_path)
    with pytest.raises(ValueError, match="3 lanes"):
        remote.extend(World(3).rollout(1))
    remote.empty()
    remote.loads(tmp_path)
    assert_same(remote.sample(), local.sample())


@pytest.mark.parametrize("where", ["actor", "driver"])
def test_ray_collectors_feed_a_buffer(where, hosted):
    from torchrl.collectors.distributed import RayCollector

    make = hosted if where == "actor" else TrajectoryBuffer
    buffer = make(120, sampler=TrajectorySliceSampler(3), history=HISTORY)
    collector = RayCollector(
        [make_env] * 2,
        frames_per_batch=20,
        total_frames=200,
        sync=True,
        weight_sync_schemes={},
        remote_configs={"num_cpus": 1},
        replay_buffer=buffer if where == "actor" else None,
    )
    for data in collector:
        if where == "driver":
            buffer.extend(data)
    collector.shutdown()
    score(buffer)
    batch = buffer.sample(300)
    check(batch)
    assert len(buffer) == 120 and (batch["observation"].diff(dim=1) == 1).all()


def test_a_recorder_writes_one_growing_rollout(hosted):
    buffer = hosted(20)
    recorder = Recorder(1, buffer, flush_every=2)
    for x in range(6):
        recorder.append(
            observation=[x], action=[0], reward=[1], next_observation=[x + 1], terminated=[False]
        )
    assert buffer.sizes == [6]


def test_priorities_and_write_back_reach_the_actor():
    hosted = TrajectoryBuffer(
        20, sampler=PrioritizedStepSampler(1.0, eps=0.0), service_backend="ray"
    )
    hosted.extend(World(2).rollout(2))
    for handle in (hosted, hosted.client()):
        batch = handle.sample(200)
        chosen = batch["action"] == batch["action"][0]
        handle.update_tensordict_priority(batch.set("td_error", chosen))
        handle.write_back(batch.set("latent", batch["action"] * 2), "latent")
        after = handle.sample(50)
        assert after["latent"].unique().tolist() == [2 * batch["action"][0]]
    hosted.update_priority(batch["index"], 0.0)
    assert len(hosted.sample(50)["action"].unique()) == 4
    hosted.shutdown()


def test_episodes_go_in_and_come_out():
    hosted, data = TrajectoryBuffer(40, num_envs=2, service_backend="ray"), World(1).rollout(20)
    hosted.add_episodes(episodes(data))
    assert sorted(map(uids, episodes(hosted))) == sorted(map(uids, episodes(data)))
    hosted.shutdown()


def test_a_dataset_with_text():
    dataset = [{"action": [1.0, 3.0], "task": "lift"}, {"action": [5.0], "task": "push"}]
    hosted = TrajectoryBuffer.from_episodes(dataset, service_backend="ray")
    batch = hosted.sample(8)
    assert list(batch["task"]) == ["push" if x == 5 else "lift" for x in batch["action"]]
    assert list(episode_table(hosted)["task"]) == ["lift", "push"]
    assert statistics(hosted, "action")["action", "mean"] == 3
    with pytest.raises(ValueError, match="capacity of at least 9"):
        hosted.add_episodes(dataset * 2, next_keys=())
    with pytest.raises(TypeError, match="from_episodes"):
        hosted.subset([0])
    hosted.shutdown()


def test_out_is_filled_in_this_process(hosted):
    remote, local = [make(20, generator=seeded()) for make in (hosted, TrajectoryBuffer)]
    for buffer in (remote, local):
        buffer.extend(World(2).rollout(8))
    out = local.copy().sample(4).select("action", ("next", "reward"))
    address, keys = out["action"].data_ptr(), list(out.keys(True, True))
    for client in (remote, remote.client()):
        assert client.sample(out=out) is out
        assert_same(out, local.sample(4).select(*keys))
    with pytest.raises(ValueError, match="'extra', which this draw does not give"):
        remote.sample(out=out.copy().set("extra", torch.zeros(4)))
    for batch, expected in zip(remote.loader(out=out), local.loader(4), strict=True):
        assert batch is out and out["action"].data_ptr() == address
        assert_same(out, expected.select(*keys))


def test_goals_and_a_mix(hosted):
    goal = Goal("observation", current=1, reward=lambda achieved, goal: achieved - goal)
    remote = hosted(20, goals={"goal": goal}, sampler=PrioritizedStepSampler(alpha=1.0))
    local = TrajectoryBuffer(20, goals={"goal": goal})
    for buffer in (remote, local):
        buffer.extend(World(2).rollout(5))
    mix = MixedBuffer({"remote": remote, "local": local}, {"remote": 0.5, "local": 0.5})
    batch = mix.sample(2)
    assert torch.equal(batch["next", "reward"], batch["next", "observation"] - batch["observation"])
    mix.update_tensordict_priority(batch.set("td_error", torch.full([2], 1e9)))
    mix.write_back(batch, "td_error")
    assert set(uids(remote.sample(9))) == set(uids(batch[batch["source"] == 0]))
    assert trajectories(remote)["td_error"].nansum() == 1e9
