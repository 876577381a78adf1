import pytest
import torch

from tests.world import World, identity_critic, seeded, uids
from torchrl_traj import GAETransform, TrajectoryBuffer, refresh, trajectories


def scored(buffer):
    return refresh(buffer, critic=identity_critic(), transform=GAETransform(0.5, 1.0))


def filled(device="cpu", **options):
    world, buffer = World(2, ending=0.1), TrajectoryBuffer(30, device=device, **options)
    for steps in (7, 6, 4, 3):
        buffer.extend(world.rollout(steps))
    return world, scored(buffer)


def epoch(loader):
    return [uid for batch in loader for uid in uids(batch)]


def test_topk_serves_the_greatest_advantages(device):
    _, buffer = filled(device)
    ranked = trajectories(buffer)["advantage"].abs().flatten().sort().values
    loader = buffer.loader(2, num_rollouts=2, reuse="topk")
    served = torch.cat(list(loader))["advantage"].abs().flatten()
    assert len(loader) == 7
    assert served.sort().values.tolist() == ranked[-14:].tolist()


def test_none_serves_the_newest_rollouts_in_a_new_order_each_epoch(device):
    world, buffer = filled(device, generator=seeded())
    loader = buffer.loader(4, num_rollouts=2, reuse="none", drop_last=False)
    first, second = epoch(loader), epoch(loader)
    assert sorted(first) == sorted(second) == sorted(s.uid for x in world.held(7) for s in x)
    assert first != second
    assert [len(batch) for batch in loader] == [4, 4, 4, 2]


def test_random_draws_anew_from_the_whole_buffer(device):
    world, buffer = filled(device)
    epochs = [epoch(buffer.loader(reuse="random")) for _ in range(60)]
    assert {len(set(served)) for served in epochs} == {6}
    assert set().union(*epochs) == {step.uid for lane in world.held(15) for step in lane}


def test_the_index_points_at_the_served_steps():
    _, buffer = filled()
    (batch,) = buffer.loader()
    row, lane = batch["index"].unbind(-1)
    assert uids(buffer[lane, row]) == uids(batch)


def test_unscored_steps_raise_or_are_skipped():
    world, buffer = filled()
    loader = buffer.loader(2)
    buffer.extend(world.rollout(2))
    with pytest.raises(RuntimeError, match="4 steps are unscored.*refresh"):
        epoch(loader)
    assert (
        not torch.cat(list(buffer.loader(2, reuse="topk", unscored="skip")))["advantage"]
        .isnan()
        .any()
    )
    scored(buffer)
    assert len(epoch(loader)) == 4


def test_bringing_the_advantage_does_not_score_the_other_columns():
    world, buffer = filled()
    buffer.extend(world.rollout(2).set("advantage", torch.ones(2, 2, 1)))
    for subject in (buffer, buffer.copy()):
        with pytest.raises(RuntimeError, match="4 steps are unscored"):
            epoch(subject.loader())
    refresh(buffer, critic=identity_critic())
    assert len(epoch(buffer.loader())) == len(epoch(buffer.copy().loader())) == 4


def test_steps_displaced_in_mid_epoch_are_left_out():
    world, buffer = filled()
    batches = iter(buffer.loader(2, num_rollouts=9, reuse="random"))
    first = set(uids(next(batches)))
    survivors = {step.uid for lane in world.held(5) for step in lane}
    buffer.extend(world.rollout(10))
    assert set(epoch(batches)) == survivors - first


def test_bad_requests():
    _, buffer = filled()
    with pytest.raises(ValueError, match="batch_size=7 leaves the epoch empty"):
        buffer.loader(7)
    with pytest.raises(ValueError, match="reuse must be one of"):
        buffer.loader(reuse="best")
    with pytest.raises(RuntimeError, match="empty"):
        epoch(TrajectoryBuffer(9).loader())
    raw = TrajectoryBuffer(9)
    raw.extend(World(1).rollout(3))
    with pytest.raises(KeyError, match="'advantage'.*refresh"):
        epoch(raw.loader(reuse="topk"))


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pinning_and_no_host_sync_after_selection():
    assert next(iter(filled(pin_memory=True)[1].loader()))["action"].is_pinned()
    loader = filled("cuda")[1].loader(2)
    assert len(loader) == 3
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(loader)) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")
