"""Faults that the store once had, each with its right value."""

import warnings

import pytest
import torch
from tensordict import TensorDict

from tests.world import BUFFERS, MASK, World, make_buffer, uids
from torchrl_traj import (
    HistoryWindows,
    NStep,
    ReturnsTransform,
    StepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    episode_table,
    plot,
    refresh,
    trajectories,
)
from torchrl_traj.kernels import plain


def counting(start, stop, **entries):
    x = torch.arange(start, stop).float().view(1, -1, 1)
    after = {"observation": x + 1, "reward": torch.ones_like(x), "done": x < 0}
    return TensorDict(observation=x, next=after, **entries, batch_size=x.shape[:2])


def test_a_rollback_leaves_no_cut_behind():
    buffer = TrajectoryBuffer(20)
    buffer.extend(counting(0, 3))
    saved = buffer.state_dict()
    buffer.extend(counting(3, 5))
    buffer.extend(counting(5, 7), continues=False)
    buffer.load_state_dict(saved)
    buffer.extend(counting(3, 9))
    buffer.extend(counting(9, 11), continues=False)
    assert trajectories(buffer)["collector", "cut"][0].nonzero().tolist() == [[8]]


@pytest.mark.parametrize("spoil", [torch.Tensor.to_sparse, lambda x: x.to("meta")])
def test_a_tensor_without_plain_values_is_refused_and_nothing_goes(spoil):
    buffer, data = TrajectoryBuffer(20), counting(20, 28)
    buffer.extend(counting(0, 20))
    data["observation"] = spoil(data["observation"])
    with pytest.raises(TypeError, match="dense tensors"):
        buffer.extend(data)
    assert uids(trajectories(buffer)) == [list(range(20))]


@pytest.mark.parametrize("kind", BUFFERS)
def test_a_write_may_bring_the_very_scores_that_it_overwrites(kind):
    buffer, data = make_buffer(kind, 4), counting(0, 4)
    data["next", "reward"].zero_()
    buffer.extend(data.clone())
    refresh(buffer, transform=ReturnsTransform(1.0, bootstrap=False))
    buffer.extend(data[:, :2].clone().set("returns", torch.zeros(1, 2, 1)))
    assert trajectories(buffer)["returns"].flatten().tolist() == [0, 0, 0, 0]
    buffer.set_at_("returns", torch.ones(1), (1, 0))  # An edit is no write.
    buffer.extend(data[:, 2:].clone())
    assert trajectories(buffer)["returns"].isnan().flatten().tolist() == [False, False, True, True]


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("sampler", [lambda: StepSampler(False), lambda: TopKAdvantageSampler(8)])
def test_editing_a_latent_restarts_no_epoch(kind, sampler):
    buffer, served = make_buffer(kind, 8, sampler=sampler(), batch_size=2), []
    buffer.extend(counting(0, 8, latent=torch.zeros(1, 8), advantage=torch.ones(1, 8)))
    for _, batch in zip(range(9), buffer):
        served += uids(batch)
        buffer.set_("latent", torch.rand(8, 1))
    assert sorted(served) == list(range(8))


def test_windows_follow_an_edited_flag():
    buffer = TrajectoryBuffer(8, history=HistoryWindows({"observation": 2}))
    buffer.extend(counting(1, 5))
    buffer.set_at_(("next", "done"), torch.tensor(True), (1, 0))
    data = trajectories(buffer)
    assert data[MASK].all()
    assert data["observation_history"][0, :, :, 0].tolist() == [[0, 1], [1, 2], [0, 3], [3, 4]]


def test_the_first_write_after_a_load_is_checked_for_a_jump():
    buffer, resumed = TrajectoryBuffer(100), TrajectoryBuffer(100)
    for t in range(20):
        buffer.extend(counting(t, t + 1))
    resumed.load_state_dict(buffer.state_dict())
    resumed.extend(counting(0, 2))
    assert episode_table(resumed)["length"].tolist() == [20, 2]


def test_env_index_parts_the_steps_of_interleaved_environments():
    buffer = TrajectoryBuffer(8, num_envs=1)
    buffer.extend(counting(0, 6, env_index=torch.tensor([[0, 0, 1, 0, 1, 1]]))[0])
    refresh(buffer, transform=ReturnsTransform(1.0, bootstrap=False))
    assert buffer["returns"].flatten().tolist() == [2, 1, 1, 1, 2, 1]


def test_waiting_for_a_batch_scans_nothing(monkeypatch):
    buffer = TrajectoryBuffer(4000, history=HistoryWindows({"observation": 2}))
    buffer.extend(World(2).rollout(2000))
    monkeypatch.setattr(plain, "all_candidates", None)
    assert len(buffer.sample(4, wait=True)) == 4


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_the_cost_of_n_follows_the_steps_walked(backend, monkeypatch):
    """Tensors of [n, steps] would need terabytes."""
    monkeypatch.setenv("TORCHRL_TRAJ_BACKEND", backend)
    data, n_step = counting(0, 20_000), NStep(10**7, 1.0)
    data["next", "done"][0, 49::50] = True
    assert n_step.build(data)["next", "reward"].flatten().tolist() == [*range(50, 0, -1)] * 400
    buffer = TrajectoryBuffer(20_000, n_step=NStep(10**7, 1.0, "drop"))
    buffer.extend(data)
    batch = buffer.sample(4096)
    assert torch.equal(batch["steps_to_next_obs"], 50 - batch["observation"].long() % 50)


def test_a_window_of_next_entries_that_are_stored_once():
    history, data = HistoryWindows({("next", "observation"): 2}), World(2, strays=0.3).rollout(9)
    buffers = [
        TrajectoryBuffer(12, history=history, store_once=once) for once in ([], ["observation"])
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for buffer in buffers:
            buffer.extend(data[:, :4]), buffer.extend(data[:, 4:])
    plainly, once = map(trajectories, buffers)
    assert (plainly == once).all()


def test_a_key_is_plotted_as_text():
    figure = plot(counting(0, 4).set("cost_$_per_$", torch.ones(1, 4)), "cost_$_per_$")
    figure.canvas.draw()
    assert figure.axes[1].get_ylabel() == "'cost_$_per_$'"
