import collections

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from tests import reference
from tests.world import BUFFERS, MASK, World, locate, make_buffer, p_value, seeded, uids, worlds
from torchrl_traj import HistoryWindows, NStep, TrajectoryBuffer, TrajectorySliceSampler
from torchrl_traj.kernels import plain


def drawn(batch):
    rows = zip(uids(batch), batch["burn_in_mask"].tolist(), batch[MASK].tolist())
    return [
        tuple(tuple(uid for uid, flag in zip(row, flags) if flag) for flags in masks)
        for row, *masks in rows
    ]


def assert_frequencies(seen, expected):
    seen, expected = collections.Counter(seen), collections.Counter(expected)
    assert seen.keys() == expected.keys()
    if len(expected) > 1:
        scale = seen.total() / expected.total()
        assert p_value([seen[w] for w in expected], [n * scale for n in expected.values()]) > 1e-5


def check_layout(batch, lanes, burn_in):
    where = locate(lanes)
    for row, warm, real, init in zip(
        uids(batch),
        batch["burn_in_mask"].tolist(),
        batch[MASK].tolist(),
        batch["is_init"][..., 0].tolist(),
    ):
        first, stop = burn_in - sum(warm), burn_in + sum(real)
        assert warm == [first <= i < burn_in for i in range(len(row))]
        assert real == [burn_in <= i < stop for i in range(len(row))]
        starts = [
            first < i < stop and where[row[i - 1]][0][where[row[i - 1]][1]].done
            for i in range(len(row))
        ]
        starts[first] = True
        assert init == starts


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("cross", [False, True])
@given(
    worlds(),
    st.integers(5, 14),
    st.lists(st.integers(2, 5), min_size=1, max_size=8),
    st.integers(1, 5),
    st.integers(0, 3),
    st.integers(0, 2),
)
def test_windows_and_frequencies_match_a_loop(
    kind, pad, cross, device, world, rows, writes, length, burn_in, reach
):
    sampler = TrajectorySliceSampler(length, burn_in=burn_in, pad=pad, cross_episodes=cross)
    reach = reach if kind == "ours" else 0
    options = {"history": HistoryWindows({"observation": reach + 1})} if reach else {}
    buffer = make_buffer(
        kind, rows * len(world.lanes), device, sampler=sampler, generator=seeded(), **options
    )
    for steps in writes:
        buffer.extend(world.rollout(steps))
    lanes = world.held(rows)
    expected = [
        w for lane in lanes for w in reference.slices(lane, length, burn_in, pad, cross, reach)
    ]
    if not expected:
        with pytest.raises(RuntimeError, match="slice_len|masked"):
            buffer.sample(length)
        return
    batch = buffer.sample(30 * len(expected) * length)
    assert batch.shape == (30 * len(expected), burn_in + length)
    assert batch.names == [None, "time"]
    assert_frequencies(drawn(batch), expected)
    check_layout(batch[:50], lanes, burn_in)


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("cross", [False, True])
@settings(max_examples=6)
@given(worlds(max_lanes=2), st.integers(0, 2))
def test_small_draws_from_a_larger_ring_match_too(pad, cross, real_device, world, reach):
    """These go by rejection, where the large draws above scan."""
    sampler = TrajectorySliceSampler(2, burn_in=1, pad=pad, cross_episodes=cross)
    history = HistoryWindows({"observation": reach + 1} if reach else {})
    rows = 160 // len(world.lanes)
    buffer = TrajectoryBuffer(
        160, sampler=sampler, generator=seeded(), history=history, device=real_device
    )
    for _ in range(3):
        buffer.extend(world.rollout(rows // 2 + 1))
    expected = [
        w for lane in world.held(rows) for w in reference.slices(lane, 2, 1, pad, cross, reach)
    ]
    seen = [w for _ in range(len(expected) // 2) for w in drawn(buffer.sample(2 * 40))]
    assert_frequencies(seen, expected)


def by_episode(lanes, length, burn_in, pad, reach):
    """Each window, with its chance times the number of segments that hold one."""
    segment_of = {
        step.uid: lane[reference.first_of_segment(lane, t)].uid
        for lane in lanes
        for t, step in enumerate(lane)
    }
    windows = [w for x in lanes for w in reference.slices(x, length, burn_in, pad, False, reach)]
    sizes = collections.Counter(segment_of[real[0]] for _, real in windows)
    chances = collections.Counter()
    for window in windows:
        chances[window] += 1 / sizes[segment_of[window[1][0]]]
    return chances


@pytest.mark.parametrize(
    ("length", "pad", "reach"), [(3, False, 0), (3, True, 1), (1, False, 2), (2, False, 2)]
)
def test_uniform_over_episodes_on_a_ring_that_has_wrapped(length, pad, reach, backend_device):
    world = World(2, ending=0.15, padding=0.1, ids=True, strays=0.05)
    sampler = TrajectorySliceSampler(length, burn_in=1, pad=pad, uniform_over="episodes")
    history = HistoryWindows({"observation": reach + 1} if reach else {})
    options = {"generator": seeded(), "history": history, "device": backend_device}
    buffer = TrajectoryBuffer(48, sampler=sampler, **options)
    for _ in range(3):
        buffer.extend(world.rollout(13))
    seen = [w for _ in range(2) for w in drawn(buffer.sample(length * 400).cpu())]
    assert_frequencies(seen, by_episode(world.held(24), length, 1, pad, reach))


@pytest.mark.parametrize(("over", "share"), [("episodes", 1 / 2), ("windows", 1 / 39)])
def test_a_short_episode_beside_a_long_one(over, share):
    episodes = [{"observation": torch.full([n, 1], float(n))} for n in (4, 41, 3)]
    sampler = TrajectorySliceSampler(4, uniform_over=over)
    buffer = TrajectoryBuffer.from_episodes(
        episodes, next_keys=(), sampler=sampler, generator=seeded()
    )
    firsts = buffer.sample(4 * 20_000)["observation"][:, 0]
    assert (firsts == 4).float().mean() == pytest.approx(share, rel=0.1) and (firsts != 3).all()


def test_uniform_over_episodes_names_what_it_cannot_do():
    with pytest.raises(ValueError, match="cross_episodes"):
        TrajectorySliceSampler(4, cross_episodes=True, uniform_over="episodes")
    buffer = TrajectoryBuffer(9, sampler=TrajectorySliceSampler(4, uniform_over="episodes"))
    buffer.extend(World(1, ending=0).rollout(3))
    with pytest.raises(RuntimeError, match="longest run of linked steps has 3"):
        buffer.sample(4)


def test_with_pad_every_step_is_equally_likely():
    world = World(2, ending=0.3, padding=0.1)
    buffer = TrajectoryBuffer(60, sampler=TrajectorySliceSampler(6, pad=True), generator=seeded())
    buffer.extend(world.rollout(30))
    # One slot of each slice, since the steps of a slice are not independent draws.
    windows = [real for _, real in drawn(buffer.sample(6 * 30_000))]
    seen = [real[n % 6] for n, real in enumerate(windows) if n % 6 < len(real)]
    assert_frequencies(seen, [step.uid for lane in world.lanes for step in lane if step.mask])


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("memmap", [False, True])
def test_never_across_the_write_head_even_after_a_load(kind, memmap, tmp_path):
    world = World(1, ending=0.0)
    buffer, twin = [
        make_buffer(kind, 8, memmap=memmap, sampler=TrajectorySliceSampler(3)) for _ in range(2)
    ]
    for steps in (6, 5):
        buffer.extend(world.rollout(steps))
    buffer.dumps(tmp_path)
    twin.loads(tmp_path)
    for source in (buffer, twin):
        assert set(map(tuple, uids(source.sample(900)))) == {
            (n, n + 1, n + 2) for n in range(4, 10)
        }


@pytest.mark.parametrize("kind", ["tensordict", "plain"])
def test_flat_storage(kind):
    world, buffer = World(1), make_buffer(kind, 12, ndim=1, sampler=TrajectorySliceSampler(2))
    for _ in range(3):
        buffer.extend(world.rollout(7)[0])
    assert_frequencies(drawn(buffer.sample(2000)), reference.slices(world.held(12)[0], 2))


def test_a_short_episode_gets_its_share():
    data = World(1, ending=0.0).rollout(104)
    data["next", "done"][0, 2] = True  # 1 window, then 99
    buffer = TrajectoryBuffer(104, sampler=TrajectorySliceSampler(3), generator=seeded())
    buffer.extend(data)
    assert (buffer.sample(3 * 20_000)["observation"][:, 0] == 1).float().mean() == pytest.approx(
        0.01, abs=0.003
    )


def test_a_rare_window_is_found_and_an_edit_is_seen():
    data = World(4, ending=1.0).rollout(2000)
    data["next", "done"][2, 700:707] = data["next", "terminated"][2, 700:707] = False
    buffer = make_buffer("tensordict", 8000, sampler=TrajectorySliceSampler(8))
    buffer.extend(data)
    assert uids(buffer.sample(16)) == [uids(data)[2][700:708]] * 2
    buffer.set_(("next", "done"), torch.ones(2000, 4, 1, dtype=torch.bool))
    with pytest.raises(RuntimeError, match="longest run of linked steps has 1"):
        buffer.sample(16)
    assert not buffer.can_sample(16)


@pytest.mark.parametrize("options", [{}, {"pad": True, "burn_in": 2}, {"cross_episodes": True}])
@pytest.mark.parametrize("kind", BUFFERS)
def test_the_usual_write_and_draw_scan_nothing(kind, options, monkeypatch):
    world = World(4, ending=0.02, padding=0.01)
    buffer = make_buffer(kind, 8000, sampler=TrajectorySliceSampler(8, **options))
    buffer.extend(world.rollout(2000))
    monkeypatch.setattr(plain, "all_candidates", None)
    buffer.extend(world.rollout(2))
    assert buffer.sample(32).shape[0] == 4


def test_padding_is_finite_and_real_steps_are_untouched():
    data = World(2, ending=0.5).rollout(8)
    data["next", "state_value"] = torch.full((2, 8, 1), float("nan"))
    buffer = make_buffer("plain", 16, sampler=TrajectorySliceSampler(4, pad=True, burn_in=1))
    buffer.extend(data)
    batch = buffer.sample(80)
    assert torch.equal(
        batch["next", "state_value"].isnan()[..., 0], batch[MASK] | batch["burn_in_mask"]
    )


def test_bad_arguments():
    with pytest.raises(ValueError, match="multiple of slice_len=4"):
        TrajectoryBuffer(8, sampler=TrajectorySliceSampler(4), batch_size=6)
    with pytest.raises(ValueError, match="n_step"):
        TrajectoryBuffer(8, sampler=TrajectorySliceSampler(4), n_step=NStep(2, 0.9))
    with pytest.raises(ValueError, match="slice_len"):
        TrajectorySliceSampler(0)


@pytest.mark.parametrize("pad", [False, True])
def test_a_few_long_episodes_are_drawn_alike_and_without_a_scan(pad, monkeypatch):
    monkeypatch.setattr("torchrl_traj.kernels.plain.all_candidates", None)
    sampler = TrajectorySliceSampler(4, pad=pad, uniform_over="episodes")
    buffer = TrajectoryBuffer(40_000, sampler=sampler, history=HistoryWindows({"time": 3}))
    for times in torch.arange(30_000).split(10_000):
        time = times.expand(2, -1)
        done = (time == 12_000) & torch.tensor([[True], [False]])
        after = {"done": done.unsqueeze(-1)}
        buffer.extend(TensorDict(time=time, next=after, batch_size=time.shape))
    slices = buffer.sample(4 * 900)
    first, lane = slices["time"][:, 0], slices["index"][:, 0, 1]
    episode = lane * 2 + ((lane == 0) & (first > 12_000))
    assert p_value(episode.bincount().tolist(), [300] * 3) > 1e-3
    assert first.min() >= 10_002 and (pad or (slices["time"].diff() == 1).all())
