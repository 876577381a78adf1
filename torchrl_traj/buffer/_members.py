"""One buffer of a ``MixedBuffer``, whether it is ours or TorchRL's."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from torchrl_traj import compat
from torchrl_traj.buffer._batches import only_reads, prepare_read
from torchrl_traj.buffer._buffer import TrajectoryBuffer
from torchrl_traj.buffer._joining import SOURCE, Finished, Origin, Part, Unread
from torchrl_traj.buffer._write_back import write_back
from torchrl_traj.checkpoint.mix import Loaded
from torchrl_traj.samplers import (
    TrajectorySliceSampler,
    draw_from,
    has_own_priorities,
    is_prioritized,
)
from torchrl_traj.schema import DEFAULT_KEYS, INDEX, WEIGHT, Key, Keys, as_path, moved, path_of
from torchrl_traj.store import OwnStore, call_with_buffer, viewing


def _keys_of(buffer: ReplayBuffer) -> Keys:
    return buffer._store.settings.keys if isinstance(buffer, TrajectoryBuffer) else DEFAULT_KEYS


class Member:
    def __init__(self, name: str, position: int, buffer: ReplayBuffer) -> None:
        self.name, self.position, self.buffer = name, position, buffer
        self._hosted = compat.ray_actor(buffer) is not None
        # A Ray client passes for an instance of its actor's class, but has none of its parts.
        self._own = isinstance(buffer, TrajectoryBuffer) and not self._hosted
        self.keys = call_with_buffer(buffer, _keys_of)

    @property
    def slice_len(self) -> int:
        """The steps that each row of its batches counts for."""
        sampler = None if self._hosted else compat.sampler_of(self.buffer)
        return sampler.slice_len if TrajectorySliceSampler in type(sampler).__mro__ else 1  # type: ignore[union-attr]

    @property
    def straight_store(self) -> OwnStore | None:
        """Its store, if its ``sample`` does nothing but draw and read."""
        buffer = self.buffer
        if not self._own or type(buffer).sample is not TrajectoryBuffer.sample:
            return None
        return buffer._store if only_reads(buffer) else None

    def as_loaded(self) -> Loaded:
        """A subclass's own ways of loading must be called, as a stock buffer's are."""
        kind = type(self.buffer)
        inherits = self._own and all(
            getattr(kind, name) is getattr(TrajectoryBuffer, name)
            for name in ("loads", "load_state_dict")
        )
        return Loaded(self.name, self.buffer, self.buffer._store if inherits else None)

    def draw_steps(self, size: int, strings: dict[int, str]) -> Part:
        """For a member whose ``straight_store`` is locked."""
        buffer, origin = self.buffer, Origin(self.name, self.position, self.keys)
        ring, draw = draw_from(compat.sampler_of(buffer), buffer._store, size)
        compat.count_sample(buffer, draw.steps.numel())
        request, draw, ahead = prepare_read(buffer, ring, draw)
        plan = ring.plan(request)
        if plan.needs_finishing:
            return Finished(origin, plan.batch(ring.head, draw, ahead, False), strings)
        return Unread(origin, ring, request, plan, draw, ahead)

    def draw_batch(self, size: int, strings: dict[int, str]) -> Part:
        origin = Origin(self.name, self.position, self.keys)
        if self._hosted or self.buffer.batch_size not in (None, size):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Got conflicting batch_sizes")
                return Finished(origin, self._draw(size), strings)
        return Finished(origin, self._draw(size), strings)

    def _draw(self, size: int) -> TensorDictBase:
        if self._own or self._hosted or isinstance(self.buffer, TensorDictReplayBuffer):
            return self.buffer.sample(size)
        batch, info = self.buffer.sample(size, return_info=True)
        if not isinstance(batch, TensorDictBase):
            raise TypeError(f"The member {self.name!r} must hold TensorDicts.")
        index = info["index"]
        batch.set(INDEX, torch.stack(index, -1) if isinstance(index, tuple) else index)
        return batch.set(WEIGHT, info[WEIGHT[0]]) if WEIGHT[0] in info else batch

    def _own_rows(self, batch: TensorDictBase) -> TensorDictBase:
        if SOURCE not in batch:
            raise KeyError("A batch's steps find their buffers by its 'source'. Keep that entry.")
        return batch[batch[SOURCE].reshape(len(batch), -1)[:, 0] == self.position]

    def _stock_index(self, rows: TensorDictBase) -> Tensor:
        index = rows[INDEX]
        paired = index.ndim > rows.ndim
        return index[..., 0] if paired and self.buffer.storage.ndim == 1 else index

    def update_priorities(self, batch: TensorDictBase) -> None:
        buffer = self.buffer
        if self._own and is_prioritized(buffer.sampler):
            return buffer.update_tensordict_priority(batch)  # It skips the others' steps itself.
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
            buffer.update_priority(rows[INDEX], rows["td_error"].reshape(*rows.shape, -1).amax(-1))

    def write_back(self, batch: TensorDictBase, keys: Sequence[Key]) -> None:
        if self._own:
            return self.buffer.write_back(batch, *keys)  # It skips the others' steps itself.
        if not len(rows := self._own_rows(batch)):
            return
        if hasattr(self.buffer, "write_back"):
            return self.buffer.write_back(rows, *keys)
        # A stock buffer's batch has no serials, so its steps are whichever lie at its index now.
        with viewing(self.buffer, None, "write_back", attach=True) as view:
            ring, store = view.ring, view.store
            assert store is not None
            index = moved(self._stock_index(rows), ring.device)
            row, lane = (index, index * 0) if store.storage.ndim == 1 else index.unbind(-1)
            serials = ring.checked_steps(row, lane) + ring.first_serial
            rows.set(path_of(ring.keys, "index_serial"), serials)
            write_back(store, rows, list(map(as_path, keys)), n_step=False)
