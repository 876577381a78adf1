"""``VectorCollector``, against TorchRL's ``Collector`` and the recorder."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical
from torchrl.envs import Compose, GymWrapper, InitTracker, RewardSum, StepCounter
from torchrl.modules import (
    AdditiveGaussianModule,
    EGreedyModule,
    IndependentNormal,
    LSTMModule,
    OrnsteinUhlenbeckProcessModule,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)

from tests.gym.test_simulators import IsaacLab, ManiSkill, NextStep
from tests.launches import Counted
from tests.world import IDS, MASK, assert_same, discrete_actor
from torchrl_traj import HistoryWindows, NStep, TrajectoryBuffer, Window, describe, trajectories
from torchrl_traj.gym import RecordTrajectories, VectorCollector

TORQUE = Bounded(-2, 2, (1,))


def make(name="CartPole-v1", mode="SameStep", lanes=3, wrapper=lambda env: env):
    """Time limits differ, since TorchRL resets a second time when all lanes end at once."""
    makers = [
        lambda limit=11 - 2 * lane: wrapper(gym.make(name, max_episode_steps=limit))
        for lane in range(lanes)
    ]
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)


def tanh_actor(**options):
    network = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal, **options)


def normal_actor(distribution=IndependentNormal, inputs=3, actions=1):
    network = nn.Sequential(nn.Linear(inputs, 2 * actions), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=distribution, return_log_prob=True
    )


def recurrent():
    lstm = LSTMModule(4, 5, in_key="observation", out_key="features")
    return TensorDictSequential(lstm, discrete_actor(nn.Linear(5, 2), "features"))


def noisy(noise):
    return TensorDictSequential(
        TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"]), noise
    )


def greedy():
    actor = QValueActor(nn.Linear(4, 2), spec=Categorical(2))
    return TensorDictSequential(actor, EGreedyModule(Categorical(2), eps_init=0.5))


POLICIES = {
    "plain": ("CartPole-v1", lambda: discrete_actor(nn.Linear(4, 2))),
    "with a critic": (
        "CartPole-v1",
        lambda: TensorDictSequential(
            ValueOperator(nn.Linear(4, 1)), discrete_actor(nn.Linear(4, 2))
        ),
    ),
    "tanh": ("Pendulum-v1", lambda: tanh_actor(return_log_prob=True)),
    "normal": ("Pendulum-v1", normal_actor),
    "normal of each number": ("Pendulum-v1", lambda: normal_actor(torch.distributions.Normal)),
    "no log-prob": ("Pendulum-v1", tanh_actor),
    "safe": ("Pendulum-v1", lambda: tanh_actor(spec=Bounded(-0.1, 0.1, (1,)), safe=True)),
    "recurrent": ("CartPole-v1", recurrent),
    "epsilon": ("CartPole-v1", greedy),
    "gaussian": ("Pendulum-v1", lambda: noisy(AdditiveGaussianModule(TORQUE))),
    "ornstein": ("Pendulum-v1", lambda: noisy(OrnsteinUhlenbeckProcessModule(TORQUE))),
}


def collected(collector):
    torch.manual_seed(1)
    return torch.cat([rollout.clone() for rollout in collector], 1)


def stock(envs, policy, *transforms, **more):
    env = GymWrapper(envs, categorical_action_encoding=True)
    env = env.append_transform(Compose(*transforms))
    recurs = "is_init" in policy.in_keys
    options = {
        "frames_per_batch": 30,
        "total_frames": 90,
        "auto_register_policy_transforms": recurs,
    }
    collector = Collector(env, policy, **options, **more)
    envs.reset(seed=7)
    collector.reset()
    found = collected(collector)
    return found.set(IDS, found[IDS] - found[IDS].min())


def ours(envs, policy, **options):
    envs.reset(seed=7)
    return collected(VectorCollector(envs, policy, frames_per_batch=30, total_frames=90, **options))


@pytest.mark.parametrize("kind", POLICIES)
def test_rollouts_equal_torchrls_bit_for_bit(kind):
    name, policy = POLICIES[kind][0], POLICIES[kind][1]()
    expected = stock(make(name), policy, *[InitTracker()] * (kind == "ornstein"))
    found = ours(make(name), policy)
    assert_same(found, expected)
    assert found.names == [None, "time"] and found["next", "done"].sum() >= 6


def test_history_and_episode_statistics_equal_the_transforms():
    streams = {"observation": 3, "action": Window(2, offset=2), ("next", "reward"): 2}
    history = HistoryWindows(streams, pad="repeat")
    policy = discrete_actor(nn.Sequential(nn.Flatten(-2), nn.Linear(12, 2)), "observation_history")
    expected = stock(make(), policy, RewardSum(), StepCounter(), history.transform())
    assert_same(ours(make(), policy, history=history, track_episodes=True), expected)


def split(env):
    parts = {"cart": gym.spaces.Box(-9, 9, (2,)), "pole": gym.spaces.Box(-9, 9, (2,))}
    return gym.wrappers.TransformObservation(
        env, lambda x: {"cart": x[:2], "pole": x[2:]}, gym.spaces.Dict(parts)
    )


def test_dict_observations_lie_at_the_root():
    network = nn.Linear(2, 2)
    found = ours(make(wrapper=split), discrete_actor(network, "pole"))
    whole = stock(make(), discrete_actor(lambda x: network(x[..., 2:])))
    for node in (whole, whole["next"]):
        node["cart"], node["pole"] = node.pop("observation").split(2, -1)
    assert_same(found, whole)


class Spaces(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space, self.count = observations, actions, 0

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observation_space.sample(), {"count": 0}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        return self.observation_space.sample(), 1, self.count == 2, False, {"count": self.count}


def spaces(observations, actions, mode="SameStep"):
    return gym.vector.SyncVectorEnv(
        [lambda: Spaces(observations, actions)] * 2, autoreset_mode=mode
    )


def test_tuples_and_dicts_of_observations_and_actions():
    three, box = gym.spaces.Discrete(3), gym.spaces.Box(0, 1, (4,))
    alike, unlike = gym.spaces.Tuple([three, three]), gym.spaces.Tuple([three, box])
    for observations, actions, shapes in [
        (alike, alike, {"observation": (2,), "action": (2,)}),
        (unlike, unlike, {("observation", "1"): (4,), ("action", "0"): ()}),
        (
            gym.spaces.Dict(state=box),
            gym.spaces.Dict(a=three, b=box),
            {"observation": (4,), "b": (4,)},
        ),
    ]:
        rollout = next(iter(VectorCollector(spaces(observations, actions), frames_per_batch=10)))
        assert {key: rollout[key].shape[2:] for key in shapes} == shapes


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
def test_info_is_the_ended_episodes(mode):
    envs = spaces(gym.spaces.Discrete(2), gym.spaces.Discrete(2), mode)
    rollout = next(iter(VectorCollector(envs, frames_per_batch=12, info_keys=["count"])))[0]
    counts = rollout["next", "count"][rollout.get(MASK, slice(None))]
    assert counts[:4].tolist() == [1, 2, 1, 2]


def leaning():
    """A policy with memory that draws nothing, so that resets do not shift its generator."""
    head = TensorDictModule(lambda x: (x[..., 0] > x[..., 1]).long(), ["features"], ["action"])
    torch.manual_seed(0)
    return TensorDictSequential(recurrent()[0], head)


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_every_mode_gives_the_same_real_steps(mode):
    options = {"history": HistoryWindows({"observation": 2, "action": 1}), "track_episodes": True}
    expected, found = [ours(make(mode=m), leaning(), **options) for m in ("SameStep", mode)]
    for lane, wanted in zip(found.unbind(0), expected.unbind(0)):
        real = lane[lane[MASK]] if mode == "NextStep" else lane
        assert_same(real[:24].exclude("collector"), wanted[:24].exclude("collector"))


def test_masks_and_ids_are_the_recorders():
    found, envs = ours(make(mode="NextStep"), leaning()), RecordTrajectories(make(mode="NextStep"))
    envs.reset(seed=7), envs.reset()
    for action in found["action"].unbind(1):
        envs.step(action)
    expected = envs.recorder.to_tensordict()
    assert_same(found.select(*expected.keys(True, True)), expected)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_wrapped_buffer_rebuilds_what_the_policy_saw(backend_device):
    history = HistoryWindows({"observation": 3, "action": 1})
    options = {"history": history, "n_step": NStep(2, 0.5), "store_once": ["observation"]}
    buffer = TrajectoryBuffer(60, device=backend_device, **options)
    data = ours(make(mode="NextStep"), None, history=history)
    for rollout in data.split(10, 1):
        buffer.extend(rollout)
    held = trajectories(buffer).cpu()
    assert_same(held[held[MASK]], data[:, 10:][held[MASK]])
    assert held[MASK].sum() > 45 and "warning" not in describe(buffer)


def test_random_frames_are_seeded_and_have_the_policys_keys():
    first, second = [ours(make(), recurrent(), init_random_frames=31, seed=0) for _ in range(2)]
    assert torch.equal(first["action"][:, :20], second["action"][:, :20])
    assert not first["logits"][:, :20].any() and first["logits"][:, 20:].all()
    assert 0.2 < first["action"][:, :20].float().mean() < 0.8


def test_a_policy_on_another_device(second):
    def policy():
        torch.manual_seed(0)
        return TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"])

    options = {"history": HistoryWindows({"action": 2}), "track_episodes": True}
    found = ours(make("Pendulum-v1"), policy().to(second), **options)
    for key, x in ours(make("Pendulum-v1"), policy(), **options).items(True, True):
        torch.testing.assert_close(found[key], x, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", [IsaacLab, ManiSkill, NextStep])
def test_a_simulators_tensors_stay_on_their_device(kind, second):
    policy = TensorDictModule(lambda x: x * 2, ["policy"], ["action"])
    rollouts = iter(VectorCollector(kind(second), policy, frames_per_batch=8, track_episodes=True))
    data = next(rollouts)
    with Counted() as counted:
        next(rollouts)
    assert not [name for name in counted.operations if "scalar_dense" in name or "nonzero" in name]
    assert {x.device for x in data.values(True, True)} == {torch.device(second)}
    lane = data.cpu()[0]
    lane = lane[lane[MASK]] if kind is NextStep else lane
    assert (
        lane["next", "policy"][:3, 0].tolist()
        == lane["next", "step_count"][:3, 0].tolist()
        == [1, 2, 1]
    )


def test_a_policy_and_an_environment_may_work_in_place():
    class Clipping(gym.vector.VectorWrapper):
        def step(self, actions):
            return super().step(np.clip(actions, -2, 2, out=actions))

    policy = TensorDictModule(lambda x: x.zero_()[:, :1] + 5, ["observation"], ["action"])
    data = ours(Clipping(make("Pendulum-v1")), policy)
    assert (data["action"] == 5).all() and data["next", "observation"].all()


def interrupt(x):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("function", "reads", "writes", "error", "words"),
    [
        (lambda x: x[:, 0].long(), "observation", "move", KeyError, "wrote no 'action'.*'move'"),
        (
            lambda x: x[:, :2].long(),
            "observation",
            "action",
            ValueError,
            r"'action'.*\[3, 2\].*\[3\]",
        ),
        (lambda x: x[:, 0], "observation", "action", ValueError, "float32.*int64"),
        (lambda x: x[0], "observation", "action", ValueError, r"'action' has shape \[4\]"),
        (lambda x: x + 1, "pixels", "action", KeyError, "reads 'pixels'.*'observation'"),
        (interrupt, "observation", "action", KeyboardInterrupt, None),
    ],
)
def test_a_fault_is_named_and_closes_the_environments(function, reads, writes, error, words):
    envs = make()
    with pytest.raises(error, match=words):
        ours(envs, TensorDictModule(function, [reads], [writes]))
    assert envs.closed


def test_bad_arguments():
    with pytest.raises(ValueError, match="multiple of num_envs=3"):
        VectorCollector(make(), frames_per_batch=4)
    with pytest.raises(TypeError, match="TensorDict module"):
        VectorCollector(make(), nn.Linear(4, 2), frames_per_batch=3)
    with pytest.raises(KeyError, match="info_keys names 'lives'"):
        ours(make(), None, info_keys=["lives"])


def test_a_resumed_collector_counts_on_with_new_ids():
    first, second = [VectorCollector(make(), frames_per_batch=60, total_frames=120) for _ in "ab"]
    before = next(iter(first))
    second.load_state_dict(first.state_dict())
    (after,) = second
    assert len(second) == 2 and after[IDS].min() > before[IDS].max()


def test_weights_of_a_copy_are_taken():
    policy, trained = [discrete_actor(nn.Linear(4, 2)) for _ in "ab"]
    collector = VectorCollector(make(), policy, frames_per_batch=3)
    collector.update_policy_weights_(TensorDict.from_module(trained))
    assert all(map(torch.equal, policy.parameters(), trained.parameters()))
