"""The saved form of a ``TrajectoryBuffer``. docs/checkpoints.md describes the format.

Loading checks everything first, so that a refused checkpoint leaves the buffer as it was.
"""

from __future__ import annotations

import copy
import pathlib
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, SupportsIndex

import torch
from torchrl.data import ReplayBuffer, TensorStorage
from torchrl.data.replay_buffers import Sampler, StorageCheckpointerBase

from torchrl_traj import _state, compat
from torchrl_traj.buffer._stock_checkpoint import (
    is_stock_folder,
    stock_folder_ring,
    stock_state_ring,
)
from torchrl_traj.buffer._writing import restart_sampler
from torchrl_traj.kernels import raise_faults
from torchrl_traj.samplers import RingSampler
from torchrl_traj.store import (
    check_settings,
    converted,
    mismatch,
    owner_of,
    restorable,
    saved_ring,
    saved_settings,
    saved_writer,
)
from torchrl_traj.timeline import Ring
from torchrl_traj.windows import NStep

_FORMAT, _VERSION = "torchrl_traj.TrajectoryBuffer", 2
_N_STEP = ("n", "gamma", "incomplete")


class OwnedStorageCheckpointer:
    """TorchRL's checkpointer for our storage. A load would put other steps under the write head."""

    def __init__(self, stock: StorageCheckpointerBase) -> None:
        self._stock = stock

    def loads(self, storage: TensorStorage, path: str | pathlib.Path) -> None:
        if owner_of(storage) is not None:
            raise TypeError("This storage belongs to a TrajectoryBuffer. Call the buffer's loads.")
        self._stock.loads(storage, path)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stock, name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return copy.copy, (self._stock,)  # A copy of the storage is a stock one.


def capture(buffer: ReplayBuffer, stock_sampler: bool = True) -> dict[str, Any]:
    """The state of a locked buffer; its tensors are views of the live ones."""
    raise_faults(wait=True)
    generator, sampler, n_step = compat.options(buffer)["generator"], buffer.sampler, buffer._n_step
    included, stats = stock_sampler or isinstance(sampler, RingSampler), buffer.stats()
    ring = saved_ring(buffer._store)
    return {
        "format": _FORMAT,
        "version": _VERSION if ring and "text" in ring else 1,  # Version 2 adds nothing else.
        "settings": saved_settings(buffer._store.settings),
        "ring": ring,
        "writer": saved_writer(buffer._store),
        "batch_size": buffer.batch_size,
        "n_step": n_step and {name: getattr(n_step, name) for name in _N_STEP},
        "generator": generator
        and {"state": generator.get_state(), "device": str(generator.device)},
        "sampler": {
            "class": type(sampler).__name__,
            "state": sampler.state_dict() if included else None,
        },
        "transform": dict(buffer.transform.state_dict()),
        "samples": [stats["sample_calls"], stats["samples_returned"]],
    }


def save(buffer: ReplayBuffer, path: str | pathlib.Path) -> None:
    def stock_sampler(folder: pathlib.Path) -> None:  # Its state may be more than tensors.
        if not isinstance(buffer.sampler, RingSampler):
            buffer.sampler.dumps(folder / "sampler")

    _state.save(path, capture(buffer, stock_sampler=False), stock_sampler)


def load(buffer: ReplayBuffer, path: str | pathlib.Path) -> None:
    path = pathlib.Path(path)
    if not (path / _state.MANIFEST).exists() and is_stock_folder(path):
        return _restore_stock(buffer, stock_folder_ring(path))
    state, files = _state.load(path, _FORMAT, _VERSION)
    with tempfile.TemporaryDirectory() as name:  # A save may remove the originals at any time.
        folder = pathlib.Path(name)
        for file, data in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(data.numpy().data)
        restore(buffer, state, folder / "sampler")


def restore(buffer: ReplayBuffer, state: Any, sampler_folder: pathlib.Path | None = None) -> None:
    """Puts ``state`` into a locked buffer."""
    if isinstance(state, dict) and "_storage" in state and "_writer" in state:
        return _restore_stock(buffer, stock_state_ring(state))
    _state.check_header(state, _FORMAT, _VERSION)
    store = buffer._store
    try:
        check_settings(store, state["settings"])
        rest = _rest_of(buffer, state, sampler_folder)
        ring = state["ring"] and restorable(store, state["ring"], state["writer"])
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"The checkpoint is incomplete ({error!r}). Load another one.") from error
    if ring is None:
        store.clear(also=rest)
    else:
        store.restore(ring, rest)


def _restore_stock(buffer: ReplayBuffer, ring: Ring) -> None:
    store, twin = buffer._store, converted(buffer._store, ring)
    if (saved := saved_ring(twin)) is None:
        store.clear(also=partial(restart_sampler, buffer))
    else:
        store.restore(restorable(store, saved, {}), partial(restart_sampler, buffer))


def _rest_of(
    buffer: ReplayBuffer, state: dict[str, Any], sampler_folder: pathlib.Path | None
) -> Callable[[], None]:
    """Checks the state of all but the store, and gives a function that restores it."""
    transform, batch_size, sampler = state["transform"], state["batch_size"], state["sampler"]
    try:
        if transform or buffer.transform.state_dict():
            copy.deepcopy(buffer.transform).load_state_dict(transform)
    except RuntimeError as error:
        raise mismatch("transform", list(transform), buffer.transform) from error
    n_step = state["n_step"] and NStep(**state["n_step"])
    generator = state["generator"] and _generator(**state["generator"])
    calls, steps = state.get("samples", (0, 0))

    def restore_sampler(target: Sampler) -> None:
        if sampler["state"] is not None:
            target.load_state_dict(sampler["state"])
        elif sampler_folder is not None:
            target.loads(sampler_folder)

    alike = sampler["class"] == type(buffer.sampler).__name__
    if alike and isinstance(buffer.sampler, RingSampler):
        restore_sampler(copy.copy(buffer.sampler))

    def restore_rest() -> None:
        buffer.transform.load_state_dict(transform)
        compat.set_sample_counts(buffer, calls, steps)
        compat.set_batch_size(buffer, batch_size or buffer.batch_size)
        for name in _N_STEP if n_step and buffer._n_step else ():
            setattr(buffer._n_step, name, getattr(n_step, name))
        live = compat.options(buffer)["generator"]
        if generator is not None and live is not None and live.device == generator.device:
            live.set_state(generator.get_state())
        elif generator is not None:
            ReplayBuffer.set_rng(buffer, generator)
        if alike:
            restore_sampler(buffer.sampler)
        else:
            restart_sampler(buffer)

    return restore_rest


def _generator(device: str, state: torch.Tensor) -> torch.Generator | None:
    try:
        generator = torch.Generator(device)
    except RuntimeError:
        warnings.warn(
            f"The checkpoint's generator is for {device}, which this machine lacks. The buffer "
            "keeps its own, so its draws will differ from the saved buffer's.",
            stacklevel=1,
        )
        return None
    return generator.set_state(state.cpu().clone())
