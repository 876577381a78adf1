"""Weighing windows and drawing by their masses on CUDA, without waiting for the card."""

from __future__ import annotations

from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels._lottery import Lottery
from torchrl_traj.kernels._ring import Head, Rule
from torchrl_traj.kernels.gpu import _lottery_kernels
from torchrl_traj.kernels.gpu._launch import launcher, table
from torchrl_traj.kernels.gpu._trust import trusted

_BLOCK = 128


class Weigher(plain.Weigher):
    """Its ``update`` is that of plain PyTorch, which does not wait."""

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self._table = table(rule.table(), rule.device)
        self._reweigh = launcher(_lottery_kernels.reweigh, rule.device, _BLOCK)
        self._pick = launcher(_lottery_kernels.pick, rule.device, _BLOCK)

    def reweigh(self, head: Head, lottery: Lottery, slots: Tensor, span: int) -> None:
        count, arguments = slots.numel(), lottery.arguments(self._table, head)
        blocks = -(-count * (span + lottery.slicing.length) // _BLOCK)
        self._reweigh((blocks, 1), (), *arguments, slots.data_ptr(), count, span)
        lottery.tree.sum_all()

    def pick(self, head: Head, lottery: Lottery, chances: Tensor) -> tuple[Tensor, Tensor]:
        count, arguments = chances.shape[1], lottery.arguments(self._table, head)
        windows, masses = self._table.new_empty(count), chances.new_empty(count)
        results = windows.data_ptr(), masses.data_ptr()
        self._pick((-(-count // _BLOCK), 1), (), *arguments, chances.data_ptr(), count, *results)
        return windows, masses


def weigher(rule: Rule) -> Weigher:
    return trusted(Weigher, "lottery", rule.device)(rule)
