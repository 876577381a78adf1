"""How a buffer or ``refresh`` hands its keys to the transforms that it runs."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchrl_traj.schema._keys import DEFAULT_KEYS, Keys, overlaid

_ambient = threading.local()


def _handed() -> tuple[Keys, bool]:
    nothing = DEFAULT_KEYS, False
    return nothing if torch.compiler.is_compiling() else getattr(_ambient, "handed", nothing)


def keys_in_force(own: Keys | None) -> Keys:
    """A transform's own keys, over those of the buffer or ``refresh`` that is running it."""
    return overlaid(_handed()[0], own)


def time_dim_in_force(own: int | None) -> int | None:
    """A transform's ``time_dim`` describes the user's data, not what a buffer has laid out anew."""
    return None if _handed()[1] else own


@contextmanager
def handing(keys: Keys, laid_out: bool = False) -> Iterator[None]:
    """Hands ``keys`` to the transforms that this thread runs meanwhile."""
    before = _handed()
    _ambient.handed = keys, laid_out
    try:
        yield
    finally:
        _ambient.handed = before
