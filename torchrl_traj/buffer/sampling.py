"""One call of ``sample``: the draw, its batch, and undoing a draw that ``out`` cannot take."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.buffer.batches import Info, deliver, draw_stock, gather
from torchrl_traj.buffer.out import Out, out_for
from torchrl_traj.buffer.out_memory import Misfit
from torchrl_traj.kernels.backends import before_call
from torchrl_traj.keys import INDEX
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import draw_from, is_ours, reseed_in_worker, shape_of_draws
from torchrl_traj.store.own import OwnStore


class RandomState:
    """The state of a buffer's generator, and of PyTorch's own, from which transforms draw."""

    def __init__(self, generator: torch.Generator | None, device: torch.device) -> None:
        reseed_in_worker(generator)  # That happens once, so it must not be undone.
        before_call(device, "sample")  # PyTorch's own error for a captured call names no cure.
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
    """All that a draw changes in a buffer on ``device``.

    Only a finished batch shows whether ``out`` fits, so a draw for one that does not is undone.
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
    """A batch from the buffer's sampler.

    Args:
        data: if given, the batch is this TensorDict, filled.
        info: receives what TorchRL's ``sample`` returns beside a batch. Its samplers, and a writer
            that tracks generations, need it.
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
    except Misfit:
        if before is not None:
            with store.locked():
                before.restore()
        raise


def _kind_of_draw(buffer: ReplayBuffer, batch_size: int) -> tuple[object, ...] | None:
    """All that decides a batch's entries and shapes beside the columns; None if that is unknown.

    An ``out`` that has taken such a batch will take the next, so that draw need not be undoable.
    """
    sampler = compat.sampler_of(buffer)
    shape = None if compat.changes_batches(buffer) else shape_of_draws(sampler, batch_size)
    return None if shape is None else (type(sampler), shape)


def _draw_with_info(
    buffer: ReplayBuffer, store: OwnStore, ring: Ring, batch_size: int, out: Out | None, info: Info
) -> TensorDictBase:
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
