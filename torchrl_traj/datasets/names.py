"""Translates other projects' key names to TorchRL's, where a name has only one meaning.

Nothing here shifts an entry in time. An entry keeps its name if the buffer's ``Keys`` names it, or
if the buffer has a column of that name. Functions take those names as ``kept``.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from torchrl_traj.kernels.backends import require_binary
from torchrl_traj.keys import Path, show
from torchrl_traj.store.checks import Write
from torchrl_traj.tensors import Groups, Leaves, under

TORCHRL_NAMES = {
    "observations": "observation",
    "actions": "action",
    "rewards": "reward",
    "terminations": "terminated",
    "terminals": "terminated",
    "truncations": "truncated",
    "timeouts": "truncated",
    "dones": "done",
    "dones_float": "done",
    "index": "dataset_index",  # TorchRL's buffers write an "index" of their own into each batch.
}
EPISODE_INDEX, EPISODE_STARTS = ("episode_index",), ("episode_starts",)
# D4RL and Stable-Baselines store entries that do not have one row for each step. Each key here is
# such an entry. It is left out if the data also has the entry named by its value.
_NOT_BY_STEP = {"metadata": "terminals", "episode_returns": "episode_starts"}
_DONE, _TERMINATED, _TRUNCATED = ("done",), ("terminated",), ("truncated",)


def with_next_groups(groups: Groups, leaves: Leaves) -> Groups:
    """Returns ``groups``, with each next entry given the text marker or agent dims of its entry."""
    of_next = {("next", *path): extra for path, extra in groups.items() if extra}
    return {path: extra for path, extra in of_next.items() if under(leaves, [path])} | groups


def is_by_step(name: object, beside: Collection[object]) -> bool:
    """Returns False for a known entry that has no row for each step, such as D4RL's "metadata".

    ``beside`` holds the data's other names. Only the part of ``name`` before a slash counts,
    because D4RL's own loader joins the names of a group and of its entries with slashes.
    """
    sign = _NOT_BY_STEP.get(name.partition("/")[0]) if isinstance(name, str) else None
    return sign is None or sign not in beside


def moved_entries(write: Write, moves: Mapping[Path, Path]) -> Write:
    """Returns ``write`` with its entries renamed by ``moves``, which maps old keys to new ones."""
    if moves.keys().isdisjoint(write.leaves):
        return write
    leaves: Leaves = {}
    for path, x in write.leaves.items():
        if (new := moves.get(path, path)) in leaves:
            raise KeyError(
                f"{show(path)} and another entry both mean {show(new)}. Remove one of the two."
            )
        leaves[new] = x
    groups = {moves.get(path, path): extra for path, extra in write.groups.items()}
    return write._replace(leaves=leaves, groups=groups)


def renamed(write: Write, kept: Collection[str], has_reward: bool) -> Write:
    """Returns ``write`` with TorchRL's names. If it has "x", "next_x" becomes ``("next", "x")``."""
    roots = {path[0] for path in write.leaves}
    kept = kept if has_reward else {*kept, "terminals"}

    def torchrl_name(name: str) -> str:
        other = TORCHRL_NAMES.get(name, name)
        return name if name in kept or other in roots else other

    new: dict[str, Path] = {}
    for name in roots:
        present = name.removeprefix("next_")
        if name != present and present in roots and name not in kept:
            new[name] = "next", torchrl_name(present)
        elif torchrl_name(name) != name:
            new[name] = (torchrl_name(name),)
    paths = [path for path in (*write.leaves, *write.groups) if path[0] in new]
    return moved_entries(write, {path: new[path[0]] + path[1:] for path in paths})


def after_renaming(keys: Sequence[Path], paths: Collection[Path]) -> list[Path]:
    """Translates the user's ``keys`` to TorchRL's names, unless ``paths`` has them as they are.

    This lets a user name an entry as the dataset's file does, though it has been renamed.
    """
    return [
        key if under(paths, [key[:1]]) else (TORCHRL_NAMES.get(key[0], key[0]), *key[1:])
        for key in keys
    ]


def episode_starts(write: Write) -> Tensor | None:
    """Returns ``[steps, lanes]`` bools that are True where a new episode begins.

    They come from "episode_index" or "episode_starts". Returns None if the data has neither.
    """
    found = []
    if EPISODE_INDEX in write.leaves:
        index = write.grid(EPISODE_INDEX).reshape(write.steps, write.lanes, -1)
        found.append((index != index.roll(1, 0)).any(-1))
    if _flag(write, EPISODE_STARTS) is not None:
        found.append(write.grid(EPISODE_STARTS).reshape(write.steps, write.lanes).bool())
    return torch.stack(found).any(0) if found else None


def without_starts(write: Write, kept: Collection[str]) -> Write:
    """Drops "episode_starts", which is redundant once the episodes have been split."""
    if EPISODE_STARTS[0] in kept:
        return write
    return write._replace(leaves={p: x for p, x in write.leaves.items() if p != EPISODE_STARTS})


def with_dotted_next(write: Write, needs_ends: bool) -> Write:
    """Turns LeRobot's "next.x" into ``("next", "x")``, and derives end flags where it can.

    LeRobot sets "next.done" at both terminations and time limits, so that entry alone cannot tell
    which of the two happened.

    Args:
        write: the episode.
        needs_ends: whether the episode will get next observations. If so, it matters how the
            episode ended, and having only "next.done" is an error.
    """
    done = _flag(write, ("next.done",))
    moves: dict[Path, Path] = {
        path: ("next", path[0].removeprefix("next."))
        for path in write.leaves
        if path[0].startswith("next.")
    }
    moves |= {(f"next.{name}",): (name,) for name in ("reward", "terminated", "truncated")}
    moves.pop(("next.done",), None)
    write = moved_entries(write, moves)
    if _TRUNCATED in write.leaves:
        has_both = _TERMINATED in write.leaves
        return write if has_both else moved_entries(write, {("next.done",): _DONE})
    if (terminated := _flag(write, _TERMINATED)) is not None:
        if EPISODE_INDEX not in write.leaves:
            return write
        is_last = torch.arange(write.steps, device=terminated.device) == write.steps - 1
        flags = {_TERMINATED: terminated, _TRUNCATED: is_last & ~terminated}
        return write._replace(leaves=write.leaves | flags)
    if needs_ends and done is not None and done.any():
        raise ValueError(
            "The data's 'next.done' does not distinguish a termination from a time limit. Add an "
            "entry 'terminated' that does. Or pass next_keys=() to keep every step and store no "
            "next entries."
        )
    return write


def _flag(write: Write, path: Path) -> Tensor | None:
    """Returns an entry as bools of the batch shape, or None unless it has one number a step."""
    x = write.leaves.get(path)
    if x is None or x.numel() != write.batch.numel():
        return None
    require_binary(show(path), x)
    return x.reshape(write.batch).bool()
