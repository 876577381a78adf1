"""What users of the fourth release, d17e433, could have saved beside what the third had.

``fourth_release.zip`` was written by that release, by running this module.
Never regenerate it.
"""

import pickle
import shutil
import tempfile
from pathlib import Path

import gymnasium
import torch

from tests.released import third_release
from tests.released.scenarios import torch_saved
from tests.world import World, make_buffer, seeded
from torchrl_traj import (
    GAE,
    Keys,
    MixedBuffer,
    NStep,
    PrioritizedStepSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    trajectories,
)
from torchrl_traj.gym import VectorCollector


def ours(seed, **options):
    return make_buffer("ours", 24, batch_size=4, generator=seeded(seed), **options)


def filled(buffer, seed=0):
    """It wraps, and the seam between its two writes is cut in our buffers."""
    for world, steps in ((seed, 8), (seed + 1, 7)):
        buffer.extend(World(2, seed=world, ending=0.1).rollout(steps))
    return buffer


def mix_with_read_only_members(seed):
    filled(ours(0), 5).dumps(folder := tempfile.mkdtemp())
    members = {
        "opened": TrajectoryBuffer.open(folder, batch_size=4, generator=seeded(1)),
        "subset": filled(ours(2), 7).subset([0, 2]),
        "online": ours(seed, sampler=PrioritizedStepSampler()),
    }
    shutil.rmtree(folder)  # What is mapped outlasts its files.
    shares = {"opened": 0.25, "subset": 1 / (seed + 4), "online": 0.75 - 1 / (seed + 4)}
    return MixedBuffer(members, shares, writes_to="online", batch_size=10, generator=seeded(seed))


BUFFERS = {
    "offsets": lambda seed: ours(
        seed, offsets={"action": [-1, 2]}, n_step=NStep(2, 0.5), keys=Keys(traj_ids=None)
    ),
    "stock with slices": lambda seed: make_buffer(
        "tensordict", 24, batch_size=4, generator=seeded(seed), sampler=TrajectorySliceSampler(2)
    ),
    "mix with read-only members": mix_with_read_only_members,
}


def empty_buffer(name, seed):
    return BUFFERS[name](seed)


def in_mid_run(name):
    """Only the members that can change have drawn, since that release saved no others."""
    buffer = filled(empty_buffer(name, 0))
    drawing = third_release.members(buffer)[-1]
    batch = drawing.sample()
    drawing.update_tensordict_priority(batch.set("td_error", batch["action"].float()))
    return buffer


def observe(name, buffer):
    """All that each member holds, and the next draws."""
    seen = [*map(trajectories, third_release.members(buffer)), buffer.sample(), buffer.sample()]
    seen = [data.exclude("index_serial") for data in seen]
    return [*map(third_release.as_tensors, seen), dict(getattr(buffer, "shares", {}))]


def collector():
    return VectorCollector(gymnasium.make_vec("CartPole-v1", 2, "sync"), frames_per_batch=8, seed=0)


def main():
    root = Path(tempfile.mkdtemp())
    for name in BUFFERS:
        (folder := root / name).mkdir()
        buffer = in_mid_run(name)
        buffer.dumps(folder / "dumps")
        (folder / "state_dict").write_bytes(torch_saved(buffer.state_dict()))
        (folder / "pickle").write_bytes(pickle.dumps(buffer))
        (folder / "seen").write_bytes(torch_saved(observe(name, buffer)))
    next(iter(saved := collector()))
    (root / "collector.state_dict").write_bytes(torch_saved(saved.state_dict()))
    estimator = GAE(gamma=0.5, lmbda=1.0, value_network=None)
    (root / "gae.pickle").write_bytes(pickle.dumps(estimator))
    shutil.make_archive("fourth_release", "zip", root)


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
