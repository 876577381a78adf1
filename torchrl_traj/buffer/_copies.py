"""Checkpoints, pickles and copies of a ``TrajectoryBuffer``."""

from __future__ import annotations

import copy
import pathlib
from contextlib import ExitStack
from multiprocessing.context import get_spawning_popen
from typing import Any

from torchrl_traj import _state, compat
from torchrl_traj.buffer._checkpoint import capture, load, restore, save
from torchrl_traj.buffer._construction import blueprint, from_blueprint
from torchrl_traj.buffer._core import Core
from torchrl_traj.store import concatenate

_SAVED = "_torchrl_traj_state"


class Copying(Core):
    _built_with: frozenset[str]  # Any other attribute is a subclass's, or a user's.

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of everything, as tensors and JSON values."""
        with self._at_rest():
            return _state.cloned(capture(self))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores a ``state_dict``: ours, or a stock two-dimensional buffer's."""
        with self._at_rest():
            restore(self, state_dict)

    def dumps(self, path: str | pathlib.Path) -> None:
        """Saves everything into a folder, atomically: it holds the old checkpoint or the new."""
        with self._at_rest():
            save(self, path)

    def loads(self, path: str | pathlib.Path) -> None:
        """Loads what ``dumps`` saved: ours, or a stock two-dimensional buffer's.

        A damaged, foreign, newer or mismatched checkpoint raises, and changes nothing.
        """
        with self._at_rest():
            load(self, path)

    def copy(self) -> Copying:
        """An equal buffer that shares no memory with this one, and no other process."""
        return copy.deepcopy(self)

    def __add__(self, other: Copying) -> Copying:
        """A new buffer with this one's settings: its rollouts, then ``other``'s, never linked."""
        if not isinstance(other, Core) or compat.ray_actor(other) is not None:
            return NotImplemented
        with ExitStack() as locks:
            for buffer in sorted({self, other}, key=id):
                locks.enter_context(buffer._store.locked())
            total = self._empty_twin()
            concatenate(total._store, [self._store, other._store])
            generator = compat.options(self)["generator"]
        total.__dict__.update(copy.deepcopy(self._additions()))
        total.set_rng(generator and generator.clone_state())
        total._restart_sampler()
        return total

    def _empty_twin(self) -> Copying:
        return from_blueprint(type(self), blueprint(self, self._store.settings))

    def _additions(self) -> dict[str, object]:
        return {name: x for name, x in self.__dict__.items() if name not in self._built_with}

    def __deepcopy__(self, memo: dict[int, object]) -> Copying:
        hooks = ("__getstate__", "__setstate__", "state_dict", "load_state_dict")
        with self._at_rest():
            twin = memo[id(self)] = self._empty_twin()
            if all(getattr(type(self), hook) is getattr(Copying, hook) for hook in hooks):
                restore(twin, capture(self))  # From views: the steps may not fit in memory.
                twin.__dict__.update(copy.deepcopy(self._additions(), memo))
            else:
                twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        if get_spawning_popen() is not None:  # A child process gets this very buffer.
            self.share()
            return object.__new__, (type(self),), self.__getstate__()
        with self._at_rest():
            arguments = type(self), blueprint(self, self._store.settings)
            return from_blueprint, arguments, self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            return super().__getstate__()
        return self._additions() | {_SAVED: self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_store" not in self.__dict__:
            super().__setstate__(state)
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
