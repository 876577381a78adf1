"""Each example runs to its end. docs/learning.md has what full runs reach."""

import math
import os
import re
import subprocess
import sys

import pytest
import torch

from examples import (
    camera_policy,
    grpo,
    hindsight,
    offline_to_online,
    ppo,
    ppo_mujoco,
    ppo_reuse,
    r2d2,
    recurrent_ppo,
)
from tests.conftest import HAS_GPU, ON_GPU
from torchrl_traj import StandardizeTransform
from torchrl_traj.gym import VectorCollector

pytestmark = pytest.mark.slow


def evaluation_return(arguments, folder):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    label, value = result.stdout.splitlines()[-1].split(": ")
    assert label == "evaluation return"
    return float(value)


BRIEFLY = [
    "ppo_reuse.py --frames 2048 --env Pendulum-v1 --reuse random --epsilon 0.1",
    "a2c_vector_env.py --frames 1000",
    "dqn_history.py --frames 256 --prioritized",
    "impala.py --frames 1000",
    "ray_reuse.py --frames 1024",
]
TRAINED_BELOW = ["recurrent_ppo.py --frames 2048", "multi_agent_ppo.py --frames 2048"]
TRAINED_BELOW += ["r2d2.py --frames 2048", "action_chunks.py --epochs 1"]


@pytest.mark.parametrize(
    ("command", "device"),
    [(command, "cpu") for command in BRIEFLY]
    + [pytest.param(command, "cuda", marks=ON_GPU) for command in BRIEFLY + TRAINED_BELOW],
)
def test_it_runs(command, device, tmp_path, pytestconfig):
    script, *arguments = *command.split(), "--device", device
    needs = {"ray_reuse.py": "ray", "multi_agent_ppo.py": "vmas", "action_chunks.py": "minari"}
    pytest.importorskip(needs.get(script, "gymnasium"))
    script_path = pytestconfig.rootpath / "examples" / script
    assert math.isfinite(evaluation_return([script_path, *arguments], tmp_path))
    assert (tmp_path / "ppo_reuse.png").exists() == (script == "ppo_reuse.py")


def shuffle_advantages(example, monkeypatch):
    """The control of a PPO example: each step gets the advantage of another in its minibatch."""

    class Shuffling(StandardizeTransform):
        def forward(self, batch):
            advantage = super().forward(batch)["advantage"]
            return batch.set("advantage", advantage[torch.randperm(len(batch))])

    monkeypatch.setattr(example, "StandardizeTransform", Shuffling)


def test_plain_ppo_learns_only_from_its_own_advantages(real_device, monkeypatch):
    assert ppo.run(["--frames", "40000", "--device", real_device]) > 120
    shuffle_advantages(ppo, monkeypatch)
    assert ppo.run(["--frames", "40000"]) < 60


def test_the_main_example_learns_only_from_its_own_advantages(monkeypatch):
    args = ppo_reuse.parse(["--frames", "20000"])
    assert ppo_reuse.evaluate(ppo_reuse.train(args, progress=False)[0], args) > 150
    shuffle_advantages(ppo_reuse, monkeypatch)
    assert ppo_reuse.evaluate(ppo_reuse.train(args, progress=False)[0], args) < 100


def test_recurrent_ppo_learns_only_with_memory():
    assert recurrent_ppo.run(["--frames", "20000"]) > 0.7
    assert recurrent_ppo.run(["--frames", "20000", "--no-memory"]) < 0.35


def test_bit_flipping_is_learned_only_with_hindsight(real_device):
    assert hindsight.run(["--frames", "30000", "--device", real_device]) > 0.8
    assert hindsight.run(["--frames", "30000", "--keep", "1"]) < 0.1


def test_sac_learns_from_a_mix(real_device, monkeypatch):
    """It gets a tenth of the usual online steps for each update, too few without the dataset."""

    def fewer_steps(envs, policy, frames_per_batch, **options):
        is_online = frames_per_batch == offline_to_online.UPDATES
        frames_per_batch = 1 if is_online else frames_per_batch
        return VectorCollector(envs, policy, frames_per_batch=frames_per_batch, **options)

    monkeypatch.setattr(offline_to_online, "VectorCollector", fewer_steps)
    monkeypatch.setattr(offline_to_online, "TRIAL_EVERY", 20)
    assert offline_to_online.run(["--frames", "240", "--device", real_device]) <= 240
    assert offline_to_online.run(["--frames", "240", "--offline", "0"]) == math.inf


def test_r2d2_learns_only_with_memory():
    assert r2d2.run(["--frames", "24000"]) > 80
    assert r2d2.run(["--frames", "24000", "--no-memory"]) < 60


def test_action_chunks_are_learned_from_a_minari_dataset(monkeypatch):
    pytest.importorskip("minari")
    from examples import action_chunks

    monkeypatch.setenv("MINARI_DATASETS_PATH", "")  # The example sets it.
    validation_loss, mean_return = action_chunks.run(["--epochs", "8"])
    assert mean_return > 400
    assert validation_loss < 0.9 * action_chunks.run(["--epochs", "8", "--deaf"])[0]


def test_grpo_learns_only_from_its_own_advantages():
    assert grpo.run(["--frames", "60000"]) > 300
    assert grpo.run(["--frames", "20000", "--shuffled"]) < 100


def test_the_camera_policy_learns_only_with_images():
    assert camera_policy.run([])[1] > 0.9
    assert camera_policy.run(["--blind"])[1] < 0.4


def test_multi_agent_ppo_learns_only_with_sight():
    pytest.importorskip("vmas")
    from examples import multi_agent_ppo

    assert multi_agent_ppo.run(["--frames", "17000"]) > 1.5
    assert multi_agent_ppo.run(["--frames", "17000", "--blind"]) < 0.5


@pytest.mark.skipif(HAS_GPU, reason="it runs on the GPU")
def test_the_main_example_runs_on_the_second_device(tmp_path, pytestconfig):
    script = ["-m", "tests.second_device", "examples/ppo_reuse.py", "--device", "other"]
    options = ["--frames", "1024", "--epochs", "1", "--picture", tmp_path / "curve.png"]
    assert evaluation_return([*script, *options], pytestconfig.rootpath) >= 8


def test_exploration_records_the_probability_of_what_it_does():
    envs = ppo_reuse.make_envs("CartPole-v1")
    actor = ppo_reuse.make_models(envs, "cpu")[0]
    *_, weight, bias = actor.parameters()
    weight.data.zero_()
    bias.data = torch.tensor([0.9, 0.1]).log()
    explorer = ppo_reuse.Explorer(actor, envs, 0.4)
    data = next(iter(VectorCollector(envs, explorer, frames_per_batch=3200, seed=0)))
    expected = torch.tensor([0.74, 0.26])[data["action"]]
    torch.testing.assert_close(data["action_log_prob"].exp(), expected)
    assert data["action"].float().mean() == pytest.approx(0.26, abs=0.03)


def test_mujoco_ppo_learns_and_resumes_where_it_was_stopped(tmp_path, monkeypatch):
    arguments = ["--env", "InvertedPendulum-v5", "--frames", "24576", "--out", str(tmp_path)]
    monkeypatch.setattr(ppo_mujoco, "EVALUATE_EVERY", 4)
    evaluate, calls = ppo_mujoco.evaluate, []

    def stopped_once(*args, **kwargs):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return evaluate(*args, **kwargs)

    monkeypatch.setattr(ppo_mujoco, "evaluate", stopped_once)
    with pytest.raises(KeyboardInterrupt):
        ppo_mujoco.run(arguments)
    scores = ppo_mujoco.run(arguments)
    (folder,) = tmp_path.iterdir()
    curve = torch.load(folder / "checkpoint.pt")["curves"]["evaluation"]
    assert [frames for frames, _ in curve] == [8192, 16384, 24576] and len(calls) == 4
    assert scores["last 100 training episodes"] > 30 and (folder / "curve.png").exists()
    shuffle_advantages(ppo_mujoco, monkeypatch)
    control = ppo_mujoco.run([*arguments[:-1], str(tmp_path / "control")])
    assert control["last 100 training episodes"] < 20


def test_a_language_model_learns_to_use_a_word(pytestconfig):
    """``make test-slow`` has fetched the model. Before training, it is the control."""
    pytest.importorskip("transformers")
    script = pytestconfig.rootpath / "examples/grpo_language.py"
    command = [sys.executable, script, "--iterations", "10", "--reuse", "topk"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=offline)
    assert result.returncode == 0, result.stderr[-3000:]
    before, after = map(float, re.findall(r"\d\.\d+", result.stdout.splitlines()[-1]))
    assert before < 0.2 and after > 0.3
