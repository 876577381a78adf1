"""``Ring`` shows the columns of a circular buffer in time order, with their episode boundaries."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import check_values, on_backend, require_binary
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
from torchrl_traj.ring.windows import OffsetWindow, Stream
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


class Ring:
    """The steps that a table holds at one moment.

    A ring is valid only for as long as the lock under which it was made is held.

    A *step* number is ``time * lanes + lane``, with time 0 the oldest row, so the next step of a
    lane is ``step + lanes``. A *cell* number is the same count over physical rows. A *serial* is a
    number that a step keeps when older rows are overwritten. A step's *age* is the number of links
    behind it in its segment, or -1 on padding.

    Attributes:
        length: the number of rows that are held.
        size: the number of steps that are held, padding included.
    """

    __slots__ = ("device", "head", "keys", "lanes", "length", "size", "table")

    def __init__(self, table: Table, head: Head) -> None:
        self.table, self.head, self.keys, self.device = table, head, table.keys, table.device
        self.lanes, self.length, self.size = table.lanes, head.length, head.length * table.lanes

    @property
    def written(self) -> int:
        """The number of rows that were ever written."""
        return self.head.serial + self.length

    @property
    def first_serial(self) -> int:
        """The serial of step 0. Any other step has this serial plus its step number."""
        return self.head.first_serial(self.lanes)

    def row(self, time: int) -> int:
        """Returns the physical row of a time. The time ``length`` gives the next row to write."""
        return (self.head.oldest + time) % self.table.rows

    def cells(self, steps: Tensor) -> Tensor:
        """Converts steps to cells."""
        return plain.cells_of(self.head, self.table.rows, self.lanes, steps)

    def steps(self, row: Tensor, lane: Tensor) -> Tensor:
        """Converts physical (row, lane) to steps. A row that is not held gives ``size`` or more."""
        return (row - self.head.oldest) % self.table.rows * self.lanes + lane

    def checked_steps(self, row: Tensor, lane: Tensor) -> Tensor:
        """Like ``steps``, but checks the range of a user's index. Negatives count from the end."""
        for name, x, size in (("row", row, self.table.rows), ("lane", lane, self.lanes)):
            if x.numel():
                check_values(torch.stack(torch.aminmax(x)), partial(_check_range, name, size))
        return self.steps(row, lane % self.lanes)

    def since(self, time: int) -> Ring:
        """Returns a ring of the rows from ``time`` on, for reading their columns.

        That ring cannot see the history before ``time``.
        """
        head = self.head
        length, serial = head.length - time, head.serial + time
        return Ring(self.table, head._replace(oldest=self.row(time), length=length, serial=serial))

    @torch.inference_mode(False)
    def restricted(self, allowed: Tensor, gaps: Tensor, edits: Hashable) -> Ring:
        """Returns a ring of the same steps, in which those not ``allowed`` count as padding.

        Args:
            allowed: a bool for each step.
            gaps: a bool for each step, which is True if no link may pass it. A segment then begins
                anew after it, except for history windows.
            edits: the new ring's ``Head.edits``.
        """
        age, shape = self.ages().age.clone(), (self.length, self.lanes)
        times = torch.arange(self.length, dtype=age.dtype, device=self.device).unsqueeze(1)
        last_gap = times.where(gaps.view(shape), -1).cummax(0).values
        greatest_age = (times - last_gap - 1).where(allowed.view(shape), -1)
        for run, rows in self.runs():
            age.view(self.table.rows, self.lanes)[rows].clamp_(max=greatest_age[run])
        # ``allowed`` already accounts for the n-step horizon, so that is not rechecked. An allowed
        # step may look ahead to a step that is not allowed.
        head = self.head._replace(edits=edits, horizon=0)
        return Ring(self.table.restricted(age, is_sparse=False), head)

    def index(self, steps: Tensor) -> Tensor:
        """Returns the steps' physical (row, lane) as ``[..., 2]``, like TorchRL's ``index``."""
        return plain.coordinates(self.cells(steps), self.lanes)

    def named_by(self, batch: TensorDictBase, who: str) -> tuple[Tensor, Tensor | None]:
        """Returns the serials of a sampled batch's steps, and its mask if it has one.

        Both are 1-D and contiguous. ``who`` names the caller in the error message.
        """
        path = path_or_none(self.keys, "index_serial")
        serials = None if path is None else compat.entry_at(batch, path)
        if serials is None or serials.dtype is not torch.int64:
            raise KeyError(
                f"{who} finds a batch's steps by its 'index_serial', but this batch has no such "
                "int64 entry. Pass a batch from sample or loader, and keep that entry unchanged."
            )
        serials = moved(serials, self.device).ravel()
        mask = compat.entry_at(batch, self.table.mask_path)
        if mask is not None:
            mask = moved(mask, self.device).bool()
            single = mask.numel() == serials.numel()
            mask = mask.ravel() if single else mask.reshape(serials.numel(), -1).any(1)
        return serials, mask

    def grid(self, since: int = 0) -> Tensor:
        """Returns every step from the time ``since`` on, as ``[times, lanes]``."""
        steps = torch.arange(since * self.lanes, self.size, device=self.device)
        return steps.view(self.length - since, self.lanes)

    def runs(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[slice, slice]]:
        """Splits the times ``start:stop`` into at most two unwrapped (times, physical rows)."""
        stop, rows = self.length if stop is None else stop, self.table.rows
        while start < stop:
            row = self.row(start)
            count = min(stop - start, rows - row)
            yield slice(start, start + count), slice(row, row + count)
            start += count

    def in_order(self, column: Tensor) -> Tensor:
        """Returns the held rows of ``[rows, ...]``, oldest first, as a view unless they wrap."""
        parts = [column[rows] for _, rows in self.runs()]
        return torch.cat(parts) if len(parts) > 1 else parts[0] if parts else column[:0]

    def plan(self, request: Request) -> Plan:
        """Returns the table's cached ``Plan`` for a request, and builds it on first use."""
        return self.table.derived(request, partial(Plan, self.table, request))

    def read(self, steps: Tensor, paths: Iterable[Path] | None = None) -> Leaves:
        """Returns copies of the one-step entries at ``steps``, which are held and of any shape."""
        request = Request(None if paths is None else tuple(paths))
        return self.plan(request).leaves(self.head, Draw(steps))

    def assembled(
        self, leaves: Leaves, batch: Sequence[int], timed: bool = False
    ) -> TensorDictBase:
        """Returns entries that were read as the TensorDict that users get, with text restored."""
        return assemble(leaves, self.table.groups, batch, self.device, timed, self.table.lookup)

    def column(self, path: Path, start: int = 0, stop: int | None = None) -> Tensor:
        """Returns an entry at the steps ``start:stop``, as a view if they are contiguous."""
        table, stop = self.table, self.size if stop is None else stop
        first = (start + self.head.oldest * self.lanes) % max(table.rows * self.lanes, 1)
        stored = path in table.leaves and path not in table.rebuilt
        if stored and first + stop - start <= table.rows * self.lanes:
            return table.flat(path)[first : first + stop - start]
        return self.read(torch.arange(start, stop, device=self.device), [path])[path]

    @property
    def all_usable(self) -> bool:
        """Whether every held step is known to be usable, without looking at the data."""
        return not self.head.reach and self.head.horizon <= 1 and not self.table.may_mask

    def ages(self, cross: bool = False) -> Ages:
        """Returns the ages by cell. ``cross`` adds the count that slices need to cross episodes."""
        age_source = self.table.age_source
        return age_source.chained(self.head) if cross else age_source.current(self.head)

    def held(self, cross: bool = False) -> plain.Held:
        """Returns an object that answers questions about boundaries, in plain PyTorch."""
        return plain.Held(self.ages(cross), self.head)

    def by_time(self, cells: Tensor) -> Tensor:
        """Reorders a tensor with one number per cell as ``[length, lanes]``, oldest row first."""
        return self.in_order(cells.view(self.table.rows, self.lanes))

    def links(self) -> plain.Links:
        """Returns the links, episode ends and starts of all held steps, as ``[length, lanes]``."""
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
        """Returns ``links().cut``, without computing the other fields."""
        return _cuts(self.by_time(self.ages().marks))

    def segments(self, among: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the first step and the length of each run of linked steps, like ``runs_of``.

        Args:
            among: one flag per step, which says whether it may be part of a run. By default, the
                usable steps may.
        """
        link = _of_next_step(self.by_time(self.ages().age) > 0)
        among = self.usable() if among is None else among
        return runs_of(among.view(self.length, self.lanes), link)

    def are_whole(self, first: Tensor, last: Tensor, rows_are_episodes: bool = False) -> Tensor:
        """Returns whether each segment, given by its first and last steps, is a complete episode.

        A rollout with trajectory ids comes from a collector, and may begin in mid-episode. So its
        first steps start episodes only if ``is_init`` or ``step_count`` shows it or, if it has
        neither, if the caller says so with ``rows_are_episodes``.
        """
        table, held = self.table, self.held()
        whole = held.marked(last, DONE) & held.marked(first, START)
        if table.keeps_marks or "is_init" in table.flag_paths:
            return whole
        begins_later = first >= self.lanes
        if table.has(("step_count",)):
            counts = self.column(("step_count",), 0, self.lanes).reshape(self.lanes, -1)[:, 0]
            return whole & (begins_later | (counts[first % self.lanes] == 0))
        may_begin_midway = "traj_ids" in table.flag_paths and not rows_are_episodes
        return whole & begins_later if may_begin_midway else whole

    def steps_of_runs(self, first: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the steps of the runs from ``segments``, end to end, and the run of each."""
        run = torch.repeat_interleave(length)
        times = torch.arange(len(run), device=self.device) - (length.cumsum(0) - length)[run]
        return first[run] + times * self.lanes, run

    def skipped(self, since: int = 0) -> Tensor | None:
        """Returns which steps from the time ``since`` on are skipped; None without a skip key."""
        if (path := skip_path(self.keys, self.table.has)) is None:
            return None
        column = self.column(path, since * self.lanes)
        return skip_flags(path, column, [len(column)])

    def without_skipped(self, allowed: Tensor | None, since: int = 0) -> Tensor | None:
        """Returns ``allowed``, with False at the steps that are skipped.

        ``allowed`` has one flag per step from the time ``since`` on. None stands for all True, both
        there and in the result.
        """
        if (skipped := self.skipped(since)) is None:
            return allowed
        return ~skipped if allowed is None else allowed & ~skipped

    def awaits_start(self) -> Tensor:
        """Returns, for each lane, whether its next unmasked step will start an episode."""
        newest = torch.arange(self.size - self.lanes, self.size, device=self.device)
        return plain.waiting_after(self.ages(), self.cells(newest))

    def usable(self, steps: Tensor | None = None) -> Tensor:
        """Returns which of ``steps``, or of all steps, can be drawn.

        Such a step is held, is not padding, and has the history and the future that reads need.
        """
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
        """Returns the back end's function that draws valid candidate slices uniformly."""
        return self._kernel("draw", "drawer", slicing)

    def tree_kernels(self, slicing: Slicing) -> TreeKernels:
        """Returns the back end's kernels for prioritized sampling."""
        return self._kernel("priorities", "tree_kernels", slicing)

    def slices(self, slicing: Slicing, candidates: Tensor) -> Draw:
        """Returns the steps and roles of slices.

        ``candidates`` holds candidate slices, each encoded as one integer; see ``Slicing``.
        """
        slicer: Slicer = self._kernel("draw", "slicer", slicing)
        return Draw(*slicer(self.head, candidates))

    def _kernel(self, job: str, maker: str, slicing: Slicing) -> Any:
        """Brings the ages up to date, and returns the cached result of a back end's ``maker``."""
        ages = self.ages(slicing.cross)

        def make() -> object:
            return on_backend(self.device, job, lambda x: getattr(x, maker)(ages, slicing))

        return self.table.derived((maker, slicing), make)


def _of_next_step(flags: Tensor) -> Tensor:
    """Returns the following step's flag at each ``[T, B]`` step, and False in the last row."""
    result = flags.roll(-1, 0)
    result[-1:] = False
    return result


def _cuts(marks: Tensor) -> Tensor:
    """Returns whether each step's link to the next is cut, by a mark on either of the two."""
    return (marks & CUT_AFTER).logical_or(_of_next_step(marks & CUT_BEFORE))


def _check_range(name: str, size: int, extremes: Tensor) -> None:
    least, greatest = extremes.tolist()
    if least < -size or greatest >= size:
        raise IndexError(
            f"The index has {name}s from {least} to {greatest}, but the storage has only {size} "
            f"{name}s. Use values from {-size} to {size - 1}."
        )


def runs_of(real: Tensor, link: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the first step and the length of each run of linked steps, ordered by first step.

    ``real`` and ``link`` are ``[T, B]``. They say which steps may be part of a run, and which are
    linked to their next step.
    """
    link = link & real & real.roll(-1, 0)
    lanes = real.shape[1]
    first = (real & ~link.roll(1, 0)).reshape(-1).nonzero().view(-1)
    last = (real & ~link).reshape(-1).nonzero().view(-1)
    # Within a lane, the n-th step that ends a run belongs to the n-th step that starts one.
    own_last = torch.empty_like(last)
    own_last[(first % lanes).argsort(stable=True)] = last[(last % lanes).argsort(stable=True)]
    return first, (own_last - first) // lanes + 1


def rollout_ring(
    leaves: Leaves,
    groups: Groups,
    keys: Keys,
    streams: Sequence[Stream] = (),
    offset_windows: Sequence[OffsetWindow] = (),
) -> Ring:
    """Returns a full ring of these ``[T, lanes, ...]`` tensors, on the device of their reward."""
    if not leaves:
        raise ValueError("The data holds no tensors. Pass a TensorDict that contains a rollout.")
    device = home_device(leaves, keys)
    leaves = {path: moved(x, device) for path, x in leaves.items()}
    table = Table(leaves, groups, keys, streams, offset_windows=offset_windows)
    for field in (*END_FLAGS, "mask"):
        require_binary(field, table.leaves.get(table.flag_paths.get(field, ())))
    return Ring(table, Head(0, table.rows, table.reach))


def ring_of(
    data: TensorDictBase,
    time_dim: int,
    keys: Keys,
    streams: Sequence[Stream] = (),
    offset_windows: Sequence[OffsetWindow] = (),
) -> tuple[Ring, Tensor]:
    """Returns a ring over a rollout, and the step number at each of the rollout's positions."""
    leaves, groups, _ = take_apart(data)
    batch = data.batch_size
    leaves = {path: time_major(x, batch, time_dim) for path, x in leaves.items()}
    ring = rollout_ring(leaves, groups, keys, streams, offset_windows)
    lanes = batch[:time_dim] + batch[time_dim + 1 :]
    return ring, ring.grid().view(ring.length, *lanes).movedim(0, time_dim)


def jumps(ring: Ring, path: Path, start: int, stop: int) -> Tensor:
    """Returns whether ``("next", path)`` differs from the following step's ``path``.

    The result has one flag for each of the steps ``start:stop``. A jump in an observation between
    two linked steps usually means that an end flag is missing.
    """
    nexts = ring.column(("next", *path), start, stop)
    found = ring.column(path, start + ring.lanes, stop + ring.lanes)
    dtype = torch.promote_types(nexts.dtype, found.dtype)
    return differs(nexts.to(dtype), found.to(dtype))
