"""Opens the files of a dataset, so that every error names the file and nothing is unpickled."""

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
    """Imports the library for a file format, or raises an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        name = module.partition(".")[0]
        raise missing_extra("This reader", _PACKAGE_OF_MODULE.get(name, name), "read") from error


def existing(path: PathLike) -> Path:
    """Returns the absolute path of a file or a folder, and raises if it does not exist."""
    found = Path(os.path.abspath(os.path.expanduser(path)))
    if not found.exists():
        raise FileNotFoundError(f"{found} does not exist.")
    return found


def inside(folder: Path, name: str) -> Path:
    """Returns the path of a file that a dataset names, and raises if it is outside ``folder``.

    Symbolic links are not resolved, because the files in a hub's cache are links.
    """
    found = Path(os.path.normpath(folder / name))
    if not found.is_relative_to(folder):
        raise ValueError(f"The dataset in {folder} names {name!r}, which lies outside that folder.")
    return found


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns any error from reading a damaged file into a ``ValueError`` that names the file.

    The original message follows "<file> cannot be read.", so messages raised inside the block refer
    to the file as "it".
    """
    try:
        yield
    except (ImportError, MemoryError, FileNotFoundError):
        raise
    except KeyError as error:
        raise ValueError(f"{file} cannot be read, because it lacks {error}.") from error
    except Exception as error:
        raise ValueError(f"{file} cannot be read. {error}") from error


def by_number(name: str) -> str:
    """Returns a sort key that puts "demo_2" before "demo_10". Hexadecimal ids sort as text."""
    word_with_number = r"(?<![^\W_])([^\W\d_]*)(\d+)(?![^\W_])"
    return re.sub(word_with_number, lambda found: found[1] + found[2].zfill(32), name)


def hdf5_arrays(group: Any, folder: Path, leave_out: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns the arrays under an HDF5 group as nested dicts, without reading their values.

    Scalars, empty arrays and the names in ``leave_out`` are skipped. Raises if an array links to a
    file outside ``folder``, or is external or virtual.
    """
    h5py, found = library("h5py"), {}
    for name in group.keys() - set(leave_out):
        item = group[name]
        inside(folder, item.file.filename)
        if isinstance(item, h5py.Group):
            found[name] = hdf5_arrays(item, folder)
        elif item.external or item.is_virtual:
            raise ValueError(
                f"Its array {item.name} takes its values from other files, which this reader does "
                "not open. Copy the values into this file."
            )
        elif item.shape and item.size:
            found[name] = item
    return dict(sorted(found.items()))


class _NpyStream:
    """An array inside an npz file that is decompressed only as far as it is sliced."""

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
    """Opens an npz file, and gives its arrays by name. Scalars are skipped.

    An array is read only when it is sliced, unless it is stored in column-major order.
    """
    npy = np.lib.format
    found: dict[str, Any] = {}
    with reading(file), zipfile.ZipFile(file) as archive, ExitStack() as streams:
        for name in archive.namelist():
            stream = streams.enter_context(archive.open(name))
            is_first_version = npy.read_magic(stream) == (1, 0)
            header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, is_column_major, dtype = header(stream)
            if dtype.hasobject:
                raise ValueError(
                    f"Its {name} holds Python objects, which would have to be loaded as a pickle, "
                    "and that could run any code. Save it again as a numeric array."
                )
            if is_column_major:
                stream.seek(0)
                found[name.removesuffix(".npy")] = npy.read_array(stream)
            elif shape:
                found[name.removesuffix(".npy")] = _NpyStream(stream, shape, dtype)
        yield found
