"""Choosing a back end, and working with a GPU that runs ahead of the host."""

from __future__ import annotations

import importlib
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchrl_traj.checks import is_shortage, one_of

# Choosing a back end, and falling back to plain PyTorch when a compiler does not work.

Result = TypeVar("Result")

_VARIABLE = "TORCHRL_TRAJ_BACKEND"
_PACKAGES = {"torch": "plain", "numba": "cpu", "triton": "gpu"}
_NATIVE = {"cpu": "numba", "cuda": "triton"}
_broken: set[str] = set()


def backend_setting() -> str | None:
    """The back end that the user has forced, if any. Cached plans depend on it."""
    return os.environ.get(_VARIABLE)


def on_backend(device: torch.device, job: str, prepare: Callable[[ModuleType], Result]) -> Result:
    """``prepare(module)``, with the module that does ``job`` on the best back end for ``device``.

    ``prepare`` compiles what it needs, and changes nothing. If it fails, that back end is given up
    with one warning, and plain PyTorch serves from then on.
    """
    native, forced = _NATIVE.get(device.type, "torch"), backend_setting()
    name = one_of(_VARIABLE, forced, tuple(_PACKAGES)) if forced else native
    interpreted = name == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET")
    if name not in (native, "torch") and not interpreted:
        raise RuntimeError(f"{_VARIABLE}={name} cannot run on {device} tensors. Unset it.")
    if name != "torch" and (forced or name not in _broken):
        try:
            return prepare(_module(name, job))
        except Exception as error:  # A compiler that is broken may raise anything.
            if is_shortage(error):
                raise
            if forced:
                raise RuntimeError(
                    f"{_VARIABLE}={name}, but that back end does not work here ({error!r}). "
                    f"Install {name}, or unset the variable."
                ) from error
            _broken.add(name)
            warnings.warn(
                f"The {name} back end does not work here ({error!r}); using slower plain PyTorch.",
                stacklevel=1,
            )
    return prepare(_module("torch", job))


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded on this thread's stream."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def runs_ahead(device: torch.device) -> bool:
    """Whether the host would have to wait to look at a number there.

    CPU tensors count too while the Triton back end is forced on them, so that tests without a GPU
    take a GPU's path.
    """
    return device.type != "cpu" or backend_setting() == "triton"


def _module(name: str, job: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{_PACKAGES[name]}.{job}")


def is_bare_memory(x: object) -> bool:
    """False for a tensor whose operations PyTorch must see, so that no kernel may read it."""
    if not isinstance(x, torch.Tensor):
        return True
    wrapped = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (
        wrapped or x.requires_grad or x.is_meta or torch._C._are_functorch_transforms_active()
    )


def is_transformed() -> bool:
    """Whether the caller runs under ``vmap``, ``grad``, ``jvp`` or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_differentiated(x: Tensor) -> bool:
    """Whether PyTorch may have to follow each operation on ``x``, for a derivative or ``vmap``."""
    return is_transformed() or (x.requires_grad and torch.is_grad_enabled())


def bare_values(x: Tensor) -> Tensor:
    """The numbers of ``x``, for a check. Under ``vmap``, they are those of the whole batch."""
    return torch.func.debug_unwrap(x).detach()


# Looking at a GPU's numbers without waiting for them, and refusing bad ones at a later call.

Check = Callable[[Tensor], None]  # raises if the numbers, which are on the CPU, show a fault


class AsyncHostCopy:
    """Numbers on their way to the host."""

    def __init__(self, numbers: Tensor) -> None:
        self._event = None
        if numbers.is_cuda:
            self._copy = numbers.to("cpu", non_blocking=True)
            self._event = torch.cuda.current_stream(numbers.device).record_event()
        else:
            self._copy = numbers.to("cpu", copy=True)

    def ready(self) -> bool:
        return self._event is None or self._event.query()

    def get(self) -> Tensor:
        """The numbers. It waits if they are not ready."""
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        return self._copy


class _Pending(NamedTuple):
    numbers: AsyncHostCopy
    check: Check


_pending: deque[_Pending] = deque()
_lock = threading.RLock()


def check_values(numbers: Tensor, check: Check) -> None:
    """Runs ``check`` now if that takes no wait, and otherwise once the numbers have arrived."""
    numbers = torch.func.debug_unwrap(numbers)  # Under ``grad``, a result has no memory of its own.
    if not runs_ahead(numbers.device):
        check(numbers)
    elif not capturing(numbers.device):
        _pending.append(_Pending(AsyncHostCopy(numbers), check))
        raise_faults()


def raise_faults(wait: bool = False) -> None:
    """Runs the checks whose numbers have arrived or, with ``wait``, all of them."""
    while _pending:
        with _lock:
            if not _pending or not (wait or _pending[0].numbers.ready()):
                return
            numbers, check = _pending.popleft()
        try:
            check(numbers.get())
        except (ValueError, IndexError) as error:
            note = "A GPU reports this late, so the call that was given it may be an earlier one."
            raise type(error)(f"{error} {note}") from None


def before_call(device: torch.device, who: str) -> None:
    """Opens each call that uses the write head: it cannot be captured, and it reports faults."""
    if capturing(device):
        raise RuntimeError(
            f"{who} cannot be captured in a CUDA graph, which would not follow the write head. "
            "Call it outside the graph, and pass the graph's inputs as out= of a draw."
        )
    if _pending:
        raise_faults()


def hard_flag(name: str, flag: object) -> None:
    """Refuses a probability, or NaN, given as a flag."""
    if isinstance(flag, Tensor) and flag.is_floating_point() and flag.numel():
        greatest_fraction = torch.linalg.vector_norm(bare_values(flag).frac(), torch.inf)
        check_values(greatest_fraction, partial(_refuse_fraction, name))


def _refuse_fraction(name: str, fraction: Tensor) -> None:
    if number := fraction.tolist():
        raise ValueError(
            f"{name} must be 0 or 1, but holds a fraction, {number:.3g}. For a chance of ending, "
            "pass a per-step gamma to torchrl_traj.functional: gamma * (1 - chance)."
        )
