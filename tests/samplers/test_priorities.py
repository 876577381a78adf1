"""Draws by priority, against the enumerated windows of the reference."""

import collections
import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data.replay_buffers.scheduler import LinearScheduler

from tests import reference
from tests.kernels.test_back_ends import HISTORY, drawn, examples, interpreted
from tests.store.test_processes import in_a_child
from tests.world import (
    BUFFERS,
    MASK,
    World,
    assert_near,
    assert_same,
    identity_critic,
    make_buffer,
    p_value,
    seeded,
    uids,
    worlds,
)
from torchrl_traj import (
    GAETransform,
    NStep,
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    StepSampler,
    TrajectoryBuffer,
    refresh,
)


def error_of(uid, salt=0):
    return (uid * 7 + salt) % 5 - 2.5


def windows_of(batch):
    batch = batch.cpu()
    return drawn(batch) if batch.ndim == 2 else [((), (uid,)) for uid in uids(batch)]


def masses_of(lanes, priorities, sampler, reach=0, horizon=0):
    """The mass of one window of each form, and how many windows have that form."""
    if hasattr(sampler, "slice_len"):
        rule = sampler.slice_len, sampler.burn_in, sampler.pad, sampler.cross_episodes, reach
        valid = [found for lane in lanes for found in reference.slices(lane, *rule)]
    else:
        places = [(lane, t) for lane in lanes for t in range(len(lane))]
        valid = [((), (x[t].uid,)) for x, t in places if reference.usable(x, t, reach, horizon)]
    masses = {
        found: reference.window_mass([priorities[u] for u in found[1]], sampler.alpha, sampler.eta)
        for found in valid
    }
    return masses, collections.Counter(valid)


def check_weights(batch, masses, beta):
    found = torch.tensor([masses[window] for window in windows_of(batch)], dtype=torch.float64)
    assert batch["priority_weight"].shape == batch.shape
    weights = batch["priority_weight"].view(len(batch), -1)
    assert_near(weights, ((found / found.min()) ** -beta).unsqueeze(1).expand(weights.shape), 1e-3)


class Model:
    """A buffer, and the priorities that its steps should have."""

    def __init__(self, buffer, world):
        self.buffer, self.world, self.priorities, self.greatest = buffer, world, {}, 1.0

    def write(self, steps):
        self.buffer.extend(data := self.world.rollout(steps))
        self.priorities |= dict.fromkeys(sum(uids(data), []), self.greatest)

    def update(self, batch, salt, drawable=None):
        errors = error_of(batch["observation"], salt) * (1 + salt / 4)
        real = batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool, device=errors.device))
        errors[~real] = 1e9
        self.buffer.update_tensordict_priority(batch.set("td_error", errors[..., 0]))
        for uid, error in zip(uids(batch[real]), errors[real].abs().flatten().tolist()):
            self.priorities[uid] = error
        self.greatest = max(self.priorities[uid] for uid in drawable or self.priorities) or 1.0


@st.composite
def samplers(draw):
    options = {"alpha": draw(st.sampled_from([0.0, 0.7, 2.0])), "beta": 0.5, "eps": 0.0}
    if draw(st.integers(0, 3)) == 3:
        return PrioritizedStepSampler(**options)
    options |= {name: draw(st.booleans()) for name in ("pad", "cross_episodes", "burn_in")}
    options["burn_in"] *= 2
    return PrioritizedTrajectorySliceSampler(draw(st.integers(1, 4)), eta=0.75, **options)


def test_chances_follow_writes_and_updates(backend_device):
    @examples(20 if interpreted() else 40)
    @given(worlds(), samplers(), st.booleans(), st.sampled_from([None, 3]))
    def check(world, sampler, history, limit):
        length = getattr(sampler, "slice_len", 0)
        options = {"history": HISTORY if history else None, "max_rollouts": limit}
        options["n_step"] = None if length else NStep(2, 0.5, "drop")
        size, sizes = 11 * len(world.lanes), []
        buffer = TrajectoryBuffer(size, sampler=sampler, device=backend_device, **options)
        model = Model(buffer, world)
        for salt, steps in enumerate([8, 4, 1] if interpreted() else [4, 1, 3, 5, 1, 1, 2, 11, 3]):
            model.write(steps)
            sizes.append(steps)
            lanes = world.held(min(sum(sizes[-(limit or 0) :]), 11))
            for step in (step for lane in lanes for step in lane if step.is_init is not None):
                step.start = step.is_init
            masses, counts = masses_of(lanes, model.priorities, sampler, 2 * history, 2)
            assert buffer.can_sample(max(length, 1)) == bool(masses)
            total = sum(masses[window] * count for window, count in counts.items())
            assert float(sampler._priority_tree._tree.levels[-1].sum()) == pytest.approx(
                total, 1e-6
            )
            if masses:
                check_weights(batch := buffer.sample(3 * max(length, 1)), masses, 0.5)
                soon, _ = masses_of(lanes, model.priorities, sampler, 2 * history)
                model.update(batch, salt, {uid for _, learning in soon for uid in learning})

    check()


FORMS = {
    "steps": lambda **more: PrioritizedStepSampler(0.8, eps=0, **more),
    "slices": lambda **more: PrioritizedTrajectorySliceSampler(3, 0.8, eps=0, burn_in=1, **more),
    "padded": lambda **more: PrioritizedTrajectorySliceSampler(
        3, 1.0, eta=0.5, eps=0, burn_in=1, pad=True, cross_episodes=True, **more
    ),
}


def trained(home, form, **options):
    world = World(2, seed=2, padding=0.1, ending=0.15)
    model = Model(
        make_buffer(home, 24, sampler=FORMS[form](), generator=seeded(), **options), world
    )
    for salt in range(3):
        model.write(7)
        model.update(model.buffer.sample(12), salt)
    return model


def check_distribution(buffer, lanes, priorities, count=3000):
    masses, counts = masses_of(lanes, priorities, buffer.sampler)
    batch = buffer.sample(count * getattr(buffer.sampler, "slice_len", 1))
    seen, shares = collections.Counter(windows_of(batch)), [masses[x] * counts[x] for x in masses]
    assert seen.keys() <= masses.keys() and len(set(masses.values())) > 2
    expected = [count * share / sum(shares) for share in shares]
    assert p_value([seen[window] for window in masses], expected) > 1e-3
    check_weights(batch, masses, buffer.sampler.beta)


@pytest.mark.parametrize("form", FORMS)
def test_draws_are_in_proportion_on_a_wrapped_ring(form, backend_device):
    model = trained("ours", form, device=backend_device)
    check_distribution(
        model.buffer, model.world.held(12), model.priorities, 300 if interpreted() else 3000
    )


@pytest.mark.parametrize("form", FORMS)
def test_in_a_stock_buffer_with_a_scheduler(form, device):
    model = trained("tensordict", form, device=device)
    for name in ("alpha", "beta"):
        LinearScheduler(model.buffer, name, 0.1, 2).step()
    assert model.buffer.sampler.beta == pytest.approx(0.25)
    check_distribution(model.buffer, model.world.held(12), model.priorities)


@pytest.mark.parametrize("home", BUFFERS)
@pytest.mark.parametrize("form", FORMS)
def test_by_a_column_follows_refresh_and_write_back(home, form):
    world, buffer = World(2, seed=2), make_buffer(home, 24, sampler=FORMS[form](by="advantage"))
    for gamma in (0.5, 0.9):
        buffer.extend(world.rollout(8))
        with pytest.raises((KeyError, RuntimeError), match="refresh"):
            buffer.sample(3)
        refresh(buffer, critic=identity_critic(), transform=GAETransform(gamma, 1.0))
        lanes = world.held(12)
        found = {s.uid: abs(a) for x in lanes for s, a in zip(x, reference.gae(x, gamma, 1.0))}
        check_distribution(buffer, lanes, found)
    if home == "ours":
        batch = buffer.sample(3)
        buffer.write_back(batch.set("advantage", batch["observation"] * -3), "advantage")
        real = batch[batch[MASK]] if MASK in batch else batch
        check_distribution(buffer, lanes, found | {uid: uid * 3 for uid in uids(real)})
        with pytest.warns(UserWarning, match="ignores priority updates"):
            buffer.update_priority(batch["index"], 1.0)


def priorities_in(buffer):
    """Each step's priority over the least, as the weights of a large batch tell."""
    batch = buffer.sample(2000)
    return dict(sorted(zip(uids(batch), (1 / batch["priority_weight"]).round(decimals=2).tolist())))


def counting(first, stop, **entries):
    observation = torch.arange(first, stop).float().view(1, -1, 1)
    return TensorDict(observation=observation, **entries, batch_size=observation.shape[:2])


def linear():
    return PrioritizedStepSampler(1.0, 1.0, eps=0.0)


@pytest.mark.parametrize(("home", "ndim"), [("ours", 2), ("tensordict", 2), ("tensordict", 1)])
def test_what_a_steps_priority_is(home, ndim):
    def write(data):
        buffer.extend(data if ndim == 2 else data[0])

    buffer = make_buffer(home, 5, ndim=ndim, sampler=StepSampler())
    write(counting(0, 3))
    buffer.set_sampler(linear())
    assert priorities_in(buffer) == {0: 1, 1: 1, 2: 1}
    batch = buffer.sample(200)
    errors = torch.tensor([math.nan, -4.0, math.inf])[batch["observation"].long()[:, 0]]
    errors[(errors == -4).nonzero()[1:]] = 2.0  # Of several, the greatest counts.
    buffer.update_tensordict_priority(batch.set("td_error", errors[:, None]))
    write(counting(3, 5))
    assert priorities_in(buffer) == {0: 1, 1: 4, 2: 1, 3: 4, 4: 4}
    write(counting(5, 7))
    buffer.update_tensordict_priority(batch.set("td_error", torch.full([200, 1], 8.0)))
    assert priorities_in(buffer) == {2: 2, 3: 1, 4: 1, 5: 1, 6: 1}
    buffer.update_priority(
        torch.tensor([[0, 0], [1, 0]] if ndim == 2 else [0, 1]), torch.tensor([2, 6])
    )
    assert priorities_in(buffer) == {2: 4, 3: 2, 4: 2, 5: 1, 6: 3}
    buffer.empty()
    write(counting(7, 9))
    buffer.update_priority(torch.tensor([[0, 0]] if ndim == 2 else [0]), 2.0)
    assert priorities_in(buffer) == {7: 2, 8: 1}


@pytest.mark.parametrize("home", ["ours", "tensordict"])
def test_a_write_may_bring_errors(home):
    buffer = make_buffer(home, 9, sampler=linear())
    buffer.extend(counting(0, 2, td_error=torch.tensor([[[1.0, -3], [1, 0]]])))
    buffer.extend(counting(2, 4, td_error=torch.full((1, 2, 2), 9.0)), update_priority=False)
    assert priorities_in(buffer) == {0: 3, 1: 1, 2: 3, 3: 3}


def test_an_index_of_slices_shows_its_padding():
    model = trained("ours", "padded")
    batch = model.buffer.sample(30)
    model.buffer.update_priority(batch["index"], torch.where(batch[MASK], 7.0, 1e9))
    found = model.priorities | dict.fromkeys(uids(batch[batch[MASK]]), 7.0)
    check_distribution(model.buffer, model.world.held(12), found)


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda b, x: b.update_tensordict_priority(x.exclude("td_error")), KeyError, "td_error"),
        (lambda b, x: b.update_tensordict_priority(x.select("td_error")), KeyError, "index_serial"),
        (lambda b, x: b.update_priority(x["index"], torch.ones(3)), ValueError, "one for each"),
        (lambda b, x: b.update_priority(x["index"] + 99, 5.0), IndexError, "leaves the storage"),
        (lambda b, x: b.update_priority(x["index"].float(), 5.0), ValueError, "pairs"),
        (lambda b, x: setattr(b.sampler, "alpha", -1), ValueError, "alpha"),
    ],
)
def test_a_bad_update_changes_nothing(update, error, message):
    model = trained("ours", "steps")
    batch = model.buffer.sample(4).set("td_error", torch.full([4], 99.0))
    with pytest.raises(error, match=message):
        update(model.buffer, batch)
    check_distribution(model.buffer, model.world.held(12), model.priorities)


@pytest.mark.parametrize("home", ["ours", "tensordict"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("how", ["dumps", "state_dict", "pickle", "copy"])
def test_a_resumed_run_draws_the_same(home, form, how, tmp_path):
    model = trained(home, form)
    old, new = model.buffer, make_buffer(home, 24, sampler=FORMS[form](), generator=seeded(5))
    old.sampler.beta = 0.9
    model.write(2)
    if how == "dumps":
        old.dumps(tmp_path), new.loads(tmp_path)
    elif how == "state_dict":
        new.load_state_dict(old.state_dict())
    else:
        new = pickle.loads(pickle.dumps(old)) if how == "pickle" else copy.deepcopy(old)
    twin = Model(new, copy.deepcopy(model.world))
    for salt in range(3):
        model.write(2), twin.write(2)
        batches = [one.buffer.sample(12) for one in (model, twin)]
        assert_same(*batches)
        model.update(batches[0], salt), twin.update(batches[1], salt)


def test_a_sum_of_buffers_keeps_the_priorities():
    a, b = [TrajectoryBuffer(9, sampler=linear()) for _ in range(2)]
    a.update_priority(a.extend(counting(0, 2)), torch.tensor([1, 3]))
    b.extend(counting(2, 3))
    assert priorities_in(a + b) == {0: 1, 1: 3, 2: 3}


def test_processes_share_the_priorities():
    buffer = TrajectoryBuffer(9, sampler=linear(), shared=True)
    index = buffer.extend(counting(0, 3))
    assert priorities_in(buffer) == {0: 1, 1: 1, 2: 1}
    assert in_a_child(buffer.update_priority, index[1], 5.0) == 0
    assert in_a_child(buffer.extend, counting(3, 4)) == 0
    assert priorities_in(buffer) == {0: 1, 1: 5, 2: 1, 3: 5}


def test_sums_do_not_drift_over_millions_of_updates():
    buffer, size = TrajectoryBuffer(20_000, sampler=linear()), 20_000
    index = buffer.extend(counting(0, size))
    for _ in range(600):
        buffer.update_priority(
            index[torch.randint(size, [4000])], 10 ** (12 * torch.rand(4000) - 6)
        )
        buffer.sample(1)
    final = torch.zeros(size)
    final[[5, 12_345]] = torch.tensor([1e-6, 3e-6])
    for part in torch.arange(size).split(4000):
        buffer.update_priority(index[part], final[part])
        batch = buffer.sample(4000)
    assert set(uids(batch)) == {5, 12_345}
    assert (batch["observation"] == 5).float().mean() == pytest.approx(0.25, abs=0.03)


def test_the_weights_remove_the_bias():
    buffer = TrajectoryBuffer(100, sampler=linear())
    buffer.update_priority(buffer.extend(counting(1, 101)), torch.arange(1, 101))
    batch = buffer.sample(100_000)
    x, weights = batch["observation"].flatten(), batch["priority_weight"]
    assert x.mean() == pytest.approx(67, abs=0.5)
    assert (x * weights).sum() / weights.sum() == pytest.approx(50.5, abs=0.7)
