"""Defines the base class of our samplers, which makes them work in TorchRL's buffers too.

A ``Store`` holds a buffer's state, and a ``Ring`` is the steps that it holds at one moment. A
*stock* buffer is one of TorchRL's own. A *candidate* is a slice that may be drawn, encoded as one
integer (see ``Slicing``). A single step is a slice of length 1.
"""

from __future__ import annotations

import pathlib
import threading
from abc import ABCMeta, abstractmethod
from collections.abc import Hashable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.utils.data import get_worker_info
from torchrl.data import TensorStorage
from torchrl.data.replay_buffers import Sampler

from torchrl_traj import compat
from torchrl_traj.checks import MOST_BATCH, Checked, integer, one_of
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import before_call
from torchrl_traj.kernels.jobs import Draw
from torchrl_traj.kernels.operands import Slicing
from torchrl_traj.keys import WEIGHT, Keys, keys_attribute, path_or_none
from torchrl_traj.ring.read import replaced_by_draw, slice_entries
from torchrl_traj.ring.ring import Ring
from torchrl_traj.saving import files
from torchrl_traj.saving.state import Format, State, cloned, well_formed
from torchrl_traj.skipping import mask_skipped
from torchrl_traj.store.base import UNSCORED_POLICIES, NothingToDraw, Store, Unscored
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.stock import ScoreCarrier, store_of
from torchrl_traj.store.values import head_of
from torchrl_traj.tensors import Leaves, take_apart

SAMPLER_FORMAT = Format("torchrl_traj.Sampler", version=1)
Progress = State | None


class _Unfinished(NamedTuple):
    """Holds what must still be added to a batch after a stock buffer has gathered it."""

    keys: Keys
    roles: Tensor | None  # For slices, whether each slot is learning, burn-in or padding.
    entries: Leaves  # The entries to add, such as the importance weights.


# A stock buffer calls ``sample``, gathers the batch, and passes only the batch to
# ``_set_sample_names``. Its prefetching threads do that concurrently, so each thread keeps its own
# ``_Unfinished`` between the two calls.
_this_thread = threading.local()
# These are the generators that this process has reseeded, if it is a DataLoader's worker.
_reseeded: set[torch.Generator] = set()


class _OwnArguments(type(Sampler)):  # type: ignore[misc]
    """Passes ``replacement=`` to the constructor. TorchRL's metaclass would consume it."""

    def __call__(cls, *args: object, **kwargs: object) -> object:
        return ABCMeta.__call__(cls, *args, **kwargs)


class RingSampler(ScoreCarrier, Sampler, metaclass=_OwnArguments):
    """Implements TorchRL's sampler interface for subclasses that draw steps from a ring.

    A new option needs a class attribute as its default, because older pickles lack it.
    """

    keys = keys_attribute()
    unscored = Checked(partial(one_of, choices=UNSCORED_POLICIES), default="raise")
    # This caches the list of all valid slices, with the state of the store that it was made for.
    _scanned: tuple[Hashable, plain.Candidates] | None = None
    # If True, the sampler checks for unscored steps itself, and only in the entry that it ranks by.
    _ranks = False

    def __init__(self, keys: Keys | None, unscored: str = "raise") -> None:
        self.keys, self.unscored = keys, unscored
        self._empty()

    @abstractmethod
    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw:
        """Chooses the steps of one batch."""

    @abstractmethod
    def _probe(self, store: Store, ring: Ring, batch_size: int) -> None:
        """Raises ``NothingToDraw`` if ``_draw`` would, without advancing the random generator."""

    @abstractmethod
    def _settings(self) -> dict[str, object]:
        """Returns the arguments that ``repr`` shows."""

    @property
    def _may_pad(self) -> bool:
        return False

    def _check_batch_size(self, batch_size: int) -> None:
        """Raises if no batch could have this size."""

    def _shape_of_draws(self, batch_size: int) -> tuple[int, ...] | None:
        """Returns the shape of every batch, or None if the shape or having a mask may vary."""
        return None

    def _draw_candidates(
        self, store: Store, ring: Ring, slicing: Slicing, count: int, rng: torch.Generator | None
    ) -> Tensor:
        """Draws ``count`` valid candidate slices uniformly, or raises if there are none.

        Random proposals are tried first. If few of those are valid, one scan lists all valid
        slices, and that list is reused until the store changes.
        """
        candidates = None if ring.table.is_sparse else ring.drawer(slicing)(ring.head, count, rng)
        if candidates is not None:
            return candidates
        state = store.stamp(), ring.head, ring.keys, slicing
        if self._scanned is None or self._scanned[0] != state:
            ages = ring.ages(slicing.cross)
            self._scanned = state, plain.all_candidates(ages, slicing, ring.head)
        _, found = self._scanned
        if not found.longest:
            raise no_usable_step(ring)
        if not len(found.anchors):
            raise NothingToDraw(
                f"No slice of slice_len={slicing.length} steps fits: the longest run of linked "
                f"steps has {found.longest}. Use a shorter slice_len, pad=True or "
                "cross_episodes=True, or write more steps."
            )
        return found.draw(slicing, ring.lanes, count, rng)

    def _scored_steps(self, store: Store, ring: Ring) -> Ring:
        """Returns the ring to draw from, after applying the ``unscored`` option."""
        return store.scored_steps(ring, self.unscored) if store.stale and not self._ranks else ring

    def sample(self, storage: TensorStorage, batch_size: int) -> tuple[object, dict[str, object]]:
        """Draws one batch for a TorchRL buffer. Call the buffer's ``sample``, not this method.

        Args:
            storage: the buffer's storage.
            batch_size: the number of steps to draw.

        Returns:
            The steps' indices in the storage, and an empty dictionary of extra information.
        """
        if (storage.ndim == 2 or self._may_pad) and compat.called_by_ensemble():
            raise TypeError(
                "A ReplayBufferEnsemble reads the storages itself, so it would not mask the "
                "padding of slices, and would misread a [B, T] storage. Use a MixedBuffer."
            )
        store = store_of(storage)
        with store.locked():
            ring = store.ring(self.keys)
            draw = draw_from(self, store, ring, batch_size)
            steps, roles = draw.steps, draw.roles
            entries = {}
            if roles is not None:
                store.check_links()
            if draw.probabilities is not None:
                if ring.table.has(WEIGHT):
                    raise replaced_by_draw(WEIGHT)
                entries[WEIGHT] = draw.probabilities.weights(steps.shape)
                if serial := path_or_none(ring.keys, "index_serial"):
                    entries[serial] = steps + ring.first_serial
            _this_thread.unfinished = _Unfinished(ring.keys, roles, entries)
            return ring.cells(steps) if storage.ndim == 1 else ring.index(steps).unbind(-1), {}

    def can_sample(self, storage: TensorStorage, batch_size: int) -> bool:
        """Returns whether a batch can be drawn from the steps that are stored.

        Args:
            storage: the buffer's storage.
            batch_size: the number of steps to draw.
        """
        store = store_of(storage)
        try:
            with store.locked():
                ring = store.ring(self.keys)
                require_steps(ring)
                self._probe(store, self._scored_steps(store, ring), batch_size)
        except NothingToDraw:
            store.check_links()
            return False
        return True

    def _set_sample_names(self, data: TensorDictBase) -> TensorDictBase:
        """Adds the masks, the weights and the "time" name to a stock buffer's batch."""
        left: _Unfinished | None = vars(_this_thread).pop("unfinished", None)
        if left is None:
            return data
        if left.roles is not None:
            changes = slice_entries(take_apart(data)[0], left.keys, left.roles)
            with data.unlock_() if data.is_locked else nullcontext():
                compat.set_entries(data, changes.items())
                data.names = [None, "time"]
        compat.set_entries(data, left.entries.items())
        if left.keys.skip is not None:
            with data.unlock_() if data.is_locked else nullcontext():
                mask_skipped(data, left.keys, is_sliced=left.roles is not None)
        return data

    def _empty(self) -> None:
        self._scanned = None

    def _epoch_state(self) -> Progress:
        """Returns the progress of the current epoch. Its tensors are never changed in place."""
        return None

    def _resume(self, progress: Progress) -> None:
        self._empty()

    def state_dict(self) -> State:
        """Returns the progress of the epoch and, for a stock buffer, which steps are unscored."""
        return {
            **SAMPLER_FORMAT.header(),
            "sampler": repr(self),
            "progress": self._epoch_state(),
            "ledger": self._saved_scores(),
        }

    def load_state_dict(self, state_dict: State) -> None:
        """Restores the sampler. The state of another kind of sampler resets this one.

        Args:
            state_dict: what ``state_dict`` returned.
        """
        if "format" not in state_dict:
            self._empty()
            return
        SAMPLER_FORMAT.check(state_dict)
        with well_formed():
            state = cloned(state_dict)
            alike = state["sampler"].partition("(")[0] == type(self).__name__
            progress, scores = state["progress"] if alike else None, state["ledger"]
            self._resume(progress)
        self._load_scores(scores)

    def dumps(self, path: str | pathlib.Path) -> None:
        """Saves the sampler's ``state_dict``.

        Args:
            path: the folder to save it in.
        """
        files.save(path, self.state_dict())

    def loads(self, path: str | pathlib.Path) -> None:
        """Loads what ``dumps`` saved.

        Args:
            path: the folder that was passed to ``dumps``.
        """
        ours = (pathlib.Path(path) / files.MANIFEST).exists()
        self.load_state_dict(files.load(path, SAMPLER_FORMAT).state if ours else {})

    def __getstate__(self) -> State:
        return super().__getstate__() | {"_scanned": None}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__}({settings})"


def is_ours(sampler: Sampler) -> bool:
    """Returns whether this is a ``RingSampler``. ``isinstance`` is too slow for every call."""
    return RingSampler in type(sampler).__mro__


def reseed_in_worker(generator: torch.Generator | None) -> None:
    """Reseeds the generator once in each ``DataLoader`` worker.

    Every worker starts with a copy of the same generator, and would otherwise draw the same
    batches.
    """
    if generator is not None and (worker := get_worker_info()) and generator not in _reseeded:
        _reseeded.add(generator)
        seed = torch.randint(1 << 62, (), generator=generator, device=generator.device)
        generator.manual_seed(int(seed) ^ worker.seed)


def shape_of_draws(sampler: Sampler, batch_size: int) -> tuple[int, ...] | None:
    return sampler._shape_of_draws(batch_size) if is_ours(sampler) else None


def draw_from(sampler: RingSampler, store: Store, ring: Ring, batch_size: int) -> Draw:
    """Draws one batch's steps. The store must be locked, and ``ring`` use the sampler's keys."""
    if type(batch_size) is not int or not 0 < batch_size <= MOST_BATCH or not ring.size:
        batch_size = integer("batch_size", batch_size, most=MOST_BATCH)
        require_steps(ring)
    before_call(ring.device, "sample")
    reseed_in_worker(compat.generator_of(sampler))
    try:
        return sampler._draw(store, sampler._scored_steps(store, ring), batch_size)
    except NothingToDraw as error:
        raise explained(error, store) from None


def explained(error: NothingToDraw, store: Store) -> NothingToDraw:
    """Adds advice to the error, if links that were cut between writes may be its cause."""
    store.check_links()
    advice = "" if isinstance(error, Unscored) else store.why_unlinked()
    return NothingToDraw(f"{error} {advice}") if advice else error


def check_batch_size(sampler: RingSampler, batch_size: int) -> None:
    sampler._check_batch_size(batch_size)


def require_steps(ring: Ring) -> None:
    if not ring.size:
        raise NothingToDraw("Cannot sample: the buffer is empty. Write to it first, with extend.")


def no_usable_step(ring: Ring) -> NothingToDraw:
    """Returns the error for a ring in which no step can be drawn, with the possible causes."""
    causes, head = ["masked"], ring.head
    if ring.keys.skip is not None:
        causes.append("skipped")
    if head.reach:
        causes.append(f"without the {head.reach} earlier steps that their history windows need")
    if head.horizon > 1:
        causes.append(f"without the {head.horizon} steps that incomplete='drop' needs")
    return NothingToDraw(
        f"Cannot sample: all {ring.size} steps are {', or '.join(causes)}. Write more steps."
    )


def announce(sampler: Sampler, store: OwnStore, index: Tensor) -> None:
    """Tells TorchRL's samplers about new steps, as TorchRL's writer would.

    ``index`` holds the ``[n, 2]`` (row, lane) coordinates of the steps.
    """
    sampler.mark_update(index, storage=store.storage)
    for reader in compat.attached(store.storage):
        if reader is not store:
            reader.mark_update(index)
    sampler.extend(index)


def restart(sampler: Sampler, store: OwnStore) -> None:
    """Resets a sampler, and makes it treat all stored steps as newly written."""
    compat.reset_sampler(sampler)
    # This runs during a change to the store, when ``store.ring()`` may not be called.
    counters, columns = store.counters, store.columns
    if columns and counters.rows_held and not is_ours(sampler):
        ring = Ring(columns.table, head_of(counters, columns.table))
        announce(sampler, store, ring.index(ring.grid().view(-1)))
