import ast
import graphlib
import io
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchrl_traj
from torchrl_traj import GAETransform, HistoryWindows, Keys, NStep, StepSampler, TrajectoryBuffer

# A room imports only from the lines above its own.
LEVELS = [
    {"checks", "disk", "compat"},
    {"keys", "saving"},
    {"text"},
    {"tensors"},
    {"kernels", "observations"},
    {"functional", "skipping"},
    {"ring"},
    {"goals"},
    {"store"},
    {"samplers", "windows", "transforms"},
    {"scoring", "checkpoint", "recorder", "groups"},
    {"subject"},
    {"advantages", "datasets"},
    {"buffer"},
    {"mixing", "inspection", "gym", "migrations"},
    {"read"},
    {"__init__"},
]
ROOT = Path(torchrl_traj.__file__).parent
TREES = {
    file.relative_to(ROOT).with_suffix("").parts: ast.parse(file.read_text())
    for file in ROOT.rglob("*.py")
}

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["gymnasium", "matplotlib", "ray", "tqdm"]))
import torchrl_traj
assert "numba" not in sys.modules
for use in (
    lambda: __import__("torchrl_traj.gym"),
    lambda: torchrl_traj.plot(None),
    lambda: torchrl_traj.TrajectoryBuffer(9, service_backend="ray"),
):
    try:
        use()
    except ImportError as error:
        print(error)
"""


def imports(tree):
    """The package's own modules that a file imports, at any depth."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torchrl_traj"):
            parent = tuple(node.module.split(".")[1:])
            for alias in node.names:
                child = (*parent, alias.name)
                choices = child, (*child, "__init__"), parent, (*parent, "__init__")
                yield next(module for module in choices if module in TREES)


def test_imports_point_one_way():
    level = {name: number for number, names in enumerate(LEVELS) for name in names}
    for module, tree in TREES.items():
        for other in imports(tree):
            if other[0] != module[0]:
                lower, upper = [level[x[0]] for x in (other, module)]
                assert lower < upper, f"{module} imports {other}"


def test_imports_have_no_circle():
    graph = {module: set(imports(tree)) for module, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_the_version_is_one():
    assert (
        f'\nversion = "{torchrl_traj.__version__}"' in (ROOT.parent / "pyproject.toml").read_text()
    )
    assert f"\n## {torchrl_traj.__version__}" in (ROOT.parent / "CHANGELOG.md").read_text()


def test_a_pickle_names_public_classes_by_the_package():
    options = {"sampler": StepSampler(), "n_step": NStep(2, 0.9), "keys": Keys(value="v")}
    buffer = TrajectoryBuffer(9, history=HistoryWindows({"observation": 2}), **options)
    named = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickle.dumps((buffer, GAETransform(0.9, 0.9))))).load()
    public = {(module, name) for module, name in named if name in torchrl_traj.__all__}
    assert {module for module, _ in public} == {"torchrl_traj"} and len(public) >= 6


@pytest.mark.slow
def test_the_core_needs_no_extra_and_names_a_missing_one():
    result = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert re.findall(r"the '(\w+)' extra", result.stdout) == ["gym", "plot", "ray"], result.stderr


WITHOUT_LINUX = """
import os, pathlib, sys, tempfile
import torch, torchrl, numba
sys.modules["fcntl"] = None
del os.fork, os.register_at_fork
exists = pathlib.Path.exists
pathlib.Path.exists = lambda path: not str(path).startswith(("/proc", "/sys")) and exists(path)
from tests.world import World, make_buffer
for memmap in (False, True):
    buffer = make_buffer("ours", 20, memmap=memmap, store_once=["observation"])
    buffer.extend(World(2).rollout(4))
    with tempfile.TemporaryDirectory() as folder:
        buffer.dumps(folder), buffer.loads(folder)
    print(len(buffer.copy().sample(3)))
try:
    buffer.share()
except ValueError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_plain_buffer_needs_nothing_of_linux(pytestconfig):
    command = [sys.executable, "-c", WITHOUT_LINUX]
    result = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert re.findall("^3$|no flock", result.stdout, re.MULTILINE) == ["3", "3", "no flock"], (
        result.stderr
    )
