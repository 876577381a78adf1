"""TorchRL's direct access to stored entries, kept true to what a ``TrajectoryBuffer`` holds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer

from torchrl_traj.buffer._batches import steps_at
from torchrl_traj.buffer._tape import Tape
from torchrl_traj.buffer._view import trajectories
from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._columns import take_apart
from torchrl_traj.ring._keys import INDEX, Path, as_path, path_of, show


def is_key(index: Any) -> bool:
    return isinstance(index, str) or (
        isinstance(index, tuple) and bool(index) and all(map(is_key, index))
    )


def check_editable(tape: Tape, paths: Iterable[Path]) -> None:
    for path in paths:
        if path in tape.stores or ("next", *path) in tape.stores:
            raise ValueError(f"{show(path)} is under store_once, so it cannot be edited in place.")
        if not tape.ring().columns.has(path):
            raise KeyError(f"{show(path)} is not stored. New columns come from refresh.")


def assign(tape: Tape, index: Any, value: Any) -> None:
    tape.sync()
    ring = tape.ring()
    steps = steps_at(tape, ring, slice(None) if is_key(index) else index)
    if is_key(index):
        leaves = {as_path(index): torch.as_tensor(value)}
    else:  # What a read adds may come back.
        added = {INDEX, path_of(tape.keys, "mask")} - set(ring.columns.leaves)
        leaves = take_apart(value)[0]
        leaves = {
            p: x for p, x in leaves.items() if p not in added and p not in tape.reader.windows
        }
    check_editable(tape, leaves)
    fitted = {}
    for path, x in leaves.items():
        like = ring.columns.like(path)
        fitted[path] = x.detach().to(like).expand(steps.shape + like.shape[2:])
    for path, x in fitted.items():
        ring.columns.flat(path)[ring.cells(steps)] = x
    _torchrl.touch(tape.storage)


def as_stock(buffer: Any) -> ReplayBuffer:
    """A stock buffer with a copy of the held steps, in time order."""
    data = trajectories(buffer)
    stock = ReplayBuffer(storage=LazyTensorStorage(data.numel(), ndim=2, device=data.device))
    stock.extend(data)
    return stock
