"""A Ray that listens on loopback alone, and contacts no other machine."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def local_ray():
    """``conftest.py`` has told Ray, before it was imported, that there are no clusters."""
    ray = pytest.importorskip("ray")
    with tempfile.TemporaryDirectory() as home:
        # Unless its home describes a cluster, Ray asks the cloud metadata services where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOME", home)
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
