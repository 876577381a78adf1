"""Ordinary slips near raw memory, and the edges of the store."""

import gc
import multiprocessing
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torchrl.data import RandomSampler

from tests.scoring.modules import critic_on, trunk, with_states
from tests.store.test_processes import in_a_child
from tests.world import MASK, World, assert_same, make_buffer, seeded, uids
from torchrl_traj import (
    HistoryWindows,
    NStep,
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    StepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    functional,
    refresh,
    trajectories,
)
from torchrl_traj.ring.ring import Ring


def counting(lanes, steps):
    return World(lanes, ending=0).rollout(steps)


@pytest.mark.parametrize(
    ("sampler", "name", "value"),
    [
        *[
            (PrioritizedTrajectorySliceSampler(2), name, -1)
            for name in ("burn_in", "slice_len", "alpha", "beta", "eps", "eta")
        ],
        *[(TopKAdvantageSampler(2), name, 0) for name in ("k", "fraction", "unscored")],
        (StepSampler(), "keys", "reward"),
    ],
)
def test_an_attribute_is_checked_as_in_the_constructor(sampler, name, value):
    before = getattr(sampler, name)
    with pytest.raises((ValueError, TypeError), match=name):
        setattr(sampler, name, value)
    assert getattr(sampler, name) == before


def test_a_stock_samplers_coordinates_are_checked(backend_device):
    class Fixed(RandomSampler):
        def sample(self, storage, batch_size):
            return (torch.arange(3), torch.full([3], self.lane)), {}

    data, buffer = counting(2, 3), TrajectoryBuffer(6, sampler=Fixed(), device=backend_device)
    buffer.extend(data)
    buffer.sampler.lane = -1
    assert uids(buffer.sample(3)) == uids(data[-1])
    buffer.sampler.lane = 2
    if backend_device == "cpu":
        with pytest.raises(IndexError, match="lane"):
            buffer.sample(3)


def test_zeros_without_memory_are_zeros(backend_device):
    x = torch.ones(2, 3, 1, requires_grad=True, device=backend_device)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    data = counting(2, 3).to(backend_device)
    buffer = TrajectoryBuffer(6, sampler=PrioritizedStepSampler(), device=backend_device)
    buffer.extend(data)
    buffer.extend(data.set(("next", "reward"), zeros))
    batch, done = buffer.sample(6), data["next", "done"]
    buffer.update_tensordict_priority(batch.set("td_error", zeros.view(6)))
    assert not zeros.data_ptr() and not batch["next", "reward"].any()
    assert not NStep(2, 0.5).build(data)["next", "reward"].any()
    assert not functional.returns(zeros, None, None, done, done, gamma=1.0, time_dim=1).any()
    assert (functional.rho(zeros, zeros) == 1).all()


def test_a_write_may_be_a_view_of_the_rows_that_it_overwrites(backend_device):
    buffer = TrajectoryBuffer(8, device=backend_device)
    buffer.extend(counting(1, 8)), buffer.extend(counting(1, 2))
    view = buffer.storage[:][:6].transpose(0, 1)
    expected = uids(view)[0]
    buffer.extend(view)
    assert uids(trajectories(buffer))[0][2:] == expected


def run_after(buffer, parents_turn, childs_turn):
    """The exit code of a fork that waits for its parent. ``buffer`` is in a list."""
    context = multiprocessing.get_context("fork")
    go = context.Event()
    child = context.Process(target=lambda: (go.wait(), childs_turn(buffer[0])))
    child.start()
    parents_turn(buffer)
    go.set()
    child.join(60)
    return child.exitcode


def test_a_fork_of_an_unshared_memmap_reads_only_until_the_parent_writes():
    def refused(buffer):
        with pytest.raises(RuntimeError, match="shared=True"):
            buffer.sample(1)

    buffer = make_buffer("ours", 8, memmap=True)
    buffer.extend(counting(2, 4))
    assert in_a_child(buffer.sample, 1) == 0
    assert run_after([buffer], lambda held: held[0].extend(counting(2, 1)), refused) == 0


def test_a_child_goes_on_when_the_parent_drops_a_shared_buffer():
    def write(buffer):
        buffer.extend(data := World(2, ending=0.9).rollout(20))
        assert uids(trajectories(buffer)["next"]) == uids(data["next"])

    held = [TrajectoryBuffer(40, store_once=["observation"], shared=True)]
    held[0].extend(counting(2, 2))
    assert run_after(held, lambda held: (held.clear(), gc.collect()), write) == 0


def test_the_storage_alone_is_not_loaded_but_its_copy_is(tmp_path):
    buffer = TrajectoryBuffer(8)
    buffer.extend(data := counting(2, 3))
    buffer.storage.dumps(tmp_path)
    with pytest.raises(TypeError, match="buffer's loads"):
        buffer.storage.loads(tmp_path)
    twin = pickle.loads(pickle.dumps(buffer.storage))
    twin.loads(tmp_path)
    assert uids(twin[:].transpose(0, 1)) == uids(trajectories(buffer)) == uids(data)


def test_an_edit_beside_a_dataset_moves_no_start():
    stream, episode = counting(1, 6), counting(1, 13)[0, 10:]
    episode["next", "done"][-1] = True
    buffer = TrajectoryBuffer(20, history=HistoryWindows({"observation": 3}))
    buffer.extend(stream[:, :3]), buffer.add_episodes([episode]), buffer.extend(stream[:, 3:])
    buffer.set_(("next", "done"), buffer.storage[:]["next", "done"].clone())
    assert set(uids(buffer.sample(300))) == {1, 2, 3, 11, 12, 13, 6}


@pytest.mark.parametrize("value", [0.7, 300, -1])
def test_an_edit_that_would_lose_its_value_is_refused(value):
    buffer = TrajectoryBuffer(4)
    buffer.extend(counting(1, 4).set("x", torch.ones(1, 4, dtype=torch.uint8)))
    with pytest.raises(ValueError, match=f"cannot hold {value}"):
        buffer.set_("x", torch.tensor(value))
    assert buffer.set_at_("x", torch.tensor(7.0), 0)["x"].tolist() == [[7, 1, 1, 1]]


def test_a_sum_keeps_a_column_that_only_one_side_wrote_back():
    a, b = TrajectoryBuffer(4), TrajectoryBuffer(4)
    a.extend(counting(1, 1)), b.extend(counting(1, 1))
    a.write_back(a.sample(1).set("latent", torch.full([1], 7.0)), "latent")
    assert (a + b)["latent"].nan_to_num(-1).tolist() == [[7, -1]]
    assert (b + a)["latent"].nan_to_num(-1).tolist() == [[-1, 7]]


def test_one_state_of_zeros_is_no_sign_that_the_module_never_ran():
    data, buffer = with_states(counting(1, 100), "gru"), TrajectoryBuffer(100)
    data["state_h"][0, 40] = 0
    buffer.extend(data)
    refresh(buffer, critic=critic_on(trunk("gru")))
    assert torch.equal(buffer["state_h"], data["state_h"])


def test_a_column_is_read_alone(monkeypatch):
    buffer, read, asked = TrajectoryBuffer(8), Ring.read, []
    buffer.extend(data := counting(2, 4))
    monkeypatch.setattr(Ring, "read", lambda *given: (asked.extend(given[2]), read(*given))[1])
    assert torch.equal(buffer["action"], data["action"]) and asked == [("action",)]
    assert_same(buffer["next"], data["next"])


@pytest.mark.parametrize("padding", [0.0, 0.5, 0.999])
def test_a_large_epoch_is_drawn_as_it_is_needed_and_is_whole(padding):
    def make():
        return TrajectoryBuffer(
            1 << 15, sampler=StepSampler(False), batch_size=16, generator=seeded()
        )

    data = (
        counting(1, 1).expand(4, 1 << 13).clone().set("action", torch.arange(1 << 15).view(4, -1))
    )
    data[MASK] = torch.rand(data.shape) >= padding
    buffer, twin = make(), make()
    buffer.extend(data[:, :9]), buffer.extend(data)
    first = buffer.sample()
    progress = buffer.sampler.state_dict()["progress"]
    assert (progress["selected"] is None) == (padding < 0.9) or len(progress["rest"]) < 32
    twin.load_state_dict(buffer.state_dict())
    served, again = [torch.cat([x["action"] for x in (first, *b)]) for b in (buffer, twin)]
    assert torch.equal(served.sort().values, data["action"][data[MASK]])
    assert torch.equal(served, again)


@pytest.mark.parametrize("slice_len", [None, 2])
def test_a_loader_of_the_newest_rollout_looks_at_nothing_older(slice_len, monkeypatch):
    buffer, usable, looked = TrajectoryBuffer(100), Ring.usable, []
    world = World(2, padding=0.2)
    for steps in (40, 30, 4):
        buffer.extend(data := world.rollout(steps))
    monkeypatch.setattr(Ring, "usable", lambda ring, x: (looked.append(len(x)), usable(ring, x))[1])
    (batch,) = buffer.loader(reuse="none", slice_len=slice_len)
    assert sorted(uids(batch[batch[MASK]])) == sorted(uids(data[data[MASK]])) and looked == [8]


def test_store_once_of_entries_of_no_size(backend_device):
    data, empty = counting(2, 4), torch.zeros(2, 4, 0)
    data["x"] = data["next", "x"] = empty
    buffer = TrajectoryBuffer(10, store_once=["x"], device=backend_device)
    buffer.extend(data), buffer.extend(data)
    assert buffer.sample(3)["next", "x"].shape == (3, 0)


NO_CACHE = """
import warnings, numba.core.caching
numba.core.caching.CacheImpl._locator_classes = []
warnings.simplefilter("always")
from torchrl_traj.kernels.cpu import ages, write
"""


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_warns_once():
    result = subprocess.run([sys.executable, "-c", NO_CACHE], capture_output=True, env=os.environ)
    assert result.stderr.count(b"Set NUMBA_CACHE_DIR") == 1, result.stderr
