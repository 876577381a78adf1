"""What makes a sampler over a ``Ring`` a TorchRL sampler."""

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
from torchrl_traj.checks import MOST_BATCH, Checked, one_of, whole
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
    """What a batch still needs when a stock buffer has gathered it."""

    keys: Keys
    roles: Tensor | None
    entries: Leaves


# A stock buffer calls ``sample``, gathers, and calls ``_set_sample_names`` with nothing but the
# batch. Its prefetching threads do that side by side, so each has its own ``_Unfinished``.
_this_thread = threading.local()
_reseeded: set[torch.Generator] = set()  # in this process, if it is a DataLoader's worker


class _OwnArguments(type(Sampler)):  # type: ignore[misc]
    """TorchRL's metaclass would take ``replacement=`` for itself."""

    def __call__(cls, *args: object, **kwargs: object) -> object:
        return ABCMeta.__call__(cls, *args, **kwargs)


class RingSampler(ScoreCarrier, Sampler, metaclass=_OwnArguments):
    """Subclasses draw steps from a ring; this speaks TorchRL's protocol for them.

    An option that is added later needs a class attribute as its default, for old pickles.
    """

    keys = keys_attribute()
    unscored = Checked(partial(one_of, choices=UNSCORED_POLICIES), default="raise")
    _scanned: tuple[Hashable, plain.Windows] | None = None
    _ranks = False  # It looks at the scores itself, and needs only the one that it ranks by.

    def __init__(self, keys: Keys | None, unscored: str = "raise") -> None:
        self.keys, self.unscored = keys, unscored
        self._empty()

    @abstractmethod
    def _draw(self, store: Store, ring: Ring, batch_size: int) -> Draw: ...

    @abstractmethod
    def _probe(self, store: Store, ring: Ring, batch_size: int) -> None:
        """Raises ``NothingToDraw`` if ``_draw`` would, and leaves the generator alone."""

    @abstractmethod
    def _settings(self) -> dict[str, object]: ...

    @property
    def _may_pad(self) -> bool:
        return False

    def _check_batch_size(self, batch_size: int) -> None:
        """Raises if no batch could have this size."""

    def _shape_of_draws(self, batch_size: int) -> tuple[int, ...] | None:
        """The shape of each batch; None if that, or whether it has a mask, may vary."""
        return None

    def _windows(
        self, store: Store, ring: Ring, slicing: Slicing, count: int, rng: torch.Generator | None
    ) -> Tensor:
        """``count`` uniform windows. Where few are valid, one scan serves until the next change."""
        windows = None if ring.table.is_sparse else ring.drawer(slicing)(ring.head, count, rng)
        if windows is not None:
            return windows
        now = store.stamp(), ring.head, ring.keys, slicing
        if self._scanned is None or self._scanned[0] != now:
            self._scanned = now, plain.all_windows(ring.ages(slicing.cross), slicing, ring.head)
        found = self._scanned[1]
        if not found.longest:
            raise no_usable_step(ring)
        if not len(found.anchors):
            raise NothingToDraw(
                f"No window of slice_len={slicing.length} steps fits: the longest run of linked "
                f"steps has {found.longest}. Use a shorter slice_len, pad=True or "
                "cross_episodes=True, or write more steps."
            )
        return found.draw(slicing, ring.lanes, count, rng)

    def _scored_steps(self, store: Store, ring: Ring) -> Ring:
        """The ring to draw from."""
        return store.scored_steps(ring, self.unscored) if store.stale and not self._ranks else ring

    def sample(self, storage: TensorStorage, batch_size: int) -> tuple[object, dict[str, object]]:
        """Storage coordinates of one batch, as TorchRL's buffers ask for them."""
        if (storage.ndim == 2 or self._may_pad) and compat.called_by_ensemble():
            raise TypeError(
                "A ReplayBufferEnsemble reads storages itself, so it neither marks the padding of "
                "slices nor reads a [B, T] storage rightly. Use a MixedBuffer."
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
        """Whether there is a batch to draw now."""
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
        """How far the sampler has come. Its tensors are never changed in place."""
        return None

    def _resume(self, progress: Progress) -> None:
        self._empty()

    def state_dict(self) -> State:
        """The epoch under way and, for a stock buffer, which steps are unscored."""
        return {
            **SAMPLER_FORMAT.header(),
            "sampler": repr(self),
            "progress": self._epoch_state(),
            "ledger": self._saved_scores(),
        }

    def load_state_dict(self, state_dict: State) -> None:
        """The state of another kind of sampler starts this one afresh."""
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
        """Saves ``state_dict`` into a folder."""
        files.save(path, self.state_dict())

    def loads(self, path: str | pathlib.Path) -> None:
        """Loads what ``dumps`` saved."""
        ours = (pathlib.Path(path) / files.MANIFEST).exists()
        self.load_state_dict(files.load(path, SAMPLER_FORMAT).state if ours else {})

    def __getstate__(self) -> State:
        return super().__getstate__() | {"_scanned": None}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__}({settings})"


def is_ours(sampler: Sampler) -> bool:
    """``isinstance`` of an abstract class is too slow to ask on every call."""
    return RingSampler in type(sampler).__mro__


def reseed_in_worker(generator: torch.Generator | None) -> None:
    """Each ``DataLoader`` worker starts with a copy of a generator. This sets the copies apart."""
    if generator is not None and (worker := get_worker_info()) and generator not in _reseeded:
        _reseeded.add(generator)
        seed = torch.randint(1 << 62, (), generator=generator, device=generator.device)
        generator.manual_seed(int(seed) ^ worker.seed)


def shape_of_draws(sampler: Sampler, batch_size: int) -> tuple[int, ...] | None:
    return sampler._shape_of_draws(batch_size) if is_ours(sampler) else None


def draw_from(sampler: RingSampler, store: Store, ring: Ring, batch_size: int) -> Draw:
    """One batch's steps from a locked store, whose ``ring`` has the sampler's keys."""
    if type(batch_size) is not int or not 0 < batch_size <= MOST_BATCH or not ring.size:
        batch_size = whole("batch_size", batch_size, most=MOST_BATCH)
        require_steps(ring)
    before_call(ring.device, "sample")
    reseed_in_worker(compat.generator_of(sampler))
    try:
        return sampler._draw(store, sampler._scored_steps(store, ring), batch_size)
    except NothingToDraw as error:
        raise explained(error, store) from None


def explained(error: NothingToDraw, store: Store) -> NothingToDraw:
    """With the cure, if cuts at seams may be why there is nothing to draw."""
    store.check_links()
    advice = "" if isinstance(error, Unscored) else store.why_unlinked()
    return NothingToDraw(f"{error} {advice}") if advice else error


def check_batch_size(sampler: RingSampler, batch_size: int) -> None:
    sampler._check_batch_size(batch_size)


def require_steps(ring: Ring) -> None:
    if not ring.size:
        raise NothingToDraw("Cannot sample: the buffer is empty. Write to it first, with extend.")


def no_usable_step(ring: Ring) -> NothingToDraw:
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
    """Tells TorchRL's samplers of new steps at ``[n, 2]`` coordinates, as its writer would."""
    sampler.mark_update(index, storage=store.storage)
    for reader in compat.attached(store.storage):
        if reader is not store:
            reader.mark_update(index)
    sampler.extend(index)


def restart(sampler: Sampler, store: OwnStore) -> None:
    """Makes a sampler treat all that is held as newly written."""
    compat.reset_sampler(sampler)
    now, columns = store.now, store.columns  # ``ring()`` may not be called during a change.
    if columns and now.oldest_row < now.next_row and not is_ours(sampler):
        ring = Ring(columns.table, head_of(now, columns.table))
        announce(sampler, store, ring.index(ring.grid().view(-1)))
