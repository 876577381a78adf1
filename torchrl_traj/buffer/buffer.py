"""``TrajectoryBuffer``, a TorchRL replay buffer that keeps its steps in time order.

The class has TorchRL's interface, and its methods pass their work to the other files of this
folder. The steps and all state about them live in a *store* (``OwnStore``).

A *lane* holds the steps of one environment. The storage is a *ring* with one *row* for each time,
in which new rows replace the oldest. *Physical order* is the order of the rows in memory, which
differs from time order once the ring has wrapped around. A *rollout* is the steps of one
``extend``. A step is *linked* to the next of its lane if that one continues its episode. A
*segment* is a longest run of linked steps: an episode, or the part of one that the buffer holds.
"""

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
from torchrl_traj.checks import MOST_BATCH, integer, missing_extra, nonnegative, optional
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
from torchrl_traj.samplers.slices import steps_per_row
from torchrl_traj.saving.state import State, cloned
from torchrl_traj.store.own import OwnStore, lock_together
from torchrl_traj.store.stock import store_of
from torchrl_traj.store.transfer import concatenate, take_over
from torchrl_traj.tensors import tensors_of, under
from torchrl_traj.windows.ahead import FutureWindows, NStep, checked_offsets, horizon
from torchrl_traj.windows.history import HistoryWindows

_SAVED = "_torchrl_traj_state"  # the key under which a pickle holds the buffer's state dict
# The key under which a child process receives the attributes that a user added to a buffer from
# ``open``. The child maps the files itself, so it needs no other state.
_ADDED = "_torchrl_traj_additions"
_LONGEST_SLEEP = 0.005  # the longest sleep between two polls, in seconds
_SEGMENT = ("collector", "segment")  # the key of the segment numbers that ``query`` adds
_NO_HOOKS = (
    "A TrajectoryBuffer saves and loads its steps as they are, and runs no hooks. To save the "
    "steps in another form, read them with trajectories(buffer) and convert that TensorDict."
)


class TrajectoryBuffer(TensorDictReplayBuffer):
    """A replay buffer for ``[B, T]`` trajectories that keeps track of time order and episodes.

    The buffer has B *lanes*, one for each environment. It stores one *row* of B steps for each
    time, and when it is full, new rows replace the oldest. It knows which row is the newest and
    where each *rollout* (the steps of one ``extend``) begins. A *segment* is an episode, or the
    part of one that the buffer holds. See the manual's page on the layout and the boundary rule.

    A write is checked before anything is stored. The buffer's transforms receive the finished
    batch, with its masks, windows and n-step results. ``len(buffer)`` is the number of steps held,
    padding included.

    Args:
        capacity: the number of steps to hold, summed over all lanes. It is rounded up to whole
            rows. Pass either this or ``storage``.
        storage: a TorchRL tensor storage with ``ndim=2``, such as a ``LazyMemmapStorage``, to use
            in place of ``capacity``.
        sampler: the sampler that chooses the steps of a batch. The default is a ``StepSampler``.
            TorchRL's own samplers can draw steps that are not valid, such as padding, and the batch
            then has those steps masked.
        batch_size: the number of steps that ``sample`` draws when it is given no size.
        device: the device of the storage, and so of the batches. The default is the CPU, or the
            device of ``storage``.
        num_envs: the number of lanes. Writes are checked against it, and a 1-D write is taken to be
            a flattened ``[num_envs, T]`` batch. By default, the first write decides the number.
        max_rollouts: if given, the buffer holds at most this many rollouts, and drops older ones
            even if there is room for them.
        history: a ``HistoryWindows`` that describes windows over past steps, such as frame stacks.
            They are not stored, but dropped from each write and rebuilt on every read.
        n_step: an ``NStep``, which turns sampled steps into n-step transitions. It cannot be
            combined with a slice sampler.
        store_once: keys, such as ``"pixels"``, whose entry under ``"next"`` is stored only where it
            differs from the following step's own entry. This saves memory, and batches still have
            both entries.
        keys: a ``Keys`` with the names of your entries, if they are not TorchRL's defaults. The
            buffer passes it to its sampler, windows and transforms.
        future: a ``FutureWindows`` that describes windows over each step and the steps after it,
            such as action chunks. They are added on every read.
        goals: a mapping from the name that a goal has in a batch to the ``Goal`` that says how it
            is chosen for each sampled step.
        offsets: a mapping from a key to time offsets, counted from the step that is read. A batch
            has the entry's values at those offsets under ``<key>_window``. An offset that passes an
            end of the segment is clamped to that end, and ``<key>_window_mask`` is False there.
        **replay_buffer_kwargs: other arguments of TorchRL's ``TensorDictReplayBuffer``, such as
            ``transform``, ``generator`` and ``shared``. ``prefetch`` is accepted but has no effect,
            because drawing a batch is quicker than taking one over from another thread.

    Example:
        >>> buffer = TrajectoryBuffer(1000, max_rollouts=2, batch_size=4)
        >>> for data in rollout(lanes=2, steps=12).split([3, 4, 5], 1):
        ...     _ = buffer.extend(data)
        >>> buffer.sizes, len(buffer), buffer.sample().shape
        ([8, 10], 18, torch.Size([4]))
    """

    _store: OwnStore  # holds the steps, and makes every change to them
    # The names of the attributes that this class and TorchRL set. Any other attribute belongs to a
    # subclass or to the user, and is carried over to copies and pickles.
    _built_with: frozenset[str]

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
        batch_size = optional(partial(integer, most=MOST_BATCH))("batch_size", batch_size)
        sampler, self._offsets = make_sampler(sampler), checked_offsets(offsets)
        settings = make_settings(
            history=history,
            n_step=n_step,
            future=future,
            offsets=self._offsets,
            goals=goals,
            sampler=sampler,
            keys=keys,
            store_once=store_once,
            max_rollouts=max_rollouts,
            num_envs=num_envs,
        )
        given.pop("prefetch", None)
        check_arguments(given)
        check_sampler(sampler, n_step, batch_size, given.get("sample_unit"))
        storage = make_storage(capacity, storage, device)
        shared, entities = given.pop("shared", False), list(compat.attached(storage))
        self._history, self._future, self._n_step = history, future, n_step
        self._goals = dict(goals or {})
        try:
            # The storage may hold steps already. Read its write position first, because the writer
            # that TorchRL's constructor attaches would make that ambiguous.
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
            # The storage refers back to the buffer. Remove that reference cycle, which would keep
            # the memory allocated after ``del buffer``.
            compat.attached(storage).remove(self)
            storage.checkpointer = checkpoint.OwnedStorageCheckpointer(storage.checkpointer)
            self.share(shared)
        except BaseException:
            # Detach this failed buffer, so that the storage can be used for another attempt.
            compat.attached(storage)[:] = entities
            raise
        self._built_with = compat.LATE_ATTRIBUTES | self.__dict__.keys() - before | {"_built_with"}

    @classmethod
    def _from_blueprint(cls, arguments: dict[str, Any]) -> TrajectoryBuffer:
        """Builds an empty buffer from the arguments that ``options.blueprint`` returned."""
        arguments = dict(arguments)
        arguments["writer"] = RoundRobinWriter(track_generations=arguments.pop("track_generations"))
        if arguments.pop("on_disk"):
            arguments["storage"] = LazyMemmapStorage(
                arguments.pop("capacity"), ndim=2, auto_cleanup=False
            )
        return cls._built(**arguments)

    @classmethod
    def _built(cls, *args: Any, **arguments: Any) -> TrajectoryBuffer:
        """Builds an instance of ``cls`` without running the constructor of any subclass."""
        buffer = object.__new__(cls)
        TrajectoryBuffer.__init__(buffer, *args, **arguments)
        return buffer

    # Settings and sizes

    @property
    def history(self) -> HistoryWindows | None:
        """The ``HistoryWindows`` that every read rebuilds, or None."""
        return self._history

    @property
    def future(self) -> FutureWindows | None:
        """The ``FutureWindows`` that every read adds, or None."""
        return self._future

    @property
    def offsets(self) -> Mapping[Key, tuple[int, ...]]:
        """A read-only mapping from each key given in ``offsets=`` to its time offsets."""
        return MappingProxyType(self._offsets)

    @property
    def goals(self) -> Mapping[Key, Goal]:
        """A read-only mapping from the name of each goal to its ``Goal``."""
        return MappingProxyType(self._goals)

    @property
    def n_step(self) -> NStep | None:
        """The buffer's ``NStep``, or None. You may assign to its ``n`` and ``gamma``."""
        return self._n_step

    @property
    def sizes(self) -> list[int]:
        """The number of unmasked steps still held of each rollout, oldest rollout first."""
        with self._store.locked():
            return self._store.sizes()

    def __len__(self) -> int:
        """Returns the number of steps that the buffer holds, padding included."""
        with self._store.locked():
            return self._store.size

    @property
    def write_count(self) -> int:
        """The number of rows written so far, as TorchRL counts them. A row has one step a lane."""
        with self._store.locked():
            self._store.catch_up()
            return self._store.counters.torchrl_write_count

    def stats(self) -> dict[str, object]:
        """Returns TorchRL's statistics, in which the sizes count only the steps still held."""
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
        """Stores a detached copy of ``[B, T]`` steps, and leaves ``data`` unchanged.

        If a batch dimension is named "time", it is taken as time wherever it stands. All other
        batch dimensions are flattened into lanes. If the buffer has ``num_envs``, 1-D data is taken
        to be a flattened ``[num_envs, T]`` batch.

        Args:
            data: the steps to store. They must have the same number of lanes, the same keys and the
                same entry shapes as the first write. Entries that ``refresh`` added may be left
                out, and read as NaN until the next ``refresh``.
            continues: whether these steps continue the episodes of the previous write. With None, a
                lane is continued only if its first observation equals the last next observation of
                that write. True skips this comparison, and False continues no lane. End flags and
                trajectory ids separate episodes in every case.
            new_rollout: if True, the steps count as a new rollout for ``sizes``, ``loader`` and
                ``max_rollouts``. If False, they are added to the newest rollout.
            update_priority: as in TorchRL, a ``td_error`` entry in ``data`` sets the priorities of
                the new steps, unless this is False.

        Returns:
            The storage coordinates (row, lane) of the steps, shaped ``[T * B, 2]``.
        """
        return write_steps(
            self,
            self._store,
            data,
            single=False,
            continues=continues,
            new_rollout=new_rollout,
            prioritize=update_priority is not False,
        )

    def add(self, data: TensorDictBase, *, continues: bool | None = None) -> Tensor:
        """Stores one step for each lane, as part of the newest rollout.

        Args:
            data: a TensorDict of shape ``[B]``, with the same keys and entry shapes as the first
                write.
            continues: whether these steps continue the episodes of the previous write, as for
                ``extend``. With None, the observations of each lane decide.

        Returns:
            The storage coordinates (row, lane) of the steps, shaped ``[B, 2]``.
        """
        return write_steps(
            self,
            self._store,
            data,
            single=True,
            continues=continues,
            new_rollout=False,
            prioritize=True,
        )

    @torch.compiler.disable
    def add_episodes(
        self, episodes: Episodes, *, next_keys: Key | Iterable[Key] | None = None
    ) -> None:
        """Packs whole episodes into the lanes, as one rollout.

        No episode is linked to the steps before or after it. The episodes are streamed, and the
        buffer stays locked until the last is stored. If an episode is refused, the error gives its
        position. The episodes before it are then stored, but it and the later ones are not. The
        call also raises if its episodes would overwrite each other.

        Args:
            episodes: an iterable of episodes of any lengths, each a 1-D TensorDict, a dict of
                arrays or a Minari episode. It may also be one TensorDict or dict with many
                episodes, which the boundary rule splits. An episode without end flags is stored as
                truncated.
            next_keys: the entries that need a counterpart under ``"next"``. By default these are
                the observations, recognized by their names. Where an episode lacks that
                counterpart, each step takes the following step's entry, and a terminated last step
                repeats its own. A last step that is not terminated is an error, unless you name the
                keys here: that step is then dropped, and the one before it is marked as truncated.
                Pass ``()`` to add no next entries and keep every step.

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
        """Returns a new buffer that holds these episodes, and is just large enough for them.

        The reward is stored as float32 and the end flags as bool. Each has the shape ``[..., 1]``
        and lies under ``"next"``.

        Args:
            episodes: the episodes, in any form that ``add_episodes`` accepts.
            next_keys: the entries that need a counterpart under ``"next"``, as for
                ``add_episodes``. By default these are the observations.
            **options: arguments of the constructor. If you pass a ``capacity`` or a ``storage``,
                the episodes are streamed into it without being measured first, and the call raises
                if they do not fit.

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
        """Returns a read-only buffer of some episodes, which shares this buffer's memory.

        The subset has this buffer's options. Using it raises an error once this buffer has been
        written to, emptied or loaded, or one of its flags has been edited.

        Args:
            which: the episodes to include, as a bool mask or integer indices over the rows of
                ``episode_table(buffer)``. No episode may be given twice.
            sampler: the subset's sampler, which must be one of this package's. The default is a new
                sampler with the settings of this buffer's.

        Example:
            >>> buffer = TrajectoryBuffer.from_episodes({"action": [1.0] * n} for n in (2, 3, 4))
            >>> len(buffer.subset([0, 2])), len(buffer.subset(episode_table(buffer)["length"] == 3))
            (6, 3)
        """
        return _Subset.of(self, which, sampler)

    def empty(self, empty_write_count: bool = True) -> None:
        """Removes every step. The number of lanes, the keys and the entry shapes stay fixed.

        Args:
            empty_write_count: if True, ``write_count`` is also reset to 0.
        """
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
        """Draws a batch with the buffer's sampler.

        The batch has an ``index`` entry of shape ``[..., 2]``, with each step's (row, lane) in the
        storage.

        Args:
            batch_size: the number of steps to draw. For slices, burn-in steps are not counted. The
                default is the size of ``out`` if that is given, and otherwise the buffer's
                ``batch_size``.
            return_info: if True, also return TorchRL's dict of information about the draw, such as
                the ``"index"``.
            include_info: if False, the entries of that dict and ``index_serial`` are left out of
                the batch. It has no effect together with ``out``.
            out: a batch to fill in place and return, usually one from an earlier call. Only the
                entries that it has are read. If it does not fit the draw, the call raises and
                leaves ``out``, the sampler and the random state unchanged.
            **waiting: TorchRL's ``wait``, ``timeout`` and ``cancel_event``. With ``wait=True``, the
                call blocks until a batch can be drawn.

        Returns:
            The batch, or the pair ``(batch, info)`` if ``return_info`` is True.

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
            size = batch_size_of(out, batch_size, steps_per_row(sampler))
        simple = not (waiting or return_info or include_info is False or store.tracks_generations)
        if size is not None and simple and is_ours(sampler) and compat.may_draw_at_once(self):
            return draw_batch(self, store, size, out)
        # ``TensorDictReplayBuffer.sample`` would only copy the info into the batch. Our batches
        # have it already, so call ``ReplayBuffer.sample`` directly.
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
        """Returns a batch and its info. TorchRL's ``sample`` calls this to make the draw."""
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
        """Returns an iterable of minibatches, for on-policy training. Each pass is a new epoch.

        The iterable has a ``len``, which is the number of minibatches in an epoch. An epoch has
        ``K = sum(sizes[-num_rollouts:])`` steps, or fewer if not that many are valid and scored by
        ``refresh``. Steps that a write displaces during an epoch are left out of it.

        Args:
            batch_size: the number of steps in a minibatch. With None, the whole epoch is one batch,
                unless ``num_minibatches`` or ``out`` is given.
            num_rollouts: an epoch has as many steps as this many of the newest rollouts.
            reuse: which K steps an epoch serves. "none" serves the newest rollouts themselves.
                "topk" serves the steps of greatest absolute advantage in the whole buffer. "random"
                serves distinct steps from the whole buffer, drawn anew for each epoch.
            drop_last: if True, an epoch's last minibatch is left out when it is smaller than
                ``batch_size``.
            unscored: what to do with steps that were written after the last ``refresh``, and so
                have no advantages yet. "raise" raises an error, and "skip" leaves them out.
            slice_len: if given, each segment is cut into slices of this many steps, of which the
                last is padded. They are served in the layout of ``TrajectorySliceSampler``, and
                "topk" and "random" choose whole slices.
            burn_in: the number of earlier steps of the same segment to put before each slice, to
                warm up a recurrent state. It needs ``slice_len``.
            cross_episodes: if True, a slice may run on past the end of an episode. It needs
                ``slice_len``.
            num_minibatches: in place of ``batch_size``, split the whole epoch into exactly this
                many minibatches, whose sizes differ by at most one step or slice.
            out: a batch to fill in place and yield each time, as for ``sample``.
            whole_episodes: if True, each row of a minibatch is one whole episode, laid out as a
                padded slice. Episodes of similar length are batched together. ``batch_size`` is
                then the upper limit on rows times padded length, and ``num_minibatches`` divides
                the episodes.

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
        """Returns a map-style dataset of every usable step, for PyTorch's ``DataLoader``.

        The steps come in the order of ``episodes(buffer)``. An item is a step as ``sample`` would
        give it: it has its windows, n-step return and goals, and has passed through the transforms.
        The dataset reads a whole batch at once, so pass ``collate_fn=dataset.collate``, which
        leaves that batch as it is. Using the dataset raises an error once the buffer has been
        written to.

        Example:
            >>> buffer = TrajectoryBuffer.from_episodes([{"x": [1, 2, 3]}], offsets={"x": [-1, 1]})
            >>> dataset = buffer.dataset()
            >>> (batch,) = torch.utils.data.DataLoader(dataset, 3, collate_fn=dataset.collate)
            >>> batch["x_window"].tolist()
            [[1, 2], [1, 3], [2, 3]]
        """
        return StepDataset(self)

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Returns whether ``sample`` could draw a batch at this moment.

        Args:
            batch_size: the size of that batch. The default is the buffer's ``batch_size``.
        """
        with self._store.locked():
            return super().can_sample(batch_size) and len(self) > 0

    def wait_until_sampleable(
        self,
        min_items: int | None = None,
        timeout: float | None = None,
        cancel_event: threading.Event | None = None,
    ) -> bool:
        """Blocks until ``sample`` could draw a batch, as TorchRL's method does.

        It polls, where TorchRL waits on a condition variable, because a process could die while it
        holds a shared condition. It raises if the buffer is shut down.

        Args:
            min_items: the batch size to wait for. The default is the buffer's ``batch_size``.
            timeout: the longest time to wait, in seconds. None sets no limit.
            cancel_event: an event that another thread can set to end the wait.

        Returns:
            True if a batch can be drawn, and False after a timeout or a cancellation.
        """
        size = integer("min_items", self.batch_size if min_items is None else min_items)
        deadline = time.monotonic() + (
            math.inf if timeout is None else nonnegative("timeout", timeout)
        )
        pause = _LONGEST_SLEEP / 64
        while self.is_alive:
            if cancel_event is not None and cancel_event.is_set():
                return False
            if self.can_sample(size):
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause := min(2 * pause, _LONGEST_SLEEP))
        raise RuntimeError("The buffer was shut down, so there is nothing to wait for.")

    def _notify_replay_state_change(self) -> None:
        """Does nothing. TorchRL wakes waiting threads here, but ours poll instead."""

    def next(self) -> TensorDictBase | None:
        """Returns the next batch of an iteration over the buffer, or None at its end."""
        # TorchRL stores the iterator on the buffer. Give it a weak proxy, to avoid a reference
        # cycle.
        compat.keep_iterator(self, lambda: ReplayBuffer.__iter__(weakref.proxy(self)))
        return super().next()

    # Storing a learner's priorities and other results

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Sets the priorities of a sampled batch's steps from its ``td_error`` entry.

        With this package's prioritized samplers, it skips masked steps, steps that have been
        overwritten since the draw, and errors that are not finite. A step that occurs twice in the
        batch gets the greater of its priorities.

        Args:
            data: a batch from this buffer, with the errors under the buffer's ``priority_key``,
                which is ``"td_error"`` by default. Keep the batch's ``index_serial`` entry, which
                identifies its steps.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.update_tensordict_priority)(data)
        if not is_prioritized(sampler := compat.sampler_of(self)):
            return super().update_tensordict_priority(data)
        with self._store.locked():
            update_from_batch(sampler, self._store, data, self.priority_key)

    @torch.compiler.disable
    def update_priority(self, index: Tensor | tuple[Tensor, ...], priority: Tensor) -> None:
        """Sets the priorities of the steps at some storage coordinates.

        It updates whichever steps lie there at the time of the call, even if they were written
        after your draw. ``update_tensordict_priority`` guards against that.

        Args:
            index: (row, lane) pairs of shape ``[..., 2]``, such as a batch's ``index`` or the
                result of ``extend``; or a tuple of the rows and the lanes.
            priority: a value for each of those steps, or one number for all. This package's
                samplers treat it as they treat a ``td_error``.
        """
        with self._store.locked():
            if is_prioritized(self.sampler):
                update_at(self.sampler, self._store, index, priority)
            else:
                super().update_priority(index, priority)

    @torch.compiler.disable
    def write_back(self, batch: TensorDictBase, *keys: Key) -> None:
        """Stores entries of a sampled batch, such as a recurrent state, at the steps it came from.

        It skips masked steps, which include burn-in, and steps that have been overwritten since the
        draw. If a step occurs twice in the batch, its last occurrence is stored. A key that the
        buffer lacks becomes a new column. That column reads as NaN at all other steps, or as 0 if
        its dtype has no NaN, and later writes may leave it out.

        Args:
            batch: a batch from this buffer, in which you have set the entries to store. Keep its
                ``index_serial`` entry, which identifies its steps.
            *keys: the keys of the entries to store; at least one. Flags, entries that describe the
                draw, n-step results and entries made by goals are refused.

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
                "Call write_back(batch, *keys) with a sampled TensorDict and at least one of its "
                f"keys. It got a {type(batch).__name__} and {len(keys)} keys."
            )
        with self._store.locked():
            paths, relabelled = list(map(as_path, keys)), self._relabelled()
            sums = self._store.settings.sums
            write_back(self._store, batch, paths, self._n_step is not None, relabelled, sums)

    def _relabelled(self) -> list[Path]:
        """Returns the keys of the entries that goal relabelling adds to a batch or replaces."""
        paths = [path for target in self._store.settings.targets for path in target.paths]
        if (relabeller := self._store.settings.relabeller) is not None:
            paths += relabeller.replaces(self._store.ring().table)
        return paths

    # Direct access, in physical order

    @torch.compiler.disable
    def __getitem__(self, index: object) -> TensorDictBase:
        """Returns the steps at an index, or a whole column, in physical order.

        The transitions are one-step, and their windows are rebuilt. Transforms that work along
        time, such as the estimators, do not run; use ``trajectories`` for time order. If the index
        takes a run of rows, ``("collector", "cut")`` marks each step whose link was cut, and the
        newest step where the oldest follows it.

        Args:
            index: an index into ``[B, T]``, or the key of a column.
        """
        by_key = editing.is_key(index)
        with self._store.locked():
            ring = self._store.ring(one_step=True)
            steps = editing.steps_at(self._store, ring, slice(None) if by_key else index)
            paths = under(ring.table.paths, [as_path(index)]) if by_key else []
            if by_key:
                self._store.last_read_by_key = as_path(index), self._store.counters.change_count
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
        """Overwrites the steps at an index, or a whole column, in physical order.

        Args:
            index: an index into ``[B, T]``, or the key of a column.
            value: for an index, a TensorDict, which passes through the inverse of the buffer's
                transforms, as in TorchRL. For a key, a ``[B, T, ...]`` tensor.
        """
        if not editing.is_key(index):
            if not isinstance(value, TensorDictBase):
                raise TypeError(
                    f"Steps are set from a TensorDict, got {type(value).__name__}. To overwrite "
                    "one column with a tensor, write buffer[key] = values."
                )
            if len(self.transform):
                value = self.transform.inv(value.clone())
        with self._store.locked():
            editing.set_item(self._store, index, value)

    def set_(self, key: Key, value: Tensor) -> TrajectoryBuffer:
        """Overwrites a stored column, and returns the buffer.

        Args:
            key: the key of a column that the buffer already has.
            value: the new values in physical order, shaped ``[T, B, ...]`` or broadcastable to
                that. As in TorchRL, time comes first here, although ``buffer[key]`` gives
                ``[B, T, ...]``.
        """
        return self.set_at_(key, value, slice(None))

    def set_at_(self, key: Key, value: Tensor, index: object) -> TrajectoryBuffer:
        """Overwrites a stored column at some steps, and returns the buffer.

        Args:
            key: the key of a column that the buffer already has.
            value: the new values, which must broadcast to the indexed part of the column.
            index: an index into ``[T, B]``: physical rows first, and then lanes.
        """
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
        """Overwrites several stored columns, as ``set_`` does for one, and returns the buffer.

        Args:
            input_dict_or_td: a dict or TensorDict of the new values, each shaped ``[T, B, ...]`` in
                physical order.
            clone: accepted because TorchRL has it. It has no effect, since the values are always
                copied.
            keys_to_update: if given, only these entries or groups of the input are stored.
            **options: none is supported, and any raises a ``TypeError``.
        """
        if options:
            raise TypeError(f"update_ has no argument {next(iter(options))!r}. Leave it out.")
        leaves = tensors_of(input_dict_or_td, {})
        if keys_to_update is not None:
            leaves = {path: leaves[path] for path in under(leaves, map(as_path, keys_to_update))}
        with self._store.locked():
            editing.set_at(self._store, leaves, slice(None))
        return self

    def update_if_present(
        self, *, patch: Mapping[Key, object], **options: object
    ) -> TensorDictBase:
        """Overwrites entries of those sampled steps that the buffer still holds, as in TorchRL.

        It needs a writer with ``track_generations=True``. Steps that ``max_rollouts`` has dropped
        count as not present.

        Args:
            patch: a mapping from the keys of stored columns to their new values, with one value for
                each indexed step.
            **options: TorchRL's other arguments. ``index`` and ``generation`` are required, and are
                a batch's ``index`` and ``index_generation`` entries. ``version_key``, ``version``
                and ``require_newer`` are optional.

        Returns:
            TorchRL's ``ConditionalUpdateResult``, which says which steps were updated.
        """
        with self._store.locked():
            return editing.update_if_present(self, self._store, patch, **options)

    def query(self, predicate: object = None, **options: object) -> list[object]:
        """Returns the trajectories that satisfy a predicate, as TorchRL's ``query`` does.

        It searches a copy of the unmasked steps, in which each segment is one trajectory.

        Args:
            predicate: a TorchRL ``TrajectoryPredicate``, or any function from a trajectory to a
                bool. None selects all trajectories.
            **options: TorchRL's ``trajectory_key``, to tell trajectories apart by an entry of your
                own and not by segments.
        """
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
        """Converts a copy of the steps to another library's dataset, as TorchRL's ``export`` does.

        The exporter receives the steps lane by lane, each lane in time order.

        Args:
            exporter: an object with a ``to_external(dataset)`` method, whose result is returned.
            **options: TorchRL's ``trajectory_key`` and ``step_key``, which together order the steps
                by trajectory id and step number instead.
        """
        stock = _as_stock(trajectories(self).reshape(-1)) if len(self) else ReplayBuffer()
        return stock.export(exporter, **options)

    # Checkpoints and copies

    def state_dict(self) -> State:
        """Returns a copy of the buffer's steps and other state, as tensors and JSON values."""
        with self._store.locked():
            return cloned(checkpoint.capture(self, self._store))

    def load_state_dict(self, state_dict: State) -> None:
        """Replaces the buffer's steps and other state with those of a state dict.

        Args:
            state_dict: what ``state_dict`` returned, for a ``TrajectoryBuffer`` or for a TorchRL
                buffer whose storage has ``ndim=2``.
        """
        with self._store.locked():
            checkpoint.load(self, self._store, state_dict)

    def dumps(self, path: str | pathlib.Path) -> None:
        """Saves the buffer's steps and other state into a folder.

        The save is atomic: if it is interrupted, the folder holds either the old checkpoint or the
        new one.

        Args:
            path: the folder to save into.
        """
        with self._store.locked():
            checkpoint.save(self, self._store, path)

    def loads(self, path: str | pathlib.Path) -> None:
        """Replaces the buffer's steps and other state with those of a checkpoint folder.

        It raises, and changes nothing, if the checkpoint is damaged, is of another kind or a newer
        format, or does not match this buffer.

        Args:
            path: a folder written by ``dumps``, of a ``TrajectoryBuffer`` or of a TorchRL buffer
                whose storage has ``ndim=2``.
        """
        source = checkpoint.read(path)
        with self._store.locked():
            checkpoint.load(self, self._store, source)

    @classmethod
    def open(
        cls, path: str | pathlib.Path, *, verify: bool = True, **options: object
    ) -> TrajectoryBuffer:
        """Returns a read-only buffer that memory-maps a checkpoint's files, without copying them.

        The buffer has the ``keys`` and ``store_once`` that were saved. It also has the saved
        ``history``, unless you pass another.

        Args:
            path: a folder written by ``dumps``.
            verify: if True, read the files once to check their checksums.
            **options: any of ``sampler``, ``history``, ``future``, ``offsets``, ``n_step``,
                ``goals``, ``transform``, ``batch_size`` and ``generator``, as for the constructor.
        """
        return opening.open_buffer(cls._built, path, verify, options)

    def register_save_hook(self, hook: object) -> NoReturn:
        """Raises ``TypeError``, because ``dumps`` always saves the steps as they are.

        Args:
            hook: not used.
        """
        raise TypeError(_NO_HOOKS)

    def register_load_hook(self, hook: object) -> NoReturn:
        """Raises ``TypeError``, because ``loads`` always takes the steps as they were saved.

        Args:
            hook: not used.
        """
        raise TypeError(_NO_HOOKS)

    def copy(self) -> TrajectoryBuffer:
        """Returns an equal buffer that shares no memory with this one or with another process."""
        return copy.deepcopy(self)

    def __add__(self, other: TrajectoryBuffer) -> TrajectoryBuffer:
        """Returns a new buffer with this buffer's rollouts, followed by those of ``other``.

        The new buffer has this one's settings, and no episode continues from one part into the
        other. It also has this one's capacity, unless ``from_episodes`` chose that: then it is
        large enough for the steps of both.

        Args:
            other: a ``TrajectoryBuffer`` that is not in a Ray actor.
        """
        if not isinstance(other, TrajectoryBuffer) or compat.ray_actor(other) is not None:
            return NotImplemented
        with ExitStack() as locks:
            lock_together([self._store, other._store], locks)
            is_dataset = self._store.counters.is_dataset
            total = self._empty_copy(len(self) + len(other) if is_dataset else self._store.capacity)
            concatenate(total._store, [self._store, other._store])
            if is_dataset:
                total._store.note_dataset()
            generator = compat.options(self)["generator"]
        total.__dict__.update(copy.deepcopy(self._additions()))
        total.set_rng(generator and generator.clone_state())
        restart(total.sampler, total._store)
        return total

    def _empty_copy(self, capacity: int) -> TrajectoryBuffer:
        """Returns an empty buffer with this one's settings and the given capacity."""
        duplicate = self._from_blueprint(
            blueprint(self, self._store.settings) | {"capacity": capacity}
        )
        duplicate._store.arrays.disk = self._store.arrays.disk
        return duplicate

    def _additions(self) -> dict[str, object]:
        """Returns the attributes that a subclass or the user has added to this buffer."""
        return {name: x for name, x in self.__dict__.items() if name not in self._built_with}

    def __deepcopy__(self, memo: dict[int, object]) -> TrajectoryBuffer:
        with self._store.locked():
            duplicate = memo[id(self)] = self._empty_copy(self._store.capacity)
            # Load from views of the steps, because one more copy of them may not fit in memory.
            checkpoint.load(duplicate, duplicate._store, checkpoint.capture(self, self._store))
        duplicate.__dict__.update(copy.deepcopy(self._additions(), memo))
        return duplicate

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        # When a child process is being spawned, it gets access to these steps, and not a copy.
        if get_spawning_popen() is not None:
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
        elif "format" in state:  # Pickles of the first release hold only the state dict.
            self.load_state_dict(state)
        else:
            raise TypeError(
                f"{type(self).__name__}.__getstate__ must start from super().__getstate__(), "
                "not from self.__dict__."
            )

    # Parts that can be replaced

    def set_sampler(self, sampler: Sampler) -> Sampler:
        """Replaces the buffer's sampler, and returns the previous one.

        Args:
            sampler: the new sampler, which is given the buffer's generator. A buffer with
                ``n_step`` refuses slice samplers, and a shared buffer refuses TorchRL's
                ``PrioritizedSampler``.
        """
        options = compat.options(self)
        check_sampler(sampler, self._n_step, None, options["sample_unit"])
        if self.shared and has_own_priorities(sampler):
            raise ValueError(
                "This buffer is shared, but TorchRL's PrioritizedSampler keeps its priorities in "
                "one process. Use PrioritizedStepSampler."
            )
        with self._store.locked():
            previous = super().set_sampler(sampler)
            self.set_rng(options["generator"])
            if has_own_priorities(sampler) and sampler is not previous:
                restart(sampler, self._store)
        return previous

    def set_storage(self, storage: object, collate_fn: object = None) -> NoReturn:
        """Raises ``TypeError``, because the write position and the rollouts belong to one storage.

        Args:
            storage: not used. Pass it to the constructor of a new buffer instead.
            collate_fn: not used.
        """
        raise TypeError(
            "A TrajectoryBuffer keeps its storage for life. Build a new one with storage=."
        )

    def set_writer(self, writer: object) -> NoReturn:
        """Raises ``TypeError``, because the write position and the rollouts belong to one writer.

        Args:
            writer: not used. Pass it to the constructor of a new buffer instead.
        """
        raise TypeError(
            "A TrajectoryBuffer keeps its writer for life. Build a new one with writer=."
        )

    # Other processes

    def share(self, shared: bool = True) -> TrajectoryBuffer:
        """Lets processes that start after this call use the buffer too, and returns the buffer.

        The storage must be on the CPU. Sharing cannot be undone.

        Args:
            shared: True shares the buffer. False does nothing to a buffer that is not shared, and
                raises for one that is.
        """
        # TorchRL's constructor calls this before the store exists.
        if "_store" not in self.__dict__:
            return super().share(False)
        if self.shared and not shared:
            raise ValueError(
                "share(False) cannot undo sharing: a shared buffer stays shared. For a buffer "
                "that only this process uses, call its copy()."
            )
        if shared and self._requires_shared_state:
            if fault := why_not_shareable(self):
                raise ValueError(f"This buffer cannot be shared between processes: {fault}.")
            with self._store.locked():
                self._store.share()
                compat.share_buffer(self)
        return self

    def as_dataset(self, *, num_batches: int | None = None) -> Iterable[TensorDictBase]:
        """Returns TorchRL's iterable dataset, which streams sampled batches from this buffer.

        The buffer must have a ``batch_size``. It becomes shared if it can be, so that the workers
        of a ``DataLoader`` see later writes.

        Args:
            num_batches: the number of batches in one pass, over all workers together. With None, a
                pass goes on until the sampler runs out.
        """
        if self.batch_size is not None and why_not_shareable(self) is None:
            self.share()
        return super().as_dataset(num_batches=num_batches)

    @property
    def _requires_shared_state(self) -> bool:
        # A buffer from ``open`` needs no sharing, because each process maps the files itself.
        return not self.shared and self._store.opened is None

    @classmethod
    def _ServiceClass(
        cls, service_backend: str, *args: Any, service_backend_options: Any = None, **kwargs: Any
    ) -> Any:
        """Builds the buffer in a Ray actor. TorchRL calls this when given ``service_backend=``."""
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
    """Builds the empty buffer into which a pickle is loaded.

    Pickles refer to this function, so its name, module and arguments must not change.
    """
    return cls._from_blueprint(arguments)


class _Subset(SubsetBehaviour, TrajectoryBuffer):  # type: ignore[misc]
    """The class of subsets. Pickles refer to it, so its name and module must not change."""


def _as_stock(data: TensorDictBase) -> ReplayBuffer:
    """Returns a plain TorchRL buffer that holds a copy of ``data``."""
    stock = ReplayBuffer(
        storage=LazyTensorStorage(data.numel(), ndim=data.ndim, device=data.device)
    )
    stock.extend(data)
    return stock
