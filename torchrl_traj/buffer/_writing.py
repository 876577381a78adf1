"""The way from a user's TensorDict into the store, and the samplers that must hear of it."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.samplers import announce, has_own_priorities, is_ours, is_prioritized, update_at
from torchrl_traj.schema import Path, as_path, assemble, lending_keys
from torchrl_traj.store import (
    FORKED_UNSHARED,
    Conformer,
    Episodes,
    Write,
    append,
    pack,
    reconciled,
    time_of_write,
    unflattened,
    write_of,
)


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
