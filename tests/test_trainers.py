"""TorchRL's Trainers, which flatten their batches before they write them."""

import gymnasium
import pytest
import torch
from torch import nn
from torchrl.collectors import AsyncBatchedCollector, Collector
from torchrl.data import Categorical, SamplerWithoutReplacement
from torchrl.envs import GymEnv, GymWrapper
from torchrl.modules import MLP, QValueActor, ValueOperator
from torchrl.objectives import ClipPPOLoss, DQNLoss, IQLLoss, SACLoss, SoftUpdate
from torchrl.trainers.algorithms import DQNTrainer, IQLTrainer, PPOTrainer, SACTrainer

from tests.gym.test_collector import make, tanh_actor
from tests.world import IDS, MASK, World, assert_same, discrete_actor
from torchrl_traj import GAE, NStep, TrajectoryBuffer, episodes, trajectories
from torchrl_traj.gym import VectorCollector

pytestmark = pytest.mark.filterwarnings("ignore:.*Trainer is an experimental")
COLLECTORS = ["stock", "SameStep", "NextStep"]


def collector(kind, name, policy, frames_per_batch):
    if kind != "stock":
        return VectorCollector(
            make(name, kind, 4), policy, frames_per_batch=frames_per_batch, seed=0
        )
    env = GymWrapper(make(name, lanes=4), categorical_action_encoding=True)
    return Collector(env, policy, frames_per_batch=frames_per_batch)


def trained(kind, loss, **options):
    before = [x.clone() for x in loss.parameters()]
    options |= {"total_frames": 160, "frame_skip": 1, "optim_steps_per_batch": 1}
    optimizer = torch.optim.Adam(loss.parameters())
    # TorchRL's own collector gives no sums of rewards for a Trainer to log.
    logs = isinstance(options["collector"], VectorCollector)
    trainer = kind(
        loss_module=loss, optimizer=optimizer, progress_bar=False, enable_logging=logs, **options
    )
    trainer.train()
    assert not all(map(torch.equal, before, loss.parameters()))


@pytest.mark.parametrize("track", [False, True])
def test_a_trainer_logs_and_saves_though_every_lane_resets_at_once(track, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_BACKEND", "torch")
    envs = gymnasium.make_vec("Acrobot-v1", 2, "sync", max_episode_steps=3)
    actor = QValueActor(nn.Linear(6, 3), spec=Categorical(3))
    loss, file = DQNLoss(actor, action_space="categorical"), tmp_path / "trainer.pt"
    options = {"frames_per_batch": 2, "total_frames": 160, "track_episodes": track}
    buffer = TrajectoryBuffer(999, num_envs=2, batch_size=8)
    parts = {"collector": VectorCollector(envs, actor, **options), "replay_buffer": buffer}
    parts |= {"target_net_updater": SoftUpdate(loss, tau=0.1), "save_trainer_file": file}
    trained(DQNTrainer, loss, **parts)
    assert file.exists()
    sums = [episode["next", "reward_sum"].view(-1).tolist() for episode in episodes(buffer)]
    assert sums == [[-1, -2, -3]] * 52 + [[-1, -2]] * 2


def assert_linked(buffer):
    """Each segment runs to its episode's end, or to the newest step."""
    found = list(episodes(buffer))
    assert sum(not x["next", "done"][-1] for x in found) <= 4 and max(map(len, found)) == 11
    assert all(torch.equal(x["observation"][1:], x["next", "observation"][:-1]) for x in found)
    assert buffer.sample()["steps_to_next_obs"].float().mean() > 2.3


@pytest.mark.parametrize("kind", COLLECTORS)
def test_sac(kind):
    actor, critic = tanh_actor(), ValueOperator(MLP(4, 1, depth=0), ["observation", "action"])
    loss = SACLoss(actor, critic)
    buffer = TrajectoryBuffer(120, num_envs=4, n_step=NStep(3, 0.99), batch_size=128)
    parts = {"collector": collector(kind, "Pendulum-v1", actor, 4), "replay_buffer": buffer}
    trained(SACTrainer, loss, target_net_updater=SoftUpdate(loss, tau=0.1), **parts)
    assert_linked(buffer)


def test_iql_with_its_default_logging():
    critic = ValueOperator(MLP(4, 1, depth=0), ["observation", "action"])
    loss = IQLLoss(actor := tanh_actor(), critic, ValueOperator(MLP(3, 1, depth=0)))
    buffer = TrajectoryBuffer(120, num_envs=4, batch_size=16)
    parts = {"collector": collector("SameStep", "Pendulum-v1", actor, 4), "replay_buffer": buffer}
    trained(IQLTrainer, loss, target_net_updater=SoftUpdate(loss, tau=0.1), **parts)
    assert ("next", "reward_sum") in buffer.sample().keys(True)


@pytest.mark.parametrize("kind", COLLECTORS)
def test_dqn(kind):
    actor = QValueActor(nn.Linear(6, 3), spec=Categorical(3))
    loss = DQNLoss(actor, action_space="categorical")
    buffer = TrajectoryBuffer(120, num_envs=4, n_step=NStep(3, 0.99), batch_size=128)
    parts = {"collector": collector(kind, "Acrobot-v1", actor, 20), "replay_buffer": buffer}
    trained(DQNTrainer, loss, target_net_updater=SoftUpdate(loss, tau=0.1), **parts)
    assert_linked(buffer)


@pytest.mark.parametrize("kind", COLLECTORS)
def test_ppo(kind):
    actor, critic = discrete_actor(nn.Linear(4, 2)), ValueOperator(nn.Linear(4, 1))
    buffer = TrajectoryBuffer(80, num_envs=4, sampler=SamplerWithoutReplacement(), batch_size=40)
    gae = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)
    parts = {"collector": collector(kind, "CartPole-v1", actor, 80), "replay_buffer": buffer}
    trained(PPOTrainer, ClipPPOLoss(actor, critic), gae=gae, num_epochs=1, **parts)
    assert trajectories(buffer)["advantage"].any() and max(map(len, episodes(buffer))) == 11


@pytest.mark.parametrize("ids", [False, True])
def test_a_flat_write_equals_the_shaped_one(ids, backend_device):
    world = World(3, ids=ids, padding=0.1)
    flat, shaped = [TrajectoryBuffer(30, num_envs=3, device=backend_device) for _ in "ab"]
    for _ in range(3):
        shaped.extend(data := world.rollout(6))
        flat.extend(data.reshape(-1))
    assert_same(trajectories(flat), trajectories(shaped))


@pytest.mark.parametrize("steps", [1, 5, 30])
def test_steps_without_their_padding_keep_their_episodes(steps):
    flat, shaped = [TrajectoryBuffer(999, num_envs=3) for _ in "ab"]
    for data in VectorCollector(
        make(mode="NextStep"), frames_per_batch=3 * steps, total_frames=270, seed=0
    ):
        shaped.extend(data)
        flat.extend(data[data[MASK]])
    assert len(found := list(episodes(flat))) == len(expected := list(episodes(shaped)))
    assert_same(torch.cat(found), torch.cat(expected))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data.transpose(0, 1).reshape(-1), "id changes where no episode ends"),
        (lambda data: data[:2].reshape(-1), "one trajectory id stands in two lanes"),
        (lambda data: data.reshape(-1)[1:], "do not divide by num_envs=4"),
        (lambda data: data.exclude(IDS).transpose(0, 1).reshape(-1), "next 'observation' is not"),
        (lambda data: data.select("action").reshape(-1), "neither trajectory ids nor"),
    ],
)
def test_a_flat_write_in_another_order_is_refused(spoil, words):
    buffer = TrajectoryBuffer(99, num_envs=4)
    with pytest.raises(ValueError, match=words):
        buffer.extend(spoil(World(4, ids=True, ending=0).rollout(6)))
    assert not len(buffer)


def test_the_cure_for_an_asynchronous_collector_gives_whole_episodes():
    makers = [lambda: GymEnv("Pendulum-v1", max_episode_steps=7)] * 3
    options = {"frames_per_batch": 7, "total_frames": 70, "yield_completed_trajectories": True}
    collector = AsyncBatchedCollector(makers, policy=tanh_actor(), **options)
    buffer = TrajectoryBuffer(999, n_step=NStep(3, 0.9))
    try:
        for episode in collector:
            buffer.add_episodes([episode])
    finally:
        collector.shutdown()
    assert [len(episode) for episode in episodes(buffer)] == [7] * 10
