"""What the kernels that draw by priority are told.

A *slot* is ``lane * rows + row``, so that the steps of one slice lie together. A valid window's
*chance* is its priority ** alpha, to which draws are proportional. A slot's is the sum over the
windows that are anchored there.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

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
            groups = [level.view(-1, FAN_OUT) for level in self.levels]
            self._pairs = [(x, sums[: len(x)]) for x, sums in zip(groups, self.levels[1:])]

    def is_empty(self) -> bool:
        """Whether there is no chance at all. On a card, this waits."""
        return not any(self.levels[-1].tolist())

    def sum_all(self) -> None:
        for groups, sums in self._pairs:
            torch.sum(groups, 1, out=sums)


class Weighting(NamedTuple):
    """A window's priority is ``eta * max + (1 - eta) * mean`` over its learning steps."""

    alpha: float
    eta: float
    priorities: Tensor  # float32, by slot
    tree: SumTree


class Update(NamedTuple):
    """New priorities: ``eps`` plus the greatest magnitude in each row of ``errors``."""

    serials: Tensor  # ``head.first_serial(lanes) + step``; those that are not held are skipped
    wanted: Tensor | None  # bool
    errors: Tensor  # float32; a row that is not finite is skipped
    eps: float


def weights(chances: Tensor, beta: float) -> Tensor:
    """The importance weights of a batch's windows, of which the greatest is 1."""
    return chances.div_(chances.min()).pow_(-beta).float()


class TreeKernels(Protocol):
    def update(self, head: Head, update: Update, priorities: Tensor, greatest: Tensor) -> Tensor:
        """Stores an update, and gives its slots. One that occurs twice gets the greater priority.

        ``priorities`` has one slot beyond the ring, which takes what is skipped. The
        ``greatest`` so far is raised, if need be.
        """

    def update_tree(self, head: Head, weighting: Weighting, slots: Tensor, span: int) -> None:
        """Brings up to date each chance and sum that depends on the ``span`` rows from a slot on.

        Those rows do not pass the end of time, ``rows``. Slots beyond the ring are ignored.
        """

    def pick(
        self, head: Head, weighting: Weighting, uniforms: Tensor, beta: float
    ) -> tuple[Tensor, Tensor]:
        """The windows that ``[2, count]`` uniform float64 numbers choose, and their ``weights``."""
