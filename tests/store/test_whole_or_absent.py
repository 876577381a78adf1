"""A change that is interrupted at any line, or saved from there, is whole or absent."""

import contextlib
import copy
import itertools
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import torchrl_traj
from tests.world import World, assert_same, identity_critic, make_buffer, uids
from torchrl_traj import (
    GAETransform,
    HistoryWindows,
    PrioritizedStepSampler,
    TrajectoryBuffer,
    refresh,
    trajectories,
)

PACKAGE = Path(torchrl_traj.__file__).parent
# The layers that change state, and the kernels' writer. Lines elsewhere only compute.
WATCHED = tuple(
    str(PACKAGE / name)
    for name in (
        "store",
        "buffer",
        "compat",
        "kernels/plain/write",
        "kernels/cpu/write",
        "checkpoint",
    )
)


def at_line(number, action, work):
    """Runs ``action`` before that line of ``work``. Returns whether it got that far.

    A line counts the first two times that it runs.
    """
    lines, seen = itertools.count(), {}

    def trace(frame, event, argument):
        if event == "call":
            return trace if frame.f_code.co_filename.startswith(WATCHED) else None
        place = frame.f_code, frame.f_lineno
        seen[place] = seen.get(place, 0) + 1
        if event == "line" and seen[place] <= 2 and next(lines) == number:
            action()
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return next(lines) > number


def interrupt():
    raise KeyboardInterrupt


def score(buffer, gamma=0.5):
    critic = identity_critic()
    critic.module.register_forward_hook(lambda _, __, value: value * gamma)
    refresh(buffer, critic=critic, transform=GAETransform(gamma, 1.0))


def build(scored=True, **options):
    world = World(2, seed=3, ending=0.3)
    history = HistoryWindows({"observation": 2})
    buffer = TrajectoryBuffer(12, history=history, store_once=["observation"], **options)
    buffer.extend(world.rollout(4))
    buffer.extend(world.rollout(4))
    if scored:
        score(buffer)
    return buffer, world


def contents(buffer):
    return (trajectories(buffer), buffer.sizes) if len(buffer) else (None, [])


def same(a, b):
    if a[0] is None or b[0] is None:
        return a[0] is b[0]
    with contextlib.suppress(AssertionError):
        assert_same(a[0], b[0])
        return a[1] == b[1]
    return False


def another_state():
    other = build(scored=False)[0]
    other.extend(World(2, seed=8, ending=0.9).rollout(3), continues=False)
    return other.state_dict()


def changes():
    data, saved = build()[1].rollout(2), another_state()
    done = torch.ones(6, 2, 1, dtype=torch.bool)
    return {
        "write": lambda buffer: buffer.extend(data),
        "cut": lambda buffer: buffer.extend(data, continues=False),
        "refresh": lambda buffer: score(buffer, 0.25),
        "first refresh": score,
        "edit": lambda buffer: buffer.update_(
            {"action": done[..., 0].long(), ("next", "done"): done}
        ),
        "clear": lambda buffer: buffer.empty(),
        "load": lambda buffer: buffer.load_state_dict(saved),
    }


def outcomes(name, start):
    change, after = changes()[name], start.copy()
    change(after)
    allowed = [contents(start), contents(after)]
    if name in ("write", "cut"):  # The two rows that it had begun to replace may be gone.
        allowed.append((trajectories(after)[:, :4].exclude(("collector", "cut")), [8]))
    return change, allowed


def loaded(state):
    buffer = TrajectoryBuffer(
        12, history=HistoryWindows({"observation": 2}), store_once=["observation"]
    )
    buffer.load_state_dict(state)
    return buffer


CASES = [
    *itertools.product(["write", "refresh", "first refresh", "edit", "clear", "load"], [False])
]
CASES += [("cut", True), ("first refresh", True)]


every_line = pytest.mark.parametrize("stride", [41, pytest.param(1, marks=pytest.mark.slow)])


@every_line
@pytest.mark.parametrize(("name", "shared"), CASES)
def test_an_interruption_at_every_line(name, shared, stride):
    start = build(scored=name != "first refresh")[0]
    change, allowed = outcomes(name, start)
    found = set()
    for number in itertools.count(0, stride):
        buffer = start.copy().share(shared)
        try:
            if not at_line(number, interrupt, lambda buffer=buffer: change(buffer)):
                break
        except KeyboardInterrupt:
            pass
        state = contents(loaded(buffer.state_dict()))
        matches = [same(state, outcome) for outcome in allowed]
        assert any(matches), f"line {number}"
        found.add(matches.index(True))
        if not matches[1]:  # The buffer is still usable, and the change can be made again.
            change(buffer)
            assert same(contents(buffer), allowed[1]), f"line {number}"
    assert found == set(range(len(allowed))) or stride > 1


@every_line
@pytest.mark.parametrize("name", ["write", "first refresh", "edit", "clear", "load"])
def test_a_signal_handler_that_saves_at_every_other_line(name, stride):
    start = build(scored=name != "first refresh")[0]
    change, allowed = outcomes(name, start)
    for number in itertools.count(0, 2 * stride):
        buffer, saved = start.copy(), []
        if not at_line(
            number, lambda b=buffer, s=saved: s.append(b.state_dict()), lambda b=buffer: change(b)
        ):
            break
        assert any(same(contents(loaded(saved[0])), x) for x in allowed), f"line {number}"
        assert same(contents(buffer), allowed[1]), f"line {number}"


@pytest.mark.slow
def test_a_first_write_at_every_line():
    data = World(2).rollout(3)
    for number in itertools.count():
        buffer = TrajectoryBuffer(
            12, history=HistoryWindows({"observation": 2}), store_once=["observation"]
        )
        with contextlib.suppress(KeyboardInterrupt):
            if not at_line(number, interrupt, lambda buffer=buffer: buffer.extend(data)):
                break
        if not len(buffer):
            buffer.extend(data)
        assert uids(trajectories(buffer)["next"]) == uids(data["next"])


def test_a_stock_buffers_refresh_at_every_line():
    start = make_buffer("tensordict", 12)
    start.extend(World(2).rollout(5))
    after = copy.deepcopy(start)
    score(after)
    allowed = [(trajectories(buffer), []) for buffer in (start, after)]
    for number in itertools.count():
        buffer = copy.deepcopy(start)
        with contextlib.suppress(KeyboardInterrupt):
            if not at_line(number, interrupt, lambda buffer=buffer: score(buffer)):
                break
        assert any(same((trajectories(buffer), []), outcome) for outcome in allowed), number


@pytest.mark.slow
def test_a_save_from_a_signal_handler_during_a_save(tmp_path):
    buffer, other = TrajectoryBuffer(4), TrajectoryBuffer(4)
    buffer.extend(data := World(1).rollout(2).select("observation"))
    for number in itertools.count():
        if not at_line(number, lambda: buffer.dumps(tmp_path), lambda: buffer.dumps(tmp_path)):
            break
        other.loads(tmp_path)
        assert uids(trajectories(other)) == uids(data)
        assert sum(x.is_dir() for x in tmp_path.iterdir()) == 1


def test_a_priority_update_at_every_line():
    start = TrajectoryBuffer(8, sampler=PrioritizedStepSampler(1.0, 1.0, eps=0.0))
    index, found = start.extend(World(1).rollout(2)), set()
    for number in itertools.count():
        buffer = start.copy()
        buffer.sample(1)
        with contextlib.suppress(KeyboardInterrupt):
            if not at_line(
                number, interrupt, partial(buffer.update_priority, index, torch.tensor([2, 8]))
            ):
                break
        buffer.extend(World(1).rollout(1))
        batch = buffer.sample(200)
        weights = dict(zip(batch["index"][:, 0].tolist(), batch["priority_weight"].tolist()))
        found.add((weights[0], weights[1], weights[2]))
    assert found == {(1, 1, 1), (1, 0.25, 0.25)}
