"""Reads a batch in Numba: chooses goals, then finds and copies entries.

The kernel copies raw bytes, so one compilation serves columns of any shape and dtype.
``kernels/jobs.py`` defines takes, routes, notes and the codes of found entries, and
``kernels/operands.py`` defines steps, segments and goal states. ``plain/read.py`` computes the same
results, and is easier to read.
"""

from __future__ import annotations

import functools
import math
from array import array
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels.cpu.held import (
    RING,
    CpuRing,
    age,
    ahead,
    behind,
    cell_of,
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
    blank,
    clear,
    compiled,
    copy_entry,
    helper,
    inline,
    kernel,
    move,
    prefetch,
    random_bits,
    read,
    record,
    table,
    write,
)
from torchrl_traj.kernels.cpu.scan import in_threads, shares
from torchrl_traj.kernels.jobs import (
    ASIDE,
    FINITE,
    KEPT_GOALS,
    NOTHING,
    UNMASKED_STEPS,
    UNTOUCHED,
    VALID_STEPS,
    Draw,
    Lookahead,
    Notes,
    Reading,
    Results,
    RouteRecord,
    Share,
    TakeRecord,
)
from torchrl_traj.kernels.operands import (
    BEGINS,
    BURN_IN,
    KEPT,
    LEARNING,
    MOST_TRIES,
    OPENS,
    SCALE_UNIT,
    WHOLE,
    Ages,
    GoalSpec,
    Head,
)

# The search for a segment's end first looks this many steps ahead, and then four times as far at
# each further probe.
_FIRST_PROBE = 64


@helper
def to_the_end(ring: CpuRing, step: int) -> int:
    """Returns how many steps of its segment follow a step, like ``ahead`` with no limit.

    A probe beyond the segment's end narrows the search, because its age tells where a later segment
    began.
    """
    known, probe = 0, _FIRST_PROBE
    while age(ring, step + probe * ring.lanes) >= probe:
        known, probe = probe, 4 * probe
    beyond = max(age(ring, step + probe * ring.lanes), 0)
    most = min(probe - beyond - 1, (ring.size - 1 - step) // ring.lanes)
    return known + ahead(ring, step + known * ring.lanes, most - known)


@inline
def _behind(ring: CpuRing, goal: GoalSpec, step: int, limit: int) -> int:
    """Returns how many earlier steps of the segment could be goals; negative if this one cannot.

    ``limit`` caps the result only if the goal's source is a history window.
    """
    if goal.needs_history:
        return usable_behind(ring, step, limit)
    return min(age(ring, step), step // ring.lanes)


@helper
def choose(ring: CpuRing, goal: GoalSpec, key: int, owner: int, later: int, bound: int) -> tuple:
    """Chooses one goal for the step ``owner``, with the random seed ``key``.

    ``later`` steps of its segment follow the owner. A ``bound`` of 0 or more limits how far ahead a
    ``final`` goal lies. Returns the goal's state, its distance from the owner, and whether it is in
    the owner's segment.
    """
    share, bits, last = random_bits(key, 0) >> 10, random_bits(key, 1), later + goal.has_next
    if share < goal.keep:
        return KEPT, 0, False
    if share >= goal.episode:
        step = owner
        for attempt in range(MOST_TRIES if _behind(ring, goal, owner, 0) >= 0 else 0):
            proposed = random_bits(key, 2 + attempt) % ring.size
            if _behind(ring, goal, proposed, 0) >= 0:
                step = proposed
                break
        apart, other_lane = divmod(step - owner, ring.lanes)
        return 2 * step, apart, other_lane == 0 and -age(ring, owner) <= apart <= later

    if share < goal.current:
        distance = 0
    elif share < goal.future and goal.scale:
        distance = int(1 - math.log(((bits >> 10) + 1) / WHOLE) * (goal.scale / SCALE_UNIT))
    elif share < goal.future:
        distance = 1 + bits % max(last, 1)
    elif share < goal.final:
        distance = goal.steps if goal.steps else last
        distance = min(distance, bound) if bound >= 0 else distance
    else:
        behind = max(_behind(ring, goal, owner, ring.rows), 0)
        distance = 1 - behind + bits % max(last + behind, 1)
    distance = min(distance, last)
    is_next = goal.has_next if distance > 0 or share >= goal.final else 0
    return 2 * (owner + (distance - is_next) * ring.lanes) + is_next, distance, True


# Steps are read in blocks with about this many bytes of results, so that their sources stay in the
# CPU's cache.
_CACHED_BYTES = 1 << 18
_BYTES_PER_THREAD = 1 << 22
_LINE = 64  # bytes in a cache line
# ``_copy_frames`` handles entries of these sizes in bytes: from a page, to what the cache holds.
_SMALLEST_FRAME, _LARGEST_FRAME = 1 << 12, 1 << 15
_AHEAD = 24  # While one step or entry is worked on, the one this far ahead is prefetched.


class _Job(NamedTuple):
    """The kernel's arguments that are the same in each read of one ``Reading``."""

    routes: int  # the address of the route records
    route_count: int
    takes: int  # the address of the take records
    take_count: int
    entries: int  # how many entries are found for each step, over all routes
    block: int  # how many steps are found at a time, before they are copied
    sight: int  # This and the next two are as in ``Reading``.
    checks: int
    needs_ages: int
    reward: int  # the address of the reward column, or 0
    reward_width: int  # how many numbers one step's reward has
    reward_element: int  # bytes in one of those numbers


class _Call(NamedTuple):
    """The kernel's arguments that change from one read to the next."""

    steps: int  # the address of the draw's steps
    roles: int  # the address of their roles, or 0
    targets: int  # the address of an array with the address of each take's result
    n: int  # the n of n-step returns
    parity: int
    first_serial: int
    rows: int  # the number of slices or single steps in the draw
    width: int  # the number of slots in a slice, or 1
    order: int  # the address of ``Share.order``, or 0
    start: int  # ``Share.start``
    chances: int  # the address of ``DrawProbabilities.chances``, or 0


class _Goals(NamedTuple):
    """The kernel's arguments for the goals of one read.

    A read without goals passes None, so that the kernel is compiled without their code.
    """

    goal_specs: int  # the address of the ``GoalSpec`` records
    goal_count: int
    seed: int
    numbers: int  # the address of ``Outputs.goal_numbers``
    flags: int  # the address of ``Outputs.goal_flags``
    addresses: int  # the address of ``Outputs.goal_addresses``, or 0
    steps: int  # the number of steps in the batch


class _Step(NamedTuple):
    """What is known about a step that is read."""

    own: int  # the step itself, or its lane's oldest step if it is not held
    end: int  # its n-step endpoint
    seen: int  # how many steps after it a route may read
    valid: bool  # Whether it is usable or, in a slice, a learning step.
    present: bool  # Whether it is held, and is not a slice's padding.
    finite: int  # FINITE for a slice's padding, and otherwise 0


@inline
def _drawn_at(call: _Call, i: int) -> int:
    """Returns the position in the draw of the batch's step ``i``; -1 if another draw fills it."""
    if not call.order:
        return i
    row, slot = divmod(i, call.width)
    row = read(call.order, row, INT64) - call.start
    return row * call.width + slot if 0 <= row < call.rows else -1


@inline
def _note(
    ring: CpuRing, job: _Job, call: _Call, notes: Notes, gamma: float, drawn: int, i: int
) -> _Step:
    """Looks up the draw's step ``drawn``, and writes its notes as the batch's step ``i``."""
    asked = read(call.steps, drawn, INT64)
    role = read(call.roles, drawn, BYTE) if call.roles else LEARNING
    held = 0 <= asked < ring.size
    own = asked if held else asked % ring.lanes
    valid = held and usable(ring, own) if job.checks and not call.roles else role & LEARNING != 0
    later = ahead(ring, own, max(call.n - 1, job.sight))
    taken = min(later + 1, call.n)
    end = own + (taken - 1) * ring.lanes

    for target, step in ((notes.place, own), (notes.end_place, end)):
        if target:
            row, lane = divmod(cell_of(ring, step), ring.lanes)
            write(target, 2 * i, row)
            write(target, 2 * i + 1, lane)
    if notes.taken:
        write(notes.taken, i, taken)
    if notes.serial:
        write(notes.serial, i, call.first_serial + asked)
    if notes.valid:
        write(notes.valid, i, np.uint8(valid))
    for target, bit in ((notes.burn_in, BURN_IN), (notes.opens, OPENS), (notes.begins, BEGINS)):
        if target:
            write(target, i, np.uint8(role & bit != 0))
    for k in range(job.reward_width):
        total, discount, wide = 0.0, 1.0, job.reward_element == 8
        for step in range(own, end + 1, ring.lanes):
            at = cell_of(ring, step) * job.reward_width + k
            reward = read(job.reward, at, FLOAT64) if wide else read(job.reward, at, FLOAT32)
            total += discount * reward
            discount *= gamma
        if wide:
            write(notes.total, i * job.reward_width + k, total)
        else:
            write(notes.total, i * job.reward_width + k, np.float32(total))
    present = held and role != 0
    return _Step(own, end, later * present, valid, present, 0 if role else FINITE)


@inline
def _choose_goals(
    ring: CpuRing, goals: _Goals, call: _Call, step: _Step, drawn: int, i: int
) -> None:
    """Chooses and writes the goals of the draw's step ``drawn``, which is the batch's step ``i``.

    The steps of a slice that are in one segment share a goal. It is drawn for the last of them,
    their *owner*.
    """
    row, later, lag = drawn // call.width, to_the_end(ring, step.own), 0
    if call.width > 1:
        newest = read(call.steps, (row + 1) * call.width - 1, INT64)
        lag = max(min(later, (newest - step.own) // ring.lanes), 0)
    owner, real = step.own + lag * ring.lanes, step.present and age(ring, step.own) >= 0
    stream = random_bits(goals.seed, row * ring.size + owner)
    for number in range(goals.goal_count):
        goal, bound = record(GoalSpec, goals.goal_specs, number), -1
        if goal.before >= 0 and read(goals.flags, 2 * goal.before * goals.steps + i, BYTE):
            bound = read(goals.numbers, (2 * goal.before + 1) * goals.steps + i, INT64) - lag
        key, at = random_bits(stream, number), 2 * number * goals.steps + i
        state, distance, near = choose(ring, goal, key, owner, later - lag, bound)
        offset, in_segment = distance + lag if real and near else 0, np.uint8(real and near)
        write(goals.numbers, at, state)
        write(goals.numbers, at + goals.steps, offset)
        write(goals.flags, at, in_segment)
        write(goals.flags, at + goals.steps, np.uint8(state == KEPT))
        if goals.addresses:
            offsets = read(goals.addresses, 2 * number, INT64)
            masks = read(goals.addresses, 2 * number + 1, INT64)
            if offsets:
                write(offsets, i, offset)
            if masks:
                write(masks, i, in_segment)


@inline
def _next_entry(ring: CpuRing, route: RouteRecord, parity: int, step: int) -> int:
    """Returns the code that says where a step's next entry is stored."""
    if not route.entry_ids:
        return 4 * cell_of(ring, step) | ASIDE
    if step >= ring.size - ring.lanes:
        return 4 * (parity * ring.lanes + step % ring.lanes) | ASIDE
    entry_id = read(route.entry_ids, cell_of(ring, step), INT64)
    if entry_id:
        return 4 * (2 * ring.lanes + (entry_id - 1) % route.capacity) | ASIDE
    return 4 * cell_of(ring, step + ring.lanes)


@inline
def _find(
    ring: CpuRing, route: RouteRecord, parity: int, step: _Step, first: int, found: int
) -> None:
    """Writes to ``found`` the code of the entry at each time of a route, from time ``first`` on."""
    origin = step.end if route.at_end else step.own
    depth = max(behind(ring, origin), 0) if first < 0 else 0
    if route.offsets and first < 0:
        depth = max(min(age(ring, origin), origin // ring.lanes), 0)
    served = step.valid or route.serves != VALID_STEPS
    if route.serves == UNMASKED_STEPS:
        served = step.present and age(ring, step.own) >= 0
    for position in range(route.times):
        time = first + position
        follows = route.follows != 0 and time > 0
        offset = time - follows
        if route.offsets:
            offset, follows = read(route.offsets, position, INT64), route.follows != 0
        nearest = max(min(offset, step.seen), -depth)
        at = origin + nearest * ring.lanes
        entry = _next_entry(ring, route, parity, at) if follows else 4 * cell_of(ring, at)
        wanted = served and (route.repeat != 0 or nearest == offset)
        write(found, position, entry | step.finite if wanted else NOTHING)


@helper
def _find_goal(
    ring: CpuRing, route: RouteRecord, parity: int, step: _Step, state: int, found: int
) -> None:
    """Like ``_find``, for a route that serves only kept goals or only new ones."""
    if (state == KEPT) != (route.serves == KEPT_GOALS):
        for position in range(route.times):
            write(found, position, UNTOUCHED)
    elif state == KEPT:
        _find(ring, route, parity, step, route.first, found)
    else:
        there = _Step(state >> 1, state >> 1, 0, step.valid, step.present, step.finite)
        _find(ring, route, parity, there, route.first + (state & 1), found)


@inline
def _source(take: TakeRecord, entry: int) -> int:
    """Returns the address of the entry that a code stands for."""
    return (take.aside if entry & ASIDE else take.column) + (entry >> 2) * take.stride


@inline
def _copy(take: TakeRecord, size: int, found: int, count: int, target: int) -> None:
    """Copies the ``count`` found entries of a take, each of ``size`` bytes, to ``target``."""
    for i in range(-_AHEAD, count):
        if i + _AHEAD < count:
            later = _source(take, read(found, i + _AHEAD, INT64))
            prefetch(later, 0)
            if size > 8:
                prefetch(later, min(size, 128) - 1)
        if i >= 0:
            entry = read(found, i, INT64)
            if entry >= 0:
                copy_entry(target + i * size, _source(take, entry), size)
            elif entry == NOTHING:
                clear(target + i * size, size)


@inline
def _copy_frames(take: TakeRecord, found: int, count: int, target: int) -> None:
    """Like ``_copy``, for entries of a few pages. It prefetches the next while it copies each."""
    size = take.size
    for i in range(count):
        entry, start = read(found, i, INT64), target + i * size
        if entry >= 0:
            source = _source(take, entry)
            later = _source(take, read(found, min(i + 1, count - 1), INT64))
            for offset in range(0, size - _LINE, _LINE):
                prefetch(later, offset)
                move(start + offset, source + offset, _LINE)
            move(start + size - _LINE, source + size - _LINE, _LINE)
        elif entry == NOTHING:
            clear(start, size)


@inline
def _make_finite(take: TakeRecord, found: int, count: int, target: int) -> None:
    """Replaces NaN and infinity by 0 in the copied entries whose codes have FINITE.

    The last two bytes of a float hold its exponent, so only those are tested.
    """
    exponent = take.exponents >> 48
    for i in range(count):
        if read(found, i, INT64) & FINITE:
            for number in range(target + i * take.size, target + (i + 1) * take.size, take.element):
                if read(number + take.element - 2, 0, np.uint16(0)) & exponent == exponent:
                    clear(number, take.element)


@helper
def _weigh(call: _Call, beta: float, weights: int, start: int, stop: int) -> None:
    """Writes the importance weights of the steps ``start:stop`` of the batch."""
    least = np.inf
    for row in range(call.rows):
        least = min(least, read(call.chances, row, FLOAT64))
    for row in range(start // call.width, (stop + call.width - 1) // call.width):
        drawn = _drawn_at(call, row * call.width)
        if drawn >= 0:
            weight = np.float32((read(call.chances, drawn // call.width, FLOAT64) / least) ** -beta)
            for i in range(max(row * call.width, start), min((row + 1) * call.width, stop)):
                write(weights, i, weight)


@kernel
def _read(
    ring: CpuRing,
    job: _Job,
    call: _Call,
    notes: Notes,
    goals: _Goals | None,
    gamma: float,
    beta: float,
    start: int,
    stop: int,
) -> int:
    """Reads the steps ``start:stop`` of a batch, finding and then copying a block at a time."""
    scratch = np.empty(job.entries * job.block + 1, np.int64)
    found = np.int64(scratch.ctypes.data)
    if notes.weight:
        _weigh(call, beta, notes.weight, start, stop)
    for begin in range(start, stop, job.block):
        count = min(job.block, stop - begin)
        if call.order:
            scratch[:] = UNTOUCHED
        for i in range(-_AHEAD, count):
            if job.needs_ages and i + _AHEAD < count:
                soon = read(call.steps, max(_drawn_at(call, begin + i + _AHEAD), 0), INT64)
                request(ring, soon + (call.n - 1) * ring.lanes)
                # Without a prefetch, ``to_the_end`` would wait for each probe in turn.
                if goals is not None:
                    for probe in (_FIRST_PROBE, 4 * _FIRST_PROBE, 16 * _FIRST_PROBE):
                        request(ring, soon + probe * ring.lanes)
                for lag in range(min(call.n, 4) if job.reward else 0):
                    cell = cell_of(ring, soon + lag * ring.lanes)
                    prefetch(job.reward, cell * job.reward_width * job.reward_element)
            drawn = _drawn_at(call, begin + i) if i >= 0 else -1
            if drawn >= 0:
                step = _note(ring, job, call, notes, gamma, drawn, begin + i)
                if goals is not None:
                    _choose_goals(ring, goals, call, step, drawn, begin + i)
                for index in range(job.route_count):
                    route = record(RouteRecord, job.routes, index)
                    at = found + 8 * (route.start * count + i * route.times)
                    if route.serves < KEPT_GOALS:
                        _find(ring, route, call.parity, step, route.first, at)
                    elif goals is not None:
                        state = read(goals.numbers, 2 * route.goal * goals.steps + begin + i, INT64)
                        _find_goal(ring, route, call.parity, step, state, at)
        for index in range(job.take_count):
            take = record(TakeRecord, job.takes, index)
            entries, total = found + 8 * take.start * count, count * take.times
            target = read(call.targets, index, INT64) + begin * take.times * take.size
            # When the size is a constant, the compiler makes a loop specialized for it.
            if take.size == 1:
                _copy(take, np.int64(1), entries, total, target)
            elif take.size == 4:
                _copy(take, np.int64(4), entries, total, target)
            elif _SMALLEST_FRAME <= take.size <= _LARGEST_FRAME:
                _copy_frames(take, entries, total, target)
            else:
                _copy(take, take.size, entries, total, target)
            if call.roles and take.exponents:
                _make_finite(take, entries, total, target)
    return scratch[0]  # Reading the array here keeps it alive for as long as its address is in use.


class Reader:
    """Implements ``jobs.Reader`` for one ``Reading``. Large batches are read by several threads."""

    def __init__(self, ages: Ages, reading: Reading) -> None:
        self._ring = rings_of(ages)
        # This keeps their tensors alive, since the kernel has only addresses.
        self._held = ages, reading
        self._results = Results(reading, ages.age.device)
        self._offsets = table(reading.offsets)
        routes, takes = reading.records(address(self._offsets))
        self._routes, self._takes, reward = table(routes), table(takes), reading.reward
        self._bytes = max(sum(take.size * take.times for take in takes), 1)
        entries = sum(route.times for route in routes)
        self._job = _Job(
            routes=address(self._routes),
            route_count=len(routes),
            takes=address(self._takes),
            take_count=len(takes),
            entries=entries,
            block=min(max(_CACHED_BYTES // max(self._bytes, 8 * entries), 1), 256),
            sight=reading.sight,
            checks=reading.checks,
            needs_ages=reading.needs_ages,
            reward=0 if reward is None else reward.data_ptr(),
            reward_width=0 if reward is None else math.prod(reward.shape[1:]),
            reward_element=0 if reward is None else reward.element_size(),
        )
        self._goal_specs, self._reading, self._lanes = (
            table(reading.goal_specs),
            reading,
            ages.lanes,
        )
        examples = {"job": blank(_Job), "call": blank(_Call), "notes": Notes(), "gamma": 1.0}
        goals = blank(_Goals) if reading.goal_specs else None
        self._kernel = compiled(_read, ring=RING, goals=goals, beta=1.0, **examples)

    def __call__(
        self, head: Head, draw: Draw, ahead: Lookahead, pin: bool, share: Share | None = None
    ) -> list[Tensor]:
        steps, roles, probabilities, _, seed = draw
        width = 1 if roles is None else steps.shape[-1]
        rows = steps.numel() // width
        outputs, order, start = share or Share(self._results.allocate(steps.shape, pin))
        count = width * (rows if order is None else order.numel())
        size = count * self._bytes
        if size >> 20:
            _keep_mapped(size >> 20)
        results, goal_numbers, goal_flags, goal_addresses = outputs
        addresses, notes = self._results.addresses(results)
        targets = array("q", addresses)
        # These are the fields of a ``_Call``, as a plain tuple, which is quicker to build.
        call = (
            steps.data_ptr(),
            0 if roles is None else roles.data_ptr(),
            address(targets),
            ahead.n,
            head.parity,
            head.first_serial(self._lanes),
            rows,
            width,
            0 if order is None else order.data_ptr(),
            start,
            0 if probabilities is None else probabilities.chances.data_ptr(),
        )
        goals = None
        if seed is not None and goal_numbers is not None and goal_flags is not None:
            goal_specs = address(self._goal_specs), len(self._reading.goal_specs)
            scratch = goal_numbers.data_ptr(), goal_flags.data_ptr()
            elsewhere = 0 if goal_addresses is None else goal_addresses.data_ptr()
            goals = *goal_specs, seed.item(), *scratch, elsewhere, count
        beta = 0.0 if probabilities is None else probabilities.beta
        arguments = self._ring(head), self._job, call, notes, goals, ahead.gamma, beta
        threads = size // _BYTES_PER_THREAD
        if threads <= 1 or (threads := min(threads, torch.get_num_threads())) == 1:
            self._kernel(*arguments, 0, count)
        else:
            in_threads(self._kernel, [(*arguments, *part) for part in shares(count, threads, 1)])
        return results


reader = Reader


@functools.cache
def _keep_mapped(megabytes: int) -> None:
    """Makes malloc keep the memory of a freed batch of this size, to reuse it for the next batch.

    Page faults on fresh memory would triple the cost of a read. glibc returns free memory to the
    system once it exceeds twice the largest block freed so far, counting blocks of up to 32 MiB. A
    batch consists of several smaller blocks, so we allocate and free one untouched block of its
    whole size.
    """
    torch.empty(min(megabytes, 31) << 20, dtype=torch.uint8, device="cpu")
