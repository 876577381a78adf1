"""The one trial of a user's module: what it sees, and what is made of modules that look alike."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from tests.scoring.modules import critic_on, memory, with_states
from tests.world import assert_near, discrete_actor
from torchrl_traj import GAE, RhoTransform, TrajectoryBuffer, VTrace, refresh, trajectories
from torchrl_traj.scoring.recurrent import is_transparent


def episodes_of(observations):
    """``[lanes, T + 1, ...]`` observations, as one episode in each lane that a time limit ends."""
    lanes, steps = len(observations), observations.shape[1] - 1
    done = (torch.arange(steps) == steps - 1).expand(lanes, -1).unsqueeze(-1)
    after = {"observation": observations[:, 1:], "reward": torch.ones(lanes, steps, 1)}
    after |= {"done": done, "terminated": torch.zeros_like(done)}
    return TensorDict(observation=observations[:, :-1], next=after, batch_size=[lanes, steps])


def critic_of(function):
    return TensorDictModule(function, ["observation"], ["state_value"])


def causal_mean(x):
    return x.cumsum(-2) / torch.arange(1, x.shape[-2] + 1, device=x.device).unsqueeze(-1)


@pytest.mark.parametrize("sequences", [None, False, True])
def test_a_module_gets_only_real_steps(sequences, backend_device):
    def checking(x):
        assert torch.equal(x.sum(-1), torch.ones_like(x[..., 0])) and ((x == 0) | (x == 1)).all()
        return x[..., :1] * 2

    data = episodes_of(nn.functional.one_hot(torch.randint(3, (2, 7))).float())
    buffer = TrajectoryBuffer(16, device=backend_device)
    buffer.extend(data), buffer.extend(data)
    refresh(buffer, critic=critic_of(checking), sequences=sequences)
    held = trajectories(buffer)
    assert_near(held["state_value"], held["observation"][..., :1] * 2)


@pytest.mark.parametrize(
    "along_time",
    [
        causal_mean,
        lambda x: x.cummax(-2).values,
        lambda x: x.cummin(-2).values,
        lambda x: x + torch.arange(x.shape[-2]).unsqueeze(-1),  # Only the place counts.
    ],
)
@pytest.mark.parametrize(
    "tokens", [[3, 3, 3, 3, 1, 2, 0, 1], [1] * 900 + [0] + [1] * 99, [0] * 900 + [1] * 2 + [0]]
)
def test_memory_is_found_however_alike_the_steps_are(along_time, tokens):
    table, tokens = torch.tensor([[-1.0], [2.0], [0.5], [7.0]]), torch.tensor([tokens])
    scored = refresh(episodes_of(tokens), critic=critic_of(lambda x: along_time(table[x])))
    assert_near(scored["state_value"], along_time(table[tokens])[:, :-1])
    assert_near(scored["next", "state_value"], along_time(table[tokens])[:, 1:])


def test_memory_is_found_where_all_steps_are_equal():
    scored = refresh(episodes_of(torch.ones(1, 6, 1)), critic=critic_of(lambda x: x.cumsum(-2)))
    assert_near(scored["state_value"], [1, 2, 3, 4, 5])


def test_memory_that_starts_at_zero_is_found_once_it_has_grown():
    weight, data = torch.zeros(()), episodes_of(torch.randn(2, 6, 1))
    critic = critic_of(lambda x: x + weight * causal_mean(x))
    assert_near(refresh(data, critic=critic)["state_value"], x := data["observation"])
    weight += 1
    assert_near(refresh(data, critic=critic)["state_value"], x + causal_mean(x))


def test_memory_beside_a_stored_state_is_not_scored_step_by_step():
    body = TensorDictSequential(
        TensorDictModule(causal_mean, ["observation"], ["embedded"]), memory("gru")
    )
    data = with_states(episodes_of(torch.randn(2, 7, 4)), "gru")
    data["is_init"] = data["next", "done"].roll(1, 1)
    critic = critic_on(body)
    expected = refresh(data.clone(), critic=critic, sequences=True)["state_value"]
    assert_near(refresh(data, critic=critic)["state_value"], expected)


class NoisyConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(1, 1, 3)

    def forward(self, x):
        value = self.layer(x).flatten(1)
        return value + 1e-3 * torch.randn_like(value)


@pytest.mark.parametrize("estimator", [False, True])
def test_randomness_is_not_taken_for_memory(estimator):
    critic, data = critic_of(NoisyConvolution()), episodes_of(torch.randn(2, 6, 1, 3, 3))
    if estimator:
        GAE(gamma=1.0, lmbda=1.0, value_network=critic)(data)
    else:
        refresh(data, critic=critic)
    assert_near(data["state_value"], critic.module.layer(data["observation"].flatten(0, 1)), 0.01)


def test_randomness_of_its_own_is_an_error_that_names_sequences():
    generator, data = torch.Generator(), episodes_of(torch.randn(2, 6, 1))
    critic = critic_of(lambda x: x + 1e-3 * torch.randn(x.shape, generator=generator))
    with pytest.raises(ValueError, match="sequences=False"):
        refresh(data, critic=critic)
    assert_near(
        refresh(data, critic=critic, sequences=False)["state_value"], data["observation"], 0.01
    )


@pytest.mark.parametrize("kind", [GAE, VTrace])
def test_the_estimators_take_sequences(kind):
    sizes, actor = [], discrete_actor(nn.Linear(1, 2))
    data = actor(episodes_of(torch.randn(2, 51, 1))).detach()
    options = {"lmbda": 1.0} if kind is GAE else {"actor_network": actor}

    def values(function, sequences):
        critic = critic_of(lambda x: (sizes.append(len(x)), function(x))[1])
        estimator = kind(gamma=1.0, value_network=critic, sequences=sequences, **options)
        return estimator(data.clone())["state_value"]

    assert_near(values(torch.clone, False), data["observation"])
    assert len(sizes) == 1  # There was no trial.
    assert_near(values(causal_mean, True), causal_mean(data["observation"]))
    with pytest.raises(TypeError, match="True, False or None"):
        values(torch.clone, "yes")


@pytest.mark.parametrize("sequences", [None, True])
@pytest.mark.parametrize("has_memory", [True, False])
def test_an_episode_that_lost_its_start_is_unscored_only_by_a_module_with_memory(
    has_memory, sequences, backend_device
):
    actor = discrete_actor(causal_mean if has_memory else lambda x: x * 2)
    buffer = TrajectoryBuffer(10, device=backend_device)
    for _ in range(2):
        buffer.extend(actor(episodes_of(torch.randn(1, 7, 2))))
    refresh(buffer, actor=actor, transform=RhoTransform(), sequences=sequences)
    assert_near(trajectories(buffer)["rho"], [torch.nan if has_memory else 1] * 4 + [1] * 6)


def test_a_batch_norm_without_statistics_of_its_own_is_refused():
    network = nn.Sequential(nn.Flatten(0, -2), nn.BatchNorm1d(1, track_running_stats=False))
    critic = critic_of(lambda x: network(x).view(x.shape))
    assert not is_transparent(network)
    with pytest.raises(ValueError, match="depends on later steps"):
        refresh(episodes_of(torch.randn(2, 9, 1)), critic=critic)
