"""Trying a module that may pass anything along time, on the start of one row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.keys import paths_of
from torchrl_traj.scoring.model import IS_INIT, Model
from torchrl_traj.scoring.recurrent import (
    is_transparent,
)
from torchrl_traj.tensors import Leaves, under

_FEWEST, _MOST = 8, 64  # steps
_TRIED_STEPS = 4


class Probe:
    """Inputs get noise, since a quiet start would hide what the module does with them.

    Args:
        inputs: gives those of the row, from a time on and for a width.
        run: gives the results of inputs of a shape, going on from the results of a block before.
    """

    def __init__(
        self,
        model: Model,
        inputs: Callable[[int, int], tuple[Leaves, Tensor]],
        run: Callable[[Leaves, Sequence[int], Leaves], Leaves],
        slots: int,
        chunk_size: int,
    ) -> None:
        self._model, self._run = model, run
        self._width = min(slots, max(min(chunk_size, _MOST), _FEWEST))
        self._half, self._leaves = self._width // 2, inputs(0, self._width)[0]
        self._random = torch.Generator().manual_seed(0)
        actions = under(self._leaves, [*paths_of(model.source.ring.keys, "action"), *model.sampled])
        fixed = {*actions, *model.states}
        self._varied = [p for p, x in self._leaves.items() if p not in fixed and p[-1] != IS_INIT]
        for path in self._varied:
            self._leaves[path] = _noisy(self._leaves[path], self._random)

    def _results(self, leaves: Leaves, times: slice, carried: Leaves) -> Leaves:
        block = {path: x[:, times].clone() for path, x in leaves.items()}
        with _own_randomness(self._model):
            return self._run(block, [1, times.stop - times.start], carried)

    def check_causal(self) -> None:
        """Padding and V' follow a row's steps, which is right only if no step sees later ones."""
        whole, half, other = slice(0, self._width), self._half, dict(self._leaves)
        for path in self._varied if half else ():
            x = other[path]
            other[path] = torch.cat([x[:, :half], _noisy(x.flip(1)[:, half:], self._random)], 1)
        found = [self._results(leaves, whole, {}) for leaves in (self._leaves, other) if half]
        if found and not self._agree(found[0], slice(half), found[1], slice(half)):
            raise not_causal()

    def can_cut(self) -> bool:
        """Whether later steps come out the same when they are run from the carried states."""
        if not (half := self._half):
            return True
        whole = self._results(self._leaves, slice(0, self._width), {})
        early = self._results(self._leaves, slice(0, half), {})
        late = self._results(self._leaves, slice(half, self._width), early)
        return self._agree(whole, slice(half, None), late, slice(None))

    def _agree(self, a: Leaves, in_a: slice, b: Leaves, in_b: slice) -> bool:
        paths = a.keys() - {*self._model.states.values()}
        return all(_is_close(a[path][:, in_a], b[path][:, in_b]) for path in paths)


def mixes_steps(model: Model) -> bool:
    """Whether a model that keeps no state passes anything from one row of its input to another."""
    if model.states or all(map(is_transparent, model.modules)):
        return False
    count = min(model.source.ring.size, _TRIED_STEPS)
    leaves, random = (
        model.source.inputs(model.inputs, range(count)),
        torch.Generator().manual_seed(0),
    )
    actions = under(leaves, [*paths_of(model.source.ring.keys, "action"), *model.sampled])
    leaves = {p: x if p in actions else _noisy(x, random) for p, x in leaves.items()}
    results = []
    for order in (torch.arange(count), torch.arange(count).flip(0)):
        rows = {path: plain.rows_of(x, order) for path, x in leaves.items()}
        with model.evaluating(), _own_randomness(model), torch.no_grad():
            results.append(model(rows, [count]))
    forwards, backwards = results
    return not all(_is_close(x, backwards[path].flip(0)) for path, x in forwards.items())


def _noisy(x: Tensor, random: torch.Generator) -> Tensor:
    if not x.is_floating_point():
        return x
    return x + 0.1 * torch.rand(x.shape, generator=random, device="cpu").to(x)


def _own_randomness(model: Model) -> AbstractContextManager[object]:
    return torch.random.fork_rng([model.device] if model.device.type == "cuda" else [])


def _is_close(x: Tensor, y: Tensor) -> bool:
    tolerance = max(1e-5, 4 * torch.finfo(x.dtype).eps) if x.is_cpu else 1e-2  # TF32
    return torch.allclose(x, y, tolerance, tolerance, equal_nan=True)


def not_causal() -> ValueError:
    return ValueError(
        "The module's result at a step depends on later steps, so it is not what a policy could "
        "have computed there. Make it causal: no bidirectional network, and a causal mask for "
        "attention. If it treats each step alone, pass sequences=False."
    )
