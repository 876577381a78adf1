import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical, Normal
from torchrl.collectors import Collector
from torchrl.envs import Compose, GymEnv, InitTracker, SerialEnv, TransformedEnv
from torchrl.modules import GRUModule, ProbabilisticActor, ValueOperator

from tests import reference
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
    Keys,
    RhoTransform,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    VTraceTransform,
    refresh,
    trajectories,
)


class Spy(nn.Module):
    """The identity, noting how it was called."""

    def __init__(self):
        super().__init__()
        self.rows, self.modes = [], set()

    def forward(self, x):
        self.rows.append(len(x))
        self.modes.add((self.training, torch.is_grad_enabled()))
        return x


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("chunk_size", [1, 7, 1000])
def test_a_wrapped_buffer_is_scored_in_time_order(kind, chunk_size, device):
    world, buffer = World(3, padding=0.1, ids=True, strays=0.1), make_buffer(kind, 30, device)
    for steps in (4, 9, 3):
        buffer.extend(world.rollout(steps))
    gae = GAETransform(0.9, 0.8)
    assert refresh(buffer, critic=identity_critic(), transform=gae, chunk_size=chunk_size) is buffer
    expected = [reference.gae(lane, 0.9, 0.8) for lane in world.held(10)]
    assert_near(trajectories(buffer)["advantage"], expected, 1e-4)


@pytest.mark.parametrize("stored", [False, True])
def test_the_critic_sees_each_observation_once_in_chunks_and_in_eval_mode(stored):
    data, spy = World(4, ending=0.05).rollout(50), Spy()
    data["next", "observation"][1, 7] = -5  # It differs inside an episode, too.
    distinct = len(torch.cat([data["observation"], data["next", "observation"]]).unique())
    subject = data
    if stored:
        subject = TrajectoryBuffer(200)
        subject.extend(data)
    refresh(subject, critic=ValueOperator(spy, in_keys=["observation"]), chunk_size=64)
    result = trajectories(subject) if stored else data
    assert torch.equal(result["next", "state_value"], data["next", "observation"])
    assert spy.rows[:2] == [4, 4]  # These show that it takes each step alone.
    assert distinct <= sum(spy.rows[2:]) <= 1.2 * 200 and max(spy.rows) <= 64
    assert spy.modes == {(False, False)} and spy.training


def test_a_recurrent_model_gets_its_stored_state():
    gru = GRUModule(input_size=4, hidden_size=8, in_key="observation", out_key="memory")
    base = SerialEnv(2, lambda: GymEnv("CartPole-v1", categorical_action_encoding=True))
    env = TransformedEnv(base, Compose(InitTracker(), gru.make_tensordict_primer()))
    head, value = discrete_actor(nn.Linear(8, 2), "memory"), nn.Linear(8, 1)
    actor = ProbabilisticActor(
        TensorDictSequential(gru, head[0]),
        in_keys=["logits"],
        distribution_class=Categorical,
        return_log_prob=True,
    )
    buffer = TrajectoryBuffer(100)
    for data in Collector(env, actor, frames_per_batch=60, total_frames=180):
        buffer.extend(data)
    critic = TensorDictSequential(gru, ValueOperator(value, in_keys=["memory"]))
    data = trajectories(refresh(buffer, actor=actor, critic=critic, transform=RhoTransform()))
    assert_near(data["rho"], torch.ones(2, 50))
    assert_near(data["state_value"], value(data["memory"]).detach())
    after = gru.gru(data["next", "observation"].view(100, 1, 4), data["memory"].view(1, 100, 8))[0]
    assert_near(data["next", "state_value"], value(after).detach())


def test_composite_actions_are_scored_head_by_head():
    def parameters(x):
        return torch.cat([x, -x], -1) / 9, x[..., 0], torch.ones_like(x[..., 0])

    names = [("params", "gear", "logits"), ("params", "push", "loc"), ("params", "push", "scale")]
    actor = ProbabilisticActor(
        TensorDictModule(parameters, in_keys=["observation"], out_keys=names),
        in_keys=["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": {"gear": Categorical, "push": Normal}},
        return_log_prob=True,
    )
    data = actor(World(2).rollout(4))
    data["push_log_prob"] -= 1
    keys = Keys(action_log_prob=["gear_log_prob", "push_log_prob"])
    buffer = TrajectoryBuffer(8, keys=keys)
    buffer.extend(data)
    refresh(buffer, actor=actor, transform=RhoTransform())
    assert_near(trajectories(buffer)["rho"], torch.ones(2, 4).exp())


def test_agent_groups():
    world, keys = World(2), Keys(reward=("agents", "reward"), value=("agents", "state_value"))
    buffer, scale = TrajectoryBuffer(12, keys=keys), torch.tensor([[1.0], [2.0], [3.0]])
    for _ in range(2):
        data = world.rollout(4)
        for node, names in ((data, ["observation"]), (data["next"], ["observation", "reward"])):
            entries = {name: node.pop(name).unsqueeze(2) * scale for name in names}
            node["agents"] = TensorDict(entries, [2, 4, 3])
        buffer.extend(data)
    critic = TensorDictModule(Spy(), [("agents", "observation")], [("agents", "state_value")])
    data = trajectories(refresh(buffer, critic=critic, transform=GAETransform(0.5, 1.0)))
    expected = torch.tensor([reference.gae(lane, 0.5, 1.0) for lane in world.held(6)])
    assert data["agents"].shape == (2, 6, 3)
    assert_near(data["advantage"], expected[..., None, None] * scale)


def test_any_function_can_be_the_transform():
    buffer = TrajectoryBuffer(8)
    buffer.extend(World(2).rollout(3))
    refresh(buffer, transform=lambda data: data.set("sum", data["observation"].cumsum(1)))
    data = trajectories(buffer)
    assert torch.equal(data["sum"], data["observation"].cumsum(1))


def test_a_failure_stores_nothing():
    buffer = TrajectoryBuffer(8)
    buffer.extend(World(2).rollout(3).set("action_log_prob", torch.zeros(2, 3)))
    before = trajectories(buffer)
    for options, error, message in [
        ({"transform": RhoTransform()}, KeyError, "'target_log_prob'.*actor="),
        ({"transform": lambda d: d.set("action_log_prob", d["action"])}, ValueError, "never"),
        ({"actor": nn.Linear(1, 1)}, TypeError, "probabilistic"),
        ({"keys": Keys(value="other")}, KeyError, "wrote no 'other'"),
    ]:
        with pytest.raises(error, match=message):
            refresh(buffer, critic=identity_critic(), **options)
        assert_same(trajectories(buffer), before)
    with pytest.raises(RuntimeError, match="empty buffer"):
        refresh(TrajectoryBuffer(8), critic=identity_critic())


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cpu_store_is_scored_on_the_gpu():
    buffer, network = TrajectoryBuffer(8), nn.Linear(1, 1).cuda()
    buffer.extend(World(2).rollout(3))
    critic = ValueOperator(network, in_keys=["observation"])
    data = trajectories(refresh(buffer, critic=critic, transform=GAETransform(0.5, 1.0)))
    assert data["advantage"].is_cpu
    assert_near(data["state_value"], network(data["observation"].cuda()).detach())


@pytest.mark.parametrize("path", ["refresh", "write"])
def test_time_dim_does_not_mislead_where_the_buffer_lays_steps_out(path):
    world, buffer = World(2), TrajectoryBuffer(12)
    data = refresh(world.rollout(6), critic=identity_critic()).transpose(0, 1)
    gae = GAETransform(0.5, 1.0, time_dim=0)
    if path == "write":
        buffer.append_transform(gae, invert=True).extend(data)
    else:
        buffer.extend(data)
        refresh(buffer, transform=gae)
    assert_near(buffer["advantage"], [reference.gae(lane, 0.5, 1.0) for lane in world.lanes])


def test_a_transforms_keys_add_to_the_buffers():
    world, buffer = World(2, padding=0.4), TrajectoryBuffer(20, keys=Keys(mask="valid"))
    buffer.extend(world.rollout(10).rename_key_(("collector", "mask"), "valid"))
    gae = GAETransform(0.5, 1.0, keys=Keys(advantage="A"))
    refresh(buffer, critic=identity_critic(), transform=gae)
    assert_near(buffer["A"], [reference.gae(lane, 0.5, 1.0) for lane in world.lanes])


def test_rho_must_not_be_wider_than_the_value():
    data = World(2).rollout(3).set("rho", torch.ones(2, 3, 4))
    with pytest.raises(ValueError, match="RhoTransform once the value is there"):
        refresh(data, critic=identity_critic(), transform=VTraceTransform(0.9))


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("omitted", ["actor", "critic"])
@pytest.mark.parametrize("rows", [50, 6], ids=["roomy", "wrapped"])
def test_steps_stay_unscored_until_a_refresh_has_had_every_module(kind, omitted, rows):
    modules = {"actor": discrete_actor(nn.Linear(1, 2)), "critic": identity_critic()}
    score = Compose(RhoTransform(), VTraceTransform(0.9))
    data = World(2, ending=0).rollout(8)
    data.update({"action": data["action"] % 2, "action_log_prob": torch.full((2, 8), -0.5)})
    buffer, lost = make_buffer(kind, 2 * rows), max(8 - rows, 0)
    buffer.set_sampler(TopKAdvantageSampler(fraction=1.0))
    buffer.extend(data[:, :5].clone())
    before = trajectories(refresh(buffer, **modules, transform=score))["advantage"]
    buffer.extend(data[:, 5:].clone())

    refresh(buffer, **(modules | {omitted: None}), transform=score)
    with pytest.raises(RuntimeError, match="6 steps are unscored.*actor or critic"):
        buffer.sample(4)
    assert_near(trajectories(buffer)["advantage"][:, : 5 - lost], before[:, lost:])

    refresh(buffer, **{omitted: modules[omitted]}, transform=score)
    expected = refresh(data, **modules, transform=score)["advantage"]
    assert_near(trajectories(buffer)["advantage"], expected[:, lost:])
    assert buffer.sample(2 * (8 - lost))["advantage"].isfinite().all()


@pytest.mark.parametrize("kind", BUFFERS)
def test_the_unweighted_advantage_crosses_the_wrap_and_not_the_write_head(kind):
    after = {"reward": torch.ones(1, 6, 1), "state_value": torch.zeros(1, 6, 1)}
    after["done"] = torch.zeros(1, 6, 1, dtype=torch.bool)
    entries = {"state_value": torch.zeros(1, 6, 1), "rho": torch.full((1, 6, 1), 0.5)}
    buffer = make_buffer(kind, 4)
    for part in TensorDict({**entries, "next": after}, [1, 6]).split(3, dim=1):
        buffer.extend(part)
    refresh(buffer, transform=VTraceTransform(1.0, weighted=False))
    assert trajectories(buffer)["advantage"].flatten().tolist() == [1.875, 1.75, 1.5, 1]


def test_an_earlier_part_of_the_transform_may_supply_the_values():
    def values(data):
        data["state_value"] = data["observation"]
        data["next", "state_value"] = data["next", "observation"]
        return data

    world, buffer = World(2), TrajectoryBuffer(100)
    for _ in range(2):
        buffer.extend(world.rollout(4))
        refresh(buffer, transform=Compose(values, GAETransform(0.9, 0.9)))
    assert next(iter(buffer.loader(num_rollouts=2)))["advantage"].isfinite().sum() == 16
