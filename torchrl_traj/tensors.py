"""TensorDicts as flat dictionaries of tensors: their dim of time, their device, and what fits."""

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

# A TensorDict as a flat dictionary of tensors, and back.

Leaves = dict[Path, Tensor]
# What the tensors do not show. For a nested TensorDict, the batch dims that it has beyond the
# root's, such as its agents; for a tensor that stands for text, ``TEXT``.
Groups = dict[Path, tuple[int, ...]]
TEXT = (-1,)


def take_apart(data: TensorDictBase) -> tuple[Leaves, Groups, list[Path]]:
    """The tensors of ``data``, its groups, and the keys of its non-tensor entries."""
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
    """``take_apart``, but text is among the tensors, as the numbers that it adds to ``strings``."""
    leaves, groups, others = take_apart(data)
    for path in others:
        if (numbers := numbered_entry(path, data.get(path), strings)) is not None:
            leaves[path], groups[path] = numbers, TEXT
    return leaves, groups, others and [path for path in others if path not in leaves]


def texts_of(groups: Groups) -> list[Path]:
    return [path for path, extra in groups.items() if extra == TEXT]


def group_shape(groups: Groups, path: Path) -> tuple[int, ...]:
    """The extra batch dims of the group at ``path``, which it inherits if it is new."""
    while path and path not in groups:
        path = path[:-1]
    return groups.get(path, ())


class Assembly:
    """Makes TensorDicts of one set of keys, from tensors that are known to fit the batch."""

    def __init__(self, paths: Collection[Path | None], groups: Groups) -> None:
        """A tensor whose path is None is left out."""
        members: dict[Path, list[tuple[str, int]]] = {(): []}
        for position, path in enumerate(paths):
            if path is None:
                continue
            for depth in range(1, len(path)):
                members.setdefault(path[:depth], [])
            members[path[:-1]].append((path[-1], position))
        # Groups are made before their parents, and each is appended to the list of values.
        self._nodes = [(members[path], group_shape(groups, path)) for path in reversed(members)]
        for position, path in enumerate(reversed(members), len(paths)):
            if path:
                members[path[:-1]].append((path[-1], position))

    def __call__(
        self, tensors: Iterable[Tensor], batch: torch.Size, device: torch.device | None, timed: bool
    ) -> TensorDictBase:
        """``timed`` names the last dim "time"."""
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
    """With a ``lookup``, the numbers that stand for text become that text."""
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
    """The ``paths`` that are one of ``prefixes`` or lie in a group that is."""
    prefixes = list(prefixes)
    return [p for p in paths if any(p[: len(prefix)] == prefix for prefix in prefixes)]


def differs(a: Tensor, b: Tensor) -> Tensor:
    """Which rows of two ``[N, ...]`` tensors of one dtype differ in any bit."""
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
    # NumPy is several times faster here, and reducing short rows costs more than listing hits.
    unequal = (a.numpy() != b.numpy()).reshape(count, -1)
    if unequal.shape[1] > 64:
        return torch.from_numpy(unequal.any(1))
    rows = np.zeros(count, dtype=bool)
    rows[np.flatnonzero(unequal) // unequal.shape[1]] = True
    return torch.from_numpy(rows)


# Finding the time dim of a TensorDict.


def time_dim_of(data: TensorDictBase, given: int | None = None) -> int | None:
    """``given``, else the dim named "time", else the last of two or more; None if unknown."""
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"Expected a TensorDict, got {type(data).__name__}.")
    if given is not None:
        if not -data.ndim <= given < data.ndim:
            raise ValueError(f"time_dim={given} is no batch dim of data shaped {list(data.shape)}.")
        return given % data.ndim
    names = compat.dim_names(data)
    if "time" in names:
        return names.index("time")
    return data.ndim - 1 if data.ndim > 1 else None


def require_time_dim(data: TensorDictBase, who: str, given: int | None = None) -> int:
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
    """``[*batch, ...]`` as ``[T, lanes, ...]``."""
    tensor = tensor.movedim(time_dim, 0) if time_dim else tensor
    if len(batch) == 2:
        return tensor
    lanes = math.prod(batch[:time_dim] + batch[time_dim + 1 :])
    return tensor.reshape(batch[time_dim], lanes, *tensor.shape[len(batch) :])


# Settling devices, where data comes in.


def home_device(leaves: Mapping[Path, Tensor], keys: Keys) -> torch.device:
    """Where results for a rollout go: where its reward is or, without one, its first tensor."""
    reward = path_of(keys, "reward")
    candidates = [leaves.get(("next", *reward)), leaves.get(reward), *leaves.values()]
    return next((x.device for x in candidates if x is not None), torch.device("cpu"))


def moved(x: Tensor, device: torch.device) -> Tensor:
    """``x`` on ``device``. The host does not wait for a copy to a GPU from ordinary memory."""
    if x.device == device:
        return x
    # Pinned memory is read after the call has returned, by when the caller may have reused it.
    return x.to(device, non_blocking=x.is_cpu and device.type == "cuda" and not x.is_pinned())


def index_on(index: object, device: torch.device) -> object:
    """An index into a tensor, with any tensors in it on ``device``."""
    if isinstance(index, tuple):
        return tuple(index_on(part, device) for part in index)
    return moved(index, device) if isinstance(index, Tensor) else index


def own_copy(x: Tensor) -> Tensor:
    """A contiguous copy. Unlike ``clone``, it gives memory to autograd's zeros, which have none."""
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


# Checks on data that joins earlier data: the same keys, shapes, and no lossy dtype.

FLOAT64_FROM = 1 << 20  # From here on, float32 numbers lie an eighth or more apart.


def tensors_of(
    values: Mapping[Key, object] | Mapping[str, object] | Mapping[Path, object],
    known: Mapping[Path, Tensor],
    prefix: Path = (),
) -> Leaves:
    """Tensors, arrays, lists and nested mappings of them, as tensors that may share their memory.

    Lists have no dtype of their own, so they take that of a ``known`` tensor where it fits.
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
        if like is None and tensor.dtype is torch.float32:  # Time stamps, say, need all digits.
            is_large = (tensor.nan_to_num(0, 0, 0).abs() >= FLOAT64_FROM).any()
            return torch.as_tensor(value, dtype=torch.float64) if is_large else tensor
        if like is not None and not tensor.is_floating_point():
            narrowed = tensor.to(like.dtype)
            return narrowed if (narrowed.to(tensor.dtype) == tensor).all() else tensor
        return tensor
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{show(path)} must be a tensor, a numeric array or an even list of numbers, got "
            f"{type(value).__name__}: {error}"
        ) from error


def is_half(dtype: torch.dtype) -> bool:
    """Whether it is a float of less precision than float32, as autocast gives."""
    return dtype.is_floating_point and dtype.itemsize < 4


def outgrows(new: torch.dtype, stored: torch.dtype) -> bool:
    """Whether a column of half precision must become float32 to hold these values."""
    return is_half(stored) and new is not stored and (new is torch.float32 or is_half(new))


def _lossless(source: torch.dtype, target: torch.dtype) -> bool:
    if source is torch.bool:
        return True
    if target.is_floating_point and not source.is_floating_point and not source.is_complex:
        return torch.iinfo(source).max * torch.finfo(target).eps <= 2
    return torch.promote_types(source, target) is target


def check_fits(path: Path, new: Tensor, old: Tensor, new_dims: int, old_dims: int = 1) -> None:
    """``new`` must fit where ``old`` is, past their leading ``*_dims``."""
    if new.shape[new_dims:] != old.shape[old_dims:]:
        raise ValueError(
            f"{show(path)} has shape {list(new.shape[new_dims:])} a step, but earlier steps have "
            f"{list(old.shape[old_dims:])}. Reshape it to match them."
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
    """``new`` must be ``old``, but for ``optional`` keys that it may lack."""
    added = [show(path) for path in new if path not in old]
    lacking = [show(path) for path in old if path not in new and path not in optional]
    if added or lacking:
        faults = [f"has {', '.join(added)}, which earlier steps lack"] if added else []
        faults += [f"lacks {', '.join(lacking)}, which earlier steps have"] if lacking else []
        advice = f"Give the same keys every time.{dict_observation_hint(new, old)}"
        raise ValueError(f"The data {', and '.join(faults)}. {advice}")


def dict_observation_hint(one: Collection[Path], other: Collection[Path]) -> str:
    """A sentence to add to an error, if these entries differ as the gym package's two ways do."""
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
