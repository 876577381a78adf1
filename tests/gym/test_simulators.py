"""Real ale-py and EnvPool, and stand-ins that follow the source of Isaac Lab and ManiSkill."""

import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, TransformObservation

from tests.gym.test_wrapper import Nested
from tests.kernels.test_back_ends import on_gpu
from tests.launches import Counted
from tests.world import MASK
from torchrl_traj import ReturnsTransform, TrajectoryBuffer, describe, trajectories
from torchrl_traj.gym import RecordTrajectories

BOX = gym.spaces.Box(-99, 99, (1,))


class Counting:
    """Two lanes count up in buffers that are reused. Lane 0 times out at ``limit``."""

    num_envs, single_action_space, single_observation_space = 2, BOX, BOX
    action_space = observation_space = gym.vector.utils.batch_space(BOX, 2)
    final_key, resets = "final_obs", True

    def __init__(self, device="cpu", limit=2):
        self.count, self.extras = torch.zeros(2, 1, device=device), {}
        self.limits = torch.tensor([limit, 99], device=device)
        self.over = torch.zeros(2, dtype=torch.bool, device=device)

    def observe(self):
        return {"policy": self.count}

    def reset(self, *, seed=None, options=None):
        options = options or {}
        lanes = options.get("env_idx", options.get("reset_mask", slice(None)))
        self.count[lanes], self.over[lanes] = 0, False
        return self.observe(), self.extras

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.device == self.count.device
        self.count.add_(1)
        if self.metadata.get("autoreset_mode") is AutoresetMode.NEXT_STEP:
            self.count.masked_fill_(self.over[:, None], 0)
        elif self.final_key:
            self.extras[self.final_key] = {"policy": self.count.clone()}
        self.over.copy_(self.count[:, 0] == self.limits)
        if self.resets:
            self.count.masked_fill_(self.over[:, None], 0)
        return (
            self.observe(),
            torch.ones_like(self.count[:, 0]),
            self.over & False,
            self.over,
            self.extras,
        )


class IsaacLab(Counting, gym.Env):
    is_vector_env, metadata = True, {"autoreset_mode": AutoresetMode.SAME_STEP}
    cfg = types.SimpleNamespace(compute_final_obs=True)


class ManiSkill(Counting, VectorEnv):
    final_key, metadata = "final_observation", {}

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.auto_reset = True


class NextStep(Counting, VectorEnv):
    resets, metadata = False, {"autoreset_mode": AutoresetMode.NEXT_STEP}


def stepped(envs, steps):
    for _ in range(steps):
        envs.step(torch.zeros(2, 1), seen=envs.unwrapped.count)
    return envs.recorder.to_tensordict()


def started(env, *args, **kwargs):
    envs = RecordTrajectories(env, *args, **kwargs)
    envs.reset()
    return envs


@pytest.mark.parametrize("kind", [IsaacLab, ManiSkill, NextStep])
def test_tensors_in_reused_buffers(kind, device):
    env = kind(device)
    envs = started(gym.Wrapper(env) if kind is IsaacLab else env)
    data = stepped(envs, 4)
    assert data.device == torch.device(device) and len(envs.recorder) == 8 - (kind is NextStep)
    lanes = [lane[lane[MASK]][:3] for lane in data.cpu().unbind(0)]
    assert [x["next", "observation", "policy"].flatten().tolist() for x in lanes] == [
        [1, 2, 1],
        [1, 2, 3],
    ]
    for key in (("observation", "policy"), "seen"):
        assert [x[key].flatten().tolist() for x in lanes] == [[0, 1, 0], [0, 1, 2]]
    assert lanes[0]["is_init"].flatten().tolist() == [True, False, True]
    assert len(envs.recorder.to_tensordict(flat=True)) == len(envs.recorder)


@pytest.mark.parametrize("kind", [IsaacLab, ManiSkill, NextStep])
def test_a_step_reads_nothing_back(kind, second):
    envs, actions = started(kind(second)), torch.zeros(2, 1, device=second)
    envs.step(actions)
    with Counted() as counted:
        for _ in range(3):
            envs.step(actions)
    waits = [name for name in counted.operations if "scalar_dense" in name or "nonzero" in name]
    assert not waits and "_to_copy.default" not in counted.operations


@on_gpu
@pytest.mark.parametrize("kind", [IsaacLab, NextStep])
def test_steps_and_flushes_never_wait_for_the_gpu(kind):
    envs = started(kind("cuda"), TrajectoryBuffer(200, device="cuda"), flush_every=2)
    actions = torch.zeros(2, 1, device="cuda")
    try:
        for step in range(26):
            torch.cuda.set_sync_debug_mode("error" if step >= 20 else "default")
            envs.step(actions)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(envs.recorder.buffer) == 52


def test_without_final_observations_it_is_refused():
    env = IsaacLab()
    env.cfg = types.SimpleNamespace(compute_final_obs=False)
    with pytest.raises(ValueError, match="compute_final_obs"):
        RecordTrajectories(env)
    with pytest.raises(ValueError, match="autoreset_mode"):
        RecordTrajectories(type("Silent", (NextStep,), {"metadata": {}})())
    env.cfg, env.final_key = None, None
    with pytest.raises(ValueError, match="truncated and reset.*final_obs"):
        stepped(started(env), 4)


class Noisy(VectorWrapper):
    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return {"policy": observation["policy"] + torch.rand(2, 1)}, info


@pytest.mark.parametrize("wrap", [Noisy, lambda env: env])
@pytest.mark.parametrize("options", [{"env_idx": [0]}, {"reset_mask": torch.tensor([True, False])}])
def test_a_partial_reset_cuts_its_own_lanes(wrap, options):
    envs = started(wrap(ManiSkill(limit=99)))
    stepped(envs, 2)
    envs.reset(options=options)
    returns = ReturnsTransform(1.0, bootstrap=False)(stepped(envs, 2))["returns"]
    assert returns[..., 0].tolist() == [[2, 1, 2, 1], [4, 3, 2, 1]]


@pytest.mark.parametrize(("mode", "cut"), [("sync", [True, False]), (None, [True, True])])
def test_noise_hides_neither_a_mask_that_is_heeded_nor_one_that_is_not(mode, cut):
    noisy = TransformObservation(
        gym.make_vec("CartPole-v1", 2, mode), lambda x: x + np.float32(np.random.rand())
    )
    envs = started(noisy)
    envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step([0, 0])
    assert envs.recorder.to_tensordict()["is_init"][:, 1, 0].tolist() == cut


def test_info_as_a_list():
    envs = started(DictInfoToList(SyncVectorEnv([Nested] * 2, autoreset_mode="SameStep")))
    for _ in range(3):
        envs.step(envs.action_space.sample())
    assert (
        envs.recorder.to_tensordict()["next", "observation", "pair", "0"].tolist()
        == [[1, 2, 1]] * 2
    )


def test_envpool():
    envpool, buffer = pytest.importorskip("envpool"), TrajectoryBuffer(999)
    envs = started(envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=0), buffer)
    for step in range(30):
        if step == 3:
            fresh, _ = envs.reset(options={"reset_mask": np.array([False, True, True])})
        envs.step(torch.ones(3, dtype=torch.long))
    envs.close()
    data = trajectories(buffer)
    assert data["is_init"][:, 3, 0].tolist() == [False, True, True]
    assert data["observation"][1:, 3].tolist() == fresh.tolist()
    assert torch.equal(~data[MASK][:, 1:], data["next", "done"][:, :-1, 0]) and not data[MASK].all()
    assert "warning" not in describe(buffer)
    with pytest.raises(ValueError, match="batch_size"):
        RecordTrajectories(envpool.make_gymnasium("CartPole-v1", num_envs=3, batch_size=2))


@pytest.mark.parametrize("lives", ["life_loss_info", "episodic_life"])
def test_ale_records_the_same_steps_in_both_modes(lives):
    atari, found = pytest.importorskip("ale_py.vector_env"), []
    for mode in ("NextStep", "SameStep"):
        options = {lives: True, "noop_max": 0, "stack_num": 1, "autoreset_mode": mode}
        envs = RecordTrajectories(atari.AtariVectorEnv("breakout", 1, **options))
        envs.reset(seed=0)
        for _ in range(135):
            envs.step([1])
        found.append(envs.recorder.to_tensordict(flat=True)[:126])
        if mode == "NextStep":  # Five lives make one game.
            assert 135 - len(envs.recorder) == (1 if lives == "life_loss_info" else 5)
    assert found[0]["next", "terminated"].sum() == 5 and (found[0] == found[1]).all()
    with pytest.raises(ValueError, match="batch_size"):
        RecordTrajectories(atari.AtariVectorEnv("breakout", 2, batch_size=1))


class EndsAtEachLife(gym.Wrapper):
    """As Stable-Baselines3's EpisodicLifeEnv: its reset lets the game go on."""

    over = True

    def reset(self, **options):
        observation, *_, info = self.env.reset(**options) if self.over else self.env.step(0)
        self.lives = info["lives"]
        return observation, info

    def step(self, action):
        observation, reward, self.over, truncated, info = self.env.step(action)
        return observation, reward, info["lives"] < self.lives, truncated, info


def test_ales_rule_for_lost_lives_is_for_its_own_vector_environment_alone():
    gym.register_envs(pytest.importorskip("ale_py"))
    found, options = [], {"obs_type": "ram", "wrappers": [EndsAtEachLife]}
    for mode in ("NextStep", "SameStep"):
        envs = gym.make_vec("ALE/Breakout-v5", 1, "sync", {"autoreset_mode": mode}, **options)
        envs = RecordTrajectories(envs)
        envs.reset(seed=0)
        ends = sum(int(envs.step([1])[2].sum()) for _ in range(110))
        assert ends >= 3 and len(envs.recorder) == 110 - ends * (mode == "NextStep")
        found.append(envs.recorder.to_tensordict(flat=True)[:100])
    assert (found[0] == found[1]).all()


def test_an_old_isaac_lab_is_told_of_the_version_and_the_mode():
    old = type("Old", (IsaacLab,), {"metadata": {}, "cfg": types.SimpleNamespace()})
    with pytest.raises(ValueError, match="June 2026.*Upgrade"):
        RecordTrajectories(old())
