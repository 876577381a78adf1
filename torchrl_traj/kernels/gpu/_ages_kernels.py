# mypy: allow-untyped-defs
"""The Triton kernel that makes ages from flags of the usual kind. ``plain.links`` is the rule."""

import triton.language as tl
from triton.language import int64 as Int

from torchrl_traj.kernels import _ring
from torchrl_traj.kernels.gpu._language import helper, kernel, pointer, thread_numbers, truth

CUT_AFTER = tl.constexpr(_ring.CUT_AFTER)
CUT_BEFORE = tl.constexpr(_ring.CUT_BEFORE)
START = tl.constexpr(_ring.START)
DONE = tl.constexpr(_ring.DONE)
TERMINATED = tl.constexpr(_ring.TERMINATED)
RESUMES = tl.constexpr(_ring.RESUMES)
MOST_AGE = tl.constexpr(_ring.MOST_AGE)


@helper
def _number(address, index, inside, DTYPE: tl.constexpr):
    """0 from an array that is absent."""
    return tl.load(pointer(address, DTYPE) + index, mask=inside & truth(address != 0), other=0)


@helper
def _is_set(flag, index, inside):
    return _number(flag, index, inside, tl.uint8) != 0


@helper
def _counted(before, linked, real):
    return tl.where(real, tl.where(linked, tl.minimum(before, MOST_AGE - 1) + 1, 0), -1)


@kernel
def make_ages(
    ages, memory, marks, rows: Int, lanes: Int,
    done: Int, terminated: Int, truncated: Int, mask: Int, is_init: Int, traj_ids: Int,
    renumbered: Int, row: Int, steps: Int, follows: Int, kept: Int, first: Int,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Each thread takes a lane. Flags are addresses, or 0.

    ``renumbered`` says of the row before, and then of each new one, if the next id may differ.
    """
    lane = thread_numbers(BLOCK)
    inside = lane < lanes
    cell = (row + rows - 1) % rows * lanes + lane
    earlier = tl.load(marks + cell, mask=inside, other=0).to(tl.int64)
    age = tl.load(ages + cell, mask=inside, other=-1)
    depth = tl.load(memory + cell, mask=inside, other=-1)
    own_id = _number(traj_ids, cell, inside, tl.int64)
    for t in range(steps):
        cell = (row + t) % rows * lanes + lane
        has_before = truth((follows != 0) | (t > 0))
        bits = tl.load(marks + cell, mask=inside, other=0).to(tl.int64) & kept
        bits |= tl.where(t == 0, first, 0)
        real = _is_set(mask, cell, inside) | truth(mask == 0)
        begins = _is_set(is_init, cell, inside)

        stops, ends = _is_set(done, cell, inside), _is_set(terminated, cell, inside)
        if done == 0:
            stops = _is_set(truncated, cell, inside)
        elif terminated == 0:
            ends = stops & ~_is_set(truncated, cell, inside)
        bits |= tl.where(stops | ends, DONE, 0) | tl.where(ends, TERMINATED, 0)

        if is_init != 0:
            bits = tl.where(begins, bits | START, bits & (255 - START))
        elif (kept & START) == 0:
            waiting = (earlier & tl.where(age >= 0, DONE, START)) != 0
            bits |= tl.where(has_before & waiting, START, 0)

        earlier_id, own_id = own_id, _number(traj_ids, cell, inside, tl.int64)
        parted = (earlier_id != own_id) & ~_is_set(renumbered, t * lanes + lane, inside)
        parted = parted | begins | ((earlier & CUT_AFTER) != 0) | ((bits & CUT_BEFORE) != 0)
        resumes = has_before & (age >= 0) & real & ~parted
        linked = resumes & ((earlier & DONE) == 0)
        resumes = linked | (resumes & truth(is_init != 0))
        age, depth = _counted(age, linked, real), _counted(depth, resumes, real)
        earlier = bits | tl.where(resumes, RESUMES, 0)
        tl.store(marks + cell, earlier.to(tl.uint8), mask=inside)
        tl.store(memory + cell, depth, mask=inside)
        tl.store(ages + cell, age, mask=inside)  # last, since the two may be one array
