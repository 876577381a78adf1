"""Drawing with TorchRL's samplers, which know nothing of masks, cuts or ``max_rollouts``."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import RandomSampler, ReplayBuffer, SliceSampler
from torchrl.data.replay_buffers import Transition

from torchrl_traj import compat
from torchrl_traj._checks import MOST_BATCH, whole
from torchrl_traj.buffer._batches import gather
from torchrl_traj.kernels import DONE, before_call, integers, with_rank
from torchrl_traj.samplers import require_steps
from torchrl_traj.schema import INDEX, WEIGHT, as_path, moved
from torchrl_traj.store import candidates
from torchrl_traj.timeline import Draw, Ring, put_mask, replaced_by_draw


def draw_stock(buffer: ReplayBuffer, batch_size: int) -> tuple[TensorDictBase, dict[Any, Any]]:
    """A batch from a locked buffer, with what should not have been drawn masked; and its info."""
    store, sampler, options = buffer._store, buffer.sampler, compat.options(buffer)
    ring, batch_size = store.ring(), whole("batch_size", batch_size, most=MOST_BATCH)
    require_steps(ring)
    before_call(ring.device, "sample")
    if store.stale and store.unscored(ring) is not None:
        candidates(store, ring, "raise", training=True)
    compat.lend_generator(buffer, ring.device)
    info: dict[Any, Any] = {}
    if type(sampler) is RandomSampler and ring.length < min(store.now.written, ring.table.rows):
        index = ring.index(
            integers(ring.size, batch_size, options["generator"], ring.device)
        ).unbind(-1)
    else:
        index, info = sampler.sample(store.storage, batch_size)
    if options["sample_unit"] is not None:
        index, info = options["sample_unit"].expand(index, info, store.storage)
    parts = index if isinstance(index, tuple) else index.unbind(-1)
    row, lane = [torch.as_tensor(part, device=ring.device).long() for part in parts]
    steps = ring.checked_steps(row, lane)
    row, lane = row % ring.table.rows, lane % ring.lanes

    # Without max_rollouts, rows that are not held remain only after an interrupted write.
    dropped = store.settings.max_rollouts or ring.length < min(store.now.written, ring.table.rows)
    checks = bool(dropped or not ring.all_usable or buffer._n_step or ring.table.windows)
    data = gather(buffer, ring, Draw(steps, unchecked=checks))
    data.set(INDEX, torch.stack([row, lane], -1))
    for key, value in info.items():
        value = torch.as_tensor(value, device=ring.device)
        if checks and as_path(key) == ring.table.mask_path:
            value = value & with_rank(ring.usable(steps), value.ndim)
        if as_path(key) == WEIGHT and ring.table.has(WEIGHT):
            raise replaced_by_draw(WEIGHT)
        data.set(key, value.expand(data.shape) if not value.ndim else value)
    if isinstance(sampler, SliceSampler) or not isinstance(
        options["sample_unit"], Transition | None
    ):
        store.check_links()
        _mask_beyond_missing_links(data, ring, steps, info)
    return compat.name_sample(sampler, data), info | {"index": (row, lane)}


def _mask_beyond_missing_links(
    data: TensorDictBase, ring: Ring, steps: Tensor, info: dict[Any, Any]
) -> None:
    """For slices that lie end to end. One may pass an episode's end, which its flags show."""
    held, flat = ring.held(), steps.reshape(-1)
    opens = flat != flat.roll(1) + ring.lanes
    if (ends := info.get(("next", "truncated"))) is not None:  # TorchRL marks each slice's last.
        opens |= moved(ends, ring.device).reshape(len(flat), -1).any(1).roll(1)
    breaks = ~opens & (held.age(flat) == 0) & ~held.marked(flat.roll(1), DONE)
    places = torch.arange(len(flat), device=ring.device)
    last_break, opening = [places.where(x, -1).cummax(0).values for x in (breaks, opens)]
    path = ring.table.mask_path
    leaves = {path: data[path]} if path in data else {}
    put_mask(leaves, path, (last_break <= opening).view(steps.shape))
    data.set(path, leaves[path])
