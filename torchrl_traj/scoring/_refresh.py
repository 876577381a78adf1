"""Re-scoring stored steps with the current model."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.data import ReplayBuffer
from torchrl.envs import Transform

from torchrl_traj import compat
from torchrl_traj._checks import whole
from torchrl_traj.schema import (
    DEFAULT_KEYS,
    STEPS_TO_NEXT,
    Keys,
    Leaves,
    Path,
    as_path,
    assemble,
    checked_keys,
    differs,
    flag_paths,
    handing,
    overlaid,
    paths_of,
    show,
    take_apart,
    time_dim_of,
    under,
)
from torchrl_traj.scoring._steps import Scorer, check_modules, device_of
from torchrl_traj.store import View, at_home, is_buffer, owner_of, viewing
from torchrl_traj.timeline import Ring, rollout_ring
from torchrl_traj.transforms import ScoreTransform, fields_read, parts_of

Data = TypeVar("Data")


class _Job(NamedTuple):
    actor: TensorDictModuleBase | None
    critic: TensorDictModuleBase | None
    transform: Transform | None
    chunk_size: int
    device: torch.device | None
    keys: Keys | None

    def scores(self, ring: Ring) -> Leaves:
        scorer = Scorer(ring, self.chunk_size)
        scores = {} if self.critic is None else scorer.values(self.critic)
        return scores if self.actor is None else scores | scorer.log_probs(self.actor)


@torch.compiler.disable
def refresh(
    data: Data,
    *,
    actor: TensorDictModuleBase | None = None,
    critic: TensorDictModuleBase | None = None,
    transform: Transform | None = None,
    chunk_size: int = 65_536,
    device: torch.device | str | None = None,
    keys: Keys | None = None,
) -> Data:
    """Scores every step with the current model, then runs ``transform`` over them in time order.

    It writes ``state_value`` and ``("next", "state_value")`` from the critic, ``target_log_prob``
    of the stored action from the actor, and whatever the transform writes. Modules run without
    gradients, in eval mode, on their stored recurrent state. Masked steps get 0. Nothing is stored
    unless all of it succeeds. A buffer is locked meanwhile, and its own transforms do not run.

    Args:
        data: a rollout TensorDict, or any TorchRL replay buffer over a tensor storage.
        actor: a probabilistic TensorDict module.
        critic: a TensorDict module. It sees a next observation only where that is not the
            following step's own.
        transform: gets ``[B, T]`` steps with the scalar columns and its ``in_keys``. A bare
            function declares no keys, so it gets a copy of every column.
        chunk_size: the most steps that a module sees at once.
        device: where the transform runs; by default where the modules are.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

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
        raise TypeError(f"transform must be callable, got {type(transform).__name__}. Use Compose.")
    where = None if device is None else torch.device(device)
    job = _Job(actor, critic, transform, whole("chunk_size", chunk_size), where, checked_keys(keys))
    if isinstance(data, TensorDictBase):
        with torch.no_grad():
            _refresh_rollout(data, job)
    elif is_buffer(data):
        if compat.ray_actor(data) is not None and not getattr(data, "has_gpu", False):
            job = job._replace(actor=_on_cpu(actor), critic=_on_cpu(critic))
        at_home(data, _refresh_buffer, job)
    else:
        raise TypeError(
            f"refresh needs a TensorDict or a replay buffer, got {type(data).__name__}."
        )
    return data


def _on_cpu(module: TensorDictModuleBase | None) -> TensorDictModuleBase | None:
    device = device_of(module)
    there = module is None or device is None or device.type == "cpu"
    return module if there else copy.deepcopy(module).cpu()  # type: ignore[union-attr]


def _refresh_rollout(data: TensorDictBase, job: _Job) -> None:
    keys, batch = job.keys or DEFAULT_KEYS, data.batch_size
    if not batch.numel():
        raise ValueError(f"refresh got no steps: the data has shape {list(batch)}.")
    leaves, groups, _ = take_apart(data)
    # V' is reused by equal inputs alone, so the lanes may lie end to end as one.
    lined = data.unsqueeze(0) if not batch else data
    dim, last = time_dim_of(lined) or 0, lined.ndim - 1
    lined = lined.transpose(dim, last) if dim != last else lined
    flat = {p: x.flatten(0, last).unsqueeze(1) for p, x in take_apart(lined)[0].items()}
    ring = rollout_ring(flat, groups, keys)
    written = {}
    for path, x in job.scores(ring).items():
        x = x.view(lined.shape + x.shape[1:]).transpose(dim, last)
        written[path] = x if batch else x[0]
    if job.transform is not None:
        work = data.copy()
        for path, x in written.items():
            work.set(path, x)
        leaves |= written
        needed = _transform_inputs(
            job.transform, {p: x.shape[len(batch) :] for p, x in leaves.items()}, keys
        )
        if len(needed) < len(leaves):
            work = work.select(*needed)
        written |= _run_transform(job, work, keys, ring.device, laid_out=False)
    compat.set_entries(data, written.items())


def _refresh_buffer(buffer: ReplayBuffer, job: _Job) -> None:
    ours = owner_of(buffer.storage) is not None
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        nullcontext() if ours else compat.without_prefetched(buffer),  # Ours takes its own back.
        viewing(buffer, job.keys, "refresh", attach=True) as view,
    ):
        ring = view.ring
        written = {
            p: x.unflatten(0, (ring.length, ring.lanes)) for p, x in job.scores(ring).items()
        }
        if job.transform is not None:
            results = _run_transform(
                job, _in_time_order(view, written, job), ring.keys, ring.device, laid_out=True
            )
            written |= {path: x.transpose(0, 1) for path, x in results.items()}
        assert view.store is not None
        view.store.put(written, refreshing=True)
    compat.wake_waiters(buffer)


def _in_time_order(view: View, scores: Leaves, job: _Job) -> TensorDictBase:
    """What the transform reads, as ``[B, T]`` views of time-major copies."""
    ring, table = view.ring, view.ring.table
    shapes: dict[Path, torch.Size | None] = {p: table.like(p).shape[2:] for p in table.stored}
    shapes |= dict.fromkeys(table.windows) | {path: x.shape[2:] for path, x in scores.items()}
    needed = _transform_inputs(job.transform, shapes, ring.keys)
    leaves = {path: scores[path] for path in needed if path in scores}
    for path in needed:
        if path in table.leaves and path not in scores:
            leaves[path] = torch.cat([table.leaves[path][rows] for _, rows in ring.runs()])
    if rebuilt := [path for path in needed if path not in leaves]:
        leaves |= ring.read(ring.grid(), rebuilt)
    view.annotate(leaves)
    leaves = {path: x.transpose(0, 1) for path, x in leaves.items()}
    return assemble(leaves, table.groups, (ring.lanes, ring.length), ring.device, timed=True)


def _transform_inputs(
    transform: Transform | None, shapes: Mapping[Path, torch.Size | None], keys: Keys
) -> list[Path]:
    """Which entries a transform gets, given their shapes a step (None for windows)."""
    wanted = [STEPS_TO_NEXT]
    for part in parts_of(transform):
        if isinstance(part, ScoreTransform):
            names = overlaid(keys, part.keys)
            read = [
                path for field in (*fields_read(part), "value") for path in paths_of(names, field)
            ]
            wanted += flag_paths(names, shapes.__contains__).values()
        elif getattr(part, "in_keys", None):
            read = [as_path(key) for key in part.in_keys]
            wanted += [
                p for p, shape in shapes.items() if shape is not None and math.prod(shape) == 1
            ]
        else:
            return list(shapes)
        wanted += read + [("next", *path) for path in read]
    return under(shapes, wanted)


def _run_transform(
    job: _Job, work: TensorDictBase, keys: Keys, home: torch.device, laid_out: bool
) -> Leaves:
    """The entries that the transform wrote, back on the ``home`` device."""
    device = job.device or device_of(job.critic, job.actor) or home
    work = work if work.device == device else work.to(device)
    before = {path: (x, compat.tensor_version(x)) for path, x in take_apart(work)[0].items()}
    behavior = {p: before[p][0].clone() for p in under(before, paths_of(keys, "action_log_prob"))}
    assert job.transform is not None
    with handing(keys, laid_out):
        result = job.transform(work)
    result = work if result is None else result
    if not isinstance(result, TensorDictBase) or result.batch_size != work.batch_size:
        found = list(result.shape) if hasattr(result, "shape") else type(result).__name__
        raise ValueError(f"transform must return a TensorDict of {list(work.shape)}, got {found}.")
    written = {
        path: x.detach().to(home)
        for path, x in take_apart(result)[0].items()
        if path not in before
        or x is not before[path][0]
        or compat.tensor_version(x) != before[path][1]
    }
    for path, kept in behavior.items():
        if differs(written.pop(path, kept).reshape(1, -1).to(kept), kept.reshape(1, -1)):
            raise ValueError(f"The transform changed {show(path)}, which refresh never overwrites.")
    return written
