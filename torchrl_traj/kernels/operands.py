"""The records that describe a ring buffer, its goals and its priorities to the kernels.

The storage is a *ring* of ``[rows, lanes]`` steps. A *lane* holds the steps of one environment, and
new rows overwrite the oldest. All back ends use these terms:

* A *cell* is a position in memory: ``row * lanes + lane``.
* A *step* is a position in time order: ``time * lanes + lane``, where time 0 is the oldest row that
  is held. So the next step of a lane is ``step + lanes``.
* A *serial* is a number that identifies a step for as long as it is stored.
* Consecutive steps of a lane are *linked* if no boundary lies between them (see
  ``plain/links.py``). A *segment* is a longest run of linked steps. A *cut* removes a link.
* A *lost life* is a done step that no reset follows, as in Atari. History looks back over it.
* An *entry* is one step's value in a column, and its *next entry* is its value under ``"next"``.
* A *candidate* is a slice that a sampler might draw, and ``Slicing`` says how it is encoded. Its
  *anchor* is its first learning step. A *slot* is a position in a slice.
* A *chance* is an unnormalized sampling probability. That of a valid candidate slice is
  ``priority ** alpha``.
* A *tree index* is a step's position in the priority tree: ``lane * rows + row``, so that the steps
  of one slice lie together. The tree holds there the sum of the chances of the candidate slices
  that are anchored at that step.
* A goal *state* is ``2 * step`` for that step's own entry, and ``2 * step + 1`` for its next entry.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Each step has one byte of *marks*, with these bits.
CUT_AFTER = 1  # The link to the next step is cut.
CUT_BEFORE = 2  # The link from the step before is cut.
START = 4  # The step begins an episode. On padding, it says that the next unmasked step does.
DONE = 8
TERMINATED = 16
RESUMES = 32  # The step is linked from the one before, or only a lost life lies between them.
# The step's CUT_BEFORE came from continues=False, not from comparing observations.
CUT_AS_ASKED = 64
# A store saves these bits, because they cannot be recomputed from the stored flags.
SAVED_MARKS = CUT_AFTER | CUT_BEFORE | START | CUT_AS_ASKED

# Each slot of a slice has a *role*, with these bits. Padding has none of them.
LEARNING = 1
BURN_IN = 2
OPENS = 4  # The step is the first of its slice, or of a segment.
BEGINS = 8  # The step has OPENS, and is also the first of an episode.

MOST_AGE = (1 << 31) - 1  # Ages stop growing here, so that they fit in int32.


class Head(NamedTuple):
    """Which rows the ring holds at one moment, and what a step needs to be usable.

    A step is *usable*, and so may be drawn, if it is not padding, and has the earlier steps that
    ``reach`` asks for and the later ones that ``horizon`` asks for.
    """

    oldest: int  # the physical row of time 0
    length: int  # the number of rows that are held
    reach: int = 0  # the steps of history that a step needs, unless its episode starts sooner
    # the linked steps that a step needs, counting itself, unless its episode terminates sooner
    horizon: int = 0
    parity: int = 0  # which of a Pool's first two rows holds the next entries of the newest row
    serial: int = 0  # the number of the oldest row, in a count that never wraps around
    edits: Hashable = 0  # changes whenever a held step's flags may have been edited
    intact: bool = True  # Whether time 0 is the first row that was ever written to these lanes.
    identity: int = 0  # Serials count from here, so that no two stores have one in common.

    def first_serial(self, lanes: int) -> int:
        """Returns the serial of step 0. Step i has that serial plus i."""
        return self.identity + self.serial * lanes


class Pool(NamedTuple):
    """The next entries of a ``store_once`` column that cannot be read from the following step.

    Usually a step's next entry equals the following step's own entry, and is not stored again. The
    pool holds the exceptions, such as the last observation of an episode.

    ``entries`` begins with two rows of ``lanes`` entries, which take turns to hold the next entries
    of the newest row. The rest is a ring buffer: its entries are numbered as they arrive, and the
    oldest leave first.
    """

    entry_ids: Tensor  # int64 [cells]: 1 + the number of the cell's pool entry, or 0 if it has none
    entries: Tensor
    lanes: int

    @property
    def capacity(self) -> int:
        return self.entries.shape[0] - 2 * self.lanes

    def place(self, numbers: Tensor) -> Tensor:
        """Returns the indices into ``entries`` of the pool entries with these numbers."""
        return numbers % self.capacity + 2 * self.lanes


class ObservationPair(NamedTuple):
    """The columns of an observation and of its next observation, for comparing two steps.

    A step *continues* an earlier one if its observation equals that step's next observation. NaN
    equals NaN. A next observation that is all NaN counts as not given, and matches anything.
    """

    own: Tensor  # the observations, flattened to [cells, numbers]
    following: Tensor | Pool  # the next observations
    # End flags, shaped [cells, agents]. An agent that has ended may have been reset, so its part of
    # the observation is not compared.
    ended: Sequence[Tensor] = ()


class Rule(NamedTuple):
    """The columns from which the boundary rule decides whether a step is linked to the next."""

    # [cells, agents] columns, by the name of their field in Keys, or "cut"
    flags: dict[str, Tensor]
    # A trajectory id may change when only one of several agents ends. So a new id does not break
    # the link if one of the flags in ``ends`` is set at the earlier step, and the later step
    # continues it in all ``observation_pairs``.
    ends: Sequence[Tensor] = ()
    observation_pairs: Sequence[ObservationPair] = ()


class Seam(NamedTuple):
    """What is known about the place where a write meets the write before it."""

    # One bool for each lane: True if the write's first observation differs from the last next
    # observation, so that the link is cut. None if nothing was compared.
    jumps: Tensor | None
    # Two int64 counters that the write adds to. The first counts the links cut because of
    # ``jumps``. The second counts the links that are missing only because a trajectory id changes
    # in mid-episode.
    tally: Tensor


class Ages(NamedTuple):
    """The arrays, indexed by cell, from which draws and reads find every episode boundary.

    A step's *age* is the number of links behind it in its segment, or -1 on padding. So step t is
    linked all the way to t + k exactly if ``age[t + k] >= k``. An age may count rows that have
    since been overwritten, so only ``min(age, time)`` of those steps can be read.
    """

    rows: int
    lanes: int
    age: Tensor  # int32
    marks: Tensor  # uint8, with the bits that are defined at the top of this file
    # Like ``age``, but it keeps counting over a lost life. History windows use it. Where the two
    # cannot differ, it is the same tensor as ``age``.
    memory: Tensor
    # An int64 running count, kept only for slices that cross episodes. From one row to the next it
    # grows by 1 at an unmasked step, and by more than any ring's length where a slice cannot pass.
    chain: Tensor | None = None


class Slicing(NamedTuple):
    """The kind of slices to draw. The default describes single steps.

    A *chain* is a longest run of steps that a slice may pass along. It is one segment or, with
    ``cross``, several.

    A candidate slice is encoded as one integer, ``anchor * length + overhang``. The anchor is its
    first learning step. With ``pad``, a slice may begin before its chain does. Its *overhang* is
    the number of slots that it loses in that way, so it has at most ``length - overhang`` learning
    steps.
    """

    length: int = 1  # the number of slots after the burn-in
    burn_in: int = 0  # the number of slots before the anchor
    pad: bool = False  # Whether a slice may have fewer than ``length`` steps, and be padded.
    cross: bool = False  # Whether a slice may pass the end of an episode.
    # Whether to draw first one of the segments that hold a valid slice, and then a slice in it.
    by_segment: bool = False

    @property
    def neighbours_needed(self) -> int:
        """How many other usable steps a step's segment needs, for a valid slice to contain it."""
        return 0 if self.pad or self.cross else self.length - 1


def integers(high: int, count: int, rng: torch.Generator | None, device: torch.device) -> Tensor:
    """Returns ``count`` uniform integers below ``high`` on ``device``, from an RNG anywhere."""
    if rng is None or rng.device == device:
        return torch.randint(high, (count,), generator=rng, device=device)
    drawn = torch.randint(high, (count,), generator=rng, device=rng.device)
    return drawn.to(device, non_blocking=device.type == "cuda")


# To choose goals, all back ends make the same random numbers from a read's seed, by SplitMix64
# (Steele, Lea and Flood, 2014). These are its constants.
INCREMENT, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB

KEPT = -1  # In place of a goal state, this says that the step keeps its stored goal.
WHOLE = 1 << 53  # Probabilities and uniform numbers are integers, in which this stands for 1.
SCALE_UNIT = 1 << 20  # ``GoalSpec.scale`` is an integer, in which this stands for 1.
# If this many proposals for a random goal are all padding, the step's own state is used.
MOST_TRIES = 1 << 24


class GoalSpec(NamedTuple):
    """How one ``Goal`` is chosen, in integers that a kernel can read.

    The first five fields are cumulative probabilities, out of ``WHOLE``: each is the share of that
    kind of goal plus the shares of the kinds above it.
    """

    keep: int = 0
    current: int = 0
    future: int = 0
    final: int = 0
    episode: int = 0  # What remains up to WHOLE is the share of random goals.
    scale: int = 0  # -SCALE_UNIT / log(discount) for geometric futures, or 0 for uniform ones
    steps: int = 0  # If not 0, a ``final`` goal lies at most this many steps ahead.
    before: int = -1  # the index of an earlier goal that this one may not pass, or -1
    has_next: int = 0  # 1 if the goal's source has next entries
    needs_history: int = 0  # 1 if the source is a history window, which only usable steps have


FAN_OUT = 16  # the number of children of each node of the priority tree
# Priorities and chances are clamped to these ranges, so that every valid slice can be drawn and no
# sum overflows.
LEAST_PRIORITY, MOST_PRIORITY = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
LEAST_CHANCE, MOST_CHANCE = 1e-280, 1e280


class DrawProbabilities(NamedTuple):
    """The chances with which the rows of a batch were drawn, for their importance weights."""

    chances: Tensor  # float64, one for each row
    least: Tensor  # some float64 numbers whose minimum is the minimum of ``chances``
    beta: float  # the exponent of the importance weights

    def weights(self, batch: torch.Size) -> Tensor:
        """Returns each step's importance weight, scaled so that the batch's greatest is 1."""
        by_row = (self.chances / self.least.min()).pow_(-self.beta).float()
        return (
            by_row.unsqueeze(1).expand(-1, batch.numel() // len(by_row)).reshape(batch).contiguous()
        )


class SumTree:
    """The tree for prioritized sampling. Its first level holds a chance for each tree index.

    Each further level holds the sums of groups of ``FAN_OUT`` numbers of the level below, and the
    last level is one group. A sum is always recomputed from its group, so it does not depend on the
    order of updates, and rounding errors cannot build up.
    """

    def __init__(self, tree_indices: int, device: torch.device) -> None:
        sizes = [-(-tree_indices // FAN_OUT) * FAN_OUT]
        while sizes[-1] > FAN_OUT:
            sizes.append(-(-sizes[-1] // FAN_OUT**2) * FAN_OUT)
        with torch.inference_mode(False):
            self.numbers = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
            self.levels = self.numbers.split(sizes)
            self.addresses = torch.tensor([x.data_ptr() for x in self.levels], device=device)

    def is_empty(self) -> bool:
        """Returns whether all chances are 0.

        Do not use it with the GPU kernels, which do not store the highest sums.
        """
        return not any(self.levels[-1].tolist())


class StepPriorities(NamedTuple):
    """Each step's priority. ``fill`` and ``update_tree`` give new steps the ``greatest``."""

    # float32, by tree index. One extra element at the end absorbs the updates that are skipped.
    values: Tensor
    greatest: Tensor  # one float32, the greatest priority; if it is 0, new steps get 1
    unfilled: int  # Steps from this time on are new, and have no priority yet.


class Weighting(NamedTuple):
    """How the priorities of steps give the chances of candidate slices.

    A slice's priority is ``eta * max + (1 - eta) * mean`` over its learning steps, and its chance
    is that priority to the power ``alpha``.
    """

    alpha: float
    eta: float
    priorities: StepPriorities
    tree: SumTree


class Update(NamedTuple):
    """New priorities for some steps. Each is ``eps + max(abs(row))`` for its row of ``errors``."""

    # The steps' serials, or their (row, lane) as [count, 2]. A step that is not held is skipped.
    steps: Tensor
    wanted: Tensor | None  # one bool for each step; those with False are skipped
    errors: Tensor  # float32; a row that is not finite is skipped
    eps: float


class LoggedIndices(NamedTuple):
    """A part of the circular log of the tree indices whose priorities have changed.

    It has ``size`` elements from ``start`` on, and may wrap around the end of the log.
    """

    log: Tensor  # int64 tree indices; ``rows * lanes`` stands for an update that was skipped
    start: int
    size: int

    def parts(self) -> list[Tensor]:
        """Returns the elements as up to two non-empty views of the log."""
        stop = self.start + self.size
        parts = self.log[self.start : stop], self.log[: max(stop - len(self.log), 0)]
        return [part for part in parts if len(part)]


# Up to three ranges of times, as (start, stop). None goes beyond the ring's number of rows.
Times = Sequence[tuple[int, int]]


class TreeKernels(Protocol):
    """The operations on priorities and their tree that each back end provides."""

    def fill(self, head: Head, priorities: StepPriorities) -> None:
        """Gives the new steps the greatest priority."""

    def update(
        self, head: Head, update: Update, priorities: StepPriorities, tree_indices: LoggedIndices
    ) -> Tensor | None:
        """Stores new priorities, and logs in ``tree_indices`` which steps got them.

        A step that occurs twice gets the greater priority. ``priorities.greatest`` is then
        recomputed over the steps that some valid slice can contain. The other steps are never drawn
        or updated, so an outlier among them would be handed to new steps forever.

        Returns:
            Flags of which at least one is set if a (row, lane) lay outside the ring. The Numba back
                end returns None, as may the others for serials.
        """

    def update_tree(
        self, head: Head, weighting: Weighting, tree_indices: LoggedIndices, times: Times
    ) -> None:
        """Recomputes each chance and sum that depends on the logged steps, or on these times."""

    def pick(
        self, head: Head, weighting: Weighting, uniforms: Tensor, beta: float
    ) -> tuple[Tensor, DrawProbabilities]:
        """Draws candidate slices in proportion to their chances, and returns both.

        ``uniforms`` is float64 ``[2, count]``. Its first row chooses the anchors, and its second
        row the overhangs.
        """
