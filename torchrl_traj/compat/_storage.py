"""The private state of TorchRL's storages and writers."""

from __future__ import annotations

import weakref
from contextlib import nullcontext
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import torch
from tensordict import MemoryMappedTensor, TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl.data import LazyMemmapStorage, RoundRobinWriter, TensorStorage
from torchrl.data.replay_buffers import Sampler

_COUNTERS = ("_len_value", "_last_cursor_index_value", "_mutation_revision_value")
_WRITER_COUNTERS = ("_cursor_value", "_write_count_value")


def contents(storage: TensorStorage) -> Any:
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


def allocates_anywhere(storage: TensorStorage) -> bool:
    """Whether whichever process writes first allocates the storage for all."""
    return getattr(storage, "shared_init", False)


def allocate(storage: TensorStorage, row: TensorDictBase) -> None:
    storage._init(row)


def hold(storage: TensorStorage, contents: TensorDictBase) -> None:
    """Makes a storage that is not allocated hold ``contents``."""
    storage._storage, storage.initialized = contents, True


def deallocate(storage: TensorStorage, max_size: int) -> None:
    storage._storage, storage._storage_keys = None, None
    storage.initialized, storage.max_size = False, max_size


def has_default_files(storage: TensorStorage) -> bool:
    """Whether it is a memmap that TorchRL would put into shared memory, not on a disk."""
    is_memmap = isinstance(storage, LazyMemmapStorage)
    return is_memmap and storage.scratch_dir is None and not allocates_anywhere(storage)


def keep_files(storage: LazyMemmapStorage) -> None:
    """Without this, any process that drops the storage deletes the folders of all its columns."""
    storage._cleaned_up = True


def files_of(storage: TensorStorage) -> dict[str, int]:
    """The size of each file that holds a column, by its name."""
    columns = [x for x in storage._storage.values(True, True) if isinstance(x, MemoryMappedTensor)]
    return {str(x._filename): x.nbytes for x in columns if x._filename is not None}


def retyped(column: Tensor, dtype: torch.dtype) -> Tensor:
    """The same memory as another dtype. A column that other processes find by its file stays so."""
    if (file := getattr(column, "_filename", None)) is None:
        return column.as_subclass(Tensor).view(dtype)
    return MemoryMappedTensor.from_filename(file, dtype, column.shape)


def attached(storage: TensorStorage) -> list[Any]:
    """The buffers, and anything else, that the storage tells of its writes."""
    return storage._attached_entities


def samplers(storage: TensorStorage) -> list[Sampler]:
    return [entity._sampler for entity in attached(storage) if hasattr(entity, "_sampler")]


def revision(storage: TensorStorage) -> int:
    """A number that moves with every change to the storage, by any process."""
    return storage._mutation_revision


def touch(storage: TensorStorage) -> None:
    storage._bump_mutation_revision()


def write_head(storage: TensorStorage, rows: int) -> tuple[int, int]:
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


class Cursors:
    """Keeps the counters of a storage and its writer true, for TorchRL's own code to read.

    It holds neither of the two, since the storage holds its owner.
    """

    def __init__(self, storage: TensorStorage, writer: RoundRobinWriter) -> None:
        self._storage: TensorStorage = weakref.proxy(storage)
        self._writer: RoundRobinWriter = weakref.proxy(writer)
        self._raw = []
        if not (is_compilable(storage) or is_compilable(writer)):
            self._raw = [getattr(storage, name).get_obj() for name in _COUNTERS]
            self._raw += [getattr(writer, name).get_obj() for name in _WRITER_COUNTERS]

    def move(self, written: int, rows: int, lanes: int, write_count: int, changed: bool) -> None:
        """``written`` counts the rows since the buffer was emptied."""
        size, last = min(written, rows) * lanes, (written - 1) % rows if written else -1
        storage, writer = self._storage, self._writer
        storage._last_cursor = last if written else None
        if raw := self._raw:  # Past their locks, which would take a third of a small write's time.
            raw[0].value, raw[1].value, raw[3].value = size, last, written % rows
            raw[4].value = write_count
            raw[2].value += changed
        else:
            storage._set_last_cursor(storage._last_cursor)
            storage._len, writer._cursor, writer._write_count = size, written % rows, write_count
            if changed:
                touch(storage)

    def touch(self) -> None:
        if self._raw:
            self._raw[2].value += 1
        else:
            touch(self._storage)


class _NoLock(nullcontext):
    def acquire(self) -> None: ...

    def release(self) -> None: ...


def drop_locks(owner: object, *names: str) -> None:
    """Takes the locks off shared counters, since a process that died holding one would keep it."""
    for name in names:
        setattr(owner, name, Synchronized(getattr(owner, name).get_obj(), _NoLock()))  # type: ignore[arg-type]


def share_contents(storage: TensorStorage) -> None:
    storage._share_memory_()


def share_storage(storage: TensorStorage, writer: RoundRobinWriter) -> None:
    share_contents(storage)
    drop_locks(storage, *_COUNTERS)
    drop_locks(writer, *_WRITER_COUNTERS)


def set_generations(writer: RoundRobinWriter, generations: Tensor) -> None:
    """Gives a writer with ``track_generations`` the tensor that holds them, by row."""
    writer._generation = generations


@torch.inference_mode(False)
def add_column(storage: TensorStorage, path: tuple[str, ...], like: Tensor) -> None:
    """Adds an uninitialized column of entries ``like``, on disk if the storage is there."""
    data = storage._storage
    shape = data.shape + like.shape
    if isinstance(storage, LazyMemmapStorage) and data.is_memmap() and storage.scratch_dir:
        storage._storage_keys = None
        data.make_memmap(path, shape=shape, dtype=like.dtype)
    else:
        set_column(storage, path, like.new_empty(shape))


def set_column(storage: TensorStorage, path: tuple[str, ...], column: Tensor | None) -> None:
    """Adds, replaces or, with None, removes a column."""
    data, storage._storage_keys = storage._storage, None
    with data.unlock_() if data.is_locked else nullcontext():
        if column is None:
            data.pop(path, None)
        else:
            data.set(path, column)


def is_compilable(part: TensorStorage | RoundRobinWriter) -> bool:
    """Such a storage or writer keeps its counters in one process."""
    return part._compilable
