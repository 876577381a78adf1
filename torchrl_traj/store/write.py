"""Appending steps. Until it publishes them, a write touches only rows that are not held."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from types import MappingProxyType

import torch
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import before_call
from torchrl_traj.kernels.operands import CUT_AFTER, CUT_BEFORE, START
from torchrl_traj.keys import CUT_KEY, REWRITTEN, Path
from torchrl_traj.ring.table import Table
from torchrl_traj.store.checks import Write, WritePlan, check_first, check_size, check_windows
from torchrl_traj.store.columns import Columns
from torchrl_traj.store.once import Kept, Placed
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.values import Counters, head_of
from torchrl_traj.tensors import Leaves, moved, under


def append(
    store: OwnStore,
    write: Write,
    *,
    continues: bool | None = True,
    new_rollout: bool = True,
    starts: Tensor | bool | None = None,
    scores: Mapping[Path, bool] = MappingProxyType({}),
) -> Tensor:
    """Stores steps after the newest, and returns their ``[steps * lanes, 2]`` (row, lane).

    Args:
        continues: None links the lanes in which the write's observations continue the newest row.
        starts: for steps from another ring, which of ``[steps, lanes]`` start an episode, or
            whether the first ones do.
        scores: of a first write, the columns that later ones may leave out, as ``first_layout``
            takes them.
    """
    # 1. All that can fail: checks, conversions, and room for the entries of ``store_once``.
    columns = store.readable_columns()
    if columns is None or not store.now.written:
        columns = _columns_for(store, write, scores)
    before_call(columns.table.device, "A write")
    plan = columns.plan(write, store.settings)
    if plan.needs_a_copy(write):
        write = write.copied()
        plan = columns.plan(write, store.settings)
    sources = plan.readable(write)
    kept: dict[Path, Placed | None] = {}
    if columns.pools:
        kept, columns = _prepare_pools(store, write, plan, sources, columns)
        plan = columns.plan(write, store.settings)
    for path in columns.table.texts:
        store.arrays.strings.note(write.grid(path), write.strings, store.now.total)
    make_ages = columns.table.age_keeper.ager
    comparer = columns.comparer(store.now) if continues is None else None
    marks, marked = _given_marks(columns.table, write, starts)
    index = plan.new_index()
    # 2. The rows that will be overwritten leave, so that an interrupted write shows no garbage.
    steps, rows, begin = plan.steps, columns.layout.rows, store.now.written
    follows = store.now.first < begin and not isinstance(starts, bool)
    if begin + steps - rows > store.now.first:
        if store.now.is_dataset:
            raise too_small((begin + steps) * columns.layout.lanes, store)
        store.release_rows(begin + steps - rows)
    now, row = store.now, begin % rows
    has_seam = now.first < begin
    severed = has_seam and continues is False
    # 3. The steps, and their ages.
    plan.writer(plan.sources(sources), row, steps, index)
    for path, found in kept.items():
        head, pool = head_of(now, columns.table), columns.pools[path]
        if found is None:
            assert plan.keeper is not None
            pool.keep_on_card(plan.keeper, plan.copies[path], sources[path], row, steps, head)
        else:
            pool.keep(found, plan.grid(write, sources, path)[-1], row, steps, head)
    begins_episode = starts if isinstance(starts, bool) else starts is None and not begin
    if marks is not None:
        plain.fill_rows(columns.table.age_keeper.ages.marks.view(rows, -1), row, marks)
    first_marks = CUT_BEFORE * severed | START * begins_episode
    seam = columns.seams.at(row, comparer if has_seam else None)
    make_ages(row, steps, follows, marked, first_marks, seam)
    if columns.stale:
        columns.mark_stale(row, steps, plan.omitted)
    if store.tracks_generations:
        generations = store.generations(columns.layout)
        generations[row : row + steps] += 1
        generations[: max(row + steps - rows, 0)] += 1
    # 4. The new counters.
    after = _counters_after(store, columns, steps, new_rollout)
    try:
        store.publish(after)
        store.move_cursors()
    except BaseException:
        store.move_cursors()
        raise
    columns.seams.note_written(after.written * columns.layout.lanes)
    if columns.table.texts:
        store.arrays.strings.release(head_of(after, columns.table).serial)
    return index


def too_small(needed: int, store: OwnStore, outcome: str = "") -> ValueError:
    """For steps that would overwrite episodes which are meant to stay."""
    cause = (
        "from_episodes made this buffer just large enough for" if store.now.is_dataset else "it is"
    )
    return ValueError(
        f"These steps need a capacity of at least {needed}, but {cause} {store.storage.max_size}, "
        f"so they would overwrite episodes. {outcome}Build the buffer with a larger capacity=."
    )


def _counters_after(store: OwnStore, columns: Columns, steps: int, new_rollout: bool) -> Counters:
    """Also notes where a new rollout begins."""
    now, limit, rows = store.now, store.settings.max_rollouts, columns.layout.rows
    first, rollouts = now.first, now.rollouts
    if new_rollout or not rollouts:
        columns.begins[rollouts % (rows + 1)] = now.written
        rollouts += 1
        if limit is not None and limit <= min(rollouts, rows):
            first = max(first, int(columns.begins[(rollouts - limit) % (rows + 1)]))
    return now._replace(
        first=first,
        changes=now.changes + 1,
        written=now.written + steps,
        total=now.total + steps,
        write_count=now.write_count + steps,
        rollouts=rollouts,
        writes=now.writes + 1,
        parity=1 - now.parity,
        last_write=now.changes + 1,
        primed=0,
    )


def _columns_for(store: OwnStore, write: Write, scores: Mapping[Path, bool]) -> Columns:
    """Checks a first write, or the first since a clear, and allocates for it if need be."""
    columns, contents = store.current(), compat.contents(store.storage)
    lanes = None if contents is None else contents.shape[1]
    check_size(write, store.settings, store.storage.max_size, lanes)
    ring = write.ring(store.settings)
    if columns is not None and not store.columns_may_change:
        columns.plan(write, store.settings)
        check_windows(ring)
        return columns
    check_first(ring.table, store.settings)
    check_windows(ring)
    likes = {p: ring.table.leaves[p] for p in ring.table.stored if p != CUT_KEY}
    if columns is not None and set(likes) == set(columns.table.stored):
        return columns
    return store.allocate(
        likes, write.groups, {**scores, **dict.fromkeys(under(likes, [(REWRITTEN,)]), True)}
    )


def _prepare_pools(
    store: OwnStore, write: Write, plan: WritePlan, readable: Leaves, columns: Columns
) -> tuple[dict[Path, Placed | None], Columns]:
    """Makes room in each pool, and finds its new entries unless a kernel will do that."""
    head, on_card = head_of(store.now, columns.table), plan.keeper is not None
    kept: dict[Path, Kept | None] = dict.fromkeys(columns.pools)
    pools = dict(columns.layout.pools)
    for path, pool in columns.pools.items():
        if not (on_card and pool.has_room(head, plan.steps)):
            present, following = [plan.grid(write, readable, p) for p in (path[1:], path)]
            follows = head if plan.steps < columns.layout.rows else head._replace(length=0)
            found = kept[path] = pool.compare(follows, present, following)
            pools[path] = pool.resized_for(head, len(found.positions), on_card)
    if pools != columns.layout.pools:
        columns = store.adopt(columns.layout.successor(pools=pools))
    row = store.now.written % columns.layout.rows
    return {path: x and columns.pools[path].placed(x, row) for path, x in kept.items()}, columns


def _given_marks(
    table: Table, write: Write, starts: Tensor | bool | None
) -> tuple[Tensor | None, int]:
    """The ``[steps, lanes]`` cuts and starts that come with a write, and which bits they are."""
    bits = {START: starts} if isinstance(starts, Tensor) else {}
    if CUT_KEY in write.leaves:
        bits[CUT_AFTER] = write.grid(CUT_KEY).reshape(write.steps, write.lanes) != 0
    if not bits:
        return None, 0
    marks = [moved(where, table.device).to(torch.uint8) * bit for bit, where in bits.items()]
    return reduce(torch.bitwise_or, marks), sum(bits)
