"""Running an actor and a critic over the steps of a ring, a chunk at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode

from torchrl_traj.kernels import with_rank
from torchrl_traj.schema import (
    Key,
    Leaves,
    Path,
    as_path,
    assemble,
    differs,
    moved,
    named,
    path_of,
    paths_of,
    show,
    take_apart,
    under,
)
from torchrl_traj.timeline import Ring

_IS_INIT = "is_init"  # Recurrent modules read it; where it is not stored, it is False.
_CPU_ROWS = 8192  # More rows at once only push a module's activations out of the cache.

Inputs = dict[Path, Path | None]  # for each tensor that a module reads, the entry that feeds it


def device_of(*modules: object) -> torch.device | None:
    for module in modules:
        if isinstance(module, nn.Module):
            for tensor in itertools.chain(module.parameters(), module.buffers()):
                return tensor.device
    return None


def check_modules(actor: TensorDictModuleBase, critic: TensorDictModuleBase) -> None:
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
def _evaluating(module: object) -> Iterator[None]:
    modes = [(m, m.training) for m in module.modules()] if isinstance(module, nn.Module) else []
    try:
        if isinstance(module, nn.Module):
            module.eval()
        with set_recurrent_mode(False):  # Each step comes with its own stored state.
            yield
    finally:
        for part, training in modes:
            part.training = training


class Scorer:
    """Results are ``[ring.size, ...]`` in step order, and 0 at steps that are not usable."""

    def __init__(self, ring: Ring, chunk_size: int) -> None:
        self.ring, self.chunk_size = ring, chunk_size
        self.usable = None if ring.all_usable else ring.usable()
        self.steps = None if self.usable is None else self.usable.nonzero().view(-1)
        if self.steps is not None and len(self.steps) == ring.size:
            self.usable = self.steps = None

    def values(self, critic: TensorDictModuleBase) -> Leaves:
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

        fresh = self._unlike_following(inputs, next_inputs)
        with _evaluating(critic):
            (found,) = self._run(critic, evaluate, [(inputs, self.steps), (next_inputs, fresh)])
        count = len(found) - len(fresh)
        value = self._by_step(found[:count])
        next_value = value.roll(-ring.lanes, 0).index_copy_(0, fresh, found[count:])
        if self.usable is not None:
            next_value.masked_fill_(with_rank(~self.usable, next_value.ndim), 0)
        return {value_path: value, path_of(ring.keys, "next_value"): next_value}

    def log_probs(self, actor: TensorDictModuleBase) -> Leaves:
        keys, table = self.ring.keys, self.ring.table
        targets, actions = paths_of(keys, "target_log_prob"), paths_of(keys, "action")
        renamed = "action" in named(keys) and len(actions) == 1 and table.has(actions[0])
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
            results = list(map(self._by_step, self._run(actor, evaluate, [(inputs, self.steps)])))
        for number, twin in enumerate(paths_of(keys, "action_log_prob")[: len(results)]):
            shape = table.like(twin).shape[2:] if table.has(twin) else None
            if shape is not None and shape.numel() == results[number].shape[1:].numel():
                results[number] = results[number].view(-1, *shape)
        return dict(zip(targets, results))

    def _inputs(self, in_keys: Iterable[Key], prefix: Path, who: str) -> Inputs:
        inputs: Inputs = {}
        for key in map(as_path, in_keys):
            found = under(self.ring.table.paths, [prefix + key])
            if not found and key[-1] == _IS_INIT:
                inputs[key] = None
            elif not found and key != ("_",):
                raise KeyError(
                    f"The {who} reads {show(key)}, but the data has no {show(prefix + key)}. "
                    f"Store it, or change the {who}'s in_keys."
                )
            inputs |= {path[len(prefix) :]: path for path in found}
        return inputs

    def _read(self, inputs: Inputs, steps: Tensor | None, start: int, stop: int) -> Leaves:
        """The inputs at ``steps[start:stop]``, or at the steps ``start:stop``; perhaps views."""
        ring, paths = self.ring, [path for path in inputs.values() if path is not None]
        if steps is None:
            found = {path: ring.column(path, start, stop) for path in paths}
        else:
            found = ring.read(steps[start:stop], paths)
        leaves = {name: found[path] for name, path in inputs.items() if path is not None}
        for name in inputs.keys() - leaves.keys():
            shape = (stop - start, *ring.table.groups.get(name[:-1], ()), 1)
            leaves[name] = torch.zeros(shape, dtype=torch.bool, device=ring.device)
        return leaves

    def _run(
        self,
        module: TensorDictModuleBase,
        evaluate: Callable[[TensorDictBase], list[Tensor]],
        work: list[tuple[Inputs, Tensor | None]],
    ) -> list[Tensor]:
        """The module's results for each (inputs, steps) of ``work``, end to end. None is all steps.

        A call costs the same on a card however few its rows are, so a chunk may span two parts.
        """
        ring, device = self.ring, device_of(module) or self.ring.device
        size = min(self.chunk_size, _CPU_ROWS) if device.type == "cpu" else self.chunk_size
        counts = [ring.size if steps is None else len(steps) for _, steps in work]
        results: list[Tensor] = []
        pieces: list[Leaves] = []
        done = waiting = 0

        def flush() -> None:
            nonlocal done, waiting
            # Always copies, since a module may work in place.
            leaves = {
                p: moved(torch.cat([piece[p] for piece in pieces]), device) for p in pieces[0]
            }
            pieces.clear()
            parts = evaluate(assemble(leaves, ring.table.groups, [max(waiting, 1)], device))
            if not results:
                results.extend(
                    x.new_empty(sum(counts), *x.shape[1:], device=ring.device) for x in parts
                )
            for result, part in zip(results, parts):
                result[done : done + waiting] = moved(part[:waiting], ring.device)
            done, waiting = done + waiting, 0

        for (inputs, steps), count in zip(work, counts):
            start = 0
            while start < count:
                stop = min(start + size - waiting, count)
                piece = self._read(inputs, steps, start, stop)
                if pieces and _kinds(piece) != _kinds(pieces[0]):
                    flush()
                pieces.append(piece)
                del piece
                waiting, start = waiting + stop - start, stop
                if waiting == size:
                    flush()
        if not sum(counts):  # Nothing is usable, but the columns still need their shapes.
            pieces.append(
                {p: torch.zeros_like(x) for p, x in self._read(work[0][0], None, 0, 1).items()}
            )
        if pieces:
            flush()
        return results

    def _by_step(self, x: Tensor) -> Tensor:
        """From one result for each usable step to one for each step."""
        if self.steps is None:
            return x
        return x.new_zeros(self.ring.size, *x.shape[1:]).index_copy_(0, self.steps, x)

    def _unlike_following(self, inputs: Inputs, next_inputs: Inputs) -> Tensor:
        """The usable steps whose next inputs the critic does not get a step later."""
        ring, followed = self.ring, self.ring.size - self.ring.lanes
        unlike = torch.ones(ring.size, dtype=torch.bool, device=ring.device)
        unlike[:followed] = False if self.usable is None else ~self.usable[ring.lanes :]
        size = self.chunk_size * (1 if ring.device.type == "cpu" or ring.table.windows else 4)
        for start in range(0, followed, size):
            stop = min(start + size, followed)
            told = self._read(next_inputs, None, start, stop)
            found = self._read(inputs, None, start + ring.lanes, stop + ring.lanes)
            for path, x in found.items():
                y = told.get(path)
                alike = y is not None and x.dtype == y.dtype and x.numel() == y.numel()
                unlike[start:stop] |= differs(told[path], x) if alike else True
        return (unlike if self.usable is None else unlike & self.usable).nonzero().view(-1)


def _kinds(leaves: Leaves) -> dict[Path, tuple[torch.dtype, torch.Size]]:
    return {path: (x.dtype, x.shape[1:]) for path, x in leaves.items()}


def _joint(heads: list[Tensor]) -> Tensor:
    """The sum of the heads, over the axes that they do not all share too."""
    rank = min(head.ndim for head in heads)
    while any(head.shape[:rank] != heads[0].shape[:rank] for head in heads):
        rank -= 1
    return torch.stack([x.flatten(rank).sum(-1) if x.ndim > rank else x for x in heads]).sum(0)
