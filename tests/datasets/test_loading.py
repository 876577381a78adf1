"""``from_episodes``, ``next_keys``, and the forms that episodes come in."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage
from torchrl.envs import GymEnv, InitTracker, TransformedEnv

from tests.world import World, assert_same
from torchrl_traj import (
    FutureWindows,
    HistoryWindows,
    TrajectoryBuffer,
    episode_table,
    episodes,
    trajectories,
)


def clean(length, first=0, terminated=True):
    seen = torch.arange(first, first + length + 1.0)[:, None]
    last = (torch.arange(length) == length - 1)[:, None]
    after = {"observation": seen[1:], "reward": seen[1:] / 2, "done": last}
    after |= {"terminated": last & terminated, "truncated": last & (not terminated)}
    action = torch.arange(length)
    return TensorDict(observation=seen[:-1], action=action, next=after, batch_size=[length])


def minari(episode):
    after = episode["next"]
    return {
        "observations": torch.cat([episode["observation"], after["observation"][-1:]]).numpy(),
        "actions": episode["action"].numpy(),
        "rewards": after["reward"][:, 0].double().numpy(),
        "terminations": after["terminated"][:, 0].numpy(),
        "truncations": after["truncated"][:, 0].numpy(),
    }


def d4rl(episode):
    after = episode["next"]
    return {
        "observations": episode["observation"].numpy(),
        "next_observations": after["observation"].numpy(),
        "actions": episode["action"].tolist(),
        "rewards": after["reward"][:, 0].tolist(),
        "terminals": after["terminated"][:, 0].float().numpy(),
        "timeouts": after["truncated"].long().numpy(),
    }


def untidy(episode):
    episode = episode.clone()
    episode["next", "reward"] = episode["next", "reward"][:, 0].double()
    episode["next", "done"] = episode["next", "done"][:, 0].long()
    episode["next", "terminated"] = episode["next", "terminated"].float()
    return episode.exclude(("next", "truncated"))


def at_root(episode):
    outcomes = episode["next"].exclude("observation", "done")
    return episode.exclude(*[("next", key) for key in (*outcomes.keys(), "done")]).update(outcomes)


FORMS = [
    TensorDict.to_dict,
    lambda episode: episode.numpy(),
    lambda episode: {**episode},
    lambda episode: SimpleNamespace(id=0, infos={}, **minari(episode)),
    minari,
    d4rl,
    lambda episode: TensorDict(d4rl(episode), [len(episode)]),
    untidy,
    at_root,
]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_buffer_of_the_clean_one(form):
    dataset = [clean(3), clean(1, 10), clean(4, 20, terminated=False)]
    expected = trajectories(TrajectoryBuffer.from_episodes(dataset))
    assert_same(expected.exclude("collector")[0], torch.cat(dataset))
    assert_same(trajectories(TrajectoryBuffer.from_episodes(map(form, dataset))), expected)
    mixed = TrajectoryBuffer(8)
    mixed.add_episodes([dataset[0], *map(form, dataset[1:])])
    assert_same(trajectories(mixed), expected)


@pytest.mark.parametrize("lanes", [1, 2])
def test_one_flat_dict_is_split_by_its_flags(lanes):
    dataset = [clean(3), clean(1, 10), clean(4, 20, terminated=False)]
    flat = TrajectoryBuffer.from_episodes(d4rl(torch.cat(dataset)), num_envs=lanes)
    assert_same(
        trajectories(flat), trajectories(TrajectoryBuffer.from_episodes(dataset, num_envs=lanes))
    )


def test_a_buffer_is_just_large_enough_and_loses_no_step(device):
    @given(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(1, 4), st.booleans())
    def check(lengths, lanes, history):
        dataset = [clean(length, 10 * n, n % 2 == 0) for n, length in enumerate(lengths)]
        options = {"history": HistoryWindows({"observation": 3})} if history else {}
        buffer = TrajectoryBuffer.from_episodes(dataset, num_envs=lanes, device=device, **options)
        found = sorted(episodes(buffer), key=lambda x: float(x["observation"][0]))
        assert list(map(len, found)) == lengths
        for one, expected in zip(found, dataset):
            assert_same(one.cpu().select(*expected.keys(True, True)), expected)
        slack = (lanes - 1) * max(lengths) + 3 * lanes * history
        assert buffer.storage.max_size <= sum(lengths) + slack

    check()


def test_a_generator_may_fill_the_same_arrays_again():
    def refilled():
        episode = {"action": np.zeros(2)}
        for episode["action"][:] in range(3):
            yield episode

    assert TrajectoryBuffer.from_episodes(refilled())["action"].tolist() == [[0, 0, 1, 1, 2, 2]]


def test_overwriting_its_own_steps_names_the_capacity_needed():
    dataset = [clean(5, 10 * n) for n in range(5)]
    with pytest.raises(ValueError, match="at least 40"):
        TrajectoryBuffer(25, num_envs=4).add_episodes(dataset)
    with pytest.raises(ValueError, match="at least 40"):
        TrajectoryBuffer.from_episodes(dataset, capacity=25, num_envs=4)
    assert TrajectoryBuffer.from_episodes(dataset, capacity=40, num_envs=4).sizes == [25]


@pytest.mark.parametrize("form", [dict, lambda x: TensorDict(x, [4])])
def test_without_next_keys_the_last_action_is_kept(form):
    demonstration = form({"observation": torch.zeros(4, 2), "action": torch.arange(4)})
    buffer = TrajectoryBuffer(8, future=FutureWindows({"action": 4}))
    buffer.add_episodes([demonstration] * 2, next_keys=())
    data = trajectories(buffer)[0]
    assert data["action_future"][0].tolist() == [0, 1, 2, 3] and data["action_future_mask"][0].all()
    assert data["action_future_mask"][3].tolist() == [True, False, False, False]
    assert data["next", "truncated"].view(-1).tolist() == [False, False, False, True] * 2
    assert not data["next", "terminated"].any() and ("next", "observation") not in data


def test_next_keys_name_the_observations():
    steps = torch.arange(3.0)
    episode = {"image": steps, "robot": {"qpos": -steps}, "action": steps, "done": [0, 0, 1]}
    buffer = TrajectoryBuffer.from_episodes([episode], next_keys=["image", "robot"])
    assert buffer["next", "image"].tolist() == [[1, 2, 2]]
    assert buffer["next", "robot", "qpos"].tolist() == [[-1, -2, -2]]
    assert ("next", "action") not in trajectories(buffer)
    dropped = TrajectoryBuffer.from_episodes([minari(clean(3))], next_keys=())
    assert len(dropped) == 3 and ("next", "observation") not in trajectories(dropped)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rewards": np.zeros(4)}, ValueError, "'reward' has 4 entries, but 'action' has 3"),
        ({"observations": np.zeros((5, 1))}, ValueError, "'observation' has 5 entries"),
        ({"observations": np.zeros((4, 2), "f")}, ValueError, "'observation' has shape.*Reshape"),
        ({"terminations": [0, 0, 0.5]}, ValueError, "'terminated'.* must be 0 or 1"),
        ({"extra": [object()] * 3}, TypeError, "'extra' must be a tensor"),
        ({"extra": [0] * 3}, ValueError, "has 'extra', which earlier steps lack"),
        ({"terminals": [0] * 3}, KeyError, "both mean 'terminated'"),
    ],
)
def test_an_error_names_the_episode_and_the_key(change, error, message):
    dataset = [minari(clean(3)), minari(clean(3)) | change]
    with pytest.raises(error, match=f"Episode 1 was refused.*{message}"):
        TrajectoryBuffer.from_episodes(dataset)
    buffer = TrajectoryBuffer(10)
    with pytest.raises(error, match=f"Episode 1 was refused.*{message}"):
        buffer.add_episodes(dataset)
    assert len(buffer) == 3


def test_one_reward_or_end_flag_is_the_last_steps():
    episode = {"action": [0, 1, 2], "reward": 5, "terminated": True, "robot": 7}
    buffer = TrajectoryBuffer.from_episodes([episode])
    assert buffer["next", "reward"].view(-1).tolist() == [0, 0, 5]
    assert buffer["next", "done"].view(-1).tolist() == [False, False, True]
    assert buffer["robot"].tolist() == [[7, 7, 7]]


def test_a_constant_among_observations_gets_a_next_one_and_later_episodes_follow():
    episode = {"action": [0, 1], "obs": {"mission": "go", "x": np.arange(3.0)}}
    assert TrajectoryBuffer.from_episodes([episode])["next", "obs", "mission"] == [["go", "go"]]
    buffer = TrajectoryBuffer.from_episodes([episode], next_keys=(), capacity=4)
    buffer.add_episodes([episode])
    assert buffer["obs", "x"].tolist() == [[0, 1, 0, 1]]


def test_a_tuple_space_of_minari_is_a_group():
    fields = minari(clean(2)) | {"observations": (np.arange(3), np.arange(3) + 10, np.zeros(3))}
    buffer = TrajectoryBuffer.from_episodes([SimpleNamespace(infos=None, **fields)])
    assert buffer["next", "observation", "1"].tolist() == [[11, 12]]


def test_episodes_come_from_files(tmp_path):
    h5py = pytest.importorskip("h5py")
    expected = trajectories(TrajectoryBuffer.from_episodes([clean(3)]))
    np.savez(tmp_path / "demo.npz", **minari(clean(3)))
    with h5py.File(tmp_path / "demos.h5", "w") as file:
        file.create_group("demo_0").update(minari(clean(3)))
        for dataset in (map(np.load, tmp_path.glob("*.npz")), file.values(), [*file.values()]):
            assert_same(trajectories(TrajectoryBuffer.from_episodes(dataset)), expected)
        with pytest.raises(TypeError, match=r"values\(\)"):
            TrajectoryBuffer.from_episodes(file)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="at least one step"):
        TrajectoryBuffer.from_episodes([])
    with pytest.raises(ValueError, match=r"not terminated.*next_keys=\(\)"):
        TrajectoryBuffer.from_episodes([{"observation": [0.0], "action": [0]}])
    with pytest.raises(KeyError, match="next_keys names 'image'"):
        TrajectoryBuffer.from_episodes([clean(2)], next_keys=["image"])


@pytest.mark.parametrize("form", [minari, lambda x: x.exclude(("next", "done"))])
def test_a_collectors_rollouts_follow_a_dataset(form):
    env = TransformedEnv(GymEnv("CartPole-v1", categorical_action_encoding=True), InitTracker())
    demonstration = env.rollout(500).exclude("done", "terminated", "truncated", "is_init")
    demonstration.del_(("next", "is_init"))
    buffer = TrajectoryBuffer(1000)
    buffer.add_episodes([form(demonstration)] * 2)
    collector = Collector(
        env, frames_per_batch=60, total_frames=60, auto_register_policy_transforms=False
    )
    buffer.extend(live := next(iter(collector)))
    collector.shutdown()
    buffer.add_episodes([form(demonstration)])
    table, length = episode_table(buffer), len(demonstration)
    assert table["length"][[0, 1, -1]].tolist() == [length] * 3 and table["whole"][[0, 1, -1]].all()
    data = trajectories(buffer)[0]
    assert_same(data[2 * length : -length].select(*live.keys(True, True)), live)
    assert data["next", "done"].sum() == 3 + live["next", "done"].sum()
    assert data["is_init"].sum() == len(table) and not data["done"].any()


def test_flags_that_were_made_up_bind_no_later_write():
    bare = clean(2).select("observation", "action", ("next", "observation"))
    buffer = TrajectoryBuffer(10)
    buffer.add_episodes([bare])
    buffer.extend(bare[None])
    buffer.extend(bare.clone().set(("next", "done"), torch.tensor([[False], [True]]))[None])
    assert buffer["next", "truncated"].view(-1).tolist() == [0, 1, 0, 0, 0, 0]
    assert buffer["next", "terminated"].view(-1).tolist() == [0, 0, 0, 0, 0, 1]


def test_lanes_that_episodes_set_are_explained():
    buffer = TrajectoryBuffer.from_episodes([clean(2)], capacity=100)
    with pytest.raises(ValueError, match="num_envs=4"):
        buffer.extend(World(4).rollout(2))


def test_a_scratch_dir_that_was_used_names_existsok(tmp_path):
    def build(**options):
        storage = LazyMemmapStorage(8, ndim=2, scratch_dir=tmp_path / "scratch", **options)
        return TrajectoryBuffer(storage=storage)

    first = build()
    first.add_episodes([clean(3)])
    first.dumps(tmp_path / "saved")
    with pytest.raises(RuntimeError, match="existsok=True"):
        build().loads(tmp_path / "saved")
    (second := build(existsok=True)).loads(tmp_path / "saved")
    assert_same(trajectories(second).exclude("collector")[0], clean(3))
