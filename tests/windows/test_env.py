import pytest
import torch
from hypothesis import given, settings
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, GymEnv, InitTracker, ParallelEnv, SerialEnv, check_env_specs

from tests.windows.test_history import PADS, streams
from tests.world import MASK, assert_same
from torchrl_traj import HistoryWindows, Keys, NStep, TrajectoryBuffer, Window, trajectories

HISTORY = HistoryWindows(
    {"observation": 3, "action": Window(2, offset=2), ("next", "reward"): 1}, "repeat"
)


def cartpole():
    return GymEnv("CartPole-v1", max_episode_steps=13)


def cartpole_with_history():
    return cartpole().append_transform(HISTORY.transform())


class Agents(EnvBase):
    """Three lanes of two agents, with random observations and endings."""

    def __init__(self):
        super().__init__(batch_size=[3])

        def group(**specs):
            return Composite(agents=Composite(specs, shape=(3, 2)), shape=(3,))

        self.observation_spec = group(observation=Bounded(1, 2, (3, 2, 4)))
        self.action_spec = group(action=Categorical(5, (3, 2)))
        self.reward_spec = group(reward=Unbounded((3, 2, 1)))
        self.done_spec = Categorical(2, (3, 1), dtype=torch.bool)

    def _reset(self, tensordict):
        return self.observation_spec.rand().update(self.full_done_spec.zero())

    def _step(self, tensordict):
        data = self.observation_spec.rand().update(self.full_reward_spec.rand())
        return data.update(TensorDict(done=torch.rand(3, 1) < 0.2, batch_size=[3]))

    def _set_seed(self, seed):
        pass


def check_rebuilt(env, history, steps=10, **options):
    lanes = env.batch_size.numel()
    buffer = TrajectoryBuffer(25 * lanes, history=history, **options)
    collector = Collector(env, frames_per_batch=steps * lanes, total_frames=40 * lanes)
    online = []
    for data in collector:
        buffer.extend(data)
        online.append(data.clone() if env.ndim else data.unsqueeze(0).clone())
    collector.shutdown()
    rebuilt, online = trajectories(buffer), torch.cat(online, 1)[:, -25:]
    valid = rebuilt.pop(MASK)
    assert online["next", "done"].any()
    assert valid[:, history.max_reach :].all()
    assert_same(rebuilt[valid], online[valid])
    return buffer


@pytest.mark.parametrize(
    "make",
    [
        cartpole_with_history,
        lambda: SerialEnv(3, cartpole_with_history),
        lambda: ParallelEnv(2, cartpole_with_history, mp_start_method="fork"),
        lambda: SerialEnv(3, cartpole).append_transform(HISTORY.transform()),
        lambda: (
            SerialEnv(3, cartpole)
            .append_transform(InitTracker())
            .append_transform(HISTORY.transform())
        ),
        lambda: (
            SerialEnv(3, cartpole)
            .append_transform(HISTORY.transform())
            .append_transform(InitTracker())
        ),
        lambda: GymEnv("Pendulum-v1", max_episode_steps=9).append_transform(HISTORY.transform()),
    ],
)
def test_specs_and_windows(make):
    env = make()
    check_env_specs(env)
    check_rebuilt(env, HISTORY, store_once=["observation"])


@settings(max_examples=8)
@given(streams(), PADS)
def test_online_and_rebuilt_windows_are_identical(windows, pad):
    history = HistoryWindows(windows, pad)
    check_rebuilt(SerialEnv(2, cartpole).append_transform(history.transform()), history, steps=4)


def test_agent_groups():
    reward = ("next", "agents", "reward")
    history = HistoryWindows({("agents", "observation"): 3, ("agents", "action"): 2, reward: 1})
    env = Agents().append_transform(history.transform())
    check_env_specs(env)
    assert env.observation_spec.is_in(env.reset().select(*env.observation_spec.keys(True, True)))
    batch = check_rebuilt(env, history, n_step=NStep(2, 0.9), keys=Keys(reward=reward)).sample(7)
    assert batch["agents"].shape == (7, 2)
    assert batch["next", "agents", "observation_history"].shape == (7, 2, 3, 4)
    assert batch["steps_to_next_obs"].shape == batch[reward].shape


def test_a_stream_that_the_environment_lacks():
    with pytest.raises(KeyError, match="pixels"):
        cartpole().append_transform(HistoryWindows({"pixels": 2}).transform()).reset()


def test_stepping_the_environment_between_rollouts_is_refused():
    history = HistoryWindows({"observation": 3})
    env = GymEnv("Pendulum-v1").append_transform(history.transform())
    rollouts, buffer = (
        iter(Collector(env, frames_per_batch=5)),
        TrajectoryBuffer(30, history=history),
    )
    for _ in range(12):
        buffer.extend(next(rollouts))
    env.rollout(4)
    with pytest.raises(ValueError, match="stepped between two rollouts"):
        buffer.extend(next(rollouts))
