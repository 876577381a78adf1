"""``Table`` holds a ring's columns, and all that follows from their names and shapes.

A table also has an ``AgeSource``, which keeps the steps' ages consistent with their flags. A step's
*age* is the number of links behind it in its segment, or -1 on padding. Its *marks* are bits for
cuts, episode starts and episode ends. Both are stored by *cell*, which is ``row * lanes + lane``.
The *rule* is the set of columns that decide whether two steps are linked.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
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
from torchrl_traj.ring.windows import OffsetWindow, Stream, offset_windows_per_tensor, per_tensor
from torchrl_traj.tensors import Groups, Leaves, group_shape, own_copy, texts_of, under
from torchrl_traj.text import Lookup

# Given a name and a dtype, it returns an array with one element per cell.
Allocator = Callable[[str, torch.dtype], Tensor]


def _allocated_ages(rule: Rule, rows: int, lanes: int, reach: int, array: Allocator) -> Ages:
    """Returns ``Ages`` in arrays from ``array``.

    ``reach`` is how many steps the longest history window looks back.
    """
    age = array("ages", torch.int32)
    memory = array("memory", torch.int32) if reach and "is_init" in rule.flags else age
    return Ages(rows, lanes, age, array("marks", torch.uint8), memory)


class AgeSource:
    """Holds ``Ages`` that someone else keeps up to date, usually a store as it writes.

    Args:
        rule: the columns that decide the links.
        ages: the arrays in which the ages and marks are kept.
    """

    def __init__(self, rule: Rule, ages: Ages) -> None:
        self.rule, self.ages = rule, ages
        self._chained_for: Head | None = None

    @cached_property
    def age_updater(self) -> AgeUpdater:
        """The function that computes rows' ages. It is compiled if the flags are plain tensors."""
        rule, ages = self.rule, self.ages
        if all(map(is_bare_memory, rule.flags.values())):
            return on_backend(
                ages.age.device, "ages", lambda backend: backend.age_updater(rule, ages)
            )
        return plain.age_updater(rule, ages)

    def current(self, head: Head) -> Ages:
        """Returns the ages, which are correct for the rows that ``head`` holds."""
        return self.ages

    @cached_property
    def _with_chain(self) -> Ages:
        with torch.inference_mode(False):
            return self.ages._replace(chain=torch.zeros_like(self.ages.age, dtype=torch.int64))

    def chained(self, head: Head) -> Ages:
        """Like ``current``, but also updates the count that slices need to cross episodes."""
        self.current(head)
        kept = _rows_kept(self._chained_for, head)
        if kept < head.length:
            plain.make_chain(self._with_chain, head.oldest + kept, head.length - kept)
        self._chained_for = head
        return self._with_chain


class LazyAgeSource(AgeSource):
    """Computes ages on demand, for the rows that have changed since they were last asked for.

    Args:
        stored: marks that were recorded for these steps elsewhere, such as by a store that uses
            another rule.
        bits: the bits of ``stored`` that hold under this rule too.
    """

    def __init__(self, rule: Rule, ages: Ages, stored: Tensor | None = None, bits: int = 0) -> None:
        super().__init__(rule, ages)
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
            # Forget episode starts that were inferred from rows which have been overwritten.
            # Otherwise the result would depend on when the ages were last asked for.
            plain.forget_starts(ages, head)
        self._made_for = head
        return ages


def _rows_kept(then: Head | None, now: Head) -> int:
    """Returns how many of the oldest rows of ``now`` were already held, unchanged, at ``then``."""
    if then is None or then.edits != now.edits or now.serial < then.serial:
        return 0
    kept = then.serial + then.length - now.serial
    return kept if 0 <= kept <= now.length else 0


Kernel = TypeVar("Kernel")


class Table:
    """A set of ``[rows, lanes, ...]`` columns on one device, and the windows built from them.

    Args:
        leaves: the columns, by path.
        groups: describes the nested TensorDicts that the columns came from.
        keys: the names of the reward, the flags and the other special entries.
        streams: the history windows. Each read rebuilds them, even if ``leaves`` has a column of
            the same name.
        pools: the pool that replaces each ``store_once`` column, by its path under "next".
        side_array: provides the arrays for the ages, if a store computes them as it writes. Without
            it, ages are computed on demand.
        offset_windows: the future windows and the windows at given offsets, which are rebuilt too.
        lookup: converts stored hashes back to strings, if ``groups`` marks any column as text.
        seam_marks: for one of TorchRL's storages, marks by cell, with ``CUT_BEFORE`` where the link
            between two writes was cut.

    Attributes:
        reach: how many steps the longest history window looks back.
        windows: the history windows, by their paths at the root and under "next".
        rebuilt: the paths of all windows and their masks.
        stored: the paths of the other entries, which are in columns or pools.
        paths: ``stored``, followed by ``rebuilt``.
    """

    def __init__(
        self,
        leaves: Leaves,
        groups: Groups,
        keys: Keys,
        streams: Sequence[Stream] = (),
        pools: Mapping[Path, Pool] | None = None,
        side_array: Allocator | None = None,
        offset_windows: Sequence[OffsetWindow] = (),
        lookup: Lookup | None = None,
        seam_marks: Tensor | None = None,
    ) -> None:
        self.leaves, self.groups, self.keys = leaves, dict(groups), keys
        self.pools, self._side_array = pools or {}, side_array
        self._seam_marks = seam_marks
        self._origin: Table | None = None  # the table from which ``variant`` made this one
        self._restriction: AgeSource | None = None  # the ages that ``restricted`` was given
        self.is_sparse = False  # whether most steps are known to be padding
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
        self._offset_windows = offset_windows
        # Each window is listed under its own path and its mask's.
        self.offset_windows: dict[Path, OffsetWindow] = {}
        for window in offset_windows_per_tensor(offset_windows, [*leaves, *self.pools]):
            self.offset_windows[window.out] = self.offset_windows[window.mask] = window
            for path in (window.out, window.mask):
                if len(path) > 1:
                    self.groups.setdefault(path[:-1], group_shape(groups, window.source[:-1]))
        self.texts = texts_of(groups)
        self.lookup = lookup if self.texts else None
        if self.texts:
            sources = [stream.source for stream in self.streams]
            sources += [window.source for window in self.offset_windows.values()]
            if windowed := under(self.texts, sources):
                raise TypeError(
                    f"{show(windowed[0])} is text, but a window can only be built from tensors. "
                    "Leave it out of the windows."
                )
        self.rebuilt = [*self.windows, *self.offset_windows]
        self.stored = [path for path in (*leaves, *self.pools) if path not in self.rebuilt]
        self.paths = self.stored + self.rebuilt
        self._flat: Leaves = {}
        self._derived: dict[Hashable, object] = {}

    def has(self, path: Path) -> bool:
        """Returns whether an entry is stored, in a column or in a pool."""
        return path in self.leaves or path in self.pools

    def template(self, path: Path) -> Tensor:
        """Returns a ``[rows, lanes, ...]`` tensor with a stored entry's shape and dtype."""
        return self.leaves[path[1:] if path in self.pools else path]

    def flat(self, path: Path) -> Tensor:
        """Returns a column as a contiguous ``[cells, ...]`` tensor, which is cached."""
        if path not in self._flat:
            if path not in self.leaves:
                raise KeyError(
                    f"{show(path)} is not stored as a column of this data. Check the key."
                )
            column = self.leaves[path].flatten(0, 1).contiguous()
            column = column.resolve_conj().resolve_neg()
            self._flat[path] = own_copy(column) if compat.is_zero_tensor(column) else column
        return self._flat[path]

    def inner_mask(self, path: Path) -> Tensor | None:
        """Returns the mask's column if it masks parts of this entry, such as single agents."""
        if "mask" not in self.flag_paths:
            return None
        return mask_within_steps(self.leaves[self.mask_path], self.template(path), batch_dims=2)

    def derived(self, name: Hashable, make: Callable[[], Kernel]) -> Kernel:
        """Returns ``make()``, which is cached under ``name`` for the life of the table."""
        if (found := self._derived.get(name)) is None:
            found = self._derived[name] = make()
        return found  # type: ignore[return-value]

    def variant(self, leaves: Leaves, keys: Keys) -> Table:
        """Returns a table of the same steps, with other columns or other ``Keys``.

        Links that a store has cut in this table are cut in the new one too.
        """
        table = Table(
            leaves,
            self.groups,
            keys,
            self.streams,
            self.pools,
            offset_windows=self._offset_windows,
            lookup=self.lookup,
        )
        table._origin = self._origin or self
        table._restriction, table.is_sparse = self._restriction, self.is_sparse
        return table

    def restricted(self, age: Tensor, is_sparse: bool) -> Table:
        """Returns a table of the same columns with other ages, -1 at the steps it leaves out.

        History windows still look back as far as they do in this table.
        """
        table = self.variant(self.leaves, self.keys)
        table._restriction = AgeSource(self.rule, self.age_source.ages._replace(age=age))
        table.is_sparse = is_sparse
        return table

    @property
    def is_restricted(self) -> bool:
        return self._restriction is not None

    @cached_property
    def may_mask(self) -> bool:
        """Whether any step can be padding."""
        return "mask" in self.flag_paths or self.is_restricted

    @property
    def keeps_marks(self) -> bool:
        """Whether a store records cut links in its marks, since the flags do not show them."""
        return (self._origin or self)._side_array is not None

    @property
    def keeps_starts(self) -> bool:
        """Whether episode starts come from a store's marks, because no ``is_init`` is stored."""
        origin = self._origin or self
        # If this table uses other flags than the store, the store's marks may be wrong for it. They
        # are still used if it has history windows, which have no other way to find episode starts.
        uses_marks = bool(self.streams) or self.flag_paths == origin.flag_paths
        return self.keeps_marks and uses_marks and "is_init" not in self.flag_paths

    @cached_property
    def flag_paths(self) -> dict[str, Path]:
        """The paths of the stored flags, by their field in ``Keys``.

        If the keys name per-agent end flags and the environment's own are stored too, this has the
        environment's.
        """
        paths = flag_paths(self.keys, self.has)
        ends = [paths[field] for field in END_FLAGS if field in paths]
        if any(math.prod(self.template(path).shape[2:]) > 1 for path in ends):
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
        """The path of the stored mask, or else the path at which a batch gets one."""
        return self.flag_paths.get("mask", path_of(self.keys, "mask"))

    @cached_property
    def observations(self) -> list[Path]:
        """The paths of the observations that also have a next entry."""
        return observations_with_next(
            {path: self.template(path) for path in self.stored}, self.keys
        )

    @cached_property
    def renumbering(self) -> tuple[list[Path], dict[Path, list[Path]]]:
        """The end flags and observations that show whether a new trajectory id is a new episode.

        See ``observations.renumbering``. History windows need these too, to look back over a lost
        life, which is a done step that no reset follows.
        """
        if "traj_ids" not in self.flag_paths:
            return [], {}
        templates = {path: self.template(path) for path in self.stored}
        return renumbering(templates, self.keys, 2, self.reach > 0 and "is_init" in self.flag_paths)

    @cached_property
    def rule_paths(self) -> list[Path]:
        """The path of every entry on which a link may depend."""
        ends, seen = self.renumbering
        return [*self.flag_paths.values(), *ends, *seen, *[("next", *path) for path in seen]]

    @cached_property
    def rule(self) -> Rule:
        """The columns that decide the links, in the form that the kernels take."""
        flags = {field: self._rows(path) for field, path in self.flag_paths.items()}
        ends, seen = self.renumbering
        return Rule(flags, list(map(self._rows, ends)), self.observation_pairs(seen))

    def observation_pairs(
        self, seen: Mapping[Path, list[Path]], next_paths: Mapping[Path, Path] | None = None
    ) -> list[ObservationPair]:
        """Pairs each observation with its next entry, for the kernels that compare them.

        Args:
            seen: the observations, each with its agents' end flags, from ``observations.compared``.
            next_paths: the path of each one's next entry. By default, that is under "next".
        """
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
        """Returns a column as a detached ``[cells, numbers]`` matrix."""
        x = self.flat(path).detach()
        return x.view(len(x), math.prod(x.shape[1:]))

    @cached_property
    def age_source(self) -> AgeSource:
        """Provides this table's ages. A variant with the same rule shares its origin's."""
        origin, rule = self._origin, self.rule
        ages_in = partial(_allocated_ages, rule, self.rows, self.lanes, self.reach)
        if self._side_array is not None:
            return AgeSource(rule, ages_in(self._side_array))
        if origin is not None and self._restriction is not None:
            if self.rule_paths != origin.rule_paths:
                raise ValueError(
                    "These keys would change where episodes end, but a subset always has its "
                    "parent's episodes. Leave the flags out of keys=."
                )
            return self._restriction
        if origin is not None and self._has_rule_of(origin):
            return origin.age_source
        if origin is not None and self.keeps_marks:
            bits = SAVED_MARKS if self.keeps_starts else CUT_AFTER | CUT_BEFORE
            return LazyAgeSource(rule, ages_in(self._new_array), origin.age_source.ages.marks, bits)
        seam_marks = (origin or self)._seam_marks
        return LazyAgeSource(rule, ages_in(self._new_array), seam_marks, CUT_BEFORE)

    def _has_rule_of(self, other: Table) -> bool:
        same_names = self.flag_paths == other.flag_paths and self.rule_paths == other.rule_paths
        return same_names and self.leaves is other.leaves

    @torch.inference_mode(False)
    def _new_array(self, name: str, dtype: torch.dtype) -> Tensor:
        return torch.zeros(self.rows * self.lanes, dtype=dtype, device=self.device)


def mask_within_steps(mask: Tensor, x: Tensor, batch_dims: int) -> Tensor | None:
    """Returns ``mask`` if it masks parts of each step of ``x``, and otherwise None.

    That is so if it has several flags per step, whose axes match the first axes of ``x``. Trailing
    axes of size 1 are removed.
    """
    while mask.ndim > batch_dims and mask.shape[-1] == 1:
        mask = mask.squeeze(-1)
    return mask if mask.ndim > batch_dims and mask.shape == x.shape[: mask.ndim] else None
