"""A transform that rewrites a column from itself, as reward scaling does, must not compound.

A rewritten step gets a fingerprint of its new value. Fingerprints are entries of the data, so
they follow it into buffers, copies and checkpoints.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from torchrl_traj.schema import (
    REWRITTEN,
    SCORE_FIELDS,
    Keys,
    Path,
    paths_of,
    show,
    take_apart,
    under,
)
from torchrl_traj.scoring._source import declared
from torchrl_traj.transforms import ScoreTransform, parts_of


def fingerprint_key(path: Path) -> Path:
    return (REWRITTEN, "_".join(path))


def suspects(
    transform: Transform, work: TensorDictBase, keys: Keys, fresh: Collection[Path]
) -> list[Path]:
    """The entries, but for ``fresh`` ones, that the transform may rewrite from themselves."""
    parts = [part for part in parts_of(transform) if not isinstance(part, ScoreTransform)]
    if not parts:
        return []
    leaves = take_apart(work)[0]
    reads, writes = [
        set().union(*[declared(p, side) for p in parts]) for side in ("in_keys", "out_keys")
    ]
    found = set(under(leaves, reads)) & set(under(leaves, writes))
    if not all(declared(part, "out_keys") for part in parts):  # A bare function may touch anything.
        scores = {path for field in SCORE_FIELDS for path in paths_of(keys, field)}
        found |= {path for path in leaves if path not in scores and path[0] != REWRITTEN}
    return [path for path in found if path not in fresh and leaves[path].dtype is not torch.bool]


def fingerprints(x: Tensor, batch: torch.Size) -> Tensor:
    """One nonzero integer for each step."""
    rows = x.detach().reshape(batch.numel(), -1).float().contiguous().view(torch.int32)
    weights = torch.arange(1, 2 * rows.shape[1], 2, device=rows.device)
    parts = rows.split(max((1 << 20) // max(rows.shape[1], 1), 1))
    return torch.cat([(part * weights).sum(1) * 2 + 1 for part in parts]).view(batch)


def compounding(path: Path) -> ValueError:
    name = f"scaled_{path[-1]}"
    return ValueError(
        f"The transform rewrites {show(path)} from itself, and an earlier refresh has applied it "
        f"to these steps. Let it write another entry, with out_keys=[{(*path[:-1], name)!r}], "
        "and name that to the estimators, as in Keys(reward=...). Or apply it once, in the "
        "environment."
    )
