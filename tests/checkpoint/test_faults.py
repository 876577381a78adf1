"""A save that is killed, or runs out of disk, leaves the old checkpoint or the new one."""

import itertools
import multiprocessing
import random
import time

import pytest
import torch
from tensordict import TensorDict

from torchrl_traj import TrajectoryBuffer, trajectories

resource = pytest.importorskip("resource")


def stamp(buffer, number):
    """Fills every column with ``number``, so that a mixture shows."""
    columns = {name: torch.full((4, 64, 32), number) for name in "abcdef"}
    buffer.extend(TensorDict(columns, [4, 64]))
    return buffer


def stamp_at(folder):
    buffer = TrajectoryBuffer(256)
    buffer.loads(folder)
    (number,) = torch.cat(list(trajectories(buffer).values())).unique().tolist()
    assert len(buffer) == 256
    return number


def keep_saving(folder, first, saved, started):
    buffer = TrajectoryBuffer(256)
    for number in itertools.count(first):
        stamp(buffer, number)
        started.release()
        buffer.dumps(folder)
        saved.value = number


@pytest.mark.slow
def test_a_hundred_kills(tmp_path):
    context, chance = multiprocessing.get_context("fork"), random.Random(0)
    buffer = stamp(TrajectoryBuffer(256), 0)
    began = time.perf_counter()
    buffer.dumps(tmp_path)
    duration, number, interrupted = time.perf_counter() - began, 0, 0
    for _ in range(100):
        saved, started = context.RawValue("q", number), context.Semaphore(0)
        child = context.Process(target=keep_saving, args=(tmp_path, number + 1, saved, started))
        child.start()
        assert started.acquire(timeout=60)
        time.sleep(chance.uniform(0, 3 * duration))
        child.kill()
        child.join()
        folders = sum(x.is_dir() for x in tmp_path.iterdir())
        assert folders <= 2
        interrupted += folders > 1
        number = stamp_at(tmp_path)
        assert number in (saved.value, saved.value + 1)
    assert interrupted and number
    buffer.dumps(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_write_error_in_mid_save(tmp_path):
    buffer = stamp(TrajectoryBuffer(256), 1)
    buffer.dumps(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    stamp(buffer, 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            buffer.dumps(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (stamp_at(tmp_path), len(list(tmp_path.iterdir()))) == (1, 2)
    buffer.dumps(tmp_path)
    assert stamp_at(tmp_path) == 2
