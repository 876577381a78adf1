"""Appending steps. Until it publishes them, a write touches only rows that are not held."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.kernels import CUT, SEVERED, START, plain, refuse_capture
from torchrl_traj.schema import CUT_KEY, MARKS, Groups, Leaves, Path, moved, show, under
from torchrl_traj.store._columns import Columns, first_layout
from torchrl_traj.store._pool import Kept
from torchrl_traj.store._published import Published, head_of
from torchrl_traj.store._values import Counters
from torchrl_traj.store._write import Write, WritePlan, check_first, check_size, check_windows
from torchrl_traj.timeline import Table, jump_before

_NONE: Mapping[Path, bool] = {}
_EARLY_WRITES = 8  # So many are checked for a missing ``continues=False``.


class Appending(Published):
    _warned = False

    def allocate(
        self, likes: Leaves, groups: Groups, scores: Mapping[Path, bool] = _NONE
    ) -> Columns:
        """Gives an empty store columns like these ``[T, lanes, ...]`` tensors."""
        layout = first_layout(self.storage, self.settings, likes, groups, scores)
        if self._sharing is not None:
            compat.share_contents(self.storage)
        if self.writer.tracks_generations and not self.now.layout:
            self._generations(layout).fill_(-1)
        return self._adopt(layout)

    def _columns_for(self, write: Write, scores: Mapping[Path, bool]) -> Columns:
        """Checks a first write, or the first since a clear, and allocates for it if need be."""
        columns, contents = self.current(), compat.contents(self.storage)
        lanes = None if contents is None else contents.shape[1]
        check_size(write, self.settings, self.storage.max_size, lanes)
        ring = write.ring(self.settings)
        if columns is not None and not self.columns_may_change:
            columns.plan(write, self.settings)
            check_windows(ring)
            return columns
        check_first(ring.table, self.settings)
        check_windows(ring)
        likes = {p: ring.table.leaves[p] for p in ring.table.stored if p != CUT_KEY}
        if columns is not None and set(likes) == set(columns.table.stored):
            return columns
        return self.allocate(
            likes, write.groups, {**scores, **dict.fromkeys(under(likes, [(MARKS,)]), True)}
        )

    def append(
        self,
        write: Write,
        continues: bool = True,
        new_rollout: bool = True,
        starts: Tensor | bool | None = None,
        scores: Mapping[Path, bool] = _NONE,
    ) -> Tensor:
        """Stores steps after the newest, and returns their ``[steps * lanes, 2]`` (row, lane).

        Args:
            starts: for steps from another ring, which of ``[steps, lanes]`` start an episode, or
                whether the first ones do.
            scores: of a first write, the columns that later ones may leave out, as
                ``first_layout`` takes them.
        """
        columns = self.readable_columns()
        if columns is None or not self.now.written:
            columns = self._columns_for(write, scores)
        refuse_capture(columns.table.device, "A write")
        plan = columns.plan(write, self.settings)
        readable, steps, rows = plan.readable(write), plan.steps, columns.layout.rows
        kept: dict[Path, Kept | None] = {}
        if columns.pools:
            kept, columns = self._prepare_pools(write, plan, readable, columns)
            plan = columns.plan(write, self.settings)

        ager, now = columns.table.age_keeper.ager, self.now
        follows = now.first < now.written and not isinstance(starts, bool)

        # The rows that will be overwritten leave first, so an interrupted write shows no garbage.
        begin, row = now.written, now.written % rows
        if begin + steps - rows > now.first:
            self._publish(now := Counters(begin + steps - rows, now.changes + 1, *now[2:]))
            self._cursors.touch()
        severed = not continues and now.first < begin
        index = plan.writer(plan.sources(readable), row, steps)
        for path, found in kept.items():
            head, keeper = head_of(now, columns.table), columns.pools[path]
            if found is None:
                assert plan.keeper is not None
                keeper.keep_on_card(
                    plan.keeper, plan.copies[path], readable[path], row, steps, head
                )
            else:
                keeper.keep(found, plan.grid(write, readable, path)[-1], row, steps, head)
        begins = starts if isinstance(starts, bool) else starts is None and not begin
        marked = starts is not None or CUT_KEY in readable
        told = _mark(columns.table, row, write, starts) if marked else 0
        ager(row, steps, follows, told, SEVERED * severed | START * begins)
        if columns.stale:
            columns.mark_stale(row, steps, plan.omitted)
        if self.writer.tracks_generations:
            self._generations(columns.layout)[
                torch.arange(row, row + steps, device="cpu") % rows
            ] += 1
        first, rollouts, limit = now.first, now.rollouts, self.settings.max_rollouts
        if new_rollout or not rollouts:
            columns.begins[rollouts % (rows + 1)] = begin
            rollouts += 1
            if limit is not None and limit <= min(rollouts, rows):
                first = max(first, int(columns.begins[(rollouts - limit) % (rows + 1)]))
        has_cuts = int(now.has_cuts or severed or CUT_KEY in readable)
        after = Counters(
            first, now.changes + 1, begin + steps, now.total + steps, now.write_count + steps,
            rollouts, now.writes + 1, 1 - now.parity, has_cuts, 0, *now[10:],
        )  # fmt: skip
        try:
            self._publish(after)
            self.move_cursors()
        except BaseException:
            self.move_cursors()
            raise
        return index

    def _prepare_pools(
        self, write: Write, plan: WritePlan, readable: Leaves, columns: Columns
    ) -> tuple[dict[Path, Kept | None], Columns]:
        """Makes room in each pool, and finds its new entries unless a kernel will do that."""
        head, on_card = head_of(self.now, columns.table), plan.keeper is not None
        kept: dict[Path, Kept | None] = dict.fromkeys(columns.pools)
        pools = dict(columns.layout.pools)
        for path, keeper in columns.pools.items():
            if not (on_card and keeper.has_room(head, plan.steps)):
                present, following = [plan.grid(write, readable, p) for p in (path[1:], path)]
                follows = head if plan.steps < columns.layout.rows else head._replace(length=0)
                found = kept[path] = keeper.compare(follows, present, following)
                pools[path] = keeper.resized_for(head, len(found.positions), on_card)
        if pools != columns.layout.pools:
            columns = self._adopt(columns.layout.successor(pools=pools))
        return kept, columns

    def check_seam(self, write: Write) -> None:
        """Warns once if an early write is linked to the one before, but does not continue it."""
        early = self.now.writes <= _EARLY_WRITES and not self._warned
        if early and (path := jump_before(self.ring(), write.steps)) is not None:
            self._warned = True
            warnings.warn(
                f"This write is linked to the one before, but its first {show(path)} is not "
                "that one's last next observation. If it is a separate rollout, pass "
                "continues=False, or record is_init or trajectory ids.",
                stacklevel=5,
            )


def _mark(table: Table, row: int, write: Write, starts: Tensor | bool | None) -> int:
    """Marks the cuts and starts that come with a write at ``row``. Returns which bits it set."""
    told = {START: starts} if isinstance(starts, Tensor) else {}
    if CUT_KEY in write.leaves:
        told[CUT] = write.grid(CUT_KEY).reshape(write.steps, write.lanes) != 0
    for bit, where in told.items():
        ages = table.age_keeper.ages
        cells = plain.cells_in_rows(ages, row, write.steps)
        ages.marks[cells] = plain.with_bit(ages.marks[cells], bit, moved(where, table.device))
    return sum(told)
