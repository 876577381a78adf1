"""``loader(whole_episodes=True)``, and steps that ``Keys(skip=...)`` marks as context."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, RandomSampler, SliceSampler, TensorDictReplayBuffer

from tests.world import assert_near, assert_same, identity_critic, seeded
from torchrl_traj import (
    GAE,
    GAETransform,
    Keys,
    MixedBuffer,
    PrioritizedStepSampler,
    ReturnsTransform,
    RhoTransform,
    StandardizeTransform,
    StepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    VTraceTransform,
    describe,
    refresh,
    trajectories,
)

SKIP, MASK = Keys(skip="is_prompt"), ("collector", "mask")


def episode(number, length, advantage=0.0, skipped=(), terminated=True):
    """Step t has the observation 100 * number + t."""
    t = torch.arange(length)
    x, done = (100.0 * number + t).unsqueeze(1), (t == length - 1).unsqueeze(1)
    after = {"observation": x + 1, "reward": x.sin(), "done": done, "terminated": done & terminated}
    skip = torch.isin(t, torch.tensor(skipped, dtype=torch.int64))
    entries = {"observation": x, "is_prompt": skip, "advantage": torch.full_like(x, advantage)}
    return TensorDict(entries | {"next": after}, [length])


def numbers(batches):
    return sorted(int(x) // 100 for batch in batches for x in batch["observation"][:, 0])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(9, 30), st.integers(1, 3))
def test_each_episode_comes_once_and_whole(lengths, batch_size, lanes):
    buffer = TrajectoryBuffer.from_episodes(
        [episode(*x) for x in enumerate(lengths)], num_envs=lanes
    )
    loader = buffer.loader(batch_size, whole_episodes=True)
    batches = list(loader)
    assert len(batches) == len(loader) and numbers(batches) == list(range(len(lengths)))
    for batch in batches:
        assert batch.numel() <= batch_size and batch[MASK][:, -1].any()
        for row in batch:
            number = int(row["observation"][0]) // 100
            expected = episode(number, lengths[number])
            assert_same(row[row[MASK]].select(*expected.keys(True, True)), expected)


def test_it_is_laid_out_as_a_padded_slice(backend_device):
    buffer = TrajectoryBuffer.from_episodes([episode(0, 4), episode(1, 2)], device=backend_device)
    (whole,), (slices,) = buffer.loader(whole_episodes=True), buffer.loader(slice_len=4)
    assert_same(whole, slices[slices["observation"][:, 0, 0].argsort()])
    assert whole.names == slices.names


def test_a_wrapped_ring_serves_neither_of_its_partial_episodes(backend_device, tmp_path):
    buffer = TrajectoryBuffer(12, device=backend_device, generator=seeded())
    steps = torch.cat([episode(*x) for x in enumerate([5, 3, 4, 2, 3])])
    for part in steps[:-1].split(4):
        buffer.extend(part.unsqueeze(0))
    assert numbers(buffer.loader(4, whole_episodes=True, num_rollouts=3)) == [1, 2, 3]
    assert numbers(buffer.loader(4, whole_episodes=True, num_rollouts=2)) == [2, 3]
    buffer.dumps(tmp_path)
    loaded = TrajectoryBuffer(12, device=backend_device, generator=seeded(1))
    loaded.loads(tmp_path)
    loaders = [x.loader(4, whole_episodes=True, num_rollouts=3) for x in (buffer, loaded)]
    for unbroken, resumed in zip(loaders[0], pickle.loads(pickle.dumps(loaders[1])), strict=True):
        assert_same(unbroken, resumed)


def test_batches_come_in_random_order_and_minibatches_divide_the_episodes():
    buffer = TrajectoryBuffer.from_episodes([episode(n, n + 1) for n in range(7)])
    loader = buffer.loader(num_minibatches=3, whole_episodes=True)
    orders = {tuple(tuple(batch.shape) for batch in loader) for _ in range(80)}
    assert len(orders) == 6 and sorted(min(orders)) == [(2, 2), (2, 4), (3, 7)]


def test_an_episode_that_a_write_displaces_is_left_out():
    buffer = TrajectoryBuffer(9)
    buffer.add_episodes([episode(n, 3) for n in range(3)])
    batches = iter(buffer.loader(3, whole_episodes=True))
    (first,) = numbers([next(batches)])
    buffer.add_episodes([episode(3, 1)])
    assert numbers(batches) == sorted({1, 2} - {first})


def test_reuse_ranks_by_the_steps_that_are_not_skipped(backend_device):
    buffer = TrajectoryBuffer(30, keys=SKIP, device=backend_device)
    long_prompt = episode(0, 6, advantage=-3, skipped=range(5))
    long_prompt["advantage"][:5] = 0
    buffer.add_episodes([long_prompt, episode(1, 6, advantage=2)])
    buffer.add_episodes([episode(2, 6, advantage=1)])
    assert numbers(buffer.loader(whole_episodes=True, reuse="topk")) == [0]
    assert numbers(buffer.loader(slice_len=6, reuse="topk")) == [0]
    loader = buffer.loader(6, whole_episodes=True, reuse="random")
    assert {number for _ in range(25) for number in numbers(loader)} == {0, 1, 2}


def test_unscored_episodes():
    buffer = TrajectoryBuffer(30)
    buffer.add_episodes([episode(0, 3).exclude("advantage")])
    refresh(buffer, critic=identity_critic(), transform=GAETransform(1, 1))
    buffer.add_episodes([episode(1, 3).exclude("advantage")])
    with pytest.raises(RuntimeError, match="3 steps are unscored"):
        list(buffer.loader(whole_episodes=True))
    assert numbers(buffer.loader(whole_episodes=True, num_rollouts=2, unscored="skip")) == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 3}, "An episode has 4 steps"),
        ({"num_minibatches": 2}, "the epoch has 1 episodes"),
        ({"slice_len": 2}, "Leave out slice_len"),
        ({"out": episode(0, 4)}, "Leave out"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        list(TrajectoryBuffer.from_episodes([episode(0, 4)]).loader(whole_episodes=True, **options))


def with_prompts(device="cpu", **options):
    """A ring that has wrapped, with a prompt, a tool's output, and a skipped last step."""
    buffer = TrajectoryBuffer(12, keys=SKIP, device=device, **options)
    buffer.add_episodes([episode(9, 5)])
    buffer.add_episodes([episode(0, 7, 1, [0, 1, 3, 4]), episode(1, 5, 2, [0, 4], False)])
    return buffer


ACTED = [2, 5, 6, 101, 102, 103]


def test_epochs_of_single_steps_leave_skipped_ones_out(backend_device):
    samplers = StepSampler(replacement=False), TopKAdvantageSampler(fraction=1.0)
    batches = [with_prompts(backend_device, sampler=x).sample(12) for x in samplers]
    buffer = with_prompts(backend_device)
    batches += [next(iter(buffer.loader(reuse=reuse))) for reuse in ("none", "topk", "random")]
    for batch in (*batches, buffer.dataset()[range(len(buffer.dataset()))]):
        assert sorted(batch["observation"].flatten().tolist()) == ACTED and batch[MASK].all()
    assert "6 of the unmasked are skipped" in describe(buffer)


@pytest.mark.parametrize("sampler", [StepSampler, PrioritizedStepSampler, RandomSampler])
def test_any_other_draw_gives_them_masked(sampler, backend_device):
    buffer = with_prompts(backend_device, sampler=sampler())
    plain = TrajectoryBuffer.from_episodes(
        [episode(5, 3).exclude("is_prompt")], device=backend_device
    )
    mix = MixedBuffer({"a": buffer, "b": plain}, {"a": 0.5, "b": 0.5})
    out = buffer.sample(64).select("is_prompt", MASK, "priority_weight", strict=False)
    for batch in (buffer.sample(64), mix.sample(64), buffer.sample(out=out)):
        assert torch.equal(batch[MASK], ~batch["is_prompt"]) and batch["is_prompt"].any()


def test_a_skipped_step_loses_its_priority():
    buffer = with_prompts(sampler=PrioritizedStepSampler(alpha=1.0))
    buffer.update_tensordict_priority(buffer.sample(512).set("td_error", torch.ones(512)))
    assert buffer.sample(512)[MASK].all()


def test_slices_of_a_stock_buffer_and_of_a_stock_sampler():
    sampler = TrajectorySliceSampler(4, pad=True, keys=SKIP)
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(7), sampler=sampler)
    stock.extend(episode(0, 7, skipped=[0, 3]))
    ours = with_prompts(sampler=SliceSampler(slice_len=3))
    for batch in (stock.sample(256), ours.sample(96)):
        context = batch["burn_in_mask"]
        assert context.any() and batch["is_prompt"][context].all()
        assert not batch[MASK][batch["is_prompt"]].any()


ESTIMATORS = {
    "advantage": lambda **keys: GAETransform(0.9, 0.8, **keys),
    "returns": lambda **keys: ReturnsTransform(0.9, **keys),
    "weighted returns": lambda **keys: ReturnsTransform(0.9, off_policy=True, **keys),
    "plain returns": lambda **keys: ReturnsTransform(0.9, bootstrap=False, **keys),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_equal_those_of_the_other_steps_closed_up(name, backend_device):
    buffer, key = with_prompts(backend_device), name.split()[-1]
    refresh(buffer, transform=lambda data: data.set("rho", data["next", "reward"].abs() * 1.5))
    refresh(buffer, critic=identity_critic(), transform=ESTIMATORS[name]())
    stored = trajectories(buffer).cpu()
    closed = stored[~stored["is_prompt"]].exclude("collector").unsqueeze(0).clone()
    closed["next", "done"][0, -1] = True
    closed["next", "state_value"][0, 0] = closed["state_value"][0, 1]
    assert_near(stored[key][~stored["is_prompt"]], ESTIMATORS[name]()(closed)[key][0], 1e-4)
    assert not stored[key][stored["is_prompt"]].any()

    (batch,) = buffer.loader(whole_episodes=True)
    real = batch[MASK] | batch["burn_in_mask"]
    assert real.sum(1).tolist() == [7, 5] and torch.equal(
        batch["burn_in_mask"], batch["is_prompt"] & real
    )
    rescored = refresh(
        batch.exclude(key), critic=identity_critic(), transform=ESTIMATORS[name](), keys=SKIP
    )
    assert_near(rescored[key][real].cpu(), stored[key][0], 1e-4)


def test_an_estimator_that_would_be_wrong_refuses():
    buffer = with_prompts()
    refresh(buffer, transform=lambda data: data.set("rho", torch.ones_like(data["advantage"])))
    with pytest.raises(ValueError, match="VTraceTransform cannot pass over"):
        refresh(buffer, critic=identity_critic(), transform=VTraceTransform(0.9))
    (batch,) = buffer.loader(whole_episodes=True)
    with pytest.raises(ValueError, match="would take for padding"):
        GAE(gamma=0.9, lmbda=0.8, value_network=identity_critic())(batch)


def test_a_skip_entry_must_be_there_and_be_one_flag():
    with pytest.raises(KeyError, match=r"Keys\(skip="):
        TrajectoryBuffer.from_episodes([episode(0, 2).exclude("is_prompt")], keys=SKIP)
    with pytest.raises(ValueError, match="one flag for each step"):
        TrajectoryBuffer.from_episodes(
            [episode(0, 2).set("is_prompt", torch.ones(2, 3))], keys=SKIP
        )


def test_the_name_survives_a_save(tmp_path):
    with_prompts().dumps(tmp_path)
    assert len(TrajectoryBuffer.open(tmp_path).dataset()) == len(ACTED)


@pytest.mark.parametrize("sequences", [None, True])
def test_an_actor_that_writes_its_log_probability(sequences, backend_device):
    """It has memory: a step's result is the sum of its episode's observations so far."""
    actor = TensorDictModule(
        lambda x: -x.cumsum(-2)[..., 0] / 1e3, ["observation"], ["target_log_prob"]
    )
    buffer = with_prompts(backend_device)
    refresh(buffer, transform=lambda data: data.set("action_log_prob", torch.zeros(data.shape)))
    refresh(buffer, actor=actor, transform=RhoTransform(), sequences=sequences)
    (batch,) = buffer.loader(whole_episodes=True)
    expected = actor(batch.copy())["target_log_prob"].exp().where(batch[MASK], 1)
    real = batch[MASK] | batch["burn_in_mask"]
    assert_near(batch["rho"][real], expected[real])
    assert_near(RhoTransform(keys=SKIP)(batch)["rho"], expected.where(real, 0))


def test_standardizing_by_head_leaves_skipped_steps_out():
    advantage = torch.tensor([[1.0, 10], [2, 30], [3, 20], [99, 99]])
    data = TensorDict(advantage=advantage, is_prompt=torch.arange(4) == 3, batch_size=[4])
    found = StandardizeTransform(per_head=True, keys=SKIP)(data)["advantage"]
    assert_near(found, torch.tensor([[-1.0, -1], [0, 1], [1, 0], [0, 0]]))
