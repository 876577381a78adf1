"""The lock and the published counters through which several processes share one store."""

from __future__ import annotations

import functools
import os
import struct
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import BinaryIO, TypeVar

import torch

from torchrl_traj.store.arrays import SHARED_HEADER, Arrays
from torchrl_traj.store.values import Counters, Layout, Put

_COUNTERS = struct.Struct("".join("?" if type(x) is bool else "q" for x in Counters()))
Value = TypeVar("Value", Layout, Put)
_open_locks: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def _close_inherited_locks() -> None:
    for file in list(_open_locks):
        file.close()


class Sharing:
    """One process's access to the lock, the counters and the saved values of a shared store.

    The lock is the system's ``flock``. It is released when its file closes, so also when a process
    exits or is killed.
    """

    def __init__(self, arrays: Arrays) -> None:
        assert arrays.folder is not None
        self._arrays, self._folder, self._local = arrays, arrays.folder, threading.local()
        self._lock_file = str(self._folder / "ring.lock")
        # The header has two copies of the counters, and then a byte that says which is in force.
        self._header = (
            arrays.bare(SHARED_HEADER, [2 * _COUNTERS.size + 1], torch.uint8).numpy().data
        )
        _watch_forks()

    def acquire(self, on_entry: Callable[[], None]) -> AbstractContextManager[object]:
        """Takes the lock and runs ``on_entry``, unless this thread holds the lock already.

        Leaving the context that it returns releases the lock that it took.
        """
        import fcntl

        held = getattr(self._local, "file", lambda: None)()
        if held is not None and not held.closed:
            return nullcontext()
        try:
            file = open(self._lock_file, "ab", buffering=0)  # noqa: SIM115
        except FileNotFoundError:  # The folder was deleted, but the mapped arrays still work.
            self._folder.mkdir(mode=0o700, exist_ok=True)
            file = open(self._lock_file, "ab", buffering=0)  # noqa: SIM115
        try:
            _open_locks.add(file)
            fcntl.flock(file, fcntl.LOCK_EX)
            self._local.file = weakref.ref(file)
            on_entry()
            return file
        except BaseException:
            file.close()
            raise

    def counters(self) -> Counters:
        return Counters(*_COUNTERS.unpack_from(self._header, self._header[-1] * _COUNTERS.size))

    def publish(self, counters: Counters) -> None:
        """Fills the spare copy of the counters, then switches to it by writing a single byte."""
        spare = 1 - self._header[-1]
        _COUNTERS.pack_into(self._header, spare * _COUNTERS.size, *counters)
        self._header[-1] = spare

    def save(self, name: str, value: Layout | Put) -> None:
        """Saves a value for other processes, which read it once the counters refer to it."""
        with (self._folder / f"{name}.new").open("wb") as file:
            torch.save(value, file)
        os.replace(file.name, self._folder / name)

    def load(self, name: str, kind: type[Value]) -> Value:
        self._arrays.check_folder()
        # Unpickling is safe here, because only this store's processes write to the folder.
        return kind(*torch.load(self._folder / name, weights_only=False))

    def __reduce__(self) -> tuple[object, ...]:
        return Sharing, (self._arrays,)


@functools.cache
def _watch_forks() -> None:
    """Makes forked children close the lock files, or their copies would keep the locks held."""
    os.register_at_fork(after_in_child=_close_inherited_locks)
