"""Reads and changes a ``TrajectoryBuffer``'s stored entries by index, by key or by ``write_back``.

Indexing follows TorchRL's, but reaches only the steps that the buffer still holds. Every function
that takes a store expects it to be locked.

A *cell* is ``row * lanes + lane``, with rows in physical (memory) order. A *step* is the same count
with rows in time order. *Leaves* are a TensorDict's tensors, as a flat dict by key.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import before_call
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import (
    BURN_IN_MASK,
    CUT_KEY,
    END_FLAGS,
    ENDPOINT,
    FLAG_FIELDS,
    INDEX,
    STEPS_TO_NEXT,
    WEIGHT,
    Key,
    Path,
    as_path,
    path_of,
    path_or_none,
    show,
)
from torchrl_traj.ring.nstep import next_entries, summed_entries
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.samplers.base import require_steps
from torchrl_traj.store.base import Store, blank, text_edit
from torchrl_traj.store.own import OwnStore
from torchrl_traj.tensors import (
    Leaves,
    check_dtype,
    index_on,
    moved,
    take_apart,
    take_apart_with_text,
    tensors_of,
    texts_of,
    under,
)

Index: TypeAlias = Any  # whatever PyTorch's indexing takes


def set_item(store: OwnStore, index: object, value: TensorDictBase | Tensor) -> None:
    """Carries out ``buffer[index] = value``. The inverse transforms have already been applied."""
    ring = store.ring(one_step=True)
    table, mask = ring.table, ring.table.mask_path
    if is_key(index):
        _check_editable(table, under(table.texts, [as_path(index)]))
        steps, leaves = steps_at(store, ring, slice(None)), {as_path(index): torch.as_tensor(value)}
    else:
        serial = path_or_none(ring.keys, "index_serial")
        added_by_reads = {
            INDEX,
            serial,
            WEIGHT,
            CUT_KEY,
            mask,
            *table.rebuilt,
        } - table.leaves.keys()
        leaves, groups, _ = take_apart_with_text(value, {})
        leaves = {path: x for path, x in leaves.items() if path not in added_by_reads}
        steps = steps_at(store, ring, index)
        for path in texts_of(groups):
            numbers = leaves.pop(path)
            if path in table.texts and (ring.read(steps, [path])[path].cpu() != numbers).any():
                raise text_edit(path)
    if ring.head.reach and mask in leaves and table.has(mask):
        # A read also masks the steps that lack the history for their windows. Where the given mask
        # equals what a read gave, the user has not edited it, so keep the stored value.
        stored = ring.read(steps, [mask])[mask]
        served = stored.bool() & with_rank(ring.usable(steps), stored.ndim)
        given = leaves[mask].to(stored)
        leaves[mask] = stored.where(given.bool() == served, given)
    _edit(store, ring, leaves, ring.cells(steps))


def set_at(store: OwnStore, leaves: Leaves, index: Index) -> None:
    """Overwrites entries at an index into ``[physical rows, lanes]``."""
    ring = store.ring()
    before_call(ring.device, "An edit")
    _check_editable(ring.table, leaves)
    rows = torch.arange(min(store.counters.next_row, ring.table.rows), device=ring.device)
    row, lane = torch.meshgrid(rows, torch.arange(ring.lanes, device=ring.device), indexing="ij")
    index = index_on(index, ring.device)
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) > 2 and Ellipsis not in parts:
        raise IndexError(
            f"The index has {len(parts)} parts, but it goes into [T, B], which has two dims. Only "
            "whole entries can be set, not parts of one."
        )
    cells = row[index] * ring.lanes + lane[index]
    for path, value in leaves.items():
        given = torch.as_tensor(value).shape
        wanted = cells.shape + ring.table.template(path).shape[2:]
        fits = _broadcasts(given, wanted)
        is_transposed = cells.ndim == 2 and given[1::-1] + given[2:] == wanted
        if _is_as_read(store, path, value, cells) if fits else is_transposed:
            raise ValueError(
                f"The values for {show(path)} seem to be [B, T], as buffer[key] returns them. But "
                "as in TorchRL, set_, set_at_ and update_ take [T, B]. Transpose the values, or "
                "write buffer[key] = values."
            )
        if not fits:
            raise ValueError(
                f"{show(path)} needs values of shape {list(wanted)} at this index, got "
                f"{list(given)}."
            )
    _edit(store, ring, leaves, cells)


def _is_as_read(store: OwnStore, path: Path, value: Tensor, cells: Tensor) -> bool:
    """Returns whether ``value`` seems to be ``[B, T]``, as ``buffer[key]`` gives it.

    With as many rows as lanes, the shape cannot show that mistake. It is assumed if this column has
    just been read by key, and the strides show that the values were not transposed.
    """
    is_square = cells.ndim == 2 and len(cells) == cells.shape[1] > 1
    if not is_square or store.last_read_by_key != (path, store.counters.change_count):
        return False
    value = torch.as_tensor(value)
    return value.shape[:2] == cells.shape and value.stride(0) > value.stride(1)


def _broadcasts(shape: torch.Size, target: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def update_if_present(
    buffer: ReplayBuffer, store: OwnStore, patch: Mapping[Key, object], **options: Any
) -> TensorDictBase:
    """Carries out TorchRL's conditional update. Steps that are not held count as absent."""
    ring = store.ring()
    _check_editable(ring.table, tensors_of(patch, {}))
    index = torch.as_tensor(options.pop("index"))
    if index.ndim < 2 or index.shape[-1] != 2:
        raise ValueError(
            "index must hold (row, lane) pairs, as a batch's 'index' does, but it has the shape "
            f"{list(index.shape)}. Pass one of shape [N, 2]."
        )
    index = index.reshape(-1, 2)
    held = ring.steps(*index.unbind(-1)) < ring.size
    generation = torch.as_tensor(options.pop("generation")).reshape(-1).cpu()
    if generation.shape == held.shape:
        generation = generation.where(held.cpu(), -1)

    def apply(at: Tensor, values: dict[Key, Tensor]) -> None:
        cells = ring.cells(ring.checked_steps(*moved(at, ring.device).unbind(1)))
        _edit(store, ring, {as_path(key): x for key, x in values.items()}, cells)

    return compat.update_if_present(
        buffer, apply, index=index, generation=generation, patch=patch, **options
    )


def _edit(store: OwnStore, ring: Ring, leaves: Leaves, cells: Tensor) -> None:
    """Stores values at ``cells``, which may have any shape. The values are broadcast to it.

    It raises if an integer or bool column cannot hold a value exactly.
    """
    _check_editable(ring.table, leaves)
    values = {}
    for path, value in leaves.items():
        like, given = ring.table.template(path), moved(torch.as_tensor(value).detach(), ring.device)
        rounds = like.is_floating_point() or like.is_complex()
        if not rounds and given.dtype is not like.dtype:
            lost = given[given.to(like.dtype).double() != given.double()]
            if len(lost):
                raise ValueError(
                    f"{show(path)} is {like.dtype}, which cannot hold {lost[0].item():.6g}. If "
                    f"that is meant, convert the values with .to({like.dtype})."
                )
        x = like.new_empty(cells.shape + like.shape[2:]).copy_(given)
        values[path] = x.view(cells.numel(), *like.shape[2:])
    store.put(values, cells.reshape(-1))


def steps_at(store: OwnStore, ring: Ring, index: Index) -> Tensor:
    """Returns the steps at an index into ``[lanes, physical rows]``.

    Rows that are not held are left out of a run of rows. Indexing one directly raises.
    """
    require_steps(ring)
    before_call(ring.device, "Indexing a buffer")
    index = index_on(index, ring.device)
    if isinstance(index, tuple) and len(index) == 1:
        index = index[0]
    filled, lanes = min(store.counters.next_row, ring.table.rows), ring.lanes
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
        limit = store.settings.max_rollouts
        raise IndexError(f"The index names steps that max_rollouts={limit} has dropped.")
    return steps


def runs_along_time(index: object) -> bool:
    """Returns whether an index into ``[lanes, rows]`` takes a run of rows as its last dim."""
    if is_key(index):
        return False
    if isinstance(index, tuple) and len(index) > 1:
        return isinstance(index[-1], slice) or index[-1] is Ellipsis
    lanes = index[0] if isinstance(index, tuple) else index
    return getattr(lanes, "ndim", 1) <= 1  # A mask over both dims picks single steps.


def cuts_along(ring: Ring, steps: Tensor) -> Tensor:
    """Returns True at each step whose link is cut, or whose successor is not next in ``steps``.

    The end flags need not show either of these.
    """
    cuts = ring.held().cut(steps)
    cuts[..., :-1] |= steps.diff() != ring.lanes
    return cuts


def is_key(index: object) -> bool:
    """Returns whether ``index`` is a key (a string, or a tuple of keys) and not a position."""
    return isinstance(index, str) or (
        isinstance(index, tuple) and bool(index) and all(map(is_key, index))
    )


def _check_editable(table: Table, paths: Iterable[Path]) -> None:
    """Raises unless each key is a stored column that can be overwritten in place."""
    for path in paths:
        if path in table.pools or ("next", *path) in table.pools:
            raise ValueError(
                f"{show(path)} is under store_once, so consecutive steps share its memory, and it "
                "cannot be edited in place. Leave it out of the edit."
            )
        if path in table.texts:
            raise text_edit(path)
        if not table.has(path):
            raise KeyError(
                f"{show(path)} is not stored, and an edit can only change existing columns. To add "
                "a column, use refresh or write_back."
            )


def write_back(
    store: Store,
    batch: TensorDictBase,
    keys: list[Path],
    n_step: bool,
    relabelled: Collection[Path] = (),
    sums: Sequence[Path] = (),
) -> None:
    """Stores entries of a sampled batch at those of its steps that are unmasked and still held.

    Args:
        store: the store that the batch was drawn from.
        batch: the sampled batch.
        keys: the entries, or groups of entries, to store.
        n_step: whether the buffer draws n-step transitions.
        relabelled: the entries that goals made or replaced, which are refused.
        sums: the entries that the buffer's ``NStep`` sums beside the reward.
    """
    ring = store.ring(one_step=True)
    summed = summed_entries(ring.table, sums) if ring.size else []
    values = _entries(batch, keys, ring.table, n_step, summed)
    if from_goals := values.keys() & relabelled:
        raise ValueError(
            f"write_back cannot store {show(next(iter(from_goals)))}: the buffer's goals made it "
            "for this batch, so it is not the step's own value. Use another key."
        )
    if not ring.size or not batch.batch_size.numel():
        return
    serials, mask = ring.named_by(batch, "write_back")
    steps = serials - ring.first_serial
    before_call(ring.device, "write_back")
    held = (steps >= 0) & (steps < ring.size)
    # No shape may depend on which steps are stored, because the host would then have to wait for a
    # GPU. So every position of the batch is written. A repeated step writes the value of its last
    # occurrence each time, and a skipped position repeats the write of the newest stored step.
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
    """Returns ``new`` if ``takes_new`` is True, and otherwise the value that the oldest step has.

    When every step of a batch is skipped, the write goes to the oldest step, and must not change
    it. The choice is made on the device, so that the host need not wait.
    """
    stored = new.new_full(new.shape[1:], blank(new.dtype))
    if path in ring.table.leaves and ring.table.template(path)[0, 0].numel() == stored.numel():
        stored = ring.table.template(path)[ring.head.oldest, 0].view(stored.shape)
    new = new.to(stored.dtype)
    return plain.indexable(new).where(takes_new, plain.indexable(stored)).view(new.dtype)


def _entries(
    batch: TensorDictBase, keys: list[Path], table: Table, n_step: bool, summed: list[Path]
) -> Leaves:
    """Returns the tensors of ``batch`` that ``keys`` name. Raises if one may not be stored."""
    leaves = take_apart(batch)[0]
    for key in keys:
        if not under(leaves, [key]):
            raise KeyError(
                f"The batch has no tensor {show(key)}. Set it in the batch before calling "
                "write_back."
            )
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
        elif looks_ahead and path in (*next_entries([*table.paths, *values]), *summed):
            fault = (
                "is a sum, or the endpoint's value, in an n-step batch, and not the step's own "
                "value. Use another key"
            )
        else:
            if table.has(path):
                check_dtype(path, x, table.template(path))
            continue
        raise ValueError(f"write_back cannot store {show(path)}: it {fault}.")
    return values
