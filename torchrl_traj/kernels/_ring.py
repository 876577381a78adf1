"""What the kernels that draw, read and write are told about a ring.

A *cell* is ``row * lanes + lane`` over physical rows. A *step* is ``time * lanes + lane``, with
time 0 the oldest row that is held, so the next step of a lane is ``step + lanes``.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The bits of a step's *mark*. A store saves the first three, which its flags cannot give again.
CUT_AFTER = 1  # The link to the next step is cut.
CUT_BEFORE = 2  # The link from the step before is cut.
START = 4  # The step begins an episode. On padding: the next unmasked step does.
DONE = 8
TERMINATED = 16
RESUMES = 32  # It is linked from the step before, or only a lost life lies between them.
SAVED_MARKS = CUT_AFTER | CUT_BEFORE | START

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

    slots: Tensor  # int64 [cells]: 1 + the number of the cell's entry, or 0 if it has none
    entries: Tensor
    lanes: int

    @property
    def capacity(self) -> int:
        return self.entries.shape[0] - 2 * self.lanes

    def place(self, numbers: Tensor) -> Tensor:
        """Where the entries of these numbers lie in ``entries``."""
        return numbers % self.capacity + 2 * self.lanes


class Twin(NamedTuple):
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
    twins: Sequence[Twin] = ()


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
