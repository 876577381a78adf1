"""``out=``: the batch of the same call without it, in memory that stays where it is."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict, TensorDict
from torchrl.data import (
    RandomSampler,
    RoundRobinWriter,
    SamplerWithoutReplacement,
    SliceSampler,
)
from torchrl.data.replay_buffers import Sequence
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from tests.world import MASK, World, assert_same, make_buffer, seeded, uids
from torchrl_traj import (
    FutureWindows,
    Goal,
    HistoryWindows,
    MixedBuffer,
    NStep,
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    StandardizeTransform,
    StepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    TrajectorySampler,
    TrajectorySliceSampler,
    trajectories,
)
from torchrl_traj.ring.read import Plan

NEEDED = [MASK, "priority_weight", "steps_to_next_obs", ("agents", "steps_to_next_obs")]


class Oldest(TrajectorySampler):
    calls = 0

    def choose(self, steps, count, generator):
        self.calls += 1
        lane = torch.randint(steps.lanes, (count,), generator=generator)
        return torch.stack([torch.full_like(lane, self.calls % 3), lane], 1)


def three_goals():
    return {
        "goal": Goal("observation", keep=0.3, future=0.4, random=0.3),
        "far": Goal("observation", future=1),
        "near": Goal("observation", steps=2, before="far"),
    }


def reached(achieved, goal):
    return (achieved == goal).all(-1)


STACKS = {"history": HistoryWindows({"observation": 3}), "store_once": ["observation"]}
# The kernels fill these batches alone.
STRAIGHT = {
    "steps": lambda: {},
    "epochs": lambda: {"sampler": StepSampler(replacement=False, drop_last=True), "batch_size": 8},
    "top-K": lambda: {"sampler": TopKAdvantageSampler(20, drop_last=True), "batch_size": 8},
    "own sampler": lambda: {"sampler": Oldest()},
    "slices": lambda: {"sampler": TrajectorySliceSampler(4, burn_in=2, pad=True)},
    "prioritized": lambda: {"sampler": PrioritizedStepSampler(), "n_step": NStep(3, 0.5)},
    "prioritized slices": lambda: {"sampler": PrioritizedTrajectorySliceSampler(2, burn_in=1)},
    "stacks": lambda: {"n_step": NStep(3, 0.5), **STACKS},
    "future": lambda: {"future": FutureWindows({"action": 3}), "offsets": {"goal": [-1, 2]}},
    "goals": lambda: {"goals": three_goals()},
    "goals of slices": lambda: {"goals": three_goals(), "sampler": TrajectorySliceSampler(2)},
}
COPIED = {
    "transform": lambda: {"transform": StandardizeTransform()},
    "goal functions": lambda: {
        "goals": {"goal": Goal("observation", future=1, reward=reached, terminated=reached)},
        "n_step": NStep(2, 0.5),
    },
    "agents": lambda: {"n_step": NStep(3, 0.5), "agents": True, "offsets": {"agents": [0, 1]}},
    "generations": lambda: {"writer": RoundRobinWriter(track_generations=True)},
    "stock": lambda: {"sampler": RandomSampler(), "n_step": NStep(2, 0.5)},
    "stock epochs": lambda: {"sampler": SamplerWithoutReplacement(drop_last=True), "batch_size": 8},
    "stock slices": lambda: {"sampler": SliceSampler(slice_len=2, end_key=("next", "done"))},
}
FEATURES = STRAIGHT | COPIED


def rollout(world, steps, agents=False):
    data = world.rollout(steps)
    data["goal"], data["advantage"] = data["observation"] + 0.5, data["observation"].sin()
    if agents:
        for group in (data, data["next"]):
            own = {"state": group["observation"].expand(-1, -1, 2).unsqueeze(-1)}
            group["agents"] = TensorDict(own, [*data.shape, 2])
        ended = (data["action"].unsqueeze(-1) % torch.tensor([3, 5]) == 0).unsqueeze(-1)
        data["next", "agents"].update({"reward": ended + 1.0, "done": ended, "truncated": ended})
    return data


def wrapped(device="cpu", kind="ours", seed=0, agents=False, **options):
    world = World(2, seed, ending=0.15, padding=0.1)
    buffer = make_buffer(kind, 40, device, **{"generator": seeded(seed)} | options)
    for _ in range(4):
        buffer.extend(rollout(world, 7, agents).to(device))
    return buffer


def addresses(batch):
    return {key: x.data_ptr() for key, x in batch.items(True, True)}


def scrambled(batch):
    """Every number is overwritten, so that one which a draw leaves out shows."""
    return batch.apply(lambda x: torch.full_like(x, 77))


def every_other(batch):
    return batch.select(*sorted(batch.keys(True, True), key=str)[::2], *NEEDED, strict=False)


def check_beside_a_twin(make, select=every_other, size=8):
    """Two batches take turns: one with every entry, and one with some."""
    buffer, twin = make(), make()
    twin.sample(size)
    whole = scrambled(buffer.sample(size))
    some = select(whole.clone())
    for out in (whole, some, some):
        before = addresses(out)
        assert buffer.sample(out=out) is out and addresses(out) == before
        assert_same(out, twin.sample(size).select(*before))
    return buffer, twin


@pytest.mark.parametrize("feature", FEATURES)
def test_it_gets_the_batch_of_the_same_call_without_it(feature, backend_device):
    if backend_device != "cpu" and feature.startswith("stock"):
        pytest.skip("TorchRL's samplers need a generator of the storage's device.")
    check_beside_a_twin(lambda: wrapped(backend_device, **FEATURES[feature]()))


@pytest.mark.parametrize("feature", ["prioritized", "goals", "transform"])
def test_on_a_device_that_has_no_kernels(feature, second):
    buffer, twin = [wrapped(second, **FEATURES[feature]()) for _ in range(2)]
    out = scrambled(wrapped(second, **FEATURES[feature]()).sample(8))
    assert_same(buffer.sample(out=out), twin.sample(8))
    with pytest.raises(ValueError, match="'action' is .* on cpu in out"):
        buffer.sample(out=out.cpu().select("action", *NEEDED, strict=False))


@given(st.sampled_from(list(FEATURES)), st.integers(0, 99), st.data())
def test_any_selection(feature, seed, data):
    def select(batch):
        keys = data.draw(st.sets(st.sampled_from(sorted(batch.keys(True, True), key=str))))
        return batch.select(*keys, *NEEDED, strict=False)

    buffer, twin = check_beside_a_twin(lambda: wrapped(seed=seed, **FEATURES[feature]()), select)
    assert_same(buffer.sample(8), twin.sample(8))  # The generators have kept in step.


def mix_of(features, device="cpu"):
    members = {
        f"member {seed}": wrapped(device, seed=seed, **FEATURES[feature]())
        if feature in FEATURES
        else wrapped(device, kind=feature, seed=seed)
        for seed, feature in enumerate(features)
    }
    return MixedBuffer(members, dict(zip(members, (0.3, 0.7))), generator=seeded())


MIXES = [
    ("steps", "prioritized"),
    ("goals", "goals"),
    ("goals", "transform"),
    ("slices", "slices"),
    ("stacks", "tensordict"),
]


@pytest.mark.parametrize("features", MIXES, ids="+".join)
def test_a_mix(features, backend_device):
    check_beside_a_twin(lambda: mix_of(features, backend_device))


def test_a_member_that_has_no_row_in_a_batch_leaves_its_entries_at_1(backend_device):
    mix = mix_of(["steps", "prioritized"], backend_device)
    out = scrambled(mix.sample(8).exclude("endpoint_index"))
    mix.shares = dict(zip(mix.shares, (1, 0)))
    assert not mix.sample(out=out)["source"].any()
    assert (out["priority_weight"] == 1).all() and (out["steps_to_next_obs"] == 1).all()
    with pytest.raises(ValueError, match="which this draw does not give"):
        mix_of(["steps", "steps"], backend_device).sample(out=out)


@pytest.mark.parametrize("feature", STRAIGHT)
def test_the_kernels_write_into_it_and_read_no_other_column(feature, monkeypatch):
    buffer, results, filled = wrapped(**FEATURES[feature]()), Plan.results, []
    out = buffer.sample(8).select("action", "far_offset", *NEEDED, strict=False)

    def watched(plan, *arguments):
        found = results(plan, *arguments)
        filled.append({path: x.data_ptr() for path, x in zip(plan.paths, found)})
        return found

    monkeypatch.setattr(Plan, "results", watched)
    buffer.sample(out=out)
    # A goal's offset, its mask and whether it was kept come with choosing it.
    read = {x for path, x in filled[-1].items() if path[0] and not path[0].endswith("_mask")}
    own = {x for key, x in addresses(out).items() if key != "burn_in_mask"}
    assert own <= read and len(read - own) == (2 if "goals" in feature else 0)


def test_a_subset_and_an_opened_buffer(tmp_path):
    wrapped().dumps(tmp_path)
    check_beside_a_twin(lambda: TrajectoryBuffer.open(tmp_path, generator=seeded()))
    check_beside_a_twin(lambda: wrapped().subset([0, 2]))


@pytest.mark.parametrize("mixed", [False, True])
def test_text_is_replaced_or_left_unread(mixed):
    def make():
        episodes = [{"action": [n, n], "task": f"task {n}"} for n in range(9)]
        buffer = TrajectoryBuffer.from_episodes(episodes, generator=seeded())
        return MixedBuffer({"only": buffer}, {"only": 1}, generator=seeded()) if mixed else buffer

    buffer = make()
    out = buffer.sample(8)
    for _ in range(2):
        buffer.sample(out=out)
        assert list(out["task"]) == [f"task {n}" for n in out["action"].tolist()]
    with pytest.raises(ValueError, match="'task' is torch.int64 .* gives no tensor"):
        buffer.sample(out=out.exclude("task").set("task", out["action"].clone()))
    check_beside_a_twin(make, lambda batch: batch.exclude("task"))


def test_the_size_is_its_own_and_the_other_arguments_still_serve(recwarn):
    buffer, twin = wrapped(batch_size=4), wrapped()
    out = wrapped().sample(8).exclude("index")
    found, info = buffer.sample(out=out, return_info=True, wait=True, timeout=1)
    expected = twin.sample(8)
    assert found is out and uids(out) == uids(expected) and not recwarn
    assert torch.equal(torch.stack(info["index"], -1), expected["index"])
    assert buffer.stats() == twin.stats()
    with pytest.raises(TimeoutError):
        TrajectoryBuffer(8).sample(out=out, wait=True, timeout=0.01)
    with pytest.raises(RuntimeError, match="empty"):
        TrajectoryBuffer(8).sample(out=out)


def test_a_batch_of_another_shape_than_the_draw_takes_a_batch_size():
    buffer, twin = [wrapped(sampler=RandomSampler(), sample_unit=Sequence(3)) for _ in range(2)]
    out = buffer.sample(4)
    twin.sample(4)
    with pytest.raises(ValueError, match="pass the batch_size"):
        buffer.sample(out=out)
    assert_same(buffer.sample(4, out=out), twin.sample(4))


def interleaved(batch):
    both = torch.zeros(8, 2)
    return batch.update({"observation": both[:, :1], "goal": both[:, 1:]})


def for_gradients(batch):
    batch["observation"].requires_grad_()
    return batch.set("goal", torch.nn.Parameter(batch["goal"]))


def made_for_inference(batch):
    with torch.inference_mode():
        return batch.clone()


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    "change", [interleaved, for_gradients, made_for_inference, TensorDict.lock_]
)
def test_any_tensors_with_memory_of_their_own_serve(change, mixed, backend, monkeypatch):
    monkeypatch.setenv("TORCHRL_TRAJ_BACKEND", backend)

    def make():
        return mix_of(["steps", "transform"]) if mixed else wrapped()

    buffer, twin = make(), make()
    out = change(scrambled(make().sample(8)))
    assert_same(buffer.sample(out=out), twin.sample(8))


def test_entries_that_are_wider_than_the_alignment_of_out(backend_device):
    """A GPU copies 16 bytes at once where the stored column allows it."""
    buffer = TrajectoryBuffer(8, device=backend_device, generator=seeded())
    buffer.extend(TensorDict(x=torch.arange(32.0).view(1, 8, 4), batch_size=[1, 8]))
    twin, memory = buffer.copy(), torch.zeros(34, device=backend_device)
    out = TensorDict(x=memory[1:33].view(8, 4), batch_size=[8])
    assert torch.equal(buffer.sample(out=out)["x"], twin.sample(8)["x"])
    assert memory[0] == memory[33] == 0


def without_memory(batch, buffer):
    batch["goal"].untyped_storage().resize_(4)
    return batch


def of_the_store(batch, buffer):
    return batch.set("goal", buffer.storage[:]["goal"].flatten(0, 1)[:8])


def with_noise(batch):
    return batch.set("advantage", batch["advantage"] + torch.randn(8, 1))


MISFITS = {
    "'extra', which this draw does not give": lambda x, _: x.set("extra", x["action"].clone()),
    r"'goal' is torch.float32 \[8, 2\]": lambda x, _: x.set("goal", torch.zeros(8, 2)),
    "'goal' is torch.float64": lambda x, _: x.set("goal", x["goal"].double()),
    "'goal' is .* on meta": lambda x, _: x.clear_device_().set("goal", x["goal"].to("meta")),
    "'goal' is no tensor": lambda x, _: x.exclude("goal").set_non_tensor("goal", "text"),
    r"batch shape \[8, 1\]": lambda x, _: x.unsqueeze(1),
    "gives 'steps_to_next_obs'": lambda x, _: x.exclude("steps_to_next_obs"),
    "gives 'priority_weight'": lambda x, _: x.exclude("priority_weight"),
    r"gives \('collector', 'mask'\)": lambda x, _: x.exclude(MASK),
    "'goal' in out is expanded": lambda x, _: x.set("goal", torch.zeros(1, 1).expand(8, 1)),
    "shares its memory": lambda x, _: x.set("goal", x["observation"]),
    "'goal' in out is a view of the buffer's": of_the_store,
    "'goal' in out has less memory": without_memory,
}


@pytest.mark.parametrize("how", ["straight", "copied", "mixed", "no generator"])
@pytest.mark.parametrize("message", MISFITS)
def test_a_misfit_is_named_and_changes_nothing(message, how):
    def make():
        torch.manual_seed(0)
        options = {"copied": {"transform": with_noise}, "no generator": {"generator": None}}
        own = wrapped(**FEATURES["prioritized"](), **options.get(how, {}))
        members = {"own": own, "other": wrapped(seed=1, **FEATURES["epochs"]())}
        mix = MixedBuffer(members, {"own": 0.3, "other": 0.7}, generator=seeded())
        buffer = mix if how == "mixed" else own
        return buffer, own, buffer.sample(out=buffer.sample(8))

    twin, twins_own, _ = make()
    expected = twin.sample(8)
    buffer, own, good = make()
    stored, before = trajectories(own), good.exclude("goal").clone()
    with pytest.raises(ValueError, match=message):
        buffer.sample(out=MISFITS[message](good.copy(), own))
    assert_same(before, good.exclude("goal"))
    assert_same(trajectories(own), stored)
    assert_same(buffer.sample(8), expected)
    assert own.stats() == twins_own.stats()


def test_only_a_tensordict_can_be_filled():
    buffer = wrapped()
    batch = buffer.sample(8)
    lazy = LazyStackedTensorDict(*batch.unbind(0))
    for out in (batch.to_dict(), lazy, batch[0]):
        with pytest.raises(TypeError, match="out must be a TensorDict"):
            buffer.sample(out=out)
    with pytest.raises(ValueError, match="group 'next' of out is a LazyStackedTensorDict"):
        buffer.sample(out=batch.exclude("next").set("next", lazy["next"]))


def test_an_entry_that_was_changed_in_place_is_checked_again():
    buffer = wrapped()
    out = buffer.sample(out=buffer.sample(8))
    out["goal"].resize_(8, 2)
    with pytest.raises(ValueError, match="'goal' is"):
        buffer.sample(out=out)
    old = out["observation"]
    kept, out["goal"], out["observation"] = old.clone(), torch.zeros(8, 1), torch.zeros(8, 1)
    assert torch.equal(buffer.sample(out=out)["goal"], out["observation"] + 0.5)
    assert torch.equal(old, kept)


@pytest.mark.parametrize("change", ["burn_in", "sampler", "transform", "column"])
def test_a_change_to_the_buffer_is_seen_and_leaves_the_generator_alone(change):
    def make():
        buffer = wrapped(sampler=TrajectorySliceSampler(2))
        out = buffer.sample(out=buffer.sample(out=buffer.sample(8)))
        if change == "burn_in":
            buffer.sampler.burn_in = 1
        elif change == "sampler":
            buffer.set_sampler(PrioritizedTrajectorySliceSampler(2))
        elif change == "transform":
            buffer.append_transform(lambda batch: batch.exclude("goal"))
        else:
            buffer.write_back(out.copy().set("latent", out["goal"]), "latent")
            out["latent"] = out["action"].clone()
        return buffer, out

    buffer, out = make()
    with pytest.raises(ValueError, match="out"):
        buffer.sample(out=out)
    assert_same(buffer.sample(8), make()[0].sample(8))


def test_a_short_batch_at_the_end_of_an_epoch_is_refused_and_kept():
    buffer, twin = [wrapped(sampler=TopKAdvantageSampler(11)) for _ in range(2)]
    out = buffer.sample(8)
    twin.sample(8)
    with pytest.raises(ValueError, match="drop_last=True"):
        buffer.sample(out=out)
    assert_same(buffer.sample(8), twin.sample(8))


@pytest.mark.parametrize("rows", [10, 20_000])
def test_epochs_of_steps_can_drop_their_short_batch(rows):
    size, sampler = 7 if rows == 10 else 300, StepSampler(replacement=False, drop_last=True)
    buffer = TrajectoryBuffer(2 * rows, sampler=sampler, batch_size=size)
    buffer.extend(TensorDict(x=torch.arange(2 * rows).view(2, rows), batch_size=[2, rows]))
    buffer.sample(size)
    batches = [buffer.sample(size)["x"] for _ in range(2 * rows // size - 1)]
    assert buffer.sampler.ran_out and len(torch.cat(batches).unique()) == len(batches) * size
    assert len(buffer.sample(size)) == size and not buffer.can_sample(2 * rows + 1)


def test_a_loss_may_write_its_priorities_into_it():
    buffer = TrajectoryBuffer(40, **FEATURES["prioritized"]())
    data = World(2).rollout(20)
    buffer.extend(data.set("action", data["action"] % 2))
    loss = DQNLoss(QValueActor(MLP(1, 2), action_space="categorical"), action_space="categorical")
    SoftUpdate(loss, tau=0.1)
    out = buffer.sample(8)
    for _ in range(3):
        loss(out)["loss"].backward()
        buffer.update_tensordict_priority(out)
        errors, kept = out["td_error"], out["td_error"].clone()
        assert buffer.sample(out=out)["td_error"] is errors and torch.equal(errors, kept)
    assert out["priority_weight"].min() < 1


def test_stored_priorities_are_filled_in_like_any_entry():
    buffer, data = TrajectoryBuffer(40), World(2).rollout(20)
    buffer.extend(data.set("td_error", data["observation"] * 2))
    out = buffer.sample(out=buffer.sample(8))
    assert torch.equal(out["td_error"], out["observation"] * 2)
    assert not buffer.sample(out=out.set("td_error", torch.zeros(8)))["td_error"].any()


def test_autograd_sees_that_a_batch_was_overwritten(backend_device):
    buffer, weight = wrapped(backend_device), torch.ones((), requires_grad=True)
    out = buffer.sample(8)
    loss = (out["observation"] * weight).sum()
    buffer.sample(out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


LOADERS = {
    "goals": {},
    "transform": {"reuse": "topk", "num_rollouts": 2},
    "slices": {"slice_len": 2, "burn_in": 1, "reuse": "random", "num_rollouts": 2},
}


@pytest.mark.parametrize("feature", LOADERS)
def test_a_loader_yields_it_with_the_batches_of_one_without(feature, backend_device):
    options = LOADERS[feature]
    buffer, twin, third = [wrapped(backend_device, **FEATURES[feature]()) for _ in range(3)]
    out = scrambled(every_other(next(iter(third.loader(4, **options)))))
    loader, before = buffer.loader(out=out, **options), addresses(out)
    for _ in range(2):
        expected = list(twin.loader(4, **options))
        assert len(loader) == len(expected) > 1
        for batch, wanted in zip(loader, expected, strict=True):
            assert batch is out and addresses(out) == before
            assert_same(out, wanted.select(*before))


@pytest.mark.parametrize("options", [{"drop_last": False}, {"num_minibatches": 2}])
def test_a_loader_refuses_options_that_serve_short_batches(options):
    with pytest.raises(ValueError, match="out has one size"):
        wrapped().loader(out=wrapped().sample(4), **options)


def test_a_loader_whose_out_misfits_leaves_the_generator_alone():
    buffer, out = wrapped(), wrapped().sample(4)
    with pytest.raises(ValueError, match=r"batch shape \[4\]"):
        next(iter(buffer.loader(5, out=out)))
    assert_same(buffer.sample(4), wrapped().sample(4))


def test_a_loader_refuses_an_out_from_which_a_loss_would_estimate_its_own_advantage():
    def make():
        buffer = wrapped()
        batch = buffer.sample(4)
        buffer.write_back(batch.set("action_log_prob", -torch.ones(4)), "action_log_prob")
        return buffer, batch.select("action", "action_log_prob", MASK)

    buffer, out = make()
    with pytest.raises(ValueError, match="keep the advantage"):
        next(iter(buffer.loader(out=out)))
    twin, untouched = make()
    assert_same(out, untouched)
    assert_same(buffer.sample(4), twin.sample(4))


def test_later_steps_move_up_for_those_that_a_write_displaces():
    world, buffer = World(2), TrajectoryBuffer(40)
    buffer.extend(world.rollout(20))
    epoch = iter(buffer.loader(out=buffer.sample(4)))
    first = uids(next(epoch))
    buffer.extend(world.rollout(5))
    left = {step.uid for lane in world.lanes for step in lane[5:20]} - set(first)
    served = [uid for batch in epoch for uid in uids(batch)]
    assert set(served) <= left and len(set(served)) == len(served) == len(left) // 4 * 4
    epoch = iter(buffer.loader(out=buffer.sample(4)))
    next(epoch), buffer.empty()
    assert not list(epoch)


def test_a_loader_and_a_mix_that_have_filled_one_can_be_pickled():
    buffer, mix = wrapped(), mix_of(["steps", "steps"])
    loader, out = buffer.loader(out=buffer.sample(4)), mix.sample(out=mix.sample(8))
    list(loader)
    twin = pickle.loads(pickle.dumps(loader))
    assert [uids(batch) for batch in twin] == [uids(batch) for batch in loader]
    twin = pickle.loads(pickle.dumps(mix))
    assert_same(twin.sample(out=out), mix.sample(8))
