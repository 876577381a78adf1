"""Converts nested dicts of arrays, lists and text to tensors with one row for each step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import NoneType

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.datasets.names import after_renaming, with_next_groups
from torchrl_traj.keys import (
    END_FLAGS,
    Keys,
    Path,
    as_path,
    path_of,
    paths_of,
    show,
)
from torchrl_traj.store.checks import Write
from torchrl_traj.tensors import (
    FLOAT64_FROM,
    TEXT,
    Leaves,
    take_apart_with_text,
    tensors_of,
    under,
)
from torchrl_traj.text import numbered

_AN_EPISODE = (
    "An episode is a dict of arrays whose first axis is time. If each dict is a single transition, "
    "stack them into one dict, and pass that in place of the list."
)


def tuples_as_groups(value: object) -> object:
    """Turns tuples into dicts with the keys "0", "1" and so on.

    Minari gives a Tuple space as a tuple of arrays, whose parts must not be mistaken for steps.
    """
    if isinstance(value, tuple):
        value = {str(place): x for place, x in enumerate(value)}
    if isinstance(value, dict):
        return {name: tuples_as_groups(x) for name, x in value.items()}
    return value


def gather(
    values: Mapping, prefix: Path, into: Write, strings: dict[int, str], list_dtypes: Leaves
) -> None:
    """Converts nested arrays and text to tensors, and adds them to a write.

    Args:
        values: the nested dict to convert.
        prefix: the key of the group that ``values`` stands for.
        into: the write whose ``leaves`` and ``groups`` are filled in place.
        strings: receives each text, under the number that stands for it.
        list_dtypes: for entries that are Python numbers, a tensor of the dtype that they get.
    """
    for key, value in values.items():
        path = prefix + as_path(key)
        if hasattr(value, "__array__") and not isinstance(value, (Tensor, Mapping)):
            value = np.asarray(value)  # This reads an HDF5 dataset or a pandas column.
        value = _decoded(path, value)
        if isinstance(value, TensorDictBase):
            leaves, groups, others = take_apart_with_text(value, strings)
            if others:
                raise TypeError(
                    f"{show(path + others[0])} is neither a tensor nor text, so it cannot be "
                    "stored. Leave it out."
                )
            into.leaves.update({path + inner: x for inner, x in leaves.items()})
            into.groups.update({path + p: TEXT for p, extra in groups.items() if extra == TEXT})
            into.groups[path] = tuple(value.batch_size[1:])
        elif isinstance(value, Mapping):
            gather(value, path, into, strings, list_dtypes)
        elif (numbers := numbered(path, value, strings)) is not None:
            into.leaves[path], into.groups[path] = numbers, TEXT
        else:
            into.leaves.update(tensors_of({path: value}, list_dtypes))


def _decoded(path: Path, value: object) -> object:
    """Decodes bytes as UTF-8, because HDF5 and TensorFlow give text as bytes."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        value = value.tolist()
    if isinstance(value, list) and set(map(type, value)) == {str}:
        return value
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], (bytes, str, NoneType)):
        value = [_decoded(path, x) for x in value]
        if len({isinstance(x, str) for x in value}) > 1:
            raise TypeError(
                f"{show(path)} is text at only some steps. Give the other steps an empty string."
            )
    if not isinstance(value, bytes):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise TypeError(
            f"{show(path)} is bytes that are not UTF-8 text. Decode it, or leave it out. For "
            "encoded images, store their numbers, and decode them in a transform."
        ) from None


def dtypes_of_lists(episodes: Sequence[object]) -> Leaves:
    """Chooses one dtype for each entry that holds Python floats in some episode.

    A list has no dtype, and one episode is not enough to choose it: that episode may happen to hold
    only whole numbers, or none of the large ones that need float64. Each dtype is returned as an
    empty tensor.
    """
    needs_float64: set[Path] = set()
    has_floats: set[Path] = set()
    for episode in episodes:
        for path, value in _python_numbers(episode, ()):
            try:
                numbers = np.asarray(value)
            # The list is ragged. Reading the episode will raise an error for it.
            except ValueError:
                continue
            if numbers.dtype.kind in "iuf":
                has_floats |= {path} if numbers.dtype.kind == "f" else set()
                is_large = np.isfinite(numbers) & (np.abs(numbers) >= FLOAT64_FROM)
                needs_float64 |= {path} if is_large.any() else set()
    dtypes = {
        path: torch.float64 if path in needs_float64 else torch.float32 for path in has_floats
    }
    return {path: torch.zeros(0, dtype=dtype, device="cpu") for path, dtype in dtypes.items()}


def _python_numbers(value: object, path: Path) -> Iterator[tuple[Path, object]]:
    """Yields the key and value of each entry that is a Python number, or nested lists of them."""
    if isinstance(value, dict):
        for key, x in value.items():
            yield from _python_numbers(x, path + as_path(key))
        return
    first = value
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    if type(first) in (int, float):
        yield path, value


def float64_lists(episode: Mapping, columns: Leaves) -> Leaves:
    """Returns the column of each entry of Python numbers that will be stored as float64.

    Such an entry must be converted straight to float64, so that it keeps all its digits.
    """
    found = {}
    for path, _ in _python_numbers(dict(episode), ()):
        names = path[0], path[0].removeprefix("next_")
        for key in after_renaming([(name, *path[1:]) for name in names], columns):
            column = columns.get(key, columns.get(("next", *key)))
            if column is not None and column.dtype is torch.float64:
                found[path] = column
    return found


def as_floats(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts an int64 tensor to a float ``dtype`` if that is exact, and otherwise returns it as is.

    An entry of floats may happen to hold only whole numbers in one episode.
    """
    fits = x.dtype is torch.int64 and dtype.is_floating_point and x.to(dtype).long().equal(x)
    return x.to(dtype) if fits else x


def with_equal_lengths(found: Write, keys: Keys, next_keys: Sequence[Path] | None) -> Write:
    """Returns the episode with exactly one row for each step in every entry.

    An entry with one extra row loses its last row and, if ``next_keys`` names it or is None, gets a
    next entry from rows 1 onward. A scalar is repeated at every step, except that a scalar reward
    or end flag belongs to the last step alone.
    """
    lengths = {path: len(x) for path, x in found.leaves.items() if x.ndim}
    if not lengths or any(
        not found.leaves[p].ndim for p in under(found.leaves, paths_of(keys, "action"))
    ):
        raise ValueError(
            f"The data's entries are not arrays with a row for each step. {_AN_EPISODE}"
        )
    fields = [path_of(keys, field) for field in ("reward", *END_FLAGS)]
    outcomes = [name for field in fields for name in (field, field[1:] or field)]
    names = [path_of(keys, "action"), *outcomes, ("next",)]
    # These entries must have exactly one row for each step, so the first gives the length.
    exact = [path for name in names for path in under(lengths, [name])]
    measure = exact[0] if exact else min(lengths, key=lengths.__getitem__)
    steps, leaves, groups = lengths[measure], {}, dict(found.groups)
    # Take the whole top-level group, so that a constant in it gets a next entry too.
    if next_keys is None:
        next_keys = [path[:1] for path, length in lengths.items() if length == steps + 1]
    for path, x in found.leaves.items():
        may_get_next = path not in exact and ("next", *path) not in found.leaves
        if not x.ndim and path in outcomes:
            leaves[path] = x * (torch.arange(steps, device=x.device) == steps - 1)
        elif x.ndim and len(x) == steps:
            leaves[path] = x
        elif not x.ndim or (len(x) == steps + 1 and may_get_next):
            x = x if x.ndim else x.expand(steps + 1)
            leaves[path] = x[:-1]
            if may_get_next and under([path], next_keys):
                leaves[("next", *path)] = x[1:]
        else:
            raise ValueError(
                f"{show(path)} has {len(x)} entries, but {show(measure)} has {steps}. Give one for "
                "each step. Only an observation may have one more, for the final state. "
                f"{_AN_EPISODE}"
            )
    if any(not found.leaves[path].ndim for path in found.leaves.keys() & outcomes):
        _refuse_single_transition(found.leaves)
    for path, x in found.leaves.items():
        following = found.leaves.get(("next", *path))
        if following is not None and following.ndim < x.ndim and path not in outcomes:
            raise ValueError(
                f"{show(path)} has shape {list(x.shape)}, but its next entry has shape "
                f"{list(following.shape)}, and needs a row for each step too. If that is the final "
                f"observation alone, append it to {show(path)} as one more row instead."
            )
    return found._replace(
        leaves=leaves, groups=with_next_groups(groups, leaves), batch=torch.Size([steps])
    )


def _refuse_single_transition(leaves: Leaves) -> None:
    """Raises if a dict with a scalar reward or end flag is one transition, and not an episode.

    A 1-D entry could be a scalar for each step or a single vector observation. In an episode, its
    next entry is the same values shifted by one row.
    """
    for path, x in leaves.items():
        following = leaves.get(("next", *path))
        if following is None or x.ndim != 1 or x.shape != following.shape:
            continue
        if not torch.allclose(following[:-1].double(), x[1:].double(), equal_nan=True):
            raise ValueError(
                f"The next {show(path)} of one row is not that of the following row, so this looks "
                f"like a single transition. {_AN_EPISODE}"
            )
