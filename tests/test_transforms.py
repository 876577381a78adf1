from functools import partial

import pytest
import torch
from hypothesis import given
from tensordict import TensorDict, lazy_stack
from torchrl.collectors import Collector
from torchrl.envs import Compose, GymEnv, SerialEnv
from torchrl.modules import OneHotCategorical, ValueOperator
from torchrl.objectives.value import GAE

from tests import reference
from tests.world import BUFFERS, MASK, World, assert_near, discrete_actor, make_buffer, worlds
from torchrl_traj import (
    GAETransform,
    Keys,
    NStep,
    ReturnsTransform,
    RhoTransform,
    TrajectorySliceSampler,
    VTraceTransform,
    refresh,
    trajectories,
)


def valued(data):
    data["state_value"] = data["observation"]
    data["next", "state_value"] = data["next", "observation"]
    return data


def expected_gae(world):
    return [reference.gae(lane, 0.9, 0.8) for lane in world.lanes]


@given(worlds())
def test_links_come_from_every_kind_of_flag(device, world):
    data = GAETransform(0.9, 0.8)(valued(world.rollout(12)).to(device))
    assert data["advantage"].shape == data["state_value"].shape
    assert_near(data["advantage"], expected_gae(world), 1e-4)


@pytest.mark.parametrize(
    "variant",
    [
        lambda d: d.set(("next", "reward"), d["next", "reward"].double()),
        lambda d: d.set(("next", "reward"), d["next", "reward"][..., 0]),
        lambda d: d.set(("next", "done"), d["next", "done"].long()[..., 0]),
        lambda d: d.set(("next", "done"), d["next", "truncated"]),
        lambda d: d.exclude(("next", "done")),
        lambda d: d.exclude(("next", "terminated")),
        lambda d: d.set("state_value", d["state_value"][..., 0]),
        lambda d: d.set("note", "not a tensor"),
        lambda d: lazy_stack(list(d.unbind(0))),
        lambda d: d.lock_(),
    ],
)
def test_data_as_users_bring_it(variant):
    world = World(3, ending=0.3)
    data = valued(world.rollout(10))
    data["next", "truncated"] = data["next", "done"] & ~data["next", "terminated"]
    data = GAETransform(0.9, 0.8)(variant(data))
    assert data["advantage"].shape == data["state_value"].shape
    assert_near(data["advantage"], expected_gae(world), 1e-4)


def test_finding_time():
    world = World(3, ids=True)
    data, transform = valued(world.rollout(10)), GAETransform(0.9, 0.8)
    assert_near(
        transform(data.transpose(0, 1).clone())["advantage"].transpose(0, 1),
        expected_gae(world),
        1e-4,
    )
    assert_near(transform(data[0])["advantage"], expected_gae(world)[0], 1e-4)
    data.names = None
    assert_near(transform(data.unsqueeze(0))["advantage"], expected_gae(world), 1e-4)
    assert_near(
        GAETransform(0.9, 0.8, time_dim=0)(data[1])["advantage"], expected_gae(world)[1], 1e-4
    )
    with pytest.raises(ValueError, match="shuffled.*refresh"):
        transform(data[0])


def test_refusals():
    data = valued(World(2).rollout(5))
    with pytest.raises(ValueError, match="one-step"):
        GAETransform(0.9, 0.8)(NStep(2, 0.9).build(data))
    with pytest.raises(KeyError, match="state_value.*refresh"):
        GAETransform(0.9, 0.8)(data.exclude("state_value"))
    with pytest.raises(KeyError, match="RhoTransform"):
        VTraceTransform(0.9)(data)
    with pytest.raises(KeyError, match="where episodes end"):
        GAETransform(0.9, 0.8)(data.exclude(("next", "done"), ("next", "terminated")))
    with pytest.raises(ValueError, match="gamma"):
        ReturnsTransform(1.1)


def test_outputs_are_detached_unless_asked():
    data = valued(World(2).rollout(5))
    data["state_value"] = data["state_value"].clone().requires_grad_()
    assert not GAETransform(0.9, 0.8)(data)["advantage"].requires_grad
    assert GAETransform(0.9, 0.8, differentiable=True)(data)["advantage"].requires_grad


def test_rho_sums_heads_and_takes_the_values_shape():
    data = valued(World(2, padding=0.3).rollout(5))
    data.update(
        {"a": torch.rand(2, 5), "b": torch.rand(2, 5, 3), "target_log_prob": torch.rand(2, 5)}
    )
    RhoTransform(keys=Keys(action_log_prob=["a", "b"]))(data)
    assert data["rho"].shape == (2, 5, 1)
    expected = (data["target_log_prob"] - data["a"] - data["b"].sum(-1)).exp()
    assert_near(data["rho"], expected * data[MASK])
    with pytest.raises(ValueError, match="same actions"):
        RhoTransform(keys=Keys(action_log_prob="b"))(data.exclude("state_value"))


def test_agents_with_their_own_flags():
    agents = TensorDict(reward=torch.ones(1, 3, 2, 1), batch_size=[1, 3, 2])
    agents["done"] = agents["terminated"] = torch.tensor([[1, 0], [0, 0], [0, 0]]).view(1, 3, 2, 1)
    shared = torch.zeros(1, 3, 1, dtype=torch.bool)
    data = TensorDict(
        next={"agents": agents, "done": shared, "terminated": shared}, batch_size=[1, 3]
    )
    data["next", "state_value"] = torch.full((1, 3, 2, 1), 8.0)
    data["is_init"] = torch.tensor([[[True], [False], [True]]])
    keys = Keys(reward=("next", "agents", "reward"), done=("next", "agents", "done"))
    assert_near(ReturnsTransform(0.5, keys=keys)(data)["returns"], [[1, 3.5], [5, 5], [5, 5]])


@pytest.mark.parametrize(("kind", "ndim"), [(kind, 2) for kind in BUFFERS] + [("tensordict", 1)])
def test_on_the_write_path(kind, ndim):
    world, buffer = World(1), make_buffer(kind, 20, ndim=ndim)
    buffer.append_transform(Compose(ReturnsTransform(0.9), GAETransform(0.9, 0.8)), invert=True)
    data = valued(world.rollout(10))
    data.names = None
    buffer.extend(data if ndim == 2 else data[0])
    assert_near(trajectories(buffer)["advantage"], expected_gae(world), 1e-4)
    assert "returns" in buffer.sample(3)


@pytest.mark.parametrize("kind", BUFFERS)
def test_on_sampled_slices(kind):
    sampler = TrajectorySliceSampler(4, burn_in=2, pad=True)
    transform = ReturnsTransform(1.0, bootstrap=False)
    buffer = make_buffer(kind, 60, sampler=sampler, transform=transform, prefetch=2, batch_size=64)
    buffer.extend(World(3, ending=0.3).rollout(20))
    for _ in range(4):
        batch = buffer.sample()
        rewards = batch["next", "reward"].squeeze(-1) * batch[MASK]
        assert not batch[MASK][:, 2:].all()
        assert_near(batch["returns"], rewards.flip(1).cumsum(1).flip(1) * batch[MASK])


def test_as_a_collectors_postproc_it_matches_torchrl():
    actor = discrete_actor(torch.nn.Linear(4, 2), distribution=OneHotCategorical)
    critic = ValueOperator(torch.nn.Linear(4, 1), in_keys=["observation"])
    scores = Compose(RhoTransform(), ReturnsTransform(0.9, off_policy=True), GAETransform(0.9, 0.8))
    env = SerialEnv(2, lambda: GymEnv("CartPole-v1", max_episode_steps=15))
    postproc = partial(refresh, actor=actor, critic=critic, transform=scores)
    for data in Collector(env, actor, frames_per_batch=128, total_frames=256, postproc=postproc):
        stock = GAE(gamma=0.9, lmbda=0.8, value_network=critic)(data.clone())
        assert data["next", "truncated"].any()
        assert_near(data["advantage"], stock["advantage"], 1e-4)
        assert_near(data["rho"], torch.ones(128))
    alone = ReturnsTransform(0.0, bootstrap=False)
    env = GymEnv("CartPole-v1")
    (data,) = Collector(env, actor, frames_per_batch=8, total_frames=8, postproc=alone)
    assert_near(data["returns"], torch.ones(8))


def test_a_transform_compiles_to_one_graph():
    data = World(2, is_init=True, ids=True, padding=0.1).rollout(6)
    data["state_value"], data["next", "state_value"] = torch.randn(2, 2, 6, 1)
    transform = GAETransform(0.9, 0.8)
    compiled = torch.compile(transform, fullgraph=True, backend="aot_eager")
    assert_near(compiled(data.clone())["advantage"], transform(data)["advantage"])


def test_the_unweighted_advantage_keeps_only_later_rhos():
    after = {
        "reward": torch.ones(1, 2),
        "state_value": torch.zeros(1, 2),
        "done": torch.zeros(1, 2) > 0,
    }
    entries = {"state_value": torch.zeros(1, 2), "rho": torch.tensor([[0.25, 0.5]]), "next": after}
    data = VTraceTransform(1.0, weighted=False)(TensorDict(entries, [1, 2]))
    assert data["advantage"].tolist() == [[1.5, 1]] and data["value_target"].tolist() == [
        [0.375, 0.5]
    ]
