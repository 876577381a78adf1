"""``Columns``, the arrays that a ``Layout`` describes, and the functions that make new layouts.

A *column* stores one entry of every step, shaped ``[rows, lanes, ...]``. A *score* column is one
that writes may leave out. Its rows are *stale* until they get values.
"""

from __future__ import annotations

import pathlib
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import LazyMemmapStorage, TensorStorage

from torchrl_traj import compat
from torchrl_traj.disk import reserve
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.jobs import Comparer
from torchrl_traj.keys import Path
from torchrl_traj.ring.table import Table
from torchrl_traj.store.arrays import Arrays, new_name
from torchrl_traj.store.base import blank
from torchrl_traj.store.memory import check_room
from torchrl_traj.store.once import OnceColumn
from torchrl_traj.store.plan import WritePlans
from torchrl_traj.store.priorities import Priorities
from torchrl_traj.store.seams import OWN_ADVICE, Seams
from torchrl_traj.store.values import Column, Counters, Layout, PoolLayout, Settings, unused_number
from torchrl_traj.tensors import Groups, Leaves, assemble, home_device, take_apart

_VERSION_COUNTERS = 512


class Columns:
    """Finds or creates the arrays that a layout names, and the helpers that work on them.

    Building it changes neither the store nor TorchRL's storage. ``show_in`` changes the storage.
    """

    @torch.inference_mode(False)
    def __init__(
        self, layout: Layout, arrays: Arrays, storage: TensorStorage, settings: Settings
    ) -> None:
        self.layout, rows, lanes = layout, layout.rows, layout.lanes
        shown = take_apart(compat.contents(storage))[0]
        device = next(iter(shown.values())).device
        self._shown, leaves = {}, {}
        for path, (name, shape, dtype, _, borrowed, _) in layout.columns.items():
            x = shown[path] if borrowed else arrays.get(name, (rows, lanes, *shape), dtype, device)
            x = self._shown[path] = x if x.dtype is dtype else compat.retyped(x, dtype)
            leaves[path] = x if type(x) is Tensor else x.as_subclass(Tensor)
        self.pools = {
            path: OnceColumn(arrays, pool, leaves[path[1:]]) for path, pool in layout.pools.items()
        }

        def side_array(name: str, dtype: torch.dtype) -> Tensor:
            return arrays.bare(f"ring.{name}", [rows * lanes], dtype, device)

        pools = {path: once.pool for path, once in self.pools.items()}
        self.table = Table(
            leaves,
            layout.groups,
            settings.keys,
            settings.streams,
            pools,
            side_array,
            settings.offset_windows,
            arrays.strings.read,
        )
        flags = [leaves[path] for path in self.table.rule_paths if path in leaves]
        self._flags = [x for x in flags if not x.is_inference()]
        self.note_flags()
        self.stale = {
            path: arrays.bare(f"{column.name}.stale", [rows], torch.bool)
            for path, column in layout.columns.items()
            if column.score
        }
        self._stale_rows = {path: x.numpy() for path, x in self.stale.items()}
        # The number of the first row of each rollout, at ``rollout % (rows + 1)``. The spare
        # element lets a write note its rollout without overwriting one that is still held.
        self.begins = arrays.bare("ring.begins", [rows + 1], torch.int64).numpy()
        # ``versions[version_index[path]]`` is the store's ``change_count`` at the column's last
        # edit. With very many columns, some share an index, which only causes needless work.
        self.versions = arrays.bare("ring.versions", [_VERSION_COUNTERS], torch.int64).numpy().data
        self.version_index = {
            path: number % _VERSION_COUNTERS for number, path in enumerate(leaves)
        }
        self.optional_columns = {path for path, column in layout.columns.items() if column.optional}
        self.priorities = Priorities(arrays, rows, lanes, device)
        self.seams = Seams(self.table, self.stale, arrays, OWN_ADVICE)
        self.plans = WritePlans(self.table, self.stale, settings)
        self._movable = [x for x in leaves.values() if x.is_cpu]
        self._addresses = list(map(Tensor.data_ptr, self._movable))

    @torch.inference_mode(False)
    def show_in(self, storage: TensorStorage) -> None:
        """Makes TorchRL's storage hold exactly these columns."""
        shown = take_apart(compat.contents(storage))[0]
        for path, x in self._shown.items():
            if shown.get(path) is not x:
                compat.set_column(storage, path, x)
        for path in shown.keys() - self._shown.keys():
            compat.set_column(storage, path, None)
        storage.max_size = self.layout.rows * self.layout.lanes

    def have_moved(self) -> bool:
        """Returns True if a column's address has changed, as ``share_memory_`` makes it do.

        The kernels hold addresses, so the ``Columns`` must then be built again.
        """
        return list(map(Tensor.data_ptr, self._movable)) != self._addresses

    def note_flags(self) -> None:
        """Records that the ages, which locate episode boundaries, agree with the present flags."""
        self._flag_versions = list(map(compat.version_of, self._flags))

    def flags_were_edited(self) -> bool:
        """Returns True if this process has edited a flag in place since ``note_flags``."""
        return list(map(compat.version_of, self._flags)) != self._flag_versions

    @cached_property
    def comparer(self) -> Comparer | None:
        """The kernel that compares a write's first observations with the last next ones stored.

        It serves when nothing was edited since the last write. It is None if there is nothing to
        compare.
        """
        return self.seams.comparer()

    def comparer_after_edits(self, counters: Counters) -> Comparer | None:
        """Like ``comparer``, but skips recurrent states that were edited since the last write.

        ``refresh`` replaces such states, so the next write cannot be expected to match them.
        """
        edited = [
            path
            for path in self.seams.replaceable
            if self.versions[self.version_index.get(("next", *path), self.version_index[path])]
            > counters.change_count_at_last_write
        ]
        return self.seams.comparer(tuple(edited))

    def mark_stale(self, row: int, steps: int, omitted: Collection[Path]) -> None:
        """Marks ``steps`` rows from ``row`` as stale in the ``omitted`` score columns only."""
        for path, stale in self._stale_rows.items():
            stale[row : row + steps] = stale[: max(row + steps - len(stale), 0)] = path in omitted

    def bounds(self, counters: Counters, newest: int | None = None) -> list[int]:
        """Returns the time at which each held rollout begins, followed by the number of rows held.

        With ``newest``, only that many of the newest rollouts are listed.
        """
        if not counters.rows_held:
            return [0]
        count = min(counters.rollout_count, self.layout.rows, newest or counters.rollout_count)
        begins = self.begins[
            np.arange(counters.rollout_count - count, counters.rollout_count) % len(self.begins)
        ]
        oldest = max(int(np.searchsorted(begins, counters.oldest_row, side="right")) - 1, 0)
        return [
            *(begins[oldest:] - counters.oldest_row).clip(min=0).tolist(),
            counters.rows_held,
        ]


def first_layout(
    storage: TensorStorage,
    arrays: Arrays,
    settings: Settings,
    templates: Leaves,
    groups: Groups,
    scores: Mapping[Path, bool],
) -> Layout:
    """Returns a layout whose columns are like the ``[T, lanes, ...]`` tensors in ``templates``.

    TorchRL's storage is allocated first, if need be. ``scores`` maps each column that writes may
    leave out to its ``Column.optional``.
    """
    pooled = settings.pooled(templates)
    templates = {path: x for path, x in templates.items() if path not in pooled}
    if compat.contents(storage) is None:
        device = (
            home_device(templates, settings.keys) if storage.device == "auto" else storage.device
        )
        row = {
            p: torch.zeros(x.shape[1:], dtype=x.dtype, device=device) for p, x in templates.items()
        }
        lanes = len(next(iter(row.values())))
        if not _is_in_files(storage):
            check_room(storage.max_size, sum(x.nbytes for x in row.values()) // lanes, device)
        _allocate(storage, assemble(row, groups, [lanes], device))
    contents = compat.contents(storage)
    shown, columns = take_apart(contents)[0], {}
    for path, x in templates.items():
        found = shown.get(path)
        borrowed = (
            found is not None
            and found.shape[2:] == x.shape[2:]
            and found.dtype
            in (x.dtype, plain.indexable(x).dtype if _is_in_files(storage) else None)
            and found.stride(0) > 0  # A stride of 0 marks a placeholder from ``_allocate``.
            and not arrays.has(found)
        )
        columns[path] = Column(
            new_name(),
            tuple(x.shape[2:]),
            x.dtype,
            path in scores,
            borrowed,
            scores.get(path, False),
        )
    pools = {path: PoolLayout(new_name(), new_name(), 1) for path in pooled}
    rows, lanes = contents.shape
    return Layout(unused_number(), rows, lanes, columns, groups, pools)


def _is_in_files(storage: TensorStorage) -> bool:
    return isinstance(storage, LazyMemmapStorage) or compat.allocates_in_any_process(storage)


@torch.inference_mode(False)
def _allocate(storage: TensorStorage, row: TensorDictBase) -> None:
    """Allocates the storage for rows like ``row``, and reserves disk space for its files."""
    if compat.has_default_files(storage):
        # TorchRL would put these files into shared memory. Give it placeholders with a stride of 0
        # instead, which side arrays on the disk then replace.
        rows = -(-storage.max_size // len(row))
        return compat.hold(storage, row.expand(rows, len(row)))
    try:
        # A memmap storage clones the row, and TensorDict cannot clone wide unsigned integers. So
        # they are allocated under another dtype, which ``Columns`` changes back.
        compat.allocate(storage, row.apply(plain.indexable) if _is_in_files(storage) else row)
        for name, size in compat.files_of(storage).items():
            with open(name, "r+b") as file:
                reserve(file, size, pathlib.Path(name).parent)
    except BaseException as error:
        if "already exists" not in str(error):
            storage.existsok = True  # The files of this attempt must not stop the next.
            raise
        raise RuntimeError(
            f"{error} That file belongs to an earlier buffer, and is not a checkpoint. To "
            "overwrite it, pass LazyMemmapStorage(..., existsok=True). To keep it, use another "
            "scratch_dir."
        ) from error
    storage.existsok = True  # A load that fails later on leaves these files, too.


def score_column(
    arrays: Arrays, layout: Layout, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Column:
    """Allocates a score column whose rows are all stale. The caller adds it to a layout."""
    column = Column(new_name(), tuple(shape), dtype, score=True, borrowed=False)
    if dtype.is_floating_point:
        arrays.bare(column.name, (layout.rows, layout.lanes, *shape), dtype, device).fill_(
            blank(dtype)
        )
    arrays.bare(f"{column.name}.stale", [layout.rows], torch.bool).fill_(True)
    return column


def widened_column(column: Column) -> Column:
    """Describes a float32 column to replace one of half precision. No values are copied."""
    return column._replace(name=new_name(), dtype=torch.float32, borrowed=False)
