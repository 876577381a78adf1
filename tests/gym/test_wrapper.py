import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from tests.world import IDS, MASK
from torchrl_traj import ReturnsTransform, TrajectoryBuffer, describe, trajectories
from torchrl_traj.gym import RecordTrajectories


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=14)


def run(envs, mode, steps, act):
    envs.reset(seed=7)
    for _ in range(steps):
        _, _, terminated, truncated, _ = envs.step(act())
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
    envs.close()
    return envs.recorder.to_tensordict()


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("copy", [True, False])
def test_every_mode_records_what_single_environments_produce(mode, kind, copy):
    options = {"context": "fork"} if kind is AsyncVectorEnv else {}  # TorchRL's default is slow.
    envs = RecordTrajectories(kind([cartpole] * 3, copy=copy, autoreset_mode=mode, **options))
    data = run(envs, mode, 80, lambda: (torch.rand(3) < 0.7).long())
    assert data["next", "terminated"].any() and data["next", "truncated"].any()
    assert data[MASK].all() == (mode is not AutoresetMode.NEXT_STEP)
    for number, lane in enumerate(data.unbind(0)):
        env = cartpole()
        observation, first = env.reset(seed=7 + number)[0], True
        for step in lane[lane[MASK]].unbind(0):
            assert step["observation"].tolist() == observation.tolist()
            assert step["is_init"].item() == first
            observation, *outcome, _ = env.step(step["action"].item())
            assert step["next", "observation"].tolist() == observation.tolist()
            assert [
                step["next", k].item() for k in ("reward", "terminated", "truncated")
            ] == outcome
            if first := any(outcome[1:]):
                observation = env.reset()[0]


def test_a_natively_vectorized_environment():
    data = run(RecordTrajectories(gym.make_vec("CartPole-v1", 4)), None, 60, lambda: [1] * 4)
    assert torch.equal(~data[MASK][:, 1:], data["next", "done"][:, :-1, 0])
    assert (data["next", "observation"][data["next", "done"][..., 0]][:, 2].abs() > 0.2).all()
    assert "warning" not in describe(data)


class Nested(gym.Env):
    """Counts 0, 1, 2 and ends."""

    box = spaces.Box(0, 9, (1,))
    observation_space = spaces.Dict(x=box, pair=spaces.Tuple([spaces.Discrete(9), box]))
    action_space = spaces.Tuple([spaces.Discrete(2), box])

    def observe(self):
        x = np.full(1, self.count, np.float32)
        return {"x": x, "pair": (self.count, 2 * x)}

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), 1.0, self.count == 2, False, {}


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_dict_and_tuple_spaces_and_no_step_from_final_to_reset(mode):
    envs = RecordTrajectories(SyncVectorEnv([Nested] * 2, autoreset_mode=mode))
    data = run(envs, mode, 6, envs.action_space.sample)
    lane = data[0][data[MASK][0]][:4]
    assert lane["observation", "x"].flatten().tolist() == [0, 1, 0, 1]
    assert lane["next", "observation", "pair", "0"].tolist() == [1, 2, 1, 2]
    assert lane["next", "observation", "pair", "1"].flatten().tolist() == [2, 4, 2, 4]
    assert lane["action", "1"].shape == (4, 1)


def test_a_reset_in_mid_episode_ends_a_trajectory_that_was_already_written():
    buffer = TrajectoryBuffer(100)
    envs = RecordTrajectories(SyncVectorEnv([cartpole] * 2), buffer, flush_every=1)
    envs.reset(seed=0)
    envs.step([0, 1])
    envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step([0, 1])
    data = trajectories(buffer).set(("next", "state_value"), torch.full((2, 2, 1), 10.0))
    assert ReturnsTransform(1.0)(data)["returns"].squeeze(-1).tolist() == [[11, 11], [12, 11]]
    assert len(data[IDS].unique()) == 3


def test_bad_input_is_refused_before_the_environments_move():
    envs = RecordTrajectories(SyncVectorEnv([Nested] * 2))
    with pytest.raises(RuntimeError, match="reset"):
        envs.step(envs.action_space.sample())
    envs.reset()
    envs.step(envs.action_space.sample(), entropy=[0.0, 0.0])
    with pytest.raises(ValueError, match="lacks 'entropy'"):
        envs.step(envs.action_space.sample())
    assert envs.unwrapped.envs[0].count == 1
    with pytest.raises(TypeError, match="vector environment"):
        RecordTrajectories(cartpole())


def test_closing_writes_the_last_steps():
    buffer = TrajectoryBuffer(100)
    run(RecordTrajectories(SyncVectorEnv([cartpole] * 2), buffer), None, 3, lambda: (0, 1))
    assert buffer.sizes == [6]
