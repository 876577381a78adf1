"""``loader(num_minibatches=)``."""

import datetime
import os
import pickle

import pytest
import torch
from torch import distributed, multiprocessing

from tests.world import MASK, World, uids
from torchrl_traj import TrajectoryBuffer


def wrapped(seed=0, device="cpu"):
    world, buffer = World(4, seed, padding=0.05), TrajectoryBuffer(200, device=device)
    for _ in range(2):
        buffer.extend(newest := world.rollout(32))
    return buffer, newest


@pytest.mark.parametrize("slicing", [{}, {"slice_len": 4}])
def test_every_step_is_served_in_exactly_so_many_batches(slicing, backend_device):
    buffer, newest = wrapped(device=backend_device)
    loader = buffer.loader(num_minibatches=5, reuse="none", **slicing)
    batches = list(loader)
    assert len(pickle.loads(pickle.dumps(loader))) == len(batches) == 5
    assert max(map(len, batches)) - min(map(len, batches)) <= 1
    served = [uid for batch in batches for uid in uids(batch[batch[MASK]])]
    assert sorted(served) == sorted(uids(newest[newest[MASK]]))


def test_bad_counts():
    buffer, _ = wrapped()
    with pytest.raises(ValueError, match="not both"):
        buffer.loader(8, num_minibatches=2)
    with pytest.raises(ValueError, match="num_minibatches=500 is too many"):
        buffer.loader(num_minibatches=500)


def train(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group(
        "gloo", f"file://{folder}/group", timeout, world_size=2, rank=rank
    )
    buffer, model = (
        wrapped(seed=rank)[0],
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    for batch in buffer.loader(num_minibatches=4, reuse="none", slice_len=4):
        optimizer.zero_grad()
        model(batch["observation"])[batch[MASK]].square().mean().backward()
        optimizer.step()
    by_size = len(buffer.loader(4, reuse="none", slice_len=4))
    torch.save((by_size, model.module.weight.data), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ddp_processes_stay_in_step(tmp_path):
    multiprocessing.spawn(train, (tmp_path,), nprocs=2)
    (count, weight), (other_count, other_weight) = [
        torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)
    ]
    assert count != other_count and torch.equal(weight, other_weight)
