"""Named side arrays that can move from private memory into files that processes share."""

from __future__ import annotations

import json
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CPU = torch.device("cpu")


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class Arena:
    """Arrays start as zeros, and on the CPU take up memory only where they are written."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self._arrays: dict[str, Tensor] = {}
        self._notes: dict[str, Any] = {}

    @torch.inference_mode(False)
    def array(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device = _CPU
    ) -> Tensor:
        """The array of that name, which is made if no process has made it yet."""
        if name not in self._arrays:
            size = math.prod(shape) * dtype.itemsize
            if device.type != "cpu" or not size:
                array = torch.zeros(shape, dtype=dtype, device=device)
            else:
                array = torch.from_numpy(self._bytes(name, size)).view(dtype).view(shape)
            self._arrays[name] = array
        return self._arrays[name]

    def _bytes(self, name: str, size: int) -> np.ndarray:
        if self.folder is None:
            return np.zeros(size, np.uint8)
        with (self.folder / name).open("ab") as file:
            file.truncate(size)
        return np.memmap(self.folder / name, mode="r+")

    def discard(self, name: str) -> None:
        """Forgets a private array."""
        self._arrays.pop(name, None)

    def note(self, name: str, value: Any) -> Any:
        """The JSON value of that name, which is ``value`` if no process has noted it yet."""
        if self.folder is not None:
            file = self.folder / f"{name}.json"
            if not file.exists():
                file.write_text(json.dumps(self._notes.get(name, value)))
            return json.loads(file.read_text())
        return self._notes.setdefault(name, value)

    def move_to_files(self) -> dict[str, Tensor]:
        """From now on arrays are files. Returns the private ones, for the caller to copy over."""
        self.folder = Path(tempfile.mkdtemp(prefix="torchrl_traj_"))
        weakref.finalize(self, _remove, self.folder, os.getpid())
        private, self._arrays = self._arrays, {}
        return private

    def fill(self, contents: dict[str, Tensor]) -> None:
        """Copies ``contents`` into the start of the arrays of the same names."""
        for name, array in contents.items():
            self._arrays[name][: len(array)] = array

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder, "_arrays": {}, "_notes": {}}
