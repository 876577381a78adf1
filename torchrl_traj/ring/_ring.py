"""Time order over columns that wrap around."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from torchrl_traj.ring._boundary import END_FLAGS, Span, episode_starts, flag_paths
from torchrl_traj.ring._columns import Columns, Leaves, spread
from torchrl_traj.ring._keys import DEFAULT_KEYS, Keys, Path, locate, path_of


@dataclasses.dataclass
class Ring:
    """The steps that are held at one moment. Use it under the lock that it was made under.

    A *step* number is ``time * lanes + lane``, with time 0 the oldest, so the next step of a lane
    is ``step + lanes``. A *cell* number is the same count over physical rows.
    """

    columns: Columns
    keys: Keys
    device: torch.device
    rows: int
    lanes: int
    oldest: int  # the physical row of time 0
    length: int  # rows held
    written: int = 0  # rows ever written
    reach: int = 0  # the past that a step needs, for its history windows
    horizon: int = 0  # the future that a step needs, for n-step returns that drop short ones
    marks: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # "cut", "start" by cell

    @property
    def size(self) -> int:
        return self.length * self.lanes

    def one_step(self) -> Ring:
        """This ring for readers that ignore n-step returns."""
        return dataclasses.replace(self, horizon=0) if self.horizon else self

    def cells(self, steps: Tensor) -> Tensor:
        if not self.oldest:
            return steps
        return (steps + self.oldest * self.lanes).remainder_(self.rows * self.lanes)

    def steps(self, row: Tensor, lane: Tensor) -> Tensor:
        """The steps at physical coordinates; ``size`` or more where none is held."""
        return (row - self.oldest) % self.rows * self.lanes + lane

    def coordinates(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Physical ``(row, lane)``."""
        row = cells.div(self.lanes, rounding_mode="trunc")
        return row, cells.sub(row, alpha=self.lanes)

    def runs(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[slice, slice]]:
        """Times ``start:stop`` as at most two (times, physical rows) that do not wrap."""
        stop = self.length if stop is None else stop
        while start < stop:
            row = (self.oldest + start) % self.rows
            count = min(stop - start, self.rows - row)
            yield slice(start, start + count), slice(row, row + count)
            start += count

    def in_order(self, column: Tensor) -> Tensor:
        """The held rows of a ``[rows, ...]`` tensor, oldest first; a view unless they wrap."""
        parts = [column[rows] for _, rows in self.runs()]
        return torch.cat(parts) if len(parts) > 1 else parts[0] if parts else column[:0]

    def grid(self) -> Tensor:
        """Every step, as ``[lanes, length]``."""
        return torch.arange(self.size, device=self.device).view(self.length, self.lanes).T

    def gather(self, steps: Tensor, paths: Iterable[Path] | None = None) -> Leaves:
        """Copies of the columns at ``steps``, which have any shape."""
        columns, cells = self.columns, self.cells(steps.reshape(-1))
        leaves = {p: columns.take(p, cells) for p in (columns.paths() if paths is None else paths)}
        if steps.ndim != 1:
            return {p: x.view(steps.shape + x.shape[1:]) for p, x in leaves.items()}
        return leaves

    def stretch(self, path: Path, start: int, stop: int) -> Tensor:
        """A column at the steps ``start:stop``, perhaps as a view."""
        total = self.rows * self.lanes
        first = (start + self.oldest * self.lanes) % total
        last = first + stop - start
        if last <= total:
            return self.columns.take(path, slice(first, last))
        pieces = (slice(first, total), slice(0, last - total))
        return torch.cat([self.columns.take(path, piece) for piece in pieces])

    @cached_property
    def flag_paths(self) -> dict[str, Path]:
        """The environment's flags, even if the keys name per-agent ones."""
        columns = self.columns
        paths = flag_paths(self.keys, columns.has)
        ends = [paths[field] for field in END_FLAGS if field in paths]
        if any(math.prod(columns.like(path).shape[2:]) > 1 for path in ends):
            shared = {
                field: path
                for field in END_FLAGS
                if (path := locate(DEFAULT_KEYS, field, columns.has))
            }
            if shared:
                paths = {f: path for f, path in paths.items() if path not in ends} | shared
        return paths

    @property
    def all_usable(self) -> bool:
        return "mask" not in self.flag_paths and not self.reach and self.horizon <= 1

    def flags(self, cells: Tensor | None) -> dict[str, Tensor]:
        """One flag a step, at ``cells`` or as ``[length, lanes]`` for all that is held."""
        sources = {field: self.columns.scalar(path) for field, path in self.flag_paths.items()}
        flags = {}
        for field, column in (sources | self.marks).items():
            if cells is None:
                x = self.in_order(column.unflatten(0, (self.rows, self.lanes)))
            else:
                x = column.index_select(0, cells.view(-1)).view(cells.shape + column.shape[1:])
            if field != "traj_ids" and x.dtype is not torch.bool:
                x = x != 0
            if column.ndim > 1:  # One per agent: the environment ends when they all have.
                if field == "traj_ids":
                    x = x[..., 0]
                else:
                    x = x.any(-1) if field == "mask" else x.all(-1)
            flags[field] = x
        return flags

    def span(self, steps: Tensor | None = None, before: int = 0, after: int = 0) -> Span:
        """The rule around 1-D ``steps``, as ``[before + 1 + after, len(steps)]``, or everywhere.

        What lies outside the ring counts as masked.
        """
        if steps is None:
            flags = self.flags(None)
            inside = torch.ones(self.length, self.lanes, dtype=torch.bool, device=self.device)
        else:
            lanes = self.lanes
            offsets = torch.arange(-before * lanes, (after + 1) * lanes, lanes, device=self.device)
            around = offsets.unsqueeze(1) + steps
            held = around.clamp(0, self.size - 1)
            flags, inside = self.flags(self.cells(held)), held == around
        flags["mask"] = flags["mask"] & inside if "mask" in flags else inside
        return Span.of(flags)

    def survey(
        self, steps: Tensor | None = None, before: int = 0, after: int = 0
    ) -> tuple[Span, Tensor]:
        """``span``, and which of its steps are usable: unmasked, with their past and future."""
        span = self.span(steps, before + self.reach, after + max(self.horizon - 1, 0))
        usable = span.valid(self.reach, self.horizon)
        if steps is None or len(usable) == before + 1 + after:
            return span, usable
        stop = self.reach + before + 1 + after
        return span.rows(self.reach, stop), usable[self.reach : stop]

    def usable(self, steps: Tensor | None = None) -> Tensor:
        """Which of ``steps`` are usable; by default, of all steps in order."""
        if self.all_usable:
            if steps is None:
                return torch.ones(self.size, dtype=torch.bool, device=self.device)
            return (steps >= 0) & (steps < self.size)
        if steps is None:
            return self.survey()[1].reshape(-1)
        return self.survey(steps.reshape(-1))[1].view(steps.shape)

    def mark_starts(self, waiting: Tensor) -> Tensor:
        """Derives episode starts for unwrapped data. See ``episode_starts`` for ``waiting``."""
        if "is_init" in self.flag_paths or not self.length:
            return waiting
        span = self.span()
        mask = span.mask if "mask" in self.flag_paths else None
        start, waiting = episode_starts(span.done, mask, waiting)
        self.marks["start"] = start.reshape(-1)
        return waiting

    def put_mask(self, leaves: Leaves, mask: Tensor) -> None:
        """Clears the mask among ``leaves`` where ``mask`` is False, or adds it."""
        path = self.flag_paths.get("mask", path_of(self.keys, "mask"))
        if path in leaves:
            stored = leaves[path].bool()
            mask = stored & spread(mask, stored)
        leaves[path] = mask
