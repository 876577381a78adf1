"""Reserves disk space for files, and maps files into memory as tensors."""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import sys
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

# Without MAP_NORESERVE, Linux refuses a private mapping that is larger than its memory.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_FAILED = ctypes.c_void_p(-1).value


def reserve(file: IO[bytes], size: int, folder: Path) -> None:
    """Allocates ``size`` bytes of disk for a file. ``folder`` is named in the error if that fails.

    Without this, a write to a mapped file on a full disk would kill the process.

    Where the file system cannot reserve space, the C library reads and writes each block. So the
    file must be open for both reading and writing, and not for appending.
    """
    try:
        if size and hasattr(os, "posix_fallocate"):  # Not every system has it.
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.EINVAL):  # The file system cannot reserve.
            file.truncate(size)
            return
        raise OSError(
            error.errno,
            f"{error.strerror}: {folder} has no room for {size} more bytes of the buffer. Free "
            "some space, lower capacity, or set TMPDIR or scratch_dir to a larger disk.",
        ) from error


def mapped(file: IO[bytes], access: int) -> Tensor:
    """Returns an open file's bytes as a tensor, which stays valid if it is closed or deleted.

    ``access`` is as for ``mmap``. With ``ACCESS_READ``, writing to the tensor kills the process, so
    copy what is to be kept. With ``ACCESS_COPY``, a write changes only this process's copy.
    """
    size = os.fstat(file.fileno()).st_size
    if not size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    if os.name != "posix":
        mode = "r+" if access == mmap.ACCESS_WRITE else "c"
        return torch.from_numpy(np.memmap(file, mode=mode))  # type: ignore[call-overload]
    return torch.from_numpy(np.asarray(_Mapping(file.fileno(), size, access)))


class _Mapping:
    """A mapped file that NumPy can view, and that keeps no file descriptor open.

    Before Python 3.13, ``mmap.mmap`` keeps one open for each file.
    """

    def __init__(self, descriptor: int, size: int, access: int) -> None:
        libc = _libc()
        rights = mmap.PROT_READ | (0 if access == mmap.ACCESS_READ else mmap.PROT_WRITE)
        sharing = mmap.MAP_PRIVATE | _NO_RESERVE if access == mmap.ACCESS_COPY else mmap.MAP_SHARED
        self._unmap, self._size = libc.munmap, size
        self._address = libc.mmap(None, size, rights, sharing, descriptor, 0)
        if self._address == _FAILED:
            code = ctypes.get_errno()
            raise OSError(code, f"{os.strerror(code)}: a file of {size} bytes could not be mapped.")
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._address, False),  # PyTorch has no read-only tensors.
        }

    def __del__(self) -> None:
        if hasattr(self, "__array_interface__"):
            self._unmap(self._address, self._size)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [address, size, number, number, number, ctypes.c_long]
    libc.mmap.restype = address
    libc.munmap.argtypes = [address, size]
    return libc
