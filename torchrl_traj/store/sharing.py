"""What processes that share a store need beside its arrays: a lock, and the published state."""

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
    """The lock is the system's ``flock``, which ends with its file: on any exit, and on death."""

    def __init__(self, arrays: Arrays) -> None:
        assert arrays.folder is not None
        self._arrays, self._folder, self._local = arrays, arrays.folder, threading.local()
        self._lock_file = str(self._folder / "ring.lock")
        # Two slots of counters, then one byte that says which is in force.
        self._header = (
            arrays.bare(SHARED_HEADER, [2 * _COUNTERS.size + 1], torch.uint8).numpy().data
        )
        _watch_forks()

    def acquire(self, on_entry: Callable[[], None]) -> AbstractContextManager[object]:
        """Takes the lock, and runs ``on_entry``, unless this thread holds it already."""
        import fcntl

        held = getattr(self._local, "file", lambda: None)()
        if held is not None and not held.closed:
            return nullcontext()
        try:
            file = open(self._lock_file, "ab", buffering=0)  # noqa: SIM115
        except FileNotFoundError:  # A cleaner took the folder. The arrays outlast their files.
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
        spare = 1 - self._header[-1]
        _COUNTERS.pack_into(self._header, spare * _COUNTERS.size, *counters)
        self._header[-1] = spare

    def save(self, name: str, value: Layout | Put) -> None:
        """Leaves a value for other processes, which read it once the counters name it."""
        with (self._folder / f"{name}.new").open("wb") as file:
            torch.save(value, file)
        os.replace(file.name, self._folder / name)

    def load(self, name: str, kind: type[Value]) -> Value:
        self._arrays.check_folder()
        return kind(*torch.load(self._folder / name, weights_only=False))  # from our own folder

    def __reduce__(self) -> tuple[object, ...]:
        return Sharing, (self._arrays,)


@functools.cache
def _watch_forks() -> None:
    """A child that kept a copy of an open lock file would keep the lock."""
    os.register_at_fork(after_in_child=_close_inherited_locks)
