import pickle

import pytest
import torch
from hypothesis import given
from tensordict import TensorDict
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, WeightedRandomSampler
from torchrl.data import LazyMemmapStorage
from torchrl.envs.transforms import RewardScaling

from tests import reference
from tests.kernels.test_back_ends import HISTORY, examples, filled
from tests.world import World, assert_same, locate, seeded, uids, worlds
from torchrl_traj import Goal, NStep, TrajectoryBuffer, episodes

STARTS = ["fork", pytest.param("spawn", marks=pytest.mark.slow)]
GOALS = {"goal": Goal("x", random=1)}


def counted(**options):
    """Steps 0 to 39, in four episodes."""
    parts = [{"x": list(range(n, n + 10)), "task": f"task {n // 10}"} for n in range(0, 40, 10)]
    return TrajectoryBuffer.from_episodes(parts, offsets={"x": [-1, 1]}, **options)


def epoch(dataset, batch_size=8, **options):
    return torch.cat(list(DataLoader(dataset, batch_size, collate_fn=dataset.collate, **options)))


def test_items_are_the_usable_steps_in_the_order_of_episodes(backend_device):
    @examples(30)
    @given(worlds())
    def run(world):
        options = {"history": HISTORY, "n_step": NStep(2, 0.5, "drop")}
        buffer, lanes = filled(world, 8, backend_device, **options)
        places = locate(lanes)
        ordered = [uid for episode in episodes(buffer) for uid in uids(episode)]
        expected = [uid for uid in ordered if reference.usable(*places[uid], 2, 2)]
        if not expected:
            with pytest.raises(RuntimeError, match="Write more steps"):
                buffer.dataset()
            return
        batch = epoch(buffer.dataset(), 5).cpu()
        assert uids(batch) == expected
        sums = [reference.n_step(*places[uid], 2, 0.5)[0] for uid in expected]
        assert batch["next", "reward"].flatten().tolist() == sums

    run()


def test_an_item_is_one_step_through_the_transforms():
    buffer = TrajectoryBuffer(9, transform=RewardScaling(0, 10, in_keys=[("next", "reward")]))
    buffer.extend(data := World(1).rollout(4))
    dataset = buffer.dataset()
    assert [item["next", "reward"] for item in dataset] == list(10 * data["next", "reward"][0])
    assert_same(dataset[-1], dataset[torch.tensor(3)])
    assert dataset[0].shape == ()
    for item, error in ((4, IndexError), (-5, IndexError), (0.5, TypeError)):
        with pytest.raises(error):
            dataset[item]


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("kind", ["memory", "memmap", "opened"])
def test_workers_give_each_step_of_a_subset_once(start, kind, tmp_path):
    storage = LazyMemmapStorage(40, ndim=2) if kind == "memmap" else None
    buffer = counted(storage=storage, generator=seeded())
    if kind == "opened":
        buffer.dumps(tmp_path)
        buffer = TrajectoryBuffer.open(tmp_path, offsets=buffer.offsets, generator=seeded())
    dataset = buffer.subset([1, 3]).dataset()
    batch = epoch(dataset, shuffle=True, num_workers=2, multiprocessing_context=start)
    batch = batch[batch["x"].argsort()]
    assert batch["x"].tolist() == [*range(10, 20), *range(30, 40)]
    assert batch["x_window"][9:11].tolist() == [[18, 19], [30, 31]]
    assert batch["task"] == ["task 1"] * 10 + ["task 3"] * 10
    assert torch.equal(batch["index_serial"], epoch(dataset)["index_serial"])


def test_samplers_and_wrappers_of_pytorch():
    dataset = counted(num_envs=3).dataset()
    parts = [epoch(dataset, sampler=DistributedSampler(dataset, 2, rank))["x"] for rank in (0, 1)]
    assert torch.cat(parts).sort().values.tolist() == list(range(40))
    weights = [float(item["task"] == "task 2") for item in dataset]
    assert set(epoch(dataset, sampler=WeightedRandomSampler(weights, 64))["task"]) == {"task 2"}
    (batch,) = DataLoader(ConcatDataset([dataset, dataset]), 80, collate_fn=dataset.collate)
    assert batch["x"].tolist() == list(range(40)) * 2
    assert epoch(pickle.loads(pickle.dumps(dataset)))["x"].tolist() == list(range(40))


class Sampling(torch.utils.data.Dataset):
    def __init__(self, buffer):
        self.buffer = buffer

    def __getitem__(self, item):
        return self.buffer.sample(16)["x"]


@pytest.mark.parametrize("start", STARTS)
def test_workers_draw_apart_and_anew_each_epoch(start):
    buffer = counted(goals=GOALS, generator=seeded())
    workers = {"num_workers": 2, "multiprocessing_context": start}
    one, other = DataLoader(Sampling(buffer), None, sampler=[0, 0], **workers)
    assert not torch.equal(one, other)

    def goals(seed):
        batches = epoch(buffer.dataset(), 16, sampler=[0] * 32, generator=seeded(seed), **workers)
        return batches["goal"].view(2, 16).tolist()

    first = goals(0)
    assert first[0] != first[1] and first == goals(0) != goals(1)


@pytest.mark.parametrize("shared", [False, True])
def test_it_raises_after_a_write(shared):
    world, buffer = World(1), TrajectoryBuffer(8, shared=shared)
    buffer.extend(world.rollout(8))
    dataset = buffer.dataset()
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(dataset, 8, sampler=range(8), collate_fn=dataset.collate, **options)
    (batch,) = loader if shared else [dataset[range(8)]]
    buffer.write_back(batch.set("latent", torch.ones(8)), "latent")
    assert dataset[0]["latent"] == 1
    buffer.extend(world.rollout(1))
    for use in (len, lambda x: x[0], pickle.dumps, lambda _: list(loader)):
        with pytest.raises(RuntimeError, match=r"dataset\(\) again"):
            use(dataset)


def test_a_data_loader_of_single_steps_gives_them_or_names_the_cure(tmp_path):
    dataset = TrajectoryBuffer.from_episodes([{"action": [4, 5], "reward": [0, 1]}]).dataset()
    with pytest.raises(TypeError, match="collate_fn=dataset.collate"):
        next(iter(torch.utils.data.DataLoader(dataset, batch_size=None)))
    steps = list(torch.utils.data.DataLoader(dataset, batch_size=None, collate_fn=dataset.collate))
    assert [step["action"].item() for step in steps] == [4, 5]
    assert [step["next", "reward"].item() for step in torch.stack(steps)] == [0, 1]
    torch.stack(steps).save(tmp_path / "steps"), steps[0].save(tmp_path / "step")
    assert TensorDict.load(tmp_path / "step")["action"] == 4
    assert len(TensorDict.load(tmp_path / "steps")) == 2
