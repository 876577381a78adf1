"""Appends steps to the store of a ``TrajectoryBuffer``.

A write touches only rows that the store does not count as held, and makes them visible at its end
by publishing new ``Counters``. So an interrupted write leaves no half-written step in sight. Its
*seam* is where it meets the write before.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from types import MappingProxyType

import torch
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import before_call
from torchrl_traj.kernels.jobs import Comparer
from torchrl_traj.kernels.operands import CUT_AFTER, CUT_AS_ASKED, CUT_BEFORE, START, Seam
from torchrl_traj.keys import (
    CUT_KEY,
    REWRITTEN,
    Path,
)
from torchrl_traj.ring.table import Table
from torchrl_traj.store.checks import (
    Write,
    check_first,
    check_size,
    check_windows,
)
from torchrl_traj.store.columns import Columns
from torchrl_traj.store.once import Kept, Placed
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.plan import WritePlan
from torchrl_traj.store.values import Counters, head_of
from torchrl_traj.tensors import (
    Leaves,
    moved,
    under,
)


def append(
    store: OwnStore,
    write: Write,
    plan: WritePlan | None = None,
    continues: bool | None = True,
    new_rollout: bool = True,
    *,
    starts: Tensor | bool | None = None,
    scores: Mapping[Path, bool] = MappingProxyType({}),
) -> Tensor:
    """Stores steps after the newest, and returns their ``[steps * lanes, 2]`` (row, lane).

    Args:
        plan: the plan for this kind of write, if the caller has looked it up under the same
            lock.
        continues: True lets the flags alone decide the links at the seam, and False cuts them
            all. None cuts them in the lanes whose observations do not continue the newest row.
        new_rollout: whether these steps begin a rollout, and do not extend the last one.
        starts: for steps from another ring, ``[steps, lanes]`` flags of those that start an
            episode, or one bool that says whether the first row does.
        scores: for a first write, the columns that later writes may leave out, each with its
            ``Column.optional``.
    """
    prepared = _prepare(store, write, plan, starts, scores)
    counters = store.counters
    # The ages go on from the row before, even if a write of the whole ring then replaces that row.
    follows_a_row = counters.oldest_row < counters.next_row and not isinstance(starts, bool)
    _release_rows_to_overwrite(store, prepared.plan)
    _copy_steps(store, prepared)
    _link_steps(store.counters, prepared, continues, starts, follows_a_row)
    _publish_steps(store, prepared.columns, prepared.plan.steps, new_rollout)
    return prepared.coordinates


@dataclass(slots=True)
class _Prepared:
    """A write for which everything that can fail has been done."""

    write: Write
    plan: WritePlan
    columns: Columns
    readable: Leaves  # The write's tensors, with copies of those that a kernel cannot read.
    pooled: dict[Path, Placed | None]  # See ``_prepare_pools``.
    marks: tuple[Tensor, int] | None  # See ``_given_marks``.
    comparer: Comparer | None  # It finds the lanes whose observations jump at the seam.
    row: int  # The physical row that the first step goes to.
    coordinates: Tensor  # The copy kernel fills it with each step's row and lane.


def _prepare(
    store: OwnStore,
    write: Write,
    plan: WritePlan | None,
    starts: Tensor | bool | None,
    scores: Mapping[Path, bool],
) -> _Prepared:
    """Checks, converts and allocates. If this raises, the store holds the steps that it held."""
    plan = plan or _checked_plan(store, write, scores)
    if (readable := plan.readable(write)) is None:
        write = write.copied()
        plan = _checked_plan(store, write, scores)
        readable = plan.readable(write)
    columns = store.columns
    assert columns is not None and readable is not None
    if columns.seams.is_on_gpu:
        before_call(columns.table.device, "A write")
    pooled: dict[Path, Placed | None] = {}
    if columns.pools:
        pooled, columns = _prepare_pools(store, write, plan, readable, columns)
        plan = columns.plans.plan_for(write)
    table, counters = columns.table, store.counters
    if counters.is_dataset and counters.rows_held + plan.steps > table.rows:
        raise too_small((counters.next_row + plan.steps) * table.lanes, store)
    for path in table.texts:
        store.arrays.strings.note(write.grid(path), write.strings, counters.rows_written)
    has_marks = starts is not None or CUT_KEY in readable
    marks = _given_marks(table, write, starts) if has_marks else None
    was_edited = counters.change_count != counters.change_count_at_last_write
    comparer = columns.comparer_after_edits(counters) if was_edited else columns.comparer
    row = counters.next_row % table.rows
    coordinates = plan.like_index.new_empty(plan.steps * table.lanes, 2)
    return _Prepared(write, plan, columns, readable, pooled, marks, comparer, row, coordinates)


def _release_rows_to_overwrite(store: OwnStore, plan: WritePlan) -> None:
    """Drops the rows that the write will replace, so that nobody can read them half written."""
    counters = store.counters
    oldest_row = counters.next_row + plan.steps - plan.table.rows
    if oldest_row > counters.oldest_row:
        store.publish(counters.with_oldest_row(oldest_row))


def _copy_steps(store: OwnStore, prepared: _Prepared) -> None:
    """Fills the new rows of every column, and updates the pools, stale flags and generations."""
    plan, columns, row = prepared.plan, prepared.columns, prepared.row
    sources = [*map(prepared.readable.__getitem__, plan.copied), *plan.blanks]
    plan.writer(sources, row, plan.steps, prepared.coordinates)
    if prepared.pooled:
        _fill_pools(prepared, store.counters)
    if columns.stale:
        columns.mark_stale(row, plan.steps, plan.omitted)
    if store.tracks_generations:
        generations = store.generations(columns.layout)
        generations[row : row + plan.steps] += 1
        generations[: max(row + plan.steps - columns.table.rows, 0)] += 1


def _link_steps(
    counters: Counters,
    prepared: _Prepared,
    continues: bool | None,
    starts: Tensor | bool | None,
    follows_a_row: bool,
) -> None:
    """Applies the boundary rule to the new rows, and to their seam with the row before them."""
    columns, row, comparer = prepared.columns, prepared.row, prepared.comparer
    has_seam = counters.oldest_row < counters.next_row  # The row before is still held.
    jumps = comparer(row) if comparer and has_seam and continues is None else None
    first_marks = CUT_BEFORE | CUT_AS_ASKED if has_seam and continues is False else 0
    if starts is True or (starts is None and not counters.next_row):
        first_marks |= START
    plan, given_bits = prepared.plan, 0
    if prepared.marks is not None:
        marks, given_bits = prepared.marks
        plain.fill_rows(plan.table.age_source.ages.marks.view(plan.table.rows, -1), row, marks)
    seam = Seam(jumps, columns.seams.tally)
    plan.age_updater(row, plan.steps, follows_a_row, given_bits, first_marks, seam)


def _publish_steps(store: OwnStore, columns: Columns, steps: int, new_rollout: bool) -> None:
    """Makes the new rows visible, by one assignment of the counters."""
    after, table = _counters_after(store, columns, steps, new_rollout), columns.table
    try:
        store.publish(after)
        store.move_cursors()
    except BaseException:
        store.move_cursors()
        raise
    if columns.seams.is_on_gpu:
        columns.seams.note_written(after.next_row * table.lanes, store.size)
    if table.texts:
        store.arrays.strings.release(head_of(after, table).serial)


def _checked_plan(store: OwnStore, write: Write, scores: Mapping[Path, bool]) -> WritePlan:
    """Checks a write and returns its plan. For a first write, it also allocates the columns."""
    columns = store.sync_columns()
    if columns is None or not store.counters.next_row:
        columns = _columns_for(store, write, scores)
    return columns.plans.plan_for(write)


def too_small(needed: int, store: OwnStore, outcome: str = "") -> ValueError:
    """Returns the error for steps that would overwrite episodes which are meant to stay.

    ``outcome`` is a sentence that says what has been stored, if anything.
    """
    cause = "from_episodes chose a capacity of" if store.counters.is_dataset else "the capacity is"
    return ValueError(
        f"These steps need a capacity of at least {needed}, but {cause} {store.storage.max_size}, "
        f"so they would overwrite episodes. {outcome}Build the buffer with a larger capacity=."
    )


def _counters_after(store: OwnStore, columns: Columns, steps: int, new_rollout: bool) -> Counters:
    """Returns the counters to publish after a write, and records where a new rollout begins."""
    counters = store.counters
    first, rollouts = counters.oldest_row, counters.rollout_count
    if new_rollout or not rollouts:
        limit, rows = store.settings.max_rollouts, columns.layout.rows
        columns.begins[rollouts % (rows + 1)] = counters.next_row
        rollouts += 1
        if limit is not None and limit <= min(rollouts, rows):
            first = max(first, int(columns.begins[(rollouts - limit) % (rows + 1)]))
    return counters._replace(
        oldest_row=first,
        next_row=counters.next_row + steps,
        rows_written=counters.rows_written + steps,
        torchrl_write_count=counters.torchrl_write_count + steps,
        rollout_count=rollouts,
        write_calls=counters.write_calls + 1,
        change_count=counters.change_count + 1,
        change_count_at_last_write=counters.change_count + 1,
        had_dummy_write=False,
    )


def _columns_for(store: OwnStore, write: Write, scores: Mapping[Path, bool]) -> Columns:
    """Checks a first write, or the first since a clear, and allocates for it if need be."""
    columns, contents = store.catch_up(), compat.contents(store.storage)
    lanes = None if contents is None else contents.shape[1]
    check_size(write, store.settings, store.storage.max_size, lanes)
    ring = write.ring(store.settings)
    if columns is not None and not store.columns_may_change:
        columns.plans.plan_for(write)
        check_windows(ring)
        return columns
    check_first(ring.table, store.settings)
    check_windows(ring)
    templates = {p: ring.table.leaves[p] for p in ring.table.stored if p != CUT_KEY}
    if columns is not None and set(templates) == set(columns.table.stored):
        return columns
    return store.allocate(
        templates, write.groups, {**scores, **dict.fromkeys(under(templates, [(REWRITTEN,)]), True)}
    )


def _prepare_pools(
    store: OwnStore, write: Write, plan: WritePlan, readable: Leaves, columns: Columns
) -> tuple[dict[Path, Placed | None], Columns]:
    """Makes room in each ``store_once`` pool, and finds the entries that the write adds to it.

    It returns those entries by key, with None where a GPU kernel will find them. It also returns
    the columns, which are new ones if a pool was resized.
    """
    head, on_gpu = head_of(store.counters, columns.table), plan.pool_writer is not None
    kept: dict[Path, Kept | None] = dict.fromkeys(columns.pools)
    pools = dict(columns.layout.pools)
    for path, pool in columns.pools.items():
        if not (on_gpu and pool.has_room(head, plan.steps)):
            present, following = [plan.grid(write, readable, p) for p in (path[1:], path)]
            follows = head if plan.steps < columns.layout.rows else head._replace(length=0)
            found = kept[path] = pool.compare(follows, present, following)
            pools[path] = pool.resized_for(head, len(found.positions), on_gpu)
    if pools != columns.layout.pools:
        columns = store.adopt(columns.layout.successor(pools=pools))
    row = store.counters.next_row % columns.layout.rows
    return {path: x and columns.pools[path].placed(x, row) for path, x in kept.items()}, columns


def _given_marks(
    table: Table, write: Write, starts: Tensor | bool | None
) -> tuple[Tensor, int] | None:
    """Returns the cuts and episode starts that come with a write, or None if it has neither.

    The result is a byte of bits for each of ``[steps, lanes]``, and a mask of the bits in use.
    """
    bits = {START: starts} if isinstance(starts, Tensor) else {}
    if CUT_KEY in write.leaves:
        bits[CUT_AFTER] = write.grid(CUT_KEY).reshape(write.steps, write.lanes) != 0
    if not bits:
        return None
    marks = [moved(where, table.device).to(torch.uint8) * bit for bit, where in bits.items()]
    return reduce(torch.bitwise_or, marks), sum(bits)


def _fill_pools(prepared: _Prepared, counters: Counters) -> None:
    """Stores the write's next entries in the ``store_once`` pools."""
    columns, plan, readable, row = prepared.columns, prepared.plan, prepared.readable, prepared.row
    head, write = head_of(counters, columns.table), prepared.write
    for path, placed in prepared.pooled.items():
        pool = columns.pools[path]
        if placed is None:
            assert plan.pool_writer is not None
            pool.keep_on_gpu(
                plan.pool_writer, plan.copies[path], readable[path], row, plan.steps, head
            )
        else:
            pool.keep(placed, plan.grid(write, readable, path)[-1], row, plan.steps, head)
