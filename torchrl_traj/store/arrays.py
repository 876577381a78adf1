"""Allocates side arrays, which a store keeps beside TorchRL's storage, and finds them by name.

They lie in private memory, in temporary files without a name, or in files that processes share.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import pathlib
import tempfile
import uuid
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import torch
from tensordict import MemoryMappedTensor
from torch import Tensor

from torchrl_traj.disk import mapped, reserve
from torchrl_traj.store import shared_folder
from torchrl_traj.store.strings import StringTable

SHARED_HEADER = "ring.header"  # A shared folder has this array from the start.
_CPU = torch.device("cpu")


class Arrays:
    """A store's side arrays, by name.

    A new array is all zeros. In the CPU's memory, it takes up room only where it is written.

    Args:
        disk: a folder on the disk that is to hold the arrays, or None to keep them in memory.
            Their files there have no names, so the system deletes them however the process ends.
    """

    def __init__(self, disk: pathlib.Path | None = None) -> None:
        self.disk = disk
        self.folder: pathlib.Path | None = None  # If shared, other processes find the files here.
        self._arrays: dict[str, Tensor] = {}

    @cached_property
    def strings(self) -> StringTable:
        """The table that holds the strings of the store's text columns."""
        return StringTable(self.folder, on_disk=self.disk is not None)

    @torch.inference_mode(False)
    def get(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device = _CPU
    ) -> Tensor:
        """Returns the array of that name, and creates it if no process has done so yet."""
        found = self._arrays.get(name)
        # A failed load may have left an array of another shape under this name.
        if found is None or found.shape != tuple(shape):
            found = self._arrays[name] = self._new(name, torch.Size(shape), dtype, device)
        return found

    def _new(
        self, name: str, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or not size:
            return torch.zeros(shape, dtype=dtype, device=device)
        if self.folder is not None:
            self.check_folder()
            (self.folder / name).touch()
            with (self.folder / name).open("r+b") as file:
                # A file of the right size is left alone, since other processes may be writing it.
                if os.fstat(file.fileno()).st_size != size:
                    reserve(file, size, self.folder)
            return MemoryMappedTensor.from_filename(self.folder / name, dtype, shape)
        if self.disk is None:
            return torch.from_numpy(np.zeros(size, np.uint8)).view(dtype).view(shape)
        self.disk.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.disk) as nameless:
            reserve(nameless, size, self.disk)
            return mapped(nameless, mmap.ACCESS_WRITE).view(dtype).view(shape)

    def check_folder(self) -> None:
        """Raises if the shared files were deleted.

        Call it before opening a shared file, which would otherwise be created again, full of zeros.
        """
        if self.folder is not None and not (self.folder / SHARED_HEADER).exists():
            raise FileNotFoundError(
                f"The files that this buffer shares with other processes, in {self.folder}, were "
                "deleted. This process still has the steps: continue with buffer.copy(), or save "
                "them with dumps. To prevent this, set TMPDIR to a folder that is not cleaned "
                "automatically."
            )

    def bare(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device = _CPU
    ) -> Tensor:
        """Like ``get``, but returns a plain tensor, which is faster to index than a memmap one."""
        with torch.inference_mode(False):
            array = self.get(name, shape, dtype, device)
            return array if type(array) is Tensor else array.as_subclass(Tensor)

    def has(self, tensor: Tensor) -> bool:
        return any(tensor is array for array in self._arrays.values())

    def keep(self, owners: Collection[str], delete: bool) -> None:
        """Forgets each array whose name, up to its first dot, is not among the ``owners``.

        With ``delete``, the shared files of such names are deleted too.
        """
        self._arrays = {n: x for n, x in self._arrays.items() if n.partition(".")[0] in owners}
        if not delete or self.folder is None:
            return
        with contextlib.suppress(OSError):  # The next call deletes any file that this one cannot.
            for file in self.folder.iterdir():
                if file.name.partition(".")[0] not in owners:
                    file.unlink()

    def shared(self) -> Arrays:
        """Returns a copy of these arrays in a temporary folder that lasts as long as the copy."""
        result = Arrays(self.disk)
        result.folder = shared_folder.create(self.disk, owner=result)
        (result.folder / SHARED_HEADER).touch()
        for name, array in self._arrays.items():
            result.bare(name, array.shape, array.dtype).copy_(array)
        return result

    def __getstate__(self) -> dict[str, object]:
        return {"disk": self.disk, "folder": self.folder, "_arrays": {}}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self.folder is not None:
            shared_folder.join(self.folder, user=self)


def new_name() -> str:
    """Returns a name for an array that no process has used."""
    return uuid.uuid4().hex
