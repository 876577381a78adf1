"""What the transforms share: keys, gradients, and the ways TorchRL calls them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import Compose, Transform

from torchrl_traj import compat
from torchrl_traj.schema import (
    Keys,
    Path,
    checked_keys,
    keys_in_force,
    moved,
    path_of,
    paths_of,
    require,
    show,
)


class Entries:
    """The tensors of a TensorDict, by their field in ``Keys``, all on one device.

    That is the TensorDict's device or, if it has none, the reward's.
    """

    def __init__(self, data: TensorDictBase, keys: Keys, differentiable: bool) -> None:
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"Expected a TensorDict, got {type(data).__name__}.")
        self.data, self.keys, self._differentiable = data, keys, differentiable
        self._found: dict[Path, object] = {}
        self._device = data.device
        if self._device is None:
            reward = path_of(keys, "reward")
            for path in (reward,) if reward[0] == "next" else (("next", *reward), reward):
                if self.has(path):
                    self.at(path)
                    break

    def has(self, path: Path) -> bool:
        if path not in self._found:
            self._found[path] = compat.entry_at(self.data, path)
        return self._found[path] is not None

    def at(self, path: Path) -> Tensor:
        entry = self._found[path] if path in self._found else self.data.get(path)
        if not isinstance(entry, Tensor):
            raise TypeError(f"{show(path)} must be a tensor, got {type(entry).__name__}.")
        if entry.requires_grad and not self._differentiable:
            entry = entry.detach()
        self._device = self._device or entry.device
        return moved(entry, self._device)

    def __getitem__(self, field: str) -> Tensor:
        return self.at(require(self.keys, field, self.has))


class ScoreTransform(Transform):
    """Writes the entries ``_writes`` from the entries ``_reads``, both fields of ``Keys``."""

    _reads: tuple[str, ...]
    _writes: tuple[str, ...]

    def __init__(self, keys: Keys | None, time_dim: int | None, differentiable: bool) -> None:
        super().__init__()
        if time_dim is not None and not isinstance(time_dim, int):
            raise TypeError(f"time_dim must be an integer or None, got {time_dim!r}.")
        self.keys = checked_keys(keys)
        self.time_dim = time_dim
        self.differentiable = differentiable
        names = keys_in_force(keys)
        self.in_keys = [path for field in self._reads for path in paths_of(names, field)]
        self.out_keys = [path for field in self._writes for path in paths_of(names, field)]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Adds the results to ``tensordict``, and returns it."""
        return self._score(tensordict, in_order=False)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        # TorchRL comes this way on a buffer's write path, where steps are not yet shuffled.
        return self._score(next_tensordict, in_order=True)

    def transform_output_spec(self, output_spec: Any) -> Any:
        raise TypeError(
            f"{type(self).__name__} works on batches of steps, not inside an environment. "
            "Pass it as the collector's postproc=, to a buffer, or to refresh."
        )

    def _score(self, data: TensorDictBase, in_order: bool) -> TensorDictBase:
        entries = Entries(data, keys_in_force(self.keys), self.differentiable)
        results = self._compute(entries, in_order)
        compat.set_entries(data, zip([path_of(entries.keys, f) for f in self._writes], results))
        return data

    def _compute(self, entries: Entries, in_order: bool) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}(in_keys={self.in_keys}, out_keys={self.out_keys})"


def fields_read(transform: ScoreTransform) -> tuple[str, ...]:
    return transform._reads


def fields_written(transform: ScoreTransform) -> tuple[str, ...]:
    return transform._writes


def parts_of(transform: Transform) -> Iterator[Transform]:
    """The transforms inside any ``Compose``, in order. One with a ``forward`` of its own is one."""
    if isinstance(transform, Compose) and type(transform).forward is Compose.forward:
        for part in transform:
            yield from parts_of(part)
    else:
        yield transform


def trimmed(shape: torch.Size, batch_dims: int) -> torch.Size:
    """``shape`` without the trailing axes of size 1 that follow the batch."""
    while len(shape) > batch_dims and shape[-1] == 1:
        shape = shape[:-1]
    return shape
