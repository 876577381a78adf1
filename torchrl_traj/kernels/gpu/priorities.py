# mypy: allow-untyped-defs
"""Triton kernels for prioritized replay: storing priorities, updating the sum tree, and drawing.

No call waits for the GPU, and a larger ring takes no more launches. The file uses these terms:

* A *candidate* is a slice that may be drawn; a single step is one of length 1. Its *anchor* is its
  first real step, and its *overhang* is how many positions it loses by beginning before its chain.
* A *chain* is a run of steps along which a slice may pass: one segment, or several if slices may
  cross episodes.
* A candidate's *chance* is ``priority ** alpha``, its unnormalized probability of being drawn.
* A step's *tree index* is ``lane * rows + row``. The tree's leaf at that index holds the sum of the
  chances of the valid candidates that are anchored at the step.
* The *log* is a circular list of the tree indices whose priorities were updated. The index ``rows *
  lanes`` stands for an update that was skipped.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language import int64 as Int

from torchrl_traj.kernels import operands, plain
from torchrl_traj.kernels.gpu import trust
from torchrl_traj.kernels.gpu.held import (
    GpuRing,
    ahead,
    along_chain,
    chain_ahead,
    is_held,
    opens_chain,
    ring_of,
    usable,
    usable_behind,
)
from torchrl_traj.kernels.gpu.launch import (
    THREADS,
    Launch,
    grid_for,
    helper,
    kernel,
    pointer,
    some,
    thread_numbers,
    truth,
)
from torchrl_traj.kernels.operands import (
    FAN_OUT,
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

_FAN_OUT = tl.constexpr(operands.FAN_OUT)
MOST_PRIORITY = tl.constexpr(operands.MOST_PRIORITY)
LOG_MOST_CHANCE = tl.constexpr(644)  # about log(MOST_CHANCE), which is -log(LEAST_CHANCE)


class _Weighting(NamedTuple):
    """What the kernels need to compute a candidate's chance. See ``operands.Weighting``."""

    alpha: tl.tensor
    eta: tl.tensor
    length: tl.tensor  # the number of learning steps in a whole slice
    priorities: tl.tensor  # a pointer to the steps' priorities, by tree index
    greatest: tl.tensor  # the priority of new steps, whatever is stored for them
    unfilled: tl.tensor  # the first new step


@helper
def step_of(ring, tree_index):
    """Converts tree indices to steps."""
    return (
        tree_index % ring.rows + ring.rows - ring.oldest
    ) % ring.rows * ring.lanes + tree_index // ring.rows


@helper
def tree_index_of(ring, step):
    """Converts steps to tree indices."""
    return step % ring.lanes * ring.rows + (step // ring.lanes + ring.oldest) % ring.rows


@helper
def for_new_steps(greatest):
    """Returns the priority of new steps: the greatest priority, or 1 if there is none yet."""
    value = tl.load(greatest)
    return tl.where(value > 0, value, 1.0)


@helper
def _priority(ring, weighting, step, real):
    """Returns each step's priority as float64. It is meaningful only where ``real`` is True."""
    is_stored = real & (step < weighting.unfilled)
    stored = tl.load(weighting.priorities + tree_index_of(ring, step), mask=is_stored, other=1)
    return tl.where(is_stored, stored, weighting.greatest).to(tl.float64)


@helper
def _chance(weighting, priority):
    """Returns ``priority ** alpha``, clamped so that it is not 0 and no sum overflows."""
    power = tl.full((), weighting.alpha, tl.float64) * tl.log(priority)
    return tl.exp(tl.minimum(tl.maximum(power, -LOG_MOST_CHANCE), LOG_MOST_CHANCE))


@helper
def _chances(ring, weighting, anchor, share, PAD: tl.constexpr):
    """Sums the chances of the valid candidates at each anchor, and picks one of those candidates.

    Returns the sum, and the overhang and chance of the picked candidate. That is the last one for
    which the chances before it sum to at most ``share``.
    """
    eta, last = tl.full((), weighting.eta, tl.float64), weighting.length - 1
    is_usable, room = usable(ring, anchor), chain_ahead(ring, anchor, last)
    if PAD:
        whole, cropped = is_usable, is_usable & opens_chain(ring, anchor)
    else:
        whole, cropped = is_usable & (room == last), is_usable & ~is_usable
    zero = tl.zeros_like(share)
    greatest, total, chances, chosen, overhang = zero, zero, zero, zero, tl.zeros_like(anchor)
    for k in range(weighting.length):
        real = is_usable & (k <= room)
        value = tl.where(real, _priority(ring, weighting, along_chain(ring, anchor, k), real), 0)
        greatest, total = tl.maximum(greatest, value), total + value
        mean = total / (tl.maximum(tl.minimum(k, room), 0) + 1)
        chance = _chance(weighting, tl.where(is_usable, eta * greatest + (1 - eta) * mean, 1))
        valid = cropped | (whole & truth(last == k))
        takes = valid & (chances <= share)
        chosen, overhang = tl.where(takes, chance, chosen), tl.where(takes, last - k, overhang)
        chances += tl.where(valid, chance, 0)
    return chances, overhang, chosen


@helper
def _run_of(ring, i, log, log_size, log_start, log_count, times, beside):
    """Finds the run of changed steps, all in one lane, that thread ``i`` works on.

    Each logged tree index is a run of one step. After those, each (start, stop) in ``times`` gives
    a run for each lane. A run has one thread per step, and ``beside`` more.

    Returns the run's first step, its length, the thread's position among the run's threads, and
    whether the thread has a run at all.
    """
    entry, job, run_length = i // (1 + beside), i % (1 + beside), tl.zeros_like(i) + 1
    cells = ring.rows * ring.lanes
    tree_index = tl.load(log + (log_start + entry) % log_size, mask=entry < log_count, other=cells)
    first, exists, rest = (
        step_of(ring, tree_index),
        tree_index < cells,
        i - log_count * (1 + beside),
    )
    for k in tl.static_range(0, len(times), 2):
        start, length = times[k], times[k + 1] - times[k]
        threads = tl.where(length > 0, length + beside, 0)
        here, each = (rest >= 0) & (rest < threads * ring.lanes), tl.maximum(threads, 1)
        first = tl.where(here, start * ring.lanes + rest // each, first)
        job, run_length = tl.where(here, rest % each, job), tl.where(here, length, run_length)
        exists, rest = exists | here, rest - threads * ring.lanes
    return first, run_length, job, exists


@kernel
def renew_chances(
    ages,
    memory,
    marks,
    chain,
    rows: Int,
    lanes: Int,
    oldest: Int,
    size: Int,
    reach: Int,
    horizon: Int,
    alpha: tl.float64,
    eta: tl.float64,
    length: Int,
    priorities,
    greatest,
    unfilled: Int,
    chances,
    log,
    log_size: Int,
    log_start: Int,
    log_count: Int,
    start0: Int,
    stop0: Int,
    start1: Int,
    stop1: Int,
    start2: Int,
    stop2: Int,
    SLICES: tl.constexpr,
    PAD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Recomputes the tree's leaves around changed steps, and stores the priorities of new steps.

    A run of changed steps has one thread per step. For slices it has ``length`` more threads. One
    takes the step after the run, which may have become the first of a chain. The others take the
    steps before the run, whose candidates reach into it.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    weighting = _Weighting(
        alpha, eta, length, priorities, for_new_steps(greatest), unfilled * lanes
    )
    i, times = thread_numbers(BLOCK), (start0, stop0, start1, stop1, start2, stop2)
    beside = length if SLICES else 0
    first, run_length, job, exists = _run_of(
        ring, i, log, log_size, log_start, log_count, times, beside
    )
    anchor = first + job * lanes
    if SLICES:
        origin = tl.where(job == run_length, anchor - lanes, first)
        neighbour = along_chain(ring, origin, tl.where(job == run_length, 1, run_length - job))
        anchor = tl.where(job < run_length, anchor, neighbour)
        no_share = tl.zeros((BLOCK,), tl.float64)
        chance, _overhang, _chosen = _chances(ring, weighting, anchor, no_share, PAD)
    else:
        is_usable = usable(ring, anchor)
        priority = _priority(ring, weighting, anchor, is_usable)
        chance = tl.where(is_usable, _chance(weighting, priority), 0)
    inside, tree_index = (
        exists & (anchor >= 0) & (anchor < rows * lanes),
        tree_index_of(ring, anchor),
    )
    tl.store(chances + tree_index, chance, mask=inside)
    is_new = inside & (anchor >= weighting.unfilled) & (anchor < size)
    tl.store(
        priorities + tree_index, weighting.greatest + tl.zeros((BLOCK,), tl.float32), mask=is_new
    )


@helper
def _level(levels, number):
    """Returns a pointer to a level of the tree. Level 0 holds the leaves."""
    return pointer(tl.load(levels + number), tl.float64)


@helper
def _sum_groups(x, levels, number, depth, first, tree_indices):
    """Returns the sums of ``x`` in groups of ``FAN_OUT``.

    If the tree has a level ``number``, it also stores them there, from position ``first`` on.
    """
    sums = tl.sum(tl.reshape(x, (x.shape[0] // _FAN_OUT, _FAN_OUT)), 1)
    if depth > number:
        at = first + tl.arange(0, sums.shape[0])
        tl.store(_level(levels, number) + at, sums, mask=(at << (4 * number)) < tree_indices)
    return sums


@kernel
def sum_chances(levels, depth: Int, tree_indices: Int):
    """Recomputes the tree's sums from its ``tree_indices`` leaves.

    Each block makes one sum of the highest level that is kept on a GPU, and all the sums below it.
    """
    TILE: tl.constexpr = _FAN_OUT * _FAN_OUT * _FAN_OUT
    block, total = tl.program_id(0).to(tl.int64), tl.zeros((), tl.float64)
    for tile in range(
        block * _FAN_OUT, tl.minimum((block + 1) * _FAN_OUT, tl.cdiv(tree_indices, TILE))
    ):
        at = tile * TILE + tl.arange(0, TILE)
        x = tl.load(_level(levels, 0) + at, mask=at < tree_indices, other=0)
        x = _sum_groups(x, levels, 1, depth, tile * _FAN_OUT * _FAN_OUT, tree_indices)
        x = _sum_groups(x, levels, 2, depth, tile * _FAN_OUT, tree_indices)
        tile_sum = tl.sum(x)
        if depth > 3:
            tl.store(_level(levels, 3) + tile, tile_sum)
        total += tile_sum
    if depth > 4:
        tl.store(_level(levels, 4) + block, total)


@helper
def _descend(group, children, target):
    """Picks the child of a tree node into whose range of cumulative chance ``target`` falls.

    That is the last child with a positive chance whose range starts at or below ``target``. Returns
    the child's position, its chance, and ``target`` minus the start of its range.
    """
    chosen, left = tl.zeros(target.shape, tl.int64), target
    taken, before = tl.zeros_like(target), tl.zeros_like(target)
    for first in range(0, children, _FAN_OUT):
        for child in tl.static_range(_FAN_OUT):
            chance = tl.load(group + first + child)
            takes = (chance > 0) & (before <= target)
            chosen = tl.where(takes, first + child, chosen)
            left = tl.where(takes, target - before, left)
            taken = tl.where(takes, chance, taken)
            before += chance
    return chosen, taken, left


@kernel
def pick(
    ages,
    memory,
    marks,
    chain,
    rows: Int,
    lanes: Int,
    oldest: Int,
    size: Int,
    reach: Int,
    horizon: Int,
    alpha: tl.float64,
    eta: tl.float64,
    length: Int,
    priorities,
    levels,
    depth: Int,
    top_size: Int,
    uniforms,
    count: Int,
    candidates,
    chances,
    least,
    PAD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Draws ``count`` candidates in proportion to their chances, with one thread per draw.

    ``levels`` holds the addresses of the tree's levels. The highest level in use is searched as one
    group of ``top_size`` children. Each block writes the smallest chance that it drew to ``least``.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    i = thread_numbers(BLOCK)
    inside, tree_index, total = i < count, tl.zeros_like(i), tl.zeros((_FAN_OUT,), tl.float64)
    for first in range(0, top_size, _FAN_OUT):
        total += tl.load(_level(levels, depth - 1) + first + tl.arange(0, _FAN_OUT))
    target = tl.load(uniforms + i, mask=inside, other=0) * tl.sum(total)
    taken = tl.zeros_like(target)
    for above in range(depth):
        group = _level(levels, depth - 1 - above) + tree_index * _FAN_OUT
        chosen, taken, target = _descend(group, tl.where(above == 0, top_size, _FAN_OUT), target)
        tree_index = tree_index * _FAN_OUT + chosen
    anchor, overhang = step_of(ring, tree_index), 0
    if PAD:
        share = tl.load(uniforms + count + i, mask=inside, other=0) * taken
        weighting = _Weighting(alpha, eta, length, priorities, 1.0, size)
        _sum, overhang, taken = _chances(ring, weighting, anchor, share, PAD)
    tl.store(candidates + i, anchor * length + overhang, mask=inside)
    tl.store(chances + i, taken, mask=inside)
    tl.store(least + tl.program_id(0), tl.min(tl.where(inside, taken, float("inf"))))


@kernel
def fill_new(
    ages,
    memory,
    marks,
    chain,
    rows: Int,
    lanes: Int,
    oldest: Int,
    size: Int,
    reach: Int,
    horizon: Int,
    priorities,
    greatest,
    unfilled: Int,
    BLOCK: tl.constexpr,
):
    """Gives the priority of new steps to every step from the time ``unfilled`` on."""
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    step = unfilled * lanes + thread_numbers(BLOCK)
    value = for_new_steps(greatest) + tl.zeros((BLOCK,), tl.float32)
    tl.store(priorities + tree_index_of(ring, step), value, mask=step < size)


@helper
def _new_priority(errors, width, eps, i, inside):
    """Returns ``max(abs(errors)) + eps`` for each row, and whether the whole row is finite."""
    value, finite = tl.zeros(i.shape, tl.float32), inside
    for k in range(width):
        error = tl.load(errors + i * width + k, mask=inside, other=0)
        priority = tl.abs(error) + tl.full((), eps, tl.float32)
        value, finite = tl.maximum(value, priority), finite & (priority <= MOST_PRIORITY)
    return value, finite


@kernel
def clear_indices(
    ages,
    memory,
    marks,
    chain,
    rows: Int,
    lanes: Int,
    oldest: Int,
    size: Int,
    reach: Int,
    horizon: Int,
    first_serial: Int,
    steps,
    paired: Int,
    wanted: Int,
    strays,
    greatest,
    errors,
    count: Int,
    width: Int,
    eps: tl.float64,
    priorities,
    log,
    log_size: Int,
    start: Int,
    BLOCK: tl.constexpr,
):
    """Begins an update: logs its tree indices, and sets their priorities and ``greatest`` to 0.

    ``steps`` holds serial numbers or, if ``paired``, (row, lane) pairs. For pairs, each block
    writes to ``strays`` whether any of its pairs lies outside the ring.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    i = thread_numbers(BLOCK)
    inside = i < count
    if paired != 0:
        row = tl.load(steps + 2 * i, mask=inside, other=0)
        lane = tl.load(steps + 2 * i + 1, mask=inside, other=0)
        outside = (row < 0) | (row >= rows) | (lane < 0) | (lane >= lanes)
        step = tl.where(outside, -1, step_of(ring, lane * rows + row))
        tl.store(strays + tl.program_id(0), some(outside).to(tl.uint8))
    else:
        step = tl.load(steps + i, mask=inside, other=0) - first_serial
    is_wanted = tl.load(pointer(wanted, tl.uint8) + i, mask=inside & truth(wanted != 0), other=1)
    _value, finite = _new_priority(errors, width, eps, i, inside)
    taken = finite & is_held(ring, step) & (is_wanted != 0)
    tree_index = tl.where(taken, tree_index_of(ring, step), rows * lanes)
    tl.store(log + (start + i) % log_size, tree_index, mask=inside)
    tl.store(priorities + tree_index, tl.zeros((BLOCK,), tl.float32), mask=taken)
    tl.store(greatest, 0.0)


@helper
def _raise_to(target, value, wanted):
    """Atomically raises the float32 at ``target`` to ``value``.

    It compares the bits as integers, which gives the right order for floats that are not negative.
    """
    bits = target.to(tl.pointer_type(tl.int32))
    tl.atomic_max(bits, value.to(tl.int32, bitcast=True), mask=wanted, sem="relaxed")


@kernel
def raise_indices(
    cells: Int,
    errors,
    count: Int,
    width: Int,
    eps: tl.float64,
    priorities,
    log,
    log_size: Int,
    start: Int,
    BLOCK: tl.constexpr,
):
    """Stores the new priority at each logged tree index. One that repeats gets the greatest."""
    i = thread_numbers(BLOCK)
    tree_index = tl.load(log + (start + i) % log_size, mask=i < count, other=cells)
    value, _finite = _new_priority(errors, width, eps, i, tree_index < cells)
    _raise_to(priorities + tree_index, value, tree_index < cells)


@kernel
def raise_greatest(
    ages,
    memory,
    marks,
    chain,
    rows: Int,
    lanes: Int,
    oldest: Int,
    size: Int,
    reach: Int,
    horizon: Int,
    needed: Int,
    priorities,
    greatest,
    BLOCK: tl.constexpr,
):
    """Raises ``greatest`` to the highest priority among the steps that some candidate can contain.

    Those are the steps with at least ``needed`` other usable steps in their segment.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    step = thread_numbers(BLOCK)
    behind = usable_behind(ring, step, needed)
    counts = (behind >= 0) & (behind + ahead(ring, step, needed) >= needed)
    value = tl.load(priorities + tree_index_of(ring, step), mask=counts, other=0)
    _raise_to(greatest, tl.max(value), None)


# The number of tree levels that one launch can compute. Higher levels are left out, so a draw scans
# the whole of the highest level that is computed.
_DEPTH = 5
_STEPS_A_BLOCK = 1024  # steps per block in the search for the greatest priority


class TreeKernels:
    """Implements ``operands.TreeKernels``, which documents the methods."""

    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        self._ages, self._length, self._needed = ages, slicing.length, slicing.neighbours_needed
        device, slices = ages.age.device, slicing.length > 1
        pad = slices and slicing.pad
        # A run of changed steps gets one thread per step, and this many more.
        self._beside = slicing.length if slices else 0
        self._fill_new = Launch(fill_new, device, BLOCK=THREADS)
        self._clear_indices = Launch(clear_indices, device, BLOCK=THREADS)
        self._raise_indices = Launch(raise_indices, device, BLOCK=THREADS)
        self._raise_greatest = Launch(raise_greatest, device, BLOCK=_STEPS_A_BLOCK)
        self._renew_chances = Launch(renew_chances, device, SLICES=slices, PAD=pad, BLOCK=THREADS)
        self._sum_chances = Launch(sum_chances, device)
        self._pick = Launch(pick, device, PAD=pad, BLOCK=THREADS)

    def fill(self, head: Head, priorities: StepPriorities) -> None:
        if new := (head.length - priorities.unfilled) * self._ages.lanes:
            self._fill_new(grid_for(new), *ring_of(self._ages, head), *priorities)

    def update(
        self, head: Head, update: Update, priorities: StepPriorities, tree_indices: LoggedIndices
    ) -> Tensor | None:
        ages, ring = self._ages, ring_of(self._ages, head)
        steps, wanted, errors, eps = update
        grid, paired = grid_for(len(errors)), steps.ndim == 2
        strays = errors.new_empty(grid[0], dtype=torch.uint8)
        log = tree_indices.log, tree_indices.log.numel(), tree_indices.start
        shared = errors, *errors.shape, eps, priorities.values, *log
        self._clear_indices(
            grid,
            *ring,
            head.first_serial(ages.lanes),
            steps,
            int(paired),
            0 if wanted is None else wanted.data_ptr(),
            strays,
            priorities.greatest,
            *shared,
        )
        self._raise_indices(grid, ages.rows * ages.lanes, *shared)
        self._raise_greatest(
            grid_for(ring.size, _STEPS_A_BLOCK),
            *ring,
            self._needed,
            priorities.values,
            priorities.greatest,
        )
        return strays if paired else None

    def update_tree(
        self, head: Head, weighting: Weighting, tree_indices: LoggedIndices, times: Times
    ) -> None:
        tree, beside = weighting.tree, self._beside
        threads = tree_indices.size * (1 + beside)
        threads += self._ages.lanes * sum([stop - start + beside for start, stop in times])
        bounds = [time for pair in times for time in pair] + [0, 0] * (3 - len(times))
        self._renew_chances(
            grid_for(threads),
            *ring_of(self._ages, head),
            weighting.alpha,
            weighting.eta,
            self._length,
            *weighting.priorities,
            tree.numbers,
            tree_indices.log,
            tree_indices.log.numel(),
            tree_indices.start,
            tree_indices.size,
            *bounds,
        )
        count, depth = tree.levels[0].numel(), min(len(tree.levels), _DEPTH)
        self._sum_chances(grid_for(count, FAN_OUT ** (_DEPTH - 1)), tree.addresses, depth, count)

    def pick(
        self, head: Head, weighting: Weighting, uniforms: Tensor, beta: float
    ) -> tuple[Tensor, DrawProbabilities]:
        count, tree = uniforms.shape[1], weighting.tree
        grid, depth = grid_for(count), min(len(tree.levels), _DEPTH)
        candidates = tree.addresses.new_empty(count)
        probabilities = DrawProbabilities(
            uniforms.new_empty(count), uniforms.new_empty(grid[0]), beta
        )
        self._pick(
            grid,
            *ring_of(self._ages, head),
            weighting.alpha,
            weighting.eta,
            self._length,
            weighting.priorities.values,
            tree.addresses,
            depth,
            tree.levels[depth - 1].numel(),
            uniforms,
            count,
            candidates,
            probabilities.chances,
            probabilities.least,
        )
        return candidates, probabilities


def tree_kernels(ages: Ages, slicing: Slicing) -> TreeKernels:
    """Returns a ``TreeKernels``, after testing its kernels on this device."""
    trust.check(
        trust.picks, TreeKernels, plain.TreeKernels, ages.age.device, trust.trial_slicing(slicing)
    )
    return TreeKernels(ages, slicing)
