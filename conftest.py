"""Settings for every test, and the names that docstring examples use."""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

os.environ.setdefault("MPLBACKEND", "Agg")
# This keeps Ray on loopback, on Linux too. Ray reads it on import, and TorchRL imports Ray.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
if not torch.cuda.is_available():
    # Triton reads it on import, and TorchRL imports Triton.
    os.environ.setdefault("TRITON_INTERPRET", "1")

from tensordict import TensorDict

import torchrl_traj

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
# Shrinking a failure can take many minutes, so only the long profile does.
_UNSHRUNK = Phase.explicit, Phase.generate
settings.register_profile("quick", max_examples=30, derandomize=True, phases=_UNSHRUNK, **_COMMON)
settings.register_profile("long", max_examples=500, **_COMMON)
settings.load_profile("quick")


def rollout(lanes, steps):
    """One unfinished episode a lane, with observations 1, 2, ... and rewards of 1."""
    observation = torch.arange(1.0, steps + 1).expand(lanes, steps).unsqueeze(-1)
    done = torch.zeros(lanes, steps, 1, dtype=torch.bool)
    after = {"observation": observation + 1, "reward": torch.ones(lanes, steps, 1), "done": done}
    return TensorDict(observation=observation.clone(), next=after, batch_size=[lanes, steps])


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    # TorchRL's parallel collectors change the number of threads when they shut down. With more
    # threads than cores, two tests that train side by side take fifty times as long.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    public = {name: getattr(torchrl_traj, name) for name in torchrl_traj.__all__}
    doctest_namespace.update(public, torch=torch, TensorDict=TensorDict, rollout=rollout)
