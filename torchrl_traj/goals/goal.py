"""``Goal``: hindsight goals, and the rewards and ends that they bring."""

from __future__ import annotations

import dataclasses
import graphlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from torchrl_traj.checks import MOST_STEPS, unit, whole
from torchrl_traj.kernels.jobs import Lookahead
from torchrl_traj.kernels.operands import SCALE_UNIT, WHOLE, Aim
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import (
    END_FLAGS,
    ENDPOINT,
    STEPS_TO_NEXT,
    Key,
    Path,
    as_path,
    path_of,
    require,
    show,
)
from torchrl_traj.ring.read import put_mask
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.ring.targets import Target
from torchrl_traj.tensors import Leaves, moved

# Goal: the description of one goal.

Judge = Callable[[Tensor, Tensor], Tensor]
_SHARES = ("keep", "current", "future", "final", "episode", "random")


@dataclasses.dataclass(frozen=True)
class Goal:
    """A state that each sampled step gets as its goal, with ``TrajectoryBuffer(goals=...)``.

    For a step t, state 0 is its own ``source``, and state d the next ``source`` of step t + d - 1.
    State D is the last of its segment. A batch has the goal under its name, at the root and under
    "next"; ``<name>_offset``, which is d; and ``<name>_mask``, True if it is of the step's segment.

    Args:
        source: a stored entry, or a history window.
        keep: the share of steps that keep what is stored under the goal's name. Shares sum to 1.
        current, future, final: the shares of state 0, of one among 1 to D, and of state D.
        episode: the share of the next state of any held step of the segment.
        random: the share of the state of any unmasked step.
        discount: makes ``future`` geometric with mean ``1 / (1 - discount)``, and at most D.
        steps: in place of shares, state ``min(steps, D)``.
        before: with ``steps``, the name of another goal that this one may not pass.
        reward, terminated: functions of ``[N, ...]`` next states and goals, which give ``[N]`` or
            ``[N, 1]``. They replace the reward and the end flags of steps that did not keep.

    Example:
        >>> reached = lambda achieved, goal: (achieved == goal).all(-1)
        >>> goal = Goal("observation", final=1, reward=reached)
        >>> buffer = TrajectoryBuffer(9, goals={"goal": goal})
        >>> _ = buffer.extend(rollout(lanes=1, steps=1))  # from observation 1 to 2
        >>> batch = buffer.sample(1)
        >>> batch["goal"], batch["goal_offset"], batch["next", "reward"]
        (tensor([[2.]]), tensor([1]), tensor([[1.]]))
    """

    source: Key
    _: dataclasses.KW_ONLY
    keep: float = 0
    current: float = 0
    future: float = 0
    final: float = 0
    episode: float = 0
    random: float = 0
    discount: float | None = None
    steps: int | None = None
    before: Key | None = None
    reward: Judge | None = None
    terminated: Judge | None = None

    def __post_init__(self) -> None:
        if as_path(self.source)[0] == "next":
            raise ValueError(f"A goal's source is named without 'next', got {self.source!r}.")
        total = sum(unit(name, getattr(self, name)) for name in _SHARES)
        if self.steps is not None:
            whole("steps", self.steps, most=MOST_STEPS)
            if total:
                raise ValueError("Give a goal either steps or shares, not both.")
        elif not math.isclose(total, 1, abs_tol=1e-6):
            raise ValueError(f"The shares {', '.join(_SHARES)} must sum to 1, got {total:.6g}.")
        elif self.before is not None:
            raise ValueError("before limits a goal that has steps. Pass steps, or leave it out.")
        if self.discount is not None and (unit("discount", self.discount) == 1 or not self.future):
            raise ValueError("discount must be below 1, and needs a share of future goals.")
        for name in ("reward", "terminated"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"{name} must be a function of (achieved, goal), or None.")


def _aim(goal: Goal, before: int) -> Aim:
    if goal.steps is not None:
        return Aim(final=WHOLE, episode=WHOLE, steps=int(goal.steps), before=before)
    *sums, total = itertools.accumulate(float(getattr(goal, name)) for name in _SHARES)
    scale = 0
    if goal.discount is not None:  # At the least scale, every draw is 1.
        scale = max(round(-SCALE_UNIT / math.log(goal.discount)), 1) if goal.discount else 1
    shares = {name: round(part / total * WHOLE) for name, part in zip(_SHARES, sums)}
    return Aim(**shares, scale=min(scale, WHOLE))


def targets_of(goals: Mapping[Key, Goal] | None) -> tuple[Target, ...]:
    """The goals, each after the one that it names as ``before``."""
    if goals is None:
        return ()
    if not isinstance(goals, Mapping) or not all(isinstance(x, Goal) for x in goals.values()):
        raise TypeError('goals must map names to Goals, as in {"goal": Goal("state", future=1)}.')
    named = {as_path(name): goal for name, goal in goals.items()}
    needs = {name: [] if x.before is None else [as_path(x.before)] for name, x in named.items()}
    for name, goal in named.items():
        if name[0] == "next" or name == as_path(goal.source):
            raise ValueError(
                f"A goal cannot be named {show(name)}, like its source or a next entry."
            )
        if needs[name] and needs[name][0] not in named:
            raise ValueError(f"before={goal.before!r} names no goal; there are {list(goals)}.")
    if sum(goal.reward is not None or goal.terminated is not None for goal in named.values()) > 1:
        raise ValueError("Only one goal may have a reward or a terminated function.")
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError:
        raise ValueError("The goals name each other as before, in a circle.") from None
    targets = []
    for name in order:
        goal, before = named[name], order.index(needs[name][0]) if needs[name] else -1
        replaces = {"rewards": goal.reward is not None, "ends": goal.terminated is not None}
        targets.append(Target(name, as_path(goal.source), _aim(goal, before), **replaces))
    paths = [path for target in targets for path in target.paths]
    if len(set(paths)) < len(paths):
        raise ValueError("One goal is named like another's offset or mask. Rename it.")
    return tuple(targets)


# Giving steps the rewards and the ends that their new goals bring.


class Relabeller:
    """For the one goal that has a ``reward`` or a ``terminated`` function."""

    def __init__(self, goal: Goal, name: Path, targets: Sequence[Target]) -> None:
        self._goal, self._targets = goal, targets
        self._target = next(target for target in targets if target.name == name)
        self._achieved = ("next", *self._target.source)

    def replaces(self, table: Table) -> list[Path]:
        """Beside flags, which are never written back."""
        return [_reward_path(table)] if table.leaves and self._goal.reward is not None else []

    def __call__(self, ring: Ring, steps: Tensor, ahead: Lookahead | None, leaves: Leaves) -> None:
        """Changes the ``leaves`` that were read at ``steps``."""
        if ahead is not None:
            return self._relabel_sums(ring, steps, ahead, leaves)
        achieved = leaves.get(self._achieved)
        if achieved is None:
            achieved = self._next_states(ring, _held(ring, steps))
        goal, rank = leaves[self._target.name], steps.ndim
        if self._goal.reward is not None:
            reward = _judged("reward", self._goal.reward, achieved, goal, rank)
            self._replace(leaves, _reward_path(ring.table), reward)
        if self._goal.terminated is not None:
            ended = _judged("terminated", self._goal.terminated, achieved, goal, rank)
            self._replace_flags(ring.table, leaves, ended.bool())

    def _next_states(self, ring: Ring, steps: Tensor) -> Tensor:
        """Where none is stored, they are the following steps' own, or at an end the step's."""
        path = self._achieved if self._achieved in ring.table.paths else self._target.source
        if path != self._achieved:
            steps = steps + ring.held().ahead(steps, 1) * ring.lanes
        return ring.read(steps, [path])[path]

    def _relabel_sums(self, ring: Ring, steps: Tensor, ahead: Lookahead, leaves: Leaves) -> None:
        """Each of up to n steps is judged alone. The sum stops at the first that terminates."""
        table, goal, shape = ring.table, self._goal, steps.shape
        steps = _held(ring, steps).unsqueeze(-1)
        last = leaves[STEPS_TO_NEXT].reshape(*shape, -1).amax(-1, keepdim=True) - 1
        lags = torch.arange(min(ahead.n, ring.length), device=ring.device)
        along = steps + lags.minimum(last) * ring.lanes
        achieved = self._next_states(ring, along)
        wanted = leaves[self._target.name].unsqueeze(len(shape)).expand(achieved.shape)
        if goal.terminated is not None:
            ended = _judged("terminated", goal.terminated, achieved, wanted, along.ndim).bool()
            if self._target.aim.keep:
                ended = ended & ~leaves[self._target.kept_key].unsqueeze(-1)
            last = (~ended).cumprod(-1).sum(-1, keepdim=True).minimum(last)
            self._move_endpoint(ring, leaves, (steps + last * ring.lanes).squeeze(-1))
            self._replace(leaves, STEPS_TO_NEXT, last.squeeze(-1) + 1)
            self._replace_flags(table, leaves, ended.any(-1))
            if ahead.drop:  # A stored termination that the new goal undoes leaves a short sum.
                whole = ended.any(-1) | (last.squeeze(-1) == ahead.n - 1)
                put_mask(leaves, table.mask_path, whole | leaves[self._target.kept_key])

        path = _reward_path(table)
        if goal.reward is None:
            rewards = ring.read(along, [path])[path]
        else:
            rewards = _judged("reward", goal.reward, achieved, wanted, along.ndim)
        discounts = ahead.gamma ** lags.to(leaves[path].dtype)
        terms = rewards * with_rank(discounts, rewards.ndim - len(shape))
        self._replace(
            leaves, path, terms.where(with_rank(lags <= last, terms.ndim), 0).sum(len(shape))
        )

    def _move_endpoint(self, ring: Ring, leaves: Leaves, ends: Tensor) -> None:
        """Reads the next entries again, but for the goals and the reward."""
        goals = [("next", *target.name) for target in self._targets]
        flags = [ring.table.flag_paths.get(field) for field in END_FLAGS]
        paths = [path for path in ring.table.paths if path[0] == "next" or path in flags]
        paths = [path for path in paths if path not in (*goals, _reward_path(ring.table))]
        leaves |= ring.read(ends, paths) | {ENDPOINT: ring.index(ends)}

    def _replace(self, leaves: Leaves, path: Path, new: Tensor) -> None:
        """Gives an entry the ``new`` values, at the steps that did not keep their goal."""
        old = leaves[path]
        if new.is_floating_point() and not old.is_floating_point():  # a reward stored as integers
            old = old.to(new.dtype)
        new = with_rank(new, old.ndim)
        if self._target.aim.keep:
            if new.dtype is not torch.bool:  # ``where`` converts flags itself.
                new = new.to(old.dtype)
            leaves[path] = old.where(with_rank(leaves[self._target.kept_key], old.ndim), new)
        else:
            leaves[path] = torch.empty_like(old).copy_(new)

    def _replace_flags(self, table: Table, leaves: Leaves, terminated: Tensor) -> None:
        """A time limit stays."""
        paths = {f: table.flag_paths[f] for f in END_FLAGS if f in table.flag_paths}
        group = next(iter(paths.values()), path_of(table.keys, "done"))[:-1]
        if not paths.keys() & {"done", "terminated"}:
            like = leaves[paths["truncated"]] if paths else terminated.unsqueeze(-1)
            paths["terminated"] = (*group, "terminated")
            leaves[paths["terminated"]] = torch.zeros_like(like)
        if "done" not in paths:
            return self._replace(leaves, paths["terminated"], terminated)
        done, truncated = leaves[paths["done"]].bool(), leaves.get((*group, "truncated"))
        if "terminated" not in paths:
            time_limit = done & (False if truncated is None else truncated.bool())
            return self._replace(
                leaves, paths["done"], with_rank(terminated, done.ndim) | time_limit
            )
        ended = leaves[paths["terminated"]].bool()
        time_limit = done > ended if truncated is None else truncated.bool().where(ended, done)
        self._replace(leaves, paths["terminated"], terminated)
        new_done = leaves[paths["terminated"]].logical_or(time_limit)
        leaves[paths["done"]] = new_done.to(leaves[paths["done"]].dtype)


def _reward_path(table: Table) -> Path:
    return table.derived("reward", lambda: require(table.keys, "reward", table.has))


def _held(ring: Ring, steps: Tensor) -> Tensor:
    """One of TorchRL's samplers may give a step that is not held. It reads time 0, masked."""
    return steps.where(steps < ring.size, steps % ring.lanes)


def _judged(name: str, judge: Judge, achieved: Tensor, goal: Tensor, rank: int) -> Tensor:
    """One of the user's functions, over the first ``rank`` dims as one."""
    shape, count = goal.shape[:rank], goal.shape[:rank].numel()
    if rank > 1:
        achieved, goal = achieved.flatten(0, rank - 1), goal.flatten(0, rank - 1)
    result = judge(achieved, goal)
    result = result if isinstance(result, Tensor) else torch.as_tensor(result)
    if result.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"A goal's {name} function must return [N] or [N, 1] for N = {count} pairs, got "
            f"{list(result.shape)}. Reduce over the state's dims."
        )
    return moved(result if result.shape == shape else result.reshape(shape), goal.device)


def relabeller_of(goals: Mapping[Key, Goal] | None, targets: Sequence[Target]) -> Relabeller | None:
    for name, goal in (goals or {}).items():
        if goal.reward is not None or goal.terminated is not None:
            return Relabeller(goal, as_path(name), targets)
    return None
