import collections
import subprocess
import sys

import pytest


@pytest.mark.parametrize("architecture", ["80", "90"])
@pytest.mark.slow
def test_every_kernel_compiles(architecture, pytestconfig, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpu", architecture]
    result = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = [line.split() for line in result.stdout.splitlines()]
    once = dict.fromkeys(
        ["ratio", "lay_out", "note", "gather", "copy", "mark", "keep", "reweigh", "pick"], 1
    )
    assert collections.Counter(name for name, *_ in kernels) == once | {"scan": 7, "draw": 2}
    # GAE over rows of 128, 100 and 1,000 steps. The rest are flags, loaded four to a word.
    assert all(int(vectors) > 2 * int(words) for _, vectors, words in kernels[:3])
