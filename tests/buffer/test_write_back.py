"""``write_back`` stores a batch's entries at its own steps, and nowhere else."""

import pytest
import torch

from tests.scoring.modules import critic_on, trunk, with_states
from tests.world import MASK, World, assert_near, assert_same, uids
from torchrl_traj import (
    HistoryWindows,
    NStep,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    refresh,
    trajectories,
)


@pytest.mark.parametrize("limit", [None, 2])
def test_padding_and_overwritten_steps_are_skipped(limit, device):
    world, sampler = World(2), TrajectorySliceSampler(3, burn_in=1, pad=True)
    buffer = TrajectoryBuffer(20, sampler=sampler, device=device, max_rollouts=limit)
    buffer.extend(world.rollout(4)), buffer.extend(world.rollout(4))
    batch = buffer.sample(18).cpu()
    batch["latent"] = torch.where(batch[MASK].unsqueeze(-1), batch["observation"] * 2, -1).expand(
        -1, -1, 3
    )
    batch["counts", "visits"] = torch.ones(batch.shape, dtype=torch.long)
    buffer.extend(world.rollout(5))
    buffer.write_back(batch, "latent", "counts")
    buffer.extend(world.rollout(1))
    for held in (trajectories(buffer).cpu(), trajectories(buffer.copy()).cpu()):
        written = torch.isin(held["action"], batch["action"][batch[MASK]])
        assert written.any() == (limit is None) and torch.equal(
            held["counts", "visits"], written.long()
        )
        assert_near(held["latent"][..., 2], (held["action"] * 2.0).where(written, torch.nan))
    for reader in (buffer, buffer.copy(), buffer + buffer):
        assert len(reader.loader(reuse="none")) == 1  # A step without a latent is not unscored.


def test_a_batch_from_before_empty_lands_nowhere():
    world, buffer = World(1), TrajectoryBuffer(8)
    buffer.extend(world.rollout(4))
    batch = buffer.sample(8)
    buffer.empty()
    buffer.extend(data := world.rollout(4))
    buffer.write_back(batch, "observation")
    assert uids(trajectories(buffer)) == uids(data)


def test_the_last_occurrence_counts_in_every_entry():
    buffer = TrajectoryBuffer(8)
    buffer.extend(World(1).rollout(1))
    batch = buffer.sample(50).update({"a": torch.arange(50), "b": -torch.arange(50)})
    buffer.write_back(batch, "a", "b")
    assert (buffer["a"].item(), buffer["b"].item()) == (49, -49)


def test_slices_that_were_scored_again_go_back():
    critic, sampler = critic_on(trunk("gru")), TrajectorySliceSampler(4, burn_in=2, pad=True)
    buffer = TrajectoryBuffer(60, sampler=sampler)
    buffer.extend(with_states(World(2, is_init=True).rollout(30), "gru"))
    batch = refresh(buffer.sample(4), critic=critic, sequences=True)
    keys = "state_h", ("next", "state_h"), "state_value"
    buffer.write_back(batch, *keys)
    real = batch[batch[MASK]]
    assert_same(buffer.storage[:][real["index"].unbind(-1)].select(*keys), real.select(*keys))


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (("next", "done"), ValueError, "is a flag"),
        (MASK, ValueError, "is a flag"),
        ("observation_history", ValueError, "rebuilt"),
        ("observation", ValueError, "rebuilt"),
        (("next", "reward"), ValueError, "endpoint"),
        ("index", ValueError, "describes the draw"),
        ("absent", KeyError, "no tensor"),
        ("action", ValueError, "cannot hold it"),
    ],
)
def test_what_is_refused_changes_nothing(key, error, message):
    options = {"history": HistoryWindows({"observation": 2}), "store_once": ["observation"]}
    buffer = TrajectoryBuffer(20, n_step=NStep(2, 0.5), **options)
    buffer.extend(World(2).rollout(5))
    batch, before = buffer.sample(4), trajectories(buffer)
    batch["latent"], batch["action"] = torch.ones(4), batch["action"] + 0.5
    with pytest.raises(error, match=message):
        buffer.write_back(batch, "latent", key)
    assert_same(trajectories(buffer), before)


def test_an_n_step_sum_is_refused_even_without_its_step_count():
    buffer = TrajectoryBuffer(8, n_step=NStep(3, 1.0))
    buffer.extend(World(1).rollout(4))
    with pytest.raises(ValueError, match="endpoint"):
        buffer.write_back(buffer.sample(4).exclude("steps_to_next_obs"), ("next", "reward"))
