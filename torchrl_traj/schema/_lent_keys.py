"""How a buffer or ``refresh`` lends its keys to the transforms that it runs.

They cannot be an argument: a user's own function, or one of TorchRL's wrappers, may stand between
the buffer and our transform, and passes on nothing but the data. So each thread has a loan.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from torchrl_traj.schema._keys import DEFAULT_KEYS, Keys, overlaid


class _Loan(NamedTuple):
    keys: Keys = DEFAULT_KEYS
    laid_out: bool = False  # The lender has laid the steps out as [B, T] itself.


_NO_LOAN = _Loan()
_this_thread = threading.local()


def _loan() -> _Loan:
    return _NO_LOAN if torch.compiler.is_compiling() else getattr(_this_thread, "loan", _NO_LOAN)


def keys_in_force(own: Keys | None) -> Keys:
    """A transform's own keys, over those of the buffer or ``refresh`` that is running it."""
    return overlaid(_loan().keys, own)


def time_dim_in_force(own: int | None) -> int | None:
    """A transform's ``time_dim`` describes the user's data, not what a buffer has laid out anew."""
    return None if _loan().laid_out else own


@contextmanager
def lending_keys(keys: Keys, laid_out: bool = False) -> Iterator[None]:
    """Lends ``keys`` to the transforms that this thread runs meanwhile."""
    before = _loan()
    _this_thread.loan = _Loan(keys, laid_out)
    try:
        yield
    finally:
        _this_thread.loan = before
