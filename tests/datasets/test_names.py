"""Other projects' names give the buffer that the same episodes give under TorchRL's."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from tests.datasets import lerobot
from tests.world import assert_same
from torchrl_traj import (
    HistoryWindows,
    Keys,
    NStep,
    TrajectoryBuffer,
    episode_table,
    episodes,
    statistics,
    trajectories,
)

NAN = float("nan")
# States, and whether the last is terminal. An action is ten times the state that it leads to.
EPISODES = [([0, 1, 2, 3], True), ([10, 11, 12], False), ([20, 21, 22], True)]


def floats(*parts):
    return np.concatenate([np.atleast_1d(part) for part in parts]).astype(np.float32)


def at_last(count, flag=True):
    return (np.arange(count) == count - 1) & flag


def steps(states, **flags):
    x = floats(states)
    return {
        "observations": x[:-1],
        "next_observations": x[1:],
        "actions": 10 * x[1:],
        "rewards": x[1:],
    } | {name: at_last(len(x) - 1, flag) for name, flag in flags.items()}


def d4rl(states, ended):
    return steps(states, terminals=ended, timeouts=not ended)


def lerobot_with_time_limits(states, ended):
    x, count = floats(states), len(states) - 1
    return {
        "observation": x[:-1],
        "next.observation": x[1:],
        "action": 10 * x[1:],
        "next.reward": x[1:],
        "next.done": at_last(count),
        "next.truncated": at_last(count, not ended),
    }


def joined(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def as_tensordict(data):
    return TensorDict(data, batch_size=[len(next(iter(data.values())))])


FORMS = {
    "dicts": list,
    "a generator": iter,
    "TensorDicts": lambda parts: list(map(as_tensordict, parts)),
    "one dict": joined,
    "one TensorDict": lambda parts: as_tensordict(joined(parts)),
}


def added(data, **options):
    buffer = TrajectoryBuffer(30, **options)
    buffer.add_episodes(data)
    return buffer


def lengths(buffer):
    return episode_table(buffer)["length"].tolist()


def check_clean(buffer, times=1):
    data = torch.cat(list(episodes(buffer))).cpu()
    following = [1, 2, 3, 11, 12, 21, 22] * times
    assert data["observation"].tolist() == [0, 1, 2, 10, 11, 20, 21] * times
    assert data["next", "observation"].tolist() == following
    assert data["next", "reward"].tolist() == [[x] for x in following]
    assert data["action"].tolist() == [10 * x for x in following]
    assert data["next", "terminated"].flatten().tolist() == [0, 0, 1, 0, 0, 0, 1] * times
    assert data["next", "truncated"].flatten().tolist() == [0, 0, 0, 0, 1, 0, 0] * times
    assert set(data.keys()) - {"collector"} == {"observation", "action", "next"}


@pytest.mark.parametrize("way_in", [TrajectoryBuffer.from_episodes, added])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", [d4rl, lerobot_with_time_limits])
def test_each_layout_gives_the_clean_buffer(layout, form, way_in):
    check_clean(way_in(FORMS[form]([layout(*episode) for episode in EPISODES])))


@pytest.mark.parametrize("keys", [None, Keys(traj_ids="episode_index")])
@pytest.mark.parametrize("form", [dict, as_tensordict])
def test_a_file_that_lerobot_wrote(keys, form):
    buffer = TrajectoryBuffer.from_episodes(form(lerobot.columns()), next_keys=(), keys=keys)
    assert lengths(buffer) == [9, 20, 1, 3, 14]
    assert buffer["dataset_index"].flatten().tolist() == list(range(47))
    assert_same(
        trajectories(TrajectoryBuffer.from_episodes(episodes(buffer), next_keys=(), keys=keys)),
        trajectories(buffer),
    )


def test_lerobot_s_done_decides_nothing_alone():
    """PushT sets it on the last two steps of each episode."""
    data = lerobot.columns()
    data["next.done"] = np.isin(np.arange(47), [7, 8, 27, 28])
    buffer = TrajectoryBuffer.from_episodes(data, next_keys=())
    assert lengths(buffer) == [9, 20, 1, 3, 14] and buffer["next.done"].sum() == 4
    with pytest.raises(ValueError, match="Add an entry 'terminated'"):
        TrajectoryBuffer.from_episodes(data, next_keys=["observation.state"])
    data["terminated"] = np.isin(np.arange(47), [8, 28, 29, 32, 46])
    assert episode_table(TrajectoryBuffer.from_episodes(data))["terminated"].all()


@pytest.mark.parametrize("keys", [None, Keys(is_init="episode_starts")])
def test_an_expert_file_of_stable_baselines(tmp_path, keys):
    starts = np.array([1, 0, 0, 1, 0], dtype=bool)
    arrays = {"obs": np.arange(5.0), "actions": np.ones((5, 1)), "rewards": np.ones(5)}
    np.savez(tmp_path / "expert.npz", **arrays, episode_starts=starts, episode_returns=[3.0, 2.0])
    with np.load(tmp_path / "expert.npz") as file:
        buffer = TrajectoryBuffer.from_episodes(file, next_keys=(), keys=keys)
    assert episode_table(buffer)["return"].tolist() == [3, 2]


def test_a_file_of_robomimic(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "demos.hdf5", "w") as file:
        for number in range(2):
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/eef"], demo["next_obs/eef"] = np.arange(8.0), np.arange(8.0) + 1
            demo["actions"], demo["dones"] = np.ones((8, 2)), (np.arange(8) >= 5).astype(int)
        demos = list(file["data"].values())
        with pytest.raises(ValueError, match="Episode 0 .* ends at step 5, before its last"):
            TrajectoryBuffer.from_episodes(demos)
        kept = [{name: x for name, x in demo.items() if name != "dones"} for demo in demos]
        buffer = TrajectoryBuffer.from_episodes(kept)
    assert lengths(buffer) == [8, 8] and buffer["next", "obs", "eef"].max() == 8


def test_a_file_of_d4rl(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "hopper.hdf5", "w") as file:
        file.update(joined([d4rl(*episode) for episode in EPISODES]))
        file["metadata/algorithm"], file["metadata/policy/fc0/weight"] = b"SAC", np.ones((4, 4))
        check_clean(TrajectoryBuffer.from_episodes(file))


@pytest.mark.parametrize("lanes", [1, 2])
def test_flat_steps_end_where_their_observations_jump(lanes):
    data = joined([steps(states, terminals=ended) for states, ended in EPISODES])
    buffer = TrajectoryBuffer.from_episodes(data, num_envs=lanes)
    assert lengths(buffer) == [3, 2, 2]
    check_clean(buffer)


def test_shuffled_steps_serve_one_step_draws_and_no_others():
    order = np.random.default_rng(0).permutation(200)
    data = {name: x[order] for name, x in steps(range(201), terminals=False).items()}
    batch = TrajectoryBuffer.from_episodes(data).sample(64)
    assert torch.equal(batch["next", "observation"], batch["observation"] + 1)
    with pytest.raises(RuntimeError, match="episode_index"):
        TrajectoryBuffer.from_episodes(data, n_step=NStep(3, 0.9)).sample(4)


def test_python_floats_keep_their_digits():
    data = {"action": [0.1, 0.2], "time": [1700000001.5, 1700000002.5]}
    buffer = TrajectoryBuffer.from_episodes([data])
    assert buffer["time"].tolist() == [data["time"]] and buffer["action"].dtype is torch.float32


@pytest.mark.parametrize("notes", [[b"a", "é".encode()], np.array([b"a", "é".encode()])])
def test_bytes_are_text(notes):
    buffer = TrajectoryBuffer.from_episodes([{"action": [1, 2], "infos": {"note": notes}}])
    assert next(episodes(buffer))["infos", "note"] == ["a", "é"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"reward": "hi"}, "'reward' is text"),
        ({"task": ["a", None]}, "'task' is text at only some"),
        ({"task": [None, "a"]}, "'task' is text at only some"),
        ({"image": [b"\xff\xd8"] * 2}, "'image' is bytes"),
        ({"terminals": [NAN, 1], "rewards": [0, 0]}, "must be 0 or 1"),
    ],
)
def test_bad_entries_are_named_with_their_episode(entry, message):
    with pytest.raises((TypeError, ValueError), match=f"Episode 0 .*{message}"):
        TrajectoryBuffer.from_episodes([{"action": [1, 2]} | entry])


def test_too_many_lanes_are_refused_at_once():
    with pytest.raises(ValueError, match="num_envs must be at most"):
        TrajectoryBuffer.from_episodes([{"action": [1]}], num_envs=10**10)


@pytest.mark.parametrize("pad", ["repeat", "zeros"])
def test_a_segment_that_began_midway_gets_no_false_start(backend_device, pad):
    history = HistoryWindows({"observation": 2}, pad=pad)
    old = TrajectoryBuffer(7, history=history, device=backend_device)
    data = next(episodes(TrajectoryBuffer.from_episodes([d4rl(range(1, 8), True)])))
    for part in (data[:3], data[3:], data[:3]):
        old.extend(part.unsqueeze(0))
    new = TrajectoryBuffer(20, history=history, device=backend_device)
    new.add_episodes(episodes(old))
    stacks = torch.cat(list(episodes(new)))["observation_history"].tolist()
    assert stacks == [[4, 5], [5, 6], [pad == "repeat", 1], [1, 2], [2, 3]]


def test_quantiles_equal_numpy_s(device):
    parts = [{"x": np.random.default_rng(n).normal(size=(n, 2, 3))} for n in (5, 40, 17)]
    buffer = TrajectoryBuffer.from_episodes(parts, num_envs=2, device=device)
    found = statistics(buffer.subset([0, 2]), "x", quantiles=(0.01, 0.5, 1))["x", "quantiles"]
    expected = np.quantile(np.concatenate([parts[0]["x"], parts[2]["x"]]), (0.01, 0.5, 1), axis=0)
    assert np.array_equal(found.cpu(), expected)
    with pytest.raises(ValueError, match="quantiles must lie in"):
        statistics(buffer, quantiles=(1, 99))


@pytest.mark.parametrize(
    "marks",
    [{"episode_index": [0, 0, 1]}, {"episode_starts": [1, 0, 1]}],
)
def test_a_listed_item_must_be_one_episode(marks):
    with pytest.raises(ValueError, match="another episode begins at its row 2"):
        TrajectoryBuffer.from_episodes([{"action": [1, 2, 3]} | marks])


def test_lerobot_s_unterminated_episodes_are_truncated():
    data = {"episode_index": [0, 0, 1], "action": [1, 2, 3], "terminated": [0, 0, 1]}
    assert TrajectoryBuffer.from_episodes(data)["next", "truncated"].flatten().tolist() == [0, 1, 0]


def test_lists_of_round_numbers_fit_the_other_episodes():
    first, second = {"action": [0.5], "time": [1.7e9]}, {"action": [1], "time": [1.7e9 + 1.5]}
    buffer = TrajectoryBuffer.from_episodes([first, second])
    assert buffer["action"].tolist() == [[0.5, 1]] and buffer["time"].diff() == 1.5


def test_one_s_own_entries_stay_though_another_project_s_would_be_left_out():
    episode = {"action": [1, 2], "metadata": {"robot": [7, 7]}, "episode_returns": [0, 1]}
    buffer = TrajectoryBuffer.from_episodes([episode])
    assert buffer["metadata", "robot"].tolist() == [[7, 7]]
    assert buffer["episode_returns"].tolist() == [[0, 1]]


def test_statistics_of_a_window_and_of_a_transforms_result(backend_device):
    def doubled(batch):
        return batch.set("double", 2 * batch["action"]).set("action", -batch["action"])

    options = {"offsets": {"action": [0, 1]}, "transform": doubled, "device": backend_device}
    buffer = TrajectoryBuffer(5, **options)
    for actions in ([9.0, 9], [1.0, 2, 3], [6.0, 8]):
        buffer.add_episodes([{"action": actions}])
    found = statistics(buffer, "action", "action_window", "double", quantiles=[0.5])
    assert (found["action", "mean"], found["double", "mean"]) == (4, 8)
    assert found["action_window", "quantiles"].tolist() == [[3, 3]]
    assert found["action_window", "min"].tolist() == [1, 2]
    table = episode_table(buffer, "action", "double")
    assert table["action"].tolist() == [1, 6] and table["double"].tolist() == [2, 12]
    assert episode_table(buffer.subset([1]), "double")["double"].tolist() == [12]
    for look in (statistics, episode_table):
        with pytest.raises(KeyError, match="'absent'"):
            look(buffer, "absent")
