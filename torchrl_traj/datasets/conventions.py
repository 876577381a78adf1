"""Other projects' names and layouts for episodes: the one table that every way in reads.

Each row follows that project's own source or documentation. An entry keeps its name where the
buffer's ``Keys`` name it, or the buffer has a column of that name.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels.backends import hard_flag
from torchrl_traj.keys import Path, show
from torchrl_traj.store.checks import Write
from torchrl_traj.tensors import Groups, Leaves, under

NextKeys = Sequence[Path]  # the entries, or groups, that are to get a next one
_ACTION, _REWARD = ("action",), ("reward",)
_DONE, _TERMINATED, _TRUNCATED = ("done",), ("terminated",), ("truncated",)


def with_next_groups(groups: Groups, leaves: Leaves) -> Groups:
    """A next entry is text, or lies among agents, if the present one does."""
    twins = {("next", *path): extra for path, extra in groups.items() if extra}
    return {path: extra for path, extra in twins.items() if under(leaves, [path])} | groups


def _flag(write: Write, name: str) -> Tensor | None:
    """An entry that has one number a step, as bools of the write's batch shape."""
    x = write.leaves.get((name,))
    if x is None or x.numel() != write.batch.numel():
        return None
    hard_flag(repr(name), x)
    return x.reshape(write.batch).bool()


def _by_time(write: Write, x: Tensor) -> Tensor:
    return write._replace(leaves={(): x}).grid(())


def _without(write: Write, *names: str) -> Write:
    return write._replace(leaves={p: x for p, x in write.leaves.items() if p[0] not in names})


def _ending(write: Write, terminated: Tensor) -> Write:
    """A whole episode, which is truncated unless it is ``terminated``."""
    is_last = torch.arange(write.steps, device=terminated.device) == write.steps - 1
    flags = {_TERMINATED: terminated, _TRUNCATED: is_last & ~terminated}
    return write._replace(leaves=write.leaves | flags)


def _from_states(write: Write, next_keys: NextKeys, late: Collection[Path] = ()) -> Write:
    """Steps from rows that are states, and so one more. The ``late`` entries lie a row late."""
    leaves = {path: x[1:] if path in late else x[:-1] for path, x in write.leaves.items()}
    named = under(leaves, next_keys)
    leaves |= {("next", *path): write.leaves[path][1:] for path in named if path[0] != "next"}
    groups = with_next_groups(write.groups, leaves)
    return write._replace(leaves=leaves, groups=groups, batch=torch.Size([write.steps - 1]))


# LeRobot


def _lerobot_starts(write: Write) -> Tensor | None:
    if ("episode_index",) not in write.leaves:
        return None
    index = write.grid(("episode_index",)).reshape(write.steps, write.lanes, -1)
    return (index != index.roll(1, 0)).any(-1)


def _lerobot(write: Write, next_keys: NextKeys) -> Write:
    """Its "next.done" is set at terminations and at time limits alike, and so decides neither."""
    done = _flag(write, "next.done")
    moves: dict[Path, Path] = {
        p: ("next", p[0][len("next.") :]) for p in write.leaves if p[0].startswith("next.")
    }
    moves |= {("next." + path[0],): path for path in (_REWARD, _TERMINATED, _TRUNCATED)}
    moves.pop(("next.done",), None)
    write = moved_entries(write, moves)
    if _TRUNCATED in write.leaves:
        return (
            write if _TERMINATED in write.leaves else moved_entries(write, {("next.done",): _DONE})
        )
    if (terminated := _flag(write, "terminated")) is not None:
        return _ending(write, terminated) if ("episode_index",) in write.leaves else write
    if next_keys and done is not None and done.any():
        raise ValueError(
            "Its 'next.done' does not tell a termination from a time limit. Add an entry "
            "'terminated' that does. Or keep every step, with no next entries: next_keys=()."
        )
    return write


# RLPD


def _rlpd(write: Write, next_keys: NextKeys) -> Write:
    """``dones`` marks every end, and ``masks`` is 0 at terminations."""
    if _DONE not in write.leaves or _TERMINATED in write.leaves:
        return write
    if (goes_on := _flag(write, "masks")) is None:
        return write
    write = _without(write, "masks")
    terminated = ~goes_on.view(write.leaves[_DONE].shape)
    return write._replace(leaves=write.leaves | {_TERMINATED: terminated})


# RLDS


def _rlds_starts(write: Write) -> Tensor | None:
    if (is_last := _flag(write, "is_last")) is None:
        return None
    is_first, after_last = _flag(write, "is_first"), _by_time(write, is_last).roll(1, 0)
    return after_last if is_first is None else after_last | _by_time(write, is_first)


def _rlds(write: Write, next_keys: NextKeys) -> Write:
    """The row with ``is_last`` holds only the final observation, and whether that is terminal."""
    if (is_last := _flag(write, "is_last")) is None:
        return write
    is_terminal = _flag(write, "is_terminal")
    is_terminal = torch.zeros_like(is_last) if is_terminal is None else is_terminal
    write = _without(write, "is_first", "is_last", "is_terminal")
    if not is_last[-1] or is_last[:-1].any():  # It is unfinished, or it ends too soon.
        return write._replace(leaves=write.leaves | {_DONE: is_last, _TERMINATED: is_terminal})
    if _REWARD not in write.leaves or not write.leaves[_REWARD][-1].nan_to_num().any():
        return _ending(_from_states(write, next_keys), is_terminal[1:])
    if next_keys:
        raise ValueError(
            "By RLDS's rules its last row holds only the final observation, yet that row has a "
            "reward. If it is a step, as in many robot datasets, keep it with next_keys=(). If its "
            "reward means nothing, set that to 0."
        )
    return _ending(write, is_terminal)


# TD-MPC2


def _holds_no_step(write: Write) -> Tensor | None:
    """By row. Its later versions put NaN into the action too, and earlier ones a random one."""
    path = _REWARD if ("obs",) in write.leaves and _REWARD in write.leaves else _ACTION
    if path not in write.leaves or not write.leaves[path].is_floating_point():
        return None
    is_nan = write.grid(path).reshape(write.steps, write.lanes, -1).isnan().all(-1)
    return is_nan if is_nan[0].all() else None


def _td_mpc2(write: Write, next_keys: NextKeys) -> Write:
    """Row 0 holds only the first observation. Each later row has the step that led to it."""
    if _holds_no_step(write) is None:
        return write
    write = _from_states(write, next_keys, late=(_ACTION, _REWARD, _DONE, _TERMINATED, _TRUNCATED))
    if _DONE in write.leaves or _TRUNCATED in write.leaves:
        return write
    terminated = _flag(write, "terminated")
    never = torch.zeros(
        write.steps, dtype=torch.bool, device=next(iter(write.leaves.values())).device
    )
    return _ending(write, never if terminated is None else terminated)


# Stable-Baselines


def _stable_baselines_starts(write: Write) -> Tensor | None:
    starts = _flag(write, "episode_starts")
    return None if starts is None else _by_time(write, starts)


class Convention(NamedTuple):
    names: Mapping[str, str] = {}  # TorchRL's, by the project's own
    # Entries and groups that are left out, each with the entry that shows it to be the project's.
    not_of_steps: Mapping[str, str] = {}
    marks: tuple[str, ...] = ()  # entries that only ``starts`` reads, and that are then left out
    # For episodes that lie end to end: by time and lane, where one begins; None if it cannot tell.
    starts: Callable[[Write], Tensor | None] = lambda _: None
    # Lays an episode out as TorchRL does, or leaves one of another convention as it is.
    layout: Callable[[Write, NextKeys], Write] = lambda write, _: write


_PLURALS = {"observations": "observation", "actions": "action", "rewards": "reward"}
# Layouts apply in this order. LeRobot's reads the end flags, so it follows those that shift them.
CONVENTIONS = {
    "Minari": Convention(_PLURALS | {"terminations": "terminated", "truncations": "truncated"}),
    "D4RL": Convention(
        _PLURALS | {"terminals": "terminated", "timeouts": "truncated"},
        not_of_steps={"metadata": "terminals"},
    ),
    "robomimic": Convention(_PLURALS | {"dones": "done"}),
    "RLPD": Convention(_PLURALS | {"dones": "done", "dones_float": "done"}, layout=_rlpd),
    "RLDS": Convention(starts=_rlds_starts, layout=_rlds),
    "TD-MPC2": Convention(starts=_holds_no_step, layout=_td_mpc2),
    "LeRobot": Convention({"index": "dataset_index"}, starts=_lerobot_starts, layout=_lerobot),
    "Stable-Baselines": Convention(
        _PLURALS,
        not_of_steps={"episode_returns": "episode_starts"},
        marks=("episode_starts",),
        starts=_stable_baselines_starts,
    ),
}
NAMES = {own: ours for row in CONVENTIONS.values() for own, ours in row.names.items()}
_MARKS = {name for row in CONVENTIONS.values() for name in row.marks}
_NOT_OF_STEPS = dict(item for row in CONVENTIONS.values() for item in row.not_of_steps.items())


def is_of_steps(name: object, beside: Collection[object]) -> bool:
    """D4RL's reader joins the names of a group and its entries with slashes."""
    sign = _NOT_OF_STEPS.get(name.partition("/")[0]) if isinstance(name, str) else None
    return sign is None or sign not in beside


def moved_entries(write: Write, moves: Mapping[Path, Path]) -> Write:
    if moves.keys().isdisjoint(write.leaves):
        return write
    leaves: Leaves = {}
    for path, x in write.leaves.items():
        if (new := moves.get(path, path)) in leaves:
            raise KeyError(f"{show(path)} and another entry both mean {show(new)}. Drop one.")
        leaves[new] = x
    groups = {moves.get(path, path): extra for path, extra in write.groups.items()}
    return write._replace(leaves=leaves, groups=groups)


def renamed(write: Write, kept: Collection[str]) -> Write:
    """With TorchRL's names. "next_x" beside "x" becomes ``("next", "x")``."""
    roots = {path[0] for path in write.leaves}

    def ours(name: str) -> str:
        return name if name in kept or NAMES.get(name) in roots else NAMES.get(name, name)

    new: dict[str, Path] = {}
    for name in roots:
        present = name.removeprefix("next_")
        if name != present and present in roots and name not in kept:
            new[name] = "next", ours(present)
        elif ours(name) != name:
            new[name] = (ours(name),)
    paths = [path for path in (*write.leaves, *write.groups) if path[0] in new]
    return moved_entries(write, {path: new[path[0]] + path[1:] for path in paths})


def episode_starts(write: Write) -> Tensor | None:
    """By time and lane, where any convention's marks say that an episode begins."""
    found = [x for row in CONVENTIONS.values() if (x := row.starts(write)) is not None]
    return torch.stack(found).any(0) if found else None


def laid_out(write: Write, next_keys: NextKeys, kept: Collection[str]) -> Write:
    """An episode with TorchRL's names, in TorchRL's layout but for the place of its outcomes."""
    for row in CONVENTIONS.values():
        write = row.layout(write, next_keys) if write.steps else write
    return _without(write, *[name for name in _MARKS if name not in kept])
