"""Sampling the steps of greatest advantage."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.checks import Checked, optional, truth, unit, whole
from torchrl_traj.kernels.backends import check_values, runs_ahead
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import Keys, Path, path_of, require, show
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import no_usable_step
from torchrl_traj.samplers.epochs import EpochSampler
from torchrl_traj.store.base import Store, candidates


def _share(name: str, value: float) -> float:
    if not 0 < value <= 1:
        raise ValueError(f"{name} must lie in (0, 1], got {value}.")
    return unit(name, value)


class TopKAdvantageSampler(EpochSampler):
    """Serves the k unmasked steps of greatest ``|advantage|`` in ``[batch_size]`` batches.

    Each epoch serves every selected step once, newly shuffled, and no batch spans two epochs.
    ``for batch in buffer`` finishes the current epoch, and ``buffer.sample()`` runs on into the
    next. A write or a refresh selects anew and starts an epoch. Ties go to the newer step.

    Args:
        k: how many steps to select, capped at what is stored.
        fraction: in place of ``k``, a share in (0, 1] of the candidates, rounded up.
        signed: rank by advantage, not by its magnitude. Trailing dims are averaged, under any mask.
        drop_last: leave out an epoch's last batch if it is short.
        unscored: "raise" on steps written after the last ``refresh``, or "skip" them.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

    Example:
        >>> data = rollout(lanes=1, steps=4)
        >>> data["advantage"] = torch.tensor([[1.0, -5.0, 0.0, 3.0]])
        >>> buffer = TrajectoryBuffer(100, sampler=TopKAdvantageSampler(2), batch_size=2)
        >>> _ = buffer.extend(data)
        >>> sorted(buffer.sample()["advantage"].tolist())
        [-5.0, 3.0]
    """

    k = Checked(optional(whole))
    fraction = Checked(optional(_share))
    signed = Checked(truth)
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
        allowed = ring.without_skipped(candidates(store, ring, self.unscored))
        if self.k is not None:
            return top_steps(ring, allowed, self.k, self.signed)
        # As the ratio that was meant: in floats, 0.07 * 100 rounds up to 8.
        share = Fraction(self.fraction or 0).limit_denominator(10**9)
        count = ring.size if allowed is None else int(allowed.sum())
        return top_steps(ring, allowed, max(math.ceil(share * count), 1), self.signed)


def selected_by(sampler: TopKAdvantageSampler, store: Store, ring: Ring) -> Tensor:
    """The steps that the sampler would serve now."""
    return sampler._select(store, ring)


def ranking(ring: Ring, steps: Tensor | None, signed: bool = False) -> Tensor:
    """The mean |advantage|, or advantage, of each of ``steps``, or of all."""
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
    """Over all dims but the first. A ``mask`` leaves out tokens, or agents, within a step."""
    if mask is None:
        x = x.reshape(len(x), -1)
        return x.mean(1) if x.shape[1] > 1 else x.squeeze(1)
    real = with_rank(mask.bool(), x.ndim).expand_as(x).flatten(1)
    return x.flatten(1).where(real, 0).sum(1) / real.sum(1).clamp(min=1)


def refuse_nan(ring: Ring, scores: Tensor) -> None:
    check_values(scores, partial(_refuse_nan, require(ring.keys, "advantage", ring.table.has)))


def _refuse_nan(path: Path, scores: Tensor) -> None:
    if count := np.count_nonzero(np.isnan(scores.numpy())):
        raise ValueError(
            f"{show(path)} is NaN at {count} steps that could be selected. Check the rewards and "
            "the critic's values, then call refresh with the critic again."
        )


def top_steps(ring: Ring, allowed: Tensor | None, k: int, signed: bool = False) -> Tensor:
    """The ``k`` best of the ``allowed`` steps, or of all, in ascending order."""
    steps = None if allowed is None else allowed.nonzero().view(-1)
    score = ranking(ring, steps, signed)
    rank = max(len(score) - k, 0)
    if runs_ahead(score.device):
        score, order = score.sort(stable=True)  # Of equal scores the newer is later; NaN is last.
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
