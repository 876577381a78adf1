"""One run of the study: PPO on one task, with one way of choosing the steps to learn from."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import Compose, Transform

import torchrl_traj as tt

from .agent import Agent, Minibatch
from .tasks import TASKS, Environments

GAMMA, LAMBDA, MINIBATCH = 0.99, 0.95, 128
WARM_UP = 256  # Steps that only start the observations' normalization. They count as steps taken.
METHODS = "none", "random", "topk", "proportional"


class Settings(NamedTuple):
    rollout: int
    epochs: int
    rate: float
    clip: float
    # "linear" takes the step size to 0. "drift" lowers the actor's when the policy moves too far.
    schedule: str
    kept: int
    estimator: str = "vtrace"


class Run(NamedTuple):
    task: str
    method: str
    settings: Settings
    seed: int


class Result(TypedDict):
    """For each stride: the steps and time so far, and the mean return of episodes ending in it."""

    steps: list[int]
    returns: list[float]
    seconds: list[float]


def estimator(run: Run) -> Transform:
    if run.method == "none":
        return tt.GAETransform(GAMMA, LAMBDA)
    if run.settings.estimator == "vtrace":
        return Compose(tt.RhoTransform(), tt.VTraceTransform(GAMMA, LAMBDA, weighted=False))
    returns = tt.ReturnsTransform(GAMMA, off_policy=True)
    return Compose(tt.RhoTransform(), returns, tt.GAETransform(GAMMA, LAMBDA))


def minibatch(batch: TensorDictBase, run: Run) -> Minibatch:
    plain, ones = run.method == "none", torch.ones(len(batch))
    target = "returns" if run.settings.estimator == "gae" and not plain else "value_target"
    return Minibatch(
        batch["observation"],
        batch["action"],
        batch["action_log_prob" if plain else "target_log_prob"],
        batch["advantage"].view(-1),
        batch[target].view(-1),
        torch.ones_like(ones) if plain else batch["rho"].view(-1),
        batch["priority_weight"] if run.method == "proportional" else ones,
    )


def epoch(buffer: tt.TrajectoryBuffer, run: Run) -> Iterable[TensorDictBase]:
    """As many steps as one rollout has, whatever the method."""
    if run.method == "proportional":
        return (buffer.sample(MINIBATCH) for _ in range(run.settings.rollout // MINIBATCH))
    return buffer.loader(MINIBATCH, reuse=run.method)


def drift(agent: Agent, batches: list[Minibatch]) -> float:
    """The total variation between the policy and the one that scored the batches."""
    batch = Minibatch(*map(torch.cat, zip(*batches)))
    ratio = (agent.log_prob(batch.observation, batch.action) - batch.log_prob).exp()
    return 0.5 * float((batch.weight * batch.rho * (ratio - 1).abs()).sum() / batch.weight.sum())


def train(run: Run, steps: int | None = None) -> Result:
    """`steps` replaces the task's own number."""
    task, settings = TASKS[run.task], run.settings
    task = task._replace(steps=steps or task.steps)
    torch.manual_seed(run.seed)
    envs = Environments(task.env, run.seed)
    agent, score = envs.make_agent(), estimator(run)
    weighted = tt.PrioritizedStepSampler(alpha=1.0, beta=1.0, by="advantage")
    buffer = tt.TrajectoryBuffer(
        settings.rollout * settings.kept,
        max_rollouts=settings.kept,
        sampler=weighted if run.method == "proportional" else None,
    )
    knobs = torch.tensor([settings.rate, settings.rate, settings.clip])
    actor = None if run.method == "none" else agent.actor

    start, clock = time.perf_counter(), [(0, 0.0)]
    agent.observe(envs.rollout(agent, WARM_UP)["observation"].flatten(0, 1))
    while envs.steps < task.steps:
        if settings.schedule == "linear":
            knobs[:2] = settings.rate * (1 - envs.steps / task.steps)
        rollout = envs.rollout(agent, settings.rollout)
        buffer.extend(rollout)
        tt.refresh(buffer, actor=actor, critic=agent.critic, transform=score)
        for _ in range(settings.epochs):
            batches = [minibatch(batch, run) for batch in epoch(buffer, run)]
            for batch in batches:
                agent.learn(batch, knobs)
        # GePPO's rule (Queeney et al., 2021).
        if settings.schedule == "drift" and drift(agent, batches) > settings.clip / 2:
            knobs[0] /= 1.03
        # Only now, so that plain PPO learns under the normalization that it acted under.
        agent.observe(rollout["observation"].flatten(0, 1))
        clock.append((envs.steps, time.perf_counter() - start))

    grid = np.arange(task.stride, task.steps + 1, task.stride)
    ends, returns = np.reshape(envs.episodes, (-1, 2)).T
    curve = [returns[(at - task.stride < ends) & (ends <= at)].mean() for at in grid]
    seconds = np.interp(grid, *zip(*clock))
    return {"steps": grid.tolist(), "returns": curve, "seconds": seconds.tolist()}
