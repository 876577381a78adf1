"""A write, and what it must satisfy. Nothing here changes the store."""

from __future__ import annotations

from collections.abc import Collection
from types import MappingProxyType
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.keys import (
    INDEX,
    WEIGHT,
    Keys,
    Path,
    as_path,
    locate,
    path_or_none,
    require_end_flags,
    show,
    skip_path,
)
from torchrl_traj.observations import require_observations
from torchrl_traj.ring.nstep import check_n_step, summed_entries
from torchrl_traj.ring.ring import Ring, rollout_ring
from torchrl_traj.ring.table import Table
from torchrl_traj.ring.targets import check_target
from torchrl_traj.skipping import skip_flags
from torchrl_traj.store.values import Settings
from torchrl_traj.tensors import (
    Groups,
    Leaves,
    differs,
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
    flat_lanes: int = 1  # A 1-D batch has so many lanes, one after the other.

    @property
    def steps(self) -> int:
        return 1 if self.time_dim is None else self.batch[self.time_dim] // self.flat_lanes

    @property
    def lanes(self) -> int:
        return self.batch.numel() // self.steps

    def grid(self, path: Path) -> Tensor:
        """An entry as ``[steps, lanes, ...]``."""
        x = self.leaves[path].detach()
        if self.time_dim is None:
            return x.reshape(1, self.lanes, *x.shape[len(self.batch) :])
        if self.flat_lanes > 1:
            return x.unflatten(0, (self.flat_lanes, -1)).transpose(0, 1)
        return time_major(x, self.batch, self.time_dim)

    def copied(self) -> Write:
        """The same steps, each tensor in fresh memory of its own."""
        return self._replace(leaves={path: own_copy(x) for path, x in self.leaves.items()})

    def ring(self, settings: Settings) -> Ring:
        leaves = {path: self.grid(path) for path in self.leaves}
        return rollout_ring(leaves, self.groups, settings.keys, settings.streams, settings.spans)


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
        advice = f"Pass data shaped [{expected}, T]; if yours is [T, {expected}], transpose it."
        if settings.keys.mask and as_path(settings.keys.mask) in write.leaves:
            advice += " If each row is an episode, as with split_trajs=True, use add_episodes."
        if has_episodes and settings.num_envs is None:
            advice = f"Episodes set that. To write to it as well, build it with num_envs={lanes}."
        raise ValueError(f"The write has {lanes} lanes, but this buffer holds {expected}. {advice}")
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
    require_observations(table.stored, keys)
    if skip := skip_path(keys, table.has):
        skip_flags(skip, table.like(skip), [table.rows, table.lanes])
    if settings.streams and "is_init" not in flags:
        require_end_flags(flags, keys, "history")
    if settings.spans and "is_init" not in flags:
        require_end_flags(flags, keys, f"The window {show(settings.spans[0].out)}")
    if settings.looks_ahead:
        check_n_step(table)
        summed_entries(table, settings.sums)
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
