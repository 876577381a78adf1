"""Weighing windows and drawing by their masses, in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.kernels._lottery import (
    FAN_OUT,
    LEAST_MASS,
    MOST_MASS,
    MOST_PRIORITY,
    Lottery,
    Update,
)
from torchrl_traj.kernels._ring import Head, Rule
from torchrl_traj.kernels.plain._draw import Drawer

_SLOTS_AT_ONCE = 1 << 20


class Weigher:
    def __init__(self, rule: Rule) -> None:
        self._rule, self._drawer = rule, Drawer(rule)

    def _slots(self, head: Head, steps: Tensor) -> Tensor:
        rows, lanes = self._rule[:2]
        return steps % lanes * rows + (steps // lanes + head.oldest) % rows

    def _steps(self, head: Head, slots: Tensor) -> Tensor:
        rows, lanes = self._rule[:2]
        return (slots - head.oldest) % rows * lanes + slots // rows

    def _masses(self, head: Head, lottery: Lottery, anchors: Tensor) -> Tensor:
        """``[length, anchors]``: in row k, that of the window that may take k + 1 steps, or 0."""
        slicing, alpha, eta, priorities, _ = lottery
        offsets, real, _ = self._drawer.follow(head, slicing, anchors)
        values = priorities[self._slots(head, anchors + offsets * self._rule.lanes)].double() * real
        mean = values.cumsum(0) / real.cumsum(0).clamp(min=1)
        masses = (eta * values.cummax(0).values + (1 - eta) * mean) ** alpha
        valid = torch.zeros_like(real)
        if slicing.pad and slicing.length > 1:
            valid[:] = real[0] & self._drawer.opening(head, anchors, slicing.cross)[1]
        valid[-1] = real[0 if slicing.pad else -1]
        return masses.clamp(LEAST_MASS, MOST_MASS).where(valid, 0.0)

    def update(self, head: Head, update: Update, priorities: Tensor, greatest: Tensor) -> Tensor:
        serials, wanted, errors, eps = update
        steps, values = serials - head.serial * self._rule.lanes, errors.abs().amax(1).add_(eps)
        taken = (steps >= 0) & (steps < head.length * self._rule.lanes) & (values <= MOST_PRIORITY)
        taken = taken if wanted is None else taken & wanted
        slots = self._slots(head, steps).where(taken, len(priorities) - 1)
        values = values.where(taken, 0.0)
        priorities.scatter_reduce_(0, slots, values, "amax", include_self=False)
        greatest.clamp_(min=values.max())
        return slots

    def reweigh(self, head: Head, lottery: Lottery, slots: Tensor, span: int) -> None:
        rule, length = self._rule, lottery.slicing.length
        size = rule.rows * rule.lanes
        if (
            lottery.slicing.cross and "mask" in rule.flags
        ):  # Padding leaves a window's rows unknown.
            anchors = torch.arange(size, device=rule.device)
        else:
            near = torch.arange(1 - length, span + 1, device=rule.device) * rule.lanes
            anchors = (self._steps(head, slots[slots < size]).unsqueeze(1) + near).view(-1)
            anchors = anchors.clamp(0, size - 1).unique()
        for some in anchors.split(max(_SLOTS_AT_ONCE // (length + head.reach + head.horizon), 1)):
            lottery.tree.numbers[self._slots(head, some)] = self._masses(
                head, lottery, some
            ).cumsum(0)[-1]
        lottery.tree.sum_all()

    def pick(self, head: Head, lottery: Lottery, chances: Tensor) -> tuple[Tensor, Tensor]:
        levels, length = lottery.tree.levels, lottery.slicing.length
        slots = torch.zeros_like(chances[0], dtype=torch.int64)
        target = chances[0] * levels[-1].sum()
        for level in reversed(levels):
            child, target = _first_above(level.view(-1, FAN_OUT)[slots], target)
            slots = slots * FAN_OUT + child
        anchors = self._steps(head, slots)
        masses = self._masses(head, lottery, anchors).T
        taken, _ = _first_above(masses, chances[1] * masses.sum(1))
        return anchors * length + length - 1 - taken, masses.gather(1, taken.unsqueeze(1)).view(-1)


def _first_above(masses: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, the last mass above 0 that starts at or below ``target``; and what is left."""
    before = torch.nn.functional.pad(masses.cumsum(1)[:, :-1], (1, 0))
    order = torch.arange(masses.shape[1], device=masses.device)
    index = (order * ((masses > 0) & (before <= target.unsqueeze(1)))).amax(1)
    return index, target - before.gather(1, index.unsqueeze(1)).view(-1)


weigher = Weigher
