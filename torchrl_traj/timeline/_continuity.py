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


def jump_before(ring: Ring, newest: int) -> Path | None:
    """An observation that jumps across a link into the ``newest`` rows, if there is one."""
    stop = (ring.length - newest) * ring.lanes
    paths = observation_paths(ring) if stop > 0 else []
    if not paths:
        return None
    linked = ring.held().age(torch.arange(stop, stop + ring.lanes, device=ring.device)) > 0
    return next(
        (p for p in paths if (jumps(ring, p, stop - ring.lanes, stop) & linked).any()), None
    )
