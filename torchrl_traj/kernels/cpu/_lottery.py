# mypy: disable-error-code="return-value"
"""Weighing windows and drawing by their masses, in Numba."""

from __future__ import annotations

import numba
import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels._lottery import (
    FAN_OUT,
    LEAST_MASS,
    MOST_MASS,
    MOST_PRIORITY,
    Lottery,
    Update,
)
from torchrl_traj.kernels._ring import MASKED, Head, Rule
from torchrl_traj.kernels.cpu._intrinsics import (
    compiled,
    helper,
    inline,
    kernel,
    prefetch,
    read,
    write,
)
from torchrl_traj.kernels.cpu._rule import (
    Ring,
    number,
    onward,
    open_ring,
    opens_chain,
    request_state,
    row_at,
    state,
    usable,
    word,
)

_RUN = 2048  # anchors that are weighed from one walk
_AHEAD = 8  # Slots whose data is being loaded while one is weighed.
_summing = numba.njit(fastmath={"reassoc", "nnan", "nsz"}, forceinline=True)


@inline
def _slot(ring: Ring, t: int, lane: int) -> int:
    return lane * ring.rows + row_at(ring, t)


@inline
def _place(ring: Ring, slot: int) -> tuple[int, int]:
    """The time and lane of a slot."""
    lane, row = divmod(slot, ring.rows)
    return row - ring.oldest + (ring.rows if row < ring.oldest else 0), lane


@inline
def _mass(greatest: float, mean: float, alpha: float, eta: float) -> float:
    return min(max((eta * greatest + (1 - eta) * mean) ** alpha, LEAST_MASS), MOST_MASS)


@_summing
def _whole_mass(values: int, count: int, alpha: float, eta: float) -> float:
    """That of the window over ``count`` priorities at an address."""
    greatest, total = 0, 0.0
    for k in range(count):
        greatest = max(greatest, number(values, k))  # Positive floats are ordered as their bits.
        total += read(values, k, 0.0)
    return _mass(np.int64(greatest).view(np.float64), total / count, alpha, eta)


@helper
def _cropped_masses(
    values: int, count: int, length: int, alpha: float, eta: float, target: float
) -> tuple[float, int, float]:
    """Adds up the windows of every overhang, until ``target`` is passed.

    Returns the sum, and the overhang and mass of the last one.
    """
    greatest, total, mass, masses = 0.0, 0.0, 0.0, 0.0
    for k in range(length):
        if k < count:
            greatest, total = max(greatest, read(values, k, 0.0)), total + read(values, k, 0.0)
            mass = _mass(greatest, total / (k + 1), alpha, eta)
        masses += mass
        if masses > target:
            return masses, length - 1 - k, mass
    return masses, 0, mass


@helper
def _follow(
    ring: Ring, t: int, lane: int, last: int, length: int, cross: int,
    priorities: int, times: int, values: int,
) -> int:  # fmt: skip
    """Notes the times and priorities of a chain, for its windows from ``t`` to ``last``."""
    count, beyond, bits = 0, 0, state(ring, t, lane)
    while t >= 0:
        write(times, count, t)
        write(values, count, np.float64(read(priorities, _slot(ring, t, lane), np.float32(0))))
        count, beyond = count + 1, beyond + (t >= last)
        if beyond >= length or length == 1:
            break
        t, bits = onward(ring, t, lane, bits, cross)
    return count


@_summing
def _group_sum(group: int) -> float:
    total = 0.0
    for child in range(FAN_OUT):
        total += read(group, child, 0.0)
    return total


@helper
def _sum_up(levels: int, depth: int, first: int, last: int) -> None:
    """Makes anew the sums above the slots from ``first`` to ``last``."""
    for level in range(1, depth):
        first, last, below = first // FAN_OUT, last // FAN_OUT, number(levels, level - 1)
        for group in range(first, last + 1):
            write(number(levels, level), group, _group_sum(below + 8 * FAN_OUT * group))


@helper
def _weigh(
    ring: Ring, lane: int, first: int, last: int, length: int, pad: int, cross: int,
    alpha: float, eta: float, priorities: int, levels: int, depth: int, times: int, values: int,
) -> None:  # fmt: skip
    """Weighs the anchors of one lane at the times from ``first`` to ``last``."""
    masses = number(levels, 0)
    for t in range(first, last + 1):
        write(masses, _slot(ring, t, lane), 0.0)
        if t + length < ring.length:
            request_state(ring, t + length, lane)
    t = first
    while t <= min(last, ring.length - 1):
        bits = state(ring, t, lane)
        if usable(ring, t, lane, bits):
            count = _follow(ring, t, lane, last, length, cross, priorities, times, values)
            for i in range(count):
                t, size, mass = number(times, i), min(count - i, length), 0.0
                if t > last:
                    break
                if pad and not i and opens_chain(ring, t, lane, bits, cross):
                    mass = _cropped_masses(values, size, length, alpha, eta, np.inf)[0]
                elif pad or size == length:
                    mass = _whole_mass(values + 8 * i, size, alpha, eta)
                write(masses, _slot(ring, t, lane), mass)
        t += 1
    low, high = _slot(ring, first, lane), _slot(ring, last, lane)
    if high < low:
        _sum_up(levels, depth, lane * ring.rows, high)
        high = (lane + 1) * ring.rows - 1
    _sum_up(levels, depth, low, high)


@kernel
def _reweigh(
    alpha: float, eta: float, table: int, oldest: int, held: int, reach: int, horizon: int,
    length: int, pad: int, cross: int, priorities: int, levels: int, depth: int,
    slots: int, count: int, span: int,
) -> int:  # fmt: skip
    ring = open_ring(table, oldest, held, reach, horizon)
    size, room = ring.rows * ring.lanes, _RUN + min(length, held)
    scratch = np.zeros(2 * room, np.int64)
    times, i = np.int64(scratch.ctypes.data), 0
    while i < count:
        if i + _AHEAD < count and number(slots, i + _AHEAD) < size:
            later = number(slots, i + _AHEAD)
            for level in range(min(depth, 2)):
                group = 8 * FAN_OUT * (later // FAN_OUT ** (level + 1))
                prefetch(number(levels, level), group)
                prefetch(number(levels, level), group + 64)
            prefetch(priorities, 4 * later)
            t, lane = _place(ring, later)
            request_state(ring, t, lane)
        slot, i = number(slots, i), i + 1
        if slot >= size:
            continue
        first, lane = _place(ring, slot)
        last = first + span - 1
        while (
            i < count and span == 1 and last + 1 < ring.rows
        ):  # The steps of a slice make one run.
            if number(slots, i) != _slot(ring, last + 1, lane):
                break
            last, i = last + 1, i + 1
        # Windows from before reach into the run, and it decides if the next step opens a chain.
        wanted = length - 1
        while wanted and first > 0:
            first -= 1
            wanted -= not (cross and state(ring, first, lane) & MASKED)
        wanted = pad
        while wanted and last + 1 < held:
            last += 1
            wanted -= not (cross and state(ring, last, lane) & MASKED)
        for begin in range(first, last + 1, _RUN):
            _weigh(
                ring, lane, begin, min(begin + _RUN - 1, last), length, pad, cross,
                alpha, eta, priorities, levels, depth, times, times + 8 * room,
            )  # fmt: skip
    return scratch[0]  # Reading it here keeps it alive until its address is no longer in use.


@kernel
def _pick(
    alpha: float, eta: float, table: int, oldest: int, held: int, reach: int, horizon: int,
    length: int, pad: int, cross: int, priorities: int, levels: int, depth: int,
    chances: int, count: int, windows: int, masses: int,
) -> int:  # fmt: skip
    """All draws descend a level at a time, so that their loads overlap."""
    ring, room = open_ring(table, oldest, held, reach, horizon), min(length, held)
    total = _group_sum(number(levels, depth - 1))
    for i in range(count):
        write(windows, i, 0)
        write(masses, i, read(chances, i, 0.0) * total)
    for level in range(depth - 1, -1, -1):
        for i in range(count):
            group, target = number(windows, i) * FAN_OUT, read(masses, i, 0.0)
            chosen, left, before = 0, target, 0.0
            for child in range(FAN_OUT):
                mass = read(number(levels, level), group + child, 0.0)
                takes = (mass > 0) & (before <= target)
                chosen, left = child if takes else chosen, target - before if takes else left
                before += mass
            write(windows, i, group + chosen)
            write(masses, i, left)
            for line in range(3 if level else 0):
                prefetch(number(levels, level - 1), 8 * FAN_OUT * (group + chosen) + 63 * line)
    scratch = np.zeros(2 * room, np.int64)
    times = np.int64(scratch.ctypes.data)
    for i in range(count if total else 0):
        t, lane = _place(ring, number(windows, i))
        overhang, mass = 0, read(number(levels, 0), number(windows, i), 0.0)
        if pad and opens_chain(ring, t, lane, state(ring, t, lane), cross):
            values, target = times + 8 * room, read(chances, count + i, 0.0) * mass
            size = _follow(ring, t, lane, t, length, cross, priorities, times, values)
            _, overhang, mass = _cropped_masses(values, size, length, alpha, eta, target)
        write(windows, i, (t * ring.lanes + lane) * length + overhang)
        write(masses, i, mass)
    return scratch[0]


@kernel
def _update(
    eps: float, table: int, oldest: int, held: int, serial: int, serials: int, wanted: int,
    errors: int, count: int, width: int, priorities: int, greatest: int, slots: int,
) -> int:  # fmt: skip
    ring, zero = open_ring(table, oldest, held, 0, 0), np.float32(0)
    values = np.zeros(count, np.float32)
    for i in range(count):
        step, slot = number(serials, i) - serial * ring.lanes, ring.rows * ring.lanes
        taken = 0 <= step < held * ring.lanes and (not wanted or word(wanted + i, 1) != 0)
        for k in range(width):
            value = abs(read(errors, i * width + k, zero)) + np.float32(eps)
            values[i], taken = max(values[i], value), taken and value <= MOST_PRIORITY
        if taken:
            t, lane = divmod(step, ring.lanes)
            slot = _slot(ring, t, lane)
            write(greatest, 0, max(read(greatest, 0, zero), values[i]))
        write(slots, i, slot)
        write(priorities, slot, values[i])
    for i in range(count):
        slot = number(slots, i)
        write(priorities, slot, max(read(priorities, slot, zero), values[i]))
    return count


class Weigher:
    def __init__(self, rule: Rule) -> None:
        self._rule, self._table = rule, torch.tensor(rule.table(), device="cpu")
        self._reweigh, self._pick = [compiled(k, *[numba.float64] * 2) for k in (_reweigh, _pick)]
        self._update = compiled(_update, numba.float64)

    def update(self, head: Head, update: Update, priorities: Tensor, greatest: Tensor) -> Tensor:
        serials, wanted, errors, eps = update
        slots = torch.empty_like(serials)
        self._update(
            eps, self._table.data_ptr(), *head[:2], head.serial, serials.data_ptr(),
            0 if wanted is None else wanted.data_ptr(), errors.data_ptr(), *errors.shape,
            priorities.data_ptr(), greatest.data_ptr(), slots.data_ptr(),
        )  # fmt: skip
        return slots

    def reweigh(self, head: Head, lottery: Lottery, slots: Tensor, span: int) -> None:
        arguments = lottery.arguments(self._table, head)
        self._reweigh(*arguments, slots.data_ptr(), slots.numel(), span)

    def pick(self, head: Head, lottery: Lottery, chances: Tensor) -> tuple[Tensor, Tensor]:
        count = chances.shape[1]
        windows, masses = self._table.new_empty(count), chances.new_empty(count)
        results = windows.data_ptr(), masses.data_ptr()
        self._pick(*lottery.arguments(self._table, head), chances.data_ptr(), count, *results)
        return windows, masses


weigher = Weigher
