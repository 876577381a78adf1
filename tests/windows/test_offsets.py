import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tests.datasets import lerobot
from tests.kernels.test_back_ends import HISTORY, examples, filled
from tests.world import MASK, World, locate, uids, worlds
from torchrl_traj import NStep, TrajectoryBuffer, TrajectorySliceSampler, trajectories

SETUPS = {
    "plain": lambda: {},
    "n_step": lambda: {"n_step": NStep(2, 0.5), "history": HISTORY},
    "once": lambda: {"store_once": ["observation"]},
    "slices": lambda: {"sampler": TrajectorySliceSampler(3, burn_in=1, pad=True)},
}


def check(batch, lanes, offsets):
    places = locate(lanes)
    for step in batch.cpu().reshape(-1).unbind(0):
        lane, t = places[uids(step)]
        is_padding = "burn_in_mask" in step and not step["burn_in_mask"] | step[MASK]
        is_padding = is_padding or not lane[t].mask
        first, last = reference.first_of_segment(lane, t), reference.endpoint(lane, t, len(lane))
        held = [lane[min(max(t + k, first), last)] for k in offsets]
        for name, field in (("action", "uid"), ("observation", "next_uid")):
            mask = [first <= t + k <= last and not is_padding for k in offsets]
            assert step[f"{name}_window_mask"].tolist() == mask
            window = step[f"{name}_window"].flatten().tolist()
            assert is_padding or window == [getattr(x, field) for x in held]


def test_windows_match_a_loop_on_a_wrapped_ring(backend_device):
    @examples(50)
    @given(
        worlds(),
        st.sampled_from(list(SETUPS)),
        st.lists(st.integers(-9, 9), min_size=1, max_size=4),
    )
    def run(world, setup, steps):
        offsets = {"action": steps, ("next", "observation"): steps}
        buffer, lanes = filled(world, 8, backend_device, offsets=offsets, **SETUPS[setup]())
        check(trajectories(buffer), lanes, steps)
        if buffer.can_sample(6):
            check(buffer.sample(6), lanes, steps)

    run()


@pytest.mark.parametrize("lanes", [1, 3])
def test_windows_equal_those_that_lerobot_read(backend_device, lanes):
    buffer = TrajectoryBuffer.from_episodes(
        lerobot.columns(),
        next_keys=(),
        offsets=lerobot.ANSWERS["offsets"],
        num_envs=lanes,
        device=backend_device,
    )
    batch = buffer.dataset().__getitems__(range(47)).cpu()
    batch = batch[batch["dataset_index"].argsort()]
    for name in lerobot.ANSWERS["offsets"]:
        episode, t = batch[f"{name}_window"].abs().unbind(-1)
        assert t.tolist() == lerobot.ANSWERS[name]["t"]
        assert (~batch[f"{name}_window_mask"]).tolist() == lerobot.ANSWERS[name]["is_pad"]
        assert (episode == batch["episode_index"].unsqueeze(1)).all()


def test_copies_and_subsets_keep_the_offsets():
    episodes = [{"x": [1, 2, 3]}, {"x": [7, 8]}]
    buffer = TrajectoryBuffer.from_episodes(episodes, offsets={"x": torch.tensor([-1, 1])})
    for twin in (buffer, copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        assert twin.offsets == {"x": (-1, 1)}
        assert trajectories(twin.subset([1]))["x_window"][0, 3:].tolist() == [[7, 8], [7, 8]]


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 2], "must map keys"),
        ({"action": 16}, r"such as range\(16\)"),
        ({"action": []}, "from 1 to"),
        ({"action": range(10**12)}, "from 1 to"),
        ({"action": [-0.1, 0.0]}, r"round\(t \* fps\)"),
        ({"action": [2**40]}, "at most"),
        ({"observation": [0], ("next", "observation"): [0]}, "observation_window"),
        ({"absent": [0]}, "absent"),
    ],
)
def test_bad_offsets(offsets, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        TrajectoryBuffer(9, offsets=offsets).extend(World(1).rollout(2))
