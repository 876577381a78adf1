"""``TrajectoryBuffer``: its constructor and its draws."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer, TensorStorage
from torchrl.data.replay_buffers import Sampler

from torchrl_traj import compat
from torchrl_traj._checks import MOST_BATCH, missing_extra, whole
from torchrl_traj.buffer._construction import (
    check_arguments,
    check_parts,
    check_sampler,
    make_storage,
    once_keys,
    settle_keys,
    why_not_shareable,
)
from torchrl_traj.buffer._copies import Copying
from torchrl_traj.buffer._editing import Editing
from torchrl_traj.buffer._epochs import Loader
from torchrl_traj.buffer._inherited import Inherited
from torchrl_traj.buffer._prefetch import Prefetcher
from torchrl_traj.buffer._stock_samplers import draw_stock
from torchrl_traj.buffer._writing import Writing
from torchrl_traj.samplers import RingSampler, StepSampler, draw_from, drawn_with, is_ours
from torchrl_traj.schema import INDEX, Key, Keys
from torchrl_traj.store import OwnStore, Settings, store_of, take_over
from torchrl_traj.windows import (
    FutureWindows,
    HistoryWindows,
    NStep,
    futures_of,
    horizon,
    keys_of,
    lookahead,
    streams_of,
)


class TrajectoryBuffer(Writing, Editing, Copying, Inherited):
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
        future: windows over each step and those after it, added on every read.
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
        **replay_buffer_kwargs: Any,
    ) -> None:
        self._build(
            capacity=capacity, storage=storage, sampler=sampler, batch_size=batch_size,
            device=device, num_envs=num_envs, max_rollouts=max_rollouts, history=history,
            n_step=n_step, store_once=store_once, keys=keys, future=future, **replay_buffer_kwargs,
        )  # fmt: skip

    def _build(self, **given: Any) -> None:
        """The constructor, which copies call past a subclass's own."""
        before = set(self.__dict__)
        history, n_step, sampler = given.pop("history"), given.pop("n_step"), given.pop("sampler")
        future = given.pop("future", None)  # The first release's pickles have none.
        for name, value, kind, arguments in (
            ("history", history, HistoryWindows, '{"observation": 4}'),
            ("n_step", n_step, NStep, "3, gamma=0.99"),
            ("future", future, FutureWindows, '{"action": 16}'),
        ):
            if value is not None and not isinstance(value, kind):
                raise TypeError(
                    f"{name} must be a {kind.__name__}, got {type(value).__name__}. Write "
                    f"{name}={kind.__name__}({arguments}), for instance."
                )
        batch_size, max_rollouts, num_envs = [
            None if (value := given.pop(name)) is None else whole(name, value, most=most)
            for name, most in (
                ("batch_size", MOST_BATCH),
                ("max_rollouts", None),
                ("num_envs", None),
            )
        ]
        check_arguments(given)
        sampler = StepSampler() if sampler is None else sampler() if callable(sampler) else sampler
        check_sampler(sampler, n_step, batch_size, given.get("sample_unit"))
        parts = keys_of(history), *[getattr(part, "keys", None) for part in (n_step, future)]
        keys = settle_keys(given.pop("keys"), parts, sampler)
        once = once_keys(given.pop("store_once"))
        streams, looks_ahead = streams_of(history, keys), n_step is not None
        settings = Settings(
            keys, streams, once, max_rollouts, num_envs, looks_ahead, futures_of(future)
        )
        place = [given.pop(name, None) for name in ("capacity", "storage", "device")]
        storage = make_storage(*place)
        shared, entities = given.pop("shared", False), list(compat.attached(storage))
        self._history, self._future, self._n_step, self._pid = history, future, n_step, os.getpid()
        try:
            # The store reads TorchRL's cursors before this buffer's writer can confuse them.
            stock = store_of(storage, attach=False)
            held = stock.ring(keys)
            super().__init__(
                storage=storage, sampler=sampler, batch_size=batch_size, delayed_init=False, **given
            )
            check_parts(self)
            if shared and (fault := why_not_shareable(self)):
                raise ValueError(f"This buffer cannot be shared between processes: {fault}.")
            self._prefetcher = Prefetcher()
            self._tracks_generations = self.writer.tracks_generations
            if given.get("prefetch"):
                compat.prefetch_in_order(self)
            self._store = OwnStore(storage, self.writer, settings, partial(horizon, n_step))
            take_over(self._store, stock, held)
            self.share(shared)
        except BaseException:
            compat.attached(storage)[:] = entities  # The storage can then serve another attempt.
            raise
        ours = self.__dict__.keys() - before | {"_built_with", "_last_source"}
        self._built_with = compat.LATE_ATTRIBUTES | ours

    @property
    def history(self) -> HistoryWindows | None:
        """The windows that reads rebuild."""
        return self._history

    @property
    def future(self) -> FutureWindows | None:
        """The windows that look ahead."""
        return self._future

    @property
    def n_step(self) -> NStep | None:
        """The ``NStep`` of sampled steps, whose ``n`` and ``gamma`` may be set."""
        return self._n_step

    @property
    def sizes(self) -> list[int]:
        """The unmasked steps still held of each rollout, oldest first."""
        with self._store.locked():
            return self._store.sizes()

    def empty(self, empty_write_count: bool = True) -> None:
        """Forgets every step. Lanes, keys and shapes stay as they were."""
        with self._at_rest():
            self._store.clear(not empty_write_count, partial(compat.reset_sampler, self.sampler))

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
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.sample)(
                batch_size, return_info, include_info, **waiting
            )
        store, sampler = self._store, compat.parts(self)[0]
        size = compat.direct_batch_size(self, batch_size)
        simple = not (waiting or return_info or include_info is False or self._tracks_generations)
        if size is not None and simple and is_ours(sampler):
            with store.locked():
                ring, draw = draw_from(sampler, store, size)
                batch = self._gather(ring, draw)
                compat.count_sample(self, draw.steps.numel())
            return self._deliver(batch)
        request = lookahead(self._n_step), batch_size or self.batch_size, drawn_with(sampler, store)
        with self._prefetcher.serving(self, store, request):
            # The batch has its info already, which is all that the direct base class would add.
            batch, info = ReplayBuffer.sample(self, batch_size, True, **waiting)
        batch = batch.exclude(*info) if include_info is False else batch
        return (batch, info) if return_info else batch

    def _sample(self, batch_size: int) -> tuple[TensorDictBase, dict[Any, Any]]:
        store, sampler = self._store, self.sampler
        with store.locked(), self._prefetcher.drawing(self):
            if isinstance(sampler, RingSampler):
                batch = self._gather(*draw_from(sampler, store, batch_size))
                info: dict[Any, Any] = {"index": batch.get(INDEX).unbind(-1)}
            else:
                batch, info = draw_stock(self, batch_size)
            if self._tracks_generations:
                generation = self.writer.generations_of(info["index"])
                batch["index_generation"] = info["index_generation"] = generation
        with self._prefetcher.on_callers_stream():
            return self._deliver(batch), info

    def loader(
        self,
        batch_size: int | None = None,
        *,
        num_rollouts: int = 1,
        reuse: str = "topk",
        drop_last: bool = True,
        unscored: str = "raise",
        slice_len: int | None = None,
        burn_in: int = 0,
        cross_episodes: bool = False,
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
            slice_len: cut segments into pieces of so many steps, the last one padded, and serve
                them as ``TrajectorySliceSampler`` would. "topk" and "random" then choose pieces.
            burn_in: steps before each piece, from its segment.
            cross_episodes: let pieces run on over episode ends.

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
            slice_len=slice_len,
            burn_in=burn_in,
            cross_episodes=cross_episodes,
        )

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
