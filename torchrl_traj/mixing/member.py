"""``Member``, which gives a ``MixedBuffer`` one interface to each of its buffers.

A member is a ``TrajectoryBuffer``, one of TorchRL's own (*stock*) buffers, or a client of either in
a Ray actor (*hosted*). The functions that take a buffer are run by ``call_with_buffer``, in the
actor if there is one. A step's *serial* is a number that identifies it even after it has been
overwritten.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl.data import ReplayBuffer, SliceSampler, TensorDictReplayBuffer
from torchrl.data.replay_buffers import Transition

from torchrl_traj import compat
from torchrl_traj.buffer.batches import only_reads, prepare_read
from torchrl_traj.buffer.buffer import TrajectoryBuffer
from torchrl_traj.buffer.editing import write_back
from torchrl_traj.buffer.sampling import BeforeDraw
from torchrl_traj.buffer.subset import SubsetBehaviour, take_from_parent
from torchrl_traj.checkpoint.mix import Saved
from torchrl_traj.keys import DEFAULT_KEYS, INDEX, WEIGHT, Key, Keys, Path, as_path, path_of
from torchrl_traj.mixing.entries import SOURCE, Origin
from torchrl_traj.mixing.joining import Finished, Part, Unread
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import draw_from, is_ours
from torchrl_traj.samplers.prioritized import has_own_priorities, is_prioritized
from torchrl_traj.samplers.slices import steps_per_row
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.view import call_with_buffer, own_store, viewing
from torchrl_traj.tensors import moved, take_apart
from torchrl_traj.windows.ahead import NStep

_CPU = torch.device("cpu")


def _keys_of(buffer: ReplayBuffer) -> Keys:
    if isinstance(buffer, TrajectoryBuffer):
        return own_store(buffer).settings.keys
    return (buffer.sampler.keys if is_ours(buffer.sampler) else None) or DEFAULT_KEYS


def _gamma_of(buffer: ReplayBuffer) -> float | None:
    n_step = getattr(buffer, "n_step", None)
    return n_step.gamma if isinstance(n_step, NStep) else None


def _sums_of(buffer: ReplayBuffer) -> frozenset[Path] | None:
    n_step = getattr(buffer, "n_step", None)
    if not isinstance(n_step, NStep):
        return None
    return frozenset(path[1:] if path[0] == "next" else path for path in n_step.sums)


def _write_count(buffer: ReplayBuffer) -> int:
    # TorchRL's datasets have no ``write_count``, and cannot be written to.
    return getattr(buffer, "write_count", 0)


def _offsets_of(buffer: ReplayBuffer) -> dict[Path, tuple[int, ...]]:
    offsets = buffer.offsets if isinstance(buffer, TrajectoryBuffer) else {}
    return {as_path(key): steps for key, steps in offsets.items()}


def _check_sampler(buffer: ReplayBuffer, name: str) -> None:
    """Raises if the buffer prefetches, or if it returns its slices as one flat batch."""
    if compat.prefetches(buffer):
        raise ValueError(
            f"The member {name!r} prefetches, so its batches could have a size that was asked for "
            "earlier, and steps that have since been overwritten. Build it without prefetch=."
        )
    unit = compat.options(buffer)["sample_unit"]
    if isinstance(buffer.sampler, SliceSampler) or not isinstance(unit, Transition | None):
        raise ValueError(
            f"The member {name!r} lays its slices end to end in a flat batch, so the MixedBuffer "
            "would shuffle their steps apart. Give it a TrajectorySliceSampler, whose slices stay "
            "whole."
        )


class Member:
    """One buffer of a ``MixedBuffer``, with its name and its position among the members."""

    def __init__(self, name: str, position: int, buffer: ReplayBuffer) -> None:
        self.name, self.position, self.buffer = name, position, buffer
        self._hosted = compat.ray_actor(buffer) is not None
        # ``_own`` means a ``TrajectoryBuffer`` in this process. A Ray client passes ``isinstance``
        # for the class of its actor, but has no store or sampler here.
        self._own = isinstance(buffer, TrajectoryBuffer) and not self._hosted
        self.keys = call_with_buffer(buffer, _keys_of)
        call_with_buffer(buffer, _check_sampler, name)

    @property
    def is_hosted(self) -> bool:
        """Whether the buffer lives in a Ray actor."""
        return self._hosted

    @property
    def is_read_only(self) -> bool:
        """Whether the buffer is a subset or an opened checkpoint, which refuse ``write_back``."""
        return self._own and own_store(self.buffer).is_read_only

    @property
    def gamma(self) -> float | None:
        """The discount of the buffer's n-step returns, or None if it has no ``NStep``."""
        return call_with_buffer(self.buffer, _gamma_of)

    @property
    def sums(self) -> frozenset[Path] | None:
        """The entries that the buffer's ``NStep`` sums beside the reward; None if it has none."""
        return call_with_buffer(self.buffer, _sums_of)

    @property
    def priority_key(self) -> Key:
        return call_with_buffer(self.buffer, getattr, "priority_key", "td_error")

    @property
    def offsets(self) -> dict[Path, tuple[int, ...]]:
        return call_with_buffer(self.buffer, _offsets_of)

    @property
    def slice_len(self) -> int:
        """How many steps of ``batch_size`` each row counts for. It is taken as 1 in a Ray actor."""
        return 1 if self._hosted else steps_per_row(compat.sampler_of(self.buffer))

    def columns(self) -> list[Tensor]:
        """Returns the tensors that hold the buffer's steps, if they are in this process."""
        if self._own:
            return list(own_store(self.buffer).ring().table.leaves.values())
        contents = None if self._hosted else compat.stored(self.buffer.storage)
        return list(take_apart(contents)[0].values()) if is_tensor_collection(contents) else []

    def before_draw(self) -> BeforeDraw | None:
        """Returns a snapshot that can undo the buffer's next draw, or None in a Ray actor."""
        if self._hosted:
            return None
        device = getattr(
            own_store(self.buffer) if self._own else self.buffer.storage, "device", None
        )
        return BeforeDraw(self.buffer, device if isinstance(device, torch.device) else _CPU)

    @property
    def direct_store(self) -> OwnStore | None:
        """The buffer's store if its ``sample`` only draws steps and reads them; otherwise None.

        The mix can then bypass ``sample``, and read those steps directly into the mixed batch.
        """
        buffer = self.buffer
        if not self._own or type(buffer).sample is not TrajectoryBuffer.sample:
            return None
        store = own_store(buffer)
        return store if only_reads(buffer, store) else None

    def as_saved(self) -> Saved:
        """Returns what the checkpoint code needs to know about this member.

        A stock buffer, or a subclass that overrides ``loads`` or ``load_state_dict``, is marked as
        one that must be loaded through its own methods.
        """
        kind = type(self.buffer)
        inherits = self._own and all(
            getattr(kind, name) is getattr(TrajectoryBuffer, name)
            for name in ("loads", "load_state_dict")
        )
        store = own_store(self.buffer) if self._own else None
        is_subset = isinstance(self.buffer, SubsetBehaviour)
        retake = partial(take_from_parent, self.buffer) if is_subset else None
        return Saved(self.name, self.position, self.buffer, store, not inherits, retake)

    def draw(
        self, store: OwnStore | None, rows: int, slice_len: int, strings: dict[int, str]
    ) -> list[Part]:
        """Draws ``rows`` rows, and returns them as one or more parts of a batch.

        A sampler at the end of its epoch gives fewer rows than requested, and is then asked again.

        Args:
            store: this member's ``direct_store``, locked; or None to call its ``sample``.
            rows: the number of steps, or of slices, to draw.
            slice_len: how many steps each row counts for.
            strings: receives the text that the rows have, by its hash.
        """
        parts: list[Part] = []
        while rows > 0:
            size = rows * slice_len
            part = (
                self._draw_steps(store, size, strings) if store else self._draw_batch(size, strings)
            )
            parts.append(part)
            # The length of a Ray member's slices is not known here, so its rows are not counted.
            if not part.rows or (self._hosted and part.form().row_shape):
                break
            rows -= part.rows
        return parts

    def _draw_steps(self, store: OwnStore, size: int, strings: dict[int, str]) -> Part:
        """Draws from the locked ``direct_store``, and puts off reading the steps if it can."""
        buffer, origin = self.buffer, Origin(self.name, self.position, self.keys)
        sampler = compat.sampler_of(buffer)
        ring = store.ring(sampler.keys)
        draw = draw_from(sampler, store, ring, size)
        compat.count_sample(buffer, draw.steps.numel())
        plan, draw, ahead = prepare_read(buffer, store, ring, draw)
        if plan.needs_finishing:
            return Finished(origin, plan.batch(ring.head, draw, ahead, False), strings)
        return Unread(origin, ring, plan, draw, ahead)

    def _draw_batch(self, size: int, strings: dict[int, str]) -> Part:
        """Draws through the buffer's ``sample``, and hides TorchRL's warning about batch sizes."""
        origin = Origin(self.name, self.position, self.keys)
        if self._hosted or self.buffer.batch_size not in (None, size):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Got conflicting batch_sizes")
                return Finished(origin, self._draw(size), strings)
        return Finished(origin, self._draw(size), strings)

    def _draw(self, size: int) -> TensorDictBase:
        """Calls the buffer's ``sample``, and adds entries that identify a stock buffer's steps."""
        buffer = self.buffer
        if not self._hosted:
            _check_sampler(buffer, self.name)
        if self._own or self._hosted:
            return buffer.sample(size)
        written = _write_count(buffer)
        if isinstance(buffer, TensorDictReplayBuffer):
            batch = buffer.sample(size)
        else:
            batch, info = buffer.sample(size, return_info=True)
            if not isinstance(batch, TensorDictBase):
                raise TypeError(
                    f"The member {self.name!r} must hold TensorDicts, but its sample returned a "
                    f"{type(batch).__name__}."
                )
            index = info["index"]
            batch.set(INDEX, torch.stack(index, -1) if isinstance(index, tuple) else index)
            if WEIGHT[0] in info:
                batch.set(WEIGHT, info[WEIGHT[0]])
        if not is_prioritized(buffer.sampler):
            # A stock buffer's steps have no serials. Record its write count in their place, from
            # which ``write_back`` works out which steps have been overwritten since.
            counts = torch.full(batch.shape, written, device=batch.device)
            compat.set_entries(batch, [(path_of(self.keys, "index_serial"), counts)])
        return batch

    def _own_rows(self, batch: TensorDictBase) -> TensorDictBase:
        """Returns the rows of a mixed batch that came from this member."""
        if SOURCE not in batch:
            raise KeyError(
                "The batch has no 'source' entry, which says which member each step came from. "
                "Keep that entry in the batch."
            )
        return batch[batch[SOURCE].reshape(len(batch), -1)[:, 0] == self.position]

    def _stock_index(self, rows: TensorDictBase) -> Tensor:
        """Returns the rows' ``index`` as a stock buffer takes it: with no lane if that is 1-D."""
        index = rows[INDEX]
        paired = index.ndim > rows.ndim
        return index[..., 0] if paired and self.buffer.storage.ndim == 1 else index

    def update_priorities(self, batch: TensorDictBase) -> None:
        """Sets the priorities of this member's steps in a mixed batch, if it has priorities."""
        buffer = self.buffer
        if self._own and is_prioritized(buffer.sampler):
            # A TrajectoryBuffer recognizes the steps of other members, and skips them.
            return buffer.update_tensordict_priority(batch)
        if not (
            self._hosted or is_prioritized(buffer.sampler) or has_own_priorities(buffer.sampler)
        ):
            return
        if not len(rows := self._own_rows(batch)):
            return
        if not self._hosted:
            rows.set(INDEX, self._stock_index(rows))
        if hasattr(buffer, "update_tensordict_priority"):
            buffer.update_tensordict_priority(rows)
        else:
            buffer.update_priority(
                rows[INDEX], rows[self.priority_key].reshape(*rows.shape, -1).amax(-1)
            )

    def write_back(self, batch: TensorDictBase, keys: Sequence[Key]) -> None:
        """Stores the entries ``keys`` of a mixed batch at this member's steps."""
        if self._own:
            # A TrajectoryBuffer recognizes the steps of other members, and skips them.
            return self.buffer.write_back(batch, *keys)
        if not len(rows := self._own_rows(batch)):
            return
        if hasattr(self.buffer, "write_back"):
            return self.buffer.write_back(rows, *keys)
        with viewing(self.buffer, None, "write_back", attach=True) as view:
            ring, store = view.ring, view.store
            assert store is not None
            if not is_prioritized(self.buffer.sampler):
                serials = self._serials(rows, ring)
                rows.set(path_of(ring.keys, "index_serial"), serials)
            write_back(store, rows, list(map(as_path, keys)), n_step=False)

    def _serials(self, rows: TensorDictBase, ring: Ring) -> Tensor:
        """Returns the serials of steps that were drawn from a stock buffer.

        A step that has been overwritten since the draw gets a serial from before the oldest step
        held, so that ``write_back`` skips it.
        """
        index = moved(self._stock_index(rows), ring.device)
        row, lane = (index, index * 0) if self.buffer.storage.ndim == 1 else index.unbind(-1)
        steps = ring.checked_steps(row, lane)
        written = moved(rows[path_of(self.keys, "index_serial")], ring.device)
        since = _write_count(self.buffer) - written
        is_same = (since >= 0) & (steps // ring.lanes < ring.length - since)
        return steps.where(is_same, -1) + ring.first_serial
