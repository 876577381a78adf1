"""``TrajectoryBuffer``: TorchRL's interface over a store. Each method hands its work to a part."""

from __future__ import annotations

import copy
import math
import pathlib
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from multiprocessing.context import get_spawning_popen
from types import MappingProxyType
from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ReplayBuffer,
    RoundRobinWriter,
    TensorDictReplayBuffer,
    TensorStorage,
)
from torchrl.data.replay_buffers import Sampler

from torchrl_traj import compat
from torchrl_traj.buffer import editing
from torchrl_traj.buffer.batches import Info, deliver, gather, run_transforms
from torchrl_traj.buffer.contents import trajectories
from torchrl_traj.buffer.dataset import StepDataset
from torchrl_traj.buffer.editing import write_back
from torchrl_traj.buffer.loader import Loader
from torchrl_traj.buffer.options import (
    blueprint,
    check_arguments,
    check_parts,
    check_sampler,
    make_sampler,
    make_settings,
    make_storage,
    why_not_shareable,
)
from torchrl_traj.buffer.out import batch_size_of
from torchrl_traj.buffer.sampling import draw_batch
from torchrl_traj.buffer.subset import SubsetBehaviour
from torchrl_traj.buffer.write import write_episodes, write_steps
from torchrl_traj.checkpoint import buffer as checkpoint
from torchrl_traj.checkpoint import opening
from torchrl_traj.checks import MOST_BATCH, missing_extra, nonnegative, optional, whole
from torchrl_traj.datasets.forms import Episodes
from torchrl_traj.datasets.loading import from_episodes, next_paths
from torchrl_traj.goals.goal import Goal
from torchrl_traj.kernels.jobs import Draw
from torchrl_traj.keys import CUT_KEY, Key, Keys, Path, as_path, path_or_none
from torchrl_traj.samplers.base import is_ours, restart
from torchrl_traj.samplers.prioritized import (
    has_own_priorities,
    is_prioritized,
    update_at,
    update_from_batch,
)
from torchrl_traj.samplers.slices import steps_a_row
from torchrl_traj.saving.state import State, cloned
from torchrl_traj.store.own import OwnStore, lock_together
from torchrl_traj.store.stock import store_of
from torchrl_traj.store.transfer import concatenate, take_over
from torchrl_traj.tensors import tensors_of, under
from torchrl_traj.windows.ahead import FutureWindows, NStep, checked_offsets, horizon
from torchrl_traj.windows.history import HistoryWindows

_SAVED = "_torchrl_traj_state"  # the key of the state dict in a pickle
_ADDED = "_torchrl_traj_additions"  # all that a child process is sent of an opened buffer's state
_LONGEST_NAP = 0.005  # seconds
_SEGMENT = ("collector", "segment")  # tells the trajectories of ``query`` apart
_NO_HOOKS = (
    "A TrajectoryBuffer saves its steps as they are, and runs no hooks. To save them in another "
    "form, convert trajectories(buffer)."
)


class TrajectoryBuffer(TensorDictReplayBuffer):
    """A replay buffer of ``[B, T]`` trajectories that knows its write head and its rollouts.

    Writes are checked before anything moves. Its transforms see the finished batch, with masks,
    windows and n-step results. ``len`` counts the steps held, padding included.

    Args:
        capacity: steps over all lanes, rounded up to whole rows.
        storage: in place of ``capacity``, a tensor storage with ``ndim=2``.
        sampler: a ``StepSampler`` by default. With one of TorchRL's, invalid steps come masked.
        batch_size: the default for ``sample``.
        device: of the storage.
        num_envs: the number of lanes, to check writes by, and to unflatten 1-D ones.
        max_rollouts: hold only the newest so many rollouts.
        history: windows to drop on write and rebuild on every read.
        future: windows over each step and those after it, added on every read.
        offsets: for each key, steps counted from the one that is read. ``<key>_window`` has the
            entries there, held to the segment's ends; ``<key>_window_mask`` is False where held.
        goals: by their names, the goals that sampled steps get.
        n_step: turns sampled steps into n-step transitions.
        store_once: keys whose next entry is kept only where it is not the following step's.
        keys: entry names, handed to the sampler, windows and transforms.
        **replay_buffer_kwargs: for ``TensorDictReplayBuffer``. ``prefetch`` is taken and has no
            effect, since a draw is quicker than the hand-over from another thread.

    Example:
        >>> buffer = TrajectoryBuffer(1000, max_rollouts=2, batch_size=4)
        >>> for data in rollout(lanes=2, steps=12).split([3, 4, 5], 1):
        ...     _ = buffer.extend(data)
        >>> buffer.sizes, len(buffer), buffer.sample().shape
        ([8, 10], 18, torch.Size([4]))
    """

    _store: OwnStore  # the steps, and every change to them
    _built_with: frozenset[str]  # Any other attribute is a subclass's, or a user's.

    def __init__(
        self,
        capacity: int | None = None,
        *,
        storage: TensorStorage | None = None,
        sampler: Sampler | None = None,
        batch_size: int | None = None,
        device: torch.device | str | None = None,
        num_envs: int | None = None,
        max_rollouts: int | None = None,
        history: HistoryWindows | None = None,
        n_step: NStep | None = None,
        store_once: Iterable[Key] = (),
        keys: Keys | None = None,
        future: FutureWindows | None = None,
        goals: Mapping[Key, Goal] | None = None,
        offsets: Mapping[Key, Iterable[int]] | None = None,
        **replay_buffer_kwargs: Any,
    ) -> None:
        before, given = set(self.__dict__), replay_buffer_kwargs
        batch_size = optional(partial(whole, most=MOST_BATCH))("batch_size", batch_size)
        sampler, self._offsets = make_sampler(sampler), checked_offsets(offsets)
        settings = make_settings(
            history=history, n_step=n_step, future=future, offsets=self._offsets, goals=goals,
            sampler=sampler, keys=keys, store_once=store_once, max_rollouts=max_rollouts,
            num_envs=num_envs,
        )  # fmt: skip
        given.pop("prefetch", None)
        check_arguments(given)
        check_sampler(sampler, n_step, batch_size, given.get("sample_unit"))
        storage = make_storage(capacity, storage, device)
        shared, entities = given.pop("shared", False), list(compat.attached(storage))
        self._history, self._future, self._n_step = history, future, n_step
        self._goals = dict(goals or {})
        try:
            # The store reads TorchRL's cursors before this buffer's writer can confuse them.
            stock = store_of(storage, attach=False)
            held = stock.ring(settings.keys)
            super().__init__(
                storage=storage, sampler=sampler, batch_size=batch_size, delayed_init=False, **given
            )
            check_parts(self)
            if shared and (fault := why_not_shareable(self)):
                raise ValueError(f"This buffer cannot be shared between processes: {fault}.")
            self._store = OwnStore(storage, self.writer, settings, partial(horizon, n_step))
            take_over(self._store, stock, held)
            compat.attached(storage).remove(self)  # A cycle would keep the memory after ``del``.
            storage.checkpointer = checkpoint.OwnedStorageCheckpointer(storage.checkpointer)
            self.share(shared)
        except BaseException:
            compat.attached(storage)[:] = entities  # The storage can then serve another attempt.
            raise
        self._built_with = compat.LATE_ATTRIBUTES | self.__dict__.keys() - before | {"_built_with"}

    @classmethod
    def _from_blueprint(cls, arguments: dict[str, Any]) -> TrajectoryBuffer:
        """An empty buffer from what ``blueprint`` gave."""
        arguments = dict(arguments)
        arguments["writer"] = RoundRobinWriter(track_generations=arguments.pop("track_generations"))
        if arguments.pop("on_disk"):
            arguments["storage"] = LazyMemmapStorage(
                arguments.pop("capacity"), ndim=2, auto_cleanup=False
            )
        return cls._built(**arguments)

    @classmethod
    def _built(cls, *args: Any, **arguments: Any) -> TrajectoryBuffer:
        """A subclass's constructor does not run."""
        buffer = object.__new__(cls)
        TrajectoryBuffer.__init__(buffer, *args, **arguments)
        return buffer

    # What it holds

    @property
    def history(self) -> HistoryWindows | None:
        """The windows that reads rebuild."""
        return self._history

    @property
    def future(self) -> FutureWindows | None:
        """The windows that look ahead."""
        return self._future

    @property
    def offsets(self) -> Mapping[Key, tuple[int, ...]]:
        """For each key that has a window at offsets, those offsets."""
        return MappingProxyType(self._offsets)

    @property
    def goals(self) -> Mapping[Key, Goal]:
        """The goals of sampled steps, by name."""
        return MappingProxyType(self._goals)

    @property
    def n_step(self) -> NStep | None:
        """The ``NStep`` of sampled steps, whose ``n`` and ``gamma`` may be set."""
        return self._n_step

    @property
    def sizes(self) -> list[int]:
        """The unmasked steps still held of each rollout, oldest first."""
        with self._store.locked():
            return self._store.sizes()

    def __len__(self) -> int:
        with self._store.locked():
            return self._store.size

    @property
    def write_count(self) -> int:
        """The rows written so far, as TorchRL counts them."""
        with self._store.locked():
            self._store.catch_up()
            return self._store.now.torchrl_write_count

    def stats(self) -> dict[str, object]:
        """TorchRL's figures, for the steps that are held."""
        with self._store.locked():
            stats = super().stats() | {"storage_size": len(self), "write_count": self.write_count}
        return stats | {"utilization": stats["size"] / stats["capacity"]}

    # Writing

    def extend(
        self,
        data: TensorDictBase,
        *,
        continues: bool | None = None,
        new_rollout: bool = True,
        update_priority: bool | None = None,
    ) -> Tensor:
        """Stores a detached copy of ``[B, T]`` steps, and leaves ``data`` as it was.

        A dim named "time" is time wherever it stands; all other batch dims flatten into lanes.
        With ``num_envs``, 1-D data is a flattened ``[num_envs, T]`` batch.

        Args:
            data: the same lanes, keys and shapes as the first write's. Columns that ``refresh``
                made may be left out, and read NaN until they are scored.
            continues: None links each lane to the write before, unless its first observation is
                not that write's last next observation. True and False decide for all lanes.
            new_rollout: False adds the steps to the newest rollout.
            update_priority: False ignores a ``td_error`` entry, as in TorchRL.

        Returns:
            The ``[T * B, 2]`` storage coordinates (row, lane) of the steps.
        """
        return write_steps(
            self, self._store, data, single=False,
            continues=continues, new_rollout=new_rollout, prioritize=update_priority is not False,
        )  # fmt: skip

    def add(self, data: TensorDictBase, *, continues: bool | None = None) -> Tensor:
        """Stores one ``[B]`` step of each lane, as part of the newest rollout. See ``extend``."""
        return write_steps(
            self, self._store, data, single=True,
            continues=continues, new_rollout=False, prioritize=True,
        )  # fmt: skip

    @torch.compiler.disable
    def add_episodes(
        self, episodes: Episodes, *, next_keys: Key | Iterable[Key] | None = None
    ) -> None:
        """Packs whole episodes into the lanes, as one rollout. They are linked to nothing.

        It streams, and holds the lock meanwhile. If an episode is refused, the error names its
        position, those before it are stored, and it and the later ones are not. Episodes that
        would overwrite each other are refused.

        Args:
            episodes: 1-D TensorDicts, dicts of arrays or Minari's episodes, of any lengths; or one
                TensorDict or dict that the boundary rule splits. An episode without end flags
                ends as truncated.
            next_keys: the entries that get a next one; by default the observations, by their names.
                Where it is not given, each step takes the following one's, and a terminated last
                step repeats its own. Any other last step is an error, unless you name the keys:
                it is then dropped, and the step before is truncated. ``()`` keeps every step.

        Example:
            >>> buffer = TrajectoryBuffer(100, num_envs=2)
            >>> buffer.add_episodes(rollout(lanes=1, steps=length)[0] for length in (5, 2, 2))
            >>> buffer.sizes, len(buffer)
            ([9], 10)
        """
        write_episodes(self, episodes, next_paths(next_keys), cleans=False)

    @classmethod
    def from_episodes(
        cls, episodes: Episodes, *, next_keys: Key | Iterable[Key] | None = None, **options: object
    ) -> TrajectoryBuffer:
        """A buffer just large enough for these episodes, which holds them all.

        Its reward is float32 and its end flags are bool, each ``[..., 1]`` and under "next".

        Args:
            episodes, next_keys: as for ``add_episodes``.
            **options: for the constructor. With a ``capacity`` or a ``storage``, the episodes are
                streamed, and it raises if they do not fit.

        Example:
            >>> demonstration = {"action": [0, 1, 1], "reward": [0, 0, 1], "instruction": "lift"}
            >>> buffer = TrajectoryBuffer.from_episodes([demonstration] * 2)
            >>> len(buffer), buffer.sample(2)["instruction"]
            (6, LinkedList(['lift', 'lift']))
        """
        return from_episodes(
            cls, partial(write_episodes, cleans=True), episodes, next_paths(next_keys), options
        )

    def subset(
        self, which: Tensor | Iterable[int], *, sampler: Sampler | None = None
    ) -> TrajectoryBuffer:
        """A read-only buffer of some episodes, which shares this one's memory and has its options.

        It raises once this buffer has been written to, emptied or loaded, or a flag was edited.

        Args:
            which: a mask or indices over the rows of ``episode_table``.
            sampler: one of this package's; by default, a new one like this buffer's.

        Example:
            >>> buffer = TrajectoryBuffer.from_episodes({"action": [1.0] * n} for n in (2, 3, 4))
            >>> len(buffer.subset([0, 2])), len(buffer.subset(episode_table(buffer)["length"] == 3))
            (6, 3)
        """
        return _Subset.of(self, which, sampler)

    def empty(self, empty_write_count: bool = True) -> None:
        """Forgets every step. Lanes, keys and shapes stay as they were."""
        with self._store.locked():
            clear = self._store.clearing(keep_write_count=not empty_write_count)

            def change() -> None:
                clear()
                compat.reset_sampler(self.sampler)

            self._store.run(change)

    # Drawing

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        out: TensorDictBase | None = None,
        **waiting: Any,
    ) -> Any:
        """A batch from the sampler, with its ``[..., 2]`` (row, lane) ``index``.

        Args:
            out: a batch to fill in place and return, which also gives the batch size. Only the
                entries that it has are read. If it does not fit, the error changes nothing.

        Example:
            >>> buffer = TrajectoryBuffer(100)
            >>> _ = buffer.extend(rollout(lanes=2, steps=5))
            >>> batch = buffer.sample(4).select("observation")
            >>> buffer.sample(out=batch) is batch
            True
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.sample)(
                batch_size, return_info, include_info, out=out, **waiting
            )
        store, sampler = self._store, compat.sampler_of(self)
        if out is None:
            size = compat.agreed_batch_size(self, batch_size)
        else:
            size = batch_size_of(out, batch_size, steps_a_row(sampler))
        simple = not (waiting or return_info or include_info is False or store.tracks_generations)
        if size is not None and simple and is_ours(sampler) and compat.may_draw_at_once(self):
            return draw_batch(self, store, size, out)
        # The batch has its info already, which is all that the direct base class would add.
        if out is not None and size is not None:
            batch, info = compat.sample_by(self, partial(self._sample, out=out), size, **waiting)
        else:
            batch, info = ReplayBuffer.sample(self, batch_size, True, **waiting)
        if include_info is False and out is None:
            serial = path_or_none(store.settings.keys, "index_serial")
            batch = batch.exclude(*info, *filter(None, [serial]))
        return (batch, info) if return_info else batch

    def _sample(
        self, batch_size: int, out: TensorDictBase | None = None
    ) -> tuple[TensorDictBase, Info]:
        info: Info = {}
        return draw_batch(self, self._store, batch_size, out, info), info

    def loader(
        self,
        batch_size: int | None = None,
        *,
        num_rollouts: int = 1,
        reuse: str = "none",
        drop_last: bool = True,
        unscored: str = "raise",
        slice_len: int | None = None,
        burn_in: int = 0,
        cross_episodes: bool = False,
        num_minibatches: int | None = None,
        out: TensorDictBase | None = None,
        whole_episodes: bool = False,
    ) -> Loader:
        """A re-iterable of ``[batch_size]`` minibatches with a ``len``; each pass is a new epoch.

        An epoch has ``K = sum(sizes[-num_rollouts:])`` steps, or as many as are valid and scored.
        Steps that a write displaces during an epoch are left out of it.

        Args:
            batch_size: None is one batch of K.
            num_rollouts: sets K.
            reuse: "none" serves the newest rollouts, "topk" the K steps of greatest
                ``|advantage|`` in the whole buffer, and "random" K distinct ones, drawn anew.
            drop_last: leave out an epoch's last batch if it is short.
            unscored: "raise" on steps written after the last ``refresh``, or "skip" them.
            slice_len: cut segments into pieces of so many steps, the last one padded, and serve
                them as ``TrajectorySliceSampler`` would. "topk" and "random" then choose pieces.
            burn_in: steps before each piece, from its segment.
            cross_episodes: let pieces run on over episode ends.
            num_minibatches: in place of ``batch_size``, serve the whole epoch in exactly so many
                batches, whose sizes differ by at most one step or slice.
            out: a batch to fill in place and yield each time, as for ``sample``.
            whole_episodes: serve whole episodes, one to a row, laid out as padded slices.
                ``batch_size`` is then the most rows times steps in a batch. Episodes of like
                length go together, and ``num_minibatches`` divides the episodes.

        Example:
            >>> buffer = TrajectoryBuffer(1000)
            >>> _ = buffer.extend(rollout(lanes=2, steps=5))
            >>> [len(batch) for batch in buffer.loader(4)]
            [4, 4]
        """
        return Loader(
            self,
            batch_size,
            num_rollouts=num_rollouts,
            reuse=reuse,
            drop_last=drop_last,
            unscored=unscored,
            slice_len=slice_len,
            burn_in=burn_in,
            cross_episodes=cross_episodes,
            num_minibatches=num_minibatches,
            out=out,
            whole_episodes=whole_episodes,
        )

    def dataset(self) -> StepDataset:
        """Every usable step, in the order of ``episodes``, for PyTorch's ``DataLoader``.

        An item is a step as ``sample`` gives it: with its windows, n-step return and goals, and
        through the transforms. A batch is read at once, so pass ``collate_fn=dataset.collate``,
        which leaves it as it is. It raises once the buffer has been written to.

        Example:
            >>> buffer = TrajectoryBuffer.from_episodes([{"x": [1, 2, 3]}], offsets={"x": [-1, 1]})
            >>> dataset = buffer.dataset()
            >>> (batch,) = torch.utils.data.DataLoader(dataset, 3, collate_fn=dataset.collate)
            >>> batch["x_window"].tolist()
            [[1, 2], [1, 3], [2, 3]]
        """
        return StepDataset(self)

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether ``sample`` has a batch to give now."""
        with self._store.locked():
            return super().can_sample(batch_size) and len(self) > 0

    def wait_until_sampleable(
        self,
        min_items: int | None = None,
        timeout: float | None = None,
        cancel_event: threading.Event | None = None,
    ) -> bool:
        """As in TorchRL. It polls, since a process could die holding a shared condition."""
        size = whole("min_items", self.batch_size if min_items is None else min_items)
        deadline = time.monotonic() + (
            math.inf if timeout is None else nonnegative("timeout", timeout)
        )
        nap = _LONGEST_NAP / 64
        while self.is_alive:
            if cancel_event is not None and cancel_event.is_set():
                return False
            if self.can_sample(size):
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(nap := min(2 * nap, _LONGEST_NAP))
        raise RuntimeError("The buffer was shut down, so there is nothing to wait for.")

    def _notify_replay_state_change(self) -> None:
        """TorchRL calls this to wake threads in ``wait_until_sampleable``. Ours polls instead."""

    def next(self) -> TensorDictBase | None:
        """As in TorchRL: the next batch of an iteration, or None at its end."""
        # TorchRL keeps the iterator, which must not keep the buffer in turn.
        compat.keep_iterator(self, lambda: ReplayBuffer.__iter__(weakref.proxy(self)))
        return super().next()

    # What a learner gives back

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Sets the priorities of a sampled batch's steps from its ``td_error``.

        With our samplers, it skips masked steps, those overwritten since the draw, and errors
        that are not finite. A step that occurs twice gets the greater priority.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.update_tensordict_priority)(data)
        if not is_prioritized(sampler := compat.sampler_of(self)):
            return super().update_tensordict_priority(data)
        with self._store.locked():
            update_from_batch(sampler, self._store, data, self.priority_key)

    @torch.compiler.disable
    def update_priority(self, index: Tensor | tuple[Tensor, ...], priority: Tensor) -> None:
        """Sets the priorities at ``[..., 2]`` (row, lane) places, whichever steps lie there now."""
        with self._store.locked():
            if is_prioritized(self.sampler):
                update_at(self.sampler, self._store, index, priority)
            else:
                super().update_priority(index, priority)

    @torch.compiler.disable
    def write_back(self, batch: TensorDictBase, *keys: Key) -> None:
        """Stores entries of a sampled batch at its steps: a latent, say, or a recurrent state.

        It skips masked steps, burn-in included, and those overwritten since the draw. Of a step
        that occurs twice, the last occurrence counts. A new column reads NaN, or 0, elsewhere, and
        writes may leave it out.

        Example:
            >>> buffer = TrajectoryBuffer(100)
            >>> _ = buffer.extend(rollout(lanes=1, steps=1))
            >>> buffer.write_back(buffer.sample(1).set("latent", torch.full([1], 7.0)), "latent")
            >>> _ = buffer.add(rollout(lanes=1, steps=2)[:, 1])
            >>> buffer["latent"]
            tensor([[7., nan]])
        """
        if not isinstance(batch, TensorDictBase) or not keys:
            raise TypeError(
                "Call write_back(batch, *keys), with a sampled batch and some of its keys."
            )
        with self._store.locked():
            paths, relabelled = list(map(as_path, keys)), self._relabelled()
            sums = self._store.settings.sums
            write_back(self._store, batch, paths, self._n_step is not None, relabelled, sums)

    def _relabelled(self) -> list[Path]:
        """The entries of a batch that its goals have made or replaced."""
        paths = [path for target in self._store.settings.targets for path in target.paths]
        if (relabeller := self._store.settings.relabeller) is not None:
            paths += relabeller.replaces(self._store.ring().table)
        return paths

    # Direct access, in physical order

    @torch.compiler.disable
    def __getitem__(self, index: object) -> TensorDictBase:
        """One-step data at an index into ``[B, T]`` in physical order, or a column by key.

        Windows are rebuilt. Transforms along time do not run; ``trajectories`` gives time order.
        In a run of rows, ``("collector", "cut")`` marks any cut, and the write head.
        """
        by_key = editing.is_key(index)
        with self._store.locked():
            ring = self._store.ring(one_step=True)
            steps = editing.steps_at(self._store, ring, slice(None) if by_key else index)
            paths = under(ring.table.paths, [as_path(index)]) if by_key else []
            if by_key:
                self._store.last_read_by_key = as_path(index), self._store.now.change_count
            if paths and ring.table.mask_path not in paths and not len(self.transform):
                return ring.assembled(ring.read(steps, paths), steps.shape)[index]
            batch = gather(
                self, self._store, ring, Draw(steps, unchecked=ring.head.reach > 0), sampled=False
            )
            if editing.runs_along_time(index) and (cuts := editing.cuts_along(ring, steps)).any():
                batch.set(CUT_KEY, cuts)
        batch = deliver(self, self._store.settings.keys, batch, along_time=False)
        return batch[index] if by_key else batch

    def __setitem__(self, index: object, value: TensorDictBase | Tensor) -> None:
        """Overwrites stored entries in physical order: a column by key, or steps by index.

        As in TorchRL, steps pass through the inverse of the buffer's transforms.
        """
        if not editing.is_key(index):
            if not isinstance(value, TensorDictBase):
                raise TypeError(f"Steps are set from a TensorDict, got {type(value).__name__}.")
            if len(self.transform):
                value = self.transform.inv(value.clone())
        with self._store.locked():
            editing.set_item(self._store, index, value)

    def set_(self, key: Key, value: Tensor) -> TrajectoryBuffer:
        """Overwrites a stored column with ``[T, B, ...]`` values in physical order."""
        return self.set_at_(key, value, slice(None))

    def set_at_(self, key: Key, value: Tensor, index: object) -> TrajectoryBuffer:
        """Like ``set_``, at an index into ``[T, B]``."""
        with self._store.locked():
            editing.set_at(self._store, {as_path(key): value}, index)
        return self

    def update_(
        self,
        input_dict_or_td: Mapping[Key, object],
        clone: bool = False,
        *,
        keys_to_update: Iterable[Key] | None = None,
        **options: object,
    ) -> TrajectoryBuffer:
        """Like ``set_``, for several columns."""
        for name in options:
            raise TypeError(f"update_ has no argument {name!r}.")
        leaves = tensors_of(input_dict_or_td, {})
        if keys_to_update is not None:
            leaves = {path: leaves[path] for path in under(leaves, map(as_path, keys_to_update))}
        with self._store.locked():
            editing.set_at(self._store, leaves, slice(None))
        return self

    def update_if_present(
        self, *, patch: Mapping[Key, object], **options: object
    ) -> TensorDictBase:
        """TorchRL's conditional update. Steps that ``max_rollouts`` has dropped are not present."""
        with self._store.locked():
            return editing.update_if_present(self, self._store, patch, **options)

    def query(self, predicate: object = None, **options: object) -> list[object]:
        """TorchRL's ``query``, over a copy of the steps held. Each segment is a trajectory."""
        with self._store.locked():
            ring = self._store.ring(one_step=True)
            if not ring.size:
                return []
            data, links = trajectories(self), ring.links()
        real, begins = links.mask, ~links.link.roll(1, 0)
        data[_SEGMENT] = begins.T.flatten().cumsum(0).view(data.shape)
        data = run_transforms(self, ring.keys, data, along_time=False)[real.T]
        options["trajectory_key"] = options.get("trajectory_key") or _SEGMENT
        return _as_stock(data).query(predicate, **options) if len(data) else []

    def export(self, exporter: object, /, **options: object) -> object:
        """TorchRL's ``export``, of a copy of the held steps, lane by lane in time order."""
        stock = _as_stock(trajectories(self).reshape(-1)) if len(self) else ReplayBuffer()
        return stock.export(exporter, **options)

    # Checkpoints and copies

    def state_dict(self) -> State:
        """A snapshot of everything, as tensors and JSON values."""
        with self._store.locked():
            return cloned(checkpoint.capture(self, self._store))

    def load_state_dict(self, state_dict: State) -> None:
        """Restores a ``state_dict``: ours, or a stock two-dimensional buffer's."""
        with self._store.locked():
            checkpoint.load(self, self._store, state_dict)

    def dumps(self, path: str | pathlib.Path) -> None:
        """Saves everything into a folder, atomically: it holds the old checkpoint or the new."""
        with self._store.locked():
            checkpoint.save(self, self._store, path)

    def loads(self, path: str | pathlib.Path) -> None:
        """Loads what ``dumps`` saved: ours, or a stock two-dimensional buffer's.

        A damaged, foreign, newer or mismatched checkpoint raises, and changes nothing.
        """
        source = checkpoint.read(path)
        with self._store.locked():
            checkpoint.load(self, self._store, source)

    @classmethod
    def open(
        cls, path: str | pathlib.Path, *, verify: bool = True, **options: object
    ) -> TrajectoryBuffer:
        """A read-only buffer over what ``dumps`` saved, whose files it maps where they lie.

        It has the saved ``keys`` and ``store_once`` and, unless you give another, ``history``.

        Args:
            verify: read the files once, to check their checksums.
            **options: ``sampler``, ``history``, ``future``, ``offsets``, ``n_step``, ``goals``,
                ``transform``, ``batch_size`` and ``generator``, as for the constructor.
        """
        return opening.open_buffer(cls._built, path, verify, options)

    def register_save_hook(self, hook: object) -> NoReturn:
        """Not supported: ``dumps`` saves the steps as they are."""
        raise TypeError(_NO_HOOKS)

    def register_load_hook(self, hook: object) -> NoReturn:
        """Not supported: ``loads`` takes the steps as they are."""
        raise TypeError(_NO_HOOKS)

    def copy(self) -> TrajectoryBuffer:
        """An equal buffer that shares no memory with this one, and no other process."""
        return copy.deepcopy(self)

    def __add__(self, other: TrajectoryBuffer) -> TrajectoryBuffer:
        """A new buffer with this one's settings: its rollouts, then ``other``'s, never linked.

        If ``from_episodes`` chose this one's capacity, the new one's is enough for both.
        """
        if not isinstance(other, TrajectoryBuffer) or compat.ray_actor(other) is not None:
            return NotImplemented
        with ExitStack() as locks:
            lock_together([self._store, other._store], locks)
            is_dataset = self._store.now.is_dataset
            total = self._empty_twin(len(self) + len(other) if is_dataset else self._store.capacity)
            concatenate(total._store, [self._store, other._store])
            if is_dataset:
                total._store.note_dataset()
            generator = compat.options(self)["generator"]
        total.__dict__.update(copy.deepcopy(self._additions()))
        total.set_rng(generator and generator.clone_state())
        restart(total.sampler, total._store)
        return total

    def _empty_twin(self, capacity: int) -> TrajectoryBuffer:
        twin = self._from_blueprint(blueprint(self, self._store.settings) | {"capacity": capacity})
        twin._store.arrays.disk = self._store.arrays.disk
        return twin

    def _additions(self) -> dict[str, object]:
        return {name: x for name, x in self.__dict__.items() if name not in self._built_with}

    def __deepcopy__(self, memo: dict[int, object]) -> TrajectoryBuffer:
        with self._store.locked():
            twin = memo[id(self)] = self._empty_twin(self._store.capacity)
            # From views: the steps may not fit in memory.
            checkpoint.load(twin, twin._store, checkpoint.capture(self, self._store))
        twin.__dict__.update(copy.deepcopy(self._additions(), memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        if get_spawning_popen() is not None:  # A child process gets this very buffer.
            if self._store.opened is not None:
                arguments = blueprint(self, self._store.settings)
                additions = {_ADDED: self._additions()}
                return *opening.for_child(self._built, self, arguments), additions
            self.share()
            return object.__new__, (type(self),), self.__getstate__()
        with self._store.locked():
            arguments = blueprint(self, self._store.settings)
            return from_blueprint, (type(self), arguments), self.__getstate__()

    def __getstate__(self) -> State:
        if get_spawning_popen() is not None:
            return super().__getstate__()
        return self._additions() | {_SAVED: self.state_dict()}

    def __setstate__(self, state: State) -> None:
        if "_store" not in self.__dict__:
            super().__setstate__(state)
        elif _ADDED in state:
            self.__dict__.update(state[_ADDED])
        elif _SAVED in state:
            self.__dict__.update({name: x for name, x in state.items() if name != _SAVED})
            self.load_state_dict(state[_SAVED])
        elif "format" in state:  # The first release saved the state dict alone.
            self.load_state_dict(state)
        else:
            raise TypeError(
                f"{type(self).__name__}.__getstate__ must start from super().__getstate__(), "
                "not from self.__dict__."
            )

    # Parts that can be replaced

    def set_sampler(self, sampler: Sampler) -> Sampler:
        """Replaces the sampler, and returns the one before."""
        options = compat.options(self)
        check_sampler(sampler, self._n_step, None, options["sample_unit"])
        if self.shared and has_own_priorities(sampler):
            raise ValueError("A PrioritizedSampler keeps its priorities in one process. Use ours.")
        with self._store.locked():
            previous = super().set_sampler(sampler)
            self.set_rng(options["generator"])
            if has_own_priorities(sampler) and sampler is not previous:
                restart(sampler, self._store)
        return previous

    def set_storage(self, storage: object, collate_fn: object = None) -> NoReturn:
        """Not supported: the write head and the rollouts belong to one storage."""
        raise TypeError("A TrajectoryBuffer keeps its storage. Build a new one with storage=.")

    def set_writer(self, writer: object) -> NoReturn:
        """Not supported: the write head and the rollouts belong to one writer."""
        raise TypeError("A TrajectoryBuffer keeps its writer. Build a new one with writer=.")

    # Other processes

    def share(self, shared: bool = True) -> TrajectoryBuffer:
        """Lets processes that start afterwards use this buffer too. It cannot be undone."""
        if "_store" not in self.__dict__:  # TorchRL's constructor comes this way.
            return super().share(False)
        if self.shared and not shared:
            raise ValueError("A shared buffer stays shared. For a private one, use its copy().")
        if shared and self._requires_shared_state:
            if fault := why_not_shareable(self):
                raise ValueError(f"This buffer cannot be shared between processes: {fault}.")
            with self._store.locked():
                self._store.share()
                compat.share_buffer(self)
        return self

    def as_dataset(self, *, num_batches: int | None = None) -> Iterable[TensorDictBase]:
        """As in TorchRL. The buffer becomes shared if it can, so that workers see later writes."""
        if self.batch_size is not None and why_not_shareable(self) is None:
            self.share()
        return super().as_dataset(num_batches=num_batches)

    @property
    def _requires_shared_state(self) -> bool:
        return not self.shared and self._store.opened is None  # Each process maps the files.

    @classmethod
    def _ServiceClass(
        cls, service_backend: str, *args: Any, service_backend_options: Any = None, **kwargs: Any
    ) -> Any:
        if service_backend != "ray":
            raise ValueError(f"service_backend must be 'direct' or 'ray', got {service_backend!r}.")
        try:
            import ray  # noqa: F401
        except ImportError as error:
            raise missing_extra('service_backend="ray"', "ray", "ray") from error
        from torchrl_traj.buffer.ray import RayTrajectoryBuffer

        options = service_backend_options or {}
        return RayTrajectoryBuffer(*args, replay_buffer_cls=cls, **options, **kwargs)


def from_blueprint(cls: type[TrajectoryBuffer], arguments: dict[str, Any]) -> TrajectoryBuffer:
    """Pickles name this function, so it keeps its name, its place and its arguments."""
    return cls._from_blueprint(arguments)


class _Subset(SubsetBehaviour, TrajectoryBuffer):  # type: ignore[misc]
    """Pickles name this class, so it keeps its name and its place."""


def _as_stock(data: TensorDictBase) -> ReplayBuffer:
    stock = ReplayBuffer(
        storage=LazyTensorStorage(data.numel(), ndim=data.ndim, device=data.device)
    )
    stock.extend(data)
    return stock
