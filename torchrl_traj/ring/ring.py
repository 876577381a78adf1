"""``Ring``: time order over columns that wrap around."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import check_values, hard_flag, on_backend
from torchrl_traj.kernels.jobs import Draw, Drawer, Slicer
from torchrl_traj.kernels.operands import (
    CUT_AFTER,
    CUT_BEFORE,
    DONE,
    RESUMES,
    START,
    TERMINATED,
    Ages,
    Head,
    Slicing,
    TreeKernels,
)
from torchrl_traj.keys import END_FLAGS, Keys, Path, path_or_none, skip_path
from torchrl_traj.ring.read import Plan, Request
from torchrl_traj.ring.table import Table
from torchrl_traj.ring.windows import Span, Stream
from torchrl_traj.skipping import skip_flags
from torchrl_traj.tensors import (
    Groups,
    Leaves,
    assemble,
    differs,
    home_device,
    moved,
    take_apart,
    time_major,
)

# Time order over columns that wrap around.


class Ring:
    """The steps that a table holds at one moment. Use it under the lock that it was made under.

    A *step* number is ``time * lanes + lane``, with time 0 the oldest, so the next step of a lane
    is ``step + lanes``. A *cell* number is the same count over physical rows.
    """

    __slots__ = ("device", "head", "keys", "lanes", "length", "size", "table")

    def __init__(self, table: Table, head: Head) -> None:
        self.table, self.head, self.keys, self.device = table, head, table.keys, table.device
        self.lanes, self.length, self.size = table.lanes, head.length, head.length * table.lanes

    @property
    def written(self) -> int:
        """How many rows were ever written."""
        return self.head.serial + self.length

    @property
    def first_serial(self) -> int:
        return self.head.first_serial(self.lanes)

    def row(self, time: int) -> int:
        """The physical row of a time. That of ``length`` is the write head."""
        return (self.head.oldest + time) % self.table.rows

    def cells(self, steps: Tensor) -> Tensor:
        return plain.cells_of(self.head, self.table.rows, self.lanes, steps)

    def steps(self, row: Tensor, lane: Tensor) -> Tensor:
        """The steps at physical coordinates; ``size`` or more where none is held."""
        return (row - self.head.oldest) % self.table.rows * self.lanes + lane

    def checked_steps(self, row: Tensor, lane: Tensor) -> Tensor:
        """``steps``, for coordinates from outside. Negative ones count from the end."""
        for name, x, size in (("row", row, self.table.rows), ("lane", lane, self.lanes)):
            if x.numel():
                check_values(torch.stack(torch.aminmax(x)), partial(_check_range, name, size))
        return self.steps(row, lane % self.lanes)

    def since(self, time: int) -> Ring:
        """The rows from ``time`` on, for their columns. They have lost the history before them."""
        head = self.head
        length, serial = head.length - time, head.serial + time
        return Ring(self.table, head._replace(oldest=self.row(time), length=length, serial=serial))

    @torch.inference_mode(False)
    def restricted(self, allowed: Tensor | None, edits: Hashable) -> Ring:
        """The same steps, of which those that are not ``allowed`` count as padding."""
        age = self.ages().age.clone()
        if allowed is not None:
            age[self.cells((~allowed).nonzero().view(-1))] = -1
        # ``allowed`` has heeded the horizon. A step may look ahead to one that is not allowed.
        head = self.head._replace(edits=edits, horizon=self.head.horizon if allowed is None else 0)
        return Ring(self.table.restricted(age, is_sparse=False), head)

    def index(self, steps: Tensor) -> Tensor:
        """Physical ``[..., 2]`` (row, lane), as TorchRL's ``index``."""
        return plain.coordinates(self.cells(steps), self.lanes)

    def named_by(self, batch: TensorDictBase, who: str) -> tuple[Tensor, Tensor | None]:
        """The serials of a sampled batch's steps, and any mask; 1-D and contiguous."""
        path = path_or_none(self.keys, "index_serial")
        serials = None if path is None else compat.entry_at(batch, path)
        if serials is None or serials.dtype is not torch.int64:
            raise KeyError(
                f"{who} finds a batch's steps by its 'index_serial', which sample and loader give. "
                "Keep that entry in the batch, as it is."
            )
        serials = moved(serials, self.device).ravel()
        mask = compat.entry_at(batch, self.table.mask_path)
        if mask is not None:
            mask = moved(mask, self.device).bool()
            single = mask.numel() == serials.numel()
            mask = mask.ravel() if single else mask.reshape(serials.numel(), -1).any(1)
        return serials, mask

    def grid(self, since: int = 0) -> Tensor:
        """Every step from the time ``since`` on, as ``[times, lanes]``."""
        steps = torch.arange(since * self.lanes, self.size, device=self.device)
        return steps.view(self.length - since, self.lanes)

    def runs(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[slice, slice]]:
        """Times ``start:stop`` as at most two (times, physical rows) that do not wrap."""
        stop, rows = self.length if stop is None else stop, self.table.rows
        while start < stop:
            row = self.row(start)
            count = min(stop - start, rows - row)
            yield slice(start, start + count), slice(row, row + count)
            start += count

    def in_order(self, column: Tensor) -> Tensor:
        """The held rows of a ``[rows, ...]`` tensor, oldest first; a view unless they wrap."""
        parts = [column[rows] for _, rows in self.runs()]
        return torch.cat(parts) if len(parts) > 1 else parts[0] if parts else column[:0]

    def plan(self, request: Request) -> Plan:
        return self.table.derived(request, partial(Plan, self.table, request))

    def read(self, steps: Tensor, paths: Iterable[Path] | None = None) -> Leaves:
        """Copies of one-step entries at held ``steps``, which have any shape."""
        request = Request(None if paths is None else tuple(paths))
        return self.plan(request).leaves(self.head, Draw(steps))

    def assembled(
        self, leaves: Leaves, batch: Sequence[int], timed: bool = False
    ) -> TensorDictBase:
        """Entries that were read, as users get them."""
        return assemble(leaves, self.table.groups, batch, self.device, timed, self.table.lookup)

    def column(self, path: Path, start: int = 0, stop: int | None = None) -> Tensor:
        """An entry at the steps ``start:stop``, as a view where they lie together in memory."""
        table, stop = self.table, self.size if stop is None else stop
        first = (start + self.head.oldest * self.lanes) % max(table.rows * self.lanes, 1)
        stored = path in table.leaves and path not in table.rebuilt
        if stored and first + stop - start <= table.rows * self.lanes:
            return table.flat(path)[first : first + stop - start]
        return self.read(torch.arange(start, stop, device=self.device), [path])[path]

    @property
    def all_usable(self) -> bool:
        return not self.head.reach and self.head.horizon <= 1 and not self.table.may_mask

    def ages(self, cross: bool = False) -> Ages:
        """By cell. ``cross`` asks for the count that slices need to cross episodes."""
        keeper = self.table.age_source
        return keeper.chained(self.head) if cross else keeper.current(self.head)

    def held(self, cross: bool = False) -> plain.Held:
        return plain.Held(self.ages(cross), self.head)

    def by_time(self, cells: Tensor) -> Tensor:
        """One number a cell as ``[length, lanes]``."""
        return self.in_order(cells.view(self.table.rows, self.lanes))

    def links(self) -> plain.Links:
        """The boundary rule over all that is held, as ``[length, lanes]``."""
        ages = self.ages()
        age, marks = self.by_time(ages.age), self.by_time(ages.marks)
        return plain.Links(
            mask=age >= 0,
            done=(marks & DONE).bool(),
            terminated=(marks & TERMINATED).bool(),
            link=_of_next_step(age > 0),
            goes_on=_of_next_step((marks & RESUMES).bool()),
            start=(marks & START).bool(),
            cut=_cuts(marks),
        )

    def cuts(self) -> Tensor:
        """``links().cut``."""
        return _cuts(self.by_time(self.ages().marks))

    def segments(self, among: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The first step and the length of each run of linked steps, as ``runs_of`` gives them.

        Args:
            among: by step, whether it may be part of a run. By default, the usable ones may.
        """
        link = _of_next_step(self.by_time(self.ages().age) > 0)
        among = self.usable() if among is None else among
        return runs_of(among.view(self.length, self.lanes), link)

    def steps_of_runs(self, first: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """The steps of such runs, end to end, and the number of the run that each is in."""
        run = torch.repeat_interleave(length)
        times = torch.arange(len(run), device=self.device) - (length.cumsum(0) - length)[run]
        return first[run] + times * self.lanes, run

    def skipped(self, since: int = 0) -> Tensor | None:
        """Whether each step from the time ``since`` on is skipped; None without a skip key."""
        if (path := skip_path(self.keys, self.table.has)) is None:
            return None
        column = self.column(path, since * self.lanes)
        return skip_flags(path, column, [len(column)])

    def without_skipped(self, allowed: Tensor | None, since: int = 0) -> Tensor | None:
        """``allowed``, which goes by step from the time ``since`` on, or is None to allow all."""
        if (skipped := self.skipped(since)) is None:
            return allowed
        return ~skipped if allowed is None else allowed & ~skipped

    def awaits_start(self) -> Tensor:
        """By lane, whether the first unmasked step after the newest will start an episode."""
        newest = torch.arange(self.size - self.lanes, self.size, device=self.device)
        return plain.waiting_after(self.ages(), self.cells(newest))

    def usable(self, steps: Tensor | None = None) -> Tensor:
        """Which of ``steps``, or of all, are held, unmasked, and have their past and future."""
        if steps is None:
            if self.all_usable:
                return torch.ones(self.size, dtype=torch.bool, device=self.device)
            if not self.head.reach and self.head.horizon <= 1:
                return self.by_time(self.ages().age).view(-1) >= 0
            steps = self.grid().view(-1)
        if self.all_usable:
            return steps < self.size
        leaves = self.plan(Request((), checks=True)).leaves(self.head, Draw(steps))
        mask = leaves[self.table.mask_path]
        return mask if mask.ndim == steps.ndim else mask.flatten(steps.ndim).any(-1)

    def drawer(self, slicing: Slicing) -> Drawer:
        return self._kernel("draw", "drawer", slicing)

    def tree_kernels(self, slicing: Slicing) -> TreeKernels:
        return self._kernel("priorities", "tree_kernels", slicing)

    def slices(self, slicing: Slicing, windows: Tensor) -> Draw:
        """The steps and roles of these windows."""
        slicer: Slicer = self._kernel("draw", "slicer", slicing)
        return Draw(*slicer(self.head, windows))

    def _kernel(self, job: str, maker: str, slicing: Slicing) -> Any:
        """What a back end's ``maker`` gives for this table, whose ages are then current."""
        ages = self.ages(slicing.cross)

        def make() -> object:
            return on_backend(self.device, job, lambda x: getattr(x, maker)(ages, slicing))

        return self.table.derived((maker, slicing), make)


def _of_next_step(flags: Tensor) -> Tensor:
    result = flags.roll(-1, 0)
    result[-1:] = False
    return result


def _cuts(marks: Tensor) -> Tensor:
    return (marks & CUT_AFTER).logical_or(_of_next_step(marks & CUT_BEFORE))


def _check_range(name: str, size: int, extremes: Tensor) -> None:
    least, greatest = extremes.tolist()
    if least < -size or greatest >= size:
        raise IndexError(f"The index names a {name} beyond the storage's {size}.")


def runs_of(real: Tensor, link: Tensor) -> tuple[Tensor, Tensor]:
    """The first step and the length of each run of ``[T, B]`` real, linked steps, by first step."""
    link = link & real & real.roll(-1, 0)
    lanes = real.shape[1]
    first = (real & ~link.roll(1, 0)).reshape(-1).nonzero().view(-1)
    last = (real & ~link).reshape(-1).nonzero().view(-1)
    # Within a lane, the n-th last step belongs to the n-th first one.
    own_last = torch.empty_like(last)
    own_last[(first % lanes).argsort(stable=True)] = last[(last % lanes).argsort(stable=True)]
    return first, (own_last - first) // lanes + 1


def rollout_ring(
    leaves: Leaves,
    groups: Groups,
    keys: Keys,
    streams: Sequence[Stream] = (),
    spans: Sequence[Span] = (),
) -> Ring:
    """A ring of exactly these ``[T, lanes, ...]`` tensors, on the device of their reward."""
    if not leaves:
        raise ValueError("The data holds no tensors.")
    device = home_device(leaves, keys)
    leaves = {path: moved(x, device) for path, x in leaves.items()}
    table = Table(leaves, groups, keys, streams, spans=spans)
    for field in (*END_FLAGS, "mask"):
        hard_flag(field, table.leaves.get(table.flag_paths.get(field, ())))
    return Ring(table, Head(0, table.rows, table.reach))


def ring_of(
    data: TensorDictBase,
    time_dim: int,
    keys: Keys,
    streams: Sequence[Stream] = (),
    spans: Sequence[Span] = (),
) -> tuple[Ring, Tensor]:
    """A ring over a rollout, and the step at each of the rollout's positions."""
    leaves, groups, _ = take_apart(data)
    batch = data.batch_size
    leaves = {path: time_major(x, batch, time_dim) for path, x in leaves.items()}
    ring = rollout_ring(leaves, groups, keys, streams, spans)
    lanes = batch[:time_dim] + batch[time_dim + 1 :]
    return ring, ring.grid().view(ring.length, *lanes).movedim(0, time_dim)


# Finding links across which the observation jumps, which usually betrays a missing flag.


def jumps(ring: Ring, path: Path, start: int, stop: int) -> Tensor:
    """Whether the next ``path`` of the steps ``start:stop`` is not the following step's own."""
    nexts = ring.column(("next", *path), start, stop)
    found = ring.column(path, start + ring.lanes, stop + ring.lanes)
    dtype = torch.promote_types(nexts.dtype, found.dtype)
    return differs(nexts.to(dtype), found.to(dtype))
