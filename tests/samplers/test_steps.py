import pytest

from tests.samplers.test_slices import assert_frequencies
from tests.world import BUFFERS, World, make_buffer, seeded, uids
from torchrl_traj import StepSampler


def unmasked(world, rows):
    return [step.uid for lane in world.held(rows) for step in lane if step.mask]


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("padding", [0.0, 0.3, 0.9])
@pytest.mark.parametrize("batch_size", [30, 3000])
def test_uniform_over_unmasked_steps(kind, padding, batch_size, device):
    world = World(3, padding=padding)
    buffer = make_buffer(kind, 90, device, sampler=StepSampler(), generator=seeded())
    for _ in range(2):
        buffer.extend(world.rollout(20))
    seen = [uid for _ in range(3000 // batch_size) for uid in uids(buffer.sample(batch_size))]
    assert_frequencies(seen, unmasked(world, 30))


@pytest.mark.parametrize("kind", BUFFERS)
def test_without_replacement(kind, device):
    world = World(3, padding=0.3)
    buffer = make_buffer(kind, 30, device, sampler=StepSampler(replacement=False), batch_size=4)
    for _ in range(3):
        buffer.extend(world.rollout(6))
        assert sorted(u for batch in buffer for u in uids(batch)) == sorted(unmasked(world, 10))


@pytest.mark.parametrize("kind", BUFFERS)
def test_nothing_to_draw(kind):
    buffer = make_buffer(kind, 30, sampler=StepSampler())
    buffer.extend(World(2, padding=1.0).rollout(4))
    with pytest.raises(RuntimeError, match="all 8 steps are masked"):
        buffer.sample(2)
