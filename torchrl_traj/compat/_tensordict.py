"""Shortcuts past TensorDict's checks, which cost more than gathering a minibatch does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from torch import Tensor


def unchecked_tensordict(
    entries: dict[str, object], batch: torch.Size, device: torch.device | None, names: object
) -> TensorDictBase:
    return TensorDict._new_unsafe(entries, batch, device=device, names=names, nested=False)


def text_stack(texts: list[str], batch: torch.Size, device: torch.device | None) -> TensorDictBase:
    """Each text gets an object of its own, since an edit in place changes the object."""
    model = NonTensorData("", device=device).__dict__
    level = []
    for text in texts:
        level.append(member := object.__new__(NonTensorData))
        member.__dict__.update(model, _non_tensordict=model["_non_tensordict"] | {"data": text})
    if not texts:
        return NonTensorData("", batch_size=batch, device=device)
    for size in reversed(batch):
        level = [NonTensorStack(*level[at : at + size]) for at in range(0, len(level), size)]
    return level[0]


def children(node: TensorDictBase) -> Iterable[tuple[str, Any]]:
    """``node.items()``."""
    return node._tensordict.items() if type(node) is TensorDict else node.items()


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


def tensor_versions(tensors: list[Tensor]) -> list[int]:
    """The same, and quicker, for tensors of which none was made in inference mode."""
    return [tensor._version for tensor in tensors]


# Whether a tensor is zeros with no memory behind it, as autograd makes for a vanishing gradient.
is_zero_tensor = Tensor._is_zerotensor
