"""Helpers that the readers share for splitting nested dicts of arrays into episodes.

An episode's *stop* is the index of the row after its last one, as in a Python slice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchrl_traj.datasets.reader import Episode

# A dict of arrays, possibly nested. An array that is still in its file works too, if it has a
# ``shape`` and a ``dtype``, and slicing it gives a NumPy array.
Columns = Mapping[str, Any]
_BLOCK_BYTES = 1 << 24


def each_array(function: Callable[..., Any], *columns: Any) -> Any:
    """Applies ``function`` to the arrays that have the same name in each of ``columns``."""
    if not isinstance(columns[0], Mapping):
        return function(*columns)
    names = columns[0].keys()  # Iterating over a TensorDict itself would give its rows.
    return {name: each_array(function, *[x[name] for x in columns]) for name in names}


def named_arrays(columns: Columns, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each array with its name. A nested array is named like "group/name"."""
    for name, x in columns.items():
        if isinstance(x, Mapping):
            yield from named_arrays(x, f"{prefix}{name}/")
        else:
            yield prefix + name, x


def as_numpy(x: Any) -> np.ndarray:
    return x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x)


def rows(columns: Any, which: slice | int) -> Any:
    """Indexes the first axis of every array with ``which``."""
    return each_array(lambda x: x[which], columns)


def count_rows(columns: Columns) -> int:
    """Returns the number of rows, and raises unless it is the same in every array."""
    counts = {name: x.shape[0] for name, x in named_arrays(columns)}
    if len(set(counts.values())) != 1:
        raise ValueError(f"All arrays must have the same number of rows, but they have {counts}.")
    return next(iter(counts.values()))


def flags(name: str, x: Any) -> np.ndarray:
    """Returns an array of 0s and 1s as one bool for each row. ``name`` is used in the error."""
    x = np.asarray(x).reshape(len(x))
    if x.dtype != bool and not np.isin(x, (0, 1)).all():
        raise ValueError(f"{name!r} must be 0 or 1 in every row.")
    return x.astype(bool)


def last_flag(name: str, x: Any) -> bool:
    """Returns whether an episode's last row has the flag. Raises if it is set and later unset."""
    found = flags(name, x)
    if (found[:-1] > found[1:]).any():
        raise ValueError(
            f"An episode goes on after its row {found.argmax()}, although {name!r} marks that row "
            "as its end. Split the episode there, or correct the flag."
        )
    return bool(found[-1])


def ending(steps: int, terminated: bool) -> Episode:
    """Returns the end flags of an episode whose last step is terminated, or else truncated."""
    is_last = np.arange(steps) == steps - 1
    return {"terminated": is_last & bool(terminated), "truncated": is_last & (not terminated)}


def stops_after(is_last: np.ndarray) -> np.ndarray:
    """Returns each episode's stop. Any rows after the last True count as one more episode."""
    return np.flatnonzero(np.append(is_last[:-1], len(is_last) > 0)) + 1


def lengths_of(stops: np.ndarray) -> list[int]:
    return np.diff(stops, prepend=0).tolist()


def split(columns: Columns, stops: np.ndarray) -> Iterator[Episode]:
    """Yields the episodes that end at ``stops``, reading about 16 MB of whole ones at a time."""
    row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for _, x in named_arrays(columns))
    block_rows = _BLOCK_BYTES // max(row_bytes, 1)
    start = block_start = block_stop = 0
    for stop in stops.tolist():
        if stop > block_stop:
            last_that_fits = stops[max(int(stops.searchsorted(start + block_rows, "right")) - 1, 0)]
            block_start, block_stop = start, max(stop, int(last_that_fits))
            block = rows(columns, slice(block_start, block_stop))
        if stop > start:
            yield rows(block, slice(start - block_start, stop - block_start))
        start = stop


def jumps(observations: Any, next_observations: Any) -> np.ndarray:
    """Returns whether each row's next observation differs from the following row's observation."""

    def differs(present: np.ndarray, following: np.ndarray) -> np.ndarray:
        # One array may be a rounded copy of the other, so compare them in the smaller dtype.
        dtype = min(present.dtype, following.dtype, key=lambda x: x.itemsize)
        a, b = [x.astype(dtype, copy=False).reshape(len(x), -1) for x in (present, following)]
        found = np.append((a[1:] != b[:-1]).any(1), False)
        # Check these rows again, because a NaN in a next observation is not a difference.
        for row in np.flatnonzero(found):
            found[row] = ((a[row + 1] != b[row]) & (b[row] == b[row])).any()
        return found

    found = each_array(differs, {"": observations}, {"": next_observations})
    return np.any([x for _, x in named_arrays(found)], axis=0)


class Source:
    """Wraps a user's iterable, and raises on a second pass if it is an iterator that is used up."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items, self._was_read = items, False

    def __iter__(self) -> Iterator[Any]:
        if self._was_read and isinstance(self._items, Iterator):
            raise RuntimeError(
                "This reader was given an iterator, which has been read already. To read the "
                "episodes twice, give it a list or a dataset."
            )
        self._was_read = True
        return iter(self._items)
