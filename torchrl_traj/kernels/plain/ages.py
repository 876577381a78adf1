"""Computes ages and marks from the boundary rule, in plain PyTorch.

A step's *age* is the number of links behind it in its segment, and its *marks* are bits for cuts,
episode starts and ends. ``kernels/operands.py`` defines both, and ``links.py`` states the rule.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from torchrl_traj.kernels.jobs import AgeUpdater, Comparer
from torchrl_traj.kernels.operands import (
    CUT_AFTER,
    CUT_BEFORE,
    DONE,
    MOST_AGE,
    RESUMES,
    START,
    TERMINATED,
    Ages,
    Head,
    ObservationPair,
    Rule,
    Seam,
)
from torchrl_traj.kernels.plain.links import END_FLAGS, Links, jumps, links

_CELLS_AT_ONCE = 1 << 20
_BREAK = 1 << 32  # ``Ages.chain`` grows by this much where no slice can pass.


def age_updater(rule: Rule, ages: Ages) -> AgeUpdater:
    return partial(make_ages, rule, ages)


def make_ages(
    rule: Rule,
    ages: Ages,
    row: int,
    steps: int,
    follows: bool,
    kept: int,
    first: int,
    seam: Seam | None = None,
    lanes: Tensor | None = None,
) -> None:
    """Does the work of ``jobs.AgeUpdater``, which explains the arguments, for flags of any kind.

    If ``lanes`` is given, only those lanes are updated.
    """
    for cells in _parts(ages, row, steps, lanes):
        before, new = cells[0], cells[1:]
        marks = ages.marks[cells]
        marks[1:] &= kept
        marks[1] |= first
        found = links(rule, cells, _has(marks, CUT_AFTER) | _has(marks.roll(-1, 0), CUT_BEFORE))
        if not follows:
            found.link[0] = found.goes_on[0] = False

        if seam is not None:
            _close_seam(rule, seam, found, marks, follows)
            seam = seam._replace(jumps=None)
        marks, real, done = marks[1:], found.mask[1:], found.done[1:]
        if "is_init" in rule.flags:
            marks = with_bit(marks, START, found.start[1:])
        elif not kept & START:
            waiting = waiting_after(ages, before) if follows else _has(marks[0], START)
            marks = with_bit(marks, START, awaiting(done, real, waiting)[0])
        if "cut" in rule.flags:
            marks = with_bit(marks, CUT_AFTER, found.cut[1:])
        marks = with_bit(marks, DONE, done)
        marks = with_bit(marks, TERMINATED, found.terminated[1:])
        ages.marks[new] = with_bit(marks, RESUMES, found.goes_on[:-1])
        ages.age[new] = _count(found.link[:-1], real, ages.age[before])
        if ages.memory is not ages.age:
            ages.memory[new] = _count(found.goes_on[:-1], real, ages.memory[before])
        follows, first = True, 0


def _close_seam(rule: Rule, seam: Seam, found: Links, marks: Tensor, follows: bool) -> None:
    """Cuts the links into a write where observations differ, and adds to ``seam.tally``.

    Row 0 of ``found`` and ``marks`` is the row before the new ones. Both are changed in place.
    """
    if counts_id_changes(rule):
        expected = (found.mask & ~found.done & ~found.cut)[:-1] & (found.mask & ~found.start)[1:]
        seam.tally[1] += (expected & ~found.link[:-1])[0 if follows else 1 :].sum()
    if seam.jumps is not None:
        cut = seam.jumps & found.goes_on[0]
        found.link[0] &= ~cut
        found.goes_on[0] &= ~cut
        marks[1] |= cut.to(torch.uint8) * CUT_BEFORE
        seam.tally[0] += cut.sum()


def counts_id_changes(rule: Rule) -> bool:
    """Returns whether to count the links that are missing only because a trajectory id changes.

    That needs end flags as well as ids. Without end flags, a new id is how an episode ends.
    """
    return "traj_ids" in rule.flags and not rule.flags.keys().isdisjoint(END_FLAGS)


def comparer(observation_pairs: Sequence[ObservationPair], ages: Ages) -> Comparer:
    """Returns a ``jobs.Comparer`` of these observations."""

    def compare(row: int) -> Tensor:
        before, cells = cells_in_rows(ages, row - 1, 2)
        return torch.stack([jumps(pair, before, cells) for pair in observation_pairs]).any(0)

    return compare


def _count(linked: Tensor, real: Tensor, before: Tensor) -> Tensor:
    """Returns the ages of ``[T, B]`` steps, with -1 where ``real`` is False.

    ``linked`` says whether each step is linked from the one before it, and ``before`` holds the
    ages of the row before the first.
    """
    time = _times(linked)
    origin = torch.where(linked, -1 - before.long(), time).cummax(0).values
    return torch.where(real, (time - origin).clamp(max=MOST_AGE), -1).int()


def make_chain(ages: Ages, row: int, steps: int) -> None:
    """Computes ``ages.chain`` for rows that have their ages, continuing from the row before.

    A slice cannot pass a cut, a segment's end that is not done, or a segment's beginning that is
    not the start of an episode.
    """
    assert ages.chain is not None
    for cells in _parts(ages, row, steps):
        age, marks = ages.age[cells], ages.marks[cells]
        cut = _has(marks[:-1], CUT_AFTER) | _has(marks[1:], CUT_BEFORE)
        unfinished = (age[:-1] >= 0) & (age[1:] <= 0) & ~_has(marks[:-1], DONE)
        midway = (age[1:] == 0) & ~_has(marks[1:], START)
        gains = (cut | unfinished | midway) * _BREAK + (age[1:] >= 0)
        ages.chain[cells[1:]] = ages.chain[cells[0]] + gains.cumsum(0)


def awaiting(done: Tensor, mask: Tensor, waiting: Tensor) -> tuple[Tensor, Tensor]:
    """Finds the steps at which a new episode is due, because the last unmasked step was done.

    Such a step starts an episode if it is unmasked itself.

    Args:
        done, mask: ``[T, B]`` with T >= 1.
        waiting: ``[B]``, the answer for the first row.

    Returns:
        The answer for each step, and the answer for the row after them.
    """
    last = _times(mask).where(mask, -1).cummax(0).values
    ended = done.gather(0, last.clamp(min=0)).where(last >= 0, waiting)
    return torch.cat([waiting[None], ended[:-1]]), ended[-1]


def waiting_after(ages: Ages, cells: Tensor) -> Tensor:
    """Returns whether the next unmasked step after each cell starts an episode."""
    marks = ages.marks[cells]
    return _has(marks, DONE).where(ages.age[cells] >= 0, _has(marks, START))


def renew_starts(ages: Ages, head: Head, lanes: Tensor | None) -> None:
    """Recomputes the START marks from the DONE marks, after flags were edited.

    The oldest row keeps its START marks, as does each step after a cut.
    """
    waiting = None
    for cells in _parts(ages, head.oldest, head.length, lanes):
        marks = ages.marks[cells]
        stays = _has(marks[:-1], CUT_AFTER) | _has(marks[1:], CUT_BEFORE)
        marks, new = marks[1:], cells[1:]
        if waiting is None:
            waiting = _has(marks[0], START)
        # Padding that keeps its START passes it on to the next unmasked step, just as an unmasked
        # step's DONE makes the next one a start.
        real = ages.age[new] >= 0
        handed_on = _has(marks, DONE).where(real, _has(marks, START))
        starts, waiting = awaiting(handed_on, real | stays, waiting)
        ages.marks[new] = marks.where(stays, with_bit(marks, START, starts))


def forget_starts(ages: Ages, head: Head) -> None:
    """Clears START on each step that has no unmasked step before it in the ring."""
    rows = 1
    while True:
        cells = cells_in_rows(ages, head.oldest, rows)
        real = ages.age[cells] >= 0
        marks = ages.marks[cells]
        ages.marks[cells] = marks.where(real.cumsum(0) > real, marks & (255 - START))
        if rows == head.length or real.any(0).all():
            return
        rows = min(4 * rows, head.length)


def _parts(ages: Ages, row: int, steps: int, lanes: Tensor | None = None) -> Iterator[Tensor]:
    """Yields the cells of ``steps`` rows in parts of bounded size.

    Each part is ``[1 + T, B]``: the row before the part, and then its own T rows.
    """
    most = max(_CELLS_AT_ONCE // max(ages.lanes if lanes is None else len(lanes), 1), 1)
    for start in range(0, steps, most):
        yield cells_in_rows(ages, row + start - 1, 1 + min(most, steps - start), lanes)


def cells_in_rows(ages: Ages, row: int, steps: int, lanes: Tensor | None = None) -> Tensor:
    """Returns the ``[steps, lanes]`` cells from a physical row on, wrapping around the ring."""
    device = ages.age.device
    rows = torch.arange(row, row + steps, device=device) % ages.rows
    lanes = torch.arange(ages.lanes, device=device) if lanes is None else lanes
    return rows.unsqueeze(1) * ages.lanes + lanes


def _times(like: Tensor) -> Tensor:
    """Returns the row numbers 0, 1, ... of a ``[T, B]`` tensor, as ``[T, 1]``."""
    return torch.arange(len(like), device=like.device).unsqueeze(1)


def _has(marks: Tensor, bit: int) -> Tensor:
    return (marks & bit).bool()


def with_bit(marks: Tensor, bit: int, where: Tensor) -> Tensor:
    """Returns ``marks`` with ``bit`` set wherever ``where`` is True, and cleared elsewhere."""
    return marks & (255 - bit) | where.to(torch.uint8) * bit
