"""Checks and converts a user's TensorDict, and writes it to a ``TrajectoryBuffer``'s store.

A ``Write`` is the checked data, as a flat dict of tensors with its layout in lanes and time.
"""

from __future__ import annotations

import os
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.buffer.flat import is_plainly_in_order, unflattened
from torchrl_traj.datasets.conform import Conformer
from torchrl_traj.datasets.flags import reconciled
from torchrl_traj.datasets.forms import Episodes
from torchrl_traj.datasets.packing import pack
from torchrl_traj.keys import Path, as_path, using_keys
from torchrl_traj.samplers.base import RingSampler, announce
from torchrl_traj.samplers.prioritized import has_own_priorities, is_prioritized, update_at
from torchrl_traj.store.checks import Write, time_of_write, write_of
from torchrl_traj.store.own import FORKED_UNSHARED, OwnStore
from torchrl_traj.store.values import Settings
from torchrl_traj.store.view import own_store
from torchrl_traj.store.write import append
from torchrl_traj.tensors import assemble


def write_steps(
    buffer: ReplayBuffer,
    store: OwnStore,
    data: TensorDictBase,
    single: bool,
    continues: bool | None,
    new_rollout: bool,
    prioritize: bool,
) -> Tensor:
    """Carries out ``extend``, or ``add`` if ``single`` is True, and returns the steps' indices.

    ``prioritize`` says whether a ``td_error`` entry sets the priorities of the new steps.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(write_steps)(
            buffer, store, data, single, continues, new_rollout, prioritize
        )
    continues = None if continues is None else bool(continues)

    # A TensorDict with the keys, shapes and strides of the last one reuses that write's plan, and
    # goes straight to the kernels.
    tensors, kind = compat.tensors_and_kind(data)
    is_plain = kind is not None and not compat.has_transforms(buffer)
    with store.locked():
        columns = store.sync_columns()
        may_repeat = is_plain and store.counters.next_row
        if columns and may_repeat and (repeated := columns.plans.repeat(tensors, kind, single)):
            write, plan = repeated
            if write.flat_lanes == 1 or is_plainly_in_order(write, plan.table):
                index = append(store, write, plan, continues, new_rollout)
                _tell_samplers(buffer, store, write, index, prioritize)
                return index

    # Any other TensorDict is checked and converted first.
    checked = _checked(data, single, store.settings)
    converted = checked and _through_transforms(buffer, store.settings, checked)
    if converted is None:
        return torch.zeros(0, 2, dtype=torch.long)
    _check_may_write(store)
    with store.locked():
        write = reconciled(store, converted) if store.counters.has_episodes else converted
        index = append(store, write, None, continues, new_rollout)
        if is_plain and [*map(id, write.leaves.values())] == [*map(id, tensors)]:
            assert store.columns is not None
            store.columns.plans.remember(write, kind, single)
        _tell_samplers(buffer, store, write, index, prioritize)
        return index


def _tell_samplers(
    buffer: ReplayBuffer, store: OwnStore, write: Write, index: Tensor, prioritize: bool
) -> None:
    """Tells TorchRL's samplers about new steps, and sets priorities from a ``td_error`` entry."""
    sampler, readers = compat.listeners(buffer)
    # The store itself is always attached to the storage, so a second reader is another buffer.
    if len(readers) > 1 or RingSampler not in type(sampler).__mro__:
        announce(sampler, store, index)
    key = buffer.priority_key
    if prioritize and (path := (key,) if type(key) is str else as_path(key)) in write.leaves:
        errors = write.grid(path).reshape(len(index), -1)
        if has_own_priorities(sampler):
            buffer.update_priority(index, errors.amax(1))
        elif is_prioritized(sampler) and sampler.by is None:
            update_at(sampler, store, index, errors)


def _checked(data: TensorDictBase, single: bool, settings: Settings) -> Write | None:
    """Checks ``data`` and returns it as a ``Write``, or None for an empty flattened batch."""
    if single:
        timed = isinstance(data, TensorDictBase) and "time" in compat.dim_names(data)
        if timed and data.numel() > 1:
            raise ValueError(
                "add takes one step for each environment, but the data of shape "
                f"{list(data.shape)} has a dim named 'time'. Use extend."
            )
        return write_of(data, None, settings.keys)
    time_dim = time_of_write(data, settings.num_envs)
    if data.ndim > 1 or (settings.num_envs or 1) == 1:
        return write_of(data, time_dim, settings.keys)
    if not len(data):  # A Trainer has dropped a row that was all padding.
        return None
    return unflattened(write_of(data, time_dim, settings.keys), settings)


def write_episodes(
    buffer: ReplayBuffer, episodes: Episodes, next_keys: list[Path] | None, cleans: bool
) -> None:
    """Packs whole episodes into the buffer, for ``add_episodes`` and ``from_episodes``.

    With ``cleans``, a buffer that has no columns yet stores the reward and the end flags in
    TorchRL's standard form, whatever form the episodes have.
    """
    store = own_store(buffer)
    _check_may_write(store)
    with store.locked():
        transformed = partial(_through_transforms, buffer, store.settings)
        conformer = Conformer(store, next_keys, cleans)
        pack(
            store,
            episodes,
            conformer,
            transformed,
            partial(_tell_samplers, buffer, store, prioritize=True),
        )


def _check_may_write(store: OwnStore) -> None:
    """Raises if the buffer is read-only, or if other processes would not see a fork's write."""
    store.require_writable()
    if os.getpid() == store.pid:
        return
    if not store.is_shared:
        raise RuntimeError(FORKED_UNSHARED)
    if not store.storage.initialized and not compat.allocates_in_any_process(store.storage):
        raise RuntimeError(
            "This buffer was forked before its storage was allocated. Write to it once and empty() "
            "it before starting the process, or use a storage with shared_init=True."
        )


def _through_transforms(buffer: ReplayBuffer, settings: Settings, write: Write) -> Write | None:
    """Applies the inverse of the buffer's transforms to a write. Returns None if they drop it."""
    if not compat.has_transforms(buffer):
        return write
    # Copy the tensors, because a transform may work in place.
    leaves = {path: write.grid(path).transpose(0, 1).clone() for path in write.leaves}
    data = assemble(
        leaves,
        write.groups,
        (write.lanes, write.steps),
        None,
        timed=True,
        lookup=lambda _: {0: "", **write.strings},
    )
    with using_keys(settings.keys, laid_out=True):
        data = buffer.transform.inv(data)
    if data is None:
        return None
    return write_of(data, time_of_write(data, settings.num_envs), settings.keys)
