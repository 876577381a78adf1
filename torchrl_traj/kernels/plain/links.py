"""The boundary rule: which steps are linked. docs/boundaries.md puts it in words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels.operands import ObservationPair, Rule
from torchrl_traj.kernels.plain.read import rows_of
from torchrl_traj.kernels.recurrence import with_rank

END_FLAGS = ("done", "terminated", "truncated")
_COMPARED_AT_ONCE = 1 << 24  # bytes


def endings(flags: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """``(done, terminated)`` from whichever end flags there are; they are bool."""
    done, terminated, truncated = [flags.get(field) for field in END_FLAGS]
    if done is None:
        if terminated is None:
            return flags["truncated"], torch.zeros_like(flags["truncated"])
        return terminated if truncated is None else terminated | truncated, terminated
    if terminated is None:
        return done, done if truncated is None else done & ~truncated
    return done | terminated, terminated


def stops(done: Tensor, flags: dict[str, Tensor], dim: int) -> Tensor:
    """Whether flags other than the mask part each step from the next along ``dim``.

    The answer for the last step means nothing. Flags of lower rank gain trailing axes.
    """
    causes = [flags["cut"].bool()] if "cut" in flags else []
    if "is_init" in flags:
        causes.append(flags["is_init"].bool().roll(-1, dim))
    if "traj_ids" in flags:
        changes = flags["traj_ids"] != flags["traj_ids"].roll(-1, dim)
        if "renumbered" in flags:
            changes = changes & ~with_rank(flags["renumbered"], changes.ndim)
        causes.append(changes)
    for cause in causes:
        rank = max(done.ndim, cause.ndim)
        done = with_rank(done, rank).logical_or(with_rank(cause, rank))
    return done


class Links(NamedTuple):
    """The rule, applied to ``[T, B]`` consecutive steps."""

    mask: Tensor
    done: Tensor
    terminated: Tensor
    link: Tensor  # to the next step
    goes_on: Tensor  # ``link``, or a done step that no reset followed: windows look back over it
    start: Tensor  # the first step of an episode
    cut: Tensor


def links(rule: Rule, cells: Tensor, cut: Tensor) -> Links:
    """The rule at ``[T, B]`` cells of consecutive rows. ``cut`` has the links cut by no flag.

    Without ``is_init``, it finds no starts: those depend on steps that may lie further back.
    """
    flags = {field: _one_a_step(field, column, cells) for field, column in rule.flags.items()}
    flags["cut"] = cut | flags["cut"] if "cut" in flags else cut
    mask = flags["mask"] if "mask" in flags else torch.ones_like(cut)
    done = terminated = torch.zeros_like(cut)
    if flags.keys() & END_FLAGS:
        done, terminated = endings(flags)
    if rule.ends:
        flags["renumbered"] = renumbered(rule, cells)
    goes_on = ~stops(~mask, flags, 0) & mask.roll(-1, 0)
    goes_on[-1] = False
    link = goes_on & ~done
    if "is_init" not in flags:  # Nothing then tells a lost life from the end of an episode.
        goes_on = link
    start = flags.get("episode_start", flags.get("is_init", torch.zeros_like(cut)))
    return Links(mask, done, terminated, link, goes_on, start, flags["cut"])


def _one_a_step(field: str, column: Tensor, cells: Tensor) -> Tensor:
    """With a flag for each agent, the environment ends when they all have."""
    x = column.index_select(0, cells.view(-1)).unflatten(0, cells.shape)
    if field == "traj_ids":
        return x[..., 0]
    if x.shape[-1] == 1:
        return x.squeeze(-1).bool()
    return x.bool().any(-1) if field == "mask" else x.bool().all(-1)


def ended_any(rule: Rule, cells: Tensor) -> Tensor:
    """Whether the id changes after each of ``[T, B]`` cells, at one of the rule's ``ends``."""
    ids = rule.flags["traj_ids"][cells, 0]
    changes = ids != ids.roll(-1, 0)
    changes[-1] = False
    return changes & torch.cat([x[cells].bool() for x in rule.ends], -1).any(-1)


def renumbered(rule: Rule, cells: Tensor) -> Tensor:
    """Whether the environment went on after each of ``[T, B]`` cells, though its id changed."""
    result, flat, lanes = ended_any(rule, cells).view(-1), cells.view(-1), cells.shape[1]
    # To learn where ids change, the host would have to wait for a GPU. It compares everywhere.
    everywhere = torch.arange(len(flat) - lanes, device=flat.device)
    suspects = result.nonzero().view(-1) if result.is_cpu else everywhere
    for pair in rule.observation_pairs if len(suspects) else ():
        for at in suspects.split(max(_COMPARED_AT_ONCE // max(pair.own[0].nbytes, 1), 1)):
            result[at] &= ~jumps(pair, flat[at], flat[at + lanes])
    return result.view(cells.shape)


def jumps(pair: ObservationPair, before: Tensor, cells: Tensor) -> Tensor:
    """Whether each of 1-D ``cells`` fails to continue the cell ``before`` it."""
    own, ended = rows_of(pair.own, cells), [flags[before] for flags in pair.ended]
    if isinstance(pair.following, Tensor):
        return unlike(rows_of(pair.following, before), own, ended)
    entry_ids = pair.following.entry_ids[before]  # Without a slot, it is the following step's own.
    kept = rows_of(pair.following.entries, pair.following.place(entry_ids - 1))
    return (entry_ids > 0) & unlike(kept.view(own.shape), own, ended)


def unlike(following: Tensor, own: Tensor, ended: Sequence[Tensor]) -> Tensor:
    """Whether ``[..., numbers]`` next observations are not these ``own``; see ``ObservationPair``."""
    if following.dtype is not own.dtype:  # One may be the other, rounded.
        coarser = min(following, own, key=lambda x: (x.is_floating_point(), x.element_size()))
        following, own = following.to(coarser.dtype), own.to(coarser.dtype)
    is_nan = following != following
    differs = (following != own) & ~(is_nan & (own != own))
    for flags in ended:
        by_agent = differs.unflatten(-1, (flags.shape[-1], -1))
        differs = (by_agent & ~flags.bool().unsqueeze(-1)).flatten(-2)
    return differs.any(-1) & ~is_nan.all(-1)
