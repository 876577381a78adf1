"""``loader(slice_len=...)``, and TorchRL's transforms along slices."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.envs.transforms import ActionChunkTransform, BurnInTransform
from torchrl.modules import set_recurrent_mode

from tests import reference
from tests.kernels.test_back_ends import drawn
from tests.scoring.modules import critic_on, trunk, with_states
from tests.world import MASK, World, assert_near, make_buffer, seeded, uids, worlds
from torchrl_traj import NStep, TrajectoryBuffer, TrajectorySliceSampler, refresh


def pieces(lanes, length, burn_in, cross, since=0):
    for lane in lanes:
        for chain in reference.chains(lane, cross):
            chain = [t for t in chain if t >= since]
            for times in (chain[at : at + length] for at in range(0, len(chain), length)):
                lead = range(
                    max(reference.first_of_segment(lane, times[0]), times[0] - burn_in), times[0]
                )
                yield tuple(lane[t].uid for t in lead), tuple(lane[t].uid for t in times)


def score(uid):
    return (uid * 37) % 11 - 5.0


def test_epochs_match_a_loop(device):
    @given(worlds(), st.integers(1, 4), st.integers(0, 2), st.booleans())
    def check(world, length, burn_in, cross):
        buffer = TrajectoryBuffer(
            12 * len(world.lanes), device=device, n_step=NStep(3, 1.0, "drop")
        )
        for _ in range(3):
            data = world.rollout(5)
            buffer.extend(data.set("advantage", score(data["observation"])))
        lanes, count = world.held(12), buffer.sizes[-1]
        every = list(pieces(lanes, length, burn_in, cross))
        options = {"slice_len": length, "burn_in": burn_in, "cross_episodes": cross}
        for reuse in ("none", "topk", "random") if count else ():
            loader = buffer.loader(2 * length, reuse=reuse, drop_last=False, **options)
            expected, batches = len(loader), [batch.cpu() for batch in loader]
            assert len(batches) == expected and batches[0].names == [None, "time"]
            assert {batch.shape for batch in batches[:-1]} <= {(2, burn_in + length)}
            served = drawn(torch.cat(batches))
            if reuse == "none":
                assert sorted(served) == sorted(pieces(lanes, length, burn_in, cross, since=7))
                continue
            sizes = [len(own) for _, own in served]
            assert len(set(served)) == len(served) and set(served) <= set(every)
            assert sum(sizes) - max(sizes) < count <= sum(sizes)
            means = {x: sum(abs(score(uid)) for uid in x[1]) / len(x[1]) for x in every}
            rest = [means[x] for x in every if x not in served]
            assert reuse == "random" or min(means[x] for x in served) >= max(rest, default=0)

    check()


def test_random_epochs_differ_and_follow_the_generator():
    def epochs():
        world, buffer = World(2), TrajectoryBuffer(200, generator=seeded())
        for _ in range(4):
            buffer.extend(world.rollout(20))
        loader = buffer.loader(8, reuse="random", slice_len=4)
        return [[(len(loader), uids(batch)) for batch in loader] for _ in range(2)]

    first, second = epochs()
    assert first != second and [first, second] == epochs()
    assert {length for length, _ in first} == {len(first)}


def test_a_write_in_mid_epoch_neither_lengthens_a_piece_nor_takes_its_place():
    world, buffer = World(1, ending=0), TrajectoryBuffer(10)
    buffer.extend(data := world.rollout(10))
    batches = iter(buffer.loader(4, reuse="none", slice_len=4))
    served = drawn(next(batches))
    buffer.extend(world.rollout(3))
    served += [piece for batch in batches for piece in drawn(batch)]
    old = uids(data)[0]
    assert {own for _, own in served} - {tuple(old[:4])} == {tuple(old[4:8]), tuple(old[8:])}


def test_bad_arguments():
    buffer = TrajectoryBuffer(10)
    with pytest.raises(ValueError, match="multiple of slice_len"):
        buffer.loader(6, slice_len=4)
    with pytest.raises(ValueError, match="slice_len too"):
        buffer.loader(6, burn_in=2)


def test_burn_in_transform_leaves_each_slice_its_right_state():
    body, sampler = trunk("gru"), TrajectorySliceSampler(3, burn_in=2, pad=True)
    data = with_states(World(2, is_init=True).rollout(40), "gru", torch.zeros)
    ours, stock = [make_buffer(home, 80, sampler=sampler) for home in ("ours", "tensordict")]
    for buffer in (ours, stock):
        buffer.extend(data.clone())
        refresh(buffer, critic=critic_on(body))
        buffer.append_transform(BurnInTransform([body], 2))
    with set_recurrent_mode(True):
        first = ours.sample(600)[:, 0]
    assert first["episode_start"].any()
    assert_near(first["state_h"], ours.storage[:]["state_h"][first["index"].unbind(-1)])
    with pytest.raises(ValueError, match="TrajectoryBuffer"):
        stock.sample(6)


def test_action_chunks_mark_padding():
    data = World(2, ending=0.1).rollout(30)
    data["action"] = data["observation"]
    options = {"sampler": TrajectorySliceSampler(4, pad=True), "transform": ActionChunkTransform(3)}
    ours = make_buffer("ours", 60, **options)
    stock = make_buffer(
        "plain",
        60,
        sampler=TrajectorySliceSampler(4, pad=True),
        transform=ActionChunkTransform(3),
    )
    ours.extend(data), stock.extend(data)
    slices = ours.sample(400)
    real = torch.nn.functional.pad(slices[MASK], (0, 2)).unfold(1, 3, 1)
    assert torch.equal(slices[options["transform"].pad_key].view(real.shape), ~real)
    with pytest.raises(ValueError, match="TrajectoryBuffer"):
        stock.sample(4)
