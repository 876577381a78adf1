"""ManiSkill's real vector wrapper. Its simulator needs a renderer, so a stand-in lies inside."""

import gymnasium as gym
import pytest
import torch
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

from torchrl_traj.gym import RecordTrajectories, VectorCollector, evaluate


class Task(gym.Env):
    """Lane i counts up to a time limit of 2 + 3 i, and succeeds at its first step alone."""

    device, reconfiguration_freq = torch.device("cpu"), 0
    single_observation_space = single_action_space = gym.spaces.Box(-9, 9, (1,))

    def __init__(self, lanes):
        self.num_envs, self.metadata = lanes, {}
        self.elapsed_steps = torch.zeros(lanes, dtype=torch.int32)
        batched = gym.vector.utils.batch_space(self.single_action_space, lanes)
        self.observation_space = batched
        self.action_space = batched if lanes > 1 else self.single_action_space  # as in ManiSkill

    def seen(self):
        info = {"elapsed_steps": self.elapsed_steps.clone(), "success": self.elapsed_steps == 1}
        return self.elapsed_steps.float().unsqueeze(1), info

    def reset(self, *, seed=None, options=None):
        self.elapsed_steps[(options or {}).get("env_idx", slice(None))] = 0
        return self.seen()

    def step(self, action):
        assert action.shape == (self.num_envs, 1)
        self.elapsed_steps += 1
        observation, info = self.seen()
        truncated = self.elapsed_steps == 2 + 3 * torch.arange(self.num_envs)
        return observation, torch.ones(self.num_envs), truncated & False, truncated, info


@pytest.mark.parametrize("auto_reset", [True, False])
def test_each_lane_has_its_own_info_and_final_observations(auto_reset):
    envs = ManiSkillVectorEnv(Task(2), auto_reset=auto_reset, record_metrics=True)
    info_keys = {"elapsed_steps": -1, ("episode", "return"): -1.0}
    after = next(iter(VectorCollector(envs, frames_per_batch=12, info_keys=info_keys)))["next"]
    for key in ("observation", *info_keys):
        assert after[key].view(2, 6).tolist() == [[1, 2, 1, 2, 1, 2], [1, 2, 3, 4, 5, 1]]


def test_random_actions_with_one_environment():
    rollout = next(iter(VectorCollector(ManiSkillVectorEnv(Task(1)), frames_per_batch=3)))
    assert rollout["action"].shape == (1, 3, 1)


def test_success_at_any_step():
    found = evaluate(ManiSkillVectorEnv(Task(2)), None, episodes=3, any_step=["success"])
    assert found["success"].all() and found["length"].tolist() == [2, 5, 2]
    last = evaluate(ManiSkillVectorEnv(Task(2)), None, episodes=3, info_keys=["success"])
    assert not last["success"].any()


@pytest.mark.parametrize("options", [{"env_idx": [1]}, {"reset_mask": [False, True]}])
def test_a_partial_reset_by_either_name(options):
    envs = RecordTrajectories(ManiSkillVectorEnv(Task(2)))
    envs.reset(), envs.step(torch.zeros(2, 1))
    assert envs.reset(options=options)[0].tolist() == [[1], [0]]
    envs.step(torch.zeros(2, 1))
    assert envs.recorder.to_tensordict()["is_init"][:, 1, 0].tolist() == [False, True]
