"""Processes share everything, and one that dies takes nothing with it."""

import itertools
import multiprocessing
import os
import signal

import pytest
import torch

from tests.store.test_whole_or_absent import at_line, build, contents, outcomes, same, score
from tests.world import World, assert_same, uids
from torchrl_traj import TrajectoryBuffer, trajectories

FORK = multiprocessing.get_context("fork")


def in_a_child(function, *arguments):
    child = FORK.Process(target=function, args=arguments)
    child.start()
    child.join(120)
    return child.exitcode


def serve(buffer, pipe):
    while (request := pipe.recv()) is not None:
        if request == "score":
            score(buffer, 0.125)
        elif request != "read":
            buffer.extend(request)
        pipe.send(trajectories(buffer).to_dict())


@pytest.mark.parametrize(
    ("method", "scored"),
    [("fork", True), ("fork", False), pytest.param("spawn", False, marks=pytest.mark.slow)],
)
def test_scores_and_steps_pass_both_ways(method, scored):
    context, (buffer, world) = multiprocessing.get_context(method), build(scored, shared=True)
    near, far = context.Pipe()
    child = context.Process(target=serve, args=(buffer, far), daemon=True)
    child.start()

    def agree(request):
        near.send(request)
        assert near.poll(120)
        mine = trajectories(buffer)
        assert_same(type(mine)(near.recv(), mine.shape), mine)
        return mine

    agree("read")
    score(buffer, 0.25)
    data = agree("read")
    assert torch.equal(data["state_value"][:, 1:], data["observation"][:, 1:] / 4)
    data = agree("score")
    assert torch.equal(data["state_value"][:, 1:], data["observation"][:, 1:] / 8)
    world.ending = 1.0  # The pool must grow.
    assert agree(world.rollout(5))["advantage"].isnan().sum() == 10
    assert uids(agree("read")["next"]) == [[s.next_uid for s in lane] for lane in world.held(6)]
    near.send(None)
    child.join()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["write", "first refresh"])
def test_a_process_that_is_killed_in_a_change(name):
    start = build(scored=name == "write")[0]
    change, allowed = outcomes(name, start)
    found = set()
    for number in itertools.count(0, 9):
        buffer = start.copy().share()
        status = in_a_child(
            at_line,
            number,
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            lambda b=buffer: change(b),
        )
        found.add([same(contents(buffer), outcome) for outcome in allowed].index(True))
        buffer.extend(World(2).rollout(2), continues=False)
        assert buffer[:].numel() == buffer.stats()["size"] == 12
        if not status:
            break
        assert status == -signal.SIGKILL
    assert found == set(range(len(allowed)))


def keep_saving(buffer, folder):
    while True:
        buffer.dumps(folder)


def test_loading_while_another_process_saves(tmp_path):
    buffer, reader = TrajectoryBuffer(12), TrajectoryBuffer(12)
    buffer.extend(data := World(2).rollout(4))
    buffer.dumps(tmp_path)
    saver = FORK.Process(target=keep_saving, args=(buffer, tmp_path), daemon=True)
    saver.start()
    try:
        for _ in range(200):
            reader.loads(tmp_path)
            assert uids(trajectories(reader)) == uids(data)
    finally:
        saver.kill()
        saver.join()
