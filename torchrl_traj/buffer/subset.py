"""Subsets: read-only buffers that serve some of a parent buffer's episodes from its memory.

A step's *age* is the number of steps before it in its *segment* (an episode, or the part of one
that is held), or -1 for padding. A subset uses its parent's columns with ages of its own, which are
-1 outside its episodes. So every reader treats the other steps as padding. Here, ``rows`` usually
means rows of the parent's ``episode_table``, which has one for each segment.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor
from torchrl.data import ReplayBuffer, TensorStorage
from torchrl.data.replay_buffers import Sampler

from torchrl_traj import compat
from torchrl_traj.buffer.options import blueprint, make_sampler
from torchrl_traj.checkpoint import read_only
from torchrl_traj.kernels import plain
from torchrl_traj.keys import Keys, Path
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.samplers.base import is_ours, require_steps
from torchrl_traj.saving.state import State
from torchrl_traj.store.arrays import Arrays
from torchrl_traj.store.columns import Columns
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.priorities import Priorities
from torchrl_traj.store.view import own_store
from torchrl_traj.tensors import moved

# If a subset has less than this share of its parent's steps, drawing from a list of its steps is
# quicker than trying the parent's steps at random. The list takes 8 bytes for each of its steps.
_SPARSE = 1 / 3


class SubsetStore(OwnStore):
    """The store of a subset, which reads its parent's columns.

    Args:
        storage: the subset's own storage. It stays empty, and only lets TorchRL's code find this
            store.
        parent: the parent's store, which must be locked.
        first: the first step of each chosen segment, among the parent's steps.
        length: the length of each of those segments.
    """

    def __init__(
        self, storage: TensorStorage, parent: OwnStore, first: Tensor, length: Tensor
    ) -> None:
        self._storage, self.settings = weakref.ref(storage), parent.settings
        self.tracks_generations, self.lock_rank = False, parent.lock_rank
        self.pid, self._parent, self._count = parent.pid, parent, int(length.sum())
        ring = parent.ring()
        self._made_for = parent.steps_stamp()
        self._age = _ages_of(ring, first, length)
        self._priorities = Priorities(Arrays(), ring.table.rows, ring.lanes, ring.device)
        self._priorities.load(ring, parent.priorities(ring).saved(ring))
        self._last: tuple[Ring, Ring] | None = None  # the parent's ring, and this store's

    @property
    def is_read_only(self) -> bool:
        return True

    @property
    def is_outdated(self) -> bool:
        """Whether the parent's steps have changed since the subset was taken."""
        return self._parent.is_outdated or self._parent.steps_stamp() != self._made_for

    def locked(self) -> AbstractContextManager[object]:
        return self._parent.locked()

    def catch_up(self) -> Columns | None:
        self.ring()
        return self.columns

    def ring(self, keys: Keys | None = None, one_step: bool = False) -> Ring:
        """Returns the parent's steps with the subset's ages. Raises if those steps have changed."""
        parent = self._parent
        whole = parent.ring(one_step=one_step)
        if self._last is None or self._last[0] is not whole:
            if parent.steps_stamp() != self._made_for:
                raise RuntimeError(
                    "The steps of this subset's parent have changed. Take the subset again."
                )
            self.counters, self.columns = parent.counters, parent.columns
            self.stale, self.optional_columns = parent.stale, parent.optional_columns
            self._last = whole, Ring(self._table_for(whole), whole.head)
        ring = self._last[1]
        return ring if keys is None else Ring(self.under_keys(ring.table, keys), ring.head)

    def _table_for(self, whole: Ring) -> Table:
        """Returns the parent's table with the subset's ages, reusing the last one if possible."""
        if self._last is not None and self._last[0].table is whole.table:
            return self._last[1].table
        return whole.table.restricted(self._age, is_sparse=self._count < _SPARSE * whole.size)

    def stamp(self, paths: Iterable[Path] = ()) -> Hashable:
        return id(self), self._parent.stamp(paths)

    def steps_stamp(self) -> Hashable:
        return self._made_for

    def priorities(self, ring: Ring) -> Priorities:
        return self._priorities

    def edits(self) -> Hashable:
        return self._parent.counters.change_count, self._parent.edits()

    def bounds(self, newest: int | None = None) -> list[int]:
        return [0, self.ring().length]

    def sizes(self, newest: int | None = None) -> list[int]:
        return [self.size]

    @property
    def size(self) -> int:
        self.ring()
        return self._count

    def put(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A subset is read-only. Make the change in its parent buffer, whose values it shares."
        )


@torch.inference_mode(False)
def _ages_of(ring: Ring, first: Tensor, length: Tensor) -> Tensor:
    """Returns ages in storage order: the ring's own inside these segments, and -1 elsewhere."""
    edges = torch.zeros((ring.length + 1) * ring.lanes, dtype=torch.int8, device=ring.device)
    edges[first] = 1
    edges[first + length * ring.lanes] -= 1
    inside = edges.view(-1, ring.lanes).cumsum(0, dtype=torch.int8)[:-1].bool()
    age = ring.ages().age
    result = torch.full_like(age, -1)
    by_row = result.view(ring.table.rows, ring.lanes)
    plain.fill_rows(by_row, ring.head.oldest, ring.by_time(age).where(inside, -1))
    return result


class SubsetBehaviour(ReplayBuffer):
    """Builds subsets, and overrides the methods in which a subset differs from its parent.

    It comes before ``TrajectoryBuffer`` among the base classes of a subset.
    """

    _made_from: tuple[ReplayBuffer, Tensor]  # the parent, and the rows of its episode table

    @classmethod
    def of(
        cls,
        parent: ReplayBuffer,
        which: Tensor | Iterable[int],
        sampler: Sampler | None,
        **options: object,
    ) -> ReplayBuffer:
        """Returns a subset of ``parent``. ``options`` override the arguments that it inherits."""
        whole = own_store(parent)
        with whole.locked():
            ring = whole.ring(one_step=True)
            require_steps(ring)
            first, length = ring.segments()
            rows = _rows(which, len(first))
            arguments = blueprint(parent, whole.settings) | {
                "on_disk": False,
                # Share the object, so that a schedule for ``n`` or ``gamma`` affects both.
                "n_step": parent.n_step,
                "track_generations": False,
                "generator": _derived_generator(compat.generator_of(parent), rows),
            }
            arguments["sampler"] = _checked(make_sampler(sampler or arguments["sampler"]))
            subset = cls._from_blueprint(arguments | options)
            subset._made_from = parent, rows
            _hold(subset, whole, first, length)
        return subset

    def _read_only(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A subset is read-only. Make the change in its parent buffer, whose values it shares."
        )

    extend = add = add_episodes = empty = write_back = update_if_present = _read_only
    __setitem__ = set_at_ = update_ = load_state_dict = loads = _read_only

    def _lacks_steps(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A subset has no steps of its own, so it cannot be indexed, added to a buffer or "
            "saved. Read its steps with episodes(subset). To copy them into a buffer that can do "
            "these things, call TrajectoryBuffer.from_episodes(episodes(subset), next_keys=())."
        )

    __getitem__ = __add__ = __radd__ = state_dict = dumps = _lacks_steps

    def set_sampler(self, sampler: Sampler) -> Sampler:
        return super().set_sampler(_checked(sampler))

    def share(self, shared: bool = True) -> ReplayBuffer:
        """Shares the parent buffer, which holds the steps, and returns the subset."""
        # The constructor calls this before the subset has a parent.
        if "_made_from" not in self.__dict__:
            return super().share(False)
        self._made_from[0].share(shared)
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        # This raises if the parent has changed, since the rows would mean other episodes.
        len(self)
        return taken_again, (type(self), *self._made_from, self.sampler, self._options())

    def __deepcopy__(self, memo: dict[int, object]) -> ReplayBuffer:
        len(self)
        return taken_again(
            type(self), *copy.deepcopy((*self._made_from, self.sampler, self._options()), memo)
        )

    def _options(self) -> State:
        """Returns the settings and state that may have changed since the subset was taken."""
        state = read_only.as_bytes(self)
        return {"transform": self.transform, "batch_size": self.batch_size, "state": state}


def take_from_parent(subset: SubsetBehaviour) -> OwnStore:
    """Rebinds a subset to its parent's current steps, by the same rows of the episode table."""
    parent, rows = subset._made_from
    if isinstance(parent, SubsetBehaviour) and own_store(parent).is_outdated:
        take_from_parent(parent)
    whole = own_store(parent)
    first, length = whole.ring(one_step=True).segments()
    _rows(rows, len(first))  # This raises if the parent has too few episodes for these rows.
    return _hold(subset, whole, first, length)


def _hold(subset: SubsetBehaviour, whole: OwnStore, first: Tensor, length: Tensor) -> OwnStore:
    """Gives a subset a new store, of the segments that its rows choose from its parent's."""
    _, rows = subset._made_from
    chosen = moved(rows, first.device)
    store = SubsetStore(subset.storage, whole, first[chosen], length[chosen])
    compat.attached(subset.storage)[:] = [store]
    subset.__dict__["_store"] = store
    return store


def taken_again(
    kind: type[SubsetBehaviour],
    parent: ReplayBuffer,
    rows: Tensor,
    sampler: Sampler,
    options: State,
) -> ReplayBuffer:
    """Rebuilds a subset from its parent and its rows, for a pickle or a deep copy.

    Pickles refer to this function, so its name, module and arguments must not change.
    """
    options = dict(options)
    # Pickles of earlier releases have "generator" in place of "state".
    if options.get("generator") is not None:
        device, generator_state = options["generator"]
        options["generator"] = torch.Generator(device).set_state(torch.as_tensor(generator_state))
    state = options.pop("state", None)
    subset = kind.of(parent, rows, sampler, **options)
    if state is not None:
        read_only.restore(subset, state)
    return subset


def _derived_generator(generator: torch.Generator | None, rows: Tensor) -> torch.Generator | None:
    """Returns a generator seeded from ``rows`` and the parent's, which is left unchanged."""
    if generator is None:
        return None
    seed = torch.randint(1 << 62, (), generator=generator.clone_state(), device=generator.device)
    return torch.Generator(generator.device).manual_seed(int(seed) + int((rows + 1).sum()))


def _checked(sampler: Sampler) -> Sampler:
    if not is_ours(sampler):
        raise TypeError(
            f"A {type(sampler).__name__} would draw from all of the parent's episodes. Give the "
            "subset one of this package's samplers, such as sampler=StepSampler()."
        )
    return sampler


def _rows(which: Tensor | Iterable[int], count: int) -> Tensor:
    """Checks a mask or indices over ``count`` episodes, and returns its rows in ascending order."""
    if not isinstance(which, Iterable):
        raise TypeError(f"subset takes a mask or indices, got {type(which).__name__}.")
    index = which.cpu() if isinstance(which, Tensor) else torch.from_numpy(np.array(list(which)))
    if index.ndim > 1 or (index.dtype is torch.bool and index.shape != (count,)):
        raise ValueError(
            f"subset takes indices, or a mask of shape [{count}], over the rows of episode_table; "
            f"got shape {list(index.shape)}."
        )
    index = index.nonzero() if index.dtype is torch.bool else index
    if not index.numel():
        raise ValueError("subset got no episode. Choose at least one.")
    if index.is_floating_point() or index.is_complex():
        raise TypeError(f"subset takes a bool mask or integer indices, got {index.dtype}.")
    index = index.long().reshape(-1)
    outside = index[(index < -count) | (index >= count)]
    if len(outside):
        raise IndexError(f"subset got the index {int(outside[0])}, but there are {count} episodes.")
    rows = (index % count).unique()
    if len(rows) < len(index):
        raise ValueError(
            "subset got an episode twice, but it can hold each only once. Remove repeated "
            "indices. If you meant a mask, pass bools, not 0 and 1."
        )
    return rows
