"""``episode_table``, which summarizes each segment of a buffer or a rollout in one row.

A *segment* is an episode, or the part of one that the data holds. Steps are numbered in time order,
as ``time * lanes + lane``.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_traj.kernels.operands import DONE, TERMINATED
from torchrl_traj.keys import Key, Keys, Path, as_path, locate, show
from torchrl_traj.ring.ring import Ring
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.view import View, call_with_buffer
from torchrl_traj.subject import Subject, examine, is_empty
from torchrl_traj.tensors import Leaves, under


class Segments(NamedTuple):
    """A summary of the segments of some data. Each field has one element for each segment.

    Attributes:
        first: the number of the segment's first step.
        length: its number of steps.
        done: whether its last step is done.
        terminated: whether its last step is terminated.
        whole: whether it includes both the start and the end of its episode.
        returns: its undiscounted sum of rewards, in float64. None if the data has no reward.
    """

    first: Tensor
    length: Tensor
    done: Tensor
    terminated: Tensor
    whole: Tensor
    returns: Tensor | None


def episode_table(data: Subject, *entries: Key, keys: Keys | None = None) -> TensorDictBase:
    """Returns a table with one row for each episode, in the order of ``episodes``.

    If the data holds only a part of an episode, that part gets a row too.

    Args:
        data: a ``[B, T]`` rollout, a replay buffer over a tensor storage, or a ``Recorder``.
        *entries: the keys of further entries or groups to include, each read at the episode's first
            step. They may name windows, or outputs of a ``TrajectoryBuffer``'s transforms.
        keys: the names of the data's entries. By default, a ``TrajectoryBuffer``'s own are used.

    Returns:
        A 1-D TensorDict with ``length``, ``return`` (undiscounted, and one for each agent if agents
        have their own rewards), ``terminated``, ``whole`` (True if the data holds both the
        episode's start and its end), and the value of each text entry at the first step.

    Example:
        >>> dataset = [{"reward": [1, 2], "task": "lift"}, {"reward": [5], "task": "push"}]
        >>> table = episode_table(TrajectoryBuffer.from_episodes(dataset))
        >>> table["length"], table["return"], list(table["task"])
        (tensor([2, 1]), tensor([3., 5.]), ['lift', 'push'])
    """
    if is_empty(data):
        kinds = {"length": torch.int64, "return": torch.float32}
        kinds |= {"terminated": torch.bool, "whole": torch.bool}
        return TensorDict({name: torch.zeros(0, dtype=kind) for name, kind in kinds.items()}, [0])
    table, not_stored, first = examine(data, keys, partial(_table, list(map(as_path, entries))))
    if not_stored:
        first_steps = call_with_buffer(data, _batch_at, first)
        for entry in not_stored:
            if entry not in first_steps:
                raise KeyError(
                    f"episode_table was asked for {show(entry)}, but the buffer does not store "
                    "that key, and its transforms do not add it."
                )
        table.update(first_steps.select(*not_stored))
    return table


def _batch_at(buffer: Any, steps: Tensor) -> TensorDictBase:
    return buffer.dataset().at_steps(steps, unchecked=True)


def _table(entries: Sequence[Path], view: View) -> tuple[TensorDictBase, list[Path], Tensor]:
    """Returns the table, the requested keys that are not stored, and each segment's first step.

    Keys that are not stored can only come from a buffer's transforms, so the caller reads them.
    """
    ring, found = view.ring, segments(view.ring)
    table, count = ring.table, len(found.first)
    leaves: Leaves = {
        ("length",): found.length,
        ("terminated",): found.terminated,
        ("whole",): found.whole,
    }
    if (reward := locate(ring.keys, "reward", table.has)) and found.returns is not None:
        returns = found.returns.to(torch.promote_types(table.template(reward).dtype, torch.float32))
        leaves[("return",)] = returns.squeeze(-1) if returns.ndim > 1 else returns
    others = view.non_tensors(found.first) if count else {}
    not_stored = [x for x in entries if count and not under([*table.paths, *others], [x])]
    if not_stored and not isinstance(view.store, OwnStore):
        raise KeyError(
            f"episode_table was asked for {show(not_stored[0])}, but the data has only "
            f"{', '.join(map(show, table.paths))}."
        )
    paths = under(table.paths, [*table.texts, *entries])
    for path in [*paths, *others]:
        if path[:1] in leaves:
            raise ValueError(
                f"episode_table writes its own {path[0]!r}, which would collide with the data's "
                f"{show(path)}. Rename that entry."
            )
    if paths and count:
        leaves |= ring.read(found.first, paths)
    result = ring.assembled(leaves, [count])
    for path, entry in others.items():
        result.set(path, entry)
    return result, not_stored, found.first


def segments(ring: Ring) -> Segments:
    """Finds the segments of ``ring``, and returns a summary of each."""
    first, length = ring.segments()
    held, last = ring.held(), first + (length - 1) * ring.lanes
    done, terminated = held.marked(last, DONE), held.marked(last, TERMINATED)
    whole = ring.are_whole(first, last)
    return Segments(first, length, done, terminated, whole, _returns(ring, first, length))


def _returns(ring: Ring, first: Tensor, length: Tensor) -> Tensor | None:
    """Returns each segment's sum of rewards, or None if the data has no reward.

    Each segment is summed separately, so that a NaN does not reach the returns of the others.
    """
    if (path := locate(ring.keys, "reward", ring.table.has)) is None:
        return None
    rewards = ring.column(path).unflatten(0, (ring.length, ring.lanes)).transpose(0, 1)
    by_lane = rewards.to(torch.float64, memory_format=torch.contiguous_format).flatten(0, 1)
    if not len(first):
        return by_lane[:0]
    begin, order = (first % ring.lanes * ring.length + first // ring.lanes).sort()
    # The spans between these edges alternate between a segment and the gap after it.
    edges = torch.stack([begin, begin + length[order]], 1).view(-1)
    sums = torch.segment_reduce(by_lane, "sum", offsets=edges, unsafe=True, initial=0)[::2]
    return torch.empty_like(sums).index_copy_(0, order, sums)
