"""Checks that the tensors of a user's ``out`` can be overwritten without changing anything else."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.keys import Path, show
from torchrl_traj.tensors import Leaves


class OutMismatch(ValueError):
    """Raised when a batch does not fit an ``out``. Nothing has been written to that ``out``."""


class _Extent(NamedTuple):
    """The range of addresses from a tensor's first byte to just after its last."""

    start: int
    stop: int

    @classmethod
    def of(cls, x: Tensor) -> _Extent:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
        return cls(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size())

    def meets(self, other: _Extent) -> bool:
        return self.start < other.stop and other.start < self.stop


def _has_addresses(x: Tensor) -> bool:
    """Returns False for an empty tensor, and for a subclass that overrides PyTorch's dispatch."""
    return type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and x.numel() > 0


def check_memory(entries: Leaves, columns: Iterable[Tensor]) -> None:
    """Raises unless each element of each entry has its own memory, outside the ``columns``."""
    entries = {path: x for path, x in entries.items() if _has_addresses(x)}
    extents = {path: _Extent.of(x) for path, x in entries.items()}
    stored = [(x.device, _Extent.of(x)) for x in columns if _has_addresses(x)]
    for path, x in entries.items():
        extent, storage = extents[path], x.untyped_storage()
        if not storage.data_ptr() or extent.stop > storage.data_ptr() + storage.nbytes():
            raise _unfit(path, "has less memory than its shape needs")
        if extent.start % x.element_size():
            raise _unfit(path, "starts at an address that is no multiple of the size of its dtype")
        if any(device == x.device and extent.meets(column) for device, column in stored):
            raise _unfit(path, "is a view of the buffer's own steps, which a draw would overwrite")
        if not x.is_contiguous() and _overlap([x]):
            raise _unfit(path, "is expanded, so several of its numbers share their memory")
    ordered = sorted(entries, key=extents.__getitem__)
    for position, path in enumerate(ordered):
        for other in ordered[position + 1 :]:
            if not extents[path].meets(extents[other]):
                break
            x, y = entries[path], entries[other]
            if x.device == y.device and _overlap([x, y]):
                raise _unfit(path, f"shares its memory with {show(other)}")


def _overlap(tensors: list[Tensor]) -> bool:
    """Returns whether any byte belongs to two elements of these tensors.

    Comparing address ranges is not enough: columns of one wide tensor interleave without overlap.
    """
    extents = list(map(_Extent.of, tensors))
    start, stop = min(x.start for x in extents), max(x.stop for x in extents)
    used = torch.zeros(stop - start, dtype=torch.bool, device="cpu")
    for x in tensors:
        size = x.element_size()
        strides = [*(stride * size for stride in x.stride()), 1]
        used.as_strided([*x.shape, size], strides, x.data_ptr() - start).fill_(True)
    return int(used.count_nonzero()) < sum(x.nbytes for x in tensors)


def _unfit(path: Path, fault: str) -> OutMismatch:
    return OutMismatch(
        f"{show(path)} in out {fault}. Give it a tensor of its own, as out.clone() does."
    )
