"""What users of the second release, cfb1dab, could have saved beside what the first had.

``second_release.zip`` was written by that release, by running this module.
Never regenerate it.
"""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import torch

from tests.released.scenarios import signatures, torch_saved
from tests.world import World, make_buffer, seeded
from torchrl_traj import (
    FutureWindows,
    HistoryWindows,
    NStep,
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    StepSampler,
    episodes,
    trajectories,
)

BUFFERS = {
    "priorities": ("ours", lambda: {"sampler": PrioritizedStepSampler(), "n_step": NStep(2, 0.5)}),
    "slice_priorities": (
        "ours",
        lambda: {"sampler": PrioritizedTrajectorySliceSampler(2, pad=True)},
    ),
    "stock_priorities": ("tensordict", lambda: {"sampler": PrioritizedStepSampler(0.9, 0.7)}),
    "future": (
        "ours",
        lambda: {"sampler": StepSampler(False), "future": FutureWindows({"action": 3})},
    ),
    "write_back": ("ours", lambda: {"sampler": StepSampler(False)}),
    "dataset": ("ours", lambda: {"history": HistoryWindows({"observation": 2}), "num_envs": 2}),
}


def empty_buffer(name, seed):
    kind, options = BUFFERS[name]
    return make_buffer(kind, 24, batch_size=4, generator=seeded(seed), **options())


def in_mid_run(name):
    buffer, world = empty_buffer(name, 0), World(2, seed=5, padding=0.1)
    for steps in (8, 7):
        buffer.extend(world.rollout(steps))
    if name == "dataset":
        buffer.add_episodes(episodes(World(1, ending=0.4).rollout(9)))
    batch = buffer.sample()
    batch["td_error"] = batch["latent"] = batch["action"].float()
    if "priorities" in name:
        buffer.update_tensordict_priority(batch)
    if name == "write_back":
        buffer.write_back(batch, "latent")
    return buffer


def observe(name, buffer):
    """All that it holds, its next draws, and what it makes of one more write."""
    seen = [trajectories(buffer), buffer.sample(), buffer.sample()]
    buffer.extend(
        World(2, seed=6, padding=0.1).rollout(3),
        **{"continues": True} if hasattr(buffer, "sizes") else {},
    )
    seen += [trajectories(buffer)]
    return [dict(data.items(True, True)) for data in seen] + [getattr(buffer, "sizes", [])]


def main():
    root = Path(tempfile.mkdtemp())
    for name in BUFFERS:
        (folder := root / name).mkdir()
        buffer = in_mid_run(name)
        buffer.dumps(folder / "dumps")
        (folder / "state_dict").write_bytes(torch_saved(buffer.state_dict()))
        (folder / "pickle").write_bytes(pickle.dumps(buffer))
        (folder / "seen").write_bytes(torch_saved(observe(name, buffer)))
    loader = in_mid_run("write_back").loader(4, reuse="none", slice_len=2, burn_in=1)
    (root / "loader.pickle").write_bytes(pickle.dumps(loader))
    (root / "loader.seen").write_bytes(
        torch_saved([dict(x.items(True, True)) for x in loader] + [0])
    )
    (root / "signatures.json").write_text(json.dumps(signatures()))
    shutil.make_archive("second_release", "zip", root)


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
