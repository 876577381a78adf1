"""``GroupAdvantageTransform``, against verl's results and a plain loop."""

import json
import statistics
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import Compose, GymEnv, StepCounter, TransformedEnv
from torchrl.modules import MLP
from torchrl.objectives import ClipPPOLoss

from tests.world import assert_near, discrete_actor
from torchrl_traj import GAETransform, GroupAdvantageTransform, Keys, TrajectoryBuffer, refresh

*GROUP_CASES, GAE_CASE = json.loads((Path(__file__).parent / "cases/verl.json").read_text())[
    "cases"
]
SKIP = Keys(skip="is_prompt")


def padded(rewards, groups, device="cpu"):
    """A row for each list of rewards. Padding has NaN, and a group of its own."""
    lengths = torch.tensor([len(x) for x in rewards]).unsqueeze(1)
    times = torch.arange(int(lengths.max()))
    mask, done = times < lengths, (times == lengths - 1).unsqueeze(2)
    reward = torch.full(mask.shape, torch.nan).masked_scatter(mask, torch.tensor(sum(rewards, [])))
    after = {"reward": reward.unsqueeze(2), "done": done, "terminated": done}
    group = torch.tensor(groups).unsqueeze(1).where(mask, -7)
    return TensorDict(group=group, next=after, collector={"mask": mask}, batch_size=mask.shape).to(
        device
    )


def from_verl(inputs, device):
    """verl masks a tool's tokens and padding alike, and counts the rewards of both."""
    rewards = [[float(x) for x in row] for row in inputs["token_level_rewards"]]
    data = padded(rewards, inputs.get("index", [0] * len(rewards)), device)
    return data.set("is_prompt", torch.tensor(inputs["response_mask"]) == 0)


@pytest.mark.parametrize("case", GROUP_CASES, ids=lambda case: case["name"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("grpo", {}),
        ("grpo_no_std", {"standardize": False}),
        ("rloo", {"standardize": False, "baseline": "others"}),
    ],
)
def test_it_equals_verl(case, name, options, backend_device):
    transform = GroupAdvantageTransform(eps=case["inputs"]["epsilon"], keys=SKIP, **options)
    found = transform(from_verl(case["inputs"], backend_device))["advantage"].squeeze(2).cpu()
    torch.testing.assert_close(found, torch.tensor(case["outputs"][name]), rtol=1e-5, atol=0)


def test_gae_over_a_tools_tokens_equals_verls(backend_device):
    inputs = GAE_CASE["inputs"]
    data, value = from_verl(inputs, backend_device), torch.tensor(inputs["values"]).unsqueeze(2)
    data.update({"state_value": value, "next": {"state_value": value.roll(-1, 1)}})
    found = GAETransform(inputs["gamma"], inputs["lam"], keys=SKIP)(data).cpu()
    kept = ~found["is_prompt"]
    assert_near(found["value_target"][kept, 0], torch.tensor(GAE_CASE["outputs"]["returns"])[kept])


def test_one_text_for_the_whole_batch():
    data = padded([[1.0], [3.0]], [0, 0]).exclude("group").set_non_tensor("group", "a prompt")
    found = refresh(data, transform=GroupAdvantageTransform(standardize=False))
    assert found["advantage"].flatten().tolist() == [-1, 1]


@pytest.mark.parametrize("eps", [0, 1e-6])
@pytest.mark.parametrize("reward", [10.1, 1e30, 0.0])
def test_equal_returns_give_exactly_zero(reward, eps):
    assert not GroupAdvantageTransform(eps=eps)(padded([[reward]] * 7, [0] * 7))["advantage"].any()


EPISODE = st.lists(st.integers(-9, 9).map(float), min_size=1, max_size=4)


@given(
    st.lists(st.lists(EPISODE, min_size=2, max_size=4), min_size=1, max_size=3),
    st.randoms(),
    st.sampled_from(["mean", "others"]),
    st.sampled_from(["padded", "text", "end to end", "time first"]),
)
def test_uneven_and_interleaved_groups_equal_a_loop(groups, random, baseline, layout):
    rows = []
    for number, members in enumerate(groups):
        returns = list(map(sum, members))
        for place, rewards in enumerate(members):
            compared = returns if baseline == "mean" else returns[:place] + returns[place + 1 :]
            gain = returns[place] - statistics.mean(compared)
            rows.append((rewards, number, gain / (statistics.stdev(returns) + 1e-6)))
    random.shuffle(rows)
    rewards, numbers, expected = zip(*rows)
    data = padded(list(rewards), numbers)
    mask = data["collector", "mask"]
    data["expected"] = torch.tensor(expected).unsqueeze(1).where(mask, 0).unsqueeze(2)
    if layout == "text":
        data = torch.stack(
            [x.set_non_tensor("group", f"task {n}") for x, n in zip(data.exclude("group"), numbers)]
        )
    elif layout == "end to end":
        data = data[mask].refine_names("time")
    elif layout == "time first":
        data = data.refine_names(None, "time").transpose(0, 1)
    assert_near(GroupAdvantageTransform(baseline=baseline)(data)["advantage"], data["expected"])


@pytest.mark.parametrize(
    ("key", "place", "value", "message"),
    [
        (("next", "done"), (1, 1), False, r"at \[1, 0\] is unfinished"),
        (("next", "reward"), (1, 1), torch.nan, r"begins at \[1, 0\] has a return that is NaN"),
        ("group", (1, 1), 5, r"changes within an episode, or is NaN, at \[1, 1\]"),
        ("group", 2, 5, r"begins at \[2, 0\] is alone"),
        ("is_init", (2, 0), False, "began before this batch"),
    ],
)
def test_bad_input_is_refused_with_its_place(key, place, value, message):
    data = padded([[1.0], [2.0, 3.0], [1.0, 1.0, 1.0]], [0, 0, 0])
    data["is_init"] = torch.tensor([[True, False, False]] * 3)
    data[key][place] = value
    with pytest.raises(ValueError, match=message):
        GroupAdvantageTransform()(data)
    assert "advantage" not in data


@pytest.mark.parametrize("transforms", [[], [StepCounter]])
def test_a_collectors_batch_that_begins_in_mid_episode_is_refused(transforms, backend_device):
    env = TransformedEnv(GymEnv("Pendulum-v1"), Compose(*[make() for make in transforms]))
    collector = Collector(env, None, frames_per_batch=250, total_frames=-1)
    data = next(iter(collector))[:200]
    collector.shutdown()
    halves = torch.stack([data[100:], data[100:]]).set("group", torch.zeros(2, 100))
    assert halves["next", "done"][:, -1].all()
    with pytest.raises(ValueError, match="began before this batch.*InitTracker"):
        GroupAdvantageTransform()(halves.to(backend_device))
    if transforms:
        whole = torch.stack([data, data]).set("group", torch.zeros(2, 200))
        assert not GroupAdvantageTransform()(whole.to(backend_device))["advantage"].any()


def test_it_is_refused_in_a_buffer_but_not_in_a_refresh_of_the_batch():
    data, transform = padded([[1.0], [2.0]], [0, 0]), GroupAdvantageTransform
    buffer = TrajectoryBuffer(9)
    buffer.extend(data)
    for use in (
        lambda: TrajectoryBuffer(9, transform=Compose(transform())),
        lambda: ReplayBuffer(storage=LazyTensorStorage(9), transform=transform()).extend(data),
        lambda: refresh(buffer, transform=transform()),
        lambda: transform()(next(iter(buffer.loader(whole_episodes=True)))),
        lambda: buffer.copy().append_transform(transform()).sample(2),
        lambda: buffer.copy().append_transform(transform(), invert=True).extend(data),
    ):
        with pytest.raises(ValueError, match="before the write"):
            use()
    assert refresh(data, transform=transform())["advantage"].sign().flatten().tolist() == [-1, 1]


def test_from_torchrls_collector_to_its_loss():
    actor = discrete_actor(MLP(4, 2, num_cells=[8]))
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    collector = Collector(env, actor, frames_per_batch=50, total_frames=-1, trajs_per_batch=6)
    data = next(iter(collector))
    collector.shutdown()
    lengths = data["collector", "mask"].sum(1).float()
    data["group"] = torch.zeros(data.shape)
    buffer = TrajectoryBuffer(3000)
    buffer.add_episodes(GroupAdvantageTransform()(data))
    (batch,) = buffer.loader(whole_episodes=True)
    expected = ((lengths - lengths.mean()) / lengths.std()).sort(descending=True)
    assert_near(batch["advantage"][:, 0, 0], expected.values)
    terms = ClipPPOLoss(actor, None, entropy_bonus=False)(batch)
    assert_near(
        terms["loss_objective"], -expected.values @ lengths[expected.indices] / lengths.sum()
    )
