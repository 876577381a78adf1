"""Write plans, which let the keys, shapes and dtypes of a write be checked only once.

Two writes are of one *kind*, and share a plan, if their tensors have the same keys, shapes,
strides, dtypes and devices.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels.backends import is_bare_memory, on_backend, require_binary
from torchrl_traj.kernels.jobs import Copy, PoolWriter, Writer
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
    check_size,
    check_texts,
)
from torchrl_traj.store.values import Settings
from torchrl_traj.tensors import (
    Leaves,
    check_fits,
    check_keys,
    differs,
    group_shape,
    moved,
)

_MOST_PLANS = 128  # Writes of ever new lengths must not fill the memory.


class _LastTensorDict(NamedTuple):
    """The last TensorDict that was written as it came, with no conversion."""

    kind: object  # It is what ``compat.tensors_and_kind`` gave.
    is_single_step: bool  # It came to ``add``, and not to ``extend``.
    paths: list[Path]
    layout: tuple[Any, ...]  # It has the fields of the ``Write`` that follow its tensors.
    plan: WritePlan


class WritePlans:
    """Caches a ``WritePlan`` for each kind of write that one set of columns has taken."""

    def __init__(self, table: Table, scores: Collection[Path], settings: Settings) -> None:
        self._table, self._scores, self._settings = table, scores, settings
        self._plans: dict[Hashable, WritePlan] = {}
        self._last: _LastTensorDict | None = None

    def plan_for(self, write: Write) -> WritePlan:
        """Returns the plan of this kind of write. Raises if such a write does not fit."""
        signature, table = _signature(write), self._table
        if signature not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self.clear()
            check_size(write, self._settings, table.rows * table.lanes, table.lanes)
            self._plans[signature] = WritePlan(write, table, self._scores)
        return self._plans[signature]

    def remember(self, write: Write, kind: object, is_single_step: bool) -> None:
        """Notes that a TensorDict of this ``kind`` became ``write``, for ``repeat`` to use."""
        leaves, *layout = write
        plan = self.plan_for(write)
        self._last = _LastTensorDict(kind, is_single_step, list(leaves), tuple(layout), plan)

    def repeat(
        self, tensors: list[Tensor], kind: object, is_single_step: bool
    ) -> tuple[Write, WritePlan] | None:
        """Returns the write and the plan of a TensorDict that is like the remembered one.

        A training loop writes such a TensorDict at every step, and this spares taking it apart.
        """
        last = self._last
        if last is None or last.kind != kind or last.is_single_step != is_single_step:
            return None
        return Write(dict(zip(last.paths, tensors)), *last.layout), last.plan

    def clear(self) -> None:
        self._plans, self._last = {}, None


def _signature(write: Write) -> Hashable:
    """Returns everything about a write that its ``WritePlan`` depends on."""
    kinds = [
        (type(x), x.shape, x.stride(), x.dtype, x.device, x.is_neg()) for x in write.leaves.values()
    ]
    layout = write.batch, write.time_dim, write.flat_lanes
    return *layout, *write.leaves, *write.groups.items(), *kinds


class WritePlan:
    """Checks the keys, shapes and dtypes of one kind of write, and plans its copies."""

    def __init__(self, write: Write, table: Table, scores: Collection[Path]) -> None:
        """``scores`` are the columns that a write may leave out."""
        self.age_updater = table.age_source.age_updater
        given = [path for path in write.leaves if path not in table.rebuilt and path != CUT_KEY]
        given = [path for path in given if path[0] != REWRITTEN or table.has(path)]
        check_keys(given, table.stored, scores)
        check_texts(given, write.groups, table.texts)
        self.table, self.steps = table, write.steps
        self.copied = [path for path in given if path not in table.pools]
        self._converted: list[Path] = []
        self.copies: dict[Path, Copy] = {}
        for path in given:
            x, like = write.grid(path), table.template(path)
            check_fits(path, x, like, 2, 2)
            strides = x.stride()[:2]
            if not _readable(x, like) or x.data_ptr() != write.leaves[path].data_ptr():
                self._converted.append(path)
                strides = like[0].numel(), like[0, 0].numel()
            self.copies[path] = Copy(
                table.flat(path[1:] if path in table.pools else path), *strides
            )
        self._read_in_place = [
            p for p in given if p not in self._converted and table.template(p).numel()
        ]
        # The starts and ends, in order, of the address ranges that a kernel must not copy from: the
        # null address, and the columns themselves.
        memory = {
            x.untyped_storage() for x in table.leaves.values() if self._read_in_place and x.numel()
        }
        ranges = sorted({(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in memory})
        self._forbidden = [edge for edges in [(0, 1), *ranges] for edge in edges]
        flags = [table.flag_paths.get(field) for field in (*END_FLAGS, "mask")]
        self._float_flags = [p for p in given if p in flags and write.leaves[p].is_floating_point()]
        # The history windows that come with their next ones, each with the dim along which it is
        # stacked in one row.
        self._stacks = {
            path: 1 + len(group_shape(write.groups, path[:-1]))
            for path, stream in table.windows.items()
            if stream.length > 1 and write.time_dim is not None
            if all(p in write.leaves and write.leaves[p].is_cpu for p in (path, ("next", *path)))
        }
        self.omitted = [path for path in scores if path not in given]
        self.blanks = [
            # An omitted mask is True.
            torch.full_like(x[0], path == table.mask_path or blank(x.dtype))
            for path, x in zip(self.omitted, map(table.flat, self.omitted))
        ]
        copies = [self.copies[path] for path in self.copied]
        copies += [Copy(table.flat(path), 0, 0) for path in self.omitted]
        device, size = table.device, (table.rows, table.lanes)
        self.writer: Writer = on_backend(device, "write", lambda x: x.writer(*size, copies))
        self.like_index = torch.empty(0, dtype=torch.int64, device=device)
        self.pool_writer: PoolWriter | None = None
        if table.pools:
            self.pool_writer = on_backend(
                device, "write", lambda backend: backend.pool_writer(device)
            )

    def readable(self, write: Write) -> Leaves | None:
        """Returns the tensors of a write, with copies in place of those that a kernel cannot read.

        It returns None if a tensor is a view of the store itself, or is zeros that have no memory.
        The caller must then copy the write. It raises if a flag or a window has invalid values.
        """
        given, forbidden = write.leaves, self._forbidden
        for path in self._read_in_place:
            if bisect(forbidden, given[path].data_ptr()) % 2:
                return None
        for path in self._float_flags:
            require_binary(show(path), write.leaves[path])
        for path, axis in self._stacks.items():
            self._check_moves_on(write, path, axis)
        if not self._converted:
            return write.leaves
        leaves, device = dict(write.leaves), self.table.device
        for path in self._converted:
            x = write.grid(path)
            dense = torch.empty(x.shape, dtype=self.table.template(path).dtype, device=x.device)
            leaves[path] = moved(dense.copy_(x), device)
        return leaves

    def _check_moves_on(self, write: Write, path: Path, axis: int) -> None:
        """Raises if the first step's next window is not its own window moved on by one step.

        That happens if the environment was used for something else between two rollouts.
        """
        now, after = [write.grid(p)[0].movedim(axis, 1) for p in (path, ("next", *path))]
        if now.shape != after.shape or not (unlike := differs(now[:, 1:], after[:, :-1])).any():
            return
        grids = {path: write.grid(path) for path in write.leaves}
        links = rollout_ring(grids, write.groups, self.table.keys).links()
        if (unlike & (links.mask & ~links.done)[0].cpu()).any():
            raise ValueError(
                f"The first step's next {show(path)} does not continue its own {show(path)}, so "
                "the windows that the buffer rebuilds would differ from those that the policy "
                "saw. Was the environment stepped between two rollouts? If so, evaluate in a "
                "separate environment."
            )

    def grid(self, write: Write, readable: Leaves, path: Path) -> Tensor:
        """Returns one of the ``readable`` tensors, shaped ``[steps, lanes, ...]``."""
        return readable[path] if path in self._converted else write.grid(path)


def _readable(x: Tensor, like: Tensor) -> bool:
    """Returns True if each step's entry in ``x`` has the bytes that the column ``like`` needs."""
    alike = x.dtype is like.dtype and x.device == like.device and (x.is_cpu or x.is_cuda)
    lazy = x.is_neg() or x.is_complex()  # Its memory may hold the negative, or the conjugate.
    return alike and not lazy and is_bare_memory(x) and x[0, 0].is_contiguous()
