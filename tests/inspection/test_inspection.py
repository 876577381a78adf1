import re

import pytest
import torch
from matplotlib.figure import Figure
from torchrl.collectors import Collector
from torchrl.envs import GymEnv

from tests.world import BUFFERS, MASK, World, identity_critic, make_buffer
from torchrl_traj import (
    GAETransform,
    NStep,
    Recorder,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    describe,
    plot,
    refresh,
)


def two_episodes():
    data = World(1, ending=0).rollout(6)
    data["next", "reward"] = torch.tensor([1.0, 2, 3, 4, 5, 6]).view(1, 6, 1)
    data["next", "done"][0, [1, 4]] = data["next", "terminated"][0, 1] = True
    return data


def test_describe_counts_episodes_and_returns():
    text = describe(two_episodes())
    assert "2 finished (1 terminated, 1 truncated), 1 unfinished" in text
    assert "mean 7.5, min 3, max 12; mean length 2.5" in text
    assert "total: 132 bytes" in text and "warning" not in text
    assert "suspect" not in describe(NStep(3, 0.9).build(two_episodes()))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("observation", 77, "1 suspect links.*lane 0 at time 2"),
        (("next", "reward"), torch.nan, "'reward'.* has NaN or inf at 1 steps"),
        ("rho", 1000, "effective sample size 1.1 of 40(.|\n)*collapsed"),
    ],
)
def test_describe_flags_what_is_wrong(key, value, message):
    data = World(1, ending=0).rollout(40).set("rho", torch.ones(1, 40))
    data[key][0, 3] = value
    assert re.search(message, describe(data))


@pytest.mark.parametrize("kind", BUFFERS)
def test_a_wrapped_buffer(kind):
    world, buffer = World(2), make_buffer(kind, 12, sampler=TopKAdvantageSampler(3))
    buffer.extend(world.rollout(5))
    refresh(buffer, critic=identity_critic(), transform=GAETransform(0.9, 0.9))
    assert len(marks(buffer)["top-K"]) == 3
    buffer.extend(world.rollout(3))
    warnings = [line for line in describe(buffer).splitlines() if line.startswith("warning")]
    assert warnings == ["warning: 6 steps are unscored; call refresh"]
    assert marks(buffer)["write head"][0][0] == 1.5


def marks(data, **options):
    axes = Figure().subplots()
    plot(data, ax=axes, **options)
    return {line.get_label(): line.get_xydata().tolist() for line in axes.lines}


def test_plot_marks_each_kind_of_step():
    data = two_episodes().set(MASK, torch.arange(6).view(1, 6) < 5)
    data["advantage"] = torch.tensor([[0.0, 1, -9, 2, 0, 99]])
    assert marks(data, k=1) == {"top-K": [[2, 0]], "terminated": [[1, 0]], "truncated": [[4, 0]]}
    with pytest.raises(KeyError, match="no 'other'"):
        plot(data, "other")


def test_recorders_and_empty_things():
    recorder = Recorder(1)
    assert "0 steps" in describe(recorder) and "0 steps" in describe(TrajectoryBuffer(4))
    with pytest.raises(ValueError, match="nothing to plot"):
        plot(recorder)
    recorder.append(observation=[0], action=[0], reward=None, next_observation=[1], terminated=[0])
    assert "1 steps are pending" in describe(recorder)


def test_the_part_of_an_episode_after_padding_is_no_whole_episode():
    data = two_episodes().set(MASK, torch.arange(6).view(1, 6) != 3)
    assert "returns of 1 whole episodes: mean 3," in describe(data)


def test_an_episode_that_began_before_a_rollout_is_not_whole():
    env = GymEnv("Pendulum-v1")
    _, second = Collector(env, frames_per_batch=128, total_frames=256)
    assert "whole episodes" not in describe(second)
    assert "1 whole episodes" in describe(env.rollout(200))
