"""Fills in the flags that a dataset lacks, or that differ between a dataset and later rollouts.

The *end flags* are ``done``, ``terminated`` and ``truncated``.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import (
    END_FLAGS,
    Keys,
    flag_paths,
    path_of,
)
from torchrl_traj.observations import compared
from torchrl_traj.ring.ring import Ring, rollout_ring
from torchrl_traj.store.checks import Write, check_size
from torchrl_traj.store.own import OwnStore
from torchrl_traj.tensors import Leaves


def end_flags(done: Tensor, terminated: Tensor, keys: Keys, beside: Leaves) -> Leaves:
    """Returns all three end flags, under the keys that they have or would have in ``beside``."""
    found = flag_paths(keys, beside.__contains__)
    group = found.get("done", path_of(keys, "done"))[:-1]
    paths = [
        found.get(field) or (path if (path := path_of(keys, field)) in beside else (*group, field))
        for field in END_FLAGS
    ]
    return dict(zip(paths, (done, terminated, done & ~terminated)))


def implied_end_flags(leaves: Leaves, keys: Keys) -> Leaves:
    """Returns the end flags that ``leaves`` lacks, computed from those that it has."""
    found = flag_paths(keys, leaves.__contains__)
    ends = {field: leaves[found[field]].bool() for field in END_FLAGS if field in found}
    implied = end_flags(*plain.endings(ends), keys, leaves) if ends else {}
    return {path: x for path, x in implied.items() if path not in leaves}


def truncated_at_jumps(write: Write, keys: Keys) -> tuple[Write, int]:
    """Truncates an episode wherever a next observation differs from the following observation.

    Returns the updated steps, and the number of truncations that were added.
    """
    grids = {path: write.grid(path) for path in write.leaves}
    ring = rollout_ring(grids, write.groups, keys)
    links, lanes = ring.links(), ring.lanes
    jumps = torch.zeros_like(links.link)
    for own, following, ended in ring.table.observation_pairs(compared(ring.table.leaves, keys, 2)):
        assert isinstance(following, Tensor)
        unlike = plain.unlike(following[:-lanes], own[lanes:], [x[:-lanes] for x in ended])
        jumps[:-1] |= unlike.view(-1, lanes)
    jumps &= links.link
    if not (count := int(jumps.sum())):
        return write, 0
    grids, paths = ring.table.leaves, ring.table.flag_paths
    ends = {field: grids[paths[field]].bool() for field in END_FLAGS if field in paths}
    done, terminated = plain.endings(ends or {"truncated": jumps.unsqueeze(-1)})
    grids = grids | end_flags(done | with_rank(jumps, done.ndim), terminated, keys, grids)
    return write._replace(leaves=grids, batch=jumps.shape, time_dim=0), count


def reconciled(store: OwnStore, write: Write) -> Write:
    """Makes a write and a store that holds loaded episodes agree on which flags they have.

    Flags that only the write has are added to the stored steps. Returns the write, with any end
    flags added that it omits and that the store has as optional columns.
    """
    ring = store.ring()
    table = ring.table
    check_size(write, store.settings, table.rows * table.lanes, table.lanes, has_episodes=True)
    if ring.size and not all(map(table.has, write.leaves)):
        for path, x in _flags_of_stored_steps(ring, write).items():
            like = write.grid(path)
            shape = ring.length, ring.lanes, *like.shape[2:]
            x = x if x.shape == shape else with_rank(x, len(shape)).expand(shape)
            store.put({path: x.to(like.dtype).contiguous()})
    # The write omits some optional columns, and end flags may be among them.
    if store.stale.keys() - write.leaves.keys():
        implied = implied_end_flags(write.leaves, ring.keys)
        lacking = {path: x for path, x in implied.items() if path in store.stale}
        return write._replace(leaves=write.leaves | lacking)
    return write


def _flags_of_stored_steps(ring: Ring, write: Write) -> Leaves:
    """Returns ``[length, lanes, ...]`` values for the flags that only the write has."""
    keys, table = ring.keys, ring.table
    never = torch.zeros((), dtype=torch.bool, device=ring.device).expand(ring.length, ring.lanes)
    # TorchRL also keeps end flags at the root, where they are always False.
    flags: Leaves = {(field,): never for field in END_FLAGS}
    flags[("next", *path_of(keys, "is_init"))] = never
    flags[path_of(keys, "traj_ids")] = torch.tensor(-1, device=ring.device).expand(never.shape)
    flags[path_of(keys, "mask")] = ~never
    flags[path_of(keys, "is_init")] = ring.links().start
    stored = flag_paths(keys, table.has).values()
    flags |= implied_end_flags({p: ring.in_order(table.leaves[p]) for p in stored}, keys)
    return {p: x for p, x in flags.items() if p in write.leaves and not table.has(p)}
