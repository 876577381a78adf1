"""With default settings, a call gives the right number, or an error that names the cure."""

import copy
import math

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import (
    Categorical,
    LazyTensorStorage,
    RandomSampler,
    ReplayBuffer,
    ReplayBufferEnsemble,
)
from torchrl.data.replay_buffers import Sequence
from torchrl.envs import RewardScaling
from torchrl.modules import EGreedyModule, GRUModule, ProbabilisticActor
from torchrl.objectives import value

from tests.store.test_seams import steps, zero_critic
from tests.world import MASK, assert_near, discrete_actor, identity_critic
from torchrl_traj import (
    GAE,
    GAETransform,
    Goal,
    HistoryWindows,
    Keys,
    MixedBuffer,
    NStep,
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    Recorder,
    RhoTransform,
    StandardizeTransform,
    StepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    TrajectorySampler,
    TrajectorySliceSampler,
    episodes,
    refresh,
    trajectories,
)
from torchrl_traj.gym import VectorCollector

SCORE = GAETransform(1.0, 1.0)


def holding(*rollouts, capacity=100, **options):
    buffer = TrajectoryBuffer(capacity, **options)
    for rollout in rollouts:
        buffer.extend(rollout)
    return buffer


def seen(batch):
    real = batch[batch[MASK]] if MASK in batch else batch
    return real["observation"].unique().tolist()


def test_loader_serves_the_newest_rollout():
    old, new = [steps(x, x + 1).set("advantage", torch.full((1, 2), 9.0 - x)) for x in (0, 2)]
    assert [seen(batch) for batch in holding(old, new).loader(2)] == [[2, 3]]


def test_loader_refuses_a_policys_steps_that_have_no_advantage():
    data = steps(0, 1).set("action_log_prob", torch.zeros(1, 2))
    with pytest.raises(ValueError, match="no advantage.*refresh"):
        list(holding(data, transform=RewardScaling(0.0, 0.5, [("next", "reward")])).loader(2))
    assert len(list(holding(data, transform=None).loader(slice_len=2))) == 1


@pytest.mark.parametrize("options, target", [({}, 5), ({"buffer_transforms": False}, 10)])
def test_refresh_scores_the_reward_that_the_learner_sees(options, target):
    buffer = holding(steps(0, reward=10), transform=RewardScaling(0.0, 0.5, [("next", "reward")]))
    for _ in range(2):
        refresh(buffer, critic=zero_critic(), transform=SCORE, **options)
    batch = buffer.sample(1)
    assert (batch["next", "reward"].item(), batch["value_target"].item()) == (5, target)


SAMPLERS = [
    StepSampler,
    lambda **options: StepSampler(replacement=False, **options),
    lambda **options: TrajectorySliceSampler(2, pad=True, cross_episodes=True, **options),
    PrioritizedStepSampler,
    lambda **options: PrioritizedTrajectorySliceSampler(2, **options),
]


@pytest.mark.parametrize("make", SAMPLERS)
def test_unscored_steps_raise_or_are_left_out(make, backend_device):
    buffer = holding(steps(0, 1, 2), steps(3, 4), capacity=5, sampler=make(), device=backend_device)
    refresh(buffer, critic=zero_critic(), transform=SCORE)
    buffer.extend(steps(5, 6))
    other = holding(steps(0, 1), sampler=make(), device=backend_device)
    for refused in (buffer, MixedBuffer({"a": buffer, "b": other}, {"a": 0.5, "b": 0.5})):
        with pytest.raises(RuntimeError, match="2 steps are unscored.*refresh"):
            refused.sample(4)
    buffer.set_sampler(make(unscored="skip"))
    batch = buffer.sample(40)
    assert seen(batch) == [2, 3, 4] and batch["advantage"].isfinite().all()
    refresh(buffer, critic=zero_critic(), transform=SCORE)
    assert seen(buffer.sample(60)) == [2, 3, 4, 5, 6]
    buffer.set_sampler(RandomSampler()), buffer.extend(steps(7))
    with pytest.raises(RuntimeError, match="unscored"):
        buffer.sample(4)


def with_an_unscored_step(sampler, device, **options):
    """One episode on a wrapped ring that holds 0 to 8. Only step 4 came without its scores."""
    buffer = TrajectoryBuffer(9, sampler=sampler, device=device, **options)
    buffer.extend(steps(-2, -1, 0, 1, 2, 3))
    refresh(buffer, critic=zero_critic(), transform=SCORE)
    buffer.extend(steps(4))
    buffer.extend(refresh(steps(5, 6, 7, 8), critic=zero_critic(), transform=SCORE))
    return buffer


def slices_seen(buffer):
    """Each distinct slice, as a string of its real steps, burn-in included."""
    batch = buffer.sample(100 * buffer.sampler.slice_len).cpu()
    is_real = batch[MASK] | batch["burn_in_mask"]
    assert batch["advantage"][is_real].isfinite().all()
    rows = zip(batch["observation"].squeeze(-1).int(), is_real)
    return {"".join(map(str, row[real].tolist())) for row, real in rows}


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (TrajectorySliceSampler, {}, "012 123 567 678"),
        (TrajectorySliceSampler, {"pad": True}, "0 01 012 123 23 3 5 56 567 678 78 8"),
        (TrajectorySliceSampler, {"burn_in": 1}, "012 0123 567 5678"),
        (TrajectorySliceSampler, {"cross_episodes": True}, "012 123 567 678"),
        (TrajectorySliceSampler, {"uniform_over": "episodes"}, "012 123 567 678"),
        (PrioritizedTrajectorySliceSampler, {}, "012 123 567 678"),
    ],
)
def test_no_slice_passes_an_unscored_step(make, options, expected, backend_device):
    sampler = make(3, unscored="skip", **options)
    assert slices_seen(with_an_unscored_step(sampler, backend_device)) == set(expected.split())


def test_a_history_window_looks_back_over_an_unscored_step(backend_device):
    sampler, history = (
        TrajectorySliceSampler(2, unscored="skip"),
        HistoryWindows({"observation": 3}),
    )
    buffer = with_an_unscored_step(sampler, backend_device, history=history)
    assert slices_seen(buffer) == {"23", "56", "67", "78"}
    batch = buffer.sample(40)
    back = batch["observation"].unsqueeze(-2) - batch["observation_history"]
    assert back.flatten(0, 1).unique(dim=0).flatten().tolist() == [2, 1, 0]


def test_a_sampler_of_ones_own_sees_segments_end_at_an_unscored_step(backend_device):
    class Looking(TrajectorySampler):
        def choose(self, held, count, generator):
            times = torch.tensor([2, 3, 5, 8])
            assert held.behind(times, 0).tolist() == [2, 3, 0, 3]
            assert held.ahead(times, 0).tolist() == [1, 0, 3, 0]
            return torch.stack([times, times * 0], 1)

    sampler, history = Looking(unscored="skip"), HistoryWindows({"observation": 3})
    buffer = with_an_unscored_step(sampler, backend_device, history=history)
    assert seen(buffer.sample(4)) == [2, 3, 5, 8]


def test_gae_refuses_drawn_steps():
    gae, buffer = GAE(gamma=1.0, lmbda=1.0, value_network=zero_critic()), holding(steps(*range(20)))
    with pytest.raises(ValueError, match="in no order.*refresh"):
        gae(buffer.sample(8))
    flat = steps(0, 1, 2).reshape(-1).set("index", torch.arange(3))  # as a stock buffer leaves it
    assert gae(flat)["advantage"].flatten().tolist() == [3, 2, 1]


def gru_critic(state="recurrent_state"):
    gru = GRUModule(1, 2, in_keys=["observation", state], out_keys=["features", ("next", state)])
    return TensorDictSequential(
        gru, TensorDictModule(nn.Linear(2, 1), ["features"], ["state_value"])
    )


def test_a_recurrent_critic_never_starts_from_nothing_in_mid_episode():
    data = steps(0, 1, 2, 3).set("is_init", torch.tensor([0, 0, 1, 0]).bool().view(1, 4, 1))
    with pytest.raises(ValueError, match="2 steps belong to episodes that began before"):
        refresh(data, critic=gru_critic())
    buffer = refresh(holding(data), critic=gru_critic(), transform=SCORE)
    assert trajectories(buffer)["advantage"].isnan().flatten().tolist() == [
        True,
        True,
        False,
        False,
    ]
    assert [seen(batch) for batch in buffer.loader(unscored="skip")] == [[2, 3]]


def test_refresh_does_not_replace_a_state_that_may_be_the_actors():
    data = steps(0, 1).update(
        {"action_log_prob": torch.zeros(1, 2), "recurrent_state": torch.ones(1, 2, 1, 2)}
    )
    with pytest.raises(ValueError, match="Pass actor="):
        refresh(data, critic=gru_critic(), sequences=True)
    assert data["recurrent_state"].eq(1).all()


def test_a_next_observation_that_was_not_given_is_the_following_steps(backend_device):
    data = steps(1, 2, 3)
    data["next", "observation"][:, :2] = torch.nan
    buffer = holding(*data.split(1, 1), device=backend_device)
    for scored in (
        refresh(data, critic=identity_critic()),
        trajectories(refresh(buffer, critic=identity_critic())),
    ):
        assert scored["next", "state_value"].flatten().tolist() == [2, 3, 4]


class PlainLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 1, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


@pytest.mark.parametrize("network", [PlainLSTM, lambda: lambda x: x.cumsum(-2)])
def test_a_critic_that_runs_along_time_by_itself_sees_each_lane_apart(network):
    critic = TensorDictModule(network(), ["observation"], ["state_value"])
    data = torch.cat(
        [steps(*(torch.arange(6) / 8 + lane).tolist(), gap=1 / 8) for lane in range(3)]
    )
    data["next", "terminated"] = data["next", "done"]
    options = {"gamma": 0.9, "lmbda": 0.9, "value_network": critic}
    expected = value.GAE(**options, deactivate_vmap=True)(data.clone())
    assert_near(GAE(**options)(data.clone())["advantage"], expected["advantage"])
    buffer = refresh(holding(data), critic=critic)
    assert_near(trajectories(buffer)["state_value"], expected["state_value"])


@pytest.mark.parametrize(
    "sampler", [TopKAdvantageSampler(1), PrioritizedStepSampler(50.0, by="advantage")]
)
def test_masked_tokens_do_not_count_in_a_rank(sampler, backend_device):
    data = TensorDict({"advantage": [[[2, 0, math.nan, 0], [1, 1, 1, 1]]], "row": [[0, 1]]}, [1, 2])
    data["real"] = torch.tensor([[[1, 0, 0, 0], [1, 1, 1, 1]]]).bool()
    buffer = holding(
        data, sampler=copy.deepcopy(sampler), keys=Keys(mask="real"), device=backend_device
    )
    assert buffer.sample(8)["row"].unique().tolist() == [0]


@pytest.mark.parametrize("padding", [False, True])
def test_a_new_step_gets_the_greatest_priority_that_is_held(padding, backend_device):
    def add(number):
        data = torch.cat([steps(number)] * 2)[:, 0]
        return buffer.add(data.set(MASK, torch.tensor([True, not padding])))

    def priorities():
        return buffer.state_dict()["ring"]["priorities"]["values"][:, 0].tolist()

    buffer = TrajectoryBuffer(6, sampler=PrioritizedStepSampler(eps=0.0), device=backend_device)
    for number, error in enumerate([1e6, 2, 3, 0.5]):
        buffer.update_priority(add(number)[: 2 - padding], error)
    add(4)
    assert priorities() == [3, 0.5, 3]


def test_n_step_asks_whether_a_lost_life_ends_a_sum():
    life, data = ("next", "end-of-life"), steps(0, 1, 2)
    data[life] = data["observation"] == 1
    with pytest.raises(ValueError, match=r"Keys\(done=\('next', 'end-of-life'\)"):
        holding(data, n_step=NStep(3, 1.0))
    for keys, sums in [
        (Keys(done=life, terminated=life), [2, 1, 1]),
        (Keys(done=("next", "done")), [3, 2, 1]),
    ]:
        assert NStep(3, 1.0, keys=keys).build(data)["next", "reward"].flatten().tolist() == sums


def demonstration(number, length=3):
    return {
        "observation": [float(number)] * length,
        "action": [number] * length,
        "reward": [0] * (length - 1) + [1],
    }


def test_a_last_step_is_dropped_only_when_that_is_asked_for():
    dataset = [demonstration(0)]
    for load in (TrajectoryBuffer.from_episodes, TrajectoryBuffer(9).add_episodes):
        with pytest.raises(ValueError, match=r"next_keys=\(\).*next_keys=\['observation'\]"):
            load(dataset)
    for next_keys, rewards in [((), [0, 0, 1]), (["observation"], [0, 0])]:
        buffer = TrajectoryBuffer.from_episodes(dataset, next_keys=next_keys)
        assert trajectories(buffer)["next", "reward"].flatten().tolist() == rewards


def test_episodes_keep_the_order_in_which_they_were_given(backend_device):
    dataset = [demonstration(number, length) for number, length in enumerate([4, 2, 3, 2])]
    buffer = TrajectoryBuffer.from_episodes(
        dataset, num_envs=2, next_keys=(), device=backend_device
    )
    assert [int(episode["action"][0]) for episode in episodes(buffer)] == [0, 1, 2, 3]
    assert seen(buffer.subset([0, 1]).sample(64)) == [0, 1]


def test_no_episode_is_overwritten():
    dataset, buffer = [demonstration(number) for number in range(3)], TrajectoryBuffer(6)
    with pytest.raises(ValueError, match="capacity of at least 9"):
        buffer.add_episodes(dataset, next_keys=())
    sized = TrajectoryBuffer.from_episodes(dataset, next_keys=()).copy()
    for write in (
        lambda: sized.add_episodes(dataset[:1], next_keys=()),
        lambda: sized.extend(next(episodes(sized))),
    ):
        with pytest.raises(ValueError, match="capacity of at least 12"):
            write()
    assert (
        not len(buffer)
        and seen(trajectories(sized + sized)) == [0, 1, 2]
        and len(sized + sized) == 18
    )
    for episode in dataset:  # A ring that its user sized lets its oldest episodes go.
        buffer.add_episodes([episode], next_keys=())
    assert seen(trajectories(buffer)) == [1, 2]


@pytest.mark.parametrize(
    "name, options",
    [
        ("index_serial", {}),
        ("episode_start", {"sampler": TrajectorySliceSampler(2)}),
        ("priority_weight", {"sampler": PrioritizedStepSampler()}),
        ("endpoint_index", {"n_step": NStep(2, 1.0)}),
    ],
)
def test_a_users_column_is_never_replaced(name, options):
    with pytest.raises(ValueError, match=name):
        holding(steps(0, 1).set(name, torch.ones(1, 2)), **options).sample(2)


@pytest.mark.parametrize("name", ["index", "index_serial", "priority_weight", "is_init"])
def test_a_goal_cannot_take_one_of_our_names(name):
    with pytest.raises(ValueError, match=f"would replace '{name}'"):
        holding(steps(0, 1), goals={name: Goal("observation", future=1)})


def uniform_actor():
    network = nn.Linear(4, 2)
    nn.init.zeros_(network.weight), nn.init.zeros_(network.bias)
    return discrete_actor(network)


def test_random_frames_have_their_true_log_probability():
    actor, options = uniform_actor(), {"frames_per_batch": 8, "init_random_frames": 8}
    rollout = next(iter(VectorCollector(gym.make_vec("CartPole-v1", 2), actor, **options)))
    assert_near(refresh(rollout, actor=actor, transform=RhoTransform())["rho"], [1] * 8)
    normal = TensorDictModule(
        lambda x: (x[:, :1], x[:, :1] * 0 + 1), ["observation"], ["loc", "scale"]
    )
    actor = ProbabilisticActor(
        normal,
        ["loc", "scale"],
        distribution_class=torch.distributions.Normal,
        return_log_prob=True,
    )
    rollout = next(iter(VectorCollector(gym.make_vec("Pendulum-v1", 2), actor, **options)))
    assert_near(rollout["action_log_prob"], [-math.log(4)] * 8)


def test_a_replaced_action_keeps_no_log_probability():
    actor = uniform_actor()
    policy = TensorDictSequential(actor, EGreedyModule(Categorical(2)))
    rollout = next(
        iter(VectorCollector(gym.make_vec("CartPole-v1", 2), policy, frames_per_batch=8))
    )
    assert "action_log_prob" not in rollout
    with pytest.raises(KeyError, match="EGreedyModule, replaces the action"):
        refresh(rollout, actor=actor, transform=RhoTransform())


def test_a_lane_that_stops_holds_no_other_back():
    buffer = TrajectoryBuffer(4000)
    recorder = Recorder(2, buffer)
    for number in range(1101):
        lanes = [0] if number else [0, 1]
        x = torch.full([len(lanes)], float(number))
        recorder.append(
            observation=x,
            action=x,
            reward=x,
            next_observation=x + 1,
            terminated=x < 0,
            env_ids=lanes,
        )
    assert len(buffer) > 2000
    recorder.flush()
    assert trajectories(buffer)[MASK].sum(1).tolist() == [1101, 1]


def test_what_could_have_no_effect_is_refused():
    sampler = TrajectorySliceSampler(2, pad=True)
    flat = ReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler)
    flat.extend(steps(0, 1, 2)[0])
    for call, advice in [
        (
            lambda: ReplayBufferEnsemble(flat, flat, batch_size=4, sample_from_all=True).sample(),
            "MixedBuffer",
        ),
        (lambda: TrajectoryBuffer(9).register_save_hook(print), "runs no hooks"),
        (lambda: TrajectoryBuffer(9, sample_unit=Sequence(2)), "TrajectorySliceSampler"),
        (lambda: TrajectoryBuffer(9, shared=True).share(False), "copy"),
        (lambda: type("Mine", (GAE,), {"_normalize_advantage": print}), "never calls"),
    ]:
        with pytest.raises((TypeError, ValueError), match=advice):
            call()


@pytest.mark.parametrize("offset, scale", [(1e7, 1), (0, 1e20)])
def test_large_numbers_are_standardized(offset, scale):
    data = TensorDict({"advantage": offset + scale * torch.arange(4.0)}, [4])
    assert_near(StandardizeTransform()(data)["advantage"], [-1.1619, -0.3873, 0.3873, 1.1619], 1e-4)
