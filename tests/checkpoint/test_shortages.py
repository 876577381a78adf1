"""When memory, disk or descriptors run out, buffer and folder hold the old state or the new."""

import copy
import multiprocessing
import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage

from tests.checkpoint.shortages import (
    KINDS,
    SHORTAGES,
    at_each_point,
    contents,
    empty,
    filled,
    rollout,
    with_text,
)
from torchrl_traj import MixedBuffer, PrioritizedStepSampler, TrajectoryBuffer, trajectories

SWEEPS = [
    pytest.param(False, 37, id="some points"),
    pytest.param(False, 1, id="every point", marks=pytest.mark.slow),
    pytest.param(True, 1, id="from every point on", marks=pytest.mark.slow),
]


def sweep(test):
    return pytest.mark.parametrize("kind", KINDS)(
        pytest.mark.parametrize(("lasting", "stride"), SWEEPS)(test)
    )


def loaded(kind, folder):
    buffer = empty(kind)
    buffer.loads(folder)
    return buffer


@sweep
def test_dumps(kind, lasting, stride, tmp_path):
    old, new = filled(kind, 2), filled(kind, 1)
    old.dumps(tmp_path / "old")
    new.dumps(tmp_path / "new")
    outcomes, folder = (
        [contents(loaded(kind, tmp_path / x)) for x in ("old", "new")],
        tmp_path / "x",
    )

    def start():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "old", folder)

    for _, raised in at_each_point(start, lambda _: new.dumps(folder), lasting, stride):
        assert contents(loaded(kind, folder)) in outcomes[not raised :]
        new.dumps(folder)
        assert len(list(folder.iterdir())) == 2  # The next save has cleared up.
    assert contents(new) == outcomes[1]


@sweep
@pytest.mark.parametrize("was_written", [True, False])
def test_loads(kind, was_written, lasting, stride, tmp_path):
    def start():
        return filled(kind, 2) if was_written else empty(kind)

    filled(kind, 1).dumps(tmp_path)
    outcomes = [contents(start()), contents(filled(kind, 1))]
    for buffer, raised in at_each_point(start, lambda x: x.loads(tmp_path), lasting, stride):
        assert contents(buffer) in outcomes[not raised :]
        buffer.loads(tmp_path)
        assert contents(buffer) == outcomes[1]


@sweep
def test_copy(kind, lasting, stride):
    buffer, expected, copies = filled(kind, 1), contents(filled(kind, 1)), []
    work = lambda _: copies.append(copy.deepcopy(buffer))  # noqa: E731
    for _, raised in at_each_point(copies.clear, work, lasting, stride):
        assert raised or contents(copies[0]) == expected
    assert contents(buffer) == expected


@sweep
@pytest.mark.parametrize("was_written", [True, False])
def test_extend(kind, was_written, lasting, stride):
    def start():
        return filled(kind, 1) if was_written else empty(kind)

    def write(buffer):
        buffer.extend(data)
        return buffer

    data = rollout(kind, 3, 3)
    data["collector", "cut"] = data["action"] % 3 == 0
    outcomes = [contents(start()), contents(write(start()))]
    for buffer, raised in at_each_point(start, write, lasting, min(stride, 11)):
        state = contents(copy.deepcopy(buffer))
        assert state in outcomes[not raised :]
        assert contents(write(buffer) if state == outcomes[0] else buffer) == outcomes[1]


@pytest.mark.parametrize("scratch", [None, "scratch"])
def test_a_refused_load_leaves_a_new_buffer_free_to_take_any_steps(scratch, tmp_path):
    state = filled("plain", 1).state_dict()
    state["ring"]["once"][0]["slots"] += 1000
    like = empty("plain")
    storage = LazyMemmapStorage(12, ndim=2, scratch_dir=scratch and tmp_path / scratch)
    buffer = TrajectoryBuffer(storage=storage, history=like.history, store_once=["observation"])
    with pytest.raises(ValueError, match="incomplete"):
        buffer.load_state_dict(state)
    buffer.extend(data := torch.cat([rollout("plain", 1, 3)] * 2)[:3].exclude("action"))
    assert torch.equal(trajectories(buffer)["observation"], data["observation"])


# The system's own limits


def in_child(work, *args):
    def run():
        torch.set_num_threads(1)  # A fork lacks its parent's threads.
        work(*args)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def under(limit, value, work):
    """Whether ``work`` came through."""
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (value, before[-1]))
    try:
        work()
    except SHORTAGES:
        return False
    finally:
        resource.setrlimit(limit, before)
    return True


def used(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


LIMITS = {
    "AS": (resource.RLIMIT_AS, lambda step: used("VmSize") + step * (2 << 20)),
    "FSIZE": (resource.RLIMIT_FSIZE, lambda step: 8**step),
    "NOFILE": (resource.RLIMIT_NOFILE, lambda step: step and _lowest_free_descriptor() + step - 1),
}


def _lowest_free_descriptor():
    os.close(descriptor := os.open(os.devnull, os.O_RDONLY))
    return descriptor


def large(kind, first, count):
    """Its arrays take megabytes, and it holds ``first``, ``first + 1``, and so on."""
    storage = {"storage": LazyMemmapStorage(1 << 21, ndim=2)} if kind == "memmap" else {}
    options = storage or {"capacity": 1 << 21, "shared": kind in ("shared", "text")}
    buffer = TrajectoryBuffer(sampler=PrioritizedStepSampler(), **options)
    data = TensorDict(action=torch.arange(first, first + count)[None], batch_size=[1, count])
    buffer.extend(with_text(data) if kind == "text" else data)
    if first:
        buffer.update_priority(torch.tensor([[0, 0]]), 5.0)
        buffer.write_back(buffer.sample(1).set("latent", torch.ones(1)), "latent")
    return buffer


def held(buffer):
    data = trajectories(buffer)
    if "task" in data:
        assert list(data["task"][0]) == [f"task {x}" for x in data["action"][0].tolist()]
    return data["action"][0].tolist()


def _raise_limit_until_it_works(kind, limit, operation, folder):
    old, new, (which, value) = list(range(8)), list(range(100, 104)), LIMITS[limit]
    source = large(kind, 100, 4)
    source.dumps(folder / "new")
    large(kind, 0, 8).loads(folder / "new")  # Compilation comes first.
    for step in range(100):
        buffer = large(kind, 0, 8)
        buffer.dumps(folder / "old")
        work = (
            (buffer.loads, folder / "new")
            if operation == "loads"
            else (source.dumps, folder / "old")
        )
        came_through = under(which, value(step), lambda work=work: work[0](work[1]))
        if operation == "dumps":
            buffer.loads(folder / "old")
        assert held(buffer) in ([new] if came_through else [old, new])
        assert len(buffer.sample(2)) == 2
        if came_through:
            return
    raise AssertionError("No limit was high enough.")


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["loads", "dumps"])
@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("kind", ["plain", "memmap", "shared", "text"])
def test_under_a_real_limit(kind, limit, operation, tmp_path):
    in_child(_raise_limit_until_it_works, kind, limit, operation, tmp_path)


def _write_text_to_a_full_disk():
    buffer = large("text", 0, 8)
    data = TensorDict(action=torch.zeros(1, 1).long(), batch_size=[1, 1])
    data.set_non_tensor("task", "long " * 10_000)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 15, resource.RLIM_INFINITY))
    with pytest.raises(OSError, match="texts could not be stored.*Free some space"):
        buffer.extend(data)
    assert held(buffer) == list(range(8))


def test_text_on_a_full_disk():
    held(large("text", 0, 8))
    in_child(_write_text_to_a_full_disk)


def _load_many_keys(folder):
    data = TensorDict({f"key{n}": torch.full((1, 2), n) for n in range(1100)}, [1, 2])
    saved, *loaded = [TrajectoryBuffer(storage=LazyMemmapStorage(4, ndim=2)) for _ in range(3)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (_lowest_free_descriptor() + 8,) * 2)
    saved.extend(data)
    MixedBuffer({"only": saved}, {"only": 1}).dumps(folder)
    MixedBuffer({"only": loaded[0]}, {"only": 1}).loads(folder)
    saved.dumps(folder / "alone")
    loaded[1].loads(folder / "alone")
    assert [x["key1099"].tolist() for x in map(trajectories, loaded)] == [[[1099, 1099]]] * 2


@pytest.mark.slow
def test_descriptors_do_not_grow_with_the_keys(tmp_path):
    held(large("memmap", 0, 8))
    in_child(_load_many_keys, tmp_path)


def _load_more_than_memory(folder):
    saved, loaded = [TrajectoryBuffer(storage=LazyMemmapStorage(2048, ndim=2)) for _ in range(2)]
    data = TensorDict(frame=torch.arange(1 << 16).byte().expand(1, 64, -1), batch_size=[1, 64])
    saved.extend(data)
    saved.copy()  # Compilation comes first.
    resource.setrlimit(resource.RLIMIT_DATA, (used("VmData") + (48 << 20),) * 2)
    for _ in range(32):
        saved.extend(data)
    saved.dumps(folder)
    loaded.loads(folder)
    assert len(loaded) == 2048 and torch.equal(
        loaded.copy().sample(1)["frame"], data["frame"][:, 0]
    )


def test_a_column_of_128_mb_is_saved_loaded_and_copied_in_48(tmp_path):
    in_child(_load_more_than_memory, tmp_path)
