"""Two of TorchRL's transforms run along slices, and know no padding. This mends their results."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torchrl.envs import Transform
from torchrl.envs.transforms import ActionChunkTransform, BurnInTransform

from torchrl_traj.kernels import with_rank
from torchrl_traj.schema import BURN_IN_MASK, Keys, path_of


def transformed(part: Transform, batch: TensorDictBase, keys: Keys) -> TensorDictBase:
    """``part(batch)``."""
    if not isinstance(part, (ActionChunkTransform, BurnInTransform)) or BURN_IN_MASK not in batch:
        return part(batch)
    if isinstance(part, BurnInTransform):
        # Nothing before a slice's first real step may reach its state.
        first = batch[:, part.burn_in].clone()
        opens = first.get(path_of(keys, "is_init")).view(len(first), -1).any(1)
        batch = part(batch)
        for key in part.out_keys:
            state = batch.get(key)[:, 0]
            stored = first.get(key, torch.zeros_like(state))
            state.copy_(stored.where(with_rank(opens, state.ndim), state))
        return batch
    mask = batch.get(path_of(keys, "mask")).view(*batch.shape, -1).any(-1)
    real = torch.nn.functional.pad(mask | batch.get(BURN_IN_MASK), (0, part.chunk_size - 1))
    batch = part(batch)
    padding = batch.get(part.pad_key)
    return batch.set(
        part.pad_key, padding | with_rank(~real.unfold(1, part.chunk_size, 1), padding.ndim)
    )
