"""``statistics``: moments and extremes of entries, in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_traj.inspection._subject import Subject, examine, is_empty
from torchrl_traj.schema import Key, Keys, Path, as_path, show, under
from torchrl_traj.store import View
from torchrl_traj.timeline import Ring

_NUMBERS_AT_ONCE = 1 << 18


class _Moments(NamedTuple):
    steps: int
    mean: Tensor
    squares: Tensor  # the sum of squared distances from the mean
    least: Tensor
    greatest: Tensor


def statistics(data: Subject, *entries: Key, keys: Keys | None = None) -> TensorDictBase:
    """``stats[entry]`` has ``mean``, ``std``, ``min`` and ``max`` over the unmasked steps.

    Each is shaped like one step's entry. They are worked out in float64, a few megabytes at a
    time, and given in float32 unless the entry is float64. ``std`` divides by n − 1, as PyTorch's
    does. A buffer's transforms do not run.

    Args:
        data: a ``[B, T]`` rollout, a replay buffer over a tensor storage, or a ``Recorder``.
        *entries: keys of tensors, or of groups; by default, all that are floating-point.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

    Example:
        >>> stats = statistics(rollout(lanes=1, steps=3), "observation")  # observations 1, 2, 3
        >>> stats["observation"]["mean"], stats["observation"]["std"]
        (tensor([2.]), tensor([1.]))
    """
    if is_empty(data):
        raise ValueError(f"statistics got an empty {type(data).__name__}. Write to it first.")
    return examine(data, keys, partial(_statistics, list(map(as_path, entries))))


def _statistics(entries: Sequence[Path], view: View) -> TensorDictBase:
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
