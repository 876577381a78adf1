"""A TensorDict as a flat dictionary of tensors, and back."""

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
from torchrl_traj.schema._keys import Path
from torchrl_traj.schema._text import Lookup, numbered_entry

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
