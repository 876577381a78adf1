# mypy: disable-error-code="return-value"
"""Drawing windows and laying slices out, in Numba."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels._ring import (
    BEGINS,
    BURN_IN,
    DONE,
    LEARNING,
    OPENS,
    Head,
    Rule,
    Slicing,
    integers,
)
from torchrl_traj.kernels.cpu._intrinsics import compiled, inline, kernel, write
from torchrl_traj.kernels.cpu._rule import (
    Ring,
    begins_episode,
    linked,
    number,
    onward,
    open_ring,
    opens_chain,
    request_state,
    state,
    usable,
)

_LARGEST = (1 << 63) - 1
_AHEAD = 16  # Proposals whose flags are being loaded while one is tested.


@inline
def _random(seed: int, counter: int) -> int:
    """63 random bits, by SplitMix64 (Steele, Lea and Flood, 2014)."""
    z = np.uint64(seed) + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(1))


@inline
def _accepts(ring: Ring, t: int, lane: int, overhang: int, needed: int, cross: int) -> bool:
    """Whether a window is valid. It needs ``needed`` steps of one chain."""
    bits = state(ring, t, lane)
    if overhang and not opens_chain(ring, t, lane, bits, cross):
        return False
    if not usable(ring, t, lane, bits):
        return False
    for _ in range(needed - 1):
        t, bits = onward(ring, t, lane, bits, cross)
        if t < 0:
            return False
    return True


@kernel
def _draw(
    table: int, oldest: int, held: int, reach: int, horizon: int,
    length: int, pad: int, cross: int, seed: int, windows: int, count: int,
) -> int:  # fmt: skip
    """Proposes windows until ``count`` are valid, or too many were not. Returns how many were."""
    ring = open_ring(table, oldest, held, reach, horizon)
    overhangs = length if pad else 1
    choices = held * ring.lanes * overhangs
    fair = _LARGEST // choices * choices  # Larger numbers would favour the first windows.
    queue = np.full((_AHEAD, 3), -1)
    found = 0
    for attempt in range((64 * count + 512) * overhangs):
        slot = attempt % _AHEAD
        t, lane, overhang = queue[slot, 0], queue[slot, 1], queue[slot, 2]
        if t >= 0 and _accepts(ring, t, lane, overhang, 1 if pad else length, cross):
            write(windows, found, (t * ring.lanes + lane) * length + overhang)
            found += 1
            if found == count:
                break
        bits = _random(seed, attempt)
        step, overhang = divmod(bits % choices, overhangs)
        t, lane = divmod(step, ring.lanes)
        queue[slot, 0], queue[slot, 1], queue[slot, 2] = t if bits < fair else -1, lane, overhang
        request_state(ring, t, lane)
        request_state(ring, max(t - 1, 0), lane)
    return found


@kernel
def _lay_out(
    table: int, oldest: int, held: int, reach: int, intact: int,
    length: int, burn_in: int, cross: int, windows: int, count: int, steps: int, roles: int,
) -> int:  # fmt: skip
    ring = open_ring(table, oldest, held, reach, 0)
    for i in range(count):
        anchor, overhang = divmod(number(windows, i), length)
        first, lane = divmod(anchor, ring.lanes)
        base = i * (burn_in + length) + burn_in
        for t in range(first, min(first + length, held)):
            request_state(ring, t, lane)

        t, bits, real = first, state(ring, first, lane), True
        for slot in range(length):
            role = LEARNING if real else 0
            if slot and real:
                later, after = onward(ring, t, lane, bits, cross)
                real = later >= 0 and slot < length - overhang
                role = 0
                if real:
                    # Only a done step leads on without a link, and then to an episode's start.
                    t, bits, role = later, after, LEARNING | (OPENS | BEGINS if bits & DONE else 0)
            write(steps, base + slot, t * ring.lanes + lane)
            write(roles, base + slot, np.uint8(role))

        t, bits, real = first, state(ring, first, lane), True
        for slot in range(1, burn_in + 1):
            if real:
                earlier = state(ring, t - 1, lane)
                real = linked(ring, t - 1, lane, earlier, bits) and usable(
                    ring, t - 1, lane, earlier
                )
                if real:
                    t, bits = t - 1, earlier
            write(steps, base - slot, t * ring.lanes + lane)
            write(roles, base - slot, np.uint8(BURN_IN if real else 0))
        role = OPENS | (BEGINS if begins_episode(ring, t, lane, bits, intact) else 0)
        write(roles, base - (first - t), np.uint8(role | (BURN_IN if t < first else LEARNING)))
    return count


class Drawer:
    def __init__(self, rule: Rule) -> None:
        self._rule, self._table = rule, torch.tensor(rule.table(), device="cpu")
        self._draw, self._lay_out = compiled(_draw), compiled(_lay_out)

    def draw(
        self, head: Head, slicing: Slicing, count: int, rng: torch.Generator | None
    ) -> Tensor | None:
        length, _, pad, cross = slicing
        seed = integers(_LARGEST, 1, rng, self._rule.device).item()
        windows = self._table.new_empty(count)
        found = self._draw(
            self._table.data_ptr(), *head[:4], length, pad, cross, seed, windows.data_ptr(), count
        )
        return windows if found == count else None

    def lay_out(self, head: Head, slicing: Slicing, windows: Tensor) -> tuple[Tensor, Tensor]:
        length, burn_in, _, cross = slicing
        count = windows.numel()
        steps = windows.new_empty(count, burn_in + length)
        roles = torch.empty_like(steps, dtype=torch.uint8)
        self._lay_out(
            self._table.data_ptr(), *head[:3], head.intact, length, burn_in, cross,
            windows.data_ptr(), count, steps.data_ptr(), roles.data_ptr(),
        )  # fmt: skip
        return steps, roles


drawer = Drawer
