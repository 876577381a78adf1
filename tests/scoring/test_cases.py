"""Inputs on which ``refresh`` and the links once went wrong, each with its right value."""

from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import nn
from torch.distributions import Categorical
from torchrl.collectors import Collector
from torchrl.envs import CatFrames, Compose, GymEnv, ObservationNorm, RewardScaling
from torchrl.modules import ActorValueOperator, ValueOperator

from tests.world import (
    BUFFERS,
    World,
    assert_near,
    assert_same,
    discrete_actor,
    identity_critic,
    make_buffer,
)
from torchrl_traj import (
    GAETransform,
    HistoryWindows,
    Keys,
    RhoTransform,
    StepSampler,
    TrajectoryBuffer,
    describe,
    refresh,
    trajectories,
)

REWARD = ("next", "reward")


def steps(*observations):
    """One unfinished episode with rewards of 1."""
    x = torch.tensor(observations, dtype=torch.float32).view(1, -1, 1)
    after = {"observation": x + 1, "reward": torch.ones_like(x), "done": x < -99}
    return TensorDict(observation=x, next=after, batch_size=x.shape[:2])


def holding(home, data, **options):
    if home == "rollout":
        return data
    buffer = make_buffer(home, 6, **options)
    buffer.extend(data)
    return buffer


def contents(subject):
    return subject.clone() if isinstance(subject, TensorDict) else trajectories(subject)


def scale_in_place(data):
    data[REWARD].mul_(0.1)


@pytest.mark.parametrize("home", ["rollout", *BUFFERS])
@pytest.mark.parametrize("scaling", [RewardScaling(0, 0.1, [REWARD]), scale_in_place])
def test_reward_scaling_never_compounds(home, scaling):
    subject = holding(home, steps(1, 2, 3))
    transform = scaling if scaling is scale_in_place else Compose(scaling, GAETransform(1, 1))
    once = contents(refresh(subject, critic=identity_critic(), transform=transform))
    assert_near(once[REWARD], [0.1] * 3)
    for again in (subject, holding("ours", once.clone()), holding("ours", once.clone()).copy()):
        with pytest.raises(ValueError, match="out_keys"):
            refresh(again, critic=identity_critic(), transform=transform)
    assert_same(contents(subject), once)


def test_what_does_not_compound_may_run_again():
    renamed = RewardScaling(0, 0.1, [REWARD], [("next", "scaled")])
    gae = GAETransform(1, 1, keys=Keys(reward=("next", "scaled")))
    buffer, newest = holding("ours", steps(1, 2, 3)), TrajectoryBuffer(9, max_rollouts=1)
    for _ in range(3):
        halved = RewardScaling(0, 0.5, ["advantage"])
        refresh(buffer, critic=identity_critic(), transform=Compose(renamed, gae, halved))
        assert_near(buffer["advantage"], [1.65, 1.1, 0.55])
        newest.extend(steps(1, 2))
        refresh(newest, transform=RewardScaling(0, 0.1, [REWARD]))
        assert_near(trajectories(newest)[REWARD], [0.1, 0.1])
    for factor in (2, 3, 4):
        refresh(buffer, transform=lambda data, k=factor: data.set(REWARD, data["observation"] * k))
    assert_near(buffer[REWARD], [4, 8, 12])


def test_a_postproc_scales_each_of_a_collectors_rollouts_once():
    postproc = partial(refresh, transform=RewardScaling(0, 0.1, [REWARD]))
    options = {"frames_per_batch": 4, "total_frames": 16, "postproc": postproc}
    for data in Collector(GymEnv("CartPole-v1"), **options):
        assert_near(data[REWARD], [0.1] * 4)


@pytest.mark.parametrize("home", ["rollout", *BUFFERS])
def test_every_value_head_is_refreshed(home):
    data = steps(1, 2)
    data["cost_value"] = data["next", "cost_value"] = torch.zeros(1, 2, 1)
    critic = TensorDictModule(lambda x: (x, x * 10), ["observation"], ["state_value", "cost_value"])
    cost = Keys(value="cost_value", advantage="cost_advantage", value_target="cost_target")
    both = Compose(GAETransform(1, 1), GAETransform(1, 1, keys=cost))
    found = contents(refresh(holding(home, data), critic=critic, transform=both))
    assert_near(found["next", "cost_value"], [20, 30])
    assert_near(found["cost_advantage"], [22, 11])
    assert_near(found["advantage"], [4, 2])


@pytest.mark.parametrize("home", BUFFERS)
@pytest.mark.parametrize("bare", [False, True])
def test_the_buffers_own_transforms(home, bare):
    keys = ["observation", ("next", "observation")]

    def halve(data):
        return data.update(data.select(*keys) / 2)

    buffer = holding(home, steps(2, 3, 4))
    buffer.append_transform(halve if bare else ObservationNorm(0.0, 0.5, keys))
    refresh(buffer, critic=identity_critic(), buffer_transforms=False)
    assert_near(trajectories(buffer)["state_value"], [2, 3, 4])
    buffer.append_transform(RewardScaling(0, 3.0, [REWARD]))
    for _ in range(2):
        refresh(
            buffer, critic=identity_critic(), transform=GAETransform(0, 0), buffer_transforms=True
        )
        found = trajectories(buffer)
        assert_near(found["next", "state_value"], [1.5, 2, 2.5])
        assert_near(found["advantage"], [2, 1.5, 1])
        assert_same(found.select(*keys, REWARD), steps(2, 3, 4).select(*keys, REWARD))
    buffer.append_transform(CatFrames(2, -1, ["observation"], reset_key="_reset"))
    with pytest.raises(ValueError, match="history="):
        refresh(buffer, critic=identity_critic(), buffer_transforms=True)


@pytest.mark.parametrize("history", [None, HistoryWindows({"observation": 2})])
def test_a_next_observation_of_nan_means_that_none_was_given(history):
    data = steps(1, 2, 3, 4)
    data["next", "truncated"] = data["next", "done"] = data["observation"] == 2
    data["next", "observation"][0, 1] = float("nan")
    key = "observation_history" if history else "observation"
    critic = TensorDictModule(lambda x: x.view(len(x), -1)[:, -1:], [key], ["state_value"])
    buffer = refresh(holding("ours", data, history=history), critic=critic)
    assert_near(buffer["next", "state_value"], [2, 2, 4, 5])


def test_a_composite_actor_whose_parameters_are_not_stored():
    heads = [("params", name, "logits") for name in ("move", "shoot")]
    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(
            lambda x: (x * torch.arange(3), x * torch.arange(2)), ["observation"], heads
        ),
        ProbabilisticTensorDictModule(
            ["params"],
            ["move", "shoot"],
            distribution_class=CompositeDistribution,
            distribution_kwargs={"distribution_map": {"move": Categorical, "shoot": Categorical}},
            return_log_prob=True,
        ),
    )
    data = actor(steps(0.1, 0.5, -0.3)).exclude("params")
    keys = Keys(action_log_prob=["move_log_prob", "shoot_log_prob"])
    for sequences in (False, True):
        refresh(data, actor=actor, transform=RhoTransform(), keys=keys, sequences=sequences)
        assert_near(data["rho"], [1, 1, 1])


def test_a_shared_trunk_runs_once_a_step():
    network, rows = nn.Linear(1, 3), []
    both = ActorValueOperator(
        TensorDictModule(network, ["observation"], ["hidden"]),
        discrete_actor(nn.Linear(3, 2), "hidden"),
        ValueOperator(nn.Linear(3, 1), ["hidden"]),
    )
    data = both(steps(*range(9))).detach().exclude("hidden", "logits")
    value = data.pop("state_value")
    network.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    actor, critic = both.get_policy_operator(), both.get_value_operator()
    refresh(data, actor=actor, critic=critic, transform=RhoTransform())
    assert sum(rows) == 10
    assert_near(data["rho"], torch.ones(9))
    assert_near(data["state_value"], value)


@pytest.mark.parametrize("home", BUFFERS)
def test_columns_are_at_least_float32_and_lose_nothing(home):
    buffer, critic = holding(home, steps(1, 2)), ValueOperator(nn.Linear(1, 1))
    with torch.autocast("cpu"):
        refresh(buffer, critic=critic, transform=GAETransform(1, 1))
    before = trajectories(buffer)
    assert before["state_value"].dtype is before["advantage"].dtype is torch.float32
    wide = TensorDictModule(torch.Tensor.double, ["observation"], ["state_value"])
    with pytest.raises(ValueError, match="cannot hold it"):
        refresh(buffer, critic=wide)
    assert_same(trajectories(buffer), before)


def collected_under_autocast(world, steps):
    data = world.rollout(steps)
    return data.set("state_value", data["observation"].bfloat16())


def thirds():
    return TensorDictModule(lambda x: x / 3, ["observation"], ["state_value"])


@pytest.mark.parametrize("options", [{}, {"memmap": True}, {"shared": True}], ids=str)
def test_values_collected_in_half_precision_are_stored_as_float32(options, backend_device):
    buffer = make_buffer("ours", 12, "cpu" if options else backend_device, **options)
    world = World(2)
    for _ in range(3):  # The later writes come after the column has been widened, and wrap.
        buffer.extend(collected_under_autocast(world, 4))
        newest = trajectories(buffer)[:, -4:]
        assert torch.equal(newest["state_value"].float(), newest["observation"])
        held = trajectories(refresh(buffer, critic=thirds(), transform=GAETransform(1, 1)))
        assert held["state_value"].dtype is torch.float32
        assert torch.equal(held["state_value"], held["observation"] / 3)


def test_one_kind_of_half_precision_does_not_hold_the_other():
    buffer, data = TrajectoryBuffer(12), World(2).rollout(4)
    buffer.extend(data.set("state_value", data["observation"].half()))
    large = TensorDictModule(lambda x: x.bfloat16() * 2**20, ["observation"], ["state_value"])
    assert torch.equal(refresh(buffer, critic=large)["state_value"], data["observation"] * 2**20)


def test_checkpoints_from_before_and_after_a_widening_load_into_either_buffer():
    def collecting():
        buffer = TrajectoryBuffer(12)
        buffer.extend(collected_under_autocast(World(2), 4))
        return buffer

    narrow, wide = collecting(), refresh(collecting(), critic=thirds())
    resumed = collecting()
    resumed.load_state_dict(wide.state_dict())
    assert_same(trajectories(resumed), trajectories(wide))
    resumed.load_state_dict(narrow.state_dict())
    assert torch.equal(resumed["state_value"], narrow["state_value"].float())


def test_a_stock_buffer_cannot_be_widened_and_keeps_its_values():
    buffer = make_buffer("tensordict", 12)
    buffer.extend(collected_under_autocast(World(2), 4))
    before = trajectories(buffer)
    with pytest.raises(ValueError, match="store torch.float32 from the start"):
        refresh(buffer, critic=thirds())
    assert_same(trajectories(buffer), before)


def test_describe_warns_of_random_frames_without_log_probabilities():
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    actor = discrete_actor(nn.Linear(4, 2))
    buffer = TrajectoryBuffer(99)
    for data in Collector(env, actor, frames_per_batch=8, total_frames=24, init_random_frames=8):
        buffer.extend(data)
    assert "exactly 0 at 8 steps" in describe(buffer)
    assert "exactly 0" not in describe(data) + describe(World(2).rollout(3))


def test_no_other_way_of_rewriting_compounds():
    cost, scaled = ("next", "cost"), ("next", "scaled")
    there_and_back = Compose(
        RewardScaling(0, 0.1, [cost], [scaled]), RewardScaling(0, 1, [scaled], [cost])
    )
    for transform in (there_and_back, lambda data: data.set(cost, data[cost] / 10)):
        buffer = refresh(
            holding("ours", steps(1, 2).set(cost, torch.ones(1, 2, 1))), transform=transform
        )
        with pytest.raises(ValueError, match="out_keys"):
            refresh(buffer, transform=transform)
    for _ in range(3):
        refresh(buffer, transform=lambda data: data.set(cost, torch.rand(1, 2, 1)))


@pytest.mark.parametrize("steps", [3, 8, 12])
def test_steps_written_to_an_emptied_stock_buffer_are_newer_than_its_refresh(steps):
    buffer, world = make_buffer("tensordict", 40, sampler=StepSampler()), World(2)
    buffer.extend(world.rollout(8))
    refresh(buffer, critic=identity_critic(), transform=GAETransform(0.9, 0.9))
    buffer.empty()
    rollout = world.rollout(steps)
    buffer.extend(rollout.set("advantage", torch.zeros_like(rollout["next", "reward"])))
    with pytest.raises(RuntimeError, match=f"{2 * steps} steps are unscored"):
        buffer.sample(4)
