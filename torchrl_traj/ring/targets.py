"""A goal with its names settled, and what it needs of the data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from torchrl_traj.kernels.operands import GoalSpec
from torchrl_traj.keys import (
    BURN_IN_MASK,
    END_FLAGS,
    ENDPOINT,
    FLAG_FIELDS,
    INDEX,
    STEPS_TO_NEXT,
    WEIGHT,
    Path,
    locate,
    path_of,
    path_or_none,
    require,
    require_end_flags,
    show,
)
from torchrl_traj.ring.nstep import RestOfNStep
from torchrl_traj.ring.table import Table
from torchrl_traj.tensors import group_shape, under


class Target(NamedTuple):
    name: Path
    source: Path
    goal_spec: GoalSpec
    rewards: bool  # It replaces the reward.
    ends: bool  # It replaces the end flags.

    @property
    def offset(self) -> Path:
        return (f"{self.name[-1]}_offset",)

    @property
    def mask(self) -> Path:
        return (f"{self.name[-1]}_mask",)

    @property
    def kept_key(self) -> Path:
        """Where a read notes which steps kept their goal. It reaches no batch."""
        return ("", "kept", *self.name)

    def arguments(self, function: str) -> tuple[Path, Path]:
        """Where a read puts a next state and a goal for one of the user's functions to keep."""
        return ("", function, "achieved"), ("", function, "goal")

    @property
    def paths(self) -> list[Path]:
        """What it puts into a batch."""
        return [self.name, ("next", *self.name), self.offset, self.mask]


def goal_results(targets: Iterable[Target]) -> list[Path]:
    """The keys of the three results that a read gives for each goal, after all others."""
    return [path for target in targets for path in (target.offset, target.mask, target.kept_key)]


def entry_shape(table: Table, path: Path) -> tuple[int, ...]:
    """For a stored entry, or a history window outside any group of agents."""
    if (stream := table.windows.get(path)) is None:
        return tuple(table.like(path).shape[2:])
    length = () if stream.squeeze and stream.length == 1 else (stream.length,)
    return (*length, *table.like(stream.source).shape[2:])


def reward_path(table: Table, targets: Iterable[Target]) -> Path:
    """Where a batch has its reward. None needs to be stored if a goal's function gives it."""
    if any(target.rewards for target in targets):
        return locate(table.keys, "reward", table.has) or path_of(table.keys, "reward")
    return require(table.keys, "reward", table.has)


def _kind(table: Table, path: Path) -> tuple[torch.dtype, list[int]]:
    stored = table.windows[path].source if path in table.windows else path
    return table.like(stored).dtype, list(entry_shape(table, path))


def check_target(table: Table, target: Target, n_step: bool) -> None:
    """Raises unless a table has what the goal is made of."""
    name, source, who = target.name, target.source, f"The goal {show(target.name)}"
    stream = table.windows.get(source)
    if stream is None and not (source in table.leaves and source in table.stored):
        raise KeyError(
            f"{who} needs one stored tensor or history window as its source, but the data has no "
            f"such {show(source)}. It has {', '.join(map(show, table.paths))}."
        )
    if text := under(table.texts, [source, *target.paths]):
        raise TypeError(f"{who} is made of tensors, but {show(text[0])} is text.")
    stored = source if stream is None else stream.source
    if stream is not None and (stored in table.pools or group_shape(table.groups, stored[:-1])):
        raise ValueError(f"{who} cannot be a window of agents, or of a next entry in store_once.")
    if table.has(after := ("next", *stored)) and _kind(table, after) != _kind(table, stored):
        raise ValueError(
            f"{who} needs {show(stored)} and {show(after)} alike, got {_kind(table, stored)} and "
            f"{_kind(table, after)}. Convert one of them."
        )
    if group_shape(table.groups, name[:-1]):
        raise ValueError(f"{who} lies among agents, who share its offset. Name it outside them.")
    if target.goal_spec.keep and not table.has(name):
        raise KeyError(f"{who} has a share to keep, but the data has no {show(name)}. Store it.")

    wanted_dtype, wanted_shape = _kind(table, source)
    for path in filter(table.has, (name, ("next", *name))):
        dtype, shape = _kind(table, path)
        if shape != wanted_shape or (target.goal_spec.keep and dtype != wanted_dtype):
            raise ValueError(
                f"{who} is drawn from {show(source)}, which is {wanted_dtype} {wanted_shape}, but "
                f"the stored {show(path)} is {dtype} {shape}. Make them alike, or rename the goal."
            )
    taken = [path for path in under(table.paths, target.paths) if path not in target.paths[:2]]
    fields = ("reward", *FLAG_FIELDS, "episode_start", "index_serial")
    ours = [INDEX, WEIGHT, STEPS_TO_NEXT, ENDPOINT, BURN_IN_MASK, *table.rebuilt]
    ours += filter(None, [path_or_none(table.keys, field) for field in fields])
    if taken := taken + under(ours, target.paths):
        raise ValueError(f"{who} would replace {show(taken[0])}. Rename one of them.")
    if not table.flag_paths.keys() & {"is_init", "traj_ids"}:
        require_end_flags(table.flag_paths, table.keys, who)
    replaced = [reward_path(table, [target])] if target.rewards else []
    replaced += [("next", field) for field in END_FLAGS] if target.ends else []
    sources = [x.source for x in table.streams] + [x.source for x in table.spans.values()]
    for path in under(sources, replaced):
        raise ValueError(
            f"{who} replaces {show(path)}, but a window over that would show the stored one. Leave "
            "out the window, or work it out in a transform."
        )
    if n_step and (target.rewards or target.ends):
        rest = RestOfNStep(table, reward_path(table, [target]), summed=True)
        if rest.has_work:
            raise ValueError(
                f"{who} cannot relabel the n-step sums of several rewards, or of agents that have "
                "end flags of their own. Leave out n_step, or those entries."
            )
