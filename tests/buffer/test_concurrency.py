import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.envs import EnvCreator

from tests.counting import HISTORY, check, make_env, score
from tests.world import World, assert_same, identity_critic, make_buffer, seeded, uids
from torchrl_traj import GAETransform, TopKAdvantageSampler, TrajectoryBuffer, refresh, trajectories


def make(**options):
    return make_buffer(
        "ours",
        200,
        sampler=TopKAdvantageSampler(fraction=1.0, unscored="skip"),
        batch_size=16,
        history=HISTORY,
        store_once=["observation"],
        **options,
    )


def learn(buffer, rounds):
    """Scores and samples until it has checked ``rounds`` batches and the ring has turned."""
    deadline = time.monotonic() + 120
    while rounds > 0 or buffer.write_count < 300:
        assert time.monotonic() < deadline
        if len(buffer):
            score(buffer)
            try:
                batches = [buffer.sample(), *buffer.loader(unscored="skip")]
            except RuntimeError as error:  # The writers may have replaced every scored step.
                assert "unscored" in str(error)
                continue
            for batch in batches:
                check(batch)
            rounds -= 1
        time.sleep(0.002)


def test_a_writer_thread_beside_prefetching():
    buffer = make(prefetch=3)

    def write():
        for data in Collector(make_env(), frames_per_batch=10, total_frames=1000):
            buffer.extend(data)

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        learn(buffer, 30)
        writer.result()


def test_prefetching_changes_no_batch():
    served = []
    for prefetch in (None, 3):
        world = World(2)
        buffer = TrajectoryBuffer(20, batch_size=4, prefetch=prefetch, generator=seeded())
        served.append([])
        for round in range(6):
            if round == 4:
                buffer.empty()
            buffer.extend(world.rollout(4))
            served[-1] += [buffer.sample(), buffer.sample()]
    assert_same(*map(torch.stack, served))


def collect_and_learn(method, kind, memmap):
    multiprocessing.set_start_method(method, force=True)
    torch.set_num_threads(1)
    buffer = make(memmap=memmap == "memmap")
    cls = MultiSyncCollector if kind == "sync" else MultiAsyncCollector
    collector = cls([make_env] * 2, frames_per_batch=20, total_frames=-1, replay_buffer=buffer)
    collector.start()
    try:
        learn(buffer, 20)
    finally:
        collector.async_shutdown()


@pytest.mark.parametrize(
    "case", ["fork sync memory", "fork async memmap", "spawn sync memmap", "spawn async memory"]
)
@pytest.mark.slow
def test_collectors_write_while_the_learner_scores_and_samples(case, pytestconfig):
    # The start method is global, so each case gets an interpreter of its own.
    code = f"from {__name__} import *; collect_and_learn(*{case.split()})"
    result = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        cwd=pytestconfig.rootpath,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-3000:]


def write_then_wait(buffer, data, written):
    buffer.extend(data)
    written.release()
    time.sleep(600)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_killed_between_writes_leaves_the_buffer_usable(method):
    context, world = multiprocessing.get_context(method), World(2)
    buffer, written = TrajectoryBuffer(16, store_once=["observation"]), context.Semaphore(0)
    buffer.extend(world.rollout(3))
    worker = context.Process(
        target=write_then_wait, args=(buffer.share(), world.rollout(4), written), daemon=True
    )
    worker.start()
    assert written.acquire(timeout=120)
    worker.kill()
    worker.join()
    buffer.extend(world.rollout(3))
    assert buffer.sizes == [2, 8, 6]
    assert uids(trajectories(buffer)["next"]) == [[s.next_uid for s in x] for x in world.held(8)]


def write_or_report(buffer, errors):
    with pytest.raises(RuntimeError) as error:
        buffer.extend(World(2).rollout(1))
    errors.put(str(error.value))


def test_a_write_that_the_parent_would_never_see_is_refused():
    context, buffer = multiprocessing.get_context("fork"), TrajectoryBuffer(16)
    errors = context.Queue()
    worker = context.Process(target=write_or_report, args=(buffer, errors))
    worker.start()
    assert "shared=True" in errors.get(timeout=60)
    worker.join()


def collect_with(kind, creator, scored):
    """Whatever keys the collector's dummy write had, the workers' own are taken."""
    buffer = TrajectoryBuffer(200, history=HISTORY, store_once=["observation"])
    options = {"frames_per_batch": 20, "total_frames": 80, "replay_buffer": buffer}
    if scored:
        options["postproc"] = partial(
            refresh, critic=identity_critic(), transform=GAETransform(1.0, 0.0)
        )
    make = EnvCreator(make_env) if creator else make_env
    collector = kind(make, **options) if kind is Collector else kind([make] * 2, **options)
    for _ in collector:
        pass
    collector.shutdown()
    return buffer


@pytest.mark.parametrize("kind", [Collector, MultiSyncCollector, MultiAsyncCollector])
@pytest.mark.parametrize(("creator", "scored"), [(True, False), (False, True)])
def test_collectors_with_env_creator_and_postproc(kind, creator, scored):
    previous = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    try:
        batch = collect_with(kind, creator, scored).sample(32)
    finally:
        multiprocessing.set_start_method(previous, force=True)
    assert ("advantage" in batch) == scored
    check(batch)
