"""``statistics``, which computes the mean, spread, extremes and quantiles of entries."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_traj.checks import zero_to_one
from torchrl_traj.kernels import plain
from torchrl_traj.keys import Key, Keys, Path, as_path, show
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.view import View, call_with_buffer
from torchrl_traj.subject import Subject, examine, is_empty
from torchrl_traj.tensors import take_apart, under

_NUMBERS_AT_ONCE = 1 << 18


class _Moments(NamedTuple):
    steps: int
    mean: Tensor
    squares: Tensor  # This is the sum of squared distances from the mean.
    least: Tensor
    greatest: Tensor


def statistics(
    data: Subject, *entries: Key, keys: Keys | None = None, quantiles: Iterable[float] = ()
) -> TensorDictBase:
    """Returns the mean, standard deviation, minimum and maximum of entries over unmasked steps.

    They are computed in float64, in one pass that reads a few megabytes at a time.

    For a stored entry, the stored values are used, before any transform, which is what a normalizer
    needs. You may also name an entry that only a ``TrajectoryBuffer``'s ``dataset()`` gives, such
    as a window or the output of a transform. Its statistics are taken over the steps of that
    dataset.

    Args:
        data: a ``[B, T]`` rollout, a replay buffer over a tensor storage, or a ``Recorder``.
        *entries: the keys of tensors or of groups. By default, all stored floating-point entries
            are used.
        keys: the names of the data's entries. By default, a ``TrajectoryBuffer``'s own are used.
        quantiles: probabilities from 0 to 1. If any are given, each result also has ``quantiles``,
            shaped ``[len(quantiles), *entry]`` and equal to NumPy's. To compute them, each entry in
            turn is held in memory.

    Returns:
        A TensorDict in which ``stats[entry]`` has ``mean``, ``std``, ``min`` and ``max``, each
        shaped like the entry of one step. They are float32 unless the entry is float64. ``std``
        divides by n − 1, as PyTorch's does.

    Example:
        >>> stats = statistics(rollout(lanes=1, steps=3), "observation")  # observations 1, 2, 3
        >>> stats["observation"]["mean"], stats["observation"]["std"]
        (tensor([2.]), tensor([1.]))
    """
    if is_empty(data):
        raise ValueError(f"statistics got an empty {type(data).__name__}. Write to it first.")
    if not isinstance(quantiles, Iterable):
        raise TypeError(
            "quantiles must be a sequence of probabilities, such as (0.01, 0.99), got "
            f"{quantiles!r}."
        )
    shares = [zero_to_one("Each of quantiles", share) for share in quantiles]
    paths = list(map(as_path, entries))
    result, not_stored = examine(data, keys, partial(_of_stored_entries, paths, shares))
    if not_stored:
        result.update(call_with_buffer(data, _of_dataset, not_stored, shares))
    return result


def _of_stored_entries(
    entries: Sequence[Path], shares: list[float], view: View
) -> tuple[TensorDictBase, list[Path]]:
    """Returns the statistics of the stored entries, and the requested keys that are not stored."""
    ring, table = view.ring, view.ring.table
    numeric = [path for path in table.stored if path not in table.texts]
    not_stored = [entry for entry in entries if not under(numeric, [entry])]
    if not_stored and not isinstance(view.store, OwnStore):
        raise _no_such_entry(not_stored[0], numeric)
    floating = [path for path in numeric if table.template(path).is_floating_point()]
    real = ring.by_time(ring.ages().age).view(-1) >= 0
    if not real.any():
        raise ValueError(f"statistics needs an unmasked step, but all {ring.size} are masked.")
    result = TensorDict(device=ring.device)
    for path in under(numeric, entries) if entries else floating:
        summary = _Summary(path, shares)
        size = _steps_at_once(table.template(path).shape[2:].numel())
        for start in range(0, ring.size, size):
            chosen = real[start : start + size]
            if chosen.any():
                x = ring.column(path, start, start + len(chosen))
                summary.add(x if chosen.all() else plain.rows_of(x, chosen.nonzero().view(-1)))
        result.set(path, summary.figures())
    return result, not_stored


def _of_dataset(buffer: Any, entries: Sequence[Path], shares: list[float]) -> TensorDictBase:
    """Returns the statistics of entries of a ``TrajectoryBuffer``'s dataset, read in one pass."""
    dataset = buffer.dataset()
    first = take_apart(dataset.__getitems__([0]))[0]
    for entry in entries:
        if not under(first, [entry]):
            raise _no_such_entry(entry, first)
    summaries = {path: _Summary(path, shares) for path in under(first, entries)}
    size = _steps_at_once(sum(x.numel() for x in first.values()))
    for start in range(0, len(dataset), size):
        batch = dataset.__getitems__(np.arange(start, min(start + size, len(dataset))))
        for path, summary in summaries.items():
            summary.add(batch.get(path).detach())
    return TensorDict({path: summary.figures() for path, summary in summaries.items()})


def _steps_at_once(numbers_in_a_step: int) -> int:
    return max(_NUMBERS_AT_ONCE // max(numbers_in_a_step, 1), 1)


def _no_such_entry(entry: Path, known: Iterable[Path]) -> KeyError:
    return KeyError(
        f"statistics needs a numeric entry, but {show(entry)} is none of those that the data has: "
        f"{', '.join(map(show, known))}."
    )


class _Summary:
    """Accumulates the statistics of one entry, from a few steps at a time."""

    def __init__(self, path: Path, shares: list[float]) -> None:
        self._path, self._shares = path, shares
        self._moments: _Moments | None = None
        self._values: list[Tensor] = []  # The values are kept only to compute quantiles.
        self._dtype = torch.float32

    def add(self, steps: Tensor) -> None:
        if steps.is_complex():
            raise TypeError(f"statistics needs real numbers, but {show(self._path)} is complex.")
        if steps.dtype is torch.float64:
            self._dtype = torch.float64
        x = steps.double()
        mean = x.mean(0)
        part = _Moments(len(x), mean, (x - mean).square_().sum(0), x.amin(0), x.amax(0))
        self._moments = part if self._moments is None else _merged(self._moments, part)
        if self._shares:
            self._values.append(steps.cpu())

    def figures(self) -> TensorDictBase:
        found = self._moments
        assert found is not None
        std = (found.squares / max(found.steps - 1, 1)).sqrt()
        figures = {"mean": found.mean, "std": std, "min": found.least, "max": found.greatest}
        if self._shares:
            values = torch.cat(self._values).double().numpy()
            quantiles = np.quantile(values, self._shares, axis=0, overwrite_input=True)
            figures["quantiles"] = torch.as_tensor(quantiles, device=std.device)
        return TensorDict({name: x.to(self._dtype) for name, x in figures.items()})


def _merged(a: _Moments, b: _Moments) -> _Moments:
    """Combines the moments of two sets of steps.

    This is the update of Chan, Golub and LeVeque (1979), which stays accurate for large means.
    """
    steps, gap = a.steps + b.steps, b.mean - a.mean
    return _Moments(
        steps=steps,
        mean=a.mean + gap * (b.steps / steps),
        squares=a.squares + b.squares + gap**2 * (a.steps * b.steps / steps),
        least=a.least.minimum(b.least),
        greatest=a.greatest.maximum(b.greatest),
    )
