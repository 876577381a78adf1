"""Implements ``TrajectoryBuffer.open``, a read-only buffer that maps a checkpoint's own files."""

from __future__ import annotations

import mmap
import pathlib
import pickle
import tempfile
from collections.abc import Callable

import torch
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.checkpoint import read_only
from torchrl_traj.checkpoint.buffer import FORMAT
from torchrl_traj.checkpoint.ring import arguments_for, check_consistent, groups_of, prepare_ring
from torchrl_traj.samplers.base import restart
from torchrl_traj.saving import files
from torchrl_traj.saving.state import State, well_formed
from torchrl_traj.store.checks import check_first
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.view import own_store
from torchrl_traj.tensors import assemble

Build = Callable[..., ReplayBuffer]
_OPTIONS = (
    "sampler",
    "history",
    "future",
    "offsets",
    "n_step",
    "goals",
    "transform",
    "batch_size",
    "generator",
)


def open_buffer(
    build: Build, path: str | pathlib.Path, verify: bool, options: State
) -> ReplayBuffer:
    """Returns a read-only buffer over the checkpoint at ``path``.

    Args:
        build: the buffer's constructor.
        verify: whether to read every file and test its checksum.
        options: further arguments for the constructor. Only those that affect reads are
            allowed.
    """
    if unknown := options.keys() - set(_OPTIONS):
        raise TypeError(
            f"open takes no {min(unknown)}=. It takes only the arguments that affect reads: "
            f"{', '.join(_OPTIONS)}."
        )
    # Map the files as copy-on-write, because a user can write to the columns through ``storage``.
    checkpoint = files.load(pathlib.Path(path).resolve(), FORMAT, verify, mmap.ACCESS_COPY)
    with well_formed():
        ring, writer = checkpoint.state["ring"], checkpoint.state["writer"]
        if ring is None or ring["written"] == ring["first"]:
            raise ValueError(
                f"The checkpoint at {path} holds no steps, so there is nothing to open."
            )
        check_consistent(ring)
        capacity = int(ring["rows"] * ring["lanes"])
        ring["rows"] = min(ring["rows"], ring["written"])  # Only the written rows were saved.
        saved = arguments_for(checkpoint.state["settings"])
    buffer = build(ring["rows"] * ring["lanes"], **saved | options)
    store = own_store(buffer)
    store.arrays.disk = pathlib.Path(tempfile.gettempdir())
    with store.locked():
        _hold_columns(store, ring)
        with well_formed():
            store.run(prepare_ring(store, ring, writer))
        check_first(store.ring().table, store.settings)
        restart(buffer.sampler, store)
        store.opened, store.saved_capacity = checkpoint.data_folder, capacity
    return buffer


def _hold_columns(store: OwnStore, ring: State) -> None:
    """Makes the checkpoint's mapped tensors the columns of the store, without copying them."""
    columns = {tuple(column["key"]): column for column in ring["columns"]}
    leaves, groups = {path: column["data"] for path, column in columns.items()}, groups_of(ring)
    shape = ring["rows"], ring["lanes"]
    compat.hold(store.storage, assemble(leaves, groups, shape, torch.device("cpu")))
    scores = {path: x.get("note", False) for path, x in columns.items() if x["stale"] is not None}
    store.allocate(leaves, groups, scores)


def for_child(build: Build, buffer: ReplayBuffer, arguments: State) -> tuple[object, ...]:
    """Returns the function and arguments with which a spawned process opens the same files.

    Of the constructor's ``arguments``, those that affect reads are passed on.
    """
    store = own_store(buffer)
    options = {name: x for name, x in arguments.items() if name in _OPTIONS}
    state = read_only.as_bytes(buffer)
    # Pickle the tensors as bytes. Their shared memory would be freed before the child could map it.
    return _open_again, (build, store.opened, store.counters.identity, pickle.dumps(options), state)


def _open_again(
    build: Build, data_folder: pathlib.Path, identity: int, options: bytes, state: bytes
) -> ReplayBuffer:
    """Opens the parent's checkpoint in a child process, and restores its sampling state."""
    buffer = open_buffer(build, data_folder.parent, False, pickle.loads(options))
    store = own_store(buffer)
    if store.opened != data_folder:
        raise RuntimeError(
            f"Another checkpoint has replaced the one that was opened from {data_folder.parent}. "
            "Open it again."
        )
    read_only.restore(buffer, state)
    # Take the parent's identity, so that ``index_serial`` means the same steps in both processes.
    store.publish(store.counters._replace(identity=identity))
    return buffer
