"""Warning of writes that are well formed, but whose links are probably not what the user meant."""

from __future__ import annotations

import warnings

import torch

from torchrl_traj.kernels import plain, runs_ahead
from torchrl_traj.schema import differs, moved, show
from torchrl_traj.store._own import OwnStore
from torchrl_traj.store._write import Write
from torchrl_traj.timeline import Ring, jump_before

_EARLY_WRITES = 8  # So many are checked for a missing ``continues=False``.
_SIZES_CHECKED = (64, 256, 1024)  # Missing links are counted when a buffer passes these.


def warn_of_bad_links(store: OwnStore, write: Write) -> None:
    """For a write that was just stored. A store warns once."""
    now, columns = store.now, store.columns
    if store.has_warned_of_links or columns is None:
        return
    table, fault = columns.table, None
    # Stacks make a wrong link costly, so they are checked for good where that stalls no card.
    stacked = table.windows and not runs_ahead(table.device)
    if stacked and not write.leaves.keys().isdisjoint(table.windows):
        fault = _unlike_stacks(store.ring(one_step=True), write)
    if now.writes <= _EARLY_WRITES or (stacked and write.steps > 1):
        fault = _jump(store.ring(), write) or fault
    before = (now.total - write.steps) * table.lanes
    if before < _SIZES_CHECKED[-1] and (
        table.rebuilt or store.settings.looks_ahead or _mixed(store)
    ):
        passes_one = any(before < size <= now.total * table.lanes for size in _SIZES_CHECKED)
        fault = fault or (_missing_links(store.ring()) if passes_one else None)
    if fault is not None:
        store.has_warned_of_links = True
        warnings.warn(fault, stacklevel=4)


def _jump(ring: Ring, write: Write) -> str | None:
    if (path := jump_before(ring, write.steps)) is None:
        return None
    return (
        f"This write is linked to the one before, but its first {show(path)} is not that one's "
        "last next observation. If it is a separate rollout, pass continues=False, or record "
        "is_init or trajectory ids."
    )


def _unlike_stacks(ring: Ring, write: Write) -> str | None:
    """Whether the windows that came with the write's first row are not those that reads rebuild."""
    steps = ring.grid(ring.length - write.steps)[0]
    usable = ring.usable(steps)
    paths = [path for path in ring.table.windows if path in write.leaves]
    for path, rebuilt in ring.read(steps, paths).items():
        seen = moved(write.grid(path)[0], ring.device).to(rebuilt.dtype)
        if seen.shape == rebuilt.shape and (differs(seen, rebuilt) & usable).any():
            return (
                f"The policy saw another {show(path)} than the buffer rebuilds. Was the "
                "environment stepped between two rollouts? Evaluate in an environment of its own."
            )
    return None


def _mixed(store: OwnStore) -> bool:
    """Whether the steps say which environment each is from, as an asynchronous collector's do."""
    return store.columns is not None and store.columns.table.has(("env_index",))


def _missing_links(ring: Ring) -> str | None:
    links: plain.Links = ring.links()
    unfinished = (links.mask & ~links.done & ~links.cut)[:-1] & links.mask[1:]
    missing, possible = torch.stack(
        [(unfinished & ~links.link[:-1]).sum(), unfinished.sum()]
    ).tolist()
    if possible < 32 or 2 * missing <= possible:
        return None
    return (
        f"{missing} of {possible} steps are not linked to the next, though no episode ends there, "
        "so windows, slices and n-step returns stop short. Several environments seem to share a "
        "lane. For flattened batches, build the buffer with num_envs= their number. From an "
        "AsyncBatchedCollector, take yield_completed_trajectories=True, and use add_episodes."
    )
