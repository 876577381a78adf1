"""Checks the arguments of a ``TrajectoryBuffer``, and builds its parts from them.

``blueprint`` goes the other way: it recovers the arguments from a buffer, to build an empty copy.
"""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ReplayBuffer,
    RoundRobinWriter,
    SliceSampler,
    Storage,
    TensorStorage,
)
from torchrl.data.replay_buffers import Sampler, Transition

from torchrl_traj import compat
from torchrl_traj.checks import MOST_LANES, integer, optional
from torchrl_traj.goals.goal import Goal, targets_of
from torchrl_traj.goals.relabel import Relabeller
from torchrl_traj.groups import GroupAdvantageTransform, refused_in_buffer
from torchrl_traj.keys import (
    DEFAULT_KEYS,
    Key,
    Keys,
    Path,
    as_path,
    checked_keys,
    merged_keys,
    named,
    paths_of,
    show,
)
from torchrl_traj.samplers.base import RingSampler, check_batch_size
from torchrl_traj.samplers.prioritized import has_own_priorities
from torchrl_traj.samplers.slices import TrajectorySliceSampler
from torchrl_traj.samplers.steps import StepSampler
from torchrl_traj.store.values import Settings
from torchrl_traj.store.view import own_store, owner_of
from torchrl_traj.windows.ahead import FutureWindows, NStep, Offsets, offset_windows_of
from torchrl_traj.windows.history import HistoryWindows, keys_of, streams_of


def make_storage(
    capacity: int | None, storage: TensorStorage | None, device: torch.device | str | None
) -> TensorStorage:
    """Returns a new storage for ``capacity`` steps, or the user's ``storage`` after checking it."""
    if capacity is None and storage is None:
        raise ValueError(
            "The buffer needs a size. Give either capacity, in steps over all lanes, or a storage "
            "with ndim=2."
        )
    if capacity is not None and storage is not None:
        raise ValueError("A storage has its own size. Give either capacity or storage, not both.")
    if storage is None:
        return LazyTensorStorage(integer("capacity", capacity), ndim=2, device=device or "cpu")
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
            "This storage belongs to another TrajectoryBuffer. Use that buffer's copy(), or read "
            "the storage through one of TorchRL's own buffers."
        )
    return storage


def make_sampler(sampler: Sampler | Callable[[], Sampler] | None) -> Sampler:
    """Returns the given sampler, the one that a factory builds, or by default a ``StepSampler``."""
    if sampler is None:
        return StepSampler()
    return sampler() if callable(sampler) else sampler


def make_settings(
    *,
    history: HistoryWindows | None,
    n_step: NStep | None,
    future: FutureWindows | None,
    offsets: Offsets,
    goals: Mapping[Key, Goal] | None,
    sampler: Sampler,
    keys: Keys | None,
    store_once: Key | Iterable[Key],
    max_rollouts: int | None,
    num_envs: int | None,
) -> Settings:
    """Checks that the constructor's arguments agree, and returns them as the store's settings."""
    _check_kind("history", history, HistoryWindows, '{"observation": 4}')
    _check_kind("n_step", n_step, NStep, "3, gamma=0.99")
    _check_kind("future", future, FutureWindows, '{"action": 16}')
    keys_of_parts = keys_of(history), *[getattr(part, "keys", None) for part in (n_step, future)]
    keys = _settle_keys(keys, keys_of_parts, sampler)
    targets = targets_of(goals)
    if n_step is not None and n_step.sums and any(target.ends for target in targets):
        raise ValueError(
            "A goal's terminated= would end the n-step sum of the reward, but not the sums of the "
            "entries in NStep's sums=. Leave out one of the two."
        )
    streams, offset_windows = streams_of(history, keys), offset_windows_of(future, offsets)
    windowed = [x.source for x in streams] + [x.source for x in offset_windows]
    return Settings(
        keys=keys,
        streams=streams,
        store_once=_once_keys(store_once),
        max_rollouts=optional(integer)("max_rollouts", max_rollouts),
        num_envs=optional(partial(integer, most=MOST_LANES))("num_envs", num_envs),
        looks_ahead=n_step is not None,
        sums=() if n_step is None else n_step.sums,
        offset_windows=offset_windows,
        targets=targets,
        relabeller=Relabeller(goals or {}, targets, windowed) or None,
    )


def _check_kind(name: str, value: object, kind: type, example: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__}, got {type(value).__name__}. Write "
            f"{name}={kind.__name__}({example}), for instance."
        )


def _settle_keys(keys: Keys | None, parts: Iterable[Keys | None], sampler: Sampler) -> Keys:
    """Merges the buffer's ``keys`` with those of its windows and n-step. Raises if they conflict.

    If none of them names an entry, the sampler's keys are used.
    """
    settled = checked_keys(keys) or DEFAULT_KEYS
    for part in filter(None, parts):
        for field in named(part):
            names = [getattr(x, field) and paths_of(x, field) for x in (part, settled)]
            if field in named(settled) and names[0] != names[1]:
                raise ValueError(
                    f"{field} is named both {getattr(settled, field)!r} and "
                    f"{getattr(part, field)!r}. A buffer, its windows and its n_step must agree."
                )
        settled = merged_keys(settled, part)
    if not named(settled) and isinstance(sampler, RingSampler):
        return sampler.keys or settled
    return settled


def _once_keys(store_once: Key | Iterable[Key]) -> list[Path]:
    """Returns the keys of ``store_once`` as tuples. Raises for one that starts with "next"."""
    paths = [as_path(key) for key in ([store_once] if isinstance(store_once, str) else store_once)]
    for path in paths:
        if path[0] == "next":
            raise ValueError(f"store_once takes keys without 'next', got {show(path)}.")
    return paths


def check_parts(buffer: ReplayBuffer) -> None:
    """Raises for a writer, ``dim_extend`` or transform that a ``TrajectoryBuffer`` cannot use."""
    if not isinstance(buffer.writer, RoundRobinWriter):
        raise ValueError(
            "A TrajectoryBuffer needs a RoundRobinWriter to keep its steps in time order, got "
            f"{type(buffer.writer).__name__}. Leave out writer=."
        )
    if buffer.dim_extend != 1:
        raise ValueError(
            "A TrajectoryBuffer finds the time dim of each write itself. Leave out dim_extend=."
        )
    if any(isinstance(part, GroupAdvantageTransform) for part in buffer.transform.modules()):
        raise refused_in_buffer()


# The arguments of TorchRL's buffers that a TrajectoryBuffer refuses, each with the reason.
_REFUSED = {
    "delayed_init": ("its construction cannot be delayed"),
    "consume_after_n_samples": "removing sampled steps would break the order of time. For epochs, "
    "use StepSampler(replacement=False)",
}


def check_arguments(arguments: dict[str, object]) -> None:
    """Removes the ``_REFUSED`` arguments from ``arguments``. Raises if one of them is set."""
    for name, reason in _REFUSED.items():
        if arguments.pop(name, None) not in (None, False):
            raise ValueError(f"Leave out {name}= for a TrajectoryBuffer: {reason}.")


def check_sampler(
    sampler: Sampler, n_step: NStep | None, batch_size: int | None, sample_unit: object
) -> None:
    """Raises if the sampler cannot work with this ``n_step``, batch size or sample unit."""
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be a Sampler, got {type(sampler).__name__}.")
    if n_step is not None and isinstance(sampler, (TrajectorySliceSampler, SliceSampler)):
        raise ValueError(
            "n_step cannot be combined with a slice sampler: slices stay one-step. Call "
            "NStep.build on the sampled slices instead."
        )
    if isinstance(sampler, RingSampler) and not isinstance(sample_unit, Transition | None):
        raise ValueError(
            f"sample_unit= would have no effect with a {type(sampler).__name__}. For sequences use "
            "TrajectorySliceSampler, or pass one of TorchRL's samplers."
        )
    if isinstance(sampler, RingSampler) and batch_size is not None:
        check_batch_size(sampler, batch_size)


def why_not_shareable(buffer: ReplayBuffer) -> str | None:
    """Returns why the buffer cannot be shared between processes, or None if it can be."""
    storage, fault = buffer.storage, None
    if storage.device == "auto" or storage.device.type != "cpu":
        fault = f"its storage is on {storage.device}. Keep it on the CPU"
    elif compat.is_compilable(storage) or compat.is_compilable(buffer.writer):
        fault = "compilable=True keeps its write head in one process. Leave that out"
    elif has_own_priorities(buffer.sampler):
        fault = "a PrioritizedSampler keeps priorities in one process. Use PrioritizedStepSampler"
    elif importlib.util.find_spec("fcntl") is None:
        fault = "this system has no flock. Use service_backend='ray', or write from one process"
    return fault


def blueprint(buffer: ReplayBuffer, settings: Settings) -> dict[str, Any]:
    """Returns the arguments for an empty buffer like this one, which shares no mutable state.

    The generator is left out. ``TrajectoryBuffer._from_blueprint`` takes the result.
    """
    storage, options = buffer.storage, compat.options(buffer)
    del options["generator"]
    sampler = copy.deepcopy(buffer.sampler)
    compat.reset_sampler(sampler)
    return options | {
        "capacity": own_store(buffer).capacity,
        "on_disk": isinstance(storage, LazyMemmapStorage),
        "device": storage.device,
        "sampler": sampler,
        "batch_size": buffer.batch_size,
        "num_envs": settings.num_envs,
        "max_rollouts": settings.max_rollouts,
        "history": buffer.history,
        "future": buffer.future,
        "offsets": dict(buffer.offsets),
        "goals": dict(buffer.goals),
        "n_step": copy.copy(buffer.n_step),
        "store_once": settings.store_once,
        "keys": settings.keys,
        "transform": copy.deepcopy(buffer.transform),
        "priority_key": buffer.priority_key,
        "track_generations": buffer.writer.tracks_generations,
    }
