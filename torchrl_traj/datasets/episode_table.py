"""``episode_table``: one row for each segment of a buffer or a rollout."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_traj.kernels.operands import DONE, START, TERMINATED
from torchrl_traj.keys import Key, Keys, Path, as_path, locate, show
from torchrl_traj.ring.ring import Ring
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.view import View, call_with_buffer
from torchrl_traj.subject import Subject, examine, is_empty
from torchrl_traj.tensors import Leaves, under


class Segments(NamedTuple):
    """Each field has one entry for each segment."""

    first: Tensor  # step
    length: Tensor
    done: Tensor
    terminated: Tensor
    whole: Tensor
    returns: Tensor | None  # in float64; None if there is no reward


def episode_table(data: Subject, *entries: Key, keys: Keys | None = None) -> TensorDictBase:
    """A row for each segment, in the order of ``episodes``.

    The entries are ``length``, ``return`` (undiscounted; one for each agent, if they have their own
    rewards), ``terminated``, ``whole`` (its start and its end are both held), and each text entry
    at the segment's first step.

    Args:
        data: a ``[B, T]`` rollout, a replay buffer over a tensor storage, or a ``Recorder``.
        *entries: keys of more entries or groups to give, at each segment's first step. They may
            be windows, or results of a ``TrajectoryBuffer``'s transforms.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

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
                raise KeyError(f"Neither the buffer nor its transforms have {show(entry)}.")
        table.update(first_steps.select(*not_stored))
    return table


def _batch_at(buffer: Any, steps: Tensor) -> TensorDictBase:
    return buffer.dataset().at_steps(steps, unchecked=True)


def _table(entries: Sequence[Path], view: View) -> tuple[TensorDictBase, list[Path], Tensor]:
    """The table; the entries that only a buffer's transforms could give; and each first step."""
    ring, found = view.ring, segments(view.ring)
    table, count = ring.table, len(found.first)
    leaves: Leaves = {
        ("length",): found.length,
        ("terminated",): found.terminated,
        ("whole",): found.whole,
    }
    if (reward := locate(ring.keys, "reward", table.has)) and found.returns is not None:
        returns = found.returns.to(torch.promote_types(table.like(reward).dtype, torch.float32))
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
            raise ValueError(f"episode_table has its own {path[0]!r}. Rename {show(path)}.")
    if paths and count:
        leaves |= ring.read(found.first, paths)
    result = ring.assembled(leaves, [count])
    for path, entry in others.items():
        result.set(path, entry)
    return result, not_stored, found.first


def segments(ring: Ring) -> Segments:
    first, length = ring.segments()
    held, last = ring.held(), first + (length - 1) * ring.lanes
    done, terminated = held.marked(last, DONE), held.marked(last, TERMINATED)
    whole = are_whole(ring, first, last)
    return Segments(first, length, done, terminated, whole, _returns(ring, first, length))


def are_whole(ring: Ring, first: Tensor, last: Tensor) -> Tensor:
    """Whether the segments with these first and last steps have an episode's start and its end."""
    held = ring.held()
    whole = held.marked(last, DONE) & held.marked(first, START)
    if not ring.table.keeps_marks and "is_init" not in ring.table.flag_paths:
        whole &= (first >= ring.lanes) | _begins_episodes(ring)[first % ring.lanes]
    return whole


def _begins_episodes(ring: Ring) -> Tensor:
    """By lane, whether a rollout without ``is_init`` can be taken to begin with an episode."""
    if ring.table.has(("step_count",)):
        return ring.column(("step_count",), 0, ring.lanes).reshape(ring.lanes, -1)[:, 0] == 0
    # A collector's rollouts begin anywhere.
    return torch.full([ring.lanes], "traj_ids" not in ring.table.flag_paths, device=ring.device)


def _returns(ring: Ring, first: Tensor, length: Tensor) -> Tensor | None:
    """Each segment is summed apart, so that a NaN spoils no other's return."""
    if (path := locate(ring.keys, "reward", ring.table.has)) is None:
        return None
    rewards = ring.column(path).unflatten(0, (ring.length, ring.lanes)).transpose(0, 1)
    by_lane = rewards.to(torch.float64, memory_format=torch.contiguous_format).flatten(0, 1)
    if not len(first):
        return by_lane[:0]
    begin, order = (first % ring.lanes * ring.length + first // ring.lanes).sort()
    edges = torch.stack([begin, begin + length[order]], 1).view(-1)  # Every other span is a gap.
    sums = torch.segment_reduce(by_lane, "sum", offsets=edges, unsafe=True, initial=0)[::2]
    return torch.empty_like(sums).index_copy_(0, order, sums)
