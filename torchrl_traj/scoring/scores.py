"""Decides whether each module runs step by step or along sequences, and runs it."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torchrl.envs import Transform

from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import Keys, Path, as_path, merged_keys, path_of, paths_of, show
from torchrl_traj.ring.ring import Ring
from torchrl_traj.scoring.model import Model, Module, share_a_trunk
from torchrl_traj.scoring.probe import mixes_steps
from torchrl_traj.scoring.recurrent import rnn_states, rnns_in, states_of, transformers_in
from torchrl_traj.scoring.sequences import Order, Sequential, Timeline, spanned
from torchrl_traj.scoring.source import Source
from torchrl_traj.scoring.stepwise import Stepwise
from torchrl_traj.scoring.transform import fingerprint_key
from torchrl_traj.tensors import Leaves
from torchrl_traj.transforms import ScoreTransform, parts_of

# TorchRL's recurrent modules keep their states under these keys by default.
_DEFAULT_STATES = [("recurrent_state",), ("recurrent_state_h",), ("recurrent_state_c",)]


class Scores(NamedTuple):
    """Holds the modules' results for all the steps of a ring."""

    leaves: Leaves  # Each is [ring.size, ...], in step order.
    # This is True at steps that could not be scored, because a module with memory needs the start
    # of their episode, which is not stored. It is None if there are none.
    unscored: Tensor | None


def value_heads(critic: Module | None, transform: Transform | None, keys: Keys) -> dict[Path, Path]:
    """Maps each value key that ``keys`` or ``transform`` names to the key of its next value."""
    heads = {path_of(keys, "value"): path_of(keys, "next_value")}
    if critic is None:
        return heads
    for part in parts_of(transform):
        if isinstance(part, ScoreTransform):
            names = merged_keys(keys, part.keys)
            heads.setdefault(path_of(names, "value"), path_of(names, "next_value"))
            continue
        reads = {as_path(key) for key in getattr(part, "in_keys", None) or ()}
        for path in map(as_path, getattr(critic, "out_keys", ())):
            if ("next", *path) in reads and path not in map(as_path, critic.in_keys):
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
    """Runs the modules over every step, along sequences if that is asked for or needed.

    With ``stores_states``, the results of a run along sequences include the new recurrent states.
    """
    ring, table, asked = source.ring, source.ring.table, sequences
    modules = [module for module in (actor, critic) if module is not None]
    timeline = functools.cache(lambda: Timeline(ring, order))
    leaves: Leaves = {}
    if any(map(transformers_in, modules)):
        if sequences is False:
            raise ValueError(
                "A TransformerModule has no stored state, so it cannot score a step alone, as "
                "sequences=False asks. Pass sequences=True."
            )
        sequences = True
    for state in [path for module in modules for path in states_of(module) if stores_states]:
        if sequences is False or (table.has(state) and not sequences and order.fault):
            continue
        # An all-zero state means that this RNN did not run during collection. ``refresh``
        # overwrites the zeros, so we store a flag under the state's fingerprint key for next time.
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
        Model(source, *pair, heads, bool(asked or (sequences and _has_states(pair))))
        for pair in pairs
        if pair != (None, None)
    ]
    for position, model in enumerate(models):
        if asked is None and not (model.sequences or order.fault) and mixes_steps(model):
            models[position] = Model(source, model.actor, model.critic, heads, sequences=True)
    unscored = None
    if any(model.sequences for model in models):
        _check_states(modules)
        if stores_states and actor is None and critic is not None:
            _check_owner_of_state(critic, ring, leaves)
    stepwise = functools.cache(
        lambda: Stepwise(source, chunk_size, None if order.fault else timeline)
    )
    for model in models:
        with model.evaluating():
            if not model.sequences:
                leaves |= stepwise().scores(model)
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


def _has_states(pair: tuple[Module | None, Module | None]) -> bool:
    """Returns whether the actor or the critic has a recurrent state or a transformer."""
    return any(states_of(x) or transformers_in(x) for x in pair if x is not None)


def _check_states(modules: list[Module]) -> None:
    """Raises if two different recurrent networks keep their states under the same key."""
    owners: dict[Path, object] = {}
    for rnn in (rnn for module in modules for rnn in rnns_in(module)):
        for path in rnn_states(rnn):
            if owners.setdefault(path, network := next(rnn.children())) is not network:
                raise ValueError(
                    f"Two recurrent modules keep their state in {show(path)}. Give each its own "
                    "in_keys and out_keys."
                )


def _check_owner_of_state(critic: Module, ring: Ring, marks: Collection[Path]) -> None:
    """Raises if storing the critic's state might overwrite that of an actor that was not passed.

    Both would use TorchRL's default key. ``marks`` has the fingerprint keys of the states that this
    call found to be all zeros, which no actor can have written.
    """
    table = ring.table
    acted = any(map(table.has, paths_of(ring.keys, "action_log_prob")))
    for path in [path for rnn in rnns_in(critic) for path in rnn_states(rnn)]:
        never_ran = fingerprint_key(path) in marks or table.has(fingerprint_key(path))
        if acted and path in _DEFAULT_STATES and table.has(path) and not never_ran:
            raise ValueError(
                f"refresh would replace {show(path)} by the critic's recurrent state, but that is "
                "TorchRL's default key, so the stored state may be the actor's. Pass actor= as "
                "well, or give the critic's recurrent module its own in_keys and out_keys."
            )
