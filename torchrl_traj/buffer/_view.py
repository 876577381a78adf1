"""One way to read any buffer: ours or stock, in this process or in a Ray actor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer

from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._boundary import CUT
from torchrl_traj.ring._columns import Leaves, assemble, take_apart
from torchrl_traj.ring._keys import Keys, checked_keys
from torchrl_traj.ring._ring import Ring
from torchrl_traj.ring._scores import Ledger, NothingToDraw
from torchrl_traj.ring._sources import owner_of, storage_ring
from torchrl_traj.windows._reader import Reader

Result = TypeVar("Result")


def is_buffer(data: Any) -> bool:
    return isinstance(data, ReplayBuffer) or _torchrl.ray_actor(data) is not None


def at_home(buffer: Any, function: Callable[..., Result], *args: Any) -> Result:
    """``function(buffer, *args)``, run in the Ray actor if one hosts the buffer."""
    actor = _torchrl.ray_actor(buffer)
    if actor is None:
        return function(buffer, *args)
    import ray

    return ray.get(actor.__ray_call__.remote(function, *args))


class View(NamedTuple):
    """A buffer's one-step contents."""

    storage: Any
    ring: Ring
    reader: Reader
    ledger: Ledger | None

    def annotate(self, leaves: Leaves, steps: Tensor) -> None:
        """Adds what the boundary rule needs beside the stored flags."""
        ring = self.ring
        if self.reader.windows:
            ring.put_mask(leaves, ring.usable()[steps])
        if "cut" in ring.marks and (cut := ring.marks["cut"][ring.cells(steps)]).any():
            leaves[CUT] = cut


@contextmanager
def viewing(buffer: Any, keys: Keys | None, who: str) -> Iterator[View]:
    """Locks a local buffer that holds steps."""
    storage = buffer.storage
    owner = owner_of(storage)
    with _torchrl.Lock(buffer if owner is None else owner):
        keys = checked_keys(keys) or (None if owner else getattr(buffer.sampler, "keys", None))
        ring = storage_ring(storage, keys if isinstance(keys, Keys) else None).one_step()
        if not ring.size:
            raise NothingToDraw(f"{who} got an empty buffer. Write to it first, with extend.")
        ledger = Ledger.of(storage)
        if ledger is not None:
            ledger.catch_up(ring)
        yield View(
            storage, ring, Reader(ring.columns) if owner is None else owner._tape.reader, ledger
        )


def trajectories(buffer: Any, *, keys: Keys | None = None) -> TensorDictBase:
    """A ``[B, T]`` copy of what a buffer holds, oldest step first, the last dim named "time".

    History windows are rebuilt, and steps that lack theirs are masked. Transitions are one-step,
    and the buffer's transforms do not run. Links that ``continues=False`` or ``+`` cut are marked
    in ``("collector", "cut")``, which the boundary rule honours. A flat storage is one lane.

    Args:
        buffer: any TorchRL replay buffer over a tensor storage.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

    Example:
        >>> buffer = TrajectoryBuffer(4)
        >>> for data in rollout(lanes=1, steps=6).split(3, 1):  # observations 1 to 6
        ...     _ = buffer.extend(data)
        >>> trajectories(buffer)["observation"].flatten()
        tensor([3., 4., 5., 6.])
    """
    if not is_buffer(buffer):
        raise TypeError(f"trajectories needs a replay buffer, got {type(buffer).__name__}.")
    return at_home(buffer, _trajectories, keys)


def _trajectories(buffer: Any, keys: Keys | None) -> TensorDictBase:
    with viewing(buffer, keys, "trajectories") as view:
        ring, steps = view.ring, view.ring.grid()
        leaves = view.reader.read(ring, steps)
        view.annotate(leaves, steps)
        data = assemble(leaves, view.reader.groups, steps.shape, ring.device, timed=True)
        contents = _torchrl.contents(view.storage)
        for path in take_apart(contents)[2]:  # A stock storage may hold non-tensor entries.
            entry = contents.get(path).reshape(-1)[ring.cells(steps).reshape(-1)]
            data.set(path, entry.reshape(steps.shape))
        return data
