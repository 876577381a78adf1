"""Turns drawn steps into the batch that a ``TrajectoryBuffer`` returns.

There are two stages. ``gather`` reads the steps while the store is locked, and ``deliver`` runs the
transforms after the lock is released. ``draw_stock`` draws and reads for TorchRL's own (*stock*)
samplers. A ``Ring`` is the steps held at one moment, and a ``Plan`` says how to read a batch from
it.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import RandomSampler, ReplayBuffer, SliceSampler
from torchrl.data.replay_buffers import Transition
from torchrl.envs import Transform
from torchrl.envs.transforms import (
    ActionChunkTransform,
    BinarizeReward,
    BurnInTransform,
    ClipTransform,
    RewardClipping,
    RewardScaling,
    SignTransform,
)

from torchrl_traj import compat
from torchrl_traj.buffer.out import Out
from torchrl_traj.checks import MOST_BATCH, integer
from torchrl_traj.kernels.backends import before_call
from torchrl_traj.kernels.jobs import Draw, Lookahead
from torchrl_traj.kernels.operands import DONE, integers
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import BURN_IN_MASK, INDEX, WEIGHT, Key, Keys, as_path, path_of, using_keys
from torchrl_traj.ring.read import Plan, Request, put_mask, replaced_by_draw
from torchrl_traj.ring.ring import Ring
from torchrl_traj.samplers.base import is_ours, require_steps, reseed_in_worker
from torchrl_traj.skipping import mask_skipped
from torchrl_traj.store.base import drawable_steps
from torchrl_traj.store.own import OwnStore
from torchrl_traj.tensors import moved
from torchrl_traj.transforms import AlongTime, parts_of
from torchrl_traj.windows.ahead import lookahead


def transformed(part: Transform, batch: TensorDictBase, keys: Keys) -> TensorDictBase:
    """Returns ``part(batch)``, corrected for padding where the transform needs that.

    TorchRL's ``BurnInTransform`` and ``ActionChunkTransform`` run along slices, but do not know
    that a slice can have padding.
    """
    if not isinstance(part, (ActionChunkTransform, BurnInTransform)) or BURN_IN_MASK not in batch:
        return part(batch)
    if isinstance(part, BurnInTransform):
        # Padding before a slice's first real step must not affect the recurrent state. So where the
        # first step after the burn-in is ``is_init``, restore the state that was stored for it.
        first = batch[:, part.burn_in].clone()
        opens = first.get(path_of(keys, "is_init")).view(len(first), -1).any(1)
        batch = part(batch)
        for key in part.out_keys:
            state = batch.get(key)[:, 0]
            stored = first.get(key, torch.zeros_like(state))
            state.copy_(stored.where(with_rank(opens, state.ndim), state))
        return batch
    mask = batch.get(path_of(keys, "mask")).view(*batch.shape, -1).any(-1)
    real = torch.nn.functional.pad(mask | batch.get(BURN_IN_MASK), (0, part.chunk_size - 1))
    batch = part(batch)
    padding = batch.get(part.pad_key)
    return batch.set(
        part.pad_key, padding | with_rank(~real.unfold(1, part.chunk_size, 1), padding.ndim)
    )


Info = dict[Key, Any]  # the info dict that a TorchRL sampler returns with its indices
_LARGEST = (1 << 63) - 1
_CPU = torch.device("cpu")
_REWARD_TRANSFORMS = BinarizeReward, ClipTransform, RewardClipping, RewardScaling, SignTransform


def gather(
    buffer: ReplayBuffer,
    store: OwnStore,
    ring: Ring,
    draw: Draw,
    sampled: bool = True,
    out: Out | None = None,
) -> TensorDictBase:
    """Reads the batch at the steps of ``draw``. The store must be locked.

    If ``sampled`` is True, the batch has n-step returns, goals and an index, and the steps that
    ``Keys.skip`` flags are masked. With an ``out``, the result is either ``out.data``, filled, or a
    new batch that ``deliver`` will copy into it.
    """
    batch = _read(buffer, store, ring, draw, sampled, out)
    if sampled and ring.keys.skip is not None:
        mask_skipped(batch, ring.keys, is_sliced=draw.roles is not None)
    return batch


def _read(
    buffer: ReplayBuffer, store: OwnStore, ring: Ring, draw: Draw, sampled: bool, out: Out | None
) -> TensorDictBase:
    """Does the read of ``gather``, straight into ``out`` if nothing will change the batch later."""
    plan, draw, ahead = prepare_read(buffer, store, ring, draw, sampled)
    request, change = plan.request, None
    if request.targets and store.settings.relabeller is not None:
        change = partial(
            store.settings.relabeller, ring, draw.steps, ahead if request.n_step else None
        )
    elif out is not None and ring.keys.skip is None and not compat.changes_batches(buffer):
        if out.read_directly(ring, plan, draw, ahead):
            return out.data
        plan = ring.plan(request._replace(only=out.form.wanted))
    pin = out is None and compat.pins_memory(buffer) and ring.device == _CPU
    return plan.batch(ring.head, draw, ahead, pin, change)


def prepare_read(
    buffer: ReplayBuffer, store: OwnStore, ring: Ring, draw: Draw, sampled: bool = True
) -> tuple[Plan, Draw, Lookahead]:
    """Returns the plan of a read, the draw with a seed for any goals, and the n-step settings."""
    table, sliced, weighted = ring.table, draw.roles is not None, draw.probabilities is not None
    n_step = buffer.n_step if sampled and not sliced else None
    targets = store.settings.targets if sampled else ()
    if sampled and (sliced or table.rebuilt or targets or (n_step and n_step.n > 1)):
        store.check_links()

    def make_plan() -> Plan:
        request = Request(
            n_step=n_step is not None,
            sums=store.settings.sums,
            masks=n_step is not None or bool(table.windows),
            checks=draw.unchecked,
            sliced=sliced,
            indexed=sampled,
            targets=targets,
            weighted=weighted,
        )
        return ring.plan(request)

    # Cache the plan under the few values that decide its request. Building the request and looking
    # that up would take longer.
    plan = table.derived(
        (Plan, n_step is None, draw.unchecked, sliced, sampled, weighted), make_plan
    )
    if targets:
        draw = draw._replace(seed=integers(_LARGEST, 1, compat.generator_of(buffer), ring.device))
    return plan, draw, lookahead(n_step)


def only_reads(buffer: ReplayBuffer, store: OwnStore) -> bool:
    """Returns whether the buffer has one of our samplers, and does nothing to a batch once read."""
    adds_entries = store.settings.relabeller is not None or store.tracks_generations
    adds_entries = adds_entries or store.settings.keys.skip is not None
    is_changed = adds_entries or compat.changes_batches(buffer) or compat.pins_memory(buffer)
    return is_ours(compat.sampler_of(buffer)) and not is_changed


def deliver(
    buffer: ReplayBuffer,
    keys: Keys,
    batch: TensorDictBase,
    along_time: bool = True,
    out: Out | None = None,
) -> TensorDictBase:
    """Collates and transforms a batch, and then pins it or copies it to ``out`` if asked to.

    It is called after the store's lock has been released.
    """
    if out is not None and batch is out.data:
        return batch
    batch = compat.collated(buffer, batch)
    if compat.has_transforms(buffer):
        batch = run_transforms(buffer, keys, batch, along_time)
    if out is not None:
        return out.copy_from(batch)
    pin = compat.pins_memory(buffer) and getattr(batch, "device", _CPU) == _CPU
    return batch.pin_memory() if pin else batch


def run_transforms(
    buffer: ReplayBuffer, keys: Keys, batch: TensorDictBase, along_time: bool
) -> TensorDictBase:
    """Runs the buffer's transforms on a batch, and lends them the buffer's ``keys``.

    ``along_time=False`` says that the batch is not in time order, so the transforms that work along
    time, such as the estimators, are left out.
    """
    with using_keys(keys):
        for part in parts_of(buffer.transform):
            if along_time and buffer.n_step is not None:
                _check_suits_sums(part, keys, buffer.n_step.n)
            if along_time or not isinstance(part, AlongTime):
                batch = transformed(part, batch, keys)
    return batch


def _check_suits_sums(part: Transform, keys: Keys, n: int) -> None:
    """Raises for a TorchRL reward transform that does not commute with the n-step sum."""
    if n == 1 or not isinstance(part, _REWARD_TRANSFORMS):
        return
    only_scales = isinstance(part, RewardScaling) and not part.loc.any()
    reward = path_of(keys, "reward")
    if not only_scales and any(as_path(key) in (reward, reward[1:]) for key in part.in_keys):
        raise ValueError(
            f"The buffer's {type(part).__name__} would be applied to n-step sums of rewards, and "
            "not to each reward. Put it on the environment instead. If you do mean to change the "
            "sums, use a function of your own as the transform."
        )


def draw_stock(
    buffer: ReplayBuffer, store: OwnStore, batch_size: int, out: Out | None = None
) -> tuple[TensorDictBase, Info]:
    """Draws with one of TorchRL's samplers, and returns the batch and its info.

    Those samplers know nothing of masks, cut links or ``max_rollouts``, so any step that they
    should not have drawn is masked in the batch. The store must be locked.
    """
    sampler, options = buffer.sampler, compat.options(buffer)
    ring, batch_size = store.ring(), integer("batch_size", batch_size, most=MOST_BATCH)
    require_steps(ring)
    before_call(ring.device, "sample")
    if store.stale and store.unscored(ring) is not None:
        drawable_steps(store, ring, "raise", training=True)
    reseed_in_worker(options["generator"])
    compat.lend_generator(buffer, ring.device)
    info: Info = {}
    # The storage can have rows that the buffer does not hold: those that ``max_rollouts`` dropped,
    # and those left by an interrupted write.
    has_dropped_rows = ring.length < min(store.counters.next_row, ring.table.rows)
    if type(sampler) is RandomSampler and has_dropped_rows:
        index = ring.index(
            integers(ring.size, batch_size, options["generator"], ring.device)
        ).unbind(-1)
    else:
        index, info = sampler.sample(store.storage, batch_size)
    if options["sample_unit"] is not None:
        index, info = options["sample_unit"].expand(index, info, store.storage)
    parts = index if isinstance(index, tuple) else index.unbind(-1)
    row, lane = [torch.as_tensor(part, device=ring.device).long() for part in parts]
    steps = ring.checked_steps(row, lane)
    row, lane = row % ring.table.rows, lane % ring.lanes

    dropped = store.settings.max_rollouts or has_dropped_rows
    checks = bool(dropped or not ring.all_usable or buffer.n_step or ring.table.windows)
    by_copy = out and out._replace(by_copy=True)
    data = _read(buffer, store, ring, Draw(steps, unchecked=checks), sampled=True, out=by_copy)
    data.set(INDEX, torch.stack([row, lane], -1))
    for key, value in info.items():
        value = torch.as_tensor(value, device=ring.device)
        if checks and as_path(key) == ring.table.mask_path:
            value = value & with_rank(ring.usable(steps), value.ndim)
        if as_path(key) == WEIGHT and ring.table.has(WEIGHT):
            raise replaced_by_draw(WEIGHT)
        data.set(key, value.expand(data.shape) if not value.ndim else value)
    has_long_units = not isinstance(options["sample_unit"], Transition | None)
    is_sliced = isinstance(sampler, SliceSampler) or has_long_units
    if is_sliced:
        store.check_links()
        _mask_beyond_missing_links(data, ring, steps, info)
    mask_skipped(data, ring.keys, is_sliced)
    return compat.name_sample(sampler, data), info | {"index": (row, lane)}


def _mask_beyond_missing_links(data: TensorDictBase, ring: Ring, steps: Tensor, info: Info) -> None:
    """Masks the rest of each slice from the first step that does not follow on from the one before.

    The slices lie end to end, as TorchRL's samplers give them. A slice may pass a done step without
    being masked, because the flags in the batch show that boundary.
    """
    held, flat = ring.held(), steps.reshape(-1)
    opens = flat != flat.roll(1) + ring.lanes
    # TorchRL marks the last step of each slice as truncated.
    if (ends := info.get(("next", "truncated"))) is not None:
        opens |= moved(ends, ring.device).reshape(len(flat), -1).any(1).roll(1)
    breaks = ~opens & (held.age(flat) == 0) & ~held.marked(flat.roll(1), DONE)
    places = torch.arange(len(flat), device=ring.device)
    last_break, opening = [places.where(x, -1).cummax(0).values for x in (breaks, opens)]
    path = ring.table.mask_path
    leaves = {path: data[path]} if path in data else {}
    put_mask(leaves, path, (last_break <= opening).view(steps.shape))
    data.set(path, leaves[path])
