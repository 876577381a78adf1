"""The rest of TorchRL's interface, where it would go past the store, or could not be right."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.data.replay_buffers import Sampler
from torchrl.envs import Transform

from torchrl_traj import compat
from torchrl_traj._checks import nonnegative, whole
from torchrl_traj.buffer._construction import check_sampler, why_not_shareable
from torchrl_traj.buffer._core import Core
from torchrl_traj.buffer._trajectories import trajectories
from torchrl_traj.samplers import has_own_priorities

_LONGEST_NAP = 0.005  # seconds


class Inherited(Core):
    def __len__(self) -> int:
        store = self._store
        with store.locked():
            columns = store.current()
            return (
                0
                if columns is None
                else (store.now.written - store.now.first) * columns.layout.lanes
            )

    @property
    def write_count(self) -> int:
        """The rows written so far, as TorchRL counts them."""
        with self._store.locked():
            self._store.current()
            return self._store.now.write_count

    def stats(self) -> dict[str, Any]:
        """TorchRL's figures, for the steps that are held."""
        with self._store.locked():
            stats = super().stats() | {"storage_size": len(self), "write_count": self.write_count}
        return stats | {"utilization": stats["size"] / stats["capacity"]}

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether ``sample`` has a batch to give now."""
        with self._store.locked():
            return super().can_sample(batch_size) and len(self) > 0

    def wait_until_sampleable(
        self,
        min_items: int | None = None,
        timeout: float | None = None,
        cancel_event: threading.Event | None = None,
    ) -> bool:
        """As in TorchRL. It polls, since a process could die holding a shared condition."""
        size = whole("min_items", self.batch_size if min_items is None else min_items)
        deadline = time.monotonic() + (
            math.inf if timeout is None else nonnegative("timeout", timeout)
        )
        nap = _LONGEST_NAP / 64
        while self.is_alive:
            if cancel_event is not None and cancel_event.is_set():
                return False
            if self.can_sample(size):
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(nap := min(2 * nap, _LONGEST_NAP))
        raise RuntimeError("The buffer was shut down, so there is nothing to wait for.")

    def _notify_replay_state_change(self) -> None:
        """Nobody waits to be told."""

    def __iter__(self) -> Iterator[TensorDictBase]:
        with self._at_rest():  # So that the sampler knows where its epoch stands.
            return super().__iter__()

    def query(self, predicate: object = None, **options: Any) -> list[Any]:
        """TorchRL's ``query``, over a copy of the steps that are held."""
        if not len(self):
            return []
        return _as_stock(self._transformed(trajectories(self), False)).query(predicate, **options)

    def export(self, exporter: object, /, **options: Any) -> object:
        """TorchRL's ``export``, of a copy of the held steps, lane by lane in time order."""
        stock = _as_stock(trajectories(self).reshape(-1)) if len(self) else ReplayBuffer()
        return stock.export(exporter, **options)

    def as_dataset(self, *, num_batches: int | None = None) -> Iterable[TensorDictBase]:
        """As in TorchRL. The buffer becomes shared if it can, so that workers see later writes."""
        if self.batch_size is not None and why_not_shareable(self) is None:
            self.share()
        return super().as_dataset(num_batches=num_batches)

    @property
    def _requires_shared_state(self) -> bool:
        return not self.shared

    def set_rng(self, generator: torch.Generator | None) -> None:
        """Replaces the generator, for batches that were drawn ahead too."""
        with self._at_rest() if "_store" in self.__dict__ and not self.shared else nullcontext():
            super().set_rng(generator)

    def set_sampler(self, sampler: Sampler) -> Sampler:
        """Replaces the sampler, and returns the one before."""
        options = compat.options(self)
        check_sampler(sampler, self._n_step, None, options["sample_unit"])
        if self.shared and has_own_priorities(sampler):
            raise ValueError("A PrioritizedSampler keeps its priorities in one process. Use ours.")
        with self._at_rest():
            previous = super().set_sampler(sampler)
            self.set_rng(options["generator"])
            if has_own_priorities(sampler) and sampler is not previous:
                self._restart_sampler()
        return previous

    def append_transform(self, transform: Transform, *, invert: bool = False) -> Inherited:
        """As in TorchRL, for batches that were drawn ahead too."""
        with self._at_rest():
            return super().append_transform(transform, invert=invert)

    def insert_transform(
        self, index: int, transform: Transform, *, invert: bool = False
    ) -> Inherited:
        """As in TorchRL, for batches that were drawn ahead too."""
        with self._at_rest():
            return super().insert_transform(index, transform, invert=invert)

    def set_storage(self, storage: object, collate_fn: object = None) -> NoReturn:
        """Not supported: the write head and the rollouts belong to one storage."""
        raise TypeError("A TrajectoryBuffer keeps its storage. Build a new one with storage=.")

    def set_writer(self, writer: object) -> NoReturn:
        """Not supported: the write head and the rollouts belong to one writer."""
        raise TypeError("A TrajectoryBuffer keeps its writer. Build a new one with writer=.")

    def register_save_hook(self, hook: object) -> NoReturn:
        """Not supported: hooks belong to TorchRL's checkpointers, which ``dumps`` does not use."""
        raise TypeError(
            "A TrajectoryBuffer saves its steps as they are, and runs no hooks. To save them in "
            "another form, convert trajectories(buffer)."
        )

    register_load_hook = register_save_hook

    def share(self, shared: bool = True) -> Inherited:
        """Lets processes that start afterwards use this buffer too. It cannot be undone."""
        if "_store" not in self.__dict__:  # TorchRL's constructor comes this way.
            return super().share(False)
        if self.shared and not shared:
            raise ValueError("A shared buffer stays shared. For a private one, use its copy().")
        if shared and not self.shared:
            if fault := why_not_shareable(self):
                raise ValueError(f"This buffer cannot be shared between processes: {fault}.")
            with self._store.locked():
                self._store.share()
                compat.share_buffer(self)
        return self


def _as_stock(data: TensorDictBase) -> ReplayBuffer:
    stock = ReplayBuffer(
        storage=LazyTensorStorage(data.numel(), ndim=data.ndim, device=data.device)
    )
    stock.extend(data)
    return stock
