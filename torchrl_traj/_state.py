"""Nested state as raw tensor files and JSON: saved atomically, and verified before use.

A folder holds ``manifest.json`` and the one ``data-*`` folder that it names. A save fills a new
data folder and then renames the manifest into place, so a reader finds the old state or the new.
"""

from __future__ import annotations

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

MANIFEST = "manifest.json"
_PIECE = 1 << 24  # Bytes copied at a time, so that a state larger than memory can be saved.
_being_filled: set[str] = set()  # A signal handler may save while a save is under way.


def check_header(state: Any, kind: str, version: int, where: str = "The state") -> None:
    """Refuses what is not a ``kind`` of this or an earlier version."""
    found = state.get("format") if isinstance(state, Mapping) else None
    if found != kind:
        raise ValueError(f"{where} is not a {kind} checkpoint: its format is {found!r}.")
    if not isinstance(state.get("version"), int) or not 1 <= state["version"] <= version:
        raise ValueError(
            f"{where} has format version {state.get('version')!r}, but this release reads up to "
            f"version {version}. Upgrade torchrl_traj."
        )


def save(
    path: str | Path, state: dict[str, Any], extra: Callable[[Path], None] | None = None
) -> None:
    """Writes ``state`` into the folder ``path``. ``extra`` may add files of its own."""
    root = Path(path)
    folder = root / f"data-{uuid.uuid4().hex}"
    root.mkdir(parents=True, exist_ok=True)
    _remove_unused(root)
    try:
        _being_filled.add(folder.name)
        folder.mkdir()
        files: dict[str, list[int]] = {}
        manifest = _encode(state, folder, files)
        if extra is not None:
            extra(folder)
            for file in folder.rglob("*"):
                name = file.relative_to(folder).as_posix()
                if name not in files:
                    _sync(file)
                    if file.is_file():
                        files[name] = _measure(file)
        manifest |= {"folder": folder.name, "files": files}
        manifest["crc32"] = _manifest_crc(manifest)
        _write(folder / MANIFEST, iter([json.dumps(manifest, indent=1).encode()]))
        _sync(folder)
        os.replace(folder / MANIFEST, root / MANIFEST)
        _sync(root)
    finally:
        _being_filled.discard(folder.name)
        _remove_unused(root)


def _remove_unused(root: Path) -> None:
    """Removes the data folders that the manifest does not name, those of killed saves included."""
    folders = list(root.glob("data-" + "[0-9a-f]" * 32))
    named = _named_folder(root)  # Read second: a save from a signal handler may come between.
    for folder in folders:
        if folder.name != named and folder.name not in _being_filled:
            shutil.rmtree(folder, ignore_errors=True)


def data_folder(path: str | Path) -> Path:
    """Where the files of a checkpoint that has been loaded lie."""
    return Path(path) / str(_named_folder(Path(path)))


def _named_folder(root: Path) -> str | None:
    try:
        return json.loads((root / MANIFEST).read_bytes())["folder"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def load(path: str | Path, kind: str, version: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The verified state, whose tensors map the files, and the bytes of ``extra``'s files."""
    while True:
        named = _named_folder(Path(path))
        try:
            return _load(path, kind, version)
        except ValueError:
            if _named_folder(Path(path)) == named:  # Otherwise a save has just replaced it.
                raise


def _load(path: str | Path, kind: str, version: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    file = Path(path) / MANIFEST
    if not file.is_file():
        raise FileNotFoundError(f"{path} is not a checkpoint: it has no {MANIFEST}.")
    try:
        manifest = json.loads(file.read_bytes())
    except ValueError as error:
        raise _damaged(path, f"{MANIFEST} is truncated or is not JSON") from error
    check_header(manifest, kind, version, str(path))
    if manifest.pop("crc32", None) != _manifest_crc(manifest):
        raise _damaged(path, f"{MANIFEST} fails its checksum")
    folder = Path(path) / manifest.pop("folder")
    expected, files = manifest.pop("files"), {}
    for name in expected:  # Once it is mapped, a file outlives its removal.
        try:
            files[name] = _mapped(folder / name)
        except FileNotFoundError:
            raise _damaged(path, f"{name} is missing") from None
    for name, (size, crc) in expected.items():
        if len(files[name]) != size:
            raise _damaged(path, f"{name} is truncated, with {len(files[name])} of {size} bytes")
        if zlib.crc32(files[name].numpy().data) != crc:
            raise _damaged(path, f"{name} fails its checksum")
    return _decode(manifest, files), files


def _mapped(file: Path) -> Tensor:
    if not file.stat().st_size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.from_numpy(np.memmap(file, mode="c"))


def cloned(state: Any) -> Any:
    """``state`` with its own copy of each tensor."""
    if isinstance(state, Tensor):
        return state.detach().as_subclass(Tensor).clone()
    if type(state) is dict:
        return {name: cloned(value) for name, value in state.items()}
    return [cloned(value) for value in state] if type(state) is list else state


def _damaged(path: str | Path, cause: str) -> ValueError:
    return ValueError(f"The checkpoint at {path} is damaged: {cause}. Load another one.")


def _encode(state: Any, folder: Path, files: dict[str, list[int]]) -> Any:
    if isinstance(state, Tensor):
        name = f"{len(files)}.bin"
        files[name] = _write(folder / name, _pieces(state))
        dtype = str(state.dtype).removeprefix("torch.")
        return {"$tensor": name, "dtype": dtype, "shape": list(state.shape)}
    if isinstance(state, Mapping):
        return {name: _encode(value, folder, files) for name, value in state.items()}
    if isinstance(state, (list, tuple)):
        return [_encode(value, folder, files) for value in state]
    if state is None or isinstance(state, (bool, int, float, str)):
        return state
    raise TypeError(f"A checkpoint holds tensors and JSON values, not {type(state).__name__}.")


def _decode(state: Any, files: dict[str, Tensor]) -> Any:
    if isinstance(state, list):
        return [_decode(value, files) for value in state]
    if not isinstance(state, dict):
        return state
    if "$tensor" not in state:
        return {name: _decode(value, files) for name, value in state.items()}
    dtype, shape = getattr(torch, state["dtype"]), state["shape"]
    data = files.pop(state["$tensor"])
    return data.view(dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)


def _pieces(tensor: Tensor) -> Iterator[memoryview | bytes]:
    flat = tensor.detach().as_subclass(Tensor).contiguous().view(-1)
    for piece in flat.split(_PIECE // flat.element_size()) if len(flat) else ():
        yield piece.cpu().view(torch.uint8).numpy().data


def _write(file: Path, pieces: Iterator[memoryview | bytes]) -> list[int]:
    size = crc = 0
    with file.open("wb") as stream:
        for piece in pieces:
            stream.write(piece)
            size, crc = size + len(piece), zlib.crc32(piece, crc)
        stream.flush()
        os.fsync(stream.fileno())
    return [size, crc]


def _measure(file: Path) -> list[int]:
    size = crc = 0
    with file.open("rb") as stream:
        while piece := stream.read(_PIECE):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
    return [size, crc]


def _manifest_crc(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


def _sync(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
