"""Finding links across which the observation jumps, which usually betrays a missing flag."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.schema import Path, differs, path_of
from torchrl_traj.timeline._ring import Ring

_NOT_OBSERVED = {"reward", "done", "terminated", "truncated", "is_init", "policy_version"}


def observation_paths(ring: Ring) -> list[Path]:
    """The entries that have a twin under "next"; those named like observations, if any are."""
    table = ring.table
    twins = [
        path
        for path in table.stored
        if table.has(("next", *path))
        and path[-1] not in _NOT_OBSERVED
        and path != path_of(ring.keys, "value")
        and table.like(path).shape == table.like(("next", *path)).shape
    ]
    named = [path for path in twins if any(part.startswith(("obs", "pixels")) for part in path)]
    return named or twins


def jumps(ring: Ring, path: Path, start: int, stop: int) -> Tensor:
    """Whether the next ``path`` of the steps ``start:stop`` is not the following step's own."""
    told = ring.column(("next", *path), start, stop)
    found = ring.column(path, start + ring.lanes, stop + ring.lanes)
    dtype = torch.promote_types(told.dtype, found.dtype)
    return differs(told.to(dtype), found.to(dtype))


def jump_before(ring: Ring, newest: int) -> Path | None:
    """An observation that jumps across a link into the ``newest`` rows, if there is one."""
    stop = (ring.length - newest) * ring.lanes
    paths = observation_paths(ring) if stop > 0 else []
    if not paths:
        return None
    steps = torch.arange(stop - ring.lanes, stop, device=ring.device)
    linked = plain.links(ring.table.rule, ring.head, steps, 0, 1).link[0]
    return next(
        (p for p in paths if (jumps(ring, p, stop - ring.lanes, stop) & linked).any()), None
    )
