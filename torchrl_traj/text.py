"""Represents text as a tensor of numbers, so that it is stored and read like any other column.

A text's *number* is its 63-bit hash. A dict called ``strings`` maps the numbers back to texts.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from tensordict import NonTensorData, TensorDictBase
from torch import Tensor

from torchrl_traj.keys import Path, show

LONGEST_TEXT = 1 << 16  # This limit is in characters.
Strings = Mapping[int, str]  # This maps each number to its text.
Lookup = Callable[[Iterable[int]], Strings]


def as_bytes(text: str) -> bytes:
    """Encodes text as UTF-8, allowing the lone surrogates that a ``str`` may hold."""
    return text.encode("utf-8", "surrogatepass")


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def collision(a: str, b: str) -> ValueError:
    """Returns the error for two different texts that have the same hash."""
    return ValueError(
        f"The texts {a[:40]!r} and {b[:40]!r} have the same 63-bit hash, so one buffer cannot "
        "hold both. Change one of them slightly."
    )


def _number_of(path: Path, text: str, strings: dict[int, str]) -> int:
    """Returns the number of a text, and records the text in ``strings``.

    The number is a hash, so that all buffers and processes agree on it. The empty string is 0,
    which is what padding holds.
    """
    if len(text) > LONGEST_TEXT:
        raise ValueError(
            f"{show(path)} has a text of {len(text):,} characters, but the limit is "
            f"{LONGEST_TEXT:,}. Shorten it, or store its tokens."
        )
    digest = hashlib.blake2b(as_bytes(text), digest_size=8).digest()
    number = int.from_bytes(digest, "little") >> 1 if text else 0
    if strings.setdefault(number, str(text)) != text:
        raise collision(strings[number], text)
    return number


def numbered(path: Path, value: object, strings: dict[int, str]) -> Tensor | None:
    """Converts a ``str``, or nested lists or an array of them, to a tensor of their numbers.

    Each text is added to ``strings``. Returns None if ``value`` is not text.
    """
    if isinstance(value, str):
        return torch.tensor(_number_of(path, value, strings), device="cpu")
    if isinstance(value, np.ndarray) and value.dtype.kind in "UOT":
        value = value.tolist()
    first = value
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    if not isinstance(first, str):
        return None
    array = np.array(value, dtype=object)
    texts = array.ravel().tolist()
    if not all(issubclass(kind, str) for kind in set(map(type, texts))):
        return None
    numbers = {text: _number_of(path, text, strings) for text in set(texts)}
    return torch.from_numpy(np.fromiter(map(numbers.get, texts), np.int64)).view(array.shape)


def numbered_entry(path: Path, entry: TensorDictBase, strings: dict[int, str]) -> Tensor | None:
    """Applies ``numbered`` to a TensorDict's non-tensor entry. The result has its batch shape."""
    value = entry.data if isinstance(entry, NonTensorData) else entry.tolist()
    numbers = numbered(path, value, strings)
    shape: Sequence[int] = entry.batch_size
    if numbers is None or (numbers.ndim and numbers.shape != shape):
        return None
    return numbers.expand(shape)
