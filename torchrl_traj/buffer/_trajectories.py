"""``trajectories``: what any buffer holds, in time order."""

from __future__ import annotations

from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.schema import Keys, assemble, take_apart
from torchrl_traj.store import at_home, is_buffer, viewing


def trajectories(buffer: ReplayBuffer, *, keys: Keys | None = None) -> TensorDictBase:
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


def _trajectories(buffer: ReplayBuffer, keys: Keys | None) -> TensorDictBase:
    with viewing(buffer, keys, "trajectories") as view:
        ring, steps = view.ring, view.ring.grid().T
        leaves = {path: x.transpose(0, 1) for path, x in ring.read(steps).items()}
        view.annotate(leaves)
        leaves = {path: x.transpose(0, 1).contiguous() for path, x in leaves.items()}
        data = assemble(leaves, ring.table.groups, steps.shape, ring.device, timed=True)
        contents = compat.contents(buffer.storage)
        for path in take_apart(contents)[2]:  # A stock storage may hold non-tensor entries.
            entry = contents.get(path).reshape(-1)[ring.cells(steps).reshape(-1)]
            data.set(path, entry.reshape(steps.shape))
        return data
