"""Draws slices of consecutive steps uniformly.

A *candidate* is a slice that may be drawn, encoded as one integer (see ``Slicing``).
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import torch
from torchrl.data import TensorStorage
from torchrl.envs.transforms import ActionChunkTransform, BurnInTransform

from torchrl_traj import compat
from torchrl_traj.checks import MOST_BATCH, MOST_STEPS, Checked, boolean, integer, one_of
from torchrl_traj.kernels.jobs import Draw
from torchrl_traj.kernels.operands import Slicing
from torchrl_traj.keys import Keys, require_end_flags
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import RingSampler
from torchrl_traj.store.base import Store


class TrajectorySliceSampler(RingSampler):
    """Draws slices of consecutive steps, as ``[batch_size // slice_len, burn_in + slice_len]``.

    The last dimension is named "time". A *learning* step is one that is neither burn-in nor
    padding, and a *segment* is an episode or the part of one that is stored. Padding repeats a real
    step, with any NaN or infinity set to 0. These entries describe the slices:

    * The mask is True on learning steps.
    * ``burn_in_mask`` is True on burn-in steps that are not padding.
    * ``is_init`` is True on each slice's first real step, and on episode starts inside it.
    * ``episode_start`` is True on episode starts alone.

    Args:
        slice_len: the number of learning steps in a slice. ``batch_size`` counts these steps, and
            must be a multiple of it.
        burn_in: the number of earlier steps of the same segment to put before each slice, to warm
            up a recurrent state. Missing ones are padding.
        pad: whether to also draw slices that overhang a segment's ends, so that every step is
            equally likely to be learned from. They are cropped, and padded on the right.
        cross_episodes: whether a slice may continue from a done step into the next episode.
        uniform_over: "windows" makes every candidate slice equally likely. "episodes" first draws
            one of the segments that hold a slice, and then a slice in it, as TorchRL's
            ``SliceSampler`` does.
        unscored: what to do about steps that were written after the last ``refresh``, and so have
            no values yet. "raise" raises an error, and "skip" leaves them out.
        keys: the names of the entries. By default they are those of the ``TrajectoryBuffer``.

    Example:
        >>> sampler = TrajectorySliceSampler(4, burn_in=2)
        >>> buffer = TrajectoryBuffer(100, sampler=sampler, batch_size=12)
        >>> _ = buffer.extend(rollout(lanes=2, steps=10))
        >>> buffer.sample().shape
        torch.Size([3, 6])
    """

    requires_shared_state = False
    slice_len = Checked(partial(integer, most=MOST_STEPS))
    burn_in = Checked(partial(integer, minimum=0, most=MOST_STEPS))
    pad = Checked(boolean)
    cross_episodes = Checked(boolean)
    uniform_over = Checked(partial(one_of, choices=("windows", "episodes")), default="windows")

    def __init__(
        self,
        slice_len: int,
        *,
        burn_in: int = 0,
        pad: bool = False,
        cross_episodes: bool = False,
        uniform_over: str = "windows",
        unscored: str = "raise",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(keys, unscored)
        self.slice_len, self.burn_in = slice_len, burn_in
        self.pad, self.cross_episodes = pad, cross_episodes
        self.uniform_over = uniform_over
        self._wanted_slicing()

    def _settings(self) -> dict[str, object]:
        names = ["slice_len", "burn_in", "pad", "cross_episodes"]
        names += [] if self.uniform_over == "windows" else ["uniform_over"]
        return {name: getattr(self, name) for name in names}

    @property
    def _may_pad(self) -> bool:
        return self.pad or self.burn_in > 0

    def _check_batch_size(self, batch_size: int) -> None:
        if batch_size % self.slice_len:
            raise ValueError(
                f"batch_size counts steps and must be a multiple of slice_len={self.slice_len}, "
                f"got {batch_size}. For {batch_size} slices, pass {batch_size * self.slice_len}."
            )
        if (slots := batch_size // self.slice_len * (self.burn_in + self.slice_len)) > MOST_BATCH:
            integer("A batch with its burn_in", slots, most=MOST_BATCH)

    def _shape_of_draws(self, batch_size: int) -> tuple[int, ...]:
        return batch_size // self.slice_len, self.burn_in + self.slice_len

    def sample(self, storage: TensorStorage, batch_size: int) -> tuple[object, dict[str, object]]:
        """Draws one batch for a TorchRL buffer. Call the buffer's ``sample``, not this method.

        Args:
            storage: the buffer's storage.
            batch_size: the number of learning steps to draw.

        Returns:
            The steps' indices in the storage, and an empty dictionary of extra information.
        """
        for buffer in compat.attached(storage):
            if getattr(buffer, "sampler", None) is self:
                self._check_transforms(buffer.transform.modules())
        return super().sample(storage, batch_size)

    def _check_transforms(self, parts: Iterable[object]) -> None:
        """Raises if one of a TorchRL buffer's transforms would misread these slices."""
        for part in parts:
            misreads_burn_in = isinstance(part, BurnInTransform) and (
                self.burn_in or self.cross_episodes
            )
            if misreads_burn_in or (isinstance(part, ActionChunkTransform) and self.pad):
                raise ValueError(
                    f"{type(part).__name__} would treat the padding of these slices as real steps. "
                    "Use a TrajectoryBuffer, which corrects for that."
                )

    def _wanted_slicing(self) -> Slicing:
        by_segment = self.uniform_over == "episodes"
        if by_segment and self.cross_episodes:
            raise ValueError(
                "uniform_over='episodes' draws each slice within one episode, so it cannot be "
                "combined with cross_episodes=True. Remove one of the two."
            )
        return Slicing(self.slice_len, self.burn_in, self.pad, self.cross_episodes, by_segment)

    def _slicing(self, ring: Ring) -> Slicing:
        return checked_slicing(ring, self._wanted_slicing())

    def _probe(self, store: Store, ring: Ring, batch_size: int) -> None:
        self._draw_candidates(store, ring, self._slicing(ring), 1, torch.Generator())

    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw:
        self._check_batch_size(batch_size)
        slicing = self._slicing(ring)
        candidates = self._draw_candidates(
            store, ring, slicing, batch_size // self.slice_len, self._rng
        )
        return ring.slices(slicing, candidates)


def steps_per_row(sampler: object) -> int:
    """Returns how many steps of ``batch_size`` one row of the sampler's batches counts for."""
    # ``isinstance`` of an abstract class is too slow to use on every call.
    return sampler.slice_len if TrajectorySliceSampler in type(sampler).__mro__ else 1  # type: ignore[attr-defined]


def checked_slicing(ring: Ring, slicing: Slicing) -> Slicing:
    """Returns ``slicing``, and raises if the data does not show where its episodes end."""
    flags = ring.table.flag_paths
    if "done" not in flags and not flags.keys() & {"traj_ids", "is_init"}:
        require_end_flags(flags, ring.keys, "A draw of slices")
    return slicing
