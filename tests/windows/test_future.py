import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from tests import reference
from tests.kernels.test_back_ends import HISTORY, examples, filled
from tests.world import MASK, World, assert_same, locate, uids, worlds
from torchrl_traj import (
    FutureWindows,
    NStep,
    PrioritizedStepSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    trajectories,
)

FUTURE = FutureWindows({"action": 4, ("next", "observation"): 2})


def check(batch, lanes):
    places, batch = locate(lanes), batch.cpu().reshape(-1)
    for step in batch.unbind(0):
        lane, t = places[uids(step)]
        padding = not lane[t].mask or (
            "burn_in_mask" in step and not step["burn_in_mask"] | step[MASK]
        )
        for name, field, n in (("action", "uid", 4), ("observation", "next_uid", 2)):
            real = [getattr(x, field) for x in lane[t : reference.endpoint(lane, t, n) + 1]]
            assert step[f"{name}_future_mask"].tolist() == [
                k < len(real) and not padding for k in range(n)
            ]
            assert (
                padding or step[f"{name}_future"].flatten().tolist() == (real + real[-1:] * n)[:n]
            )


SETUPS = {
    "n_step": lambda: {"n_step": NStep(2, 0.5, "drop"), "history": HISTORY},
    "once": lambda: {"store_once": ["observation"], "sampler": PrioritizedStepSampler()},
    "slices": lambda: {"sampler": TrajectorySliceSampler(3, burn_in=1, pad=True)},
}


def test_windows_match_a_loop(backend_device):
    @examples(30)
    @given(worlds(), st.sampled_from(list(SETUPS)))
    def run(world, setup):
        buffer, lanes = filled(world, 8, backend_device, future=FUTURE, **SETUPS[setup]())
        check(trajectories(buffer), lanes)
        if buffer.can_sample(6):
            check(batch := buffer.sample(6), lanes)
            places = locate(lanes)
            for step in batch.cpu().unbind(0) if setup == "n_step" else ():
                assert step["next", "reward"] == reference.n_step(*places[uids(step)], 2, 0.5)[0]

    run()


def test_build_equals_the_buffer_which_stores_no_window(device):
    world, buffer = World(2, padding=0.1), TrajectoryBuffer(20, future=FUTURE, device=device)
    data = world.rollout(10).to(device)
    check(built := FUTURE.build(data), world.lanes)
    buffer.extend(built)
    assert "action_future" not in data and "action_future" not in buffer.storage[:]
    assert_same(trajectories(pickle.loads(pickle.dumps(buffer))), built)
    assert_same(FUTURE.build(data, (1, slice(2, 5))), built[1, 2:5])
    with pytest.raises(ValueError, match="rebuilt"):
        buffer.write_back(buffer.sample(2), "action_future")


def test_groups_and_agents():
    data = World(1, ending=0).rollout(3)
    moves = torch.arange(6).view(1, 3, 2)
    data["agents"] = TensorDict(action={"move": moves}, batch_size=[1, 3, 2])
    agents = FutureWindows({("agents", "action"): 2}).build(data)["agents"]
    assert agents["action_future", "move"][0].tolist() == [
        [[0, 2], [1, 3]],
        [[2, 4], [3, 5]],
        [[4, 4], [5, 5]],
    ]
    assert agents["action_future_mask"][0, 2].tolist() == [[True, False]] * 2


def test_bad_streams():
    with pytest.raises(ValueError, match="at least 1"):
        FutureWindows({"action": 0})
    with pytest.raises(ValueError, match="observation_future"):
        FutureWindows({"observation": 2, ("next", "observation"): 2})
    buffer = TrajectoryBuffer(9, future=FutureWindows({"absent": 2}))
    with pytest.raises(KeyError, match="absent"):
        buffer.extend(World(1).rollout(2))
    assert not len(buffer)
