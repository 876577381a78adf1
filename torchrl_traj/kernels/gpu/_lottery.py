"""Weighing windows and drawing by their masses on CUDA, without waiting for the card."""

from __future__ import annotations

from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels._lottery import Lottery, weights
from torchrl_traj.kernels._ring import Ages, Head, Slicing
from torchrl_traj.kernels.gpu import _trust
from torchrl_traj.kernels.gpu._launch import THREADS, Launch, grid_for
from torchrl_traj.kernels.gpu._lottery_kernels import pick, reweigh
from torchrl_traj.kernels.gpu._ring import ring_of


class Weigher(plain.Weigher):
    """Its ``update`` is that of plain PyTorch, which does not wait."""

    def __init__(self, ages: Ages, slicing: Slicing) -> None:
        super().__init__(ages, slicing)
        device, slices = ages.age.device, slicing.length > 1
        pad = slices and slicing.pad
        self._beside = slicing.length if slices else 0  # threads a slot, beside those of its span
        self._reweigh = Launch(reweigh, device, SLICES=slices, PAD=pad, BLOCK=THREADS)
        self._pick = Launch(pick, device, PAD=pad, BLOCK=THREADS)

    def _arguments(self, head: Head, lottery: Lottery) -> tuple[Tensor | float | None, ...]:
        urn = lottery.alpha, lottery.eta, lottery.priorities, self._slicing.length
        return *ring_of(self._ages, head), *urn

    def reweigh(self, head: Head, lottery: Lottery, slots: Tensor, span: int) -> None:
        count, masses = slots.numel(), lottery.tree.numbers
        grid = grid_for(count * (span + self._beside))
        self._reweigh(grid, *self._arguments(head, lottery), masses, slots, count, span)
        lottery.tree.sum_all()

    def pick(
        self, head: Head, lottery: Lottery, chances: Tensor, beta: float
    ) -> tuple[Tensor, Tensor]:
        count, levels = chances.shape[1], lottery.tree.addresses
        windows, masses = levels.new_empty(count), chances.new_empty(count)
        arguments = *self._arguments(head, lottery), levels, len(levels), chances, count
        self._pick(grid_for(count), *arguments, windows, masses)
        return windows, weights(masses, beta)


def weigher(ages: Ages, slicing: Slicing) -> Weigher:
    _trust.check(_trust.picks, Weigher, plain.Weigher, ages.age.device, _trust.like(slicing))
    return Weigher(ages, slicing)
