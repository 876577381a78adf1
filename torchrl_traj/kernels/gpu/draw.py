# mypy: allow-untyped-defs
"""Drawing windows and laying slices out on a GPU."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language import int64 as Int

from torchrl_traj.kernels import operands, plain
from torchrl_traj.kernels.backends import AsyncHostCopy
from torchrl_traj.kernels.gpu import trust
from torchrl_traj.kernels.gpu.held import (
    START,
    GpuRing,
    age,
    ahead,
    along_chain,
    chain_ahead,
    marked,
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
    some,
    thread_numbers,
)
from torchrl_traj.kernels.operands import Ages, Head, Slicing, integers

# The Triton kernels that draw windows and lay slices out.

LEARNING = tl.constexpr(operands.LEARNING)
BURN_IN = tl.constexpr(operands.BURN_IN)
OPENS = tl.constexpr(operands.OPENS)
BEGINS = tl.constexpr(operands.BEGINS)
LARGEST = tl.constexpr((1 << 63) - 1)


@helper
def _joined(high, low):
    """63 random bits, from two numbers of 32."""
    return (high.to(tl.uint32).to(tl.int64) >> 1 << 32) | low.to(tl.uint32).to(tl.int64)


@kernel
def draw(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, length: Int, seeds, seed: Int, windows, count: Int, most_rounds: Int,
    SLICES: tl.constexpr, PAD: tl.constexpr, BY_SEGMENT: tl.constexpr, DRAWS: tl.constexpr,
    TRIES: tl.constexpr,
):  # fmt: skip
    """Each draw proposes TRIES windows a round, and takes the first valid one.

    The seed is ``seeds[0] + seed``. ``windows`` is ``[2, count]``: each window, and the rounds that
    it took. A draw that found nothing in ``most_rounds`` has one round more. BY_SEGMENT, it
    proposes a segment's first step, and then takes a window in that segment.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    seed = tl.load(seeds) + seed
    choices = size.to(tl.int64)
    if PAD and not BY_SEGMENT:
        choices *= length
    fair = LARGEST // choices * choices  # Larger numbers would favour the first windows.
    i = thread_numbers(DRAWS)[:, None]
    attempt = tl.arange(0, TRIES)[None, :]
    window, rounds, searching = tl.zeros_like(i), tl.zeros_like(i), i < count
    while some(searching & (rounds < most_rounds)):
        high, low, _a, _b = tl.randint4x(seed, (rounds * count + i) * TRIES + attempt)
        bits = _joined(high, low)
        anchor, overhang = bits % choices, 0
        if PAD and not BY_SEGMENT:
            anchor, overhang = anchor // length, anchor % length
        valid = searching & (bits < fair) & usable(ring, anchor)
        if BY_SEGMENT:
            valid = valid & opens_chain(ring, anchor)
        if PAD:
            valid = valid & ((overhang == 0) | opens_chain(ring, anchor))
        elif SLICES:
            valid = valid & (chain_ahead(ring, anchor, length - 1) == length - 1)
        first = tl.min(tl.where(valid, attempt, TRIES), 1, keep_dims=True)
        taken = tl.where(attempt == first, anchor * length + overhang, 0)
        window += tl.sum(taken, 1, keep_dims=True)
        rounds += searching.to(tl.int64)
        searching = searching & (first == TRIES)
    if BY_SEGMENT:
        _c, _d, upper, lower = tl.randint4x(seed, i)  # The proposals left these two unused.
        opening = window // length
        steps = ahead(ring, opening, rows) + 1
        places = steps + length - 1 if PAD else tl.maximum(steps - length + 1, 1)
        place = _joined(upper, lower) % places
        window += tl.where(place < steps, place * lanes * length, place - steps + 1)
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


# Drawing windows and laying slices out on CUDA, without waiting for the GPU.

_LARGEST = (1 << 63) - 1
_ROUNDS = 256  # A draw that needs more rounds of proposals is better served by a scan.
_RENEW_EVERY = 64  # draws
_TRIAL_DRAWS = 8  # The newest of so many windows is most likely a young witness.
# Proposals a round. Fewer slices are valid than steps, and fewest with padding or by segment.
_TRIES_FOR_A_STEP, _TRIES_FOR_A_SLICE, _MOST_TRIES = 4, 32, THREADS


class _Witness(NamedTuple):
    """A window that was valid."""

    subject: Hashable  # what that depends on, beside the rows held
    serial: int  # of its row


class _Renewal(NamedTuple):
    """A draw on its way to the host."""

    subject: Hashable
    serial: int  # of the oldest row at the time
    found: AsyncHostCopy


class Drawer:
    """Only the GPU knows whether a draw has found anything, and asking it means a wait.

    So the host remembers a *witness*: the row of a window that was valid. While that row is held
    and no flag is edited, every draw must succeed, and is left to do so. Newer witnesses are taken
    from later draws, whenever those have finished.
    """

    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        self._ages, self._length, self._device = ages, slicing.length, ages.age.device
        slices = slicing.length > 1
        pad = slices and slicing.pad
        tries = _TRIES_FOR_A_SLICE if slices else _TRIES_FOR_A_STEP
        tries = _MOST_TRIES if pad or slicing.by_segment else tries
        self._per_block = THREADS // tries
        kinds = {"SLICES": slices, "PAD": pad, "BY_SEGMENT": slicing.by_segment}
        self._launch = Launch(
            draw, self._device, aligned=False, DRAWS=self._per_block, TRIES=tries, **kinds
        )
        self._zero = torch.zeros(1, dtype=torch.int64, device=self._device)
        self._witness = _Witness(None, 0)
        self._renewal: _Renewal | None = None
        self._draws = 0
        self._sought_at = 0  # the serial of the oldest row when a witness was last sought

    def __call__(self, head: Head, count: int, rng: torch.Generator | None) -> Tensor | None:
        if rng is None or rng.device.type == self._device.type:
            return self._draw(head, count, integers(_LARGEST, 1, rng, self._device), 0)
        seed = int(integers(_LARGEST, 1, rng, torch.device("cpu")))
        return self._draw(head, count, self._zero, seed)

    def is_sure(self, head: Head) -> bool:
        """It keeps the witness young for samplers that make no other draw here."""
        if not self._has_witness(head) or self._needs_renewal(head):
            return self._draw(head, _TRIAL_DRAWS, self._zero, self._draws) is not None
        return True

    def _has_witness(self, head: Head) -> bool:
        if self._renewal is not None and self._renewal.found.ready():
            self._take_witness()
        subject, serial = self._witness
        return subject == _subject(head) and serial - head.reach >= head.serial

    def _needs_renewal(self, head: Head) -> bool:
        """Whether the witness has grown old, and the rows have moved since one was last sought."""
        is_old = self._witness.serial < head.serial + head.length // 4
        return is_old and self._renewal is None and head.serial != self._sought_at

    def _draw(self, head: Head, count: int, seeds: Tensor, seed: int) -> Tensor | None:
        certain, ring = self._has_witness(head), ring_of(self._ages, head)
        # With one valid window among all, a draw fails these rounds with a chance of e^-64.
        rounds = _ROUNDS + 16 * ring.size * self._length * certain
        found = self._zero.new_empty(2, count)
        grid = grid_for(count, self._per_block)
        self._launch(grid, *ring, self._length, seeds, seed, found, count, rounds)
        self._draws += 1
        is_due = self._renewal is None and not self._draws % _RENEW_EVERY
        if not certain or is_due or self._needs_renewal(head):
            self._renewal = _Renewal(_subject(head), head.serial, AsyncHostCopy(found))
            self._sought_at = head.serial
        windows, _ = found
        return windows if certain or self._take_witness() else None

    def _take_witness(self) -> bool:
        renewal, self._renewal = self._renewal, None
        assert renewal is not None
        window, rounds = renewal.found.get().numpy().max(1).tolist()
        serial = renewal.serial + window // (self._length * self._ages.lanes)
        self._witness = _Witness(renewal.subject if rounds <= _ROUNDS else None, serial)
        return rounds <= _ROUNDS


def _subject(head: Head) -> Hashable:
    return head.edits, head.reach, head.horizon


class Slicer:
    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        self._ages, self._slicing = ages, slicing
        self._launch = Launch(lay_out, ages.age.device, BLOCK=THREADS)

    def __call__(self, head: Head, windows: Tensor) -> tuple[Tensor, Tensor]:
        length, burn_in, count = self._slicing.length, self._slicing.burn_in, windows.numel()
        steps = windows.new_empty(count, burn_in + length)
        roles = torch.empty_like(steps, dtype=torch.uint8)
        ring, grid = ring_of(self._ages, head), grid_for(steps.numel())
        self._launch(grid, *ring, length, burn_in, windows, count, steps, roles)
        return steps, roles


def drawer(ages: Ages, slicing: Slicing) -> Drawer:
    trust.check(trust.draws, Drawer, None, ages.age.device, trust.like(slicing))
    return Drawer(ages, slicing)


def slicer(ages: Ages, slicing: Slicing) -> Slicer:
    trust.check(trust.slices, Slicer, plain.slicer, ages.age.device, trust.like(slicing))
    return Slicer(ages, slicing)
