"""The interface for users' own samplers."""

from __future__ import annotations

import copy
from abc import abstractmethod

import torch
from torch import Tensor

from torchrl_traj.kernels.jobs import Draw
from torchrl_traj.kernels.operands import Slicing
from torchrl_traj.keys import Key, Keys, as_path, show
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import RingSampler
from torchrl_traj.store.base import NothingToDraw, Store
from torchrl_traj.tensors import moved


class Steps:
    """The steps that a buffer holds, as :meth:`TrajectorySampler.choose` sees them.

    Time 0 is the oldest row, so a step's time falls as old rows leave: keep neither times nor this
    object between calls. ``time`` and ``lane`` are integers or integer tensors that broadcast; one
    out of range raises ``IndexError``.

    Example:
        >>> class Last(TrajectorySampler):  # the last step of the oldest segment
        ...     def choose(self, steps, count, generator):
        ...         return torch.tensor([[steps.ahead(0, 0), 0]] * count)
        >>> buffer = TrajectoryBuffer(100, sampler=Last())
        >>> _ = buffer.extend(rollout(lanes=1, steps=3))  # observations 1, 2, 3
        >>> buffer.sample(1)["observation"]
        tensor([[3.]])
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    @property
    def length(self) -> int:
        """The rows held."""
        return self._ring.length

    @property
    def lanes(self) -> int:
        """The steps in a row."""
        return self._ring.lanes

    def usable(self, time: Tensor | int | None = None, lane: Tensor | int = 0) -> Tensor:
        """Which steps are unmasked, with all that their windows and n-step return need.

        Without arguments it answers for all of them, as ``[length, lanes]``.
        """
        if time is None:
            return self._ring.usable().view(self.length, self.lanes)
        return self._ring.usable(self._numbers(time, lane))

    def read(self, key: Key, time: Tensor | int, lane: Tensor | int) -> Tensor:
        """A copy of an entry of these steps. It is one-step, and no transform has seen it."""
        path, paths = as_path(key), self._ring.table.paths
        if path not in paths:
            raise KeyError(f"{show(path)} is not stored, only {', '.join(map(show, paths))}.")
        if path in self._ring.table.texts:
            raise TypeError(f"{show(path)} is text, and read gives tensors. Choose by a subset.")
        return self._ring.read(self._numbers(time, lane), [path])[path]

    def behind(self, time: Tensor | int, lane: Tensor | int) -> Tensor:
        """How many held steps of its segment precede each step; 0 on padding."""
        return self._ring.held().linked_behind(self._numbers(time, lane)).clamp(min=0)

    def ahead(self, time: Tensor | int, lane: Tensor | int) -> Tensor:
        """How many held steps of its segment follow each step.

        It is 0 at an episode's end, but also at a cut, in the newest row and on padding.
        """
        return self._ring.held().ahead(self._numbers(time, lane), self.length)

    def _numbers(self, time: Tensor | int, lane: Tensor | int) -> Tensor:
        time = self._checked("time", time, self.length)
        return time * self.lanes + self._checked("lane", lane, self.lanes)

    def _checked(self, name: str, given: Tensor | int, size: int) -> Tensor:
        index = torch.as_tensor(given)
        if index.is_floating_point() or index.is_complex() or index.dtype is torch.bool:
            raise TypeError(f"A {name} is an integer, got {index.dtype}.")
        index = index.long()
        outside = index[(index < 0) | (index >= size)]
        if len(outside):
            raise IndexError(f"A {name} must lie in [0, {size}), got {int(outside[0])}.")
        return moved(index, self._ring.device)


class TrajectorySampler(RingSampler):
    """The base of your own sampler of single steps: define ``choose``.

    It works in a ``TrajectoryBuffer``, which adds windows and n-step returns, and in TorchRL's
    buffers. If it has state to save, extend ``state_dict`` and ``load_state_dict``.

    Args:
        unscored: "raise" on steps written after the last ``refresh``, or "skip" them.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

    Example:
        >>> class Newest(TrajectorySampler):
        ...     def choose(self, steps, count, generator):
        ...         lane = torch.randint(steps.lanes, (count,), generator=generator)
        ...         return torch.stack([torch.full_like(lane, steps.length - 1), lane], 1)
        >>> buffer = TrajectoryBuffer(100, sampler=Newest())
        >>> _ = buffer.extend(rollout(lanes=2, steps=3))  # observations 1, 2, 3
        >>> buffer.sample(2)["observation"].flatten()
        tensor([3., 3.])
    """

    requires_shared_state = False

    def __init__(self, *, unscored: str = "raise", keys: Keys | None = None) -> None:
        super().__init__(keys, unscored)

    @abstractmethod
    def choose(self, steps: Steps, count: int, generator: torch.Generator | None) -> Tensor:
        """The ``[count, 2]`` (time, lane) of a batch's steps. An unusable one comes masked.

        The buffer is locked meanwhile, and holds a usable step. ``generator`` is the buffer's. If
        no step suits, return an empty tensor, and ``sample`` raises an error that says so.
        """

    def _settings(self) -> dict[str, object]:
        return {}

    def _probe(self, store: Store, ring: Ring, batch_size: int) -> None:
        # A copy is asked, since ``choose`` may count its calls.
        trial = copy.copy(self)
        trial._rng = torch.Generator(self._rng.device) if self._rng else None
        with torch.random.fork_rng([ring.device] if ring.device.type == "cuda" else []):
            trial._draw(store, ring, batch_size)

    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw:
        if not ring.all_usable:
            self._windows(store, ring, Slicing(), 1, torch.Generator())
        steps = Steps(ring)
        chosen = self.choose(steps, batch_size, self._rng)
        if isinstance(chosen, Tensor) and not chosen.numel():
            raise NothingToDraw(f"Cannot sample: no step suits {type(self).__name__}.choose.")
        if not isinstance(chosen, Tensor) or chosen.shape != (batch_size, 2):
            found = list(chosen.shape) if isinstance(chosen, Tensor) else type(chosen).__name__
            raise ValueError(
                f"{type(self).__name__}.choose must return a [{batch_size}, 2] tensor of (time, "
                f"lane), got {found}."
            )
        return Draw(steps._numbers(*chosen.unbind(1)), unchecked=not ring.all_usable)
