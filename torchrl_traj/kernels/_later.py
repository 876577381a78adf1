"""Looking at a GPU's numbers without waiting for them, and refusing bad ones at a later call."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels._backends import capturing, runs_ahead

Check = Callable[[Tensor], None]  # raises if the numbers, which are on the CPU, show a fault


class Later:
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
    numbers: Later
    check: Check


_pending: deque[_Pending] = deque()
_lock = threading.RLock()


def check_values(numbers: Tensor, check: Check) -> None:
    """Runs ``check`` now if that takes no wait, and otherwise once the numbers have arrived."""
    if not runs_ahead(numbers.device):
        check(numbers)
    elif not capturing(numbers.device):
        _pending.append(_Pending(Later(numbers), check))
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
            "Call it outside the graph, and copy the batch into the graph's inputs."
        )
    if _pending:
        raise_faults()


def hard_flag(name: str, flag: object) -> None:
    """Refuses a probability, or NaN, given as a flag."""
    if isinstance(flag, Tensor) and flag.is_floating_point() and flag.numel():
        greatest_fraction = torch.linalg.vector_norm(flag.detach().frac(), torch.inf)
        check_values(greatest_fraction, partial(_refuse_fraction, name))


def _refuse_fraction(name: str, fraction: Tensor) -> None:
    if number := fraction.tolist():
        raise ValueError(
            f"{name} must be 0 or 1, but holds a fraction, {number:.3g}. For a chance of ending, "
            "pass a per-step gamma to torchrl_traj.functional: gamma * (1 - chance)."
        )
