"""Checks of scalar arguments, so that their errors are worded the same way everywhere.

Each check takes the argument's name, for the error message, and its value.
"""

from __future__ import annotations

import errno
import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")

_SHORTAGES = (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE)

# These limits are far above any real use. A larger number is a mistake, and would exhaust memory or
# time.
MOST_STEPS = 1 << 24  # This limits lengths in time: n, burn_in, slice_len and windows.
MOST_LANES = 1 << 22
MOST_BATCH = 1 << 28  # This limits the number of steps in a batch.


def integer(name: str, value: object, minimum: int = 1, most: int | None = None) -> int:
    """Returns ``value`` as an int, and raises unless it is from ``minimum`` to ``most``."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    if (value := int(value)) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value:,}. Use a smaller one.")
    return value


def _number(name: str, value: object) -> float:
    # TorchRL's modules keep numbers such as gamma in tensors.
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(value.detach())
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}.")
    return float(value)


def zero_to_one(name: str, value: object) -> float:
    """Returns ``value`` as a float in [0, 1]."""
    number = _number(name, value)
    if not 0.0 <= number <= 1.0:
        raise ValueError(f"{name} must lie in [0, 1], got {value}.")
    return number


def nonnegative(name: str, value: object) -> float:
    """Returns ``value`` as a float of at least 0; infinity is allowed."""
    number = _number(name, value)
    if not number >= 0.0:
        raise ValueError(f"{name} must be 0 or more, got {value}.")
    return number


def one_of(name: str, value: str, choices: Sequence[str]) -> str:
    """Returns ``value``, and raises unless it is one of ``choices``."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def missing_extra(feature: str, package: str, extra: str) -> ImportError:
    """Returns the error for a feature whose optional dependency is not installed."""
    return ImportError(
        f"{feature} needs {package}, which the '{extra}' extra installs: "
        f'run `pip install {package}`, or `pip install ".[{extra}]"` in a clone of torchrl_traj.'
    )


class Checked(Generic[Value]):
    """A descriptor for an attribute that is validated by ``check(name, value)`` when it is set."""

    def __init__(self, check: Callable[[str, Any], Value], default: Any = None) -> None:
        self._check, self._default = check, default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Value:
        stored: dict[str, Any] = {} if instance is None else vars(instance)
        return stored.get(self._name, self._default)

    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self._name] = self._check(self._name, value)


def boolean(name: str, value: object) -> bool:
    """Returns ``value`` as a bool. It has the signature of a check, for use with ``Checked``."""
    return bool(value)


def finite(name: str, value: object) -> float:
    """Returns ``value`` as a finite float of at least 0."""
    number = nonnegative(name, value)
    if math.isinf(number):
        raise ValueError(f"{name} must be finite, got {number}.")
    return number


def optional(check: Callable[[str, Any], Value]) -> Callable[[str, Any], Value | None]:
    """Returns a check that accepts None, and passes any other value to ``check``."""
    return lambda name, value: None if value is None else check(name, value)


def is_shortage(error: BaseException) -> bool:
    """Returns whether memory, disk space or file descriptors ran out, so a retry may succeed."""
    if isinstance(error, OSError):
        return error.errno in _SHORTAGES
    # On the CPU, PyTorch's allocator raises a plain RuntimeError.
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "allocate memory" in str(
        error
    )
