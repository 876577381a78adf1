"""One buffer of a ``MixedBuffer``, whether it is ours or TorchRL's."""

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
from torchrl_traj.buffer.subset import SubsetBehaviour, take_anew
from torchrl_traj.checkpoint.mix import Saved
from torchrl_traj.keys import DEFAULT_KEYS, INDEX, WEIGHT, Key, Keys, Path, as_path, path_of
from torchrl_traj.mixing.entries import SOURCE, Origin
from torchrl_traj.mixing.joining import Finished, Part, Unread
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import draw_from, is_ours
from torchrl_traj.samplers.prioritized import has_own_priorities, is_prioritized
from torchrl_traj.samplers.slices import steps_a_row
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
    return getattr(buffer, "write_count", 0)  # TorchRL's datasets have none, and take no writes.


def _offsets_of(buffer: ReplayBuffer) -> dict[Path, tuple[int, ...]]:
    offsets = buffer.offsets if isinstance(buffer, TrajectoryBuffer) else {}
    return {as_path(key): steps for key, steps in offsets.items()}


def _check_sampler(buffer: ReplayBuffer, name: str) -> None:
    if compat.prefetches(buffer):
        raise ValueError(
            f"The member {name!r} prefetches, so it would give batches of an earlier size, and "
            "steps that may be gone. Build it without prefetch=."
        )
    unit = compat.options(buffer)["sample_unit"]
    if isinstance(buffer.sampler, SliceSampler) or not isinstance(unit, Transition | None):
        raise ValueError(
            f"The member {name!r} lays its slices end to end, so the mix would shuffle them step "
            "by step. Give it a TrajectorySliceSampler, whose slices stay whole."
        )


class Member:
    def __init__(self, name: str, position: int, buffer: ReplayBuffer) -> None:
        self.name, self.position, self.buffer = name, position, buffer
        self._hosted = compat.ray_actor(buffer) is not None
        # A Ray client passes for an instance of its actor's class, but has none of its parts.
        self._own = isinstance(buffer, TrajectoryBuffer) and not self._hosted
        self.keys = call_with_buffer(buffer, _keys_of)
        call_with_buffer(buffer, _check_sampler, name)

    @property
    def is_hosted(self) -> bool:
        """Whether it lives in a Ray actor."""
        return self._hosted

    @property
    def is_read_only(self) -> bool:
        """A subset or an opened checkpoint, which takes no ``write_back``."""
        return self._own and own_store(self.buffer).is_read_only

    @property
    def gamma(self) -> float | None:
        """That of its n-step returns."""
        return call_with_buffer(self.buffer, _gamma_of)

    @property
    def sums(self) -> frozenset[Path] | None:
        """What its n-step returns sum beside the reward, if it has those."""
        return call_with_buffer(self.buffer, _sums_of)

    @property
    def priority_key(self) -> Key:
        return call_with_buffer(self.buffer, getattr, "priority_key", "td_error")

    @property
    def offsets(self) -> dict[Path, tuple[int, ...]]:
        return call_with_buffer(self.buffer, _offsets_of)

    @property
    def slice_len(self) -> int:
        """The steps that each row of its batches counts for."""
        return 1 if self._hosted else steps_a_row(compat.sampler_of(self.buffer))

    def columns(self) -> list[Tensor]:
        """The tensors that hold its steps, if they are in this process."""
        if self._own:
            return list(own_store(self.buffer).ring().table.leaves.values())
        contents = None if self._hosted else compat.stored(self.buffer.storage)
        return list(take_apart(contents)[0].values()) if is_tensor_collection(contents) else []

    def before_draw(self) -> BeforeDraw | None:
        """What undoes its next draw; None in a Ray actor."""
        if self._hosted:
            return None
        device = getattr(
            own_store(self.buffer) if self._own else self.buffer.storage, "device", None
        )
        return BeforeDraw(self.buffer, device if isinstance(device, torch.device) else _CPU)

    @property
    def straight_store(self) -> OwnStore | None:
        """Its store, if its ``sample`` does nothing but draw and read."""
        buffer = self.buffer
        if not self._own or type(buffer).sample is not TrajectoryBuffer.sample:
            return None
        store = own_store(buffer)
        return store if only_reads(buffer, store) else None

    def as_saved(self) -> Saved:
        """A subclass's own ways of loading must be called, as a stock buffer's are."""
        kind = type(self.buffer)
        inherits = self._own and all(
            getattr(kind, name) is getattr(TrajectoryBuffer, name)
            for name in ("loads", "load_state_dict")
        )
        store = own_store(self.buffer) if self._own else None
        is_subset = isinstance(self.buffer, SubsetBehaviour)
        retake = partial(take_anew, self.buffer) if is_subset else None
        return Saved(self.name, self.position, self.buffer, store, not inherits, retake)

    def draw(
        self, store: OwnStore | None, rows: int, slice_len: int, strings: dict[int, str]
    ) -> list[Part]:
        """So many rows. A sampler at its epoch's end gives fewer, and is then asked again."""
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
        """For a member whose ``straight_store`` is locked."""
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
        origin = Origin(self.name, self.position, self.keys)
        if self._hosted or self.buffer.batch_size not in (None, size):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Got conflicting batch_sizes")
                return Finished(origin, self._draw(size), strings)
        return Finished(origin, self._draw(size), strings)

    def _draw(self, size: int) -> TensorDictBase:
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
                raise TypeError(f"The member {self.name!r} must hold TensorDicts.")
            index = info["index"]
            batch.set(INDEX, torch.stack(index, -1) if isinstance(index, tuple) else index)
            if WEIGHT[0] in info:
                batch.set(WEIGHT, info[WEIGHT[0]])
        if not is_prioritized(buffer.sampler):
            # A stock buffer's steps have no serials. Its count of writes tells ``write_back``
            # which of them are still there.
            counts = torch.full(batch.shape, written, device=batch.device)
            compat.set_entries(batch, [(path_of(self.keys, "index_serial"), counts)])
        return batch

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
        with viewing(self.buffer, None, "write_back", attach=True) as view:
            ring, store = view.ring, view.store
            assert store is not None
            if not is_prioritized(self.buffer.sampler):
                serials = self._serials(rows, ring)
                rows.set(path_of(ring.keys, "index_serial"), serials)
            write_back(store, rows, list(map(as_path, keys)), n_step=False)

    def _serials(self, rows: TensorDictBase, ring: Ring) -> Tensor:
        """For a stock buffer's rows. A step that is overwritten gets one that is not held."""
        index = moved(self._stock_index(rows), ring.device)
        row, lane = (index, index * 0) if self.buffer.storage.ndim == 1 else index.unbind(-1)
        steps = ring.checked_steps(row, lane)
        written = moved(rows[path_of(self.keys, "index_serial")], ring.device)
        since = _write_count(self.buffer) - written
        is_same = (since >= 0) & (steps // ring.lanes < ring.length - since)
        return steps.where(is_same, -1) + ring.first_serial
