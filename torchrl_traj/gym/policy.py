"""Running a TensorDict policy on a dictionary of tensors.

The usual modules are taken apart, since their TensorDict handling costs more than a small network.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import Tensor, nn
from torchrl import modules
from torchrl.modules.distributions.utils import sample_and_log_prob
from torchrl.modules.utils import get_primers_from_module

from torchrl_traj import compat
from torchrl_traj.keys import Path, as_path, show
from torchrl_traj.scoring.model import device_of
from torchrl_traj.scoring.recurrent import within
from torchrl_traj.tensors import Groups, Leaves, assemble, take_apart, tensors_of, under

_SEQUENCES = (
    TensorDictSequential,
    ProbabilisticTensorDictSequential,
    modules.SafeSequential,
    modules.SafeProbabilisticTensorDictSequential,
    modules.ProbabilisticActor,
    modules.QValueActor,
)
_WRAPPERS = (TensorDictModule, modules.SafeModule, modules.Actor, modules.ValueOperator)
_DRAWS = (ProbabilisticTensorDictModule, modules.SafeProbabilisticModule)
_IGNORED = ("_",)  # TensorDict's key for an output that is thrown away


# It is handed its policy, and holds none, so that the policy is freed with its last reference.
Stage = Callable[["Policy", Leaves], Leaves]


class Policy:
    """Call it in random interaction mode, without gradients."""

    def __init__(self, module: TensorDictModuleBase, lanes: int) -> None:
        if not callable(module) or not hasattr(module, "in_keys"):
            raise TypeError(
                f"policy must be a TensorDict module, got {type(module).__name__}. Wrap it: "
                'TensorDictModule(network, in_keys=["observation"], out_keys=["action"]).'
            )
        self.module, self._lanes = module, lanes
        self.groups: Groups = {}
        self.may_reread: set[Path] = set()  # A module may keep state in what it has written.
        self.reads = [as_path(key) for key in module.in_keys]
        self.outdated = _outdated_log_probs(module)
        self._stages: list[Stage] = []
        for part in _parts(module):
            if type(part) in _WRAPPERS and compat.only_calls_its_module(part):
                self._stages.append(self._wrapper_stage(part))
            elif type(part) in _DRAWS and _only_draws(part):
                self._stages.append(self._drawing_stage(part))
            else:
                self._stages.append(partial(Policy._on_tensordict, part=part))

    def __call__(self, entries: Leaves) -> Leaves:
        """``entries``, with what the policy has written. That may be the same dictionary."""
        for stage in self._stages:
            entries = stage(self, entries)
        for path in under(entries, self.outdated) if self.outdated else ():
            del entries[path]
        return entries

    def needs_is_init(self) -> bool:
        """Ornstein-Uhlenbeck noise reads it too, though its ``in_keys`` do not say so."""
        noises = within(self.module, modules.OrnsteinUhlenbeckProcessModule)
        return ("is_init",) in self.reads or bool(noises)

    def device(self) -> torch.device | None:
        return device_of(self.module)

    def take_weights(self, weights: TensorDictBase | nn.Module) -> None:
        """Copies those that are not the policy's own tensors already."""
        own = TensorDict.from_module(self.module).data
        given = (
            TensorDict.from_module(weights) if isinstance(weights, nn.Module) else weights
        ).data
        addresses = {x.data_ptr() for x in take_apart(own)[0].values()}
        foreign = [p for p, x in take_apart(given)[0].items() if x.data_ptr() not in addresses]
        for path in foreign:
            if own.get(path, None) is None:
                raise KeyError(f"The weights have {show(path)}, which the policy lacks.")
        for path in foreign:
            own.get(path).copy_(given.get(path))

    def initial_states(self) -> Leaves:
        """What the primers of its recurrent parts put into an episode's first step."""
        found = (
            get_primers_from_module(self.module, warn=False)
            if isinstance(self.module, nn.Module)
            else None
        )
        states: Leaves = {}
        for primer in [] if found is None else found.modules():
            for key, spec in primer.primers.items(True, True) if hasattr(primer, "primers") else ():
                value = primer.default_value[key]
                value = value() if callable(value) else spec.zero() + value
                states[as_path(key)] = value.to(spec.dtype).expand(self._lanes, *spec.shape).clone()
        return states

    def _on_tensordict(self, entries: Leaves, part: TensorDictModuleBase) -> Leaves:
        # Copies both ways, since such a module may work in place, or in memory of its own.
        given = {path: x.clone() for path, x in entries.items()}
        found, groups, _ = take_apart(part(assemble(given, self.groups, [self._lanes], None)))
        self.groups |= groups
        self.may_reread |= found.keys() - given.keys()
        return {path: x if x is given.get(path) else x.clone() for path, x in found.items()}

    def _wrapper_stage(self, part: TensorDictModule) -> Stage:
        reads, writes = [[as_path(key) for key in keys] for keys in (part.in_keys, part.out_keys)]

        def stage(policy: Policy, entries: Leaves) -> Leaves:
            if not all(path in entries for path in reads):  # A group, or an entry that is missing.
                return policy._on_tensordict(entries, part)
            results = part.module(*[entries[path] for path in reads])
            if not isinstance(results, (Tensor, tuple)):
                keyed = all(key in results for key in part.out_keys)
                results = tuple(results[key] for key in part.out_keys) if keyed else (results,)
            return policy._written(
                entries, writes, results if isinstance(results, tuple) else (results,)
            )

        return stage

    def _drawing_stage(self, part: ProbabilisticTensorDictModule) -> Stage:
        reads = {as_path(name)[-1]: as_path(key) for name, key in zip(part.dist_keys, part.in_keys)}
        writes = [as_path(part.dist_sample_keys[0])]
        writes += [as_path(part.log_prob_key)] if part.return_log_prob else []

        def stage(policy: Policy, entries: Leaves) -> Leaves:
            if not all(path in entries for path in reads.values()):
                return policy._on_tensordict(entries, part)
            parameters = {name: entries[path] for name, path in reads.items()}
            law = part.distribution_class(**parameters, **part.distribution_kwargs)
            if part.return_log_prob:
                drawn = sample_and_log_prob(law, reparameterize=law.has_rsample)
            else:
                drawn = (law.rsample() if law.has_rsample else law.sample(),)
            return policy._written(entries, writes, drawn)

        return stage

    def _written(self, entries: Leaves, paths: list[Path], results: tuple[object, ...]) -> Leaves:
        if len(results) != len(paths):
            raise ValueError(
                f"A module of the policy gave {len(results)} results for its out_keys "
                f"{', '.join(map(show, paths))}."
            )
        for path, x in zip(paths, results):
            if path == _IGNORED:
                continue
            if not isinstance(x, Tensor):
                for old in under(entries, [path]):
                    del entries[old]
                entries |= tensors_of({path: x}, {})
            elif x.shape[:1] != (self._lanes,):
                raise ValueError(
                    f"The policy's {show(path)} has shape {list(x.shape)}, but its leading dim "
                    f"must be num_envs={self._lanes}."
                )
            else:
                entries[path] = x
        return entries


def _parts(module: TensorDictModuleBase) -> list[TensorDictModuleBase]:
    if type(module) in _SEQUENCES and compat.only_runs_its_parts(module):
        children = (
            module.module.values() if isinstance(module.module, nn.ModuleDict) else module.module
        )
        return [part for child in children for part in _parts(child)]
    return [module]


def _outdated_log_probs(module: TensorDictModuleBase) -> list[Path]:
    """The log-probabilities of actions that a later part of the policy replaces."""
    belongs_to: dict[Path, set[Path]] = {}  # what was written together with each
    outdated: set[Path] = set()
    for part in _innermost(module):
        written = {as_path(key) for key in getattr(part, "out_keys", ())}
        own = {path for path in written if path[-1].endswith("log_prob")}
        drawn = {as_path(key) for key in getattr(part, "dist_sample_keys", None) or written - own}
        outdated |= {path for path, actions in belongs_to.items() if under(written, actions)}
        outdated -= own
        belongs_to |= dict.fromkeys(own, drawn)
    return list(outdated)


def _innermost(module: TensorDictModuleBase) -> list[TensorDictModuleBase]:
    if not isinstance(module, TensorDictSequential):
        return [module]
    children = module.module.values() if isinstance(module.module, nn.ModuleDict) else module.module
    return [part for child in children for part in _innermost(child)]


def _only_draws(part: ProbabilisticTensorDictModule) -> bool:
    kind = part.distribution_class
    one_tensor = isinstance(kind, type) and not issubclass(kind, CompositeDistribution)
    return one_tensor and len(part.dist_sample_keys) == 1 and compat.only_draws_once(part)
