"""``TrajectoryBuffer``: TorchRL's buffer interface over a ``Tape``."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import PrioritizedSampler, ReplayBuffer, TensorDictReplayBuffer

from torchrl_traj import _state
from torchrl_traj._checks import missing_extra, whole
from torchrl_traj.buffer import _batches, _checkpoint, _construction, _editing, _transfer
from torchrl_traj.buffer._admission import admit, tensors_of_write, time_of_write
from torchrl_traj.buffer._loader import Loader, sizes
from torchrl_traj.buffer._prefetch import Prefetch
from torchrl_traj.buffer._tape import Tape
from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._columns import Groups, Leaves, assemble, home_device, index_on, moved
from torchrl_traj.ring._intake import tensors_of
from torchrl_traj.ring._keys import Key, Keys, as_path, handing
from torchrl_traj.ring._ring import Ring
from torchrl_traj.ring._sources import stock_ring
from torchrl_traj.ring._torchrl import Lock
from torchrl_traj.samplers._base import Draw, RingSampler
from torchrl_traj.samplers._steps import StepSampler
from torchrl_traj.transforms._base import parts_of
from torchrl_traj.transforms._estimators import AlongTime
from torchrl_traj.windows import HistoryWindows, NStep
from torchrl_traj.windows._reader import Lookahead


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
        num_envs: the number of lanes, if it is to be checked from the first write on.
        max_rollouts: hold only the newest so many rollouts.
        history: windows to drop on write and rebuild on every read.
        n_step: turns sampled steps into n-step transitions.
        store_once: keys whose next entry is kept only where it is not the following step's.
        keys: entry names, handed to the sampler, windows and transforms.
        **replay_buffer_kwargs: for ``TensorDictReplayBuffer``.

    Example:
        >>> buffer = TrajectoryBuffer(1000, max_rollouts=2, batch_size=4)
        >>> for data in rollout(lanes=2, steps=12).split([3, 4, 5], 1):
        ...     _ = buffer.extend(data)
        >>> buffer.sizes, len(buffer), buffer.sample().shape
        ([8, 10], 18, torch.Size([4]))
    """

    def __init__(
        self,
        capacity: int | None = None,
        *,
        storage: Any = None,
        sampler: Any = None,
        batch_size: int | None = None,
        device: torch.device | str | None = None,
        num_envs: int | None = None,
        max_rollouts: int | None = None,
        history: HistoryWindows | None = None,
        n_step: NStep | None = None,
        store_once: Iterable[Key] = (),
        keys: Keys | None = None,
        **replay_buffer_kwargs: Any,
    ) -> None:
        for name, value, kind in (("history", history, HistoryWindows), ("n_step", n_step, NStep)):
            if value is not None and not isinstance(value, kind):
                raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}.")
        batch_size, num_envs, max_rollouts = [
            None if value is None else whole(name, value)
            for name, value in dict(
                batch_size=batch_size, num_envs=num_envs, max_rollouts=max_rollouts
            ).items()
        ]
        keys = _construction.settle_keys(keys, history, n_step, sampler)
        streams = () if history is None else history._under(keys)._streams
        once = _construction.once_keys(store_once)
        storage = _construction.make_storage(capacity, storage, device)
        existing = stock_ring(storage, keys)
        shared = replay_buffer_kwargs.pop("shared", False)
        if shared and replay_buffer_kwargs.get("prefetch"):
            raise ValueError("A shared buffer cannot prefetch. Leave out prefetch= or shared=.")
        if replay_buffer_kwargs.pop("delayed_init", None):
            raise ValueError("A TrajectoryBuffer is built at once. Leave out delayed_init=.")

        self._history, self._n_step, self._pid = history, n_step, os.getpid()
        try:
            super().__init__(
                storage=storage,
                sampler=StepSampler() if sampler is None else sampler,
                batch_size=batch_size,
                delayed_init=False,
                **replay_buffer_kwargs,
            )
            _construction.check_parts(self)
            _construction.check_sampler(self.sampler, n_step, batch_size)
            self._ahead = Prefetch(self)
            self._tape = Tape(
                storage,
                self.writer,
                keys,
                streams,
                once,
                max_rollouts,
                num_envs,
                n_step is not None,
            )
            if existing.columns.leaves:
                _transfer.adopt(self._tape, existing)
            self.share(shared)
        except BaseException:
            attached = _torchrl.attached(storage)  # The storage can then serve another attempt.
            attached[:] = [entity for entity in attached if entity is not self]
            raise

    @property
    def history(self) -> HistoryWindows | None:
        """The windows that reads rebuild."""
        return self._history

    @property
    def n_step(self) -> NStep | None:
        """The ``NStep`` of sampled steps, whose ``n`` and ``gamma`` may be set."""
        return self._n_step

    @property
    def sizes(self) -> list[int]:
        """The unmasked steps still held of each rollout, oldest first."""
        with Lock(self):
            return sizes(self._tape)

    def __len__(self) -> int:
        with Lock(self):
            return (self._tape.written - self._tape.first) * self._tape.lanes

    # Writing

    def extend(
        self,
        data: TensorDictBase,
        *,
        continues: bool = True,
        new_rollout: bool = True,
        update_priority: bool | None = None,
    ) -> Tensor:
        """Stores a detached copy of ``[B, T]`` steps, and leaves ``data`` as it was.

        A dim named "time" is time wherever it stands; all other batch dims flatten into lanes.

        Args:
            data: the same lanes, keys and shapes as the first write's. Columns that ``refresh``
                made may be left out, and read NaN until they are scored.
            continues: False cuts the link from the steps before.
            new_rollout: False adds the steps to the newest rollout.
            update_priority: False ignores a ``td_error`` entry, as in TorchRL.

        Returns:
            The ``[T * B, 2]`` storage coordinates (row, lane) of the steps.
        """
        tensors = tensors_of_write(data, time_of_write(data, self._tape.num_envs))
        return self._write(*tensors, continues, new_rollout, update_priority is not False)

    def add(self, data: TensorDictBase, *, continues: bool = True) -> Tensor:
        """Stores one ``[B]`` step of each lane, as part of the newest rollout. See ``extend``."""
        if isinstance(data, TensorDictBase) and "time" in data.names and data.numel() > 1:
            raise ValueError(f'add takes one step, but {list(data.shape)} has "time". Use extend.')
        return self._write(*tensors_of_write(data, None), continues, False, True)

    def _write(
        self, leaves: Leaves, groups: Groups, continues: bool, new_rollout: bool, prioritize: bool
    ) -> Tensor:
        tape = self._tape
        if len(self.transform):
            # Copies, since a transform may work in place.
            lanes_first = {path: x.transpose(0, 1).clone() for path, x in leaves.items()}
            shape = next(iter(lanes_first.values())).shape[:2]
            with handing(tape.keys, laid_out=True):
                data = self.transform.inv(assemble(lanes_first, groups, shape, None, timed=True))
            if data is None:
                return torch.zeros(0, 2, dtype=torch.long)
            leaves, groups = tensors_of_write(data, time_of_write(data, tape.num_envs))
        if os.getpid() != self._pid:
            _construction.check_foreign_write(self)
        device = tape.storage.device
        device = home_device(leaves, tape.keys) if device == "auto" else device
        leaves = {path: moved(x, device) for path, x in leaves.items()}
        with Lock(self):
            tape.sync()
            write = admit(tape, leaves, groups, tape.waiting(), verify=not tape.written)
            cells = tape.store(write, continues, new_rollout)
            index = torch.stack(tape.ring().coordinates(cells), -1)
            _torchrl.announce(self, index, write.lanes)
            if prioritize and isinstance(self.sampler, PrioritizedSampler):
                priority = write.leaves.get(as_path(self.priority_key))
                if priority is not None:
                    self.update_priority(index, priority.reshape(len(index), -1).amax(1))
            tape.check_seam(write.steps)
        _torchrl.wake_waiters(self)
        return index

    def empty(self, empty_write_count: bool = True) -> None:
        """Forgets every step. Lanes, keys and shapes stay as they were."""
        with self._unprefetched(), Lock(self):
            self._tape.clear()
            _torchrl.reset_writer(self.writer, empty_write_count)
            _torchrl.reset_sampler(self.sampler)
        _torchrl.wake_waiters(self)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Overwrites stored entries in physical order: a column by key, or steps by index."""
        with Lock(self):
            _editing.assign(self._tape, index, value)

    def set_(self, key: Key, value: Tensor) -> TrajectoryBuffer:
        """Overwrites a stored column with ``[T, B, ...]`` values in physical order."""
        with Lock(self):
            _editing.check_editable(self._tape, [as_path(key)])
            return super().set_(key, value)

    def set_at_(self, key: Key, value: Tensor, index: Any) -> TrajectoryBuffer:
        """Like ``set_``, at an index into ``[T, B]``."""
        with Lock(self):
            _editing.check_editable(self._tape, [as_path(key)])
            device = self._tape.device
            return super().set_at_(key, moved(value, device), index_on(index, device))

    def update_(self, input_dict_or_td: Any, clone: bool = False, **options: Any) -> Any:
        """Like ``set_``, for several columns."""
        with Lock(self):
            _editing.check_editable(self._tape, tensors_of(input_dict_or_td, {}))
            return super().update_(input_dict_or_td, clone, **options)

    def update_if_present(self, *, patch: Any, **options: Any) -> Any:
        """TorchRL's conditional update, of columns that may be edited."""
        with Lock(self):
            _editing.check_editable(self._tape, tensors_of(patch, {}))
        return super().update_if_present(patch=patch, **options)

    # Reading

    def _lookahead(self) -> Lookahead | None:
        return None if self._n_step is None else self._n_step._lookahead()

    def _current_ring(self) -> Ring:
        """How samplers, and stock buffers on this storage, learn what is held."""
        ahead = self._lookahead()
        self._tape.sync()
        return self._tape.ring(ahead.horizon if ahead else 0)

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        **waiting: Any,
    ) -> Any:
        """A batch from the sampler, with its ``[..., 2]`` (row, lane) ``index``.

        A prefetched batch is served only if the buffer has not changed since it was drawn.
        """
        # The batch has its info already, which is all that the direct base class would add.
        with self._ahead.serving(self, batch_size):
            return ReplayBuffer.sample(self, batch_size, return_info, **waiting)

    def _sample(self, batch_size: int) -> tuple[TensorDictBase, dict[Any, Any]]:
        tape, sampler = self._tape, self.sampler
        with Lock(self):
            self._ahead.remember(self)
            ahead = self._lookahead()
            if isinstance(sampler, RingSampler):
                ring, draw = sampler._draw_checked(tape.storage, batch_size)
                where = ring.coordinates(ring.cells(draw.steps))
                info: dict[Any, Any] = {"index": where}
                batch = _batches.gather(tape, ring, draw, ahead, torch.stack(where, -1))
            else:
                options = _torchrl.options(self)
                _torchrl.lend_generator(self, tape.ring().device)
                batch, info = _batches.draw_stock(
                    tape, self._current_ring(), ahead, batch_size, sampler, options
                )
                batch = _torchrl.name_sample(sampler, batch)
            if tape.writer.tracks_generations:
                generation = tape.writer.generations_of(info["index"])
                batch["index_generation"] = info["index_generation"] = generation
        return self._deliver(batch), info

    def _deliver(self, batch: TensorDictBase, along_time: bool = True) -> TensorDictBase:
        """Collates, transforms and pins a batch, outside the lock."""
        collate, transform, pin = _torchrl.delivery(self)
        batch = collate(batch)
        if transform.transforms:
            with handing(self._tape.keys):
                for part in parts_of(transform):
                    if along_time or not isinstance(part, AlongTime):
                        batch = part(batch)
        return batch.pin_memory() if pin and self._tape.device.type == "cpu" else batch

    def __iter__(self) -> Iterator[TensorDictBase]:
        with self._unprefetched():  # So that the sampler knows where its epoch stands.
            batches = super().__iter__()
        return batches

    def __getitem__(self, index: Any) -> Any:
        """One-step data at an index into ``[B, T]`` in physical order, or a column by key.

        Windows are rebuilt. Transforms along time do not run; ``trajectories`` gives time order.
        """
        if _editing.is_key(index):
            return self[:][index]
        with Lock(self):
            ring = self._current_ring().one_step()
            steps = _batches.steps_at(self._tape, ring, index)
            valid = ring.usable(steps) if ring.reach else None
            batch = _batches.gather(self._tape, ring, Draw(steps), None, None, valid)
        return self._deliver(batch, along_time=False)

    def loader(
        self,
        batch_size: int | None = None,
        *,
        num_rollouts: int = 1,
        reuse: str = "topk",
        drop_last: bool = True,
        unscored: str = "raise",
    ) -> Loader:
        """A re-iterable of ``[batch_size]`` minibatches with a ``len``; each pass is a new epoch.

        An epoch has ``K = sum(sizes[-num_rollouts:])`` steps, or as many as are valid and scored.
        Steps that a write displaces during an epoch are left out of it.

        Args:
            batch_size: None is one batch of K.
            num_rollouts: sets K.
            reuse: "topk" serves the K steps of greatest ``|advantage|`` in the whole buffer,
                "random" K distinct steps drawn anew each epoch, and "none" the newest rollouts.
            drop_last: leave out an epoch's last batch if it is short.
            unscored: "raise" on steps written after the last ``refresh``, or "skip" them.

        Example:
            >>> buffer = TrajectoryBuffer(1000)
            >>> _ = buffer.extend(rollout(lanes=2, steps=5))
            >>> [len(batch) for batch in buffer.loader(4, reuse="none")]
            [4, 4]
        """
        return Loader(
            self,
            batch_size,
            num_rollouts=num_rollouts,
            reuse=reuse,
            drop_last=drop_last,
            unscored=unscored,
        )

    def query(self, predicate: Any = None, **options: Any) -> Any:
        """TorchRL's ``query``, over a copy of the steps that are held."""
        return _editing.as_stock(self).query(predicate, **options) if len(self) else []

    def set_sampler(self, sampler: Any) -> Any:
        """Replaces the sampler, and returns the one before."""
        _construction.check_sampler(sampler, self._n_step, None)
        with self._unprefetched(), Lock(self):
            previous = super().set_sampler(sampler)
            self.set_rng(_torchrl.options(self)["generator"])
        return previous

    def set_storage(self, storage: Any, collate_fn: Any = None) -> Any:
        """Not supported: the write head and the rollouts belong to one storage."""
        raise TypeError("A TrajectoryBuffer keeps its storage. Build a new one with storage=.")

    def set_writer(self, writer: Any) -> Any:
        """Not supported: the write head and the rollouts belong to one writer."""
        raise TypeError("A TrajectoryBuffer keeps its writer. Build a new one with writer=.")

    # Copies and checkpoints

    @contextmanager
    def _unprefetched(self) -> Iterator[None]:
        """Takes back the batches that were drawn ahead, as if they had not been."""
        with _torchrl.prefetch_lock(self):
            self._ahead.rewind(self)
            yield

    def copy(self) -> TrajectoryBuffer:
        """An equal buffer that shares no memory with this one, and no other process."""
        with self._unprefetched(), Lock(self):
            twin = _construction.from_blueprint(type(self), _construction.blueprint(self))
            _checkpoint.restore(twin, _checkpoint.capture(self))
        return twin

    def __add__(self, other: TrajectoryBuffer) -> TrajectoryBuffer:
        """A new buffer with this one's settings: its rollouts, then ``other``'s, never linked."""
        if not hasattr(other, "_tape"):
            return NotImplemented
        with ExitStack() as locks:
            for buffer in sorted({self, other}, key=id):
                locks.enter_context(Lock(buffer))
            total = _construction.from_blueprint(type(self), _construction.blueprint(self))
            _transfer.concatenate(total._tape, [self._tape, other._tape])
            generator = _torchrl.options(self)["generator"]
        total.set_rng(generator and generator.clone_state())
        _checkpoint.restart_sampler(total)
        return total

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of everything, as tensors and JSON values."""
        with self._unprefetched(), Lock(self):
            return _state.cloned(_checkpoint.capture(self))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores a ``state_dict``: ours, or a stock two-dimensional buffer's."""
        with self._unprefetched(), Lock(self):
            _checkpoint.restore(self, state_dict)
        _torchrl.wake_waiters(self)

    def dumps(self, path: str | Path) -> None:
        """Saves everything into a folder, atomically: it holds the old checkpoint or the new."""
        with self._unprefetched(), Lock(self):
            _checkpoint.save(self, path)

    def loads(self, path: str | Path) -> None:
        """Loads what ``dumps`` saved: ours, or a stock two-dimensional buffer's.

        A damaged, foreign, newer or mismatched checkpoint raises, and changes nothing.
        """
        with self._unprefetched(), Lock(self):
            _checkpoint.load(self, path)
        _torchrl.wake_waiters(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> TrajectoryBuffer:
        twin = memo[id(self)] = self.copy()
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        if get_spawning_popen() is not None:  # A child process gets this very buffer.
            self.share()
            return super().__reduce_ex__(protocol)
        with self._unprefetched(), Lock(self):
            arguments = type(self), _construction.blueprint(self)
            return _construction.from_blueprint, arguments, self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format" in state:
            self.load_state_dict(state)
        else:
            super().__setstate__(state)
            self._tape.bind()

    # Other processes

    def share(self, shared: bool = True) -> TrajectoryBuffer:
        """Lets processes that start afterwards write to this buffer. It cannot be undone."""
        if "_tape" not in self.__dict__:
            return super().share(False)
        if shared and not self.shared:
            _construction.check_shareable(self)
            with Lock(self):
                self._tape.share()
                super().share(True)
                _torchrl.set_process_lock(self, multiprocessing.RLock())
        return self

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
        from torchrl_traj.buffer._ray import RayTrajectoryBuffer

        options = service_backend_options or {}
        return RayTrajectoryBuffer(*args, replay_buffer_cls=cls, **options, **kwargs)
