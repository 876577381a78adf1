"""Storing entries of a sampled batch at its steps."""

from __future__ import annotations

from collections.abc import Collection

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.kernels import before_call, plain
from torchrl_traj.schema import (
    BURN_IN_MASK,
    CUT_KEY,
    END_FLAGS,
    ENDPOINT,
    FLAG_FIELDS,
    INDEX,
    STEPS_TO_NEXT,
    WEIGHT,
    Leaves,
    Path,
    check_dtype,
    moved,
    path_of,
    path_or_none,
    show,
    take_apart,
    under,
)
from torchrl_traj.store import Store, blank
from torchrl_traj.timeline import Ring, Table


def write_back(
    store: Store,
    batch: TensorDictBase,
    keys: list[Path],
    n_step: bool,
    relabelled: Collection[Path] = (),
) -> None:
    """For a locked store, whose buffer may draw ``n_step`` transitions."""
    ring = store.ring(one_step=True)
    values = _entries(batch, keys, ring.table, n_step)
    for path in values.keys() & relabelled:
        raise ValueError(
            f"write_back cannot store {show(path)}: the draw's goals made it. Use another key."
        )
    if not ring.size or not batch.batch_size.numel():
        return
    serials, mask = ring.named_by(batch, "write_back")
    steps = serials - ring.first_serial
    before_call(ring.device, "write_back")
    held = (steps >= 0) & (steps < ring.size)
    # No shape may depend on which steps are stored, or a GPU would have to be waited for. So a
    # step's last occurrence stands in for the others, and the last step for those that are skipped.
    steps, order = steps.where(held if mask is None else held & mask, -1).sort(stable=True)
    stand_in = torch.searchsorted(steps, steps.where(steps >= 0, steps[-1]), right=True) - 1
    places, cells = order[stand_in], ring.cells(steps[stand_in].clamp(min=0))
    stores_any = steps[-1] >= 0
    for path, x in values.items():
        new = plain.rows_of(
            moved(x, ring.device).reshape(len(held), *x.shape[batch.ndim :]), places
        )
        values[path] = _new_or_stored(ring, path, new, stores_any)
    store.put(values, cells)


def _new_or_stored(ring: Ring, path: Path, new: Tensor, takes_new: Tensor) -> Tensor:
    """``new``; or, unless it ``takes_new``, what the oldest step has, so that nothing changes."""
    stored = new.new_full(new.shape[1:], blank(new.dtype))
    if path in ring.table.leaves and ring.table.like(path)[0, 0].numel() == stored.numel():
        stored = ring.table.like(path)[ring.head.oldest, 0].view(stored.shape)
    new = new.to(stored.dtype)
    return plain.indexable(new).where(takes_new, plain.indexable(stored)).view(new.dtype)


def _entries(batch: TensorDictBase, keys: list[Path], table: Table, n_step: bool) -> Leaves:
    """The tensors of ``batch`` that ``keys`` name. Raises if one is not a step's own to keep."""
    leaves = take_apart(batch)[0]
    for key in keys:
        if not under(leaves, [key]):
            raise KeyError(f"The batch has no tensor {show(key)}. Set it first.")
    values = {path: leaves[path].detach() for path in under(leaves, keys)}
    flags = {path_of(table.keys, field) for field in FLAG_FIELDS} | {*table.flag_paths.values()}
    flags |= {CUT_KEY, BURN_IN_MASK, *filter(None, [path_or_none(table.keys, "episode_start")])}
    serial = path_or_none(table.keys, "index_serial")
    looks_ahead = STEPS_TO_NEXT in leaves or (n_step and batch.ndim == 1)  # Slices are one-step.
    for path, x in values.items():
        if path in flags or (path[0] == "next" and path[-1] in END_FLAGS):
            fault = "is a flag, which decides where episodes end. To edit one, use set_at_"
        elif path in (INDEX, serial, WEIGHT, STEPS_TO_NEXT, ENDPOINT):
            fault = "describes the draw, not the step. Leave it out"
        elif path[0] == "next" and looks_ahead:
            fault = "belongs to the endpoint of an n-step batch. Use a key outside 'next'"
        else:
            if table.has(path):
                check_dtype(path, x, table.like(path))
            continue
        raise ValueError(f"write_back cannot store {show(path)}: it {fault}.")
    return values
