"""``add_episodes`` and ``episodes``."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, RewardScaling, SerialEnv

from tests.scoring.modules import segments
from tests.store.test_whole_or_absent import at_line, interrupt
from tests.world import BUFFERS, MASK, World, assert_same, make_buffer, uids, worlds
from torchrl_traj import (
    FutureWindows,
    HistoryWindows,
    Keys,
    NStep,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    describe,
    episodes,
    trajectories,
)


def episode(first, length, end="terminated", with_next=True):
    observation = torch.arange(first, first + length).float().view(-1, 1)
    last = observation == first + length - 1
    after = {"reward": torch.ones(length, 1), "terminated": last & (end == "terminated")}
    after["done"] = last & (end is not None)
    if with_next:
        after["observation"] = observation + 1
    return TensorDict(
        observation=observation, action=observation[:, 0].long(), next=after, batch_size=[length]
    )


@pytest.mark.parametrize("home", [None, *BUFFERS])
@given(worlds())
def test_episodes_are_the_segments(home, world):
    data = world.rollout(12)
    subject = data[:, 3:]
    if home is not None:
        subject = make_buffer(home, 9 * len(data))
        subject.extend(data[:, :3].clone()), subject.extend(data[:, 3:].clone())
    found, expected = list(episodes(subject)), list(segments(world.held(9)))
    expected.sort(key=lambda segment: segment[1].start)
    assert len(found) == len(expected) and all(x.names == ["time"] for x in found)
    for one, (lane, times) in zip(found, expected):
        assert_same(one.exclude("index"), data[lane, 3:][times])


def test_an_episode_that_a_write_displaces_is_left_out():
    buffer = TrajectoryBuffer(6)
    buffer.add_episodes([episode(0, 2), episode(10, 2), episode(20, 2)])
    found = episodes(buffer)
    next(found), buffer.add_episodes([episode(30, 3)])
    assert list(map(uids, found)) == [[20, 21]]


def test_episodes_come_out_whole_and_unlinked(device, monkeypatch):
    monkeypatch.setattr("torchrl_traj.datasets.packing._BYTES_AT_ONCE", 100)
    shapes = st.tuples(st.integers(1, 9), st.sampled_from(["terminated", "truncated", None]))

    @given(
        st.lists(shapes, min_size=1, max_size=12), st.integers(1, 4), st.booleans(), st.booleans()
    )
    def check(shapes, lanes, history, lazily):
        options = {"history": HistoryWindows({"observation": 3}), "store_once": ["observation"]}
        buffer = TrajectoryBuffer(
            600, num_envs=lanes, device=device, **(options if history else {})
        )
        dataset = [episode(100 * number + 1, *shape) for number, shape in enumerate(shapes)]
        buffer.add_episodes(iter(dataset) if lazily else dataset)
        found = sorted((x.cpu() for x in episodes(buffer.copy())), key=uids)
        assert buffer.sizes == [sum(map(len, dataset))] and len(found) == len(dataset)
        for one, given_one in zip(found, dataset):
            assert_same(one.select(*given_one.keys(True, True)), given_one)
            assert not history or one["observation_history"][0, :2].count_nonzero() == 0
        held = trajectories(buffer).cpu()
        assert MASK not in held or (~held[MASK]).sum(1).max() <= max(map(len, dataset)) + history

    check()


def test_a_flat_dataset_is_split_by_the_rule():
    world = World(1, is_init=True, ids=True, padding=0.1, strays=0.1)
    buffer = TrajectoryBuffer(99, num_envs=3)
    data = world.rollout(40)[0]
    buffer.add_episodes(data)
    assert sorted(map(uids, episodes(buffer))) == sorted(map(uids, episodes(data)))


@pytest.mark.parametrize("flat", [False, True])
def test_next_observations_come_from_the_following_step(flat):
    ends = [
        (0, 3, "terminated"),
        (10, 3, "truncated"),
        (30, 1, "terminated"),
        (40, 2, None),
    ]
    dataset = [episode(*x, with_next=False) for x in ends]
    buffer = TrajectoryBuffer(20, store_once=["observation"])
    buffer.add_episodes(torch.cat(dataset) if flat else dataset, next_keys=["observation"])
    held = trajectories(buffer)[0]
    assert uids(held) == [0, 1, 2, 10, 11, 30, 40] and uids(held["next"]) == [
        1,
        2,
        2,
        11,
        12,
        30,
        41,
    ]
    assert held["next", "terminated"].flatten().tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert held["next", "truncated"].flatten().tolist() == [0, 0, 0, 0, 1, 0, 1]


def test_a_time_limit_never_becomes_a_termination_where_done_is_the_only_flag():
    buffer = TrajectoryBuffer(20, n_step=NStep(9, 1.0))
    buffer.add_episodes(
        [episode(0, 2).exclude(("next", "terminated")), episode(10, 2, "truncated"), episode(20, 1)]
    )
    assert trajectories(buffer)["next", "done"].flatten().tolist() == [0, 1, 0, 0, 1]
    assert list(map(len, episodes(buffer))) == [2, 2, 1]


@pytest.mark.parametrize("lanes", [1, 2])
def test_live_steps_go_on_after_a_dataset_with_neither_link_nor_false_start(lanes):
    def live(first):
        return torch.stack([episode(first + 100 * lane, 3, None) for lane in range(lanes)])

    buffer = TrajectoryBuffer(60, history=HistoryWindows({"observation": 2}))
    buffer.extend(live(1))
    buffer.add_episodes([episode(501, 3), episode(601, 2, None), episode(701, 1)])
    buffer.extend(live(4))
    for reader in (buffer, buffer.copy(), TrajectoryBuffer(60, history=buffer.history) + buffer):
        windows = {
            tuple(x) for x in reader.sample(900)["observation_history"][..., 0].long().tolist()
        }
        own = {(0, 1), (1, 2), (2, 3), (4, 5), (5, 6)}
        own |= {(a and a + 100, b + 100) for a, b in own if lanes > 1}
        assert windows == own | {(0, 501), (501, 502), (502, 503), (0, 601), (601, 602), (0, 701)}
    other = TrajectoryBuffer(60, history=buffer.history)
    other.extend(live(1))
    assert (other + buffer).sizes == [3 * lanes, 3 * lanes, 6, 3 * lanes]


def test_demonstrations_mix_with_a_collectors_rollouts():
    buffer, env = TrajectoryBuffer(400), GymEnv("CartPole-v1")
    rollouts = iter(Collector(SerialEnv(2, lambda: GymEnv("CartPole-v1")), frames_per_batch=20))
    buffer.extend(next(rollouts))
    keys = (
        "observation",
        "action",
        *[("next", name) for name in ("observation", "reward", "terminated")],
    )
    shown = [env.rollout(99).select(*keys) for _ in range(3)]
    buffer.add_episodes(shown)
    buffer.extend(next(rollouts))
    assert buffer.sizes == [20, sum(map(len, shown)), 20] and "warning" not in describe(buffer)
    found = [x for x in episodes(buffer) if x["collector", "traj_ids"][0] < 0]
    assert sorted(map(len, found)) == sorted(map(len, shown))
    assert all(x["next", "done"][-1] for x in found)


def test_write_transforms_run_and_a_generator_may_reuse_its_tensors():
    def dataset(reused=episode(0, 2)):  # noqa: B008
        for first in (10, 20):
            yield reused.update_(episode(first, 2))

    scaled, plain = TrajectoryBuffer(9), TrajectoryBuffer(9)
    scaled.append_transform(RewardScaling(0, 2.0, [("next", "reward")]), invert=True)
    scaled.add_episodes(dataset()), plain.add_episodes(dataset())
    assert scaled["next", "reward"].unique().tolist() == [2]
    assert uids(trajectories(plain)) == [[10, 11, 20, 21]]


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (episode(50, 2).exclude("action"), ValueError, "lacks 'action'"),
        (episode(50, 2).set("action", torch.ones(2)), ValueError, "cannot hold"),
        (episode(50, 2).set(("next", "done"), torch.full((2, 1), 0.5)), ValueError, "0 or 1"),
        (episode(50, 11), ValueError, "Raise capacity"),
        (episode(50, 2).unsqueeze(0), ValueError, "one batch dim"),
        ([{"observation": 1}], TypeError, "TensorDict"),
    ],
)
def test_a_bad_episode_is_named_and_those_before_it_are_stored(bad, error, message):
    buffer = TrajectoryBuffer(20, num_envs=2)
    with pytest.raises(error, match=f"Episode 2 .*{message}"):
        buffer.add_episodes([episode(0, 3), episode(10, 1), bad, episode(90, 1)])
    assert list(map(uids, episodes(buffer))) == [[0, 1, 2], [10]]


def test_slices_know_which_episodes_start_around_a_dataset():
    buffer = TrajectoryBuffer(20, sampler=TrajectorySliceSampler(1))
    buffer.extend(episode(1, 2, None)[None])
    buffer.add_episodes([episode(11, 2, None), episode(21, 2)])
    buffer.extend(episode(3, 2, None)[None])
    for reader in (buffer, buffer.copy()):
        steps = reader.sample(200)[:, 0]
        assert set(uids(steps[steps["episode_start"][:, 0]])) == {1, 11, 21}


def test_a_collector_may_follow_a_dataset():
    env, buffer = GymEnv("CartPole-v1"), TrajectoryBuffer(400)
    buffer.add_episodes(shown := [env.rollout(99) for _ in range(2)])
    buffer = buffer.copy()
    buffer.extend(next(iter(Collector(env, frames_per_batch=5))))
    buffer.add_episodes(shown)
    assert list(map(len, episodes(buffer))) == [*map(len, shown), 5, *map(len, shown)]


def test_made_next_observations_keep_each_agents_flags_and_serve_as_a_stream():
    ended = torch.tensor([[0, 0], [1, 0], [1, 0], [1, 0]]).bool().unsqueeze(-1)
    data = TensorDict(observation=torch.arange(4.0), batch_size=[4])
    data["next", "agents", "done"] = data["next", "agents", "terminated"] = ended
    future = FutureWindows({("next", "observation"): 2})
    buffer = TrajectoryBuffer(9, keys=Keys(done=("agents", "done")), future=future)
    buffer.add_episodes([data], next_keys=["observation"])
    held = trajectories(buffer)[0]
    assert held["next", "agents", "terminated"][..., 0].T.tolist() == [[0, 1, 1], [0, 0, 0]]
    assert held["next", "agents", "done"][..., 0].T.tolist() == [[0, 1, 1], [0, 0, 1]]
    assert held["observation_future"].tolist() == [[1, 2], [2, 3], [3, 3]]


def test_an_interruption_links_nothing_that_does_not_belong_together(monkeypatch):
    monkeypatch.setattr("torchrl_traj.datasets.packing._BYTES_AT_ONCE", 100)
    dataset = [episode(100 * number, length) for number, length in enumerate([5, 2, 6, 1, 4, 3])]
    for line in range(0, 500, 7):
        buffer = TrajectoryBuffer(60, num_envs=2)
        with contextlib.suppress(KeyboardInterrupt):
            at_line(line, interrupt, lambda buffer=buffer: buffer.add_episodes(dataset))
        buffer.extend(torch.stack([episode(900, 2)] * 2))
        assert all((x["action"].diff() == 1).all() for x in episodes(buffer)), line


def test_a_mask_without_padding_is_no_obstacle():
    buffer = TrajectoryBuffer(9)
    buffer.add_episodes([episode(0, 2), episode(10, 2).set(MASK, torch.ones(2, dtype=torch.bool))])
    assert list(map(uids, episodes(buffer))) == [[0, 1], [10, 11]]
