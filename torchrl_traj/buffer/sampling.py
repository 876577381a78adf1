"""Carries out one call of ``sample``, and undoes the draw if its batch does not fit ``out``."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.buffer.batches import Info, deliver, draw_stock, gather
from torchrl_traj.buffer.out import Out, out_for
from torchrl_traj.buffer.out_memory import OutMismatch
from torchrl_traj.kernels.backends import before_call
from torchrl_traj.keys import INDEX
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import draw_from, is_ours, reseed_in_worker, shape_of_draws
from torchrl_traj.store.own import OwnStore


class RandomState:
    """A snapshot of a buffer's generator, and of PyTorch's global ones, which transforms use."""

    def __init__(self, generator: torch.Generator | None, device: torch.device) -> None:
        # A DataLoader worker reseeds only once, so do it before the snapshot, where it is not
        # undone.
        reseed_in_worker(generator)
        # During CUDA graph capture, raise our error first, because PyTorch's does not say what to
        # do.
        before_call(device, "sample")
        self._device, self._on_cpu = device, torch.get_rng_state()
        self._own = None if generator is None else generator.get_state()
        self._on_device = None
        if device.type != "cpu":
            self._on_device = torch.get_device_module(device).get_rng_state(device)

    def restore(self, generator: torch.Generator | None) -> None:
        torch.set_rng_state(self._on_cpu)
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)
        if generator is not None and self._own is not None:
            generator.set_state(self._own)


class BeforeDraw:
    """A snapshot of all that a draw changes: the random state, sample counts and sampler progress.

    Only the finished batch shows whether it fits ``out``. If it does not, ``restore`` undoes the
    draw.
    """

    def __init__(self, buffer: ReplayBuffer, device: torch.device) -> None:
        self._buffer, self._counts = buffer, compat.sample_counts(buffer)
        self._random = RandomState(compat.generator_of(buffer), device)
        self._progress = vars(compat.sampler_of(buffer)).copy()

    def restore(self) -> None:
        self._random.restore(compat.generator_of(self._buffer))
        compat.set_sample_counts(self._buffer, *self._counts)
        attributes = vars(compat.sampler_of(self._buffer))
        for name in attributes.keys() - self._progress.keys():
            del attributes[name]
        attributes.update(self._progress)


def draw_batch(
    buffer: ReplayBuffer,
    store: OwnStore,
    batch_size: int,
    data: TensorDictBase | None,
    info: Info | None = None,
) -> TensorDictBase:
    """Draws a batch with the buffer's sampler, reads it, and runs the transforms.

    Args:
        buffer: the ``TrajectoryBuffer``.
        store: its store, which this function locks.
        batch_size: the number of steps to draw.
        data: the user's ``out``. If it is given, it is filled and returned.
        info: a dict that receives the info that TorchRL's ``sample`` returns beside a batch. It
            must be given with TorchRL's own samplers, and with a writer that tracks generations.
    """
    sampler, before = compat.sampler_of(buffer), None
    try:
        with store.locked():
            ring = store.ring(sampler.keys if is_ours(sampler) else None)
            out, kind = out_for(data, ring.table, buffer.priority_key), None
            if out is not None:
                kind = _kind_of_draw(buffer, batch_size)
                if kind not in out.form.fitting_draws:
                    before = BeforeDraw(buffer, ring.device)
            if info is None:
                draw = draw_from(sampler, store, ring, batch_size)
                batch = gather(buffer, store, ring, draw, out=out)
                compat.count_sample(buffer, draw.steps.numel())
            else:
                batch = _draw_with_info(buffer, store, ring, batch_size, out, info)
        if out is None or batch is not out.data:
            return deliver(buffer, store.settings.keys, batch, out=out)
        if kind is not None:
            out.form.fitting_draws.add(kind)
        return batch
    except OutMismatch:
        if before is not None:
            with store.locked():
                before.restore()
        raise


def _kind_of_draw(buffer: ReplayBuffer, batch_size: int) -> tuple[object, ...] | None:
    """Returns what decides a batch's entries and shapes, apart from the stored columns.

    If one draw of this kind has fitted an ``out``, the next will too, and needs no snapshot. The
    result is None if the entries and shapes cannot be known before the draw.
    """
    sampler = compat.sampler_of(buffer)
    shape = None if compat.changes_batches(buffer) else shape_of_draws(sampler, batch_size)
    return None if shape is None else (type(sampler), shape)


def _draw_with_info(
    buffer: ReplayBuffer, store: OwnStore, ring: Ring, batch_size: int, out: Out | None, info: Info
) -> TensorDictBase:
    """Draws and reads a batch from a locked store, with any sampler, and fills in ``info``."""
    if out is not None and store.tracks_generations:
        out = out._replace(by_copy=True)
    if is_ours(sampler := compat.sampler_of(buffer)):
        draw = draw_from(sampler, store, ring, batch_size)
        batch = gather(buffer, store, ring, draw, out=out)
        index = batch.get(INDEX) if INDEX in batch else ring.index(draw.steps)
        info["index"] = index.unbind(-1)
    else:
        batch, told = draw_stock(buffer, store, batch_size, out)
        info |= told
    if store.tracks_generations:
        generation = buffer.writer.generations_of(info["index"])
        batch["index_generation"] = info["index_generation"] = generation
    return batch
