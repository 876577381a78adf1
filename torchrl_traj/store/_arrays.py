"""Named side arrays, which can move from private memory into files that processes share."""

from __future__ import annotations

import contextlib
import math
import multiprocessing.util
import os
import pathlib
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Collection, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from tensordict import MemoryMappedTensor
from torch import Tensor

from torchrl_traj.store._strings import StringTable

SHARED_HEADER = "ring.header"  # Only a store that is shared has this array.
_CPU = torch.device("cpu")


def _remove(folder: pathlib.Path, owner: int) -> None:
    """Child processes may still use a shared folder. It then stays until they have been joined."""
    if os.getpid() != owner:
        return
    remove = partial(shutil.rmtree, folder, ignore_errors=True)
    if (folder / SHARED_HEADER).exists() and multiprocessing.active_children():
        multiprocessing.util.Finalize(None, remove, exitpriority=-1)
    else:
        remove()


class Arrays:
    """Arrays start as zeros, and on the CPU take up memory only where they are written."""

    def __init__(self) -> None:
        self.folder: pathlib.Path | None = None
        self._arrays: dict[str, Tensor] = {}

    @cached_property
    def strings(self) -> StringTable:
        return StringTable(self.folder)

    @torch.inference_mode(False)
    def get(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device = _CPU
    ) -> Tensor:
        """The array of that name, which is made if no process has made it yet."""
        if name not in self._arrays:
            size = math.prod(shape) * dtype.itemsize
            if device.type != "cpu" or not size:
                array = torch.zeros(shape, dtype=dtype, device=device)
            elif self.folder is None:
                array = torch.from_numpy(np.zeros(size, np.uint8)).view(dtype).view(shape)
            else:
                with (self.folder / name).open("ab") as file:
                    file.truncate(size)
                array = MemoryMappedTensor.from_filename(
                    self.folder / name, dtype, torch.Size(shape)
                )
            self._arrays[name] = array
        return self._arrays[name]

    def bare(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device = _CPU
    ) -> Tensor:
        """``get``, as a plain tensor: indexing a memory-mapped one goes through Python."""
        with torch.inference_mode(False):
            array = self.get(name, shape, dtype, device)
            return array if type(array) is Tensor else array.as_subclass(Tensor)

    def keep(self, owners: Collection[str], delete: bool) -> None:
        """Forgets the arrays, and perhaps files, whose names up to a dot are not ``owners``."""
        self._arrays = {n: x for n, x in self._arrays.items() if n.partition(".")[0] in owners}
        for file in self.folder.iterdir() if delete and self.folder else ():
            if file.name.partition(".")[0] not in owners:
                with contextlib.suppress(FileNotFoundError, PermissionError):  # in use, on Windows
                    file.unlink()

    def in_files(self) -> Arrays:
        """These arrays in a temporary folder, which lasts as long as the result does."""
        if self.folder is not None:
            return self
        result = Arrays()
        result.folder = pathlib.Path(tempfile.mkdtemp(prefix="torchrl_traj_"))
        weakref.finalize(result, _remove, result.folder, os.getpid())
        for name, array in self._arrays.items():
            result.bare(name, array.shape, array.dtype).copy_(array)
        return result

    def __getstate__(self) -> dict[str, object]:
        return {"folder": self.folder, "_arrays": {}}


def new_name() -> str:
    """A name that no process has used."""
    return uuid.uuid4().hex
