"""Compares observations at *seams*, where a write meets the one before it.

If a lane's first observation is not the last next observation of the write before, the link between
the two steps is *cut*. This file chooses what is compared, and raises an error if the writes of a
training loop almost never agree. The kernels in ``kernels/*/ages.py`` make the cuts.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import AsyncHostCopy, is_asynchronous, on_backend
from torchrl_traj.kernels.jobs import Comparer
from torchrl_traj.kernels.operands import CUT_AS_ASKED
from torchrl_traj.keys import Path, show
from torchrl_traj.observations import (
    OBSERVATION_ADVICE,
    compared,
    next_at_root,
    observations_by_name,
)
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.store.arrays import Arrays
from torchrl_traj.tensors import differs

# Cuts raise no error before so many steps, which may well be separate rollouts of one step each.
_FEWEST_STEPS = 100
_FEWEST_STRAYS = 3
_CUTS_EXAMINED = 64  # To name the cause of the cuts, an error examines so many of the newest.

OWN_ADVICE = (
    "If each write does continue the one before, as when a loop normalizes observations again at "
    "each write, pass continues=True to add or extend. If not, pass continues=False. For a flat "
    "dataset whose steps are in order, add an 'episode_index', or pass a list of episodes."
)
STOCK_ADVICE = (
    "If each write does continue the one before, as when a loop normalizes observations again at "
    "each write, build the sampler with keys=Keys(observation=()), which compares nothing."
)
_STRAY_ADVICE = (
    "The trajectory id changes at those steps, so several environments seem to share a lane. For "
    "flattened batches, build the buffer with num_envs=<their number>. With an "
    "AsyncBatchedCollector, pass yield_completed_trajectories=True, and use add_episodes."
)


class Seams:
    """Compares observations at the seams of one table, and counts the links that are missing.

    ``tally`` holds two counts, which the kernels add to: the links that a comparison has cut, and
    the *strays*, which are links that are missing only because a trajectory id changes. Nothing is
    subtracted when steps are overwritten, so each count is an upper bound. ``check`` counts
    exactly, but only once a bound exceeds half of the held steps. The tally is on the device, so we
    copy it back from a GPU only when it might have come that far.

    Args:
        scores: the columns that ``refresh`` made, which are not observations.
        advice: what the error tells users of this kind of buffer to do if their writes never
            agree.
    """

    def __init__(self, table: Table, scores: Collection[Path], arrays: Arrays, advice: str) -> None:
        self._table, self._advice = table, advice
        templates = {path: table.template(path) for path in table.stored if path not in scores}
        at_root = next_at_root(templates, table.keys)
        self._compared: dict[Path, list[Path]]
        self._compared = {path: [] for path in at_root} or compared(templates, table.keys, 2)
        self._next = {path: at_root.get(path, ("next", *path)) for path in self._compared}
        # A recurrent state also has a next entry, but ``refresh`` may have replaced the stored one.
        certain = observations_by_name(self._compared, table.keys)
        self.replaceable = [path for path in self._compared if path not in certain]
        self.tally = arrays.bare("ring.tally", [2], torch.int64, table.device)
        self._comparers: dict[tuple[Path, ...], Comparer | None] = {}
        self.is_on_gpu = is_asynchronous(table.device)
        self._known_tally = [0, 0] if self.is_on_gpu else self.tally.numpy().data
        # After so many written steps, the tally is next copied back, and the links next counted.
        self._next_look = self._next_count = 0
        # While the tally is being copied back: the steps written and held then, and the copy.
        self._asked: tuple[int, int, AsyncHostCopy] | None = None

    def comparer(self, replaced: tuple[Path, ...] = ()) -> Comparer | None:
        """Returns a kernel that compares all observations but the ``replaced`` ones.

        It returns None if there is nothing to compare.
        """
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
        """Takes the step counts after a write, and starts to copy a GPU's tally back if due."""
        if self.is_on_gpu and written >= self._next_look:
            self._take_answer()
            if self._asked is None:
                self._asked = written, held, AsyncHostCopy(self.tally)
                self._take_answer()

    def note_cuts(self, count: int, written: int, held: int) -> None:
        """Adds to the tally ``count`` links that were cut inside a dataset."""
        self.tally[0] += count
        self.restart(self.tally, written, held)

    def restart(self, tally: Tensor | None, written: int, held: int) -> None:
        """Sets the tally, as after a load. None sets it to zero, as after a clear."""
        self.tally.zero_() if tally is None else self.tally.copy_(tally)
        self._asked, self._next_look, self._next_count = None, 0, 0
        self.note_written(written, held)

    def _take_answer(self) -> None:
        """Reads the tally if its copy has reached the host, and schedules the next copy."""
        if self._asked is None:
            return
        written, held, answer = self._asked
        if not answer.ready():
            return
        self._asked, self._known_tally = None, answer.get().tolist()
        # Even if every new step loses its link, the tally cannot exceed half of the held steps
        # within ``safe_steps`` more.
        margin = held - 2 * max(self._known_tally)
        safe_steps = margin if held == written else margin // 2
        self._next_look = written + max(safe_steps, held // 8)
        if written < _FEWEST_STEPS:
            self._next_look = min(self._next_look, _FEWEST_STEPS)

    def may_be_mostly_unlinked(self, held: int) -> bool:
        """Returns True if the known tally exceeds half of the ``held`` steps. See ``check``."""
        if self.is_on_gpu:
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
        # Counting reads every step. Wait before the next count, or a tally that stays near one half
        # would cause one after every write.
        self._next_count = written + ring.size // 16 if written >= _FEWEST_STEPS else 0

    def cause_of_cuts(self, ring: Ring) -> str:
        """Returns sentences that name the entries which differ at the newest cuts, and give advice.

        It returns "" if no comparison has cut a link.
        """
        steps = _unasked_cuts(ring).view(-1).nonzero().view(-1)[-_CUTS_EXAMINED:]
        before, after = ring.cells(steps), ring.cells(steps + ring.lanes)
        differing = [
            path
            for path, pair in zip(
                self._compared, self._table.observation_pairs(self._compared, self._next)
            )
            if plain.jumps(pair, before, after).any()
        ]
        if not differing:
            return self._advice if len(steps) else ""
        names = " and ".join(map(show, differing))
        cause = f"A write's first {names} was not the next one of the step before, so the link "
        cause += "between the two steps was cut."
        if all(_are_equal(ring, steps, path, self._next[path]) for path in differing):
            return (
                f"{cause} Each of those steps has the same {names} before and after it, as when a "
                "simulator overwrites the tensor that it returned. Clone it before you call step."
            )
        if self._table.keys.observation is None:
            return f"{cause} {OBSERVATION_ADVICE} {self._advice}"
        return f"{cause} {self._advice}"


def _unasked_cuts(ring: Ring) -> Tensor:
    """Returns ``[length - 1, lanes]`` flags of the cut links that the user did not ask for."""
    links, marks = ring.links(), ring.by_time(ring.ages().marks)
    was_asked = (marks[1:] & CUT_AS_ASKED).bool()
    return (links.cut & links.mask & ~links.terminated)[:-1] & ~was_asked


def _are_equal(ring: Ring, steps: Tensor, path: Path, other: Path) -> bool:
    found = ring.read(steps, [path, other])
    return not differs(found[path], found[other].to(found[path].dtype)).any()


def check_strays(strays: int, steps: int) -> None:
    """Raises if most of the ``steps`` have lost their link to a change of trajectory id."""
    if 2 * strays > steps and strays >= _FEWEST_STRAYS:
        raise _mostly_unlinked(strays, steps, _STRAY_ADVICE)


def _mostly_unlinked(count: int, steps: int, cause: str) -> RuntimeError:
    return RuntimeError(
        f"{count} of {steps} steps are not linked to the next, though no episode ends there, so "
        f"returns, windows, slices and goals would stop short. {cause}"
    )
