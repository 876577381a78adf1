"""Layouts with several meanings are refused, and data that only resembles them is left as it is."""

import numpy as np
import pytest
from tensordict import TensorDict

from tests.datasets.test_names import NAN, as_tensordict, lengths
from torchrl_traj import Keys, TrajectoryBuffer, episodes, trajectories

from_episodes = TrajectoryBuffer.from_episodes
STEPS = {"observation": np.arange(3.0), "action": np.float32([0, 10, 11]), "reward": np.ones(3)}
LAST = np.array([False, False, True])
AMBIGUOUS = [
    ({"is_first": LAST[::-1].copy()}, "read.rlds or read.dreamer"),
    ({"is_last": LAST}, "read.rlds or read.dreamer"),
    ({"is_terminal": LAST, "done": LAST}, "read.rlds or read.dreamer"),
    ({"masks": np.ones(3), "done": LAST}, "read.rlpd .* rename it"),
    ({"masks": np.ones(3), "dones_float": LAST}, "read.rlpd"),
    ({"valids": np.ones(3), "terminals": LAST}, "read.ogbench"),
    ({"terminals": LAST, "reward": None}, "read.ogbench"),
    ({"discount": np.ones(3)}, "read.dreamer"),
    ({"timeout": LAST, "done": LAST}, "rename it to 'truncated'"),
    ({"reward": np.array([NAN, 5, 6])}, "read.td_mpc2"),
    ({"action": np.array([NAN, 5, 6])}, "read.td_mpc2"),
]


def with_entries(entries):
    return {name: x for name, x in (STEPS | entries).items() if x is not None}


@pytest.mark.parametrize("form", [dict, as_tensordict, lambda x: [x], lambda x: [as_tensordict(x)]])
@pytest.mark.parametrize(("entries", "message"), AMBIGUOUS)
def test_the_error_names_the_readers_and_nothing_is_stored(entries, message, form):
    buffer = TrajectoryBuffer(10)
    with pytest.raises(ValueError, match=message):
        buffer.add_episodes(form(with_entries(entries)), next_keys=())
    assert not len(buffer)


@pytest.mark.parametrize("sign", [{"episode_index": [7] * 3}, {"next": {"done": LAST}}])
@pytest.mark.parametrize(("entries", "_"), AMBIGUOUS)
def test_beside_an_episode_index_and_in_torchrls_layout_they_are_plain_columns(entries, _, sign):
    data = with_entries(entries)
    found = trajectories(from_episodes(data | sign, next_keys=()))[0]
    name = next(iter(entries))
    stored = found.get(name, None) if name != "reward" else found["next", "reward"]
    assert np.array_equal(stored.flatten(), data[name], equal_nan=True)
    assert np.array_equal(found["action"], data["action"], equal_nan=True)


def test_so_they_are_where_keys_names_them():
    keys = Keys(is_init="is_first", done="is_last", terminated="is_terminal", mask="masks")
    flags = {"is_first": LAST[::-1].copy(), "is_last": LAST, "is_terminal": LAST, "masks": [1] * 3}
    found = trajectories(from_episodes([STEPS | flags], keys=keys))[0]
    assert found["action"].tolist() == [0, 10, 11]


@pytest.mark.parametrize(
    "entries",
    [
        {"masks": [1, 1, 1]},
        {"discount": [1, 1, 0.5], "terminated": LAST},
        {"reward": [NAN, NAN, 6]},
        {"reward": [NAN, 5, 6], "next_observation": np.arange(3.0) + 1},
        {"reward": [NAN, 5, 6], "observation": np.arange(4.0)},
    ],
)
def test_look_alikes_keep_every_step_and_entry(entries):
    (found,) = episodes(from_episodes([STEPS | entries], next_keys=()))
    assert found["action"].tolist() == [0, 10, 11]
    assert all(name in found for name in entries.keys() & {"masks", "discount"})


@pytest.mark.parametrize(
    "data",
    [
        STEPS | {"terminateds": LAST, "eps_id": [0, 0, 1]},
        {"state": np.ones((3, 2)), "action": np.ones((3, 2))},
        TensorDict(action=np.ones((2, 3)), batch_size=[2, 3]),
    ],
)
def test_flat_data_that_shows_no_ends_is_refused(data):
    with pytest.raises(ValueError, match=r"pass \[episode\]"):
        from_episodes(data, next_keys=())


def test_one_more_observation_shows_that_flat_data_is_one_episode():
    assert lengths(from_episodes(STEPS | {"observation": np.arange(4.0)}, next_keys=())) == [3]


@pytest.mark.parametrize("flags", [{}, {"done": LAST}])
def test_a_vault_is_not_one_step(flags):
    with pytest.raises(ValueError, match=r"\[1, T, ...\]"):
        from_episodes({name: x[None] for name, x in (STEPS | flags).items()}, next_keys=())


@pytest.mark.parametrize("action", [np.ones(3), 1, np.ones(11)])
def test_a_list_of_transitions_is_told_what_an_episode_is(action):
    step = {"obs": np.ones(11), "action": action, "reward": 1.0, "next_obs": np.zeros(11)}
    with pytest.raises(ValueError, match="An episode is a dict of arrays"):
        from_episodes([step] * 2)


@pytest.mark.parametrize("name", ["observation", "observations"])
@pytest.mark.parametrize("first", [0, 3])
def test_an_episode_that_keeps_no_step_is_left_out(name, first, backend_device):
    x, timeouts = np.arange(7.0), np.array([0, 0, 1, 1, 0, 0, 1])
    data = {"observations": x[first:], "actions": x[first:], "timeouts": timeouts[first:]}
    buffer = from_episodes(data, next_keys=[name], device=backend_device)
    assert trajectories(buffer)["observation"].flatten().tolist() == [0, 1, 4, 5][first * 2 // 3 :]


@pytest.mark.parametrize("shape", [(3,), (3, 3)])
def test_a_final_observation_is_no_next_observation_for_every_step(shape):
    episode = STEPS | {"observation": np.ones(shape), "next_observation": np.ones(shape)[0]}
    with pytest.raises(ValueError, match="append it to 'observation'"):
        from_episodes([episode])


def test_a_path_is_sent_to_its_reader():
    with pytest.raises(TypeError, match="Pass it to its reader"):
        from_episodes("hopper.hdf5")


def test_it_is_an_error_if_no_episode_keeps_a_step():
    with pytest.raises(ValueError, match="No episode keeps a step"):
        TrajectoryBuffer(9).add_episodes([{"obs": [1], "action": [1]}] * 2, next_keys=["obs"])


@pytest.mark.parametrize("order", [list, reversed])
def test_python_lists_are_stored_exactly(order):
    first = {"actions": [0, 1], "time": [1.7e9, 1.7e9 + 0.5]}
    given = list(order([first, {"actions": [0.5, 1], "time": [1000000.01, 1000000.02]}]))
    found = [
        {"actions": x["action"].tolist(), "time": x["time"].tolist()}
        for x in episodes(from_episodes(given))
    ]
    assert found == given


def test_a_later_list_keeps_its_digits_in_a_float64_column():
    buffer = TrajectoryBuffer(9)
    for time in (1.7e9, 1000000.01):
        buffer.add_episodes(iter([{"action": [1], "time": [time]}]))
    assert buffer["time"].tolist() == [[1.7e9, 1000000.01]]


def test_a_copy_of_a_subset_stores_no_window():
    buffer = from_episodes([STEPS] * 2, next_keys=(), offsets={"action": range(2)})
    copy = from_episodes(episodes(buffer.subset([1])), next_keys=())
    assert set(copy.sample(1).keys()) & {"action_window", "action_window_mask"} == set()
