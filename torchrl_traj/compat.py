"""All use of the private state of TorchRL, TensorDict and PyTorch.

Our subclasses also override private hooks. ``tests/test_compat.py`` names both kinds, so that an
upgrade of TorchRL fails there first.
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

# Shortcuts past TensorDict's checks, which cost more than gathering a minibatch does.


def unchecked_tensordict(
    entries: dict[str, object], batch: torch.Size, device: torch.device | None, names: object
) -> TensorDictBase:
    return TensorDict._new_unsafe(entries, batch, device=device, names=names, nested=False)


def text_stack(texts: list[str], batch: torch.Size, device: torch.device | None) -> TensorDictBase:
    """Each text gets an object of its own, since an edit in place changes the object."""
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
    """``NonTensorStack(*members)``, which would check each of them."""
    stack = NonTensorStack(members[0])
    stack.tensordicts, stack._batch_size = members, torch.Size([len(members), *stack.shape[1:]])
    return stack


def children(node: TensorDictBase) -> Iterable[tuple[str, Any]]:
    """``node.items()``."""
    return node._tensordict.items() if type(node) is TensorDict else node.items()


def tensors_and_kind(data: TensorDictBase) -> tuple[list[Tensor], list[object] | None]:
    """The tensors of a TensorDict, and all about it but their values and addresses.

    The kind is None unless there are only plain TensorDicts and plain tensors with strides.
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
    """The tensors of a TensorDict; and its keys and shapes, with the memory that each tensor has.

    The second is None unless there are only plain TensorDicts and plain tensors with strides. It
    leaves out where the entries lie whose names are ``movable``.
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
    """``data.get(path, None)``."""
    node: Any = data
    for name in path:
        if type(node) is not TensorDict:
            return None if node is None else data.get(path, None)
        node = node._tensordict.get(name)
    return node


def dim_names(data: TensorDictBase) -> Sequence[str | None]:
    """``data.names``, or nothing if no dim has a name."""
    return data._td_dim_names or () if type(data) is TensorDict else data.names


def set_entries(data: TensorDictBase, entries: Iterable[tuple[tuple[str, ...], Tensor]]) -> None:
    """Sets tensors that have the batch shape, even if ``data`` is locked."""
    if data.is_locked:
        with data.unlock_():
            return set_entries(data, entries)
    for path, x in entries:
        if type(data) is TensorDict and len(path) == 1 and data.device in (None, x.device):
            data._tensordict[path[0]] = x
        else:
            data.set(path, x)


def tensor_version(tensor: Tensor) -> int:
    """A number that moves when this process changes the tensor in place."""
    return 0 if tensor.is_inference() else tensor._version


# The same, and quicker, for a tensor that was not made in inference mode.
version_of = attrgetter("_version")


# Copies each tensor of one list into its twin in another. For one dtype, a GPU needs one launch.
copy_all = torch._foreach_copy_


# Whether a tensor is zeros with no memory behind it, as autograd makes for a vanishing gradient.
is_zero_tensor = Tensor._is_zerotensor


# The private state of TorchRL's storages and writers.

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


def stored(storage: object) -> object:
    """Whatever any kind of storage keeps its steps in, if anything."""
    return getattr(storage, "_storage", None)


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


# The private state of TorchRL's buffers and samplers.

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


def may_draw_at_once(buffer: ReplayBuffer) -> bool:
    """False if the buffer is shut down, or has updates that a draw must wait for."""
    return not buffer._service_shutdown and buffer._sample_dependency is None


def agreed_batch_size(buffer: ReplayBuffer, given: int | None) -> int | None:
    """The size to draw, or None if there is none, or if TorchRL would warn that there are two."""
    default = buffer._batch_size
    return default if given is None else given if default is None or default == given else None


class _WithOwnDraw:
    """Stands in for a buffer, with another ``_sample`` and no default batch size."""

    _batch_size = None

    def __init__(self, buffer: ReplayBuffer, draw: Callable[[int], object]) -> None:
        self._buffer, self._sample = buffer, draw

    def __getattr__(self, name: str) -> object:
        return getattr(self._buffer, name)


def sample_by(
    buffer: ReplayBuffer, draw: Callable[[int], object], batch_size: int, **waiting: object
) -> Any:
    """TorchRL's ``sample``, which waits and counts, around a ``draw`` of a batch and its info."""
    return ReplayBuffer.sample(_WithOwnDraw(buffer, draw), batch_size, True, **waiting)


def changes_batches(buffer: ReplayBuffer) -> bool:
    """Whether a buffer has a ``collate_fn`` or transforms."""
    return buffer._collate_fn is not _collate_id or has_transforms(buffer)


def sample_counts(buffer: ReplayBuffer) -> tuple[int, int]:
    """The calls and the steps that ``stats`` reports."""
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


def listeners(buffer: ReplayBuffer) -> tuple[Sampler, list[object]]:
    """Who may have to hear of a write: the sampler, and all that is attached to the storage."""
    return buffer._sampler, buffer._storage._attached_entities_list


def keep_iterator(buffer: ReplayBuffer, make: Callable[[], Iterator[TensorDictBase]]) -> None:
    """Gives ``buffer.next`` its iterator, unless it is in the middle of one."""
    buffer._iterator = buffer._iterator or make()


def sampler_attributes(sampler: Sampler) -> dict[str, object]:
    """All but its generator, which is the buffer's."""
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
    """``bool(len(buffer.transform))``, ten times sooner."""
    return bool(buffer._transform._modules["transforms"]._modules)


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


def iterating_trainer() -> object | None:
    """The Trainer whose ``train`` called the caller, if any. Only the stack can tell."""
    frame = sys._getframe(2)
    is_train = frame.f_code.co_name == "train"
    in_torchrl = frame.f_globals.get("__name__", "").startswith("torchrl.trainers")
    return frame.f_locals["self"] if is_train and in_torchrl else None


def logged_episode_reward(trainer: object | None) -> str | tuple[str, ...] | None:
    """The key under "next" at which a Trainer's logging looks for sums of rewards."""
    logs = getattr(trainer, "enable_logging", False) and getattr(trainer, "log_rewards", False)
    key = getattr(trainer, "episode_reward_key", "reward_sum")  # IQL and CQL have no such option.
    return key if logs and key != getattr(trainer, "reward_key", "reward") else None


# What a collector must know of TensorDict's modules, and of TorchRL's specs.
#
# The only_ functions tell whether a module does no more than the plain thing, so that we may.

# The bases of all PyTorch's layers of dropout, and of batch and instance normalization.
DROPOUT_AND_NORM_LAYERS = nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase


def _has_hooks(module: nn.Module) -> bool:
    """A ``safe=True`` projection is a hook, as is ``select_out_keys``."""
    compiled = module._compiled_call_impl is not None or "forward" in vars(module)
    return bool(module._forward_hooks or module._forward_pre_hooks or compiled)


def only_runs_its_parts(module: TensorDictSequential) -> bool:
    selects = module._select_before_return or module.partial_tolerant
    draws = getattr(module, "_requires_sample", True)
    return draws and not selects and module.inplace in (None, True) and not _has_hooks(module)


def only_calls_its_module(module: TensorDictModule) -> bool:
    positional = module._kwargs is None and module.method is None and not module.method_kwargs
    return positional and module.inplace is True and not _has_hooks(module)


def only_draws_once(module: ProbabilisticTensorDictModule) -> bool:
    seeded = module._generator is not None or module._generator_key is not None
    return module.num_samples is None and not seeded and not _has_hooks(module)


def action_spec_of(space: object) -> Composite:
    spec = gym._gym_to_torchrl_spec_transform(space, categorical_action_encoding=True)
    return spec if isinstance(spec, Composite) else Composite(action=spec)


# The private parts of TorchRL's value estimators that our subclasses build on.

UNUSED_ESTIMATOR_HOOKS = (
    "_next_value", "_sanitize_next_obs_nan", "_fill_missing_next_inputs", "_call_value_nets",
    "_call_value_net_shifted", "_shifted_last_valid", "_expand_to_match",
    "_prepare_shifted_tensordict", "_mask_shifted_output", "_prepare_signals",
    "_broadcast_optional", "_read_optional_mask", "_valid_mask", "_apply_valid_boundaries",
    "_zero_invalid_values", "_mask_invalid_output", "_normalize_advantage",
)  # fmt: skip


def estimator_forward(forward: Callable[..., TensorDictBase]) -> Callable[..., Any]:
    """Makes a ``forward`` heed ``skip_existing`` and ``differentiable``, and take bare tensors."""
    with_grad_mode = advantages._self_set_grad_enabled(dispatch(forward))
    return advantages._self_set_skip_existing(with_grad_mode)


def time_dim_for(estimator: ValueEstimatorBase, data: TensorDictBase, given: int | None) -> int:
    return estimator._get_time_dim(given, data)


def steps_at_once(estimator: ValueEstimatorBase, data: TensorDictBase) -> int | None:
    """The size of the chunks that ``value_chunk_size`` or ``num_chunks`` asks for, if one does."""
    if estimator.value_chunk_size is None and estimator.num_chunks is None:
        return None
    return estimator._split_value_net_input(data)[0].numel()


def standardized_by_group(
    estimator: ValueEstimatorBase, data: TensorDictBase, x: Tensor, mask: Tensor | None, eps: float
) -> Tensor:
    return advantages._standardize_by_group(x, estimator._group_ids(data), mask, eps=eps)
