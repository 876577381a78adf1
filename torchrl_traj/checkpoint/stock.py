"""Reads the checkpoint of a *stock* buffer, one of TorchRL's own, whose storage has ``ndim=2``."""

from __future__ import annotations

import json
import math
import pathlib

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, RoundRobinWriter

from torchrl_traj.checkpoint.ring import saved_ring
from torchrl_traj.keys import CUT_KEY, DEFAULT_KEYS, INDEX, SCORE_FIELDS, paths_of, show
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.samplers.base import SAMPLER_FORMAT
from torchrl_traj.saving.files import MANIFEST, STOCK_METADATA, check_files_of, load
from torchrl_traj.saving.state import State
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.stock_seams import cuts_before
from torchrl_traj.store.transfer import append_ring
from torchrl_traj.store.values import stock_head
from torchrl_traj.tensors import take_apart


def ring_in_folder(path: pathlib.Path) -> Ring:
    """Returns the steps in a folder that a stock buffer's ``dumps`` wrote."""
    check_files_of(path)
    try:
        size = json.loads((path / STOCK_METADATA).read_text())["len"]
        cursor = json.loads((path / "writer" / "metadata.json").read_text())["cursor"]
        for file in (path / "storage").rglob("meta.json"):
            _check_lengths(file)
        contents = TensorDict.load_memmap(path / "storage", allow_pickle=False, mode="r")
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(f"The TorchRL checkpoint at {path} is damaged: {error}") from error
    has_our_sampler = (path / "sampler" / MANIFEST).exists()
    sampler = load(path / "sampler", SAMPLER_FORMAT).state if has_our_sampler else {}
    return _ring(contents, size, cursor, sampler)


def _check_lengths(meta: pathlib.Path) -> None:
    """Raises if a file that ``meta`` lists is truncated. TensorDict would pad it with zeros."""
    for name, entry in json.loads(meta.read_text()).items():
        if isinstance(entry, dict) and "dtype" in entry:
            dtype = getattr(torch, entry["dtype"].removeprefix("torch."))
            expected = math.prod(entry["shape"]) * dtype.itemsize
            file = meta.parent / f"{name}.memmap"
            if expected and name.isidentifier() and file.stat().st_size < expected:
                raise ValueError(f"{file.name} is truncated")


def ring_in_state(state: State) -> Ring:
    """Returns the steps in a stock buffer's ``state_dict``."""
    storage = state["_storage"]
    contents = TensorDict().load_state_dict(storage["_storage"], strict=False)
    return _ring(contents, storage["_len"], state["_writer"]["_cursor"], state["_sampler"])


def _ring(contents: TensorDictBase, size: int, cursor: int, sampler: State) -> Ring:
    """Returns a saved storage as a ``Ring``, with any cut links that our sampler saved with it."""
    if contents.ndim != 2:
        raise ValueError(
            f"The TorchRL checkpoint holds a storage of shape {list(contents.shape)}, but a "
            "TrajectoryBuffer needs ndim=2. Load it into a stock buffer, and write "
            "trajectories(that_buffer) here."
        )
    leaves, groups, others = take_apart(contents)
    if others:
        raise ValueError(
            f"The TorchRL checkpoint has non-tensor {', '.join(map(show, others))}, but only "
            "tensors can be loaded from it. Load it into one of TorchRL's buffers, and write "
            "trajectories(that_buffer) here."
        )
    leaves.pop(INDEX, None)
    seams = (sampler.get("ledger") or {}).get("seams")  # Our samplers save the links that were cut.
    if seams and len(seams["cut_before"]):
        cuts = cuts_before(seams["cut_before"], contents.numel()).view(contents.shape).roll(-1, 0)
        cuts[cursor - 1] = False  # The newest step has no link.
        cuts = cuts.to(next(iter(leaves.values())).device)
        leaves[CUT_KEY] = cuts | leaves[CUT_KEY].view_as(cuts) if CUT_KEY in leaves else cuts
    table = Table(leaves, groups, DEFAULT_KEYS)
    return Ring(table, stock_head(table, size, cursor))


def as_saved_ring(store: OwnStore, ring: Ring) -> State | None:
    """Returns what a store like ``store`` would save if it held these steps as one rollout."""
    capacity, columns = store.storage.max_size, store.catch_up()
    if ring.length > -(-capacity // ring.lanes):
        raise ValueError(
            f"The TorchRL checkpoint holds {ring.size} steps, but capacity is {capacity}. Build "
            "the buffer with at least that capacity."
        )
    # TorchRL does not record which columns ``refresh`` made. So later writes may leave out any
    # column that has the name of a score.
    scores = {path for field in SCORE_FIELDS for path in paths_of(store.settings.keys, field)}
    if columns is not None:
        scores -= columns.table.leaves.keys() - columns.stale.keys()
    if isinstance(store.storage, LazyMemmapStorage):
        storage = LazyMemmapStorage(capacity, ndim=2, auto_cleanup=False)
    else:
        storage = LazyTensorStorage(capacity, ndim=2)
    writer = RoundRobinWriter()
    scratch_store = OwnStore(storage, writer, store.settings)
    whole = ring.length < ring.table.rows  # A full ring may have lost its beginning.
    append_ring(
        scratch_store,
        ring,
        [0, ring.length],
        ring.table.stored,
        dict.fromkeys(scores, False),
        whole,
        {},
    )
    return saved_ring(scratch_store)
