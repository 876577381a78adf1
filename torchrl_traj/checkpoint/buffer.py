"""Saves and loads a ``TrajectoryBuffer``.

A load has two halves, so that a failed one leaves the buffer as it was. First, ``preparing`` does
all that can fail: it checks, allocates, and tries the load on copies of the sampler and the
transforms. Then the ``Change`` that it yields only copies and assigns.
"""

from __future__ import annotations

import copy
import pathlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import SupportsIndex

import torch
from tensordict import MemoryMappedTensor
from torchrl.data import ReplayBuffer, TensorStorage
from torchrl.data.replay_buffers import Sampler, StorageCheckpointerBase

from torchrl_traj import compat
from torchrl_traj.checkpoint import stock
from torchrl_traj.checkpoint.ring import check_settings, prepare_ring, saved_ring, saved_settings
from torchrl_traj.kernels.backends import raise_deferred_errors
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import is_ours, restart
from torchrl_traj.saving import files
from torchrl_traj.saving.files import Checkpoint
from torchrl_traj.saving.state import Format, State, cloned, mismatch, well_formed
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.priorities import Change
from torchrl_traj.store.view import owner_of
from torchrl_traj.windows.ahead import NStep

FORMAT = Format("torchrl_traj.TrajectoryBuffer", version=2)
_N_STEP = ("n", "gamma", "incomplete")
# One of TorchRL's samplers saves itself into this folder, since its state may be more than tensors.
_SAMPLER_FOLDER = "sampler"

# A ``Ring`` holds the steps that one of TorchRL's buffers saved.
Source = State | Checkpoint | Ring


def capture(buffer: ReplayBuffer, store: OwnStore, stock_sampler: bool = True) -> State:
    """Returns the state of a locked buffer. Its tensors are views of the live ones.

    If ``stock_sampler`` is False, the state of one of TorchRL's samplers is left out.
    """
    raise_deferred_errors(wait=True)
    ring = saved_ring(store)
    store.move_cursors(changed=False)
    return {
        "format": FORMAT.name,
        "version": 2 if ring and "text" in ring else 1,  # Version 2 adds nothing but text.
        "settings": saved_settings(store.settings),
        "ring": ring,
        "writer": buffer.writer.state_dict(),
        **capture_draws(buffer, stock_sampler),
    }


def capture_draws(buffer: ReplayBuffer, stock_sampler: bool) -> State:
    """Returns all that decides a buffer's later batches, other than its steps and priorities."""
    generator, sampler, n_step = compat.generator_of(buffer), buffer.sampler, buffer.n_step
    return {
        "batch_size": buffer.batch_size,
        "n_step": n_step and {name: getattr(n_step, name) for name in _N_STEP},
        "generator": saved_generator(generator),
        "sampler": {
            "class": type(sampler).__name__,
            "state": sampler.state_dict() if stock_sampler or is_ours(sampler) else None,
        },
        "transform": dict(buffer.transform.state_dict()),
        "samples": list(compat.sample_counts(buffer)),
    }


def saved_generator(generator: torch.Generator | None) -> State | None:
    if generator is None:
        return None
    return {"state": generator.get_state(), "device": str(generator.device)}


def save(buffer: ReplayBuffer, store: OwnStore, path: str | pathlib.Path) -> None:
    """Saves a locked buffer. An opened buffer may not replace the checkpoint that it reads."""
    if store.opened is not None and pathlib.Path(path).resolve() == store.opened.parent:
        store.require_writable()
    save_with_sampler(buffer, path, capture(buffer, store, stock_sampler=False))


def save_with_sampler(buffer: ReplayBuffer, path: str | pathlib.Path, state: State) -> None:
    """Saves ``state`` into ``path``. If the sampler is one of TorchRL's, it adds its own files."""

    def save_stock_sampler(folder: pathlib.Path) -> None:
        buffer.sampler.dumps(folder / _SAMPLER_FOLDER)

    files.save(path, state, extra=None if is_ours(buffer.sampler) else save_stock_sampler)


def read(path: str | pathlib.Path) -> Source:
    """Reads a folder that was saved by the ``dumps`` of a ``TrajectoryBuffer`` or a TorchRL one."""
    path = pathlib.Path(path)
    if not (path / files.MANIFEST).exists() and (path / files.STOCK_METADATA).is_file():
        return stock.ring_in_folder(path)
    return files.load(path, FORMAT)


def load(buffer: ReplayBuffer, store: OwnStore, source: Source) -> None:
    """Replaces all that a locked buffer holds."""
    with preparing(buffer, store, source) as change:
        store.run(change)


@contextmanager
def preparing(buffer: ReplayBuffer, store: OwnStore, source: Source) -> Iterator[Change]:
    """Yields the change that loads ``source``. The buffer stays as it is until that change runs."""
    if isinstance(source, dict) and "_storage" in source and "_writer" in source:
        source = stock.ring_in_state(source)
    parts: list[Callable[[], object]]
    with store.preparing():
        if isinstance(source, Ring):
            steps = prepare_ring(store, stock.as_saved_ring(store, source), writer={})
            parts = [steps, partial(restart, buffer.sampler, store)]
        else:
            state = source.state if isinstance(source, Checkpoint) else source
            FORMAT.check(state)
            with well_formed():
                check_settings(store, state["settings"])
                draws = prepare_draws(buffer, store, state, source)
                parts = [prepare_ring(store, state["ring"], state["writer"]), draws]

        def change() -> None:
            for part in parts:
                part()

        yield change


def prepare_draws(buffer: ReplayBuffer, store: OwnStore, state: State, source: Source) -> Change:
    """Returns the change that restores what ``capture_draws`` saved."""
    transform, batch_size = cloned(state["transform"]), state["batch_size"]
    try:
        if transform or buffer.transform.state_dict():
            copy.deepcopy(buffer.transform).load_state_dict(transform)
    except RuntimeError as error:
        raise mismatch("transform", list(transform), buffer.transform) from error
    n_step = state["n_step"] and NStep(**state["n_step"])
    generator = prepare_generator(buffer, state["generator"])
    sampler = _prepare_sampler(buffer.sampler, store, state["sampler"], source)
    calls, steps = map(int, state.get("samples", (0, 0)))

    def change() -> None:
        buffer.transform.load_state_dict(transform)
        compat.set_sample_counts(buffer, calls, steps)
        compat.set_batch_size(buffer, batch_size or buffer.batch_size)
        if n_step and buffer.n_step:
            for name in _N_STEP:
                setattr(buffer.n_step, name, getattr(n_step, name))
        generator()
        sampler()

    return change


def prepare_generator(buffer: ReplayBuffer, saved: State | None) -> Change:
    """Returns the change that restores a saved generator, in place if the devices agree."""
    generator = _generator(**saved) if saved else None
    generator_state = generator.get_state() if generator else torch.empty(0)

    def change() -> None:
        live = compat.generator_of(buffer)
        if generator is not None and live is not None and live.device == generator.device:
            live.set_state(generator_state)
        elif generator is not None:
            ReplayBuffer.set_rng(buffer, generator)

    return change


def _prepare_sampler(sampler: Sampler, store: OwnStore, saved: State, source: Source) -> Change:
    """Loads a copy of the sampler, and returns the change that gives the sampler its state.

    If the state is that of another class of sampler, the change restarts the sampler instead.
    """
    if saved["class"] != type(sampler).__name__:
        return partial(restart, sampler, store)
    trial = copy.copy(sampler) if is_ours(sampler) else copy.deepcopy(sampler)
    if saved["state"] is not None:
        trial.load_state_dict(saved["state"])
    elif isinstance(source, Checkpoint):
        with source.unpacked(_SAMPLER_FOLDER) as folder:
            trial.loads(folder)
    loaded = {
        # A memmap is copied, because its temporary file has been deleted.
        name: cloned(x) if isinstance(x, MemoryMappedTensor) else x
        for name, x in compat.sampler_attributes(trial).items()
    }
    return partial(vars(sampler).update, loaded)


def _generator(device: str, state: torch.Tensor) -> torch.Generator | None:
    """Returns a generator in that state. If the device is missing, it warns and returns None."""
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


class OwnedStorageCheckpointer:
    """Wraps TorchRL's checkpointer, and refuses to load the storage of a ``TrajectoryBuffer``.

    Such a load would replace the steps, but not the counters and boundaries that describe them.
    """

    def __init__(self, stock: StorageCheckpointerBase) -> None:
        self._stock = stock

    def loads(self, storage: TensorStorage, path: str | pathlib.Path) -> None:
        if owner_of(storage) is not None:
            raise TypeError(
                "This storage belongs to a TrajectoryBuffer, so it cannot be loaded by itself. "
                "Call the buffer's loads instead."
            )
        self._stock.loads(storage, path)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stock, name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return copy.copy, (self._stock,)  # A copied storage has no owner, so it needs no wrapper.
