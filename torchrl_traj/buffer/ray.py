"""The clients through which a ``TrajectoryBuffer`` in a Ray actor is used."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Iterator
from operator import methodcaller
from typing import Any, NoReturn

import ray
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import RayReplayBuffer, ReplayBuffer

from torchrl_traj.buffer.loader import Loader
from torchrl_traj.buffer.out import copy_back
from torchrl_traj.datasets.forms import Episodes, is_flat
from torchrl_traj.datasets.loading import listed
from torchrl_traj.keys import Key
from torchrl_traj.store.view import call_with_buffer

# For each buffer, the name of the client that wrote to it last. This is used inside the actor.
_last_writers: weakref.WeakKeyDictionary[ReplayBuffer, str] = weakref.WeakKeyDictionary()


def _write_as(
    buffer: ReplayBuffer, client: str, method: str, data: TensorDictBase, options: dict[str, object]
) -> Tensor:
    """Runs ``extend`` or ``add`` in the actor, and never continues another client's episodes."""
    # Every Ray collector numbers its trajectories from 0, so trajectory ids cannot show that two
    # writes come from different collectors.
    if _last_writers.get(buffer, client) != client:
        options = options | {"continues": False}
    index = getattr(buffer, method)(data, **options)
    _last_writers[buffer] = client
    return index


class _OurCalls:
    """Forwards to the actor the methods that ``TrajectoryBuffer`` adds or overrides."""

    has_gpu: bool

    def _sent(self, data: object) -> object:
        """Returns ``data`` for sending. A TensorDict moves to the CPU if the actor has no GPU."""
        return data.cpu() if isinstance(data, TensorDictBase) and not self.has_gpu else data

    @property
    def sizes(self) -> list[int]:
        return call_with_buffer(self, getattr, "sizes")

    def loader(self, *args: Any, **kwargs: Any) -> Loader:
        return Loader(self, *args, **kwargs)

    def add_episodes(self, episodes: Episodes, **options: object) -> None:
        sent = self._sent(episodes) if is_flat(episodes) else [*map(self._sent, listed(episodes))]
        call_with_buffer(self, methodcaller("add_episodes", sent, **options))

    def write_back(self, batch: TensorDictBase, *keys: Key) -> None:
        call_with_buffer(self, methodcaller("write_back", self._sent(batch), *keys))

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        call_with_buffer(self, methodcaller("update_tensordict_priority", self._sent(data)))


class _Client(_OurCalls):
    """One worker's handle on the buffer. Its writes never continue another worker's episodes."""

    def __init__(self, stock: ReplayBuffer) -> None:
        self.__dict__.update(stock.__dict__, _stock=stock, _name=uuid.uuid4().hex)

    def extend(self, data: TensorDictBase, **options: object) -> Tensor:
        return call_with_buffer(self, _write_as, self._name, "extend", self._sent(data), options)

    def add(self, data: TensorDictBase, **options: object) -> Tensor:
        return call_with_buffer(self, _write_as, self._name, "add", self._sent(data), options)

    def sample(self, *args: Any, out: TensorDictBase | None = None, **kwargs: Any) -> Any:
        """Draws a batch in the actor. With ``out``, the actor fills a copy that is copied back."""
        if out is None:
            return self._stock.sample(*args, **kwargs)
        result = self._stock.sample(*args, out=out, **kwargs)
        if isinstance(result, tuple):
            filled, info = result
            return copy_back(out, filled), info
        return copy_back(out, result)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stock, name)

    def __len__(self) -> int:
        return len(self._stock)

    def __getitem__(self, index: object) -> TensorDictBase:
        return self._stock[index]

    def __iter__(self) -> Iterator[TensorDictBase]:
        return iter(self._stock)


class RayTrajectoryBuffer(_OurCalls, RayReplayBuffer):
    """The object that ``TrajectoryBuffer(..., service_backend="ray")`` returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("transport") == "distributed":
            raise ValueError(
                'A TrajectoryBuffer needs transport="ray", because its batches vary in keys. '
                'Leave out transport="distributed".'
            )
        if not ray.is_initialized():
            raise RuntimeError(
                'service_backend="ray" needs a running Ray, and starts none. Call ray.init() '
                "first, with any options that you gave as ray_init_config."
            )
        super().__init__(*args, **kwargs)
        self._client: _Client = _Client(self._client)
        len(self)  # Call the actor once, so that an error in its constructor is raised here.

    def client(self) -> _Client:
        """Returns a new handle on the buffer, for one worker."""
        return _Client(super().client())

    def subset(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A subset shares its parent's memory, which a Ray client lacks. Choose among "
            "episodes(buffer), and pass those to from_episodes."
        )

    def dataset(self) -> NoReturn:
        raise TypeError(
            "A dataset reads its buffer's memory, which a Ray client lacks. Save the buffer with "
            "dumps, and use TrajectoryBuffer.open."
        )
