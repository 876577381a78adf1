"""The README and the manual: their code runs, and what they name exists."""

import re
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests import api_reference
from tests.local_ray import local_ray

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


# The page on rsl_rl needs mjlab, and runs in tests/simulators.
RUN_HERE = [page for page in PAGES if blocks(page, "python") and page.name != "rsl_rl.md"]


@pytest.mark.parametrize("page", RUN_HERE, ids=lambda p: p.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks(page, "python"):
        with local_ray() if "ray.init" in code else nullcontext():
            exec(compile(code, page.name, "exec"), names)


@pytest.mark.slow
def test_the_first_program_runs_as_it_stands(tmp_path):
    (tmp_path / "first.py").write_text(blocks(ROOT / "README.md", "python")[0])
    result = subprocess.run(
        [sys.executable, "first.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0 and "loss_objective" in result.stdout, result.stderr


@every_page
def test_commands_and_links_lead_somewhere(page):
    """The commands install and train for minutes, so they are only resolved."""
    for line in "".join(blocks(page, "sh")).splitlines():
        program, target, *rest = shlex.split(line, comments=True)
        if program == "make":
            subprocess.run(["make", "-n", target, *rest], cwd=ROOT, check=True, capture_output=True)
        elif program == "pip":
            assert f"\n{rest[-1].strip('.[]')} = [" in (ROOT / "pyproject.toml").read_text()
        else:
            assert program == "python" and (ROOT / target).is_file()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [title.lower().replace("`", "").replace(" ", "-") for title in titles]


def test_the_reference_is_up_to_date():
    assert api_reference.PAGE.read_text() == api_reference.page(), "python -m tests.api_reference"


@pytest.mark.parametrize("module", api_reference.MODULES)
def test_every_public_name_has_an_example(module):
    names = set(module.__all__) - {"functional", "read"}
    assert [name for name in names if ">>>" not in getattr(module, name).__doc__] == []


def test_normalizing_stays_finite_where_a_component_never_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = blocks(ROOT / "docs/datasets.md", "python")[0], {}
    exec(code.replace("np.random.randn(n, 7)", "np.ones((n, 7))"), names)
    assert not names["inputs"].any()
