# mypy: allow-untyped-defs
"""Triton kernels that compute the ages of steps, and compare observations where two writes meet.

A step's *age* is the number of links behind it in its segment, or -1 on padding. Its *marks* are
bits for cuts, episode starts and episode ends. A *cell* is ``row * lanes + lane``.
``kernels/plain/links.py`` defines when two steps are linked, and the kernel here repeats that rule
for flags of one bool per step. The host launches these kernels without waiting for the GPU.
"""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor
from triton.language import int64 as Int

from torchrl_traj.kernels import jobs, operands, plain
from torchrl_traj.kernels.gpu import trust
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
from torchrl_traj.kernels.jobs import PairRecord, SimpleFlags
from torchrl_traj.kernels.operands import Ages, ObservationPair, Rule, Seam

CUT_AFTER = tl.constexpr(operands.CUT_AFTER)
CUT_BEFORE = tl.constexpr(operands.CUT_BEFORE)
START = tl.constexpr(operands.START)
DONE = tl.constexpr(operands.DONE)
TERMINATED = tl.constexpr(operands.TERMINATED)
RESUMES = tl.constexpr(operands.RESUMES)
MOST_AGE = tl.constexpr(operands.MOST_AGE)
PAIR_FIELDS = tl.constexpr(len(PairRecord._fields))


@helper
def _number(address, index, inside, DTYPE: tl.constexpr):
    """Loads ``index`` from the array at ``address``. An absent array (address 0) gives 0."""
    return tl.load(pointer(address, DTYPE) + index, mask=inside & truth(address != 0), other=0)


@helper
def _is_set(flag, index, inside):
    return _number(flag, index, inside, tl.uint8) != 0


@helper
def _counted(before, linked, real):
    """Returns the next age: ``before + 1`` if linked, 0 if not linked, and -1 on padding."""
    return tl.where(real, tl.where(linked, tl.minimum(before, MOST_AGE - 1) + 1, 0), -1)


@kernel
def make_ages(
    ages,
    memory,
    marks,
    rows: Int,
    lanes: Int,
    done: Int,
    terminated: Int,
    truncated: Int,
    mask: Int,
    is_init: Int,
    traj_ids: Int,
    renumbered: Int,
    row: Int,
    steps: Int,
    follows: Int,
    kept: Int,
    first: Int,
    jumps: Int,
    tally: Int,
    BLOCK: tl.constexpr,
):
    """Computes the ages and marks of ``steps`` rows from ``row`` on, with one thread per lane.

    Each flag is given as an address, which is 0 if the data lacks that flag. ``renumbered`` is the
    address of one bool per lane for the row before, and then for each new row. It is True where the
    episode goes on even if the next step has another trajectory id. ``jobs.AgeUpdater`` explains
    ``follows``, ``kept`` and ``first``, and ``operands.Seam`` explains ``jumps`` and ``tally``.
    """
    lane = thread_numbers(BLOCK)
    inside = lane < lanes
    cell = (row + rows - 1) % rows * lanes + lane
    earlier = tl.load(marks + cell, mask=inside, other=0).to(tl.int64)
    age = tl.load(ages + cell, mask=inside, other=-1)
    depth = tl.load(memory + cell, mask=inside, other=-1)
    own_id = _number(traj_ids, cell, inside, tl.int64)
    cuts, id_changes = tl.zeros_like(lane), tl.zeros_like(lane)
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
        parted = begins | ((earlier & CUT_AFTER) != 0) | ((bits & CUT_BEFORE) != 0)
        unfinished = (earlier & DONE) == 0
        resumes = has_before & (age >= 0) & real & ~parted & (unfinished | truth(is_init != 0))
        new_id = (earlier_id != own_id) & ~_is_set(renumbered, t * lanes + lane, inside)
        cut = resumes & ~new_id & _is_set(jumps, lane, inside & truth(t == 0))
        id_changes += (resumes & new_id & unfinished).to(tl.int64)
        cuts += cut.to(tl.int64)
        bits |= tl.where(cut, CUT_BEFORE, 0)
        resumes = resumes & ~new_id & ~cut
        linked = resumes & unfinished
        age, depth = _counted(age, linked, real), _counted(depth, resumes, real)
        earlier = bits | tl.where(resumes, RESUMES, 0)
        tl.store(marks + cell, earlier.to(tl.uint8), mask=inside)
        tl.store(memory + cell, depth, mask=inside)
        # The age is stored last, because ``ages`` and ``memory`` may be the same array.
        tl.store(ages + cell, age, mask=inside)
    if tally != 0:
        tl.atomic_add(pointer(tally, tl.int64), tl.sum(cuts), sem="relaxed")
        if (done | terminated | truncated) != 0:
            tl.atomic_add(pointer(tally, tl.int64) + 1, tl.sum(id_changes), sem="relaxed")


@helper
def _unlike(pair, following, own, before, WORD: tl.constexpr, BLOCK: tl.constexpr):
    """Returns whether the observations at two addresses differ, as ``plain.unlike`` does.

    Numbers are compared by their bits. ``WORD`` is the unsigned integer type of a number's size.
    """
    magnitude = ~(tl.full((), 1, tl.int64) << (WORD.primitive_bitwidth - 1))
    differs, is_given = tl.zeros((BLOCK,), tl.int1), tl.zeros((BLOCK,), tl.int1)
    is_float = truth(pair.infinity != 0)
    for begin in range(0, pair.numbers, BLOCK):
        at = begin + tl.arange(0, BLOCK)
        inside = at < pair.numbers
        a = tl.load(pointer(following, WORD) + at, mask=inside, other=0).to(tl.int64)
        b = tl.load(pointer(own, WORD) + at, mask=inside, other=0).to(tl.int64)
        a_is_nan = is_float & ((a & magnitude) > pair.infinity)
        both_zero = is_float & (((a | b) & magnitude) == 0)
        unequal = (a != b) & ~both_zero & ~(a_is_nan & ((b & magnitude) > pair.infinity))
        if pair.ended != 0:
            flag = before * pair.agents + at // (pair.numbers // pair.agents)
            unequal &= ~(_is_set(pair.ended, flag, inside) | _is_set(pair.also_ended, flag, inside))
        differs, is_given = differs | unequal, is_given | (inside & ~a_is_nan)
    return some(differs) & some(is_given)


@kernel
def compare(
    observation_pairs, count: Int, rows: Int, lanes: Int, row: Int, jumps, BLOCK: tl.constexpr
):
    """Writes to ``jumps`` which lanes of ``row`` do not continue the row before.

    Each block compares one lane's observations with the next observations of the row before.
    """
    lane = tl.program_id(0).to(tl.int64)
    before, found = (row + rows - 1) % rows * lanes + lane, tl.zeros((), tl.int1)
    for index in range(count):
        pair = PairRecord(*fields(observation_pairs, index, PAIR_FIELDS))
        size, place = pair.numbers * pair.element, before
        if pair.entry_ids != 0:
            entry_id = tl.load(pointer(pair.entry_ids, tl.int64) + before)
            place = tl.where(entry_id != 0, 2 * lanes + (entry_id - 1) % pair.capacity, -1)
        following, own = pair.following + place * size, pair.own + (row * lanes + lane) * size
        # If the pool has no entry, the next observation equals the following step's observation.
        if place >= 0:
            if pair.element == 8:
                found |= _unlike(pair, following, own, before, tl.uint64, BLOCK)
            elif pair.element == 4:
                found |= _unlike(pair, following, own, before, tl.uint32, BLOCK)
            elif pair.element == 2:
                found |= _unlike(pair, following, own, before, tl.uint16, BLOCK)
            else:
                found |= _unlike(pair, following, own, before, tl.uint8, BLOCK)
    tl.store(jumps + lane, found.to(tl.uint8))


_NUMBERS_AT_ONCE = 512
# One thread loops over a lane's rows, so longer writes go to PyTorch, which takes all rows at once.
_MOST_ROWS = 256


class AgeUpdater:
    """Implements ``jobs.AgeUpdater``.

    It uses plain PyTorch for long writes, and for flags that are not one bool per step.
    """

    def __init__(self, rule: Rule, ages: Ages) -> None:
        self._rule, self._ages, self._flags = rule, ages, SimpleFlags.of(rule)
        self._launch = Launch(make_ages, ages.age.device, BLOCK=THREADS)

    def __call__(
        self, row: int, steps: int, follows: bool, kept: int, first: int, seam: Seam | None = None
    ) -> None:
        rule, ages = self._rule, self._ages
        if self._flags is None or steps > _MOST_ROWS:
            return plain.make_ages(rule, ages, row, steps, follows, kept, first, seam)
        renumbered = None
        if rule.ends:
            renumbered = plain.renumbered(rule, plain.cells_in_rows(ages, row - 1, steps + 1))
        self._launch(
            grid_for(ages.lanes),
            ages.age,
            ages.memory,
            ages.marks,
            ages.rows,
            ages.lanes,
            *self._flags,
            0 if renumbered is None else renumbered.data_ptr(),
            row,
            steps,
            int(follows),
            kept,
            first,
            0 if seam is None or seam.jumps is None else seam.jumps.data_ptr(),
            0 if seam is None else seam.tally.data_ptr(),
        )


def age_updater(rule: Rule, ages: Ages) -> jobs.AgeUpdater:
    """Returns an ``AgeUpdater``, after testing the kernel if this rule can use it."""
    if SimpleFlags.of(rule) is not None:
        trust.check(trust.ages, AgeUpdater, plain.age_updater, ages.age.device)
    return AgeUpdater(rule, ages)


class Comparer:
    """Implements ``jobs.Comparer``. Each call overwrites the result of the call before."""

    def __init__(self, observation_pairs: Sequence[ObservationPair], ages: Ages) -> None:
        device = ages.age.device
        records = table(filter(None, map(PairRecord.of, observation_pairs)), device)
        # This keeps the tensors alive, since the kernel has only their addresses.
        self._observation_pairs = observation_pairs
        self._fixed = records, len(observation_pairs), ages.rows, ages.lanes
        self._grid = ages.lanes, 1
        self._jumps = ages.marks.new_empty(ages.lanes)
        self._launch = Launch(compare, device, BLOCK=_NUMBERS_AT_ONCE)

    def __call__(self, row: int) -> Tensor:
        self._launch(self._grid, *self._fixed, row, self._jumps)
        return self._jumps.view(torch.bool)


def comparer(observation_pairs: Sequence[ObservationPair], ages: Ages) -> jobs.Comparer:
    """Returns a tested ``Comparer``, or the plain one for dtypes that the kernel cannot read."""
    if not all(map(PairRecord.of, observation_pairs)):
        return plain.comparer(observation_pairs, ages)
    trust.check(trust.comparisons, Comparer, plain.comparer, ages.age.device)
    return Comparer(observation_pairs, ages)
