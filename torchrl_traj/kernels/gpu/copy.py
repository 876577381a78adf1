# mypy: allow-untyped-defs
"""Triton kernels that copy bytes out of columns for a read, and into columns for a write.

These kernels know nothing of time or episodes. An *entry* is one step's value in a column. It is
copied in *units* of up to 16 bytes, the widest access for which the column is aligned.

One launch serves up to ``COLUMNS`` columns, which a table describes. Each column gets as many
blocks as it needs, in the order of the table, and each block copies ``UNITS`` units.
"""

from collections.abc import Iterator, Sequence

import torch
import triton.language as tl
from torch import Tensor
from triton.language import int64 as Int

from torchrl_traj.kernels import jobs
from torchrl_traj.kernels.gpu.launch import (
    fields,
    helper,
    kernel,
    pointer,
    some,
    table,
    thread_numbers,
)
from torchrl_traj.kernels.jobs import CopyRecord, TakeRecord

COLUMNS = 16
UNITS = tl.constexpr(1024)
ASIDE = tl.constexpr(jobs.ASIDE)
FINITE = tl.constexpr(jobs.FINITE)
NOTHING = tl.constexpr(jobs.NOTHING)
UNTOUCHED = tl.constexpr(jobs.UNTOUCHED)
TAKE_FIELDS = tl.constexpr(len(TakeRecord._fields))
COPY_FIELDS = tl.constexpr(len(CopyRecord._fields))


@helper
def _own_column(units, steps, block):
    """Returns the column that a block copies, and the block's first unit in that column.

    ``units`` points to the number of units per step of each column.
    """
    column = tl.zeros_like(block)
    blocks = (tl.load(units) * steps + (UNITS - 1)) // UNITS
    while block >= blocks:
        block -= blocks
        column += 1
        blocks = (tl.load(units + column) * steps + (UNITS - 1)) // UNITS
    return column, block * UNITS


@helper
def _chosen(addresses, index):
    """Returns ``addresses[index]``. Triton cannot index a tuple by a run-time value."""
    result = addresses[0].to(tl.int64)
    for i in tl.static_range(1, len(addresses)):
        result = tl.where(index == i, addresses[i].to(tl.int64), result)
    return result


@helper
def _divided(first, offsets, divisor):
    """Divides ``first + offsets`` by ``divisor``. Only ``first`` needs a 64-bit division.

    Returns the quotient of ``first``, how much each quotient exceeds that one, and the remainders.
    """
    near = (first % divisor).to(tl.uint32) + offsets.to(tl.uint32)
    quotient = near // divisor.to(tl.uint32)
    return first // divisor, quotient, near - quotient * divisor.to(tl.uint32)


@helper
def _finite(x, exponents, element):
    """Replaces NaN and infinity by 0 in words of up to 8 bytes that hold packed floats.

    ``exponents`` has the exponent bits of every float set, and ``element`` is a float's size in
    bytes. A float is NaN or infinite if all of its exponent bits are set.
    """
    exponents = exponents.to(tl.uint64)
    lowest = exponents ^ (exponents & (exponents << 1))
    # Adding 1 to a full exponent carries into the sign bit, the highest of its float.
    signs = ((x.to(tl.uint64) & exponents) + lowest) & (exponents + lowest)
    whole = signs | (signs - (signs >> (8 * element - 1).to(tl.uint64)))
    return (x.to(tl.uint64) ^ (x.to(tl.uint64) & whole)).to(x.dtype)


@helper
def _move_words(source, target, real, inside, scrub, WORD: tl.constexpr, WORDS: tl.constexpr):
    """Does the work of ``_move`` for units that consist of ``WORDS`` integers of type ``WORD``."""
    word = tl.arange(0, WORDS)[None, :]
    sources, targets = pointer(source, WORD) + word, pointer(target, WORD) + word
    if WORDS > 1:
        sources, targets = tl.multiple_of(sources, [16, 16]), tl.multiple_of(targets, [16, 16])
    x = tl.load(sources, mask=real, other=0)
    if scrub is not None:
        wanted, exponents, element = scrub
        if exponents != 0:
            x = tl.where(wanted, _finite(x, exponents, element), x)
    tl.store(targets, x, mask=inside)


@helper
def _move(source, target, real, inside, unit, scrub):
    """Copies ``unit`` bytes from each source address to its target. Both are ``[UNITS, 1]``.

    It writes only where ``inside`` is True, and writes zeros where ``real`` is False. ``scrub`` is
    None, or a mask of the units to make finite followed by the last two arguments of ``_finite``.
    """
    if unit == 16:
        _move_words(source, target, real, inside, scrub, tl.uint64, 2)
    elif unit == 8:
        _move_words(source, target, real, inside, scrub, tl.uint64, 1)
    elif unit == 4:
        _move_words(source, target, real, inside, scrub, tl.uint32, 1)
    elif unit == 2:
        _move_words(source, target, real, inside, scrub, tl.uint16, 1)
    else:
        _move_words(source, target, real, inside, None, tl.uint8, 1)


@kernel
def gather(
    takes,
    units,
    found,
    steps: Int,
    a0: Int,
    a1: Int,
    a2: Int,
    a3: Int,
    a4: Int,
    a5: Int,
    a6: Int,
    a7: Int,
    a8: Int,
    a9: Int,
    a10: Int,
    a11: Int,
    a12: Int,
    a13: Int,
    a14: Int,
    a15: Int,
    PADDED: tl.constexpr,
):
    """Copies the entries that ``found`` lists into the results at ``a0`` to ``a15``.

    ``kernels/jobs.py`` explains the values in ``found``. They may have the bit ``FINITE``, which
    replaces NaN and infinity by 0, only if the kernel is compiled with ``PADDED``.
    """
    column, first = _own_column(units, steps, tl.program_id(0).to(tl.int64))
    take = TakeRecord(*fields(takes, column, TAKE_FIELDS))
    results = (a0, a1, a2, a3, a4, a5, a6, a7, a8, a9, a10, a11, a12, a13, a14, a15)
    offsets = tl.arange(0, UNITS)[:, None]
    inside = offsets < tl.minimum(steps * take.times * take.units - first, UNITS).to(tl.int32)
    first_entry, entry, part = _divided(first, offsets, take.units)
    where = tl.load(found + (take.start * steps + first_entry) + entry, mask=inside, other=NOTHING)
    source = tl.where((where & ASIDE) != 0, take.aside, take.column)
    source += (where >> 2) * take.stride + part.to(tl.int64) * take.unit
    target = _chosen(results, column) + first * take.unit + offsets.to(tl.int64) * take.unit
    scrub = None
    if PADDED:
        padding = inside & ((where & FINITE) != 0)
        scrub = padding, tl.where(some(padding), take.exponents, 0), take.element
    _move(source, target, where >= 0, inside & (where != UNTOUCHED), take.unit, scrub)


@kernel
def scatter(
    copies,
    units,
    rows: Int,
    lanes: Int,
    row: Int,
    steps: Int,
    index,
    index_blocks: Int,
    a0: Int,
    a1: Int,
    a2: Int,
    a3: Int,
    a4: Int,
    a5: Int,
    a6: Int,
    a7: Int,
    a8: Int,
    a9: Int,
    a10: Int,
    a11: Int,
    a12: Int,
    a13: Int,
    a14: Int,
    a15: Int,
):
    """Copies the sources at ``a0`` to ``a15`` into ``steps`` rows, from ``row`` on.

    The first ``index_blocks`` blocks copy nothing. They write each step's (row, lane) to ``index``.
    """
    block, count = tl.program_id(0).to(tl.int64), steps * lanes
    if block < index_blocks:
        step = thread_numbers(UNITS)
        tl.store(index + 2 * step, (row + step // lanes) % rows, mask=step < count)
        tl.store(index + 2 * step + 1, step % lanes, mask=step < count)
    else:
        column, first = _own_column(units, count, block - index_blocks)
        copy = CopyRecord(*fields(copies, column, COPY_FIELDS))
        sources = (a0, a1, a2, a3, a4, a5, a6, a7, a8, a9, a10, a11, a12, a13, a14, a15)
        start = _chosen(sources, column)
        offsets = tl.arange(0, UNITS)[:, None]
        first_entry, entry, part = _divided(first, offsets, copy.size // copy.unit)
        first_time, time, lane = _divided(first_entry, entry, lanes)
        entry, time = first_entry + entry, first_time + time
        source = start + time * copy.time_stride + lane * copy.lane_stride + part * copy.unit
        cell = entry + tl.where(row + time < rows, row, row - rows) * lanes
        target = copy.column + cell * copy.size + part * copy.unit
        # The source may be less aligned than the column. It is then copied in smaller units.
        unit = (start | copy.unit) & -(start | copy.unit)
        for shift in range(0, copy.unit, unit):
            _move(source + shift, target + shift, entry < count, entry < count, unit, None)


# The kernels divide in 32 bits, which limits both the units of one entry and the number of lanes.
MOST_UNITS = (1 << 32) - UNITS.value


class CopyTables:
    """Splits the columns of a read or a write among launches of ``gather`` or ``scatter``.

    Args:
        records: the ``TakeRecord`` or ``CopyRecord`` of each column.
        units: the number of units per step of each column.
    """

    def __init__(
        self, records: Sequence[Sequence[int]], units: Sequence[int], device: torch.device
    ) -> None:
        # With the widest column first, most blocks find their column without a search.
        order = sorted(range(len(units)), key=lambda column: -units[column])
        self._parts = []
        for start in range(0, len(order), COLUMNS):
            columns = order[start : start + COLUMNS]
            counts = [units[column] for column in columns]
            tables = table([records[c] for c in columns], device), table([counts], device)
            self._parts.append((columns, counts, tables))

    def launches(
        self, steps: int, addresses: list[int]
    ) -> Iterator[tuple[int, tuple[Tensor, Tensor], list[int]]]:
        """Yields each launch's number of blocks, its two tables and its ``COLUMNS`` addresses."""
        for columns, counts, tables in self._parts:
            blocks = sum([blocks_for(count * steps) for count in counts])
            yield blocks, tables, [addresses[c] for c in columns] + [0] * (COLUMNS - len(columns))


def blocks_for(units: int) -> int:
    """Returns the number of blocks that it takes to copy this many units."""
    return -(-units // UNITS.value)
