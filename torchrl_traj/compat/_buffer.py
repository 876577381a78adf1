"""The private state of TorchRL's buffers and samplers.

Our subclasses also override private *hooks*. ``tests/compat`` names both kinds, so that an upgrade
of TorchRL fails there first.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer
from torchrl.data.replay_buffers import Sampler, SamplerEnsemble
from torchrl.data.replay_buffers.storages import _collate_id
from torchrl.envs import Compose

from torchrl_traj.compat._storage import drop_locks

_SAMPLE_COUNTERS = ("_sample_call_count_value", "_sampled_item_count_value")
# Attributes that TorchRL gives a buffer after its constructor has run.
LATE_ATTRIBUTES = frozenset({"_iterator", "_distributed_service", "_prefetch_executor"})


@contextmanager
def stock_lock(buffer: ReplayBuffer) -> Iterator[None]:
    """Holds one of TorchRL's buffers against other threads and, if it is shared, processes."""
    with buffer._replay_lock, buffer._write_lock:
        yield


def share_buffer(buffer: ReplayBuffer) -> None:
    """TorchRL's ``share``, without the locks that a process could die holding."""
    ReplayBuffer.share(buffer, True)
    buffer._write_lock = nullcontext()
    drop_locks(buffer, *_SAMPLE_COUNTERS)


def wake_waiters(buffer: ReplayBuffer) -> None:
    """Call it without the buffer's locks: waiters take theirs in the opposite order."""
    buffer._notify_replay_state_change()


def direct_batch_size(buffer: ReplayBuffer, given: int | None) -> int | None:
    """The size to draw, or None if TorchRL's ``sample`` has more to do than to draw it."""
    if buffer._service_shutdown or buffer._sample_dependency is not None:
        return None
    default = buffer._batch_size
    return default if given is None else given if default is None or default == given else None


def is_bare(buffer: ReplayBuffer) -> bool:
    """Whether a buffer hands its batches out as they were read."""
    changes = buffer._pin_memory or buffer._collate_fn is not _collate_id
    return not (changes or has_transforms(buffer._transform))


def count_sample(buffer: ReplayBuffer, steps: int) -> None:
    """Adds one call to the counts that ``stats`` reports."""
    if buffer.shared:
        buffer._sample_call_count_value.value += 1
        buffer._sampled_item_count_value.value += steps
    else:
        buffer._sample_call_count_value += 1
        buffer._sampled_item_count_value += steps


def set_sample_counts(buffer: ReplayBuffer, *counts: int) -> None:
    for name, count in zip(_SAMPLE_COUNTERS, counts):
        buffer._set_counter(name, count)


@contextmanager
def without_prefetched(buffer: ReplayBuffer) -> Iterator[None]:
    """Discards the batches that were drawn ahead, and lets no more be drawn meanwhile."""
    with buffer._futures_lock:
        wait([*buffer._prefetch_queue, *buffer._pending_update_futures])
        buffer._prefetch_queue.clear()
        yield


def options(buffer: ReplayBuffer) -> dict[str, Any]:
    """The constructor arguments of a buffer that TorchRL does not expose."""
    return {
        "generator": buffer._rng,
        "pin_memory": buffer._pin_memory,
        "collate_fn": buffer._collate_fn,
        "sample_unit": buffer._sample_unit,
    }


def sampler_of(buffer: ReplayBuffer) -> Sampler:
    """``buffer.sampler``, without the delay of TorchRL's wrapper."""
    return buffer._sampler


def keep_iterator(buffer: ReplayBuffer, make: Callable[[], Iterator[TensorDictBase]]) -> None:
    """Gives ``buffer.next`` its iterator, unless it is in the middle of one."""
    buffer._iterator = buffer._iterator or make()


def sampler_attributes(sampler: Sampler) -> dict[str, object]:
    """All but its generator, which is the buffer's."""
    return {name: x for name, x in vars(sampler).items() if name != "_rng"}


def generator_of(buffer: ReplayBuffer) -> torch.Generator | None:
    return buffer._rng


def transform_of(buffer: ReplayBuffer) -> Compose:
    return buffer._transform


def collated(buffer: ReplayBuffer, batch: TensorDictBase) -> TensorDictBase:
    return buffer._collate_fn(batch)


def pins_memory(buffer: ReplayBuffer) -> bool:
    return buffer._pin_memory


def has_transforms(transform: Compose) -> bool:
    """``bool(len(transform))``, ten times sooner."""
    return bool(transform._modules["transforms"]._modules)


def set_batch_size(buffer: ReplayBuffer, batch_size: int | None) -> None:
    buffer._batch_size = batch_size


def lend_generator(buffer: ReplayBuffer, device: torch.device) -> None:
    """TorchRL's samplers draw on the storage's device, and need a generator of that device.

    If the buffer's is elsewhere, they get one that it has seeded.
    """
    own = buffer._rng
    if own is not None and own.device.type != device.type and device.type in ("cpu", "cuda"):
        seed = int(torch.randint(1 << 62, (), generator=own, device=own.device))
        buffer._storage._rng = buffer._sampler._rng = torch.Generator(device).manual_seed(seed)


def update_if_present(
    buffer: ReplayBuffer, apply: Callable[[Tensor, dict[Any, Tensor]], None], **arguments: Any
) -> Any:
    """TorchRL decides which steps a conditional update reaches, and ``apply`` stores it."""
    storage = SimpleNamespace(
        supports_conditional_update=True,
        _conditional_patch_leaf=buffer._storage._conditional_patch_leaf,
        _validate_conditional_patch=buffer._storage._validate_conditional_patch,
        _apply_conditional_patch=apply,
    )
    locks = {"_replay_lock": nullcontext(), "_write_lock": nullcontext()}
    stand_in = SimpleNamespace(_storage=storage, _writer=buffer._writer, **locks)
    return ReplayBuffer.update_if_present(stand_in, **arguments)


def name_sample(sampler: Sampler, data: TensorDictBase) -> TensorDictBase:
    return sampler._set_sample_names(data)


def reset_sampler(sampler: Sampler) -> None:
    sampler._empty()


def ray_actor(buffer: object) -> Any:
    """The actor behind a Ray-hosted buffer or one of its clients; None for a local buffer."""
    state = getattr(buffer, "__dict__", {})
    return state.get("_rb", state.get("_actor"))


_ENSEMBLE_FILE = SamplerEnsemble.sample.__code__.co_filename
_UPDATE_FROM_BATCH = inspect.unwrap(TensorDictReplayBuffer.update_tensordict_priority).__code__


def batch_being_prioritized() -> tuple[TensorDictBase | None, Any]:
    """If ``update_tensordict_priority`` led to the caller: its batch, and the key of the errors.

    TorchRL passes a sampler neither the batch's mask nor, for slices, the lanes of its index,
    and has no hook for them. So this looks for its frame on the stack.
    """
    frame: FrameType | None = sys._getframe(2)
    for _ in range(6):  # Wrappers and subclasses stand between.
        if frame is not None and frame.f_code is _UPDATE_FROM_BATCH:
            return frame.f_locals["data"], frame.f_locals["self"].priority_key
        frame = frame and frame.f_back
    return None, None


def called_by_ensemble() -> bool:
    """Whether a ``SamplerEnsemble`` led to the caller. Only the stack can tell."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(4):  # Subclasses stand between.
        if frame is not None and frame.f_code.co_filename == _ENSEMBLE_FILE:
            return True
        frame = frame and frame.f_back
    return False
