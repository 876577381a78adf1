"""Seams, where a write meets the one before: what is compared there, and the guard against a loop
whose writes never agree.

The cut itself is made with the ages, in each back end's ``kernels/*/ages.py``.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import AsyncHostCopy, on_backend, runs_ahead
from torchrl_traj.kernels.jobs import Comparer
from torchrl_traj.kernels.operands import CUT_AS_ASKED
from torchrl_traj.keys import Path, show
from torchrl_traj.observations import NAME_THEM, compared, next_at_root, observations_by_name
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.store.arrays import Arrays
from torchrl_traj.tensors import differs

_FEWEST_STEPS = 100  # Fewer may well be separate rollouts of one step.
_FEWEST_STRAYS = 3
_CUTS_EXAMINED = 64  # An error looks at so many of the newest cuts, to name their cause.

OWN_ADVICE = (
    "If the writes do go on from each other, as when a loop normalizes observations anew, pass "
    "continues=True to add or extend. If not, pass continues=False. For a flat dataset whose steps "
    "are in order, add an 'episode_index', or pass a list of episodes."
)
STOCK_ADVICE = (
    "If the writes do go on from each other, as when a loop normalizes observations anew, build "
    "the sampler with keys=Keys(observation=()), which compares nothing."
)
_STRAY_ADVICE = (
    "Several environments seem to share a lane. For flattened batches, build the buffer with "
    "num_envs= their number. From an AsyncBatchedCollector, take "
    "yield_completed_trajectories=True, and use add_episodes."
)


class Seams:
    """Compares observations at the seams of one table, and counts the links that go missing.

    The kernels add to ``tally`` both the links that a comparison cuts, and the *strays*: links that
    are missing only because a trajectory id changes. Nothing is subtracted when steps leave, so the
    tally is an upper bound for the steps held. Those are counted only once it passes half of them.
    The tally is on the device, so a GPU is asked for it only when it might have come that far.

    Args:
        scores: the columns that ``refresh`` made, which are no observations.
        cure: what users of this kind of buffer can do if their writes never agree.
    """

    def __init__(self, table: Table, scores: Collection[Path], arrays: Arrays, advice: str) -> None:
        self._table, self._advice = table, advice
        templates = {path: table.like(path) for path in table.stored if path not in scores}
        at_root = next_at_root(templates, table.keys)
        self._compared: dict[Path, list[Path]]
        self._compared = {path: [] for path in at_root} or compared(templates, table.keys, 2)
        self._next = {path: at_root.get(path, ("next", *path)) for path in self._compared}
        # A recurrent state also has a next entry, but ``refresh`` may have replaced the stored one.
        certain = observations_by_name(self._compared, table.keys)
        self.replaceable = [path for path in self._compared if path not in certain]
        self.tally = arrays.bare("ring.tally", [2], torch.int64, table.device)
        self._comparers: dict[tuple[Path, ...], Comparer | None] = {}
        self.is_remote = runs_ahead(table.device)
        self._known_tally = [0, 0] if self.is_remote else self.tally.numpy().data
        self._next_look = self._next_count = 0  # in steps written
        self._asked: tuple[int, int, AsyncHostCopy] | None = (
            None  # steps written and held, and the tally
        )

    def comparer(self, replaced: tuple[Path, ...] = ()) -> Comparer | None:
        """None if there is nothing to compare."""
        if replaced not in self._comparers:
            table, seen = self._table, self._compared
            observation_pairs = table.observation_pairs(
                {path: seen[path] for path in seen if path not in replaced}, self._next
            )
            ages = table.age_source.ages
            make = lambda backend: backend.comparer(observation_pairs, ages)  # noqa: E731
            self._comparers[replaced] = (
                on_backend(table.device, "ages", make) if observation_pairs else None
            )
        return self._comparers[replaced]

    def note_written(self, written: int, held: int) -> None:
        """Takes the numbers of steps after a write."""
        if self.is_remote and written >= self._next_look:
            self._take_answer()
            if self._asked is None:
                self._asked = written, held, AsyncHostCopy(self.tally)
                self._take_answer()

    def note_cuts(self, count: int, written: int, held: int) -> None:
        """Counts links that were cut inside a dataset."""
        self.tally[0] += count
        self.restart(self.tally, written, held)

    def restart(self, tally: Tensor | None, written: int, held: int) -> None:
        """After a load, or with no ``tally`` a clear."""
        self.tally.zero_() if tally is None else self.tally.copy_(tally)
        self._asked, self._next_look, self._next_count = None, 0, 0
        self.note_written(written, held)

    def _take_answer(self) -> None:
        if self._asked is None:
            return
        written, held, answer = self._asked
        if not answer.ready():
            return
        self._asked, self._known_tally = None, answer.get().tolist()
        # Even if every step from now on loses its link, most will not have before so many more.
        margin = held - 2 * max(self._known_tally)
        safe_steps = margin if held == written else margin // 2
        self._next_look = written + max(safe_steps, held // 8)
        if written < _FEWEST_STEPS:
            self._next_look = min(self._next_look, _FEWEST_STEPS)

    def may_be_mostly_unlinked(self, held: int) -> bool:
        """A quick test, without which ``check`` would find nothing."""
        if self.is_remote:
            self._take_answer()
        cuts, strays = self._known_tally
        return 2 * cuts > held or 2 * strays > held

    def check(self, ring: Ring, written: int) -> None:
        """Raises if most of the steps held have lost their link, though no episode ends there."""
        if written < self._next_count:
            return
        links, (most_cuts, most_strays) = ring.links(), self.tally.tolist()
        cuts = min(int(_unasked_cuts(ring).sum()), most_cuts)
        expected = (links.mask & ~links.done & ~links.cut)[:-1] & (links.mask & ~links.start)[1:]
        strays = min(int((expected & ~links.link[:-1]).sum()), most_strays)
        if 2 * cuts > ring.size and written >= _FEWEST_STEPS:
            raise _mostly_unlinked(cuts, ring.size, self.cause_of_cuts(ring))
        check_strays(strays, ring.size)
        self.restart(torch.tensor([cuts, strays], device="cpu"), written, ring.size)
        # A count reads every step, so one that stays near a half is not made at every write.
        self._next_count = written + ring.size // 16 if written >= _FEWEST_STEPS else 0

    def cause_of_cuts(self, ring: Ring) -> str:
        """Names the entries that differ at the newest cuts, and the cure; "" if there are none."""
        steps = _unasked_cuts(ring).view(-1).nonzero().view(-1)[-_CUTS_EXAMINED:]
        before, after = ring.cells(steps), ring.cells(steps + ring.lanes)
        differing = [
            path
            for path, twin in zip(
                self._compared, self._table.observation_pairs(self._compared, self._next)
            )
            if plain.jumps(twin, before, after).any()
        ]
        if not differing:
            return self._advice if len(steps) else ""
        names = " and ".join(map(show, differing))
        cause = f"A write's first {names} was not the next one of the step before, so that link "
        cause += "was cut."
        if all(_are_equal(ring, steps, path, self._next[path]) for path in differing):
            return (
                f"{cause} Each of those steps has the same {names} before and after it, as when a "
                "simulator overwrites the tensor that it gave. Clone it before you step."
            )
        if self._table.keys.observation is None:
            return f"{cause} {NAME_THEM} {self._advice}"
        return f"{cause} {self._advice}"


def _unasked_cuts(ring: Ring) -> Tensor:
    """Which of the ``[length - 1, lanes]`` steps before the newest a comparison may have cut."""
    links, marks = ring.links(), ring.by_time(ring.ages().marks)
    was_asked = (marks[1:] & CUT_AS_ASKED).bool()
    return (links.cut & links.mask & ~links.terminated)[:-1] & ~was_asked


def _are_equal(ring: Ring, steps: Tensor, path: Path, other: Path) -> bool:
    found = ring.read(steps, [path, other])
    return not differs(found[path], found[other].to(found[path].dtype)).any()


def check_strays(strays: int, steps: int) -> None:
    if 2 * strays > steps and strays >= _FEWEST_STRAYS:
        raise _mostly_unlinked(strays, steps, _STRAY_ADVICE)


def _mostly_unlinked(count: int, steps: int, cause: str) -> RuntimeError:
    return RuntimeError(
        f"{count} of {steps} steps are not linked to the next, though no episode ends there, so "
        f"returns, windows, slices and goals would stop short. {cause}"
    )
