# mypy: allow-untyped-defs
"""The first stage of a read on a GPU: choosing goals, and finding the entries to copy.

One launch of ``find`` lists the cells (``row * lanes + lane``) that each result needs, and
``gather``, in ``copy.py``, then copies them. A *route* says which times around a step a result
reads. A *note* is a result that ``find`` computes itself, such as an index, a mask or an n-step
reward. ``kernels/jobs.py`` defines both, and ``kernels/plain/read.py`` does the same work in
PyTorch.
"""

import math

import torch
import triton.language as tl
from torch import Tensor
from triton.language import int64 as Int

from torchrl_traj.kernels import jobs, operands, plain
from torchrl_traj.kernels.gpu import trust
from torchrl_traj.kernels.gpu.copy import MOST_UNITS, CopyTables, gather
from torchrl_traj.kernels.gpu.held import (
    GpuRing,
    age,
    ahead,
    behind,
    cell_of,
    is_held,
    ring_of,
    usable,
    usable_behind,
)
from torchrl_traj.kernels.gpu.launch import (
    THREADS,
    Launch,
    fields,
    grid_for,
    helper,
    kernel,
    pointer,
    some,
    table,
    thread_numbers,
    truth,
)
from torchrl_traj.kernels.jobs import Draw, Lookahead, Reading, Results, RouteRecord, Share
from torchrl_traj.kernels.operands import Ages, GoalSpec, Head

KEPT = tl.constexpr(operands.KEPT)
WHOLE = tl.constexpr(operands.WHOLE)
SCALE_UNIT = tl.constexpr(operands.SCALE_UNIT)
MOST_TRIES = tl.constexpr(operands.MOST_TRIES)
INCREMENT = tl.constexpr(operands.INCREMENT)
FIRST_FACTOR = tl.constexpr(operands.FIRST_FACTOR)
SECOND_FACTOR = tl.constexpr(operands.SECOND_FACTOR)
GOAL_SPEC_FIELDS = tl.constexpr(len(GoalSpec._fields))


@helper
def _note(address, index, value, inside, DTYPE: tl.constexpr):
    """Stores ``value`` in the array at ``address``, unless that address is 0."""
    tl.store(pointer(address, DTYPE) + index, value.to(DTYPE), mask=inside & truth(address != 0))


@helper
def _random(seed, counter):
    """Returns 63 random bits for each seed: output number ``counter`` of SplitMix64."""
    z = seed.to(tl.uint64) + (tl.zeros_like(seed) + counter).to(tl.uint64) * INCREMENT
    z = (z ^ (z >> 30)) * FIRST_FACTOR
    z = (z ^ (z >> 27)) * SECOND_FACTOR
    return ((z ^ (z >> 31)) >> 1).to(tl.int64)


@helper
def _behind(ring, goal, step):
    """Returns how many earlier steps of each step's segment can serve as this goal.

    The result is negative if the step itself cannot.
    """
    result = tl.minimum(age(ring, step), step // ring.lanes)
    if goal.needs_history != 0:
        result = usable_behind(ring, step, ring.rows)
    return result


@helper
def _any_step(ring, goal, key, owner, wanted):
    """Draws a random step that can serve as this goal, wherever ``wanted`` is True.

    It uses rejection sampling. Elsewhere, or if no proposal is accepted, it returns ``owner``.
    """
    found, attempt = owner, tl.zeros((), tl.int64)
    wanted = wanted & (_behind(ring, goal, owner) >= 0)
    while some(wanted) & (attempt < MOST_TRIES):
        step = _random(key, 2 + attempt) % ring.size
        fits = _behind(ring, goal, step) >= 0
        found, wanted = tl.where(wanted & fits, step, found), wanted & ~fits
        attempt += 1
    return found


@helper
def choose_goals(ring, goal_specs, goal_count, seed, results, row, own, newest, present):
    """Chooses the goals of the steps ``own``, and writes them to ``results``.

    For each goal, ``numbers`` gets its state and its offset from the step. A *state* is ``2 *
    step`` for a step's own entry, and ``2 * step + 1`` for its next entry. ``flags`` gets whether
    the goal is in the step's segment, and whether the stored goal was kept. ``jobs.Outputs``
    explains the ``addresses``.

    ``row`` is the step's row in the draw, and ``newest`` is the last step of that row. In a slice,
    the steps of one segment share a goal, which is drawn for the last of them, the ``owner``.
    """
    numbers, flags, addresses, count, i, inside = results
    lanes = ring.lanes
    later, real = ahead(ring, own, ring.rows), present & (age(ring, own) >= 0)
    lag = tl.maximum(tl.minimum(later, (newest - own) // lanes), 0)
    owner = own + lag * lanes
    stream = _random(tl.load(seed) + tl.zeros_like(own), row * ring.size + owner)
    for number in range(goal_count):
        goal = GoalSpec(*fields(goal_specs, number, GOAL_SPEC_FIELDS))
        key = _random(stream, number)
        share, bits = _random(key, 0) >> 10, _random(key, 1)
        last, behind = later - lag + goal.has_next, tl.maximum(_behind(ring, goal, owner), 0)

        future = 1 + bits % tl.maximum(last, 1)
        if goal.scale != 0:
            uniform = ((bits >> 10) + 1).to(tl.float64) / tl.full((), WHOLE, tl.float64)
            scale = goal.scale.to(tl.float64) / tl.full((), SCALE_UNIT, tl.float64)
            future = (1 - tl.log(uniform) * scale).to(tl.int64)
        final = tl.where(truth(goal.steps != 0), goal.steps, last)
        if goal.before >= 0:
            bound = tl.load(numbers + (2 * goal.before + 1) * count + i, mask=inside, other=0) - lag
            bounds = tl.load(flags + 2 * goal.before * count + i, mask=inside, other=0) != 0
            final = tl.where(bounds & (bound >= 0), tl.minimum(final, bound), final)
        in_episode = 1 - behind + bits % tl.maximum(last + behind, 1)
        distance = tl.where(share < goal.final, final, in_episode)
        distance = tl.where(share < goal.future, future, distance)
        distance = tl.where(share < goal.current, 0, tl.minimum(distance, last))
        is_next = tl.where((distance > 0) | (share >= goal.final), goal.has_next, 0)
        state = 2 * (owner + (distance - is_next) * lanes) + is_next

        kept, random = share < goal.keep, share >= goal.episode
        step = _any_step(ring, goal, key, owner, random & inside)
        apart = step // lanes - owner // lanes
        near = (step % lanes == owner % lanes) & (-age(ring, owner) <= apart)
        in_segment = real & ~kept & (~random | (near & (apart <= later - lag)))
        state = tl.where(kept, KEPT, tl.where(random, 2 * step, state))
        offset = tl.where(in_segment, tl.where(random, apart, distance) + lag, 0)
        tl.store(numbers + 2 * number * count + i, state, mask=inside)
        tl.store(numbers + (2 * number + 1) * count + i, offset, mask=inside)
        tl.store(flags + 2 * number * count + i, in_segment.to(tl.uint8), mask=inside)
        tl.store(flags + (2 * number + 1) * count + i, kept.to(tl.uint8), mask=inside)
        if addresses != 0:
            pair = pointer(addresses, tl.int64) + 2 * number
            _note(tl.load(pair), i, offset, inside, tl.int64)
            _note(tl.load(pair + 1), i, in_segment, inside, tl.uint8)


LEARNING = tl.constexpr(operands.LEARNING)
BURN_IN = tl.constexpr(operands.BURN_IN)
OPENS = tl.constexpr(operands.OPENS)
BEGINS = tl.constexpr(operands.BEGINS)
ASIDE = tl.constexpr(jobs.ASIDE)
FINITE = tl.constexpr(jobs.FINITE)
NOTHING = tl.constexpr(jobs.NOTHING)
UNTOUCHED = tl.constexpr(jobs.UNTOUCHED)
KEPT_GOALS = tl.constexpr(jobs.KEPT_GOALS)
VALID_STEPS = tl.constexpr(jobs.VALID_STEPS)
UNMASKED_STEPS = tl.constexpr(jobs.UNMASKED_STEPS)
ROUTE_FIELDS = tl.constexpr(len(RouteRecord._fields))


@helper
def _note_place(ring, address, i, step, inside):
    """Stores each step's physical (row, lane), unless ``address`` is 0."""
    if address != 0:
        cell = cell_of(ring, step)
        _note(address, 2 * i, cell // ring.lanes, inside, tl.int64)
        _note(address, 2 * i + 1, cell % ring.lanes, inside, tl.int64)


@helper
def _sum(ring, reward, width, gamma, own, taken, total, i, inside, DTYPE: tl.constexpr):
    """Stores in ``total`` the discounted sum of ``taken`` rewards, from each step ``own`` on."""
    longest = tl.max(taken)
    for k in range(width):
        result, discount = tl.zeros(i.shape, tl.float64), tl.full((), 1.0, tl.float64)
        for lag in range(longest):
            at = pointer(reward, DTYPE) + cell_of(ring, own + lag * ring.lanes) * width + k
            term = tl.load(at, mask=inside & (lag < taken), other=0)
            result += discount * term.to(tl.float64)
            discount *= tl.full((), gamma, tl.float64)
        _note(total, i * width + k, result, inside, DTYPE)


@helper
def _next_entry(ring, route, parity, step, inside):
    """Returns where each step's next entry is stored, in the encoding that ``gather`` reads.

    Under ``store_once``, it is in the pool if the step has an entry id or is in the newest row.
    Otherwise it is the following step's own entry.
    """
    entry = 4 * cell_of(ring, step) + ASIDE
    if route.entry_ids != 0:
        entry_id = tl.load(
            pointer(route.entry_ids, tl.int64) + cell_of(ring, step), mask=inside, other=0
        )
        kept = 4 * (2 * ring.lanes + (entry_id - 1) % route.capacity) + ASIDE
        entry = tl.where(entry_id != 0, kept, 4 * cell_of(ring, step + ring.lanes))
        lane = step - (ring.size - ring.lanes)  # This is negative before the newest row.
        entry = tl.where(lane >= 0, 4 * (parity * ring.lanes + lane) + ASIDE, entry)
    return entry


@helper
def _weights(chances, row, least, least_count, beta, inside, BLOCK: tl.constexpr):
    """Returns the importance weights, as ``DrawProbabilities.weights`` does.

    It works with logarithms, because the ratio of two chances could overflow.
    """
    lowest = tl.full((BLOCK,), float("inf"), tl.float64)
    for begin in range(0, least_count, BLOCK):
        at = tl.minimum(begin + tl.arange(0, BLOCK), least_count - 1)
        lowest = tl.minimum(lowest, tl.load(pointer(least, tl.float64) + at))
    chance = tl.load(pointer(chances, tl.float64) + row, mask=inside, other=1)
    return tl.exp(tl.full((), beta, tl.float64) * (tl.log(tl.min(lowest)) - tl.log(chance)))


@kernel
def find(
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
    parity: Int,
    first_serial: Int,
    steps,
    roles: Int,
    drawn_rows: Int,
    slice_width: Int,
    order: Int,
    start: Int,
    chances: Int,
    least: Int,
    least_count: Int,
    beta: tl.float64,
    count: Int,
    n: Int,
    gamma: tl.float64,
    found,
    place: Int,
    end_place: Int,
    taken: Int,
    serial: Int,
    valid: Int,
    burn_in: Int,
    opens: Int,
    begins: Int,
    total: Int,
    weight: Int,
    routes,
    route_count: Int,
    sight: Int,
    checks: Int,
    reward: Int,
    width: Int,
    wide: Int,
    goal_specs,
    goal_count: Int,
    seed,
    goal_numbers,
    goal_flags,
    goal_addresses: Int,
    BLOCK: tl.constexpr,
):
    """Writes the notes, the goals and the list ``found``, with one thread per step of the batch.

    ``roles``, ``order``, ``chances``, ``least``, ``reward`` and the fields of ``Notes`` are
    addresses, which are 0 if absent. ``width`` is the number of rewards per step, and ``wide`` says
    that they are float64. Without goals, ``goal_specs`` is None, and the kernel is compiled without
    the code for them.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    i = thread_numbers(BLOCK)
    in_batch, row, drawn = i < count, i // slice_width, i
    if order != 0:  # In a mix of buffers, other members fill some rows of this batch.
        own_row = tl.load(pointer(order, tl.int64) + row, mask=in_batch, other=0) - start
        row, drawn = own_row, i + (own_row - row) * slice_width
    inside = in_batch & (row >= 0) & (row < drawn_rows)
    asked = tl.load(steps + drawn, mask=inside, other=0)
    has_role = inside & truth(roles != 0)
    role = tl.load(pointer(roles, tl.uint8) + drawn, mask=has_role, other=LEARNING)
    held = is_held(ring, asked)
    own = tl.where(held, asked, (asked % lanes + lanes) % lanes)
    is_valid, present = (role & LEARNING) != 0, held & (role != 0)
    if (checks != 0) & (roles == 0):
        is_valid = held & usable(ring, own)
    later = ahead(ring, own, tl.maximum(n - 1, sight))
    summed = tl.minimum(later + 1, n)
    end, seen = own + (summed - 1) * lanes, tl.where(present, later, 0)

    _note_place(ring, place, i, own, inside)
    _note_place(ring, end_place, i, end, inside)
    _note(taken, i, summed, inside, tl.int64)
    _note(serial, i, asked + first_serial, inside, tl.int64)
    _note(valid, i, is_valid, inside, tl.uint8)
    _note(burn_in, i, (role & BURN_IN) != 0, inside, tl.uint8)
    _note(opens, i, (role & OPENS) != 0, inside, tl.uint8)
    _note(begins, i, (role & BEGINS) != 0, inside, tl.uint8)
    if weight != 0:
        weights = _weights(chances, row, least, least_count, beta, inside, BLOCK)
        _note(weight, i, weights, inside, tl.float32)
    if wide != 0:
        _sum(ring, reward, width, gamma, own, summed, total, i, inside, tl.float64)
    elif width != 0:
        _sum(ring, reward, width, gamma, own, summed, total, i, inside, tl.float32)

    if goal_specs is not None:
        newest = tl.load(steps + (row + 1) * slice_width - 1, mask=inside, other=0)
        newest = tl.where(truth(slice_width > 1), newest, own)
        results = goal_numbers, goal_flags, goal_addresses, count, i, inside
        choose_goals(ring, goal_specs, goal_count, seed, results, row, own, newest, present)
    for index in range(route_count):
        route = RouteRecord(*fields(routes, index, ROUTE_FIELDS))
        origin, sees = tl.where(truth(route.at_end != 0), end, own), seen
        shift, untouched = tl.zeros_like(own), own < 0
        # Triton omits a branch at compile time only if its whole condition is a constant.
        if goal_specs is not None:  # noqa: SIM102
            if route.serves >= KEPT_GOALS:
                state = tl.load(goal_numbers + 2 * route.goal * count + i, mask=inside, other=KEPT)
                untouched = (state == KEPT) != truth(route.serves == KEPT_GOALS)
                origin = tl.where(state == KEPT, origin, state >> 1)
                shift, sees = (
                    tl.where(state == KEPT, 0, state & 1),
                    tl.where(state == KEPT, seen, 0),
                )
        depth = tl.zeros_like(own)
        if route.first < 0:
            depth = tl.maximum(behind(ring, origin), 0)
            if route.offsets != 0:
                depth = tl.maximum(tl.minimum(age(ring, origin), origin // lanes), 0)
        served = is_valid | truth(route.serves != VALID_STEPS)
        if route.serves == UNMASKED_STEPS:
            served = present & (age(ring, own) >= 0)
        for position in range(route.times):
            time = route.first + position + shift
            follows = truth(route.follows != 0) & ((time > 0) | truth(route.offsets != 0))
            offset = time - tl.where(follows, 1, 0)
            if route.offsets != 0:
                offset = tl.zeros_like(offset) + tl.load(
                    pointer(route.offsets, tl.int64) + position
                )
            nearest = tl.maximum(tl.minimum(offset, sees), -depth)
            entry = 4 * cell_of(ring, origin + nearest * lanes)
            if route.follows != 0:
                next_entry = _next_entry(ring, route, parity, origin + nearest * lanes, inside)
                entry = tl.where(follows, next_entry, entry)
            wanted = served & (truth(route.repeat != 0) | (nearest == offset))
            entry = tl.where(wanted, entry + tl.where(role == 0, FINITE, 0), NOTHING)
            entry = tl.where(untouched | ~inside, UNTOUCHED, entry)
            tl.store(found + route.start * count + i * route.times + position, entry, mask=in_batch)


class Reader:
    """Implements ``jobs.Reader``. One launch finds the entries, and another copies them."""

    def __init__(self, ages: Ages, reading: Reading) -> None:
        device, reward = ages.age.device, reading.reward
        self._ages, self._reading, self._results = ages, reading, Results(reading, device)
        self._offsets = table(reading.offsets, device)
        routes, takes = reading.records(self._offsets.data_ptr())
        self._entries = sum(route.times for route in routes)  # entries to find for each step
        self._tables = CopyTables(takes, [take.times * take.units for take in takes], device)
        self._fixed = (
            table(routes, device),
            len(routes),
            reading.sight,
            int(reading.checks),
            0 if reward is None else reward.data_ptr(),
            0 if reward is None else math.prod(reward.shape[1:]),
            int(reward is not None and reward.dtype is torch.float64),
            table(reading.goal_specs, device) if reading.goal_specs else None,
            len(reading.goal_specs),
        )
        self._find = Launch(find, device, BLOCK=THREADS)
        self._gather = Launch(gather, device, PADDED=reading.sliced)

    def __call__(
        self, head: Head, draw: Draw, ahead: Lookahead, pin: bool, share: Share | None = None
    ) -> list[Tensor]:
        steps, roles, probabilities, _, seed = draw
        width = 1 if roles is None else steps.shape[-1]
        rows = steps.numel() // width
        outputs, order, start = share or Share(self._results.allocate(steps.shape, False))
        count = width * (rows if order is None else order.numel())
        results, goal_numbers, goal_flags, goal_addresses = outputs
        if not count:
            return results
        addresses, notes = self._results.addresses(results)
        part = 0 if order is None else order.data_ptr(), start
        chances = 0, 0, 0, 0.0
        if probabilities is not None:
            chances = (
                probabilities.chances.data_ptr(),
                probabilities.least.data_ptr(),
                probabilities.least.numel(),
                probabilities.beta,
            )
        found = steps.new_empty(max(count * self._entries, 1))
        self._find(
            grid_for(count),
            *ring_of(self._ages, head),
            head.parity,
            head.first_serial(self._ages.lanes),
            steps,
            0 if roles is None else roles.data_ptr(),
            rows,
            width,
            *part,
            *chances,
            count,
            ahead.n,
            ahead.gamma,
            found,
            *notes,
            *self._fixed,
            seed,
            goal_numbers,
            None if goal_flags is None else goal_flags.view(torch.uint8),
            0 if goal_addresses is None else goal_addresses.data_ptr(),
        )
        for blocks, tables, targets in self._tables.launches(count, addresses):
            if blocks:
                self._gather((blocks, 1), *tables, found, count, *targets)
        return results


def reader(ages: Ages, reading: Reading) -> jobs.Reader:
    """Returns a tested ``Reader``, or the plain one if an entry is too large for the kernels."""
    if any(take.column[0].nbytes > MOST_UNITS for take in reading.takes):
        return plain.Reader(ages, reading)
    trust.check(
        trust.reads, Reader, plain.Reader, ages.age.device, reading.sliced, bool(reading.goal_specs)
    )
    return Reader(ages, reading)
