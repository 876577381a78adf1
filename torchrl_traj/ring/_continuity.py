"""Finding links across which the observation jumps, which usually betrays a missing flag."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.ring._columns import differs
from torchrl_traj.ring._keys import Path, path_of
from torchrl_traj.ring._ring import Ring

_NOT_OBSERVED = {"reward", "done", "terminated", "truncated", "is_init", "policy_version"}


def observation_paths(ring: Ring) -> list[Path]:
    """The entries that have a twin under "next"; those named like observations, if any are."""
    columns = ring.columns
    twins = [
        path
        for path in columns.paths()
        if columns.has(("next", *path))
        and path[-1] not in _NOT_OBSERVED
        and path != path_of(ring.keys, "value")
        and columns.like(path).shape == columns.like(("next", *path)).shape
    ]
    named = [path for path in twins if any(part.startswith(("obs", "pixels")) for part in path)]
    return named or twins


def jumps(ring: Ring, path: Path, start: int, stop: int) -> Tensor:
    """Whether the next ``path`` of the steps ``start:stop`` is not the following step's own."""
    told = ring.stretch(("next", *path), start, stop)
    found = ring.stretch(path, start + ring.lanes, stop + ring.lanes)
    dtype = torch.promote_types(told.dtype, found.dtype)
    return differs(told.to(dtype), found.to(dtype))
