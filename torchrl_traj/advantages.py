"""Defines ``GAE`` and ``VTrace``, which subclass TorchRL's estimators of the same names.

They run the networks through ``scoring``, and compute the estimates with ``functional``. V is a
step's value, and V' is the value of its next observation.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, skip_existing
from torch import Tensor
from torchrl.objectives import value
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_traj import compat, functional
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import DEFAULT_KEYS, INDEX, Key, Keys, as_path, keys_in_force, path_of
from torchrl_traj.ring.ring import ring_of
from torchrl_traj.scoring.refresh import checked_sequences, rollout_scores
from torchrl_traj.tensors import Leaves, moved, take_apart, under
from torchrl_traj.transforms import (
    Entries,
    Operands,
    RhoTransform,
    boundaries,
    refuse_skips,
    standardized,
)

Parameters: TypeAlias = TensorDictBase | None
_MASK = path_of(DEFAULT_KEYS, "mask")


class Call:
    """Holds one call of an estimator: its data, the names of its entries and its time dimension.

    ``work`` is the data, or a shallow copy with extra entries for our own use. Only
    ``score_critic`` and ``finish`` write to the caller's ``data``.
    """

    def __init__(
        self, estimator: ValueEstimatorBase, data: TensorDictBase, time_dim: int | None
    ) -> None:
        if data.ndim < 1:
            raise RuntimeError(
                f"Expected input tensordict to have at least one dimension, got {data.batch_size}."
            )
        self._estimator, self._names = estimator, estimator.tensor_keys
        self._data = self.work = data
        self.time_dim = compat.time_dim_for(estimator, data, time_dim)
        self.keys = _keys(self._names, data)
        if (
            data.ndim == 1
            and time_dim is None
            and INDEX in data
            and "time" not in compat.dim_names(data)
        ):
            _refuse_shuffled(data, self.keys, type(estimator).__name__)
        if (valid := getattr(self._names, "valid", None)) is not None:
            self.work = data.copy().set(_MASK, _valid_and_unmasked(data, valid))

    def score_critic(self, params: Parameters, target_params: Parameters) -> None:
        """Writes V under ``params`` and V' under ``target_params``, if there is a critic."""
        critic = self._estimator.value_network
        paths = [path_of(self.keys, field) for field in ("value", "next_value")]
        if critic is None or skip_existing():
            paths = [path for path in paths if compat.entry_at(self._data, path) is None]
        if paths and critic is None:
            raise ValueError(
                f"The tensor with key {paths[0][0] if len(paths[0]) == 1 else paths[0]} is "
                "missing, and no value network was provided."
            )
        if critic is not None and self._estimator.shifted:
            self._stand_in_for_next_inputs(critic)
            # With ``shifted``, TorchRL marks the steps whose next value it had no room to compute.
            # We compute them all, so every step is valid.
            self._data["shifted_valid"] = torch.ones(
                self._data.shape,
                dtype=torch.bool,
                device=self._data[path_of(self.keys, "reward")].device,
            )
        if paths:
            params = None if params is None else params.detach()
            values = self._values(
                critic, params, params if target_params is None else target_params
            )
            for data in (self._data, self.work):
                compat.set_entries(data, [(path, values[path]) for path in paths])

    def _stand_in_for_next_inputs(self, critic: TensorDictModuleBase) -> None:
        """Fills in the critic's next inputs, which may be missing with ``shifted=True``.

        A step takes the following step's inputs or, if it is not linked to one, its own.
        """
        leaves = take_apart(self.work)[0]
        paths = under(leaves, map(as_path, critic.in_keys))
        paths = [path for path in paths if ("next", *path) not in leaves and path[-1] != "is_init"]
        if paths:
            ring, steps = ring_of(self.work, self.time_dim, self.keys)
            linked, self.work = ring.links().link.reshape(-1)[steps], self.work.copy()
        for path in paths:
            x = leaves[path]
            following = x.roll(-1, self.time_dim).where(with_rank(linked, x.ndim), x)
            self.work.set(("next", *path), following)

    def _values(self, critic: TensorDictModuleBase, own: Parameters, target: Parameters) -> Leaves:
        value, next_value = [path_of(self.keys, field) for field in ("value", "next_value")]
        scores = self.scores(critic, own, critic=critic)
        later = (
            scores
            if _are_same_parameters(own, target)
            else self.scores(critic, target, critic=critic)
        )
        return {value: scores[value], next_value: later[next_value].detach()}

    def scores(
        self, module: TensorDictModuleBase, params: Parameters, **role: TensorDictModuleBase
    ) -> Leaves:
        """Returns the outputs of ``module``, which is also passed as ``actor=`` or ``critic=``.

        It runs with ``params`` if they are given. No gradient reaches its weights.
        """
        if params is None and torch.is_grad_enabled():
            params = TensorDictBase.from_module(module)
        size = compat.steps_at_once(self._estimator, self.work)
        arguments = self.work, self.time_dim, self.keys, size, self._estimator.sequences
        if params is None:
            return rollout_scores(*arguments, **role)
        with params.data.to_module(module, preserve_module_state=False):
            return rollout_scores(*arguments, **role)

    def operands(self) -> Operands:
        """Returns the arguments that ``functional.gae`` and ``functional.vtrace`` share."""
        entries = Entries(self.work, self.keys, differentiable=True)
        found: Operands = {name: entries[name] for name in ("reward", "value", "next_value")}
        found |= boundaries(entries, self.time_dim, type(self._estimator).__name__)
        gamma = self._estimator.gamma.to(found["reward"].device)
        if entries.has(steps := as_path(self._names.steps_to_next_obs)):
            gamma = gamma ** entries.at(steps).view_as(found["reward"])
        return found | {"gamma": gamma}

    def standardized(self, advantage: Tensor, mask: Tensor | None, least_std: float) -> Tensor:
        """Standardizes the advantage over the unmasked steps of the batch, or of each group."""
        if self._estimator.group_key is None:
            return standardized(advantage, mask, least_std=least_std)
        if mask is None:
            return compat.standardized_by_group(
                self._estimator, self._data, advantage, None, least_std
            )
        mask = with_rank(mask.bool(), advantage.ndim).expand_as(advantage)
        result = compat.standardized_by_group(
            self._estimator, self._data, advantage, mask, least_std
        )
        return result.where(mask, 0.0)

    def like_value(self, result: Tensor) -> Tensor:
        """Reshapes a result like the value, to drop any axis of size 1 that a flag added."""
        value = self.work.get(path_of(self.keys, "value"))
        return result.reshape(value.shape) if value.numel() == result.numel() else result

    def finish(self, advantage: Tensor, value_target: Tensor) -> TensorDictBase:
        """Writes the results into the caller's data, and returns that."""
        results = {self._names.advantage: advantage, self._names.value_target: value_target}
        compat.set_entries(
            self._data, [(as_path(key), self.like_value(x)) for key, x in results.items()]
        )
        return self._data


def _keys(names: Any, data: TensorDictBase) -> Keys:
    """Converts an estimator's ``tensor_keys`` to ``Keys``.

    As in TorchRL, the data may lack ``terminated``.
    """
    outcomes = {
        field: ("next", getattr(names, field)) for field in ("reward", "done", "terminated")
    }
    if data.get(outcomes["terminated"], None) is None:
        del outcomes["terminated"]
    # A buffer or ``refresh`` call that runs the estimator may name a skip entry.
    skip = keys_in_force(None).skip
    return Keys(value=names.value, action_log_prob=names.sample_log_prob, skip=skip, **outcomes)


def _refuse_shuffled(data: TensorDictBase, keys: Keys, who: str) -> None:
    """Raises if the ``index`` of 1-D data shows that it was sampled from a buffer out of order."""
    links, index = ring_of(data, 0, keys)[0].links(), data[INDEX].reshape(len(data), -1)
    row, lane = index[:, 0], index[:, 1:]
    follows = ((row.diff() == 1) | (row[1:] == 0) & (row[:-1] == row.max())) & (
        lane.diff(dim=0) == 0
    ).all(1)
    follows = moved(follows, links.link.device)
    linked, unfinished = links.link[:-1, 0], (links.mask & ~links.done)[:-1, 0]
    if (linked & ~follows).any() or (unfinished.any() and not follows.any()):
        raise ValueError(
            f"{who} runs along time, but these steps were drawn from a buffer, in no order. Score "
            "them before they are drawn: the rollout with this estimator, or the buffer with "
            "refresh(buffer, critic=..., transform=...)."
        )


def refuse_unused_hooks(ours: type, subclass: type) -> None:
    """Raises if ``subclass`` overrides a private TorchRL method that our estimators never call."""
    for name in compat.UNUSED_ESTIMATOR_HOOKS:
        if getattr(subclass, name, None) is not getattr(ours, name, None):
            raise TypeError(
                f"{subclass.__name__} overrides {name}, which torchrl_traj.{ours.__name__} never "
                "calls. Subclass TorchRL's class instead, or override forward."
            )


def _valid_and_unmasked(data: TensorDictBase, key: Key) -> Tensor:
    """Combines the estimator's ``valid`` entry with the data's mask, if it has one."""
    valid, mask = data[key], data.get(_MASK, None)
    if valid.dtype is not torch.bool:
        raise TypeError(f"The valid mask under key {key!r} must have dtype torch.bool.")
    if mask is None:
        return valid
    rank = max(valid.ndim, mask.ndim)
    return with_rank(valid, rank) & with_rank(mask.bool(), rank)


def _are_same_parameters(a: Parameters, b: Parameters) -> bool:
    """Returns whether both hold the same tensors, as in a loss without a target network."""
    if a is None or b is None:
        return a is b
    ours, theirs = take_apart(a)[0], take_apart(b)[0]
    return ours.keys() == theirs.keys() and all(x.is_set_to(theirs[p]) for p, x in ours.items())


def _with_arguments_of(stock: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Makes ``help`` and ``inspect`` list TorchRL's arguments for a constructor, and then ours."""

    def decorate(constructor: Callable[..., None]) -> Callable[..., None]:
        theirs = inspect.signature(stock.__init__)  # type: ignore[misc]
        parameters = [
            *theirs.parameters.values(),
            inspect.signature(constructor).parameters["sequences"],
        ]
        constructor.__signature__ = theirs.replace(parameters=parameters)  # type: ignore[attr-defined]
        return constructor

    return decorate


_GAE_LEAST_STD = 1e-4  # TorchRL's GAE clamps the standard deviation to this.


class GAE(value.GAE):
    """TorchRL's ``GAE``, computed with this package's episode boundaries and kernels.

    The critic makes one pass over the steps or, if it is recurrent, one along each episode. Masked
    steps get 0, and ``average_gae`` leaves them out. ``shifted`` and ``vectorized`` change no
    result. For all the differences, see the manual's page on coming from other libraries.

    Args:
        sequences: how networks with memory are run, as in ``refresh``. True runs them along each
            episode, and False on each step alone. With None, a network of your own is first tried
            on a few of the steps, to see whether it has memory.
        **torchrl_arguments: the arguments of ``torchrl.objectives.value.GAE``, such as ``gamma``,
            ``lmbda`` and ``value_network``. See TorchRL's documentation for them.

    Example:
        >>> from torchrl.modules import ValueOperator
        >>> critic = ValueOperator(torch.nn.Linear(1, 1), in_keys=["observation"])
        >>> GAE(gamma=0.99, lmbda=0.95, value_network=critic)(rollout(2, 5))["advantage"].shape
        torch.Size([2, 5, 1])
    """

    sequences: bool | None = None

    @_with_arguments_of(value.GAE)
    def __init__(self, *, sequences: bool | None = None, **torchrl_arguments: Any) -> None:
        super().__init__(**torchrl_arguments)
        self.sequences = checked_sequences(sequences)

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        refuse_unused_hooks(GAE, cls)

    @torch.compiler.disable
    @compat.estimator_forward
    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        params: Parameters = None,
        target_params: Parameters = None,
        time_dim: int | None = None,
    ) -> TensorDictBase:
        """Writes the advantage, the value target and the critic's values into ``tensordict``.

        Args:
            tensordict: a batch of steps in time order.
            params: the critic's parameters for the values. By default it uses its own.
            target_params: the critic's parameters for the next values. By default they are
                ``params``.
            time_dim: the batch dimension of time. By default it is chosen as in TorchRL.

        Returns:
            ``tensordict``, updated in place.
        """
        call = self._scored(tensordict, params, target_params, time_dim)
        operands = call.operands()
        # The final observation of a truncated episode is not known, so V stands in for V'.
        if self.auto_reset_env:
            own, truncated = operands["value"], tensordict["next", "truncated"].bool()
            operands["next_value"] = own.where(
                with_rank(truncated, own.ndim), operands["next_value"]
            )
        advantage, value_target = self._estimate(operands)
        if self.average_gae:
            mask, skip = operands["mask"], operands.get("skip")
            if skip is not None:
                mask = ~skip if mask is None else mask.bool() & ~with_rank(skip, mask.ndim)
            advantage = call.standardized(advantage, mask, _GAE_LEAST_STD)
        return call.finish(advantage, value_target)

    @torch.compiler.disable
    def value_estimate(
        self,
        tensordict: TensorDictBase,
        params: Parameters = None,
        target_params: Parameters = None,
        time_dim: int | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Returns the value target, without writing it or the advantage.

        Args:
            tensordict: a batch of steps in time order.
            params: the critic's parameters for the values. By default it uses its own.
            target_params: the critic's parameters for the next values. By default they are
                ``params``.
            time_dim: the batch dimension of time. By default it is chosen as in TorchRL.
            **kwargs: ignored. They are accepted because TorchRL's method accepts them.
        """
        call = self._scored(tensordict, params, target_params, time_dim)
        return call.like_value(self._estimate(call.operands())[1])

    def _scored(
        self, data: TensorDictBase, params: Parameters, target: Parameters, time_dim: int | None
    ) -> Call:
        """Starts a call, and writes the critic's values into the data."""
        call = Call(self, data, time_dim)
        self._validate_recurrent_inputs(data, time_dim)
        call.score_critic(params, target)
        return call

    def _estimate(self, operands: Operands) -> tuple[Tensor, Tensor]:
        return functional.gae(**operands, lmbda=self.lmbda.to(operands["reward"].device))


_VTRACE_LEAST_STD = 1e-5  # TorchRL's VTrace clamps the standard deviation to this.


class VTrace(value.VTrace):
    """TorchRL's ``VTrace``, computed with this package's episode boundaries and kernels.

    The importance ratio is that of the *stored* action, whereas TorchRL's class samples a new one.
    Otherwise it differs from TorchRL's class in the same ways as :class:`GAE`.

    Args:
        sequences: how networks with memory are run, as in :class:`GAE`.
        **torchrl_arguments: the arguments of ``torchrl.objectives.value.VTrace``, such as
            ``gamma``, ``actor_network`` and ``value_network``. See TorchRL's documentation for
            them.

    Example:
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.modules import ProbabilisticActor, ValueOperator
        >>> actor = ProbabilisticActor(
        ...     TensorDictModule(torch.nn.Linear(1, 2), ["observation"], ["logits"]), ["logits"],
        ...     distribution_class=torch.distributions.Categorical, return_log_prob=True)
        >>> critic = ValueOperator(torch.nn.Linear(1, 1), in_keys=["observation"])
        >>> vtrace = VTrace(gamma=0.99, actor_network=actor, value_network=critic)
        >>> vtrace(actor(rollout(2, 5)))["advantage"].shape
        torch.Size([2, 5, 1])
    """

    sequences: bool | None = None

    @_with_arguments_of(value.VTrace)
    def __init__(self, *, sequences: bool | None = None, **torchrl_arguments: Any) -> None:
        super().__init__(**torchrl_arguments)
        self.sequences = checked_sequences(sequences)

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        refuse_unused_hooks(VTrace, cls)

    @torch.compiler.disable
    @compat.estimator_forward
    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        params: Parameters = None,
        target_params: Parameters = None,
        time_dim: int | None = None,
    ) -> TensorDictBase:
        """Writes the advantage, the value target and the critic's values into ``tensordict``.

        Args:
            tensordict: a batch of steps in time order.
            params: the critic's parameters for the values. By default it uses its own.
            target_params: the critic's parameters for the next values. By default they are
                ``params``.
            time_dim: the batch dimension of time. By default it is chosen as in TorchRL.

        Returns:
            ``tensordict``, updated in place.
        """
        call = Call(self, tensordict, time_dim)
        refuse_skips(call.keys, "VTrace")
        call.score_critic(params, target_params)
        scored, actor = call.work.copy(), self.actor_network
        compat.set_entries(scored, call.scores(actor, None, actor=actor).items())
        rho = RhoTransform(keys=call.keys, differentiable=True)(scored)["rho"]
        operands = call.operands()
        advantage, value_target = functional.vtrace(
            **operands, rho=rho, rho_max=self.rho_thresh, c_max=self.c_thresh
        )
        if self.average_adv:
            advantage = call.standardized(advantage, operands["mask"], _VTRACE_LEAST_STD)
        return call.finish(advantage, value_target)

    @property
    def in_keys(self) -> list[object]:
        """The keys that TorchRL's class reads, and those of the stored action."""
        return [*super().in_keys, *getattr(self.actor_network, "dist_sample_keys", ())]
