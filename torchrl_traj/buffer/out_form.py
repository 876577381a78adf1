"""Compares the entries of a user's ``out`` with those that a draw gives."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_traj.buffer.out_memory import OutMismatch
from torchrl_traj.keys import STEPS_TO_NEXT, Path, show
from torchrl_traj.tensors import take_apart

# the most bytes that a GPU moves at once; the address must be a multiple of the bytes moved
_WIDEST_ACCESS = 16


class Kind(NamedTuple):
    """The properties in which an entry of ``out`` must match the entry that a draw gives."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> Kind:
        return cls(tuple(x.shape), x.dtype, x.device)


Kinds = dict[Path, Kind | None]  # None stands for an entry that is no tensor, such as text.


def kinds_of(data: TensorDictBase) -> Kinds:
    """Returns the ``Kind`` of each entry of ``data``."""
    leaves, _, others = take_apart(data)
    return {path: Kind.of(x) for path, x in leaves.items()} | dict.fromkeys(others)


def with_batch(
    kinds: Mapping[Path, tuple[tuple[int, ...], torch.dtype]],
    shape: torch.Size,
    device: torch.device,
) -> Kinds:
    """Returns the kinds in a batch of this ``shape``, from per-step shapes and dtypes."""
    return {path: Kind((*shape, *own), dtype, device) for path, (own, dtype) in kinds.items()}


def _described(kind: Kind | None) -> str:
    return "no tensor" if kind is None else f"{kind.dtype} {list(kind.shape)} on {kind.device}"


def _suits_kernels(x: Tensor, steps: int) -> bool:
    """Returns whether a kernel can write directly into ``x``, which holds ``steps`` steps.

    It must be aligned and contiguous, like the tensors that the kernels allocate themselves.
    """
    is_aligned = not x.data_ptr() % math.gcd(_WIDEST_ACCESS, x.nbytes // max(steps, 1))
    return is_aligned and x.is_contiguous() and not (x.is_neg() or x.is_complex())


class OutForm:
    """Describes an ``out`` apart from its values, and caches what has been worked out for it.

    Args:
        data: the ``out``.
        needed: the keys that it must have if a draw gives them.
        priority_paths: the keys that it may have even if a draw does not give them.
        watched: the keys of the ordinary tensors whose addresses are compared at each call. Only
            these may be written by a kernel.
    """

    def __init__(
        self,
        data: TensorDictBase,
        needed: Collection[Path],
        priority_paths: Collection[Path],
        watched: Collection[Path],
    ) -> None:
        leaves, groups, _ = take_apart(data)
        for path in groups:
            if not isinstance(group := data.get(path), TensorDict):
                raise OutMismatch(
                    f"The group {show(path)} of out is a {type(group).__name__}, which cannot be "
                    "filled in place. Pass out.contiguous()."
                )
        self.kinds, self.shape = kinds_of(data), data.batch_size
        self.positions = {path: position for position, path in enumerate(leaves)}
        self._priority_paths, self._needed = priority_paths, needed
        self.wanted = frozenset({*self.kinds, *needed})  # the keys that a read is asked for
        self.addresses = {  # of the entries that a kernel can write directly
            path: leaves[path].data_ptr()
            for path in watched
            if _suits_kernels(leaves[path], self.shape.numel())
        }
        self.checked: list[Path] | None = None  # the entries that have passed ``check_memory``
        # For the plan and shape of a full batch: the plan and ``Placement`` with which the kernels
        # fill this ``out``, or None if they cannot.
        self.reads: dict[Hashable, Any] = {}
        # The kinds of draw that have fitted this ``out`` before, and so need no means to undo them.
        self.fitting_draws: set[Hashable] = set()

    def suits_kernels(self, paths: Iterable[Path]) -> bool:
        """Returns whether the kernels can write directly into all of these entries."""
        return all(path in self.addresses for path in paths)

    def fitted(self, given: Kinds, shape: torch.Size) -> list[Path]:
        """Returns the keys to fill from a batch of this ``shape`` that has the ``given`` entries.

        It raises ``OutMismatch`` if ``out`` lacks a needed entry, or has one that the batch cannot
        fill.
        """
        if shape != self.shape:
            raise _misshapen(self, shape)
        for path in given:
            is_needed = path in self._needed or path[-1:] == STEPS_TO_NEXT
            if is_needed and path not in self.kinds:
                raise OutMismatch(
                    f"The draw gives {show(path)}, but out has no such entry, and a loss would be "
                    "silently wrong without it. Keep that entry in out. If earlier draws lacked "
                    "it, as they can while a member of a MixedBuffer is empty, make out from a "
                    "new batch."
                )
        paths = []
        for path, kind in self.kinds.items():
            if path in given and given[path] == kind:
                paths.append(path)
            elif path in self._priority_paths:
                continue
            elif path not in given:
                raise OutMismatch(
                    f"out has {show(path)}, which this draw does not give. Exclude it. If a loss "
                    "wrote it there, give the loss a shallow copy of the batch: out.copy()."
                )
            else:
                raise OutMismatch(
                    f"{show(path)} is {_described(kind)} in out, but the draw gives "
                    f"{_described(given[path])}. Make out from a batch of this buffer."
                )
        return paths


def _misshapen(form: OutForm, shape: torch.Size) -> OutMismatch:
    """Returns the error for an ``out`` whose batch shape is not the draw's."""
    return OutMismatch(
        f"out has the batch shape {list(form.shape)}, but this draw has {list(shape)}. If an "
        "epoch's last batch is short, give the sampler drop_last=True, and the buffer a "
        "batch_size. Otherwise pass the batch_size that out was drawn with. The entries that "
        f"would not fit are {', '.join(map(show, form.kinds))}."
    )
