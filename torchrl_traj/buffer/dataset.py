"""``StepDataset``, which presents a buffer's steps as a PyTorch map-style dataset."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from typing import SupportsIndex

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.utils.data import Dataset
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.buffer.batches import deliver, gather
from torchrl_traj.kernels.backends import before_call
from torchrl_traj.kernels.jobs import Draw
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import no_usable_step, require_steps, reseed_in_worker
from torchrl_traj.store.view import own_store
from torchrl_traj.tensors import moved


class _Step(TensorDict):
    """One step of a dataset.

    PyTorch's default collation takes a TensorDict for a dict and iterates over it. This class
    raises a helpful error when that happens.
    """

    def __iter__(self) -> Iterator[TensorDictBase]:
        if not self.ndim:
            raise TypeError(
                "A step is a TensorDict, which cannot be iterated as PyTorch's default collation "
                "does. Pass collate_fn=dataset.collate to the DataLoader."
            )
        return super().__iter__()

    def memmap(self, *args: object, **kwargs: object) -> TensorDictBase:
        """Saves the step as a plain TensorDict, because ``load`` would not find this class."""
        return TensorDict(dict(self.items()), self.shape, self.device).memmap(*args, **kwargs)


class StepDataset(Dataset[TensorDictBase]):
    """The dataset that ``TrajectoryBuffer.dataset`` returns.

    To find the step of an item, it keeps only two numbers for each segment (a run of consecutive
    steps of one episode), and nothing for each step.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer, self._store = buffer, own_store(buffer)
        store = self._store
        with store.locked():
            ring = store.ring()
            require_steps(ring)
            self._made_for = self._stamp(ring)
            scored = store.scored_steps(ring, getattr(buffer.sampler, "unscored", "raise"))
            served = scored.without_skipped(scored.usable())
            first, length = [x.cpu().numpy() for x in scored.segments(served)]
        if not len(first):
            raise no_usable_step(ring)
        self._stops, self._lanes = length.cumsum(), ring.lanes
        # ``_stops`` has the item number just past each segment. Item i of the dataset is the step
        # ``origin + i * lanes``, with the origin of the segment that it falls in.
        self._origins = first - (self._stops - length) * ring.lanes

    def _stamp(self, ring: Ring) -> Hashable:
        """Returns a value that changes whenever the buffer's usable steps may have changed."""
        return self._store.steps_stamp(), ring.head.horizon

    def _ring(self) -> Ring:
        """Returns the steps held. Raises if they have changed since the dataset was made."""
        ring = self._store.ring()
        if self._stamp(ring) != self._made_for:
            raise RuntimeError(
                "The buffer's steps have changed since this dataset was made, so its indices "
                "would refer to other steps. Call dataset() again, and make a new DataLoader."
            )
        return ring

    def __len__(self) -> int:
        with self._store.locked():
            self._ring()
        return int(self._stops[-1])

    def __getitem__(self, item: int) -> TensorDictBase:
        batch = self.__getitems__(np.reshape(item, -1))
        if np.ndim(item):
            return batch
        step = batch[0]
        return (
            _Step(dict(step.items()), step.shape, step.device) if type(step) is TensorDict else step
        )

    @torch.compiler.disable
    def __getitems__(self, items: Sequence[int] | np.ndarray) -> TensorDictBase:
        """Returns the items as one batch, from a single read. ``DataLoader`` calls this."""
        numbers = self._checked(items)
        origins = self._origins[self._stops.searchsorted(numbers, side="right")]
        return self.at_steps(torch.from_numpy(origins + numbers * self._lanes), unchecked=False)

    def at_steps(self, steps: Tensor, unchecked: bool) -> TensorDictBase:
        """Returns the batch at these steps of the ring. ``unchecked`` masks any unusable ones."""
        buffer, store = self._buffer, self._store
        reseed_in_worker(compat.generator_of(buffer))
        with store.locked():
            ring = self._ring()
            before_call(ring.device, "dataset")
            batch = gather(
                buffer, store, ring, Draw(moved(steps, ring.device), unchecked=unchecked)
            )
        return deliver(buffer, store.settings.keys, batch)

    def _checked(self, items: Sequence[int] | np.ndarray) -> np.ndarray:
        """Returns the indices as int64, with negative ones counted from the end, or raises."""
        numbers, count = np.asarray(items), self._stops[-1]
        if numbers.dtype.kind not in "iu" or numbers.ndim != 1:
            raise TypeError(f"A dataset's items are indexed by integers, got {items!r}.")
        wrapped = numbers.astype(np.int64, copy=False) % count
        if (wrapped != numbers).any():
            outside = numbers[(numbers < -count) | (numbers >= count)]
            if len(outside):
                raise IndexError(f"There is no item {outside[0]} among {count} in this dataset.")
        return wrapped

    @staticmethod
    def collate(batch: TensorDictBase | list[TensorDictBase]) -> TensorDictBase:
        """Returns ``batch`` as one TensorDict. Pass this as a ``DataLoader``'s ``collate_fn``.

        Args:
            batch: a batch that the dataset read at once, which is returned as it is; or a list of
                steps from a wrapper that reads item by item, which is stacked.
        """
        return torch.stack(batch) if isinstance(batch, list) else batch

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        len(self)  # Raises if the steps have changed.
        # An ordinary pickle copies the buffer, so the copy's steps must be indexed again.
        if get_spawning_popen() is None:
            return StepDataset, (self._buffer,)
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in vars(self).items() if name != "_store"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _store=own_store(state["_buffer"]))
