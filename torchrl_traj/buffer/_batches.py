"""Turning drawn steps into the batches that a ``TrajectoryBuffer`` serves."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import RandomSampler, SliceSampler

from torchrl_traj.buffer._memory import keep_mapped
from torchrl_traj.buffer._tape import Tape
from torchrl_traj.ring._boundary import CUT
from torchrl_traj.ring._columns import assemble, index_on, spread
from torchrl_traj.ring._keys import INDEX, as_path, path_of
from torchrl_traj.ring._ring import Ring
from torchrl_traj.samplers._base import Draw, integers, require_steps
from torchrl_traj.windows._reader import ENDPOINT, Lookahead


def index_of(ring: Ring, steps: Tensor) -> Tensor:
    """Physical ``[..., 2]`` (row, lane), as TorchRL's ``index``."""
    return torch.stack(ring.coordinates(ring.cells(steps)), -1)


def gather(
    tape: Tape,
    ring: Ring,
    draw: Draw,
    ahead: Lookahead | None,
    index: Tensor | None,
    valid: Tensor | None = None,
) -> TensorDictBase:
    """The batch at ``draw.steps``. Without ``valid``, they are known to be usable."""
    steps = draw.steps
    if ahead is None:
        leaves = tape.reader.read(ring, steps)
    else:
        leaves, ends = tape.reader.read_ahead(ring, steps, ahead)
        leaves[ENDPOINT] = index_of(ring, ends)
    if valid is None and (tape.streams or ahead) and "mask" not in ring.flag_paths:
        valid = torch.ones_like(steps, dtype=torch.bool)
    if valid is not None:
        ring.put_mask(leaves, valid)
    if draw.finish is not None:
        leaves |= draw.finish(leaves)
    if tape.streams and steps.is_cpu:
        keep_mapped(sum(x.nbytes for x in leaves.values()) >> 20)
    if index is not None:
        leaves[INDEX] = index
    return assemble(leaves, tape.reader.groups, steps.shape, ring.device, draw.finish is not None)


def draw_stock(
    tape: Tape,
    ring: Ring,
    ahead: Lookahead | None,
    batch_size: int,
    sampler: Any,
    options: dict[str, Any],
) -> tuple[TensorDictBase, dict[Any, Any]]:
    """A batch from one of TorchRL's samplers, with what it should not have drawn masked."""
    require_steps(ring)
    expired = ring.length < min(tape.written, ring.rows)
    info: dict[Any, Any] = {}
    if expired and type(sampler) is RandomSampler:
        held = integers(ring.size, batch_size, options["generator"], ring.device)
        index: Any = ring.coordinates(ring.cells(held))
    else:
        index, info = sampler.sample(tape.storage, batch_size)
    if options["sample_unit"] is not None:
        index, info = options["sample_unit"].expand(index, info, tape.storage)
    parts = index if isinstance(index, tuple) else index.unbind(-1)
    row, lane = [torch.as_tensor(part, device=ring.device) for part in parts]
    steps = ring.steps(row, lane)

    valid = None
    if not ring.all_usable or ahead or tape.streams or tape.max_rollouts:
        valid = ring.usable(steps)
        steps = steps.where(steps < ring.size, lane)  # An expired step shows none of its data.
    data = gather(tape, ring, Draw(steps), ahead, torch.stack([row, lane], -1), valid)
    if "cut" in ring.marks and isinstance(sampler, SliceSampler):  # It cannot see them.
        data.set(CUT, ring.marks["cut"][ring.cells(steps)])
    for key, value in info.items():
        value = torch.as_tensor(value, device=ring.device)
        if valid is not None and as_path(key) == path_of(ring.keys, "mask"):
            value = value & spread(valid, value)
        data.set(key, value.expand(data.shape) if not value.ndim else value)
    return data, info | {"index": (row, lane)}


def steps_at(tape: Tape, ring: Ring, index: Any) -> Tensor:
    """The steps at an index into ``[lanes, physical rows]``."""
    require_steps(ring)
    index = index_on(index, ring.device)
    if isinstance(index, tuple) and len(index) == 1:
        index = index[0]
    filled, lanes = min(tape.written, ring.rows), ring.lanes
    rows = torch.arange(filled, device=ring.device)
    by_row = isinstance(index, tuple) and len(index) == 2 and not isinstance(index[1], slice)
    if ring.length < filled and not (by_row and index[1] is not Ellipsis):
        if isinstance(index, tuple) and isinstance(index[-1], slice):
            rows, index = rows[index[-1]], (*index[:-1], slice(None))
        rows = rows[ring.steps(rows, rows.new_zeros(())) < ring.size]
    row = rows.expand(lanes, -1)[index]
    lane = torch.arange(lanes, device=ring.device).unsqueeze(1).expand(-1, len(rows))[index]
    steps = ring.steps(row, lane)
    if (steps >= ring.size).any():
        raise IndexError(
            f"The index names steps that max_rollouts={tape.max_rollouts} has dropped."
        )
    return steps
