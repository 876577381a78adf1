"""``Goal``: the description of a hindsight goal."""

from __future__ import annotations

import dataclasses
import graphlib
import itertools
import math
from collections.abc import Callable, Mapping

from torch import Tensor

from torchrl_traj.checks import MOST_STEPS, unit, whole
from torchrl_traj.kernels.operands import SCALE_UNIT, WHOLE, GoalSpec
from torchrl_traj.keys import (
    Key,
    as_path,
    show,
)
from torchrl_traj.ring.targets import Target

Judge = Callable[[Tensor, Tensor], Tensor]
_SHARES = ("keep", "current", "future", "final", "episode", "random")


@dataclasses.dataclass(frozen=True)
class Goal:
    """A state that each sampled step gets as its goal, with ``TrajectoryBuffer(goals=...)``.

    For a step t, state 0 is its own ``source``, and state d the next ``source`` of step t + d - 1.
    State D is the last of its segment. A batch has the goal under its name, at the root and under
    "next". At the root, ``<name>_offset`` is d, and ``<name>_mask`` is True if the goal is of the
    step's segment.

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


def _goal_spec(goal: Goal, before: int) -> GoalSpec:
    if goal.steps is not None:
        return GoalSpec(final=WHOLE, episode=WHOLE, steps=int(goal.steps), before=before)
    *sums, total = itertools.accumulate(float(getattr(goal, name)) for name in _SHARES)
    scale = 0
    if goal.discount is not None:  # At the least scale, every draw is 1.
        scale = max(round(-SCALE_UNIT / math.log(goal.discount)), 1) if goal.discount else 1
    shares = {name: round(part / total * WHOLE) for name, part in zip(_SHARES, sums)}
    return GoalSpec(**shares, scale=min(scale, WHOLE))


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
        targets.append(Target(name, as_path(goal.source), _goal_spec(goal, before), **replaces))
    paths = [path for target in targets for path in target.paths]
    if len(set(paths)) < len(paths):
        raise ValueError("One goal is named like another's offset or mask. Rename it.")
    return tuple(targets)
