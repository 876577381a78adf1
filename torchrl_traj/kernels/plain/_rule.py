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
        changes = flags["traj_ids"] != flags["traj_ids"].roll(-1, dim)
        if "renumbered" in flags:
            changes = changes & ~with_rank(flags["renumbered"], changes.ndim)
        causes.append(changes)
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
    goes_on: Tensor  # ``link``, or a done step that no reset followed: windows look back over it
    start: Tensor | None  # the first step of an episode, where that is known
    cut: Tensor | None

    def usable(self, reach: int, horizon: int) -> Tensor:
        """Unmasked steps that have the past and the future that ``Head`` asks for."""
        valid, now = self.mask, positions(self.mask)
        if reach:
            assert self.start is not None
            depth = linked_behind(self.goes_on)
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


def episode_starts(rule: Rule, head: Head, steps: Tensor | None = None) -> Tensor:
    """Whether each of 1-D unmasked ``steps``, or of all, is the first of its episode."""
    before = 1
    while True:
        found = links(rule, head, steps, before)
        start = found.start
        if start is None:
            first = torch.full_like(found.mask[0], head.intact)
            start = awaiting(found.done, found.mask, first)[0]
        if steps is None:
            return start
        hidden = ~found.mask[:-1].any(0) & (steps >= (before + 1) * rule.lanes)  # by padding
        if found.start is not None or "mask" not in rule.flags or not hidden.any():
            return start[-1]
        before *= 4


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
    start = flags.get("episode_start", flags.get("is_init"))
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
    if rule.ends:
        every = torch.arange(mask.numel(), device=rule.device).view(mask.shape)
        flags["renumbered"] = renumbered(
            rule, cells_of(rule, head, every if steps is None else held)
        )
    goes_on = ~stops(~mask, flags, 0) & mask.roll(-1, 0)
    goes_on[-1:] = False
    link = goes_on & ~done
    goes_on = goes_on if "is_init" in flags else link
    return Links(mask, done, terminated, link, goes_on, start, flags.get("cut"))


def ended_any(rule: Rule, cells: Tensor) -> Tensor:
    """Whether the id changes after each of ``cells``, while one of the rule's ``ends`` is set."""
    ids = rule.flags["traj_ids"][:, 0]
    changes = ids[cells] != ids[(cells + rule.lanes) % len(ids)]
    return changes & torch.stack([x[cells].bool().any(-1) for x in rule.ends]).any(0)


def renumbered(rule: Rule, cells: Tensor) -> Tensor:
    """Whether the environment went on after each of ``cells``, though its id changed."""
    result = ended_any(rule, cells)
    most = max((1 << 24) // max([x[0].nbytes for x, _ in rule.twins] + [1]), 1)
    for at in result.view(-1).nonzero().view(-1).split(most) if rule.twins else ():
        here = cells.reshape(-1)[at]
        later = (here + rule.lanes) % (rule.rows * rule.lanes)
        for told, found in rule.twins:
            x = told.view(torch.uint8)[here]
            result.view(-1)[at] &= (
                x == (0 if found is None else found.view(torch.uint8)[later])
            ).all(1)
    return result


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
    """How far each of 1-D ``steps`` sees, up to ``limit``: along links, or back as windows do.

    It looks a few steps at a time, so that its cost follows the links that it finds.
    """
    total, going, walked = torch.zeros_like(steps), slice(None), 0
    while walked < limit:
        width = min(limit - walked, 16)
        origin = steps[going] + (walked if forwards else -walked) * rule.lanes
        found = links(rule, head, origin, *((0, width) if forwards else (width, 0)))
        link = found.link[:-1] if forwards else found.goes_on[:-1].flip(0)
        total[going] += link.cumprod(0).sum(0)
        walked += width
        if walked < limit and not len(going := (total == walked).nonzero().view(-1)):  # type: ignore[assignment]
            break
    return total
