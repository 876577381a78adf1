import collections
import subprocess
import sys

import pytest


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles(architecture, pytestconfig, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.functional.compile_for_gpu", architecture]
    result = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert result.returncode == 0, result.stderr[-3000:]
    assert collections.Counter(result.stdout.split()) == {"ratio": 3, "lanes": 4, "tiles": 12}
