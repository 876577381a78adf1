"""Keeping a table's ages true to its flags."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torchrl_traj.kernels import (
    START,
    Ager,
    Ages,
    Head,
    Rule,
    is_bare_memory,
    on_backend,
    plain,
)

Allocator = Callable[[str, torch.dtype], Tensor]  # gives the array of that name, one entry a cell


class AgeKeeper:
    """Holds the ``Ages`` of a rule, which a store makes as it writes."""

    def __init__(self, rule: Rule, rows: int, lanes: int, reach: int, array: Allocator) -> None:
        age = array("ages", torch.int32)
        memory = array("memory", torch.int32) if reach and "is_init" in rule.flags else age
        self.rule, self.ages = rule, Ages(rows, lanes, age, array("marks", torch.uint8), memory)
        self._chained_for: Head | None = None

    @cached_property
    def ager(self) -> Ager:
        rule, ages = self.rule, self.ages
        if all(map(is_bare_memory, rule.flags.values())):
            return on_backend(ages.age.device, "ages", lambda backend: backend.ager(rule, ages))
        return plain.ager(rule, ages)

    def current(self, head: Head) -> Ages:
        """The ages, right for the rows that ``head`` names."""
        return self.ages

    @cached_property
    def _with_chain(self) -> Ages:
        with torch.inference_mode(False):
            return self.ages._replace(chain=torch.zeros_like(self.ages.age, dtype=torch.int64))

    def chained(self, head: Head) -> Ages:
        """``current``, with the count that slices need to cross episodes."""
        self.current(head)
        kept = _rows_kept(self._chained_for, head)
        if kept < head.length:
            plain.make_chain(self._with_chain, head.oldest + kept, head.length - kept)
        self._chained_for = head
        return self._with_chain


class AgeFollower(AgeKeeper):
    """Makes ages when they are asked for, for the rows that have changed since they last were.

    Args:
        stored: the marks of a store that has these steps under another rule.
        bits: those of its marks that hold under this rule too.
    """

    def __init__(
        self, rule: Rule, rows: int, lanes: int, reach: int, array: Allocator,
        stored: Tensor | None = None, bits: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(rule, rows, lanes, reach, array)
        self._stored, self._bits = stored, bits
        self._made_for: Head | None = None

    def current(self, head: Head) -> Ages:
        then, ages = self._made_for, self.ages
        kept = _rows_kept(then, head)
        if kept < head.length:
            row, steps = (head.oldest + kept) % ages.rows, head.length - kept
            if self._stored is not None:
                cells = plain.cells_in_rows(ages, row, steps)
                ages.marks[cells] = self._stored[cells]
            self.ager(row, steps, kept > 0, self._bits, START * (not kept and head.intact))
        derives_starts = not self._bits & START and "is_init" not in self.rule.flags
        if kept and derives_starts and then is not None and then.serial != head.serial:
            plain.forget_starts(ages, head)  # What is known must not depend on when one looked.
        self._made_for = head
        return ages


def _rows_kept(then: Head | None, now: Head) -> int:
    """How many of the oldest rows that are held now were held, as they are, then."""
    if then is None or then.edits != now.edits or now.serial < then.serial:
        return 0
    kept = then.serial + then.length - now.serial
    return kept if 0 <= kept <= now.length else 0
