"""Defines ``refresh``, which scores a rollout or a buffer with the current model.

To *score* steps is to compute their values and log-probabilities, and then to run a transform such
as GAE over them. A ``Ring`` is the steps of a buffer or rollout, as rows of time by *lanes*
(environments).
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.data import ReplayBuffer
from torchrl.envs import Transform

from torchrl_traj import compat
from torchrl_traj.checks import integer
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import DEFAULT_KEYS, STEPS_TO_NEXT, Keys, Path, checked_keys
from torchrl_traj.ring.read import put_mask
from torchrl_traj.ring.ring import Ring, rollout_ring
from torchrl_traj.scoring.model import Model, check_modules, device_of
from torchrl_traj.scoring.probe import mixes_steps
from torchrl_traj.scoring.recurrent import states_of, transformers_in
from torchrl_traj.scoring.scores import Scores, score, value_heads
from torchrl_traj.scoring.sequences import Order
from torchrl_traj.scoring.source import Source, read_transforms
from torchrl_traj.scoring.transform import (
    in_time_order,
    lacking_inputs,
    run_transform,
    score_outputs,
    transform_inputs,
)
from torchrl_traj.store.view import View, call_with_buffer, is_buffer, owner_of, viewing
from torchrl_traj.tensors import (
    Leaves,
    assemble,
    check_dtype,
    is_half,
    moved,
    require_time_dim,
    take_apart,
    time_dim_of,
)

Data = TypeVar("Data")
_CHUNK_SIZE = 65_536
_WHO = "refresh(sequences=True)"


class _Job(NamedTuple):
    """Holds the checked arguments of one ``refresh`` call."""

    actor: TensorDictModuleBase | None
    critic: TensorDictModuleBase | None
    transform: Transform | None
    chunk_size: int
    device: torch.device | None
    keys: Keys | None
    sequences: bool | None
    buffer_transforms: bool
    stores_states: bool = True  # Whether new recurrent states are among the results.

    def scores(self, source: Source, order: Order) -> Scores:
        heads = value_heads(self.critic, self.transform, source.ring.keys)
        return score(
            source,
            self.actor,
            self.critic,
            heads,
            order,
            sequences=self.sequences,
            chunk_size=self.chunk_size,
            stores_states=self.stores_states,
        )

    def transformed(
        self, work: TensorDictBase, ring: Ring, fresh: Collection[Path], laid_out: bool
    ) -> Leaves:
        """Runs the transform, and returns the entries that it wrote, on the ring's device."""
        assert self.transform is not None
        device = self.device or device_of(self.critic, self.actor) or ring.device
        work = work if work.device == device else work.to(device)
        written = run_transform(self.transform, work, ring.keys, fresh, laid_out)
        return {path: x.to(ring.device) for path, x in written.items()}


@torch.compiler.disable
def refresh(
    data: Data,
    *,
    actor: TensorDictModuleBase | None = None,
    critic: TensorDictModuleBase | None = None,
    transform: Transform | None = None,
    chunk_size: int = _CHUNK_SIZE,
    device: torch.device | str | None = None,
    keys: Keys | None = None,
    sequences: bool | None = None,
    buffer_transforms: bool = True,
) -> Data:
    """Scores every step with the current model, then runs ``transform`` over them in time order.

    It writes ``state_value`` and ``("next", "state_value")`` from the critic, the stored action's
    ``target_log_prob`` from the actor, and whatever the transform writes. The modules run without
    gradients, in eval mode. Masked steps get 0. Nothing is stored unless the whole call succeeds,
    and a buffer is locked during the call.

    Args:
        data: a rollout TensorDict, or any TorchRL replay buffer over a tensor storage.
        actor: a probabilistic TensorDict module. It may also be a module without a distribution,
            which reads the stored action and writes ``target_log_prob`` itself.
        critic: a TensorDict module that writes the value. It is run on a next observation only
            where that differs from the following step's observation.
        transform: a transform or function, such as ``GAETransform``. It gets ``[B, T]`` steps with
            the scalar entries and its ``in_keys``. A plain function declares no keys, so it gets a
            copy of every entry.
        chunk_size: the most steps that a module gets in one call.
        device: the device on which the transform runs. By default it is that of the modules.
        keys: the names of the entries. By default they are those of the ``TrajectoryBuffer``.
        sequences: how modules with memory are run. True runs them along each stored episode or part
            of one, in TorchRL's recurrent mode, and replaces the stored recurrent states. False
            scores each step from its stored state. None acts as True if a module has memory that no
            stored state holds. To find that out, each call tries a module of your own on a few of
            the steps.
        buffer_transforms: whether the buffer's own transforms are applied first, so that the
            modules and ``transform`` see the steps as the learner does. What those transforms
            rewrite is not stored.

    Returns:
        ``data``, updated in place.

    Example:
        >>> from torchrl.modules import ValueOperator
        >>> critic = ValueOperator(torch.nn.Linear(1, 1), in_keys=["observation"])
        >>> buffer = TrajectoryBuffer(100)
        >>> _ = buffer.extend(rollout(lanes=2, steps=5))
        >>> _ = refresh(buffer, critic=critic, transform=GAETransform(0.99, 0.95))
        >>> buffer.sample(8)["advantage"].shape
        torch.Size([8, 1])
    """
    if actor is None and critic is None and transform is None:
        raise ValueError("refresh has nothing to do: pass an actor, a critic or a transform.")
    check_modules(actor, critic)
    if transform is not None and not callable(transform):
        raise TypeError(
            f"transform must be callable, got {type(transform).__name__}. To run several "
            "transforms, put them in a Compose."
        )
    where = None if device is None else torch.device(device)
    sequences = checked_sequences(sequences)
    if not isinstance(buffer_transforms, bool):
        raise TypeError(f"buffer_transforms must be True or False, got {buffer_transforms!r}.")
    size, keys = integer("chunk_size", chunk_size), checked_keys(keys)
    job = _Job(actor, critic, transform, size, where, keys, sequences, buffer_transforms)
    if isinstance(data, TensorDictBase):
        with torch.no_grad():
            _refresh_rollout(data, job)
    elif is_buffer(data):
        if compat.ray_actor(data) is not None and not getattr(data, "has_gpu", False):
            job = job._replace(actor=_on_cpu(actor), critic=_on_cpu(critic))
        call_with_buffer(data, _refresh_buffer, job)
    else:
        raise TypeError(
            f"refresh needs a TensorDict or a replay buffer, got {type(data).__name__}."
        )
    return data


def checked_sequences(sequences: bool | None) -> bool | None:
    if not isinstance(sequences, bool | None):
        raise TypeError(f"sequences must be True, False or None, got {sequences!r}.")
    return sequences


def _on_cpu(module: TensorDictModuleBase | None) -> TensorDictModuleBase | None:
    """Returns the module if it is on the CPU, and otherwise a copy of it that is."""
    device = device_of(module)
    there = module is None or device is None or device.type == "cpu"
    return module if there else copy.deepcopy(module).cpu()  # type: ignore[union-attr]


def rollout_scores(
    data: TensorDictBase,
    time_dim: int,
    keys: Keys,
    chunk_size: int | None,
    sequences: bool | None,
    actor: TensorDictModuleBase | None = None,
    critic: TensorDictModuleBase | None = None,
) -> Leaves:
    """Returns the outputs of the actor or the critic for a rollout, without storing them.

    ``GAE`` and ``VTrace`` call this. By default, a module with memory runs along each episode.
    """
    check_modules(actor, critic)
    has_memory = bool(states_of(critic if actor is None else actor))
    if sequences is None and has_memory and STEPS_TO_NEXT not in data:
        sequences = True
    job = _Job(actor, critic, None, chunk_size or _CHUNK_SIZE, None, keys, sequences, False, False)
    return _score_rollout(data, job, time_dim)[0]


def _score_rollout(data: TensorDictBase, job: _Job, time_dim: int | None) -> tuple[Leaves, Ring]:
    """Returns the modules' results, shaped like ``data``, and the ring that was made of it."""
    batch = data.batch_size
    if not batch.numel():
        raise ValueError(f"There are no steps to score: the data has shape {list(batch)}.")
    # The following step's value serves as the next value only where their inputs are equal, so it
    # is safe to lay the lanes end to end as one.
    lined = data.unsqueeze(0) if not batch else data
    dim, last = time_dim_of(lined, time_dim) or 0, lined.ndim - 1
    leaves, groups, _ = take_apart(lined.transpose(dim, last) if dim != last else lined)
    flat = {path: x.reshape(batch.numel(), 1, *x.shape[last + 1 :]) for path, x in leaves.items()}
    ring = rollout_ring(flat, groups, job.keys or DEFAULT_KEYS)
    order = _order_of(ring)
    try:
        order = order._replace(steps_per_lane=batch[require_time_dim(data, _WHO, time_dim)])
    except ValueError as error:
        order = Order(fault=order.fault or error)
    source, written = Source(ring), {}
    # Only ``GAE`` and ``VTrace`` take this path.
    if not job.stores_states and job.critic is not None and job.sequences is None:
        heads = value_heads(job.critic, None, ring.keys)
        if not transformers_in(job.critic):
            model = Model(source, None, job.critic, heads, sequences=False)
            if mixes_steps(model):
                return _values_in_batch_shape(model, data), ring
            job = job._replace(sequences=False)
    scores = job.scores(source, order)
    if scores.unscored is not None:
        raise ValueError(
            f"{int(scores.unscored.sum())} steps belong to episodes that began before this data. A "
            "module with memory needs those episodes from their start, or a stored recurrent "
            "state. To store the state, run the recurrent module in the collector's policy, with "
            "its make_tensordict_primer() on the environment. Or collect whole episodes. Or "
            "refresh a buffer, which leaves such steps unscored."
        )
    shape = list(lined.shape)
    shape[dim], shape[last] = shape[last], shape[dim]
    for path, x in scores.leaves.items():
        x = _widened(x).reshape(*shape, *x.shape[1:]).transpose(dim, last)
        written[path] = x if batch else x[0]
    return written, ring


def _values_in_batch_shape(model: Model, data: TensorDictBase) -> Leaves:
    """Calls the critic on the data in its own batch shape, for the values and the next values.

    TorchRL's estimators do the same, and a critic that itself runs along a batch dimension relies
    on it.
    """
    leaves = take_apart(data)[0]
    values: Leaves = {}
    own = {path: path for path in model.heads}
    for inputs, names in ((model.inputs, own), (model.next_inputs, model.heads)):
        given = {name: leaves[path].clone() for name, path in inputs.items() if path is not None}
        with model.evaluating():
            found = model(given, data.batch_size)
        values |= {
            names[path]: _widened(moved(x, model.source.ring.device)) for path, x in found.items()
        }
    return values


def _refresh_rollout(data: TensorDictBase, job: _Job) -> None:
    keys, batch, leaves = job.keys or DEFAULT_KEYS, data.batch_size, take_apart(data)[0]
    written, ring = _score_rollout(data, job, None)
    if job.transform is not None:
        work = data.copy()
        compat.set_entries(work, written.items())
        shapes = {path: x.shape[len(batch) :] for path, x in (leaves | written).items()}
        needed = {*transform_inputs(job.transform, shapes, keys), *ring.table.rule_paths}
        work = work.exclude(*(shapes.keys() - needed))
        results = job.transformed(work, ring, written, laid_out=False)
        written |= {path: x if path in leaves else _widened(x) for path, x in results.items()}
    compat.set_entries(data, written.items())


def _refresh_buffer(buffer: ReplayBuffer, job: _Job) -> None:
    ours = owner_of(buffer.storage) is not None
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        # Our own buffer never prefetches.
        nullcontext() if ours else compat.without_prefetched(buffer),
        viewing(buffer, job.keys, "refresh", attach=True) as view,
    ):
        ring, table = view.ring, view.ring.table
        assert view.store is not None
        view.store.check_links()
        parts = read_transforms(buffer, ring.keys) if job.buffer_transforms else ()
        source = Source(ring, parts, is_buffer=True)
        scores = job.scores(source, _order_of(ring))
        grid = (ring.length, ring.lanes)
        written = {path: x.unflatten(0, grid) for path, x in scores.leaves.items()}
        written = {path: x if table.has(path) else _widened(x) for path, x in written.items()}
        orphans = unscored = None if scores.unscored is None else scores.unscored.view(grid)
        results: Leaves = {}
        if job.transform is not None:
            fresh = {*written, *source.changed}
            if (lacking := lacking_inputs(view, job.transform, fresh)) is not None:
                unscored = lacking.view(grid) | (False if unscored is None else unscored)
            leaves = in_time_order(view, source, written, job.transform)
            if unscored is not None:
                put_mask(leaves, table.mask_path, ~unscored)
            leaves = {path: x.transpose(0, 1) for path, x in leaves.items()}
            work = assemble(
                leaves, source.groups, grid[::-1], ring.device, timed=True, lookup=table.lookup
            )
            results = job.transformed(work, ring, fresh, laid_out=True)
            unstored = source.changed - written.keys() - score_outputs(job.transform, ring.keys)
            results = {p: x.transpose(0, 1) for p, x in results.items() if p not in unstored}
        # The modules' results are kept even at steps where the transform lacked another input.
        kept = {path: x for path, x in written.items() if path not in results}
        scored = _ready_to_store(kept, view, job, orphans) | _ready_to_store(
            results, view, job, unscored
        )
        view.store.put(scored, refreshing=True, unscored=unscored)
    compat.wake_waiters(buffer)


def _ready_to_store(written: Leaves, view: View, job: _Job, unscored: Tensor | None) -> Leaves:
    """Returns the results as they will be stored, with NaN as the scores of ``unscored`` steps.

    Raises if an existing column's dtype cannot hold a result exactly.
    """
    assert view.store is not None
    table, keys, result = view.ring.table, view.ring.keys, {}
    heads = value_heads(job.critic, job.transform, keys)
    scores = {*heads, *heads.values(), *view.store.stale, *score_outputs(job.transform, keys)}
    widened = view.store.columns_to_widen(table, written)
    for path, x in written.items():
        if not table.has(path):
            x = _widened(x)
        elif path not in widened:
            check_dtype(path, x, table.template(path))
        if (
            unscored is not None
            and x.is_floating_point()
            and (path in scores or not table.has(path))
        ):
            x = x.masked_fill(with_rank(unscored, x.ndim), math.nan)
        result[path] = x
    return result


def _widened(x: Tensor) -> Tensor:
    """Converts half precision to float32, since it would lose most of an advantage's digits.

    Modules return half precision under autocast, for example.
    """
    return x.float() if is_half(x.dtype) else x


def _order_of(ring: Ring) -> Order:
    """Returns the ring's ``Order``, which has an error if its steps are n-step transitions."""
    if not ring.table.has(STEPS_TO_NEXT):
        return Order()
    fault = (
        "A module that runs along sequences needs one-step transitions, but the data has "
        "'steps_to_next_obs', which marks n-step ones. Score the steps before they are combined."
    )
    return Order(fault=ValueError(fault))
