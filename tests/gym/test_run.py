"""What lasts over a run of collecting: the policy's modes, the entries of ``info``, and seeds."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics
from torch import nn
from torchrl.modules import ConsistentDropout, NoisyLinear

from tests.world import assert_near, assert_same, discrete_actor
from torchrl_traj import RhoTransform, TrajectoryBuffer, refresh, trajectories
from torchrl_traj.gym import RecordTrajectories, VectorCollector, evaluate


class Levels(gym.Env):
    """Episodes of a fixed length. Only a reset tells the level; ``score`` is whole at first."""

    observation_space, action_space = Box(0, 99, (1,)), Discrete(2)

    def __init__(self, length):
        self.length, self.level, self.steps = length, 0, 0

    def reset(self, *, seed=None, options=None):
        assert not options
        self.count, self.level = 0, self.level + 1
        return np.zeros(1, np.float32), {"level": self.level}

    def step(self, action):
        self.count, self.steps = self.count + 1, self.steps + 1
        info = {"score": 0 if self.steps <= 6 else 0.5}
        return np.float32([self.count]), 1.0, self.count == self.length, False, info


def levels(mode, lengths=(3, 7), kind=SyncVectorEnv, **options):
    return kind([lambda n=n: Levels(n) for n in lengths], autoreset_mode=mode, **options)


def cartpoles():
    return gym.make_vec("CartPole-v1", 4, "sync", {"autoreset_mode": "SameStep"})


def first_rollout(envs, policy=None, steps=14, **options):
    frames = steps * envs.num_envs
    return next(iter(VectorCollector(envs, policy, frames_per_batch=frames, **options)))


def with_modes(scripted=False):
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))
    return discrete_actor(torch.jit.script(network) if scripted else network)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("scripted", [False, True])
def test_an_unchanged_policy_with_batch_norm_and_dropout_has_a_rho_of_1(scripted, backend_device):
    actor, buffer = with_modes(scripted), TrajectoryBuffer(40, device=backend_device)
    for rollout in VectorCollector(cartpoles(), actor, frames_per_batch=24, total_frames=72):
        assert all(part.training for part in actor.modules())
        buffer.extend(rollout)
    refresh(buffer, actor=actor, transform=RhoTransform())
    assert_near(trajectories(buffer)["rho"], torch.ones(40))


def test_what_explores_and_a_users_own_modules_keep_their_mode():
    class Dropout(nn.Identity):
        """It only has the name."""

    layers, seen = [Dropout(), ConsistentDropout(), NoisyLinear(4, 2), nn.Dropout()], []
    layers[0].register_forward_hook(lambda *_: seen.append([x.training for x in layers]))
    layers[1].forward = lambda x: x
    actor = discrete_actor(nn.Sequential(*layers))
    first_rollout(cartpoles(), actor)
    assert seen and all(modes == [True, True, True, False] for modes in seen)
    seen.clear(), layers[0].eval()
    evaluate(cartpoles(), actor, episodes=1)
    assert seen and not any(map(any, seen))
    assert [x.training for x in layers] == [False, True, True, True]


def test_evaluating_changes_nothing_in_the_policy():
    actor = with_modes()
    before = {name: x.clone() for name, x in actor.state_dict().items()}
    assert_same(*[evaluate(cartpoles(), actor, episodes=8, seed=0) for _ in range(2)])
    torch.testing.assert_close(dict(actor.state_dict()), before)


class AddsCost(VectorWrapper):
    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return observation, info | {"cost": np.zeros(self.num_envs)}

    def step(self, actions):
        *rest, info = self.env.step(actions)
        return *rest, info | {"cost": np.full(self.num_envs, 2.0)}


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
@pytest.mark.parametrize("wrapper", [None, RecordEpisodeStatistics, DictInfoToList, AddsCost])
def test_the_info_of_a_reset_is_never_that_of_the_episode_before(mode, wrapper):
    envs = levels(mode) if wrapper is None else wrapper(levels(mode))
    rollout = first_rollout(envs, info_keys={"level": -1, "cost": 0.0})
    ends = rollout[rollout["next", "done"].squeeze(-1)]["next"]
    assert set(ends["level"].tolist()) == {-1}
    assert set(ends["cost"].tolist()) == {2 if wrapper is AddsCost else 0}


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_gymnasiums_episode_statistics_are_right(mode, kind):
    envs = RecordEpisodeStatistics(levels(mode, kind=kind, **forked(kind)))
    rollout = first_rollout(envs, info_keys={("episode", "r"): np.nan})
    envs.close()
    returns = [lane["episode", "r"][lane["done"].view(-1)].tolist() for lane in rollout["next"]]
    assert list(map(set, returns)) == [{3}, {7}]


def forked(kind):
    return {"context": "fork"} if kind is AsyncVectorEnv else {}


def test_workers_without_shared_memory_forget_a_due_reset():
    envs = levels("NextStep", (3, 3), AsyncVectorEnv, shared_memory=False, context="fork")
    for _ in range(2):
        assert evaluate(envs, None, episodes=2)["length"].tolist() == [3, 3]
    recording = RecordTrajectories(envs)
    for options in (None, {"reset_mask": np.array([True, True])}):
        recording.reset(options=options)
        for _ in range(3):
            recording.step(np.zeros(2, np.int64))
    assert recording.recorder.to_tensordict()["next", "reward"].flatten().tolist() == [1] * 12
    recording.close()


def test_an_entry_of_info_has_one_dtype():
    def rollouts(info_keys):
        options = {"frames_per_batch": 12, "total_frames": 24, "info_keys": info_keys}
        return list(VectorCollector(levels("SameStep"), **options))

    with pytest.raises(ValueError, match=r"stand-in that is a float: info_keys=\{'score': 0.0\}"):
        rollouts(["score"])
    assert [x["next", "score"].unique().item() for x in rollouts({"score": 0.0})] == [0, 0.5]


def test_a_resumed_collector_keeps_the_dtypes_of_info():
    def make():
        return VectorCollector(levels("SameStep"), frames_per_batch=16, info_keys=["score"])

    dtype = next(iter(saved := make()))["next", "score"].dtype
    resumed = VectorCollector(levels("SameStep"), frames_per_batch=2, info_keys=["score"])
    resumed.load_state_dict(saved.state_dict())
    assert next(iter(resumed))["next", "score"].dtype is dtype is torch.float64


@pytest.mark.parametrize("seed", [0, None])
def test_evaluating_in_a_collectors_environments_repeats_none_of_its_episodes(seed):
    envs, starts = cartpoles(), []
    for rollout in VectorCollector(envs, frames_per_batch=8, total_frames=32, seed=seed):
        starts.append(rollout["observation"][0, 0])
        evaluate(envs, None, episodes=4, seed=0)
    assert len(torch.stack(starts).unique(dim=0)) == 4


@pytest.mark.parametrize("role", ["observation_space", "action_space"])
def test_a_space_of_varying_shape_is_refused(role):
    kind = type("Varying", (Levels,), {role: Dict(items=Sequence(Discrete(3)))})
    envs = SyncVectorEnv([lambda: kind(3)])
    for use in (first_rollout, RecordTrajectories, lambda x: evaluate(x, None, episodes=1)):
        with pytest.raises(TypeError, match="Sequence, whose values vary in shape"):
            use(envs)
