"""Drawing windows and laying slices out on CUDA, without waiting for the card."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.kernels._later import Later
from torchrl_traj.kernels._ring import Head, Rule, Slicing, integers
from torchrl_traj.kernels.gpu import _draw_kernels
from torchrl_traj.kernels.gpu._launch import launcher, table
from torchrl_traj.kernels.gpu._trust import trusted

_LARGEST = (1 << 63) - 1
_ROUNDS = 256  # A draw that needs more rounds of proposals is better served by a scan.
_RENEW_EVERY = 64  # draws


class Drawer:
    """Only the card knows whether a draw has found anything, and asking it means a wait.

    So the host remembers a *witness*: the row of a window that was valid. While that row is held
    and no flag is edited, every draw must succeed, and is left to do so. Newer witnesses are taken
    from later draws, whenever those have finished.
    """

    def __init__(self, rule: Rule) -> None:
        self._rule, self._table = rule, table(rule.table(), rule.device)
        self._steps = launcher(_draw_kernels.draw, rule.device, 32, 4)
        self._slices = launcher(_draw_kernels.draw, rule.device, 1, 128)
        self._lay_out = launcher(_draw_kernels.lay_out, rule.device, 32, warps=1)
        self._witness: tuple[object, int] = None, 0  # what it holds for, and its row's serial
        self._renewal: tuple[object, int, Later] | None = None
        self._draws = 0

    def draw(
        self, head: Head, slicing: Slicing, count: int, rng: torch.Generator | None
    ) -> Tensor | None:
        rule, (length, _, pad, cross) = self._rule, slicing
        subject = head.edits, head.reach, head.horizon, slicing
        if self._renewal is not None and self._renewal[2].ready():
            self._take_witness()
        certain = self._witness[0] == subject and self._witness[1] - head.reach >= head.serial
        # With one valid window among all, a draw fails these rounds with a chance of e^-64.
        rounds = _ROUNDS + 16 * head.length * rule.lanes * length * certain
        on_card = rng is None or rng.device.type == rule.device.type
        seed = integers(_LARGEST, 1, rng, rule.device if on_card else torch.device("cpu"))
        found = torch.empty(2, count, dtype=torch.int64, device=rule.device)
        launch, blocks = (self._steps, -(-count // 32)) if length == 1 else (self._slices, count)
        launch(
            (blocks, 1), (), self._table.data_ptr(), *head[:4], length, int(pad), int(cross),
            *((0, seed.data_ptr()) if on_card else (int(seed), 0)), found.data_ptr(), count, rounds,
        )  # fmt: skip
        self._draws += 1
        aging = self._witness[1] < head.serial + head.length // 2
        if not certain or (self._renewal is None and (aging or not self._draws % _RENEW_EVERY)):
            self._renewal = subject, (head.serial * rule.lanes) * length, Later(found)
        return found[0] if certain or self._take_witness() else None

    def _take_witness(self) -> bool:
        assert self._renewal is not None
        (subject, origin, later), self._renewal = self._renewal, None
        window, rounds = later.get().numpy().max(1).tolist()
        serial = (origin + window) // (subject[3].length * self._rule.lanes)  # type: ignore[index]
        self._witness = subject if rounds <= _ROUNDS else None, serial
        return rounds <= _ROUNDS

    def lay_out(self, head: Head, slicing: Slicing, windows: Tensor) -> tuple[Tensor, Tensor]:
        length, burn_in, _, cross = slicing
        count = windows.numel()
        steps = windows.new_empty(count, burn_in + length)
        roles = torch.empty_like(steps, dtype=torch.uint8)
        self._lay_out(
            (-(-count // 32), 1), (), self._table.data_ptr(), *head[:3], int(head.intact),
            length, burn_in, int(cross), windows.data_ptr(), count,
            steps.data_ptr(), roles.data_ptr(),
        )  # fmt: skip
        return steps, roles


def drawer(rule: Rule) -> Drawer:
    return trusted(Drawer, "draw", rule.device)(rule)
