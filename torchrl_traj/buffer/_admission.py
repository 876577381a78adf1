"""What a write must satisfy. Nothing here changes the buffer."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.ring._boundary import CUT, require_end_flags
from torchrl_traj.ring._columns import Groups, Leaves, differs, take_apart, under
from torchrl_traj.ring._intake import check_fits, check_keys
from torchrl_traj.ring._keys import INDEX, STEPS_TO_NEXT, Path, locate, show
from torchrl_traj.ring._ring import Ring
from torchrl_traj.ring._sources import leaves_ring, time_dim_of, time_major
from torchrl_traj.windows._reader import Reader

if TYPE_CHECKING:
    from torchrl_traj.buffer._tape import Tape

_CHECKED_AT_ONCE = 1024


class Write(NamedTuple):
    """``[T, lanes, ...]`` tensors that are ready to be stored."""

    leaves: Leaves
    groups: Groups
    steps: int
    lanes: int
    cut: Tensor | None = None
    start: Tensor | None = None
    waiting: Tensor | None = None  # by lane, afterwards: the next step starts an episode


def time_of_write(data: TensorDictBase, num_envs: int | None) -> int:
    dim = time_dim_of(data)
    if dim is not None:
        return dim
    if data.ndim == 1 and num_envs == 1:
        return 0
    raise ValueError(
        f"extend got data of shape {list(data.shape)}, but needs [B, T]. For one step of each "
        "environment use add. For the steps of one environment, name the dim with "
        'data.refine_names("time"), or build the buffer with num_envs=1.'
    )


def tensors_of_write(data: TensorDictBase, time_dim: int | None) -> tuple[Leaves, Groups]:
    """The tensors of a write as ``[T, lanes, ...]``. No ``time_dim`` means a single step."""
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"A TrajectoryBuffer stores TensorDicts, got {type(data).__name__}.")
    try:
        leaves, groups, others = take_apart(data)
    except RuntimeError as error:
        raise ValueError(f"The entries of this lazy stack differ in shape: {error}") from error
    if others:
        names = ", ".join(map(show, others))
        raise TypeError(
            f"A TrajectoryBuffer stores tensors, but {names} is a non-tensor entry. Encode it as "
            f"numbers, or leave it out with data.exclude({names})."
        )
    _check_lazy_keys(data)
    leaves.pop(INDEX, None)  # Sampling writes it, and stock buffers leave it in their input.
    batch = data.batch_size
    if not batch.numel() or not leaves:
        raise ValueError(f"A write needs at least one step and one tensor, got {list(batch)}.")
    if time_dim is None:
        lanes, rank = batch.numel(), len(batch)
        return {p: x.detach().reshape(1, lanes, *x.shape[rank:]) for p, x in leaves.items()}, groups
    return {p: time_major(x.detach(), batch, time_dim) for p, x in leaves.items()}, groups


def _check_lazy_keys(data: TensorDictBase) -> None:
    """A lazy stack hides the keys that only some of its members have."""
    members = getattr(data, "tensordicts", None)
    if members:
        keys = [set(member.keys(True, True)) for member in members]
        partial = set.union(*keys) - set.intersection(*keys)
        if partial:
            raise ValueError(
                f"Only some steps of this lazy stack have {', '.join(sorted(map(repr, partial)))}. "
                "Give every step the same keys, or exclude these."
            )


def admit(
    tape: Tape,
    leaves: Leaves,
    groups: Groups,
    waiting: Tensor | bool,
    start: Tensor | None = None,
    verify: bool = False,
) -> Write:
    """Checks a write against the tape, and parts it from what the tape rebuilds.

    Args:
        waiting: by lane, whether the first unmasked step starts an episode.
        start: the episode starts, if they are known already.
        verify: compare the windows that it carries with rebuilt ones.
    """
    steps, lanes = next(iter(leaves.values())).shape[:2]
    _check_size(tape, steps, lanes)
    leaves = dict(leaves)
    cut = leaves.pop(CUT).reshape(steps, lanes) != 0 if CUT in leaves else None
    after = None
    if tape.streams or tape.columns is None:
        ring = leaves_ring(leaves, groups, tape.keys)
        reader = Reader(ring.columns, tape.streams)
        leaves = {path: leaves[path] for path in reader.stored}
        if tape.columns is None:
            _check_first(tape, ring, leaves)
    if tape.columns is not None:
        check_keys(leaves, tape.columns.paths(), tape.optional)
        for path, leaf in leaves.items():
            check_fits(path, leaf, tape.columns.like(path), 2, 2)
    if tape.streams:
        lanes_waiting = torch.as_tensor(waiting).to(ring.device).expand(lanes)
        after = ring.mark_starts(lanes_waiting)
        if start is not None:
            ring.marks["start"] = start.reshape(-1)
        if cut is not None:
            ring.marks["cut"] = cut.reshape(-1)
        start = ring.marks["start"].view(steps, lanes) if "start" in ring.marks else None
        if verify:
            ring.reach = tape.reach
            _check_windows(ring, reader)
    return Write(leaves, groups, steps, lanes, cut, start if tape.streams else None, after)


def _check_size(tape: Tape, steps: int, lanes: int) -> None:
    expected = tape.lanes or tape.num_envs
    if expected and lanes != expected:
        raise ValueError(
            f"The write has {lanes} lanes, but this buffer holds {expected}. Pass data shaped "
            f"[{expected}, T]; if yours is [T, {expected}], transpose it."
        )
    capacity = tape.storage.max_size
    rows = -(-capacity // lanes)
    if steps > rows:
        raise ValueError(
            f"The write has {steps * lanes} steps ({lanes} lanes of {steps}), but capacity is "
            f"{capacity}. Raise capacity, or write fewer steps at a time."
        )
    if rows <= tape.reach:
        raise ValueError(
            f"capacity={capacity} holds {rows} steps for each of {lanes} lanes, but the history "
            f"windows reach {tape.reach} steps back. Raise capacity to at least "
            f"{(tape.reach + 1) * lanes}."
        )


def once_paths(store_once: list[Path], paths: list[Path]) -> list[Path]:
    """The tensors that ``store_once`` names, as their paths under "next"."""
    return [("next", *path) for path in under(paths, store_once)]


def _check_first(tape: Tape, ring: Ring, leaves: Leaves) -> None:
    flags = ring.flag_paths
    locate(tape.keys, "reward", ring.columns.has)
    if tape.streams and "is_init" not in flags:
        require_end_flags(flags, tape.keys, "history")
    if tape.looks_ahead:
        require_end_flags(flags, tape.keys, "n_step")
        if STEPS_TO_NEXT in leaves:
            raise ValueError("n_step needs one-step transitions, but got 'steps_to_next_obs'.")
    for key in tape.store_once:
        for twin in once_paths([key], list(leaves)) or [("next", *key)]:
            absent = [path for path in (twin[1:], twin) if path not in leaves]
            if absent:
                raise KeyError(
                    f"store_once names {show(key)}, but the data has no {show(absent[0])}."
                )
            if twin in flags.values():
                raise ValueError(f"store_once is for observations, but {show(twin)} is a flag.")
            here, there = [(list(leaves[p].shape[2:]), leaves[p].dtype) for p in (twin[1:], twin)]
            if here != there:
                raise ValueError(
                    f"store_once needs {show(twin[1:])} and {show(twin)} alike, got {here} and "
                    f"{there}. Convert one of them."
                )


def _check_windows(ring: Ring, reader: Reader) -> None:
    """The windows that the policy saw must be the ones that will be rebuilt."""
    written = [path for path in reader.windows if ring.columns.has(path)]
    for steps in ring.usable().nonzero().view(-1).split(_CHECKED_AT_ONCE) if written else ():
        rows, lanes = ring.coordinates(steps)
        for path, rebuilt in reader.read(ring, steps, written).items():
            seen = ring.columns.leaves[path][rows, lanes]
            if seen.shape != rebuilt.shape or seen.dtype != rebuilt.dtype:
                fault = (
                    f"is {seen.dtype} {list(seen.shape[1:])}, but would be rebuilt as "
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
