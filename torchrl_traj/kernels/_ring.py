"""What the kernels that walk, gather and write are told about a ring.

A *cell* is ``row * lanes + lane`` over physical rows. A *step* is ``time * lanes + lane``, with
time 0 the oldest row that is held, so the next step of a lane is ``step + lanes``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The bits of a step's state. A store keeps the first three itself, in one *mark* a cell.
CUT = 1  # The link to the next step is cut.
SEVERED = 2  # The link from the step before is cut.
START = 4  # If it is unmasked, the step begins an episode.
DONE, TERMINATED, NOT_TERMINAL, MASKED, INIT = 8, 16, 32, 64, 128

# The bits of a slot's role in a slice. Padding has none.
LEARNING, BURN_IN, OPENS, BEGINS = 1, 2, 4, 8  # It opens a slice or a segment; begins an episode.

# Compiled kernels get a Rule as a table of integers: a header, a record for each flag, and then
# one for each of its ``ends`` and ``twins``.
RULE_HEADER, FLAG_RECORD, PAIR_RECORD = 11, 6, 3


class Head(NamedTuple):
    """Which rows are held at one moment, and what a step needs to be usable."""

    oldest: int  # the physical row of time 0
    length: int  # rows held
    reach: int = 0  # linked steps before it, unless its episode starts sooner
    horizon: int = 0  # linked steps from it on, unless its episode terminates sooner
    parity: int = 0  # which half of a Pool's front holds the newest row's entries
    serial: int = 0  # the lasting number of the oldest row
    edits: int = 0  # moves when flags of steps that stay held may have changed
    intact: bool = True  # Time 0 is the first row that the lanes ever had.


class Rule(NamedTuple):
    """The columns that decide whether one step leads to the next."""

    rows: int
    lanes: int
    device: torch.device
    flags: dict[str, Tensor]  # [cells, agents], by their field in Keys, or "cut"
    marks: Tensor | None  # uint8 [cells]
    marks_starts: bool  # whether the marks have START
    # A new id after a step is no missing link if one of ``ends`` is set there, and each of
    # ``twins`` holds in its first column what its second has a step later, or 0 if that is None.
    ends: Sequence[Tensor] = ()
    twins: Sequence[tuple[Tensor, Tensor | None]] = ()

    def table(self) -> list[int]:
        """A flag's record says: if all its entries are nonzero, or all zero, set these bits."""
        flags = self.flags
        infers = "done" in flags and "terminated" not in flags
        bits = {
            "done": DONE | TERMINATED if infers else DONE,
            "terminated": DONE | TERMINATED,
            "truncated": NOT_TERMINAL if infers else DONE,
            "mask": MASKED,
            "is_init": INIT if "episode_start" in flags else INIT | START,
            "episode_start": START,
            "cut": CUT,
        }
        records: list[int] = []
        for field, x in flags.items():
            if field != "traj_ids":
                size = x.element_size()
                significant = (1 << 8 * size - 1) - 1 if x.is_floating_point() else -1  # -0.0 is 0
                records += x.data_ptr(), size, x.shape[1], significant, field != "mask", bits[field]
        ids = flags.get("traj_ids")
        pairs = [
            (x.data_ptr(), 0 if y is None else y.data_ptr(), x[0].nbytes)
            for x, y in (*[(end, None) for end in self.ends], *self.twins)
        ]
        return [
            *(self.rows, self.lanes, len(records) // FLAG_RECORD),
            0 if self.marks is None else self.marks.data_ptr(),
            *((0, 0, 0) if ids is None else (ids.data_ptr(), ids.element_size(), ids[0].nbytes)),
            *(self.marks_starts or "is_init" in flags, "is_init" in flags),
            *(len(self.ends), len(self.twins)),
            *records,
            *[number for pair in pairs for number in pair],
        ]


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


def integers(high: int, count: int, rng: torch.Generator | None, device: torch.device) -> Tensor:
    """Uniform integers on ``device``, from a generator on any."""
    if rng is None or rng.device == device:
        return torch.randint(high, (count,), generator=rng, device=device)
    drawn = torch.randint(high, (count,), generator=rng, device=rng.device)
    return drawn.to(device, non_blocking=device.type == "cuda")
