"""End flags that mean the same in every row of a mix's batch.

A member that has only ``done`` takes each end for a termination, and one that also has
``terminated`` does not. So the batch cannot just keep the flags that all members have.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.keys import END_FLAGS, Keys, Path, locate, path_of
from torchrl_traj.tensors import Leaves

Flags = dict[str, Path]  # by their field in ``Keys``


class Implied(NamedTuple):
    """A flag that a member lacks, and that follows from those that it has."""

    path: Path
    field: str
    sources: Flags

    def values(self, leaves: Leaves) -> Tensor:
        done, terminated = plain.endings({f: leaves[p].bool() for f, p in self.sources.items()})
        return {"done": done, "terminated": terminated, "truncated": done & ~terminated}[self.field]


def implied_flags(
    members: Sequence[tuple[Collection[Path], Keys]], wanted: Collection[Path]
) -> list[list[Implied]]:
    """For each member, given as its entries and its keys, the flags that it must add.

    Where members differ in their flags, all get ``done`` and ``terminated``. They also get any flag
    that is ``wanted``.
    """
    groups = [_flags_by_group(*member) for member in members]
    result: list[list[Implied]] = [[] for _ in members]
    for group in [name for name in groups[0] if all(name in own for own in groups)]:
        found = [own[group] for own in groups]
        places = {path: field for flags in found for field, path in flags.items()}
        for field in END_FLAGS:
            if field not in places.values():
                default = path_of(members[0][1], field) if group is None else (*group, field)
                places.setdefault(default, field)
        differ = any(flags != found[0] for flags in found)
        for path, field in places.items():
            if path in wanted or (differ and field != "truncated"):
                for (paths, _), flags, implied in zip(members, found, result):
                    if path not in paths and all(path != other.path for other in implied):
                        implied.append(Implied(path, field, flags))
    return result


def _flags_by_group(paths: Collection[Path], keys: Keys) -> dict[Path | None, Flags]:
    """Under None, the flags that ``keys`` names. Under its path, those of each other group."""
    groups: dict[Path | None, Flags] = {}
    for field in END_FLAGS:
        try:
            path = locate(keys, field, paths.__contains__)
        except KeyError:  # A transform has renamed or dropped it.
            continue
        if path is not None:
            groups.setdefault(None, {})[field] = path
    for path in paths:
        if path[0] == "next" and path[-1] in END_FLAGS:
            groups.setdefault(path[:-1], {})[path[-1]] = path
    return groups
