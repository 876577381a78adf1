"""Reading a few numbers from a card without waiting for them."""

from __future__ import annotations

import torch
from torch import Tensor


class Later:
    """Integers on their way to the host."""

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
