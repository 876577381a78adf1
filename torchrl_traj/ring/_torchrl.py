"""The only file that reads or writes the private state of TorchRL and TensorDict objects.

``TrajectoryBuffer``, the samplers and the transforms also override private *hooks* of their base
classes. ``tests/ring/test_torchrl.py`` names both kinds, so that an upgrade fails there first.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl.data import LazyMemmapStorage, TensorStorage


def unchecked_tensordict(
    entries: dict[str, Any], batch: torch.Size, device: torch.device | None, names: Any
) -> TensorDictBase:
    """The public constructor checks each entry, which costs more than gathering a minibatch."""
    return TensorDict._new_unsafe(entries, batch, device=device, names=names, nested=False)


def contents(storage: Any) -> Any:
    """The ``[rows, lanes]`` or ``[rows]`` TensorDict behind a storage; None before a write."""
    if not isinstance(storage, TensorStorage) or storage.ndim > 2:
        raise TypeError(
            "Time order needs a LazyTensorStorage or LazyMemmapStorage with ndim=1 or 2, got "
            f"{type(storage).__name__} with ndim={getattr(storage, 'ndim', None)}."
        )
    if not storage.initialized and allocates_anywhere(storage) and storage._init_event.is_set():
        storage._wait_for_init()  # Another process allocated it.
    data = storage._storage if storage.initialized else None
    if data is not None and not (is_tensor_collection(data) and data.ndim == storage.ndim):
        found = f"batch size {list(data.shape)}" if is_tensor_collection(data) else type(data)
        raise TypeError(
            f"A storage with ndim={storage.ndim} must hold a TensorDict with that many batch dims, "
            f"got {found}. For [B, T] rollouts, use LazyTensorStorage(capacity, ndim=2)."
        )
    return data


def allocates_anywhere(storage: Any) -> bool:
    """Whether whichever process writes first allocates the storage for all."""
    return getattr(storage, "shared_init", False)


def attached(storage: Any) -> list[Any]:
    """The buffers, and anything else, that the storage tells of its writes."""
    return storage._attached_entities


def samplers(storage: Any) -> list[Any]:
    return [entity._sampler for entity in attached(storage) if hasattr(entity, "_sampler")]


def revision(storage: Any) -> int:
    """A number that moves with every change to the storage, by any process."""
    return storage._mutation_revision


def touch(storage: Any) -> None:
    storage._bump_mutation_revision()


def write_head(storage: Any, rows: int) -> tuple[int, int]:
    """The row that the next write fills, and how many rows were ever written.

    The storage's own record of the last write is missing or outdated after a load, while each
    writer's cursor is restored. So the record only tells which writer was the last.
    """
    writers = {id(e._writer): e._writer for e in attached(storage) if hasattr(e, "_writer")}
    used = [(w._write_count, w._cursor) for w in writers.values() if getattr(w, "_write_count", 0)]
    last = storage._last_cursor_index
    head = 0 if last is None else (last + 1) % rows
    if used and (last is None or head not in [cursor for _, cursor in used]):
        head = max(used)[1]
    return head, sum(count for count, _ in used)


def allocate(storage: Any, row: TensorDictBase) -> None:
    storage._init(row)


def set_cursors(storage: Any, writer: Any, written: int, rows: int, lanes: int, added: int) -> None:
    """Makes TorchRL's view of a buffer agree with ``written`` rows since it was emptied."""
    storage.max_size = rows * lanes
    storage._len = min(written, rows) * lanes
    storage._set_last_cursor((written - 1) % rows if written else None)
    writer._cursor = written % rows
    writer._write_count += added
    touch(storage)


def last_row(storage: Any) -> int | None:
    return storage._last_cursor_index


def announce(buffer: Any, index: Tensor, lanes: int) -> None:
    """Tells samplers of a write at ``[n, 2]`` coordinates, as TorchRL's writer does."""
    if buffer._writer.tracks_generations:
        buffer._writer._bump_generation(index[::lanes, 0], buffer._storage._storage)
    for entity in attached(buffer._storage):
        entity.mark_update(index)
    buffer._sampler.extend(index)


def wake_waiters(buffer: Any) -> None:
    """Call it without the buffer's locks: waiters take theirs in the opposite order."""
    buffer._notify_replay_state_change()


@torch.inference_mode(False)
def add_column(
    storage: Any, path: tuple[str, ...], shape: torch.Size, dtype: torch.dtype
) -> Tensor:
    """Adds an uninitialized column, on disk if the storage is there."""
    data = storage._storage
    storage._storage_keys = None
    if isinstance(storage, LazyMemmapStorage) and data.is_memmap() and storage.scratch_dir:
        return data.make_memmap(path, shape=shape, dtype=dtype)
    device = data.device or storage.device
    with unlocked(data):
        data.set(path, torch.empty(shape, dtype=dtype, device=device))
    return data.get(path)


def remove_column(storage: Any, path: tuple[str, ...]) -> None:
    storage._storage_keys = None
    with unlocked(storage._storage):
        del storage._storage[path]


@contextmanager
def unlocked(data: TensorDictBase) -> Iterator[None]:
    """Lets keys be added to a TensorDict that a collector or a storage has locked."""
    if data.is_locked:
        with data.unlock_():
            yield
    else:
        yield


def share_contents(storage: Any) -> None:
    storage._share_memory_()


def is_compilable(part: Any) -> bool:
    """Such a storage or writer keeps its counters in one process."""
    return part._compilable


class Lock:
    """Holds a buffer against other threads and, if it is shared, other processes."""

    __slots__ = ("_processes", "_threads")

    def __init__(self, buffer: Any) -> None:
        self._threads, self._processes = buffer._replay_lock, buffer._write_lock

    def __enter__(self) -> None:
        self._threads.acquire()
        try:
            self._processes.__enter__()
        except BaseException:
            self._threads.release()
            raise

    def __exit__(self, *error: Any) -> None:
        self._processes.__exit__(*error)
        self._threads.release()


def set_process_lock(buffer: Any, lock: Any) -> None:
    buffer._write_lock = lock


@contextmanager
def without_prefetched(buffer: Any) -> Iterator[None]:
    """Discards the batches that were drawn ahead, and lets no more be drawn meanwhile."""
    with buffer._futures_lock:
        wait(buffer._prefetch_queue)
        buffer._prefetch_queue.clear()
        yield


def prefetch_lock(buffer: Any) -> Any:
    return buffer._futures_lock


def prefetch_in_order(buffer: Any) -> None:
    """One thread draws the batches, so that they come in the generator's order."""
    buffer._prefetch_executor = ThreadPoolExecutor(max_workers=1)


def options(buffer: Any) -> dict[str, Any]:
    """The constructor arguments of a buffer that TorchRL does not expose."""
    return {
        "generator": buffer._rng,
        "prefetch": buffer._prefetch_cap or None,
        "pin_memory": buffer._pin_memory,
        "collate_fn": buffer._collate_fn,
        "sample_unit": buffer._sample_unit,
    }


def delivery(buffer: Any) -> tuple[Any, Any, bool]:
    """What a buffer does to a gathered batch: its collate function, transform and pinning."""
    return buffer._collate_fn, buffer._transform, buffer._pin_memory


def reset_writer(writer: Any, empty_write_count: bool) -> None:
    writer._empty(empty_write_count=empty_write_count)


def set_batch_size(buffer: Any, batch_size: int | None) -> None:
    buffer._batch_size = batch_size


def lend_generator(buffer: Any, device: torch.device) -> None:
    """TorchRL's samplers draw on the storage's device, and need a generator of that device.

    If the buffer's is elsewhere, they get one that it has seeded.
    """
    own = buffer._rng
    if own is not None and own.device.type != device.type and device.type in ("cpu", "cuda"):
        seed = int(torch.randint(1 << 62, (), generator=own, device=own.device))
        buffer._storage._rng = buffer._sampler._rng = torch.Generator(device).manual_seed(seed)


def name_sample(sampler: Any, data: TensorDictBase) -> TensorDictBase:
    return sampler._set_sample_names(data)


def reset_sampler(sampler: Any) -> None:
    sampler._empty()


def ray_actor(buffer: Any) -> Any:
    """The actor behind a Ray-hosted buffer or one of its clients; None for a local buffer."""
    state = getattr(buffer, "__dict__", {})
    return state.get("_rb", state.get("_actor"))
