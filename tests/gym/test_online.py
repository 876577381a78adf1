"""``VectorCollector`` in a researcher's run: MuJoCo, masks, info, odd spaces and dying workers."""

import math
import os
import signal
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.wrappers import vector
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymEnv, RewardSum, SerialEnv, StepCounter
from torchrl.modules import ConsistentDropoutModule, MaskedCategorical, ProbabilisticActor

from tests.gym.test_collector import POLICIES, Spaces, make, normal_actor, ours, spaces, stock
from tests.gym.test_simulators import ManiSkill
from tests.world import IDS, MASK, assert_same, discrete_actor
from torchrl_traj import HistoryWindows, TrajectoryBuffer, episodes, trajectories
from torchrl_traj.gym import VectorCollector

MODES = ["SameStep", "NextStep", "Disabled"]


def first(envs, policy=None, steps=12, **options):
    frames = steps * envs.num_envs
    return next(iter(VectorCollector(envs, policy, frames_per_batch=frames, seed=0, **options)))


def cheetahs(mode="NextStep", lanes=2):
    return gym.make_vec(
        "HalfCheetah-v5", lanes, "sync", {"autoreset_mode": mode}, max_episode_steps=5
    )


class Scripted(gym.Env):
    """Episodes of three steps. ``script(lane, count)`` gives a step's info."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def __init__(self, lane, script, reward):
        self.lane, self.script, self.reward = lane, script, reward

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        info = self.script(self.lane, self.count)
        return np.float32([self.count]), self.reward, self.count == 3, False, info


def scripted(script, mode="SameStep", kind=gym.vector.SyncVectorEnv, lanes=2):
    makers = [lambda lane=lane: Scripted(lane, script, 1.0) for lane in range(lanes)]
    return kind(makers, autoreset_mode=mode)


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize(
    ("name", "sizes"), [("HalfCheetah-v5", (17, 6)), ("Humanoid-v5", (348, 17))]
)
def test_mujoco_rollouts_equal_torchrls_bit_for_bit(name, sizes, lanes):
    def envs():
        makers = [
            lambda limit=limit: gym.wrappers.DtypeObservation(
                gym.make(name, max_episode_steps=limit), np.float32
            )
            for limit in (1000, 9, 7)[:lanes]
        ]
        return gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")

    policy = normal_actor(inputs=sizes[0], actions=sizes[1])
    steps = 10  # Humanoid has not fallen by then, so a lone lane is not reset twice.
    expected = stock(envs(), policy, RewardSum(), StepCounter())[:, : steps if lanes == 1 else None]
    found = ours(envs(), policy, track_episodes=True)[:, : expected.shape[1]]
    assert_same(found, expected.select(*found.keys(True, True)))  # TorchRL keeps all of the info.


@pytest.mark.parametrize("kind", ["plain", "normal", "epsilon", "gaussian"])
def test_exploration_type_is_torchrls(kind):
    name, policy = POLICIES[kind][0], POLICIES[kind][1]()
    options = {"exploration_type": ExplorationType.DETERMINISTIC}
    found = ours(make(name), policy, **options)
    assert_same(found, stock(make(name), policy, **options))
    assert not torch.equal(found["action"], ours(make(name), policy)["action"])


def test_float64_observations_meet_either_network():
    assert (
        first(cheetahs(), normal_actor(inputs=17, actions=6))["observation"].dtype is torch.float32
    )
    policy = normal_actor(inputs=17, actions=6).double()
    assert first(cheetahs(), policy)["next", "observation"].dtype is torch.float64


@pytest.mark.parametrize("mode", MODES)
def test_mujocos_info_passes_time_limits_into_a_wrapped_ring(mode, backend_device):
    buffer = TrajectoryBuffer(20, device=backend_device)
    options = {"frames_per_batch": 2, "total_frames": 34, "seed": 0}
    keys = ["x_velocity", "reward_ctrl"]
    for rollout in VectorCollector(cheetahs(mode), info_keys=keys, **options):
        buffer.extend(rollout)
    held = trajectories(buffer).cpu()
    real, after = held.get(MASK, torch.ones(2, 10, dtype=torch.bool)), held["next"]
    total = (after["x_velocity"] + after["reward_ctrl"]).float()
    torch.testing.assert_close(total[real], after["reward"][real].squeeze(-1))
    assert not total[~real].any() and (~real).any() == (mode == "NextStep")


@pytest.mark.parametrize("as_list", [False, True])
def test_true_returns_survive_the_scaling_of_rewards(as_list):
    envs = vector.NormalizeReward(vector.RecordEpisodeStatistics(cheetahs()))
    envs = vector.DictInfoToList(envs) if as_list else envs
    found = first(envs, info_keys={("episode", "r"): math.nan, ("episode", "l"): 0})
    raw = first(cheetahs(), track_episodes=True)
    done, returns = found["next", "done"].squeeze(-1), found["next", "episode", "r"]
    torch.testing.assert_close(returns[done], raw["next", "episode_reward"][done].squeeze(-1))
    assert returns[found[MASK] & ~done].isnan().all() and not returns[~found[MASK]].any()
    assert found["next", "episode", "l"][0].tolist() == [0, 0, 0, 0, 5, 0] * 2


@pytest.mark.parametrize("mode", MODES)
def test_an_entry_that_some_lanes_lack_needs_a_stand_in(mode):
    def script(lane, count):
        return {"cost": 0.5 * count} if lane else {}

    with pytest.raises(KeyError, match="'cost'.*stands in"):
        first(scripted(script, mode), info_keys=["cost"])
    costs = first(scripted(script, mode), info_keys={"cost": -1.0})["next", "cost"]
    assert costs[:, :3].tolist() == [[-1, -1, -1], [0.5, 1, 1.5]] and costs.dtype is torch.float32
    with pytest.raises(ValueError, match="a stand-in that is a float"):
        first(scripted(script, mode), info_keys={"cost": 0})
    with pytest.raises(ValueError, match="same shape"):
        first(scripted(script, mode), info_keys={"cost": [0.0, 0.0]})


@pytest.mark.parametrize("mode", MODES)
def test_numpy_bools_groups_and_arrays_in_info(mode):
    def script(lane, count):
        return {"won": np.bool_(count == 3), "parts": {"a": count, "b": np.full(2, lane)}, "s": "x"}

    after = first(scripted(script, mode), steps=3, info_keys=["won", "parts"])["next"]
    assert after["won"].tolist() == [[False, False, True]] * 2
    assert after["parts"].to_dict().keys() == {"a", "b"} and after["parts", "b"][1].all()
    assert after["parts", "a"].tolist() == [[1, 2, 3]] * 2
    with pytest.raises(TypeError, match="takes numbers.*'s'"):
        first(scripted(script, mode), info_keys=["s"])


def test_info_on_a_simulators_device(second):
    found = first(ManiSkill(second), steps=4, info_keys={"absent": 7})["next", "absent"]
    assert found.device == torch.device(second) and (found.cpu() == 7).all()


def test_no_entry_replaces_another():
    box = Box(0, 1, (1,))
    with pytest.raises(ValueError, match="'reward' names an entry of both"):
        first(scripted(lambda *_: {"reward": 5.0}), info_keys=["reward"])
    with pytest.raises(ValueError, match="'gripper'.*observation and the action"):
        first(spaces(Dict(gripper=box), Dict(gripper=box)))
    with pytest.raises(ValueError, match="'count'.*observation and the info"):
        first(spaces(Dict(count=box), box), info_keys=["count"])
    with pytest.raises(ValueError, match="'step_count'"):
        first(spaces(Dict(step_count=box), box), track_episodes=True)


def taxi_driver():
    logits = TensorDictModule(nn.Embedding(500, 6), ["observation"], ["logits"])
    reads = {"logits": "logits", "mask": "action_mask"}
    return ProbabilisticActor(
        logits, reads, distribution_class=MaskedCategorical, return_log_prob=True
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("random_frames", [0, 1])
@pytest.mark.parametrize("info_keys", [(), ["action_mask"]])
def test_taxi_takes_only_legal_actions(mode, random_frames, info_keys):
    name = next(name for name in gym.registry if name.startswith("Taxi-"))
    envs = make(name, mode)
    data = first(envs, taxi_driver(), 40, init_random_frames=random_frames, info_keys=info_keys)
    data = data[data[MASK]] if mode == "NextStep" else data.reshape(-1)
    legal = envs.envs[0].unwrapped.action_mask
    for node in (data, data["next"]):
        assert node["action_mask"].tolist() == [
            legal(x).tolist() for x in node["observation"].tolist()
        ]
    assert data["action_mask"].gather(1, data["action"][:, None]).all()
    uniform = torch.allclose(data["action_log_prob"], -data["action_mask"].sum(1).log())
    assert uniform == bool(random_frames)


def test_random_actions_keep_to_a_mask_in_the_observation():
    data = first(spaces(Dict(action_mask=MultiBinary(9)), Discrete(9)), steps=99).reshape(-1)
    allowed = data["action_mask"].gather(1, data["action"][:, None]).squeeze(1)
    assert torch.equal(allowed.bool(), data["action_mask"].any(1).bool())
    assert len(data["action"].unique()) == 9


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3, start=-1),
        MultiDiscrete([3, 3], start=[-1, -1]),
        Tuple([Discrete(3, start=-1)] * 2),
    ],
)
def test_a_discrete_action_is_an_index_from_zero(space, monkeypatch):
    got, step = [], Spaces.step
    monkeypatch.setattr(Spaces, "step", lambda env, x: got.append(x) or step(env, x))
    shape = (2,) if isinstance(space, Discrete) else (2, 2)
    policy = TensorDictModule(lambda _: torch.zeros(shape).long(), ["observation"], ["action"])
    assert not first(spaces(Discrete(2), space), policy)["action"].any()
    assert (np.array(got) == -1).all()
    assert first(spaces(Discrete(2), space), steps=50)["action"].unique().tolist() == [0, 1, 2]


def test_bernoulli_actions():
    logits = TensorDictModule(nn.Linear(2, 3), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=torch.distributions.Bernoulli)
    envs = spaces(Box(0, 1, (2,)), MultiBinary(3))
    assert first(envs, actor)["action"].unique().tolist() == [0, 1]
    with pytest.raises(ValueError, match="must be 0 or 1"):
        first(envs, TensorDictModule(nn.Linear(2, 3), ["observation"], ["action"]))


class TwoRewards(vector.TransformReward):
    def __init__(self, envs):
        super().__init__(envs, lambda reward: np.stack([reward, -2 * reward], 1))


def test_two_rewards_have_two_sums():
    data = first(TwoRewards(scripted(lambda *_: {})), steps=4, track_episodes=True)[0]
    assert data["next", "episode_reward"].tolist() == [[1, -2], [2, -4], [3, -6], [1, -2]]
    assert data["episode_reward"][:, 1].tolist() == [0, -2, -4, 0]


@pytest.mark.parametrize("mode", MODES)
def test_a_policy_may_read_the_counts(mode):
    def parity(count, total):
        return count[:, 0] % 2, torch.cat([count, total], 1)

    policy = TensorDictModule(parity, ["step_count", "episode_reward"], ["action", "seen"])
    history = HistoryWindows({"step_count": 2})
    data = ours(make(mode=mode), policy, track_episodes=True, history=history)
    assert torch.equal(data["seen"], torch.cat([data["step_count"], data["episode_reward"]], 2))
    assert torch.equal(data["step_count_history"][..., 1, :], data["step_count"])
    assert data["next", "step_count"].max() == 11


def test_text_observations_are_refused_by_name():
    with pytest.raises(TypeError, match="'mission' holds text.*FilterObservation"):
        first(spaces(Dict(mission=Text(5), image=Box(0, 1, (2,))), Discrete(2)))


@pytest.mark.parametrize("shape", [(64,), (3, 64)])
def test_each_episode_has_its_own_dropout_mask(shape):
    dropout = ConsistentDropoutModule(0.5, ["wide", "mask"], ["kept", "mask"], input_shape=shape)
    widen = TensorDictModule(nn.Linear(4, 64), ["observation"], ["wide"])
    data = ours(
        make(), TensorDictSequential(widen, dropout, discrete_actor(nn.Linear(64, 2), "kept"))
    )
    masks = [data["mask"][data[IDS] == number].unique(dim=0) for number in data[IDS].unique()]
    assert len(torch.cat(masks)) == len(torch.cat(masks).unique(dim=0)) == len(masks) > 8


def test_a_policy_may_return_one_tensor_again_and_again():
    action = torch.zeros(3, 1)
    policy = TensorDictModule(lambda _: action.add_(0.25), ["observation"], ["action"])
    assert first(make("Pendulum-v1"), policy, 4)["action"][0, :, 0].diff().tolist() == [0.25] * 3


def test_gymnasium_refuses_a_wrapper_that_would_miss_final_observations():
    with pytest.raises((AssertionError, ValueError)):
        vector.FlattenObservation(make())


def test_atari():
    pytest.importorskip("ale_py")
    envs = gym.make_vec("ALE/Breakout-v5", 2, max_num_frames_per_episode=40)
    data = first(envs, steps=20, info_keys=["lives"], track_episodes=True)
    assert data["observation"].dtype is torch.uint8 and (~data[MASK]).any()
    assert torch.equal(data["next", "lives"], 5 * data[MASK].int())


def die(lane, count):
    if lane == 1 and count == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return {}


def interrupt_and_stall(lane, count):
    if lane == 1 and count == 2:
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)
    return {}


@pytest.mark.parametrize(
    ("script", "error"), [(die, (EOFError, OSError)), (interrupt_and_stall, KeyboardInterrupt)]
)
def test_no_worker_outlives_a_fault(script, error, request):
    # A job in the background ignores SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    envs = scripted(script, kind=gym.vector.AsyncVectorEnv, lanes=3)
    with pytest.raises(error):
        first(envs)
    assert envs.closed and not any(worker.is_alive() for worker in envs.processes)


def test_the_cure_for_split_trajectories_takes_them():
    env = SerialEnv(2, lambda: GymEnv("Pendulum-v1", max_episode_steps=4))
    (split,) = Collector(env, None, frames_per_batch=24, total_frames=24, split_trajs=True)
    buffer = TrajectoryBuffer(99, num_envs=2)
    with pytest.raises(ValueError, match="add_episodes"):
        buffer.extend(split)
    buffer.add_episodes(split)
    assert [len(episode) for episode in episodes(buffer)] == [4] * 6
