"""Restores the ``[num_envs, T]`` shape of a write that TorchRL's Trainers have flattened.

A *lane* holds the steps of one environment. A wrong guess at the layout would join steps of
different environments, so it is checked against the trajectory ids or the next observations.
"""

from __future__ import annotations

import operator

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import Path, flag_paths, show
from torchrl_traj.ring.ring import Ring, jumps, rollout_ring
from torchrl_traj.ring.table import Table
from torchrl_traj.store.checks import Write
from torchrl_traj.store.values import Settings
from torchrl_traj.tensors import Leaves, differs, moved


def unflattened(write: Write, settings: Settings) -> Write:
    """Returns a 1-D write, split into ``num_envs`` lanes.

    It raises unless the data shows that the steps lie one environment after the other, each in time
    order.
    """
    lanes, count = settings.num_envs or 1, write.steps
    paths = flag_paths(settings.keys, write.leaves.__contains__)
    leaves = _with_padding_back(write.leaves, paths, lanes)
    result = write._replace(flat_lanes=lanes)
    if leaves is not None:
        result = write._replace(leaves=leaves, batch=leaves[paths["mask"]].shape[:2], time_dim=1)
    if leaves is None and count % lanes:
        fault: str | None = f"they do not divide by num_envs={lanes}"
    else:
        grids = {path: result.grid(path) for path in result.leaves}
        fault = _disorder(rollout_ring(grids, write.groups, settings.keys))
    if fault is None:
        return result
    raise ValueError(
        f"extend got {count} steps in one dim, and expects them to be the steps of {lanes} "
        f"environments, one environment after the other. But {fault}. Check num_envs, or pass data "
        f"shaped [{lanes}, T]."
    )


def is_plainly_in_order(write: Write, table: Table) -> bool:
    """Returns True if a quick check shows that a flattened write lies lane by lane, in time order.

    False does not mean that the order is wrong: the full check in ``unflattened`` then decides.
    """
    flags, leaves, lanes = table.flag_paths, write.leaves, write.flat_lanes
    found = {
        field: leaves[path].numpy(force=True).reshape(lanes, -1)
        for field in ("done", "traj_ids", "mask")
        if (path := flags.get(field)) in leaves
    }
    if "done" not in found or any(x.size != write.batch[0] for x in found.values()):
        return False
    ends = found["done"][:, :-1]
    if "traj_ids" not in found:
        if not (seen := table.observations):
            return False
        nexts, own = leaves[("next", *seen[0])], leaves[seen[0]]
        if nexts.dtype is not own.dtype:
            return False
        unlike = differs(nexts[:-1], own[1:]).numpy(force=True)
        return not (np.append(unlike, False).reshape(lanes, -1)[:, :-1] > ends).any()
    ids = found["traj_ids"]
    changes = (ids[:, 1:] != ids[:, :-1]) > ends
    # This package's collector numbers trajectories so that ``id % lanes`` is the lane.
    if "mask" in found:
        real = found["mask"] != 0
        strays = real & (ids % lanes != np.arange(lanes)[:, None])
        return not (strays.any() or (changes & real[:, 1:] & real[:, :-1]).any())
    firsts, lasts = ids[:, 0].tolist(), ids[:, -1].tolist()
    is_shared = len(set(firsts)) < lanes or any(map(operator.eq, lasts, firsts[1:]))
    return not (is_shared or np.count_nonzero(changes))


def _with_padding_back(leaves: Leaves, paths: dict[str, Path], lanes: int) -> Leaves | None:
    """Puts back the padding that a Trainer removed with ``batch[mask]``, or returns None.

    This needs ``id % lanes`` to be each step's lane, as it is for this package's collector. The
    padding stood for resets, so it goes after a lane's first episode end, or at the front of a lane
    that has none. The result is ``[lanes, T]``. It is None if no padding seems to be missing, or if
    the ids do not show the lanes.
    """
    if not {"mask", "traj_ids", "done"} <= paths.keys() or not leaves[paths["mask"]].all():
        return None
    mask = leaves[paths["mask"]]
    lane = leaves[paths["traj_ids"]].reshape(len(mask), -1)[:, 0].long().cpu() % lanes
    counts = lane.bincount(minlength=lanes)
    if (lane.diff() < 0).any() or counts.min() == counts.max():
        return None
    length, time = int(counts.max()), torch.arange(len(lane)) - (counts.cumsum(0) - counts)[lane]
    done = leaves[paths["done"]].reshape(len(lane), -1).bool().all(1).cpu()
    first_end = torch.full([lanes], -1).scatter_reduce(
        0, lane[done], time[done], "amin", include_self=False
    )
    places = lane * length + time + (time > first_end[lane]) * (length - counts)[lane]

    def padded(x: Tensor) -> Tensor:
        result = plain.indexable(x).new_zeros(lanes * length, *x.shape[1:])
        result[moved(places, x.device)] = plain.indexable(x.detach())
        return result.view(x.dtype).unflatten(0, (lanes, length))

    result = {path: padded(x) for path, x in leaves.items()}
    ids, real = result[paths["traj_ids"]], result[paths["mask"]].bool().reshape(lanes, length, -1)
    ids.masked_fill_(with_rank(~real.any(2), ids.ndim), -1)
    return result


def _disorder(ring: Ring) -> str | None:
    """Returns a reason to doubt that these ``[T, lanes]`` steps are in order, or None."""
    links, table = ring.links(), ring.table
    if "traj_ids" in table.flag_paths:
        ids = table.leaves[table.flag_paths["traj_ids"]].reshape(ring.length, ring.lanes, -1)[
            ..., 0
        ]
        both_real = links.mask[:-1] & links.mask[1:]
        explained = (links.done | links.link)[:-1] | links.start[1:]
        if (both_real & ~explained & (ids[:-1] != ids[1:])).any():
            return "a trajectory id changes where no episode ends"
        lane = torch.arange(ring.lanes, device=ring.device)
        counted = links.mask & (ids >= 0)
        if len((ids.long() * ring.lanes + lane)[counted].unique()) > len(ids[counted].unique()):
            return "one trajectory id stands in two lanes"
    elif ring.length > 1:
        if not (seen := ring.table.observations):
            return "they have neither trajectory ids nor next observations to check that by"
        linked = links.link[:-1].reshape(-1)
        if (jumps(ring, seen[0], 0, ring.size - ring.lanes) & linked).any():
            return (
                f"a next {show(seen[0])} is not the following step's own. If that entry is no "
                "observation, name those that are with Keys(observation=...)"
            )
    return None
