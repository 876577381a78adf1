"""``evaluate``, against loops over single environments."""

import math

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import ExplorationType

from tests.gym.test_collector import leaning, make, normal_actor
from tests.gym.test_online import MODES, TwoRewards, cheetahs, scripted, taxi_driver
from tests.gym.test_simulators import ManiSkill
from tests.world import IDS, discrete_actor
from torchrl_traj import HistoryWindows, TrajectoryBuffer, episode_table
from torchrl_traj.gym import VectorCollector, evaluate


@pytest.mark.parametrize("mode", MODES)
def test_each_row_is_a_whole_episode_of_its_lane(mode):
    actor, envs = normal_actor(), make("Pendulum-v1", mode)
    before = torch.get_rng_state()
    found = evaluate(envs, actor, episodes=7, seed=5)
    assert torch.equal(before, torch.get_rng_state()) and not envs.closed
    assert found["length"].tolist() == [11, 9, 7, 11, 9, 7, 11] and not found["terminated"].any()
    for lane, env in enumerate(make("Pendulum-v1").envs):
        for row in range(lane, 7, 3):
            observation, _ = env.reset(seed=5 + lane if row == lane else None)
            total, truncated = 0.0, False
            while not truncated:
                action, _ = actor.module[0].module(torch.from_numpy(observation))
                observation, reward, _, truncated, _ = env.step(action.detach().numpy())
                total += reward
            assert found["return"][row] == pytest.approx(total, rel=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_info_is_needed_only_at_the_last_step(mode):
    def script(lane, count):
        return {"lane": lane} | ({"won": True} if lane else {}) if count == 3 else {}

    found = evaluate(
        scripted(script, mode), None, episodes=3, info_keys={"lane": None, "won": False}
    )
    assert found["lane"].tolist() == [0, 1, 0] and found["won"].tolist() == [False, True, False]
    assert found["terminated"].all() and found["return"].tolist() == [3] * 3


def test_mujoco_gives_gymnasiums_own_returns():
    envs = gym.wrappers.vector.RecordEpisodeStatistics(cheetahs())
    actor = normal_actor(inputs=17, actions=6)
    found = evaluate(envs, actor, episodes=5, info_keys={("episode", "r"): math.nan})
    torch.testing.assert_close(found["return"], found["episode", "r"])


def test_policies_get_what_the_collector_gives_them():
    history = HistoryWindows({"observation": 3})
    network = nn.Sequential(nn.Flatten(-2), nn.Linear(12, 2))
    for policy, options in [
        (leaning(), {}),
        (discrete_actor(network, "observation_history"), {"history": history}),
    ]:
        options |= {"seed": 1, "exploration_type": ExplorationType.DETERMINISTIC}
        envs = [gym.make_vec("CartPole-v1", 1, "sync") for _ in range(2)]
        found = evaluate(envs[0], policy, episodes=3, **options)
        frames = int(found["length"].sum()) + 2
        rollout = next(iter(VectorCollector(envs[1], policy, frames_per_batch=frames, **options)))
        assert torch.equal(episode_table(rollout)["length"], found["length"])
    taxi = next(name for name in gym.registry if name.startswith("Taxi-"))
    assert evaluate(make(taxi), taxi_driver(), episodes=2)["return"].tolist() == [-11, -9]


def test_two_rewards_and_a_simulators_tensors(second):
    found = evaluate(TwoRewards(scripted(lambda *_: {})), None, episodes=1)
    assert found["return"].tolist() == [[3, -6]]
    policy = TensorDictModule(lambda x: x * 2, ["policy"], ["action"])
    assert evaluate(ManiSkill(second), policy, episodes=1)["length"].tolist() == [2]


def test_a_collector_starts_afresh_after_its_environments_were_evaluated():
    envs, buffer = make("Pendulum-v1"), TrajectoryBuffer(99)
    rollouts = iter(VectorCollector(envs, frames_per_batch=12, track_episodes=True))
    buffer.extend(before := next(rollouts))
    evaluate(envs, None, episodes=1)
    buffer.extend(after := next(rollouts))
    assert not after["step_count"][:, 0].any() and after[IDS].min() > before[IDS].max()
    assert episode_table(buffer)["length"].tolist() == [4] * 6


def test_bad_arguments():
    with pytest.raises(ValueError, match="episodes must be at least 1"):
        evaluate(make(), None, episodes=0)
    with pytest.raises(ValueError, match="its own 'length'"):
        evaluate(make(), None, episodes=1, info_keys=["length"])
    with pytest.raises(TypeError, match="ExplorationType"):
        evaluate(make(), None, episodes=1, exploration_type=True)
