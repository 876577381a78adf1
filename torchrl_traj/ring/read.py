"""The read plan, which turns step numbers into a batch. Every read of steps goes through one.

A ``Request`` says what the batch should contain, and a ``Plan`` translates it for the kernels:

* A *take* is a result that is copied from a column. Its *route* says at which times around each
  step it is read.
* A *note* is a result that the kernel computes, such as an index, a mask or an n-step reward.
* A *finisher* is a PyTorch function that completes a result that the kernels cannot give whole.

The *endpoint* of a step is the last step of its n-step transition. A path that begins with ``""``
holds an intermediate result, which never reaches the batch.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import is_bare_memory, on_backend
from torchrl_traj.kernels.jobs import (
    KEPT_GOALS,
    NEW_GOALS,
    ONE_STEP,
    UNMASKED_STEPS,
    VALID_STEPS,
    Draw,
    Lookahead,
    Reader,
    Reading,
    Route,
    Share,
    Take,
)
from torchrl_traj.kernels.operands import LEARNING, Ages, GoalSpec, Head
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import (
    BURN_IN_MASK,
    END_FLAGS,
    ENDPOINT,
    INDEX,
    STEPS_TO_NEXT,
    WEIGHT,
    Keys,
    Path,
    path_of,
    path_or_none,
    show,
)
from torchrl_traj.ring.nstep import ExtraNStepEntries, check_n_step, next_entries, summed_entries
from torchrl_traj.ring.table import Table
from torchrl_traj.ring.targets import Target, check_target, entry_shape, goal_results, reward_path
from torchrl_traj.ring.windows import OffsetWindow, Stream
from torchrl_traj.tensors import Assembly, Leaves, assemble, group_shape

_SUMMED_BY_KERNELS = torch.float32, torch.float64


class Constant(NamedTuple):
    """An entry that is the same at every step."""

    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    value: int


class Request(NamedTuple):
    """Describes the entries that a read should return."""

    paths: tuple[Path, ...] | None = None  # the entries to read, or None for all of them
    n_step: bool = False  # whether to build n-step transitions
    sums: tuple[Path, ...] = ()  # the entries that ``n_step`` sums beside the reward
    masks: bool = False  # whether to add a mask if none is stored
    checks: bool = False  # whether to check each step, and mask those that are not usable
    sliced: bool = False  # whether the steps are slices, which come with roles
    indexed: bool = False  # whether to add ``index`` and ``index_serial``
    targets: tuple[Target, ...] = ()  # the goals to add, each with its ``kept_key``
    weighted: bool = False  # whether to add ``priority_weight``
    # If given, no other entry is read. The goals' offsets and masks are still returned, and the
    # agents' n-step sums may be.
    only: frozenset[Path] | None = None
    constants: tuple[Constant, ...] = ()  # entries to add that have one value at every step


class Plan:
    """Reads batches for one table and one request. It is built once, and used for every such read.

    Attributes:
        paths: the key of each result that the kernels return, in order.
        kinds: the shape per step and the dtype of the kernels' results, by key.
        needs_finishing: whether the kernels' results need more work before they form a batch.
    """

    def __init__(self, table: Table, request: Request) -> None:
        if not isinstance(table, weakref.ProxyType):
            # The table caches its plans, and a reference cycle would delay freeing its memory.
            table = weakref.proxy(table)
        self._table, self.request = table, request
        self._takes: dict[Path, Take] = {}
        self._notes: dict[Path, tuple[str, tuple[int, ...]]] = {}  # a field of Notes, and a shape
        # Each finisher is listed with the key of the result that it completes.
        self._finishers: list[tuple[Path, Callable[[Leaves, Head], None]]] = []
        self._reward: Path | None = None
        self._rest_of_n_step: ExtraNStepEntries | None = None
        ending = self._plan_n_step() if request.n_step else ()
        for path in table.paths if request.paths is None else request.paths:
            if path != self._reward:
                self._plan_entry(path, path in ending)
        goal_specs = [self._plan_goal(number, x) for number, x in enumerate(request.targets)]
        if request.masks or request.checks or request.sliced:
            self._plan_mask()
        if request.sliced:
            for path, (name, shape) in slice_notes(table.keys, self._shape).items():
                self._note(path, name, shape)
        if request.indexed:
            self._notes[INDEX] = "place", (2,)
            if serial := path_or_none(table.keys, "index_serial"):
                self._notes[serial] = "serial", ()

        if request.weighted:
            self._notes[WEIGHT] = "weight", ()
        for path in self._notes.keys() & {WEIGHT, ENDPOINT} & {*table.stored}:
            raise replaced_by_draw(path)
        for path, shape, dtype, value in request.constants:
            entry = torch.full(shape, value, dtype=dtype, device=table.device)
            self._takes[path] = Take(shape, entry.expand(table.rows * table.lanes, *shape))
        self._takes = {path: x for path, x in self._takes.items() if path not in self._notes}
        if request.only is not None:
            self._keep(request.only)
        self.paths = [*self._takes, *self._notes]
        self.paths += goal_results(request.targets)
        self._assembly = Assembly([None if p[0] == "" else p for p in self.paths], table.groups)
        reward = table.flat(self._reward) if self._reward and self._reward in self._notes else None
        takes, notes = list(self._takes.values()), dict(self._notes.values())
        reading = Reading(takes, notes, reward, request.checks, request.sliced, goal_specs)
        self.kinds = dict(zip(self.paths, reading.results()))
        for target in request.targets:
            self.kinds |= {target.offset: ((), torch.int64), target.mask: ((), torch.bool)}
        has_text = not self.kinds.keys().isdisjoint(table.texts)
        self.needs_finishing = bool(self._finishers or self._rest_of_n_step or has_text)
        self._needs_ages = reading.needs_ages
        self._reader = _reader(table.age_source.ages, reading)

    def _keep(self, paths: frozenset[Path]) -> None:
        """Drops every result except ``paths`` and the intermediate results that they need.

        The intermediate result for ``path`` has the key ``("", *path)``.
        """
        kept = paths | {("", *path) for path in paths}
        self._takes = {path: take for path, take in self._takes.items() if path in kept}
        self._notes = {path: note for path, note in self._notes.items() if path in kept}
        self._finishers = [(path, finish) for path, finish in self._finishers if path in kept]

    def _finish(self, path: Path, finish: Callable[..., None], *details: object) -> None:
        """Plans the call ``finish(path, *details, leaves, head)``, to run after the kernels."""
        self._finishers.append((path, partial(finish, path, *details)))

    def _shape(self, path: Path) -> tuple[int, ...] | None:
        """Returns a stored entry's shape per step, or None if it is not stored."""
        return tuple(self._table.template(path).shape[2:]) if self._table.has(path) else None

    def _note(self, path: Path, name: str, shape: tuple[int, ...] = ()) -> None:
        """Plans a note of one number per step, which is repeated to fill ``shape``."""
        if math.prod(shape) != 1:
            self._finish(path, _repeat, shape)
            shape = ()
        self._notes[path] = name, shape

    def _plan_n_step(self) -> set[Path]:
        """Plans the n-step sums, and returns the entries that are read at the endpoint."""
        table = self._table
        check_n_step(table)
        reward = reward_path(table, self.request.targets)
        is_stored = table.has(reward)
        shape = (self._shape(reward) or ()) if is_stored else (1,)
        self._note(STEPS_TO_NEXT, "taken", shape)
        self._notes[ENDPOINT] = "end_place", (2,)
        if is_stored and table.template(reward).dtype in _SUMMED_BY_KERNELS:
            self._reward, self._notes[reward] = reward, ("total", shape)
        is_summed = self._reward is not None or not is_stored
        rest = ExtraNStepEntries(table, reward, is_summed, summed_entries(table, self.request.sums))
        self._rest_of_n_step = rest if rest.has_work else None
        flags = {table.flag_paths[field] for field in END_FLAGS if field in table.flag_paths}
        return flags | {*next_entries(table.paths)}

    def _plan_entry(self, path: Path, at_end: bool) -> None:
        """Plans one entry. With ``at_end``, it is read at the endpoint instead of the step."""
        table, shape = self._table, self._shape(path) or ()
        if path in table.windows:
            self._plan_window(path, table.windows[path], at_end)
        elif path in table.offset_windows:
            self._plan_offset_window(path, table.offset_windows[path])
        elif path in table.pools:
            route = Route(first=1, at_end=at_end)
            self._takes[path] = Take(shape, table.flat(path[1:]), route, table.pools[path])
        else:
            self._takes[path] = Take(shape, table.flat(path), Route(at_end=at_end))

    def _plan_window(self, path: Path, stream: Stream, at_end: bool) -> None:
        """Plans a history window, either at the root or under "next"."""
        table, source, length = self._table, stream.source, stream.length
        entry, first = table.template(source).shape[2:], -stream.reach + (path != stream.out)
        group = len(group_shape(table.groups, source[:-1]))
        squeezed = stream.squeeze and length == 1
        following = None
        if path != stream.out and not stream.offset:
            following = table.pools.get(stream.next_source) or table.flat(stream.next_source)
        if source in table.pools:  # Read a window of cell numbers, which a second read then fills.
            column = torch.arange(1, table.rows * table.lanes + 1, device=table.device)
            self._finish(path, _fill_from_pool, Plan(table, Request((source,))))
            shape: tuple[int, ...] = (length,)
        else:
            column, shape = table.flat(source), (length, *entry)
        if isinstance(following, Tensor) and _kind(following) != _kind(column):
            newest = Take(tuple(following.shape[1:]), following, Route(at_end=at_end))
            self._takes[("", *path)] = newest
            self._finish(path, _set_newest, len(shape))
            following = column
        elif squeezed and source not in table.pools:
            shape, squeezed, group = shape[1:], False, 0
        if group or squeezed:
            self._finish(path, _lay_window_out, stream, 1 + len(entry), group)
        route = Route(first, length, at_end, stream.repeat)
        self._takes[path] = Take(shape, column, route, following)

    def _plan_goal(self, number: int, target: Target) -> GoalSpec:
        """Plans a goal's entries, and returns how the kernels should choose it.

        The goal's source is read like any entry, but at the chosen step instead of the drawn one.
        """
        table, source = self._table, target.source
        check_target(table, target, self.request.n_step)
        stream, has_next = table.windows.get(source), ("next", *source) in table.paths
        stored = source if stream is None else stream.source
        following = None
        if has_next and (stream is None or not stream.offset):
            following = table.pools.get(("next", *stored)) or table.flat(("next", *stored))
        first, times = (0, 1) if stream is None else (-stream.reach, stream.length)
        route = Route(first, times, False, stream is not None and stream.repeat, NEW_GOALS, number)
        new = Take(entry_shape(table, source), table.flat(stored), route, following)
        own = self._takes.get(target.name)
        for path in (target.name, ("next", *target.name)):
            kept = self._takes.get(path, own) if target.goal_spec.keep else None
            kept = kept and kept._replace(route=kept.route._replace(serves=KEPT_GOALS, goal=number))
            self._takes[path] = new._replace(kept=kept)
        for function, is_given in (("reward", target.rewards), ("terminated", target.ends)):
            if is_given and not self.request.n_step:
                achieved, goal = target.arguments(function)
                self._takes[goal] = self._takes[target.name]
                if has_next:
                    self._takes[achieved] = self._takes[("next", *source)]
        return target.goal_spec._replace(has_next=has_next, needs_history=stream is not None)

    def _plan_offset_window(self, path: Path, window: OffsetWindow) -> None:
        """Plans a window at given offsets from the step, or the mask of such a window."""
        table, source, length = self._table, window.source, len(window.offsets)
        group = group_shape(table.groups, path[:-1])
        route = Route(first=min(window.offsets), times=length, offsets=window.offsets)
        if path == window.mask:
            true = torch.ones(1, dtype=torch.bool, device=table.device)
            route = route._replace(serves=UNMASKED_STEPS)
            self._takes[path] = Take((length,), true.expand(table.rows * table.lanes), route)
            if group:
                self._finish(path, _spread, group)
            return
        shape, pool = (length, *table.template(source).shape[2:]), table.pools.get(source)
        column = table.flat(source if pool is None else source[1:])
        self._takes[path] = Take(shape, column, route._replace(repeat=True), pool)
        if group:
            self._finish(path, _put_group_first, len(shape), len(group))

    def _plan_mask(self) -> None:
        """Plans the mask: the stored one if there is one, and False at steps that are not valid."""
        table, path = self._table, self._table.mask_path
        if "mask" not in table.flag_paths:
            self._note(path, "valid")
        elif self.request.checks or self.request.sliced:
            is_bool = table.template(path).dtype is torch.bool
            route = Route(serves=VALID_STEPS) if is_bool else Route()
            self._takes[path] = Take(self._shape(path) or (), table.flat(path), route)
            if not is_bool:
                self._note(("", *path), "valid")
                self._finish(path, _clear_invalid)

    def leaves(
        self, head: Head, draw: Draw, ahead: Lookahead = ONE_STEP, pin: bool = False
    ) -> Leaves:
        """Returns the finished entries at the drawn steps, as a flat dictionary."""
        leaves = dict(zip(self.paths, self.results(head, draw, ahead, pin)))
        for _, finish in self._finishers:
            finish(leaves, head)
        if self._rest_of_n_step is not None:
            self._rest_of_n_step(leaves, head, draw.steps, ahead.n, ahead.gamma, self._read)
        return leaves

    def _read(self, head: Head, steps: Tensor, paths: Sequence[Path]) -> Leaves:
        """Reads ``paths`` at other steps, with a plan of their own."""
        request = Request(tuple(paths))
        return self._table.derived(request, partial(Plan, self._table, request)).leaves(
            head, Draw(steps)
        )

    def batch(
        self,
        head: Head,
        draw: Draw,
        ahead: Lookahead,
        pin: bool,
        change: Callable[[Leaves], None] | None = None,
    ) -> TensorDictBase:
        """Returns the entries at the drawn steps as a TensorDict.

        ``change``, if given, is called on the flat dictionary first, and may replace or add
        entries.
        """
        table, shape, timed = self._table, draw.steps.shape, self.request.sliced
        if not (self.needs_finishing or change):
            return self._assembly(self.results(head, draw, ahead, pin), shape, table.device, timed)
        leaves = self.leaves(head, draw, ahead, pin)
        if change is not None:
            change(leaves)
        if list(leaves) == self.paths and not table.texts:
            return self._assembly(leaves.values(), shape, table.device, timed)
        leaves = {path: x for path, x in leaves.items() if path[0] != ""}
        return assemble(leaves, table.groups, shape, table.device, timed, table.lookup)

    def results(
        self, head: Head, draw: Draw, ahead: Lookahead, pin: bool, share: Share | None = None
    ) -> list[Tensor]:
        """Returns the kernels' results in the order of ``paths``, without running the finishers."""
        if self._needs_ages:
            self._table.age_source.current(head)
        if not draw.steps.is_contiguous():
            draw = draw._replace(steps=draw.steps.contiguous())
        return self._reader(head, draw, ahead, pin, share)


def _reader(ages: Ages, reading: Reading) -> Reader:
    """Returns the device's compiled reader if it can serve these columns, or else the plain one.

    Compiled kernels read memory directly, so they cannot serve gradients or wrapped tensors.
    """
    tensors = [
        reading.reward,
        *[x for take in reading.takes for x in (take.column, take.following)],
    ]
    if ages.rows * ages.lanes and all(map(is_bare_memory, tensors)):
        return on_backend(ages.age.device, "read", lambda backend: backend.reader(ages, reading))
    return plain.Reader(ages, reading)


def slice_notes(
    keys: Keys, shape_of: Callable[[Path], Sequence[int] | None]
) -> dict[Path, tuple[str, tuple[int, ...]]]:
    """Returns the flags that slices get beside their mask, each as (field of ``Notes``, shape).

    ``shape_of`` gives a stored entry's shape per step, or None if it is not stored.
    """
    is_init = path_of(keys, "is_init")
    stored = shape_of(is_init)
    shape = (1,) if stored is None else tuple(stored)
    notes = {is_init: ("opens", shape), BURN_IN_MASK: ("burn_in", ())}
    if start := path_or_none(keys, "episode_start"):
        notes[start] = "begins", shape
        # Data with a burn-in mask came from our own slices, so its flag may be replaced.
        if shape_of(start) is not None and shape_of(BURN_IN_MASK) is None:
            raise ValueError(
                f"Slices would replace the stored {show(start)} with their own flag for episode "
                "starts. Pass Keys(episode_start=None) to leave that flag out, or set "
                "episode_start to another key."
            )
    return notes


def put_mask(leaves: Leaves, path: Path, valid: Tensor) -> None:
    """Sets the mask in ``leaves`` to False where ``valid`` is, or adds ``valid`` as the mask."""
    stored = leaves.get(path)
    leaves[path] = valid if stored is None else stored.bool() & with_rank(valid, stored.ndim)


def replaced_by_draw(path: Path) -> ValueError:
    """Returns the error for a stored entry whose key sampling needs for itself."""
    return ValueError(
        f"Sampling would replace the stored {show(path)}, because it writes an entry of its own "
        "under that key. Rename the entry in your data."
    )


def _kind(column: Tensor) -> tuple[torch.dtype, torch.Size]:
    return column.dtype, column.shape[1:]


def _repeat(path: Path, shape: tuple[int, ...], leaves: Leaves, _: Head) -> None:
    """Repeats a note of one number per step to fill ``shape``."""
    x = leaves[path]
    leaves[path] = with_rank(x, x.ndim + len(shape)).expand(*x.shape, *shape).contiguous()


def _clear_invalid(path: Path, leaves: Leaves, _: Head) -> None:
    """Sets a stored mask whose dtype is not bool to False at the steps that are not valid."""
    put_mask(leaves, path, leaves.pop(("", *path)))


def _set_newest(path: Path, rank: int, leaves: Leaves, _: Head) -> None:
    """Fills a window's last position with a next entry that has another dtype or shape."""
    newest = leaves[path].select(-rank, -1)
    newest.copy_(leaves.pop(("", *path)).reshape(newest.shape))


def _fill_from_pool(path: Path, plan: Plan, leaves: Leaves, head: Head) -> None:
    """Completes a window over a next entry that is under ``store_once``.

    The kernel has read ``1 + cell`` for each position, or 0 for padding. This replaces each number
    by that cell's entry, and 0 by zeros.
    """
    table, numbers = plan._table, leaves[path]
    steps = (numbers - 1 - head.oldest * table.lanes) % (table.rows * table.lanes)
    (entries,) = plan.leaves(head, Draw(steps * (numbers > 0))).values()
    plain.indexable(entries).masked_fill_(with_rank(numbers == 0, entries.ndim), 0)
    leaves[path] = entries


def _lay_window_out(
    path: Path, stream: Stream, rank: int, group: int, leaves: Leaves, _: Head
) -> None:
    """Gives a history window the layout that users see. See ``Stream.shaped``."""
    leaves[path] = stream.shaped(leaves[path], leaves[path].ndim - rank, group)


def _put_group_first(path: Path, rank: int, group: int, leaves: Leaves, _: Head) -> None:
    """Moves a window's time axis behind the axes of its group of agents."""
    leaves[path] = leaves[path].movedim(-rank, group - rank).contiguous()


def _spread(path: Path, group: tuple[int, ...], leaves: Leaves, _: Head) -> None:
    """Repeats an offset window's mask for each agent of a group."""
    *batch, length = leaves[path].shape
    mask = leaves[path].view(*batch, *[1] * len(group), length)
    leaves[path] = mask.expand(*batch, *group, length).contiguous()


def slice_entries(leaves: Leaves, keys: Keys, roles: Tensor) -> Leaves:
    """Returns the entries to add or replace in slices that one of TorchRL's buffers has gathered.

    With them, the slices have the same mask, flags and finite padding that a ``Plan`` would give.
    """
    changes = {path: plain.with_finite_padding(x, roles) for path, x in leaves.items()}
    if keys.mask is None:
        changes.pop(path_of(keys, "mask"), None)
    put_mask(changes, path_of(keys, "mask"), (roles & LEARNING).bool())
    notes = slice_notes(keys, lambda path: leaves[path].shape[2:] if path in leaves else None)
    for path, (name, shape) in notes.items():
        flag = (roles & plain.ROLE_NOTED[name]).bool()
        changes[path] = with_rank(flag, 2 + len(shape)).repeat(1, 1, *shape)
    return {path: x for path, x in changes.items() if x is not leaves.get(path)}
