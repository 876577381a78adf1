"""Appending steps. Until it publishes them, a write touches only rows that are not held."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Hashable, Mapping
from functools import reduce
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import before_call, hard_flag, is_bare_memory, on_backend
from torchrl_traj.kernels.jobs import Copy, PoolWriter, Writer
from torchrl_traj.kernels.operands import CUT_AFTER, CUT_AS_ASKED, CUT_BEFORE, START, Seam
from torchrl_traj.keys import (
    CUT_KEY,
    END_FLAGS,
    REWRITTEN,
    Path,
    show,
)
from torchrl_traj.ring.ring import rollout_ring
from torchrl_traj.ring.table import Table
from torchrl_traj.store.base import blank
from torchrl_traj.store.checks import (
    Write,
    check_first,
    check_size,
    check_texts,
    check_windows,
)
from torchrl_traj.store.columns import Columns
from torchrl_traj.store.once import Kept, Placed
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.values import Counters, Settings, head_of
from torchrl_traj.tensors import (
    Leaves,
    check_fits,
    check_keys,
    differs,
    group_shape,
    moved,
    under,
)

_MOST_PLANS = 128  # Writes of ever new lengths must not fill the memory.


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
        plan: that of this kind of write, if the caller has looked it up under the same lock.
        continues: None links the lanes in which the write's observations continue the newest row.
        starts: for steps from another ring, which of ``[steps, lanes]`` start an episode, or
            whether the first ones do.
        scores: of a first write, the columns that later ones may leave out, as ``first_layout``
            takes them.
    """
    # 1. All that can fail: checks, conversions and allocations.
    plan = plan or plan_for(store, write, scores)
    if (readable := plan.readable(write)) is None:
        write = write.copied()
        plan = plan_for(store, write, scores)
        readable = plan.readable(write)
    columns = store.columns
    assert columns is not None and readable is not None
    if columns.seams.is_remote:
        before_call(columns.table.device, "A write")
    pooled: dict[Path, Placed | None] = {}
    if columns.pools:
        pooled, columns = _prepare_pools(store, write, plan, readable, columns)
        plan = _plan(columns, write, store.settings)
    table, now, steps = columns.table, store.now, plan.steps
    if now.is_dataset and now.written + steps - now.first > table.rows:
        raise too_small((now.written + steps) * table.lanes, store)
    for path in table.texts:
        store.arrays.strings.note(write.grid(path), write.strings, now.total)
    has_marks = starts is not None or CUT_KEY in readable
    marks, given_bits = _given_marks(table, write, starts) if has_marks else (None, 0)
    comparer = plan.comparer if now.changes == now.last_write else columns.comparer_after_edits(now)
    index = plan.like_index.new_empty(steps * table.lanes, 2)

    # 2. The rows that will be overwritten leave, so that an interrupted write shows no garbage.
    begin, row = now.written, now.written % table.rows
    # The ages go on from the row before, even if a write of the whole ring then replaces it.
    follows = now.first < begin and not isinstance(starts, bool)
    if begin + steps - table.rows > now.first:
        now = now._replace(first=begin + steps - table.rows)
        store.publish(now)

    # 3. The steps, and what goes with them.
    plan.writer([*map(readable.__getitem__, plan.copied), *plan.blanks], row, steps, index)
    if pooled:
        _fill_pools(columns, pooled, write, plan, readable, now)
    if columns.stale:
        columns.mark_stale(row, steps, plan.omitted)
    if store.tracks_generations:
        generations = store.generations(columns.layout)
        generations[row : row + steps] += 1
        generations[: max(row + steps - table.rows, 0)] += 1

    # 4. Their links. The seam is cut in the lanes that ``comparer`` finds to jump, or in all.
    has_seam = now.first < begin  # The row before is still held.
    jumps = comparer(row) if comparer and has_seam and continues is None else None
    first_marks = CUT_BEFORE | CUT_AS_ASKED if has_seam and continues is False else 0
    if starts is True or (starts is None and not begin):
        first_marks |= START
    if marks is not None:
        plain.fill_rows(table.age_keeper.ages.marks.view(table.rows, -1), row, marks)
    seam = Seam(jumps, columns.seams.tally)
    plan.ager(row, steps, follows, kept=given_bits, first=first_marks, seam=seam)

    # 5. The new counters.
    after = _counters_after(store, columns, steps, new_rollout)
    try:
        store.publish(after)
        store.move_cursors()
    except BaseException:
        store.move_cursors()
        raise
    if columns.seams.is_remote:
        columns.seams.note_written(after.written * table.lanes, store.size)
    if table.texts:
        store.arrays.strings.release(head_of(after, table).serial)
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
        _plan(columns, write, store.settings)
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
    head, on_gpu = head_of(store.now, columns.table), plan.keeper is not None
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


def _fill_pools(
    columns: Columns,
    kept: dict[Path, Placed | None],
    write: Write,
    plan: WritePlan,
    readable: Leaves,
    now: Counters,
) -> None:
    head, row = head_of(now, columns.table), now.written % columns.table.rows
    for path, placed in kept.items():
        pool = columns.pools[path]
        if placed is None:
            assert plan.keeper is not None
            pool.keep_on_gpu(plan.keeper, plan.copies[path], readable[path], row, plan.steps, head)
        else:
            pool.keep(placed, plan.grid(write, readable, path)[-1], row, plan.steps, head)


# Plans: all checks of keys, shapes and dtypes run once for each kind of write.


def plan_for(store: OwnStore, write: Write, scores: Mapping[Path, bool]) -> WritePlan:
    """Checks a write. For a first one, it also allocates the columns."""
    columns = store.readable_columns()
    if columns is None or not store.now.written:
        columns = _columns_for(store, write, scores)
    return _plan(columns, write, store.settings)


class LastWrite(NamedTuple):
    """How to store a TensorDict that is like the last one, which needed no conversion."""

    kind: object  # see ``compat.tensors_and_kind``
    single: bool  # It came to ``add``.
    paths: list[Path]
    form: Write  # without its tensors
    plan: WritePlan


def remember(store: OwnStore, write: Write, kind: object, single: bool) -> None:
    assert store.columns is not None
    plan = _plan(store.columns, write, store.settings)
    form = write._replace(leaves={})
    store.columns.last_kind = LastWrite(kind, single, list(write.leaves), form, plan)


def _plan(columns: Columns, write: Write, settings: Settings) -> WritePlan:
    if len(columns.plans) >= _MOST_PLANS:
        columns.plans.clear()
    kind, table = _signature(write), columns.table
    if kind not in columns.plans:
        check_size(write, settings, table.rows * table.lanes, table.lanes)
        columns.plans[kind] = WritePlan(write, columns)
    return columns.plans[kind]


def _signature(write: Write) -> Hashable:
    """All that a ``WritePlan`` depends on."""
    kinds = [
        (type(x), x.shape, x.stride(), x.dtype, x.device, x.is_neg()) for x in write.leaves.values()
    ]
    layout = write.batch, write.time_dim, write.flat_lanes
    return *layout, *write.leaves, *write.groups.items(), *kinds


class WritePlan:
    """Checks the keys, shapes and dtypes of one kind of write, and plans its copies."""

    def __init__(self, write: Write, columns: Columns) -> None:
        table, scores = columns.table, columns.stale
        self.ager, self.comparer = table.age_keeper.ager, columns.seams.comparer()
        given = [path for path in write.leaves if path not in table.rebuilt and path != CUT_KEY]
        given = [path for path in given if path[0] != REWRITTEN or table.has(path)]
        check_keys(given, table.stored, scores)
        check_texts(given, write.groups, table.texts)
        self.table, self.steps = table, write.steps
        self.copied = [path for path in given if path not in table.pools]
        self._converted: list[Path] = []
        self.copies: dict[Path, Copy] = {}
        for path in given:
            x, like = write.grid(path), table.like(path)
            check_fits(path, x, like, 2, 2)
            strides = x.stride()[:2]
            if not _readable(x, like) or x.data_ptr() != write.leaves[path].data_ptr():
                self._converted.append(path)
                strides = like[0].numel(), like[0, 0].numel()
            self.copies[path] = Copy(
                table.flat(path[1:] if path in table.pools else path), *strides
            )
        self._read_in_place = [
            p for p in given if p not in self._converted and table.like(p).numel()
        ]
        # The (start, end) addresses at which no source may lie, end to end: null, and the columns.
        memory = {
            x.untyped_storage() for x in table.leaves.values() if self._read_in_place and x.numel()
        }
        spans = sorted({(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in memory})
        self._forbidden = [edge for span in [(0, 1), *spans] for edge in span]
        flags = [table.flag_paths.get(field) for field in (*END_FLAGS, "mask")]
        self._float_flags = [p for p in given if p in flags and write.leaves[p].is_floating_point()]
        # The windows that come with their next ones, and the axis of time in one row of each.
        self._stacks = {
            path: 1 + len(group_shape(write.groups, path[:-1]))
            for path, stream in table.windows.items()
            if stream.length > 1 and write.time_dim is not None
            if all(p in write.leaves and write.leaves[p].is_cpu for p in (path, ("next", *path)))
        }
        self.omitted = [path for path in scores if path not in given]
        self.blanks = [
            torch.full_like(x[0], path == table.mask_path or blank(x.dtype))  # Steps are real.
            for path, x in zip(self.omitted, map(table.flat, self.omitted))
        ]
        copies = [self.copies[path] for path in self.copied]
        copies += [Copy(table.flat(path), 0, 0) for path in self.omitted]
        device, size = table.device, (table.rows, table.lanes)
        self.writer: Writer = on_backend(device, "write", lambda x: x.writer(*size, copies))
        self.like_index = torch.empty(0, dtype=torch.int64, device=device)
        self.keeper: PoolWriter | None = None
        if table.pools:
            self.keeper = on_backend(device, "write", lambda backend: backend.keeper(device))

    def readable(self, write: Write) -> Leaves | None:
        """The tensors of a write, with copies in place of those that a kernel cannot read.

        None if one is a view of the store itself, or is zeros that have no memory.
        """
        for path in self._read_in_place:
            if bisect(self._forbidden, write.leaves[path].data_ptr()) % 2:
                return None
        for path in self._float_flags:
            hard_flag(show(path), write.leaves[path])
        for path, axis in self._stacks.items():
            self._check_moves_on(write, path, axis)
        if not self._converted:
            return write.leaves
        leaves, device = dict(write.leaves), self.table.device
        for path in self._converted:
            x = write.grid(path)
            dense = torch.empty(x.shape, dtype=self.table.like(path).dtype, device=x.device)
            leaves[path] = moved(dense.copy_(x), device)
        return leaves

    def _check_moves_on(self, write: Write, path: Path, axis: int) -> None:
        """The first step's windows show if the environment was used between two rollouts."""
        now, after = [write.grid(p)[0].movedim(axis, 1) for p in (path, ("next", *path))]
        if now.shape != after.shape or not (unlike := differs(now[:, 1:], after[:, :-1])).any():
            return
        grids = {path: write.grid(path) for path in write.leaves}
        links = rollout_ring(grids, write.groups, self.table.keys).links()
        if (unlike & (links.mask & ~links.done)[0].cpu()).any():
            raise ValueError(
                f"The first step's next {show(path)} does not go on from its own, so the buffer "
                "would rebuild other windows than the policy saw. Was the environment stepped "
                "between two rollouts? Evaluate in an environment of its own."
            )

    def grid(self, write: Write, readable: Leaves, path: Path) -> Tensor:
        """One of the ``readable`` tensors as ``[steps, lanes, ...]``."""
        return readable[path] if path in self._converted else write.grid(path)


def _readable(x: Tensor, like: Tensor) -> bool:
    """Whether each step's entry of ``x`` lies in memory as it will in the column ``like``."""
    alike = x.dtype is like.dtype and x.device == like.device and (x.is_cpu or x.is_cuda)
    lazy = x.is_neg() or x.is_complex()  # Its memory may hold the negative, or the conjugate.
    return alike and not lazy and is_bare_memory(x) and x[0, 0].is_contiguous()
