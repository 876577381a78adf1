# mypy: disable-error-code="return-value"
"""Prioritized sampling in Numba: stores priorities, updates the sum tree, and draws.

A *candidate* is a slice that may be drawn. A *chance* is an unnormalized sampling probability,
and a *tree index* is ``lane * rows + row``. ``kernels/operands.py`` defines these and the other
terms, such as anchors, overhangs and chains. Arrays are passed as addresses, and ``slicing`` is
None for single steps.
"""

from __future__ import annotations

from array import array
from typing import NamedTuple

import numba
import numpy as np
from torch import Tensor

from torchrl_traj.kernels.cpu.draw import as_integers
from torchrl_traj.kernels.cpu.held import (
    RING,
    CpuRing,
    ahead,
    along_chain,
    chain_ahead,
    opens_chain,
    request,
    rings_of,
    usable,
    usable_behind,
)
from torchrl_traj.kernels.cpu.intrinsics import (
    BYTE,
    FLOAT32,
    FLOAT64,
    INT64,
    address,
    compiled,
    helper,
    inline,
    kernel,
    prefetch,
    read,
    table,
    write,
)
from torchrl_traj.kernels.operands import (
    FAN_OUT,
    LEAST_CHANCE,
    MOST_CHANCE,
    MOST_PRIORITY,
    Ages,
    DrawProbabilities,
    Head,
    LoggedIndices,
    Slicing,
    StepPriorities,
    Times,
    Update,
    Weighting,
)

_RUN = 2048  # The priorities for up to this many anchors are gathered at once.
_AHEAD = 8  # While one tree index is worked on, the data of the one this far ahead is prefetched.
# Compiles a function whose sums may be reordered, so that they can use vector instructions.
_summing = numba.njit(
    fastmath={"reassoc", "nnan", "nsz"},
    forceinline=True,
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)


class _Weighting(NamedTuple):
    """A ``Weighting``, with addresses for its arrays."""

    alpha: float
    eta: float
    priorities: int
    chances: int  # the address of the tree's first level
    levels: int  # the address of an array with the address of each level
    depth: int  # the number of levels
    # the address of scratch space for the float64 priorities that the slices at ``_RUN`` anchors
    # cover
    chain: int


@inline
def _tree_index_of(ring: CpuRing, step: int) -> int:
    time, lane = divmod(step, ring.lanes)
    row = ring.oldest + time
    return lane * ring.rows + (row - ring.rows if row >= ring.rows else row)


@inline
def _step_of(ring: CpuRing, tree_index: int) -> int:
    lane, row = divmod(tree_index, ring.rows)
    time = row - ring.oldest
    return (time + ring.rows if time < 0 else time) * ring.lanes + lane


@inline
def _chance(weighting: _Weighting, greatest: float, mean: float) -> float:
    """Returns a slice's chance, from the greatest and the mean of its steps' priorities."""
    priority = weighting.eta * greatest + (1 - weighting.eta) * mean
    return min(max(priority**weighting.alpha, LEAST_CHANCE), MOST_CHANCE)


@_summing
def _whole_chance(weighting: _Weighting, first: int, count: int) -> float:
    """Returns the chance of the slice over ``count`` gathered priorities, from ``first`` on."""
    greatest, total = 0, 0.0
    for k in range(first, first + count):
        # Positive floats have the same order as their bits do when read as integers.
        greatest = max(greatest, read(weighting.chain, k, INT64))
        total += read(weighting.chain, k, FLOAT64)
    return _chance(weighting, np.int64(greatest).view(np.float64), total / count)


@helper
def _cropped_chances(
    weighting: _Weighting, count: int, length: int, target: float
) -> tuple[float, int, float]:
    """Adds up the chances of the slices at a chain's start, until the sum passes ``target``.

    There is one slice for each overhang, and the shortest comes first. ``count`` priorities have
    been gathered. Returns the sum, and the overhang and chance of the last slice added.
    """
    greatest, total, chance, chances = 0.0, 0.0, 0.0, 0.0
    for k in range(length):
        if k < count:
            greatest = max(greatest, read(weighting.chain, k, FLOAT64))
            total += read(weighting.chain, k, FLOAT64)
            chance = _chance(weighting, greatest, total / (k + 1))
        chances += chance
        if chances > target:
            return chances, length - 1 - k, chance
    return chances, 0, chance


@helper
def _gather_chain(ring: CpuRing, weighting: _Weighting, step: int, limit: int) -> int:
    """Copies priorities into ``weighting.chain``, and returns how many.

    They are those of a usable step, and of up to ``limit`` steps after it in its chain.
    """
    count = chain_ahead(ring, step, limit) + 1
    for k in range(count):
        write(
            weighting.chain,
            k,
            np.float64(read(weighting.priorities, _tree_index_of(ring, step), FLOAT32)),
        )
        step = along_chain(ring, step, 1)
    return count


@helper
def _update_slices(
    ring: CpuRing, weighting: _Weighting, slicing: Slicing, step: int, last: int
) -> None:
    """Recomputes the chances at the anchors of one lane, from ``step`` to ``last`` inclusive."""
    for anchor in range(step, last + 1, ring.lanes):
        write(weighting.chances, _tree_index_of(ring, anchor), 0.0)
    while step <= last:
        if not usable(ring, step):
            step += ring.lanes
            continue
        anchors = min((last - step) // ring.lanes + 1, _RUN)
        count = _gather_chain(ring, weighting, step, anchors + slicing.length - 2)
        for k in range(min(anchors, count)):
            size = min(count - k, slicing.length)
            if slicing.pad and k == 0 and opens_chain(ring, step):
                chance, _, _ = _cropped_chances(weighting, size, slicing.length, np.inf)
            else:
                chance = (
                    _whole_chance(weighting, k, size)
                    if slicing.pad or size == slicing.length
                    else 0.0
                )
            write(weighting.chances, _tree_index_of(ring, step), chance)
            step = along_chain(ring, step, 1)
            if step > last:
                break


@_summing
def _group_sum(level: int, group: int) -> float:
    total = 0.0
    for child in range(FAN_OUT):
        total += read(level, FAN_OUT * group + child, FLOAT64)
    return total


@helper
def _sum_up(weighting: _Weighting, first: int, last: int) -> None:
    """Recomputes the sums above the tree indices from ``first`` to ``last`` inclusive."""
    for level in range(1, weighting.depth):
        first, last = first // FAN_OUT, last // FAN_OUT
        below, sums = read(weighting.levels, level - 1, INT64), read(weighting.levels, level, INT64)
        for group in range(first, last + 1):
            write(sums, group, _group_sum(below, group))


@kernel
def _fill(ring: CpuRing, priorities: int, greatest: int, unfilled: int) -> int:
    """Gives the steps from time ``unfilled`` on the greatest priority, or 1 if that is 0."""
    value = read(greatest, 0, FLOAT32)
    for step in range(unfilled * ring.lanes, ring.size):
        write(priorities, _tree_index_of(ring, step), value if value else np.float32(1))
    return unfilled


@helper
def _renew(
    ring: CpuRing,
    weighting: _Weighting,
    slicing: Slicing | None,
    tree_indices: int,
    count: int,
    run_length: int,
) -> None:
    """Recomputes the chances and sums that depend on ``run_length`` rows from each index on."""
    cells, i = ring.rows * ring.lanes, 0
    while i < count:
        if i + _AHEAD < count:
            soon = read(tree_indices, i + _AHEAD, INT64)
            request(ring, _step_of(ring, soon))
            for level in range(min(weighting.depth, 2)):
                soon //= FAN_OUT
                prefetch(read(weighting.levels, level, INT64), 8 * FAN_OUT * soon)
                prefetch(read(weighting.levels, level, INT64), 8 * FAN_OUT * soon + 64)
        tree_index = read(tree_indices, i, INT64)
        i += 1
        if tree_index >= cells:
            continue
        first = _step_of(ring, tree_index)
        last = first + (run_length - 1) * ring.lanes
        if slicing is None:
            for step in range(first, last + 1, ring.lanes):
                at = _tree_index_of(ring, step)
                priority = np.float64(read(weighting.priorities, at, FLOAT32))
                write(
                    weighting.chances,
                    at,
                    _chance(weighting, priority, priority) if usable(ring, step) else 0.0,
                )
        else:
            # Consecutive steps, such as those of one slice, are handled as one run.
            while i < count and run_length == 1 and last + ring.lanes < cells:
                if read(tree_indices, i, INT64) != _tree_index_of(ring, last + ring.lanes):
                    break
                last += ring.lanes
                i += 1
            # Slices with earlier anchors reach into the run. The run also decides whether the step
            # after it is the first of a chain.
            if first < ring.size:
                first = max(along_chain(ring, first, 1 - slicing.length), first % ring.lanes)
            if slicing.pad and last < ring.size:
                after = along_chain(ring, last, 1)
                last = after if after < ring.size else last
            _update_slices(ring, weighting, slicing, first, last)
        low, high = _tree_index_of(ring, first), _tree_index_of(ring, last)
        if high < low:  # The run wraps around the last physical row.
            lane_start = low - low % ring.rows
            _sum_up(weighting, lane_start, high)
            high = lane_start + ring.rows - 1
        _sum_up(weighting, low, high)


@kernel
def _update_tree(
    ring: CpuRing,
    weighting: _Weighting,
    slicing: Slicing | None,
    log: int,
    log_size: int,
    start: int,
    count: int,
    times: int,
    time_count: int,
) -> int:
    """Updates the tree for ``count`` logged tree indices, and for each range in ``times``."""
    before_end, one = min(count, log_size - start), np.int64(1)
    _renew(ring, weighting, slicing, log + 8 * start, before_end, one)
    _renew(ring, weighting, slicing, log, count - before_end, one)
    tree_indices = np.empty(ring.lanes, np.int64)
    for i in range(time_count):
        first, stop = read(times, 2 * i, INT64), read(times, 2 * i + 1, INT64)
        for lane in range(ring.lanes):
            tree_indices[lane] = _tree_index_of(ring, first * ring.lanes + lane)
        _renew(
            ring, weighting, slicing, np.int64(tree_indices.ctypes.data), ring.lanes, stop - first
        )
    # Reading the array here keeps it alive for as long as its address is in use.
    return tree_indices[0]


@kernel
def _pick(
    ring: CpuRing,
    weighting: _Weighting,
    slicing: Slicing | None,
    uniforms: int,
    count: int,
    candidates: int,
    chances: int,
) -> int:
    """Draws ``count`` slices from the tree, and writes them and their chances.

    All draws descend the tree together, one level at a time, so that their memory loads overlap.
    During the descent, ``candidates`` holds the node that each draw has reached, and ``chances``
    holds what is left of its target.
    """
    total = _group_sum(read(weighting.levels, weighting.depth - 1, INT64), np.int64(0))
    for i in range(count):
        write(candidates, i, 0)
        write(chances, i, read(uniforms, i, FLOAT64) * total)
    for level in range(weighting.depth - 1, -1, -1):
        sums, below = (
            read(weighting.levels, level, INT64),
            read(weighting.levels, max(level - 1, 0), INT64),
        )
        for i in range(count):
            group, target = read(candidates, i, INT64) * FAN_OUT, read(chances, i, FLOAT64)
            chosen, left, before = 0, target, 0.0
            for child in range(FAN_OUT):
                chance = read(sums, group + child, FLOAT64)
                takes = (chance > 0) & (before <= target)
                chosen = child if takes else chosen
                left = target - before if takes else left
                before += chance
            write(candidates, i, group + chosen)
            write(chances, i, left)
            for line in range(3 if level else 0):
                prefetch(below, 8 * FAN_OUT * (group + chosen) + 63 * line)
    for i in range(count):
        tree_index = read(candidates, i, INT64)
        candidate, chance = _step_of(ring, tree_index), read(weighting.chances, tree_index, FLOAT64)
        if slicing is not None:
            anchor, overhang = candidate, 0
            if slicing.pad and chance and opens_chain(ring, anchor):
                size = _gather_chain(ring, weighting, anchor, slicing.length - 1)
                target = read(uniforms, count + i, FLOAT64) * chance
                _, overhang, chance = _cropped_chances(weighting, size, slicing.length, target)
            candidate = anchor * slicing.length + overhang
        write(candidates, i, candidate)
        write(chances, i, chance)
    return count


@inline
def _counts(ring: CpuRing, tree_index: int, needed: int) -> bool:
    """Returns whether some valid slice can contain the step at a tree index."""
    step = _step_of(ring, tree_index)
    behind = usable_behind(ring, step, needed)
    return behind >= 0 and behind + ahead(ring, step, needed) >= needed


@helper
def _find_greatest(ring: CpuRing, needed: int, priorities: int, greatest: int, holder: int) -> None:
    """Recomputes the greatest priority among the steps that some valid slice can contain.

    ``holder`` is the address of the tree index that last had it. If that step still has it, the
    search through the ring is skipped.
    """
    tree_index = read(holder, 0, INT64)
    if read(priorities, tree_index, FLOAT32) == read(greatest, 0, FLOAT32) and _counts(
        ring, tree_index, needed
    ):
        return
    found = np.float32(0)
    for tree_index in range(ring.rows * ring.lanes):
        if read(priorities, tree_index, FLOAT32) > found and _counts(ring, tree_index, needed):
            found = read(priorities, tree_index, FLOAT32)
            write(holder, 0, tree_index)
    write(greatest, 0, found)


@kernel
def _update(
    ring: CpuRing,
    first: int,
    steps: int,
    paired: int,
    wanted: int,
    errors: int,
    count: int,
    width: int,
    eps: float,
    priorities: int,
    greatest: int,
    log: int,
    log_size: int,
    start: int,
    needed: int,
    holder: int,
) -> int:
    """Stores and logs new priorities, as ``operands.TreeKernels.update`` describes.

    ``steps`` holds (row, lane) pairs if ``paired``, and otherwise serials, of which ``first`` is
    that of step 0. The first pass sets the steps' priorities to 0, so that the second can keep the
    greatest new value of a step that occurs twice.
    """
    cells = ring.rows * ring.lanes
    for i in range(count):
        if paired:
            row, lane = read(steps, 2 * i, INT64), read(steps, 2 * i + 1, INT64)
            inside = 0 <= row < ring.rows and 0 <= lane < ring.lanes
            step = _step_of(ring, lane * ring.rows + row) if inside else -1
        else:
            step = read(steps, i, INT64) - first
        taken = 0 <= step < ring.size and (not wanted or read(wanted, i, BYTE) != 0)
        for k in range(i * width, (i + 1) * width):
            taken = taken and abs(read(errors, k, FLOAT32)) + np.float32(eps) <= MOST_PRIORITY
        tree_index = _tree_index_of(ring, step) if taken else cells
        write(log, (start + i) % log_size, tree_index)
        write(priorities, tree_index, FLOAT32)
    for i in range(count):
        tree_index = read(log, (start + i) % log_size, INT64)
        for k in range(i * width, (i + 1) * width if tree_index < cells else 0):
            value = abs(read(errors, k, FLOAT32)) + np.float32(eps)
            write(priorities, tree_index, max(read(priorities, tree_index, FLOAT32), value))
            if value >= read(greatest, 0, FLOAT32):
                write(greatest, 0, value)
                write(holder, 0, tree_index)
    _find_greatest(ring, needed, priorities, greatest, holder)
    return count


class TreeKernels:
    """Implements ``operands.TreeKernels``, which documents the public methods."""

    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        self._ring = rings_of(ages)
        self._ages, self._slicing = ages, as_integers(slicing)
        self._needed, self._holder = slicing.neighbours_needed, array("q", [0])
        self._chain = array("q", bytes(8 * min(_RUN + slicing.length, ages.rows)))
        weighting = _Weighting(
            alpha=1.0, eta=1.0, priorities=0, chances=0, levels=0, depth=0, chain=0
        )
        self._update_tree = compiled(
            _update_tree, ring=RING, weighting=weighting, slicing=self._slicing
        )
        self._pick = compiled(_pick, ring=RING, weighting=weighting, slicing=self._slicing)
        self._fill = compiled(_fill, ring=RING)
        self._update = compiled(_update, ring=RING, eps=1.0)

    def _arguments(self, head: Head, weighting: Weighting) -> tuple[object, ...]:
        fields = _Weighting(
            alpha=weighting.alpha,
            eta=weighting.eta,
            priorities=weighting.priorities.values.data_ptr(),
            chances=weighting.tree.numbers.data_ptr(),
            levels=weighting.tree.addresses.data_ptr(),
            depth=len(weighting.tree.levels),
            chain=address(self._chain),
        )
        return self._ring(head), fields, self._slicing

    def fill(self, head: Head, priorities: StepPriorities) -> None:
        values, greatest, unfilled = priorities
        self._fill(self._ring(head), values.data_ptr(), greatest.data_ptr(), unfilled)

    def update(
        self, head: Head, update: Update, priorities: StepPriorities, tree_indices: LoggedIndices
    ) -> None:
        steps, wanted, errors, eps = update
        self._update(
            self._ring(head),
            head.first_serial(self._ages.lanes),
            steps.data_ptr(),
            steps.ndim - 1,
            0 if wanted is None else wanted.data_ptr(),
            errors.data_ptr(),
            *errors.shape,
            eps,
            priorities.values.data_ptr(),
            priorities.greatest.data_ptr(),
            tree_indices.log.data_ptr(),
            tree_indices.log.numel(),
            tree_indices.start,
            self._needed,
            address(self._holder),
        )

    def update_tree(
        self, head: Head, weighting: Weighting, tree_indices: LoggedIndices, times: Times
    ) -> None:
        self.fill(head, weighting.priorities)
        bounds = table(times)
        self._update_tree(
            *self._arguments(head, weighting),
            tree_indices.log.data_ptr(),
            tree_indices.log.numel(),
            tree_indices.start,
            tree_indices.size,
            address(bounds),
            len(times),
        )

    def pick(
        self, head: Head, weighting: Weighting, uniforms: Tensor, beta: float
    ) -> tuple[Tensor, DrawProbabilities]:
        count = uniforms.shape[1]
        candidates, chances = weighting.tree.addresses.new_empty(count), uniforms.new_empty(count)
        results = candidates.data_ptr(), chances.data_ptr()
        self._pick(*self._arguments(head, weighting), uniforms.data_ptr(), count, *results)
        return candidates, DrawProbabilities(chances, chances, beta)


tree_kernels = TreeKernels
