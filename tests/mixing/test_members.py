"""Members that differ: in share, names, samplers, and in whether they can change."""

import pickle

import pytest
import torch
from torchrl.data import (
    ImmutableDatasetWriter,
    LazyTensorStorage,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
    TensorStorage,
)

from tests.world import World, seeded
from torchrl_traj import MixedBuffer, NStep, StepSampler, TrajectoryBuffer


def ours(steps=10, **options):
    buffer, world = TrajectoryBuffer(steps, **options), World(1)
    for _ in range(2):
        buffer.extend(world.rollout(steps - 1 if len(buffer) else steps))
    return buffer


def stock(steps=10, **options):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps), **options)
    buffer.extend(World(1).rollout(steps)[0].rename(None))
    return buffer


def mixed(*members, shares=None):
    names = "abc"[: len(members)]
    shares = shares or [1 / len(members)] * len(members)
    return MixedBuffer(dict(zip(names, members)), dict(zip(names, shares)), generator=seeded())


def counts(mix, draws, size):
    return sum(mix.sample(size)["source"].bincount(minlength=3) for _ in range(draws)).tolist()


def test_small_shares_are_drawn_in_the_long_run():
    assert counts(mixed(ours(), ours(), ours(), shares=(0.98, 0.01, 0.01)), 200, 32) == [
        6272,
        64,
        64,
    ]


def test_shares_that_divide_a_batch_stay_exact(backend_device):
    mix = mixed(*[ours(device=backend_device) for _ in range(3)], shares=(0.5, 0.3, 0.2))
    counts(mix, 1, 3)
    assert [counts(mix, 1, 10) for _ in range(2)] == [[5, 3, 2]] * 2


def test_remainders_are_saved(tmp_path):
    mix, twin = [mixed(ours(), ours(), ours(), shares=(0.8, 0.1, 0.1)) for _ in range(2)]
    counts(mix, 1, 4)
    mix.dumps(tmp_path)
    twin.loads(tmp_path)
    copy = pickle.loads(pickle.dumps(mix))
    assert counts(twin, 1, 4) == counts(copy, 1, 4) == counts(mix, 1, 4) == [3, 0, 1]


def test_members_must_share_an_observation():
    def holding(**entries):
        episode = {"action": [0, 1], "reward": [0, 1], "timestamp": [0, 0.1]} | entries
        return TrajectoryBuffer.from_episodes([episode], offsets={"action": [0, 1]})

    with pytest.raises(ValueError, match="'a' has 'qpos'; 'b' has 'state'"):
        mixed(holding(qpos=[1.0, 2]), holding(state=[1.0, 2])).sample(2)
    parts = {"observation": [1.0, 2, 3], "desired_goal": [4.0, 4, 4]}
    with pytest.raises(ValueError, match="Minari"):
        mixed(holding(observations=parts), holding(**parts)).sample(2)


def test_slices_that_lie_end_to_end_are_refused():
    with pytest.raises(ValueError, match="TrajectorySliceSampler"):
        mixed(ours(), stock(sampler=SliceSampler(slice_len=2)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: stock(sampler=SamplerWithoutReplacement()),
        lambda: ours(sampler=StepSampler(replacement=False)),
    ],
)
def test_an_epoch_s_end_leaves_the_shares_whole(make):
    mix = mixed(make(), ours())
    assert [counts(mix, 1, 16) for _ in range(4)] == [[8, 8, 0]] * 4


def test_write_back_skips_a_stock_member_s_overwritten_steps():
    mix = mixed(member := stock(4), ours())
    batch = mix.sample(200)
    member.extend(World(1, seed=1).rollout(3)[0].rename(None))
    mix.write_back(batch.set("latent", torch.ones(200)), "latent")
    assert member.storage[:]["latent"].isnan().tolist() == [True, True, True, False]


@pytest.mark.parametrize("kind", ["subset", "opened"])
def test_a_member_that_cannot_change_is_left_out(kind, tmp_path):
    (parent := ours()).dumps(tmp_path / "parent")
    fixed = parent.subset([0]) if kind == "subset" else TrajectoryBuffer.open(tmp_path / "parent")
    mix = mixed(fixed, online := ours())
    mix.write_back(mix.sample(200).set("latent", torch.ones(200)), "latent")
    assert online["latent"].sum() == 10 and "latent" not in parent.sample(1)
    mix.dumps(tmp_path / "mix")
    for load in (
        lambda x: x.loads(tmp_path / "mix"),
        lambda x: x.load_state_dict(mix.state_dict()),
    ):
        load(mixed(fixed, fresh := TrajectoryBuffer(10)))
        assert fresh["latent"].sum() == 10
    with pytest.raises(ValueError, match="lacks the member 'a'"):
        mixed(ours(), ours()).loads(tmp_path / "mix")


def test_members_must_discount_alike():
    with pytest.raises(ValueError, match="different gammas"):
        mixed(ours(n_step=NStep(3, 0.9)), ours(n_step=NStep(3, 0.99)))
    mix = mixed(ours(n_step=NStep(3, 0.9)), ours(n_step=NStep(2, 0.9)))
    mix.buffers["b"].n_step.gamma = 0.5
    with pytest.raises(ValueError, match="different gammas"):
        mix.sample(2)


def test_members_must_have_their_windows_at_the_same_offsets():
    with pytest.raises(ValueError, match="same offsets"):
        mixed(ours(offsets={"action": [0, 1]}), ours(offsets={"action": [-1, 0]}))


@pytest.mark.parametrize("writer", [ImmutableDatasetWriter, TensorDictRoundRobinWriter])
def test_a_dataset_of_torchrl_s_as_a_member(writer):
    data = World(1).rollout(10)[0].rename(None)
    dataset = TensorDictReplayBuffer(storage=TensorStorage(data), writer=writer())
    assert counts(mixed(dataset, ours()), 1, 8) == [4, 4, 0]
