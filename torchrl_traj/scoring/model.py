"""Wraps an actor, a critic or both as one function from stored entries to scores.

The *scores* are the critic's values and the actor's log-probabilities of the stored actions. A
*trunk* is the leading modules that the actor and the critic have in common, which run only once.
*Leaves* are a TensorDict's tensors, as a flat dictionary.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode

from torchrl_traj import compat
from torchrl_traj.keys import Key, Keys, Path, as_path, named, paths_of, show
from torchrl_traj.scoring.recurrent import (
    network_of,
    rnn_states,
    rnns_in,
    states_of,
    unroll,
    within,
)
from torchrl_traj.scoring.source import Inputs, Source
from torchrl_traj.tensors import Leaves, assemble, moved, take_apart, under

IS_INIT = "is_init"
Module: TypeAlias = TensorDictModuleBase


def device_of(*modules: object) -> torch.device | None:
    """Returns the device of the first parameter or buffer in the modules, or None."""
    for module in modules:
        if isinstance(module, nn.Module):
            for tensor in itertools.chain(module.parameters(), module.buffers()):
                return tensor.device
    return None


@contextmanager
def in_eval_mode(modules: Iterable[object]) -> Iterator[None]:
    """Puts the modules in eval mode, and afterwards restores the mode of each submodule."""
    modules = [module for module in modules if isinstance(module, nn.Module)]
    modes = [(part, part.training) for module in modules for part in within(module, nn.Module)]
    try:
        for module in modules:
            module.eval()  # type: ignore[attr-defined]
        yield
    finally:
        # ``train`` also sets a module's children, but they come later in this list.
        for part, training in modes:
            if part.training != training:
                part.train(training)


def check_modules(actor: TensorDictModuleBase, critic: TensorDictModuleBase) -> None:
    """Raises unless the actor and the critic are each a TensorDict module or None."""
    if critic is not None and not hasattr(critic, "in_keys"):
        raise TypeError(
            f"critic must be a TensorDict module, got {type(critic).__name__}. Wrap it: "
            'ValueOperator(network, in_keys=["observation"]).'
        )
    if actor is not None and not hasattr(actor, "in_keys"):
        raise _no_actor(actor)


def _no_actor(actor: object) -> TypeError:
    return TypeError(
        f"actor must be probabilistic, like ProbabilisticActor, got {type(actor).__name__}. Pass "
        "the actor itself, without its exploration module; or a TensorDict module that reads the "
        "stored action and writes 'target_log_prob'."
    )


def _writes_log_prob(actor: Module, keys: Keys) -> bool:
    """Returns True if the actor writes ``target_log_prob``, and False if it has a distribution.

    Raises if the actor offers neither way to get the log-probability of the stored action.
    """
    if hasattr(actor, "get_dist"):
        return False
    written = {as_path(key) for key in getattr(actor, "out_keys", ())}
    # A module that samples would give the log-probability of a new action, not the stored one.
    draws = bool(within(actor, ProbabilisticTensorDictModule))
    if draws or not written.issuperset(paths_of(keys, "target_log_prob")):
        raise _no_actor(actor)
    return True


def share_a_trunk(actor: Module, critic: Module) -> bool:
    """Returns whether the actor and the critic begin with the same module."""
    return _alike(_parts(actor, critic)[0], _parts(critic, actor)[0])


def _alike(a: Module, b: Module) -> bool:
    """Returns whether two modules compute the same outputs from the same inputs.

    That is never so for a module that samples.
    """
    wrappers = all(isinstance(x, TensorDictModule) and type(x) is type(a) for x in (a, b))
    same = wrappers and a.module is b.module and (a.in_keys, a.out_keys) == (b.in_keys, b.out_keys)
    return (a is b or same) and not within(a, ProbabilisticTensorDictModule)


def _parts(module: Module, other: Module | None) -> list[Module]:
    """Flattens a ``TensorDictSequential`` into the modules that it runs, in order.

    A subclass that changes how they run stays whole. So does a sequence that ``other`` contains
    too, unless it has a recurrent or probabilistic module inside.
    """
    kinds = TensorDictSequential, ProbabilisticTensorDictSequential
    methods = "forward", "get_dist", "get_dist_params", "log_prob"
    plainly = any(
        all(getattr(type(module), name, None) is getattr(kind, name, None) for name in methods)
        for kind in kinds
    )
    if not plainly or module.partial_tolerant:
        return [module]
    shared = any(part is module for part in within(other, TensorDictSequential))
    if shared and not rnns_in(module) and not within(module, ProbabilisticTensorDictModule):
        return [module]
    return [part for child in module.module.children() for part in _parts(child, other)]


class Model:
    """Computes values, log-probabilities and new recurrent states from a module's inputs.

    A call returns values and log-probabilities under their keys, and states under their out-keys.

    Args:
        source: where the inputs are read from.
        actor: the policy, or None.
        critic: the value network, or None.
        heads: maps each value key to look for to the key of its next value.
        sequences: whether the modules will run along time. A recurrent state then need not be
            stored.
    """

    def __init__(
        self,
        source: Source,
        actor: Module | None,
        critic: Module | None,
        heads: dict[Path, Path],
        sequences: bool,
    ) -> None:
        self.source, self.actor, self.critic, self.heads = source, actor, critic, heads
        self.modules = [module for module in (actor, critic) if module is not None]
        self.device = device_of(critic, actor) or source.ring.device
        self.states = {k: out for module in self.modules for k, out in states_of(module).items()}
        self.sequences = sequences
        self.sampled = [as_path(key) for key in getattr(actor, "dist_sample_keys", None) or ()]
        self.inputs: Inputs = {}
        self.critic_inputs: Inputs = {}
        self.next_inputs: Inputs = {}
        if critic is not None:
            self.critic_inputs = self._inputs(critic, (), "critic")
            self.inputs |= self.critic_inputs
            self.next_inputs = self._inputs(critic, ("next",), "critic")
        self._scores_itself = actor is not None and _writes_log_prob(actor, source.ring.keys)
        if actor is not None and self._scores_itself:
            self.inputs |= self._inputs(actor, (), "actor")
        elif actor is not None:
            keys, table = source.ring.keys, source.ring.table
            self._actions = paths_of(keys, "action")
            renamed = "action" in named(keys) and len(self._actions) == 1
            renamed = renamed and table.has(self._actions[0])
            self._sampled = None if renamed else getattr(actor, "dist_sample_keys", None)
            self.inputs |= self._inputs(actor, (), "actor", self._sampled or self._actions)
        self._divide()

    def _divide(self) -> None:
        """Splits the modules into the trunk, the rest of the critic and the rest of the actor.

        They stay whole unless there are two of them, or there may be recurrent modules to
        ``unroll``.
        """
        actor, critic = self.actor, self.critic
        apart = len(self.modules) == 2 or (self.sequences and bool(self.states))
        valuing = [] if critic is None else _parts(critic, actor) if apart else [critic]
        acting = [] if actor is None else _parts(actor, critic) if apart else [actor]
        self._trunk = []
        while valuing and acting and _alike(valuing[0], acting[0]):
            self._trunk.append(valuing.pop(0))
            del acting[0]
        self._valuing, self._acting, self._policy = valuing, [], actor
        while len(acting) > 1 and not within(acting[0], ProbabilisticTensorDictModule):
            self._acting.append(acting.pop(0))
        if self._scores_itself:
            self._acting += acting
        elif actor is not None and (self._trunk or self._acting):
            composite = actor.return_composite
            self._policy = ProbabilisticTensorDictSequential(*acting, return_composite=composite)
        parts = [*self._trunk, *self._valuing, *self._acting]
        self._unrolled = [part for part in parts if self.sequences and network_of(part)]
        # ``unroll`` can return these states at every step of a sequence, and not only at its last.
        self.unrolled_states = {path for rnn in self._unrolled for path in rnn_states(rnn)}

    def _inputs(self, module: Module, prefix: Path, who: str, more: Iterable[Key] = ()) -> Inputs:
        """Finds the entries that feed the module's inputs, and the keys in ``more``.

        They are looked for under ``prefix``, which is ``("next",)`` for the next value. Inputs that
        the module computes itself are left out. ``who`` names the module in errors.
        """
        paths, flags = self.source.paths, self.source.ring.table.flag_paths
        computed = [as_path(key) for key in getattr(module, "out_keys", ())]
        optional = {path for rnn in rnns_in(module) for path in rnn_states(rnn)}
        inputs: Inputs = {}
        for key in map(as_path, [*module.in_keys, *more]):
            if self.sequences and prefix and key in self.states:
                continue
            self.source.check_known([prefix + key])
            found = under(paths, [prefix + key])
            # A TensorDictSequential may list a nested key as an input, although it writes the
            # entries under that key itself.
            made = [p for p in computed if p != key and (under([p], [key]) or under([key], [p]))]
            if not found and key[-1] == IS_INIT:
                inputs[key] = None
            elif not (found or made or key == ("_",) or (self.sequences and key in optional)):
                advice = "pass sequences=True" if key in optional else f"change the {who}'s in_keys"
                raise KeyError(
                    f"The {who} reads {show(key)}, but the data has no {show(prefix + key)}. "
                    f"Store it, or {advice}."
                )
            inputs |= {path[len(prefix) :]: path for path in found}
        if "episode_start" in flags and not prefix and flags["is_init"] in inputs:
            # In slices, is_init also marks the slice's start, which must not reset the state.
            inputs[flags["is_init"]] = flags["episode_start"]
        return inputs

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Sets eval mode, and TorchRL's recurrent mode if the model runs along time."""
        with in_eval_mode(self.modules), set_recurrent_mode(self.sequences):
            yield

    def __call__(
        self, leaves: Leaves, batch: Sequence[int], acting: bool = True, every_state: bool = False
    ) -> Leaves:
        """Runs the modules on ``leaves``, whose batch shape is ``batch``.

        ``acting=False`` runs the critic alone. ``every_state`` is passed to ``unroll``.
        """

        def run(parts: list[Module], data: TensorDictBase) -> TensorDictBase:
            for part in parts:
                data = unroll(part, data, every_state) if part in self._unrolled else part(data)
            return data

        leaves = {path: moved(x, self.device) for path, x in leaves.items()}
        groups, lookup = self.source.groups, self.source.ring.table.lookup
        shared = run(self._trunk, assemble(leaves, groups, batch, self.device, lookup=lookup))
        results: Leaves = {}
        seen: list[TensorDictBase] = []
        if self.critic is not None:
            seen.append(run(self._valuing, shared if self.actor is None else shared.copy()))
            results |= self._values(seen[-1])
        if self.actor is not None and acting:
            seen.append(run(self._acting, shared))
            results |= self._log_probs(seen[-1])
        if self.sequences:
            for data in seen:
                results |= {out: data.get(out) for out in self.states.values() if out in data}
        return results

    def _values(self, data: TensorDictBase) -> Leaves:
        found = {path: compat.entry_at(data, path) for path in self.heads}
        if all(value is None for value in found.values()):
            raise KeyError(
                f"The critic wrote no {' or '.join(map(show, self.heads))}; its out_keys are "
                f"{getattr(self.critic, 'out_keys', None)}. Name its output with Keys(value=...)."
            )
        return {path: value for path, value in found.items() if value is not None}

    def _log_probs(self, data: TensorDictBase) -> Leaves:
        """Returns the stored action's log-probability, shaped like the stored one if it can be."""
        keys, table, policy = self.source.ring.keys, self.source.ring.table, self._policy
        assert policy is not None
        targets = paths_of(keys, "target_log_prob")
        if self._scores_itself:
            heads = [data.get(path) for path in targets]
        elif self._sampled:
            heads = _heads_of(policy.log_prob(data))
        else:
            heads = _heads_of(policy.get_dist(data).log_prob(data.get(self._actions[0])))
        if len(targets) not in (1, len(heads)):
            raise ValueError(
                f"Keys names {len(targets)} target_log_prob entries, but the actor has "
                f"{len(heads)} heads. Name one for each head, or one for their sum."
            )
        heads = heads if len(targets) == len(heads) else [_joint(heads)]
        for number, stored in enumerate(paths_of(keys, "action_log_prob")[: len(heads)]):
            shape = table.template(stored).shape[2:] if table.has(stored) else None
            if shape is not None and shape.numel() == heads[number].shape[data.ndim :].numel():
                heads[number] = heads[number].reshape(data.shape + shape)
        return dict(zip(targets, heads))


def _heads_of(log_prob: Tensor | TensorDictBase) -> list[Tensor]:
    return [log_prob] if isinstance(log_prob, Tensor) else list(take_apart(log_prob)[0].values())


def _joint(heads: list[Tensor]) -> Tensor:
    """Sums the action heads' log-probabilities, also over any axes that they do not all share."""
    rank = min(head.ndim for head in heads)
    while any(head.shape[:rank] != heads[0].shape[:rank] for head in heads):
        rank -= 1
    return torch.stack([x.flatten(rank).sum(-1) if x.ndim > rank else x for x in heads]).sum(0)
