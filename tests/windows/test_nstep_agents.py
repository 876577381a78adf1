"""n-step returns of several agents, and of teams."""

import pytest
import torch
from tensordict import TensorDict

from torchrl_traj import Keys, NStep, TrajectoryBuffer, TrajectorySampler

KEYS = Keys(reward=("agents", "reward"))


class Oldest(TrajectorySampler):
    def choose(self, steps, count, generator):
        return torch.zeros(count, 2, dtype=torch.long)


def team(reward, agents=2):
    """Five steps of one lane. Next observations count up, and differ between agents."""
    seen = torch.arange(5.0).view(1, 5, 1, 1) + torch.arange(agents).view(-1, 1) * 10
    flags = {name: torch.zeros_like(seen).bool() for name in ("done", "terminated", "truncated")}
    return TensorDict(
        observation=seen, reward=seen * 0 + reward, **flags, batch_size=[1, 5, agents]
    )


def steps(**teams):
    return TensorDict(
        next={"done": torch.zeros(1, 5, 1, dtype=torch.bool), **teams}, batch_size=[1, 5]
    )


def first(data, device="cpu", keys=KEYS):
    """The 3-step transition of step 0, which a buffer has across its ring's end."""
    buffer = TrajectoryBuffer(5, sampler=Oldest(), n_step=NStep(3, 0.5), keys=keys, device=device)
    buffer.extend(data[:, :3])
    buffer.extend(data, continues=False)
    found, built = buffer.sample(1)[0].cpu(), NStep(3, 0.5, keys=keys).build(data)[0, 0]
    assert (found["next"] == built["next"]).all()
    return found


def numbers(step, *keys):
    return [step["next", "agents", key].flatten().tolist() for key in keys]


@pytest.mark.parametrize("keys", [KEYS, Keys(reward=("agents", "reward"), done=("agents", "done"))])
def test_each_sum_stops_at_its_own_agents_end(keys, backend_device):
    data = steps(agents=team(1))
    for flag in ("done", "terminated"):
        data["next", "agents", flag][0, 1, 1] = True
    step = first(data, backend_device, keys)
    assert numbers(step, "reward", "terminated", "observation") == [
        [1.75, 1.5],
        [False, True],
        [2, 12],
    ]
    assert step["steps_to_next_obs"].flatten().tolist() == [3, 3]


def test_an_agent_that_is_truncated_early_gets_its_own_entries_and_discount(backend_device):
    data = steps(agents=team(1))
    for flag in ("done", "truncated"):
        data["next", "agents", flag][0, 1:, 1] = True
    step = first(data, backend_device)
    assert numbers(step, "reward", "truncated", "observation") == [
        [1.75, 1.5],
        [False, True],
        [2, 11],
    ]
    assert step["steps_to_next_obs"].flatten().tolist() == [3, 2]


def test_without_a_group_such_an_agent_is_refused():
    data = TensorDict(next=dict(team(1).items()), batch_size=[1, 5])
    for flag in ("done", "truncated"):
        data["next", flag][0, 1:, 1] = True
    with pytest.raises(ValueError, match="truncated before the others.*one group"):
        first(data, keys=None)


@pytest.mark.parametrize("flags", [True, False])
def test_every_teams_reward_is_summed(flags, backend_device):
    rivals = team(-1, agents=3)
    step = first(
        steps(agents=team(1), rivals=rivals if flags else rivals.select("reward")), backend_device
    )
    assert numbers(step, "reward") == [[1.75] * 2]
    assert step["next", "rivals", "reward"].flatten().tolist() == [-1.75] * 3
