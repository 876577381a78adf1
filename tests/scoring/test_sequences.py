"""``refresh(sequences=True)`` equals running the module over each segment alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, InitTracker, SerialEnv
from torchrl.modules import GRUModule, RandomPolicy, set_recurrent_mode

from tests.scoring.modules import WIDTH, actor_on, alone, critic_on, segments, trunk, with_states
from tests.world import BUFFERS, MASK, World, assert_near, assert_same, make_buffer, worlds
from torchrl_traj import (
    GAETransform,
    RhoTransform,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    refresh,
    trajectories,
)


def rollout(world, steps):
    data = world.rollout(steps)
    return data.set("action", data["action"] % 2)


def check_values(scored, before, lanes, critic):
    for lane, times in segments(lanes):
        values = alone(critic, before[lane, times], continued=True)["state_value"]
        assert_near(scored[lane, times]["state_value"], values[:-1])
        assert_near(scored[lane, times]["next", "state_value"], values[1:])


@pytest.mark.parametrize("kind", ["lstm", "gru", "deep lstm", "deep gru", "hidden lstm"])
@pytest.mark.parametrize("stored", [False, True])
def test_rollouts_and_wrapped_buffers_at_any_chunk_size(kind, stored):
    body = trunk(kind)
    actor, critic = actor_on(body), critic_on(body)

    @settings(max_examples=6)
    @given(worlds(), st.sampled_from([1, 3, 1000]), st.sampled_from([None, *BUFFERS]))
    def check(world, chunk_size, home):
        data = rollout(world, 14)
        data = with_states(data, kind) if stored else data
        subject, lanes = data[:, 4:].clone(), world.held(10)
        if home is not None:
            subject = make_buffer(home, 10 * len(lanes))
            subject.extend(data[:, :7].clone()), subject.extend(data[:, 7:].clone())
        try:
            refresh(subject, actor=actor, critic=critic, sequences=True, chunk_size=chunk_size)
        except ValueError as error:
            assert "began before this data" in str(error) and home is None and not stored
            return
        scored, before = subject if home is None else trajectories(subject), data[:, 4:]
        assert not scored["state_value"][~scored.get(MASK, torch.tensor(True))].any()
        assert ("state_h" in scored) == stored
        for lane, times in segments(lanes):
            found, segment = scored[lane, times], before[lane, times]
            if found["state_value"].isnan().all():  # Its memory is lost with its episode's start.
                assert not stored and (times.start == 0 or not lanes[lane][times.start].start)
                continue
            values = alone(critic, segment, continued=True)["state_value"]
            assert_near(found["state_value"], values[:-1])
            assert_near(found["next", "state_value"], values[1:])
            chances = alone(actor, segment)["logits"].log_softmax(-1)
            assert_near(found["target_log_prob"], chances.gather(1, segment["action"][:, None]))
            for key in [key for key in ("state_h", "state_c") if key in found]:
                after = [alone(body, segment[: t + 1])["next", key][-1] for t in range(len(found))]
                assert_near(found["next", key], torch.stack(after))
                assert_near(found[key], torch.stack([segment[key][0], *after[:-1]]))

    check()


@pytest.mark.parametrize("fill", [None, torch.zeros])
def test_a_critic_that_never_acted_has_memory_by_default_and_keeps_it(fill, device):
    world, critic = World(2, ending=0.1), critic_on(trunk("lstm"))
    buffer, data = TrajectoryBuffer(100, device=device), rollout(world, 20)
    data = with_states(data, "lstm", fill) if fill else data
    for start, stop in [(0, 12), (12, 20), (20, 20)]:
        if start < stop:
            buffer.extend(data[:, start:stop])
        nn.init.normal_(next(critic.parameters()), std=0.05)
        refresh(buffer, critic=critic)
        check_values(trajectories(buffer).cpu(), data, [x[:stop] for x in world.lanes], critic)


def collected(actor, frames, **options):
    def make():
        env = GymEnv("CartPole-v1", categorical_action_encoding=True, max_episode_steps=12)
        return env.append_transform(InitTracker())

    actor.module[0][0][0].module[0] = nn.Linear(4, WIDTH)
    options |= {"frames_per_batch": frames, "auto_register_policy_transforms": True}
    return iter(Collector(SerialEnv(2, make), actor, **options))


@pytest.mark.parametrize("kind", ["transformer", "lstm"])
def test_an_unchanged_actor_has_rho_of_1_and_acts_on_undisturbed(kind):
    actor, buffer = actor_on(trunk(kind)), TrajectoryBuffer(200)
    rollouts = collected(actor, 20)
    for _ in range(3):
        buffer.extend(next(rollouts))
        refresh(buffer, actor=actor, transform=RhoTransform(), sequences=kind == "lstm" or None)
        assert_near(buffer["rho"].flatten(), torch.ones(len(buffer)))


@pytest.mark.parametrize("home", BUFFERS)
def test_a_transformer_leaves_steps_unscored_whose_start_is_gone(home):
    world, critic = World(2, seed=4, ending=0.25, is_init=True), critic_on(trunk("transformer"))
    buffer, data = make_buffer(home, 20), rollout(world, 14)
    buffer.extend(data[:, :7].clone()), buffer.extend(data[:, 7:].clone())
    refresh(buffer, critic=critic, transform=GAETransform(0.9, 0.9), chunk_size=3)
    scored, orphans = trajectories(buffer), data["is_init"][:, 4:].cumsum(1) == 0
    assert orphans.any() and torch.equal(scored["advantage"].isnan(), orphans)
    for lane, times in segments(world.held(10)):
        if not orphans[lane, times].any():
            values = alone(critic, data[lane, 4:][times], continued=True)["state_value"]
            assert_near(scored[lane, times]["next", "state_value"], values[1:])
    if home == "ours":
        with pytest.raises(RuntimeError, match="unscored"):
            list(buffer.loader(2))
        assert next(iter(buffer.loader(unscored="skip")))["advantage"].isfinite().all()
    with pytest.raises(ValueError, match="from their start"):
        refresh(data[:, 4:].clone(), critic=critic)


def test_a_transformer_sees_past_a_lost_life():
    data, critic = rollout(World(1, ending=0, is_init=True), 6), critic_on(trunk("transformer"))
    data["next", "terminated"][0, 2] = True
    expected = alone(critic, data[0])["state_value"]
    assert_near(refresh(data, critic=critic)["state_value"], expected)


@pytest.mark.parametrize("sequences", [True, False])
def test_slices_start_from_their_stored_state_and_run_through_their_burn_in(sequences):
    critic = critic_on(trunk("gru"))
    sampler = TrajectorySliceSampler(4, burn_in=3, pad=True)
    buffer = TrajectoryBuffer(100, sampler=sampler)
    buffer.extend(with_states(rollout(World(2, is_init=True), 30), "gru", torch.zeros))
    refresh(buffer, critic=critic)
    slices = buffer.sample(64).exclude("rewritten")
    again = slices.clone()
    if sequences:
        again["state_h"] *= again["is_init"].unsqueeze(-1)  # Only a row's first state is read.
    refresh(again, critic=critic, sequences=sequences)
    for key in ("state_value", ("next", "state_value")):
        assert_near(again[key], slices[key] * slices[MASK].unsqueeze(-1))


def test_time_may_come_first():
    data, critic = rollout(World(3), 7), critic_on(trunk("gru"))
    turned = refresh(data.transpose(0, 1).clone(), critic=critic)
    assert_near(turned["state_value"].transpose(0, 1), refresh(data, critic=critic)["state_value"])


def test_blocks_follow_the_chunk_and_a_shared_trunk_runs_once():
    data, body, shapes = rollout(World(4, ending=0.3), 300), trunk("lstm"), []
    data["next", "done"][0] = data["next", "terminated"][0] = False
    body[0].module.register_forward_hook(lambda _, x, y: shapes.append(x[0].shape[:2]))
    refresh(data, actor=actor_on(body), critic=critic_on(body), chunk_size=128)
    slots = [shape.numel() for shape in shapes]
    assert max(slots) <= 128 and sum(slots) < 2 * data.numel()


def test_memory_that_no_state_carries_is_never_cut():
    total = TensorDictModule(lambda x: x.cumsum(1).tanh(), ["features"], ["features"])
    world, critic = World(2, ending=0.05), critic_on(TensorDictSequential(trunk("gru"), total))
    data = rollout(world, 12)
    check_values(refresh(data.clone(), critic=critic, chunk_size=2), data, world.lanes, critic)


def test_a_missing_next_observation_gives_v_and_spoils_nothing():
    data, critic = rollout(World(2, ending=0.3), 9), critic_on(trunk("transformer"))
    done = data["next", "done"]
    data["next", "observation"][done] = float("nan")
    refresh(data, critic=critic)
    assert data["state_value"].isfinite().all()
    assert torch.equal(data["next", "state_value"][done], data["state_value"][done])


def looking_ahead():
    return TensorDictModule(lambda x: x.flip(1).cumsum(1), ["observation"], ["state_value"])


@pytest.mark.parametrize(
    ("modules", "advice"),
    [
        (lambda: {"critic": looking_ahead(), "sequences": True}, "causal"),
        (lambda: {"critic": critic_on(trunk("transformer")), "sequences": False}, "sequences=True"),
        (lambda: {"critic": critic_on(trunk("gru")), "actor": actor_on(trunk("gru"))}, "its own"),
        (lambda: {"critic": critic_on(trunk("transformer"))}, "max_seq_len"),
    ],
)
def test_what_cannot_be_scored_rightly_is_refused_and_stores_nothing(modules, advice):
    buffer = TrajectoryBuffer(100)
    buffer.extend(rollout(World(1, ending=0), 64))
    before = trajectories(buffer)
    with pytest.raises(ValueError, match=advice):
        refresh(buffer, **modules())
    assert_same(trajectories(buffer), before)


def test_one_segment_that_never_ran_is_enough_for_memory():
    world, critic = World(1, ending=0.1), critic_on(trunk("gru"))
    data = with_states(rollout(world, 200), "gru")
    data["state_h"][:, :3] = 0
    check_values(refresh(data.clone(), critic=critic), data, world.lanes, critic)


def test_lagged_memory_after_a_quiet_start_is_noticed():
    def lagged(x):
        return x + nn.functional.pad(x, (0, 0, 4, 0))[:, :-4]

    body = TensorDictSequential(
        TensorDictModule(lagged, ["observation"], ["observation"]), trunk("gru")
    )
    world, critic = World(1, ending=0), critic_on(body)
    data = rollout(world, 20)
    data["observation"][:, :9] = 0
    check_values(refresh(data.clone(), critic=critic, chunk_size=6), data, world.lanes, critic)
    with pytest.raises(ValueError, match="causal"):
        refresh(data, critic=looking_ahead(), sequences=True, chunk_size=6)


@pytest.mark.parametrize(
    ("primed", "acts", "kept", "remembers"),
    [
        (True, True, 1, True),
        (True, False, 2, True),
        (True, False, 1, False),
        (False, False, 1, False),
    ],
)
@pytest.mark.parametrize("rows", [100, 19], ids=["roomy", "wrapped"])
def test_a_critic_remembers_across_rollouts_or_leaves_them_unscored(
    primed, acts, kept, remembers, rows
):
    gru = GRUModule(3, WIDTH, in_key="observation", out_key="features")
    critic, env = critic_on(gru), GymEnv("Pendulum-v1").append_transform(InitTracker())
    if primed:
        env.append_transform(gru.make_tensordict_primer())
    policy = RandomPolicy(env.action_spec)
    policy = TensorDictSequential(critic, policy) if acts else policy
    options = {"frames_per_batch": 8, "total_frames": 32, "auto_register_policy_transforms": False}
    buffer, rollouts = TrajectoryBuffer(rows, max_rollouts=kept), []
    for data in Collector(env, policy, **options):
        rollouts.append(data.select("observation", "is_init").clone())
        buffer.extend(data)
        refresh(buffer, critic=critic, sequences=True)
    with torch.no_grad(), set_recurrent_mode(True):
        whole = critic(torch.cat(rollouts))["state_value"][-8:]
    found = trajectories(buffer)["state_value"][0, -8:]
    assert_near(found, whole if remembers else whole * torch.nan)
