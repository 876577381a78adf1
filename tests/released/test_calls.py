"""Calls that worked in a release, and that no other test makes."""

import pytest
import torch
from torchrl.data import FlatStorageCheckpointer, ReplayBufferEnsemble, TensorStorageCheckpointer

from tests.world import World, assert_same, make_buffer, uids
from torchrl_traj import Keys, TrajectoryBuffer, TrajectorySliceSampler, episodes, trajectories


def filled(**options):
    buffer = TrajectoryBuffer(12, **options)
    buffer.extend(World(2).rollout(5))
    return buffer


@pytest.mark.parametrize("kind", [TensorStorageCheckpointer, FlatStorageCheckpointer])
def test_a_checkpointer_is_accepted(kind, tmp_path):
    saved, loaded = filled(checkpointer=kind()), TrajectoryBuffer(12, checkpointer=kind())
    saved.dumps(tmp_path), loaded.loads(tmp_path)
    assert_same(trajectories(loaded), trajectories(saved))


def test_an_ensemble_of_flat_buffers_gives_slices():
    members = [make_buffer("plain", 9, ndim=1, sampler=TrajectorySliceSampler(3)) for _ in range(2)]
    for member in members:
        member.extend(World(1, ending=0).rollout(9)[0].rename(None))
    batch = ReplayBufferEnsemble(*members, sample_from_all=True).sample(12)
    assert batch.shape == (2, 2, 3) and (batch["action"].diff() == 1).all()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["env_index", "episode_start", "index_serial"])
@pytest.mark.parametrize("ours", [None, "ours"])
def test_keys_free_a_name_for_a_column_of_ones_own(name, ours):
    data = World(1, ending=0, is_init=True).rollout(6)
    buffer = TrajectoryBuffer(6, sampler=TrajectorySliceSampler(3), keys=Keys(**{name: ours}))
    buffer.extend(data.set(name, data["action"] * 7))
    batch = buffer.sample(6)
    assert torch.equal(batch[name], batch["action"] * 7) and len(list(episodes(buffer))) == 1
    assert ("ours" in batch) == (ours is not None and name != "env_index")


@pytest.mark.parametrize("name", ["episode_start", "index_serial"])
def test_replacing_a_users_column_is_refused(name):
    data, buffer = (
        World(1, ending=0).rollout(6),
        TrajectoryBuffer(6, sampler=TrajectorySliceSampler(3)),
    )
    with pytest.raises(ValueError, match=rf"Keys\({name}=None\)"):
        buffer.extend(data.set(name, data["action"]))
        buffer.sample(3)


def test_the_manuals_ways_to_read_a_batch_again_and_to_join_a_stock_one():
    buffer, stock = filled(), make_buffer("tensordict", 12)
    stock.extend(World(2).rollout(5))
    batch = buffer.sample(4)
    row, lane = batch["index"].unbind(-1)
    assert uids(buffer[lane, row]) == uids(batch)
    assert len(torch.cat([batch.exclude("index_serial"), stock.sample(4)])) == 8
