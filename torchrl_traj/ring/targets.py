"""``Target`` is a goal in the form that a read needs, and ``check_target`` checks its data."""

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
from torchrl_traj.ring.nstep import ExtraNStepEntries
from torchrl_traj.ring.table import Table
from torchrl_traj.tensors import group_shape, under


class Target(NamedTuple):
    """A user's ``Goal`` together with its name, with its keys converted to paths."""

    name: Path  # where a batch has the goal
    source: Path  # the entry that the goal is drawn from
    goal_spec: GoalSpec  # how the kernels choose it
    rewards: bool  # whether the goal has a function that replaces the reward
    ends: bool  # whether the goal has a function that replaces the end flags

    @property
    def offset(self) -> Path:
        """The path of the entry that says how many steps ahead the goal is."""
        return (f"{self.name[-1]}_offset",)

    @property
    def mask(self) -> Path:
        """The path of the entry that says whether the goal is in the step's segment."""
        return (f"{self.name[-1]}_mask",)

    @property
    def kept_key(self) -> Path:
        """The path at which a read flags the steps that kept their goal. No batch has it."""
        return ("", "kept", *self.name)

    def arguments(self, function: str) -> tuple[Path, Path]:
        """Returns where a read puts the next state and the goal for a user's function.

        ``function`` is "reward" or "terminated". Each gets its own copies, which it may change.
        """
        return ("", function, "achieved"), ("", function, "goal")

    @property
    def paths(self) -> list[Path]:
        """The paths of the entries that this goal adds to a batch."""
        return [self.name, ("next", *self.name), self.offset, self.mask]


def goal_results(targets: Iterable[Target]) -> list[Path]:
    """Returns the keys of the three results that a read gives for each goal, after all others."""
    return [path for target in targets for path in (target.offset, target.mask, target.kept_key)]


def entry_shape(table: Table, path: Path) -> tuple[int, ...]:
    """Returns the shape per step of a stored entry, or of a history window not among agents."""
    if (stream := table.windows.get(path)) is None:
        return tuple(table.template(path).shape[2:])
    length = () if stream.squeeze and stream.length == 1 else (stream.length,)
    return (*length, *table.template(stream.source).shape[2:])


def reward_path(table: Table, targets: Iterable[Target]) -> Path:
    """Returns the path of a batch's reward. It need not be stored if a goal computes it."""
    if any(target.rewards for target in targets):
        return locate(table.keys, "reward", table.has) or path_of(table.keys, "reward")
    return require(table.keys, "reward", table.has)


def _kind(table: Table, path: Path) -> tuple[torch.dtype, list[int]]:
    """Returns the dtype and the shape per step of a stored entry or a history window."""
    stored = table.windows[path].source if path in table.windows else path
    return table.template(stored).dtype, list(entry_shape(table, path))


def check_target(table: Table, target: Target, n_step: bool) -> None:
    """Raises unless the table has all that this goal needs, and no entry conflicts with it."""
    name, source, who = target.name, target.source, f"The goal {show(target.name)}"
    stream = table.windows.get(source)
    if stream is None and not (source in table.leaves and source in table.stored):
        raise KeyError(
            f"{who} needs one stored tensor or history window as its source, but the data has no "
            f"such {show(source)}. It has {', '.join(map(show, table.paths))}."
        )
    if text := under(table.texts, [source, *target.paths]):
        raise TypeError(
            f"{who} can only read and replace tensors, but {show(text[0])} is text. Choose another "
            "source or name for the goal."
        )
    stored = source if stream is None else stream.source
    if stream is not None and stored in table.pools:
        raise ValueError(
            f"{who} is drawn from a window over {show(stored)}, but a goal cannot use a window "
            "over a next entry that is under store_once. Choose another source, or take that "
            "entry out of store_once."
        )
    if stream is not None and group_shape(table.groups, stored[:-1]):
        raise ValueError(
            f"{who} is drawn from a window over {show(stored)}, but a goal cannot use a window "
            "inside a group of agents. Choose another source."
        )
    if table.has(after := ("next", *stored)) and _kind(table, after) != _kind(table, stored):
        raise ValueError(
            f"{who} needs {show(stored)} and {show(after)} to have the same dtype and shape, but "
            f"they have {_kind(table, stored)} and {_kind(table, after)}. Convert one of them."
        )
    if group_shape(table.groups, name[:-1]):
        raise ValueError(
            f"{who} is named inside a group of agents, but one goal is drawn for all agents of a "
            "step. Give it a name outside that group."
        )
    if target.goal_spec.keep and not table.has(name):
        raise KeyError(
            f"{who} has a share to keep (keep > 0), which reuses the stored goal, but the data has "
            f"no {show(name)}. Store it, or set keep=0."
        )

    wanted_dtype, wanted_shape = _kind(table, source)
    for path in filter(table.has, (name, ("next", *name))):
        dtype, shape = _kind(table, path)
        if shape != wanted_shape or (target.goal_spec.keep and dtype != wanted_dtype):
            raise ValueError(
                f"{who} is drawn from {show(source)}, which is {wanted_dtype} {wanted_shape}, but "
                f"the stored {show(path)} is {dtype} {shape}. Convert one to match the other, or "
                "rename the goal."
            )
    taken = [path for path in under(table.paths, target.paths) if path not in target.paths[:2]]
    fields = ("reward", *FLAG_FIELDS, "episode_start", "index_serial")
    reserved = [INDEX, WEIGHT, STEPS_TO_NEXT, ENDPOINT, BURN_IN_MASK, *table.rebuilt]
    reserved += filter(None, [path_or_none(table.keys, field) for field in fields])
    if taken := taken + under(reserved, target.paths):
        raise ValueError(
            f"{who} would replace {show(taken[0])} in a batch, because the goal, its offset or its "
            "mask needs that key. Rename the goal or that entry."
        )
    if not table.flag_paths.keys() & {"is_init", "traj_ids"}:
        require_end_flags(table.flag_paths, table.keys, who)
    replaced = [reward_path(table, [target])] if target.rewards else []
    replaced += [("next", field) for field in END_FLAGS] if target.ends else []
    sources = [x.source for x in table.streams] + [x.source for x in table.offset_windows.values()]
    if windowed := under(sources, replaced):
        raise ValueError(
            f"{who} replaces {show(windowed[0])}, but a window over that entry would show the "
            "stored one. Leave out the window, or compute it in a transform."
        )
    if n_step and (target.rewards or target.ends):
        rest = ExtraNStepEntries(table, reward_path(table, [target]), summed=True)
        if rest.has_work:
            raise ValueError(
                f"{who} cannot relabel the n-step sums of several rewards, or of agents that have "
                "end flags of their own. Leave out n_step, or those entries."
            )
