# mypy: allow-untyped-defs
"""The Triton kernel that finds the entries of a read, and writes its notes."""

import triton.language as tl
from triton.language import int64 as Int

from torchrl_traj.kernels import _jobs, _ring
from torchrl_traj.kernels._jobs import RouteRecord
from torchrl_traj.kernels.gpu._goal_kernels import KEPT, aim
from torchrl_traj.kernels.gpu._language import (
    fields,
    helper,
    kernel,
    pointer,
    thread_numbers,
    truth,
)
from torchrl_traj.kernels.gpu._ring import GpuRing, age, ahead, behind, cell_of, is_held, usable

LEARNING = tl.constexpr(_ring.LEARNING)
BURN_IN = tl.constexpr(_ring.BURN_IN)
OPENS = tl.constexpr(_ring.OPENS)
BEGINS = tl.constexpr(_ring.BEGINS)
ASIDE = tl.constexpr(_jobs.ASIDE)
FINITE = tl.constexpr(_jobs.FINITE)
NOTHING = tl.constexpr(_jobs.NOTHING)
UNTOUCHED = tl.constexpr(_jobs.UNTOUCHED)
KEPT_GOALS = tl.constexpr(_jobs.KEPT_GOALS)
VALID_STEPS = tl.constexpr(_jobs.VALID_STEPS)
UNMASKED_STEPS = tl.constexpr(_jobs.UNMASKED_STEPS)
ROUTE_FIELDS = tl.constexpr(len(RouteRecord._fields))


@helper
def _note(address, index, value, inside, DTYPE: tl.constexpr):
    tl.store(pointer(address, DTYPE) + index, value.to(DTYPE), mask=inside & truth(address != 0))


@helper
def _note_place(ring, address, i, step, inside):
    if address != 0:
        cell = cell_of(ring, step)
        _note(address, 2 * i, cell // ring.lanes, inside, tl.int64)
        _note(address, 2 * i + 1, cell % ring.lanes, inside, tl.int64)


@helper
def _sum(ring, reward, width, gamma, own, taken, total, i, inside, DTYPE: tl.constexpr):
    """Notes the discounted sum of ``taken`` rewards from each step on."""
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
    """What is found for the next entry of each step."""
    entry = 4 * cell_of(ring, step) + ASIDE
    if route.slots != 0:
        slot = tl.load(pointer(route.slots, tl.int64) + cell_of(ring, step), mask=inside, other=0)
        kept = 4 * (2 * ring.lanes + (slot - 1) % route.capacity) + ASIDE
        entry = tl.where(slot != 0, kept, 4 * cell_of(ring, step + ring.lanes))
        lane = step - (ring.size - ring.lanes)  # if it is in the newest row
        entry = tl.where(lane >= 0, 4 * (parity * ring.lanes + lane) + ASIDE, entry)
    return entry


@helper
def _weights(chances, row, least, least_count, beta, inside, BLOCK: tl.constexpr):
    """``Odds.weights``. The ratio of two chances could overflow, so it takes logarithms."""
    lowest = tl.full((BLOCK,), float("inf"), tl.float64)
    for begin in range(0, least_count, BLOCK):
        at = tl.minimum(begin + tl.arange(0, BLOCK), least_count - 1)
        lowest = tl.minimum(lowest, tl.load(pointer(least, tl.float64) + at))
    chance = tl.load(pointer(chances, tl.float64) + row, mask=inside, other=1)
    return tl.exp(tl.full((), beta, tl.float64) * (tl.log(tl.min(lowest)) - tl.log(chance)))


@kernel
def find(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, parity: Int, first_serial: Int, steps, roles: Int, drawn_rows: Int,
    slice_width: Int, order: Int, start: Int, chances: Int, least: Int, least_count: Int,
    beta: tl.float64, count: Int, n: Int, gamma: tl.float64, found, place: Int, end_place: Int,
    taken: Int, serial: Int, valid: Int, burn_in: Int, opens: Int, begins: Int, total: Int,
    weight: Int, routes, route_count: Int, sight: Int, checks: Int, reward: Int, width: Int,
    wide: Int, aims, aim_count: Int, seed, goal_numbers, goal_flags, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each thread takes a step of the batch.

    ``roles``, ``order``, ``chances``, ``least``, ``reward`` and the ``Notes`` are addresses, or 0.
    Without goals, ``aims`` is None, and the kernel is compiled without their code.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    i = thread_numbers(BLOCK)
    in_batch, row, drawn = i < count, i // slice_width, i
    if order != 0:  # Other draws fill some rows of this batch.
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

    if aims is not None:
        newest = tl.load(steps + (row + 1) * slice_width - 1, mask=inside, other=0)
        newest = tl.where(truth(slice_width > 1), newest, own)
        results = goal_numbers, goal_flags, count, i, inside
        aim(ring, aims, aim_count, seed, results, row, own, newest, present)
    for index in range(route_count):
        route = RouteRecord(*fields(routes, index, ROUTE_FIELDS))
        origin, sees = tl.where(truth(route.at_end != 0), end, own), seen
        shift, untouched = tl.zeros_like(own), own < 0
        if aims is not None:  # noqa: SIM102 (Triton leaves code out only for a bare constant.)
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
        served = is_valid | truth(route.serves != VALID_STEPS)
        if route.serves == UNMASKED_STEPS:
            served = present & (age(ring, own) >= 0)
        for slot in range(route.times):
            time = route.first + slot + shift
            follows = truth(route.follows != 0) & (time > 0)
            offset = time - tl.where(follows, 1, 0)
            nearest = tl.maximum(tl.minimum(offset, sees), -depth)
            entry = 4 * cell_of(ring, origin + nearest * lanes)
            if route.follows != 0:
                next_entry = _next_entry(ring, route, parity, origin + nearest * lanes, inside)
                entry = tl.where(follows, next_entry, entry)
            wanted = served & (truth(route.repeat != 0) | (nearest == offset))
            entry = tl.where(wanted, entry + tl.where(role == 0, FINITE, 0), NOTHING)
            entry = tl.where(untouched | ~inside, UNTOUCHED, entry)
            tl.store(found + route.start * count + i * route.times + slot, entry, mask=in_batch)
