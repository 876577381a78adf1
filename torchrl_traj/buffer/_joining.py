"""Joining the batches of a ``MixedBuffer``'s members into one."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.buffer._members import SOURCE, Member
from torchrl_traj.kernels import plain
from torchrl_traj.schema import (
    INDEX,
    STEPS_TO_NEXT,
    WEIGHT,
    Groups,
    Leaves,
    Path,
    assemble,
    moved,
    path_of,
    show,
    take_apart_with_text,
)


def joined(
    drawn: Mapping[Member, TensorDictBase], generator: torch.Generator | None
) -> TensorDictBase:
    """The rows of all batches, shuffled, on the first device among them that is not the CPU."""
    members, batches = list(drawn), list(drawn.values())
    strings: dict[int, str] = {}
    parts, groups, _ = zip(*[take_apart_with_text(batch, strings) for batch in batches])
    first = batches[0]
    for member, batch, leaves in zip(members, batches, parts):
        if batch.shape[1:] != first.shape[1:]:
            shapes = [list(x.shape) for x in (first, batch)]
            raise _disagreement(
                "The batch", (members[0], member), shapes, "Give them like samplers"
            )
        if SOURCE in leaves:
            raise ValueError(f"The member {member.name!r} has an entry 'source'. Rename it.")
        device = next(iter(leaves.values())).device
        leaves[SOURCE] = torch.full(batch.shape, member.position, device=device)
    device = next(
        (x[SOURCE].device for x in parts if not x[SOURCE].is_cpu), parts[0][SOURCE].device
    )
    for batch, leaves in zip(batches, parts):
        if batch.device != device or strings:
            leaves.update({path: moved(x, device) for path, x in leaves.items()})
    _fill_in(members, parts)

    count = sum(map(len, batches))
    where = device if generator is None else generator.device
    order = moved(torch.randperm(count, generator=generator, device=where), device)
    result: Leaves = {}
    for path, like in parts[0].items():
        found = [leaves[path] for leaves in parts if path in leaves]
        if len(found) < len(parts):
            continue
        for member, x, own in zip(members, found, groups):
            if own.get(path) != groups[0].get(path):
                kinds = ["text" if path in marked else "a tensor" for marked in (groups[0], own)]
                raise _disagreement(show(path), (members[0], member), kinds, "Convert one")
            if x.dtype is not like.dtype or (
                x.shape != like.shape and x.shape[1:] != like.shape[1:]
            ):
                kinds = [f"{y.dtype} {list(y.shape[first.ndim :])}" for y in (like, x)]
                raise _disagreement(show(path), (members[0], member), kinds, "Convert one")
        result[path] = plain.rows_of(torch.cat(found), order)
    shared: Groups = {p: x for p, x in groups[0].items() if all(g.get(p) == x for g in groups)}
    timed = first.ndim > 1 and "time" in compat.dim_names(first)
    lookup = (lambda _: strings) if strings else None
    return assemble(result, shared, (count, *first.shape[1:]), device, timed, lookup)


def _fill_in(members: list[Member], parts: tuple[Leaves, ...]) -> None:
    """Gives every part the bookkeeping that one of them has."""
    if len({x[INDEX].ndim for x in parts if INDEX in x}) > 1:  # A flat storage is one lane.
        for leaves in parts:
            if INDEX in leaves and leaves[INDEX].ndim == leaves[SOURCE].ndim:
                leaves[INDEX] = torch.stack([leaves[INDEX], leaves[INDEX] * 0], -1)
    absent: dict[Path, int] = {WEIGHT: 1, STEPS_TO_NEXT: 1}
    for member in members:
        absent |= {path_of(member.keys, "mask"): 1, path_of(member.keys, "index_serial"): -1}
    for path, value in absent.items():
        like: Tensor | None = next((leaves[path] for leaves in parts if path in leaves), None)
        for leaves in parts if like is not None else ():
            assert like is not None
            if path in leaves:
                leaves[path] = leaves[path].to(like.dtype)
            else:
                leaves[path] = like.new_full((len(leaves[SOURCE]), *like.shape[1:]), value)


def _disagreement(what: str, members: tuple[Member, Member], kinds: list, cure: str) -> ValueError:
    sides = " but ".join(f"{kind} in {member.name!r}" for member, kind in zip(members, kinds))
    return ValueError(f"{what} is {sides}. {cure}, so that their rows can be joined.")
