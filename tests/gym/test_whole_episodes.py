"""``VectorCollector(episodes_per_batch=...)``."""

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AutoresetMode
from torchrl.modules import MLP

from tests.gym.test_adapters import VecEnv
from tests.world import assert_same, discrete_actor
from torchrl_traj import (
    GroupAdvantageTransform,
    HistoryWindows,
    TrajectoryBuffer,
    episode_table,
    refresh,
)
from torchrl_traj.gym import VectorCollector, evaluate

MASK = "collector", "mask"


def cartpoles(mode=AutoresetMode.NEXT_STEP):
    options = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}}
    return gym.make_vec("CartPole-v1", 3, max_episode_steps=20, **options)


def actor():
    return discrete_actor(MLP(4, 2, num_cells=[8]))


def replayed(start, actions):
    env = gym.make("CartPole-v1", max_episode_steps=20)
    env.reset()
    env.unwrapped.state = start.double().numpy()
    return [env.step(int(action)) for action in actions]


@pytest.mark.parametrize("group_size", [None, 2])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_each_row_is_one_true_episode_of_the_present_policy(mode, group_size):
    policy, options = actor(), {"group_size": group_size, "track_episodes": True}
    collector = VectorCollector(cartpoles(mode), policy, episodes_per_batch=6, seed=0, **options)
    for batch, _ in zip(collector, range(3)):
        assert len(batch) == 6 and batch[MASK][:, -1].any() and batch.names == [None, "time"]
        for row in batch:
            steps = row[row[MASK]]
            states, _, terminated, truncated, _ = zip(
                *replayed(row["observation"][0], steps["action"])
            )
            expected = torch.stack(list(map(torch.from_numpy, states)))
            torch.testing.assert_close(steps["next", "observation"], expected, atol=1e-4, rtol=0)
            assert steps["next", "terminated"].flatten().tolist() == list(terminated)
            assert steps["next", "done"].flatten().tolist() == [False] * (len(steps) - 1) + [True]
            assert steps["step_count"].flatten().tolist() == list(range(len(steps)))
            assert steps["next", "truncated"][-1] == truncated[-1]
        scored = refresh(batch.clone(), actor=policy)[batch[MASK]]
        torch.testing.assert_close(scored["target_log_prob"], scored["action_log_prob"])
        for weight in policy.parameters():
            weight.data.add_(torch.randn_like(weight))


def test_every_lane_gives_as_many_episodes_as_in_evaluate():
    batch = next(iter(VectorCollector(cartpoles(), episodes_per_batch=9, seed=4)))
    assert torch.equal(
        batch[MASK].sum(1), evaluate(cartpoles(), None, episodes=9, seed=4)["length"]
    )


@pytest.mark.parametrize("seed", [None, 0])
def test_no_two_groups_of_a_resumed_run_share_a_start_or_a_number(seed):
    def collector():
        return VectorCollector(cartpoles(), episodes_per_batch=6, group_size=2, seed=seed)

    first, resumed = collector(), collector()
    batches = [next(iter(first)) for _ in range(2)]
    resumed.load_state_dict(first.state_dict())
    starts = torch.cat([batch[:, 0] for batch in (*batches, next(iter(resumed)))])
    assert starts["group"].tolist() == [number // 2 for number in range(18)]
    assert starts["collector", "traj_ids"].tolist() == list(range(18))
    assert torch.equal(starts["observation"][::2], starts["observation"][1::2])
    assert len(starts["observation"].unique(dim=0)) == 9


def test_batches_go_into_a_ring_that_wraps_and_count_their_real_steps(backend_device):
    history = HistoryWindows({"observation": 2})
    options = {"group_size": 3, "history": history, "total_frames": 200, "seed": 0}
    buffer, counts = TrajectoryBuffer(130, history=history, device=backend_device), []
    for batch in VectorCollector(cartpoles(), episodes_per_batch=6, **options):
        buffer.add_episodes(GroupAdvantageTransform()(batch))
        counts.append(int(batch[MASK].sum()))
    assert sum(counts[:-1]) < 200 <= sum(counts)
    (served,) = buffer.loader(whole_episodes=True)
    served = served[served["collector", "traj_ids"][:, 0].argsort()].cpu()
    keys = "observation_history", "advantage", "action"
    assert_same(served[served[MASK]].select(*keys), batch[batch[MASK]].select(*keys))


def test_a_vec_env_first_finishes_the_episodes_that_are_under_way():
    collector = VectorCollector(VecEnv(), episodes_per_batch=4, missing_final="repeat")
    for batch, _ in zip(collector, range(2)):
        table = episode_table(batch)
        assert table["length"].tolist() == [3, 4, 3, 4] and table["whole"].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either frames_per_batch or episodes_per_batch"),
        ({"frames_per_batch": 3, "episodes_per_batch": 3}, "either frames_per_batch"),
        ({"episodes_per_batch": 4}, "multiple of num_envs=3"),
        ({"episodes_per_batch": 3, "group_size": 2}, "multiple of it"),
        ({"frames_per_batch": 3, "group_size": 3}, "needs an episodes_per_batch"),
        ({"episodes_per_batch": 3, "group_size": 1}, "at least 2"),
        ({"episodes_per_batch": 3, "group_size": 3}, "cannot be seeded by lane"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        VectorCollector(gym.make_vec("CartPole-v1", 3), **options)
