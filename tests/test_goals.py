"""Goals against plain loops, on rings that have wrapped."""

import collections
import copy
import multiprocessing
import pickle
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import RandomSampler

from tests import reference
from tests.world import MASK, World, assert_near, assert_same, locate, seeded, uids, worlds
from torchrl_traj import (
    Goal,
    HistoryWindows,
    NStep,
    PrioritizedStepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    trajectories,
)

ROWS = 12
MIX = {"keep": 0.2, "current": 0.1, "future": 0.2, "final": 0.1, "episode": 0.2, "random": 0.2}


def wrapped(world, device="cpu", drop=(), **options):
    """Each step has stored the negative of its observation as its goal."""
    buffer = TrajectoryBuffer(ROWS * len(world.lanes), device=device, generator=seeded(), **options)
    for _ in range(3):
        data = world.rollout(7)
        data["goal"], data["next", "goal"] = -data["observation"], -data["next", "observation"]
        buffer.extend(data.exclude(*drop))
    return buffer, world.held(ROWS)


def states(lane, t, has_next=True):
    """The observation of each state of step t's segment, by its offset."""
    first, last = reference.first_of_segment(lane, t), reference.n_step(lane, t, 99, 1.0)[1]
    own = {u - t: lane[u].uid for u in range(first, last + 1)}
    return own | {u + 1 - t: lane[u].next_uid for u in range(first, last + 1) if has_next}


def rows(batch, name="goal"):
    columns = batch["observation"], batch[name], batch[f"{name}_offset"], batch[f"{name}_mask"]
    return zip(*[x.flatten().tolist() for x in columns])


def worlds_with_steps():
    def sound(world):
        world.strays = world.partial = 0
        world.padding = min(world.padding, 0.1)
        return world

    return worlds().map(sound)


def test_each_share_draws_from_its_own_states(backend_device):
    @settings(max_examples=12)
    @given(worlds_with_steps(), st.sampled_from([(), ["observation"], None]))
    def check(world, once):
        goals = {name: Goal("observation", **{name: 1}) for name in MIX if name != "keep"}
        goals |= {"geometric": Goal("observation", future=1, discount=0.5)}
        goals |= {
            "sub": Goal("observation", steps=2, before="episode"),
            "goal": Goal("observation", **MIX),
        }
        drop = [("next", "observation")] if once is None else []
        buffer, lanes = wrapped(world, backend_device, drop, goals=goals, store_once=once or ())
        batch, where = buffer.sample(40).cpu(), locate(lanes)
        found = {name: list(rows(batch, name)) for name in goals}
        for at, uid in enumerate(uids(batch)):
            lane, t = where[uid]
            own = states(lane, t, once is not None)
            last, offsets = max(own), {}
            for name in goals:
                _, goal, offsets[name], mask = found[name][at]
                if goal < 0:
                    assert (name, goal, mask) == ("goal", -uid, False)
                    assert batch["next", name][at] == -lane[t].next_uid
                elif mask:
                    assert goal == own[offsets[name]] == batch["next", name][at]
                else:
                    other, u = where[goal]
                    assert name in ("random", "goal") and other[u].mask and not offsets[name]
                    assert goal not in own.values() or goal == own[last]
            assert (offsets["current"], offsets["final"]) == (0, last)
            assert min(last, 1) <= min(offsets["future"], offsets["geometric"])
            assert offsets["episode"] > min(own) or len(own) == 1
            bound = offsets["episode"] if offsets["episode"] >= 0 else last
            assert offsets["sub"] == min(2, last, bound)

    check()


@pytest.mark.parametrize("sampler", [None, TrajectorySliceSampler(3, burn_in=1, pad=True)])
def test_every_back_end_draws_the_same_goals(sampler, backend_device, monkeypatch):
    def epoch(device):
        goals = {
            "goal": Goal("observation", **MIX, discount=0.7),
            "sub": Goal("observation", steps=2, before="goal"),
        }
        buffer = wrapped(World(3, padding=0.1), device, goals=goals)[0]
        slicing = {"slice_len": 3, "burn_in": 1} if sampler else {}
        return next(iter(buffer.loader(reuse="none", **slicing)))

    found = epoch(backend_device)
    monkeypatch.setenv("TORCHRL_TRAJ_BACKEND", "torch")
    assert_same(found, epoch("cpu"))


def chain(length, **options):
    """One episode whose states are 0 to ``length``."""
    x = torch.arange(length + 1.0).view(1, -1, 1)
    after = {"observation": x[:, 1:], "reward": x[:, 1:] * 0 - 7, "done": x[:, 1:] == length}
    after["terminated"] = after["done"] & False
    buffer = TrajectoryBuffer(length, generator=seeded(), **options)
    buffer.extend(
        TensorDict(observation=x[:, :-1], goal=x[:, 1:] * 0 - 1, next=after, batch_size=[1, length])
    )
    return buffer


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"future": 1}, {2: 1 / 3, 3: 1 / 3, 4: 1 / 3}),
        ({"future": 1, "discount": 0.5}, {2: 0.5, 3: 0.25, 4: 0.25}),
        ({"future": 1, "discount": 0.0}, {2: 1}),
        ({"episode": 1}, dict.fromkeys([1, 2, 3, 4], 0.25)),
        ({"random": 1}, dict.fromkeys([0, 1, 2, 3], 0.25)),
        ({"keep": 0.2, "current": 0.3, "final": 0.5}, {-1: 0.2, 1: 0.3, 4: 0.5}),
    ],
)
def test_frequencies(options, expected):
    batch = chain(4, goals={"goal": Goal("observation", **options)}).sample(40_000)
    found = batch["goal"][batch["observation"] == 1].tolist()
    shares = {goal: count / len(found) for goal, count in collections.Counter(found).items()}
    assert shares == pytest.approx(expected, abs=0.02)


def test_the_end_of_a_long_episode_is_found():
    batch = chain(3000, goals={"goal": Goal("observation", final=1)}).sample(5000)
    assert (batch["goal"] == 3000).all()
    assert torch.equal(batch["goal_offset"], 3000 - batch["observation"].squeeze(1).long())


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_frequencies_are_stable_baselines3s(strategy):
    her = pytest.importorskip("stable_baselines3.her")
    import gymnasium as gym
    import numpy as np

    box = gym.spaces.Box(-9, 9, (1,))
    space = gym.spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), box))
    env = types.SimpleNamespace(env_method=lambda name, achieved, *_, **__: [achieved[:, 0] * 0])
    peer = her.HerReplayBuffer(9, space, box, env, "cpu", goal_selection_strategy=strategy)
    for t in range(4):
        pair = [
            {"observation": [[x]], "achieved_goal": [[x]], "desired_goal": [[-1]]}
            for x in (t, t + 1)
        ]
        peer.add(*pair, np.zeros((1, 1)), np.zeros(1), np.array([t == 3]), [{}])
    theirs = peer.sample(40_000).observations
    ours = chain(4, goals={"goal": Goal("observation", keep=0.2, **{strategy: 0.8})}).sample(40_000)
    pairs = (theirs["observation"], theirs["desired_goal"]), (ours["observation"], ours["goal"])
    counts = [
        (x * 6 + goal + 1).long().flatten().bincount(minlength=24) / 40_000 for x, goal in pairs
    ]
    assert_near(*counts, 0.01)


def reached(achieved, goal):
    return (achieved == goal).all(-1)


def closeness(achieved, goal):
    return -(achieved - goal).abs()


@pytest.mark.parametrize("n", [None, 1, 3])
@pytest.mark.parametrize("functions", [("reward",), ("terminated",), ("reward", "terminated")])
def test_rewards_and_ends_are_relabelled_before_the_sum(n, functions, backend_device):
    judges = {name: {"reward": closeness, "terminated": reached}[name] for name in functions}
    goals = {"goal": Goal("observation", keep=0.3, future=0.5, random=0.2, **judges)}
    options = {"goals": goals, "n_step": n and NStep(n, 0.5), "store_once": ["observation"]}
    buffer, lanes = wrapped(World(3, padding=0.1), backend_device, **options)
    before, batch = trajectories(buffer), buffer.sample(100).cpu()
    for step in batch.unbind(0):
        (lane, t), goal = locate(lanes)[uids(step)], step["goal"].item()
        total, judged = 0, set(functions) if goal > 0 else ()
        for k, u in enumerate(range(t, reference.n_step(lane, t, n or 1, 0.5)[1] + 1)):
            total += 0.5**k * (
                -abs(lane[u].next_uid - goal) if "reward" in judged else lane[u].reward
            )
            terminated, limit = lane[u].terminated, lane[u].done and not lane[u].terminated
            if "terminated" in judged and (terminated := lane[u].next_uid == goal):
                break
        after = [
            step["next", key].item() for key in ("reward", "observation", "terminated", "done")
        ]
        assert after == [total, lane[u].next_uid, terminated, terminated or limit]
        assert step["next", "goal"] == (goal if goal > 0 else -lane[u].next_uid)
        assert n is None or step["steps_to_next_obs"] == k + 1
    assert_same(trajectories(buffer), before)


def test_without_next_states_the_following_steps_are_judged():
    goals = {"goal": Goal("observation", final=1, reward=closeness)}
    buffer, lanes = wrapped(World(2), drop=[("next", "observation")], goals=goals)
    for step in buffer.sample(30).unbind(0):
        own = states(*locate(lanes)[uids(step)], has_next=False)
        assert step["next", "reward"] == -abs(own.get(1, own[0]) - own[max(own)])


@pytest.mark.parametrize("cross", [False, True])
def test_the_steps_of_a_slices_segment_share_a_goal(cross, backend_device):
    sampler = TrajectorySliceSampler(4, burn_in=1, pad=True, cross_episodes=cross)
    goals = {"goal": Goal("observation", future=1, reward=closeness)}
    buffer, lanes = wrapped(World(2), backend_device, goals=goals, sampler=sampler)
    batch = buffer.sample(120).cpu()
    assert torch.equal(batch["goal_mask"], batch[MASK] | batch["burn_in_mask"])
    assert_near(batch["next", "reward"], closeness(batch["next", "observation"], batch["goal"]))
    for piece in batch.unbind(0):
        goals_by_end = collections.defaultdict(set)
        for uid, goal, offset, _ in rows(piece[piece["goal_mask"]]):
            own = states(*locate(lanes)[uid])
            assert offset >= 1 and own[offset] == goal
            goals_by_end[own[max(own)]].add(goal)
        assert all(len(found) == 1 for found in goals_by_end.values())


@pytest.mark.parametrize("once", [(), ["observation"]])
def test_a_stack_as_the_source(once, backend_device):
    history = HistoryWindows({"observation": 3})
    goals = {"stack": Goal("observation_history", future=0.3, episode=0.3, random=0.4)}
    buffer, lanes = wrapped(
        World(2, ending=0.1), backend_device, goals=goals, history=history, store_once=once
    )
    held = trajectories(buffer).cpu()
    held = held[held[MASK]]
    whole = torch.cat([held["observation_history"], held["next", "observation_history"]]).tolist()
    batch = buffer.sample(100).cpu()
    assert all(stack in whole for stack in batch["stack"].tolist())
    for step in batch[batch["stack_mask"]].unbind(0):
        assert step["stack"][-1] == states(*locate(lanes)[uids(step)])[int(step["stack_offset"])]


@pytest.mark.parametrize(
    "sampler", [PrioritizedStepSampler, RandomSampler, lambda: TopKAdvantageSampler(5)]
)
def test_any_sampler_gets_goals(sampler):
    buffer = TrajectoryBuffer(9, sampler=sampler(), goals={"goal": Goal("observation", final=1)})
    buffer.extend(trajectories(chain(6)).set("advantage", torch.ones(1, 6)))
    assert buffer.sample(4)["goal"].tolist() == [[6]] * 4


def drawn_elsewhere(buffer, queue):
    queue.put(buffer.sample(3)["goal"].tolist())


def test_copies_checkpoints_and_processes(tmp_path):
    def make():
        return chain(
            5, goals={"goal": Goal("observation", future=1, reward=closeness)}, batch_size=9
        )

    buffer, loaded = make(), make()
    buffer.sample()
    buffer.dumps(tmp_path), loaded.loads(tmp_path)
    twins = loaded, pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer)
    expected = buffer.sample()
    for twin in twins:
        assert_same(twin.sample(), expected)

    shared, context = (
        chain(5, goals={"goal": Goal("observation", final=1)}).share(),
        multiprocessing.get_context("fork"),
    )
    child = context.Process(target=drawn_elsewhere, args=(shared, queue := context.Queue()))
    child.start()
    assert queue.get(timeout=60) == [[5]] * 3
    child.join()


@pytest.mark.parametrize("key", ["goal", ("next", "goal"), "goal_offset", ("next", "reward")])
def test_write_back_refuses_what_was_relabelled(key):
    buffer = chain(5, goals={"goal": Goal("observation", future=1, reward=closeness)})
    with pytest.raises(ValueError, match="goals made it"):
        buffer.write_back(buffer.sample(2), key)


@pytest.mark.parametrize(
    ("goals", "error", "words"),
    [
        (lambda: {"g": Goal("observation", future=0.8)}, ValueError, "sum to 1, got 0.8"),
        (lambda: {"g": Goal("observation", future=1, steps=2)}, ValueError, "not both"),
        (lambda: {"g": Goal("observation", final=1, discount=0.9)}, ValueError, "share of future"),
        (lambda: {"g": Goal("position", final=1)}, KeyError, "no such 'position'"),
        (lambda: {"g": Goal("observation", keep=1)}, KeyError, "share to keep"),
        (
            lambda: {"action": Goal("observation", final=1)},
            ValueError,
            r"float32 \[1\].*int64 \[\]",
        ),
        (lambda: {"g": Goal("observation", steps=1, before="h")}, ValueError, "names no goal"),
        (lambda: {"g": Goal("observation", steps=1, before="g")}, ValueError, "circle"),
        (
            lambda: dict.fromkeys("gh", Goal("observation", final=1, reward=reached)),
            ValueError,
            "Only one",
        ),
        (lambda: Goal("observation", final=1), TypeError, "map names to Goals"),
    ],
)
def test_a_bad_goal_is_refused_before_anything_is_stored(goals, error, words):
    with pytest.raises(error, match=words):
        TrajectoryBuffer(9, goals=goals()).extend(World(1).rollout(3))


def test_a_function_that_returns_the_wrong_shape():
    buffer = chain(5, goals={"goal": Goal("observation", final=1, reward=lambda a, b: a - b.T)})
    with pytest.raises(ValueError, match=r"reward function must return \[N\].*\[3, 3\]"):
        buffer.sample(3)


def counting(**entries):
    """One truncated episode, through the states 0, 1, 2 and 3."""
    return [{"observation": [0.0, 1, 2, 3], "action": [0, 0, 0]} | entries]


def all_steps(buffer):
    dataset = buffer.dataset()
    return dataset[range(len(dataset))].cpu()


@pytest.mark.parametrize("actions", [3, 4])
def test_a_source_gets_a_next_entry_with_the_observation(actions):
    data = counting(achieved_goal=[0.0, 1, 2, 3], action=[0] * actions)
    goals = {"goal": Goal("achieved_goal", final=1)}
    buffer = TrajectoryBuffer.from_episodes(data, next_keys=["observation"], goals=goals)
    assert all_steps(buffer)["goal"].tolist() == [3, 3, 3]


@pytest.mark.parametrize("n_step", [None, NStep(2, 0.5)])
def test_windows_over_a_goal_show_the_new_one(backend_device, n_step):
    buffer = TrajectoryBuffer(
        4,
        device=backend_device,
        goals={"goal": Goal("observation", final=1)},
        history=HistoryWindows({"goal": 3}),
        offsets={"goal": [-1, 1]},
        n_step=n_step,
    )
    for _ in range(2):
        buffer.add_episodes(counting(goal=[9.0] * 4, reward=[0, 0, 0]))
    batch = all_steps(buffer)
    assert batch["goal_history"].tolist() == [[0, 0, 3], [0, 3, 3], [3, 3, 3]]
    assert batch["next", "goal_history"][0].tolist() == ([3, 3, 3] if n_step else [0, 3, 3])
    assert batch["goal_window"].unique().tolist() == [3]
    assert trajectories(buffer)["goal_history"].max() == 9


def test_windows_over_a_kept_goal_stay():
    options = {"goals": {"goal": Goal("observation", keep=0.5, final=0.5)}}
    history = HistoryWindows({"goal": 2}, pad="repeat")
    buffer = TrajectoryBuffer.from_episodes(counting(goal=[9.0] * 4), history=history, **options)
    batch = buffer.sample(64)
    assert batch["goal"].unique().tolist() == [3, 9]
    assert (batch["goal_history"] == batch["goal"].unsqueeze(1)).all()


@pytest.mark.parametrize(("n_step", "sums"), [(None, [-2, -1, 0]), (NStep(2, 0.5), [-2.5, -1, 0])])
@pytest.mark.parametrize("stored", [{}, {"reward": [7, 7, 7]}])
def test_functions_may_work_in_place_and_need_no_reward(backend_device, n_step, sums, stored):
    def reward(achieved, goal):
        distance = achieved.sub_(goal).clone()
        goal.zero_()
        return distance

    goal = Goal("observation", final=1, reward=reward, terminated=lambda a, g: reward(a, g) == 0)
    options = {"goals": {"goal": goal}, "n_step": n_step, "device": backend_device}
    batch = all_steps(TrajectoryBuffer.from_episodes(counting(**stored), **options))
    assert batch["next", "reward"].tolist() == [[x] for x in sums]
    assert batch["next", "observation"].tolist() == ([2, 3, 3] if n_step else [1, 2, 3])
    assert batch["next", "terminated"].flatten().tolist() == [False, bool(n_step), True]
    assert batch["goal"].tolist() == batch["next", "goal"].tolist() == [3, 3, 3]


@pytest.mark.parametrize("value", [0.3, float("nan")])
def test_terminated_must_give_flags(value):
    goal = Goal("observation", final=1, terminated=lambda a, g: torch.full_like(a, value))
    with pytest.raises(ValueError, match="terminated function must be 0 or 1"):
        TrajectoryBuffer.from_episodes(counting(), goals={"goal": goal}).sample(2)


def test_offset_and_mask_stay_out_of_a_dict_observation():
    data = [{"observation": {"achieved": [0.0, 1], "desired": [9.0, 9]}, "action": [0]}]
    goals = {("observation", "desired"): Goal(("observation", "achieved"), final=1)}
    batch = TrajectoryBuffer.from_episodes(data, goals=goals).sample(1)
    assert set(batch["observation"].keys()) == {"achieved", "desired"}
    assert batch["desired_offset"] == 1 and batch["desired_mask"]


def test_a_window_over_a_replaced_reward_is_refused():
    goals, offsets = (
        {"goal": Goal("observation", final=1, reward=torch.eq)},
        {("next", "reward"): [0]},
    )
    with pytest.raises(ValueError, match="would show the stored one"):
        TrajectoryBuffer.from_episodes(counting(reward=[7, 7, 7]), goals=goals, offsets=offsets)
