"""The boundary rule in plain PyTorch, over whole grids of steps. docs/boundaries.md states it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels._recurrence import with_rank
from torchrl_traj.kernels._ring import CUT, SEVERED, START, Head, Rule

END_FLAGS = ("done", "terminated", "truncated")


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
        causes.append(flags["traj_ids"] != flags["traj_ids"].roll(-1, dim))
    for cause in causes:
        rank = max(done.ndim, cause.ndim)
        done = with_rank(done, rank).logical_or(with_rank(cause, rank))
    return done


def positions(like: Tensor) -> Tensor:
    """0, 1, ... down the rows of a ``[T, B]`` tensor, as ``[T, 1]``."""
    return torch.arange(like.shape[0], device=like.device).unsqueeze(1)


def shifted(x: Tensor, first: Tensor | bool | int) -> Tensor:
    """``x`` at t-1, with ``first`` at t=0."""
    result = x.roll(1, 0)
    result[:1] = first
    return result


def latest(flag: Tensor) -> Tensor:
    """The last row up to t at which ``flag`` holds, or -1."""
    return positions(flag).where(flag, -1).cummax(0).values


def linked_behind(link: Tensor) -> Tensor:
    """How many steps of its segment precede each step."""
    return positions(link) - latest(~shifted(link, False))


def linked_ahead(link: Tensor) -> Tensor:
    """How many steps of its segment follow each step."""
    return (positions(link) - latest(~link.flip(0))).flip(0)


def awaiting(done: Tensor, mask: Tensor, waiting: Tensor) -> tuple[Tensor, Tensor]:
    """Where the last unmasked step before was done, so that an unmasked one starts an episode.

    Args:
        done, mask: ``[T, B]`` with T >= 1.
        waiting: ``[B]``, the answer for the first row.

    Returns:
        The answer for each step, and for the row after them.
    """
    last = latest(mask)
    ended = done.gather(0, last.clamp(min=0)).where(last >= 0, waiting)
    return shifted(ended, waiting), ended[-1]


class Links(NamedTuple):
    """The rule, applied to ``[T, B]`` consecutive steps."""

    mask: Tensor
    done: Tensor
    terminated: Tensor
    link: Tensor  # to the next step
    start: Tensor | None  # the first step of an episode, where that is known
    cut: Tensor | None

    def usable(self, reach: int, horizon: int) -> Tensor:
        """Unmasked steps that have the past and the future that ``Head`` asks for."""
        valid, now = self.mask, positions(self.mask)
        if reach:
            assert self.start is not None
            depth = linked_behind(self.link)
            valid = valid & ((depth >= reach) | self.start.gather(0, now - depth))
        if horizon > 1:
            rest = linked_ahead(self.link)
            valid = valid & ((rest >= horizon - 1) | self.terminated.gather(0, now + rest))
        return valid

    def joins(self, usable: Tensor, cross_episodes: bool) -> Tensor:
        """Whether a slice may arrive at each step from the unmasked step before it."""
        joined = shifted(self.link & usable, False)
        if cross_episodes:
            before = shifted(latest(self.mask), -1)
            crossing = (before >= 0) & (self.done & usable).gather(0, before.clamp(min=0))
            if self.start is not None:
                crossing &= self.start
            if self.cut is not None:
                crossing &= shifted(latest(self.cut), -1) < before
            joined |= crossing
        return joined & usable


def cells_of(rule: Rule, head: Head, steps: Tensor) -> Tensor:
    if not head.oldest:
        return steps
    return (steps + head.oldest * rule.lanes).remainder_(rule.rows * rule.lanes)


def links(
    rule: Rule, head: Head, steps: Tensor | None = None, before: int = 0, after: int = 0
) -> Links:
    """The rule around 1-D ``steps``, as ``[before + 1 + after, len(steps)]``, or everywhere.

    What lies outside the ring counts as masked.
    """
    lanes = rule.lanes
    if steps is None:
        inside = torch.ones(head.length, lanes, dtype=torch.bool, device=rule.device)

        def read(column: Tensor) -> Tensor:
            end = (head.oldest + head.length) * lanes
            x = column[head.oldest * lanes : end]
            x = torch.cat([x, column[: end - len(column)]]) if end > len(column) else x
            return x.view(head.length, lanes, *column.shape[1:])
    else:
        offsets = torch.arange(-before * lanes, (after + 1) * lanes, lanes, device=rule.device)
        around = offsets.unsqueeze(1) + steps
        held = around.clamp(0, head.length * lanes - 1)
        cells, inside = cells_of(rule, head, held).view(-1), held == around

        def read(column: Tensor) -> Tensor:
            return column.index_select(0, cells).view(held.shape + column.shape[1:])

    flags = {field: _one_a_step(field, read(column)) for field, column in rule.flags.items()}
    mask = flags["mask"] & inside if "mask" in flags else inside
    start = flags.get("is_init")
    if rule.marks is not None:
        marks = read(rule.marks)
        severed = ((marks & SEVERED).bool() & inside).roll(-1, 0)
        severed[-1:] = False
        flags["cut"] = (marks & CUT).bool() | severed | flags.get("cut", False)
        start = (marks & START).bool() if rule.marks_starts else start
    if any(field in flags for field in END_FLAGS):
        done, terminated = endings(flags)
    else:
        done = terminated = torch.zeros_like(mask)
    link = ~stops(done, flags, 0) & mask & mask.roll(-1, 0)
    link[-1:] = False
    return Links(mask, done, terminated, link, start, flags.get("cut"))


def _one_a_step(field: str, x: Tensor) -> Tensor:
    """With a flag for each agent, the environment ends when they all have."""
    if field == "traj_ids":
        return x[..., 0]
    if x.shape[-1] == 1:
        return x.squeeze(-1).bool()
    return x.bool().any(-1) if field == "mask" else x.bool().all(-1)


def links_and_usable(
    rule: Rule, head: Head, steps: Tensor | None = None, before: int = 0, after: int = 0
) -> tuple[Links, Tensor]:
    """``links``, and which of its steps are usable."""
    past, future = min(head.reach, head.length), max(min(head.horizon - 1, head.length), 0)
    found = links(rule, head, steps, before + past, after + future)
    usable = found.usable(head.reach, head.horizon)
    if steps is None:
        return found, usable
    rows = slice(past, past + before + 1 + after)
    return Links._make(None if x is None else x[rows] for x in found), usable[rows]  # type: ignore[misc]


def run_length(rule: Rule, head: Head, steps: Tensor, limit: int, forwards: bool) -> Tensor:
    """How many links hold in a row from each of 1-D ``steps``, up to ``limit``.

    It looks a few steps at a time, so that its cost follows the links that it finds.
    """
    total, going, walked = torch.zeros_like(steps), slice(None), 0
    while walked < limit:
        width = min(limit - walked, 16)
        origin = steps[going] + (walked if forwards else -walked) * rule.lanes
        link = links(rule, head, origin, *((0, width) if forwards else (width, 0))).link[:-1]
        total[going] += (link if forwards else link.flip(0)).cumprod(0).sum(0)
        walked += width
        if walked < limit and not len(going := (total == walked).nonzero().view(-1)):  # type: ignore[assignment]
            break
    return total
