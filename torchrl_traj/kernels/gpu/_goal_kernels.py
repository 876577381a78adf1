# mypy: allow-untyped-defs
"""Choosing goals in Triton. ``plain._goals`` explains each step."""

import triton.language as tl

from torchrl_traj.kernels import _goals
from torchrl_traj.kernels._goals import Aim
from torchrl_traj.kernels.gpu._language import fields, helper, some, truth
from torchrl_traj.kernels.gpu._ring import age, ahead, usable_behind

KEPT = tl.constexpr(_goals.KEPT)
WHOLE = tl.constexpr(_goals.WHOLE)
SCALE_UNIT = tl.constexpr(_goals.SCALE_UNIT)
MOST_TRIES = tl.constexpr(_goals.MOST_TRIES)
INCREMENT = tl.constexpr(_goals.INCREMENT)
FIRST_FACTOR = tl.constexpr(_goals.FIRST_FACTOR)
SECOND_FACTOR = tl.constexpr(_goals.SECOND_FACTOR)
AIM_FIELDS = tl.constexpr(len(Aim._fields))


@helper
def _random(seed, counter):
    """63 random bits for each of a vector of seeds."""
    z = seed.to(tl.uint64) + (tl.zeros_like(seed) + counter).to(tl.uint64) * INCREMENT
    z = (z ^ (z >> 30)) * FIRST_FACTOR
    z = (z ^ (z >> 27)) * SECOND_FACTOR
    return ((z ^ (z >> 31)) >> 1).to(tl.int64)


@helper
def _behind(ring, goal, step):
    result = tl.minimum(age(ring, step), step // ring.lanes)
    if goal.needs_history != 0:
        result = usable_behind(ring, step, ring.rows)
    return result


@helper
def _any_step(ring, goal, key, owner, wanted):
    found, attempt = owner, tl.zeros((), tl.int64)
    wanted = wanted & (_behind(ring, goal, owner) >= 0)
    while some(wanted) & (attempt < MOST_TRIES):
        step = _random(key, 2 + attempt) % ring.size
        fits = _behind(ring, goal, step) >= 0
        found, wanted = tl.where(wanted & fits, step, found), wanted & ~fits
        attempt += 1
    return found


@helper
def aim(ring, aims, aim_count, seed, results, row, own, newest, present):
    """Writes each goal's state and offset in ``numbers``, and its two ``flags``.

    ``newest`` is the last step of the slice ``row``.
    """
    numbers, flags, count, i, inside = results
    lanes = ring.lanes
    later, real = ahead(ring, own, ring.rows), present & (age(ring, own) >= 0)
    lag = tl.maximum(tl.minimum(later, (newest - own) // lanes), 0)
    owner = own + lag * lanes
    stream = _random(tl.load(seed) + tl.zeros_like(own), row * ring.size + owner)
    for number in range(aim_count):
        goal = Aim(*fields(aims, number, AIM_FIELDS))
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
