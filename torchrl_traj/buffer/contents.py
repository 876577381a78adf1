"""``trajectories`` and ``episodes``, which return the contents of any buffer in time order.

A *lane* holds the steps of one environment. A *segment* is an episode, or the part of one that is
held. A step's *serial* is a number that still identifies it after later writes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from torchrl_traj.keys import DEFAULT_KEYS, Keys, checked_keys
from torchrl_traj.ring.ring import ring_of, runs_of
from torchrl_traj.store.view import call_with_buffer, is_buffer, viewing
from torchrl_traj.tensors import time_dim_of


def trajectories(buffer: ReplayBuffer, *, keys: Keys | None = None) -> TensorDictBase:
    """Returns a ``[B, T]`` copy of the steps that a buffer holds, oldest step first.

    The last dimension is named "time", and a one-dimensional storage gives B = 1. History windows
    are rebuilt, and steps whose history is not held are masked. The transitions are one-step, and
    the buffer's transforms do not run. Where an episode was cut between two writes, for example by
    ``continues=False`` or by adding two buffers, ``("collector", "cut")`` is True, and this
    package's estimators treat that as a boundary.

    Args:
        buffer: a ``TrajectoryBuffer``, or any TorchRL replay buffer with a tensor storage.
        keys: a ``Keys`` with the names of the entries. The default for a ``TrajectoryBuffer`` is
            its own.

    Example:
        >>> buffer = TrajectoryBuffer(4)
        >>> for data in rollout(lanes=1, steps=6).split(3, 1):  # observations 1 to 6
        ...     _ = buffer.extend(data)
        >>> trajectories(buffer)["observation"].flatten()
        tensor([3., 4., 5., 6.])
    """
    if not is_buffer(buffer):
        raise TypeError(f"trajectories needs a replay buffer, got {type(buffer).__name__}.")
    return call_with_buffer(buffer, _trajectories, keys)


def _trajectories(buffer: ReplayBuffer, keys: Keys | None) -> TensorDictBase:
    with viewing(buffer, keys, "trajectories") as view:
        ring, steps = view.ring, view.ring.grid().T
        leaves = {path: x.transpose(0, 1) for path, x in ring.read(steps).items()}
        view.annotate(leaves)
        leaves = {path: x.transpose(0, 1).contiguous() for path, x in leaves.items()}
        data = ring.assembled(leaves, steps.shape, timed=True)
        for path, entry in view.non_tensors(steps).items():
            data.set(path, entry)
        return data


def episodes(
    data: ReplayBuffer | TensorDictBase, *, keys: Keys | None = None
) -> Iterator[TensorDictBase]:
    """Returns an iterator over the episodes of a buffer or a rollout, each a 1-D TensorDict.

    The dimension is named "time". Episodes are ordered by the time of their first step, and then by
    lane (environment). The first and the last of a lane may be incomplete, and an episode that was
    cut between two writes comes in parts. Masked steps are left out.

    A rollout's episodes are views of it. A buffer's episodes are copied one at a time, and one that
    a write displaces in the meantime is left out. They have their history windows, which may reach
    back before their first step, but no future windows and no windows at offsets.

    Args:
        data: a rollout, a ``TrajectoryBuffer``, or any TorchRL replay buffer with a tensor storage.
        keys: a ``Keys`` with the names of the entries. The default for a ``TrajectoryBuffer`` is
            its own.

    Example:
        >>> data = rollout(lanes=1, steps=5)
        >>> data["next", "done"][0, 1] = True
        >>> [len(episode) for episode in episodes(data)]
        [2, 3]
    """
    if isinstance(data, TensorDictBase):
        return _of_rollout(data, time_dim_of(data) or 0, checked_keys(keys) or DEFAULT_KEYS)
    if not is_buffer(data):
        raise TypeError(
            f"episodes needs a TensorDict or a replay buffer, got {type(data).__name__}."
        )
    segments = call_with_buffer(data, _segments, keys) if len(data) else []
    found = (call_with_buffer(data, _segment, keys, *segment) for segment in segments)
    return (episode for episode in found if episode is not None)


def _of_rollout(data: TensorDictBase, dim: int, keys: Keys) -> Iterator[TensorDictBase]:
    """Yields a view of each segment of a rollout whose time dimension is ``dim``."""
    if not data.batch_size.numel():
        return
    links = ring_of(data, dim, keys)[0].links()
    lanes = list(itertools.product(*map(range, data.shape[:dim] + data.shape[dim + 1 :])))
    for first, length in zip(*[x.tolist() for x in runs_of(links.mask, links.link)]):
        time, lane = divmod(first, len(lanes))
        index = (*lanes[lane][:dim], slice(time, time + length), *lanes[lane][dim:])
        yield data[index].copy().rename("time")


def _segments(buffer: ReplayBuffer, keys: Keys | None) -> list[tuple[int, int]]:
    """Returns, for each segment of a buffer, the serial of its first step and its length."""
    with viewing(buffer, keys, "episodes") as view:
        ring = view.ring
        first, length = ring.segments()
        return list(zip((first + ring.first_serial).tolist(), length.tolist()))


def _segment(
    buffer: ReplayBuffer, keys: Keys | None, serial: int, length: int
) -> TensorDictBase | None:
    """Returns a copy of the segment that starts at ``serial``, or None if it has been displaced."""
    if not len(buffer):
        return None
    with viewing(buffer, keys, "episodes") as view:
        ring = view.ring
        first = serial - ring.first_serial
        steps = torch.arange(length, device=ring.device) * ring.lanes + first
        held = first >= 0 and first + (length - 1) * ring.lanes < ring.size
        if not held or (ring.head.reach and not ring.usable(steps[:1])):
            return None
        paths = [*ring.table.stored, *ring.table.windows]
        return ring.assembled(ring.read(steps, paths), [length], timed=True)
