"""A TensorDict as a flat dictionary of tensors, and back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from torchrl_traj.ring._keys import Keys, Path, path_of, show
from torchrl_traj.ring._torchrl import unchecked_tensordict

Leaves = dict[Path, Tensor]
# The batch dims that a nested TensorDict has beyond the root's, such as its agents.
Groups = dict[Path, tuple[int, ...]]


def take_apart(data: TensorDictBase) -> tuple[Leaves, Groups, dict[Path, Any]]:
    """The tensors of ``data``, its groups, and its non-tensor entries."""
    leaves: Leaves = {}
    groups: Groups = {}
    others: dict[Path, Any] = {}
    nodes: list[tuple[Path, Any]] = [((), data)]
    for prefix, node in nodes:
        for name, entry in node.items():
            path = (*prefix, name)
            if isinstance(entry, Tensor):
                leaves[path] = entry
            elif is_tensor_collection(entry) and not is_non_tensor(entry):
                groups[path] = tuple(entry.batch_size[data.ndim :])
                nodes.append((path, entry))
            else:
                others[path] = entry
    return leaves, groups, others


def group_shape(groups: Groups, path: Path) -> tuple[int, ...]:
    """The extra batch dims of the group at ``path``, which it inherits if it is new."""
    while path and path not in groups:
        path = path[:-1]
    return groups.get(path, ())


def assemble(
    leaves: Mapping[Path, Tensor],
    groups: Groups,
    batch: Sequence[int],
    device: torch.device | None,
    timed: bool = False,
) -> TensorDictBase:
    """A TensorDict of tensors known to fit ``batch``; ``timed`` names the last dim "time"."""
    size = torch.Size(batch)
    nodes: dict[Path, dict[str, Any]] = {(): {}}
    for path, tensor in leaves.items():
        parent = path[:-1]
        if parent not in nodes:
            for depth in range(1, len(path)):
                nodes.setdefault(path[:depth], {})
        nodes[parent][path[-1]] = tensor
    names = [None] * (len(size) - 1) + ["time"] if timed else None
    for path in reversed(nodes):  # Children come after their parents.
        extra = group_shape(groups, path)
        node = unchecked_tensordict(
            nodes[path],
            size + extra if extra else size,
            device,
            names and names + [None] * len(extra),
        )
        if path:
            nodes[path[:-1]][path[-1]] = node
    return node


def under(paths: Iterable[Path], prefixes: Iterable[Path]) -> list[Path]:
    """The ``paths`` that are one of ``prefixes`` or lie in a group that is."""
    prefixes = list(prefixes)
    return [p for p in paths if any(p[: len(prefix)] == prefix for prefix in prefixes)]


def spread(flag: Tensor, like: Tensor) -> Tensor:
    """``flag`` with trailing axes up to the rank of ``like``."""
    missing = like.ndim - flag.ndim
    return flag.reshape(flag.shape + (1,) * missing) if missing > 0 else flag


def home_device(leaves: Mapping[Path, Tensor], keys: Keys) -> torch.device:
    """Where results for a rollout go: where its reward is or, without one, its first tensor."""
    reward = path_of(keys, "reward")
    candidates = [leaves.get(("next", *reward)), leaves.get(reward), *leaves.values()]
    return next((x.device for x in candidates if x is not None), torch.device("cpu"))


def moved(x: Tensor, device: torch.device) -> Tensor:
    """``x`` on ``device``. The host does not wait for a copy to a card from ordinary memory."""
    if x.device == device:
        return x
    # Pinned memory is read after the call has returned, by when the caller may have reused it.
    return x.to(device, non_blocking=x.is_cpu and device.type == "cuda" and not x.is_pinned())


def index_on(index: object, device: torch.device) -> object:
    """An index into a tensor, with any tensors in it on ``device``."""
    if isinstance(index, tuple):
        return tuple(index_on(part, device) for part in index)
    return moved(index, device) if isinstance(index, Tensor) else index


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


class Columns:
    """``[rows, lanes, ...]`` tensors, read by cell number ``row * lanes + lane``."""

    def __init__(self, leaves: Leaves, groups: Groups, device: torch.device | None = None) -> None:
        self.leaves = leaves if device is None else {p: moved(x, device) for p, x in leaves.items()}
        self.groups = groups
        self._flat: Leaves = {}
        self._scalars: Leaves = {}

    def paths(self) -> list[Path]:
        return list(self.leaves)

    def has(self, path: Path) -> bool:
        return path in self.leaves

    def like(self, path: Path) -> Tensor:
        """A ``[rows, lanes, ...]`` tensor with the column's shape and dtype."""
        return self.leaves[path]

    def flat(self, path: Path) -> Tensor:
        if path not in self._flat:
            if path not in self.leaves:
                raise KeyError(f"{show(path)} is not stored.")
            # Indexing a memory-mapped subclass goes through Python; its plain view does not.
            self._flat[path] = self.leaves[path].as_subclass(Tensor).flatten(0, 1)
        return self._flat[path]

    def scalar(self, path: Path) -> Tensor:
        """The column as ``[cells]`` if it has one number a step, else as ``[cells, n]``."""
        if path not in self._scalars:
            flat = self.flat(path)
            self._scalars[path] = flat.reshape(len(flat), math.prod(flat.shape[1:])).squeeze(1)
        return self._scalars[path]

    def take(self, path: Path, cells: Tensor | slice) -> Tensor:
        """The column at 1-D ``cells``, as a copy; or at a slice, perhaps as a view."""
        flat = self.flat(path)
        return flat[cells] if isinstance(cells, slice) else flat.index_select(0, cells)

    def take_onward(self, path: Path, cells: Tensor) -> Tensor:
        """The column at ``[N, L]`` cells, but its twin under "next" at the last of each L."""
        entries = self.take(path, cells.view(-1)).unflatten(0, cells.shape)
        entries[:, -1] = self.take(("next", *path), cells[:, -1])
        return entries
