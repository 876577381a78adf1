"""Drawing windows and laying slices out, in Numba."""

from __future__ import annotations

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
_AHEAD = 16  # Proposals whose ages are being loaded while one is tested.


@inline
def _fits(ring: CpuRing, slicing: Slicing, anchor: int, overhang: int) -> bool:
    """Whether a window at a usable step is valid."""
    if slicing.pad:
        return overhang == 0 or opens_chain(ring, anchor)
    return chain_ahead(ring, anchor, slicing.length - 1) == slicing.length - 1


@kernel
def _draw(ring: CpuRing, slicing: Slicing | None, seed: int, windows: int, count: int) -> int:
    """Proposes windows until ``count`` are valid, or too many were not. Returns how many were."""
    length = overhangs = 1
    if slicing is not None:
        length, overhangs = slicing.length, slicing.length if slicing.pad else 1
    choices = ring.size * overhangs
    fair = _LARGEST // choices * choices  # Larger numbers would favour the first windows.
    found = 0
    for attempt in range((64 * count + 512) * overhangs):
        request(ring, random_bits(seed, attempt + _AHEAD) % choices // overhangs)
        bits = random_bits(seed, attempt)
        anchor, overhang = divmod(bits % choices, overhangs)
        if bits >= fair or not usable(ring, anchor):
            continue
        if slicing is None or _fits(ring, slicing, anchor, overhang):
            write(windows, found, anchor * length + overhang)
            found += 1
            if found == count:
                break
    return found


@kernel
def _draw_by_segment(ring: CpuRing, slicing: Slicing, seed: int, windows: int, count: int) -> int:
    """As ``_draw``, but it proposes a segment's first step, and then takes a window in it."""
    length, found = slicing.length, 0
    fair = _LARGEST // ring.size * ring.size
    for attempt in range(64 * count + 512 + ring.size // 2):  # A scan costs about as much.
        request(ring, random_bits(seed, attempt + _AHEAD) % ring.size)
        bits = random_bits(seed, attempt)
        first = bits % ring.size
        if bits >= fair or not opens_chain(ring, first) or not usable(ring, first):
            continue
        size = ahead(ring, first, ring.rows) + 1
        choices = size + length - 1 if slicing.pad else size - length + 1
        if choices > 0:
            place = random_bits(seed, -1 - attempt) % choices
            inside, overhang = (place, 0) if place < size else (0, place - size + 1)
            write(windows, found, (first + inside * ring.lanes) * length + overhang)
            found += 1
            if found == count:
                break
    return found


@kernel
def _lay_out(
    ring: CpuRing, slicing: Slicing, windows: int, count: int, steps: int, roles: int
) -> int:
    length, burn_in = slicing.length, slicing.burn_in
    for i in range(count):
        anchor, overhang = divmod(read(windows, i, INT64), length)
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
    """None for single steps, whose kernels are then compiled without the code for slices."""
    return None if slicing == Slicing() else Slicing._make(map(int, slicing))


class Drawer:
    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        self._ring = rings_of(ages)
        self._ages, self._slicing = ages, as_integers(slicing)
        draw = _draw_by_segment if slicing.by_segment else _draw
        self._kernel = compiled(draw, ring=RING, slicing=self._slicing)

    def __call__(self, head: Head, count: int, rng: torch.Generator | None) -> Tensor | None:
        seed = integers(_LARGEST, 1, rng, self._ages.age.device)
        windows, ring = seed.new_empty(count), self._ring(head)
        found = self._kernel(ring, self._slicing, seed.item(), windows.data_ptr(), count)
        return windows if found == count else None

    def is_sure(self, head: Head) -> bool:
        return False


class Slicer:
    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        self._ring = rings_of(ages)
        self._ages, self._slicing = ages, Slicing._make(map(int, slicing))
        self._kernel = compiled(_lay_out, ring=RING, slicing=self._slicing)

    def __call__(self, head: Head, windows: Tensor) -> tuple[Tensor, Tensor]:
        slicing, count = self._slicing, windows.numel()
        steps = windows.new_empty(count, slicing.burn_in + slicing.length)
        roles = torch.empty_like(steps, dtype=torch.uint8)
        self._kernel(
            self._ring(head), slicing, windows.data_ptr(), count,
            steps.data_ptr(), roles.data_ptr(),
        )  # fmt: skip
        return steps, roles


drawer, slicer = Drawer, Slicer
