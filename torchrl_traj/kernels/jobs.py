"""The interface of the back ends: the requests that they take, and the calls that they provide.

``operands.py`` defines cells, steps, segments, pools, goal states and candidate slices.

A ``Reading`` lists what a batch needs. Each of its *takes* reads one column along a *route*, which
says at which times around each drawn step to look. Its *notes* are facts about each step, such as
its index. A read has two stages. The first *finds* the cells that each route needs for each step.
The second copies those cells from each column, and knows nothing of time.

Compiled kernels cannot take tensors of any number and dtype. So they get tables of *records*, which
hold only integers and addresses.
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

# For each entry of a result, the first stage writes ``4 * index`` combined with the next two bits,
# or else one of the two negative codes.
ASIDE = 1  # The index is into the column of next entries, or into the pool.
FINITE = 2  # NaN and infinity are to be replaced by 0.
NOTHING = -1  # The entry is to be filled with zeros.
UNTOUCHED = -4  # Another take fills this entry of the result.

# These values of ``Route.serves`` say which steps a route reads for. The others get zeros.
ALL_STEPS, VALID_STEPS, UNMASKED_STEPS = range(3)
# These two serve the steps that keep their stored goal, and those that get a new one. Each leaves
# the other steps untouched. A NEW_GOALS route reads around the goal's state, not around the step.
KEPT_GOALS, NEW_GOALS = 3, 4

# Masks of the exponent bits of all the floats that fit in 8 bytes. A float whose exponent bits are
# all set is NaN or infinite.
_EXPONENTS = {
    torch.float16: 0x7C007C007C007C00,
    torch.bfloat16: 0x7F807F807F807F80,
    torch.float32: 0x7F8000007F800000,
    torch.float64: 0x7FF0000000000000,
}


class Draw(NamedTuple):
    """The steps that a sampler chose, with what a read needs to know about them."""

    steps: Tensor  # step numbers, in the shape of the batch
    roles: Tensor | None = None  # for slices: each slot's bits LEARNING, BURN_IN, OPENS and BEGINS
    probabilities: DrawProbabilities | None = None  # given by prioritized samplers
    unchecked: bool = False  # If True, some steps may not be usable, and the read must mask those.
    seed: Tensor | None = None  # the seed for choosing goals: one int64, on the device of the steps


class Lookahead(NamedTuple):
    """The settings of an ``NStep`` at the time of one read."""

    n: int = 1
    gamma: float = 1.0
    drop: bool = False  # Whether a step whose n steps are incomplete is left out of draws.

    @property
    def horizon(self) -> int:
        return self.n if self.drop else 0


ONE_STEP = Lookahead()


class Outputs(NamedTuple):
    """The tensors that a read fills."""

    results: list[Tensor]  # in the order that ``Reading`` describes
    # int64 [2 * goals, *batch]: for each goal, its state and then its offset
    goal_numbers: Tensor | None = None
    # bool [2 * goals, *batch]: for each goal, whether it is in the step's segment, and then whether
    # the step kept its stored goal
    goal_flags: Tensor | None = None
    # int64 [goals, 2]: the addresses of each goal's offset and mask in ``results``, where the
    # kernel must write them too. An address is 0 if that result is a view of the two tensors above.
    goal_addresses: Tensor | None = None


class Share(NamedTuple):
    """A batch that is already allocated, and the rows of it that one read fills.

    Row i of the batch is row ``order[i] - start`` of the draw, if the draw has such a row. The
    members of a mix use this to fill one batch together. Without an ``order``, the draw fills the
    whole batch.
    """

    outputs: Outputs
    order: Tensor | None = None
    start: int = 0


class Route(NamedTuple):
    """The times around each step that a take reads: consecutive ones, or those at ``offsets``."""

    first: int = 0  # the first time, relative to the step
    times: int = 1  # how many times are read
    at_end: bool = False  # If True, times are relative to the step's n-step endpoint.
    repeat: bool = False  # If True, times outside the segment read the nearest entry, not zeros.
    serves: int = ALL_STEPS  # which steps are read for; see the constants above
    goal: int = 0  # an index into ``Reading.goal_specs``
    # If offsets are given, ``first`` is the least of them. Unlike a history window, they never look
    # back over a lost life.
    offsets: Sequence[int] = ()


class Take(NamedTuple):
    """One result of a read: the entries of one column at the times of one route."""

    shape: tuple[int, ...]  # the shape of the result for one step
    column: Tensor  # [cells, ...]; contiguous, or one entry that is expanded to all cells
    route: Route = Route()
    # The column's next entries. If they are given, each time k > 0 reads the next entry of time k -
    # 1. On a route with ``offsets``, each time reads its own next entry.
    following: Tensor | Pool | None = None
    # On a NEW_GOALS route, the take that fills the same result for steps that keep their goal.
    kept: Take | None = None

    @property
    def sight(self) -> int:
        """The offset of the latest step that this take reads."""
        route = self.route
        last = route.first + route.times - 1 - (self.following is not None)
        return max(route.offsets, default=last)


class Notes(NamedTuple):
    """The facts that a read can report about each step, beside its entries.

    A kernel gets the address at which to write each one, or 0 if it is not wanted.
    """

    place: int = 0  # int64: the step's (row, lane)
    end_place: int = 0  # int64: the (row, lane) of its n-step endpoint
    taken: int = 0  # int64: the number of steps from it to that endpoint, both included
    serial: int = 0  # int64: its serial
    valid: int = 0  # bool: whether it is usable or, in a slice, a learning step
    burn_in: int = 0  # bool: this and the next two are the bits of its role in a slice
    opens: int = 0
    begins: int = 0
    total: int = 0  # the discounted sum of its n-step rewards
    weight: int = 0  # float32: its importance weight


class RouteRecord(NamedTuple):
    """A ``Route``, as compiled kernels read it from a table."""

    first: int
    times: int
    at_end: int
    repeat: int
    serves: int
    goal: int
    offsets: int  # the address of the offsets, or 0
    follows: int  # 1 if the route's takes have next entries (``Take.following``)
    entry_ids: int  # the address of ``Pool.entry_ids``, or 0
    capacity: int  # the capacity of the pool
    start: int  # the sum of ``times`` over earlier routes, which locates this one's found cells


class TakeRecord(NamedTuple):
    """A ``Take``, as compiled kernels read it from a table."""

    column: int  # the address of the column
    aside: int  # the address of the next entries, or 0
    stride: int  # bytes from one cell to the next
    size: int  # bytes in one entry
    times: int  # as in the take's ``RouteRecord``
    start: int  # as in the take's ``RouteRecord``
    unit: int  # the widest access, in bytes, for which all its entries are aligned
    units: int  # the number of such accesses in one entry
    element: int  # bytes in one number
    exponents: int  # the dtype's mask from ``_EXPONENTS``, or 0 unless the numbers are floats


class Reading(NamedTuple):
    """All that a read is to produce: its takes, its notes, and then three results for each goal.

    Those three are the goal's offset, whether it is in the step's segment, and whether the step
    kept its stored goal.
    """

    takes: Sequence[Take]
    # the shape of each note for one step, by its field in ``Notes``
    notes: dict[str, tuple[int, ...]]
    reward: Tensor | None = None  # [cells, ...], float32 or float64, for the note ``total``
    # Whether the read works out which steps are valid. A step that is not held reads time 0.
    checks: bool = False
    sliced: bool = False  # Whether each draw is of slices, and so comes with roles.
    goal_specs: Sequence[GoalSpec] = ()

    @property
    def looks_back(self) -> bool:
        return any(take.route.first < 0 for take in self.takes)

    @property
    def sight(self) -> int:
        """How many steps after the drawn one any take reads, at most."""
        return max([0, *(take.sight for take in self.takes)])

    @property
    def offsets(self) -> list[Sequence[int]]:
        """The distinct values of ``Route.offsets`` among the takes."""
        return list(dict.fromkeys(take.route.offsets for take in self.takes))

    @property
    def needs_ages(self) -> bool:
        """Whether the read depends on episode boundaries."""
        asks = any(take.route.serves == UNMASKED_STEPS for take in self.takes)
        asks = asks or bool(self.goal_specs)
        return asks or self.checks or self.looks_back or self.sight > 0 or "taken" in self.notes

    def results(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Returns the shape for one step, and the dtype, of each take and then of each note."""
        dtypes = dict.fromkeys(("place", "end_place", "taken", "serial"), torch.int64)
        dtypes["weight"] = torch.float32
        if self.reward is not None:
            dtypes["total"] = self.reward.dtype
        notes = [(shape, dtypes.get(name, torch.bool)) for name, shape in self.notes.items()]
        return [(take.shape, take.column.dtype) for take in self.takes] + notes

    def records(self, offsets_at: int) -> tuple[list[RouteRecord], list[TakeRecord]]:
        """Returns the records of the routes and of the takes, for a compiled kernel.

        Takes with the same route share one route record, so their cells are found once. The records
        of the ``kept`` takes come last.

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

    column: int  # the address of the column
    size: int  # the size of one entry
    time_stride: int
    lane_stride: int
    unit: int  # the widest access for which all its entries are aligned


class Copy(NamedTuple):
    """One column that a write fills, and the strides of the tensor that it is copied from."""

    column: Tensor  # [cells, ...]
    time_stride: int  # Both strides count elements. Each step's entry must be contiguous.
    lane_stride: int

    def record(self) -> CopyRecord:
        address, size = self.column.data_ptr(), self.column[0].nbytes
        time_stride = self.time_stride * self.column.element_size()
        lane_stride = self.lane_stride * self.column.element_size()
        unit = math.gcd(16, address, size, time_stride, lane_stride)
        return CopyRecord(address, size, time_stride, lane_stride, unit)


class SimpleFlags(NamedTuple):
    """The addresses of the flag columns that compiled kernels compute ages from; 0 if absent."""

    done: int = 0
    terminated: int = 0
    truncated: int = 0
    mask: int = 0
    is_init: int = 0
    traj_ids: int = 0

    @classmethod
    def of(cls, rule: Rule) -> SimpleFlags | None:
        """Returns the addresses of a rule's flags, or None if the compiled kernels cannot use them.

        They can if each flag is one of these fields and has one bool for each step, and any
        trajectory ids have one int64.
        """
        for field, x in rule.flags.items():
            dtype = torch.int64 if field == "traj_ids" else torch.bool
            if field not in cls._fields or x.dtype is not dtype or x.shape[1] != 1:
                return None
        return cls(**{field: x.data_ptr() for field, x in rule.flags.items()})


class PairRecord(NamedTuple):
    """An ``ObservationPair``, as compiled kernels read it from a table."""

    own: int  # the address of the observations
    following: int  # the address of the next observations, or of a pool's entries
    entry_ids: int  # the address of ``Pool.entry_ids``, or 0
    capacity: int  # the capacity of the pool
    numbers: int  # how many numbers one observation has
    element: int  # bytes in one number
    infinity: int  # the bit pattern of infinity, or 0 unless the numbers are floats
    agents: int
    ended: int  # the address of bool flags for each agent, or 0
    also_ended: int  # the address of a second such column, or 0

    @classmethod
    def of(cls, pair: ObservationPair) -> PairRecord | None:
        """Returns a pair's record, or None if the compiled kernels cannot compare it.

        They can if both columns have the same dtype, it is not complex, and any flags are bool.
        """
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
        """Computes the ages and marks of ``steps`` rows, from the physical ``row`` on.

        Args:
            follows: whether the row before already has its ages, so that these continue them.
            kept: the bits of the rows' present marks to keep. If START is among them, it is not
                derived from the done flags.
            first: further bits to set in the first row's marks. Unless ``follows`` is true, they
                say whether that row has START.
            seam: given by a write, and None when ages are recomputed.
        """


class Comparer(Protocol):
    def __call__(self, row: int) -> Tensor:
        """Returns for each lane whether a physical row fails to continue the row before.

        It fails if its observations differ from that row's next observations. Use the result at
        once, because the next call may overwrite it.
        """


class Reader(Protocol):
    def __call__(
        self, head: Head, draw: Draw, ahead: Lookahead, pin: bool, share: Share | None = None
    ) -> list[Tensor]:
        """Returns the results of a ``Reading`` at a draw's steps, which must be contiguous.

        With a ``share``, it fills and returns that share's tensors. Otherwise it allocates them, in
        pinned memory if ``pin`` is true. In slices, the valid steps are the learning steps, and NaN
        and infinity in padding become 0.
        """


class Drawer(Protocol):
    def __call__(self, head: Head, count: int, rng: torch.Generator | None) -> Tensor | None:
        """Draws ``count`` candidate slices uniformly from the valid ones.

        Returns None if valid ones are too rare for random proposals to find.
        """

    def is_sure(self, head: Head) -> bool:
        """Returns whether a valid slice is known to exist, without reading the ring."""


class Slicer(Protocol):
    def __call__(self, head: Head, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the steps of these candidate slices, and their roles.

        Both are shaped ``[slices, burn_in + length]``.
        """


class Writer(Protocol):
    def __call__(self, sources: Sequence[Tensor], row: int, steps: int, index: Tensor) -> None:
        """Copies one source into each column, for ``steps`` rows from the physical ``row`` on.

        It fills ``index``, shaped ``[cells, 2]``, with the (row, lane) of each step written.
        """


class PoolWriter(Protocol):
    def __call__(
        self,
        copy: Copy,
        source: Tensor,
        pool: Pool,
        counter: Tensor,
        row: int,
        steps: int,
        follows: bool,
        parity: int,
    ) -> None:
        """Adds to the pool the next entries in ``source`` that the rows just written do not hold.

        It does not tell the host how many those are, which would make the host wait. Only the GPU
        back end needs such a kernel.

        Args:
            copy: the column of the steps' own entries, and the strides of ``source``.
            counter: how many entries the pool has ever taken.
            follows: whether the row before is held. Its next entries are then in row ``parity`` of
                the pool's first two.
        """


class Allocator:
    """Allocates ``Outputs``. ``kinds`` gives each result's shape for one step, and its dtype."""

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
        # Of PyTorch's ways to allocate, ``new_empty`` with separate sizes parses its arguments
        # fastest.
        if batch != known:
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
        """Returns the address that each take's record fills, and the addresses of the notes.

        The latter are in the order of ``Notes``, with 0 for a note that is not wanted.
        """
        addresses = list(map(Tensor.data_ptr, results))
        notes = self._notes([*addresses, 0])
        if self._shared:
            addresses[self._take_count :] = [addresses[at] for at in self._shared]
        return addresses, notes
