"""What makes a sampler over a ``Ring`` a TorchRL sampler."""

from __future__ import annotations

import threading
from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data.replay_buffers import Sampler

from torchrl_traj import _state
from torchrl_traj._checks import whole
from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._columns import Leaves, take_apart
from torchrl_traj.ring._keys import Keys, checked_keys
from torchrl_traj.ring._ring import Ring
from torchrl_traj.ring._scores import Ledger, NothingToDraw
from torchrl_traj.ring._sources import storage_ring

_FORMAT, _VERSION = "torchrl_traj.Sampler", 1

# A stock buffer gathers between ``sample`` and ``_set_sample_names``, in one thread.
_in_flight = threading.local()


class Draw(NamedTuple):
    steps: Tensor
    # For slices: takes the gathered leaves, and gives those to add or replace.
    finish: Callable[[Leaves], Leaves] | None = None


class _OwnArguments(type(Sampler)):  # type: ignore[misc]
    """TorchRL's metaclass would take ``replacement=`` for itself."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return ABCMeta.__call__(cls, *args, **kwargs)


class RingSampler(Sampler, metaclass=_OwnArguments):
    """Subclasses draw steps from a ring; this speaks TorchRL's protocol for them."""

    def __init__(self, keys: Keys | None) -> None:
        self.keys = checked_keys(keys)
        self._ledger: Ledger | None = None
        self._loaded_ledger: dict[str, Any] | None = None  # Waits here until a storage is known.
        self._empty()

    @abstractmethod
    def _draw(self, storage: Any, ring: Ring, batch_size: int) -> Draw: ...

    @abstractmethod
    def _probe(self, storage: Any, ring: Ring, batch_size: int) -> None:
        """Raises ``NothingToDraw`` if ``_draw`` would, and leaves the generator alone."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]: ...

    def _draw_checked(self, storage: Any, batch_size: int) -> tuple[Ring, Draw]:
        ring = storage_ring(storage, self.keys)
        require_steps(ring)
        return ring, self._draw(storage, ring, whole("batch_size", batch_size))

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[str, Any]]:
        """Storage coordinates of one batch, as TorchRL's buffers ask for them."""
        ring, draw = self._draw_checked(storage, batch_size)
        _in_flight.finish = draw.finish
        cells = ring.cells(draw.steps)
        return cells if storage.ndim == 1 else ring.coordinates(cells), {}

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        """Whether there is a batch to draw now."""
        try:
            ring = storage_ring(storage, self.keys)
            require_steps(ring)
            self._probe(storage, ring, batch_size)
        except NothingToDraw:
            return False
        return True

    def _set_sample_names(self, data: TensorDictBase) -> TensorDictBase:
        finish, _in_flight.finish = getattr(_in_flight, "finish", None), None
        if finish is not None:
            with _torchrl.unlocked(data):
                for path, leaf in finish(take_apart(data)[0]).items():
                    data.set(path, leaf)
                data.names = [None, "time"]
        return data

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        """Called by TorchRL after a write."""
        if self._loaded_ledger is not None and storage is not None:
            Ledger.of(storage)

    def _storage_changed(self) -> None:
        """Called after a ``refresh``."""

    def _empty(self) -> None:
        self._storage_changed()

    def _progress(self) -> dict[str, Any] | None:
        """How far the sampler has come. Its tensors are never changed in place."""
        return None

    def _resume(self, progress: dict[str, Any] | None) -> None:
        self._empty()

    def state_dict(self) -> dict[str, Any]:
        """The epoch under way and, for a stock buffer, which steps are unscored."""
        ledger = self._loaded_ledger
        if ledger is None and self._ledger is not None:
            ledger = self._ledger.state_dict()
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "sampler": repr(self),
            "progress": self._progress(),
            "ledger": ledger,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state of another kind of sampler starts this one afresh."""
        if "format" not in state_dict:
            self._empty()
            return
        _state.check_header(state_dict, _FORMAT, _VERSION)
        state = _state.cloned(state_dict)
        self._resume(state["progress"] if state["sampler"] == repr(self) else None)
        self._loaded_ledger = state["ledger"] or {"seen": 0, "refreshed": 0, "columns": []}

    def dumps(self, path: str | Path) -> None:
        """Saves ``state_dict`` into a folder."""
        _state.save(path, self.state_dict())

    def loads(self, path: str | Path) -> None:
        """Loads what ``dumps`` saved."""
        ours = (Path(path) / _state.MANIFEST).exists()
        self.load_state_dict(_state.load(path, _FORMAT, _VERSION)[0] if ours else {})

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__}({settings})"


def require_steps(ring: Ring) -> None:
    if not ring.size:
        raise NothingToDraw("Cannot sample: the buffer is empty. Write to it first, with extend.")


def no_usable_step(ring: Ring) -> NothingToDraw:
    causes = ["masked"]
    if ring.reach:
        causes.append(f"without the {ring.reach} earlier steps that their history windows need")
    if ring.horizon > 1:
        causes.append(f"without the {ring.horizon} steps that incomplete='drop' needs")
    return NothingToDraw(
        f"Cannot sample: all {ring.size} steps are {', or '.join(causes)}. Write more steps."
    )


def fingerprint(storage: Any, ring: Ring) -> tuple[int, ...]:
    """Changes whenever a result that was derived from the ring may have."""
    return id(storage), _torchrl.revision(storage), ring.horizon


def integers(high: int, count: int, rng: torch.Generator | None, device: torch.device) -> Tensor:
    source = device if rng is None else rng.device
    return torch.randint(high, (count,), generator=rng, device=source).to(
        device, non_blocking=device.type != "cpu"
    )


def shuffled(steps: Tensor, rng: torch.Generator | None) -> Tensor:
    source = steps.device if rng is None else rng.device
    order = torch.randperm(len(steps), generator=rng, device=source)
    return steps.index_select(0, order.to(steps.device, non_blocking=not steps.is_cpu))


def by_rejection(
    count: int, budget: int, propose: Callable[[int], Tensor], exact: Callable[[int], Tensor]
) -> Tensor:
    """``count`` uniform draws, at a cost that does not depend on the ring in the usual case.

    ``propose(n)`` gives the accepted ones among n uniform proposals. After three growing rounds,
    or at ``budget`` proposals, ``exact`` draws the rest from a scan of the ring.
    """
    parts = []
    for proposals in (count + count // 2 + 8, 8 * count + 64, 64 * count + 512):
        if not count or proposals > budget:
            break
        parts.append(propose(proposals)[:count])
        count -= len(parts[-1])
    if count:
        parts.append(exact(count))
    return parts[0] if len(parts) == 1 else torch.cat(parts)
