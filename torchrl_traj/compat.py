"""Holds every access to the private state of TorchRL, TensorDict and PyTorch.

Our subclasses also override some private methods. ``tests/test_compat.py`` lists both kinds of
name, so that an upgrade of TorchRL that changes one fails there first.

The file has five parts, in this order:

- shortcuts past TensorDict's checks, which cost more than gathering a minibatch does;
- the state of TorchRL's storages and writers;
- the state of its buffers and samplers;
- what a collector needs to know of TensorDict's modules and TorchRL's specs;
- the parts of TorchRL's value estimators that our subclasses build on.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from multiprocessing.sharedctypes import Synchronized
from operator import attrgetter
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from tensordict import (
    MemoryMappedTensor,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_tensor_collection,
)
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    TensorDictModule,
    TensorDictSequential,
    dispatch,
)
from torch import Tensor, nn
from torchrl.data import (
    Composite,
    LazyMemmapStorage,
    ReplayBuffer,
    RoundRobinWriter,
    TensorDictReplayBuffer,
    TensorStorage,
)
from torchrl.data.replay_buffers import Sampler, SamplerEnsemble
from torchrl.data.replay_buffers.storages import _collate_id
from torchrl.envs.libs import gym
from torchrl.objectives.value import ValueEstimatorBase, advantages


def unchecked_tensordict(
    entries: dict[str, object], batch: torch.Size, device: torch.device | None, names: object
) -> TensorDictBase:
    """Builds a TensorDict without checking that the entries fit its batch size and device."""
    return TensorDict._new_unsafe(entries, batch, device=device, names=names, nested=False)


def text_stack(texts: list[str], batch: torch.Size, device: torch.device | None) -> TensorDictBase:
    """Returns ``texts`` as a non-tensor entry of shape ``batch``.

    Each text gets its own ``NonTensorData``, because an in-place edit changes that object.
    """
    if not texts:
        return NonTensorData("", batch_size=batch, device=device)
    model = NonTensorData("", device=device)
    empty, fields, level = model._tensordict, model._non_tensordict, []
    for text in texts:
        level.append(member := object.__new__(NonTensorData))
        state = member.__dict__
        state["_tensordict"], state["_is_initialized"] = empty, True
        state["_non_tensordict"] = {**fields, "data": text}
    for size in reversed(batch):
        level = [_stacked(level[at : at + size]) for at in range(0, len(level), size)]
    return level[0]


def _stacked(members: list[TensorDictBase]) -> TensorDictBase:
    """Returns ``NonTensorStack(*members)``, without the cost of checking each member."""
    stack = NonTensorStack(members[0])
    stack.tensordicts, stack._batch_size = members, torch.Size([len(members), *stack.shape[1:]])
    return stack


def children(node: TensorDictBase) -> Iterable[tuple[str, Any]]:
    """Returns ``node.items()``, by a faster route for a plain TensorDict."""
    return node._tensordict.items() if type(node) is TensorDict else node.items()


def tensors_and_kind(data: TensorDictBase) -> tuple[list[Tensor], list[object] | None]:
    """Returns the tensors of a TensorDict, and a signature of its layout.

    The signature lists the keys, batch sizes, dim names, shapes, strides, dtypes and devices, but
    not values or addresses. It is None unless ``data`` holds only plain TensorDicts and plain
    strided tensors.
    """
    tensors, nodes = [], [data]
    kind: list[object] = []
    try:
        for node in nodes:
            if type(node) is not TensorDict:
                return [], None
            kind += (
                node._batch_size,
                node._td_dim_names and [*node._td_dim_names],
                *node._tensordict,
            )
            for x in node._tensordict.values():
                if type(x) is Tensor:
                    tensors.append(x)
                    kind += x.shape, x.stride(), x.dtype, x.device, x.is_neg()
                else:
                    nodes.append(x)
                    kind.append(None)
    except RuntimeError:  # A nested or a sparse tensor has no strides.
        return [], None
    return tensors, kind


def tensors_and_memory(
    data: TensorDictBase, movable: Container[str]
) -> tuple[list[Tensor], list[object] | None]:
    """Returns the tensors of a TensorDict, and a signature of its layout and its memory.

    The signature lists the keys, batch sizes, shapes, strides and dtypes, and each tensor's address
    and storage size. For entries whose names are in ``movable``, it has the device instead of those
    last two. It is None unless ``data`` holds only plain TensorDicts and plain strided tensors.
    """
    tensors, nodes = [], [data]
    memory: list[object] = []
    try:
        for node in nodes:
            if type(node) is not TensorDict:
                return [], None
            memory.append(node._batch_size)
            for name, x in node._tensordict.items():
                if type(x) is not Tensor:
                    nodes.append(x)
                    memory.append(name)
                    continue
                tensors.append(x)
                memory += name, x.shape, x.stride(), x.dtype
                if name in movable:
                    memory.append(x.device)
                else:
                    memory += x.data_ptr(), x.untyped_storage().nbytes()
    except RuntimeError:  # A nested or a sparse tensor has no strides.
        return [], None
    return tensors, memory


def entry_at(data: TensorDictBase, path: tuple[str, ...]) -> Any:
    """Returns ``data.get(path, None)``, by a faster route for plain TensorDicts."""
    node: Any = data
    for name in path:
        if type(node) is not TensorDict:
            return None if node is None else data.get(path, None)
        node = node._tensordict.get(name)
    return node


def dim_names(data: TensorDictBase) -> Sequence[str | None]:
    """Returns ``data.names``. For a plain TensorDict without names, the result may be empty."""
    return data._td_dim_names or () if type(data) is TensorDict else data.names


def set_entries(data: TensorDictBase, entries: Iterable[tuple[tuple[str, ...], Tensor]]) -> None:
    """Sets entries in ``data``, even if it is locked. They must already have its batch shape."""
    if data.is_locked:
        with data.unlock_():
            return set_entries(data, entries)
    for path, x in entries:
        if type(data) is TensorDict and len(path) == 1 and data.device in (None, x.device):
            data._tensordict[path[0]] = x
        else:
            data.set(path, x)


def tensor_version(tensor: Tensor) -> int:
    """Returns a counter that changes when this process modifies the tensor in place.

    Tensors made in inference mode have no such counter, and always give 0.
    """
    return 0 if tensor.is_inference() else tensor._version


# A faster ``tensor_version``, for a tensor that was not made in inference mode.
version_of = attrgetter("_version")


# Copies each tensor of the second list into the tensor at the same position of the first. If all
# have one dtype, a GPU needs only one kernel launch.
copy_all = torch._foreach_copy_


# Returns whether a tensor is all zeros with no memory behind it. Autograd makes such tensors for
# gradients that it knows to be zero.
is_zero_tensor = Tensor._is_zerotensor


_COUNTERS = ("_len_value", "_last_cursor_index_value", "_mutation_revision_value")
_WRITER_COUNTERS = ("_cursor_value", "_write_count_value")


def contents(storage: TensorStorage) -> Any:
    """Returns the ``[rows, lanes]`` or ``[rows]`` TensorDict of a storage, or None.

    A storage has none until its first write. Raises for a storage that cannot hold trajectories.
    """
    if not isinstance(storage, TensorStorage) or storage.ndim > 2:
        raise TypeError(
            "Reading steps in time order needs a LazyTensorStorage or LazyMemmapStorage with "
            f"ndim=1 or 2, got {type(storage).__name__} with "
            f"ndim={getattr(storage, 'ndim', None)}."
        )
    if (
        not storage.initialized
        and allocates_in_any_process(storage)
        and storage._init_event.is_set()
    ):
        storage._wait_for_init()  # Another process allocated it.
    data = storage._storage if storage.initialized else None
    if data is not None and not (is_tensor_collection(data) and data.ndim == storage.ndim):
        found = f"batch size {list(data.shape)}" if is_tensor_collection(data) else type(data)
        raise TypeError(
            f"A storage with ndim={storage.ndim} must hold a TensorDict with that many batch dims, "
            f"got {found}. For [B, T] rollouts, use LazyTensorStorage(capacity, ndim=2)."
        )
    return data


def stored(storage: object) -> object:
    """Returns the container in which a storage of any kind keeps its steps, or None."""
    return getattr(storage, "_storage", None)


def allocates_in_any_process(storage: TensorStorage) -> bool:
    """Returns whether the first process to write allocates the storage for all processes."""
    return getattr(storage, "shared_init", False)


def allocate(storage: TensorStorage, row: TensorDictBase) -> None:
    """Allocates a storage's columns, with the keys, shapes and dtypes of ``row``."""
    storage._init(row)


def hold(storage: TensorStorage, contents: TensorDictBase) -> None:
    """Makes an unallocated storage use ``contents`` as its data, without a copy."""
    storage._storage, storage.initialized = contents, True


def deallocate(storage: TensorStorage, max_size: int) -> None:
    """Drops a storage's data and sets its capacity, so that it can be allocated again."""
    storage._storage, storage._storage_keys = None, None
    storage.initialized, storage.max_size = False, max_size


def has_default_files(storage: TensorStorage) -> bool:
    """Returns whether TorchRL would put this memmap storage in shared memory, not on disk."""
    is_memmap = isinstance(storage, LazyMemmapStorage)
    return is_memmap and storage.scratch_dir is None and not allocates_in_any_process(storage)


def keep_files(storage: LazyMemmapStorage) -> None:
    """Turns off TorchRL's cleanup of a memmap storage.

    Otherwise, any process that drops the storage deletes the folders of all its columns.
    """
    storage._cleaned_up = True


def files_of(storage: TensorStorage) -> dict[str, int]:
    """Returns the size in bytes of each file that holds a column, by the file's name."""
    columns = [x for x in storage._storage.values(True, True) if isinstance(x, MemoryMappedTensor)]
    return {str(x._filename): x.nbytes for x in columns if x._filename is not None}


def retyped(column: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a column's memory viewed as another dtype.

    A memory-mapped column stays one, so that other processes can still find it by its file.
    """
    if (file := getattr(column, "_filename", None)) is None:
        return column.as_subclass(Tensor).view(dtype)
    return MemoryMappedTensor.from_filename(file, dtype, column.shape)


def attached(storage: TensorStorage) -> list[Any]:
    """Returns the buffers, and any other objects, that the storage notifies of its writes."""
    return storage._attached_entities


def samplers(storage: TensorStorage) -> list[Sampler]:
    """Returns the sampler of each buffer that uses the storage."""
    return [entity._sampler for entity in attached(storage) if hasattr(entity, "_sampler")]


def revision(storage: TensorStorage) -> int:
    """Returns a counter that changes with every write to the storage, by any process."""
    return storage._mutation_revision


def touch(storage: TensorStorage) -> None:
    """Advances the storage's ``revision``, to tell readers that its data has changed."""
    storage._bump_mutation_revision()


def write_head(storage: TensorStorage, rows: int) -> tuple[int, int]:
    """Returns the row that the next write will fill, and the total of the writers' write counts.

    After a checkpoint is loaded, the storage's own record of the last write is missing or outdated,
    while each writer's cursor is restored. So that record is used only if it agrees with a writer's
    cursor, or if no writer has written.
    """
    writers = {id(e._writer): e._writer for e in attached(storage) if hasattr(e, "_writer")}
    used = [(w._write_count, w._cursor) for w in writers.values() if getattr(w, "_write_count", 0)]
    last = storage._last_cursor_index
    head = 0 if last is None else (last + 1) % rows
    if used and (last is None or head not in [cursor for _, cursor in used]):
        head = max(used)[1]
    return head, sum(count for count, _ in used)


class Cursors:
    """Updates the counters of a storage and its writer, which TorchRL's own code reads.

    It refers to both weakly. The storage holds this object's owner, so a strong reference would
    make a cycle.
    """

    def __init__(self, storage: TensorStorage, writer: RoundRobinWriter) -> None:
        self._storage: TensorStorage = weakref.proxy(storage)
        self._writer: RoundRobinWriter = weakref.proxy(writer)
        self._raw = []
        if not (is_compilable(storage) or is_compilable(writer)):
            self._raw = [getattr(storage, name).get_obj() for name in _COUNTERS]
            self._raw += [getattr(writer, name).get_obj() for name in _WRITER_COUNTERS]

    def move(self, written: int, rows: int, lanes: int, write_count: int, changed: bool) -> None:
        """Sets the counters after a write.

        Args:
            written: the number of rows written since the buffer was last emptied.
            rows: the number of rows that the storage can hold.
            lanes: the number of steps in a row.
            write_count: the new value of the writer's ``write_count``.
            changed: whether to advance the storage's ``revision``.
        """
        size, last = min(written, rows) * lanes, (written - 1) % rows if written else -1
        storage, writer = self._storage, self._writer
        storage._last_cursor = last if written else None
        # Bypass the counters' locks, which would take a third of the time of a small write.
        if raw := self._raw:
            raw[0].value, raw[1].value, raw[3].value = size, last, written % rows
            raw[4].value = write_count
            raw[2].value += changed
        else:
            storage._set_last_cursor(storage._last_cursor)
            storage._len, writer._cursor, writer._write_count = size, written % rows, write_count
            if changed:
                touch(storage)


class _NoLock(nullcontext):
    def acquire(self) -> None: ...

    def release(self) -> None: ...


def drop_locks(owner: object, *names: str) -> None:
    """Removes the locks of shared counters, which a process could die holding."""
    for name in names:
        setattr(owner, name, Synchronized(getattr(owner, name).get_obj(), _NoLock()))  # type: ignore[arg-type]


def share_contents(storage: TensorStorage) -> None:
    storage._share_memory_()


def share_storage(storage: TensorStorage, writer: RoundRobinWriter) -> None:
    """Moves a storage to shared memory, and removes the locks of its and its writer's counters."""
    share_contents(storage)
    drop_locks(storage, *_COUNTERS)
    drop_locks(writer, *_WRITER_COUNTERS)


def set_generations(writer: RoundRobinWriter, generations: Tensor) -> None:
    """Gives a writer with ``track_generations`` the tensor that holds each row's generation."""
    writer._generation = generations


@torch.inference_mode(False)
def add_column(storage: TensorStorage, path: tuple[str, ...], like: Tensor) -> None:
    """Adds an uninitialized column, on disk if the storage is on disk.

    ``like`` gives the shape and dtype of one step's entry.
    """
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
    """Returns whether it was built with ``compilable=True``, which keeps its counters unshared."""
    return part._compilable


_SAMPLE_COUNTERS = ("_sample_call_count_value", "_sampled_item_count_value")
# Attributes that TorchRL gives a buffer after its constructor has run.
LATE_ATTRIBUTES = frozenset({"_iterator", "_distributed_service", "_prefetch_executor"})


@contextmanager
def stock_lock(buffer: ReplayBuffer) -> Iterator[None]:
    """Locks one of TorchRL's buffers against other threads and, if it is shared, processes."""
    with buffer._replay_lock, buffer._write_lock:
        yield


def share_buffer(buffer: ReplayBuffer) -> None:
    """Calls TorchRL's ``share``, and removes the locks that a process could die holding."""
    ReplayBuffer.share(buffer, True)
    buffer._write_lock = nullcontext()
    drop_locks(buffer, *_SAMPLE_COUNTERS)


def wake_waiters(buffer: ReplayBuffer) -> None:
    """Wakes the callers that are waiting for the buffer to change.

    Do not hold the buffer's locks when calling it: waiters take the locks in the opposite order.
    """
    buffer._notify_replay_state_change()


def may_draw_at_once(buffer: ReplayBuffer) -> bool:
    """Returns False if the buffer is shut down, or has updates that a draw must wait for."""
    return not buffer._service_shutdown and buffer._sample_dependency is None


def agreed_batch_size(buffer: ReplayBuffer, given: int | None) -> int | None:
    """Returns the batch size to draw, from ``given`` or the buffer's default.

    Returns None if neither is set, or if they differ, in which case TorchRL would warn.
    """
    default = buffer._batch_size
    return default if given is None else given if default is None or default == given else None


class _WithOwnDraw:
    """A proxy for a buffer that replaces its ``_sample`` and has no default batch size."""

    _batch_size = None

    def __init__(self, buffer: ReplayBuffer, draw: Callable[[int], object]) -> None:
        self._buffer, self._sample = buffer, draw

    def __getattr__(self, name: str) -> object:
        return getattr(self._buffer, name)


def sample_by(
    buffer: ReplayBuffer, draw: Callable[[int], object], batch_size: int, **waiting: object
) -> Any:
    """Runs TorchRL's ``sample``, with its waiting and counting, but draws the batch with ``draw``.

    ``draw`` takes the batch size, and returns a batch and its info dict.
    """
    return ReplayBuffer.sample(_WithOwnDraw(buffer, draw), batch_size, True, **waiting)


def changes_batches(buffer: ReplayBuffer) -> bool:
    """Returns whether a buffer has a ``collate_fn`` or transforms."""
    return buffer._collate_fn is not _collate_id or has_transforms(buffer)


def sample_counts(buffer: ReplayBuffer) -> tuple[int, int]:
    """Returns the numbers of ``sample`` calls and of sampled steps, which ``stats`` reports."""
    calls, steps = buffer._sample_call_count_value, buffer._sampled_item_count_value
    return (calls.value, steps.value) if buffer.shared else (calls, steps)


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
    """Discards the prefetched batches, and blocks prefetching until the block ends."""
    with buffer._futures_lock:
        wait([*buffer._prefetch_queue, *buffer._pending_update_futures])
        buffer._prefetch_queue.clear()
        yield


def options(buffer: ReplayBuffer) -> dict[str, Any]:
    """Returns the constructor arguments of a buffer that TorchRL does not expose."""
    return {
        "generator": buffer._rng,
        "pin_memory": buffer._pin_memory,
        "collate_fn": buffer._collate_fn,
        "sample_unit": buffer._sample_unit,
    }


def sampler_of(buffer: ReplayBuffer) -> Sampler:
    """Returns ``buffer.sampler``, without the overhead of TorchRL's wrapper."""
    return buffer._sampler


def listeners(buffer: ReplayBuffer) -> tuple[Sampler, list[object]]:
    """Returns what a write may have to notify: the sampler, and the storage's attached objects."""
    return buffer._sampler, buffer._storage._attached_entities_list


def keep_iterator(buffer: ReplayBuffer, make: Callable[[], Iterator[TensorDictBase]]) -> None:
    """Sets the iterator that ``buffer.next`` uses to ``make()``, unless it already has one."""
    buffer._iterator = buffer._iterator or make()


def sampler_attributes(sampler: Sampler) -> dict[str, object]:
    """Returns a sampler's attributes, except for its generator, which belongs to the buffer."""
    return {name: x for name, x in vars(sampler).items() if name != "_rng"}


def generator_of(owner: ReplayBuffer | Sampler) -> torch.Generator | None:
    return owner._rng


def collated(buffer: ReplayBuffer, batch: TensorDictBase) -> TensorDictBase:
    return buffer._collate_fn(batch)


def prefetches(buffer: ReplayBuffer) -> bool:
    return bool(buffer._prefetch)


def pins_memory(buffer: ReplayBuffer) -> bool:
    return buffer._pin_memory


def has_transforms(buffer: ReplayBuffer) -> bool:
    """Returns ``bool(len(buffer.transform))``, about ten times faster."""
    return bool(buffer._transform._modules["transforms"]._modules)


def set_batch_size(buffer: ReplayBuffer, batch_size: int | None) -> None:
    buffer._batch_size = batch_size


def lend_generator(buffer: ReplayBuffer, device: torch.device) -> None:
    """Gives TorchRL's sampler a generator on ``device``, if the buffer's is on another kind.

    TorchRL's samplers draw on the storage's device, and need a generator of that device. The new
    generator is seeded from the buffer's.
    """
    own = buffer._rng
    if own is not None and own.device.type != device.type and device.type in ("cpu", "cuda"):
        seed = int(torch.randint(1 << 62, (), generator=own, device=own.device))
        buffer._storage._rng = buffer._sampler._rng = torch.Generator(device).manual_seed(seed)


def update_if_present(
    buffer: ReplayBuffer, apply: Callable[[Tensor, dict[Any, Tensor]], None], **arguments: Any
) -> Any:
    """Runs TorchRL's ``update_if_present``, but stores the update by calling ``apply``.

    TorchRL still decides which steps the update reaches.
    """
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
    """Names the dims of a sampled batch, as ``sampler`` would."""
    return sampler._set_sample_names(data)


def reset_sampler(sampler: Sampler) -> None:
    sampler._empty()


def ray_actor(buffer: object) -> Any:
    """Returns the actor behind a Ray-hosted buffer or its client, or None for a local buffer."""
    state = getattr(buffer, "__dict__", {})
    return state.get("_rb", state.get("_actor"))


_ENSEMBLE_FILE = SamplerEnsemble.sample.__code__.co_filename
_UPDATE_FROM_BATCH = inspect.unwrap(TensorDictReplayBuffer.update_tensordict_priority).__code__


def batch_being_prioritized() -> tuple[TensorDictBase | None, Any]:
    """Returns the batch and priority key of an enclosing ``update_tensordict_priority`` call.

    Both are None if there is no such call. TorchRL passes a sampler neither the batch's mask nor,
    for slices, the lanes of its index, and has no hook for them. So this function looks for that
    call's frame on the stack.
    """
    frame: FrameType | None = sys._getframe(2)
    for _ in range(6):  # Frames of wrappers and subclasses may lie in between.
        if frame is not None and frame.f_code is _UPDATE_FROM_BATCH:
            return frame.f_locals["data"], frame.f_locals["self"].priority_key
        frame = frame and frame.f_back
    return None, None


def called_by_ensemble() -> bool:
    """Returns whether a ``SamplerEnsemble`` called the caller, which only the stack can tell."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(4):  # Frames of subclasses may lie in between.
        if frame is not None and frame.f_code.co_filename == _ENSEMBLE_FILE:
            return True
        frame = frame and frame.f_back
    return False


def iterating_trainer() -> object | None:
    """Returns the Trainer whose ``train`` called the caller, or None. It reads the stack."""
    frame = sys._getframe(2)
    is_train = frame.f_code.co_name == "train"
    in_torchrl = frame.f_globals.get("__name__", "").startswith("torchrl.trainers")
    return frame.f_locals["self"] if is_train and in_torchrl else None


def logged_episode_reward(trainer: object | None) -> str | tuple[str, ...] | None:
    """Returns the key under "next" from which a Trainer logs episode returns, or None."""
    logs = getattr(trainer, "enable_logging", False) and getattr(trainer, "log_rewards", False)
    # The trainers of IQL and CQL have no such option.
    key = getattr(trainer, "episode_reward_key", "reward_sum")
    return key if logs and key != getattr(trainer, "reward_key", "reward") else None


# The base classes of PyTorch's dropout, batch normalization and instance normalization layers.
DROPOUT_AND_NORM_LAYERS = nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase


def _has_hooks(module: nn.Module) -> bool:
    """Returns whether a module has forward hooks, is compiled, or has a replaced ``forward``.

    ``safe=True`` and ``select_out_keys`` both install a hook.
    """
    compiled = module._compiled_call_impl is not None or "forward" in vars(module)
    return bool(module._forward_hooks or module._forward_pre_hooks or compiled)


def only_runs_its_parts(module: TensorDictSequential) -> bool:
    """Returns whether a sequence does nothing but run its modules in order, in place.

    If this or another ``only_`` function returns True, a collector may skip the module's
    ``forward`` and do the same work directly.
    """
    selects = module._select_before_return or module.partial_tolerant
    draws = getattr(module, "_requires_sample", True)
    return draws and not selects and module.inplace in (None, True) and not _has_hooks(module)


def only_calls_its_module(module: TensorDictModule) -> bool:
    """Returns whether it does nothing but call its module with positional inputs, in place."""
    positional = module._kwargs is None and module.method is None and not module.method_kwargs
    return positional and module.inplace is True and not _has_hooks(module)


def only_draws_once(module: ProbabilisticTensorDictModule) -> bool:
    """Returns whether it does nothing but draw one sample, with the global generator."""
    seeded = module._generator is not None or module._generator_key is not None
    return module.num_samples is None and not seeded and not _has_hooks(module)


def action_spec_of(space: object) -> Composite:
    """Converts a Gymnasium action space to a ``Composite``, with discrete actions as indices."""
    spec = gym._gym_to_torchrl_spec_transform(space, categorical_action_encoding=True)
    return spec if isinstance(spec, Composite) else Composite(action=spec)


# Private methods of TorchRL's value estimators that our subclasses never call.
UNUSED_ESTIMATOR_HOOKS = (
    "_next_value",
    "_sanitize_next_obs_nan",
    "_fill_missing_next_inputs",
    "_call_value_nets",
    "_call_value_net_shifted",
    "_shifted_last_valid",
    "_expand_to_match",
    "_prepare_shifted_tensordict",
    "_mask_shifted_output",
    "_prepare_signals",
    "_broadcast_optional",
    "_read_optional_mask",
    "_valid_mask",
    "_apply_valid_boundaries",
    "_zero_invalid_values",
    "_mask_invalid_output",
    "_normalize_advantage",
)


def estimator_forward(forward: Callable[..., TensorDictBase]) -> Callable[..., Any]:
    """Makes a ``forward`` obey ``skip_existing`` and ``differentiable``, and accept tensors."""
    with_grad_mode = advantages._self_set_grad_enabled(dispatch(forward))
    return advantages._self_set_skip_existing(with_grad_mode)


def time_dim_for(estimator: ValueEstimatorBase, data: TensorDictBase, given: int | None) -> int:
    return estimator._get_time_dim(given, data)


def steps_at_once(estimator: ValueEstimatorBase, data: TensorDictBase) -> int | None:
    """Returns the chunk size that ``value_chunk_size`` or ``num_chunks`` asks for, or None."""
    if estimator.value_chunk_size is None and estimator.num_chunks is None:
        return None
    return estimator._split_value_net_input(data)[0].numel()


def standardized_by_group(
    estimator: ValueEstimatorBase, data: TensorDictBase, x: Tensor, mask: Tensor | None, eps: float
) -> Tensor:
    return advantages._standardize_by_group(x, estimator._group_ids(data), mask, eps=eps)
