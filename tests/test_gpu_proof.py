"""``make gpu``, without a GPU."""

import signal
import subprocess
import sys
import time

import pytest

from tests.conftest import HAS_GPU

pytestmark = [pytest.mark.slow, pytest.mark.skipif(HAS_GPU, reason="make gpu runs the real thing")]


@pytest.fixture
def command(pytestconfig, tmp_path):
    pytest.importorskip("triton")
    return [sys.executable, pytestconfig.rootpath / "benchmarks/gpu.py", "--out", tmp_path]


def test_without_a_gpu_it_says_so_and_fails(command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "There is no GPU" in result.stderr


def test_a_rehearsal_runs_every_stage_and_names_the_peers_that_it_lacks(command, tmp_path):
    result = subprocess.run([*command, "--rehearsal"], capture_output=True, text=True)
    report = (tmp_path / "gpu.md").read_text()
    assert result.returncode == 0 and report.count("| passed |") == 6, report
    for words in (
        "triton 3.",
        "evaluation return",
        "gae / copy",
        "stacks of",
        "of its PPO iteration",
        "of its tiny TD3 iteration",
        "mjlab is not installed",
    ):
        assert words in report
    assert "rl_triton was not run" in report and "fast_td3_utils was not run" in report


WITHOUT_OPTIONAL_PACKAGES = """
import os, sys, pytest
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # zarr brings a plugin.
names = "ale_py av envpool h5py minari mujoco pyarrow ray scipy vmas zarr"
sys.modules.update(dict.fromkeys(names.split()))
sys.exit(pytest.main(["-q", "--collect-only", "-m", "cuda and not slow"]))
"""


def test_its_tests_need_no_package_beyond_those_of_the_main_example(pytestconfig):
    command = [sys.executable, "-c", WITHOUT_OPTIONAL_PACKAGES]
    result = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert result.returncode == 0 and "test_out.py" in result.stdout, result.stdout[-3000:]


def test_a_run_that_is_stopped_keeps_its_report(command, tmp_path):
    with subprocess.Popen([*command, "--rehearsal"], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "gpu.md").exists():
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
    report = (tmp_path / "gpu.md").read_text()
    assert process.returncode == 1 and "| stopped |" in report and "| not run |" in report
