"""Creates the temporary folder of a shared buffer, and removes it however the processes end.

Each process that uses the folder holds a shared ``flock`` on a file in it. The system drops that
lock even if the process is killed, so a folder whose file nobody has locked is abandoned.
"""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import pathlib
import shutil
import tempfile
import weakref

_PREFIX = "torchrl_traj_"
_IN_USE = "ring.in_use"


def create(disk: pathlib.Path | None, owner: object) -> pathlib.Path:
    """Returns a new folder that lasts as long as ``owner``. Removes abandoned ones beside it."""
    parent = disk or pathlib.Path(tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob(f"{_PREFIX}*"):
        # An error means that the folder is in use, is another user's, or is not a buffer's.
        with contextlib.suppress(OSError):
            _remove_if_abandoned(other)
    folder = pathlib.Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    descriptors: list[int] = []
    # Unlike ``weakref.finalize``, this runs when a forked job ends, and only in this process.
    multiprocessing.util.Finalize(owner, _remove_later, [folder, descriptors], exitpriority=-1)
    descriptors.append(_locked(folder / f"{_IN_USE}.new", os.O_CREAT))
    # The file gets its name only once it is locked, so no process takes the folder for abandoned.
    os.replace(folder / f"{_IN_USE}.new", folder / _IN_USE)
    return folder


def join(folder: pathlib.Path, user: object) -> None:
    """Marks the folder of another process as in use, for as long as ``user`` lasts."""
    # If the folder is gone, ``Arrays.check_folder`` reports that when a file is first needed.
    with contextlib.suppress(FileNotFoundError):
        weakref.finalize(user, os.close, _locked(folder / _IN_USE))


def _locked(file: pathlib.Path, flags: int = 0, exclusive: bool = False) -> int:
    """Opens and locks a file, and returns its descriptor. An exclusive lock does not wait."""
    import fcntl

    descriptor = os.open(file, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _remove_if_abandoned(folder: pathlib.Path) -> None:
    if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
        _remove(folder, [_locked(folder / _IN_USE, exclusive=True)])


def _remove_later(folder: pathlib.Path, descriptors: list[int]) -> None:
    """Removes the folder at once or, if child processes may still use it, when this one exits."""
    if multiprocessing.active_children():
        multiprocessing.util.Finalize(None, _remove, [folder, descriptors], exitpriority=-1)
    else:
        _remove(folder, descriptors)


def _remove(folder: pathlib.Path, descriptors: list[int]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for descriptor in descriptors:
        os.close(descriptor)
