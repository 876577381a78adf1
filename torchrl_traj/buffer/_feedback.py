"""What a learner gives back about the steps of a batch: priorities, and entries to store."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.buffer._core import Core
from torchrl_traj.kernels import plain
from torchrl_traj.samplers import has_own_priorities, is_prioritized, update_at, update_from_batch
from torchrl_traj.schema import (
    BURN_IN_MASK,
    CUT_KEY,
    END_FLAGS,
    ENDPOINT,
    EPISODE_START,
    FLAG_FIELDS,
    INDEX,
    INDEX_SERIAL,
    STEPS_TO_NEXT,
    WEIGHT,
    Key,
    Leaves,
    Path,
    as_path,
    check_dtype,
    moved,
    path_of,
    show,
    take_apart,
    under,
)
from torchrl_traj.store import Write
from torchrl_traj.timeline import Table


class Feedback(Core):
    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Sets the priorities of a sampled batch's steps from its ``td_error``.

        With our samplers, it skips masked steps, those overwritten since the draw, and errors
        that are not finite. A step that occurs twice gets the greater priority.
        """
        if not is_prioritized(sampler := compat.parts(self)[0]):
            return super().update_tensordict_priority(data)
        with self._store.locked():
            update_from_batch(sampler, self._store, data, self.priority_key)

    def update_priority(self, index: Tensor | tuple[Tensor, ...], priority: Tensor) -> None:
        """Sets the priorities at ``[..., 2]`` (row, lane) places, whichever steps lie there now."""
        with self._store.locked():
            if is_prioritized(self.sampler):
                update_at(self.sampler, self._store, index, priority)
            else:
                super().update_priority(index, priority)

    def _prioritize_write(self, write: Write, index: Tensor) -> None:
        """Takes priorities from the errors of steps that were just written, under the lock."""
        sampler, path = self.sampler, as_path(self.priority_key)
        if path in write.leaves:
            errors = write.grid(path).reshape(len(index), -1)
            if has_own_priorities(sampler):
                self.update_priority(index, errors.amax(1))
            elif is_prioritized(sampler) and sampler.by is None:
                update_at(sampler, self._store, index, errors)

    @torch.compiler.disable
    def write_back(self, batch: TensorDictBase, *keys: Key) -> None:
        """Stores entries of a sampled batch at its steps: a latent, say, or a recurrent state.

        It skips masked steps, burn-in included, and those overwritten since the draw. Of a step
        that occurs twice, the last occurrence counts. A new column reads NaN, or 0, elsewhere, and
        writes may leave it out.

        Example:
            >>> buffer = TrajectoryBuffer(100)
            >>> _ = buffer.extend(rollout(lanes=1, steps=1))
            >>> buffer.write_back(buffer.sample(1).set("latent", torch.full([1], 7.0)), "latent")
            >>> _ = buffer.add(rollout(lanes=1, steps=2)[:, 1])
            >>> buffer["latent"]
            tensor([[7., nan]])
        """
        if not isinstance(batch, TensorDictBase) or not keys:
            raise TypeError(
                "Call write_back(batch, *keys), with a sampled batch and some of its keys."
            )
        with self._store.locked():
            ring = self._store.ring(one_step=True)
            values = _entries(
                batch, [as_path(key) for key in keys], ring.table, self._n_step is not None
            )
            if not ring.size or not batch.batch_size.numel():
                return
            serials, mask = ring.named_by(batch, "write_back")
            steps = serials - ring.head.serial * ring.lanes
            held = (steps >= 0) & (steps < ring.size)
            places = (held if mask is None else held & mask).nonzero().view(-1)
            steps, order = steps[places].sort(stable=True)
            last = steps != torch.cat([steps[1:], steps.new_full([1], -1)])[: len(steps)]
            places = places[order[last]]
            for path, x in values.items():
                rows = plain.indexable(moved(x, ring.device)).reshape(
                    len(held), *x.shape[batch.ndim :]
                )
                values[path] = rows[places].view(x.dtype)
            self._store.put(values, ring.cells(steps[last]))


def _entries(batch: TensorDictBase, keys: list[Path], table: Table, n_step: bool) -> Leaves:
    """The tensors of ``batch`` that ``keys`` name. Raises if one is not a step's own to keep."""
    leaves = take_apart(batch)[0]
    for key in keys:
        if not under(leaves, [key]):
            raise KeyError(f"The batch has no tensor {show(key)}. Set it first.")
    values = {path: leaves[path].detach() for path in under(leaves, keys)}
    flags = {path_of(table.keys, field) for field in FLAG_FIELDS} | {*table.flag_paths.values()}
    flags |= {CUT_KEY, BURN_IN_MASK, EPISODE_START}
    looks_ahead = STEPS_TO_NEXT in leaves or (n_step and batch.ndim == 1)  # Slices are one-step.
    for path, x in values.items():
        if path in flags or (path[0] == "next" and path[-1] in END_FLAGS):
            fault = "is a flag, which decides where episodes end. To edit one, use set_at_"
        elif path in (INDEX, INDEX_SERIAL, WEIGHT, STEPS_TO_NEXT, ENDPOINT):
            fault = "describes the draw, not the step. Leave it out"
        elif path[0] == "next" and looks_ahead:
            fault = "belongs to the endpoint of an n-step batch. Use a key outside 'next'"
        else:
            if table.has(path):
                check_dtype(path, x, table.like(path))
            continue
        raise ValueError(f"write_back cannot store {show(path)}: it {fault}.")
    return values
