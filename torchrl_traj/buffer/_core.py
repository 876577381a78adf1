"""What all parts of a ``TrajectoryBuffer`` share: its store, and the way from steps to a batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from torchrl_traj import compat
from torchrl_traj.buffer._prefetch import Prefetcher
from torchrl_traj.buffer._stock_transforms import transformed
from torchrl_traj.samplers import RingSampler
from torchrl_traj.schema import WEIGHT, handing
from torchrl_traj.store import OwnStore, head_of
from torchrl_traj.timeline import Draw, Request, Ring
from torchrl_traj.transforms import AlongTime, parts_of
from torchrl_traj.windows import FutureWindows, HistoryWindows, NStep, lookahead

_CPU = torch.device("cpu")


class Core(TensorDictReplayBuffer):
    _store: OwnStore
    _prefetcher: Prefetcher
    _history: HistoryWindows | None
    _future: FutureWindows | None
    _n_step: NStep | None
    _last_source: str | None = None  # the Ray worker that wrote last

    @contextmanager
    def _at_rest(self) -> Iterator[None]:
        """Locks the store, and takes back the batches that were drawn ahead."""
        with compat.prefetch_lock(self):
            self._prefetcher.rewind(self, self._store)
            with self._store.locked():
                yield

    def _gather(
        self, ring: Ring, draw: Draw, checks: bool = False, sampled: bool = True
    ) -> TensorDictBase:
        """The batch at ``draw``, from a locked store.

        Args:
            checks: mask the steps that are not usable.
            sampled: with n-step returns and ``index``.
        """
        pin = compat.parts(self)[3]
        n_step = self._n_step if sampled and draw.roles is None else None
        masks = n_step is not None or bool(ring.table.windows)
        request = Request(None, n_step is not None, masks, checks, draw.roles is not None, sampled)
        pin = pin and ring.device.type == "cpu"
        batch = ring.plan(request).batch(ring.head, draw, lookahead(n_step), pin)
        if draw.weights is not None:
            compat.set_entries(batch, [(WEIGHT, draw.weights)])
        return batch

    def _deliver(self, batch: TensorDictBase, along_time: bool = True) -> TensorDictBase:
        """Collates, transforms and pins a batch, outside the lock."""
        _, transform, collate, pin = compat.parts(self)
        batch = collate(batch)
        if compat.has_transforms(transform):
            batch = self._transformed(batch, along_time)
        return batch.pin_memory() if pin and getattr(batch, "device", _CPU) == _CPU else batch

    def _transformed(self, batch: TensorDictBase, along_time: bool) -> TensorDictBase:
        with handing(self._store.settings.keys):
            for part in parts_of(self.transform):
                if along_time or not isinstance(part, AlongTime):
                    batch = transformed(part, batch, self._store.settings.keys)
        return batch

    def _announce(self, index: Tensor) -> None:
        """Tells TorchRL's samplers of new steps at ``[n, 2]`` coordinates, as its writer would."""
        for entity in compat.attached(self.storage):
            if entity is not self._store:
                entity.mark_update(index)
        self.sampler.extend(index)

    def _restart_sampler(self) -> None:
        """Makes the sampler treat all that is held as newly written."""
        compat.reset_sampler(self.sampler)
        now, columns = self._store.now, self._store.columns  # It may be in the middle of a restore.
        if columns and now.first < now.written and not isinstance(self.sampler, RingSampler):
            ring = Ring(columns.table, head_of(now, columns.table))
            self._announce(ring.index(ring.grid().view(-1)))
