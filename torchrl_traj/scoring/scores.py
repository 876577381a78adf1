"""Choosing how each module is scored, and scoring step by step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torchrl.envs import Transform

from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import Keys, Path, as_path, overlaid, path_of, paths_of, show
from torchrl_traj.ring.ring import Ring
from torchrl_traj.scoring.model import Model, Module, share_a_trunk
from torchrl_traj.scoring.probe import mixes_steps
from torchrl_traj.scoring.recurrent import rnn_states, rnns_in, states_of, transformers_in
from torchrl_traj.scoring.sequences import Order, Sequential, Timeline, spanned
from torchrl_traj.scoring.source import Inputs, Source
from torchrl_traj.scoring.transform import fingerprint_key
from torchrl_traj.tensors import Leaves, differs, moved
from torchrl_traj.transforms import ScoreTransform, parts_of

# Scoring step by step: each step comes with its own stored state, a chunk of steps at a time.

_CPU_ROWS = 8192  # More rows at once only push a module's activations out of the cache.

Work = tuple[Inputs, Tensor | range]  # which inputs, at which steps


class Stepwise:
    """Results are ``[ring.size, ...]`` in step order, and 0 at steps that are not usable."""

    def __init__(
        self, source: Source, chunk_size: int, timeline: Callable[[], Timeline] | None
    ) -> None:
        """Steps that are in no order have no ``timeline``."""
        self._timeline = timeline
        self._source, self._ring, self._chunk_size = source, source.ring, chunk_size
        self._usable: Tensor | None = None
        self._steps: Tensor | range = range(self._ring.size)
        if not self._ring.all_usable:
            usable = self._ring.usable()
            if len(steps := usable.nonzero().view(-1)) < self._ring.size:
                self._usable, self._steps = usable, steps

    def scores(self, model: Model) -> Leaves:
        own, count = (model.inputs, self._steps), len(self._steps)
        if model.critic is None:
            return {path: self._by_step(x) for path, x in self._run(model, [own]).items()}
        fresh = self._unlike_following(model)
        lacking = self._source.lacks_next(model.next_inputs, fresh)
        if self._timeline is not None and lacking.any():  # A linked step's is the following one.
            kept = ~(lacking & self._timeline().joined(over_lost_lives=False).view(-1)[fresh])
            fresh, lacking = fresh[kept], lacking[kept]
        if model.actor is None:
            found = self._run(model, [own, (model.next_inputs, fresh)])
            later = {path: x[count:] for path, x in found.items()}
        else:
            found = self._run(model, [own])
            later = self._run(model, [(model.next_inputs, fresh)], acting=False)
        scores = {path: self._by_step(x[:count]) for path, x in found.items()}
        for path, x in later.items():
            value = scores[path]
            x = value.index_select(0, fresh).where(with_rank(lacking, x.ndim), x)
            next_value = value.roll(-self._ring.lanes, 0).index_copy_(0, fresh, x)
            if self._usable is not None:
                next_value.masked_fill_(with_rank(~self._usable, next_value.ndim), 0)
            scores[model.heads[path]] = next_value
        return scores

    def _run(self, model: Model, work: list[Work], acting: bool = True) -> Leaves:
        """The model's results for each part of ``work``, end to end.

        A call costs the same on a GPU however few its rows are, so a chunk may span two parts.
        """
        size = min(self._chunk_size, _CPU_ROWS) if model.device.type == "cpu" else self._chunk_size
        total, home = sum(len(steps) for _, steps in work), self._ring.device
        results: Leaves = {}
        pieces: list[Leaves] = []
        done = waiting = 0

        def flush() -> None:
            nonlocal done, waiting
            # Always copies, since a module may work in place.
            leaves = {path: torch.cat([piece[path] for piece in pieces]) for path in pieces[0]}
            pieces.clear()
            for path, x in model(leaves, [max(waiting, 1)], acting).items():
                if path not in results:
                    results[path] = x.new_empty(total, *x.shape[1:], device=home)
                results[path][done : done + waiting] = moved(x[:waiting], home)
            done, waiting = done + waiting, 0

        for inputs, steps in work:
            start = 0
            while start < len(steps):
                stop = min(start + size - waiting, len(steps))
                piece = self._source.inputs(inputs, steps[start:stop])
                if pieces and _kinds(piece) != _kinds(pieces[0]):
                    flush()
                pieces.append(piece)
                del piece
                waiting, start = waiting + stop - start, stop
                if waiting == size:
                    flush()
        if not total:  # Nothing is usable, but the columns still need their shapes.
            example = self._source.inputs(work[0][0], range(1))
            pieces.append({path: torch.zeros_like(x) for path, x in example.items()})
        if pieces:
            flush()
        return results

    def _by_step(self, x: Tensor) -> Tensor:
        """From one result for each usable step to one for each step."""
        if isinstance(self._steps, range):
            return x
        return x.new_zeros(self._ring.size, *x.shape[1:]).index_copy_(0, self._steps, x)

    def _unlike_following(self, model: Model) -> Tensor:
        """The usable steps whose next inputs the critic does not get a step later."""
        ring, usable, followed = self._ring, self._usable, self._ring.size - self._ring.lanes
        unlike = torch.ones(ring.size, dtype=torch.bool, device=ring.device)
        unlike[:followed] = False if usable is None else ~usable[ring.lanes :]
        inputs = model.critic_inputs
        size = self._chunk_size * (1 if ring.device.type == "cpu" or ring.table.windows else 4)
        for start in range(0, followed, size):
            stop = min(start + size, followed)
            nexts = self._source.inputs(model.next_inputs, range(start, stop))
            found = self._source.inputs(inputs, range(start + ring.lanes, stop + ring.lanes))
            for path, x in found.items():
                y = nexts.get(path)
                alike = y is not None and x.dtype == y.dtype and x.numel() == y.numel()
                unlike[start:stop] |= differs(nexts[path], x) if alike else True
        return (unlike if usable is None else unlike & usable).nonzero().view(-1)


def _kinds(leaves: Leaves) -> dict[Path, tuple[torch.dtype, torch.Size]]:
    return {path: (x.dtype, x.shape[1:]) for path, x in leaves.items()}


# Choosing how each module is scored, and running them.

_DEFAULT_STATES = [("recurrent_state",), ("recurrent_state_h",), ("recurrent_state_c",)]


class Scores(NamedTuple):
    leaves: Leaves  # [ring.size, ...] in step order
    unscored: Tensor | None  # by step, whether its episode's start was needed, and is gone


def value_heads(critic: Module | None, transform: Transform | None, keys: Keys) -> dict[Path, Path]:
    """The value keys that ``keys`` or a part of ``transform`` names, each with its next one."""
    heads = {path_of(keys, "value"): path_of(keys, "next_value")}
    for part in parts_of(transform) if critic is not None else ():
        if isinstance(part, ScoreTransform):
            names = overlaid(keys, part.keys)
            heads.setdefault(path_of(names, "value"), path_of(names, "next_value"))
            continue
        reads = {as_path(key) for key in getattr(part, "in_keys", None) or ()}
        for path in map(as_path, getattr(critic, "out_keys", ())):
            if ("next", *path) in reads and path not in map(as_path, critic.in_keys):  # type: ignore[union-attr]
                heads.setdefault(path, ("next", *path))
    return heads


def score(
    source: Source,
    actor: Module | None,
    critic: Module | None,
    heads: dict[Path, Path],
    order: Order,
    *,
    sequences: bool | None,
    chunk_size: int,
    stores_states: bool,
) -> Scores:
    """Runs the modules over every step: along sequences, if that is asked for or needed.

    With ``stores_states``, the results of a run along sequences include the new recurrent states.
    """
    ring, table = source.ring, source.ring.table
    modules = [module for module in (actor, critic) if module is not None]
    timeline = functools.cache(lambda: Timeline(ring, order))
    leaves: Leaves = {}
    if any(map(transformers_in, modules)):
        if sequences is False:
            raise ValueError(
                "A TransformerModule has no state to start a step from. Pass sequences=True."
            )
        sequences = True
    for state in [path for module in modules for path in states_of(module) if stores_states]:
        if sequences is False or (table.has(state) and not sequences and order.fault):
            continue
        # Once its zeros are replaced, only its fingerprint shows that the policy never had it.
        if not table.has(state) or table.has(fingerprint_key(state)):
            sequences = True
        elif timeline().never_ran(state):
            sequences = True
            leaves[fingerprint_key(state)] = torch.ones(
                ring.size, dtype=torch.bool, device=ring.device
            )
    together = actor is not None and critic is not None and share_a_trunk(actor, critic)
    pairs = [(actor, critic)] if together else [(None, critic), (actor, None)]
    models = [
        Model(source, *pair, heads, bool(sequences)) for pair in pairs if pair != (None, None)
    ]
    if sequences is None and not order.fault and any(map(mixes_steps, models)):
        sequences = True
        models = [Model(source, x.actor, x.critic, heads, sequences) for x in models]
    unscored = None
    if sequences:
        _check_states(modules)
        if stores_states and actor is None and critic is not None:
            _check_owner_of_state(critic, ring, leaves)
    stepwise = (
        Stepwise(source, chunk_size, None if order.fault else timeline)
        if models and not sequences
        else None
    )
    for model in models:
        with model.evaluating():
            if stepwise is not None:
                leaves |= stepwise.scores(model)
                continue
            sequential = Sequential(model, timeline(), chunk_size, stores_states)
            found, states = sequential.scores(), {*model.states, *model.states.values()}
        masked = ~ring.usable()
        for path in found.keys() - states:
            found[path].masked_fill_(with_rank(masked, found[path].ndim), 0)
        leaves |= found
        if len(sequential.orphans.first):
            orphans = spanned(ring, sequential.orphans) & ~masked
            unscored = orphans if unscored is None else unscored | orphans
    return Scores(leaves, unscored)


def _check_states(modules: list[Module]) -> None:
    owners: dict[Path, object] = {}
    for rnn in (rnn for module in modules for rnn in rnns_in(module)):
        for path in rnn_states(rnn):
            if owners.setdefault(path, network := next(rnn.children())) is not network:
                raise ValueError(
                    f"Two recurrent modules keep their state in {show(path)}. Give each its own "
                    "in_keys and out_keys."
                )


def _check_owner_of_state(critic: Module, ring: Ring, marks: Collection[Path]) -> None:
    """An actor that this call does not see may keep its own state under the same default name."""
    table = ring.table
    acted = any(map(table.has, paths_of(ring.keys, "action_log_prob")))
    for path in [path for rnn in rnns_in(critic) for path in rnn_states(rnn)]:
        never_ran = fingerprint_key(path) in marks or table.has(fingerprint_key(path))
        if acted and path in _DEFAULT_STATES and table.has(path) and not never_ran:
            raise ValueError(
                f"refresh would replace {show(path)} by the critic's state, but under that default "
                "key it may be the actor's. Pass actor= as well, or give the critic's module its "
                "own in_keys and out_keys."
            )
