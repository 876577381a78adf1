"""A whole run of PPO on mjlab, beside rsl_rl's, with mjlab's own settings. It needs that extra.

The learners take turns at each iteration, each with an environment of its own, so that noise hits
them alike. The time inside the environment's ``step`` is the simulator's, and is left out.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import Report, main
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_rl_cfg
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor

from torchrl_traj.gym import evaluate

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples import ppo_simulator

TASK, ITERATIONS, WARM_UP = "Mjlab-Cartpole-Swingup", 65, 2
PEER, TORCHRL_LOSS, OWN_LOSS = "rsl_rl", "ours, with ClipPPOLoss", "ours, with a loss like its own"


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Simulator:
    """An environment, and the seconds that its steps have taken."""

    def __init__(self, envs: int, device: str, seed: int) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            self.env = ppo_simulator.make_env(TASK, envs, device, seed)
        self.seconds, self._step = 0.0, self.env.step
        self.env.step = self._timed_step

    def _timed_step(self, action: Tensor) -> Any:
        start = now()
        result = self._step(action)
        self.seconds += now() - start
        return result


class Learner(NamedTuple):
    simulator: Simulator
    iterate: Callable[[], object]
    policy: TensorDictModule


def peer(simulator: Simulator) -> Learner:
    """Without a folder for logs, which is its fastest."""
    settings = dataclasses.asdict(load_rl_cfg(TASK)) | {"check_for_nan": False}
    env = RslRlVecEnvWrapper(simulator.env)
    with contextlib.redirect_stdout(io.StringIO()):
        runner = MjlabOnPolicyRunner(env, settings, None, simulator.env.device)
    env.episode_length_buf.random_(env.max_episode_length)
    policy = TensorDictModule(lambda x: runner.alg.actor({"actor": x}), ["actor"], ["action"])
    return Learner(simulator, lambda: runner.learn(1), policy)


def loss_like_its_own(actor: Any, critic: Any, ppo: Any) -> ppo_simulator.Loss:
    """Its terms, and its exact KL, on plain tensors."""
    gaussian, values, clip = actor[0].module, critic.module, ppo.clip_param

    def loss(batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        distribution = torch.distributions.Normal(*gaussian(batch["actor"]), validate_args=False)
        with torch.no_grad():
            acted = torch.distributions.Normal(batch["loc"], batch["scale"], validate_args=False)
            kl = torch.distributions.kl_divergence(acted, distribution).sum(1).mean()
        ratio = (distribution.log_prob(batch["action"]).sum(1) - batch["action_log_prob"]).exp()
        advantage = batch["advantage"].squeeze(1)
        gain = torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - clip, 1 + clip))
        value, before, target = values(batch["critic"]), batch["state_value"], batch["value_target"]
        clipped = before + (value - before).clamp(-clip, clip)
        error = torch.maximum((value - target).square(), (clipped - target).square())
        entropy = distribution.entropy().sum(1).mean()
        return ppo.value_loss_coef * error.mean() - gain.mean() - ppo.entropy_coef * entropy, kl

    return loss


def ours(simulator: Simulator, make_loss: Callable[..., ppo_simulator.Loss]) -> Learner:
    settings = load_rl_cfg(TASK)
    actor, critic = ppo_simulator.make_models(simulator.env, settings)
    loss = make_loss(actor, critic, settings.algorithm)
    rollouts = ppo_simulator.train(simulator.env, actor, critic, loss, settings)
    return Learner(simulator, lambda: next(rollouts), actor)


def seconds_outside(learner: Learner) -> float:
    """Of one iteration, outside the simulator."""
    start, inside = now(), learner.simulator.seconds
    learner.iterate()
    return now() - start - (learner.simulator.seconds - inside)


def race(envs: int, iterations: int, device: str, seed: int) -> tuple[dict, dict[str, Learner]]:
    """Each learner's seconds for each iteration after the first few; and the learners."""
    learners = {
        PEER: peer(Simulator(envs, device, seed)),
        TORCHRL_LOSS: ours(Simulator(envs, device, seed), ppo_simulator.torchrl_loss),
        OWN_LOSS: ours(Simulator(envs, device, seed), loss_like_its_own),
    }
    turns = [{n: seconds_outside(x) for n, x in learners.items()} for _ in range(iterations)]
    return {name: [turn[name] for turn in turns[WARM_UP:]] for name in learners}, learners


def judge_times(report: Report, seconds: dict[str, list[float]]) -> dict[str, float]:
    ratios = {name: sum(own) / sum(seconds[PEER]) for name, own in seconds.items()}
    for name, target in ((TORCHRL_LOSS, 1.0), (OWN_LOSS, 0.9)):
        report.at_most(f"time outside the simulator over rsl_rl's, {name}", ratios[name], target)
    return ratios


def whole_run(report: Report, device: str) -> None:
    envs, iterations, seeds = (4, WARM_UP + 1, 1) if report.small else (256, ITERATIONS, 3)
    seconds: dict[str, list[float]] = {}
    returns: dict[str, list[float]] = {}
    inside = 0.0
    trial = Simulator(min(envs, 32), device, seed=1000).env
    for seed in range(seeds):
        found, learners = race(envs, iterations, device, seed)
        inside += learners[PEER].simulator.seconds / iterations / seeds
        for name, learner in learners.items():
            seconds.setdefault(name, []).extend(found[name])
            with contextlib.redirect_stdout(io.StringIO()):
                episodes = evaluate(trial, learner.policy, episodes=trial.num_envs, seed=1000)
            returns.setdefault(name, []).append(episodes["return"].mean().item())
    assert all(map(math.isfinite, sum(returns.values(), [])))
    ratios = judge_times(report, seconds)
    least = statistics.mean(returns[PEER]) - 1
    for name in (TORCHRL_LOSS, OWN_LOSS) if not report.small else ():
        report.at_least(f"return, {name}", statistics.mean(returns[name]), least)
    rows = [
        {
            "learner": name,
            "returns by seed": ", ".join(f"{x:.1f}" for x in returns[name]),
            "ms an iteration, outside the simulator": statistics.mean(seconds[name]) * 1e3,
            "over rsl_rl's": ratios[name],
        }
        for name in seconds
    ]
    report.table(f"{TASK}, {envs} environments, {iterations} iterations", rows)
    report.note(f"The simulator itself takes {inside * 1e3:.0f} ms an iteration.")


def times_alone(report: Report, device: str) -> None:
    """A few iterations, for ``gpu.py``. A GPU gets as many environments as its users take."""
    envs = 4 if report.small else 256 if device == "cpu" else 4096
    judge_times(report, race(envs, WARM_UP + (1 if report.small else 12), device, seed=0)[0])


if __name__ == "__main__":
    main(whole_run, times_alone)
