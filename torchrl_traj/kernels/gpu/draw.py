# mypy: allow-untyped-defs
"""Triton kernels that draw random steps or slices, and list the steps of each slice.

A *candidate* is a slice that may be drawn; a single step is one of length 1. It is encoded as
``anchor * length + overhang``. The *anchor* is its first real step, and the *overhang* is how many
positions it loses because it begins before its chain does. A *chain* is a run of steps along which
a slice may pass: one segment, or several if slices may cross episodes. A *slot* is a position in a
slice.
"""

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

LEARNING = tl.constexpr(operands.LEARNING)
BURN_IN = tl.constexpr(operands.BURN_IN)
OPENS = tl.constexpr(operands.OPENS)
BEGINS = tl.constexpr(operands.BEGINS)
LARGEST = tl.constexpr((1 << 63) - 1)


@helper
def _joined(high, low):
    """Returns 63 random bits, made from two random numbers of 32 bits."""
    return (high.to(tl.uint32).to(tl.int64) >> 1 << 32) | low.to(tl.uint32).to(tl.int64)


@kernel
def draw(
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
    length: Int,
    seeds,
    seed: Int,
    candidates,
    count: Int,
    most_rounds: Int,
    SLICES: tl.constexpr,
    PAD: tl.constexpr,
    BY_SEGMENT: tl.constexpr,
    DRAWS: tl.constexpr,
    TRIES: tl.constexpr,
):
    """Draws ``count`` valid candidates by rejection sampling.

    In each round, a draw proposes ``TRIES`` candidates and takes the first valid one. With
    ``BY_SEGMENT``, it proposes steps until one is the first of a segment, and then picks a
    candidate in that segment. The random seed is ``seeds[0] + seed``.

    The result ``candidates`` is ``[2, count]``: each candidate, and the number of rounds that it
    took. A draw that found nothing reports ``most_rounds + 1`` rounds.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    seed = tl.load(seeds) + seed
    choices = size.to(tl.int64)
    if PAD and not BY_SEGMENT:
        choices *= length
    fair = LARGEST // choices * choices  # Larger numbers would favour the first candidates.
    i = thread_numbers(DRAWS)[:, None]
    attempt = tl.arange(0, TRIES)[None, :]
    candidate, rounds, searching = tl.zeros_like(i), tl.zeros_like(i), i < count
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
        candidate += tl.sum(taken, 1, keep_dims=True)
        rounds += searching.to(tl.int64)
        searching = searching & (first == TRIES)
    if BY_SEGMENT:
        _c, _d, upper, lower = tl.randint4x(seed, i)  # The proposals did not use the last two.
        opening = candidate // length
        steps = ahead(ring, opening, rows) + 1
        places = steps + length - 1 if PAD else tl.maximum(steps - length + 1, 1)
        place = _joined(upper, lower) % places
        candidate += tl.where(place < steps, place * lanes * length, place - steps + 1)
    tl.store(candidates + i, candidate, mask=i < count)
    tl.store(candidates + count + i, rounds + searching.to(tl.int64), mask=i < count)


@kernel
def lay_out(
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
    length: Int,
    burn_in: Int,
    candidates,
    count: Int,
    steps,
    roles,
    BLOCK: tl.constexpr,
):
    """Writes the step and the role of every slot of these candidates, with one thread per slot.

    A slot's *role* is a set of bits. They say whether it is a learning step or burn-in, and whether
    it starts a slice, a segment or an episode. Padding has the role 0.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    i = thread_numbers(BLOCK)
    which, slot = i // (burn_in + length), i % (burn_in + length) - burn_in
    candidate = tl.load(candidates + which, mask=which < count, other=0)
    anchor, overhang = candidate // length, candidate % length
    first = -tl.maximum(usable_behind(ring, anchor, burn_in), 0)
    last = tl.minimum(chain_ahead(ring, anchor, length - 1), length - 1 - overhang)
    nearest = tl.maximum(tl.minimum(slot, last), first)  # Padding repeats the nearest real step.
    step = tl.where(nearest > 0, along_chain(ring, anchor, nearest), anchor + nearest * lanes)
    opening = tl.where(marked(ring, step, START), OPENS | BEGINS, OPENS)
    role = tl.where((slot == first) | (age(ring, step) == 0), opening, 0)
    role = tl.where(slot == nearest, role | tl.where(slot < 0, BURN_IN, LEARNING), 0)
    tl.store(steps + i, step, mask=which < count)
    tl.store(roles + i, role.to(tl.uint8), mask=which < count)


_LARGEST = (1 << 63) - 1
_ROUNDS = 256  # A draw that needs more rounds of proposals is better served by a scan.
_RENEW_EVERY = 64  # The witness is renewed once in this many draws.
_TRIAL_DRAWS = 8  # The newest of this many random candidates is very likely in a recent row.
# The number of proposals per round. A proposed slice is less often valid than a proposed step, and
# least often with padding or when drawing by segment.
_TRIES_FOR_A_STEP, _TRIES_FOR_A_SLICE, _MOST_TRIES = 4, 32, THREADS


class _Witness(NamedTuple):
    """The row of a candidate that is known to have been valid."""

    subject: Hashable  # the value of ``_subject`` for which it was valid, or None
    serial: int  # the serial number of its row, which counts all rows ever written


class _Renewal(NamedTuple):
    """A draw's result that is being copied to the host, where it will give a new witness."""

    subject: Hashable  # the value of ``_subject`` at the time of the draw
    serial: int  # the serial number of the oldest row at that time
    found: AsyncHostCopy


class Drawer:
    """Implements ``jobs.Drawer``, and avoids waiting for the GPU.

    Only the GPU knows whether a draw found a valid candidate, and asking it makes the host wait. So
    the host remembers a *witness*: the row of a candidate that was valid. While that row is held
    and no flag is edited, a valid candidate exists, and draws run unchecked until they succeed.
    Newer witnesses are taken from later draws, whenever their results have reached the host.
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
        """Returns True if a valid candidate is known to exist.

        It runs a small draw if there is no witness, or if the witness will soon be overwritten.
        That keeps the witness recent for samplers that make no other draws with this object.
        """
        if not self._has_witness(head) or self._needs_renewal(head):
            return self._draw(head, _TRIAL_DRAWS, self._zero, self._draws) is not None
        return True

    def _has_witness(self, head: Head) -> bool:
        """Takes a newer witness if one has arrived, and returns whether the witness is valid."""
        if self._renewal is not None and self._renewal.found.ready():
            self._take_witness()
        subject, serial = self._witness
        return subject == _subject(head) and serial - head.reach >= head.serial

    def _needs_renewal(self, head: Head) -> bool:
        """Returns whether to look for a newer witness.

        That is due if the witness is in the oldest quarter of the rows, no renewal is under way,
        and rows have been overwritten since the last one began.
        """
        is_old = self._witness.serial < head.serial + head.length // 4
        return is_old and self._renewal is None and head.serial != self._sought_at

    def _draw(self, head: Head, count: int, seeds: Tensor, seed: int) -> Tensor | None:
        """Launches the kernel. Without a witness it waits, and returns None if a draw failed."""
        certain, ring = self._has_witness(head), ring_of(self._ages, head)
        # With a witness, the kernel gets so many rounds that a draw fails with a probability of at
        # most e^-64, even if only one candidate is valid.
        rounds = _ROUNDS + 16 * ring.size * self._length * certain
        found = self._zero.new_empty(2, count)
        grid = grid_for(count, self._per_block)
        self._launch(grid, *ring, self._length, seeds, seed, found, count, rounds)
        self._draws += 1
        is_due = self._renewal is None and not self._draws % _RENEW_EVERY
        if not certain or is_due or self._needs_renewal(head):
            self._renewal = _Renewal(_subject(head), head.serial, AsyncHostCopy(found))
            self._sought_at = head.serial
        candidates, _ = found
        return candidates if certain or self._take_witness() else None

    def _take_witness(self) -> bool:
        """Waits for the pending renewal, and makes its newest candidate the witness.

        Returns whether all of its draws succeeded within ``_ROUNDS``. If not, there is no witness.
        """
        renewal, self._renewal = self._renewal, None
        assert renewal is not None
        candidate, rounds = renewal.found.get().numpy().max(1).tolist()
        serial = renewal.serial + candidate // (self._length * self._ages.lanes)
        self._witness = _Witness(renewal.subject if rounds <= _ROUNDS else None, serial)
        return rounds <= _ROUNDS


def _subject(head: Head) -> Hashable:
    """Returns what a candidate's validity depends on, apart from which rows are held."""
    return head.edits, head.reach, head.horizon


class Slicer:
    """Implements ``jobs.Slicer``, which turns candidates into steps and roles."""

    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        self._ages, self._slicing = ages, slicing
        self._launch = Launch(lay_out, ages.age.device, BLOCK=THREADS)

    def __call__(self, head: Head, candidates: Tensor) -> tuple[Tensor, Tensor]:
        length, burn_in, count = self._slicing.length, self._slicing.burn_in, candidates.numel()
        steps = candidates.new_empty(count, burn_in + length)
        roles = torch.empty_like(steps, dtype=torch.uint8)
        ring, grid = ring_of(self._ages, head), grid_for(steps.numel())
        self._launch(grid, *ring, length, burn_in, candidates, count, steps, roles)
        return steps, roles


def drawer(ages: Ages, slicing: Slicing) -> Drawer:
    """Returns a ``Drawer``, after testing its kernel on this device."""
    trust.check(trust.draws, Drawer, None, ages.age.device, trust.trial_slicing(slicing))
    return Drawer(ages, slicing)


def slicer(ages: Ages, slicing: Slicing) -> Slicer:
    """Returns a ``Slicer``, after testing its kernel on this device."""
    trust.check(trust.slices, Slicer, plain.slicer, ages.age.device, trust.trial_slicing(slicing))
    return Slicer(ages, slicing)
