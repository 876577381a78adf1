"""Figures of a dataset: ``episode_table`` and ``statistics``."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_traj.checks import unit
from torchrl_traj.inspection.subject import Subject, examine, is_empty
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.operands import DONE, START, TERMINATED
from torchrl_traj.keys import Key, Keys, Path, as_path, locate, show
from torchrl_traj.ring.ring import Ring
from torchrl_traj.store.view import View
from torchrl_traj.tensors import Leaves, under

# episode_table: one row for each segment.


class Segments(NamedTuple):
    """Each field has one entry for each segment."""

    first: Tensor  # step
    length: Tensor
    done: Tensor
    terminated: Tensor
    whole: Tensor
    returns: Tensor | None  # in float64; None if there is no reward


def episode_table(data: Subject, *, keys: Keys | None = None) -> TensorDictBase:
    """A row for each segment, in the order of ``episodes``. It reads no observation.

    The entries are ``length``, ``return`` (undiscounted; one for each agent, if they have their own
    rewards), ``terminated``, ``whole`` (its start and its end are both held), and each text entry
    at the segment's first step.

    Args:
        data: a ``[B, T]`` rollout, a replay buffer over a tensor storage, or a ``Recorder``.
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
    return examine(data, keys, _table)


def _table(view: View) -> TensorDictBase:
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
    for path in [*table.texts, *others]:
        if path[:1] in leaves:
            raise ValueError(
                f"episode_table has its own {path[0]!r}. Rename the text {show(path)}."
            )
    if table.texts and count:
        leaves |= ring.read(found.first, table.texts)
    result = ring.assembled(leaves, [count])
    for path, entry in others.items():
        result.set(path, entry)
    return result


def segments(ring: Ring) -> Segments:
    first, length = ring.segments()
    held, last = ring.held(), first + (length - 1) * ring.lanes
    done = held.marked(last, DONE)
    whole = done & held.marked(first, START)
    if not ring.table.keeps_marks and "is_init" not in ring.table.flag_paths:
        whole &= (first >= ring.lanes) | _begins_episodes(ring)[first % ring.lanes]
    terminated = held.marked(last, TERMINATED)
    return Segments(first, length, done, terminated, whole, _returns(ring, first, length))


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


# statistics: moments and extremes of entries, in one pass.

_NUMBERS_AT_ONCE = 1 << 18


class _Moments(NamedTuple):
    steps: int
    mean: Tensor
    squares: Tensor  # the sum of squared distances from the mean
    least: Tensor
    greatest: Tensor


def statistics(
    data: Subject, *entries: Key, keys: Keys | None = None, quantiles: Iterable[float] = ()
) -> TensorDictBase:
    """``stats[entry]`` has ``mean``, ``std``, ``min`` and ``max`` over the unmasked steps.

    Each is shaped like one step's entry. They are worked out in float64, a few megabytes at a
    time, and given in float32 unless the entry is float64. ``std`` divides by n − 1, as PyTorch's
    does. A buffer's transforms do not run.

    Args:
        data: a ``[B, T]`` rollout, a replay buffer over a tensor storage, or a ``Recorder``.
        *entries: keys of tensors, or of groups; by default, all that are floating-point.
        keys: entry names; by default the ``TrajectoryBuffer``'s.
        quantiles: shares from 0 to 1. They add ``quantiles``, shaped ``[len(quantiles), *entry]``
            and equal to NumPy's. For these, each entry in turn is held in memory.

    Example:
        >>> stats = statistics(rollout(lanes=1, steps=3), "observation")  # observations 1, 2, 3
        >>> stats["observation"]["mean"], stats["observation"]["std"]
        (tensor([2.]), tensor([1.]))
    """
    if is_empty(data):
        raise ValueError(f"statistics got an empty {type(data).__name__}. Write to it first.")
    if not isinstance(quantiles, Iterable):
        raise TypeError(f"quantiles must list its shares, such as (0.01, 0.99), got {quantiles!r}.")
    shares = [unit("Each of quantiles", share) for share in quantiles]
    return examine(data, keys, partial(_statistics, list(map(as_path, entries)), shares))


def _statistics(entries: Sequence[Path], shares: list[float], view: View) -> TensorDictBase:
    ring, table = view.ring, view.ring.table
    numeric = [path for path in table.stored if path not in table.texts]
    for entry in entries:
        if not under(numeric, [entry]):
            raise KeyError(
                f"statistics needs stored numbers, but {show(entry)} is none of "
                f"{', '.join(map(show, numeric))}."
            )
    floating = [path for path in numeric if table.like(path).is_floating_point()]
    real = ring.by_time(ring.ages().age).view(-1) >= 0
    if not real.any():
        raise ValueError(f"statistics needs an unmasked step, but all {ring.size} are masked.")
    result = TensorDict(device=ring.device)
    for path in under(numeric, entries) if entries else floating:
        found = _scanned(ring, path, real)
        std = (found.squares / max(found.steps - 1, 1)).sqrt()
        figures = {"mean": found.mean, "std": std, "min": found.least, "max": found.greatest}
        if shares:
            numbers = (
                plain.rows_of(ring.column(path), real.nonzero().view(-1)).cpu().double().numpy()
            )
            quantiles = np.quantile(numbers, shares, axis=0, overwrite_input=True)
            figures["quantiles"] = torch.from_numpy(quantiles).to(ring.device)
        dtype = torch.float64 if table.like(path).dtype is torch.float64 else torch.float32
        result.set(path, TensorDict({name: x.to(dtype) for name, x in figures.items()}))
    return result


def _scanned(ring: Ring, path: Path, real: Tensor) -> _Moments:
    like, total = ring.table.like(path), None
    if like.is_complex():
        raise TypeError(f"statistics needs real numbers, but {show(path)} is complex.")
    size = max(_NUMBERS_AT_ONCE // max(like.shape[2:].numel(), 1), 1)
    for start in range(0, ring.size, size):
        chosen = real[start : start + size]
        if not chosen.any():
            continue
        x = ring.column(path, start, start + len(chosen)).double()
        x = x if chosen.all() else x[chosen]
        mean = x.mean(0)
        part = _Moments(len(x), mean, (x - mean).square_().sum(0), x.amin(0), x.amax(0))
        total = part if total is None else _merged(total, part)
    assert total is not None
    return total


def _merged(a: _Moments, b: _Moments) -> _Moments:
    """The update of Chan, Golub and LeVeque (1979), which stays exact far from zero."""
    steps, gap = a.steps + b.steps, b.mean - a.mean
    return _Moments(
        steps=steps,
        mean=a.mean + gap * (b.steps / steps),
        squares=a.squares + b.squares + gap**2 * (a.steps * b.steps / steps),
        least=a.least.minimum(b.least),
        greatest=a.greatest.maximum(b.greatest),
    )
