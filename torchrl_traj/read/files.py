"""Opening the files of a dataset, so that every error names the file and no pickle runs."""

from __future__ import annotations

import importlib
import math
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from torchrl_traj.checks import missing_extra

PathLike = str | os.PathLike[str]
_PACKAGE_OF_MODULE = {"PIL": "pillow"}


def library(module: str) -> Any:
    """Imports the library of a file format."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        name = module.partition(".")[0]
        raise missing_extra("This reader", _PACKAGE_OF_MODULE.get(name, name), "read") from error


def existing(path: PathLike) -> Path:
    """The absolute path of a file or a folder that must be there."""
    found = Path(os.path.abspath(os.path.expanduser(path)))
    if not found.exists():
        raise FileNotFoundError(f"{found} does not exist.")
    return found


def inside(folder: Path, name: str) -> Path:
    """The file that a dataset's metadata names. It may be a symbolic link, as in a hub's cache."""
    found = Path(os.path.normpath(folder / name))
    if not found.is_relative_to(folder):
        raise ValueError(f"The dataset in {folder} names {name!r}, which lies outside that folder.")
    return found


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns whatever a library raises on a damaged file into an error that names the file."""
    try:
        yield
    except (ImportError, MemoryError, FileNotFoundError):
        raise
    except KeyError as error:
        raise ValueError(f"{file} cannot be read, because it lacks {error}.") from error
    except Exception as error:
        raise ValueError(f"{file} cannot be read. {error}") from error


def by_number(name: str) -> str:
    """A key for sorting that puts "demo_2" before "demo_10". Random hexadecimal ids stay text."""
    word_with_number = r"(?<![^\W_])([^\W\d_]*)(\d+)(?![^\W_])"
    return re.sub(word_with_number, lambda found: found[1] + found[2].zfill(32), name)


def hdf5_arrays(group: Any, folder: Path, leave_out: tuple[str, ...] = ()) -> dict[str, Any]:
    """The arrays under an HDF5 group, as nested dicts, unread. Scalars and empty ones stay out."""
    h5py, found = library("h5py"), {}
    for name in group.keys() - set(leave_out):
        item = group[name]
        inside(folder, item.file.filename)
        if isinstance(item, h5py.Group):
            found[name] = hdf5_arrays(item, folder)
        elif item.external or item.is_virtual:
            raise ValueError(f"{item.name} takes its values from other files. Copy them into it.")
        elif item.shape and item.size:
            found[name] = item
    return dict(sorted(found.items()))


class _NpyStream:
    """An array inside an npz file, which is unpacked only as far as it is sliced."""

    def __init__(self, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._stream, self._first_byte = stream, stream.tell()
        self.shape, self.dtype = shape, dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._stream.seek(self._first_byte + start * row_bytes)
        data = bytearray(self._stream.read((stop - start) * row_bytes))
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])


@contextmanager
def npz_arrays(file: Path) -> Iterator[dict[str, Any]]:
    """The arrays of an npz file, unread. Scalars stay out."""
    npy = np.lib.format
    found: dict[str, Any] = {}
    with reading(file), zipfile.ZipFile(file) as archive, ExitStack() as streams:
        for name in archive.namelist():
            stream = streams.enter_context(archive.open(name))
            is_first_version = npy.read_magic(stream) == (1, 0)
            header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, is_column_major, dtype = header(stream)
            if dtype.hasobject:
                raise ValueError(f"Its {name} holds Python objects, which only a pickle can load.")
            if is_column_major:
                stream.seek(0)
                found[name.removesuffix(".npy")] = npy.read_array(stream)
            elif shape:
                found[name.removesuffix(".npy")] = _NpyStream(stream, shape, dtype)
        yield found
