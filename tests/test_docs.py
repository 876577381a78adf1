"""The README and the manual: their code runs, and what they name exists."""

import doctest
import inspect
import re
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import torchrl_traj
import torchrl_traj.gym
from tests.local_ray import local_ray

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


# The page on rsl_rl needs mjlab, and runs in tests/simulators.
RUN_HERE = [page for page in PAGES if blocks(page, "python") and page.name != "rsl_rl.md"]


@pytest.mark.parametrize(
    "page",
    [pytest.param(x, id=x.name, marks=[pytest.mark.slow] * (x.parent != ROOT)) for x in RUN_HERE],
)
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


MODULES = torchrl_traj, torchrl_traj.functional, torchrl_traj.read, torchrl_traj.gym
PUBLIC = [
    pytest.param(getattr(module, name), id=name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
]


@pytest.mark.parametrize("thing", PUBLIC)
def test_the_examples_of_a_public_name_and_of_its_methods_run(thing, doctest_namespace):
    """pytest's own search misses the methods, since their class gives the package as its module."""
    names = doctest_namespace | {thing.__name__: thing}
    found = doctest.DocTestFinder().find(thing, module=False, globs=names)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for test in found if inspect.isclass(thing) else ():
        runner.run(test)
    assert ">>>" in thing.__doc__ and not runner.failures


@pytest.mark.parametrize("thing", PUBLIC)
def test_the_reference_explains_every_argument(thing):
    functions = {thing: thing}
    if inspect.isclass(thing):
        methods = {name: getattr(thing, name) for name in vars(thing) if not name.startswith("_")}
        functions = {x: x for x in methods.values() if inspect.isroutine(x) and x.__doc__}
        functions[thing.__init__] = thing
    for function, documented in functions.items():
        arguments = inspect.signature(function).parameters.keys() - {"self"}
        if function.__qualname__ not in ("GAE.__init__", "VTrace.__init__", "Steps.__init__"):
            assert [x for x in arguments if x not in documented.__doc__] == [], function


def test_normalizing_stays_finite_where_a_component_never_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = blocks(ROOT / "docs/datasets.md", "python")[0], {}
    exec(code.replace("np.random.randn(n, 7)", "np.ones((n, 7))"), names)
    assert not names["inputs"].any()
