"""Each example runs to its end. docs/learning.md has what full runs reach."""

import math
import subprocess
import sys

import pytest
import torch

from examples import ppo_reuse


@pytest.mark.parametrize(
    "command",
    [
        "ppo_reuse.py --frames 2048 --env Pendulum-v1 --reuse random --epsilon 0.1",
        "a2c_vector_env.py --frames 1000",
        "recurrent_slices.py --frames 2048",
        "dqn_history.py --frames 256",
        "impala.py --frames 1000",
        "ray_reuse.py --frames 1024",
    ],
)
def test_it_runs(command, tmp_path, pytestconfig):
    script, *arguments = command.split()
    if script == "ray_reuse.py":
        pytest.importorskip("ray")
    result = subprocess.run(
        [sys.executable, pytestconfig.rootpath / "examples" / script, *arguments],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    label, value = result.stdout.splitlines()[-1].split(": ")
    assert label == "evaluation return" and math.isfinite(float(value))
    assert (tmp_path / "ppo_reuse.png").exists() == (script == "ppo_reuse.py")


def test_the_main_example_learns():
    args = ppo_reuse.parse(["--frames", "20000"])
    assert ppo_reuse.evaluate(ppo_reuse.train(args, progress=False)[0], args) > 150


def test_exploration_records_the_probability_of_what_it_does():
    env = ppo_reuse.make_env("CartPole-v1", "cpu", 0)
    actor = ppo_reuse.make_models(env)[0]
    *_, weight, bias = actor.parameters()
    weight.data.zero_()
    bias.data = torch.tensor([0.9, 0.1]).log()
    data = env.rollout(200, ppo_reuse.Explorer(actor, env, 0.4), break_when_any_done=False)
    expected = torch.tensor([0.74, 0.26])[data["action"]]
    torch.testing.assert_close(data["action_log_prob"].exp(), expected)
    assert data["action"].float().mean() == pytest.approx(0.26, abs=0.03)
