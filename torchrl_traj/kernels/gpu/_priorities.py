"""Giving windows their chances, and drawing by them, on CUDA, without waiting for the card."""

from __future__ import annotations

from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels._priorities import Weighting, weights
from torchrl_traj.kernels._ring import Ages, Head, Slicing
from torchrl_traj.kernels.gpu import _trust
from torchrl_traj.kernels.gpu._launch import THREADS, Launch, grid_for
from torchrl_traj.kernels.gpu._priority_kernels import pick, update_tree
from torchrl_traj.kernels.gpu._ring import ring_of


class TreeKernels(plain.TreeKernels):
    """Its ``update`` is that of plain PyTorch, which does not wait."""

    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        super().__init__(ages, slicing)
        device, slices = ages.age.device, slicing.length > 1
        pad = slices and slicing.pad
        self._beside = slicing.length if slices else 0  # threads a slot, beside those of its span
        self._update_tree = Launch(update_tree, device, SLICES=slices, PAD=pad, BLOCK=THREADS)
        self._pick = Launch(pick, device, PAD=pad, BLOCK=THREADS)

    def _arguments(self, head: Head, weighting: Weighting) -> tuple[Tensor | float | None, ...]:
        fields = weighting.alpha, weighting.eta, weighting.priorities, self._slicing.length
        return *ring_of(self._ages, head), *fields

    def update_tree(self, head: Head, weighting: Weighting, slots: Tensor, span: int) -> None:
        count, chances = slots.numel(), weighting.tree.numbers
        grid = grid_for(count * (span + self._beside))
        self._update_tree(grid, *self._arguments(head, weighting), chances, slots, count, span)
        weighting.tree.sum_all()

    def pick(
        self, head: Head, weighting: Weighting, uniforms: Tensor, beta: float
    ) -> tuple[Tensor, Tensor]:
        count, levels = uniforms.shape[1], weighting.tree.addresses
        windows, chances = levels.new_empty(count), uniforms.new_empty(count)
        arguments = *self._arguments(head, weighting), levels, len(levels), uniforms, count
        self._pick(grid_for(count), *arguments, windows, chances)
        return windows, weights(chances, beta)


def tree_kernels(ages: Ages, slicing: Slicing) -> TreeKernels:
    _trust.check(
        _trust.picks, TreeKernels, plain.TreeKernels, ages.age.device, _trust.like(slicing)
    )
    return TreeKernels(ages, slicing)
