"""Time order over columns that wrap around."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj._checks import hard_flag
from torchrl_traj.kernels import Head, plain
from torchrl_traj.schema import (
    END_FLAGS,
    INDEX_SERIAL,
    Groups,
    Keys,
    Leaves,
    Path,
    home_device,
    moved,
    take_apart,
    time_major,
)
from torchrl_traj.timeline._plan import Draw, Lookahead, Plan, Request
from torchrl_traj.timeline._streams import Future, Stream
from torchrl_traj.timeline._table import Table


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

    def row(self, time: int) -> int:
        """The physical row of a time. That of ``length`` is the write head."""
        return (self.head.oldest + time) % self.table.rows

    def cells(self, steps: Tensor) -> Tensor:
        return plain.cells_of(self.table.rule, self.head, steps)

    def steps(self, row: Tensor, lane: Tensor) -> Tensor:
        """The steps at physical coordinates; ``size`` or more where none is held."""
        return (row - self.head.oldest) % self.table.rows * self.lanes + lane

    def index(self, steps: Tensor) -> Tensor:
        """Physical ``[..., 2]`` (row, lane), as TorchRL's ``index``."""
        return plain.coordinates(self.table.rule, self.cells(steps))

    def named_by(self, batch: TensorDictBase, who: str) -> tuple[Tensor, Tensor | None]:
        """The serials of a sampled batch's steps, and any mask; 1-D and contiguous."""
        serials = compat.entry_at(batch, INDEX_SERIAL)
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

    def grid(self) -> Tensor:
        """Every step, as ``[length, lanes]``."""
        return torch.arange(self.size, device=self.device).view(self.length, self.lanes)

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
        return (
            not self.head.reach and self.head.horizon <= 1 and "mask" not in self.table.flag_paths
        )

    def links(self) -> plain.Links:
        """The boundary rule over all that is held, as ``[length, lanes]``."""
        return plain.links(self.table.rule, self.head)

    def usable(self, steps: Tensor | None = None) -> Tensor:
        """Which of ``steps``, or of all, are held, unmasked, and have their past and future."""
        if self.all_usable:
            if steps is None:
                return torch.ones(self.size, dtype=torch.bool, device=self.device)
            return steps < self.size
        if steps is None:
            return plain.links_and_usable(self.table.rule, self.head)[1].reshape(-1)
        ahead = Lookahead(max(self.head.horizon, 1))
        leaves = self.plan(Request((), checks=True)).leaves(self.head, Draw(steps), ahead)
        mask = leaves[self.table.mask_path]
        return mask if mask.ndim == steps.ndim else mask.flatten(steps.ndim).any(-1)


def runs_of(real: Tensor, link: Tensor) -> tuple[Tensor, Tensor]:
    """The first step and the length of each run of ``[T, B]`` real, linked steps, lane by lane."""
    link = link & real & real.roll(-1, 0)
    lane, first = (real & ~link.roll(1, 0)).T.nonzero().unbind(1)
    return first * real.shape[1] + lane, (real & ~link).T.nonzero()[:, 1] - first + 1


def rollout_ring(
    leaves: Leaves,
    groups: Groups,
    keys: Keys,
    streams: Sequence[Stream] = (),
    futures: Sequence[Future] = (),
) -> Ring:
    """A ring of exactly these ``[T, lanes, ...]`` tensors, on the device of their reward."""
    if not leaves:
        raise ValueError("The data holds no tensors.")
    length, lanes = next(iter(leaves.values())).shape[:2]
    device = home_device(leaves, keys)
    marks = torch.zeros(length * lanes, dtype=torch.uint8, device=device) if streams else None
    table = Table(
        {p: moved(x, device) for p, x in leaves.items()},
        groups,
        keys,
        streams,
        None,
        marks,
        futures,
    )
    for field in (*END_FLAGS, "mask"):
        hard_flag(field, table.leaves.get(table.flag_paths.get(field, ())))
    head = Head(0, length, table.reach)
    if streams and length and table.rule.marks_starts:
        plain.mark_starts(table.rule, head, torch.ones(lanes, dtype=torch.bool, device=device))
    return Ring(table, head)


def ring_of(
    data: TensorDictBase,
    time_dim: int,
    keys: Keys,
    streams: Sequence[Stream] = (),
    futures: Sequence[Future] = (),
) -> tuple[Ring, Tensor]:
    """A ring over a rollout, and the step at each of the rollout's positions."""
    leaves, groups, _ = take_apart(data)
    batch = data.batch_size
    leaves = {path: time_major(x, batch, time_dim) for path, x in leaves.items()}
    ring = rollout_ring(leaves, groups, keys, streams, futures)
    lanes = batch[:time_dim] + batch[time_dim + 1 :]
    return ring, ring.grid().view(ring.length, *lanes).movedim(0, time_dim)
