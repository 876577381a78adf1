"""The columns of a ring, their ages, and all that can be worked out from their names and shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import is_bare_memory, on_backend
from torchrl_traj.kernels.jobs import AgeUpdater
from torchrl_traj.kernels.operands import (
    CUT_AFTER,
    CUT_BEFORE,
    SAVED_MARKS,
    START,
    Ages,
    Head,
    ObservationPair,
    Pool,
    Rule,
)
from torchrl_traj.keys import (
    DEFAULT_KEYS,
    END_FLAGS,
    Keys,
    Path,
    flag_paths,
    locate,
    path_of,
    show,
)
from torchrl_traj.observations import observations_with_next, renumbering
from torchrl_traj.ring.windows import Span, Stream, per_tensor, spans_per_tensor
from torchrl_traj.tensors import Groups, Leaves, group_shape, own_copy, texts_of, under
from torchrl_traj.text import Lookup

# Keeping a table's ages true to its flags.

Allocator = Callable[[str, torch.dtype], Tensor]  # gives the array of that name, one entry a cell


class AgeSource:
    """Holds the ``Ages`` of a rule, which a store makes as it writes."""

    def __init__(self, rule: Rule, rows: int, lanes: int, reach: int, array: Allocator) -> None:
        age = array("ages", torch.int32)
        memory = array("memory", torch.int32) if reach and "is_init" in rule.flags else age
        self.rule, self.ages = rule, Ages(rows, lanes, age, array("marks", torch.uint8), memory)
        self._chained_for: Head | None = None

    @cached_property
    def age_updater(self) -> AgeUpdater:
        rule, ages = self.rule, self.ages
        if all(map(is_bare_memory, rule.flags.values())):
            return on_backend(
                ages.age.device, "ages", lambda backend: backend.age_updater(rule, ages)
            )
        return plain.age_updater(rule, ages)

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


class LazyAgeSource(AgeSource):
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
        self._stored, self._bits = stored, 0 if stored is None else bits
        self._made_for: Head | None = None

    def current(self, head: Head) -> Ages:
        then, ages = self._made_for, self.ages
        kept = _rows_kept(then, head)
        if kept < head.length:
            row, steps = (head.oldest + kept) % ages.rows, head.length - kept
            if self._stored is not None:
                start, stop = row * ages.lanes, (row + steps) * ages.lanes
                ages.marks[start:stop] = self._stored[start:stop]
                if (wrapped := stop - len(ages.marks)) > 0:
                    ages.marks[:wrapped] = self._stored[:wrapped]
            self.age_updater(row, steps, kept > 0, self._bits, START * (not kept and head.intact))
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


# The columns of a ring, and all that can be worked out from their names and shapes.

Kernel = TypeVar("Kernel")


class Table:
    """``[rows, lanes, ...]`` tensors on one device, and the entries that are rebuilt from them.

    Args:
        streams: history windows. They are rebuilt, whether or not ``leaves`` has them.
        pools: by its key under "next", what stands in for each ``store_once`` column.
        side_array: given by a store that makes ages as it writes. Others' are made on demand.
        spans: future windows and those at offsets, which are rebuilt too.
        lookup: gives the text that numbers stand for, if ``groups`` marks any as text.
        seam_marks: of a stock storage, by cell: ``CUT_BEFORE`` where a seam was cut.
    """

    def __init__(
        self,
        leaves: Leaves,
        groups: Groups,
        keys: Keys,
        streams: Sequence[Stream] = (),
        pools: Mapping[Path, Pool] | None = None,
        side_array: Allocator | None = None,
        spans: Sequence[Span] = (),
        lookup: Lookup | None = None,
        seam_marks: Tensor | None = None,
    ) -> None:
        self.leaves, self.groups, self.keys = leaves, dict(groups), keys
        self.pools, self._side_array = pools or {}, side_array
        self._seam_marks = seam_marks
        self._origin: Table | None = None  # the table that this is a variant of
        self._restriction: AgeSource | None = None  # ages under which some steps are padding
        self.is_sparse = False  # Most steps are known to be padding.
        example = next(iter(leaves.values())) if leaves else torch.empty(1, 1, device="cpu")
        self.rows, self.lanes, self.device = *example.shape[:2], example.device
        self.streams = per_tensor(streams, [*leaves, *self.pools], "the data")
        self.reach = max((stream.reach for stream in streams), default=0)
        self.windows: dict[Path, Stream] = {}
        for stream in self.streams:
            self.windows[stream.out] = stream
            if stream.offset or self.has(stream.next_source):
                self.windows[stream.next_out] = stream
            if len(stream.out) > 1:
                extra = group_shape(groups, stream.source[:-1])
                self.groups.setdefault(stream.out[:-1], extra)
                self.groups.setdefault(stream.next_out[:-1], extra)
        self._spans = spans
        self.spans: dict[Path, Span] = {}  # by the key of the window, and of its mask
        for span in spans_per_tensor(spans, [*leaves, *self.pools]):
            self.spans[span.out] = self.spans[span.mask] = span
            for path in (span.out, span.mask):
                if len(path) > 1:
                    self.groups.setdefault(path[:-1], group_shape(groups, span.source[:-1]))
        self.texts = texts_of(groups)
        self.lookup = lookup if self.texts else None
        if self.texts:
            sources = [x.source for x in self.streams] + [x.source for x in self.spans.values()]
            for path in under(self.texts, sources):
                raise TypeError(f"{show(path)} is text, which has no windows. Leave it out.")
        self.rebuilt = [*self.windows, *self.spans]
        self.stored = [path for path in (*leaves, *self.pools) if path not in self.rebuilt]
        self.paths = self.stored + self.rebuilt
        self._flat: Leaves = {}
        self._derived: dict[Hashable, object] = {}

    def has(self, path: Path) -> bool:
        """Whether an entry is stored, in a column or in a pool."""
        return path in self.leaves or path in self.pools

    def like(self, path: Path) -> Tensor:
        """A ``[rows, lanes, ...]`` tensor with a stored entry's shape and dtype."""
        return self.leaves[path[1:] if path in self.pools else path]

    def flat(self, path: Path) -> Tensor:
        """A column as contiguous ``[cells, ...]``."""
        if path not in self._flat:
            if path not in self.leaves:
                raise KeyError(f"{show(path)} is not stored.")
            column = self.leaves[path].flatten(0, 1).contiguous()
            column = column.resolve_conj().resolve_neg()
            self._flat[path] = own_copy(column) if compat.is_zero_tensor(column) else column
        return self._flat[path]

    def inner_mask(self, path: Path) -> Tensor | None:
        """The mask's column, if it tells apart the numbers that one step has of an entry."""
        if "mask" not in self.flag_paths:
            return None
        return mask_within_steps(self.leaves[self.mask_path], self.like(path), batch_dims=2)

    def derived(self, name: Hashable, make: Callable[[], Kernel]) -> Kernel:
        """``make()``, which is kept under ``name`` for as long as the table is."""
        if (found := self._derived.get(name)) is None:
            found = self._derived[name] = make()
        return found  # type: ignore[return-value]

    def variant(self, leaves: Leaves, keys: Keys) -> Table:
        """The same steps with other names, or some other columns. A store's cuts hold for it."""
        table = Table(
            leaves,
            self.groups,
            keys,
            self.streams,
            self.pools,
            spans=self._spans,
            lookup=self.lookup,
        )
        table._origin = self._origin or self
        table._restriction, table.is_sparse = self._restriction, self.is_sparse
        return table

    def restricted(self, age: Tensor, is_sparse: bool) -> Table:
        """The same columns under other ages, which are -1 for the steps that it leaves out."""
        table, ages = self.variant(self.leaves, self.keys), self.age_source.ages
        arrays = {"ages": age, "memory": ages.memory, "marks": ages.marks}
        shape = self.rows, self.lanes, self.reach
        table._restriction = AgeSource(self.rule, *shape, lambda name, _: arrays[name])
        table.is_sparse = is_sparse
        return table

    @property
    def is_restricted(self) -> bool:
        return self._restriction is not None

    @cached_property
    def may_mask(self) -> bool:
        return "mask" in self.flag_paths or self.is_restricted

    @property
    def keeps_marks(self) -> bool:
        """Whether a store has marked cuts, which the flags do not show."""
        return (self._origin or self)._side_array is not None

    @property
    def keeps_starts(self) -> bool:
        """Whether a store has marked where episodes start, since no flag does."""
        origin = self._origin or self
        # Under other flags those marks may be wrong, but windows have nothing else to go by.
        heeds = bool(self.streams) or self.flag_paths == origin.flag_paths
        return self.keeps_marks and heeds and "is_init" not in self.flag_paths

    @cached_property
    def flag_paths(self) -> dict[str, Path]:
        """The environment's flags, even if the keys name per-agent ones."""
        paths = flag_paths(self.keys, self.has)
        ends = [paths[field] for field in END_FLAGS if field in paths]
        if any(math.prod(self.like(path).shape[2:]) > 1 for path in ends):
            shared = {
                field: path
                for field in END_FLAGS
                if (path := locate(DEFAULT_KEYS, field, self.has))
            }
            if shared:
                paths = {f: path for f, path in paths.items() if path not in ends} | shared
        return paths

    @cached_property
    def mask_path(self) -> Path:
        return self.flag_paths.get("mask", path_of(self.keys, "mask"))

    @cached_property
    def observations(self) -> list[Path]:
        return observations_with_next({path: self.like(path) for path in self.stored}, self.keys)

    @cached_property
    def renumbering(self) -> tuple[list[Path], dict[Path, list[Path]]]:
        """See ``observations.renumbering``. Windows need it too, to look back over a lost life."""
        if "traj_ids" not in self.flag_paths:
            return [], {}
        templates = {path: self.like(path) for path in self.stored}
        return renumbering(templates, self.keys, 2, self.reach > 0 and "is_init" in self.flag_paths)

    @cached_property
    def rule_paths(self) -> list[Path]:
        """Every entry on which a link may depend."""
        ends, seen = self.renumbering
        return [*self.flag_paths.values(), *ends, *seen, *[("next", *path) for path in seen]]

    @cached_property
    def rule(self) -> Rule:
        flags = {field: self._rows(path) for field, path in self.flag_paths.items()}
        ends, seen = self.renumbering
        return Rule(flags, list(map(self._rows, ends)), self.observation_pairs(seen))

    def observation_pairs(
        self, seen: Mapping[Path, list[Path]], next_paths: Mapping[Path, Path] | None = None
    ) -> list[ObservationPair]:
        """For what ``observations.compared`` gives. Next entries lie under "next" by default."""
        next_paths = next_paths or {path: ("next", *path) for path in seen}
        return [
            ObservationPair(
                own=self._rows(path),
                following=self.pools.get(next_paths[path]) or self._rows(next_paths[path]),
                ended=list(map(self._rows, ends)),
            )
            for path, ends in seen.items()
        ]

    def _rows(self, path: Path) -> Tensor:
        x = self.flat(path).detach()
        return x.view(len(x), math.prod(x.shape[1:]))

    @cached_property
    def age_source(self) -> AgeSource:
        origin, subject = self._origin, (self.rule, self.rows, self.lanes, self.reach)
        if self._side_array is not None:
            return AgeSource(*subject, self._side_array)
        if origin is not None and self._restriction is not None:
            if self.rule_paths != origin.rule_paths:
                raise ValueError("A subset has its parent's episodes. Leave out keys= for flags.")
            return self._restriction
        if origin is not None and self._has_rule_of(origin):
            return origin.age_source
        if origin is not None and self.keeps_marks:
            bits = SAVED_MARKS if self.keeps_starts else CUT_AFTER | CUT_BEFORE
            return LazyAgeSource(*subject, self._new_array, origin.age_source.ages.marks, bits)
        return LazyAgeSource(*subject, self._new_array, (origin or self)._seam_marks, CUT_BEFORE)

    def _has_rule_of(self, other: Table) -> bool:
        same_names = self.flag_paths == other.flag_paths and self.rule_paths == other.rule_paths
        return same_names and self.leaves is other.leaves

    @torch.inference_mode(False)
    def _new_array(self, name: str, dtype: torch.dtype) -> Tensor:
        return torch.zeros(self.rows * self.lanes, dtype=dtype, device=self.device)


def mask_within_steps(mask: Tensor, x: Tensor, batch_dims: int) -> Tensor | None:
    """``mask``, if it has several flags a step, which line up with the first axes of ``x``."""
    while mask.ndim > batch_dims and mask.shape[-1] == 1:
        mask = mask.squeeze(-1)
    return mask if mask.ndim > batch_dims and mask.shape == x.shape[: mask.ndim] else None
