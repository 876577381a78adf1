import re
import subprocess
import sys
from pathlib import Path

import torchrl_traj

LEVELS = [
    {"_checks", "_state"},
    {"kernels"},
    {"ring", "functional"},
    {"samplers", "windows", "transforms"},
    {"buffer", "recording"},
    {"inspection", "gym"},
    {"__init__"},
]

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


def test_imports_point_one_way():
    root = Path(torchrl_traj.__file__).parent
    level = {name: number for number, names in enumerate(LEVELS) for name in names}
    for file in root.rglob("*.py"):
        own = file.relative_to(root).parts[0].removesuffix(".py")
        for other in re.findall(
            r"^\s*from torchrl_traj(?:\.| import )(\w+)", file.read_text(), re.M
        ):
            assert other == own or level[other] < level[own], f"{file.name} imports {other}"


def test_the_core_needs_no_extra_and_names_a_missing_one():
    result = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert re.findall(r"the '(\w+)' extra", result.stdout) == ["gym", "plot", "ray"], result.stderr
