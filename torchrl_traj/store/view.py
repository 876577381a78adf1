"""Reaches the steps of any buffer: ours or TorchRL's, in this process or in a Ray actor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, TypeVar

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer, TensorStorage
from torchrl.data.replay_buffers import Sampler

from torchrl_traj import compat
from torchrl_traj.kernels.backends import before_call
from torchrl_traj.keys import CUT_KEY, Keys, Path, checked_keys
from torchrl_traj.ring.read import put_mask
from torchrl_traj.ring.ring import Ring
from torchrl_traj.store.base import NothingToDraw, Store
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.stock import store_of
from torchrl_traj.tensors import Leaves, take_apart

Result = TypeVar("Result")


def is_buffer(data: object) -> bool:
    return isinstance(data, ReplayBuffer) or compat.ray_actor(data) is not None


def call_with_buffer(
    buffer: ReplayBuffer, function: Callable[..., Result], *args: object
) -> Result:
    """Returns ``function(buffer, *args)``, which runs in the Ray actor if one hosts the buffer."""
    actor = compat.ray_actor(buffer)
    if actor is None:
        return function(buffer, *args)
    import ray

    return ray.get(actor.__ray_call__.remote(function, *args))


class View(NamedTuple):
    """The steps of a buffer, or of a rollout, as one-step transitions. A rollout has no store."""

    ring: Ring
    store: Store | None = None
    # A rollout, and the number of the step at each position of its batch.
    rollout: tuple[TensorDictBase, Tensor] | None = None
    sampler: Sampler | None = None  # It is the buffer's sampler.

    def non_tensors(self, steps: Tensor) -> dict[Path, TensorDictBase]:
        """Returns the non-tensor entries of a rollout or a stock storage at these ``steps``."""
        if isinstance(self.store, OwnStore):  # It stores text as columns of hashes.
            return {}
        if self.store is not None:
            data, places = compat.contents(self.store.storage), None
        else:
            assert self.rollout is not None
            data, places = self.rollout
        if not (paths := take_apart(data)[2]):
            return {}
        flat = self.ring.cells(steps) if places is None else places.flatten().argsort()[steps]
        flat = flat.reshape(-1).cpu()
        return {path: data.get(path).reshape(-1)[flat].reshape(steps.shape) for path in paths}

    def annotate(self, leaves: Leaves) -> None:
        """Adds the mask and the cut links to ``leaves``, which are ``[length, lanes, ...]``.

        With them, code that gets only these tensors finds the same boundaries as the ring.
        """
        ring = self.ring
        if ring.table.windows or ring.table.is_restricted:
            if ring.keys.mask is None:
                leaves.pop(ring.table.mask_path, None)
            put_mask(leaves, ring.table.mask_path, ring.usable().view(ring.length, ring.lanes))
        if self.store is not None:
            cuts = ring.cuts()
            leaves |= {CUT_KEY: cuts} if cuts.any() else {}


@contextmanager
def viewing(
    buffer: ReplayBuffer, keys: Keys | None, who: str, attach: bool = False
) -> Iterator[View]:
    """Locks a local buffer, and yields a ``View`` of its steps. Raises if it is empty.

    Args:
        keys: names that override those of the buffer or of its sampler.
        who: the name of the calling function, for error messages.
        attach: whether a stock storage is to keep its store, as it must if scores are written.
    """
    with compat.stock_lock(buffer) if owner_of(buffer.storage) is None else nullcontext():
        store = store_of(buffer.storage, attach)
        with store.locked():
            keys = checked_keys(keys)
            if keys is None and not isinstance(store, OwnStore):
                keys = getattr(buffer.sampler, "keys", None)
            ring = store.ring(keys if isinstance(keys, Keys) else None, one_step=True)
            before_call(ring.device, who)
            if not ring.size:
                raise NothingToDraw(f"{who} got an empty buffer. Write to it first, with extend.")
            yield View(ring, store, sampler=buffer.sampler)


def owner_of(storage: TensorStorage) -> OwnStore | None:
    """Returns the store of the ``TrajectoryBuffer`` that writes ``storage``, or None."""
    return next((e for e in compat.attached(storage) if isinstance(e, OwnStore)), None)


def own_store(buffer: ReplayBuffer) -> OwnStore:
    """Returns the store of a ``TrajectoryBuffer`` in this process."""
    # A mix asks this several times a draw, and calling ``owner_of`` would slow that draw by 5%.
    _, attached = compat.listeners(buffer)
    for entity in attached:
        if isinstance(entity, OwnStore):
            return entity
    raise TypeError(f"Expected a TrajectoryBuffer, got {type(buffer).__name__}.")
