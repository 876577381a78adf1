"""A stepwise module sees few shapes over a run, so that it can be compiled for static ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import ActorValueOperator, GRUModule, ProbabilisticActor, ValueOperator

from tests import reference
from tests.world import World, assert_near, discrete_actor, make_buffer
from torchrl_traj import GAE, GAETransform, TrajectoryBuffer, VTrace, refresh, trajectories


def watched(outputs=1):
    """A network whose first output is its input, and the inputs of its calls."""
    network, calls = nn.Linear(1, outputs, bias=False), []
    nn.init.ones_(network.weight)
    network.register_forward_hook(lambda _, inputs, __: calls.append(inputs[0]))
    return network, calls


def ending_rarely(world, steps):
    """A rollout in which just under a tenth of the steps, or fewer, end an episode."""
    data = world.rollout(steps)
    ends = torch.randperm(data.numel())[: world.random.randint(0, (data.numel() - 1) // 10)]
    data["next", "done"].view(-1)[ends] = True
    data["next", "observation"].view(-1)[ends] += 0.5
    return data.set("action", data["action"] % 2).set("action_log_prob", -torch.ones(data.shape))


@given(
    lanes=st.sampled_from([1, 2, 7, 32]),
    steps=st.sampled_from([16, 17, 24, 100]),
    how=st.sampled_from(["GAE", "VTrace", "rollout", "ours", "tensordict", "one trunk"]),
    rollouts_held=st.sampled_from([1, 2.5, 100]),
    chunk_size=st.sampled_from([100, 65_536]),
    padding=st.sampled_from([0.0, 0.03]),
)
def test_three_shapes_and_few_rows(lanes, steps, how, rollouts_held, chunk_size, padding):
    world = World(lanes, ending=0.0, padding=padding)
    (valuing, value_calls), (acting, actor_calls) = watched(), watched(2)
    critic, actor = ValueOperator(valuing), discrete_actor(acting)
    if how == "one trunk":
        trunk = TensorDictModule(valuing, ["observation"], ["hidden"])
        head = ValueOperator(nn.Identity(), ["hidden"])
        both = ActorValueOperator(trunk, discrete_actor(acting, "hidden"), head)
        critic, actor = both.get_value_operator(), both.get_policy_operator()
    capacity = int(lanes * steps * rollouts_held)
    buffer = make_buffer("tensordict" if how == "tensordict" else "ours", capacity)
    shapes = [set(), set()]
    for _ in range(6):
        data = ending_rarely(world, steps)
        if how == "GAE":
            GAE(gamma=0.9, lmbda=0.9, value_network=critic)(data)
        elif how == "VTrace":
            VTrace(gamma=0.9, actor_network=actor, value_network=critic)(data)
        elif how == "rollout":
            refresh(data, actor=actor, critic=critic, chunk_size=chunk_size)
        else:
            buffer.extend(data)
            data = trajectories(refresh(buffer, actor=actor, critic=critic, chunk_size=chunk_size))
        real = data.get(("collector", "mask"), torch.ones(data.shape, dtype=torch.bool))
        for group in (data, data["next"]):
            assert torch.equal(group["state_value"][real], group["observation"][real])
        seen = torch.cat([data["observation"][real], data["next", "observation"][real]])
        for calls, found in zip((value_calls, actor_calls), shapes):
            assert sum(map(len, calls)) <= 1.25 * data.numel()
            assert all(torch.isin(x, seen).all() for x in calls)  # Padding repeats real steps.
            found.update(x.shape for x in calls)
            calls.clear()
    assert 1 <= len(shapes[0]) <= 3 and len(shapes[1]) <= 3


@pytest.mark.parametrize("stored", [False, True])
def test_a_critic_that_is_compiled_for_static_shapes_serves_a_run(stored):
    torch.compiler.reset()
    network = torch.compile(nn.Linear(1, 1), dynamic=False, fullgraph=True, backend="aot_eager")
    critic, world = ValueOperator(network), World(64, ending=0.03)
    nn.init.ones_(network.weight), nn.init.zeros_(network.bias)
    buffer, gae = TrajectoryBuffer(64 * 24 * 10), GAE(gamma=0.5, lmbda=0.5, value_network=critic)
    for _ in range(12):
        data = world.rollout(24)
        if stored:
            buffer.extend(data)
            refresh(buffer, critic=critic, transform=GAETransform(0.5, 0.5))
        else:
            gae(data)
    data = trajectories(buffer) if stored else data
    expected = [reference.gae(lane, 0.5, 0.5) for lane in world.held(data.shape[1])]
    assert_near(data["advantage"], expected, 1e-2)


def test_masked_steps_are_not_made_up_for_by_padding():
    data, (network, calls) = World(8, ending=0.02, padding=0.7).rollout(100), watched()
    GAE(gamma=0.9, lmbda=0.9, value_network=ValueOperator(network))(data)
    real = data["collector", "mask"]
    needed = real.sum() + (real & ~(real.roll(-1, 1) & ~data["next", "done"][..., 0])).sum() + 8
    assert sum(map(len, calls)) <= needed + data.numel() / 48


def test_a_critic_stays_stepwise_beside_an_actor_that_runs_along_time():
    gru = GRUModule(input_size=1, hidden_size=2, in_key="observation", out_key="logits")
    actor = ProbabilisticActor(gru, ["logits"], distribution_class=torch.distributions.Categorical)
    world, (network, calls) = World(8, ending=0.0), watched()
    buffer = TrajectoryBuffer(8 * 32 * 6)
    for _ in range(6):
        buffer.extend(ending_rarely(world, 32))
        refresh(buffer, actor=actor, critic=ValueOperator(network))
    data = trajectories(buffer)
    assert torch.equal(data["state_value"], data["observation"])
    assert len({x.shape for x in calls}) <= 3 and data["target_log_prob"].isfinite().all()


def test_next_inputs_of_another_dtype_get_calls_of_their_own(backend_device):
    data = World(2).rollout(20).to(backend_device)
    data["next", "observation"] = data["next", "observation"].double()
    critic = TensorDictModule(torch.Tensor.float, ["observation"], ["state_value"])
    refresh(data, critic=critic, chunk_size=16)
    assert torch.equal(data["state_value"], data["observation"])
    assert torch.equal(data["next", "state_value"].double(), data["next", "observation"])
