"""``episode_table``, ``statistics`` and ``subset``."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import RandomSampler

from tests.datasets.test_text import label, with_text
from tests.world import BUFFERS, MASK, World, identity_critic, make_buffer, seeded, uids, worlds
from torchrl_traj import (
    FutureWindows,
    GAETransform,
    Goal,
    HistoryWindows,
    MixedBuffer,
    NStep,
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    StepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    describe,
    episode_table,
    episodes,
    refresh,
    statistics,
    trajectories,
)


def subject_of(home, data):
    """The newest 9 of 12 steps a lane."""
    if home is None:
        return data[:, 3:]
    buffer = make_buffer(home, 9 * len(data))
    buffer.extend(data[:, :6].clone()), buffer.extend(data[:, 6:].clone())
    return buffer


@pytest.mark.parametrize("home", [None, *BUFFERS])
@given(worlds())
def test_the_table_has_a_row_for_each_episode(home, world):
    subject = subject_of(home, with_text(world.rollout(12)))
    table, found = episode_table(subject), list(episodes(subject))
    assert table["length"].tolist() == list(map(len, found))
    for row, episode in zip(table.unbind(0), found):
        torch.testing.assert_close(row["return"], episode["next", "reward"].sum())
        assert row["terminated"] == episode["next", "terminated"][-1]
        assert row["task"] == label(uids(episode)[0])
        assert not row["whole"] or episode["next", "done"][-1]


def ring_of_episodes(device="cpu", **options):
    """Episodes of 5 steps in 3 lanes, of which each lane's oldest and newest are in part."""
    steps = torch.arange(63).expand(3, -1)[..., None]
    seen, done = (steps + 1000 * torch.arange(3).view(3, 1, 1)).float(), steps % 5 == 4
    after = {
        "observation": seen + 1,
        "reward": seen,
        "done": done,
        "terminated": done & (seen % 2 == 0),
    }
    data = TensorDict(observation=seen, action=seen[..., 0], next=after, batch_size=[3, 63])
    buffer = TrajectoryBuffer(3 * 41, device=device, generator=seeded(), **options)
    for part in data.split(21, 1):
        buffer.extend(part)
    return buffer


def test_whole_episodes_and_their_returns(device):
    buffer = ring_of_episodes(device)
    buffer.set_at_(("next", "reward"), torch.tensor(torch.nan), (26, 0))
    table = episode_table(buffer).cpu().view(9, 3).permute(1, 0)
    assert table["length"].tolist() == [[3] + [5] * 7 + [3]] * 3
    assert table["whole"].tolist() == [[False] + [True] * 7 + [False]] * 3
    assert table["return"][0, 2] == sum(range(30, 35)) and table["return"].isnan().sum() == 1


def test_tables_of_nothing_and_of_agents():
    assert episode_table(TrajectoryBuffer(4))["length"].shape == (0,)
    team = TrajectoryBuffer.from_episodes([{"reward": torch.tensor([[[1], [2]]] * 3)}])
    assert episode_table(team)["return"].tolist() == [[3, 6]]
    assert "return" not in episode_table(TrajectoryBuffer.from_episodes([{"action": [0]}]))


@pytest.mark.parametrize("home", [None, *BUFFERS])
def test_statistics_are_those_of_float64(home, monkeypatch):
    monkeypatch.setattr("torchrl_traj.datasets.statistics._NUMBERS_AT_ONCE", 14)
    data = World(3, padding=0.3).rollout(12)
    data["far"] = 1e8 + torch.randn(3, 12, 2, generator=seeded(), dtype=torch.float64)
    data["camera", "pixels"] = torch.randint(256, (3, 12, 2, 2), generator=seeded()).byte()
    data["far"][~data[MASK]] = torch.nan
    stats, real = (
        statistics(subject_of(home, data), "far", "camera"),
        data[:, 3:][data[MASK][:, 3:]],
    )
    for key in ("far", ("camera", "pixels")):
        x = real[key].double()
        expected = {"mean": x.mean(0), "std": x.std(0), "min": x.amin(0), "max": x.amax(0)}
        for name, figure in expected.items():
            torch.testing.assert_close(stats[key][name].double(), figure, rtol=1e-6, atol=0)


def test_statistics_refuse_what_has_none():
    buffer = TrajectoryBuffer.from_episodes([{"action": [1.0], "task": "lift"}])
    assert list(statistics(buffer).keys()) == ["action"]
    for key in ("task", "observation"):
        with pytest.raises(KeyError, match=f"'{key}' is none of"):
            statistics(buffer, key)
    with pytest.raises(ValueError, match="empty"):
        statistics(TrajectoryBuffer(4), "action")


def steps_of(buffer, rows):
    found = list(episodes(buffer))
    return {uid for row in rows for uid in uids(found[row].cpu())}


@pytest.mark.parametrize("rows", [[3], [0, 1, 8, 12, 13, 26], list(range(1, 27, 2))])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_step": NStep(3, 0.5), "sampler": PrioritizedStepSampler()},
        {"history": HistoryWindows({"observation": 3}), "future": FutureWindows({"action": 2})},
        {"sampler": TrajectorySliceSampler(4, burn_in=1, pad=True, cross_episodes=True)},
        {"sampler": PrioritizedTrajectorySliceSampler(2, pad=True)},
    ],
)
def test_a_subset_draws_all_its_steps_and_no_others(device, options, rows):
    buffer = ring_of_episodes(device, **copy.deepcopy(options))
    subset, expected = buffer.subset(rows), steps_of(buffer, rows)
    batch = subset.sample(1200).cpu()
    assert set(uids(batch.reshape(-1))) == expected and len(subset) == len(expected)
    assert (episode_table(subset) == episode_table(buffer)[rows]).all()
    assert statistics(subset, "action")["action", "max"] == max(expected)
    if "history" in options:
        stacks, ends = batch["observation_history"].flatten(1), batch["observation"]
        earlier = ends + torch.arange(-2, 1)
        assert (stacks == earlier * (earlier >= ends - ends % 5)).all()


@given(worlds(), st.data())
def test_a_subset_is_its_episodes(world, data):
    buffer = subject_of("ours", world.rollout(12))
    if count := len(episode_table(buffer)):
        rows = sorted(data.draw(st.sets(st.integers(0, count - 1), min_size=1)))
        subset, found = buffer.subset(rows), list(episodes(buffer))
        assert list(map(uids, episodes(subset))) == [uids(found[row]) for row in rows]
        (epoch,) = subset.loader(reuse="none")
        assert sorted(uids(epoch)) == sorted(steps_of(buffer, rows))
        shown = trajectories(subset)
        assert set(uids(shown[shown[MASK]])) == steps_of(buffer, rows)


def test_draws_are_uniform_and_goals_stay_inside(device):
    buffer = ring_of_episodes(device, goals={"goal": Goal("observation", random=1.0)})
    batch = buffer.subset([0, 3]).sample(1600).cpu()
    assert set(batch["goal"].view(-1).tolist()) == steps_of(buffer, [0, 3])
    assert all(150 < count < 250 for count in Counter(uids(batch)).values())


def test_a_subset_shares_values_but_has_its_own_sampler():
    buffer = ring_of_episodes(sampler=PrioritizedStepSampler(alpha=1.0, eps=0.0), batch_size=8)
    subset = buffer.subset(episode_table(buffer)["whole"])
    inner = subset.subset([-1], sampler=StepSampler(replacement=False))
    assert sorted(uids(next(iter(inner)))) == list(range(2055, 2060)) and inner.can_sample(2)
    batch = subset.sample(4000)
    subset.update_tensordict_priority(batch.set("td_error", batch["observation"] == 30))
    assert set(uids(subset.sample())) == {30} and len(set(uids(buffer.sample()))) > 1
    refresh(buffer, critic=identity_critic(), transform=GAETransform(gamma=0.5, lmbda=0.0))
    best = buffer.subset([3, 6], sampler=TopKAdvantageSampler(1))
    assert uids(best.sample(1))[0] in steps_of(buffer, [3, 6]) and "advantage" in inner.sample()
    assert "10 unmasked" in describe(best)
    mix = MixedBuffer({"best": best, "other": buffer.subset([25])}, {"best": 0.5, "other": 0.5})
    assert set(uids(mix.sample(2))) <= steps_of(buffer, [3, 6, 25])


def test_a_subset_takes_no_more_than_8_bytes_a_step():
    buffer = ring_of_episodes()
    subset = buffer.subset(range(8))
    subset.sample(4)
    table, own = buffer._store.ring().table, subset._store.ring().table
    assert own.leaves is table.leaves and own.age_source.ages.marks is table.age_source.ages.marks
    listed = subset.sampler._scanned[1].anchors
    assert own.age_source.ages.age.nbytes + listed.nbytes <= 8 * len(buffer)


@pytest.mark.parametrize(
    "change",
    [
        lambda buffer: buffer.extend(trajectories(buffer)[:, :1]),
        lambda buffer: buffer.empty(),
        lambda buffer: buffer.load_state_dict(buffer.state_dict()),
        lambda buffer: buffer.set_at_(("next", "done"), torch.tensor(True), (0, 0)),
    ],
)
def test_a_subset_raises_once_its_parents_steps_change(change):
    buffer = ring_of_episodes()
    subset = buffer.subset([1, 2]).subset([0])
    loader = subset.loader(2, reuse="none")
    change(buffer)
    for use in (len, episode_table, pickle.dumps, lambda x: x.sample(2), lambda _: list(loader)):
        with pytest.raises(RuntimeError, match="Take the subset again"):
            use(subset)


def test_a_subset_is_read_only_and_can_be_copied():
    buffer = ring_of_episodes(batch_size=4)
    subset, data = buffer.subset([1, 2]), trajectories(buffer)
    for write in (
        lambda: subset.extend(data),
        lambda: subset.empty(),
        lambda: subset.set_("action", torch.zeros(())),
        lambda: subset.write_back(subset.sample(), "action"),
        lambda: refresh(subset, critic=identity_critic()),
    ):
        with pytest.raises(TypeError, match="read-only"):
            write()
    for use in (lambda: subset["action"], lambda: buffer + subset, subset.state_dict):
        with pytest.raises(TypeError, match="from_episodes"):
            use()
    twins = [subset.copy(), pickle.loads(pickle.dumps(subset))]
    assert [uids(twin.sample()) for twin in twins] == [uids(subset.sample())] * 2
    assert len(TrajectoryBuffer.from_episodes(episodes(subset), next_keys=())) == len(subset)


@pytest.mark.parametrize(
    ("which", "error", "message"),
    [
        ([27], IndexError, "27 episodes"),
        ([], ValueError, "no episode"),
        ([0.5], TypeError, "integer"),
        ([0, 1, 1], ValueError, "twice"),
        ([True, False], ValueError, r"mask of shape \[27\]"),
    ],
)
def test_a_bad_choice_is_refused(which, error, message):
    with pytest.raises(error, match=message):
        ring_of_episodes().subset(which)


def test_rows_come_in_any_collection():
    buffer = ring_of_episodes()
    for which in ({6, 3}, range(3, 7, 3), torch.arange(7).numpy()[:0:-3], [-21, 3]):
        assert list(map(uids, episodes(buffer.subset(which)))) == [
            [*range(25, 30)],
            [*range(30, 35)],
        ]


def test_a_stock_sampler_cannot_serve_a_subset():
    with pytest.raises(TypeError, match="sampler=StepSampler"):
        ring_of_episodes(sampler=RandomSampler()).subset([0])
