"""Whole features give on each back end what they give in plain PyTorch, on rings that wrapped."""

import copy
import json

import pytest
import torch
from tensordict import TensorDict

from examples import ppo_reuse
from tests.scoring.modules import critic_on, trunk
from tests.world import MASK, World, identity_critic, make_buffer, seeded
from torchrl_traj import (
    FutureWindows,
    GAETransform,
    HistoryWindows,
    NStep,
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    StepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    episode_table,
    episodes,
    refresh,
    statistics,
    trajectories,
)

pytestmark = pytest.mark.quick_on_stand_ins

WINDOWS = {"history": HistoryWindows({"observation": 3}), "store_once": ["observation"]}


def wrapped(device, kind="ours", **options):
    world = World(2, ending=0.15, padding=0.1)
    buffer = make_buffer(kind, 32, device, generator=seeded(), **options)
    for _ in range(3):
        buffer.extend(world.rollout(7).to(device))
    return buffer


def scored(device, **options):
    buffer = wrapped(device, **options)
    refresh(buffer, critic=identity_critic(), transform=GAETransform(0.5, 0.5))
    return buffer


def scoring_by_step(device):
    return [trajectories(scored(device, kind=kind)) for kind in ("ours", "tensordict")]


def scoring_by_sequence(device):
    buffer, critic = wrapped(device), critic_on(trunk("gru")).to(device)
    refresh(buffer, critic=critic, transform=GAETransform(0.5, 0.5), sequences=True)
    return [trajectories(buffer)]


def samplers_of_epochs(device):
    samplers = StepSampler(replacement=False), TopKAdvantageSampler(9)
    return [x for sampler in samplers for x in scored(device, sampler=sampler, batch_size=16)]


def uniform_samplers(device):
    """Back ends draw differently, so this takes all that is ever drawn."""
    results = []
    for sampler in (StepSampler(), TrajectorySliceSampler(2, cross_episodes=True)):
        index = wrapped(device, sampler=sampler, **WINDOWS).sample(600)["index"]
        results.append(TensorDict(index=index.flatten(1).unique(dim=0)))
    return results


def prioritized_samplers(device):
    results = []
    slices = PrioritizedTrajectorySliceSampler(3, burn_in=1, pad=True, cross_episodes=True)
    for sampler in (PrioritizedStepSampler(), slices):
        buffer = wrapped(device, sampler=sampler, batch_size=12)
        batch = buffer.sample()
        buffer.update_tensordict_priority(batch.set("td_error", batch["observation"]))
        results += batch, buffer.sample()
    return results


def loader(device):
    buffer = scored(device)
    return [*buffer.loader(), *buffer.loader(slice_len=3, burn_in=1, cross_episodes=True)]


def windows(device):
    future, n_step = FutureWindows({"action": 3}), NStep(3, 0.5)
    sampler, rollout = StepSampler(replacement=False), World(2, is_init=True).rollout(9).to(device)
    buffer = wrapped(device, sampler=sampler, future=future, n_step=n_step, **WINDOWS)
    return [buffer.sample(32), *[x.build(rollout) for x in (WINDOWS["history"], future, n_step)]]


def datasets(device):
    buffer = TrajectoryBuffer(24, num_envs=2, device=device, **WINDOWS)
    for seed in range(4):
        buffer.add_episodes(episodes(World(1, seed, ending=0.4).rollout(8).to(device)))
    return [trajectories(buffer), *episodes(buffer), episode_table(buffer), statistics(buffer)]


def subsets_with_text(device):
    found = episodes(World(1, ending=0.2).rollout(60))
    dataset = [x.set_non_tensor("task", str(x["action"].tolist())) for x in found]
    buffer = TrajectoryBuffer.from_episodes(dataset, num_envs=2, device=device, **WINDOWS)
    batches = []
    for rows in ([1], range(1, len(dataset))):
        for sampler in (StepSampler(), PrioritizedStepSampler()):
            subset = buffer.subset(rows, sampler=sampler)
            drawn, tasks = subset.sample(64), episode_table(subset)["task"]
            for step in drawn.unbind(0):
                assert step["task"] in tasks and int(step["action"]) in json.loads(step["task"])
        batches.append(trajectories(subset).exclude("task"))
    return batches


def checkpoints(device):
    buffer = wrapped(device, **WINDOWS)
    loaded = TrajectoryBuffer(32, device=device, **WINDOWS)
    loaded.load_state_dict(buffer.state_dict())
    loaded.extend(World(2).rollout(3).set(MASK, torch.ones(2, 3, dtype=torch.bool)).to(device))
    return [trajectories(loaded), trajectories(buffer + loaded)]


FEATURES = [scoring_by_step, scoring_by_sequence, samplers_of_epochs, uniform_samplers]
FEATURES += [prioritized_samplers, loader, windows, datasets, subsets_with_text, checkpoints]


def assert_close(found, expected):
    leaves = [dict(x.cpu().exclude("index_serial").items(True, True)) for x in (found, expected)]
    torch.testing.assert_close(*leaves, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_gives_what_it_does_in_plain_pytorch(feature, backend_device, monkeypatch):
    found = feature(backend_device)
    monkeypatch.setenv("TORCHRL_TRAJ_BACKEND", "torch")
    torch.manual_seed(0)
    expected = feature("cpu")
    assert found
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


@pytest.mark.slow_without_gpu
def test_the_main_example_gets_the_advantages_and_selections_of_the_cpu(
    backend_device, monkeypatch
):
    monkeypatch.setattr(ppo_reuse, "STEPS", 16)
    arguments = f"--frames 768 --rollouts 2 --epochs 1 --device {backend_device}"
    assert trained_beside_the_cpu(arguments, monkeypatch) == [16, 32, 32]


def trained_beside_the_cpu(arguments, monkeypatch):
    """Runs the main example, and repeats each refresh on the CPU. Gives the rows held at each."""
    checked = []

    def selected(buffer):
        (batch,) = buffer.loader(reuse="topk")
        return (batch["index_serial"] - buffer._store.ring().first_serial).sort().values.tolist()

    def checked_refresh(buffer, actor, critic, transform):
        refresh(buffer, actor=actor, critic=critic, transform=transform)
        found, selection = trajectories(buffer).cpu(), selected(buffer)
        with monkeypatch.context() as patch:
            patch.setenv("TORCHRL_TRAJ_BACKEND", "numba")
            twin = TrajectoryBuffer(found.numel())
            for rollout in found.exclude("advantage", "returns", "rho").split(ppo_reuse.STEPS, 1):
                twin.extend(rollout)
            actor, critic = [copy.deepcopy(module).cpu() for module in (actor, critic)]
            refresh(twin, actor=actor, critic=critic, transform=transform)
            assert_close(found, trajectories(twin))
            twin["advantage"] = found["advantage"]  # Rounding must not decide a near tie.
            assert selection == selected(twin)
        checked.append(found.shape[1])

    monkeypatch.setattr(ppo_reuse, "refresh", checked_refresh)
    ppo_reuse.train(ppo_reuse.parse(arguments.split()), progress=False)
    return checked
