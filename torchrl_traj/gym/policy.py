"""Runs a TensorDict policy on a flat dictionary of tensors.

Handling TensorDicts costs more than running a small network. So the policy is split into its
*parts*, which are the modules of its sequences, and each part becomes a *stage*: a function from
entries to entries. The stages of common module types call the network or the distribution directly.
Any other part is called on a TensorDict, as usual.

A *lane* is one environment of the vector environment.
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
_PROBABILISTIC_MODULES = (ProbabilisticTensorDictModule, modules.SafeProbabilisticModule)
_GAUSSIANS = (torch.distributions.Normal, modules.IndependentNormal)
# Layers whose output in training mode is random, or depends on the other lanes in the batch.
_LAYERS_WITH_MODES = (
    *compat.DROPOUT_AND_NORM_LAYERS,
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.RReLU,
    modules.BatchRenorm1d,
)
_IGNORED = ("_",)  # TensorDict's key for an output that is discarded.


# A stage takes its ``Policy`` as an argument instead of holding it. That avoids a reference cycle,
# so the policy is freed as soon as its last reference goes.
Stage = Callable[["Policy", Leaves], Leaves]


class Policy:
    """A user's policy module, prepared for fast calls on ``[lanes, ...]`` entries.

    Call it without gradients, and under the interaction type that was given as ``exploration``.
    """

    def __init__(
        self, module: TensorDictModuleBase, lanes: int, exploration: InteractionType
    ) -> None:
        if not callable(module) or not hasattr(module, "in_keys"):
            raise TypeError(
                f"policy must be a TensorDict module, got {type(module).__name__}. Wrap it: "
                'TensorDictModule(network, in_keys=["observation"], out_keys=["action"]).'
            )
        self.module, self._lanes = module, lanes
        self.groups: Groups = {}  # The extra batch dims of nested TensorDicts that it writes.
        # Keys added by parts that run on a TensorDict. Such a part may keep its state in them, and
        # read them again at the next step.
        self.may_reread: set[Path] = set()
        self.reads = [as_path(key) for key in module.in_keys]
        self.writes = [as_path(key) for key in getattr(module, "out_keys", ())]
        self.outdated = _outdated_log_probs(module)
        self._layers_with_modes = list(filter(_has_modes, within(module, nn.Module)))
        self._primers = _primers_of(module)
        # Whether initial states must be drawn again for each episode, as dropout masks are.
        self.draws_states = any(callable(value) for _, value in self._primers.values())
        # The last part, if it is a Gaussian whose log-probability is left to ``with_log_prob``.
        self._gaussian: ProbabilisticTensorDictModule | None = None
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
        """Runs the policy, and returns ``entries`` with its outputs. It may update ``entries``."""
        for stage in self._stages:
            entries = stage(self, entries)
        if self.outdated:
            for path in under(entries, self.outdated):
                del entries[path]
        return entries

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Temporarily puts dropout, normalization and similar layers in eval mode.

        ``refresh`` runs them in eval mode too, so both get the same outputs from the same weights.
        """
        training = [layer for layer in self._layers_with_modes if layer.training]
        try:
            for layer in training:
                layer.training = False
            yield
        finally:
            for layer in training:
                layer.training = True

    def with_log_prob(self, steps: Leaves) -> Leaves:
        """Returns ``steps`` with the log-probability that a final Gaussian part left out, if any.

        Building a distribution costs more than running a small network, so it is done here once for
        a whole rollout. ``steps`` may have any batch shape.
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
        """Returns whether the policy reads ``is_init``.

        Ornstein-Uhlenbeck noise reads it although its ``in_keys`` do not list it.
        """
        noises = within(self.module, modules.OrnsteinUhlenbeckProcessModule)
        return ("is_init",) in self.reads or bool(noises)

    def device(self) -> torch.device | None:
        return device_of(self.module)

    def take_weights(self, weights: TensorDictBase | nn.Module) -> None:
        """Copies ``weights`` into the policy, skipping tensors that already share its memory."""
        own = TensorDict.from_module(self.module).data
        given = (
            TensorDict.from_module(weights) if isinstance(weights, nn.Module) else weights
        ).data
        addresses = {x.data_ptr() for x in take_apart(own)[0].values()}
        foreign = [p for p, x in take_apart(given)[0].items() if x.data_ptr() not in addresses]
        for path in foreign:
            if own.get(path, None) is None:
                raise KeyError(
                    f"The weights have {show(path)}, which the policy lacks. Pass the weights of a "
                    "module with the same structure as the collector's policy."
                )
        for path in foreign:
            own.get(path).copy_(given.get(path))

    def initial_states(self) -> Leaves:
        """Returns the entries with which an episode starts, such as an RNN's hidden state.

        They come from the ``make_tensordict_primer()`` of the policy's modules.
        """
        states: Leaves = {}
        for path, (spec, value) in self._primers.items():
            if not callable(value):
                state = (spec.zero() + value).expand(self._lanes, *spec.shape).clone()
            # The spec's shape already includes the lanes.
            elif len(spec.shape) > 1 and spec.shape[0] == self._lanes:
                state = value()
            else:
                state = torch.stack([value() for _ in range(self._lanes)])
            states[path] = state.to(spec.dtype)
        return states

    def _on_tensordict(self, entries: Leaves, part: TensorDictModuleBase) -> Leaves:
        """Runs a part in the ordinary way, on a TensorDict. This works for any module."""
        # Copy the inputs, which the module may change in place, and the outputs, whose memory it
        # may reuse.
        given = {path: x.clone() for path, x in entries.items()}
        found, groups, _ = take_apart(part(assemble(given, self.groups, [self._lanes], None)))
        self.groups |= groups
        self.may_reread |= found.keys() - given.keys()
        return {path: x if x is given.get(path) else x.clone() for path, x in found.items()}

    def _wrapper_stage(self, part: TensorDictModule) -> Stage:
        """Returns a stage that calls the network inside a ``TensorDictModule`` directly."""
        reads, writes = [[as_path(key) for key in keys] for keys in (part.in_keys, part.out_keys)]

        def stage(policy: Policy, entries: Leaves) -> Leaves:
            # An input is a nested TensorDict, or is missing.
            if not all(path in entries for path in reads):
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
        """Returns a stage that builds a part's distribution and samples from it directly."""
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
        """Returns a stage that samples ``loc + noise * scale`` without building a distribution."""
        reads, action = _parameters_of(part), as_path(part.dist_sample_keys[0])
        general_stage = self._drawing_stage(part)

        def stage(policy: Policy, entries: Leaves) -> Leaves:
            loc, scale = entries.get(reads["loc"]), entries.get(reads["scale"])
            if loc is None or scale is None or loc.shape != scale.shape or loc.ndim < 2:
                return general_stage(policy, entries)
            noise = torch.randn(loc.shape, dtype=loc.dtype, device=loc.device)
            entries[action] = loc + noise * scale
            return entries

        return stage

    def _written(self, entries: Leaves, paths: list[Path], results: tuple[object, ...]) -> Leaves:
        """Checks a part's ``results``, and copies them into ``entries`` under ``paths``."""
        if len(results) != len(paths):
            raise ValueError(
                f"A module of the policy returned {len(results)} results for its out_keys "
                f"{', '.join(map(show, paths))}. Give it one out_key for each result."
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
                    f"must be num_envs={self._lanes}. Return one row for each environment."
                )
            else:
                entries[path] = x.clone()  # The module may reuse this memory at its next call.
        return entries


def _has_modes(layer: nn.Module) -> bool:
    """Returns whether ``layer`` must be in eval mode during collection."""
    kind = type(layer)
    if isinstance(layer, torch.jit.ScriptModule):  # A scripted module keeps only its class's name.
        kind = getattr(nn, getattr(layer, "original_name", ""), kind)
    # ``ConsistentDropout`` is meant for exploration, so it keeps its mode.
    return issubclass(kind, _LAYERS_WITH_MODES) and not issubclass(kind, modules.ConsistentDropout)


def _parts(module: TensorDictModuleBase) -> list[TensorDictModuleBase]:
    """Flattens nested sequences into a list, if they only run their modules in order."""
    if type(module) in _SEQUENCES and compat.only_runs_its_parts(module):
        children = (
            module.module.values() if isinstance(module.module, nn.ModuleDict) else module.module
        )
        return [part for child in children for part in _parts(child)]
    return [module]


def _outdated_log_probs(module: TensorDictModuleBase) -> list[Path]:
    """Returns the keys of log-probabilities whose action a later part of the policy replaces.

    An exploration module does that, for example. Such a value does not describe the action that was
    taken, so it is dropped.
    """
    belongs_to: dict[Path, set[Path]] = {}  # The action keys that each log-probability describes.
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
    """Flattens all nested sequences into a list of modules, including those ``_parts`` keeps."""
    if not isinstance(module, TensorDictSequential):
        return [module]
    children = module.module.values() if isinstance(module.module, nn.ModuleDict) else module.module
    return [part for child in children for part in _innermost(child)]


def _only_draws(part: TensorDictModuleBase) -> bool:
    """Returns whether ``part`` does nothing but sample one tensor from a distribution."""
    if type(part) not in _PROBABILISTIC_MODULES:
        return False
    kind = part.distribution_class
    one_tensor = isinstance(kind, type) and not issubclass(kind, CompositeDistribution)
    return one_tensor and len(part.dist_sample_keys) == 1 and compat.only_draws_once(part)


def _is_gaussian(part: ProbabilisticTensorDictModule) -> bool:
    """Returns whether ``part`` is a plain Gaussian whose log-probability can be computed later."""
    reads = _parameters_of(part)
    plain = part.distribution_class in _GAUSSIANS and not part.distribution_kwargs
    keeps_parameters = as_path(part.dist_sample_keys[0]) not in reads.values()
    return plain and keeps_parameters and part.return_log_prob and reads.keys() == {"loc", "scale"}


def _parameters_of(part: ProbabilisticTensorDictModule) -> dict[str, Path]:
    """Returns the key of the entry that supplies each argument of a part's distribution."""
    return {as_path(name)[-1]: as_path(key) for name, key in zip(part.dist_keys, part.in_keys)}


def _primers_of(module: TensorDictModuleBase) -> dict[Path, tuple[TensorSpec, object]]:
    """Returns the spec of each state, with its initial value or a function that draws one."""
    found = get_primers_from_module(module, warn=False) if isinstance(module, nn.Module) else None
    if found is None:
        return {}
    return {
        as_path(key): (spec, primer.default_value[key])
        for primer in found.modules()
        if hasattr(primer, "primers")
        for key, spec in primer.primers.items(True, True)
    }


def exploration_of(given: InteractionType | None) -> InteractionType:
    """Validates an ``exploration_type``. As in TorchRL's ``Collector``, None means RANDOM."""
    if given is None:
        return InteractionType.RANDOM
    if not isinstance(given, str):  # The members of ``InteractionType`` are strings too.
        raise TypeError(f"exploration_type must be an ExplorationType, got {given!r}.")
    return InteractionType.from_str(given)
