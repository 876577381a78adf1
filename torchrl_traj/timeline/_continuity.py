"""Finding links across which the observation jumps, which usually betrays a missing flag."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.schema import Path, differs, observations
from torchrl_traj.timeline._ring import Ring


def observation_paths(ring: Ring) -> list[Path]:
    return observations({path: ring.table.like(path) for path in ring.table.stored}, ring.keys)


def jumps(ring: Ring, path: Path, start: int, stop: int) -> Tensor:
    """Whether the next ``path`` of the steps ``start:stop`` is not the following step's own."""
    nexts = ring.column(("next", *path), start, stop)
    found = ring.column(path, start + ring.lanes, stop + ring.lanes)
    dtype = torch.promote_types(nexts.dtype, found.dtype)
    return differs(nexts.to(dtype), found.to(dtype))
