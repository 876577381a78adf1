"""Packs whole episodes into a buffer's lanes, a few megabytes at a time.

A buffer stores ``[rows, lanes]`` steps, and is written a full row at a time. Each episode goes into
one lane, so its steps wait until the other lanes have reached the same rows. A lane's *height* is
the number of rows that have been assigned in it.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.datasets.conform import Conformer
from torchrl_traj.datasets.forms import Episodes, is_flat, naming_the_episode
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import require_binary
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import CUT_KEY, END_FLAGS, Path, flag_paths, path_of, show
from torchrl_traj.ring.windows import Stream
from torchrl_traj.store.base import blank
from torchrl_traj.store.checks import Write
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.write import append, too_small
from torchrl_traj.tensors import Groups, Leaves, group_shape, moved, texts_of, under
from torchrl_traj.text import collision

_BYTES_AT_ONCE = 1 << 22
# A temporary entry that is True at the first step of data that begins in mid-episode.
_MIDWAY: Path = ("", "midway")


def pack(
    store: OwnStore,
    episodes: Episodes,
    conformer: Conformer,
    transformed: Callable[[Write], Write | None],
    on_write: Callable[[Write, Tensor], None],
) -> None:
    """Implements ``add_episodes``. The caller must hold the store's lock.

    Args:
        store: the store to write to.
        episodes: the episodes as the user gave them.
        conformer: reads each episode, and converts it to the store's columns.
        transformed: applies the buffer's write transforms to an episode. If it returns None, the
            episode is skipped.
        on_write: is called after each write, with the write and the index of its steps.
    """
    # A generator may reuse the same tensors for its next episode, so its episodes are copied.
    copies = not (isinstance(episodes, Sequence) or is_flat(episodes))
    packer = _Packer(store, conformer, on_write, copies)
    try:
        for position, episode in enumerate(conformer.reader.each(episodes)):
            with naming_the_episode(position, ", and only those before it are stored"):
                if (write := conformer.reader.read(episode)) is None:
                    if not conformer.may_drop_steps:
                        raise ValueError("The episode has no steps. Leave it out.")
                    packer.left_out += 1
                elif found := transformed(write):
                    packer.take(write.leaves if found is write else _one_lane(found), found)
            # A generator may never end, so do not read on to find the capacity that it needs.
            if packer.overflows and copies:
                break
    finally:
        packer.finish()
    if conformer.reader.jumps and (columns := store.catch_up()) is not None:
        written = store.counters.next_row * columns.layout.lanes
        columns.seams.note_cuts(conformer.reader.jumps, written, store.size)
    packer.check_room()
    if packer.left_out and not packer.placed:
        raise ValueError(
            "No episode keeps a step: with next_keys, a last step that is not terminated and has "
            "no next observation is dropped. To keep every step, pass next_keys=()."
        )


def _one_lane(write: Write) -> Leaves:
    return {path: write.grid(path)[:, 0] for path in write.leaves}


def _begins_midway(leaves: Leaves, groups: Groups, streams: Sequence[Stream]) -> bool:
    """Returns whether the first step has a history window that shows earlier steps.

    If it does, the data begins in mid-episode.
    """
    for stream in streams:
        if not stream.reach:
            continue
        for path in under(leaves, [stream.out]):
            window = plain.indexable(leaves[path][0])
            # The newest frame is the step's own. At an episode's start, the earlier frames may be
            # copies of it, which do not count as earlier steps.
            if not stream.offset:
                window = window.movedim(len(group_shape(groups, path[:-1])), 0)
                window = window[:-1] * (window[:-1] != window[-1]).any()
            if window.any():
                return True
    return False


class _Packer:
    """Puts each episode into the shortest lane, and writes a row once every lane has filled it.

    An episode is first *taken* (checked and queued), then *placed* (converted, and assigned its
    rows) together with the rest of the queue, and at last written.
    """

    def __init__(
        self,
        store: OwnStore,
        conformer: Conformer,
        on_write: Callable[[Write, Tensor], None],
        copies: bool,
    ) -> None:
        self._store, self._on_write, self._conform = store, on_write, conformer
        ring, contents = store.ring(), compat.contents(store.storage)
        self._copies, self._count = copies, store.counters.rows_written
        self._lanes = store.settings.num_envs or 1 if contents is None else contents.shape[1]
        self._rows, self._keys = -(-store.storage.max_size // self._lanes), store.settings.keys
        # This is a heap of (height, lane).
        self._heights = [(0, lane) for lane in range(self._lanes)]
        self._written = 0  # The number of rows written so far.
        # ``_held`` counts the rows of an earlier dataset, which must not be overwritten, and
        # ``_room`` the rows that remain. ``_fitting`` counts the episodes that fit into those, and
        # ``_fitting_rows`` the rows that they need.
        self._held = ring.length * store.counters.is_dataset
        self._room = self._rows - self._held
        self._fitting = self._fitting_rows = 0
        self.overflows = False  # Once this is True, further episodes are measured but not stored.
        # These count the episodes that keep at least one step, and those that keep none.
        self.placed = self.left_out = 0
        # For each lane, whether an episode ended in the last row that was written.
        self._ended = torch.ones(1, self._lanes, dtype=torch.bool, device="cpu")
        # True while steps are being moved to the store, when an exception would lose some.
        self._torn = False
        # The queue of taken episodes. All have the same keys, step shapes, dtypes and devices,
        # which ``_kind`` records.
        self._kind: object = None
        self._taken: list[Leaves] = []
        self._midway: list[bool] = []  # For each one, whether it begins in mid-episode.
        self._bytes = self._step_bytes = 0
        self._given_groups: Groups = {}
        self._float_flags: list[Path] = []
        # The steps that are placed but not yet written. ``_places`` has the position of each, as
        # row * lanes + lane, where rows count from the start of this call.
        self._waiting: Leaves = {}
        self._groups: Groups = {}
        # The texts of the waiting steps and the queued episodes.
        self._strings: dict[int, str] = {}
        self._places = torch.zeros(0, dtype=torch.int64, device="cpu")
        # For each lane, whether the next step of the rollouts that were being written before this
        # call starts an episode. ``finish`` preserves that for later writes.
        self._awaits_start = torch.ones(self._lanes, dtype=torch.bool, device="cpu")
        if ring.size and ring.table.keeps_starts:
            self._awaits_start = ring.awaits_start().cpu()
        if self._keys.mask is None and self._lanes > 1:
            raise ValueError(
                "Loading episodes into several lanes needs padding, but Keys(mask=None) ignores "
                "the mask that marks it. Give the mask a name, or use a buffer with one lane."
            )

    def take(self, leaves: Leaves, write: Write) -> None:
        """Checks an episode and queues it. The queue is placed once it holds a few megabytes."""
        groups, length, mask = write.groups, write.steps, path_of(self._keys, "mask")
        templates = self._conform.templates
        if templates and mask in leaves and mask not in templates and leaves[mask].all():
            leaves = {path: x for path, x in leaves.items() if path != mask}
        if length > self._rows:
            raise ValueError(
                f"The episode has {length} steps, but a lane holds {self._rows}, and an episode "
                f"must fit into one lane. Raise capacity to at least {length * self._lanes}, or "
                "use fewer lanes."
            )
        kind = groups, [(path, x.shape[1:], x.dtype, x.device) for path, x in leaves.items()]
        if kind != self._kind:
            self._place()
            ends = flag_paths(self._keys, leaves.__contains__)
            flags = [ends[field] for field in (*END_FLAGS, "mask") if field in ends]
            self._float_flags = [path for path in flags if leaves[path].is_floating_point()]
        for path in self._float_flags:
            require_binary(show(path), leaves[path])
        if kind != self._kind:
            self._conform(write._replace(leaves=leaves), torch.tensor([length], device="cpu"))
            self._kind, self._given_groups = kind, groups
            self._step_bytes = sum(x[0].nbytes for x in leaves.values())
        self._conform.check_last_step(leaves)
        for number, text in write.strings.items():
            if self._strings.setdefault(number, text) != text:
                raise collision(self._strings[number], text)
        self._taken.append(
            {path: x.clone() for path, x in leaves.items()} if self._copies else leaves
        )
        self._midway.append(_begins_midway(leaves, groups, self._store.settings.streams))
        self._bytes += length * self._step_bytes
        if self._bytes > _BYTES_AT_ONCE + len(self._places) * self._step_bytes:
            self._place()

    def _place(self) -> None:
        """Assigns rows to the queued episodes, and writes the rows that every lane has filled."""
        if self._taken:
            self._torn, taken = True, self._taken
            self._taken, self._bytes = [], 0
            self._assign(taken)
            self._write(self._written if self.overflows else self._heights[0][0])
            needed = [self._waiting[path] for path in texts_of(self._groups) if self._waiting]
            numbers = {number for x in needed for number in x.unique().tolist()}
            self._strings = {n: text for n, text in self._strings.items() if n in numbers}
            self._torn = False

    def _assign(self, taken: list[Leaves]) -> None:
        """Converts the episodes, chooses a lane for each, and adds them to the waiting steps."""
        lengths = [next(iter(x.values())).shape[0] for x in taken]
        with torch.no_grad():
            leaves = {path: torch.cat([x[path] for x in taken]) for path in taken[0]}
        joined = Write(leaves, self._given_groups, torch.Size([sum(lengths)]), 0)
        joined, sizes = self._conform(joined, torch.tensor(lengths, device="cpu"))
        leaves, self._groups = joined.leaves, joined.groups
        midway, self._midway = torch.tensor(self._midway, device="cpu")[sizes > 0], []
        sizes = sizes[sizes > 0]
        self.placed += len(sizes)
        self.left_out += len(taken) - len(sizes)
        if not len(sizes):
            return
        origins, stops = [], sizes.cumsum(0)
        for size, stop in zip(sizes.tolist(), stops.tolist()):
            height, lane = self._heights[0]
            heapq.heapreplace(self._heights, (height + size, lane))
            origins.append((height - stop + size) * self._lanes + lane)
        if (height := max(self._heights)[0]) > self._room:
            self.overflows = True
            return
        self._fitting, self._fitting_rows = self._fitting + len(taken), height
        steps = torch.arange(int(stops[-1]), device="cpu")
        places = torch.tensor(origins, device="cpu").repeat_interleave(sizes) + steps * self._lanes
        cut = leaves[CUT_KEY].reshape(-1).bool().cpu() if CUT_KEY in leaves else steps < 0
        leaves[CUT_KEY] = cut.index_fill(0, stops - 1, True)
        leaves[_MIDWAY] = (steps < 0).index_put_((stops - sizes,), midway)
        if len(self._places):
            leaves, places = self._joined(self._waiting, leaves), torch.cat([self._places, places])
        self._waiting, self._places = leaves, places

    def _joined(self, *parts: Leaves) -> Leaves:
        """Concatenates two sets of steps, filling in any optional column that one lacks."""
        mask, result = path_of(self._keys, "mask"), {}
        for path, like in (parts[1] | parts[0]).items():
            fill = path == mask or blank(like.dtype)
            result[path] = torch.cat(
                [
                    moved(x[path], like.device)
                    if path in x
                    else like.new_full((len(x[CUT_KEY]), *like.shape[1:]), fill)
                    for x in parts
                ]
            )
        return result

    def _write(self, height: int) -> None:
        """Writes the rows up to ``height``, and pads the lanes that are shorter."""
        lanes, start = self._lanes, self._written
        if height == start:
            return
        is_due, leaves = self._places < height * lanes, self._waiting
        rest, size = (~is_due).nonzero().view(-1), (height - start) * lanes
        self._waiting = {path: plain.rows_of(x, rest) for path, x in leaves.items()}
        source = torch.full([size], -1, device="cpu")
        source[self._places[is_due] - start * lanes] = is_due.nonzero().view(-1)
        self._places, self._written = self._places[rest], height
        real = source >= 0
        if lanes > 1 or not real.all():
            leaves = {path: plain.rows_of(x, source.clamp(min=0)) for path, x in leaves.items()}
        self._store_rows(leaves, real.view(-1, lanes), first=not start)

    def _store_rows(self, leaves: Leaves, real: Tensor, first: bool) -> None:
        """Appends rows to the store. ``real`` is ``[rows, lanes]``, and is False on padding.

        ``first`` is True for the first rows of this call, which are not linked to earlier steps.
        """
        store, mask = self._store, path_of(self._keys, "mask")
        optional = dict.fromkeys(self._conform.added, True)
        if not real.all():
            padding = (~real).view(-1).nonzero().view(-1)
            leaves.setdefault(mask, torch.ones(real.numel(), dtype=torch.bool, device="cpu"))
            for x in leaves.values():
                plain.indexable(x).index_fill_(0, moved(padding, x.device), 0)
            if mask not in self._conform.templates:
                optional[mask] = True
                if (ring := store.ring()).table.leaves and not ring.table.has(mask):
                    store.put({mask: real.new_ones(ring.length, ring.lanes)})
        leaves = {path: x.unflatten(0, real.shape) for path, x in leaves.items()}
        midway = leaves.pop(_MIDWAY, real & False)
        starts = self._starts(Write(leaves, self._groups, real.shape, 0), real)
        if starts is not None:
            starts &= ~midway
        elif midway.any():
            is_init = leaves[path := path_of(self._keys, "is_init")]
            leaves[path] = is_init.masked_fill(
                with_rank(moved(midway, is_init.device), is_init.ndim), 0
            )
        for row in range(0, len(real), self._rows):
            rows = slice(row, row + self._rows)
            part = {path: x[rows] for path, x in leaves.items()}
            is_first = first and not row
            write = Write(part, self._groups, real[rows].shape, 0, self._strings)
            index = append(
                store,
                write,
                continues=not is_first,
                new_rollout=is_first,
                starts=None if starts is None else starts[rows],
                scores=optional,
            )
            self._on_write(write, index)

    def _starts(self, write: Write, real: Tensor) -> Tensor | None:
        """Returns which steps start an episode, or None if the data has ``is_init`` to say so.

        On padding, the value says whether the lane's next real step will start one.
        """
        if "is_init" in flag_paths(self._keys, write.leaves.__contains__):
            return None
        links, cut = write.ring(self._store.settings).links(), write.leaves[CUT_KEY]
        ended = cut | (links.done & links.mask).cpu()
        before, self._ended = self._ended, ended[-1:]
        return torch.cat([before, ended[:-1]]).where(real, self._awaits_start)

    def finish(self) -> None:
        """Writes the remaining steps, and a row of padding if later writes need one.

        The next write is not linked to these episodes. Whether its first step starts an episode is
        the same as it would have been without them.
        """
        try:
            if not self._torn:
                self._place()
                self._torn = True
                self._write(self._fitting_rows)
                self._torn = False
        finally:
            if self._store.counters.rows_written > self._count:
                self._store.note_episodes()
                needs_padding = self._keys.mask is not None and (
                    self._torn or self._would_mislabel_start()
                )
                if needs_padding and self._written == self._room and not self._torn:
                    # The padding row does not fit, so make ``check_room`` raise.
                    self._heights.append((self._room + 1, 0))
                elif needs_padding:
                    templates = self._conform.templates | {CUT_KEY: self._awaits_start}
                    padding = {
                        p: x.new_zeros(self._lanes, *x.shape[1:]) for p, x in templates.items()
                    }
                    self._store_rows(
                        padding, self._awaits_start.new_zeros(1, self._lanes), first=False
                    )

    def check_room(self) -> None:
        """Raises if the episodes did not all fit, with the capacity that they need."""
        if (rows := max(self._heights)[0]) > self._room:
            stored = f"The first {self._fitting} are stored. " if self._fitting else ""
            raise too_small((self._held + rows) * self._lanes, self._store, stored)

    def _would_mislabel_start(self) -> bool:
        """Returns whether the newest row would mislabel a later write's first step.

        That step could be taken for an episode's start when it is not one, or the reverse.
        """
        ring = self._store.ring()
        if not ring.table.keeps_starts:
            return False
        # A false start always needs a row of padding to correct it. A missed start matters only to
        # history windows.
        wrong = ring.awaits_start().cpu() != self._awaits_start
        return bool((wrong if ring.table.windows else wrong & ~self._awaits_start).any())
