"""A run that is saved and resumed, or sent to a worker, goes on as the unbroken one does."""

import copy
import io
import itertools
import pickle
import random

import gymnasium as gym
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchrl.data import SamplerWithoutReplacement

from tests.world import World, assert_same, make_buffer, seeded
from torchrl_traj import (
    Goal,
    HistoryWindows,
    MixedBuffer,
    NStep,
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    StepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
)
from torchrl_traj.gym import VectorCollector

BATCH = 12
OF_STEPS = [
    StepSampler,
    lambda: StepSampler(replacement=False),
    PrioritizedStepSampler,
    lambda: TopKAdvantageSampler(k=9),
]
OF_SLICES = [
    lambda: TrajectorySliceSampler(2, pad=True),
    lambda: TrajectorySliceSampler(2, uniform_over="episodes"),
    lambda: PrioritizedTrajectorySliceSampler(2),
]
KINDS = ["ours", "stock", "subset", "opened"]


class Run:
    """A buffer or a mix, whose options follow from ``seed``, and its generators from ``luck``."""

    def __init__(self, seed, folder, luck, device="cpu"):
        self.choice, self.folder, self.device = random.Random(seed).choice, folder, device
        self.generators = map(seeded, itertools.count(100 * luck))
        if self.choice([False, False, True]):  # All draw from one generator.
            self.generators = itertools.repeat(next(self.generators))
        self.slices, self.kinds = self.choice([False, False, True]), [KINDS[seed % 4]]
        self.kinds += [self.choice(KINDS) for _ in range(seed // 4 % 3)]
        members = {str(at): self.member(at, kind) for at, kind in enumerate(self.kinds)}
        self.buffer = members["0"]
        # Only a mix saves the state of a subset or of an opened buffer.
        self.is_mix = len(members) > 1 or self.kinds[0] in ("subset", "opened")
        if self.is_mix:
            shares = dict(zip(members, [[1], [0.3, 0.7], [0.2, 0.35, 0.45]][len(members) - 1]))
            self.buffer = MixedBuffer(members, shares, generator=next(self.generators))

    def member(self, position, kind):
        samplers = OF_SLICES if self.slices else OF_STEPS
        if kind in ("ours", "opened") and not self.slices and self.device == "cpu":
            samplers = [*samplers, SamplerWithoutReplacement]
        options = {"sampler": self.choice(samplers)(), "generator": next(self.generators)}
        if kind == "stock":
            return make_buffer("tensordict", 40, self.device, **options)
        options |= self.choice([{}, {"history": HistoryWindows({"observation": 2})}])
        options |= self.choice([{}, {"goals": {"goal": Goal("observation", future=1)}}])
        options |= self.choice([{}, {} if self.slices else {"n_step": NStep(3, 0.5)}])
        if kind == "ours":
            options |= self.choice([{}, {"max_rollouts": 2}, {"store_once": ["observation"]}])
            return TrajectoryBuffer(40, device=self.device, **options)
        whole = TrajectoryBuffer(40, **options, device=self.device if kind == "subset" else "cpu")
        for turn in range(3):
            whole.extend(steps(position, turn))
        if kind == "subset":
            return whole.subset([0, 1, 2, -1])
        if not (folder := self.folder / f"dataset-{position}").exists():
            whole.dumps(folder)
        return TrajectoryBuffer.open(folder, **options)

    def members(self):
        return list(self.buffer.buffers.values()) if self.is_mix else [self.buffer]

    def go_on(self, turns):
        """Writes now and then, draws, and updates priorities. Gives the batches."""
        batches = []
        for turn in turns:
            for position, (kind, member) in enumerate(zip(self.kinds, self.members())):
                if kind in ("ours", "stock") and turn % 3 == 0:
                    member.extend(steps(position, turn))
            batches.append(batch := self.buffer.sample(BATCH))
            errors = (batch["action"] * (turn + 3) % 7).float()
            self.buffer.update_tensordict_priority(batch.copy().set("td_error", errors))
        return batches


def steps(position, turn):
    """Each rollout is of a new world, so its seam is cut."""
    data = World(2, seed=10 * turn + position, ending=0.15).rollout(8)
    data["action"] += 100 * turn
    return data.set("advantage", (data["action"] * 5 % 11).float())


def resume(way, saved, fresh, folder):
    if way == "dumps":
        saved.buffer.dumps(folder / "checkpoint")
        fresh.buffer.loads(folder / "checkpoint")
    elif way == "state_dict":
        torch.save(saved.buffer.state_dict(), file := io.BytesIO())
        fresh.buffer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    else:
        clone = copy.deepcopy if way == "deepcopy" else lambda x: pickle.loads(pickle.dumps(x))
        fresh.buffer = clone(saved.buffer)
    return fresh


def check_resuming(seed, way, folder, device="cpu"):
    unbroken, stop = Run(seed, folder, 0, device), 4 + seed % 5
    unbroken.go_on(range(stop))
    resumed = resume(way, unbroken, Run(seed, folder, 1, device), folder)
    later = range(stop, stop + 6)
    for found, expected in zip(resumed.go_on(later), unbroken.go_on(later), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("way", ["dumps", "state_dict", "pickle", "deepcopy"])
@pytest.mark.parametrize("seed", range(36))
def test_a_resumed_buffer_or_mix_gives_the_batches_of_the_unbroken_one(seed, way, tmp_path):
    check_resuming(seed, way, tmp_path)


@pytest.mark.parametrize("seed", [6, 8])
def test_so_it_does_on_each_back_end(seed, tmp_path, backend_device):
    check_resuming(seed, "dumps", tmp_path, backend_device)


def drawn(buffers):
    return [[buffer.sample(BATCH) for _ in range(3)] for buffer in buffers]


def send_draws(buffers, pipe):
    pipe.send_bytes(pickle.dumps(drawn(buffers)))


@pytest.mark.slow
def test_a_spawned_worker_draws_what_its_parent_would(tmp_path):
    runs = [Run(seed, tmp_path / str(seed), 0) for seed in range(36)]
    for run in runs:
        run.go_on(range(5))
    buffers = [run.buffer for run in runs]
    buffers += [run.members()[0] for run in runs if run.kinds[0] in ("subset", "opened")][:8]
    context = torch.multiprocessing.get_context("spawn")
    for group in (buffers[:36], buffers[36:]):
        ours, theirs = context.Pipe()
        worker = context.Process(target=send_draws, args=(group, theirs))
        worker.start(), theirs.close()
        found = pickle.loads(ours.recv_bytes())
        worker.join()
        for batches in zip(found, drawn(group), strict=True):
            for pair in zip(*batches):
                assert_same(*pair)


class Draws(IterableDataset):
    def __init__(self, buffer):
        self.buffer = buffer

    def __iter__(self):
        yield self.buffer.sample(BATCH)


@pytest.mark.slow
def test_a_mix_with_a_generator_serves_a_spawned_data_loader(tmp_path):
    (run := Run(7, tmp_path, 0)).go_on(range(2))
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": copy.copy}
    (batch,) = DataLoader(Draws(run.buffer), batch_size=None, **options)
    assert set(batch["source"].unique().tolist()) == {0, 1}


@pytest.mark.parametrize("seed", range(12))
def test_a_resumed_collector_does_not_repeat_the_start_of_its_run(seed):
    choice = random.Random(seed).choice
    mode, lanes = choice(["NextStep", "SameStep", "Disabled"]), choice([1, 3])
    options = {"frames_per_batch": 6 * lanes, "track_episodes": choice([False, True])}

    def make(seed):
        envs = gym.make_vec("Pendulum-v1", lanes, "sync", {"autoreset_mode": mode})
        return VectorCollector(envs, seed=seed, **options)

    collector, seen = make(seed), []
    for _ in range(3):
        seen += itertools.islice(collector, choice([1, 2]))
        state = pickle.loads(pickle.dumps(collector.state_dict()))
        collector, twin = make(choice([seed, None])), make(seed + 1)
        collector.load_state_dict(state), twin.load_state_dict(state)
        assert_same(rollout := next(iter(collector)), next(iter(twin)))
        for key in ("observation", "action"):
            assert not torch.isin(rollout[key], torch.cat([x[key] for x in seen])).any()
        seen.append(rollout)
