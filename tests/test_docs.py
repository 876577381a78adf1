"""The README and the manual: their code runs, and what they name exists."""

import re
import shlex
import subprocess
from pathlib import Path

import gymnasium
import pytest
import torch
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictSequential
from torchrl.modules import LSTMModule, QValueActor, ValueOperator
from torchrl.objectives import ClipPPOLoss, DQNLoss

from tests import api_reference
from tests.world import discrete_actor

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def lstm(name):
    states = [f"{name}_h", f"{name}_c"]
    following = [("next", state) for state in states]
    return LSTMModule(4, 4, in_keys=["observation", *states], out_keys=["features", *following])


def what_the_readme_assumes():
    actor, critic = discrete_actor(torch.nn.Linear(4, 2)), ValueOperator(torch.nn.Linear(4, 1))
    network = torch.nn.Sequential(torch.nn.Flatten(-2), torch.nn.Linear(16, 2))
    greedy = QValueActor(network, in_keys=["observation_history"], action_space="categorical")
    return {
        "envs": gymnasium.make_vec("CartPole-v1", 4, "sync", {"autoreset_mode": "SameStep"}),
        "actor": actor,
        "critic": critic,
        "lstm_critic": TensorDictSequential(
            lstm("critic"), ValueOperator(torch.nn.Linear(4, 1), ["features"])
        ),
        "lstm_actor": ProbabilisticTensorDictSequential(
            lstm("actor"), *discrete_actor(torch.nn.Linear(4, 2), "features").module
        ),
        "ppo_loss": ClipPPOLoss(actor, critic),
        "dqn_loss": DQNLoss(greedy, action_space="categorical", delay_value=False),
    }


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = what_the_readme_assumes() if page.name == "README.md" else {}
    for code in blocks(page, "python"):
        if "service_backend" in code:
            pytest.importorskip("ray")
        exec(compile(code, page.name, "exec"), names)
    if page.name == "README.md":
        assert names["terms"]["loss_objective"].isfinite() and names["slices"]["advantage"].any()
        assert all(x.grad.any() for x in names["dqn_loss"].parameters())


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
    names = set(module.__all__) - {"functional"}
    assert [name for name in names if ">>>" not in getattr(module, name).__doc__] == []
