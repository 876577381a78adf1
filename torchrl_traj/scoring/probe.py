"""Runs a user's module on a few stored steps, to find out whether it has memory.

The code of a user's module cannot be inspected, so we change some of its input steps and see
whether the results at the other steps change. A *pick* is the number of one of the steps that
``picked_inputs`` returns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.keys import Path, paths_of
from torchrl_traj.scoring.model import IS_INIT, Model
from torchrl_traj.scoring.recurrent import is_transparent
from torchrl_traj.tensors import Leaves, differs, moved, under

_CANDIDATES = 32  # This many random steps are drawn, and the most different of them are used.
_SEARCHED_AT_ONCE = 8192  # steps
_MIN_PROBE_STEPS, _MAX_PROBE_STEPS = 8, 64  # These bound the length of a ``Probe``'s sequence.
# This is the pick at each position of a trial. Picks 0 and 1 each follow the other once, so that
# even a running maximum changes a result.
_MIXED_ORDER = (2, 0, 1, 0)

# A ``Run`` returns the model's results for the given picks, in that order.
Run = Callable[[Sequence[int]], Leaves]


def picked_inputs(model: Model) -> Leaves | None:
    """Returns the model's inputs at some usable steps, or None if no step is usable.

    The first step is arbitrary. The others are sorted by how many of their inputs differ from its
    inputs, most first.
    """
    source, ring = model.source, model.source.ring
    usable = None if ring.all_usable else ring.usable().nonzero().view(-1)
    if not (count := ring.size if usable is None else len(usable)):
        return None
    places = torch.randint(count, [_CANDIDATES], generator=torch.Generator(), device="cpu")
    places = moved(places, ring.device)
    steps = places if usable is None else usable[places]
    leaves = source.inputs(model.inputs, steps)
    actions = under(leaves, [*paths_of(ring.keys, "action"), *model.sampled])
    informative = [path for path in leaves if path not in actions and path[-1] != IS_INIT]
    constant = [path for path in informative if not _unlike_first(leaves[path]).any()]
    if rare := [_step_unlike(model, path, leaves[path][:1], usable) for path in constant]:
        leaves = source.inputs(model.inputs, torch.cat([steps, *rare]))
    differences = torch.stack([_unlike_first(leaves[path]) for path in informative or leaves]).sum(
        0
    )
    differences[0] = len(leaves) + 1
    order = differences.argsort(descending=True, stable=True)
    return {path: plain.rows_of(x, order) for path, x in leaves.items()}


def _unlike_first(x: Tensor) -> Tensor:
    return differs(x, x[:1].expand_as(x))


def _step_unlike(model: Model, path: Path, common: Tensor, usable: Tensor | None) -> Tensor:
    """Returns the first usable step whose input ``path`` is not ``common``, or an empty tensor."""
    source = model.source
    steps = source.ring.grid().view(-1) if usable is None else usable
    for some in steps.split(_SEARCHED_AT_ONCE):
        x = source.inputs({path: model.inputs[path]}, some)[path]
        if len(found := some[differs(x, common.expand_as(x))]):
            return found[:1]
    return steps[:0]


def mixes_steps(model: Model) -> bool:
    """Returns whether the result at one step depends on the other steps in the same call."""
    if all(map(is_transparent, model.modules)) or (picked := picked_inputs(model)) is None:
        return False

    def run(order: Sequence[int]) -> Leaves:
        return model({path: _rows(x, order) for path, x in picked.items()}, [len(order)])

    with model.evaluating(), torch.no_grad():
        return _depends_on_others(model, run, model.source.ring.size)


def _depends_on_others(model: Model, run: Run, most_steps: int) -> bool:
    """Returns whether a step's result changes when the steps around it are replaced.

    The step keeps its position, and every trial starts from the same random state.
    """
    mixed = _MIXED_ORDER[-most_steps:]

    def trial(order: Sequence[int]) -> Leaves:
        with _same_random_state(model):
            return run(order)

    together = trial(mixed)
    for pick in (0, 1):
        copies = [pick] * len(mixed)
        alone, places = trial(copies), [at for at, found in enumerate(mixed) if found == pick]
        if not _agree(together, places, alone, places):
            if not _agree(alone, slice(None), trial(copies), slice(None)):
                raise ValueError(
                    "The module gives different results for the same steps, even with the same "
                    "PyTorch random state, so refresh cannot test whether it has memory. Pass "
                    "sequences=False if it treats each step alone, or sequences=True if it runs "
                    "along time."
                )
            return True
    if _agree(alone, slice(1, None), alone, slice(None, -1)):
        return False
    # Copies of one step got different results. Either the module is random, or it depends on a
    # step's position. In the second case, two runs in a row agree.
    with _same_random_state(model):
        return _agree(run(copies), slice(None), run(copies), slice(None))


class Probe:
    """Tests a model that runs along time, on one sequence of steps that differ from each other.

    Args:
        model: the model to test.
        run: takes inputs, their batch shape and the results of the previous block of steps, and
            returns the model's results. It continues from that block's last recurrent states.
        longest: the length of the longest sequence that the model will get.
        chunk_size: the most steps that the model should get at once.
    """

    def __init__(
        self,
        model: Model,
        run: Callable[[Leaves, Sequence[int], Leaves], Leaves],
        longest: int,
        chunk_size: int,
    ) -> None:
        picked = picked_inputs(model)
        assert picked is not None
        self._model, self._run, self._picked = model, run, picked
        width = min(longest, max(min(chunk_size, _MAX_PROBE_STEPS), _MIN_PROBE_STEPS))
        self._order = [place % _CANDIDATES for place in range(width)]
        self._half = width // 2

    def _row(self, order: Sequence[int], carried: Leaves | None = None) -> Leaves:
        """Returns the ``[1, time]`` results for a sequence of picks.

        The sequence begins an episode, unless it continues from the states in ``carried``.
        """
        leaves = {path: _rows(x, order).unsqueeze(0) for path, x in self._picked.items()}
        for path in [path for path in leaves if path[-1] == IS_INIT]:
            leaves[path].zero_()[:, 0] = carried is None
        return self._run(leaves, [1, len(order)], carried or {})

    def _scores(self, results: Leaves) -> Leaves:
        """Returns a sequence's results with time first, and without the recurrent states."""
        states = self._model.states.values()
        return {path: x[0] for path, x in results.items() if path not in states}

    def _trial(self, order: Sequence[int]) -> Leaves:
        with _same_random_state(self._model):
            return self._scores(self._row(order))

    def check_causal(self) -> None:
        """Raises if the result at a step depends on later steps.

        We append the last next observation and padding to a sequence, and its steps must not see
        them.
        """
        early, rest = self._order[: self._half], len(self._order) - self._half
        if not early:
            return
        one, other = [self._trial(early + [pick] * rest) for pick in (0, 1)]
        if not _agree(one, slice(len(early)), other, slice(len(early))):
            again = self._trial(early + [0] * rest)
            # If a repeat differs too, the module is merely random.
            if _agree(one, slice(None), again, slice(None)):
                raise not_causal()

    def is_random(self) -> bool:
        """Returns whether two runs on the same sequence give different results."""
        with _same_random_state(self._model):
            one, other = [self._scores(self._row(self._order)) for _ in range(2)]
        return not _agree(one, slice(None), other, slice(None))

    def has_memory_beside_states(self) -> bool:
        """Returns whether later steps depend on earlier ones other than through the states."""
        if not self._half:
            return False
        if not self._model.states:
            return _depends_on_others(
                self._model, lambda order: self._scores(self._row(order)), len(self._order)
            )
        with _same_random_state(self._model):
            early = self._row(self._order[: self._half])
            late = self._scores(self._row(self._order[self._half :], carried=early))
        return not _agree(self._trial(self._order), slice(self._half, None), late, slice(None))


def _rows(x: Tensor, order: Sequence[int]) -> Tensor:
    return plain.rows_of(x, moved(torch.tensor(order, device="cpu"), x.device))


def _same_random_state(model: Model) -> AbstractContextManager[object]:
    return torch.random.fork_rng([model.device] if model.device.type == "cuda" else [])


def _agree(a: Leaves, in_a: slice | list[int], b: Leaves, in_b: slice | list[int]) -> bool:
    return all(_is_close(x[in_a], b[path][in_b]) for path, x in a.items())


def _is_close(x: Tensor, y: Tensor) -> bool:
    if torch.equal(x, y):  # This is the usual case, and five times faster than allclose.
        return True
    # A GPU may multiply in TF32, which is less precise.
    tolerance = max(1e-5, 4 * torch.finfo(x.dtype).eps) if x.is_cpu else 1e-2
    return torch.allclose(x, y, tolerance, tolerance, equal_nan=True)


def not_causal() -> ValueError:
    return ValueError(
        "The module's result at a step depends on later steps, so it is not what a policy could "
        "have computed there. Make it causal: no bidirectional network, and a causal mask for "
        "attention. If it treats each step alone, pass sequences=False."
    )
