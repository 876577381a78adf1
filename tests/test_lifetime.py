"""Memory, descriptors and files go with the last reference; and "on disk" is on a disk."""

import errno
import fcntl
import gc
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

from tests.checkpoint.shortages import KINDS, contents, empty, filled, members_of
from tests.world import World, identity_critic, uids
from torchrl_traj import (
    FutureWindows,
    GAETransform,
    Goal,
    Keys,
    NStep,
    PrioritizedTrajectorySliceSampler,
    Recorder,
    StepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    describe,
    episode_table,
    refresh,
    trajectories,
)

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def tmpdir(tmp_path, monkeypatch):
    (folder := tmp_path / "TMPDIR").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def mapped_files():
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if "/" in line]


def leftovers(use, tmpdir):
    """What stays of ``use()`` while the garbage collector is off."""
    use()  # Imports and compilation come first.
    gc.collect()
    gc.disable()
    try:
        descriptors = len(os.listdir("/proc/self/fd"))
        use()
        left = [len(os.listdir("/proc/self/fd")) - descriptors, *tmpdir.glob("torchrl_traj*")]
        left += [line for line in mapped_files() if str(tmpdir) in line]
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        ours = [x for x in gc.garbage if type(x).__module__.startswith("torchrl_traj")]
        left += {type(x) for x in ours} | {type(x) for x in gc.garbage if torch.is_tensor(x)}
        return [x for x in left if x]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_buffer_goes_at_del(kind, tmpdir, tmp_path):
    def use():
        buffer = filled(kind, 1)
        buffer.sample(4), buffer.dumps(tmp_path / "saved"), buffer.loads(tmp_path / "saved")
        for member in members_of(buffer):
            contents(member.copy() + member)
            member.subset([0, -1]).sample(2), list(member.loader(2, unscored="skip"))

    assert not leftovers(use, tmpdir)


FEATURES = {
    "n_step": lambda: {"n_step": NStep(2, 0.5), "future": FutureWindows({"action": 2})},
    "goals": lambda: {"goals": {"goal": Goal("observation", future=1)}},
    "slices": lambda: {"sampler": TrajectorySliceSampler(2, pad=True, keys=Keys(advantage="A"))},
    "priorities": lambda: {"sampler": PrioritizedTrajectorySliceSampler(2, pad=True)},
    "topk": lambda: {"sampler": TopKAdvantageSampler(8)},
    "stock sampler": lambda: {"sampler": SamplerWithoutReplacement(), "prefetch": 2},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_goes_at_del(feature, tmpdir, device):
    def use():
        buffer = TrajectoryBuffer(16, batch_size=4, device=device, **FEATURES[feature]())
        world = World(2, padding=0.1)
        buffer.extend(world.rollout(6)), buffer.extend(world.rollout(6))
        refresh(buffer, critic=identity_critic(), transform=GAETransform(0.5, 1.0))
        buffer.sample(), buffer.next(), describe(buffer), episode_table(buffer)
        next(iter(buffer.loader(4, reuse="topk", slice_len=None if buffer.n_step else 2)))

    assert not leftovers(use, tmpdir)


def test_a_recorder_and_a_collector_go_at_del(tmpdir):
    gymnasium = pytest.importorskip("gymnasium")
    from tensordict.nn import TensorDictModule
    from torchrl.modules import ProbabilisticActor

    from torchrl_traj.gym import VectorCollector

    net = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(net, ["logits"], distribution_class=torch.distributions.Categorical)
    envs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")

    def use():
        recorder = Recorder(1, TrajectoryBuffer(8))
        recorder.append(
            observation=[0.0], action=[1], reward=[1.0], next_observation=[1.0], terminated=[False]
        )
        recorder.flush()
        collector = VectorCollector(envs, actor, frames_per_batch=8)
        next(iter(collector))

    assert not leftovers(use, tmpdir)


def test_a_stock_reader_outlives_the_buffer():
    buffer = TrajectoryBuffer(12, store_once=["observation"])
    buffer.extend(data := World(2).rollout(4))
    reader, gone = (
        TensorDictReplayBuffer(storage=buffer.storage, sampler=StepSampler()),
        weakref.ref(buffer),
    )
    del buffer
    assert gone() is None
    refresh(reader, critic=identity_critic(), transform=GAETransform(0.5, 1.0))
    assert torch.equal(trajectories(reader)["next", "observation"], data["next", "observation"])


def file_behind(tensor):
    for line in mapped_files():
        start, stop = (int(x, 16) for x in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return line[line.index("/") :]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("scratch", [None, "scratch"])
def test_a_memmap_and_its_copy_lie_where_the_user_said(scratch, shared, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    storage = LazyMemmapStorage(12, ndim=2, scratch_dir=scratch and tmp_path / scratch)
    buffer = TrajectoryBuffer(storage=storage)
    buffer.extend(data := World(2).rollout(4))
    for one in (buffer.share(shared), buffer.copy()):
        file = file_behind(one.storage[:]["observation"])
        assert file.startswith(str(tmp_path / (scratch or "temporary")))
        assert uids(trajectories(one)) == uids(data)


@pytest.mark.parametrize("reserves", ["by hand", "never"])
def test_sharing_needs_no_fallocate_of_the_file_system(reserves, monkeypatch):
    def stand_in(descriptor, offset, size):
        """glibc's reads and writes each block, and so refuses a file opened to append."""
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if reserves == "never":
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        if flags & os.O_APPEND or flags & os.O_ACCMODE != os.O_RDWR:
            raise OSError(errno.EBADF, "Bad file descriptor")

    monkeypatch.setattr(os, "posix_fallocate", stand_in)
    buffer = TrajectoryBuffer(12, shared=True)
    buffer.extend(data := World(2).rollout(4))
    assert uids(trajectories(buffer)) == uids(data)


def test_the_folder_of_a_terminated_job_goes_when_the_next_buffer_is_shared(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "torchrl_traj_notes").mkdir()  # It only looks like one of ours.
    kept = [TrajectoryBuffer(12, shared=True)]
    before = set(tmp_path.glob("torchrl_traj_*"))

    def job():
        kept.append(TrajectoryBuffer(12, shared=True))
        os.kill(os.getpid(), signal.SIGTERM)

    process = FORK.Process(target=job)
    process.start(), process.join()
    (abandoned,) = set(tmp_path.glob("torchrl_traj_*")) - before
    kept.append(TrajectoryBuffer(12, shared=True))
    assert not abandoned.exists() and before < set(tmp_path.glob("torchrl_traj_*"))


@pytest.mark.parametrize("kind", ["memmap", "shared"])
def test_a_forked_job_leaves_no_files(kind, tmpdir):
    kept = []
    job = FORK.Process(target=lambda: kept.append(filled(kind, 2)))
    filled(kind, 2)  # Compilation comes first.
    job.start(), job.join()
    assert job.exitcode == 0 and not list(tmpdir.glob("t*"))


def test_a_fork_while_another_thread_refreshes():
    buffer, inside, forked = filled("plain", 1), threading.Event(), threading.Event()
    critic = identity_critic()

    @critic.module.register_forward_hook
    def pause(*_):
        inside.set()
        forked.wait()

    options = {"critic": critic, "transform": GAETransform(0.5, 1.0)}
    (thread := threading.Thread(target=refresh, args=[buffer], kwargs=options)).start()
    inside.wait()
    (child := FORK.Process(target=buffer.sample, args=[4])).start()
    forked.set(), thread.join(), child.join(30), child.kill()
    assert child.exitcode == 0


def test_a_shared_buffer_whose_files_were_cleaned_away_can_be_saved(tmpdir, tmp_path):
    buffer = filled("shared", 2)
    shutil.rmtree(next(tmpdir.glob("torchrl_traj*")))
    with pytest.raises(FileNotFoundError, match="were deleted.*dumps"):
        refresh(buffer, critic=identity_critic(), transform=GAETransform(0.5, 1.0))
    buffer.dumps(tmp_path / "saved")
    (loaded := empty("plain")).loads(tmp_path / "saved")
    assert contents(loaded) == contents(buffer.copy()) == contents(filled("plain", 2))


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
@pytest.mark.parametrize("home", ["memory", "memmap", "scratch_dir", "generator"])
def test_unsigned_depth_frames(home, dtype, tmp_path):
    depth = np.array([[1, 2], [65535, 4], [5, 6]], dtype)
    episode = {"depth": depth, "terminated": [False, False, True]}
    options = {"next_keys": ["depth"], "store_once": ["depth"]}
    if home in ("memmap", "scratch_dir"):
        folder = tmp_path / "steps" if home == "scratch_dir" else None
        options["storage"] = LazyMemmapStorage(9, ndim=2, scratch_dir=folder)
    given = iter([TensorDict(episode, [3])]) if home == "generator" else [episode]
    buffer = TrajectoryBuffer.from_episodes(given, **options)
    buffer.dumps(tmp_path / "saved"), buffer.loads(tmp_path / "saved")
    assert trajectories(buffer.copy())["depth"][0].tolist() == depth.tolist()
    assert buffer.sample(2)["next", "depth"].numpy().dtype == dtype
