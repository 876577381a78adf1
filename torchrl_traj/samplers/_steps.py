"""Uniform sampling of single steps."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.kernels import Slicing, integers
from torchrl_traj.samplers._epochs import EpochSampler, steps_among
from torchrl_traj.schema import Keys
from torchrl_traj.store import Store
from torchrl_traj.timeline import Draw, Ring

_STEPS = Slicing()


class StepSampler(EpochSampler):
    """Draws ``[batch_size]`` steps, uniformly over those that are usable.

    A step is usable if it is unmasked and, in a ``TrajectoryBuffer``, its history windows and
    n-step return can be rebuilt.

    Args:
        replacement: if False, serve each step once an epoch; a write or a refresh starts a new one.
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

    @property
    def requires_shared_state(self) -> bool:
        """For TorchRL: whether workers with a copy each would serve an epoch several times."""
        return not self.replacement

    def _settings(self) -> dict[str, object]:
        return {"replacement": self.replacement}

    def _select(self, store: Store, ring: Ring) -> Tensor:
        return steps_among(ring, None if ring.all_usable else ring.usable())

    def _probe(self, store: Store, ring: Ring, batch_size: int) -> None:
        if not self.replacement:
            super()._probe(store, ring, batch_size)
        elif not ring.all_usable:
            self._windows(store, ring, _STEPS, 1, torch.Generator())

    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw:
        if not self.replacement:
            return super()._draw(store, ring, batch_size)
        if ring.all_usable:
            return Draw(integers(ring.size, batch_size, self._rng, ring.device))
        return Draw(self._windows(store, ring, _STEPS, batch_size, self._rng))
