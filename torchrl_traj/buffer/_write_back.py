"""Storing entries of a sampled batch at its steps."""

from __future__ import annotations

from collections.abc import Collection

import torch
from tensordict import TensorDictBase

from torchrl_traj.kernels import plain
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
from torchrl_traj.store import Store
from torchrl_traj.timeline import Table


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
    held = (steps >= 0) & (steps < ring.size)
    places = (held if mask is None else held & mask).nonzero().view(-1)
    # Of a step that occurs twice, the last occurrence counts.
    steps, order = steps[places].sort(stable=True)
    last = steps != torch.cat([steps[1:], steps.new_full([1], -1)])[: len(steps)]
    places = places[order[last]]
    for path, x in values.items():
        rows = plain.indexable(moved(x, ring.device)).reshape(len(held), *x.shape[batch.ndim :])
        values[path] = rows[places].view(x.dtype)
    store.put(values, ring.cells(steps[last]))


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
