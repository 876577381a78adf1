"""Each reader against its project's own loader, and on damaged files. See the answers' "about"."""

import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from tests.datasets.test_names import (
    EPISODES,
    FORMS,
    NAN,
    at_last,
    check_clean,
    d4rl,
    floats,
    joined,
    lengths,
    steps,
)
from tests.world import assert_same
from torchrl_traj import Goal, MixedBuffer, TrajectoryBuffer, episode_table, episodes, read
from torchrl_traj.gym import VectorCollector
from torchrl_traj.read import arrays

CASES = Path(__file__).parents[1] / "cases/datasets"
ANSWERS = json.loads((CASES / "answers.json").read_text())
from_episodes = TrajectoryBuffer.from_episodes


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")


def all_steps(reader, **options):
    return torch.cat(list(episodes(from_episodes(reader, **options))))


def flat(x):
    return x.flatten().tolist()


def rlpd(states, ended):
    return steps(states, dones=True) | {"masks": 1.0 - at_last(len(states) - 1, ended)}


def td_mpc2(states, ended):
    x = floats(states)
    outcomes = {"reward": x[1:], "action": 10 * x[1:], "terminated": at_last(len(x) - 1, ended)}
    return {"observation": x} | {name: floats(NAN, late) for name, late in outcomes.items()}


def rlds(states, ended, last_reward=0):
    rewards, last = [*states[1:], last_reward], len(states) - 1
    rows = [
        {"observation": np.float32(x), "action": np.float32(10 * reward), "reward": reward}
        | {"is_first": t == 0, "is_last": t == last, "is_terminal": t == last and ended}
        for t, (x, reward) in enumerate(zip(states, rewards))
    ]
    return {"steps": rows, "episode_metadata": {"file": b"a.npy"}}


def written_by_dreamer(folder):
    for number, (states, ended) in zip((2, 10, 11), EPISODES):
        x = floats(states)
        outcomes = {"action": floats(0, 10 * x[1:]), "reward": floats(0, x[1:])}
        np.savez(
            folder / f"episode_{number}.npz",
            observation=x,
            **outcomes,
            is_terminal=at_last(len(x), ended),
        )
    return read.dreamer(folder)


def written_by_d4rl(folder):
    with pytest.importorskip("h5py").File(folder / "d4rl.hdf5", "w") as file:
        file.update(joined([d4rl(*episode) for episode in EPISODES]))
    return read.d4rl(folder / "d4rl.hdf5")


READERS = {
    "rlpd": lambda _: read.rlpd(joined([rlpd(*episode) for episode in EPISODES])),
    "rlds": lambda _: read.rlds([rlds(*episode) for episode in EPISODES]),
    "td_mpc2": lambda _: read.td_mpc2([td_mpc2(*episode) for episode in EPISODES]),
    "dreamer": written_by_dreamer,
    "d4rl": written_by_d4rl,
}


@pytest.mark.parametrize("name", READERS)
def test_a_reader_gives_the_clean_buffer_each_time(name, tmp_path):
    reader = READERS[name](tmp_path)
    for options in ({}, {"num_envs": 3}, {"capacity": 7}):
        check_clean(from_episodes(pickle.loads(pickle.dumps(reader)), **options))
        check_clean(from_episodes(reader, **options))


@pytest.mark.parametrize("name", READERS)
def test_its_episodes_join_a_wrapped_ring(name, tmp_path, backend_device):
    buffer, reader = TrajectoryBuffer(14, device=backend_device), READERS[name](tmp_path)
    for _ in range(3):
        buffer.add_episodes(reader)
    check_clean(buffer, times=2)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.integers(1, 200))
def test_blocks_of_any_size_give_the_same_episodes(sizes, block_bytes):
    column = np.arange(sum(sizes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "_BLOCK_BYTES", block_bytes)
        found = [x["a"]["b"].tolist() for x in arrays.split({"a": {"b": column}}, np.cumsum(sizes))]
    assert found == [x.tolist() for x in np.split(column, np.cumsum(sizes)) if len(x)]


def test_d4rl_gives_the_transitions_of_its_own_loader(h5py):
    found, expected = all_steps(read.d4rl(CASES / "d4rl.hdf5")), ANSWERS["d4rl"]["steps"]
    assert found["observation"].tolist() == expected["observations"]
    assert found["action"].tolist() == expected["actions"]
    assert flat(found["next", "reward"]) == expected["rewards"]
    assert flat(found["next", "terminated"]) == expected["terminals"]
    # After a termination, its loader gives the next episode's first observation.
    goes_on = ~found["next", "terminated"].squeeze(1)
    following = torch.tensor(expected["next_observations"])
    assert torch.equal(found["next", "observation"][goes_on], following[goes_on])
    assert found["infos", "qpos"].shape == (12, 2) and "metadata" not in found
    assert lengths(from_episodes(read.d4rl(CASES / "d4rl.hdf5"))) == [3, 1, 2, 3, 2, 1]


def test_d4rl_splits_where_two_files_were_joined_in_mid_episode(h5py, tmp_path):
    with h5py.File(tmp_path / "joined.hdf5", "w") as file:
        parts = [steps(states, terminals=ended, timeouts=False) for states, ended in EPISODES]
        file.update(joined(parts))
    check_clean(from_episodes(read.d4rl(tmp_path / "joined.hdf5")))


def test_ogbench_gives_the_transitions_of_its_own_loader():
    found, expected = all_steps(read.ogbench(CASES / "ogbench.npz")), ANSWERS["ogbench"]["steps"]
    assert found["observation"].tolist() == expected["observations"]
    assert found["next", "observation"].tolist() == expected["next_observations"]
    assert found["action"].tolist() == expected["actions"]
    assert found["qpos"].tolist() == expected["qpos"]
    assert flat(found["next", "truncated"]) == expected["terminals"]
    assert not found["next", "terminated"].any()


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_final_goal_is_ogbenchs_last_row(tmp_path, order):
    x = np.asarray(np.arange(8.0).reshape(4, 2), order=order)
    np.savez(tmp_path / "x.npz", observations=x, actions=x, qpos=-x[:, 0], terminals=[0, 0, 0, 1])
    buffer = from_episodes(read.ogbench(tmp_path / "x.npz"), goals={"goal": Goal("qpos", final=1)})
    batch = buffer.dataset()[range(3)]
    assert batch["goal"].tolist() == [-6] * 3 and batch["observation"].tolist() == x[:3].tolist()


def test_robomimic_gives_the_steps_of_its_own_loader(h5py):
    found = all_steps(read.robomimic(CASES / "robomimic.hdf5"))
    expected = ANSWERS["robomimic"]["steps"]
    assert found["obs", "eef"].tolist() == expected["obs"]
    assert found["next", "obs", "eef"].tolist() == expected["next_obs"]
    assert found["action"].tolist() == expected["actions"]
    assert flat(found["next", "reward"]) == expected["rewards"]
    assert found["success"].tolist() == expected["dones"]
    assert flat(found["next", "terminated"]) == [0, 0, 1, 0, 0, 0, 0, 0, 1]
    assert flat(found["next", "done"]) == [0, 0, 1, 0, 0, 0, 1, 0, 1]


def test_a_file_of_libero_has_no_next_observations(h5py, tmp_path):
    with h5py.File(tmp_path / "libero.hdf5", "w") as file:
        last = np.uint8([0, 0, 1])
        entries = {"obs/joints": np.arange(3.0), "actions": np.ones(3), "states": np.zeros(0)}
        file.create_group("data/demo_0").update(entries | {"dones": last, "rewards": last})
    found = all_steps(read.robomimic(tmp_path / "libero.hdf5"))
    assert found["next", "obs", "joints"].tolist() == [1, 2, 2]


def test_dreamers_actions_go_with_the_state_in_which_they_were_taken():
    buffer = from_episodes(read.dreamer(CASES / "dreamer"))
    found = torch.cat(list(episodes(buffer)))
    episode, t = found["state"].T
    assert lengths(buffer) == [3, 2, 4] and torch.equal(found["next", "state"][:, 1], t + 1)
    assert torch.equal(found["action"][:, 0], 10 * episode + t + 1)
    assert torch.equal(found["logprob"], -t - 1)
    torch.testing.assert_close(found["next", "reward"], found["action"] / 10)
    assert episode_table(buffer)["terminated"].tolist() == [True, False, True]


@pytest.mark.parametrize("discount", [0, 1])
def test_exorls_episodes_are_terminated_by_their_discount(tmp_path, discount):
    columns = {"observation": range(4), "action": [0, 10, 11, 12], "reward": [0, 1, 1, 0]}
    columns["discount"] = [1, 1, 1, discount]
    np.savez(
        tmp_path / "episode_0_3.npz", **{k: np.float32(x)[:, None] for k, x in columns.items()}
    )
    found = all_steps(read.dreamer(tmp_path))
    assert flat(found["action"]) == [10, 11, 12]
    assert flat(found["next", "terminated"]) == [0, 0, discount == 0]


@pytest.mark.parametrize("zipped", [False, True])
def test_diffusion_policy_gives_the_episodes_of_its_own_loader(tmp_path, zipped):
    pytest.importorskip("zarr")
    path = CASES / "diffusion_policy.zarr"
    path = shutil.make_archive(tmp_path / "store.zarr", "zip", path) if zipped else path
    found = list(episodes(from_episodes(read.diffusion_policy(path))))
    expected = ANSWERS["diffusion_policy"]["episodes"]
    assert [{name: x[name].tolist() for name in expected[0]} for x in found] == expected


def test_the_last_row_of_rlds_is_a_step_in_every_episode_or_in_none():
    success, failure = rlds(range(5), True, last_reward=1), rlds(range(5), False)
    kept = episode_table(from_episodes(read.rlds([success, failure], True), next_keys=()))
    assert kept["length"].tolist() == [5, 5] and kept["terminated"].tolist() == [True, False]
    with pytest.raises(ValueError, match="episode 1 .* keep_last_row=True"):
        from_episodes(read.rlds([failure, success]), next_keys=())


def test_rlds_takes_nested_rows_with_text_from_iterators():
    def rows():
        reused = np.zeros(2)
        for t, task in enumerate([b"lift", "é".encode(), b""]):
            reused[:] = t
            observation = {"joints": reused, "task": np.array(task, object)}
            yield {"observation": observation, "action": {"gripper": t}, "note": task}

    reader = read.rlds({"steps": rows()} for _ in range(2))
    found = all_steps(reader)
    assert found["next", "observation", "joints"][:, 0].tolist() == [1, 2, 1, 2]
    assert list(found["note"]) == list(found["observation", "task"]) == ["lift", "é"] * 2
    with pytest.raises(RuntimeError, match="read already"):
        list(reader)


@pytest.mark.parametrize("form", FORMS)
def test_td_mpc2_takes_every_form(form):
    check_clean(from_episodes(read.td_mpc2(FORMS[form]([td_mpc2(*x) for x in EPISODES]))))


def test_td_mpc2s_files_have_an_episode_in_each_row():
    """Its earlier releases have a random action in the first row, and no terminations."""
    obs = torch.arange(8.0).view(2, 4)
    reward = obs.clone().index_fill_(1, torch.tensor([0]), NAN)
    data = TensorDict(obs=obs, action=10 * obs, reward=reward, task=obs // 4, batch_size=[2, 4])
    first, second = episodes(from_episodes(read.td_mpc2(data)))
    assert first["action"].tolist() == [10, 20, 30] and first["obs"].tolist() == [0, 1, 2]
    assert second["next", "obs"].tolist() == flat(second["next", "reward"]) == [5, 6, 7]
    assert flat(second["next", "truncated"]) == [0, 0, 1] and second["task"].tolist() == [1] * 3
    with pytest.raises(ValueError, match="begins with a row whose reward or action is NaN"):
        list(read.td_mpc2(data.set("reward", obs)))


def test_rows_that_go_on_after_an_end_are_refused(tmp_path):
    two = {"steps": rlds(range(3), True)["steps"] + rlds(range(3), False)["steps"]}
    np.savez(tmp_path / "a.npz", action=np.arange(4), is_terminal=[0, 0, 1, 0])
    late = {"action": [NAN, 1, 2, 3], "terminated": [NAN, 0, 1, 0]}
    for reader in (read.rlds([two]), read.dreamer(tmp_path), read.td_mpc2(late)):
        with pytest.raises(ValueError, match="goes on after its row|has 'is_first'"):
            list(reader)


def test_rlpd_links_observations_of_two_dtypes():
    x = np.arange(4) / 10
    columns = {"observations": np.float32(x[:-1]), "next_observations": x[1:], "masks": [1, 1, 0]}
    assert len(list(read.rlpd(columns | {"dones": [0, 0, 1]}))) == 1


class Spaces(gym.Env):
    """Each of its spaces is one that the collector renames, stacks or counts from 0."""

    observation_space = gym.spaces.Dict(
        state=gym.spaces.Box(0, 9, (1,)), pair=gym.spaces.Tuple([gym.spaces.Discrete(9)] * 2)
    )
    action_space = gym.spaces.Discrete(3, start=-1)

    def reset(self, seed=None, options=None):
        self.t = 0
        return {"state": np.float32([0]), "pair": (0, 0)}, {}

    def step(self, action):
        self.t += 1
        observation = {"state": np.float32([self.t]), "pair": (self.t, int(action) + 1)}
        return observation, float(action), False, self.t == 4, {}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", [Spaces, lambda: gym.make("CartPole-v1", max_episode_steps=4)])
def test_minari_gives_what_the_collector_gave(make, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    envs = gym.vector.SyncVectorEnv([make], autoreset_mode="SameStep")
    rollout = next(iter(VectorCollector(envs, frames_per_batch=4, seed=0)))
    env = make()
    actions = rollout["action"][0].numpy() + env.action_space.start
    episode = minari.data_collector.EpisodeBuffer(id=0, infos={})
    observations = [env.reset(seed=0)[0]]
    for action in actions:
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(observation)
        episode.rewards.append(reward)
        episode.terminations.append(terminated)
        episode.truncations.append(truncated)
    space = env.observation_space
    stacked = concatenate(space, observations, create_empty_array(space, len(observations)))
    episode = dataclasses.replace(episode, observations=stacked, actions=actions)
    spaces = {"observation_space": space, "action_space": env.action_space}
    dataset = minari.create_dataset_from_buffers("own/test-v0", [episode], **spaces)
    for source in ("own/test-v0", dataset):
        found = all_steps(read.minari(source))
        expected = rollout[0].exclude("collector", "done", "terminated", "truncated")
        assert_same(found, expected)
    online = TrajectoryBuffer(8)
    online.extend(rollout)
    members = {"offline": from_episodes(read.minari(dataset)), "online": online}
    mix = MixedBuffer(members, {"offline": 0.5, "online": 0.5})
    assert mix.sample(4)["observation"].shape[0] == 4


FILES = {
    "d4rl.hdf5": read.d4rl,
    "robomimic.hdf5": read.robomimic,
    "ogbench.npz": read.ogbench,
    "diffusion_policy.zarr": read.diffusion_policy,
    "dreamer": read.dreamer,
}


@pytest.mark.parametrize("name", FILES)
def test_a_missing_a_damaged_or_another_projects_file_is_named(name, tmp_path, h5py):
    pytest.importorskip("zarr")
    with pytest.raises(FileNotFoundError, match=name):
        FILES[name](tmp_path / name)
    shutil.copytree(CASES, tmp_path, dirs_exist_ok=True)
    path = tmp_path / name
    victim = max(path.rglob("[02]*")) if path.is_dir() else path
    victim.write_bytes(victim.read_bytes()[: victim.stat().st_size // 2])
    with pytest.raises(ValueError, match=f"{name}.* cannot be read"):
        from_episodes(FILES[name](path))
    other = CASES / ("d4rl.hdf5" if name == "robomimic.hdf5" else "robomimic.hdf5")
    with pytest.raises((ValueError, FileNotFoundError), match=other.name):
        from_episodes(FILES[name](other))


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_no_reader_runs_a_pickle(tmp_path):
    trap = Trap(tmp_path / "ran")
    np.savez(tmp_path / "a.npz", observations=np.array([trap]), actions=[0], terminals=[1])
    for reader in (read.ogbench(tmp_path / "a.npz"), read.dreamer(tmp_path)):
        with pytest.raises(ValueError, match="a.npz .* pickle"):
            list(reader)
    pytest.importorskip("zarr")
    store = shutil.copytree(CASES / "diffusion_policy.zarr", tmp_path / "store")
    metadata = store / "data/action/.zarray"
    codec = {"compressor": {"id": "pickle"}}
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | codec))
    (store / "data/action/0.0").write_bytes(pickle.dumps(trap))
    with pytest.raises(ValueError, match="store cannot be read.*pickle"):
        list(read.diffusion_policy(store))
    assert not trap.file.exists()


def test_a_link_in_an_hdf5_file_leads_nowhere_outside_its_folder(h5py, tmp_path):
    (tmp_path / "dataset").mkdir()
    path = shutil.copy(CASES / "d4rl.hdf5", tmp_path / "dataset")
    with h5py.File(tmp_path / "private.hdf5", "w") as file:
        file["x"] = np.arange(16)
    with h5py.File(path, "a") as file:
        file["infos/x"] = h5py.ExternalLink("../private.hdf5", "x")
    with pytest.raises(ValueError, match="outside that folder"):
        list(read.d4rl(path))
