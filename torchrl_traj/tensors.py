"""Converts between TensorDicts and flat dictionaries of tensors, and checks those tensors.

The *leaves* of a TensorDict are its tensors, in a dict keyed by their full paths. A *group* is a
nested TensorDict. The file also finds a TensorDict's time dim, moves incoming data between devices,
and checks that new data fits earlier data in its keys, shapes and dtypes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.keys import Key, Keys, Path, as_path, path_of, show
from torchrl_traj.text import Lookup, numbered_entry

Leaves = dict[Path, Tensor]
# The structure that the leaves alone do not show. A nested TensorDict maps to the batch dims that
# it has beyond the root's, such as a dim of agents. A tensor that stands for text maps to ``TEXT``.
Groups = dict[Path, tuple[int, ...]]
TEXT = (-1,)


def take_apart(data: TensorDictBase) -> tuple[Leaves, Groups, list[Path]]:
    """Returns the tensors of ``data``, its groups, and the keys of its non-tensor entries."""
    leaves: Leaves = {}
    groups: Groups = {}
    others: list[Path] = []
    nodes: list[tuple[Path, TensorDictBase]] = [((), data)]
    rank = len(data.batch_size)
    for prefix, node in nodes:
        for name, entry in compat.children(node):
            path, kind = (*prefix, name), type(entry)
            if kind is Tensor or (kind is not TensorDict and isinstance(entry, Tensor)):
                leaves[path] = entry
            elif kind is TensorDict or (is_tensor_collection(entry) and not is_non_tensor(entry)):
                groups[path] = tuple(entry.batch_size)[rank:]
                nodes.append((path, entry))
            else:
                others.append(path)
    return leaves, groups, others


def take_apart_with_text(
    data: TensorDictBase, strings: dict[int, str]
) -> tuple[Leaves, Groups, list[Path]]:
    """Like ``take_apart``, but converts text to tensors of hashes, and adds it to ``strings``."""
    leaves, groups, others = take_apart(data)
    for path in others:
        if (numbers := numbered_entry(path, data.get(path), strings)) is not None:
            leaves[path], groups[path] = numbers, TEXT
    return leaves, groups, others and [path for path in others if path not in leaves]


def texts_of(groups: Groups) -> list[Path]:
    """Returns the keys of the tensors that stand for text."""
    return [path for path, extra in groups.items() if extra == TEXT]


def group_shape(groups: Groups, path: Path) -> tuple[int, ...]:
    """Returns the extra batch dims of the group at ``path``. A new group inherits its parent's."""
    while path and path not in groups:
        path = path[:-1]
    return groups.get(path, ())


class Assembly:
    """Builds TensorDicts with a fixed set of keys, without checking that the tensors fit."""

    def __init__(self, paths: Collection[Path | None], groups: Groups) -> None:
        """Takes the key of each tensor, in order. A tensor whose key is None is left out."""
        members: dict[Path, list[tuple[str, int]]] = {(): []}
        for position, path in enumerate(paths):
            if path is None:
                continue
            for depth in range(1, len(path)):
                members.setdefault(path[:depth], [])
            members[path[:-1]].append((path[-1], position))
        # ``__call__`` builds each group before its parent, and appends it to the list of tensors.
        # So a parent refers to a group by its position in that list.
        self._nodes = [(members[path], group_shape(groups, path)) for path in reversed(members)]
        for position, path in enumerate(reversed(members), len(paths)):
            if path:
                members[path[:-1]].append((path[-1], position))

    def __call__(
        self, tensors: Iterable[Tensor], batch: torch.Size, device: torch.device | None, timed: bool
    ) -> TensorDictBase:
        """Returns a TensorDict of ``tensors``. ``timed`` names its last batch dim "time"."""
        values = list(tensors)
        names = [None] * (len(batch) - 1) + ["time"] if timed else None
        for members, extra in self._nodes:
            entries: dict[str, object] = {name: values[at] for name, at in members}
            size, dims = batch + extra if extra else batch, names and names + [None] * len(extra)
            values.append(compat.unchecked_tensordict(entries, size, device, dims))
        return values[-1]


def assemble(
    leaves: Mapping[Path, Tensor],
    groups: Groups,
    batch: Sequence[int],
    device: torch.device | None,
    timed: bool = False,
    lookup: Lookup | None = None,
) -> TensorDictBase:
    """Builds a TensorDict from leaves and groups, which reverses ``take_apart``.

    With ``timed``, the last batch dim is named "time". With a ``lookup``, the numbers that stand
    for text are converted back to that text.
    """
    assembly = _assembly(tuple(leaves), tuple(groups.items()))
    if lookup is not None:
        leaves = dict(leaves)
        for path in leaves.keys() & texts_of(groups):
            numbers = leaves[path].reshape(-1).tolist()
            strings = lookup(set(numbers))
            texts = [strings[number] for number in numbers]
            leaves[path] = compat.text_stack(texts, leaves[path].shape, device)
    return assembly(leaves.values(), torch.Size(batch), device, timed)


@functools.lru_cache(maxsize=256)
def _assembly(
    paths: tuple[Path, ...], groups: tuple[tuple[Path, tuple[int, ...]], ...]
) -> Assembly:
    return Assembly(paths, dict(groups))


def under(paths: Iterable[Path], prefixes: Iterable[Path]) -> list[Path]:
    """Returns the ``paths`` that equal one of ``prefixes``, or are nested inside one."""
    prefixes = list(prefixes)
    return [p for p in paths if any(p[: len(prefix)] == prefix for prefix in prefixes)]


def differs(a: Tensor, b: Tensor) -> Tensor:
    """Returns which rows of two ``[N, ...]`` tensors of the same dtype differ in any bit."""
    count, width = a.shape[0], math.prod(a.shape[1:]) * a.element_size()
    if not count or not width:
        return torch.zeros(count, dtype=torch.bool, device=a.device)
    a, b = [x.detach().contiguous().view(-1).view(torch.uint8) for x in (a, b)]
    for word in (torch.int64, torch.int32):
        if not (width | a.storage_offset() | b.storage_offset()) % word.itemsize:  # type: ignore[operator]
            a, b = a.view(word), b.view(word)
            break
    if not a.is_cpu:
        return (a != b).view(count, -1).any(1)
    # NumPy is several times faster here. For short rows, listing the unequal elements is faster
    # than reducing each row.
    unequal = (a.numpy() != b.numpy()).reshape(count, -1)
    if unequal.shape[1] > 64:
        return torch.from_numpy(unequal.any(1))
    rows = np.zeros(count, dtype=bool)
    rows[np.flatnonzero(unequal) // unequal.shape[1]] = True
    return torch.from_numpy(rows)


def time_dim_of(data: TensorDictBase, given: int | None = None) -> int | None:
    """Returns the time dim of ``data``, or None if it cannot be told.

    It is ``given`` if that is set, or else the dim named "time", or else the last batch dim if
    there are at least two.
    """
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"Expected a TensorDict, got {type(data).__name__}.")
    if given is not None:
        if not -data.ndim <= given < data.ndim:
            raise ValueError(
                f"time_dim={given} is out of range for data with batch shape {list(data.shape)}."
            )
        return given % data.ndim
    names = compat.dim_names(data)
    if "time" in names:
        return names.index("time")
    return data.ndim - 1 if data.ndim > 1 else None


def require_time_dim(data: TensorDictBase, who: str, given: int | None = None) -> int:
    """Like ``time_dim_of``, but raises if the dim is unknown. ``who`` begins the message."""
    dim = time_dim_of(data, given)
    if dim is None:
        raise ValueError(
            f"{who} runs along time, but this batch of shape {list(data.shape)} has no dim named "
            '"time" and may be shuffled. For a buffer, use refresh(buffer, transform=...), or '
            'sample slices. If the steps are in order, call data.refine_names("time") or, for a '
            "transform, pass time_dim=0."
        )
    return dim


def time_major(tensor: Tensor, batch: torch.Size, time_dim: int) -> Tensor:
    """Rearranges a ``[*batch, ...]`` tensor as ``[T, lanes, ...]``."""
    tensor = tensor.movedim(time_dim, 0) if time_dim else tensor
    if len(batch) == 2:
        return tensor
    lanes = math.prod(batch[:time_dim] + batch[time_dim + 1 :])
    return tensor.reshape(batch[time_dim], lanes, *tensor.shape[len(batch) :])


def home_device(leaves: Mapping[Path, Tensor], keys: Keys) -> torch.device:
    """Returns the device for a rollout's results: its reward's, or else its first tensor's."""
    reward = path_of(keys, "reward")
    candidates = [leaves.get(("next", *reward)), leaves.get(reward), *leaves.values()]
    return next((x.device for x in candidates if x is not None), torch.device("cpu"))


def moved(x: Tensor, device: torch.device) -> Tensor:
    """Returns ``x`` on ``device``. A copy from unpinned memory to a GPU does not block the host."""
    if x.device == device:
        return x
    # A copy from pinned memory must block. Otherwise the GPU would read the memory after this call
    # has returned, when the caller may have reused it.
    return x.to(device, non_blocking=x.is_cpu and device.type == "cuda" and not x.is_pinned())


def index_on(index: object, device: torch.device) -> object:
    """Returns an index with any tensors in it moved to ``device``."""
    if isinstance(index, tuple):
        return tuple(index_on(part, device) for part in index)
    return moved(index, device) if isinstance(index, Tensor) else index


def own_copy(x: Tensor) -> Tensor:
    """Returns a contiguous copy. Unlike ``clone``, it gives memory to autograd's zero tensors."""
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


# Python floats of at least this size are stored as float64, because float32 values that large are
# 1/8 or more apart.
FLOAT64_FROM = 1 << 20


def tensors_of(
    values: Mapping[Key, object] | Mapping[str, object] | Mapping[Path, object],
    known: Mapping[Path, Tensor],
    prefix: Path = (),
) -> Leaves:
    """Converts nested mappings of tensors, arrays and lists to a flat dictionary of tensors.

    The results may share memory with the inputs, and values of None are skipped. A list has no
    dtype, so it takes that of the ``known`` tensor with its key, if its values fit.
    """
    leaves: Leaves = {}
    for name, value in values.items():
        path = (*prefix, name) if type(name) is str else prefix + as_path(name)
        if isinstance(value, Tensor):
            leaves[path] = value
        elif isinstance(value, (dict, TensorDictBase, Mapping)):
            leaves |= tensors_of(value, known, path)
        elif value is not None:
            leaves[path] = _converted(path, value, known.get(path))
    return leaves


def _converted(path: Path, value: object, like: Tensor | None) -> Tensor:
    """Converts one array, list or number to a tensor. ``like`` suggests the dtype for a list."""
    try:
        if isinstance(value, np.ndarray):
            direct = value.flags.writeable and value.flags.c_contiguous
            return torch.from_numpy(value if direct else value.copy())
        if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
            return torch.stack(list(value))
        if isinstance(value, (list, tuple)) and value and isinstance(value[0], np.ndarray):
            return torch.from_numpy(np.stack(value))
        if like is not None and like.is_floating_point():
            return torch.as_tensor(value, dtype=like.dtype)
        tensor = torch.as_tensor(value)
        # Large values, such as timestamps, would lose digits in float32.
        if like is None and tensor.dtype is torch.float32:
            is_large = (tensor.nan_to_num(0, 0, 0).abs() >= FLOAT64_FROM).any()
            return torch.as_tensor(value, dtype=torch.float64) if is_large else tensor
        if like is not None and not tensor.is_floating_point():
            narrowed = tensor.to(like.dtype)
            return narrowed if (narrowed.to(tensor.dtype) == tensor).all() else tensor
        return tensor
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{show(path)} must be a tensor, a numeric array or a rectangular list of numbers, got "
            f"{type(value).__name__}: {error}"
        ) from error


def is_half(dtype: torch.dtype) -> bool:
    """Returns whether ``dtype`` is a float of less precision than float32, as autocast produces."""
    return dtype.is_floating_point and dtype.itemsize < 4


def outgrows(new: torch.dtype, stored: torch.dtype) -> bool:
    """Returns whether a half-precision column must become float32 to hold dtype ``new``."""
    return is_half(stored) and new is not stored and (new is torch.float32 or is_half(new))


def _lossless(source: torch.dtype, target: torch.dtype) -> bool:
    """Returns whether ``target`` can hold every value of ``source`` exactly."""
    if source is torch.bool:
        return True
    if target.is_floating_point and not source.is_floating_point and not source.is_complex:
        return torch.iinfo(source).max * torch.finfo(target).eps <= 2
    return torch.promote_types(source, target) is target


def check_fits(path: Path, new: Tensor, old: Tensor, new_dims: int, old_dims: int = 1) -> None:
    """Raises unless ``new`` has the step shape of ``old``, and a dtype that ``old`` can hold.

    ``new_dims`` and ``old_dims`` are the numbers of leading batch dims, which are not compared.
    """
    if new.shape[new_dims:] != old.shape[old_dims:]:
        raise ValueError(
            f"{show(path)} has shape {list(new.shape[new_dims:])} at each step, but earlier steps "
            f"have {list(old.shape[old_dims:])}. Reshape it to match them."
        )
    check_dtype(path, new, old)


def check_dtype(path: Path, new: Tensor, old: Tensor) -> None:
    if new.dtype is not old.dtype and not _lossless(new.dtype, old.dtype):
        raise ValueError(
            f"{show(path)} is {new.dtype}, but earlier steps are {old.dtype}, which cannot hold it "
            f"exactly. Convert it with .to({old.dtype}), or store {new.dtype} from the start."
        )


def check_keys(
    new: Collection[Path], old: Collection[Path], optional: Collection[Path] = ()
) -> None:
    """Raises unless ``new`` has the same keys as ``old``. It may lack those in ``optional``."""
    added = [show(path) for path in new if path not in old]
    lacking = [show(path) for path in old if path not in new and path not in optional]
    if added or lacking:
        faults = [f"has {', '.join(added)}, which earlier steps lack"] if added else []
        faults += [f"lacks {', '.join(lacking)}, which earlier steps have"] if lacking else []
        advice = f"Give the same keys every time.{dict_observation_hint(new, old)}"
        raise ValueError(f"The data {', and '.join(faults)}. {advice}")


def dict_observation_hint(one: Collection[Path], other: Collection[Path]) -> str:
    """Returns a hint for an error about mismatched keys, or "" if the hint does not apply.

    It applies if one set of keys has a Dict observation under "observation", as
    ``RecordTrajectories`` stores it, and the other has it at the root, as ``VectorCollector`` does.
    """
    for grouped, at_root in ((one, other), (other, one)):
        for path in grouped:
            if path[0] == "observation" and path[1:] and path not in at_root:
                # The collector calls a Dict's "state" the "observation".
                renamed = ("observation", *path[2:]) if path[1] == "state" else None
                if path[1:] in at_root or renamed in at_root:
                    return (
                        " RecordTrajectories keeps the entries of a Dict observation under "
                        "'observation', and VectorCollector puts them at the root. Use one of the "
                        "two for all, or move the entries with rename_key_."
                    )
    return ""
