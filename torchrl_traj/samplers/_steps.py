"""Uniform sampling of single steps."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchrl_traj.ring._keys import Keys
from torchrl_traj.ring._ring import Ring
from torchrl_traj.samplers._base import Draw, by_rejection, integers, no_usable_step
from torchrl_traj.samplers._epochs import EpochSampler


class StepSampler(EpochSampler):
    """Draws ``[batch_size]`` steps, uniformly over those that are usable.

    A step is usable if it is unmasked and, in a ``TrajectoryBuffer``, its history windows and
    n-step return can be rebuilt.

    Args:
        replacement: if False, serve each step once an epoch; a change starts a new epoch.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

    Example:
        >>> buffer = TrajectoryBuffer(100, sampler=StepSampler(replacement=False), batch_size=4)
        >>> _ = buffer.extend(rollout(lanes=2, steps=5))
        >>> [len(batch) for batch in buffer]
        [4, 4, 2]
    """

    def __init__(self, replacement: bool = True, *, keys: Keys | None = None) -> None:
        super().__init__(keys)
        self.replacement = bool(replacement)

    def _settings(self) -> dict[str, Any]:
        return {"replacement": self.replacement}

    def _select(self, storage: Any, ring: Ring) -> Tensor:
        steps = ring.usable().nonzero().view(-1)
        if not len(steps):
            raise no_usable_step(ring)
        return steps

    def _probe(self, storage: Any, ring: Ring, batch_size: int) -> None:
        if not (self.replacement and ring.all_usable):
            super()._probe(storage, ring, batch_size)

    def _draw(self, storage: Any, ring: Ring, batch_size: int) -> Draw:
        if not self.replacement:
            return super()._draw(storage, ring, batch_size)
        if ring.all_usable:
            return Draw(integers(ring.size, batch_size, self._rng, ring.device))

        def propose(count: int) -> Tensor:
            steps = integers(ring.size, count, self._rng, ring.device)
            return steps[ring.usable(steps)]

        def exact(count: int) -> Tensor:
            self._probe(storage, ring, batch_size)
            assert self._selected is not None
            return self._selected[integers(len(self._selected), count, self._rng, ring.device)]

        return Draw(by_rejection(batch_size, ring.size, propose, exact))
