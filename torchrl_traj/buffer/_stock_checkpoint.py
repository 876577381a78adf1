"""Loading what a stock two-dimensional TorchRL buffer saved, as one rollout."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_traj.buffer._batches import index_of
from torchrl_traj.buffer._transfer import admit_rows, append, score_paths
from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._columns import take_apart
from torchrl_traj.ring._keys import DEFAULT_KEYS, INDEX, show
from torchrl_traj.ring._ring import Ring
from torchrl_traj.ring._sources import leaves_ring


def is_at(path: Path) -> bool:
    return (path / "storage" / "storage_metadata.json").is_file()


def read_folder(path: Path) -> Ring:
    try:
        size = json.loads((path / "storage" / "storage_metadata.json").read_text())["len"]
        cursor = json.loads((path / "writer" / "metadata.json").read_text())["cursor"]
        for file in (path / "storage").rglob("meta.json"):
            _check_lengths(file)
        contents = TensorDict.load_memmap(path / "storage", allow_pickle=False)
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(f"The TorchRL checkpoint at {path} is damaged: {error}") from error
    return _ring(contents, size, cursor)


def _check_lengths(meta: Path) -> None:
    """TensorDict would extend a truncated file with zeros."""
    for name, entry in json.loads(meta.read_text()).items():
        if isinstance(entry, dict) and "dtype" in entry:
            dtype = getattr(torch, entry["dtype"].removeprefix("torch."))
            expected, file = (
                math.prod(entry["shape"]) * dtype.itemsize,
                meta.parent / f"{name}.memmap",
            )
            if expected and name.isidentifier() and file.stat().st_size < expected:
                raise ValueError(f"{file.name} is truncated")


def read_state(state: dict[str, Any]) -> Ring:
    storage = state["_storage"]
    contents = TensorDict().load_state_dict(storage["_storage"], strict=False)
    return _ring(contents, storage["_len"], state["_writer"]["_cursor"])


def _ring(contents: TensorDictBase, size: int, cursor: int) -> Ring:
    if contents.ndim != 2:
        raise ValueError(
            f"The TorchRL checkpoint holds a storage of shape {list(contents.shape)}, but a "
            "TrajectoryBuffer needs ndim=2. Load it into a stock buffer, and write "
            "trajectories(that_buffer) here."
        )
    leaves, groups, others = take_apart(contents)
    if others:
        raise ValueError(f"The TorchRL checkpoint has non-tensor {', '.join(map(show, others))}.")
    leaves.pop(INDEX, None)
    ring = leaves_ring(leaves, groups, DEFAULT_KEYS)
    ring.length = min(-(-size // ring.lanes), ring.rows)
    ring.oldest = cursor if ring.length == ring.rows else 0
    return ring


def restore(buffer: Any, ring: Ring) -> None:
    tape, paths = buffer._tape, ring.columns.paths()
    tape.sync()
    whole = ring.length < ring.rows  # A full ring may have lost its beginning.
    if ring.length > -(-tape.storage.max_size // ring.lanes):
        raise ValueError(
            f"The TorchRL checkpoint holds {ring.size} steps, but capacity is "
            f"{tape.storage.max_size}. Build the buffer with at least that capacity."
        )
    # Which of these refresh made is not recorded, so later writes may leave any of them out.
    scores = score_paths(tape.keys, paths)
    if tape.columns is not None:
        scores = {path for path in scores if path in tape.optional or not tape.columns.has(path)}
    if ring.length:
        required = [path for path in paths if path not in scores]
        admit_rows(
            tape, ring, required, 0, min(ring.length, 4 * tape.reach + 1), whole, verify=True
        )
    tape.clear()
    for path in tape.optional - scores if tape.columns is not None else ():
        tape.drop_scores(path)
    for path in scores if tape.columns is not None else ():
        if not tape.columns.has(path):
            tape.add_scores(path, ring.columns.like(path))
    append(tape, ring, [0, ring.length], paths, scores, whole)
    restart_sampler(buffer)


def restart_sampler(buffer: Any) -> None:
    """Makes the sampler treat all that is held as newly written."""
    _torchrl.reset_sampler(buffer.sampler)
    ring = buffer._tape.ring()
    if ring.size:
        _torchrl.announce(buffer, index_of(ring, ring.grid().T.reshape(-1)), ring.lanes)
