"""The boundary rule, which decides whether a step is linked to the next one of its lane.

Returns, history and slices follow links, so nothing flows between steps that are not linked. The
manual's page on boundaries states the rule in words. ``kernels/operands.py`` defines cells, cuts
and lost lives.
"""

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
    """Returns ``(done, terminated)``, derived from whichever bool end flags are in ``flags``."""
    done, terminated, truncated = [flags.get(field) for field in END_FLAGS]
    if done is None:
        if terminated is None:
            return flags["truncated"], torch.zeros_like(flags["truncated"])
        return terminated if truncated is None else terminated | truncated, terminated
    if terminated is None:
        return done, done if truncated is None else done & ~truncated
    return done | terminated, terminated


def stops(done: Tensor, flags: dict[str, Tensor], dim: int) -> Tensor:
    """Returns whether ``done``, a cut, a reset or a new id separates each step from the next.

    Time runs along ``dim``, and the mask is not looked at. The answer for the last step means
    nothing. Flags of lower rank gain trailing axes.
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
    """The result of the boundary rule for consecutive steps. Each field is bool ``[T, B]``."""

    mask: Tensor  # False on padding
    done: Tensor
    terminated: Tensor
    link: Tensor  # The step is linked to the next one.
    goes_on: Tensor  # History may look back over this step: it is linked, or is a lost life.
    start: Tensor  # The step is the first of an episode.
    cut: Tensor  # The link to the next step is cut, whatever the other flags say.


def links(rule: Rule, cells: Tensor, cut: Tensor) -> Links:
    """Applies the rule to ``[T, B]`` cells of consecutive rows.

    ``cut`` marks the steps whose links are cut though no flag column says so. Without ``is_init``
    or ``episode_start``, no episode starts are found, because they depend on steps that may lie
    before these rows.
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
    if "is_init" not in flags:  # Without it, a lost life looks like the end of an episode.
        goes_on = link
    start = flags.get("episode_start", flags.get("is_init", torch.zeros_like(cut)))
    return Links(mask, done, terminated, link, goes_on, start, flags["cut"])


def _one_a_step(field: str, column: Tensor, cells: Tensor) -> Tensor:
    """Reads a flag column at ``cells``, and reduces flags for each agent to one for each step.

    The mask is set if any agent's is, and other flags if all agents' are. So an environment ends
    when all its agents have. The trajectory id is the first agent's.
    """
    x = column.index_select(0, cells.view(-1)).unflatten(0, cells.shape)
    if field == "traj_ids":
        return x[..., 0]
    if x.shape[-1] == 1:
        return x.squeeze(-1).bool()
    return x.bool().any(-1) if field == "mask" else x.bool().all(-1)


def ended_any(rule: Rule, cells: Tensor) -> Tensor:
    """Returns for ``[T, B]`` cells whether the id changes next, and a flag of ``ends`` is set."""
    ids = rule.flags["traj_ids"][cells, 0]
    changes = ids != ids.roll(-1, 0)
    changes[-1] = False
    return changes & torch.cat([x[cells].bool() for x in rule.ends], -1).any(-1)


def renumbered(rule: Rule, cells: Tensor) -> Tensor:
    """Returns for ``[T, B]`` cells whether the environment went on, though its id changed next.

    That is so if some agent ended there, and the following step's observations continue this one's.
    """
    result, flat, lanes = ended_any(rule, cells).view(-1), cells.view(-1), cells.shape[1]
    # To learn where ids change, the host would have to wait for a GPU. So on a GPU we compare the
    # observations at every step.
    everywhere = torch.arange(len(flat) - lanes, device=flat.device)
    suspects = result.nonzero().view(-1) if result.is_cpu else everywhere
    if len(suspects):
        for pair in rule.observation_pairs:
            for at in suspects.split(max(_COMPARED_AT_ONCE // max(pair.own[0].nbytes, 1), 1)):
                result[at] &= ~jumps(pair, flat[at], flat[at + lanes])
    return result.view(cells.shape)


def jumps(pair: ObservationPair, before: Tensor, cells: Tensor) -> Tensor:
    """Returns whether the observation at each cell differs from the next observation at ``before``.

    ``before`` and ``cells`` are 1-D, and have the same length.
    """
    own, ended = rows_of(pair.own, cells), [flags[before] for flags in pair.ended]
    if isinstance(pair.following, Tensor):
        return unlike(rows_of(pair.following, before), own, ended)
    # An id of 0 means that the next observation is the following step's own, so the two agree.
    entry_ids = pair.following.entry_ids[before]
    kept = rows_of(pair.following.entries, pair.following.place(entry_ids - 1))
    return (entry_ids > 0) & unlike(kept.view(own.shape), own, ended)


def unlike(following: Tensor, own: Tensor, ended: Sequence[Tensor]) -> Tensor:
    """Returns whether the next observations ``following`` differ from the observations ``own``.

    Both are ``[..., numbers]``. ``ObservationPair`` says how NaN and ended agents are treated.
    """
    if following.dtype is not own.dtype:  # One may be a rounded copy of the other.
        coarser = min(following, own, key=lambda x: (x.is_floating_point(), x.element_size()))
        following, own = following.to(coarser.dtype), own.to(coarser.dtype)
    is_nan = following != following
    differs = (following != own) & ~(is_nan & (own != own))
    for flags in ended:
        by_agent = differs.unflatten(-1, (flags.shape[-1], -1))
        differs = (by_agent & ~flags.bool().unsqueeze(-1)).flatten(-2)
    return differs.any(-1) & ~is_nan.all(-1)
