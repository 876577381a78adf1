"""Trying a module that may pass anything along time, on the start of one row."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchrl_traj.schema import Leaves, paths_of, under
from torchrl_traj.scoring._model import IS_INIT, Model

_FEWEST, _MOST = 8, 64  # steps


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
            self._leaves[path] = self._noisy(self._leaves[path])

    def _noisy(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        return x + 0.1 * torch.rand(x.shape, generator=self._random, device="cpu").to(x)

    def _results(self, leaves: Leaves, times: slice, carried: Leaves) -> Leaves:
        block = {path: x[:, times].clone() for path, x in leaves.items()}
        with torch.random.fork_rng(
            [self._model.device] if self._model.device.type == "cuda" else []
        ):
            return self._run(block, [1, times.stop - times.start], carried)

    def check_causal(self) -> None:
        """Padding and V' follow a row's steps, which is right only if no step sees later ones."""
        whole, half, other = slice(0, self._width), self._half, dict(self._leaves)
        for path in self._varied if half else ():
            x = other[path]
            other[path] = torch.cat([x[:, :half], self._noisy(x.flip(1)[:, half:])], 1)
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
        for path in a.keys() - {*self._model.states.values()}:
            x, y = a[path][:, in_a], b[path][:, in_b]
            tolerance = max(1e-5, 4 * torch.finfo(x.dtype).eps) if x.is_cpu else 1e-2  # TF32
            if not torch.allclose(x, y, tolerance, tolerance, equal_nan=True):
                return False
        return True


def not_causal() -> ValueError:
    return ValueError(
        "The module's result at a step depends on later steps, so it is not what a policy could "
        "have computed there. Make it causal: no bidirectional network, and a causal mask for "
        "attention. If it treats each step alone, pass sequences=False."
    )
