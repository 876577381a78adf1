"""Chooses, batches and pads the episodes for ``loader(whole_episodes=True)``.

The loader encodes a slice as one integer: ``first_step * length + unused_slots``. An episode is
encoded in the same way, as a slice whose ``length`` is so large that every episode fits.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels.jobs import Draw
from torchrl_traj.kernels.operands import BEGINS, LEARNING, OPENS, Slicing
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.pieces import Pieces, sizes_of
from torchrl_traj.store.base import NothingToDraw, Store, drawable_steps
from torchrl_traj.tensors import moved

WHOLE_EPISODES = Slicing(length=1 << 28, pad=True, by_segment=True)


def held_episodes(store: Store, ring: Ring, unscored: str, since: int) -> Pieces:
    """Returns the whole, scored episodes that end at the time ``since`` or later."""
    first, length = ring.segments()
    last = first + (length - 1) * ring.lanes
    is_wanted = ring.are_whole(first, last) & (last >= since * ring.lanes)
    first, length = first[is_wanted], length[is_wanted]
    steps, episode = ring.steps_of_runs(first, length)
    if len(first) and store.stale:
        since = int(first.min()) // ring.lanes
        allowed = drawable_steps(store, ring, unscored, since, training=True)
        if allowed is not None:
            is_scored = torch.ones_like(first, dtype=torch.bool)
            is_scored[episode[~allowed[steps - since * ring.lanes]]] = False
            first, length, steps = first[is_scored], length[is_scored], steps[is_scored[episode]]
    if not len(first):
        raise NothingToDraw(
            "The epoch has no whole episode. An episode is served only if the buffer holds both "
            "its start and its end, and none of its steps is waiting for refresh. Write more "
            "steps, or raise num_rollouts or capacity."
        )
    return Pieces((first + 1) * WHOLE_EPISODES.length - length, steps)


def batches_by_length(episodes: Tensor, most_slots: int | None, count: int) -> list[Tensor]:
    """Sorts episodes from the longest to the shortest, and splits them into batches on the CPU.

    Args:
        episodes: the encoded episodes.
        most_slots: the upper limit on a batch's rows times its padded length, or None.
        count: the number of batches, which is used only if ``most_slots`` is None.
    """
    episodes = episodes.cpu()
    lengths, order = sizes_of(episodes, WHOLE_EPISODES.length).sort(descending=True, stable=True)
    if most_slots is None:
        return list(episodes[order].tensor_split(count))
    if lengths[0] > most_slots:
        raise ValueError(
            f"An episode has {int(lengths[0])} steps, but batch_size={most_slots} is the most that "
            "a batch may hold. Raise batch_size, or cut episodes with slice_len."
        )
    rows, start, longest_from = [], 0, lengths.tolist()
    while start < len(episodes):
        rows.append(min(most_slots // longest_from[start], len(episodes) - start))
        start += rows[-1]
    return list(episodes[order].split(rows))


def padded(ring: Ring, episodes: Tensor) -> Draw:
    """Returns a draw with each episode as one padded slice. The padding repeats the last step."""
    # On arrays this small, NumPy is several times quicker than PyTorch.
    first, unused = np.divmod(episodes.cpu().numpy()[:, None], WHOLE_EPISODES.length)
    lengths = WHOLE_EPISODES.length - unused
    times = np.arange(lengths.max())
    steps = first + np.minimum(times, lengths - 1) * ring.lanes
    roles = (times < lengths) * np.uint8(LEARNING)
    roles[:, 0] |= OPENS | BEGINS
    return Draw(
        moved(torch.from_numpy(steps), ring.device), moved(torch.from_numpy(roles), ring.device)
    )
