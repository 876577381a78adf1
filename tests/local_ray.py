"""A Ray that listens on loopback alone, and contacts no other machine."""

import functools
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


@functools.cache
def _home():
    """Unless its home describes a cluster, Ray asks the cloud metadata services where it runs.

    One folder serves the whole process, since Ray remembers the access token that it put there.
    """
    home = tempfile.TemporaryDirectory()
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    return home


@contextmanager
def local_ray():
    """``conftest.py`` has told Ray, before it was imported, that there are no clusters."""
    ray = pytest.importorskip("ray")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", _home().name)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        ray.init(
            "local",
            num_cpus=5,
            object_store_memory=200 << 20,
            include_dashboard=False,
            log_to_driver=False,
        )
        try:
            yield ray
        finally:
            ray.shutdown()
