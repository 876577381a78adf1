"""``Write``, the tensors of one ``add`` or ``extend``, and the checks that they must pass.

Nothing in this file changes the store. A *lane* holds the steps of one environment.
"""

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
    """The tensors of one write, laid out as the caller gave them, with leading ``batch`` dims."""

    leaves: Leaves
    groups: Groups
    batch: torch.Size
    time_dim: int | None  # It is None for a single step of each lane.
    # These are the strings of the entries that ``groups`` marks as text, by their hashes.
    strings: Strings = MappingProxyType({})
    flat_lanes: int = 1  # A 1-D batch has so many lanes, one after the other.

    @property
    def steps(self) -> int:
        return 1 if self.time_dim is None else self.batch[self.time_dim] // self.flat_lanes

    @property
    def lanes(self) -> int:
        return self.batch.numel() // self.steps

    def grid(self, path: Path) -> Tensor:
        """Returns an entry shaped ``[steps, lanes, ...]``."""
        x = self.leaves[path].detach()
        if self.time_dim is None:
            return x.reshape(1, self.lanes, *x.shape[len(self.batch) :])
        if self.flat_lanes > 1:
            return x.unflatten(0, (self.flat_lanes, -1)).transpose(0, 1)
        return time_major(x, self.batch, self.time_dim)

    def copied(self) -> Write:
        """Returns the same write, with each tensor copied into memory of its own."""
        return self._replace(leaves={path: own_copy(x) for path, x in self.leaves.items()})

    def ring(self, settings: Settings) -> Ring:
        """Returns these steps as a ``Ring``, so that they can be checked before they are stored."""
        leaves = {path: self.grid(path) for path in self.leaves}
        return rollout_ring(
            leaves, self.groups, settings.keys, settings.streams, settings.offset_windows
        )


def time_of_write(data: TensorDictBase, num_envs: int | None) -> int:
    """Returns the dim of time in the data of an ``extend``. Raises if it has none."""
    dim = time_dim_of(data)
    if dim is not None:
        return dim
    if data.ndim == 1 and num_envs is not None:
        return 0
    raise ValueError(
        f"extend got data of shape {list(data.shape)}, but needs [B, T]. For one step of each "
        "environment, use add. For the steps of one environment, name the dim with "
        'data.refine_names("time"). For a flattened batch, such as the Trainers of TorchRL write, '
        "build the buffer with num_envs=<your number of environments>."
    )


def write_of(data: TensorDictBase, time_dim: int | None, keys: Keys) -> Write:
    """Takes a TensorDict apart into a checked ``Write``, in which text is replaced by hashes."""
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
            f"A TrajectoryBuffer stores tensors and text, but {names} is a non-tensor entry that "
            "does not hold one str for each step. Encode it as a tensor, or drop it with "
            f"data.exclude({names})."
        )
    return checked_write(Write(leaves, groups, data.batch_size, time_dim, strings), keys)


def checked_write(write: Write, keys: Keys) -> Write:
    """Removes the entries that sampling adds to a batch, and refuses what cannot be stored."""
    leaves, batch = write.leaves, write.batch
    # TorchRL's own buffers also leave an index in the data that they are given.
    was_drawn = leaves.pop(INDEX, None) is not None
    serial = path_or_none(keys, "index_serial")
    if was_drawn:
        leaves.pop(WEIGHT, None)
    if serial and leaves.pop(serial, None) is not None and not was_drawn:
        raise ValueError(
            f"The data has an entry {show(serial)}, but the buffer adds an entry of that name to "
            "each batch. To store yours, pass Keys(index_serial=None). If it came from a sampled "
            "batch, exclude it."
        )
    if not batch.numel() or not leaves:
        raise ValueError(
            f"A write needs at least one step and one tensor, but the data has shape {list(batch)} "
            f"and {len(leaves)} tensors."
        )
    for path, x in leaves.items():
        if x.layout is not torch.strided or x.is_meta or x.is_nested or x.is_quantized:
            raise TypeError(
                f"A TrajectoryBuffer stores dense tensors that hold values, but {show(path)} is "
                "sparse, nested, quantized or on the meta device. Convert it, or leave it out."
            )
    return write


def _check_lazy_keys(data: TensorDictBase) -> None:
    """Raises if the members of a lazy stack differ in their keys, which the stack would hide."""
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
    """Raises if a write has the wrong number of lanes, or the capacity is too small.

    The capacity must hold the write, and more rows than the history windows look back.

    Args:
        known_lanes: the number of lanes that the storage has, or None if it is not allocated.
        has_episodes: whether ``add_episodes`` has written to the buffer.
    """
    steps, lanes, expected = write.steps, write.lanes, known_lanes or settings.num_envs
    if expected and lanes != expected:
        advice = f"Pass data shaped [{expected}, T]; if yours is [T, {expected}], transpose it."
        if settings.keys.mask and as_path(settings.keys.mask) in write.leaves:
            advice += " If each row is an episode, as with split_trajs=True, use add_episodes."
        if has_episodes and settings.num_envs is None:
            advice = (
                "That number was chosen when episodes were added. To write rollouts to the buffer "
                f"as well, build it with num_envs={lanes}."
            )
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
    """Raises if the columns of a first write lack something that the buffer's settings need."""
    flags, keys = table.flag_paths, settings.keys
    locate(keys, "reward", table.has)
    require_observations(table.stored, keys)
    if skip := skip_path(keys, table.has):
        skip_flags(skip, table.template(skip), [table.rows, table.lanes])
    if settings.streams and "is_init" not in flags:
        require_end_flags(flags, keys, "history")
    if settings.offset_windows and "is_init" not in flags:
        require_end_flags(flags, keys, f"The window {show(settings.offset_windows[0].out)}")
    if settings.looks_ahead:
        check_n_step(table)
        summed_entries(table, settings.sums)
    for target in settings.targets:
        check_target(table, target, settings.looks_ahead)
    for key in settings.store_once:
        if key in table.windows:
            raise KeyError(
                f"store_once names {show(key)}, which is a window and so is never stored. Name the "
                "entry that the window is made of."
            )
        for path in under(table.stored, [key]) or [key]:
            next_path = ("next", *path)
            if absent := [p for p in (path, next_path) if p not in table.stored]:
                raise KeyError(
                    f"store_once names {show(key)}, but the data has no {show(absent[0])}. It "
                    "needs both the entry and its next entry. Add the missing one, or remove the "
                    "key from store_once."
                )
            if next_path in flags.values() or path in flags.values():
                raise ValueError(
                    f"store_once is for observations, but {show(next_path)} is a flag. Remove it "
                    "from store_once."
                )
            here, there = [
                (list(table.template(p).shape[2:]), table.template(p).dtype)
                for p in (path, next_path)
            ]
            if here != there:
                raise ValueError(
                    f"store_once needs {show(path)} and {show(next_path)} alike in shape and "
                    f"dtype, but they have {here} and {there}. Convert one of them."
                )


def check_windows(ring: Ring) -> None:
    """Raises if the history windows in a write differ from those that the buffer would rebuild.

    The written windows are the ones that the policy saw, and they are not stored.
    """
    table = ring.table
    written = [path for path in table.windows if table.has(path)]
    if not written:
        return
    for steps in ring.usable().nonzero().view(-1).split(_CHECKED_AT_ONCE):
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
                "put its transform after those that change the entries that it stacks, and keep "
                "is_init in the data."
            )


def check_texts(given: Collection[Path], groups: Groups, stored: Collection[Path]) -> None:
    """Raises unless the ``given`` entries are text exactly where the ``stored`` ones are."""
    if mismatched := {*texts_of(groups)}.symmetric_difference(stored).intersection(given):
        path = next(iter(mismatched))
        now, earlier = ("a tensor", "text") if path in stored else ("text", "a tensor")
        raise TypeError(f"{show(path)} is {now}, but earlier steps have {earlier}. Convert it.")
