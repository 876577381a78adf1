"""Choosing goals in Numba. ``plain._goals`` explains each step."""

from __future__ import annotations

import math

from torchrl_traj.kernels._goals import KEPT, MOST_TRIES, SCALE_UNIT, WHOLE, Aim
from torchrl_traj.kernels.cpu._intrinsics import helper, inline, random_bits
from torchrl_traj.kernels.cpu._ring import CpuRing, age, ahead, usable_behind


@helper
def to_the_end(ring: CpuRing, step: int) -> int:
    """``ahead`` with no limit. An age beyond the segment also tells where a later one began."""
    known, probe = 0, 64
    while age(ring, step + probe * ring.lanes) >= probe:
        known, probe = probe, 4 * probe
    beyond = max(age(ring, step + probe * ring.lanes), 0)
    most = min(probe - beyond - 1, (ring.size - 1 - step) // ring.lanes)
    return known + ahead(ring, step + known * ring.lanes, most - known)


@inline
def _behind(ring: CpuRing, goal: Aim, step: int, limit: int) -> int:
    if goal.needs_history:
        return usable_behind(ring, step, limit)
    return min(age(ring, step), step // ring.lanes)


@helper
def choose(ring: CpuRing, goal: Aim, key: int, owner: int, later: int, bound: int) -> tuple:
    """A state; how far it lies ahead of its owner; and whether it is of the owner's segment.

    ``later`` steps of that segment follow the owner. A ``bound`` of 0 or more limits the goal.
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
