"""Walking and gathering on CUDA: one launch for each."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchrl_traj.kernels._jobs import NOTE_WORDS, TAKE_RECORD, Reading, Results
from torchrl_traj.kernels._ring import Head
from torchrl_traj.kernels.gpu._launch import launcher, table
from torchrl_traj.kernels.gpu._read_kernels import ADDRESSES, gather, note
from torchrl_traj.kernels.gpu._trust import trusted

_STEPS_A_BLOCK, _WORDS_A_BLOCK = 128, 512


class Reader:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._results = reading, Results(reading)
        device, reward, records = reading.rule.device, reading.reward, reading.table()
        self._tables = table(reading.rule.table(), device), table(sum(records, []), device)
        self._note = launcher(note, device, _STEPS_A_BLOCK)
        self._gather = launcher(gather, device, _WORDS_A_BLOCK)
        self._fixed = (reading.sight, int(reading.checks), 0, 0, 0)
        if reward is not None:
            wide = int(reward.dtype is torch.float64)
            self._fixed = (*self._fixed[:2], reward.data_ptr(), math.prod(reward.shape[1:]), wide)
        words = [record[1] * record[3] // record[11] for record in records]
        # For each launch: its first result, how many, and the most words a step among them.
        self._groups = [
            (first, len(part), max(*part, 1))
            for first in range(0, len(words), ADDRESSES)
            if (part := words[first : first + ADDRESSES])
        ]

    def __call__(
        self, head: Head, steps: Tensor, roles: Tensor | None, n: int, gamma: float, pin: bool
    ) -> list[Tensor]:
        count, results = steps.numel(), self._results(steps.shape, False)
        if not count:
            return results
        targets = [result.data_ptr() for result in results]
        notes = steps.new_empty(count * NOTE_WORDS)
        rule, records = self._tables[0].data_ptr(), self._tables[1].data_ptr()
        self._note(
            (-(-count // _STEPS_A_BLOCK), 1), (), gamma, rule, *head[:4], n, head.serial,
            steps.data_ptr(), 0 if roles is None else roles.data_ptr(), count, notes.data_ptr(),
            targets[-1], *self._fixed,
        )  # fmt: skip
        targets += [0] * ADDRESSES
        for first, size, words in self._groups:
            self._gather(
                (-(-count * words // _WORDS_A_BLOCK), size), (), rule, *head[:2], head.parity,
                notes.data_ptr(), count, records + 8 * TAKE_RECORD * first,
                *targets[first : first + ADDRESSES],
            )  # fmt: skip
        return results


def reader(reading: Reading) -> Reader:
    return trusted(Reader, "read", reading.rule.device)(reading)
