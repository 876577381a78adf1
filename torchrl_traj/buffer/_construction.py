"""The arguments of a ``TrajectoryBuffer``: combinations that cannot work, and fresh twins."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    RoundRobinWriter,
    SliceSampler,
    Storage,
    TensorStorage,
)

from torchrl_traj._checks import whole
from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._keys import (
    DEFAULT_KEYS,
    Key,
    Keys,
    Path,
    as_path,
    checked_keys,
    named,
    overlaid,
    paths_of,
    show,
)
from torchrl_traj.ring._sources import owner_of
from torchrl_traj.samplers import TrajectorySliceSampler
from torchrl_traj.samplers._base import RingSampler


def make_storage(capacity: int | None, storage: Any, device: Any) -> Any:
    if (capacity is None) == (storage is None):
        raise ValueError("Give either capacity, in steps over all lanes, or a storage with ndim=2.")
    if storage is None:
        return LazyTensorStorage(whole("capacity", capacity), ndim=2, device=device or "cpu")
    storage = storage() if callable(storage) and not isinstance(storage, Storage) else storage
    if not isinstance(storage, TensorStorage) or storage.ndim != 2:
        raise ValueError(
            "storage must be a LazyTensorStorage or LazyMemmapStorage with ndim=2, got "
            f"{type(storage).__name__} with ndim={getattr(storage, 'ndim', None)}."
        )
    if device is not None and torch.device(device).type != getattr(storage.device, "type", None):
        raise ValueError(f"device={device}, but the storage is on {storage.device}. Give only one.")
    if owner_of(storage) is not None:
        raise ValueError(
            "This storage belongs to another TrajectoryBuffer. Use its copy(), or read the storage "
            "through a stock buffer."
        )
    return storage


def settle_keys(keys: Keys | None, history: Any, n_step: Any, sampler: Any) -> Keys:
    """The names that the buffer, its windows and its n-step give; failing those, its sampler's."""
    settled = checked_keys(keys) or DEFAULT_KEYS
    for part in filter(None, [getattr(history, "_keys", None), getattr(n_step, "keys", None)]):
        for field in named(part):
            if field in named(settled) and paths_of(part, field) != paths_of(settled, field):
                raise ValueError(
                    f"{field} is named both {getattr(settled, field)!r} and "
                    f"{getattr(part, field)!r}. A buffer, its history and its n_step must agree."
                )
        settled = overlaid(settled, part)
    if not named(settled) and isinstance(sampler, RingSampler):
        return sampler.keys or settled
    return settled


def once_keys(store_once: Key | Iterable[Key]) -> list[Path]:
    paths = [as_path(key) for key in ([store_once] if isinstance(store_once, str) else store_once)]
    for path in paths:
        if path[0] == "next":
            raise ValueError(f"store_once takes keys without 'next', got {show(path)}.")
    return paths


def check_parts(buffer: Any) -> None:
    if not isinstance(buffer.writer, RoundRobinWriter):
        raise ValueError(
            f"Time order needs a RoundRobinWriter, got {type(buffer.writer).__name__}. Leave out "
            "writer=."
        )
    if buffer.dim_extend != 1:
        raise ValueError("A TrajectoryBuffer finds time itself. Leave out dim_extend=.")


def check_sampler(sampler: Any, n_step: Any, batch_size: int | None) -> None:
    if n_step is not None and isinstance(sampler, (TrajectorySliceSampler, SliceSampler)):
        raise ValueError(
            "n_step cannot be combined with a slice sampler: slices stay one-step. Call "
            "NStep.build on the sampled slices instead."
        )
    if isinstance(sampler, TrajectorySliceSampler) and batch_size is not None:
        sampler._check_batch_size(batch_size)


def check_shareable(buffer: Any) -> None:
    storage, fault = buffer.storage, None
    if storage.device == "auto" or storage.device.type != "cpu":
        fault = f"its storage is on {storage.device}. Keep it on the CPU"
    elif _torchrl.is_compilable(storage) or _torchrl.is_compilable(buffer.writer):
        fault = "compilable=True keeps its write head in one process. Leave that out"
    elif isinstance(buffer.sampler, PrioritizedSampler):
        fault = "a PrioritizedSampler keeps its priorities in one process. Use another sampler"
    if fault:
        raise ValueError(f"This buffer cannot be shared between processes: {fault}.")


def check_foreign_write(buffer: Any) -> None:
    """Refuses a write from a forked process that the others would never see."""
    if not buffer.shared:
        raise RuntimeError(
            "This buffer was forked without being shared, so the parent would not see this write. "
            "Pass shared=True, or call share() before starting the process; or write to a copy()."
        )
    if not buffer.storage.initialized and not _torchrl.allocates_anywhere(buffer.storage):
        raise RuntimeError(
            "This buffer was forked before its storage was allocated. Write to it once and empty() "
            "it before starting the process, or use a storage with shared_init=True."
        )


def blueprint(buffer: Any) -> dict[str, Any]:
    """Arguments for an empty buffer like this one, with which it shares nothing that changes."""
    tape, storage, options = buffer._tape, buffer.storage, _torchrl.options(buffer)
    del options["generator"]
    sampler = copy.deepcopy(buffer.sampler)
    _torchrl.reset_sampler(sampler)
    return options | {
        "capacity": storage.max_size,
        "on_disk": isinstance(storage, LazyMemmapStorage),
        "device": storage.device,
        "sampler": sampler,
        "batch_size": buffer.batch_size,
        "num_envs": tape.num_envs,
        "max_rollouts": tape.max_rollouts,
        "history": buffer.history,
        "n_step": copy.copy(buffer.n_step),
        "store_once": tape.store_once,
        "keys": tape.keys,
        "transform": copy.deepcopy(buffer.transform),
        "priority_key": buffer.priority_key,
        "track_generations": buffer.writer.tracks_generations,
    }


def from_blueprint(cls: type, arguments: dict[str, Any]) -> Any:
    """Pickles name this function, so it keeps its name, its place and its arguments."""
    arguments = dict(arguments)
    arguments["writer"] = RoundRobinWriter(track_generations=arguments.pop("track_generations"))
    if arguments.pop("on_disk"):
        arguments["storage"] = LazyMemmapStorage(arguments.pop("capacity"), ndim=2)
    from torchrl_traj.buffer._buffer import TrajectoryBuffer

    buffer: Any = object.__new__(cls)  # A subclass may take other arguments.
    TrajectoryBuffer.__init__(buffer, **arguments)
    return buffer
