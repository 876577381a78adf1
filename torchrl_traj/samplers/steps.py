"""Draws single steps uniformly, with or without replacement."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from torchrl_traj.checks import Checked, boolean
from torchrl_traj.kernels.backends import is_asynchronous
from torchrl_traj.kernels.jobs import Draw
from torchrl_traj.kernels.operands import Slicing, integers
from torchrl_traj.keys import Keys
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import Progress
from torchrl_traj.samplers.epochs import EpochSampler, shuffled, steps_among
from torchrl_traj.store.base import Store
from torchrl_traj.tensors import moved

_STEPS = Slicing()
# From this many steps on, an epoch's order is drawn in parts. Shuffling fewer steps takes well
# under a millisecond.
_LAZY_SHUFFLE_STEPS = 1 << 15


def _steps_of_an_epoch(ring: Ring) -> Tensor | None:
    """Returns whether an epoch serves each step, or None if it serves them all."""
    return ring.without_skipped(None if ring.all_usable else ring.usable())


class StepSampler(EpochSampler):
    """Draws ``[batch_size]`` steps, uniformly over those that are usable.

    A step is usable if it is not masked and, in a ``TrajectoryBuffer``, the steps that its history
    windows and n-step return need are stored.

    Args:
        replacement: whether to draw with replacement. If False, each epoch serves every step once,
            and a write or a refresh starts a new epoch.
        drop_last: whether to leave out an epoch's last batch if it is short. It applies only
            without replacement.
        unscored: what to do about steps that were written after the last ``refresh``, and so have
            no values yet. "raise" raises an error, and "skip" leaves them out.
        keys: the names of the entries. By default they are those of the ``TrajectoryBuffer``.

    Example:
        >>> buffer = TrajectoryBuffer(100, sampler=StepSampler(replacement=False), batch_size=4)
        >>> _ = buffer.extend(rollout(lanes=2, steps=5))
        >>> [len(batch) for batch in buffer]
        [4, 4, 2]
    """

    replacement = Checked(boolean)
    # In a large buffer, an epoch's order is drawn as it is needed, since a write may end it soon.
    _drawn: Tensor | None = None  # These are the steps of that order that are drawn so far.
    # This is what decided which steps were usable when they were drawn. It is None after a load.
    _drawn_for: Hashable = None

    def __init__(
        self,
        replacement: bool = True,
        *,
        drop_last: bool = False,
        unscored: str = "raise",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(keys, unscored)
        self.replacement, self.drop_last = replacement, drop_last

    @property
    def requires_shared_state(self) -> bool:
        """Whether workers must share this sampler, as copies would each serve the whole epoch."""
        return not self.replacement

    def _settings(self) -> dict[str, object]:
        return {"replacement": self.replacement} | ({"drop_last": True} if self.drop_last else {})

    def _shape_of_draws(self, batch_size: int) -> tuple[int, ...] | None:
        return (batch_size,) if self.replacement else None

    def _select(self, store: Store, ring: Ring) -> Tensor:
        return steps_among(ring, _steps_of_an_epoch(ring))

    def _probe(self, store: Store, ring: Ring, batch_size: int) -> None:
        if not ring.all_usable:
            self._draw_candidates(store, ring, _STEPS, 1, torch.Generator())
        if self.drop_last and not self.replacement:
            allowed = _steps_of_an_epoch(ring)
            self._require_a_batch(ring.size if allowed is None else int(allowed.sum()), batch_size)

    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw:
        if self.replacement:
            return Draw(self._uniform(store, ring, batch_size))
        counts, subject = (ring.written, store.refreshes()[0]), (ring.head.edits, ring.head.horizon)
        outdated = self._drawn is not None and self._drawn_for not in (None, subject)
        if outdated or (self._written, self._refreshes) != counts:
            self._empty()
            # Drawing the order in parts must check for repeats, which would wait for a GPU.
            if (
                ring.size >= _LAZY_SHUFFLE_STEPS
                and ring.keys.skip is None
                and not is_asynchronous(ring.device)
            ):
                self._drawn = self._rest = torch.empty(0, dtype=torch.int64, device=ring.device)
                self._written, self._refreshes = counts
        self._drawn_for = subject
        while self._drawn is not None and self._rest is not None:
            # Enough steps must remain after this batch to show whether the epoch has another.
            if len(self._rest) >= batch_size + (batch_size if self.drop_last else 1):
                return self._next_batch(moved(self._rest, ring.device), batch_size)
            self._draw_more(store, ring, moved(self._drawn, ring.device), batch_size)
        return super()._draw(store, ring, batch_size)

    def _uniform(self, store: Store, ring: Ring, count: int) -> Tensor:
        if ring.all_usable:
            return integers(ring.size, count, self._rng, ring.device)
        return self._draw_candidates(store, ring, _STEPS, count, self._rng)

    def _draw_more(self, store: Store, ring: Ring, drawn: Tensor, batch_size: int) -> None:
        """Doubles the drawn part of the epoch's order, or completes it once repeats are common."""
        assert self._rest is not None
        rest, count = moved(self._rest, ring.device), max(2 * batch_size, len(drawn))
        more = drawn[:0]
        if 16 * count < ring.size:
            more = self._uniform(store, ring, count).unique()
            more = more[~torch.isin(more, drawn)]
        if 2 * len(more) > count:
            self._drawn = torch.cat([drawn, more])
        else:
            self._update_selection(store, ring, batch_size)
            assert self._selected is not None
            more, self._drawn = self._selected[~torch.isin(self._selected, drawn)], None
        self._rest = torch.cat([rest, shuffled(more, self._rng)])

    def _empty(self) -> None:
        super()._empty()
        self._drawn = self._drawn_for = None

    def _epoch_state(self) -> Progress:
        return (super()._epoch_state() or {}) | {"drawn": self._drawn}

    def _resume(self, progress: Progress) -> None:
        super()._resume(progress)
        self._drawn = progress.get("drawn") if progress else None

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_drawn_for": None}
