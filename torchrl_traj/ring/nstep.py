"""The parts of an n-step transition that the read kernels do not compute.

The kernels sum one float32 or float64 reward, and stop where the environment's episode ends. This
file sums any other rewards and entries, and handles agents that end before the others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels.operands import Head
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import (
    END_FLAGS,
    STEPS_TO_NEXT,
    Path,
    flag_paths,
    named,
    require_end_flags,
    show,
)
from torchrl_traj.ring.table import Table
from torchrl_traj.tensors import Leaves, under

_END_OF_LIFE = ("next", "end-of-life")  # TorchRL's EndOfLifeTransform writes it.
Read = Callable[[Head, Tensor, Sequence[Path]], Leaves]


def check_n_step(table: Table) -> None:
    """Raises unless the data holds one-step transitions and shows where each sum must stop."""
    require_end_flags(table.flag_paths, table.keys, "NStep")
    if STEPS_TO_NEXT in table.stored:
        raise ValueError(
            "NStep needs one-step transitions, but the data has 'steps_to_next_obs', which marks "
            "transitions of several steps. Store one-step transitions, or leave out NStep."
        )
    if table.has(_END_OF_LIFE) and not {"done", "terminated"} & set(named(table.keys)):
        life = show(_END_OF_LIFE)
        raise ValueError(
            f"The data has {life}, and NStep cannot tell whether your loss stops there. To stop "
            f"each sum at a lost life, pass keys=Keys(done={life}, terminated={life}). To sum over "
            "lost lives, pass keys=Keys(done=('next', 'done'))."
        )


def next_entries(paths: Collection[Path]) -> list[Path]:
    """Returns the paths of the entries that describe what follows a step.

    Those are everything under "next", and any ``next_x`` that is stored beside an ``x``.
    """
    roots = {path[0] for path in paths}
    groups = {"next", *[f"next_{name}" for name in roots]}
    return [path for path in paths if path[0] in groups]


def summed_entries(table: Table, sums: Sequence[Path]) -> list[Path]:
    """Returns the columns that ``NStep(sums=...)`` names, and raises if one cannot be summed.

    As for the reward, a key may leave out its leading "next".
    """
    found = []
    for key in sums:
        paths = under(table.paths, [("next", *key)]) or under(table.paths, [key])
        if not paths:
            raise KeyError(
                f"NStep(sums=...) names {show(key)}, but the data has no such entry. Store it, or "
                "leave it out of sums."
            )
        for path in paths:
            if path in table.flag_paths.values() or path[-1] in END_FLAGS:
                kind = "a flag"
            elif path in table.texts:
                kind = "text"
            elif path in table.rebuilt:
                kind = "a window"
            elif path not in table.leaves:
                kind = "under store_once"
            else:
                continue
            raise ValueError(
                f"NStep cannot sum {show(path)}, because it is {kind}. Leave it out of sums."
            )
        found += paths
    return found


class _Team(NamedTuple):
    """A group of agents that have end flags of their own."""

    flags: dict[str, Path]  # the paths of its end flags, by their field in Keys
    shape: tuple[int, ...]  # the shape of the group, with one element per agent
    rewards: list[Path]  # the summed entries that have a value for each agent
    entries: list[Path]  # the group's other next entries that have a value for each agent


def _teams(table: Table, rewards: list[Path], named_reward: Path) -> list[_Team]:
    """Finds the groups of agents with their own end flags, and each group's rewards and entries."""
    groups: dict[Path, dict[str, Path]] = {}
    for path in table.leaves:
        if path[0] == "next" and path[-1] in END_FLAGS:
            groups.setdefault(path[:-1], {})[path[-1]] = path
    own = {f: path for f, path in flag_paths(table.keys, table.has).items() if f in END_FLAGS}
    own_group = next(iter(own.values()))[:-1]
    groups[own_group] = groups.get(own_group, {}) | own

    teams = []
    for group, flags in groups.items():
        shape = tuple(table.template(next(iter(flags.values()))).shape[2:])
        shape = shape[:-1] if shape[-1:] == (1,) else shape
        if math.prod(shape) == 1 and any(p in table.flag_paths.values() for p in flags.values()):
            continue  # These are the environment's own flags, at which every sum already stops.

        def fits(path: Path, shape: tuple[int, ...] = shape) -> bool:
            stored = table.windows[path].source if path in table.windows else path
            return table.template(stored).shape[2 : 2 + len(shape)] == shape

        team_rewards = [
            p for p in rewards if p[:-1] == group or (p == named_reward and group == own_group)
        ]
        entries = under(table.paths, [group]) if len(group) > 1 else []
        entries = [p for p in entries if p not in (*rewards, *flags.values()) and fits(p)]
        teams.append(_Team(flags, shape, list(filter(fits, team_rewards)), entries))
    return teams


class ExtraNStepEntries:
    """Completes an n-step transition after the read kernels have run.

    It sums every entry under "next" that is called "reward". Each agent with its own end flags
    stops at its own end. If ``has_work`` is False, there is no need to call it.

    Args:
        table: the stored columns.
        named_reward: the path of the reward that ``Keys`` names.
        summed: whether ``named_reward`` is summed elsewhere, usually by a kernel. It is then summed
            here only if it belongs to agents with their own end flags.
        further: other entries to sum.
    """

    def __init__(
        self, table: Table, named_reward: Path, summed: bool, further: Sequence[Path] = ()
    ) -> None:
        rewards = [path for path in table.leaves if path[0] == "next" and path[-1] == "reward"]
        others = [path for path in dict.fromkeys([*rewards, *further]) if path != named_reward]
        self._table, self._named = table, named_reward
        self._teams = _teams(table, [named_reward, *others], named_reward)
        team_rewards = [path for team in self._teams for path in team.rewards]
        self._rewards = [
            path for path in others + [named_reward] * (not summed) if path not in team_rewards
        ]
        self.has_work = bool(self._rewards or self._teams)

    def __call__(
        self, leaves: Leaves, head: Head, steps: Tensor, n: int, gamma: float, read: Read
    ) -> None:
        """Puts the sums, and the agents' own flags and next entries, into ``leaves``.

        ``leaves`` holds what was read at ``steps``, and ``read`` reads entries at other steps.
        """
        table, batch, steps = self._table, steps.shape, steps.reshape(-1)
        held = plain.Held(table.age_source.ages, head)
        steps = steps.where((steps >= 0) & (steps < held.size), steps % held.lanes)
        taken = held.ahead(steps, n - 1) + 1
        found: Leaves = {}
        for path in self._rewards:
            found[path] = plain.discounted(held, table.flat(path), steps, taken, n, gamma)
        for team in self._teams:
            own, terminated = self._own_ends(team, held, steps, taken, n, found)
            for path in team.rewards:
                found[path] = plain.discounted(held, table.flat(path), steps, own, n, gamma)
            early = (own < with_rank(taken, own.ndim)) & ~terminated
            if team.flags.keys() & {"truncated"} or len(team.flags) > 1:
                # A truncated agent bootstraps with gamma ** k, so each reward gets its own step
                # count k. A terminated agent does not bootstrap, and keeps the shared count.
                for path in [p for p in team.rewards if p == self._named or p[-1] == "reward"]:
                    counts = with_rank(
                        own.where(early, with_rank(taken, own.ndim)), found[path].ndim
                    )
                    key = STEPS_TO_NEXT if path == self._named else path[1:-1] + STEPS_TO_NEXT
                    found[key] = counts.expand_as(found[path]).contiguous()
                self._give_own_entries(team, leaves, head, steps, own, early, read)
        leaves |= {path: x.view(batch + x.shape[1:]) for path, x in found.items()}

    def _own_ends(
        self, team: _Team, held: plain.Held, steps: Tensor, taken: Tensor, n: int, found: Leaves
    ) -> tuple[Tensor, Tensor]:
        """Returns how many steps each agent takes, and whether it terminates at the last of them.

        It also adds each agent's end flags at that last step to ``found``.
        """
        longest = n if n <= 16 or not len(steps) else int(taken.max())
        lags = torch.arange(longest, device=steps.device).unsqueeze(1).minimum(taken - 1)
        cells = held.cells(steps + lags * held.lanes)
        flags = {
            field: self._table.flat(path)[cells].reshape(*cells.shape, *team.shape)
            for field, path in team.flags.items()
        }
        done, terminated = plain.endings({field: x.bool() for field, x in flags.items()})
        lag = (~done).cumprod(0).sum(0).minimum(with_rank(taken - 1, done.ndim - 1)).unsqueeze(0)
        for field, path in team.flags.items():
            found[path] = (
                flags[field].gather(0, lag).view(len(steps), *self._table.template(path).shape[2:])
            )
        return lag[0] + 1, terminated.gather(0, lag)[0]

    def _give_own_entries(
        self,
        team: _Team,
        leaves: Leaves,
        head: Head,
        steps: Tensor,
        own: Tensor,
        early: Tensor,
        read: Read,
    ) -> None:
        """Gives each agent that was truncated ``early`` the next entries of its own last step."""
        row, *agent = where = early.nonzero(as_tuple=True)
        if not len(row):
            return
        if not team.entries:
            raise ValueError(
                "An agent was truncated before the others, so NStep needs that agent's own next "
                "observation, but no per-agent entry is stored in the same group as "
                f"{show(next(iter(team.flags.values())))}. Put the agents' entries and flags in "
                'one group, such as "agents".'
            )
        ends = steps[row] + (own[where] - 1) * self._table.lanes
        for path, x in read(head, ends, [path for path in team.entries if path in leaves]).items():
            target = plain.indexable(leaves[path]).view(len(steps), *x.shape[1:])
            target[where] = plain.indexable(x)[(torch.arange(len(row), device=row.device), *agent)]
