"""Selects and serves the steps of greatest advantage."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.checks import Checked, boolean, integer, optional, zero_to_one
from torchrl_traj.kernels.backends import check_values, is_asynchronous
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import Keys, Path, path_of, require, show
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import no_usable_step
from torchrl_traj.samplers.epochs import EpochSampler
from torchrl_traj.store.base import Store, drawable_steps


def _share(name: str, value: float) -> float:
    if not 0 < value <= 1:
        raise ValueError(f"{name} must lie in (0, 1], got {value}.")
    return zero_to_one(name, value)


class TopKAdvantageSampler(EpochSampler):
    """Serves the k unmasked steps of greatest absolute advantage, in ``[batch_size]`` batches.

    Each epoch serves every selected step once, in a new order, and no batch spans two epochs. ``for
    batch in buffer`` finishes the current epoch, while ``buffer.sample()`` continues into the next.
    After a write or a refresh, the steps are selected again and a new epoch starts. Ties go to the
    newer step. An advantage with trailing dimensions is averaged over them, leaving out any masked
    elements.

    Args:
        k: the number of steps to select. If fewer are stored, all are selected.
        fraction: the share of the eligible steps to select, in (0, 1], rounded up. Give either this
            or ``k``.
        signed: whether to rank by the advantage itself, instead of its absolute value.
        drop_last: whether to leave out an epoch's last batch if it is short.
        unscored: what to do about steps that were written after the last ``refresh``, and so have
            no values yet. "raise" raises an error, and "skip" leaves them out.
        keys: the names of the entries. By default they are those of the ``TrajectoryBuffer``.

    Example:
        >>> data = rollout(lanes=1, steps=4)
        >>> data["advantage"] = torch.tensor([[1.0, -5.0, 0.0, 3.0]])
        >>> buffer = TrajectoryBuffer(100, sampler=TopKAdvantageSampler(2), batch_size=2)
        >>> _ = buffer.extend(data)
        >>> sorted(buffer.sample()["advantage"].tolist())
        [-5.0, 3.0]
    """

    k = Checked(optional(integer))
    fraction = Checked(optional(_share))
    signed = Checked(boolean)
    _ranks = True

    def __init__(
        self,
        k: int | None = None,
        *,
        fraction: float | None = None,
        signed: bool = False,
        drop_last: bool = False,
        unscored: str = "raise",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(keys, unscored)
        if (k is None) == (fraction is None):
            raise ValueError(f"Give either k or fraction, got k={k} and fraction={fraction}.")
        self.k, self.fraction, self.signed = k, fraction, signed
        self.drop_last = drop_last

    def _settings(self) -> dict[str, object]:
        names = ("k", "fraction", "signed", "drop_last", "unscored")
        return {name: getattr(self, name) for name in names}

    def _reads(self, store: Store, ring: Ring) -> list[Path]:
        return [path_of(ring.keys, "advantage")]

    def _select(self, store: Store, ring: Ring) -> Tensor:
        allowed = ring.without_skipped(drawable_steps(store, ring, self.unscored))
        if self.k is not None:
            return top_steps(ring, allowed, self.k, self.signed)
        # We use an exact ratio, because in floats 0.07 * 100 would round up to 8.
        share = Fraction(self.fraction or 0).limit_denominator(10**9)
        count = ring.size if allowed is None else int(allowed.sum())
        return top_steps(ring, allowed, max(math.ceil(share * count), 1), self.signed)


def selected_by(sampler: TopKAdvantageSampler, store: Store, ring: Ring) -> Tensor:
    """Returns the steps that the sampler would select from this ring."""
    return sampler._select(store, ring)


def ranking(ring: Ring, steps: Tensor | None, signed: bool = False) -> Tensor:
    """Returns the mean absolute advantage of each of ``steps``, or of all steps if that is None.

    With ``signed``, it returns the mean advantage.
    """
    path = require(ring.keys, "advantage", ring.table.has)
    score = ring.in_order(ring.table.leaves[path]).detach().flatten(0, 1)
    score = score if score.dtype is torch.float64 else score.float()
    mask = ring.table.inner_mask(path)
    mask = None if mask is None else ring.in_order(mask).flatten(0, 1)
    score = mean_of_real(score if signed else score.abs(), mask)
    if steps is not None:
        score = score.index_select(0, steps)
    if not len(score):
        raise no_usable_step(ring)
    return score


def mean_of_real(x: Tensor, mask: Tensor | None) -> Tensor:
    """Averages over all dimensions but the first, leaving out masked tokens or agents."""
    if mask is None:
        x = x.reshape(len(x), -1)
        return x.mean(1) if x.shape[1] > 1 else x.squeeze(1)
    real = with_rank(mask.bool(), x.ndim).expand_as(x).flatten(1)
    return x.flatten(1).where(real, 0).sum(1) / real.sum(1).clamp(min=1)


def refuse_nan(ring: Ring, scores: Tensor) -> None:
    """Raises if a score is NaN. On a GPU, a later call may raise instead, to avoid a wait."""
    check_values(scores, partial(_refuse_nan, require(ring.keys, "advantage", ring.table.has)))


def _refuse_nan(path: Path, scores: Tensor) -> None:
    if count := np.count_nonzero(np.isnan(scores.numpy())):
        raise ValueError(
            f"{show(path)} is NaN at {count} steps that could be selected. Check the rewards and "
            "the critic's values, then call refresh with the critic again."
        )


def top_steps(ring: Ring, allowed: Tensor | None, k: int, signed: bool = False) -> Tensor:
    """Returns the ``k`` best steps in ascending order, among the ``allowed`` ones if given."""
    steps = None if allowed is None else allowed.nonzero().view(-1)
    score = ranking(ring, steps, signed)
    rank = max(len(score) - k, 0)
    if is_asynchronous(score.device):
        # A stable sort puts the newer of two equal scores later, and NaN last.
        score, order = score.sort(stable=True)
        refuse_nan(ring, score[rank:])
        best = order[rank:].sort().values
    else:  # NumPy selects several times faster than PyTorch sorts.
        refuse_nan(ring, score)
        threshold = torch.from_numpy(np.partition(score.numpy(), rank)[rank : rank + 1])
        chosen = score >= threshold
        surplus = int(chosen.sum()) - k
        if surplus > 0:
            chosen[(score == threshold).nonzero()[:surplus, 0]] = False
        best = chosen.nonzero().view(-1)
    return best if steps is None else steps.index_select(0, best)
