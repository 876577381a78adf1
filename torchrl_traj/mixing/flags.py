"""Makes the end flags mean the same in every row of a ``MixedBuffer``'s batch.

In a member that has only ``done``, every episode end counts as a termination. In one that also has
``terminated``, it does not. If the batch kept only the flags that all members have, time limits
would turn into terminations. So each member derives the flags that it lacks.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.keys import END_FLAGS, Keys, Path, locate, path_of
from torchrl_traj.tensors import Leaves

Flags = dict[str, Path]  # the key of each end flag, by its field in ``Keys``, such as "done"


class Implied(NamedTuple):
    """An end flag that a member lacks, and that is derived from the flags that it has."""

    path: Path  # its key in the batch
    field: str  # "done", "terminated" or "truncated"
    sources: Flags  # the member's flags from which it is derived

    def values(self, leaves: Leaves) -> Tensor:
        """Computes the flag from the member's tensors."""
        done, terminated = plain.endings({f: leaves[p].bool() for f, p in self.sources.items()})
        return {"done": done, "terminated": terminated, "truncated": done & ~terminated}[self.field]


def implied_flags(
    members: Sequence[tuple[Collection[Path], Keys]], wanted: Collection[Path]
) -> list[list[Implied]]:
    """Returns, for each member, the end flags that it must derive.

    If the members have different flags, all of them get ``done`` and ``terminated``.

    Args:
        members: for each member, the keys of its entries and its ``Keys``.
        wanted: keys that the batch should have. All members get any end flag among them.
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
    """Returns a member's end flags, by the group that they lie in, such as ``("next", "agents")``.

    The flags that ``keys`` names are also listed under None.
    """
    groups: dict[Path | None, Flags] = {}
    for field in END_FLAGS:
        try:
            path = locate(keys, field, paths.__contains__)
        except KeyError:  # A transform has renamed or dropped this flag.
            continue
        if path is not None:
            groups.setdefault(None, {})[field] = path
    for path in paths:
        if path[0] == "next" and path[-1] in END_FLAGS:
            groups.setdefault(path[:-1], {})[path[-1]] = path
    return groups
