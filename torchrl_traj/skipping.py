"""Masks the skipped steps of a sampled batch.

A *skipped* step is one that ``Keys(skip=...)`` marks as context, such as a token of a prompt. The
model sees it, but the policy did not choose it, so a loss must leave it out.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.kernels.backends import require_binary
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import BURN_IN_MASK, Keys, Path, path_of, show, skip_path


def skip_flags(path: Path, entry: Tensor, batch: Sequence[int]) -> Tensor:
    """Checks that the skip entry has one flag for each step, and returns bools shaped ``batch``."""
    if entry.shape[len(batch) :].numel() != 1:
        raise ValueError(
            f"Keys(skip=...) needs one flag for each step, but {show(path)} has shape "
            f"{list(entry.shape[len(batch) :])} for each. To leave out parts of a step, use a mask."
        )
    require_binary(show(path), entry)
    return entry.reshape(batch).bool()


def mask_skipped(batch: TensorDictBase, keys: Keys, is_sliced: bool) -> None:
    """Sets the mask to False at the skipped steps of a batch, so that a loss leaves them out.

    In slices, ``burn_in_mask`` is set to True at those steps, which distinguishes them from
    padding.
    """
    if (path := skip_path(keys, batch.__contains__)) is None:
        return
    skip, mask_path = skip_flags(path, batch.get(path), batch.shape), path_of(keys, "mask")
    mask = batch.get(mask_path).bool() if mask_path in batch else skip.new_ones(batch.shape)
    batch.set(mask_path, mask & ~with_rank(skip, mask.ndim))
    if is_sliced:
        context = skip & mask.reshape(*batch.shape, -1).any(-1)
        batch.set(BURN_IN_MASK, context | batch.get(BURN_IN_MASK, context))
