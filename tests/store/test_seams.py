"""A write is linked to the one before exactly where its observations go on from that one's."""

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import SliceSampler
from torchrl.envs import CatFrames, Compose, GymEnv, SerialEnv, VecNormV2

from tests.world import IDS, MASK, identity_critic
from torchrl_traj import (
    GAE,
    FutureWindows,
    GAETransform,
    Goal,
    HistoryWindows,
    Keys,
    NStep,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    episode_table,
    refresh,
    trajectories,
)
from torchrl_traj.gym import RecordTrajectories, VectorCollector

CUT = ("collector", "cut")


def steps(*observations, reward=1.0, gap=1.0):
    """One lane. Each next observation is ``gap`` more than the step's own."""
    x = torch.tensor(observations, dtype=torch.float32).view(1, -1, 1)
    after = {"observation": x + gap, "reward": torch.full_like(x, reward), "done": x < -99}
    return TensorDict({"observation": x, "next": after}, x.shape[:2], names=[None, "time"])


def cuts(buffer):
    held = trajectories(buffer).cpu()
    return held[CUT].nonzero().tolist() if CUT in held else []


def zero_critic():
    critic = identity_critic()
    critic.module = torch.nn.Threshold(1e9, 0)
    return critic


@pytest.mark.parametrize("once", [[], ["observation"]])
@pytest.mark.parametrize("continues, expected", [(None, 1), (False, 1), (True, 101)])
def test_separate_rollouts_are_not_linked(continues, expected, once, backend_device):
    buffer = TrajectoryBuffer(4, device=backend_device, store_once=once)
    for number in range(9):
        buffer.extend(steps(number))
    buffer.extend(steps(50, reward=100), continues=continues)
    loaded = TrajectoryBuffer(4, device=backend_device, store_once=once)
    loaded.load_state_dict(buffer.state_dict())
    refresh(loaded, critic=zero_critic(), transform=GAETransform(1.0, 1.0))
    assert trajectories(loaded)["advantage"].flatten().tolist() == [
        2 + expected,
        1 + expected,
        expected,
        100,
    ]


@pytest.mark.parametrize("once", [[], ["observation"]])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_each_lane_is_compared_by_value(dtype, once, backend_device):
    nan = torch.nan
    pairs = [  # a next observation, and the following step's own
        ([1, 2], [1, 2]),
        ([1, 2], [1, 3]),
        ([nan, 2], [-nan, 2]),
        ([nan, 2], [1, 2]),
        ([nan, nan], [1, 2]),  # None was given.
        ([0.0, 2], [-0.0, 2]),
        ([1, 2], [-1, 2]),
    ]
    following, own = torch.tensor(pairs, dtype=getattr(torch, dtype)).repeat(1, 1, 300).unbind(1)
    step = TensorDict({"observation": own, "next": {"observation": following}}, [len(pairs)])
    buffer = TrajectoryBuffer(2 * len(pairs), device=backend_device, store_once=once)
    for _ in range(3):
        buffer.add(step)
    assert cuts(buffer) == [[1, 0], [3, 0], [6, 0]]


def test_a_dtype_that_changes_on_the_way_in_cuts_nothing(backend_device):
    x = torch.rand(1, 7, 3, dtype=torch.float64)
    rounded = TensorDict(
        {"observation": x[:, :-1].float(), "next": {"observation": x[:, 1:]}}, [1, 6]
    )
    buffer = TrajectoryBuffer(6, device=backend_device)
    for step in (*rounded[:, :5].unbind(1), rounded[:, 0]):
        buffer.add(step)
    assert cuts(buffer) == [[0, 4]]
    buffer = TrajectoryBuffer(6, device=backend_device)
    (
        buffer.extend(steps(1, 2)),
        buffer.extend(steps(3, 4).apply(lambda x: x.half() if x.is_floating_point() else x)),
    )
    assert cuts(buffer) == []


@pytest.mark.parametrize("at_once", [True, False])
def test_an_agent_that_is_reset_cuts_no_other(at_once, backend_device):
    own = torch.tensor([[0.0, 0], [1, 1], [2, 50], [3, 51]]).view(1, 4, 2, 1)
    done = torch.zeros(1, 4, 2, 1, dtype=torch.bool)
    done[0, 1, 1] = True
    after = {"observation": own + 1, "reward": torch.ones(1, 4, 2, 1), "done": done}
    data = TensorDict({"agents": {"observation": own}, "next": {"agents": after}}, [1, 4])
    data["agents", "state_value"] = data["next", "agents", "state_value"] = own * 0
    data["next", "done"], data[IDS] = done.all(2), torch.tensor([[0, 0, 1, 1]])
    keys = Keys(
        reward=("agents", "reward"), done=("agents", "done"), value=("agents", "state_value")
    )
    buffer = TrajectoryBuffer(4, keys=keys, device=backend_device)
    for part in data.split(4 if at_once else 1, 1):
        buffer.extend(part)
    refresh(buffer, transform=GAETransform(1.0, 1.0))
    for scored in (
        trajectories(buffer),
        GAETransform(1.0, 1.0, keys=keys)(data.to(backend_device)),
    ):
        assert scored["advantage"][0, :, :, 0].T.tolist() == [[4, 3, 2, 1], [2, 1, 2, 1]]


READS = {
    "n-step": lambda: {"n_step": NStep(3, 1.0)},
    "history": lambda: {"history": HistoryWindows({"observation": 2})},
    "future": lambda: {"future": FutureWindows({"observation": 2})},
    "goals": lambda: {"goals": {"goal": Goal("observation", future=1)}},
    "slices": lambda: {"sampler": TrajectorySliceSampler(2)},
    "padded slices": lambda: {"sampler": TrajectorySliceSampler(2, pad=True)},
}


def never_agreeing(count, device="cpu", continues=None, **options):
    buffer = TrajectoryBuffer(100, device=device, **options)
    for number in range(count):
        buffer.add(torch.cat([steps(number, gap=1.001)] * 10)[:, 0], continues=continues)
    return buffer


@pytest.mark.parametrize("read", READS)
def test_a_read_that_follows_links_refuses_a_loop_that_never_agrees(read, backend_device):
    buffer = never_agreeing(13, backend_device, **READS[read]())
    for refused in (buffer, buffer.copy()):
        with pytest.raises(RuntimeError, match="continues=True.*continues=False"):
            refused.sample(4)


def test_what_such_a_loop_can_do():
    buffer = never_agreeing(20)
    assert buffer.sample(4).shape == (4,)
    for call in (
        lambda: refresh(buffer, critic=zero_critic()),
        lambda: list(buffer.loader(slice_len=2)),
    ):
        with pytest.raises(RuntimeError, match="continues=True"):
            call()
    with pytest.raises(RuntimeError, match="No slice.*continues=True"):
        never_agreeing(3, **READS["slices"]()).sample(4)
    linked = never_agreeing(20, continues=True, **READS["n-step"]())
    assert linked.sample(64)["steps_to_next_obs"].max() == 3


def test_environments_that_share_a_lane_are_refused(backend_device):
    data = steps(0, 10, 1, 11, 2, 12, 3, 13).set("env_index", torch.arange(8)[None] % 2)
    buffer = TrajectoryBuffer(8, n_step=NStep(3, 1.0), device=backend_device)
    buffer.extend(data)
    for call in (lambda: buffer.sample(2), lambda: NStep(3, 1.0).build(data)):
        with pytest.raises(RuntimeError, match="share a lane"):
            call()


def test_a_stack_is_not_built_over_frames_that_were_never_written(backend_device):
    buffer = TrajectoryBuffer(8, history=HistoryWindows({"observation": 2}), device=backend_device)
    buffer.extend(steps(0, 1)), buffer.extend(steps(4, 5))
    assert buffer.sample(64)["observation_history"][..., 0].unique(dim=0).tolist() == [
        [0, 0],
        [0, 1],
        [4, 5],
    ]


def test_a_state_that_was_rewritten_since_the_last_write_is_not_compared():
    def data(start):
        x = steps(start, start + 1)
        return (
            x.rename_key_("observation", "position")
            .rename_key_(("next", "observation"), ("next", "position"))
            .set("memory", x["position"])
            .set(("next", "memory"), x["next", "position"])
        )

    buffer = TrajectoryBuffer(8)
    buffer.extend(data(0))
    buffer.set_(("next", "memory"), torch.full((2, 1, 1), 7.0))
    buffer.extend(data(2)), buffer.extend(data(9))
    assert cuts(buffer) == [[0, 3]]


def test_torchrls_own_readers_stop_at_a_cut_and_at_the_write_head():
    buffer = TrajectoryBuffer(6, sampler=SliceSampler(slice_len=3, end_key=("next", "done")))
    buffer.extend(steps(0, 1, 2, 3, 4)), buffer.extend(steps(50, 51, 52))
    batch = buffer.sample(192).view(-1, 3)
    served = {tuple(row["observation"][row[MASK], 0].tolist()) for row in batch.unbind(0)}
    assert served == {(2, 3, 4), (3, 4), (4,), (50, 51, 52)}
    assert [x.observation.flatten().tolist() for x in buffer.query()] == [[2, 3, 4], [50, 51, 52]]
    physical = GAE(gamma=1.0, lmbda=1.0, value_network=zero_critic())(buffer[:])
    assert physical["observation"].flatten().tolist() == [51, 52, 2, 3, 4, 50]
    assert physical["advantage"].flatten().tolist() == [2, 1, 3, 2, 1, 1]


# No false cut


def cartpoles():
    return SerialEnv(2, lambda: GymEnv("CartPole-v1"))


def pendulum():
    return GymEnv("Pendulum-v1")


def test_two_collectors_that_take_turns_are_never_linked():
    first, second = [iter(Collector(pendulum(), frames_per_batch=4)) for _ in range(2)]
    buffer = TrajectoryBuffer(1000)
    for collector in [first] * 12 + [second, first] * 12:
        buffer.extend(next(collector))
    assert episode_table(buffer)["length"].tolist() == [48] + [4] * 24


@pytest.mark.parametrize("frames", [2, 10])
def test_torchrls_collector_with_normalized_stacks_is_never_cut(frames):
    history = HistoryWindows({"observation": 2})
    normalized = VecNormV2(in_keys=["observation"])
    stacked = CatFrames(2, dim=-1, in_keys=["observation"])
    env = cartpoles().append_transform(Compose(normalized, stacked, history.transform()))
    buffer = TrajectoryBuffer(200, history=history, store_once=["observation"])
    for rollout in Collector(env, frames_per_batch=frames, total_frames=200):
        buffer.extend(rollout)
    assert trajectories(buffer)["next", "done"].any() and not cuts(buffer)


@pytest.mark.slow
@pytest.mark.parametrize("kind, workers", [(MultiSyncCollector, 2), (MultiAsyncCollector, 1)])
def test_multi_process_collectors_are_never_cut(kind, workers):
    collector, buffer = (
        kind([cartpoles] * workers, frames_per_batch=8, total_frames=240),
        TrajectoryBuffer(240),
    )
    try:
        for rollout in collector:
            buffer.extend(rollout)
    finally:
        collector.shutdown()
    assert trajectories(buffer)["next", "done"].any() and not cuts(buffer)


def split_observation(env):
    halves = gym.spaces.Dict({name: gym.spaces.Box(-99, 99, (2,)) for name in ("cart", "pole")})
    return gym.wrappers.TransformObservation(env, lambda x: {"cart": x[:2], "pole": x[2:]}, halves)


@pytest.mark.parametrize("wrapper", [gym.wrappers.NormalizeObservation, split_observation])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_our_collector_and_recorder_are_never_cut(mode, wrapper):
    def make():
        return gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": mode}, [wrapper])

    collected, recorded = TrajectoryBuffer(150), TrajectoryBuffer(150)
    for rollout in VectorCollector(make(), frames_per_batch=3, total_frames=240, seed=0):
        collected.extend(rollout)
    envs = RecordTrajectories(make(), recorded, flush_every=1)
    envs.reset(seed=0)
    for _ in range(80):
        _, _, ended, _, _ = envs.step(torch.ones(3, dtype=torch.long))
        if mode == "Disabled" and ended.any():
            envs.reset(options={"reset_mask": ended})
    for buffer in (collected, recorded):
        assert trajectories(buffer)["next", "done"].any() and not cuts(buffer)
