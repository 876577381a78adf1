"""What the kernels that draw by priority are told.

A *slot* is ``lane * rows + row``, so that the steps of one slice lie together. A valid window's
*chance* is its priority ** alpha, to which draws are proportional. A slot's is the sum over the
windows that are anchored there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchrl_traj.kernels._jobs import Odds
from torchrl_traj.kernels._ring import Head

FAN_OUT = 16
# A valid window always has some chance, and no sum overflows.
LEAST_PRIORITY, MOST_PRIORITY = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
LEAST_CHANCE, MOST_CHANCE = 1e-280, 1e280


class SumTree:
    """Chances, then sums of ``FAN_OUT`` of them, and so on up to one group.

    A sum is always made anew from its group, so it depends on no history and cannot drift.
    """

    def __init__(self, slots: int, device: torch.device) -> None:
        sizes = [-(-slots // FAN_OUT) * FAN_OUT]
        while sizes[-1] > FAN_OUT:
            sizes.append(-(-sizes[-1] // FAN_OUT**2) * FAN_OUT)
        with torch.inference_mode(False):
            self.numbers = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
            self.levels = self.numbers.split(sizes)
            self.addresses = torch.tensor([x.data_ptr() for x in self.levels], device=device)

    def is_empty(self) -> bool:
        """Whether there is no chance at all. Not for a GPU, which leaves out the highest sums."""
        return not any(self.levels[-1].tolist())


class StepPriorities(NamedTuple):
    """Each step's priority. New steps get the ``greatest`` in ``fill`` or ``update_tree``."""

    values: Tensor  # float32, by slot, with one slot beyond the ring that takes what is skipped
    greatest: Tensor  # one float32; 0 stands for 1
    unfilled: int  # the time from which steps are new


class Weighting(NamedTuple):
    """A window's priority is ``eta * max + (1 - eta) * mean`` over its learning steps."""

    alpha: float
    eta: float
    priorities: StepPriorities
    tree: SumTree


class Update(NamedTuple):
    """New priorities: ``eps`` plus the greatest magnitude in each row of ``errors``."""

    # Serials, or [count, 2] (row, lane) places. A step that is not held is skipped.
    steps: Tensor
    wanted: Tensor | None  # bool
    errors: Tensor  # float32; a row that is not finite is skipped
    eps: float


class LoggedSlots(NamedTuple):
    """``size`` entries of a log from ``start`` on, and around its end."""

    log: Tensor  # int64 slots; one beyond the ring stands for none
    start: int
    size: int

    def parts(self) -> list[Tensor]:
        stop = self.start + self.size
        parts = self.log[self.start : stop], self.log[: max(stop - len(self.log), 0)]
        return [part for part in parts if len(part)]


Times = Sequence[tuple[int, int]]  # up to three (start, stop), which do not pass the ring's rows


class TreeKernels(Protocol):
    def fill(self, head: Head, priorities: StepPriorities) -> None:
        """Gives the new steps their priority."""

    def update(
        self, head: Head, update: Update, priorities: StepPriorities, slots: LoggedSlots
    ) -> Tensor | None:
        """Stores an update, and logs its ``slots``. A step that occurs twice gets the greater one.

        It finds the ``greatest`` anew, among the steps that some window can hold. The others are
        never updated, so they would hand an outlier on for good.

        Returns flags of which one is set if a place lay outside the ring, or None on the CPU.
        """

    def update_tree(
        self, head: Head, weighting: Weighting, slots: LoggedSlots, times: Times
    ) -> None:
        """Renews each chance and sum that depends on these slots, or on any step of these times."""

    def pick(
        self, head: Head, weighting: Weighting, uniforms: Tensor, beta: float
    ) -> tuple[Tensor, Odds]:
        """The windows that ``[2, count]`` uniform float64 numbers choose, and their chances."""
