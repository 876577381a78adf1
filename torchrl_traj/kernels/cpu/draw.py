"""Draws slices uniformly and lists their steps, in Numba.

A *candidate* is a slice that may be drawn, encoded as ``anchor * length + overhang``.
``Slicing`` in ``kernels/operands.py`` explains that, and what a chain is. The kernels take arrays
as addresses.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels.cpu.held import (
    RING,
    CpuRing,
    age,
    ahead,
    along_chain,
    chain_ahead,
    marked,
    opens_chain,
    request,
    rings_of,
    usable,
    usable_behind,
)
from torchrl_traj.kernels.cpu.intrinsics import (
    INT64,
    compiled,
    inline,
    kernel,
    random_bits,
    read,
    write,
)
from torchrl_traj.kernels.operands import (
    BEGINS,
    BURN_IN,
    LEARNING,
    OPENS,
    START,
    Ages,
    Head,
    Slicing,
    integers,
)

_LARGEST = (1 << 63) - 1
_AHEAD = 16  # While one proposal is tested, the age of the one this far ahead is prefetched.
_ATTEMPTS_A_LISTING = 8  # Listing one segment costs about as much as this many proposals.


@inline
def _fits(ring: CpuRing, slicing: Slicing, anchor: int, overhang: int) -> bool:
    """Returns whether the candidate slice at a usable anchor is valid."""
    if slicing.pad:
        return overhang == 0 or opens_chain(ring, anchor)
    return chain_ahead(ring, anchor, slicing.length - 1) == slicing.length - 1


@kernel
def _draw(ring: CpuRing, slicing: Slicing | None, seed: int, candidates: int, count: int) -> int:
    """Proposes slices at random until ``count`` are valid, or too many proposals have failed.

    It writes the valid ones to ``candidates``, and returns their number.
    """
    length = overhangs = 1
    if slicing is not None:
        length, overhangs = slicing.length, slicing.length if slicing.pad else 1
    choices = ring.size * overhangs
    # Random numbers of at least ``fair`` are rejected, so that the remainder has no modulo bias.
    fair = _LARGEST // choices * choices
    found = 0
    for attempt in range((64 * count + 512) * overhangs):
        request(ring, random_bits(seed, attempt + _AHEAD) % choices // overhangs)
        bits = random_bits(seed, attempt)
        anchor, overhang = divmod(bits % choices, overhangs)
        if bits >= fair or not usable(ring, anchor):
            continue
        if slicing is None or _fits(ring, slicing, anchor, overhang):
            write(candidates, found, anchor * length + overhang)
            found += 1
            if found == count:
                break
    return found


@inline
def _choices(ring: CpuRing, slicing: Slicing, first: int, size: int) -> int:
    """Returns how many valid slices a segment has, with ``size`` steps from ``first`` on.

    The result is 0 or less if it has none, or if ``first`` is not its first usable step.
    """
    if not opens_chain(ring, first) or not usable(ring, first):
        return 0
    return size + slicing.length - 1 if slicing.pad else size - slicing.length + 1


@inline
def _candidate_in(ring: CpuRing, slicing: Slicing, first: int, size: int, place: int) -> int:
    """Returns candidate slice number ``place`` of a segment. Those with overhang come last."""
    inside, overhang = (place, 0) if place < size else (0, place - size + 1)
    return (first + inside * ring.lanes) * slicing.length + overhang


@kernel
def _draw_by_segment(
    ring: CpuRing, slicing: Slicing, seed: int, candidates: int, count: int
) -> int:
    """Like ``_draw``, but proposes a segment's first step, and then draws a slice in that segment.

    It gives up if segments turn out to be so few that listing them all is cheaper than finding them
    at random.
    """
    fair, found, attempt = _LARGEST // ring.size * ring.size, 0, 0
    attempts_per_draw = 64 + int(math.sqrt(_ATTEMPTS_A_LISTING * ring.size / count))
    while found < count and attempt < (found + 4) * attempts_per_draw:
        request(ring, random_bits(seed, attempt + _AHEAD) % ring.size)
        bits = random_bits(seed, attempt)
        first = bits % ring.size
        if bits < fair and opens_chain(ring, first):
            size = ahead(ring, first, ring.rows) + 1
            choices = _choices(ring, slicing, first, size)
            if choices > 0:
                place = random_bits(seed, -1 - attempt) % choices
                write(candidates, found, _candidate_in(ring, slicing, first, size, place))
                found += 1
        attempt += 1
    return found


@kernel
def _list_segments(ring: CpuRing, slicing: Slicing, firsts: int, room: int) -> int:
    """Counts the segments that hold a valid slice, and writes the first steps of up to ``room``.

    It uses the ages to jump back along each lane, so it reads only a few steps of each segment.
    """
    count = 0
    for lane in range(ring.lanes):
        last = ring.size - ring.lanes + lane
        while last >= 0:
            first = last - max(usable_behind(ring, last, ring.rows), 0) * ring.lanes
            if _choices(ring, slicing, first, ahead(ring, first, ring.rows) + 1) > 0:
                if count < room:
                    write(firsts, count, first)
                count += 1
            last = first - ring.lanes
    return count


@kernel
def _draw_from_list(
    ring: CpuRing,
    slicing: Slicing,
    seed: int,
    firsts: int,
    listed: int,
    candidates: int,
    count: int,
) -> int:
    """Draws ``count`` times one of the ``listed`` segments, and then a slice in it."""
    for i in range(count):
        first = read(firsts, random_bits(seed, i) % listed, INT64)
        size = ahead(ring, first, ring.rows) + 1
        place = random_bits(seed, -1 - i) % _choices(ring, slicing, first, size)
        write(candidates, i, _candidate_in(ring, slicing, first, size, place))
    return count


@kernel
def _lay_out(
    ring: CpuRing, slicing: Slicing, candidates: int, count: int, steps: int, roles: int
) -> int:
    """Writes the step and the role of each slot of ``count`` candidate slices."""
    length, burn_in = slicing.length, slicing.burn_in
    for i in range(count):
        anchor, overhang = divmod(read(candidates, i, INT64), length)
        first = -max(usable_behind(ring, anchor, burn_in), 0)
        last = chain_ahead(ring, anchor, length - 1 - overhang)
        step = anchor + first * ring.lanes
        for slot in range(-burn_in, length):  # Padding repeats the nearest real step.
            role = 0
            if first < slot <= last:
                step = along_chain(ring, step, 1)
            if first <= slot <= last:
                role = BURN_IN if slot < 0 else LEARNING
                if slot == first or (ring.chain and age(ring, step) == 0):
                    role |= OPENS | BEGINS * marked(ring, step, START)
            at = i * (burn_in + length) + burn_in + slot
            write(steps, at, step)
            write(roles, at, np.uint8(role))
    return count


def as_integers(slicing: Slicing) -> Slicing | None:
    """Returns ``slicing`` with integer fields for a kernel, or None for single steps.

    With None, Numba compiles the kernel without the code for slices.
    """
    return None if slicing == Slicing() else Slicing._make(map(int, slicing))


class Drawer:
    """Draws candidate slices by rejection sampling. See ``jobs.Drawer``."""

    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        self._ring = rings_of(ages)
        self._ages, self._slicing = ages, as_integers(slicing)
        draw = _draw_by_segment if slicing.by_segment else _draw
        self._kernel = compiled(draw, ring=RING, slicing=self._slicing)

    def __call__(self, head: Head, count: int, rng: torch.Generator | None) -> Tensor | None:
        seed = integers(_LARGEST, 1, rng, self._ages.age.device)
        candidates, ring = seed.new_empty(count), self._ring(head)
        found = self._kernel(ring, self._slicing, seed.item(), candidates.data_ptr(), count)
        return candidates if found == count else None

    def is_sure(self, head: Head) -> bool:
        return False


class SegmentDrawer(Drawer):
    """Draws by segment. If segments are too few to find at random, it lists them all.

    The cost of that list grows with the number of segments, and hardly with their lengths.
    """

    def __call__(self, head: Head, count: int, rng: torch.Generator | None) -> Tensor | None:
        candidates = super().__call__(head, count, rng)
        if candidates is not None:
            return candidates
        ring, slicing = self._ring(head), self._slicing
        list_segments = compiled(_list_segments, ring=RING, slicing=slicing)
        listed = list_segments(ring, slicing, 0, 0)
        if not listed:
            return None
        seed = integers(_LARGEST, 1, rng, self._ages.age.device)
        firsts, candidates = seed.new_empty(listed), seed.new_empty(count)
        list_segments(ring, slicing, firsts.data_ptr(), listed)
        draw = compiled(_draw_from_list, ring=RING, slicing=slicing)
        draw(ring, slicing, seed.item(), firsts.data_ptr(), listed, candidates.data_ptr(), count)
        return candidates


class Slicer:
    """Lists the steps and roles of candidate slices. See ``jobs.Slicer``."""

    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        self._ring = rings_of(ages)
        self._ages, self._slicing = ages, Slicing._make(map(int, slicing))
        self._kernel = compiled(_lay_out, ring=RING, slicing=self._slicing)

    def __call__(self, head: Head, candidates: Tensor) -> tuple[Tensor, Tensor]:
        slicing, count = self._slicing, candidates.numel()
        steps = candidates.new_empty(count, slicing.burn_in + slicing.length)
        roles = torch.empty_like(steps, dtype=torch.uint8)
        self._kernel(
            self._ring(head),
            slicing,
            candidates.data_ptr(),
            count,
            steps.data_ptr(),
            roles.data_ptr(),
        )
        return steps, roles


def drawer(ages: Ages, slicing: Slicing) -> Drawer:
    return SegmentDrawer(ages, slicing) if slicing.by_segment else Drawer(ages, slicing)


slicer = Slicer
