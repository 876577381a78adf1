"""A user's own sampler."""

import pickle

import pytest
import torch

from tests import reference
from tests.world import BUFFERS, MASK, World, assert_same, locate, make_buffer, seeded, uids
from torchrl_traj import HistoryWindows, NStep, TrajectoryBuffer, TrajectorySampler


class Recent(TrajectorySampler):
    def choose(self, steps, count, generator):
        found = steps.usable().nonzero().cpu()
        found = found[found[:, 0] >= steps.length - 3]
        return found[torch.randint(len(found), (count,), generator=generator)]


class Given(TrajectorySampler):
    def __init__(self, choose):  # It need not call the base class's.
        self.function = choose

    def choose(self, steps, count, generator):
        return self.function(steps)


def wrapped(sampler, kind="ours", device="cpu", **options):
    world = World(2, padding=0.2)
    buffer = make_buffer(kind, 20, device, sampler=sampler, generator=seeded(), **options)
    for _ in range(3):
        buffer.extend(world.rollout(6).to(device))
    return buffer, world.held(10)


@pytest.mark.parametrize("kind", BUFFERS)
def test_it_serves_what_it_chooses(kind, backend_device):
    buffer, lanes = wrapped(Recent(), kind, backend_device)
    assert set(uids(buffer.sample(99))) == {s.uid for lane in lanes for s in lane[-3:] if s.mask}


def test_it_gets_windows_n_step_and_checkpoints():
    options = {"history": HistoryWindows({"observation": 2}), "n_step": NStep(2, 0.5)}
    buffer, lanes = wrapped(Recent(), **options)
    twin, batch = pickle.loads(pickle.dumps(buffer)), buffer.sample(20)
    assert_same(twin.sample(20), batch)
    for step in batch.unbind(0):
        lane, t = locate(lanes)[uids(step)]
        assert step["next", "reward"] == reference.n_step(lane, t, 2, 0.5)[0]
        assert step["observation_history"][:, 0].tolist() == reference.window(lane, t, 2, 0, False)


def test_the_view_and_the_mask_of_unusable_steps(backend_device):
    seen, everything = {}, torch.cartesian_prod(torch.arange(10), torch.arange(2))

    def choose(steps):
        at = torch.arange(steps.length), torch.arange(steps.lanes).unsqueeze(1)
        seen.update(uid=steps.read("action", *at), behind=steps.behind(*at), ahead=steps.ahead(*at))
        assert torch.equal(steps.usable(*at), steps.usable().T)
        return everything

    history = HistoryWindows({"observation": 3})
    buffer, lanes = wrapped(Given(choose), device=backend_device, history=history)
    mask = buffer.sample(20)[MASK].view(10, 2).T
    for b, lane in enumerate(lanes):
        for t, step in enumerate(lane):
            end = reference.n_step(lane, t, 99, 1.0)[1]
            first = reference.first_of_segment(lane, t)
            assert [int(x[b, t]) for x in seen.values()] == [step.uid, t - first, end - t]
            assert mask[b, t] == reference.usable(lane, t, 2)


@pytest.mark.parametrize(
    ("choose", "error", "words"),
    [
        (lambda steps: torch.tensor([[10, 0]]), IndexError, r"time must lie in \[0, 10\), got 10"),
        (lambda steps: torch.tensor([[0, -1]]), IndexError, "lane must lie"),
        (lambda steps: steps.read("action", 0, 2), IndexError, "lane must lie"),
        (lambda steps: steps.ahead(-1, 0), IndexError, "time must lie"),
        (lambda steps: steps.read("nothing", 0, 0), KeyError, "not stored"),
        (lambda steps: torch.zeros(1, 2), TypeError, "integer"),
        (lambda steps: torch.tensor([0]), ValueError, r"\[1, 2\] tensor"),
    ],
)
def test_a_slip_gets_a_clear_error(choose, error, words):
    with pytest.raises(error, match=words):
        wrapped(Given(choose))[0].sample(1)


def test_having_nothing_to_choose_is_an_error_that_says_so():
    with pytest.raises(RuntimeError, match="no step suits Given.choose"):
        wrapped(Given(lambda steps: torch.zeros(0, 2)))[0].sample(1)
    buffer = make_buffer("ours", 10, sampler=Recent())
    buffer.extend(World(1, padding=1.0).rollout(3))
    with pytest.raises(RuntimeError, match="all 3 steps are masked"):
        buffer.sample(1)


def test_can_sample_asks_the_sampler_and_leaves_it_as_it_was():
    class Late(TrajectorySampler):
        calls = 0

        def choose(self, steps, count, generator):
            self.calls += 1
            return torch.randint(1, (count * (steps.length > 2), 2), generator=generator)

    buffer, world = TrajectoryBuffer(9, sampler=Late()), World(1)
    buffer.extend(world.rollout(2))
    assert not buffer.can_sample(4)
    buffer.extend(world.rollout(1))
    state = torch.get_rng_state()
    assert buffer.can_sample(4) and not buffer.sampler.calls
    assert torch.equal(state, torch.get_rng_state())
