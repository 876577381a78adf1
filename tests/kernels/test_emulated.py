"""Every test of the Triton back end again, on the code that Triton compiles for a GPU."""

import subprocess
import sys

import pytest

from tests.conftest import HAS_GPU


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="they run on the GPU itself")
@pytest.mark.parametrize("options", ["--architecture 90", "--architecture 80 --reverse-blocks"])
def test_the_compiled_kernels_are_right_and_free_of_races(options, pytestconfig, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET")
    # The plugin chooses among these files. The simulators' tests need another environment.
    files = (pytestconfig.rootpath / "tests").rglob("test_*.py")
    files = [file for file in files if file.parent.name != "simulators"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "tests.emulator.plugin",
        *options.split(),
    ]
    command += ["-W", "error:::triton", "-p", "no:cacheprovider", *sorted(files)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
