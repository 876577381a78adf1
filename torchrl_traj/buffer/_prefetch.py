"""Making TorchRL's prefetching invisible: the same batches, in the same order, as without it."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torchrl_traj.ring import _torchrl
from torchrl_traj.samplers._base import RingSampler

_NOTHING = nullcontext()


class Prefetch:
    """Notes the state before each draw that is not yet served, so that draws can be taken back."""

    def __init__(self, buffer: Any) -> None:
        self._enabled = bool(_torchrl.options(buffer)["prefetch"])
        self._before: collections.deque[tuple[Any, Any]] = collections.deque()
        self._drawn_for: tuple[Any, ...] | None = None
        if self._enabled:
            _torchrl.prefetch_in_order(buffer)

    def remember(self, buffer: Any) -> None:
        """Called under the lock, before a draw."""
        if self._enabled:
            generator, sampler = _torchrl.options(buffer)["generator"], buffer.sampler
            progress = sampler._progress() if isinstance(sampler, RingSampler) else None
            self._before.append((generator and generator.get_state(), progress))

    def rewind(self, buffer: Any) -> None:
        with _torchrl.without_prefetched(buffer):
            if self._before:
                state, progress = self._before[0]
                self._before.clear()
                with _torchrl.Lock(buffer):
                    if state is not None:
                        _torchrl.options(buffer)["generator"].set_state(state)
                    if progress is not None:
                        buffer.sampler._resume(progress)

    def serving(self, buffer: Any, batch_size: int | None) -> AbstractContextManager[None]:
        return self._serving(buffer, batch_size) if self._enabled else _NOTHING

    @contextmanager
    def _serving(self, buffer: Any, batch_size: int | None) -> Iterator[None]:
        with _torchrl.prefetch_lock(buffer):
            now = (
                _torchrl.revision(buffer.storage),
                buffer._lookahead(),
                batch_size or buffer.batch_size,
            )
            if now != self._drawn_for:
                self.rewind(buffer)
                self._drawn_for = now
            try:
                yield
            except BaseException:
                self.rewind(buffer)
                raise
            self._before.popleft()

    def __getstate__(self) -> dict[str, Any]:
        return {"_enabled": False}  # TorchRL does not prefetch in a child process.

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._enabled, self._before, self._drawn_for = False, collections.deque(), None
