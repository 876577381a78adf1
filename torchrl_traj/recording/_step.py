"""The arguments of ``Recorder.append`` as checked tensors under TorchRL's keys."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels import hard_flag
from torchrl_traj.schema import DEFAULT_KEYS, Key, Leaves, Path, path_of, show, tensors_of

REWARD, DONE, TERMINATED, TRUNCATED = [
    path_of(DEFAULT_KEYS, field) for field in ("reward", "done", "terminated", "truncated")
]
_RESERVED = {
    "next",
    "collector",
    "is_init",
    "next_reward",
    "next_done",
    "next_terminated",
    "next_truncated",
}


def lanes_of(env_ids: object, num_envs: int) -> np.ndarray:
    ids = np.asarray(env_ids.cpu() if isinstance(env_ids, Tensor) else env_ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"env_ids must be a list of integers, got {env_ids!r}.")
    unknown = ids[(ids < 0) | (ids >= num_envs)]
    if unknown.size:
        raise ValueError(f"Unknown env_ids {unknown.tolist()}: they run from 0 to {num_envs - 1}.")
    if len(set(ids.tolist())) < len(ids):
        raise ValueError(f"env_ids {ids.tolist()} has repeated ids. A lane steps once an append.")
    return ids.astype(np.int64)


def entries_of(values: Mapping[str, object], known: Mapping[Path, Tensor], count: int) -> Leaves:
    """Named values as ``[count, ...]`` tensors; ``next_x`` goes to ``("next", "x")``."""
    for name in _RESERVED.intersection(values):
        raise ValueError(f"The extra {name!r} clashes with what the recorder writes. Rename it.")
    keyed: dict[Key, object] = {
        ("next", name[5:]) if name.startswith("next_") else name: value
        for name, value in values.items()
    }
    leaves = tensors_of(keyed, known)
    for path, leaf in leaves.items():
        if not leaf.ndim or leaf.shape[0] != count:
            raise ValueError(
                f"{show(path)} has shape {list(leaf.shape)}, but its leading dim must be {count}: "
                "num_envs, or len(env_ids)."
            )
    return leaves


def outcomes_of(reward: object, terminated: object, truncated: object, count: int) -> Leaves:
    """A float32 reward, unless it is None, and bool flags, all with a trailing axis."""
    if terminated is None:
        raise TypeError("terminated must be given, with one flag for each environment.")
    leaves = entries_of(
        {"reward": reward, "terminated": terminated, "truncated": truncated}, {}, count
    )
    if truncated is None:
        leaves["truncated",] = torch.zeros_like(leaves["terminated",])
    outcomes: Leaves = {}
    for path, leaf in leaves.items():
        if len(path) > 1 or (path != ("reward",) and leaf.numel() != count):
            raise ValueError(f"{path[0]} must have one entry for each of {count} environments.")
        leaf = leaf.detach() if leaf.requires_grad else leaf
        if path != ("reward",):
            hard_flag(path[0], leaf)
        leaf = leaf.float() if path == ("reward",) else leaf.bool()
        outcomes["next", path[0]] = leaf if leaf.shape[1:][-1:] == (1,) else leaf.unsqueeze(-1)
    return outcomes
