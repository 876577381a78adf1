"""What adapters do that needs no mjlab. ``tests/simulators`` has the real one."""

import math

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from tests.gym.test_online import MODES, scripted
from tests.gym.test_run import first_rollout, levels
from tests.gym.test_simulators import Counting, IsaacLab, Noisy, started, stepped
from tests.gym.test_wrapper import Nested
from torchrl_traj import HistoryWindows, MixedBuffer, TrajectoryBuffer, episode_table, trajectories
from torchrl_traj.gym import VectorCollector, evaluate


class VecEnv:
    """As in Genesis, it has no base class. Lane 0 times out after 3 steps; lane 1 falls at 4."""

    num_envs, num_actions = 2, 1

    def __init__(self, device="cpu"):
        self.episode_length_buf = torch.tensor([1, 2], device=device)
        self.limits, self.extras = torch.tensor([3, 4], device=device), {}

    def get_observations(self):
        return TensorDict(policy=self.episode_length_buf.float().unsqueeze(1), batch_size=[2])

    def step(self, actions):
        self.episode_length_buf += 1
        done = self.episode_length_buf == self.limits
        self.episode_length_buf.masked_fill_(done, 0)
        self.extras |= {"time_outs": self.limits == 3, "log": {"/speed": 0.5}}
        return self.get_observations(), torch.ones_like(actions[:, 0]), done.long(), self.extras


def test_a_vec_env_is_never_reset_and_its_own_observation_stands_in(backend_device):
    history, env = HistoryWindows({"policy": 2}), VecEnv(backend_device)
    options = {"history": history, "info_keys": {("log", "/speed"): math.nan}}
    collector = VectorCollector(env, frames_per_batch=6, missing_final="repeat", **options)
    buffer = TrajectoryBuffer(10, history=history, device=backend_device)
    for rollout, _ in zip(collector, range(2)):
        buffer.extend(rollout)
        assert (rollout["next", "log", "/speed"] == 0.5).all()
    held = trajectories(buffer).cpu()
    after = held["next"]
    assert held["policy"].view(2, 5).tolist() == [[2, 0, 1, 2, 0], [3, 0, 1, 2, 3]]
    assert after["policy"].view(2, 5).tolist() == [[2, 1, 2, 2, 1], [3, 1, 2, 3, 3]]
    assert after["truncated"].view(2, 5).tolist() == [[1, 0, 0, 1, 0], [0] * 5]
    assert after["terminated"].view(2, 5).tolist() == [[0] * 5, [1, 0, 0, 0, 1]]


def test_a_vec_envs_first_steps_begin_no_episode():
    collected, recorded = TrajectoryBuffer(12), TrajectoryBuffer(12)
    collected.extend(first_rollout(VecEnv(), steps=6, missing_final="repeat"))
    envs = started(VecEnv(), recorded, missing_final="repeat")
    for _ in range(6):
        envs.step(torch.zeros(2, 1))
    envs.close()
    for buffer in (collected, recorded):
        assert torch.equal(trajectories(buffer)["is_init"], trajectories(collected)["policy"] == 0)
        table = episode_table(buffer)
        assert table["length"][table["whole"]].tolist() == [3, 4]
    with pytest.raises(ValueError, match="resets its lanes itself"):
        envs.reset(options={"env_idx": [0]})


def test_evaluate_waits_for_each_lanes_next_episode():
    found = evaluate(VecEnv(), None, episodes=3, seed=0)
    assert found["length"].tolist() == found["return"].tolist() == [3, 4, 3]
    assert found["terminated"].tolist() == [False, True, False]


def test_a_vec_env_needs_a_word_on_final_observations_and_a_recent_form():
    with pytest.raises(ValueError, match='auto_reset = False.*missing_final="repeat"'):
        first_rollout(VecEnv())
    with pytest.raises(ValueError, match="missing_final must be one of"):
        first_rollout(VecEnv(), missing_final="zeros")
    old = type("Old", (VecEnv,), {"get_observations": lambda self: (torch.zeros(2, 1), {})})
    with pytest.raises(TypeError, match="before its release 3"):
        evaluate(old(), None, episodes=1)


class Unknown(Counting, VectorEnv):
    """It has the attribute of ManiSkill's wrapper, and is none."""

    resets, auto_reset, metadata = False, True, {"autoreset_mode": AutoresetMode.DISABLED}


def test_a_class_without_an_adapter_may_change_only_the_lanes_that_it_resets():
    assert first_rollout(Unknown(), steps=3)["policy"].view(2, 3).tolist() == [[0, 1, 0], [0, 1, 2]]
    envs = started(Noisy(Unknown(limit=99)))
    stepped(envs, 2)
    with pytest.raises(RuntimeError, match="ignores the mask.*draws new noise"):
        envs.reset(options={"env_idx": [0]})
    with pytest.raises(RuntimeError, match="Call reset before step"):
        stepped(envs, 1)
    assert len(envs.recorder) == 4


def test_env_idx_resets_just_those_lanes_of_gymnasiums_own():
    envs = started(levels("SameStep", (9, 9)))
    envs.step([0, 0])
    assert envs.reset(options={"env_idx": [1]})[0].tolist() == [[1], [0]]


def test_isaac_lab_without_final_observations_or_with_a_finite_horizon():
    env = IsaacLab()
    env.final_key, env.cfg = None, type("Config", (), {"compute_final_obs": False})
    after = first_rollout(env, steps=2, missing_final="repeat")["next"]
    assert after["policy"].view(2, 2).tolist() == [[1, 1], [1, 2]] and after["truncated"][0, 1]
    env.cfg.is_finite_horizon = True
    after = first_rollout(env, steps=2)["next"]
    assert after["terminated"][0, 1] and not after["truncated"].any()


@pytest.mark.parametrize("resumes", [False, True])
def test_what_is_set_after_the_collector_is_built_holds(resumes):
    collector = VectorCollector(envs := levels("SameStep", (5, 5)), frames_per_batch=10)
    if resumes:
        collector.load_state_dict({"frames": 10, "first_id": 2})
    envs.envs[1].count = 3
    assert next(iter(collector))["next", "done"].view(2, 5).long().argmax(1).tolist() == [4, 1]


@pytest.mark.parametrize("mode", MODES)
def test_any_step(mode):
    def script(lane, count):
        return {"success": lane == 0 and count == 1, "count": count} | ({"rare": 1} if lane else {})

    options = {"info_keys": ["count"], "any_step": ["success", "rare"]}
    found = evaluate(scripted(script, mode), None, episodes=4, **options)
    assert found["success"].tolist() == [True, False] * 2 == (~found["rare"]).tolist()
    assert found["count"].tolist() == [3] * 4
    with pytest.raises(KeyError, match="any_step names 'sucess'"):
        evaluate(scripted(script, mode), None, episodes=1, any_step=["sucess"])
    options = {"info_keys": {"never": False}, "any_step": ["never"]}
    assert not evaluate(scripted(script, mode), None, episodes=1, **options)["never"].any()


def test_random_actions_in_envpool():
    envs = pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=3)
    actions = first_rollout(envs, steps=20)["action"]
    assert actions.shape == (3, 20) and len(actions.unique(dim=0)) == 3


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_evaluate_gives_games_and_not_lives(mode):
    atari = pytest.importorskip("ale_py.vector_env")
    fire = TensorDictModule(lambda x: torch.ones(len(x), dtype=int), ["observation"], ["action"])

    def games(life_loss_info):
        options = {"life_loss_info": life_loss_info, "noop_max": 0, "autoreset_mode": mode}
        envs = atari.AtariVectorEnv("breakout", 1, stack_num=1, **options)
        return evaluate(envs, fire, episodes=3, seed=0)["length"].tolist()

    assert games(life_loss_info=True) == games(life_loss_info=False) and min(games(True)) > 100


def test_an_error_that_meets_both_ways_of_storing_a_dict_says_so():
    def make():
        return gym.vector.SyncVectorEnv([Nested] * 2, autoreset_mode="SameStep")

    recorded, collected = TrajectoryBuffer(12), TrajectoryBuffer(12)
    envs = started(make(), recorded)
    envs.step(envs.action_space.sample()), envs.close()
    collected.extend(rollout := first_rollout(make(), steps=3))
    words = "RecordTrajectories keeps .* under 'observation', and VectorCollector"
    with pytest.raises(ValueError, match=words):
        recorded.extend(rollout)
    with pytest.raises(ValueError, match=words):
        MixedBuffer({"a": recorded, "b": collected}, {"a": 0.5, "b": 0.5}).sample(4)
