import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.data import Categorical, RandomSampler
from torchrl.envs import RewardClipping, RewardScaling
from torchrl.modules import ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import DQNLoss, SACLoss

from tests import reference
from tests.world import MASK, World, assert_near, assert_same, locate, uids, worlds
from torchrl_traj import Keys, NStep, StepSampler, TrajectoryBuffer, trajectories


def check_transitions(batch, lanes, n_step):
    where, horizon = locate(lanes), n_step.n * (n_step.incomplete == "drop")
    for step in batch.reshape(-1).unbind(0):
        lane, t = where[int(step["observation"])]
        assert step[MASK] == reference.usable(lane, t, horizon=horizon)
        reward, end = reference.n_step(lane, t, n_step.n, n_step.gamma)
        assert_near(step["next", "reward"], reward)
        assert step["steps_to_next_obs"] == end - t + 1
        found = [step["next", name].item() for name in ("observation", "done", "terminated")]
        assert found == [lane[end].next_uid, lane[end].done, lane[end].terminated]


@given(worlds(), st.integers(1, 5), st.sampled_from(["shorten", "drop"]))
def test_matches_a_loop(device, world, n, incomplete):
    n_step = NStep(2, 0.1, incomplete)
    buffer = TrajectoryBuffer(
        9 * len(world.lanes), n_step=n_step, sampler=RandomSampler(), device=device
    )
    for _ in range(3):
        buffer.extend(world.rollout(4))
    buffer.sample(1)
    n_step.n, n_step.gamma = n, 0.5
    batch = buffer.sample(30)
    check_transitions(batch, world.held(9), n_step)
    rows, lanes = batch["endpoint_index"].unbind(-1)
    assert torch.equal(buffer[lanes, rows]["next", "observation"], batch["next", "observation"])
    stored = trajectories(buffer)
    built = n_step.build(stored)
    check_transitions(built, world.held(9), n_step)
    assert_near(
        built["endpoint_index"].cpu() - torch.arange(9) + 1, built["steps_to_next_obs"][..., 0]
    )
    assert_same(n_step.build(stored, (0, slice(2, 5))), built[0, 2:5])


def test_changing_n_changes_what_is_drawn():
    world, n_step = World(2), NStep(1, 0.5, "drop")
    buffer = TrajectoryBuffer(40, n_step=n_step, sampler=StepSampler(False), batch_size=99)
    buffer.extend(world.rollout(20))
    for n_step.n in (1, 4, 2):
        valid = [
            u for u, place in locate(world.lanes).items() if reference.usable(*place, 0, n_step.n)
        ]
        assert sorted(uids(buffer.sample())) == sorted(valid)


def test_one_step_changes_nothing():
    data = World(2).rollout(9)
    assert_same(NStep(1, 0.5).build(data).select(*data.keys(True, True)), data)


def past_a_terminal():
    """Rewards 1, 2, 4 and a termination; then 1 and a time limit. NaN lies beyond each end."""
    data = World(1, ending=0.0).rollout(5)
    data["next", "reward"] = torch.tensor([1.0, 2, 4, 1, float("nan")]).view(1, 5, 1)
    data["next", "terminated"][0, 2] = data["next", "done"][0, 2:4] = True
    buffer = TrajectoryBuffer(9, n_step=NStep(3, 0.5), sampler=StepSampler(False))
    buffer.extend(data)
    batch = buffer.sample(5)
    return batch[batch["action"].argsort()[:4]]


class Constant(torch.nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.values = torch.nn.Parameter(torch.tensor(values))

    def forward(self, observation, action=None):
        return self.values.expand(*observation.shape[:-1], -1)


TARGETS = torch.tensor([3.0, 4, 4, 41])


def test_stock_dqn_loss_gets_the_right_target():
    batch = past_a_terminal().set("action", torch.zeros(4, dtype=torch.long))
    network = QValueActor(Constant(0.0, 80.0), in_keys=["observation"], spec=Categorical(2))
    loss = DQNLoss(network, action_space="categorical", delay_value=False, reduction="none")
    loss.make_value_estimator(gamma=0.5)
    assert_near(loss(batch)["loss"].sqrt(), TARGETS)


@pytest.mark.filterwarnings("ignore:No target network updater")
def test_stock_sac_loss_gets_the_right_target():
    batch = past_a_terminal().set("action", torch.zeros(4, 1))
    head = torch.nn.Sequential(Constant(0.0, 0.0), NormalParamExtractor())
    head = TensorDictModule(head, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(head, in_keys=["loc", "scale"], distribution_class=TanhNormal)
    q = ValueOperator(Constant(80.0), in_keys=["observation", "action"])
    options = {"alpha_init": 1e-12, "fixed_alpha": True, "target_entropy": 0, "loss_function": "l1"}
    loss = SACLoss(actor, [q, q], reduction="none", **options)
    loss.make_value_estimator(gamma=0.5)
    assert_near(loss(batch)["loss_qvalue"] / 2, 80 - TARGETS)


def test_bad_input():
    n_step = NStep(2, 0.5)
    for name, value in (("n", 0), ("gamma", 2), ("incomplete", "pad")):
        with pytest.raises(ValueError, match=name):
            setattr(n_step, name, value)
    with pytest.raises(ValueError, match="one-step"):
        n_step.build(n_step.build(World(1).rollout(3)))


def leanrl_steps(first, count):
    """With all entries at the root. ``next_token`` has no ``token`` beside it."""
    time = torch.arange(first, first + count).float().view(1, count, 1)
    entries = {"observations": time, "next_observations": time + 1, "next_token": time}
    entries |= {"rewards": torch.ones_like(time), "dones": time == 7, "costs": (time % 2).long()}
    return TensorDict(entries, [1, count])


LEANRL = Keys(reward="rewards", done="dones")


def test_next_x_at_the_root_and_further_sums(backend_device):
    n_step = NStep(3, 0.5, sums=["costs"], keys=LEANRL)
    buffer = TrajectoryBuffer(6, n_step=n_step, sampler=StepSampler(False), device=backend_device)
    buffer.extend(leanrl_steps(0, 5)), buffer.extend(leanrl_steps(5, 5))
    drawn = buffer.sample(6)
    drawn = drawn[drawn["observations"].view(-1).argsort()]
    for batch in (drawn, n_step.build(leanrl_steps(4, 6))):
        assert batch["next_observations"].flatten().tolist() == [7, 8, 8, 8, 10, 10]
        assert batch["next_token"].flatten().tolist() == [4, 5, 6, 7, 8, 9]
        assert batch["costs"].flatten().tolist() == [0.5, 1.25, 0.5, 1, 0.5, 1]
    for key in ("next_observations", "costs"):
        with pytest.raises(ValueError, match="a sum, or the endpoint's"):
            buffer.write_back(drawn, key)


def test_a_cost_is_summed_as_the_reward_is():
    data = World(3, padding=0.1).rollout(12)
    data["next", "cost"] = 2 * data["next", "reward"]
    buffer = TrajectoryBuffer(36, n_step=NStep(4, 0.5, sums=[("next", "cost")]))
    buffer.extend(data)
    out = buffer.sample(64)
    for batch in (pickle.loads(pickle.dumps(buffer)).sample(64), buffer.sample(out=out)):
        assert torch.equal(batch["next", "cost"], 2 * batch["next", "reward"])


@pytest.mark.parametrize(("key", "words"), [("cost", "no such entry"), ("dones", "a flag")])
def test_what_cannot_be_summed_is_refused_at_the_first_write(key, words):
    buffer = TrajectoryBuffer(6, n_step=NStep(3, 0.5, sums=[key], keys=LEANRL))
    with pytest.raises((KeyError, ValueError), match=words):
        buffer.extend(leanrl_steps(0, 5))
    assert not len(buffer)


@pytest.mark.parametrize(
    ("transform", "factor"),
    [
        (RewardClipping(-1, 1), None),
        (RewardScaling(loc=1.0, scale=1.0), None),
        (RewardScaling(loc=0.0, scale=2.0, in_keys=[("next", "reward")]), 2),
        (RewardClipping(0, 1, in_keys=["observation"]), 1),
    ],
)
def test_a_transform_of_rewards_is_refused_unless_it_commutes_with_the_sum(transform, factor):
    data = World(1, ending=0).rollout(5)
    data["next", "reward"][:] = 3
    buffer = TrajectoryBuffer(5, n_step=NStep(3, 1.0), transform=transform)
    buffer.extend(data)
    if factor is None:
        with pytest.raises(ValueError, match="n-step sums.*on the environment"):
            buffer.sample(8)
    else:
        batch = buffer.sample(8)
        assert_near(batch["next", "reward"], 3 * factor * batch["steps_to_next_obs"])
