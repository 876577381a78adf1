"""Helpers for saved *state*: nested dicts and lists of tensors and JSON values.

A checkpoint's state names its format and its version.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

State: TypeAlias = dict[str, Any]  # TorchRL's ``state_dict`` methods return and take this type.

_NUMBERS_AT_ONCE = 1 << 18


class Format(NamedTuple):
    """One kind of checkpoint, and the newest version of it that this release reads."""

    name: str
    version: int

    def header(self) -> State:
        return {"format": self.name, "version": self.version}

    def check(self, state: object, where: str = "The state") -> None:
        """Raises if the state has another format or a later version. ``where`` names its source."""
        header = state if isinstance(state, Mapping) else {}
        name, version = header.get("format"), header.get("version")
        if name != self.name:
            raise ValueError(f"{where} is not a {self.name} checkpoint: its format is {name!r}.")
        if not isinstance(version, int) or not 1 <= version <= self.version:
            raise ValueError(
                f"{where} has format version {version!r}, but this release reads up to version "
                f"{self.version}. Upgrade torchrl_traj."
            )


@dataclass
class Derived:
    """Stands for a tensor that may not fit in memory, and computes slices of its rows on demand."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Callable[[int, int], Tensor]  # ``rows(start, stop)`` computes ``tensor[start:stop]``.

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        return self.rows(start, stop)


def pieces(x: Tensor | Derived) -> Iterator[tuple[slice, Tensor]]:
    """Yields ``(rows, x[rows])`` for slices of rows that are small enough to copy or convert."""
    count = max(_NUMBERS_AT_ONCE // max(math.prod(x.shape[1:]), 1), 1)
    for start in range(0, len(x), count):
        rows = slice(start, min(start + count, len(x)))
        yield rows, x[rows]


def cloned(state: Any) -> Any:
    """Returns ``state`` with a copy of each tensor, and with each ``Derived`` computed in full."""
    if isinstance(state, Derived):
        state = state[:]
    if isinstance(state, Tensor):
        return state.detach().as_subclass(Tensor).clone()
    if type(state) is dict:
        return {name: cloned(value) for name, value in state.items()}
    return [cloned(value) for value in state] if type(state) is list else state


@contextmanager
def well_formed() -> Iterator[None]:
    """Surrounds code that reads a state, and reports a missing or malformed entry as ValueError."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"The checkpoint is incomplete ({error!r}). Load another one.") from error


def mismatch(what: str, saved: object, live: object) -> ValueError:
    """Returns the error for a checkpoint that differs from the buffer in ``what``."""
    return ValueError(
        f"The checkpoint does not match this buffer: its {what} is {saved}, but the buffer's is "
        f"{live}. Build the buffer with the same arguments as the one that was saved."
    )
