"""Giving a flattened ``[num_envs * T]`` write, as TorchRL's Trainers make, its lanes back."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.kernels import plain, with_rank
from torchrl_traj.schema import Leaves, Path, flag_paths, moved
from torchrl_traj.store._values import Settings
from torchrl_traj.store._write import Write
from torchrl_traj.timeline import Ring, jumps, observation_paths, rollout_ring


def unflattened(write: Write, settings: Settings) -> Write:
    """Raises unless the steps can be seen to lie environment by environment, in time order."""
    lanes, count = settings.num_envs or 1, write.steps
    paths = flag_paths(settings.keys, write.leaves.__contains__)
    leaves = _with_padding_back(write.leaves, paths, lanes)
    if leaves is None and not count % lanes:
        leaves = {path: x.unflatten(0, (lanes, -1)) for path, x in write.leaves.items()}
    if leaves is None:
        fault = f"they do not divide by num_envs={lanes}"
    else:
        result = write._replace(
            leaves=leaves, batch=next(iter(leaves.values())).shape[:2], time_dim=1
        )
        grids = {path: result.grid(path) for path in leaves}
        ring = rollout_ring(grids, write.groups, settings.keys)
        if (found := _disorder(ring)) is None:
            return result
        fault = found
    raise ValueError(
        f"extend got {count} steps in one dim, and takes them for {lanes} environments' steps, one "
        f"environment after the other. But {fault}. Check num_envs, or pass data shaped "
        f"[{lanes}, T]."
    )


def _with_padding_back(leaves: Leaves, paths: dict[str, Path], lanes: int) -> Leaves | None:
    """Undoes a Trainer's ``batch[mask]`` of steps whose id tells the lane, as ours do.

    Their padding stood for resets, so it goes after a lane's first end or, without one, in front.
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
    """What speaks against the order of these ``[T, lanes]`` steps, if anything does."""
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
        if not (seen := observation_paths(ring)):
            return "they have neither trajectory ids nor next observations to check that by"
        linked = links.link[:-1].reshape(-1)
        if (jumps(ring, seen[0], 0, ring.size - ring.lanes) & linked).any():
            return "a next observation is not the following step's"
    return None
