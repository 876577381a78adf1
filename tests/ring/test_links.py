"""Links with several agents, lost lives, ignored entries and slices."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from tests.scoring.test_cases import contents, holding, steps
from tests.world import BUFFERS, IDS, MASK, assert_near, make_buffer
from torchrl_traj import (
    GAETransform,
    HistoryWindows,
    Keys,
    NStep,
    Recorder,
    ReturnsTransform,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    functional,
    refresh,
)

LIVES = torch.tensor([[2], [5], [9]])
AGENTS = Keys(
    reward=("agents", "reward"),
    done=("agents", "done"),
    value=("agents", "state_value"),
    advantage=("agents", "advantage"),
)


class Mortals(EnvBase):
    """Three agents that live 2, 5 and 9 steps, and get 1 for each."""

    def __init__(self, offset=0.0):
        super().__init__()
        flags = {name: Categorical(2, (3, 1), dtype=torch.bool) for name in ("done", "terminated")}
        self.offset = offset
        self.observation_spec = Composite(
            agents=Composite(observation=Unbounded((3, 1)), shape=(3,))
        )
        self.reward_spec = Composite(agents=Composite(reward=Unbounded((3, 1)), shape=(3,)))
        self.action_spec = Categorical(2)
        done = Categorical(2, (1,), dtype=torch.bool)
        self.done_spec = Composite(done=done, agents=Composite(flags, shape=(3,)))

    def _seen(self):
        dead, observation = self.time >= LIVES, torch.full((3, 1), self.time + self.offset)
        agents = TensorDict(
            observation=observation, done=dead, terminated=dead.clone(), batch_size=[3]
        )
        return TensorDict(agents=agents, done=dead.all(0), terminated=dead.all(0))

    def _reset(self, tensordict):
        self.time = 0
        return self._seen()

    def _step(self, tensordict):
        self.time += 1
        return self._seen().set(("agents", "reward"), (self.time <= LIVES).float())

    def _set_seed(self, seed):
        pass


def collect(offset=0.0):
    return next(iter(Collector(Mortals(offset), frames_per_batch=9))).unsqueeze(0).clone()


def advantages(home, data):
    if home != "rollout":
        data, chunks = make_buffer(home, 9), data.split(4, 1) if home == "ours" else [data]
        for chunk in chunks:
            data.extend(chunk)
    critic = TensorDictModule(torch.zeros_like, [("agents", "observation")], [AGENTS.value])
    refresh(data, critic=critic, transform=GAETransform(1, 1), keys=AGENTS)
    return contents(data)["agents", "advantage"][0, :, :, 0].T.tolist()


@pytest.mark.parametrize("home", ["rollout", *BUFFERS])
def test_one_agents_end_does_not_cut_the_others_but_another_workers_chunk_does(home):
    data = collect()
    assert len(data[IDS].unique()) > 2
    assert advantages(home, data.clone()) == [
        [2, 1, 0, 0, 0, 0, 0, 0, 0],
        [5, 4, 3, 2, 1, 0, 0, 0, 0],
        [9, 8, 7, 6, 5, 4, 3, 2, 1],
    ]
    mixed = torch.cat([data[:, :4], collect(offset=0.5)[:, 4:]], 1)
    assert advantages(home, mixed)[2] == [4, 3, 2, 1, 5, 4, 3, 2, 1]


@pytest.mark.parametrize("once", [[], [("agents", "observation")]])
def test_draws_pass_an_agents_end(once, backend_device):
    keys = Keys(reward=("agents", "reward"))
    options = {"keys": keys, "store_once": once, "device": backend_device}
    buffer, data = TrajectoryBuffer(20, n_step=NStep(9, 1.0), **options), collect()
    buffer.extend(data[:, :6]), buffer.extend(collect(offset=0.5)[:, 6:])
    batch = buffer.sample(32).cpu()
    time = batch["index"][:, 0]
    assert torch.equal(batch["steps_to_next_obs"][:, 0, 0], torch.where(time < 6, 6, 9) - time)


@pytest.mark.parametrize("home", ["rollout", *BUFFERS])
@pytest.mark.parametrize(
    ("field", "key", "entry", "heeded"),
    [
        ("traj_ids", IDS, [0, 0, 0, 1, 1, 1], [3, 2, 1, 3, 2, 1]),
        ("is_init", "is_init", [True, False, False] * 2, [3, 2, 1, 3, 2, 1]),
        ("mask", MASK, [True, True, False] * 2, [2, 1, 0, 2, 1, 0]),
    ],
)
def test_none_ignores_an_entry(home, field, key, entry, heeded):
    for keys, expected in ((None, heeded), (Keys(**{field: None}), [6, 5, 4, 3, 2, 1])):
        subject = holding(home, steps(1, 2, 3, 4, 5, 6).set(key, torch.tensor([entry])))
        refresh(subject, transform=ReturnsTransform(1.0, bootstrap=False, keys=keys))
        assert_near(contents(subject)["returns"], expected)
        if keys and home != "rollout":
            subject.set_sampler(TrajectorySliceSampler(6, keys=keys))
            assert subject.sample(6)[MASK].all()


def test_an_ignored_entry_is_part_of_a_checkpoint():
    buffer = holding("ours", steps(1, 2), keys=Keys(traj_ids=None))
    assert len(buffer.copy()) == 2
    with pytest.raises(ValueError, match="traj_ids"):
        TrajectoryBuffer(6).load_state_dict(buffer.state_dict())


def test_windows_look_back_over_a_lost_life_and_returns_end_there(backend_device):
    data = steps(1, 2, 3, 4, 5, 6)
    data["is_init"], data["next", "terminated"] = data["observation"] == 1, data["observation"] == 3
    history = HistoryWindows({"observation": 3})
    buffer = holding("ours", data, history=history, n_step=NStep(9, 1.0), device=backend_device)
    batch = buffer.sample(64).cpu()
    rows = zip(batch["observation_history"][..., 0].tolist(), batch["next", "reward"].tolist())
    assert sorted({(*stack, *total) for stack, total in rows}) == [
        (0, 0, 1, 3), (0, 1, 2, 2), (1, 2, 3, 1), (2, 3, 4, 3), (3, 4, 5, 2), (4, 5, 6, 1),
    ]  # fmt: skip


@pytest.mark.parametrize("home", BUFFERS)
def test_a_slices_start_is_no_episodes(home):
    buffer = holding(home, steps(1, 2, 3, 4, 5, 6), sampler=TrajectorySliceSampler(3))
    slices = buffer.sample(90)
    frames = slices["observation"]
    assert torch.equal(slices["episode_start"], frames == 1) and slices["is_init"][:, 0].all()
    built = HistoryWindows({"observation": 3}).build(slices)
    assert torch.equal(built[MASK], (frames[:, :1, 0] == 1) | (torch.arange(3) == 2))


def test_a_ring_that_has_lost_its_start_passes_that_on():
    wrapped = holding("ours", steps(1, 2, 3, 4), sampler=TrajectorySliceSampler(6))
    wrapped.extend(steps(5, 6, 7))
    total = wrapped + TrajectoryBuffer(6)
    assert not any(x.sample(6)["episode_start"].any() for x in (wrapped, total, total.copy()))


@pytest.mark.parametrize("field", ["terminated", "done"])
def test_a_soft_flag_is_refused(field):
    data = steps(1, 2).set(("next", field), torch.full((1, 2, 1), 0.01))
    x, soft = data["observation"], data["next", field]
    later = holding("ours", data.clone().set(("next", field), soft * 0))
    stock = holding("plain", data, sampler=TrajectorySliceSampler(1))
    for use in (
        lambda: functional.gae(x, x, x, soft, soft, gamma=1, lmbda=1, time_dim=1),
        lambda: ReturnsTransform(1.0, bootstrap=False)(data),
        lambda: NStep(2, 1.0).build(data),
        lambda: holding("ours", data),
        lambda: later.extend(data),
        lambda: later.set_(("next", field), soft.transpose(0, 1)),
        lambda: stock.sample(1),
        lambda: Recorder(1).append(
            observation=[0], action=[0], reward=[0], next_observation=[0], terminated=[0.01]
        ),
    ):
        with pytest.raises(ValueError, match="per-step gamma"):
            use()
    assert len(later) == 2
