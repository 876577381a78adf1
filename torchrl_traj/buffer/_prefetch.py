"""Making TorchRL's prefetching invisible: the same batches, in the same order, as without it."""

from __future__ import annotations

import collections
import signal
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.kernels import before_call
from torchrl_traj.samplers import bookmark
from torchrl_traj.store import OwnStore


class Prefetcher:
    """Notes the state before each draw that is not yet served, so that draws can be taken back."""

    def __init__(self) -> None:
        self._before: collections.deque[tuple[Tensor | None, Callable[[], None]]] = (
            collections.deque()
        )
        self._drawn_for: Hashable = None
        self._stream: torch.cuda.Stream | None = None

    def drawing(self, buffer: ReplayBuffer) -> AbstractContextManager[object]:
        """Surrounds a draw, under the lock. It runs on the caller's stream, whatever its thread."""
        if compat.options(buffer)["prefetch"]:
            generator = compat.options(buffer)["generator"]
            self._before.append((generator and generator.get_state(), bookmark(buffer.sampler)))
        return self.on_callers_stream()

    def on_callers_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def rewind(self, buffer: ReplayBuffer, store: OwnStore) -> None:
        with compat.without_prefetched(buffer):
            if self._before:
                state, resume = self._before[0]
                self._before.clear()
                with store.locked():
                    if state is not None:
                        compat.options(buffer)["generator"].set_state(state)
                    resume()

    @contextmanager
    def serving(self, buffer: ReplayBuffer, store: OwnStore, request: Hashable) -> Iterator[None]:
        """Surrounds ``sample``. Batches drawn for another ``request`` or state go back."""
        if not compat.options(buffer)["prefetch"]:
            yield
            return
        with _ctrl_c_deferred(), compat.prefetch_lock(buffer):
            device = store.storage.device
            on_card = device != "auto" and device.type == "cuda"
            if on_card:
                before_call(device, "sample")
            stream = torch.cuda.current_stream(device) if on_card else None
            now = compat.revision(store.storage), store.now.changes, request, stream
            if now != self._drawn_for:
                self.rewind(buffer, store)
                self._drawn_for, self._stream = now, stream
            try:
                yield
            except BaseException:
                self.rewind(buffer, store)
                raise
            self._before.popleft()

    def __reduce__(self) -> tuple[object, ...]:
        return Prefetcher, ()


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """An interrupt inside Python's futures can leave one of their locks held for ever."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pending = []
    try:
        signal.signal(signal.SIGINT, lambda number, frame: pending.append(number))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(signal.SIGINT, None)
