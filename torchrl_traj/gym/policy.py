"""Running a TensorDict policy on a dictionary of tensors.

The usual modules are taken apart, since their TensorDict handling costs more than a small network.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    InteractionType,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import Tensor, nn
from torchrl import modules
from torchrl.data import TensorSpec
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
_GAUSSIANS = (torch.distributions.Normal, modules.IndependentNormal)
# Layers whose results in training mode depend on chance or on the other lanes.
_LAYERS_WITH_MODES = (
    *compat.DROPOUT_AND_NORM_LAYERS,
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.RReLU,
    modules.BatchRenorm1d,
)
_IGNORED = ("_",)  # TensorDict's key for an output that is thrown away


# It is handed its policy, and holds none, so that the policy is freed with its last reference.
Stage = Callable[["Policy", Leaves], Leaves]


class Policy:
    """Call it in the interaction mode that it was made for, without gradients."""

    def __init__(
        self, module: TensorDictModuleBase, lanes: int, exploration: InteractionType
    ) -> None:
        if not callable(module) or not hasattr(module, "in_keys"):
            raise TypeError(
                f"policy must be a TensorDict module, got {type(module).__name__}. Wrap it: "
                'TensorDictModule(network, in_keys=["observation"], out_keys=["action"]).'
            )
        self.module, self._lanes = module, lanes
        self.groups: Groups = {}
        self.may_reread: set[Path] = set()  # A module may keep state in what it has written.
        self.reads = [as_path(key) for key in module.in_keys]
        self.writes = [as_path(key) for key in getattr(module, "out_keys", ())]
        self.outdated = _outdated_log_probs(module)
        self._layers_with_modes = list(filter(_has_modes, within(module, nn.Module)))
        self._primers = _primers_of(module)
        # Dropout masks, for one, are drawn anew for each episode.
        self.draws_states = any(callable(value) for _, value in self._primers.values())
        self._gaussian: ProbabilisticTensorDictModule | None = None  # see ``with_log_prob``
        self._stages: list[Stage] = []
        parts = _parts(module)
        for part in parts:
            if type(part) in _WRAPPERS and compat.only_calls_its_module(part):
                self._stages.append(self._wrapper_stage(part))
            elif exploration != InteractionType.RANDOM or not _only_draws(part):
                self._stages.append(partial(Policy._on_tensordict, part=part))
            elif part is parts[-1] and _is_gaussian(part):
                self._gaussian = part
                self._stages.append(self._gaussian_stage(part))
            else:
                self._stages.append(self._drawing_stage(part))

    def __call__(self, entries: Leaves) -> Leaves:
        """``entries``, with what the policy has written. That may be the same dictionary."""
        for stage in self._stages:
            entries = stage(self, entries)
        for path in under(entries, self.outdated) if self.outdated else ():
            del entries[path]
        return entries

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Puts dropout, normalization and the like in eval mode, in which ``refresh`` runs them."""
        training = [layer for layer in self._layers_with_modes if layer.training]
        try:
            for layer in training:
                layer.training = False
            yield
        finally:
            for layer in training:
                layer.training = True

    def with_log_prob(self, steps: Leaves) -> Leaves:
        """Completes any number of steps. A last Gaussian part leaves its log-probability to this.

        Making a distribution costs more than a small network, so that is done once for a rollout.
        """
        part = self._gaussian
        if part is None or as_path(part.log_prob_key) in steps:
            return steps
        parameters = {name: steps[path] for name, path in _parameters_of(part).items()}
        distribution, action = (
            part.distribution_class(**parameters),
            as_path(part.dist_sample_keys[0]),
        )
        return steps | {as_path(part.log_prob_key): distribution.log_prob(steps[action])}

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
        """What the primers of its parts put into an episode's first step."""
        states: Leaves = {}
        for path, (spec, value) in self._primers.items():
            if not callable(value):
                state = (spec.zero() + value).expand(self._lanes, *spec.shape).clone()
            elif len(spec.shape) > 1 and spec.shape[0] == self._lanes:  # Its shape has the lanes.
                state = value()
            else:
                state = torch.stack([value() for _ in range(self._lanes)])
            states[path] = state.to(spec.dtype)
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
        reads, writes = _parameters_of(part), [as_path(part.dist_sample_keys[0])]
        writes += [as_path(part.log_prob_key)] if part.return_log_prob else []

        def stage(policy: Policy, entries: Leaves) -> Leaves:
            if not all(path in entries for path in reads.values()):
                return policy._on_tensordict(entries, part)
            parameters = {name: entries[path] for name, path in reads.items()}
            distribution = part.distribution_class(**parameters, **part.distribution_kwargs)
            if part.return_log_prob:
                drawn = sample_and_log_prob(distribution, reparameterize=distribution.has_rsample)
            else:
                drawn = (
                    distribution.rsample() if distribution.has_rsample else distribution.sample(),
                )
            return policy._written(entries, writes, drawn)

        return stage

    def _gaussian_stage(self, part: ProbabilisticTensorDictModule) -> Stage:
        reads, action = _parameters_of(part), as_path(part.dist_sample_keys[0])
        in_general = self._drawing_stage(part)

        def stage(policy: Policy, entries: Leaves) -> Leaves:
            loc, scale = entries.get(reads["loc"]), entries.get(reads["scale"])
            if loc is None or scale is None or loc.shape != scale.shape or loc.ndim < 2:
                return in_general(policy, entries)
            noise = torch.randn(loc.shape, dtype=loc.dtype, device=loc.device)
            entries[action] = loc + noise * scale
            return entries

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
                entries |= {p: leaf.clone() for p, leaf in tensors_of({path: x}, {}).items()}
            elif x.shape[:1] != (self._lanes,):
                raise ValueError(
                    f"The policy's {show(path)} has shape {list(x.shape)}, but its leading dim "
                    f"must be num_envs={self._lanes}."
                )
            else:
                entries[path] = x.clone()  # The module may write into it again.
        return entries


def _has_modes(layer: nn.Module) -> bool:
    kind = type(layer)
    if isinstance(layer, torch.jit.ScriptModule):  # It keeps only the name of its class.
        kind = getattr(nn, getattr(layer, "original_name", ""), kind)
    # ``ConsistentDropout`` is there to explore.
    return issubclass(kind, _LAYERS_WITH_MODES) and not issubclass(kind, modules.ConsistentDropout)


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


def _only_draws(part: TensorDictModuleBase) -> bool:
    if type(part) not in _DRAWS:
        return False
    kind = part.distribution_class
    one_tensor = isinstance(kind, type) and not issubclass(kind, CompositeDistribution)
    return one_tensor and len(part.dist_sample_keys) == 1 and compat.only_draws_once(part)


def _is_gaussian(part: ProbabilisticTensorDictModule) -> bool:
    reads = _parameters_of(part)
    plain = part.distribution_class in _GAUSSIANS and not part.distribution_kwargs
    keeps_parameters = as_path(part.dist_sample_keys[0]) not in reads.values()
    return plain and keeps_parameters and part.return_log_prob and reads.keys() == {"loc", "scale"}


def _parameters_of(part: ProbabilisticTensorDictModule) -> dict[str, Path]:
    """The entry that gives each argument of a distribution."""
    return {as_path(name)[-1]: as_path(key) for name, key in zip(part.dist_keys, part.in_keys)}


def _primers_of(module: TensorDictModuleBase) -> dict[Path, tuple[TensorSpec, object]]:
    """The spec of each state, and its first value or a function that gives one."""
    found = get_primers_from_module(module, warn=False) if isinstance(module, nn.Module) else None
    return {
        as_path(key): (spec, primer.default_value[key])
        for primer in ([] if found is None else found.modules())
        if hasattr(primer, "primers")
        for key, spec in primer.primers.items(True, True)
    }


def exploration_of(given: InteractionType | None) -> InteractionType:
    """As in TorchRL's ``Collector``, None means RANDOM."""
    if given is None:
        return InteractionType.RANDOM
    if not isinstance(given, str):  # Its members are strings too.
        raise TypeError(f"exploration_type must be an ExplorationType, got {given!r}.")
    return InteractionType.from_str(given)
