"""Any sequence of operations agrees with a model that keeps plain lists of steps."""

import contextlib
import copy
import dataclasses
import pickle
import tempfile

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torchrl.data import RandomSampler

from tests import reference
from tests.store.test_processes import in_a_child
from tests.store.test_whole_or_absent import at_line, interrupt
from tests.world import MASK, World, assert_near, identity_critic, locate, make_buffer, uids, worlds
from torchrl_traj import (
    GAETransform,
    HistoryWindows,
    NStep,
    PrioritizedStepSampler,
    StepSampler,
    TopKAdvantageSampler,
    TrajectorySliceSampler,
    refresh,
    trajectories,
)

SAMPLERS = {
    "steps": lambda: StepSampler(unscored="skip"),
    "epochs": lambda: StepSampler(replacement=False, unscored="skip"),
    "topk": lambda: TopKAdvantageSampler(3, unscored="skip"),
    "slices": lambda: TrajectorySliceSampler(2, burn_in=1, unscored="skip"),
    "padded": lambda: TrajectorySliceSampler(
        2, burn_in=1, pad=True, cross_episodes=True, unscored="skip"
    ),
    "stock": RandomSampler,
    "prioritized": lambda: PrioritizedStepSampler(1.0, 1.0, eps=0.0, unscored="skip"),
}
MODEL = ("lanes", "rollouts", "scores", "waiting", "has_scores", "priorities", "latents")


class Machine(RuleBasedStateMachine):
    @initialize(
        world=worlds(),
        rows=st.integers(4, 9),
        limit=st.sampled_from([None, 1, 3]),
        sampler=st.sampled_from(list(SAMPLERS)),
        reach=st.sampled_from([0, 2]),
        mode=st.sampled_from([None, "shorten", "drop"]),
        once=st.booleans(),
        memmap=st.booleans(),
    )
    def build(self, world, rows, limit, sampler, reach, mode, once, memmap):
        self.world, self.rows, self.limit, self.reach = world, rows, limit, reach
        self.sampler, self.mode = sampler, None if sampler in ("slices", "padded") else mode
        self.horizon = 3 if self.mode == "drop" else 0
        self.make = lambda: make_buffer(
            "ours",
            rows * len(world.lanes),
            memmap=memmap,
            sampler=SAMPLERS[sampler](),
            max_rollouts=limit,
            history=HistoryWindows({"observation": 3}) if reach else None,
            n_step=self.mode and NStep(3, 0.5, self.mode),
            store_once=["observation"] * once,
        )
        self.buffer, self.has_scores = self.make(), False
        self.saved = self.earlier_batch = None
        self.forget()

    def forget(self):
        self.lanes = [[] for _ in self.world.lanes]
        self.rollouts, self.scores = [], {}  # the length of each; the advantage by uid
        self.waiting = [True] * len(self.lanes)
        self.priorities, self.latents = {"greatest": 1.0}, {}  # by uid

    def trim(self):
        self.rollouts = self.rollouts[-(self.limit or 0) :]
        while sum(self.rollouts) > self.rows:
            self.rollouts[0] -= 1
            self.rollouts = self.rollouts if self.rollouts[0] else self.rollouts[1:]
        self.lanes = [lane[len(lane) - sum(self.rollouts) :] for lane in self.lanes]

    def append(self, steps, continues, new_rollout):
        for number, (lane, source) in enumerate(zip(self.lanes, self.world.lanes)):
            if lane and not continues:
                lane[-1].cut = True
            for step in source[-steps:]:
                start = self.waiting[number] if step.is_init is None else step.is_init
                lane.append(dataclasses.replace(step, start=start and step.mask))
                self.priorities[step.uid] = self.priorities["greatest"]
                if step.mask:
                    self.waiting[number] = step.done
        if new_rollout or not self.rollouts:
            self.rollouts.append(0)
        self.rollouts[-1] += steps
        self.trim()

    def usable(self, horizon=0):
        places = locate(self.lanes).items()
        return {uid for uid, at in places if reference.usable(*at, self.reach, horizon)}

    @rule(steps=st.integers(1, 4), continues=st.booleans(), new_rollout=st.booleans())
    def extend(self, steps, continues, new_rollout):
        self.buffer.extend(self.world.rollout(steps), continues=continues, new_rollout=new_rollout)
        self.append(steps, continues, new_rollout)

    @rule()
    def add(self):
        self.buffer.add(self.world.rollout(1)[:, 0])
        self.append(1, True, False)

    @precondition(lambda self: self.rollouts)
    @rule(spoil=st.sampled_from([lambda d: d.exclude("action"), lambda d: torch.cat([d, d])]))
    def bad_write(self, spoil):
        with pytest.raises(ValueError, match="lacks|lanes"):
            self.buffer.extend(spoil(copy.deepcopy(self.world).rollout(2)))

    @precondition(lambda self: len(self.rollouts) > 1)
    @rule()
    def empty(self):
        self.buffer.empty()
        self.forget()

    @precondition(lambda self: self.rollouts)
    @rule()
    def score(self):
        refresh(self.buffer, critic=identity_critic(), transform=GAETransform(0.5, 1.0))
        self.has_scores = True
        for lane in self.lanes:
            self.scores |= zip([s.uid for s in lane], reference.gae(lane, 0.5, 1.0, self.reach))

    @rule(how=st.sampled_from(["dumps", "state_dict", "pickle", "copy"]), fresh=st.booleans())
    def reload(self, how, fresh):
        old, new = self.buffer, self.make() if fresh else self.buffer
        if how == "dumps":
            with tempfile.TemporaryDirectory() as folder:
                old.dumps(folder)
                new.empty()
                new.loads(folder)
        elif how == "state_dict":
            new.load_state_dict(old.state_dict())
        else:
            new = pickle.loads(pickle.dumps(old)) if how == "pickle" else old.copy()
        self.buffer, self.earlier_batch = new, None  # A load disowns the batches drawn before.

    @rule()
    def remember(self):
        model = {name: getattr(self, name) for name in MODEL}
        self.saved = self.buffer.state_dict(), copy.deepcopy(model)

    @precondition(lambda self: self.saved and (self.saved[0]["ring"] or not self.has_scores))
    @rule()
    def roll_back(self):
        self.buffer.load_state_dict(self.saved[0])
        self.__dict__.update(copy.deepcopy(self.saved[1]), earlier_batch=None)

    @precondition(lambda self: self.rollouts)
    @rule(data=st.data(), reward=st.integers(-9, 9), flag=st.booleans())
    def edit(self, data, reward, flag):
        """Changes one step's reward and, unless padding follows it, its flags."""
        lane = data.draw(st.integers(0, len(self.lanes) - 1))
        t = data.draw(st.integers(0, len(self.lanes[0]) - 1))
        step, following = self.lanes[lane][t], self.lanes[lane][t + 1 : t + 2]
        rows = self.buffer.storage[:]["action"][:, lane].tolist()
        where = rows.index(step.uid), lane
        self.buffer.set_at_(("next", "reward"), torch.tensor(reward), where)
        step.reward = float(reward)
        if step.mask and following and following[0].mask:
            for name in ("done", "terminated"):
                self.buffer.set_at_(("next", name), torch.tensor(flag), where)
            step.done = step.terminated = flag
            if step.is_init is None and not step.cut:
                following[0].start = flag

    @precondition(lambda self: self.rollouts)
    @rule(steps=st.integers(1, 3), line=st.integers(0, 150))
    def interrupted_write(self, steps, line):
        data, before = self.world.rollout(steps), self.buffer.write_count
        with contextlib.suppress(KeyboardInterrupt):
            at_line(line, interrupt, lambda: self.buffer.extend(data))
        if self.buffer.write_count == before:
            self.buffer.extend(data)
        self.append(steps, True, True)

    @precondition(lambda self: self.rollouts)
    @rule(steps=st.integers(1, 3))
    def write_from_another_process(self, steps):
        assert in_a_child(self.buffer.share().extend, self.world.rollout(steps)) == 0
        self.append(steps, True, True)

    @rule(steps=st.integers(1, 3))
    def concatenate(self, steps):
        other = self.make()
        other.extend(self.world.rollout(steps))
        self.buffer, self.has_scores, self.scores = self.buffer + other, False, {}
        self.waiting, self.latents, self.earlier_batch = [True] * len(self.lanes), {}, None
        self.append(steps, False, True)

    @precondition(lambda self: self.rollouts)
    @rule(data=st.data())
    def set_flags_to_themselves(self, data):
        """An edit that changes nothing must move no start, beside cuts and datasets too."""
        lane = data.draw(st.sampled_from([0, slice(None)]))
        done = self.buffer.storage[:]["next", "done"][:, lane].clone()
        self.buffer.set_at_(("next", "done"), done, (slice(None), lane))

    @precondition(lambda self: self.rollouts and len(self.lanes) == 1 and not self.world.partial)
    @rule(steps=st.integers(1, 3))
    def add_an_episode(self, steps):
        """It is linked to nothing, and the stream then goes on as if it had not come."""
        world, (lane,) = self.world, self.lanes
        source = World(1, ending=0, is_init=world.is_init, ids=world.ids)
        source.uids, source.upcoming = world.uids, [next(world.uids)]
        data, before = source.rollout(steps), self.buffer.write_count
        if MASK in self.buffer.storage[:] or world.padding:
            data[MASK] = torch.ones(data.shape, dtype=torch.bool)
        self.buffer.add_episodes([data[0]])
        lane[-1].cut = source.lanes[0][-1].cut = True
        lane += source.lanes[0]
        if self.buffer.write_count > before + steps:  # A row of padding hands the start on.
            lane.append(reference.Step(0, 0, 0.0, False, False, False, None, None))
        self.priorities |= dict.fromkeys(
            [s.uid for s in source.lanes[0]], self.priorities["greatest"]
        )
        self.rollouts.append(self.buffer.write_count - before)
        self.trim()

    @precondition(lambda self: self.earlier_batch is not None)
    @rule(number=st.integers(1, 9), line=st.integers(0, 400))
    def give_back(self, number, line):
        """Priorities and a latent for an earlier batch, some of whose steps may be gone."""
        batch, self.earlier_batch = self.earlier_batch, None
        batch["td_error"] = batch["latent"] = batch["action"] % 3 + float(number)
        real = batch[batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool))]
        held = {u: u % 3 + float(number) for u in uids(real) if u in locate(self.lanes)}

        def both():
            self.buffer.write_back(batch, "latent")
            if self.sampler == "prioritized":
                self.buffer.update_tensordict_priority(batch)

        with contextlib.suppress(KeyboardInterrupt):
            at_line(line, interrupt, both)
        both()
        self.latents |= held
        if self.sampler == "prioritized":
            self.priorities |= held
            drawable = [self.priorities[uid] for uid in self.usable()]
            self.priorities["greatest"] = max(drawable, default=1.0)

    def check_steps(self, batch):
        places = locate(self.lanes)
        for step in batch.reshape(-1).unbind(0):
            lane, t = places[uids(step)]
            reward, end = reference.n_step(lane, t, 3 if self.mode else 1, 0.5)
            assert step["next", "reward"].item() == reward
            assert uids(step["next"]) == lane[end].next_uid
            assert step["next", "terminated"].item() == lane[end].terminated
            if self.reach:
                now, after = [x["observation_history"].flatten() for x in (step, step["next"])]
                assert now.tolist() == reference.window(lane, t, 3, 0, False)
                assert after.tolist() == reference.window(lane, end, 3, 0, False, following=True)

    def check_best(self, served, candidates, k):
        ranked = sorted((abs(self.scores[uid]) for uid in candidates), reverse=True)
        found = sorted((abs(self.scores[uid]) for uid in served), reverse=True)
        assert found == pytest.approx(ranked[:k], abs=1e-3)

    @invariant()
    def sample(self):
        allowed = self.usable(self.horizon)
        if self.has_scores and allowed - self.scores.keys():
            if self.sampler == "stock":
                with pytest.raises(RuntimeError, match="unscored"):
                    self.buffer.sample(6)
            if self.sampler in ("stock", "slices", "padded"):
                return
            allowed &= self.scores.keys()
        if self.sampler == "topk" and not self.has_scores:
            return
        if self.sampler in ("slices", "padded"):
            options = 2, 1, self.sampler == "padded", self.sampler == "padded", self.reach
            allowed = {found for lane in self.lanes for found in reference.slices(lane, *options)}
        if not allowed and not (self.sampler == "stock" and self.rollouts):
            with pytest.raises(RuntimeError):
                self.buffer.sample(6)
            return
        batch = self.buffer.sample(6)
        real = batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool))
        if batch.ndim == 2:
            for row in batch.unbind(0):
                assert tuple(tuple(uids(row[row[k]])) for k in ("burn_in_mask", MASK)) in allowed
        else:
            assert set(uids(batch[real])) <= allowed
            assert real.all() or self.sampler == "stock"
        if self.sampler == "topk":
            self.check_best(uids(batch), allowed, 3)
        if self.sampler == "prioritized":
            found = torch.tensor([self.priorities[uid] for uid in uids(batch)])
            assert_near(batch["priority_weight"], found.min() / found)
        self.check_steps(batch[real])
        if self.earlier_batch is None:
            self.earlier_batch = batch

    @precondition(lambda self: self.has_scores and self.rollouts)
    @rule()
    def load_minibatches(self):
        allowed, k = self.usable(self.horizon) & self.scores.keys(), self.buffer.sizes[-1]
        if allowed and k:
            (batch,) = self.buffer.loader(reuse="topk", unscored="skip")
            self.check_best(uids(batch), allowed, k)
            self.check_steps(batch)

    @invariant()
    def holds_what_the_model_does(self):
        sizes, start = [], 0
        for length in self.rollouts:
            sizes.append(sum(s.mask for lane in self.lanes for s in lane[start : start + length]))
            start += length
        assert (self.buffer.sizes, len(self.buffer)) == (sizes, start * len(self.lanes))
        if not start:
            return
        data = trajectories(self.buffer)
        assert uids(data) == [[step.uid for step in lane] for lane in self.lanes]
        assert uids(data["next"]) == [[step.next_uid for step in lane] for lane in self.lanes]
        assert set(uids(data[data[MASK]] if MASK in data else data.reshape(-1))) == self.usable()
        latents = [[self.latents.get(s.uid, float("nan")) for s in lane] for lane in self.lanes]
        assert_near(data.get("latent", torch.full(data.shape, torch.nan)), latents)
        assert ("advantage" in data) == self.has_scores
        if self.has_scores:
            scores = [[self.scores.get(s.uid, float("nan")) for s in lane] for lane in self.lanes]
            assert_near(data["advantage"], scores, 1e-4)


TestMachine = Machine.TestCase
TestMachine.settings = settings(stateful_step_count=30)
