"""What each job asks of a back end, and the interface that the back ends give.

A read has two stages. The first *finds*, for each route and step, which entries are wanted. The
second copies them from each column, and knows nothing of time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchrl_traj.kernels.operands import (
    DrawProbabilities,
    GoalSpec,
    Head,
    ObservationPair,
    Pool,
    Rule,
    Seam,
)

# What the first stage finds is ``4 * place`` with these bits, or NOTHING for an entry of zeros.
ASIDE = 1  # The place is in the column of next entries, or in the pool.
FINITE = 2  # NaN and infinity become 0.
NOTHING = -1
UNTOUCHED = -4  # Another take fills this entry of the result.

# Which steps a route serves. The others read zeros.
ALL_STEPS, VALID_STEPS, UNMASKED_STEPS = range(3)
# These two go by a goal, and leave the other steps untouched. NEW_GOALS reads around its state.
KEPT_GOALS, NEW_GOALS = 3, 4

# The exponent bits of the floats in 8 bytes. A float that has all of them set is NaN or infinite.
_EXPONENTS = {
    torch.float16: 0x7C007C007C007C00,
    torch.bfloat16: 0x7F807F807F807F80,
    torch.float32: 0x7F8000007F800000,
    torch.float64: 0x7FF0000000000000,
}


class Draw(NamedTuple):
    """What a sampler gives, and a read takes."""

    steps: Tensor  # of any shape
    roles: Tensor | None = None  # for slices: each slot's bits LEARNING, BURN_IN, OPENS and BEGINS
    probabilities: DrawProbabilities | None = None
    unchecked: bool = False  # Some steps may not be usable, and are to come masked.
    seed: Tensor | None = None  # for its goals: one int64, on the device of the steps


class Lookahead(NamedTuple):
    """An ``NStep`` at one moment."""

    n: int = 1
    gamma: float = 1.0
    drop: bool = False

    @property
    def horizon(self) -> int:
        return self.n if self.drop else 0


ONE_STEP = Lookahead()


class Outputs(NamedTuple):
    """The tensors that a read fills."""

    results: list[Tensor]  # in the order of a ``Reading``
    goal_numbers: Tensor | None = None  # [2 * goals, *batch]: each one's state, and its offset
    goal_flags: Tensor | None = None  # likewise, its two flags
    # int64 [goals, 2]: for each offset and mask among the ``results`` that is no view of those two
    # tensors, its address; and otherwise 0.
    goal_addresses: Tensor | None = None


class Share(NamedTuple):
    """A batch that exists already, and the part of it that one read fills.

    Row i of the batch is row ``order[i] - start`` of the draw, if the draw has such a row. Without
    an ``order``, the draw fills all of it.
    """

    outputs: Outputs
    order: Tensor | None = None
    start: int = 0


class Route(NamedTuple):
    """Some ``times`` around each step: consecutive ones, or those at its ``offsets``."""

    first: int = 0  # the first time, relative to the step
    times: int = 1
    at_end: bool = False  # Times are relative to the step's n-step endpoint.
    repeat: bool = False  # Times outside its segment read the nearest entry inside, not zeros.
    serves: int = ALL_STEPS
    goal: int = 0  # a position in ``Reading.aims``
    # If given, ``first`` is the least. Unlike a history, they never look back over a lost life.
    offsets: Sequence[int] = ()


class Take(NamedTuple):
    """One result of a read: a column along a route."""

    shape: tuple[int, ...]  # of the result, for each step
    column: Tensor  # [cells, ...]; contiguous, or one entry that is expanded to all cells
    route: Route = Route()
    # If given, each time k > 0 reads the next entry of time k - 1, which is kept here. On a
    # route with ``offsets``, each time reads its own next entry.
    following: Tensor | Pool | None = None
    kept: Take | None = None  # for NEW_GOALS: fills the same result at the KEPT_GOALS

    @property
    def sight(self) -> int:
        route = self.route
        last = route.first + route.times - 1 - (self.following is not None)
        return max(route.offsets, default=last)


class Notes(NamedTuple):
    """What a read can tell of each step; for a kernel, the addresses of those that it is to."""

    place: int = 0  # int64 (row, lane)
    end_place: int = 0  # the same, of the n-step endpoint
    taken: int = 0  # int64: the steps from it to the endpoint, both included
    serial: int = 0  # int64: its lasting number
    valid: int = 0  # bool, as are the bits of its role that follow
    burn_in: int = 0
    opens: int = 0
    begins: int = 0
    total: int = 0  # the discounted sum of its rewards
    weight: int = 0  # float32: its importance weight


class RouteRecord(NamedTuple):
    """A ``Route``, as compiled kernels read it from a table."""

    first: int
    times: int
    at_end: int
    repeat: int
    serves: int
    goal: int
    offsets: int  # their address, or 0
    follows: int  # Its takes have a ``following``.
    entry_ids: int  # the address of ``Pool.entry_ids``, or 0
    capacity: int  # of the pool
    start: int  # What is found for it lies this many entries a step after the first route's.


class TakeRecord(NamedTuple):
    """A ``Take``, as compiled kernels read it from a table."""

    column: int  # an address
    aside: int  # that of the next entries, or 0
    stride: int  # bytes from one cell to the next
    size: int  # bytes of an entry
    times: int  # of its route
    start: int  # of its route
    unit: int  # the widest access, in bytes, for which all its entries are aligned
    units: int  # of an entry
    element: int  # bytes of a number
    exponents: int  # 0 unless the numbers are floats


class Reading(NamedTuple):
    """A read gives its takes, its notes, and then three results for each goal.

    Those are its offset, whether it is of the step's segment, and whether the step kept it.
    """

    takes: Sequence[Take]
    notes: dict[str, tuple[int, ...]]  # their shapes for each step, by their field in ``Notes``
    reward: Tensor | None = None  # [cells, ...], float32 or float64, for the note ``total``
    checks: bool = False  # Works out which steps are valid. One that is not held reads time 0.
    sliced: bool = False  # Each read comes with roles.
    goal_specs: Sequence[GoalSpec] = ()

    @property
    def looks_back(self) -> bool:
        return any(take.route.first < 0 for take in self.takes)

    @property
    def sight(self) -> int:
        """The most steps after its own that a take looks at."""
        return max([0, *(take.sight for take in self.takes)])

    @property
    def offsets(self) -> list[Sequence[int]]:
        """The distinct ``Route.offsets``."""
        return list(dict.fromkeys(take.route.offsets for take in self.takes))

    @property
    def needs_ages(self) -> bool:
        asks = any(take.route.serves == UNMASKED_STEPS for take in self.takes)
        asks = asks or bool(self.goal_specs)
        return asks or self.checks or self.looks_back or self.sight > 0 or "taken" in self.notes

    def results(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape for each step, and the dtype, of each take and note."""
        dtypes = dict.fromkeys(("place", "end_place", "taken", "serial"), torch.int64)
        dtypes["weight"] = torch.float32
        if self.reward is not None:
            dtypes["total"] = self.reward.dtype
        notes = [(shape, dtypes.get(name, torch.bool)) for name, shape in self.notes.items()]
        return [(take.shape, take.column.dtype) for take in self.takes] + notes

    def records(self, offsets_at: int) -> tuple[list[RouteRecord], list[TakeRecord]]:
        """Takes that have a route in common share what is found for it. ``kept`` ones come last.

        Args:
            offsets_at: the address at which the ``offsets`` lie end to end, as int64.
        """
        addresses = {}
        for offsets in self.offsets:
            addresses[offsets] = offsets_at if offsets else 0
            offsets_at += 8 * len(offsets)
        kept = [take.kept for take in self.takes]
        routes: dict[tuple[object, ...], RouteRecord] = {}
        takes = []
        for _, column, route, following, _ in [*self.takes, *filter(None, kept)]:
            aside = entry_ids = capacity = 0
            if isinstance(following, Pool):
                aside, entry_ids = following.entries.data_ptr(), following.entry_ids.data_ptr()
                capacity = following.capacity
            elif following is not None:
                aside = following.data_ptr()
            numbers = route._replace(offsets=addresses.get(route.offsets, 0))  # type: ignore[arg-type]
            kind = *numbers, following is not None, entry_ids, capacity
            start = sum(known.times for known in routes.values())
            size, element = column[0].nbytes, column.element_size()
            unit = math.gcd(16, size, column.data_ptr(), aside)
            record = TakeRecord(
                column=column.data_ptr(),
                aside=aside,
                stride=size if column.is_contiguous() else 0,
                size=size,
                times=route.times,
                start=routes.setdefault(kind, RouteRecord._make([*kind, start])).start,
                unit=unit,
                units=size // unit,
                element=element,
                exponents=_EXPONENTS.get(column.dtype, 0),
            )
            takes.append(record)
        return list(routes.values()), takes


class CopyRecord(NamedTuple):
    """A ``Copy``, as compiled kernels read it from a table. Sizes and strides are in bytes."""

    column: int  # an address
    size: int
    time_stride: int
    lane_stride: int
    unit: int  # the widest access for which all its entries are aligned


class Copy(NamedTuple):
    """One column of a write, and how the entries lie in its source."""

    column: Tensor  # [cells, ...]
    time_stride: int  # in elements; each step's entry lies without gaps
    lane_stride: int

    def record(self) -> CopyRecord:
        address, size = self.column.data_ptr(), self.column[0].nbytes
        time_stride = self.time_stride * self.column.element_size()
        lane_stride = self.lane_stride * self.column.element_size()
        unit = math.gcd(16, address, size, time_stride, lane_stride)
        return CopyRecord(address, size, time_stride, lane_stride, unit)


class SimpleFlags(NamedTuple):
    """The addresses of the flags that compiled kernels make ages from; 0 for those absent."""

    done: int = 0
    terminated: int = 0
    truncated: int = 0
    mask: int = 0
    is_init: int = 0
    traj_ids: int = 0

    @classmethod
    def of(cls, rule: Rule) -> SimpleFlags | None:
        """None unless the flags are one bool a step, and any ids are int64."""
        for field, x in rule.flags.items():
            dtype = torch.int64 if field == "traj_ids" else torch.bool
            if field not in cls._fields or x.dtype is not dtype or x.shape[1] != 1:
                return None
        return cls(**{field: x.data_ptr() for field, x in rule.flags.items()})


class PairRecord(NamedTuple):
    """A ``ObservationPair``, as compiled kernels read it from a table."""

    own: int  # an address
    following: int  # that of the column of next entries, or of a pool's entries
    entry_ids: int  # that of ``Pool.entry_ids``, or 0
    capacity: int  # of the pool
    numbers: int  # in an entry
    element: int  # bytes of each
    infinity: int  # its bits; 0 unless the numbers are floats
    agents: int
    ended: int  # the address of bool flags for each agent, or 0
    also_ended: int

    @classmethod
    def of(cls, pair: ObservationPair) -> PairRecord | None:
        """None unless both sides have one real dtype, and any flags are bool."""
        own, following, ended = pair
        pool = following if isinstance(following, Pool) else None
        entries = following.entries if isinstance(following, Pool) else following
        odd_flags = any(x.dtype is not torch.bool for x in ended)
        if own.dtype is not entries.dtype or own.is_complex() or odd_flags:
            return None
        flags = [x.data_ptr() for x in ended] + [0, 0]
        return cls(
            own=own.data_ptr(),
            following=entries.data_ptr(),
            entry_ids=pool.entry_ids.data_ptr() if pool else 0,
            capacity=pool.capacity if pool else 1,
            numbers=own.shape[1],
            element=own.element_size(),
            infinity=_EXPONENTS.get(own.dtype, 0) >> (64 - 8 * own.element_size()),
            agents=ended[0].shape[1] if ended else 1,
            ended=flags[0],
            also_ended=flags[1],
        )


class AgeUpdater(Protocol):
    def __call__(
        self, row: int, steps: int, follows: bool, kept: int, first: int, seam: Seam | None = None
    ) -> None:
        """Makes the ages and marks of ``steps`` rows, from the physical ``row`` on.

        Args:
            follows: the row before has its own already, and these go on from them.
            kept: the bits of the rows' present marks that stay. With START, that is not derived.
            first: more bits for the first row. Unless it ``follows``, its START is among these.
            seam: given by a write, and not when ages are made again.
        """


class Comparer(Protocol):
    def __call__(self, row: int) -> Tensor:
        """By lane, whether a physical row fails to continue the row before. Use it at once."""


class Reader(Protocol):
    def __call__(
        self, head: Head, draw: Draw, ahead: Lookahead, pin: bool, share: Share | None = None
    ) -> list[Tensor]:
        """The results of a ``Reading`` at a draw's contiguous steps; with a ``share``, its own.

        With roles, the learning steps are the valid ones, and padding has finite numbers.
        """


class Drawer(Protocol):
    def __call__(self, head: Head, count: int, rng: torch.Generator | None) -> Tensor | None:
        """``count`` windows, uniform over the valid ones; None if too few are valid to hit."""

    def is_sure(self, head: Head) -> bool:
        """Whether some window is known to be valid, without a look at the ring."""


class Slicer(Protocol):
    def __call__(self, head: Head, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The ``[windows, burn_in + length]`` steps of slices, and their roles."""


class Writer(Protocol):
    def __call__(self, sources: Sequence[Tensor], row: int, steps: int, index: Tensor) -> None:
        """Fills ``steps`` rows from ``row`` on, and ``index`` with their ``[cells, 2]`` places."""


class PoolWriter(Protocol):
    def __call__(
        self, copy: Copy, source: Tensor, pool: Pool, counter: Tensor,
        row: int, steps: int, follows: bool, parity: int,
    ) -> None:  # fmt: skip
        """Keeps the next entries in ``source`` that differ from the rows that were just written.

        It does not tell the host how many those are. Only a GPU has need of that.

        Args:
            copy: the column of the steps' own entries, and the strides of ``source``.
            counter: how many entries the pool has ever taken.
            follows: the row before is held, with its entries in half ``parity`` of the front.
        """


class Allocator:
    """Makes ``Outputs`` of these shapes for each step, and dtypes."""

    def __init__(
        self, kinds: Sequence[tuple[tuple[int, ...], torch.dtype]], goals: int, device: torch.device
    ) -> None:
        self._templates = [
            (shape, torch.empty(0, dtype=kind, device=device)) for shape, kind in kinds
        ]
        self._goals, self._device = goals, device
        self._makers: tuple[torch.Size | None, list[Callable[..., Tensor]]] = None, []

    def __call__(self, batch: torch.Size, pin: bool) -> Outputs:
        known, makers = self._makers
        if batch != known:  # Of PyTorch's ways to allocate, this takes the least time to parse.
            makers = [partial(x.new_empty, *((*batch, *s) or [()])) for s, x in self._templates]
            self._makers = batch, makers
        results = [make(pin_memory=True) for make in makers] if pin else [make() for make in makers]
        if not self._goals:
            return Outputs(results)
        shape = 2 * self._goals, *batch
        numbers = torch.empty(shape, dtype=torch.int64, device=self._device, pin_memory=pin)
        flags = torch.empty(shape, dtype=torch.bool, device=self._device, pin_memory=pin)
        offsets, bits = numbers.unbind()[1::2], flags.unbind()
        results += [x for row in zip(offsets, bits[::2], bits[1::2]) for x in row]
        return Outputs(results, numbers, flags)


class Results:
    """Allocates the results of a ``Reading``, and tells a kernel where they lie."""

    def __init__(self, reading: Reading, device: torch.device) -> None:
        self.allocate = Allocator(reading.results(), len(reading.goal_specs), device)
        places = {name: len(reading.takes) + at for at, name in enumerate(reading.notes)}
        self._shared = [at for at, take in enumerate(reading.takes) if take.kept is not None]
        self._take_count = len(reading.takes)
        self._notes = itemgetter(*[places.get(name, -1) for name in Notes._fields])

    def addresses(self, results: list[Tensor]) -> tuple[list[int], tuple[int, ...]]:
        """Those that the takes' records fill, and those of the notes in the order of ``Notes``."""
        addresses = list(map(Tensor.data_ptr, results))
        notes = self._notes([*addresses, 0])
        if self._shared:
            addresses[self._take_count :] = [addresses[at] for at in self._shared]
        return addresses, notes
