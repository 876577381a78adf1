"""What the kernels are told about a ring, its goals and its priorities."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# What the kernels that draw, read and write are told about a ring.
#
# A *cell* is row * lanes + lane over physical rows. A *step* is time * lanes + lane, with
# time 0 the oldest row that is held, so the next step of a lane is step + lanes.

# The bits of a step's *mark*. A store saves the first three, which its flags cannot give again.
CUT_AFTER = 1  # The link to the next step is cut.
CUT_BEFORE = 2  # The link from the step before is cut.
START = 4  # The step begins an episode. On padding: the next unmasked step does.
DONE = 8
TERMINATED = 16
RESUMES = 32  # It is linked from the step before, or only a lost life lies between them.
CUT_AS_ASKED = 64  # Its CUT_BEFORE comes of continues=False, and not of a comparison.
SAVED_MARKS = CUT_AFTER | CUT_BEFORE | START | CUT_AS_ASKED  # No flag can give these again.

# The bits of a slot's role in a slice. Padding has none.
LEARNING = 1
BURN_IN = 2
OPENS = 4  # It is the first step of its slice, or of a segment.
BEGINS = 8  # It opens, and begins an episode.

MOST_AGE = (1 << 31) - 1  # Ages stop growing here.


class Head(NamedTuple):
    """Which rows are held at one moment, and what a step needs to be usable."""

    oldest: int  # the physical row of time 0
    length: int  # rows held
    reach: int = 0  # linked steps before it, unless its episode starts sooner
    horizon: int = 0  # linked steps from it on, unless its episode terminates sooner
    parity: int = 0  # which half of a Pool's front holds the newest row's entries
    serial: int = 0  # the lasting number of the oldest row
    edits: Hashable = 0  # changes whenever a held step's flags may have been edited
    intact: bool = True  # Time 0 is the first row that the lanes ever had.
    identity: int = 0  # Serials count from here, so that no two stores have one in common.

    def first_serial(self, lanes: int) -> int:
        """The lasting number of step 0. Those of the other steps follow it."""
        return self.identity + self.serial * lanes


class Pool(NamedTuple):
    """The next entries of a ``store_once`` column that are not the following step's own.

    ``entries`` begins with two rows of ``lanes`` entries, which take turns to hold those of the
    newest row. The rest is a ring: entries are numbered as they come, and leave oldest first.
    """

    entry_ids: Tensor  # int64 [cells]: 1 + the number of the cell's entry, or 0 if it has none
    entries: Tensor
    lanes: int

    @property
    def capacity(self) -> int:
        return self.entries.shape[0] - 2 * self.lanes

    def place(self, numbers: Tensor) -> Tensor:
        """Where the entries of these numbers lie in ``entries``."""
        return numbers % self.capacity + 2 * self.lanes


class ObservationPair(NamedTuple):
    """An observation and its next one. A step *continues* another if it has that one's next.

    NaN equals NaN, and a next observation that is all NaN was not given, so it fits any.
    """

    own: Tensor  # [cells, numbers]
    following: Tensor | Pool
    # [cells, agents] flags. An agent that has ended may be reset, so its numbers do not count.
    ended: Sequence[Tensor] = ()


class Rule(NamedTuple):
    """The columns that decide whether one step leads to the next."""

    flags: dict[str, Tensor]  # [cells, agents], by their field in Keys, or "cut"
    # A new id after a step is no missing link if one of ``ends`` is set there, and the step after
    # it continues it in all ``twins``.
    ends: Sequence[Tensor] = ()
    observation_pairs: Sequence[ObservationPair] = ()


class Seam(NamedTuple):
    """Where a write meets the one before."""

    jumps: Tensor | None  # bool by lane: the write does not continue it, so any link is cut
    # Two int64 counts, which the write adds to: links that were cut so, and links that are missing
    # only because an id changes in mid-episode.
    tally: Tensor


class Ages(NamedTuple):
    """All that readers know of boundaries, by cell.

    A step's *age* is how many links lie behind it in its segment, or -1 on padding. So step t is
    linked all the way to t + k exactly if ``age[t + k] >= k``. An age may count rows that have
    left the ring, so a step sees ``min(age, time)`` steps behind it.
    """

    rows: int
    lanes: int
    age: Tensor  # int32
    marks: Tensor  # uint8
    # The same count over RESUMES, for history windows. It is ``age`` where they cannot differ.
    memory: Tensor
    # For slices that cross episodes; int64. From one row to the next it grows by 1 at an unmasked
    # step, and by more than any ring's length where a slice cannot pass.
    chain: Tensor | None = None


class Slicing(NamedTuple):
    """The windows to draw. The default is single steps.

    A *chain* is a maximal run of steps that a slice may pass along: a segment or, with ``cross``,
    several. A window is one integer, ``anchor * length + overhang``: its first real step, and how
    many of its slots it loses because it begins before the chain does.
    """

    length: int = 1
    burn_in: int = 0
    pad: bool = False
    cross: bool = False
    by_segment: bool = (
        False  # Draw one of the segments that hold a window, and then a window in it.
    )

    @property
    def neighbours_needed(self) -> int:
        """How many other usable steps a step's segment must have, for a window to hold it."""
        return 0 if self.pad or self.cross else self.length - 1


def integers(high: int, count: int, rng: torch.Generator | None, device: torch.device) -> Tensor:
    """Uniform integers on ``device``, from a generator on any."""
    if rng is None or rng.device == device:
        return torch.randint(high, (count,), generator=rng, device=device)
    drawn = torch.randint(high, (count,), generator=rng, device=rng.device)
    return drawn.to(device, non_blocking=device.type == "cuda")


# What the read kernels are told about a goal, and what they find out.
#
# A *state* is 2 * step for that step's own entry, and 2 * step + 1 for its next one. All back
# ends make the same random numbers, by SplitMix64 (Steele, Lea and Flood, 2014), from a read's
# seed.

KEPT = -1  # in place of a state: the step keeps the goal that is stored
WHOLE = 1 << 53  # Shares and uniform numbers count in parts of this.
SCALE_UNIT = 1 << 20
MOST_TRIES = 1 << 24  # If so many proposals are all padding, a random goal is the step's own state.
INCREMENT, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class GoalSpec(NamedTuple):
    """How one goal is chosen. Each share is the sum of itself and those before it."""

    keep: int = 0
    current: int = 0
    future: int = 0
    final: int = 0
    episode: int = 0  # The rest is the share of random goals.
    scale: int = 0  # -SCALE_UNIT / log(discount) for geometric futures, or 0 for uniform ones
    steps: int = 0  # If not 0, the goal lies so far ahead. Its share is ``final``.
    before: int = -1  # the position of an earlier goal that it may not pass
    has_next: int = 0  # Its source has next entries.
    needs_history: int = 0  # Its source is a window, which only usable steps have.


# What the kernels that draw by priority are told.
#
# A *tree index* is lane * rows + row, so that the steps of one slice lie together. A valid window's
# *chance* is its priority ** alpha, to which draws are proportional. A slot's is the sum over the
# windows that are anchored there.

FAN_OUT = 16
# A valid window always has some chance, and no sum overflows.
LEAST_PRIORITY, MOST_PRIORITY = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
LEAST_CHANCE, MOST_CHANCE = 1e-280, 1e280


class DrawProbabilities(NamedTuple):
    """The chances with which the rows of a batch were drawn."""

    chances: Tensor  # float64
    least: Tensor  # a few float64, of which the least is that of all chances
    beta: float

    def weights(self, batch: torch.Size) -> Tensor:
        """Each step's importance weight. The greatest is 1."""
        by_row = (self.chances / self.least.min()).pow_(-self.beta).float()
        return (
            by_row.unsqueeze(1).expand(-1, batch.numel() // len(by_row)).reshape(batch).contiguous()
        )


class SumTree:
    """Chances, then sums of ``FAN_OUT`` of them, and so on up to one group.

    A sum is always made anew from its group, so it depends on no history and cannot drift.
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


class LoggedIndices(NamedTuple):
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
        self, head: Head, update: Update, priorities: StepPriorities, tree_indices: LoggedIndices
    ) -> Tensor | None:
        """Stores an update, and logs its ``tree_indices``. A step that occurs twice gets the greater one.

        It finds the ``greatest`` anew, among the steps that some window can hold. The others are
        never updated, so they would hand an outlier on for good.

        Returns flags of which one is set if a place lay outside the ring, or None on the CPU.
        """

    def update_tree(
        self, head: Head, weighting: Weighting, tree_indices: LoggedIndices, times: Times
    ) -> None:
        """Renews each chance and sum that depends on these slots, or on any step of these times."""

    def pick(
        self, head: Head, weighting: Weighting, uniforms: Tensor, beta: float
    ) -> tuple[Tensor, DrawProbabilities]:
        """The windows that ``[2, count]`` uniform float64 numbers choose, and their chances."""
