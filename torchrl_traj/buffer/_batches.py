"""The way from drawn steps to the batch that a ``TrajectoryBuffer`` hands out."""

from __future__ import annotations

from functools import partial

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.buffer._stock_transforms import transformed
from torchrl_traj.kernels import integers
from torchrl_traj.samplers import is_ours
from torchrl_traj.schema import Keys, lending_keys
from torchrl_traj.timeline import Draw, Lookahead, Request, Ring
from torchrl_traj.transforms import AlongTime, parts_of
from torchrl_traj.windows import lookahead

_LARGEST = (1 << 63) - 1
_CPU = torch.device("cpu")


def gather(buffer: ReplayBuffer, ring: Ring, draw: Draw, sampled: bool = True) -> TensorDictBase:
    """The batch at ``draw``, under the lock. A ``sampled`` one has n-step, goals and index."""
    request, draw, ahead = prepare_read(buffer, ring, draw, sampled)
    change = None
    if request.targets and buffer._relabeller is not None:
        change = partial(buffer._relabeller, ring, draw.steps, ahead if request.n_step else None)
    pin = compat.pins_memory(buffer) and ring.device == _CPU
    return ring.plan(request).batch(ring.head, draw, ahead, pin, change)


def prepare_read(
    buffer: ReplayBuffer, ring: Ring, draw: Draw, sampled: bool = True
) -> tuple[Request, Draw, Lookahead]:
    """What a buffer's batch has; the draw, with a seed for any goals; and how far it looks."""
    sliced = draw.roles is not None
    n_step = buffer._n_step if sampled and not sliced else None
    request = Request(
        n_step=n_step is not None,
        masks=n_step is not None or bool(ring.table.windows),
        checks=draw.unchecked,
        sliced=sliced,
        indexed=sampled,
        targets=buffer._store.settings.targets if sampled else (),
        weighted=draw.odds is not None,
    )
    table = ring.table
    if sampled and (sliced or table.rebuilt or request.targets or (n_step and n_step.n > 1)):
        buffer._store.check_links()
    if request.targets:
        draw = draw._replace(seed=integers(_LARGEST, 1, compat.generator_of(buffer), ring.device))
    return request, draw, lookahead(n_step)


def only_reads(buffer: ReplayBuffer) -> bool:
    """Whether a buffer's batch is just what a read gives at the steps that our sampler draws."""
    changes_batches = buffer._relabeller is not None or buffer._tracks_generations
    return is_ours(compat.sampler_of(buffer)) and not changes_batches and compat.is_bare(buffer)


def deliver(buffer: ReplayBuffer, batch: TensorDictBase, along_time: bool = True) -> TensorDictBase:
    """Collates, transforms and pins a batch, outside the lock."""
    batch = compat.collated(buffer, batch)
    if compat.has_transforms(compat.transform_of(buffer)):
        batch = run_transforms(buffer, batch, along_time)
    pin = compat.pins_memory(buffer) and getattr(batch, "device", _CPU) == _CPU
    return batch.pin_memory() if pin else batch


def run_transforms(buffer: ReplayBuffer, batch: TensorDictBase, along_time: bool) -> TensorDictBase:
    """Without ``along_time``, the estimators are left out: the batch is in no order of time."""
    keys: Keys = buffer._store.settings.keys
    with lending_keys(keys):
        for part in parts_of(buffer.transform):
            if along_time or not isinstance(part, AlongTime):
                batch = transformed(part, batch, keys)
    return batch
