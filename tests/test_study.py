"""The study of reuse trains what the manual's recipe trains, and measures what it says."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

pytest.importorskip("scipy")

from benchmarks.harness import markdown
from benchmarks.reuse import agent as agents
from benchmarks.reuse import ledger, measure, report, tasks, training, tuning
from benchmarks.reuse.training import Run, Settings

SETTINGS = Settings(512, 4, 1e-3, 0.2, "drift", 4)


class Network(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = torch.nn.Parameter(weights.clone())

    def forward(self, observation):
        output, log_std = agents.network(self.weights, observation)
        return output, log_std.expand_as(output)


@pytest.mark.parametrize("discrete", [False, True])
def test_the_update_is_that_of_the_stock_loss_and_optimizer(discrete):
    torch.manual_seed(0)
    agent, names = agents.Agent(5, 3, discrete), ["output", "log_std"]
    networks = [Network(weights) for weights in agent.weights]
    actor = ProbabilisticActor(
        TensorDictModule(networks[0], ["observation"], names),
        in_keys=names,
        distribution_class=agents.categorical if discrete else agents.gaussian,
        return_log_prob=True,
    )
    critic = TensorDictModule(networks[1], ["observation"], ["state_value", "_"])
    loss = ClipPPOLoss(actor, critic, clip_epsilon=0.1, entropy_bonus=False, loss_critic_type="l2")
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3)

    for _ in range(3):
        observation = torch.randn(64, 5)
        action = agent.act(observation)
        old = agent.log_prob(observation, action) + 0.2 * torch.randn(64)
        advantage, target, rho = torch.randn(64) + 1, torch.randn(64), torch.rand(64) * 2
        batch = agents.Minibatch(observation, action, old, advantage, target, rho, torch.ones(64))
        with torch.compiler.set_stance("force_eager"):
            agent.learn(batch, torch.tensor([1e-3, 1e-3, 0.1]))

        scaled = (advantage - advantage.mean()) / advantage.std() * rho
        entries = {"observation": observation, "action": action, "action_log_prob": old}
        entries |= {"advantage": scaled[:, None], "value_target": target[:, None]}
        terms = loss(TensorDict(entries, [64]))
        assert 0.2 < terms["clip_fraction"] < 0.9
        optimizer.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"]).backward()
        for network in networks:
            torch.nn.utils.clip_grad_norm_(network.parameters(), agents.MAX_GRADIENT)
        optimizer.step()
    for ours, network in zip(agent.weights, networks):
        torch.testing.assert_close(ours, network.weights.detach(), atol=2e-5, rtol=0)


def test_a_rollout_is_what_gymnasium_gives():
    torch.manual_seed(0)
    envs = tasks.Environments("Acrobot-v1", seed=2)
    lane = envs.rollout(envs.make_agent(), 510 * tasks.ENVS)[3]
    env = gym.make("Acrobot-v1")
    observation = env.reset(seed=2 * tasks.ENVS + 3)[0]
    for step in lane:
        assert np.array_equal(step["observation"], observation)
        observation, reward, terminated, truncated, _ = env.step(int(step["action"]))
        after = step["next"]
        assert np.array_equal(after["observation"], observation)
        assert after["reward"].item() == pytest.approx(reward * tasks.REWARD_SCALE)
        assert (after["terminated"], after["done"]) == (terminated, terminated or truncated)
        if terminated or truncated:
            observation = env.reset()[0]
    assert (500 * tasks.ENVS, -500) in envs.episodes


def test_weights_undo_uneven_draws():
    """A step drawn twice at half the weight counts as it would once."""
    torch.manual_seed(0)
    agent, observation = agents.Agent(5, 3, discrete=False), torch.randn(500, 5)
    action = agent.act(observation)
    scalars = agent.log_prob(observation, action), *torch.randn(2, 500), *torch.ones(2, 500)
    even = agents.Minibatch(observation, action, *scalars)
    copies = 1 + (even.advantage > 0).long()
    uneven = agents.Minibatch(*(x.repeat_interleave(copies, 0) for x in even))
    uneven = uneven._replace(weight=1 / copies.repeat_interleave(copies))
    gradient = torch.func.grad(agents.ppo_loss)
    found, expected = (gradient(agent.weights, x, torch.tensor(0.2)) for x in (uneven, even))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", training.METHODS)
def test_methods_differ_in_their_steps_and_not_in_their_updates(method, monkeypatch):
    batches = []
    monkeypatch.setattr(agents.Agent, "learn", lambda self, batch, knobs: batches.append(batch))
    training.train(Run("Acrobot", method, SETTINGS._replace(epochs=8), 0), steps=2304)
    assert [len(batch.action) for batch in batches] == [128] * (4 * 8 * 4)
    distinct = len(torch.cat([batch.observation for batch in batches[-32:]]).unique(dim=0))
    assert distinct == 512 if method in ("none", "topk") else distinct > 1200
    last = batches[-1]
    assert (last.rho == 1).all() == (method == "none")
    product = last.weight * last.advantage.abs()
    assert (product.std() < 0.01 * product.mean()) == (method == "proportional")


@pytest.mark.slow
def test_a_study_learns_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    runs = [Run("Acrobot", method, SETTINGS, 0) for method in ("random", "topk")]
    book, kept = ledger.Ledger(tmp_path, workers=1), {"returns": [7]}
    book.path(runs[1]).write_text(json.dumps(kept))
    book.path(runs[0]).with_suffix(".part").write_text('{"retu')
    found = book.results(runs)
    assert found[runs[1]] == kept
    assert found[runs[0]]["returns"][0] < -400 and found[runs[0]]["returns"][-1] > -150
    assert book.results(runs) == found  # A run that was repeated would have other times.


@pytest.mark.slow
def test_a_study_learns_nothing_from_shuffled_advantages(monkeypatch):
    def shuffled(batch, run, minibatch=training.minibatch):
        batch["advantage"] = batch["advantage"][torch.randperm(len(batch))]
        return minibatch(batch, run)

    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setattr(training, "minibatch", shuffled)
    assert training.train(Run("Acrobot", "random", SETTINGS, 0))["returns"][-1] < -300


def test_tuning_treats_methods_alike_and_lets_new_seeds_overrule_a_lucky_one():
    asked = []

    def results(runs):
        asked.extend(runs)
        return {run: {"returns": [-worth(run), worth(run)]} for run in runs}

    def worth(run):
        place = tuning.candidates(run.method).index(run.settings)
        lucky = place == 0 and run.seed == 1000
        best = {"none": 3, "topk": 6}[run.method]
        return (1000 if run.task == "large" else 1) * (3 * lucky + 2 * (place == best))

    chosen = tuning.tune("MuJoCo", ["small", "large"], ("none", "topk"), results)
    assert chosen == {"none": tuning.CANDIDATES[3]._replace(kept=1), "topk": tuning.CANDIDATES[6]}
    assert [run.method for run in set(asked)].count("none") == len(set(asked)) / 2


def lines(slopes, seconds=1.0):
    steps = np.arange(1, 11) * 1000
    returns = np.outer(slopes, steps / 1000)
    return measure.Curves(steps, returns, np.ones_like(returns) * steps / 1000 * seconds)


def test_steps_to_the_controls_final_return():
    control = lines([1, 3])
    found = measure.figures(lines([8, 8], seconds=3), control)
    expected = {"final": 80, "gain": 60, "steps": 2500, "share": 0.25, "seconds": 7.5, "run": 30}
    assert found == pytest.approx(expected)
    assert measure.reach(lines([30]), 20) == (1000, 1)
    # The control's two seeds move the target from 10 to 30.
    assert measure.estimates(lines([8, 8]), control)["steps"] == (2500, 1250, 3750)
    assert measure.estimates(control, control)["share"] == (1, 1, 1)


def test_a_method_that_falls_short_is_reported_so():
    study = {"task": {"none": lines([1, 3]), "topk": lines([1.25, 1.25])}}
    text = markdown(report.result_rows(study))
    assert "| never (8 to never) |" in text.splitlines()[-1]
