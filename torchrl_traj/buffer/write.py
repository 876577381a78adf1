"""The way from a user's TensorDict into the store."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.datasets.conform import Conformer, reconciled
from torchrl_traj.datasets.forms import Episodes
from torchrl_traj.datasets.packing import pack
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import Path, as_path, flag_paths, lending_keys
from torchrl_traj.ring.ring import Ring, jumps, observation_paths, rollout_ring
from torchrl_traj.samplers.base import is_ours
from torchrl_traj.samplers.prioritized import has_own_priorities, is_prioritized
from torchrl_traj.samplers.updates import announce, update_at
from torchrl_traj.store.checks import Write, time_of_write, write_of
from torchrl_traj.store.own import FORKED_UNSHARED
from torchrl_traj.store.values import Settings
from torchrl_traj.store.write import append
from torchrl_traj.tensors import Leaves, assemble, moved

# Giving a flattened [num_envs * T] write, as TorchRL's Trainers make, its lanes back.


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


# The way from a user's TensorDict into the store, and the samplers that must hear of it.


def write_steps(
    buffer: ReplayBuffer, data: TensorDictBase, time_dim: int | None, **options: Any
) -> Tensor:
    """``extend`` and ``add``. The ``options`` are those of ``_append``."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(write_steps)(buffer, data, time_dim, **options)
    store, continues = buffer._store, options["continues"]
    if continues is not None:
        options["continues"] = bool(continues)
    flat = time_dim is not None and data.ndim == 1 and (store.settings.num_envs or 1) > 1
    if flat and not len(data):  # A Trainer has dropped a row that was all padding.
        return torch.zeros(0, 2, dtype=torch.long)
    given = write_of(data, time_dim, store.settings.keys)
    write = _through_transforms(buffer, unflattened(given, store.settings) if flat else given)
    if write is None:
        return torch.zeros(0, 2, dtype=torch.long)
    _check_process(buffer)
    with store.locked():
        if store.now.has_episodes:
            write = reconciled(store, write)
        return _append(buffer, write, **options)


def write_episodes(
    buffer: ReplayBuffer, episodes: Episodes, next_keys: list[Path] | None, cleans: bool
) -> None:
    _check_process(buffer)
    store = buffer._store
    with store.locked():
        conformer, transformed = (
            Conformer(store, next_keys, cleans),
            partial(_through_transforms, buffer),
        )
        pack(store, episodes, conformer, transformed, partial(_append, buffer))


def _check_process(buffer: ReplayBuffer) -> None:
    """Refuses a write from a forked process that the others would never see."""
    if os.getpid() == buffer._store.pid:
        return
    if not buffer.shared:
        raise RuntimeError(FORKED_UNSHARED)
    if not buffer.storage.initialized and not compat.allocates_anywhere(buffer.storage):
        raise RuntimeError(
            "This buffer was forked before its storage was allocated. Write to it once and empty() "
            "it before starting the process, or use a storage with shared_init=True."
        )


def _through_transforms(buffer: ReplayBuffer, write: Write) -> Write | None:
    """What the inverse of the buffer's transforms leaves of a write."""
    transform, settings = compat.transform_of(buffer), buffer._store.settings
    if not compat.has_transforms(transform):
        return write
    # Copies, since a transform may work in place.
    leaves = {path: write.grid(path).transpose(0, 1).clone() for path in write.leaves}
    data = assemble(
        leaves,
        write.groups,
        (write.lanes, write.steps),
        None,
        timed=True,
        lookup=lambda _: {0: "", **write.strings},
    )
    with lending_keys(settings.keys, laid_out=True):
        data = transform.inv(data)
    if data is None:
        return None
    return write_of(data, time_of_write(data, settings.num_envs), settings.keys)


def _append(buffer: ReplayBuffer, write: Write, prioritize: bool = True, **options: Any) -> Tensor:
    """The store's ``append``, and then what samplers must be told."""
    index = append(buffer._store, write, **options)
    sampler = compat.sampler_of(buffer)
    has_other_readers = len(compat.attached(buffer._store.storage)) > 1  # beside the store
    if has_other_readers or not is_ours(sampler):
        announce(sampler, buffer._store, index)
    if prioritize and (path := as_path(buffer.priority_key)) in write.leaves:
        errors = write.grid(path).reshape(len(index), -1)
        if has_own_priorities(sampler):
            buffer.update_priority(index, errors.amax(1))
        elif is_prioritized(sampler) and sampler.by is None:
            update_at(sampler, buffer._store, index, errors)
    return index
