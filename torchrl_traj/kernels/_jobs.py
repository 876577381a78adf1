"""What a read and a write ask of a back end, and the interface that each back end gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from torchrl_traj.kernels._ring import BEGINS, BURN_IN, OPENS, Head, Pool, Rule, Slicing

# A walk notes ten 64-bit words for each step. These are byte offsets into them.
PLACE, END_PLACE, TAKEN, BEHIND, SERIAL, SEEN = 0, 16, 32, 40, 56, 72
VALID, WARMING, FIRST, PADDING, BEGINNING = range(64, 69)
NOTE_WORDS, TAKE_RECORD, COPY_RECORD = 10, 14, 4
ROLE_NOTED = {WARMING: BURN_IN, FIRST: OPENS, BEGINNING: BEGINS}

_EXPONENTS = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80 << 16,
    torch.float64: 0x7FF << 52,
}


class Take(NamedTuple):
    """One result of a read: a column at some consecutive ``times`` around each step."""

    shape: tuple[int, ...]  # of the result, for each step
    column: Tensor  # [cells, ...]
    first: int = 0  # the first time, relative to the step
    times: int = 1
    at_end: bool = False  # Times are relative to the step's n-step endpoint.
    repeat: bool = False  # Times before its segment read the segment's first entry, not zeros.
    following: Tensor | Pool | None = None  # where the step's next entry, time +1, comes from
    gated: bool = False  # Steps that are not valid read zeros.
    ahead: bool = False  # Time ``first`` of the step and those after it; the last one repeats.


class Note(NamedTuple):
    """One result of a read: something that the walk noted, repeated to fill ``shape``.

    ``SEEN`` says instead, for the step and those after it, whether each is in its segment.
    """

    shape: tuple[int, ...]
    offset: int

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool if self.offset >= VALID else torch.int64


class Reading(NamedTuple):
    """A read gives its takes, then its notes, then the discounted sum of ``reward``, if given."""

    rule: Rule
    takes: Sequence[Take]
    notes: Sequence[Note]
    reward: Tensor | None  # [cells, ...]
    checks: bool  # Works out which steps are valid. A step that is not held reads the oldest row.
    sliced: bool  # Steps come with their roles, and padding has NaN and infinity set to 0.

    @property
    def sight(self) -> int:
        """The most steps that a take looks ahead, its own included."""
        return max((take.times for take in self.takes if take.ahead), default=0)

    def results(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape for each step, and the dtype, of each result."""
        found = [(take.shape, take.column.dtype) for take in self.takes]
        found += [(note.shape, note.dtype) for note in self.notes]
        if self.reward is not None:
            dtype = torch.float64 if self.reward.dtype is torch.float64 else torch.float32
            found.append((tuple(self.reward.shape[1:]), dtype))
        return found

    def table(self) -> list[list[int]]:
        """A record for each take and note, as compiled kernels read them."""
        records = []
        for _, column, first, count, at_end, repeat, following, gated, ahead in self.takes:
            onward = [0, 0, 0]
            if isinstance(following, Pool):
                onward = [following.entries.data_ptr(), following.slots.data_ptr()]
                onward.append(following.capacity)
            elif following is not None:
                onward[0] = following.data_ptr()
            size = column[0].nbytes
            exponent = _EXPONENTS.get(column.dtype, 0) if self.sliced else 0
            word = (
                column.element_size()
                if exponent
                else math.gcd(8, size, column.data_ptr(), onward[0])
            )
            entry = [column.data_ptr(), size, first, count, at_end, repeat, gated]
            records.append([*entry, *onward, exponent, word, -1, ahead])
        for shape, offset in self.notes:
            size = 16 if offset < TAKEN else 8 if offset < VALID else 1
            count = 1 if offset < TAKEN else math.prod(shape)
            records.append([0, size, 0, count, *[0] * 7, min(size, 8), offset, 0])
        return records


class Copy(NamedTuple):
    """One column of a write, and how the entries lie in its source."""

    column: Tensor  # [cells, ...]
    time_stride: int  # in elements; each step's entry lies without gaps
    lane_stride: int

    def record(self) -> list[int]:
        column, size = self.column, self.column.element_size()
        return [
            column.data_ptr(),
            column[0].nbytes,
            self.time_stride * size,
            self.lane_stride * size,
        ]


class Reader(Protocol):
    def __call__(
        self, head: Head, steps: Tensor, roles: Tensor | None, n: int, gamma: float, pin: bool
    ) -> list[Tensor]:
        """The results of a ``Reading`` at contiguous ``steps``, with up to ``n`` steps summed."""


class Drawer(Protocol):
    def draw(
        self, head: Head, slicing: Slicing, count: int, rng: torch.Generator | None
    ) -> Tensor | None:
        """``count`` windows, uniform over the valid ones; None if too few are valid to hit."""

    def lay_out(self, head: Head, slicing: Slicing, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The ``[windows, burn_in + length]`` steps of slices, and their roles."""


class Writer(Protocol):
    def __call__(
        self, sources: Sequence[Tensor], row: int, steps: int, marks: Tensor | None, first: int
    ) -> Tensor:
        """Fills ``steps`` rows from ``row`` on, and returns their ``[cells, 2]`` (row, lane).

        Args:
            marks: the ``[steps, lanes]`` marks. Without them, START is derived from the flags.
            first: more bits for the first row.
        """


@runtime_checkable
class Keeper(Protocol):
    """A ``Writer`` that can fill a pool without telling the host how many entries it takes."""

    def keep(
        self, told: Copy, source: Tensor, pool: Pool, counter: Tensor,
        row: int, steps: int, follows: bool, parity: int,
    ) -> None:  # fmt: skip
        """Keeps the next entries in ``source`` that differ from the rows that were just written.

        Args:
            told: the column of the steps' own entries, and the strides of ``source``.
            counter: how many entries the pool has ever taken.
            follows: the row before is held, with its entries in half ``parity`` of the front.
        """


class Results:
    """Allocates the results of a ``Reading``."""

    def __init__(self, reading: Reading) -> None:
        device = reading.rule.device
        self._kinds = [
            (s, torch.empty(0, dtype=dtype, device=device)) for s, dtype in reading.results()
        ]
        self._makers: tuple[torch.Size | None, list[Callable[..., Tensor]]] = None, []

    def __call__(self, batch: torch.Size, pin: bool) -> list[Tensor]:
        known, makers = self._makers
        if batch != known:  # Of PyTorch's ways to allocate, this takes the least time to parse.
            makers = [partial(x.new_empty, *((*batch, *s) or [()])) for s, x in self._kinds]
            self._makers = batch, makers
        return [make(pin_memory=True) for make in makers] if pin else [make() for make in makers]
