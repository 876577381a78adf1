"""Made-up trajectories that know their own right answers, and other shared test parts."""

import json
import random
from pathlib import Path

import torch
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.modules import ProbabilisticActor

from tests.reference import Step
from torchrl_traj import TrajectoryBuffer

MASK = ("collector", "mask")
IDS = ("collector", "traj_ids")
BUFFERS = ["ours", "tensordict", "plain"]


def cases(name):
    return json.loads((Path(__file__).parent / "cases" / f"{name}.json").read_text())["cases"]


class World:
    """Lanes of random episodes. Observations are unique, so they identify their steps."""

    def __init__(
        self,
        lanes,
        seed=0,
        ending=0.2,
        padding=0.0,
        is_init=False,
        ids=False,
        strays=0.0,
        partial=0.0,
    ):
        """``partial`` is the chance that one agent ends, or a life is lost, with no reset."""
        self.partial = partial
        self.random, self.uids = random.Random(seed), iter(range(1, 10**9))
        self.ending, self.padding, self.strays = ending, padding, strays
        self.is_init, self.ids = is_init, ids
        self.lanes = [[] for _ in range(lanes)]
        self.fresh = [True] * lanes
        self.upcoming = [next(self.uids) for _ in range(lanes)]
        self.episode = list(self.upcoming)

    def _step(self, lane, opens_write):
        chance = self.random.random
        if chance() < self.padding:
            init, traj_id = False if self.is_init else None, -1 if self.ids else None
            return Step(next(self.uids), 0, 99.0, chance() < 0.5, False, False, init, traj_id)
        # Another worker's chunk, or a lost step. At a seam, only our buffer could tell without ids.
        if chance() < self.strays and (self.ids or not opens_write):
            self.upcoming[lane] = self.episode[lane] = next(self.uids)
        done = chance() < self.ending
        step = Step(
            uid=self.upcoming[lane],
            next_uid=next(self.uids),
            reward=float(self.random.randint(-4, 4)),
            done=done,
            terminated=done and chance() < 0.5,
            is_init=self.fresh[lane] if self.is_init else None,
            traj_id=self.episode[lane] if self.ids else None,
            start=self.fresh[lane],
        )
        self.fresh[lane], self.upcoming[lane] = done, step.next_uid
        if self.partial and chance() < self.partial:
            step.agent_done, self.episode[lane] = True, next(self.uids)  # as a collector does
            if self.is_init:
                self.fresh[lane] = done = False
        if done:
            self.upcoming[lane] = self.episode[lane] = next(self.uids)
        return step

    def rollout(self, steps):
        fresh = [[self._step(lane, not t) for t in range(steps)] for lane in range(len(self.lanes))]
        for lane, part in zip(self.lanes, fresh):
            lane += part

        def column(field, dtype):
            return torch.tensor([[getattr(s, field) for s in lane] for lane in fresh], dtype=dtype)

        data = TensorDict({}, [len(fresh), steps], names=[None, "time"])
        data["action"] = column("uid", torch.long)
        for key, field, dtype in [
            ("observation", "uid", torch.float32),
            (("next", "observation"), "next_uid", torch.float32),
            (("next", "reward"), "reward", torch.float32),
            (("next", "done"), "done", torch.bool),
            (("next", "terminated"), "terminated", torch.bool),
        ] + [("is_init", "is_init", torch.bool)] * self.is_init:
            data[key] = column(field, dtype).unsqueeze(-1)
        if self.partial:
            ended = column("agent_done", torch.bool)
            data["next", "agents", "done"] = torch.stack([ended & False, ended], -1)
        if self.ids:
            data[IDS] = column("traj_id", torch.long)
        if self.padding:
            data[MASK] = column("mask", torch.bool)
        return data

    def held(self, rows):
        return [lane[-rows:] for lane in self.lanes]


@st.composite
def worlds(draw, max_lanes=3):
    return World(
        lanes=draw(st.integers(1, max_lanes)),
        seed=draw(st.integers(0, 999)),
        ending=draw(st.sampled_from([0.05, 0.2, 0.5])),
        padding=draw(st.sampled_from([0.0, 0.1, 0.5])),
        is_init=draw(st.booleans()),
        ids=draw(st.booleans()),
        strays=draw(st.sampled_from([0.0, 0.1])),
        partial=draw(st.sampled_from([0.0, 0.0, 0.3])),
    )


def locate(lanes):
    return {step.uid: (lane, t) for lane in lanes for t, step in enumerate(lane)}


def uids(batch):
    return batch["observation"].squeeze(-1).long().tolist()


def make_buffer(kind, capacity, device="cpu", memmap=False, ndim=2, **kwargs):
    storage = (LazyMemmapStorage if memmap else LazyTensorStorage)(
        capacity, ndim=ndim, device=device
    )
    cls = {"ours": TrajectoryBuffer, "tensordict": TensorDictReplayBuffer, "plain": ReplayBuffer}
    return cls[kind](storage=storage, **kwargs)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def identity_critic():
    """V is the observation."""
    return TensorDictModule(torch.nn.Identity(), in_keys=["observation"], out_keys=["state_value"])


def discrete_actor(network, in_key="observation", distribution=torch.distributions.Categorical):
    module = TensorDictModule(network, in_keys=[in_key], out_keys=["logits"])
    return ProbabilisticActor(
        module, in_keys=["logits"], distribution_class=distribution, return_log_prob=True
    )


def assert_same(a, b):
    """The same keys, shapes, dtypes and values, NaN included. Serials tell buffers apart."""
    assert a.shape == b.shape
    assert not (odd := set(a.keys(True, True)) ^ set(b.keys(True, True))), odd
    for key, value in a.exclude("index_serial").items(True, True):
        torch.testing.assert_close(
            value.cpu(), b[key].cpu(), rtol=0, atol=0, equal_nan=True, msg=str(key)
        )


def p_value(seen, expected):
    """Of Pearson's chi-squared test, for counts with the same sum."""
    seen, expected = [torch.tensor(x, dtype=torch.float64) for x in (seen, expected)]
    assert torch.isclose(seen.sum(), expected.sum())
    statistic = ((seen - expected).square() / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(seen) - 1) / 2), statistic / 2))


def assert_near(actual, expected, tolerance=1e-5):
    expected = torch.as_tensor(expected).double().cpu()
    actual = actual.detach().double().cpu().reshape(expected.shape)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
