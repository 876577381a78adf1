"""Writes and reads the folders of all our checkpoints.

A checkpoint's folder holds ``manifest.json`` and the one ``data-*`` folder that the manifest names.
The manifest has the state's JSON values, and the size and checksum of each file. The data folder
has a file for each tensor.

A save fills a new data folder and then renames the manifest into place, so a reader finds either
the old state or the new. While a data folder is being filled or replaced, it is *claimed*: a
``.claim`` file beside it tells a later save to remove the folder if this save is killed.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from torchrl_traj.disk import mapped
from torchrl_traj.saving.state import Derived, Format, State, pieces, well_formed

MANIFEST = "manifest.json"
STOCK_METADATA = "storage/storage_metadata.json"  # Each of TorchRL's checkpoints has it.
_DATA_FOLDER = re.compile("data-[0-9a-f]{32}")
_BYTES_AT_ONCE = 1 << 20
# TorchRL saves this pickle with every buffer, and loads without it.
_PREFETCHED = "prefetch.pkl"


def save(path: str | Path, state: State, extra: Callable[[Path], None] | None = None) -> None:
    """Writes ``state`` into the folder ``path``. ``extra`` may add files to the data folder."""
    root = Path(path)
    _check_replaceable(root, state["format"])
    new_folders = [x for x in (root.absolute(), *root.absolute().parents) if not x.exists()]
    root.mkdir(parents=True, exist_ok=True)
    for made in new_folders:
        _sync(made.parent)
    _remove_claimed(root)
    folder = root / f"data-{uuid.uuid4().hex}"
    try:
        with _locked(_claim(folder), wait=True):
            _fill(folder, state, extra)
            if replaced := _named_folder(root):
                _opened_claim(_claim(root / replaced)).close()
            os.replace(folder / MANIFEST, root / MANIFEST)  # This rename commits the save.
            _sync(root)
    finally:
        _remove_claimed(root)


def _check_replaceable(root: Path, kind: str) -> None:
    """Raises if saving would replace anything but an intact checkpoint of the format ``kind``."""
    if (root / MANIFEST).exists():
        found = _manifest_in(root).get("format")
        if found is None and any(_DATA_FOLDER.fullmatch(x.name) for x in root.iterdir()):
            raise FileExistsError(
                f"{root} holds a checkpoint whose {MANIFEST} is damaged. To save there, first "
                f"delete that file and the data-* folders beside it."
            )
        if found != kind:
            ours = str(found).startswith("torchrl_traj.")
            held = f"a {found} checkpoint" if ours else f"a {MANIFEST} that is no checkpoint's"
            raise FileExistsError(
                f"{root} holds {held}, which saving a {kind} would replace. Save into a folder of "
                "its own, or delete that file."
            )
    elif (root / STOCK_METADATA).exists():
        raise FileExistsError(
            f"{root} holds a checkpoint of one of TorchRL's buffers. Save into another folder, or "
            "delete that one."
        )


def _fill(folder: Path, state: State, extra: Callable[[Path], None] | None) -> None:
    """Writes the data folder, with the new manifest inside it, and syncs it to the disk."""
    folder.mkdir()
    files: dict[str, list[int]] = {}  # It maps each file's name to its size and CRC-32.
    manifest = {name: _encode(x, folder, files) for name, x in state.items()}
    if extra is not None:
        extra(folder)
        for file in sorted(folder.rglob("*")):
            name = file.relative_to(folder).as_posix()
            if name not in files and file.is_file():
                files[name] = _measure(file)
    manifest |= {"folder": folder.name, "files": files}
    manifest["crc32"] = _manifest_crc(manifest)
    _write(folder / MANIFEST, [json.dumps(manifest, indent=1).encode()])
    # Syncing at the end lets the disk write the first files while we checksum the later ones.
    for path in [*folder.rglob("*"), folder]:
        _sync(path)


def _encode(state: object, folder: Path, files: dict[str, list[int]]) -> object:
    """Returns ``state`` as JSON values, after writing each tensor to one of the ``files``."""
    if isinstance(state, (Tensor, Derived)):
        name = f"{len(files)}.bin"
        files[name] = _write(folder / name, _bytes_of(state))
        dtype = str(state.dtype).removeprefix("torch.")
        return {"$tensor": name, "dtype": dtype, "shape": list(state.shape)}
    if isinstance(state, Mapping):
        return {name: _encode(value, folder, files) for name, value in state.items()}
    if isinstance(state, (list, tuple)):
        return [_encode(value, folder, files) for value in state]
    if state is None or isinstance(state, (bool, int, float, str)):
        return state
    raise TypeError(f"A checkpoint holds tensors and JSON values, not {type(state).__name__}.")


def _bytes_of(x: Tensor | Derived) -> Iterator[memoryview]:
    if isinstance(x, Tensor):
        x = torch.atleast_1d(x.detach().as_subclass(Tensor))
    for _, piece in pieces(x):
        # ``contiguous`` alone may leave any stride on a dim of size 1.
        flat = piece.cpu().contiguous().as_strided([piece.numel()], [1])
        yield flat.view(torch.uint8).numpy().data


def _write(file: Path, parts: Iterable[memoryview | bytes]) -> list[int]:
    """Writes a file, and returns its size and CRC-32."""
    size = crc = 0
    with file.open("wb") as stream:
        for part in parts:
            stream.write(part)
            size, crc = size + len(part), zlib.crc32(part, crc)
    return [size, crc]


def _measure(file: Path) -> list[int]:
    """Returns the size and CRC-32 of an existing file."""
    size = crc = 0
    with file.open("rb") as stream:
        while part := stream.read(_BYTES_AT_ONCE):
            size, crc = size + len(part), zlib.crc32(part, crc)
    return [size, crc]


def _sync(path: Path) -> None:
    if path.is_file() or os.name == "posix":  # Windows cannot open a folder.
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _claim(folder: Path) -> Path:
    return folder.with_suffix(".claim")


def _opened_claim(claim: Path) -> BinaryIO:
    """Opens or creates a claim file. A symlink in its place is removed, and not written through."""
    if claim.is_symlink():
        claim.unlink()
    return claim.open("ab")


@contextmanager
def _locked(claim: Path, wait: bool) -> Iterator[None]:
    """Locks a claim file. Without ``wait``, raises ``BlockingIOError`` if another save holds it."""
    with _opened_claim(claim) as file:
        try:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except (ImportError, OSError):
            # Windows and some network file systems have no flock. It is needed only if several
            # processes save at once.
            pass
        yield


def _remove_claimed(root: Path) -> None:
    """Removes the claimed folders that are not in use. What fails is left for the next save."""
    with suppress(OSError):
        claims = [x for x in root.glob("data-*.claim") if _DATA_FOLDER.fullmatch(x.stem)]
        settled = [claim for claim in claims if _remove_if_unused(claim)]
        for claim in settled:
            # A save that is under way will replace the folder that the manifest names, so that
            # folder must stay claimed.
            if len(settled) == len(claims) or not (root / claim.stem).exists():
                claim.unlink(missing_ok=True)


def _remove_if_unused(claim: Path) -> bool:
    """Removes a claimed folder, unless the manifest names it.

    It returns False if a save is still filling the folder, or if the folder could not be removed.
    """
    folder = claim.with_suffix("")
    try:
        if folder.name == _named_folder(claim.parent):
            # Do not lock this claim, or a save that replaces the folder could not remove it.
            return True
        with _locked(claim, wait=False):
            # Read the manifest again, since the save that made the folder may just have finished.
            if folder.name != _named_folder(claim.parent) and folder.exists():
                folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)
    except OSError:
        return False
    return True


def _manifest_in(root: Path) -> State:
    """Returns the manifest without verifying it, or {} if it is missing or not a JSON object."""
    try:
        manifest = json.loads(_inside(root, MANIFEST).read_bytes())
    except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def _named_folder(root: Path) -> str | None:
    """Returns the name of the data folder that the manifest points to, or None."""
    name = _manifest_in(root).get("folder")
    return name if isinstance(name, str) and _DATA_FOLDER.fullmatch(name) else None


def _manifest_crc(manifest: State) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


class Checkpoint(NamedTuple):
    """A checkpoint that has been read from a folder.

    Its tensors map the files. They stay valid after the files are removed, and can never change
    them.
    """

    path: Path
    data_folder: Path
    state: State
    # The bytes of each file that the ``extra`` callback of ``save`` added, by the file's name.
    extra: dict[str, Tensor]

    def has(self, folder: str) -> bool:
        """Returns True if the ``extra`` callback saved any file into ``folder``."""
        return any(name.startswith(f"{folder}/") for name in self.extra)

    def part(self, folder: str, kind: Format) -> Checkpoint:
        """Returns the checkpoint that the ``extra`` callback saved into ``folder``."""
        where, text = self.data_folder / folder, self.extra[f"{folder}/{MANIFEST}"]
        manifest = _parsed(text.numpy().tobytes(), where, kind)
        inner = f"{folder}/{manifest['folder']}"
        files = {name: self.extra[f"{inner}/{name}"] for name in manifest["files"]}
        return _checkpoint(where, manifest, files)

    @contextmanager
    def unpacked(self, folder: str) -> Iterator[Path]:
        """Yields a temporary copy of a folder that TorchRL wrote, which its loaders can be given.

        The loaders cannot change the original then. A folder with a pickle is refused.
        """
        with tempfile.TemporaryDirectory() as copy:
            for name, data in self.extra.items():
                if not name.startswith(f"{folder}/") or name == f"{folder}/{_PREFETCHED}":
                    continue
                if name.lower().endswith((".pkl", ".pickle")):
                    raise ValueError(
                        f"The checkpoint at {self.path} has the pickle {name}, and loading that "
                        "could run any code. If you trust it, load it with TorchRL's own loads."
                    )
                file = Path(copy, name)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data.numpy().data)
            yield Path(copy, folder)


def load(
    path: str | Path, kind: Format, verify: bool = True, access: int = mmap.ACCESS_READ
) -> Checkpoint:
    """Maps every file of a checkpoint into memory, and keeps none of them open.

    With ``verify``, it reads every file to test its checksum. ``access`` is as for ``mmap``.
    """
    root = Path(path)
    while True:
        named = _named_folder(root)
        try:
            return _load(root, kind, verify, access)
        except ValueError:
            # If the name has changed, a save has just replaced the checkpoint, so try again.
            if _named_folder(root) == named:
                raise


def _load(root: Path, kind: Format, verify: bool, access: int) -> Checkpoint:
    file, stock = root / MANIFEST, root / STOCK_METADATA
    if not file.is_file():
        raise FileNotFoundError(f"{root} is not a checkpoint: it has no {MANIFEST}.")
    if stock.exists() and stock.stat().st_mtime_ns >= file.stat().st_mtime_ns:
        raise ValueError(
            f"{root} holds two checkpoints: one of TorchRL's buffers has saved into it as well. "
            f"To load that one, delete {MANIFEST}; to load ours, delete the folder 'storage'."
        )
    manifest = _parsed(file.read_bytes(), root, kind)
    with well_formed():
        files = {}
        for name in manifest["files"]:
            try:
                with _inside(root, f"{manifest['folder']}/{name}").open("rb") as stream:
                    files[name] = mapped(stream, access)
            except FileNotFoundError:
                raise _damaged(root, f"{name} is missing") from None
        for name, (size, crc) in manifest["files"].items():
            if len(files[name]) != size:
                raise _damaged(
                    root, f"{name} is truncated, with {len(files[name])} of {size} bytes"
                )
            if verify and zlib.crc32(files[name].numpy().data) != crc:
                raise _damaged(root, f"{name} fails its checksum")
        return _checkpoint(root, manifest, files)


def _inside(root: Path, name: str) -> Path:
    """Returns the path of a checkpoint's file. Raises unless it can be a plain file in ``root``.

    The name came with the checkpoint, so it cannot be trusted. The file may be a symlink, since
    that is how a model hub's cache lays files out.
    """
    file = root / name
    climbs = {"", ".", ".."} & set(re.split(r"[/\\]", name))
    if climbs or not file.is_relative_to(root):
        raise _damaged(root, f"{name} leads out of its folder")
    if file.exists() and not file.is_file():
        raise _damaged(root, f"{name} is not a plain file")
    return file


def check_files_of(root: Path) -> None:
    """Raises if a folder that TorchRL saved holds a special file, such as a device or a pipe."""
    for file in root.rglob("*"):
        if not file.is_dir():
            _inside(root, file.relative_to(root).as_posix())


def _parsed(text: bytes, where: Path, kind: Format) -> State:
    """Parses a manifest, and checks its format, version and checksum."""
    try:
        manifest = json.loads(text)
    except ValueError as error:
        raise _damaged(where, f"{MANIFEST} is truncated or is not JSON") from error
    kind.check(manifest, str(where))
    if manifest.pop("crc32", None) != _manifest_crc(manifest):
        raise _damaged(where, f"{MANIFEST} fails its checksum")
    return manifest


def _checkpoint(path: Path, manifest: State, files: dict[str, Tensor]) -> Checkpoint:
    state = {
        name: _decode(x, files) for name, x in manifest.items() if name not in ("folder", "files")
    }
    return Checkpoint(path, path / manifest["folder"], state, extra=files)


def _decode(state: object, files: dict[str, Tensor]) -> object:
    """Reverses ``_encode``, and removes from ``files`` each file that becomes a tensor."""
    if isinstance(state, list):
        return [_decode(value, files) for value in state]
    if not isinstance(state, dict):
        return state
    if "$tensor" not in state:
        return {name: _decode(value, files) for name, value in state.items()}
    dtype, shape, data = vars(torch)[state["dtype"]], state["shape"], files.pop(state["$tensor"])
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(data):
        raise TypeError(f"{state['$tensor']} does not have the shape {shape}")
    return data.view(dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"The checkpoint at {path} is damaged: {cause}. Load another one.")
