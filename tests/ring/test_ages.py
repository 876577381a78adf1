"""Ages stay true to the flags, however those were written or edited."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.world import MASK, World, make_buffer, uids
from torchrl_traj import NStep, TrajectoryBuffer, TrajectorySliceSampler, episodes
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import on_backend
from torchrl_traj.kernels.operands import CUT_AFTER, CUT_BEFORE, SAVED_MARKS, START, Ages, Rule
from torchrl_traj.ring.table import AgeSource

FLAGS = ["done", "terminated", "truncated", "mask", "is_init", "traj_ids"]
ROWS, LANES = 7, 3


def test_the_compiled_path_agrees_with_the_rule(backend_device):
    writes = st.tuples(
        st.integers(1, ROWS - 1),
        st.booleans(),
        st.sampled_from([0, CUT_AFTER, START, SAVED_MARKS]),
        st.sampled_from([0, CUT_BEFORE]),
    )

    @settings(max_examples=40)
    @given(st.sets(st.sampled_from(FLAGS)), st.booleans(), st.lists(writes, min_size=1, max_size=3))
    def check(fields, renumbers, writes):
        chances = torch.rand(len(FLAGS) + 1, ROWS * LANES, 1, device=backend_device)
        flags = {field: x < 0.25 for field, x in zip(FLAGS, chances) if field in fields}
        flags |= {"mask": ~flags["mask"]} if "mask" in flags else {}
        flags |= {"traj_ids": flags["traj_ids"].long()} if "traj_ids" in flags else {}
        rule = Rule(flags, [chances[-1] < 0.5] if renumbers and "traj_ids" in flags else [])
        marks = torch.randint(SAVED_MARKS + 1, [ROWS * LANES], device=backend_device).byte()
        found, expected = [
            Ages(ROWS, LANES, marks.int(), marks.clone(), marks.int()) for _ in range(2)
        ]
        age_updater, row = on_backend(marks.device, "ages", lambda x: x.age_updater(rule, found)), 0
        for steps, follows, kept, first in writes:
            arguments = row, steps, follows and row > 0, kept, first
            age_updater(*arguments), plain.make_ages(rule, expected, *arguments)
            row = (row + steps) % ROWS
        for name in ("age", "marks", "memory"):
            assert torch.equal(getattr(found, name), getattr(expected, name)), name

    check()


def wrapped(kind, **options):
    """One lane of one episode, with observations 7 to 16. Step 11 lies in row 0."""
    data = World(1, ending=0).rollout(16).set(MASK, torch.ones(1, 16, dtype=torch.bool))
    buffer = make_buffer(kind, 10, **options)
    buffer.extend(data[:, :8]), buffer.extend(data[:, 8:])
    return buffer


@pytest.mark.parametrize("kind", ["ours", "tensordict", "plain"])
@pytest.mark.parametrize("cross", [False, True])
def test_an_edit_in_place_is_seen(kind, cross, backend_device):
    sampler = TrajectorySliceSampler(4, cross_episodes=cross)
    buffer = wrapped(kind, sampler=sampler, device=backend_device)
    assert set(uids(buffer.sample(400)[:, 0])) == set(range(7, 14))
    buffer.storage[:][MASK][0] = False
    assert set(uids(buffer.sample(100)[:, 0])) == {7, 12, 13}


def test_an_edit_in_place_outlasts_the_next_write_and_a_load():
    buffer, twin = wrapped("ours", n_step=NStep(20, 1.0)), TrajectoryBuffer(10)
    buffer.storage[:]["next", "done"][0] = True
    buffer.add(buffer[:, 5].set("observation", torch.full([1, 1], 17.0)))
    twin.load_state_dict(buffer.state_dict())
    assert [len(x) for x in episodes(buffer)] == [len(x) for x in episodes(twin)] == [4, 6]
    batch = buffer.sample(100)
    assert set(batch[batch["observation"][:, 0] == 9]["steps_to_next_obs"].tolist()[0]) == {3}


@pytest.mark.parametrize("kind", ["tensordict", "plain"])
def test_a_stock_buffers_ages_are_made_for_the_new_rows_alone(kind, monkeypatch):
    made, make = [], AgeSource.age_updater.func

    def counted(keeper):
        def age_updater(row, steps, *rest, **named):
            made.append(steps)
            make(keeper)(row, steps, *rest, **named)

        return age_updater

    monkeypatch.setattr(AgeSource, "age_updater", property(counted))
    world, buffer = World(2), make_buffer(kind, 40, sampler=TrajectorySliceSampler(2))
    for steps in (15, 3, 4, 2):
        buffer.extend(world.rollout(steps))
        buffer.sample(2), buffer.sample(2)
    assert made == [15, 1, 1, 3, 1, 1, 4, 1, 1, 2]  # A seam needs the rows on its two sides first.


def test_ages_and_marks_take_five_bytes_a_step():
    ages = wrapped("ours")._store.ring().ages()
    assert ages.memory is ages.age and ages.chain is None
    assert ages.age.nbytes + ages.marks.nbytes == 5 * 10
