"""Running an actor and a critic over the steps of a ring, a chunk at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode

from torchrl_traj.ring._columns import Leaves, assemble, differs, take_apart, under
from torchrl_traj.ring._keys import Path, as_path, named, path_of, paths_of, show
from torchrl_traj.ring._ring import Ring
from torchrl_traj.windows._reader import Reader

_IS_INIT = "is_init"  # Recurrent modules read it; where it is not stored, it is False.
_CPU_ROWS = 8192  # More rows at once only push a module's activations out of the cache.


def device_of(*modules: Any) -> torch.device | None:
    for module in modules:
        if isinstance(module, nn.Module):
            for tensor in itertools.chain(module.parameters(), module.buffers()):
                return tensor.device
    return None


def check_modules(actor: Any, critic: Any) -> None:
    if critic is not None and not hasattr(critic, "in_keys"):
        raise TypeError(
            f"critic must be a TensorDict module, got {type(critic).__name__}. Wrap it: "
            'ValueOperator(network, in_keys=["observation"]).'
        )
    if actor is not None and not (hasattr(actor, "get_dist") and hasattr(actor, "in_keys")):
        raise TypeError(
            f"actor must be probabilistic, like ProbabilisticActor, got {type(actor).__name__}."
            " Pass the actor itself, without its exploration module."
        )


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(m, m.training) for m in module.modules()] if isinstance(module, nn.Module) else []
    try:
        if modes:
            module.eval()
        with set_recurrent_mode(False):  # Each step comes with its own stored state.
            yield
    finally:
        for part, training in modes:
            part.training = training


class Scorer:
    """Results are ``[ring.size, ...]`` in step order, and 0 at steps that are not usable."""

    def __init__(self, ring: Ring, reader: Reader, chunk_size: int) -> None:
        self.ring, self.reader, self.chunk_size = ring, reader, chunk_size
        self.usable = None if ring.all_usable else ring.usable()
        if self.usable is not None and self.usable.all():
            self.usable = None

    def _chunks(self, module: Any = None) -> list[tuple[int, int]]:
        size, total = self.chunk_size, self.ring.size
        if module is not None and (device_of(module) or self.ring.device).type == "cpu":
            size = min(size, _CPU_ROWS)
        return [(start, min(start + size, total)) for start in range(0, total, size)]

    def values(self, critic: Any) -> Leaves:
        ring, value_path = self.ring, path_of(self.ring.keys, "value")
        inputs = self._inputs(critic.in_keys, (), "critic")
        next_inputs = self._inputs(critic.in_keys, ("next",), "critic")

        def evaluate(data: TensorDictBase) -> list[Tensor]:
            value = critic(data).get(value_path, None)
            if value is None:
                raise KeyError(
                    f"The critic wrote no {show(value_path)}; its out_keys are "
                    f"{getattr(critic, 'out_keys', None)}. Name its output with Keys(value=...)."
                )
            return [value]

        with _evaluating(critic):
            (value,) = self._over_steps(critic, inputs, evaluate)
            next_value = value.roll(-ring.lanes, 0)
            for start, stop in self._chunks():
                seen = self._read(next_inputs, start, stop)
                fresh = self._unlike_following(inputs, seen, start, stop).nonzero().view(-1)
                if len(fresh):
                    batch = {path: x.index_select(0, fresh) for path, x in seen.items()}
                    del seen
                    result = evaluate(self._batch(critic, batch))[0]
                    next_value[fresh + start] = result.to(next_value)
        if self.usable is not None:
            next_value[~self.usable] = 0
        return {value_path: value, path_of(ring.keys, "next_value"): next_value}

    def log_probs(self, actor: Any) -> Leaves:
        keys, columns = self.ring.keys, self.ring.columns
        targets, actions = paths_of(keys, "target_log_prob"), paths_of(keys, "action")
        renamed = "action" in named(keys) and len(actions) == 1 and columns.has(actions[0])
        sampled = None if renamed else getattr(actor, "dist_sample_keys", None)
        inputs = self._inputs([*actor.in_keys, *(sampled or actions)], (), "actor")

        def evaluate(data: TensorDictBase) -> list[Tensor]:
            if sampled:
                result = actor.log_prob(data)
            else:
                action = data.get(actions[0])
                result = actor.get_dist(data).log_prob(action)
            heads = [result] if isinstance(result, Tensor) else list(take_apart(result)[0].values())
            if len(targets) not in (1, len(heads)):
                raise ValueError(
                    f"Keys names {len(targets)} target_log_prob entries, but the actor has "
                    f"{len(heads)} heads. Name one for each head, or one for their sum."
                )
            return heads if len(targets) == len(heads) else [_joint(heads)]

        with _evaluating(actor):
            results = self._over_steps(actor, inputs, evaluate)
        for number, twin in enumerate(paths_of(keys, "action_log_prob")[: len(results)]):
            shape = columns.like(twin).shape[2:] if columns.has(twin) else None
            if shape is not None and shape.numel() == results[number].shape[1:].numel():
                results[number] = results[number].view(-1, *shape)
        return dict(zip(targets, results))

    def _inputs(self, in_keys: Any, prefix: Path, who: str) -> dict[Path, Path | None]:
        """For each tensor that a module reads, the column that feeds it."""
        inputs: dict[Path, Path | None] = {}
        for key in map(as_path, in_keys):
            found = under(self.reader.paths, [prefix + key])
            if not found and key[-1] == _IS_INIT:
                inputs[key] = None
            elif not found and key != ("_",):
                raise KeyError(
                    f"The {who} reads {show(key)}, but the data has no {show(prefix + key)}. "
                    f"Store it, or change the {who}'s in_keys."
                )
            inputs |= {path[len(prefix) :]: path for path in found}
        return inputs

    def _read(self, inputs: dict[Path, Path | None], start: int, stop: int) -> Leaves:
        """The inputs at the steps ``start:stop``, perhaps as views of the storage."""
        ring, leaves = self.ring, {}
        for name, path in inputs.items():
            if path is None:
                shape = (stop - start, *self.reader.groups.get(name[:-1], ()), 1)
                leaves[name] = torch.zeros(shape, dtype=torch.bool, device=ring.device)
            elif path in self.reader.windows:
                steps = torch.arange(start, stop, device=ring.device)
                leaves[name] = self.reader.read(ring, steps, [path])[path]
            else:
                leaves[name] = ring.stretch(path, start, stop)
        return leaves

    def _batch(self, module: Any, leaves: Leaves) -> TensorDictBase:
        device = device_of(module) or self.ring.device
        count = len(next(iter(leaves.values())))
        leaves = {path: x.to(device) for path, x in leaves.items()}
        return assemble(leaves, self.reader.groups, [count], device)

    def _over_steps(
        self, module: Any, inputs: dict[Path, Path | None], evaluate: Any
    ) -> list[Tensor]:
        results: list[Tensor] = []
        for start, stop in self._chunks(module):
            kept = None if self.usable is None else self.usable[start:stop]
            if kept is not None and not kept.any():
                continue
            # Copies, since a module may work in place.
            leaves = {
                path: x.clone() if kept is None else x[kept]
                for path, x in self._read(inputs, start, stop).items()
            }
            parts = [part.to(self.ring.device) for part in evaluate(self._batch(module, leaves))]
            del leaves
            results = results or [x.new_zeros(self.ring.size, *x.shape[1:]) for x in parts]
            for result, part in zip(results, parts):
                result[start:stop][slice(None) if kept is None else kept] = part
        if not results:  # Nothing is usable, but the columns still need their shapes.
            blanks = {path: torch.zeros_like(x) for path, x in self._read(inputs, 0, 1).items()}
            shapes = evaluate(self._batch(module, blanks))
            results = [
                x.new_zeros(self.ring.size, *x.shape[1:]).to(self.ring.device) for x in shapes
            ]
        return results

    def _unlike_following(
        self, inputs: dict[Path, Path | None], seen: Leaves, start: int, stop: int
    ) -> Tensor:
        """The usable steps whose next inputs, ``seen``, the critic did not get a step later."""
        ring = self.ring
        count = max(min(stop, ring.size - ring.lanes) - start, 0)
        later = slice(start + ring.lanes, start + ring.lanes + count)
        unlike = torch.ones(stop - start, dtype=torch.bool, device=ring.device)
        if count:
            unlike[:count] = False if self.usable is None else ~self.usable[later]
            for path, x in self._read(inputs, later.start, later.stop).items():
                comparable = x.dtype == seen[path].dtype and x[0].numel() == seen[path][0].numel()
                unlike[:count] |= differs(seen[path][:count], x) if comparable else True
        return unlike if self.usable is None else unlike & self.usable[start:stop]


def _joint(heads: list[Tensor]) -> Tensor:
    """The sum of the heads, over the axes that they do not all share too."""
    rank = min(head.ndim for head in heads)
    while any(head.shape[:rank] != heads[0].shape[:rank] for head in heads):
        rank -= 1
    return torch.stack([x.flatten(rank).sum(-1) if x.ndim > rank else x for x in heads]).sum(0)
