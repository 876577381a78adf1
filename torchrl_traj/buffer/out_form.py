"""Comparing the entries of an ``out`` with those that a draw gives."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_traj.buffer.out_memory import Misfit
from torchrl_traj.keys import STEPS_TO_NEXT, Path, show
from torchrl_traj.tensors import take_apart

_WIDEST_ACCESS = 16  # bytes that a GPU moves at once, which must be aligned to as many


class Kind(NamedTuple):
    """What an entry of ``out`` and the batch's must have in common."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> Kind:
        return cls(tuple(x.shape), x.dtype, x.device)


Kinds = dict[Path, Kind | None]  # None stands for an entry that is no tensor, such as text.


def kinds_of(data: TensorDictBase) -> Kinds:
    leaves, _, others = take_apart(data)
    return {path: Kind.of(x) for path, x in leaves.items()} | dict.fromkeys(others)


def with_batch(
    kinds: Mapping[Path, tuple[tuple[int, ...], torch.dtype]],
    shape: torch.Size,
    device: torch.device,
) -> Kinds:
    """The kinds in a batch of this ``shape``, given each entry's shape for a step, and dtype."""
    return {path: Kind((*shape, *own), dtype, device) for path, (own, dtype) in kinds.items()}


def _described(kind: Kind | None) -> str:
    return "no tensor" if kind is None else f"{kind.dtype} {list(kind.shape)} on {kind.device}"


def _suits_kernels(x: Tensor, steps: int) -> bool:
    """Whether a tensor with so many steps lies in memory as a kernel's own results do."""
    is_aligned = not x.data_ptr() % math.gcd(_WIDEST_ACCESS, x.nbytes // max(steps, 1))
    return is_aligned and x.is_contiguous() and not (x.is_neg() or x.is_complex())


class OutForm:
    """All of an ``out`` but its values, and what has been worked out for it.

    Args:
        needed: it must have those of these that a draw gives.
        priority_paths: it may have these, whether or not a draw gives them.
        watched: the entries that are ordinary tensors, whose addresses are compared at each call.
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
                raise Misfit(
                    f"The group {show(path)} of out is a {type(group).__name__}, which cannot be "
                    "filled in place. Pass out.contiguous()."
                )
        self.kinds, self.shape = kinds_of(data), data.batch_size
        self.positions = {path: position for position, path in enumerate(leaves)}
        self._priority_paths, self._needed = priority_paths, needed
        self.wanted = frozenset({*self.kinds, *needed})  # what a read must give
        self.addresses = {  # of the entries that a kernel may write
            path: leaves[path].data_ptr()
            for path in watched
            if _suits_kernels(leaves[path], self.shape.numel())
        }
        self.checked: list[Path] | None = None  # the entries whose memory is known to be fit
        # By the plan and shape of a whole batch: how the kernels fill it, or None if they cannot.
        self.reads: dict[Hashable, Any] = {}
        self.fitting_draws: set[Hashable] = set()  # the kinds of draw that it has taken before

    def suits_kernels(self, paths: Iterable[Path]) -> bool:
        return all(path in self.addresses for path in paths)

    def fitted(self, given: Kinds, shape: torch.Size) -> list[Path]:
        """The entries to fill from a batch that has the ``given`` ones. Raises if one misfits."""
        if shape != self.shape:
            raise _misshapen(self, shape)
        for path in given:
            is_needed = path in self._needed or path[-1:] == STEPS_TO_NEXT
            if is_needed and path not in self.kinds:
                raise Misfit(
                    f"The draw gives {show(path)}, but out has no such entry, and a loss would be "
                    "silently wrong without it. Keep that entry. If earlier draws lacked it, as "
                    "before a member of a mix had steps, make out from a new batch."
                )
        paths = []
        for path, kind in self.kinds.items():
            if path in given and given[path] == kind:
                paths.append(path)
            elif path in self._priority_paths:
                continue
            elif path not in given:
                raise Misfit(
                    f"out has {show(path)}, which this draw does not give. Exclude it. If a loss "
                    "wrote it there, give the loss a shallow copy of the batch: out.copy()."
                )
            else:
                raise Misfit(
                    f"{show(path)} is {_described(kind)} in out, but the draw gives "
                    f"{_described(given[path])}. Make out from a batch of this buffer."
                )
        return paths


def _misshapen(form: OutForm, shape: torch.Size) -> Misfit:
    return Misfit(
        f"out has the batch shape {list(form.shape)}, but this draw has {list(shape)}. If an "
        "epoch's last batch is short, give the sampler drop_last=True, and the buffer a "
        "batch_size. Otherwise pass the batch_size that out was drawn with. The entries that "
        f"would not fit are {', '.join(map(show, form.kinds))}."
    )
