"""Each back end writes, draws and reads as the plain loops of the reference say."""

import collections
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch._dynamo.utils import counters

from tests import reference
from tests.conftest import ON_GPU
from tests.world import MASK, World, assert_same, locate, make_buffer, p_value, seeded, uids, worlds
from torchrl_traj import (
    HistoryWindows,
    MixedBuffer,
    NStep,
    PrioritizedStepSampler,
    StepSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    Window,
    trajectories,
)

HISTORY = HistoryWindows({"observation": 3, "action": Window(2, offset=1)}, pad="repeat")


def interpreted():
    return os.environ["TORCHRL_TRAJ_BACKEND"] == "triton" and not torch.cuda.is_available()


def examples(count):
    """A tenth of them in Triton's interpreter, which is slow."""
    return settings(max_examples=count // 10 if interpreted() else count)


def filled(world, rows, device, **options):
    """A wrapped ring with a cut in it, and the model of what it holds."""
    buffer = TrajectoryBuffer(rows * len(world.lanes), device=device, generator=seeded(), **options)
    for number, steps in enumerate((3, 1, rows - 1, 1, 2)):
        for lane in world.lanes if number == 3 else ():
            lane[-1].cut = True
        buffer.extend(world.rollout(steps), continues=number != 3)
    for step in (step for lane in world.lanes for step in lane if step.is_init is not None):
        step.start = step.is_init
    return buffer, world.held(rows)


def test_steps_with_windows_and_n_step_returns(backend_device):
    @examples(40)
    @given(worlds(), st.integers(5, 9), st.sampled_from(["shorten", "drop"]))
    def check(world, rows, mode):
        options = {"history": HISTORY, "n_step": NStep(3, 0.5, mode), "store_once": ["observation"]}
        buffer, lanes = filled(world, rows, backend_device, **options)
        places, horizon = locate(lanes), 3 * (mode == "drop")
        held = trajectories(buffer).cpu()
        assert uids(held["next"]) == [[step.next_uid for step in lane] for lane in lanes]
        assert set(uids(held[held[MASK]])) == {
            u for u, at in places.items() if reference.usable(*at, 2)
        }
        valid = {uid for uid, at in places.items() if reference.usable(*at, 2, horizon)}
        assert buffer.can_sample(1) == bool(valid)
        for step in buffer.sample(12).cpu().unbind(0) if valid else ():
            lane, t = places[uids(step)]
            reward, end = reference.n_step(lane, t, 3, 0.5)
            assert uids(step) in valid and step[MASK]
            assert (step["next", "reward"], step["steps_to_next_obs"]) == (reward, end - t + 1)
            assert uids(step["next"]) == lane[end].next_uid
            assert step["next", "terminated"] == lane[end].terminated
            assert step["action_history"].tolist() == reference.window(lane, t, 2, 1, False)
            after = step["next", "observation_history"].flatten().tolist()
            assert after == reference.window(lane, end, 3, 0, True, following=True)

    check()


def drawn(batch):
    rows = zip(uids(batch), batch["burn_in_mask"].tolist(), batch[MASK].tolist())
    return [tuple(tuple(u for u, on in zip(row, x) if on) for x in masks) for row, *masks in rows]


def test_slices(backend_device):
    @examples(30 if interpreted() else 60)
    @given(
        worlds(), st.integers(1, 3), st.integers(0, 2), st.booleans(), st.booleans(), st.booleans()
    )
    def check(world, length, burn_in, pad, cross, history):
        sampler = TrajectorySliceSampler(length, burn_in=burn_in, pad=pad, cross_episodes=cross)
        options = {"sampler": sampler, "history": HISTORY if history else None}
        buffer, lanes = filled(world, 9, backend_device, **options)
        rule = length, burn_in, pad, cross, 2 * history
        valid = {found for lane in lanes for found in reference.slices(lane, *rule)}
        assert buffer.can_sample(length) == bool(valid)
        if valid:
            batch, places = buffer.sample(4 * length).cpu(), locate(lanes)
            assert set(drawn(batch)) <= valid
            for row in batch.unbind(0):
                real = row[MASK] | row["burn_in_mask"]
                first, *rest = [places[uid] for uid in uids(row[real])]
                starts = [True] + [not reference.linked(lane, t - 1) for lane, t in rest]
                assert row["is_init"][real, 0].tolist() == starts
                assert not (row["is_init"] | row["episode_start"])[~real].any()
                begins = [lane[t].start for lane, t in (first, *rest)]
                assert row["episode_start"][real, 0].tolist() == begins

    check()


@pytest.mark.parametrize("length", [1, 3])
def test_draws_are_uniform(length, backend_device):
    sampler = StepSampler() if length == 1 else TrajectorySliceSampler(3, pad=True)
    buffer, lanes = filled(World(2, padding=0.2), 6, backend_device, sampler=sampler)
    count = 60 if interpreted() and length > 1 else 600
    batch = buffer.sample(count * length).cpu()
    seen = collections.Counter([((), (u,)) for u in uids(batch)] if length == 1 else drawn(batch))
    wanted = collections.Counter(
        x for lane in lanes for x in reference.slices(lane, length, pad=True)
    )
    assert seen.keys() <= wanted.keys()
    share = count / wanted.total()
    assert p_value([seen[x] for x in wanted], [share * n for n in wanted.values()]) > 1e-3


def test_a_draw_ends_and_is_right_when_one_step_in_thousands_is_valid(backend_device):
    data = TensorDict(x=torch.arange(20_000).view(2, -1), batch_size=[2, 10_000])
    data[MASK] = data["x"] == 12_345
    buffer = TrajectoryBuffer(20_000, device=backend_device)
    buffer.extend(data)
    assert buffer.sample(3)["x"].tolist() == [12_345] * 3


DTYPES = ["bool", "uint8", "uint16", "uint32", "uint64", "int16", "int64"]
DTYPES += ["float16", "bfloat16", "float64", "complex64"]


def test_every_dtype_and_layout(backend_device):
    data = World(3, ending=0).rollout(8)
    for name in DTYPES:
        x = torch.randint(2, (9, 3, 5)).to(getattr(torch, name)).transpose(0, 1)
        data[name], data["next", name] = x[:, :-1, 1:4], x[:, 1:, ::2]
    data["nothing"], data["complex64"] = torch.zeros(3, 8, 0), (data["complex64"] * 1j).conj()
    history = HistoryWindows(dict.fromkeys(DTYPES, 2))
    buffer = TrajectoryBuffer(24, device=backend_device, history=history, store_once=DTYPES)
    buffer.extend(data[:, :5].to(backend_device))
    for step in data[:, 5:].to(backend_device).unbind(1):
        buffer.add(step)
    held = trajectories(buffer).cpu()
    assert_same(held.select(*data.keys(True, True)), data)
    for name in DTYPES:
        assert held[f"{name}_history"][:, 1:, 0].tolist() == data[name][:, :-1].tolist()
        assert held["next", f"{name}_history"][:, :, 1].tolist() == data["next", name].tolist()


def test_many_columns_long_writes_and_sources_at_odd_addresses(backend_device):
    data = World(3, ending=0.01).rollout(400).to(backend_device)
    for width in range(1, 21):
        room = torch.randint(256, (3 * 400 * width + 3,), dtype=torch.uint8, device=backend_device)
        data[f"x{width}"] = room[width % 4 :][: 3 * 400 * width].view(3, 400, width)
    buffer = TrajectoryBuffer(3 * 390, device=backend_device)
    buffer.extend(data[:, :20]), buffer.extend(data[:, 20:])
    assert_same(trajectories(buffer), data[:, 10:])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_only_padding_loses_its_nan_and_infinity(dtype, backend_device):
    data, kind = World(1, ending=0).rollout(1), getattr(torch, dtype)
    odd = [torch.nan, -torch.finfo(kind).max, -torch.inf, 2.5, torch.inf, -0.5, torch.nan, 1.0]
    for width in (1, 2, 3, 4, 8):
        data[f"x{width}"] = torch.tensor(odd[:width], dtype=kind).view(1, 1, width)
    sampler = TrajectorySliceSampler(2, pad=True)
    buffer = TrajectoryBuffer(1, device=backend_device, sampler=sampler)
    buffer.extend(data), buffer.extend(data)
    batch = buffer.sample(2).cpu()
    for key in [key for key in data.keys() if key[0] == "x"]:  # noqa: SIM118
        expected = torch.cat([data[key], data[key].nan_to_num(0.0, 0.0, 0.0)], 1)
        torch.testing.assert_close(batch[key], expected, rtol=0, atol=0, equal_nan=True)


def test_a_pool_that_a_kernel_fills_grows_and_turns(backend_device):
    world = World(2, ending=0.1)
    buffer = TrajectoryBuffer(80, device=backend_device, store_once=["observation"])
    for number in range(70):
        world.ending = 0.9 if 20 < number < 60 else 0.1
        buffer.add(world.rollout(1)[:, 0].to(backend_device))
    assert uids(trajectories(buffer)["next"]) == [[s.next_uid for s in x] for x in world.held(40)]


def on_gpu(test):
    return ON_GPU[0](ON_GPU[1](test))


@on_gpu
def test_pinned_and_prefetched_batches():
    pinned = TrajectoryBuffer(100, pin_memory=True)
    ahead = TrajectoryBuffer(100, device="cuda", prefetch=2, batch_size=64)
    world = World(2)
    with torch.cuda.stream(torch.cuda.Stream()):
        for buffer, data in zip((pinned, ahead), [world.rollout(20)] * 2):
            buffer.extend(data)
        assert all(x.is_pinned() for x in pinned.sample(4).values(True, True))
        for _ in range(5):
            batch = ahead.sample()
            assert batch["action"].tolist() == uids(batch)


def test_a_compiled_function_that_writes_and_draws_is_right():
    world, buffer = World(2), TrajectoryBuffer(8, n_step=NStep(2, 0.5))

    @torch.compile(backend="eager")
    def step(data):
        buffer.extend(data)
        return buffer.sample(16)["action"] * 2

    for _ in range(3):
        served = set(step(world.rollout(4)).tolist())
        assert served <= {2 * step.uid for lane in world.held(4) for step in lane}


def test_each_call_on_a_buffer_breaks_a_compiled_graph_once():
    world, buffer = World(2), TrajectoryBuffer(16, sampler=PrioritizedStepSampler())
    mix = MixedBuffer({"only": buffer}, {"only": 1}, writes_to="only")
    buffer.extend(world.rollout(4))
    step, errors = world.rollout(1)[:, 0], torch.ones(4)
    own, mixed = [x.sample(4).set("td_error", errors) for x in (buffer, mix)]
    index = own["index"]

    def graph_breaks(call):
        torch.compiler.reset()
        counters.clear()
        torch.compile(lambda x: (x + 1, call(), x + 2), backend="eager")(errors)
        return sum(counters["graph_break"].values())

    most = graph_breaks(lambda: buffer.add(step))
    for call in (
        lambda: buffer.update_tensordict_priority(own),
        lambda: buffer.update_priority(index, errors),
        lambda: buffer.sample(out=own),
        lambda: mix.sample(out=mixed),
        lambda: mix.update_tensordict_priority(mixed),
        lambda: mix.write_back(mixed, "td_error"),
    ):
        assert 1 <= graph_breaks(call) <= most


@pytest.mark.parametrize("size", [4096, 7056 + 3, 32_768, 32_769])
def test_frames_of_any_size_are_copied_whole(size):
    data = World(2, ending=0).rollout(9)
    frames = torch.randint(256, (2, 10, size), dtype=torch.uint8)
    data["frame"], data["next", "frame"] = frames[:, :-1], frames[:, 1:]
    history = HistoryWindows({"frame": 3})
    buffer = TrajectoryBuffer(18, history=history, store_once=["frame"])
    buffer.extend(data)
    held = trajectories(buffer)
    assert torch.equal(held["next", "frame"], frames[:, 1:])
    stacks = torch.nn.functional.pad(frames, (0, 0, 2, 0)).unfold(1, 3, 1).mT[:, :-1]
    assert torch.equal(held["frame_history"], stacks)


@pytest.mark.parametrize("wrong_call", [1, 2])
def test_a_kernel_that_fails_its_own_check_is_not_used(wrong_call):
    """On a GPU, the second call is the first that takes the direct launch."""
    from torchrl_traj.kernels import plain
    from torchrl_traj.kernels.gpu import read, trust

    class Wrong(read.Reader):
        calls = 0

        def __call__(self, *arguments):
            self.calls += 1
            results = super().__call__(*arguments)
            return [x.flip(0) for x in results] if self.calls == wrong_call else results

    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    with pytest.raises(RuntimeError, match="wrong results"):
        trust.check(trust.reads, Wrong, plain.Reader, device, False, False)


WITHOUT_JIT = """
import warnings, torch
from tests.world import World, uids
from torchrl_traj import NStep, TrajectoryBuffer, functional
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    buffer = TrajectoryBuffer(20, n_step=NStep(2, 0.5))
    buffer.extend(World(2, padding=0.1).rollout(6))
    batch, flags = buffer.sample(4), torch.zeros(3, dtype=torch.bool)
    total = functional.returns(torch.ones(3), None, None, flags, flags, gamma=1.0, time_dim=0)
assert batch["action"].tolist() == uids(batch) and total.tolist() == [3, 2, 1]
print(sum("slower plain PyTorch" in str(warning.message) for warning in seen))
"""


@pytest.mark.parametrize("fault", ["no compiler", "empty cache index"])
@pytest.mark.slow
def test_a_back_end_that_cannot_load_falls_back_with_one_warning(fault, tmp_path, pytestconfig):
    environment, code = os.environ | {"NUMBA_DISABLE_JIT": "1"}, WITHOUT_JIT
    if fault == "empty cache index":
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        code = (
            """
import pathlib
from torchrl_traj.kernels.cpu.write import _write
index = pathlib.Path(_write._cache._cache_file._index_path)
index.parent.mkdir(parents=True, exist_ok=True)
index.touch()"""
            + code
        )
    result = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        env=environment,
        cwd=pytestconfig.rootpath,
    )
    assert result.stdout.split()[-1:] == ["1"], result.stderr[-3000:]


def test_a_stock_buffers_slices_find_episode_starts_from_the_flags(backend_device):
    @examples(20)
    @given(worlds(), st.sampled_from([6, 12]))
    def check(world, rows):
        sampler = TrajectorySliceSampler(2, pad=True)
        buffer = make_buffer("plain", rows * len(world.lanes), backend_device, sampler=sampler)
        buffer.extend(world.rollout(4)), buffer.extend(world.rollout(4))
        places = locate(world.held(rows))
        for step in buffer.sample(8)[:, 0].cpu().unbind(0) if buffer.can_sample(2) else ():
            assert step["episode_start"] == reference.begins_episode(*places[uids(step)], rows > 8)

    check()
