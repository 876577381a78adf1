"""``Goal`` describes a hindsight goal, and ``targets_of`` prepares goals for a read."""

from __future__ import annotations

import dataclasses
import graphlib
import itertools
import math
from collections.abc import Callable, Mapping

from torch import Tensor

from torchrl_traj.checks import MOST_STEPS, integer, zero_to_one
from torchrl_traj.kernels.operands import SCALE_UNIT, WHOLE, GoalSpec
from torchrl_traj.keys import (
    Key,
    as_path,
    show,
)
from torchrl_traj.ring.targets import Target

GoalFunction = Callable[[Tensor, Tensor], Tensor]  # a user's function of (achieved, goal)
_SHARES = ("keep", "current", "future", "final", "episode", "random")


@dataclasses.dataclass(frozen=True)
class Goal:
    """Describes how each sampled step gets a hindsight goal, for ``TrajectoryBuffer(goals=...)``.

    Goals are drawn from the values of ``source``, called *states*. For a sampled step t, state 0
    is its own ``source``, and state d is the ``("next", source)`` of step t + d - 1. State D is the
    last state of the step's segment, which is the part of its episode that the buffer holds.

    The arguments from ``keep`` to ``random`` are *shares*: the probabilities with which a step gets
    each kind of goal. They must sum to 1, unless ``steps`` is given instead.

    A batch has the goal under its name, both at the root and under ``"next"``. At the root it also
    has ``<name>_mask``, which is True if the goal is a state of the step's own segment, and
    ``<name>_offset``, which is d where that mask is True and 0 elsewhere.

    Args:
        source: the key of the stored entry or history window that goals are drawn from, without
            ``"next"``.
        keep: the share of steps that keep the goal that is stored under the goal's name.
        current: the share of steps whose goal is their own state, state 0.
        future: the share of steps whose goal is one of the states 1 to D. It is drawn uniformly,
            unless ``discount`` is given.
        final: the share of steps whose goal is the last state, state D.
        episode: the share of steps whose goal is the next state of any step of their segment,
            earlier or later.
        random: the share of steps whose goal is the state of any unmasked step in the buffer.
        discount: if given, the d of a ``future`` goal is drawn from a geometric distribution with
            mean ``1 / (1 - discount)``, and then limited to D. It must be below 1.
        steps: if given, the goal is always state ``min(steps, D)``. It cannot be combined with
            shares.
        before: the name of another goal, for use with ``steps``. This goal is then no later than
            that one, if that one is in the step's segment and not behind the step.
        reward: a function ``reward(achieved, goal)`` of ``[N, ...]`` next states and goals, which
            returns ``[N]`` or ``[N, 1]``. Its result replaces the reward of each step that did not
            keep its stored goal.
        terminated: a function like ``reward``, which returns whether each step ends the episode
            under its new goal. Its result replaces the end flags of each step that did not keep its
            stored goal. A truncation by a time limit stays.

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
    reward: GoalFunction | None = None
    terminated: GoalFunction | None = None

    def __post_init__(self) -> None:
        if as_path(self.source)[0] == "next":
            raise ValueError(
                f"A goal's source must be named without 'next', got {self.source!r}. Pass the key "
                "at the root; its next entry is found automatically."
            )
        total = sum(zero_to_one(name, getattr(self, name)) for name in _SHARES)
        if self.steps is not None:
            integer("steps", self.steps, most=MOST_STEPS)
            if total:
                raise ValueError(
                    f"A goal takes either steps or shares ({', '.join(_SHARES)}), not both. Leave "
                    "out steps, or the shares."
                )
        elif not math.isclose(total, 1, abs_tol=1e-6):
            raise ValueError(
                f"A goal's shares ({', '.join(_SHARES)}) must sum to 1, got {total:.6g}."
            )
        elif self.before is not None:
            raise ValueError(
                f"This goal has before={self.before!r}, which only applies to a goal with steps. "
                "Pass steps in place of the shares, or leave out before."
            )
        if self.discount is not None and zero_to_one("discount", self.discount) == 1:
            raise ValueError(
                "A goal's discount must be below 1, got 1. Leave it out to draw future goals "
                "uniformly."
            )
        if self.discount is not None and not self.future:
            raise ValueError(
                "discount only applies to the share of future goals, but this goal has future=0. "
                "Set future above 0, or leave out discount."
            )
        for name in ("reward", "terminated"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(
                    f"A goal's {name} must be a function of (achieved, goal) or None, got "
                    f"{type(getattr(self, name)).__name__}."
                )


def _goal_spec(goal: Goal, before: int) -> GoalSpec:
    """Converts a goal to the integers that the kernels take, with cumulative shares.

    ``before`` is the position of the goal that this one may not pass, or -1.
    """
    if goal.steps is not None:
        return GoalSpec(final=WHOLE, episode=WHOLE, steps=int(goal.steps), before=before)
    *sums, total = itertools.accumulate(float(getattr(goal, name)) for name in _SHARES)
    scale = 0
    if goal.discount is not None:  # At the smallest scale, 1, every goal is one step ahead.
        scale = max(round(-SCALE_UNIT / math.log(goal.discount)), 1) if goal.discount else 1
    shares = {name: round(part / total * WHOLE) for name, part in zip(_SHARES, sums)}
    return GoalSpec(**shares, scale=min(scale, WHOLE))


def targets_of(goals: Mapping[Key, Goal] | None) -> tuple[Target, ...]:
    """Checks a buffer's goals and returns them as targets.

    A goal comes after the one that it names as ``before``, which must be chosen first.
    """
    if goals is None:
        return ()
    if not isinstance(goals, Mapping) or not all(isinstance(x, Goal) for x in goals.values()):
        raise TypeError('goals must map names to Goals, as in {"goal": Goal("state", future=1)}.')
    named = {as_path(name): goal for name, goal in goals.items()}
    needs = {name: [] if x.before is None else [as_path(x.before)] for name, x in named.items()}
    for name, goal in named.items():
        if name[0] == "next":
            raise ValueError(
                f"A goal cannot be named {show(name)}. Name it without 'next'; a batch has the "
                "goal both at the root and under 'next'."
            )
        if name == as_path(goal.source):
            raise ValueError(
                f"A goal cannot be named {show(name)}, because it would replace its own source. "
                "Give it another name."
            )
        if needs[name] and needs[name][0] not in named:
            raise ValueError(
                f"The goal {show(name)} has before={goal.before!r}, which names no goal. Use one "
                f"of {list(goals)}."
            )
    if sum(goal.reward is not None or goal.terminated is not None for goal in named.values()) > 1:
        raise ValueError(
            "Only one goal may have a reward or a terminated function, but several do. A batch "
            "has one reward and one set of end flags, so remove the functions from the others."
        )
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError:
        raise ValueError(
            "The goals' before arguments form a circle, so none of those goals can be chosen "
            "first. Leave out before in one of them."
        ) from None
    targets = []
    for name in order:
        goal, before = named[name], order.index(needs[name][0]) if needs[name] else -1
        replaces = {"rewards": goal.reward is not None, "ends": goal.terminated is not None}
        targets.append(Target(name, as_path(goal.source), _goal_spec(goal, before), **replaces))
    paths = [path for target in targets for path in target.paths]
    if len(set(paths)) < len(paths):
        raise ValueError(
            "Two goals would write the same key of a batch. Each goal also writes <name>_offset "
            "and <name>_mask, using the last part of its name. Rename one of the goals."
        )
    return tuple(targets)
