"""Reading what a stock two-dimensional TorchRL buffer saved."""

from __future__ import annotations

import json
import math
import pathlib
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_traj.schema import DEFAULT_KEYS, INDEX, show, take_apart
from torchrl_traj.store import stock_head
from torchrl_traj.timeline import Ring, Table


def is_stock_folder(path: pathlib.Path) -> bool:
    return (path / "storage" / "storage_metadata.json").is_file()


def stock_folder_ring(path: pathlib.Path) -> Ring:
    try:
        size = json.loads((path / "storage" / "storage_metadata.json").read_text())["len"]
        cursor = json.loads((path / "writer" / "metadata.json").read_text())["cursor"]
        for file in (path / "storage").rglob("meta.json"):
            _check_lengths(file)
        contents = TensorDict.load_memmap(path / "storage", allow_pickle=False)
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(f"The TorchRL checkpoint at {path} is damaged: {error}") from error
    return _ring(contents, size, cursor)


def _check_lengths(meta: pathlib.Path) -> None:
    """TensorDict would extend a truncated file with zeros."""
    for name, entry in json.loads(meta.read_text()).items():
        if isinstance(entry, dict) and "dtype" in entry:
            dtype = getattr(torch, entry["dtype"].removeprefix("torch."))
            expected = math.prod(entry["shape"]) * dtype.itemsize
            file = meta.parent / f"{name}.memmap"
            if expected and name.isidentifier() and file.stat().st_size < expected:
                raise ValueError(f"{file.name} is truncated")


def stock_state_ring(state: dict[str, Any]) -> Ring:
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
    table = Table(leaves, groups, DEFAULT_KEYS)
    return Ring(table, stock_head(table, size, cursor))
