"""Defines ``TrajectorySampler`` and ``Steps``, with which users write their own samplers."""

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

    A step is addressed by its ``time`` and its ``lane``, which is the index of its environment.
    Both are integers or integer tensors that broadcast, and one that is out of range raises
    ``IndexError``. Time 0 is the oldest row, so a step's time falls as old rows are overwritten. Do
    not keep times or this object between calls. A *segment* is an episode, or the part of one that
    is stored.

    Args:
        ring: the buffer's internal view of its steps. The sampler builds this object for you.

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
        """The number of time steps that each lane holds."""
        return self._ring.length

    @property
    def lanes(self) -> int:
        """The number of lanes, which is the number of steps at each time."""
        return self._ring.lanes

    def usable(self, time: Tensor | int | None = None, lane: Tensor | int = 0) -> Tensor:
        """Returns whether each step can be drawn.

        A usable step is not masked, and has the earlier and later steps that its history windows
        and n-step return need.

        Args:
            time: the steps' times. With None, the result covers all steps, as ``[length, lanes]``.
            lane: the steps' lanes.
        """
        if time is None:
            return self._ring.usable().view(self.length, self.lanes)
        return self._ring.usable(self._numbers(time, lane))

    def read(self, key: Key, time: Tensor | int, lane: Tensor | int) -> Tensor:
        """Returns a copy of one entry at the given steps.

        No n-step return and no transform is applied to it.

        Args:
            key: the entry to read. It cannot be text.
            time: the steps' times.
            lane: the steps' lanes.
        """
        path, paths = as_path(key), self._ring.table.paths
        if path not in paths:
            raise KeyError(
                f"{show(path)} is not stored. The buffer has {', '.join(map(show, paths))}."
            )
        if path in self._ring.table.texts:
            raise TypeError(
                f"{show(path)} is text, but Steps.read returns only tensors. To choose steps by "
                "their text, sample from a subset of the buffer."
            )
        return self._ring.read(self._numbers(time, lane), [path])[path]

    def behind(self, time: Tensor | int, lane: Tensor | int) -> Tensor:
        """Returns how many stored steps of the same segment come before each step.

        The result is 0 on padding.

        Args:
            time: the steps' times.
            lane: the steps' lanes.
        """
        return self._ring.held().linked_behind(self._numbers(time, lane)).clamp(min=0)

    def ahead(self, time: Tensor | int, lane: Tensor | int) -> Tensor:
        """Returns how many stored steps of the same segment come after each step.

        The result is 0 at an episode's end, but also in the newest row, on padding, and where the
        next write did not continue the episode.

        Args:
            time: the steps' times.
            lane: the steps' lanes.
        """
        return self._ring.held().ahead(self._numbers(time, lane), self.length)

    def _numbers(self, time: Tensor | int, lane: Tensor | int) -> Tensor:
        """Checks the coordinates, and converts them to the ring's step numbers."""
        time = self._checked("time", time, self.length)
        return time * self.lanes + self._checked("lane", lane, self.lanes)

    def _checked(self, name: str, given: Tensor | int, size: int) -> Tensor:
        index = torch.as_tensor(given)
        if index.is_floating_point() or index.is_complex() or index.dtype is torch.bool:
            raise TypeError(f"A {name} must be an integer, got {index.dtype}.")
        index = index.long()
        outside = index[(index < 0) | (index >= size)]
        if len(outside):
            raise IndexError(f"A {name} must lie in [0, {size}), got {int(outside[0])}.")
        return moved(index, self._ring.device)


class TrajectorySampler(RingSampler):
    """The base class for your own sampler of single steps, which defines ``choose``.

    The sampler works in TorchRL's buffers, and in a ``TrajectoryBuffer``, which adds history
    windows and n-step returns. If it has state to save, extend ``state_dict`` and
    ``load_state_dict``.

    Args:
        unscored: what to do about steps that were written after the last ``refresh``, and so have
            no values yet. "raise" raises an error, and "skip" leaves them out.
        keys: the names of the entries. By default they are those of the ``TrajectoryBuffer``.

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
        """Chooses the steps of one batch.

        The buffer is locked during the call, and holds at least one usable step. If you choose a
        step that is not usable, it is masked in the batch.

        Args:
            steps: the steps that the buffer holds.
            count: the number of steps to choose.
            generator: the buffer's random generator, or None if it has none.

        Returns:
            A ``[count, 2]`` integer tensor of (time, lane) pairs. If no step is suitable, return an
            empty tensor, and ``sample`` raises an error that says so.
        """

    def _settings(self) -> dict[str, object]:
        return {}

    def _probe(self, store: Store, ring: Ring, batch_size: int) -> None:
        # We call a copy of the sampler, since ``choose`` may change state, such as a count of
        # calls.
        trial = copy.copy(self)
        trial._rng = torch.Generator(self._rng.device) if self._rng else None
        with torch.random.fork_rng([ring.device] if ring.device.type == "cuda" else []):
            trial._draw(store, ring, batch_size)

    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw:
        if not ring.all_usable:
            self._draw_candidates(store, ring, Slicing(), 1, torch.Generator())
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
