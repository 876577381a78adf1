"""``MixedBuffer``, and its members, whether they are our buffers or TorchRL's."""

from __future__ import annotations

import math
import pathlib
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from torchrl_traj import compat
from torchrl_traj.buffer.batches import only_reads, prepare_read
from torchrl_traj.buffer.buffer import TrajectoryBuffer
from torchrl_traj.buffer.editing import write_back
from torchrl_traj.checkpoint import files
from torchrl_traj.checkpoint.mix import Loaded, load_members
from torchrl_traj.checkpoint.state import Format, State, well_formed
from torchrl_traj.checks import MOST_BATCH, optional, unit, whole
from torchrl_traj.keys import DEFAULT_KEYS, INDEX, WEIGHT, Key, Keys, as_path, path_of
from torchrl_traj.mixing.joining import SOURCE, Finished, Joint, Origin, Part, Unread
from torchrl_traj.samplers.base import draw_from
from torchrl_traj.samplers.prioritized import has_own_priorities, is_prioritized
from torchrl_traj.samplers.slices import TrajectorySliceSampler
from torchrl_traj.store.base import NothingToDraw, Unscored
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.view import call_with_buffer, is_buffer, own_store, viewing
from torchrl_traj.tensors import moved

# One buffer of a MixedBuffer, whether it is ours or TorchRL's.


def _keys_of(buffer: ReplayBuffer) -> Keys:
    return own_store(buffer).settings.keys if isinstance(buffer, TrajectoryBuffer) else DEFAULT_KEYS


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
        store = own_store(buffer)
        return store if only_reads(buffer, store) else None

    def as_loaded(self) -> Loaded:
        """A subclass's own ways of loading must be called, as a stock buffer's are."""
        kind = type(self.buffer)
        inherits = self._own and all(
            getattr(kind, name) is getattr(TrajectoryBuffer, name)
            for name in ("loads", "load_state_dict")
        )
        return Loaded(self.name, self.buffer, own_store(self.buffer) if inherits else None)

    def draw_steps(self, store: OwnStore, size: int, strings: dict[int, str]) -> Part:
        """For a member whose ``straight_store`` is locked."""
        buffer, origin = self.buffer, Origin(self.name, self.position, self.keys)
        ring, draw = draw_from(compat.sampler_of(buffer), store, size)
        compat.count_sample(buffer, draw.steps.numel())
        request, draw, ahead = prepare_read(buffer, store, ring, draw)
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


_FORMAT = Format("torchrl_traj.MixedBuffer", version=1)
_MOST_JOINTS = 16  # Each keeps the columns that it reads alive.


class MixedBuffer:
    """Batches with an exact share from each of several buffers, in shuffled rows.

    Each member draws with its own sampler, windows, n-step and transforms. A batch has the entries
    that all of them give, and ``source``: the position of each row's member.

    Args:
        buffers: by name, ours or TorchRL's.
        shares: by the same names; they sum to 1. An empty member's share goes to the others.
        writes_to: the member that ``extend`` and ``add`` write to.
        batch_size: the default for ``sample``.
        generator: for the shuffle. Members draw from their own.

    Example:
        >>> members = {"offline": TrajectoryBuffer(100), "online": TrajectoryBuffer(100)}
        >>> mix = MixedBuffer(members, shares={"offline": 0.75, "online": 0.25}, writes_to="online")
        >>> _ = members["offline"].extend(rollout(2, 5)), mix.extend(rollout(1, 5))
        >>> mix.sample(8)["source"].bincount()
        tensor([6, 2])
    """

    def __init__(
        self,
        buffers: Mapping[str, ReplayBuffer],
        shares: Mapping[str, float],
        *,
        writes_to: str | None = None,
        batch_size: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        if not isinstance(buffers, Mapping) or not all(map(is_buffer, buffers.values())):
            raise TypeError('buffers must map names to replay buffers, as in {"online": buffer}.')
        if writes_to is not None and writes_to not in buffers:
            raise ValueError(f"writes_to={writes_to!r} names no member; there are {list(buffers)}.")
        self._members = [
            Member(name, position, buffer)
            for position, (name, buffer) in enumerate(buffers.items())
        ]
        self._writes_to, self._generator, self.shares = writes_to, generator, shares
        self._batch_size = optional(whole)("batch_size", batch_size)
        self._joints: dict[Hashable, Joint] = {}

    @property
    def buffers(self) -> Mapping[str, ReplayBuffer]:
        """The members, by name."""
        return MappingProxyType({member.name: member.buffer for member in self._members})

    @property
    def shares(self) -> Mapping[str, float]:
        """Each member's share of a batch. Assign a whole new mapping to change them."""
        return MappingProxyType(self._shares)

    @shares.setter
    def shares(self, shares: Mapping[str, float]) -> None:
        self._shares = self._checked(shares)

    def _checked(self, shares: Mapping[str, float]) -> dict[str, float]:
        if not isinstance(shares, Mapping) or set(shares) != set(self.buffers):
            raise ValueError(f"shares must have one entry for each of {list(self.buffers)}.")
        checked = {name: unit(f"The share of {name!r}", shares[name]) for name in self.buffers}
        if not math.isclose(total := sum(checked.values()), 1, abs_tol=1e-6):
            raise ValueError(f"The shares must sum to 1, got {total:.6g}.")
        return checked

    @property
    def batch_size(self) -> int | None:
        """The default for ``sample``."""
        return self._batch_size

    def __len__(self) -> int:
        return sum(len(member.buffer) for member in self._members)

    # Writing

    def _written(self) -> ReplayBuffer:
        if self._writes_to is None:
            raise RuntimeError(
                "Build the MixedBuffer with writes_to=, or write to a member itself."
            )
        return self.buffers[self._writes_to]

    def extend(self, data: TensorDictBase, **options: object) -> Tensor:
        """The ``extend`` of the member ``writes_to``."""
        return self._written().extend(data, **options)

    def add(self, data: TensorDictBase, **options: object) -> Tensor:
        """The ``add`` of the member ``writes_to``."""
        return self._written().add(data, **options)

    def __getattr__(self, name: str) -> object:
        """TorchRL's Trainers ask for these. They are those of ``writes_to``, or of the first."""
        if name not in ("storage", "sampler", "write_count"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self.buffers.get(self._writes_to or "", self._members[0].buffer), name)

    # Drawing

    def sample(self, batch_size: int | None = None) -> TensorDictBase:
        """A batch of so many steps. Shares are rounded by largest remainder, to whole slices."""
        if batch_size is None and self._batch_size is None:
            raise ValueError("Pass a batch_size, to sample or to the MixedBuffer.")
        size = whole(
            "batch_size", self._batch_size if batch_size is None else batch_size, most=MOST_BATCH
        )
        members = [m for m in self._members if self._shares[m.name] and len(m.buffer)]
        stores = {member: store for member in members if (store := member.straight_store)}
        with ExitStack() as locks:
            # Every thread and process takes the locks in one order, so none waits in a circle.
            for store in sorted(stores.values(), key=lambda store: store.now.identity):
                locks.enter_context(store.locked())
            strings: dict[int, str] = {}
            parts = self._draw(members, stores, size, strings)
            signature = tuple([part.signature for part in parts])
            if (joint := self._joints.get(signature)) is None:
                if len(self._joints) >= _MOST_JOINTS:
                    self._joints.clear()
                joint = self._joints[signature] = Joint(parts)
            return joint(parts, self._generator, strings)

    def _draw(
        self,
        members: list[Member],
        straight: Mapping[Member, OwnStore],
        size: int,
        strings: dict[int, str],
    ) -> list[Part]:
        """A member that has steps, but none that is usable yet, leaves its share to the others."""
        while members:
            row = max([member.slice_len for member in members])
            if size % row:
                raise ValueError(f"batch_size must be a multiple of slice_len={row}, got {size}.")
            counts = _apportioned([self._shares[member.name] for member in members], size // row)
            parts = []
            try:
                for member, count in zip(members, counts):
                    if count and member in straight:
                        parts.append(member.draw_steps(straight[member], count * row, strings))
                    elif count:
                        parts.append(member.draw_batch(count * row, strings))
            except NothingToDraw as error:
                if len(members) == 1 or isinstance(error, Unscored):
                    raise
                members.remove(member)
            else:
                return parts
        raise NothingToDraw("Cannot sample: every member that has a share is empty. Write first.")

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.sample()

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Hands each step's ``td_error`` to its own buffer, if that has priorities."""
        for member in self._members:
            member.update_priorities(data)

    def write_back(self, batch: TensorDictBase, *keys: Key) -> None:
        """Stores entries of a sampled batch at its steps, each in its own buffer."""
        for member in self._members:
            member.write_back(batch, keys)

    # Checkpoints

    def _own_state(self) -> State:
        generator = None if self._generator is None else self._generator.get_state()
        state = {"names": list(self._shares), "shares": list(self._shares.values())}
        return _FORMAT.header() | {"generator": generator} | state

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in vars(self).items() if name != "_joints"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _joints={})

    def _load(self, source: State | files.Checkpoint) -> None:
        state = source.state if isinstance(source, files.Checkpoint) else source
        _FORMAT.check(state)
        with well_formed():
            if state["names"] != list(self._shares):
                raise ValueError(
                    f"The checkpoint has the members {state['names']}, but this buffer has "
                    f"{list(self._shares)}. Build it as the saved one was built."
                )
            shares = self._checked(dict(zip(state["names"], state["shares"])))
            generator, generator_state = self._generator, state["generator"]
            if generator_state is not None:
                generator, generator_state = (
                    generator or torch.Generator(),
                    generator_state.cpu().clone(),
                )
                torch.Generator(generator.device).set_state(
                    generator_state
                )  # Raises if it is unfit.

        def restore() -> None:
            self._shares, self._generator = shares, generator
            if generator is not None and generator_state is not None:
                generator.set_state(generator_state)

        load_members([member.as_loaded() for member in self._members], source, also=restore)

    def state_dict(self) -> State:
        """The shares, the generator, and each member's ``state_dict``."""
        return self._own_state() | {"members": [m.buffer.state_dict() for m in self._members]}

    def load_state_dict(self, state_dict: State) -> None:
        """Restores a ``state_dict``: all members, or none."""
        self._load(state_dict)

    def dumps(self, path: str | pathlib.Path) -> None:
        """Saves all members into a folder, atomically."""

        def members(folder: pathlib.Path) -> None:
            for member in self._members:
                member.buffer.dumps(folder / str(member.position))

        files.save(path, self._own_state(), members)

    def loads(self, path: str | pathlib.Path) -> None:
        """Loads what ``dumps`` saved: all members, or none."""
        self._load(files.load(path, _FORMAT))


def _apportioned(shares: list[float], count: int) -> list[int]:
    """Whole parts of ``count``, by largest remainder. Ties go to the earlier member."""
    total = sum(shares)
    exact = [round(share / total * count, 9) for share in shares]
    counts = [int(part) for part in exact]
    by_remainder = sorted(range(len(shares)), key=lambda at: round(counts[at] - exact[at], 9))
    for at in by_remainder[: count - sum(counts)]:
        counts[at] += 1
    return counts
