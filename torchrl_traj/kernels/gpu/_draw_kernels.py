# mypy: allow-untyped-defs
"""The Triton kernels that draw windows and lay slices out."""

import triton.language as tl
from triton.language import int64 as Int

from torchrl_traj.kernels import _ring
from torchrl_traj.kernels.gpu._language import kernel, some, thread_numbers
from torchrl_traj.kernels.gpu._ring import (
    START,
    GpuRing,
    age,
    along_chain,
    chain_ahead,
    marked,
    opens_chain,
    usable,
    usable_behind,
)

LEARNING = tl.constexpr(_ring.LEARNING)
BURN_IN = tl.constexpr(_ring.BURN_IN)
OPENS = tl.constexpr(_ring.OPENS)
BEGINS = tl.constexpr(_ring.BEGINS)
LARGEST = tl.constexpr((1 << 63) - 1)


@kernel
def draw(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, length: Int, seeds, seed: Int, windows, count: Int, most_rounds: Int,
    SLICES: tl.constexpr, PAD: tl.constexpr, DRAWS: tl.constexpr, TRIES: tl.constexpr,
):  # fmt: skip
    """Each draw proposes TRIES windows a round, and takes the first valid one.

    The seed is ``seeds[0] + seed``. ``windows`` is ``[2, count]``: each window, and the rounds that
    it took. A draw that found nothing in ``most_rounds`` has one round more.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    seed = tl.load(seeds) + seed
    choices = size.to(tl.int64)
    if PAD:
        choices *= length
    fair = LARGEST // choices * choices  # Larger numbers would favour the first windows.
    i = thread_numbers(DRAWS)[:, None]
    attempt = tl.arange(0, TRIES)[None, :]
    window, rounds, searching = tl.zeros_like(i), tl.zeros_like(i), i < count
    while some(searching & (rounds < most_rounds)):
        high, low, _a, _b = tl.randint4x(seed, (rounds * count + i) * TRIES + attempt)
        bits = (high.to(tl.uint32).to(tl.int64) >> 1 << 32) | low.to(tl.uint32).to(tl.int64)
        anchor, overhang = bits % choices, 0
        if PAD:
            anchor, overhang = anchor // length, anchor % length
        valid = searching & (bits < fair) & usable(ring, anchor)
        if PAD:
            valid = valid & ((overhang == 0) | opens_chain(ring, anchor))
        elif SLICES:
            valid = valid & (chain_ahead(ring, anchor, length - 1) == length - 1)
        first = tl.min(tl.where(valid, attempt, TRIES), 1, keep_dims=True)
        taken = tl.where(attempt == first, anchor * length + overhang, 0)
        window += tl.sum(taken, 1, keep_dims=True)
        rounds += searching.to(tl.int64)
        searching = searching & (first == TRIES)
    tl.store(windows + i, window, mask=i < count)
    tl.store(windows + count + i, rounds + searching.to(tl.int64), mask=i < count)


@kernel
def lay_out(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, length: Int, burn_in: Int, windows, count: Int, steps, roles,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Each thread takes one slot of a slice."""
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    i = thread_numbers(BLOCK)
    which, slot = i // (burn_in + length), i % (burn_in + length) - burn_in
    window = tl.load(windows + which, mask=which < count, other=0)
    anchor, overhang = window // length, window % length
    first = -tl.maximum(usable_behind(ring, anchor, burn_in), 0)
    last = tl.minimum(chain_ahead(ring, anchor, length - 1), length - 1 - overhang)
    nearest = tl.maximum(tl.minimum(slot, last), first)  # Padding repeats the nearest real step.
    step = tl.where(nearest > 0, along_chain(ring, anchor, nearest), anchor + nearest * lanes)
    opening = tl.where(marked(ring, step, START), OPENS | BEGINS, OPENS)
    role = tl.where((slot == first) | (age(ring, step) == 0), opening, 0)
    role = tl.where(slot == nearest, role | tl.where(slot < 0, BURN_IN, LEARNING), 0)
    tl.store(steps + i, step, mask=which < count)
    tl.store(roles + i, role.to(tl.uint8), mask=which < count)
