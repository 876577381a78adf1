"""A write, and what it must satisfy. Nothing here changes the store."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Collection, Hashable
from types import MappingProxyType
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import hard_flag, is_bare_memory, on_backend
from torchrl_traj.kernels.jobs import Copy, PoolWriter, Writer
from torchrl_traj.keys import (
    CUT_KEY,
    END_FLAGS,
    INDEX,
    REWRITTEN,
    WEIGHT,
    Keys,
    Path,
    locate,
    path_or_none,
    require_end_flags,
    show,
)
from torchrl_traj.ring.nstep import check_n_step
from torchrl_traj.ring.ring import Ring, rollout_ring
from torchrl_traj.ring.table import Table
from torchrl_traj.ring.targets import check_target
from torchrl_traj.store.base import blank
from torchrl_traj.store.values import Settings
from torchrl_traj.tensors import (
    Groups,
    Leaves,
    check_fits,
    check_keys,
    differs,
    group_shape,
    moved,
    own_copy,
    take_apart_with_text,
    texts_of,
    time_dim_of,
    time_major,
    under,
)
from torchrl_traj.text import Strings

_CHECKED_AT_ONCE = 1024


class Write(NamedTuple):
    """Tensors that share leading ``batch`` dims, as the caller laid them out."""

    leaves: Leaves
    groups: Groups
    batch: torch.Size
    time_dim: int | None  # None is a single step.
    strings: Strings = MappingProxyType({})  # of the entries that ``groups`` marks as text

    @property
    def steps(self) -> int:
        return 1 if self.time_dim is None else self.batch[self.time_dim]

    @property
    def lanes(self) -> int:
        return self.batch.numel() // self.steps

    def grid(self, path: Path) -> Tensor:
        """An entry as ``[steps, lanes, ...]``."""
        x = self.leaves[path].detach()
        if self.time_dim is None:
            return x.reshape(1, self.lanes, *x.shape[len(self.batch) :])
        return time_major(x, self.batch, self.time_dim)

    def copied(self) -> Write:
        """The same steps, each tensor in fresh memory of its own."""
        return self._replace(leaves={path: own_copy(x) for path, x in self.leaves.items()})

    def ring(self, settings: Settings) -> Ring:
        leaves = {path: self.grid(path) for path in self.leaves}
        return rollout_ring(leaves, self.groups, settings.keys, settings.streams, settings.futures)


def time_of_write(data: TensorDictBase, num_envs: int | None) -> int:
    dim = time_dim_of(data)
    if dim is not None:
        return dim
    if data.ndim == 1 and num_envs is not None:
        return 0
    raise ValueError(
        f"extend got data of shape {list(data.shape)}, but needs [B, T]. For one step of each "
        "environment use add. For the steps of one environment, name the dim with "
        'data.refine_names("time"). For a flattened batch, as TorchRL\'s Trainers write, build the '
        "buffer with num_envs= your number of environments."
    )


def write_of(data: TensorDictBase, time_dim: int | None, keys: Keys) -> Write:
    if type(data) is not TensorDict:
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"A TrajectoryBuffer stores TensorDicts, got {type(data).__name__}.")
        _check_lazy_keys(data)
    strings: dict[int, str] = {}
    try:
        leaves, groups, others = take_apart_with_text(data, strings)
    except RuntimeError as error:
        raise ValueError(f"The entries of this lazy stack differ in shape: {error}") from error
    if others:
        names = ", ".join(map(show, others))
        raise TypeError(
            f"A TrajectoryBuffer stores tensors and text, but {names} is a non-tensor entry with "
            f"something else than one str a step. Encode it, or drop it with data.exclude({names})."
        )
    return checked_write(Write(leaves, groups, data.batch_size, time_dim, strings), keys)


def checked_write(write: Write, keys: Keys) -> Write:
    """Takes out what a draw has added, and refuses tensors that no column can hold."""
    leaves, batch = write.leaves, write.batch
    was_drawn = leaves.pop(INDEX, None) is not None  # Stock buffers leave it in their input too.
    serial = path_or_none(keys, "index_serial")
    if was_drawn:
        leaves.pop(WEIGHT, None)
    if serial and leaves.pop(serial, None) is not None and not was_drawn:
        raise ValueError(
            f"The data has an entry {show(serial)}, but batches bring their own. To keep yours, "
            "pass Keys(index_serial=None). If it is a batch's, exclude it."
        )
    if not batch.numel() or not leaves:
        raise ValueError(f"A write needs at least one step and one tensor, got {list(batch)}.")
    for path, x in leaves.items():
        if x.layout is not torch.strided or x.is_meta or x.is_nested or x.is_quantized:
            raise TypeError(
                f"A TrajectoryBuffer stores dense tensors that hold values, but {show(path)} is "
                "sparse, nested, quantized or on the meta device. Convert it, or leave it out."
            )
    return write


def _check_lazy_keys(data: TensorDictBase) -> None:
    """A lazy stack hides the keys that only some of its members have."""
    members = getattr(data, "tensordicts", None)
    if members:
        keys = [set(member.keys(True, True)) for member in members]
        uneven = set.union(*keys) - set.intersection(*keys)
        if uneven:
            raise ValueError(
                f"Only some steps of this lazy stack have {', '.join(sorted(map(repr, uneven)))}. "
                "Give every step the same keys, or exclude these."
            )


def check_size(
    write: Write,
    settings: Settings,
    capacity: int,
    known_lanes: int | None,
    has_episodes: bool = False,
) -> None:
    steps, lanes, expected = write.steps, write.lanes, known_lanes or settings.num_envs
    if expected and lanes != expected:
        cure = f"Pass data shaped [{expected}, T]; if yours is [T, {expected}], transpose it."
        if has_episodes and settings.num_envs is None:
            cure = f"Episodes set that. To write to it as well, build it with num_envs={lanes}."
        raise ValueError(f"The write has {lanes} lanes, but this buffer holds {expected}. {cure}")
    rows, reach = -(-capacity // lanes), settings.reach
    if steps > rows:
        raise ValueError(
            f"The write has {steps * lanes} steps ({lanes} lanes of {steps}), but capacity is "
            f"{capacity}. Raise capacity, or write fewer steps at a time."
        )
    if rows <= reach:
        raise ValueError(
            f"capacity={capacity} holds {rows} steps for each of {lanes} lanes, but the history "
            f"windows reach {reach} steps back. Raise capacity to at least {(reach + 1) * lanes}."
        )


def check_first(table: Table, settings: Settings) -> None:
    """The columns of a first write must be enough for what the buffer was built to do."""
    flags, keys = table.flag_paths, settings.keys
    locate(keys, "reward", table.has)
    if settings.streams and "is_init" not in flags:
        require_end_flags(flags, keys, "history")
    if settings.futures and "is_init" not in flags:
        require_end_flags(flags, keys, "future")
    if settings.looks_ahead:
        check_n_step(table)
    for target in settings.targets:
        check_target(table, target, settings.looks_ahead)
    for key in settings.store_once:
        if key in table.windows:
            raise KeyError(
                f"store_once names {show(key)}, a window, which is never stored. Name the entry "
                "that it is made of."
            )
        for path in under(table.stored, [key]) or [key]:
            twin = ("next", *path)
            if absent := [p for p in (path, twin) if p not in table.stored]:
                raise KeyError(
                    f"store_once names {show(key)}, but the data has no {show(absent[0])}."
                )
            if twin in flags.values() or path in flags.values():
                raise ValueError(f"store_once is for observations, but {show(twin)} is a flag.")
            here, there = [
                (list(table.like(p).shape[2:]), table.like(p).dtype) for p in (path, twin)
            ]
            if here != there:
                raise ValueError(
                    f"store_once needs {show(path)} and {show(twin)} alike, got {here} and "
                    f"{there}. Convert one of them."
                )


def check_windows(ring: Ring) -> None:
    """The windows that the policy saw must be the ones that will be rebuilt."""
    table = ring.table
    written = [path for path in table.windows if table.has(path)]
    for steps in ring.usable().nonzero().view(-1).split(_CHECKED_AT_ONCE) if written else ():
        for path, rebuilt in ring.read(steps, written).items():
            seen = plain.indexable(table.leaves[path])[steps // ring.lanes, steps % ring.lanes]
            dtype = table.leaves[path].dtype
            if seen.shape != rebuilt.shape or dtype != rebuilt.dtype:
                fault = (
                    f"is {dtype} {list(seen.shape[1:])}, but would be rebuilt as "
                    f"{rebuilt.dtype} {list(rebuilt.shape[1:])}"
                )
            elif (wrong := differs(seen, rebuilt)).any():
                fault = f"differs from the rebuilt window at {int(wrong.sum())} steps"
            else:
                continue
            raise ValueError(
                f"{show(path)} {fault}. Use one HistoryWindows for the environment and the buffer, "
                "put its transform after those that change its streams, and keep is_init."
            )


def check_texts(given: Collection[Path], groups: Groups, stored: Collection[Path]) -> None:
    """Entries must be text exactly where the ``stored`` ones are."""
    for path in {*texts_of(groups)}.symmetric_difference(stored).intersection(given):
        now, earlier = ("a tensor", "text") if path in stored else ("text", "a tensor")
        raise TypeError(f"{show(path)} is {now}, but earlier steps have {earlier}. Convert it.")


def signature(write: Write) -> Hashable:
    """All that a ``WritePlan`` depends on."""
    kinds = [
        (type(x), x.shape, x.stride(), x.dtype, x.device, x.is_neg()) for x in write.leaves.values()
    ]
    return write.batch, write.time_dim, *write.leaves, *write.groups.items(), *kinds


class WritePlan:
    """Checks the keys, shapes and dtypes of one kind of write, and plans its copies."""

    def __init__(self, write: Write, table: Table, scores: Collection[Path]) -> None:
        given = [path for path in write.leaves if path not in table.rebuilt and path != CUT_KEY]
        given = [path for path in given if path[0] != REWRITTEN or table.has(path)]
        check_keys(given, table.stored, scores)
        check_texts(given, write.groups, table.texts)
        self._table, self.steps = table, write.steps
        self._copied = [path for path in given if path not in table.pools]
        self._converted: list[Path] = []
        self.copies: dict[Path, Copy] = {}
        for path in given:
            x, like = write.grid(path), table.like(path)
            check_fits(path, x, like, 2, 2)
            strides = x.stride()[:2]
            if not _readable(x, like) or x.data_ptr() != write.leaves[path].data_ptr():
                self._converted.append(path)
                strides = like[0].numel(), like[0, 0].numel()
            self.copies[path] = Copy(
                table.flat(path[1:] if path in table.pools else path), *strides
            )
        self._read_in_place = [
            p for p in given if p not in self._converted and table.like(p).numel()
        ]
        # The (start, end) addresses at which no source may lie, end to end: null, and the columns.
        memory = {
            x.untyped_storage() for x in table.leaves.values() if self._read_in_place and x.numel()
        }
        spans = sorted({(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in memory})
        self._forbidden = [edge for span in [(0, 1), *spans] for edge in span]
        flags = [table.flag_paths.get(field) for field in (*END_FLAGS, "mask")]
        self._float_flags = [p for p in given if p in flags and write.leaves[p].is_floating_point()]
        # The windows that come with their next ones, and the axis of time in one row of each.
        self._stacks = {
            path: 1 + len(group_shape(write.groups, path[:-1]))
            for path, stream in table.windows.items()
            if stream.length > 1 and write.time_dim is not None
            if all(p in write.leaves and write.leaves[p].is_cpu for p in (path, ("next", *path)))
        }
        self.omitted = [path for path in scores if path not in given]
        self._blanks = [
            torch.full_like(x[0], path == table.mask_path or blank(x.dtype))  # Steps are real.
            for path, x in zip(self.omitted, map(table.flat, self.omitted))
        ]
        copies = [self.copies[path] for path in self._copied]
        copies += [Copy(table.flat(path), 0, 0) for path in self.omitted]
        device, size = table.device, (table.rows, table.lanes)
        self.writer: Writer = on_backend(device, "write", lambda x: x.writer(*size, copies))
        self._like_index = torch.empty(0, dtype=torch.int64, device=device)
        self.keeper: PoolWriter | None = None
        if table.pools:
            self.keeper = on_backend(device, "write", lambda backend: backend.keeper(device))

    def new_index(self) -> Tensor:
        """For the ``writer`` to fill."""
        return self._like_index.new_empty(self.steps * self._table.lanes, 2)

    def needs_a_copy(self, write: Write) -> bool:
        """Whether a tensor is a view of the store itself, or is zeros that have no memory."""
        edges, leaves = self._forbidden, write.leaves
        return any([bisect(edges, leaves[path].data_ptr()) % 2 for path in self._read_in_place])

    def readable(self, write: Write) -> Leaves:
        """The tensors of a write, with copies in place of those that a kernel cannot read."""
        for path in self._float_flags:
            hard_flag(show(path), write.leaves[path])
        for path, axis in self._stacks.items():
            self._check_moves_on(write, path, axis)
        if not self._converted:
            return write.leaves
        leaves, device = dict(write.leaves), self._table.device
        for path in self._converted:
            x = write.grid(path)
            dense = torch.empty(x.shape, dtype=self._table.like(path).dtype, device=x.device)
            leaves[path] = moved(dense.copy_(x), device)
        return leaves

    def _check_moves_on(self, write: Write, path: Path, axis: int) -> None:
        """The first step's windows show if the environment was used between two rollouts."""
        now, after = [write.grid(p)[0].movedim(axis, 1) for p in (path, ("next", *path))]
        if now.shape != after.shape or not (unlike := differs(now[:, 1:], after[:, :-1])).any():
            return
        grids = {path: write.grid(path) for path in write.leaves}
        links = rollout_ring(grids, write.groups, self._table.keys).links()
        if (unlike & (links.mask & ~links.done)[0].cpu()).any():
            raise ValueError(
                f"The first step's next {show(path)} does not go on from its own, so the buffer "
                "would rebuild other windows than the policy saw. Was the environment stepped "
                "between two rollouts? Evaluate in an environment of its own."
            )

    def sources(self, readable: Leaves) -> list[Tensor]:
        return [readable[path] for path in self._copied] + self._blanks

    def grid(self, write: Write, readable: Leaves, path: Path) -> Tensor:
        """One of the ``readable`` tensors as ``[steps, lanes, ...]``."""
        return readable[path] if path in self._converted else write.grid(path)


def _readable(x: Tensor, like: Tensor) -> bool:
    """Whether each step's entry of ``x`` lies in memory as it will in the column ``like``."""
    alike = x.dtype is like.dtype and x.device == like.device and (x.is_cpu or x.is_cuda)
    lazy = x.is_neg() or x.is_complex()  # Its memory may hold the negative, or the conjugate.
    return alike and not lazy and is_bare_memory(x) and x[0, 0].is_contiguous()
