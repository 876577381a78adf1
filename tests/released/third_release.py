"""What users of the third release, 5d59d52, could have saved beside what the second had.

``third_release.zip`` was written by that release, by running this module.
Never regenerate it.
"""

import pickle
import shutil
import tempfile
from pathlib import Path

import torch
from torchrl.data import SamplerWithoutReplacement

from tests.released.scenarios import torch_saved
from tests.world import World, make_buffer, seeded
from torchrl_traj import (
    Goal,
    MixedBuffer,
    NStep,
    PrioritizedStepSampler,
    StepSampler,
    TrajectoryBuffer,
    episodes,
    trajectories,
)

BUFFERS = {
    "text": lambda: {"store_once": ["observation"], "sampler": StepSampler(False)},
    "goals": lambda: {"goals": {"goal": Goal("observation", future=1)}, "n_step": NStep(2, 0.5)},
    "mix": lambda: {"sampler": PrioritizedStepSampler()},
}


def empty_buffer(name, seed):
    def make(kind, **options):
        return make_buffer(kind, 24, batch_size=4, generator=seeded(seed), **options)

    buffer = make("ours", **BUFFERS[name]())
    if name != "mix":
        return buffer
    members = {
        "prioritized": buffer,
        "epochs": make("ours", sampler=SamplerWithoutReplacement()),
        "stock": make("tensordict"),
    }
    shares = {"prioritized": 1 - 2 / (seed + 3), "epochs": 1 / (seed + 3), "stock": 1 / (seed + 3)}
    return MixedBuffer(members, shares, batch_size=12, generator=seeded(seed))


def members(buffer):
    return list(buffer.buffers.values()) if isinstance(buffer, MixedBuffer) else [buffer]


def in_mid_run(name):
    buffer = empty_buffer(name, 0)
    for seed, member in enumerate(members(buffer)):
        world = World(2, seed=seed, ending=0.3)
        for steps in (8, 7):
            data = world.rollout(steps)
            member.extend(data.set_non_tensor("task", f"größe {steps}") if name == "text" else data)
    batch = buffer.sample()
    if name == "mix":
        buffer.update_tensordict_priority(batch.set("td_error", batch["action"].float()))
    return buffer


def as_tensors(data):
    entries = dict(data.exclude("task").items(True, True))
    if "task" in data:
        entries["task"] = torch.tensor(list(repr(data.get("task").tolist()).encode()))
    return entries


def observe(name, buffer):
    """All that each member holds, and its next draws."""
    seen = [data for x in members(buffer) for data in (trajectories(x), x.sample(), x.sample())]
    return [*map(as_tensors, seen), dict(getattr(buffer, "shares", {}))]


def observe_subset(subset):
    return sorted(episode["action"].tolist() for episode in episodes(subset))


def main():
    root = Path(tempfile.mkdtemp())
    for name in BUFFERS:
        (folder := root / name).mkdir()
        buffer = in_mid_run(name)
        buffer.dumps(folder / "dumps")
        (folder / "state_dict").write_bytes(torch_saved(buffer.state_dict()))
        (folder / "pickle").write_bytes(pickle.dumps(buffer))
        (folder / "seen").write_bytes(torch_saved(observe(name, buffer)))
    given = [{"action": [n] * n} for n in (3, 1, 4, 2, 5)]
    subset = TrajectoryBuffer.from_episodes(given, num_envs=2).subset([1, 4])
    (root / "subset.pickle").write_bytes(pickle.dumps(subset))
    (root / "subset.seen").write_bytes(torch_saved(observe_subset(subset)))
    shutil.make_archive("third_release", "zip", root)


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
