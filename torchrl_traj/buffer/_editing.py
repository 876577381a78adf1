"""TorchRL's direct access to stored entries, kept true to what a ``TrajectoryBuffer`` holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.buffer._core import Core
from torchrl_traj.kernels import with_rank
from torchrl_traj.samplers import require_steps
from torchrl_traj.schema import (
    INDEX,
    INDEX_SERIAL,
    WEIGHT,
    Key,
    Leaves,
    Path,
    as_path,
    index_on,
    moved,
    show,
    take_apart,
    tensors_of,
    under,
)
from torchrl_traj.timeline import Draw, Ring, Table


class Editing(Core):
    @torch.compiler.disable
    def __getitem__(self, index: object) -> TensorDictBase:
        """One-step data at an index into ``[B, T]`` in physical order, or a column by key.

        Windows are rebuilt. Transforms along time do not run; ``trajectories`` gives time order.
        """
        if _is_key(index):
            return self[:][index]
        with self._store.locked():
            ring = self._store.ring(one_step=True)
            draw = Draw(self._steps_at(ring, index))
            batch = self._gather(ring, draw, checks=ring.head.reach > 0, sampled=False)
        return self._deliver(batch, along_time=False)

    def __setitem__(self, index: object, value: TensorDictBase | Tensor) -> None:
        """Overwrites stored entries in physical order: a column by key, or steps by index.

        As in TorchRL, steps pass through the inverse of the buffer's transforms.
        """
        by_key = _is_key(index)
        if not by_key and not isinstance(value, TensorDictBase):
            raise TypeError(f"Steps are set from a TensorDict, got {type(value).__name__}.")
        if not by_key and len(self.transform):
            value = self.transform.inv(value.clone())
        with self._store.locked():
            ring = self._store.ring(one_step=True)
            table, steps = ring.table, self._steps_at(ring, slice(None) if by_key else index)
            if by_key:
                leaves = {as_path(index): torch.as_tensor(value)}
            else:  # What a read adds may come back.
                added = {
                    INDEX,
                    INDEX_SERIAL,
                    WEIGHT,
                    table.mask_path,
                    *table.rebuilt,
                } - table.leaves.keys()
                leaves = {p: x for p, x in take_apart(value)[0].items() if p not in added}
            if ring.head.reach and table.mask_path in leaves and table.has(table.mask_path):
                # A read also masks the steps that lack their windows. That is no edit.
                stored = ring.read(steps, [table.mask_path])[table.mask_path]
                served = stored.bool() & with_rank(ring.usable(steps), stored.ndim)
                given = leaves[table.mask_path].to(stored)
                leaves[table.mask_path] = stored.where(given.bool() == served, given)
            self._edit(ring, leaves, ring.cells(steps))

    def set_(self, key: Key, value: Tensor) -> Editing:
        """Overwrites a stored column with ``[T, B, ...]`` values in physical order."""
        return self._edit_at({as_path(key): value}, slice(None))

    def set_at_(self, key: Key, value: Tensor, index: object) -> Editing:
        """Like ``set_``, at an index into ``[T, B]``."""
        return self._edit_at({as_path(key): value}, index)

    def update_(
        self,
        input_dict_or_td: Mapping[Key, object],
        clone: bool = False,
        *,
        keys_to_update: Iterable[Key] | None = None,
        **options: object,
    ) -> Editing:
        """Like ``set_``, for several columns."""
        for name in options:
            raise TypeError(f"update_ has no argument {name!r}.")
        leaves = tensors_of(input_dict_or_td, {})
        if keys_to_update is not None:
            leaves = {path: leaves[path] for path in under(leaves, map(as_path, keys_to_update))}
        return self._edit_at(leaves, slice(None))

    def update_if_present(self, *, patch: Mapping[Key, object], **options: Any) -> TensorDictBase:
        """TorchRL's conditional update. Steps that ``max_rollouts`` has dropped are not present."""
        with self._store.locked():
            ring = self._store.ring()
            _check_editable(ring.table, tensors_of(patch, {}))
            index = torch.as_tensor(options.pop("index"))
            if index.ndim < 2 or index.shape[-1] != 2:
                raise ValueError("index must hold (row, lane) pairs, as a batch's 'index' does.")
            held = ring.steps(*index.unbind(-1)).reshape(-1) < ring.size
            generation = torch.as_tensor(options.pop("generation")).reshape(-1).cpu()
            if generation.shape == held.shape:
                generation = generation.where(held.cpu(), -1)

            def apply(at: Tensor, values: dict[Key, Tensor]) -> None:
                cells = moved(at[:, 0] * ring.lanes + at[:, 1], ring.device)
                self._edit(ring, {as_path(key): x for key, x in values.items()}, cells)

            index = index.reshape(-1, 2)
            return compat.update_if_present(
                self, apply, index=index, generation=generation, patch=patch, **options
            )

    def _edit_at(self, leaves: Leaves, index: object) -> Editing:
        with self._store.locked():
            ring = self._store.ring()
            _check_editable(ring.table, leaves)
            rows = torch.arange(min(self._store.now.written, ring.table.rows), device=ring.device)
            row, lane = torch.meshgrid(
                rows, torch.arange(ring.lanes, device=ring.device), indexing="ij"
            )
            index = index_on(index, ring.device)
            parts = index if isinstance(index, tuple) else (index,)
            if len(parts) > 2 and Ellipsis not in parts:
                raise IndexError("The index goes into [T, B]: whole entries are set, not parts.")
            self._edit(ring, leaves, row[index] * ring.lanes + lane[index])  # type: ignore[index]
        return self

    def _edit(self, ring: Ring, leaves: Leaves, cells: Tensor) -> None:
        """Puts values that broadcast to the columns at ``cells``, which have any shape."""
        _check_editable(ring.table, leaves)
        values = {}
        for path, value in leaves.items():
            like = ring.table.like(path)
            x = like.new_empty(cells.shape + like.shape[2:])
            x.copy_(moved(torch.as_tensor(value).detach(), ring.device))
            values[path] = x.view(cells.numel(), *like.shape[2:])
        self._store.put(values, cells.reshape(-1))

    def _steps_at(self, ring: Ring, index: Any) -> Tensor:
        """The steps at an index into ``[lanes, physical rows]``."""
        require_steps(ring)
        index = index_on(index, ring.device)
        if isinstance(index, tuple) and len(index) == 1:
            index = index[0]
        filled, lanes = min(self._store.now.written, ring.table.rows), ring.lanes
        rows = torch.arange(filled, device=ring.device)
        by_row = isinstance(index, tuple) and len(index) == 2 and not isinstance(index[1], slice)
        if ring.length < filled and not (by_row and index[1] is not Ellipsis):
            if isinstance(index, tuple) and isinstance(index[-1], slice):
                rows, index = rows[index[-1]], (*index[:-1], slice(None))
            rows = rows[ring.steps(rows, rows.new_zeros(())) < ring.size]
        row = rows.expand(lanes, -1)[index]
        lane = torch.arange(lanes, device=ring.device).unsqueeze(1).expand(-1, len(rows))[index]
        steps = ring.steps(row, lane)
        if ring.length < filled and (steps >= ring.size).any():
            limit = self._store.settings.max_rollouts
            raise IndexError(f"The index names steps that max_rollouts={limit} has dropped.")
        return steps


def _is_key(index: object) -> bool:
    return isinstance(index, str) or (
        isinstance(index, tuple) and bool(index) and all(map(_is_key, index))
    )


def _check_editable(table: Table, paths: Iterable[Path]) -> None:
    for path in paths:
        if path in table.pools or ("next", *path) in table.pools:
            raise ValueError(
                f"{show(path)} is under store_once, so it cannot be edited in place. Leave it out."
            )
        if not table.has(path):
            raise KeyError(f"{show(path)} is not stored. New columns come from refresh.")
