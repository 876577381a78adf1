"""Chooses the back end for a device, and checks values on a GPU without waiting for it.

The back ends are Numba on the CPU, Triton on CUDA, and plain PyTorch anywhere. Plain PyTorch is
also the fallback when a compiler does not work. ``TORCHRL_TRAJ_BACKEND`` forces one of them.

To read a number from a GPU, the host must wait for all the work that is queued there. So
``check_values`` only starts a copy, and a later call raises if the numbers turn out to be bad.
"""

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

Result = TypeVar("Result")

_VARIABLE = "TORCHRL_TRAJ_BACKEND"
_PACKAGES = {"torch": "plain", "numba": "cpu", "triton": "gpu"}
_NATIVE = {"cpu": "numba", "cuda": "triton"}
_broken: set[str] = set()  # the back ends that have failed in this process


def backend_setting() -> str | None:
    """Returns the back end that the user has forced, if any. Cached plans depend on it."""
    return os.environ.get(_VARIABLE)


def on_backend(device: torch.device, job: str, prepare: Callable[[ModuleType], Result]) -> Result:
    """Returns ``prepare(module)``, with module ``job`` of the best back end for ``device``.

    ``prepare`` should compile what it needs, and must have no other effect, since it may run twice.
    If it fails, we warn once and use plain PyTorch in place of that back end from then on. If the
    user forced that back end, or memory or another resource ran out, we raise.
    """
    native, forced = _NATIVE.get(device.type, "torch"), backend_setting()
    name = one_of(_VARIABLE, forced, tuple(_PACKAGES)) if forced else native
    interpreted = name == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET")
    if name not in (native, "torch") and not interpreted:
        raise RuntimeError(
            f"The environment variable {_VARIABLE}={name} forces a back end that cannot run on "
            f"{device} tensors. Unset it, or set it to {native}."
        )
    if name != "torch" and (forced or name not in _broken):
        try:
            return prepare(_module(name, job))
        except Exception as error:  # A compiler that is broken may raise anything.
            if is_shortage(error):
                raise
            if forced:
                raise RuntimeError(
                    f"The environment variable {_VARIABLE}={name} forces a back end that failed "
                    f"with {error!r}. Check that {name} is installed, or unset the variable."
                ) from error
            _broken.add(name)
            warnings.warn(
                f"The {name} back end failed with {error!r}, so torchrl_traj is using slower "
                f"plain PyTorch. For full speed, check that {name} is installed and works.",
                stacklevel=1,
            )
    return prepare(_module("torch", job))


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded on this thread's stream."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_asynchronous(device: torch.device) -> bool:
    """Returns whether the host would have to wait to read a number on ``device``.

    The CPU counts too while the Triton back end is forced, so that tests without a GPU take the
    same path as a GPU.
    """
    return device.type != "cpu" or backend_setting() == "triton"


def _module(name: str, job: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{_PACKAGES[name]}.{job}")


def is_bare_memory(x: object) -> bool:
    """Returns whether a kernel may read ``x`` by its address. True for anything but a tensor.

    It may not if PyTorch has to see each operation: for a tensor subclass with its own dispatch, a
    tensor that requires grad, a meta tensor, or under a ``torch.func`` transform.
    """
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
    """Returns the values of ``x``, detached, for a check. Under ``vmap``, the whole batch's."""
    return torch.func.debug_unwrap(x).detach()


Check = Callable[[Tensor], None]  # A check gets numbers on the CPU, and raises if they are bad.


class AsyncHostCopy:
    """A copy of a tensor to the CPU, which on CUDA starts without waiting for the device."""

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
        """Returns the copy, after waiting for it if it is not ready."""
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        return self._copy


class _Pending(NamedTuple):
    """A check whose numbers may not have reached the host yet."""

    numbers: AsyncHostCopy
    check: Check


_pending: deque[_Pending] = deque()
_lock = threading.RLock()


def check_values(numbers: Tensor, check: Check) -> None:
    """Runs ``check(numbers)`` at once on the CPU, and for a GPU when the numbers have arrived.

    The check is skipped while a CUDA graph is being captured.
    """
    # Under ``torch.func.grad``, a result is a wrapper with no memory of its own.
    numbers = torch.func.debug_unwrap(numbers)
    if not is_asynchronous(numbers.device):
        check(numbers)
    elif not capturing(numbers.device):
        _pending.append(_Pending(AsyncHostCopy(numbers), check))
        raise_deferred_errors()


def raise_deferred_errors(wait: bool = False) -> None:
    """Runs the pending checks whose numbers have arrived or, with ``wait``, all of them."""
    while _pending:
        with _lock:
            if not _pending or not (wait or _pending[0].numbers.ready()):
                return
            numbers, check = _pending.popleft()
        try:
            check(numbers.get())
        except (ValueError, IndexError) as error:
            note = (
                "Values on a GPU are checked with a delay, so the call that was given this value "
                "may be an earlier one."
            )
            raise type(error)(f"{error} {note}") from None


def before_call(device: torch.device, who: str) -> None:
    """Refuses CUDA graph capture, and runs the pending checks whose numbers have arrived.

    Each call that depends on the ring's write position starts with this. ``who`` names that call in
    the error.
    """
    if capturing(device):
        raise RuntimeError(
            f"{who} cannot be captured in a CUDA graph, because replays of the graph would not "
            "follow the buffer's write position. Call it outside the graph. To fill the graph's "
            "input tensors, pass them to sample() as out=."
        )
    if _pending:
        raise_deferred_errors()


def require_binary(name: str, flag: object) -> None:
    """Raises ValueError if a float flag holds a fraction or NaN; for a GPU, at a later call."""
    if isinstance(flag, Tensor) and flag.is_floating_point() and flag.numel():
        greatest_fraction = torch.linalg.vector_norm(bare_values(flag).frac(), torch.inf)
        check_values(greatest_fraction, partial(_refuse_fraction, name))


def _refuse_fraction(name: str, fraction: Tensor) -> None:
    if number := fraction.tolist():
        raise ValueError(
            f"{name} must be 0 or 1, but holds a value whose fractional part is {number:.3g}. "
            "If an episode ends with probability p, pass gamma * (1 - p) as a per-step gamma to "
            "the estimators in torchrl_traj.functional."
        )
