# mypy: allow-untyped-defs
"""The Triton kernels that draw windows and lay slices out."""

import triton
import triton.language as tl
from triton.language import int64 as Int

from torchrl_traj.kernels import _ring
from torchrl_traj.kernels.gpu._rule import (
    begins_episode,
    kernel,
    linked,
    number,
    onward,
    open_ring,
    opens_chain,
    pointer,
    some,
    state,
    truth,
    usable,
)

LEARNING, BURN_IN, OPENS = map(tl.constexpr, (_ring.LEARNING, _ring.BURN_IN, _ring.OPENS))
BEGINS = tl.constexpr(_ring.BEGINS)
LARGEST = tl.constexpr((1 << 63) - 1)


@triton.jit
def _accepts(ring, t, lane, overhang, needed, cross, on):
    """Whether each window is valid. It needs ``needed`` steps of one chain."""
    overhanging = on & (overhang > 0)
    if some(overhanging):
        on = (on & ~overhanging) | opens_chain(ring, t, lane, cross, overhanging)
    bits = state(ring, t, lane, on)
    on = usable(ring, t, lane, bits, on)
    for _ in range(needed - 1):
        on, t, bits, _crossed = onward(ring, t, lane, bits, cross, on)
    return on


@kernel
def draw(
    table: Int, oldest: Int, held: Int, reach: Int, horizon: Int, length: Int, pad: Int, cross: Int,
    seed: Int, seed_at: Int, windows: Int, count: Int, most_rounds: Int,
    DRAWS: tl.constexpr, TRIES: tl.constexpr,
):  # fmt: skip
    """Each draw proposes TRIES windows a round, and takes the first valid one.

    ``windows`` is ``[2, count]``: each window, and the rounds that it took. A draw that found
    nothing in ``most_rounds`` has one round more.
    """
    ring = open_ring(table, oldest, held, reach, horizon)
    seed = seed.to(tl.int64)
    if seed_at != 0:
        seed = number(seed_at, 0)
    overhangs = tl.where(pad != 0, length, 1).to(tl.int64)
    choices = held * ring[2] * overhangs
    fair = LARGEST // choices * choices  # Larger numbers would favour the first windows.
    i = tl.program_id(0).to(tl.int64) * DRAWS + tl.arange(0, DRAWS)[:, None]
    attempt = tl.arange(0, TRIES)[None, :]
    window, rounds, searching = tl.zeros_like(i), tl.zeros_like(i), i < count
    while some(searching & (rounds < most_rounds)):
        high, low, _a, _b = tl.randint4x(seed, (rounds * count + i) * TRIES + attempt)
        bits = (high.to(tl.uint32).to(tl.int64) >> 1 << 32) | low.to(tl.uint32).to(tl.int64)
        step, overhang = bits % choices // overhangs, bits % choices % overhangs
        on, needed = searching & (bits < fair), tl.where(pad != 0, 1, length)
        on = _accepts(ring, step // ring[2], step % ring[2], overhang, needed, cross, on)
        first = tl.min(tl.where(on, attempt, TRIES), 1, keep_dims=True)
        taken = tl.where(attempt == first, step * length + overhang, 0)
        window += tl.sum(taken, 1, keep_dims=True)
        rounds += searching.to(tl.int64)
        searching = searching & (first == TRIES)
    tl.store(pointer(windows, Int) + i, window, mask=i < count)
    tl.store(pointer(windows, Int) + count + i, rounds + searching.to(tl.int64), mask=i < count)


@kernel
def lay_out(
    table: Int, oldest: Int, held: Int, reach: Int, intact: Int,
    length: Int, burn_in: Int, cross: Int, windows: Int, count: Int, steps: Int, roles: Int,
    BLOCK: tl.constexpr,
):  # fmt: skip
    ring = open_ring(table, oldest, held, reach, 0)
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = i < count
    window = tl.load(pointer(windows, Int) + i, mask=inside, other=0)
    first, lane = window // length // ring[2], window // length % ring[2]
    base = i * (burn_in + length) + burn_in
    step_at, role_at = pointer(steps, Int) + base, pointer(roles, tl.uint8) + base
    own = state(ring, first, lane, inside)

    t, bits, real = first, own, inside
    for slot in range(1, length):
        real, later, bits, crossed = onward(ring, t, lane, bits, cross, real)
        real = real & (slot < length - window % length)
        t = tl.where(real, later, t)
        role = tl.where(real, tl.where(crossed, LEARNING | OPENS | BEGINS, LEARNING), 0)
        tl.store(step_at + slot, t * ring[2] + lane, mask=inside)
        tl.store(role_at + slot, role.to(tl.uint8), mask=inside)

    # A slot's role is stored once it is known whether the slot before it is real.
    t, bits, real = first, own, inside
    for slot in range(burn_in + 1):
        earlier = state(ring, t - 1, lane, real & truth(slot < burn_in))
        goes_on = usable(ring, t - 1, lane, earlier, linked(ring, t - 1, lane, earlier, bits))
        begins = begins_episode(ring, t, lane, bits, intact, real & ~goes_on)
        role = tl.where(goes_on, 0, tl.where(begins, OPENS | BEGINS, OPENS))
        role = role | tl.where(slot == 0, LEARNING, BURN_IN)
        tl.store(step_at - slot, t * ring[2] + lane, mask=inside)
        tl.store(role_at - slot, tl.where(real, role, 0).to(tl.uint8), mask=inside)
        t, bits, real = tl.where(goes_on, t - 1, t), earlier, goes_on
