"""Seams, where a write meets the one before: what is compared there, and what that has cut.

The cut itself is made with the ages, in each back end's ``kernels/*/ages.py``.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from torchrl_traj.kernels.backends import Later, on_backend, runs_ahead
from torchrl_traj.kernels.jobs import Comparer
from torchrl_traj.keys import Path, compared, is_named_observation
from torchrl_traj.ring.table import Table
from torchrl_traj.store.arrays import Arrays

_FEWEST_STEPS = 100  # Fewer may well be separate rollouts of one step.
_FEWEST_STRAYS = 3

CUT_CURE = (
    "A write's first observation was not the last next observation of the write before, so the "
    "link between them was cut. If the writes do go on from each other, as when a loop normalizes "
    "observations anew, pass continues=True to add or extend. If not, pass continues=False. For a "
    "flat dataset whose steps are in order, add an 'episode_index', or pass a list of episodes."
)
STRAY_CURE = (
    "Several environments seem to share a lane. For flattened batches, build the buffer with "
    "num_envs= their number. From an AsyncBatchedCollector, take "
    "yield_completed_trajectories=True, and use add_episodes."
)


class Seams:
    """Only the device knows the ``tally``. A GPU is asked when that could change the verdict."""

    def __init__(self, table: Table, scores: Collection[Path], arrays: Arrays) -> None:
        self._table = table
        likes = {path: table.like(path) for path in table.stored if path not in scores}
        self._compared = compared(likes, table.keys, 2)
        # A recurrent state also has a next entry, but ``refresh`` may have replaced the stored one.
        self.replaceable = [path for path in self._compared if not is_named_observation(path)]
        self.tally = arrays.bare("ring.tally", [2], torch.int64, table.device)
        self._comparers: dict[tuple[Path, ...], Comparer | None] = {}
        self.is_remote = runs_ahead(table.device)
        self._counts = [0, 0] if self.is_remote else self.tally.numpy().data
        self._counted_among = self._next_look = 0  # steps written
        self._asked: tuple[int, Later] | None = None

    def comparer(self, replaced: tuple[Path, ...] = ()) -> Comparer | None:
        """None if there is nothing to compare."""
        if replaced not in self._comparers:
            table, seen = self._table, self._compared
            twins = table.twins({path: seen[path] for path in seen if path not in replaced})
            ages = table.age_keeper.ages
            make = lambda backend: backend.comparer(twins, ages)  # noqa: E731
            self._comparers[replaced] = on_backend(table.device, "ages", make) if twins else None
        return self._comparers[replaced]

    def note_written(self, steps: int) -> None:
        if self.is_remote and steps >= self._next_look:
            self._take_answer()
            if self._asked is None:
                self._asked = steps, Later(self.tally)
                self._take_answer()

    def note_cuts(self, count: int, steps: int) -> None:
        """Counts links that were cut inside a dataset, among all ``steps`` written."""
        self.tally[0] += count
        self.restart(self.tally, steps)

    def _take_answer(self) -> None:
        if self._asked is not None and self._asked[1].ready():
            (steps, answer), self._asked = self._asked, None
            self._counts, self._counted_among = answer.get().tolist(), steps
            # Even if every step from now on loses its link, most will not have before this.
            self._next_look = max(2 * (steps - max(self._counts)), steps * 9 // 8)
            if steps < _FEWEST_STEPS:
                self._next_look = min(self._next_look, _FEWEST_STEPS)

    def check(self, steps: int) -> None:
        """Raises if most of the ``steps`` written have lost their link, with no episode's end."""
        if self.is_remote:
            self._take_answer()
            steps = self._counted_among
        cuts, strays = self._counts
        if 2 * cuts > steps >= _FEWEST_STEPS:
            raise _mostly_unlinked(cuts, steps, CUT_CURE)
        check_strays(strays, steps)

    def restart(self, tally: Tensor | None, steps: int) -> None:
        """After a load, or with no ``tally`` a clear."""
        self.tally.zero_() if tally is None else self.tally.copy_(tally)
        self._asked, self._next_look = None, 0
        self.note_written(steps)


def check_strays(strays: int, steps: int) -> None:
    if 2 * strays > steps and strays >= _FEWEST_STRAYS:
        raise _mostly_unlinked(strays, steps, STRAY_CURE)


def _mostly_unlinked(count: int, steps: int, cure: str) -> RuntimeError:
    return RuntimeError(
        f"{count} of {steps} steps are not linked to the next, though no episode ends there, so "
        f"returns, windows, slices and goals would stop short. {cure}"
    )
