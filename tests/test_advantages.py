"""``GAE`` and ``VTrace``, where TorchRL's stand."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, InitTracker, SerialEnv
from torchrl.modules import LSTMModule, ValueOperator, set_recurrent_mode
from torchrl.objectives import ClipPPOLoss, value

from tests.world import MASK, World, assert_near, discrete_actor, identity_critic, worlds
from torchrl_traj import (
    GAE,
    GAETransform,
    RhoTransform,
    TrajectoryBuffer,
    VTrace,
    VTraceTransform,
    refresh,
    trajectories,
)

RESULTS = ["advantage", "value_target", "state_value", ("next", "state_value")]


def cartpole(policy, *transforms):
    env = SerialEnv(
        3, lambda: GymEnv("CartPole-v1", categorical_action_encoding=True, max_episode_steps=13)
    )
    for transform in transforms:
        env = env.append_transform(transform)
    env.set_seed(0)
    return list(Collector(env, policy, frames_per_batch=90, total_frames=180))[1]


@pytest.fixture(scope="module")
def acted():
    actor = discrete_actor(nn.Linear(4, 2))
    data = cartpole(actor)
    data["next", "truncated"] &= ~data["next", "terminated"]
    return actor, ValueOperator(nn.Linear(4, 1)), data


def assert_alike(found, expected, keys=RESULTS):
    for key in keys:
        torch.testing.assert_close(found[key], expected[key], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"average_gae": True},
        {"average_gae": True, "group_key": "action"},
        {"auto_reset_env": True},
        {"value_chunk_size": 1, "vectorized": True},
    ],
    ids=str,
)
def test_gae_equals_torchrls(acted, options, backend_device):
    _, critic, data = acted
    options = options | {"gamma": 0.9, "lmbda": 0.8}
    expected = value.GAE(value_network=critic, **options)(data.clone())
    gae = GAE(value_network=copy.deepcopy(critic).to(backend_device), **options)
    found = pickle.loads(pickle.dumps(gae))(data.clone().to(backend_device)).cpu()
    assert set(found.keys(True, True)) == set(expected.keys(True, True))
    assert_alike(found, expected)


@pytest.mark.parametrize("lay_out", [lambda x: x.transpose(0, 1), lambda x: x.reshape(-1)])
def test_time_may_stand_first_or_be_flattened(acted, lay_out):
    gae = GAE(gamma=0.9, lmbda=0.8, value_network=acted[1])
    assert_alike(gae(lay_out(acted[2].clone())), lay_out(gae(acted[2].clone())))


@given(worlds())
def test_it_follows_the_rule_on_a_wrapped_buffer(world):
    buffer = TrajectoryBuffer(9 * len(world.lanes))
    for _ in range(3):
        buffer.extend(world.rollout(5))
    found = GAE(gamma=0.5, lmbda=0.75, value_network=identity_critic())(trajectories(buffer))
    refresh(buffer, critic=identity_critic(), transform=GAETransform(0.5, 0.75))
    assert_alike(found, trajectories(buffer))


def test_the_critic_makes_one_pass(acted):
    rows, network = [], nn.Linear(4, 1)
    network.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    critic, data = ValueOperator(network), acted[2].clone()
    params = TensorDict.from_module(critic)
    GAE(gamma=0.9, lmbda=0.8, value_network=critic)(data, params=params, target_params=params.data)
    assert 90 + 3 + int(data["next", "done"][:, :-1].sum()) <= sum(rows) <= 1.2 * 90


def test_target_parameters_give_the_next_value(acted):
    _, critic, data = acted
    params = TensorDict.from_module(critic).data
    sets = {"params": params * 2, "target_params": params * -1}
    found, expected = [
        kind(gamma=0.9, lmbda=0.8, value_network=critic)(data.clone(), **sets)
        for kind in (GAE, value.GAE)
    ]
    assert_alike(found, expected)
    assert all(isinstance(x, nn.Parameter) for x in critic.parameters())


def test_gradients_are_torchrls(acted):
    found = []
    for kind in (GAE, value.GAE):
        data = acted[2].clone()
        inputs = [data[key].requires_grad_() for key in ("observation", ("next", "reward"))]
        gae = kind(gamma=0.9, lmbda=0.8, value_network=acted[1], differentiable=True)
        found.append(torch.autograd.grad(gae(data)["advantage"].square().sum(), inputs))
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-4)
    assert not GAE(gamma=0.9, lmbda=0.8, value_network=acted[1])(data)["advantage"].requires_grad


def test_average_gae_leaves_padding_out():
    data = World(3, padding=0.3).rollout(20)
    data["keep"] = torch.rand(3, 20, 1) < 0.8
    gae = GAE(gamma=0.9, lmbda=0.8, value_network=identity_critic(), average_gae=True)
    gae.set_keys(valid="keep", advantage="gain")
    gain, real = gae(data)["gain"], data[MASK] & data["keep"].squeeze(-1)
    assert_near(torch.stack(torch.std_mean(gain[real])), [1, 0])
    assert not gain[~real].any()


def test_a_recurrent_critic_runs_along_segments_and_keeps_the_stored_states():
    lstm = LSTMModule(4, 6, in_key="observation", out_key="features")
    critic = TensorDictSequential(lstm, ValueOperator(nn.Linear(6, 1), ["features"]))
    policy = TensorDictSequential(critic, discrete_actor(nn.Linear(4, 2)))
    data = cartpole(policy, InitTracker(), lstm.make_tensordict_primer())
    for x in critic.parameters():
        x.data.mul_(1.5)
    found = GAE.for_recurrent(gamma=0.9, lmbda=0.8, value_network=critic, average_gae=False)(
        data.clone()
    )
    assert torch.equal(found["recurrent_state_h"], data["recurrent_state_h"])
    with set_recurrent_mode(True):
        assert_near(found["state_value"], critic(data.clone())["state_value"])
    data = data.exclude("action_log_prob")  # No actor can then own the states.
    refresh(data, critic=critic, transform=GAETransform(0.9, 0.8), sequences=True)
    assert_alike(found, data)


def test_in_a_loss(acted):
    actor, critic, data = acted
    terms = []
    for kind in (GAE, value.GAE):
        loss = ClipPPOLoss(actor, critic)
        loss.make_value_estimator(kind, gamma=0.9, lmbda=0.8, value_network=loss.critic_network)
        terms.append(loss(data.clone()))
    assert_alike(*terms, keys=["loss_objective", "loss_critic"])


@pytest.mark.slow
def test_it_is_right_under_torch_compile(acted):
    gae = GAE(gamma=0.9, lmbda=0.8, value_network=acted[1], average_gae=True)
    compiled = torch.compile(gae, backend="aot_eager")
    assert_alike(compiled(acted[2].clone()), gae(acted[2].clone()))


def test_vtrace_scores_the_stored_action(acted, backend_device):
    _, critic, data = acted
    torch.manual_seed(5)
    actor, data = discrete_actor(nn.Linear(4, 2)), data.to(backend_device)
    vtrace = VTrace(
        gamma=0.9, actor_network=actor, value_network=critic, rho_thresh=1.2, c_thresh=0.9
    )
    found = vtrace(data.clone())
    expected = RhoTransform()(refresh(data.clone(), actor=actor, critic=critic))
    assert_alike(found, VTraceTransform(0.9, rho_max=1.2, c_max=0.9)(expected))
    assert expected["rho"].std() > 0.01 and "rho" not in found


def test_on_policy_vtrace_is_gae_with_lambda_1(acted):
    actor, critic, data = acted
    found = VTrace(gamma=0.9, actor_network=actor, value_network=critic, average_adv=True)(
        data.clone()
    )
    expected = value.GAE(gamma=0.9, lmbda=1.0, value_network=critic, average_gae=True)(data.clone())
    assert_alike(found, expected)


def test_without_a_critic_the_values_must_be_there():
    gae, data = GAE(gamma=0.5, lmbda=1.0, value_network=None), World(1).rollout(4)
    with pytest.raises(ValueError, match="state_value is missing"):
        gae(data)
    scored = refresh(data.clone(), critic=identity_critic(), transform=GAETransform(0.5, 1.0))
    assert_alike(gae(scored.exclude("advantage")), scored)


def test_skip_existing_keeps_values():
    data = refresh(World(1).rollout(4), critic=identity_critic())
    critic = TensorDictModule(torch.zeros_like, ["observation"], ["state_value"])
    GAE(gamma=0.5, lmbda=1.0, value_network=critic, skip_existing=True)(data)
    assert torch.equal(data["state_value"], data["observation"])


def test_shifted_drops_no_step_and_needs_no_next_observations(acted):
    _, critic, data = acted
    gae = GAE(gamma=0.9, lmbda=0.8, value_network=critic, shifted=True)
    found = gae(data.clone())
    assert_alike(found, value.GAE(gamma=0.9, lmbda=0.8, value_network=critic)(data.clone()))
    lacking, linked = gae(data.clone().exclude(("next", "observation"))), ~data["next", "done"]
    linked[:, -1] = False
    expected = found["next", "state_value"].where(linked, found["state_value"])
    assert_near(lacking["next", "state_value"], expected)
    assert found["shifted_valid"].all() and ("next", "observation") not in lacking
