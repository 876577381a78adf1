"""Wraps the estimators of ``functional`` as TorchRL transforms, which work on TensorDicts.

A *field* is an attribute of ``Keys``, such as "reward", and names an entry of the data. A step is
*linked* to the following one if both belong to the same episode and neither is masked. A *skipped*
step is one that ``Keys(skip=...)`` marks as not chosen by the policy, such as a prompt's token.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import Compose, Transform

from torchrl_traj import compat, functional
from torchrl_traj.checks import boolean, finite, nonnegative, zero_to_one
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import check_values, require_binary
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import (
    BURN_IN_MASK,
    END_FLAGS,
    STEPS_TO_NEXT,
    Key,
    Keys,
    Path,
    as_path,
    checked_keys,
    flag_paths,
    keys_in_force,
    locate,
    missing,
    path_of,
    paths_of,
    require,
    require_end_flags,
    show,
    skip_path,
    time_dim_in_force,
)
from torchrl_traj.observations import renumbering
from torchrl_traj.skipping import skip_flags
from torchrl_traj.tensors import moved, require_time_dim, take_apart


class Entries:
    """Looks up the tensors of a TensorDict by their field in ``Keys``, all on one device.

    That is the TensorDict's device or, if it has none, the reward's. The tensors are detached
    unless ``differentiable`` is True.
    """

    def __init__(self, data: TensorDictBase, keys: Keys, differentiable: bool) -> None:
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"Expected a TensorDict, got {type(data).__name__}.")
        self.data, self.keys, self._differentiable = data, keys, differentiable
        self._found: dict[Path, object] = {}
        self._device = data.device
        if self._device is None:
            reward = path_of(keys, "reward")
            for path in (reward,) if reward[0] == "next" else (("next", *reward), reward):
                if self.has(path):
                    self.at(path)
                    break

    def has(self, path: Path) -> bool:
        if path not in self._found:
            self._found[path] = compat.entry_at(self.data, path)
        return self._found[path] is not None

    def at(self, path: Path) -> Tensor:
        entry = self._found[path] if path in self._found else self.data.get(path)
        if not isinstance(entry, Tensor):
            raise TypeError(f"{show(path)} must be a tensor, got {type(entry).__name__}.")
        if entry.requires_grad and not self._differentiable:
            entry = entry.detach()
        self._device = self._device or entry.device
        return moved(entry, self._device)

    def __getitem__(self, field: str) -> Tensor:
        return self.at(require(self.keys, field, self.has))

    def skipped(self) -> Tensor | None:
        """Returns the flags that ``Keys(skip=...)`` names, in the batch's shape, or None."""
        path = skip_path(self.keys, self.has)
        return None if path is None else skip_flags(path, self.at(path), self.data.shape)

    def unpadded(self) -> Tensor | None:
        """Returns a mask that is True at skipped steps too, or None if the data has no mask.

        Sampling slices masks their skipped steps, but the estimators must not treat those as
        padding.
        """
        if (path := locate(self.keys, "mask", self.has)) is None:
            return None
        mask = self.at(path)
        if (skipped := self.skipped()) is None or not self.has(BURN_IN_MASK):
            return mask
        context = self.at(BURN_IN_MASK) & skipped
        return mask.bool() | with_rank(context, mask.ndim)


class ScoreTransform(Transform):
    """The base class of the transforms that compute scores, such as advantages.

    A subclass lists the fields of ``Keys`` that it reads in ``_reads``, and those that it writes in
    ``_writes``. Its ``_compute`` returns one tensor for each field in ``_writes``.
    """

    _reads: tuple[str, ...]
    _writes: tuple[str, ...]

    def __init__(self, keys: Keys | None, time_dim: int | None, differentiable: bool) -> None:
        super().__init__()
        if time_dim is not None and not isinstance(time_dim, int):
            raise TypeError(f"time_dim must be an integer or None, got {time_dim!r}.")
        self.keys = checked_keys(keys)
        self.time_dim = time_dim
        self.differentiable = differentiable
        names = keys_in_force(keys)
        self.in_keys = [path for field in self._reads for path in paths_of(names, field)]
        self.out_keys = [path for field in self._writes for path in paths_of(names, field)]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Adds the results to ``tensordict``, and returns it.

        Args:
            tensordict: a batch of steps with the entries in ``in_keys``.
        """
        return self._score(tensordict, in_order=False)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        # TorchRL calls this when a buffer is written to, so the steps are still in time order.
        return self._score(next_tensordict, in_order=True)

    def transform_output_spec(self, output_spec: object) -> NoReturn:
        """Raises ``TypeError``, because this transform cannot be part of an environment.

        Args:
            output_spec: the environment's output spec, which is not used.
        """
        raise TypeError(
            f"{type(self).__name__} works on batches of steps, not inside an environment. "
            "Pass it as the collector's postproc=, to a buffer, or to refresh."
        )

    def _score(self, data: TensorDictBase, in_order: bool) -> TensorDictBase:
        entries = Entries(data, keys_in_force(self.keys), self.differentiable)
        results = self._compute(entries, in_order)
        compat.set_entries(data, zip([path_of(entries.keys, f) for f in self._writes], results))
        return data

    def _compute(self, entries: Entries, in_order: bool) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}(in_keys={self.in_keys}, out_keys={self.out_keys})"


def fields_read(transform: ScoreTransform) -> tuple[str, ...]:
    return transform._reads


def fields_written(transform: ScoreTransform) -> tuple[str, ...]:
    return transform._writes


def parts_of(transform: Transform) -> Iterator[Transform]:
    """Yields the transforms inside any nested ``Compose``, in order.

    A subclass of ``Compose`` that overrides ``forward`` is yielded whole.
    """
    if isinstance(transform, Compose) and type(transform).forward is Compose.forward:
        for part in transform:
            yield from parts_of(part)
    else:
        yield transform


def trimmed(shape: torch.Size, batch_dims: int) -> torch.Size:
    """Returns ``shape`` without its trailing axes of size 1, but keeps the batch dimensions."""
    while len(shape) > batch_dims and shape[-1] == 1:
        shape = shape[:-1]
    return shape


class RhoTransform(ScoreTransform):
    """Writes ``rho = exp(clamp(target_log_prob - action_log_prob, ±max_log_ratio))``.

    Log-probabilities are summed over action heads, and over trailing axes that the value lacks, so
    ``rho`` is the importance ratio of the joint action that the value belongs to. If the data has a
    value, ``rho`` is shaped like it. It is 0 on masked steps and 1 on skipped ones. The steps may
    be in any order.

    Args:
        max_log_ratio: the bound on the absolute log-ratio. The default keeps ``rho`` finite in
            float32.
        keys: the names of the entries. They override those of the buffer or ``refresh`` call that
            runs this transform.
        time_dim: has no effect. It is accepted because the other transforms take it.
        differentiable: whether gradients flow through the results. By default they are detached.

    Example:
        >>> data = TensorDict(
        ...     target_log_prob=torch.tensor([[0.5]]).log(),
        ...     action_log_prob=torch.tensor([[0.25]]).log(),
        ...     batch_size=[1, 1],
        ... )
        >>> RhoTransform()(data)["rho"]
        tensor([[2.]])
    """

    _reads = ("target_log_prob", "action_log_prob")
    _writes = ("rho",)

    def __init__(
        self,
        max_log_ratio: float = 80.0,
        *,
        keys: Keys | None = None,
        time_dim: int | None = None,
        differentiable: bool = False,
    ) -> None:
        super().__init__(keys, time_dim, differentiable)
        self.max_log_ratio = nonnegative("max_log_ratio", max_log_ratio)

    def _compute(self, entries: Entries, in_order: bool) -> tuple[Tensor, ...]:
        rank = entries.data.ndim
        value = entries["value"] if entries.has(path_of(entries.keys, "value")) else None
        target, behavior = [_joint(entries, field, value) for field in self._reads]
        if trimmed(target.shape, rank) != trimmed(behavior.shape, rank):
            raise ValueError(
                f"target_log_prob is shaped {list(target.shape)}, but action_log_prob "
                f"{list(behavior.shape)}. Both must be log-probabilities of the same actions."
            )
        rho = functional.rho(
            target.reshape(behavior.shape), behavior, max_log_ratio=self.max_log_ratio
        )
        if value is not None:
            rho = with_rank(rho, value.ndim).expand_as(value).contiguous()
        if (skipped := entries.skipped()) is not None:
            rho = rho.masked_fill(with_rank(skipped, rho.ndim), 1.0)
        if (mask := entries.unpadded()) is not None:
            real = mask.bool()
            rho = rho.where(with_rank(real.reshape(trimmed(real.shape, rank)), rho.ndim), 0.0)
        return (rho,)


def _joint(entries: Entries, field: str, value: Tensor | None) -> Tensor:
    """Sums the log-probabilities in ``field`` over action heads, and axes that the value lacks."""
    heads: list[Tensor] = []
    for path in paths_of(entries.keys, field):
        entry = entries.data.get(path, None)
        if entry is None:
            raise missing(field, path)
        inside = take_apart(entry)[0] if isinstance(entry, TensorDictBase) else [()]
        heads += [entries.at(path + rest) for rest in inside]
    if value is None and len(heads) == 1:
        return heads[0]

    rank = entries.data.ndim
    shapes = [trimmed(x.shape, rank) for x in (heads if value is None else [value])]
    kept = min([len(shape) for shape in shapes])
    heads = [x.flatten(kept).sum(-1) if x.ndim > kept else x for x in heads]
    for head in heads:
        if head.shape != shapes[0][: head.ndim] and trimmed(head.shape, rank) != head.shape[:rank]:
            raise ValueError(
                f"{field} has a head shaped {list(head.shape)}, which does not match "
                f"{list(shapes[0])}. Give one log-probability for each value."
            )
    rank = max([head.ndim for head in heads])
    return sum([with_rank(head, rank) for head in heads[1:]], with_rank(heads[0], rank))


Operands = dict[str, Any]  # These are keyword arguments for an estimator in ``functional``.


class AlongTime(ScoreTransform):
    """The base class of the transforms that run along time.

    It finds the time dimension and the episode boundaries, and passes them to the subclass's
    ``_estimate``.
    """

    def _compute(self, entries: Entries, in_order: bool) -> tuple[Tensor, ...]:
        data, name = entries.data, type(self).__name__
        if entries.has(STEPS_TO_NEXT):
            raise ValueError(
                f"{name} needs one-step transitions, but this batch has 'steps_to_next_obs'. "
                "Score the buffer itself, with refresh(buffer, transform=...)."
            )
        whole_lane = in_order and data.ndim == 1 and self.time_dim is None
        dim = 0 if whole_lane else require_time_dim(data, name, time_dim_in_force(self.time_dim))

        inputs = {field: entries[field] for field in self._reads}
        if "rho" in inputs and inputs["rho"].numel() > inputs["value"].numel():
            raise ValueError(
                f"rho is shaped {list(inputs['rho'].shape)}, but the value "
                f"{list(inputs['value'].shape)}. Run RhoTransform once the value is there, so that "
                "it sums over the action's axes."
            )
        results = self._estimate(inputs, **boundaries(entries, dim, name))

        shape, value = results[0].shape, path_of(entries.keys, "value")
        like = inputs.get("value", entries.at(value) if entries.has(value) else None)
        if like is not None and like.numel() == shape.numel():
            wanted = like.shape
        else:  # Drop any trailing axis of size 1 that only a flag had.
            wanted = trimmed(shape, max([x.ndim for x in inputs.values()]))
        return results if shape == wanted else tuple([x.reshape(wanted) for x in results])

    def _estimate(self, inputs: Operands, **rule: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError


def boundaries(entries: Entries, dim: int, who: str) -> Operands:
    """Returns the episode boundaries along ``dim``, as arguments for ``functional``.

    The returned ``done`` is also True where the trajectory ids, ``is_init`` or a cut show that the
    next step does not continue the episode. ``who`` names the caller in errors.
    """
    paths = flag_paths(entries.keys, entries.has)
    require_end_flags(paths, entries.keys, who)
    flags = {field: entries.at(path) for field, path in paths.items()}
    if "traj_ids" in flags and (renumbered := _renumbered(entries, flags, dim)) is not None:
        flags["renumbered"] = renumbered
    if "done" in flags and "terminated" in flags:  # The estimators take these as they are.
        done, terminated = flags["done"], flags["terminated"]
    else:
        if not torch.compiler.is_compiling():
            for field in END_FLAGS:
                require_binary(field, flags.get(field))
        ends = {field: flags[field].bool() for field in END_FLAGS if field in flags}
        rank = max([flag.ndim for flag in ends.values()])
        done, terminated = plain.endings({field: with_rank(x, rank) for field, x in ends.items()})
    if done.is_floating_point() and not torch.compiler.is_compiling():
        require_binary("done", done)
    done, mask = plain.stops(done, flags, dim), flags.get("mask")
    rule = {"done": done, "terminated": terminated, "mask": mask, "time_dim": dim}
    if entries.keys.skip is not None:
        return rule | {"mask": entries.unpadded(), "skip": entries.skipped()}
    if mask is not None and entries.has(BURN_IN_MASK) and not torch.compiler.is_compiling():
        # Burn-in never follows a learning step, so such a step must be a skipped one.
        goes_on = mask.reshape(*entries.data.shape, -1).any(-1)
        goes_on &= ~done.reshape(*entries.data.shape, -1).any(-1)
        after_learning = goes_on & entries.at(BURN_IN_MASK).roll(-1, dim)
        is_inside = after_learning.narrow(dim, 0, after_learning.shape[dim] - 1).any()
        check_values(is_inside, partial(_refuse_unnamed_skips, who))
    return rule


def _refuse_unnamed_skips(who: str, found: Tensor) -> None:
    if found:
        raise ValueError(
            f"These slices have skipped steps, which {who} would take for padding. Score the "
            "buffer with refresh, or use a transform such as GAETransform with keys=Keys(skip=...)."
        )


def refuse_skips(keys: Keys, who: str) -> None:
    """Raises if ``keys`` names a skip entry, for an estimator that does not support one."""
    if keys.skip is not None:
        raise ValueError(
            f"{who} cannot pass over the steps that Keys(skip=...) marks. Use GAETransform or "
            "ReturnsTransform."
        )


def _renumbered(entries: Entries, flags: dict[str, Tensor], dim: int) -> Tensor | None:
    """Returns where the environment continued, although the trajectory id may have changed.

    TorchRL's collector assigns a new id after any end flag, even that of a single agent. The
    environment continued if the next observations equal the following step's. The result is None if
    the data has no end flags for each agent.
    """
    data, after = entries.data, compat.entry_at(entries.data, ("next",))
    grouped = after is not None and not all(
        [isinstance(x, Tensor) for _, x in compat.children(after)]
    )
    if not grouped and all([x.numel() <= data.batch_size.numel() for x in flags.values()]):
        return None
    templates = take_apart(data)[0]
    ends, seen = renumbering(templates, entries.keys, data.ndim)
    if not ends:
        return None

    def by_step(x: Tensor) -> Tensor:
        return x.detach().reshape(*data.batch_size, math.prod(x.shape[data.ndim :]))

    result = torch.stack([by_step(entries.at(path)).bool().any(-1) for path in ends]).any(0)
    for path, agent_ends in seen.items():
        following, own = by_step(templates[("next", *path)]), by_step(templates[path]).roll(-1, dim)
        ended = [moved(by_step(templates[flag]), own.device) for flag in agent_ends]
        result = result & ~moved(plain.unlike(following, own, ended), result.device)
    return result


class ReturnsTransform(AlongTime):
    """Writes ``returns``, by :func:`torchrl_traj.functional.returns`, shaped like the value.

    Args:
        gamma: the discount factor, in [0, 1].
        off_policy: whether to weight each step by ``rho``, which :class:`RhoTransform` writes. The
            transform then reads the value too.
        bootstrap: whether an episode that has not terminated continues with the next value.
            Otherwise it continues with 0.
        keys: the names of the entries. They override those of the buffer or ``refresh`` call that
            runs this transform.
        time_dim: the batch dimension of time. By default it is the one named "time", or else the
            last of two or more. It is ignored where a buffer lays the steps out itself: in
            ``refresh``, and on its writes.
        differentiable: whether gradients flow through the results. By default they are detached.

    Example:
        >>> data = rollout(lanes=2, steps=3)  # rewards of 1
        >>> ReturnsTransform(0.5, bootstrap=False)(data)["returns"][0, :, 0]
        tensor([1.7500, 1.5000, 1.0000])
    """

    _writes = ("returns",)

    def __init__(
        self,
        gamma: float,
        off_policy: bool = False,
        bootstrap: bool = True,
        *,
        keys: Keys | None = None,
        time_dim: int | None = None,
        differentiable: bool = False,
    ) -> None:
        self._reads = ("reward",) + ("value", "rho") * off_policy + ("next_value",) * bootstrap
        super().__init__(keys, time_dim, differentiable)
        self.gamma = zero_to_one("gamma", gamma)

    def _estimate(self, inputs: Operands, **rule: Any) -> tuple[Tensor, ...]:
        value, next_value, rho = [inputs.get(field) for field in ("value", "next_value", "rho")]
        estimate = _returns_with_gaps if "skip" in rule else functional.returns
        return (estimate(inputs["reward"], value, next_value, gamma=self.gamma, rho=rho, **rule),)


def _returns_with_gaps(
    reward: Tensor,
    value: Tensor | None,
    next_value: Tensor | None,
    *,
    gamma: float,
    rho: Tensor | None,
    **rule: Any,
) -> Tensor:
    """Computes returns that pass over skipped steps, as GAE with λ = 1 and all values 0.

    With rho, the return is ``G = (1 - rho) * V + rho * r + rho * gamma * G'``, where G' is the
    following step's. That is a plain return with another reward and discount.
    """
    given = [x for x in (reward, value, next_value, rho, *rule.values()) if isinstance(x, Tensor)]
    rank, dim = max([x.ndim for x in given]), rule["time_dim"]
    reward, is_kept = with_rank(reward, rank), ~with_rank(rule["skip"], rank)
    if rule["mask"] is not None:
        is_kept = is_kept & with_rank(rule["mask"].bool(), rank)
    discount: float | Tensor = gamma
    if rho is not None and value is not None:
        weight = with_rank(rho, rank).clamp(max=1).where(is_kept, 0)
        reward, discount = (1 - weight) * with_rank(value, rank) + weight * reward, gamma * weight
    bootstrap = zeros = torch.zeros_like(reward)
    # Where the following step is kept, its return takes the place of the next value.
    if next_value is not None:
        has_follower = is_kept.roll(-1, dim) & ~with_rank(rule["done"].bool(), rank)
        has_follower.select(dim, -1).fill_(False)
        bootstrap = with_rank(next_value, rank).where(~has_follower, 0)
    return functional.gae(reward, zeros, bootstrap, gamma=discount, lmbda=1.0, **rule)[0]


class GAETransform(AlongTime):
    """Writes ``advantage`` and ``value_target``, by :func:`torchrl_traj.functional.gae`.

    It reads the value and the next value from the data. Both results are shaped like the value.

    Args:
        gamma: the discount factor, in [0, 1].
        lmbda: the trace decay λ, in [0, 1]. 0 gives the one-step TD error as the advantage.
        keys: the names of the entries. They override those of the buffer or ``refresh`` call that
            runs this transform.
        time_dim: the batch dimension of time. By default it is the one named "time", or else the
            last of two or more. It is ignored where a buffer lays the steps out itself: in
            ``refresh``, and on its writes.
        differentiable: whether gradients flow through the results. By default they are detached.

    Example:
        >>> data = rollout(lanes=2, steps=3)  # rewards of 1
        >>> data["state_value"] = data["next", "state_value"] = torch.zeros(2, 3, 1)
        >>> GAETransform(gamma=0.5, lmbda=1.0)(data)["advantage"][0, :, 0]
        tensor([1.7500, 1.5000, 1.0000])
    """

    _reads = ("reward", "value", "next_value")
    _writes = ("advantage", "value_target")

    def __init__(
        self,
        gamma: float,
        lmbda: float,
        *,
        keys: Keys | None = None,
        time_dim: int | None = None,
        differentiable: bool = False,
    ) -> None:
        super().__init__(keys, time_dim, differentiable)
        self.gamma, self.lmbda = zero_to_one("gamma", gamma), zero_to_one("lmbda", lmbda)

    def _estimate(self, inputs: Operands, **rule: Any) -> tuple[Tensor, ...]:
        return functional.gae(**inputs, **rule, gamma=self.gamma, lmbda=self.lmbda)


class VTraceTransform(AlongTime):
    """Writes ``advantage`` and ``value_target``, by :func:`torchrl_traj.functional.vtrace`.

    It reads ``rho``, so run :class:`RhoTransform` first. Both results are shaped like the value.

    Args:
        gamma: the discount factor, in [0, 1].
        lmbda: the trace decay λ, in [0, 1].
        rho_max: the cap on the ratio that weights a step's own TD error.
        c_max: the cap on the ratio that weights the trace of later steps.
        keys: the names of the entries. They override those of the buffer or ``refresh`` call that
            runs this transform.
        time_dim: the batch dimension of time. By default it is the one named "time", or else the
            last of two or more. It is ignored where a buffer lays the steps out itself: in
            ``refresh``, and on its writes.
        differentiable: whether gradients flow through the results. By default they are detached.
        weighted: False leaves the step's own ratio out of the advantage. That suits PPO, whose loss
            already multiplies by it.

    Example:
        >>> data = rollout(lanes=2, steps=2)  # rewards of 1
        >>> data["state_value"] = data["next", "state_value"] = torch.zeros(2, 2, 1)
        >>> data["rho"] = torch.full((2, 2, 1), 0.5)
        >>> VTraceTransform(gamma=0.5)(data)["value_target"][0, :, 0]
        tensor([0.6250, 0.5000])
    """

    _reads = ("reward", "value", "next_value", "rho")
    _writes = ("advantage", "value_target")
    weighted = True  # Pickles of the first release lack this attribute.

    def __init__(
        self,
        gamma: float,
        lmbda: float = 1.0,
        rho_max: float = 1.0,
        c_max: float = 1.0,
        *,
        keys: Keys | None = None,
        time_dim: int | None = None,
        differentiable: bool = False,
        weighted: bool = True,
    ) -> None:
        super().__init__(keys, time_dim, differentiable)
        self.weighted = bool(weighted)
        self.gamma, self.lmbda = zero_to_one("gamma", gamma), zero_to_one("lmbda", lmbda)
        self.rho_max, self.c_max = nonnegative("rho_max", rho_max), nonnegative("c_max", c_max)

    def _estimate(self, inputs: Operands, **rule: Any) -> tuple[Tensor, ...]:
        if "skip" in rule:
            refuse_skips(keys_in_force(self.keys), "VTraceTransform")
        return functional.vtrace(
            **inputs,
            **rule,
            gamma=self.gamma,
            lmbda=self.lmbda,
            rho_max=self.rho_max,
            c_max=self.c_max,
            weighted=self.weighted,
        )


class StandardizeTransform(Transform):
    """Gives an entry mean 0 and standard deviation 1 over unmasked steps, and 0 elsewhere.

    The result is ``(x - mean) / (std + eps)``, with Bessel's correction. Elements along trailing
    axes, such as agents, count as further samples. Skipped steps are left out, and get 0.

    Args:
        key: the entry to standardize. "advantage" stands for the entry that ``Keys(advantage=...)``
            names.
        eps: a number that is added to the standard deviation.
        per_head: whether each value head, along the last axis, gets its own mean and standard
            deviation.
        keys: the names of the entries. They override those of the buffer or ``refresh`` call that
            runs this transform.

    Example:
        >>> data = TensorDict(advantage=torch.tensor([1.0, 2.0, 3.0, 99.0]), batch_size=[4])
        >>> data["collector", "mask"] = torch.tensor([True, True, True, False])
        >>> StandardizeTransform()(data)["advantage"]
        tensor([-1.,  0.,  1.,  0.])
    """

    per_head = False  # Pickles of earlier releases lack this attribute.

    def __init__(
        self,
        key: Key = "advantage",
        eps: float = 1e-8,
        *,
        per_head: bool = False,
        keys: Keys | None = None,
    ) -> None:
        super().__init__()
        self.per_head = boolean("per_head", per_head)
        self.key, self.eps, self.keys = as_path(key), finite("eps", eps), checked_keys(keys)
        names = keys_in_force(keys)
        self.in_keys, self.out_keys = (
            [self._path(names), path_of(names, "mask")],
            [self._path(names)],
        )

    def _path(self, keys: Keys) -> tuple[str, ...]:
        return path_of(keys, "advantage") if self.key == ("advantage",) else self.key

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Replaces the entry by its standardized form, and returns ``tensordict``.

        Args:
            tensordict: a batch of steps, in any order.
        """
        entries = Entries(tensordict, keys_in_force(self.keys), differentiable=True)
        path, mask_path = self._path(entries.keys), locate(entries.keys, "mask", entries.has)
        if not entries.has(path):
            raise KeyError(f"The data has no {show(path)} to standardize. Write it first.")
        x, mask = entries.at(path), None
        if mask_path is not None:
            mask = entries.at(mask_path)
            mask = mask.reshape(trimmed(mask.shape, tensordict.ndim))
        if (skipped := entries.skipped()) is not None:
            mask = ~skipped if mask is None else mask.bool() & ~with_rank(skipped, mask.ndim)
        if self.per_head and x.ndim > tensordict.ndim:
            masks = (
                [None] * x.shape[-1]
                if mask is None
                else with_rank(mask, x.ndim).expand_as(x).unbind(-1)
            )
            heads = [standardized(head, own, self.eps) for head, own in zip(x.unbind(-1), masks)]
            result = torch.stack(heads, -1)
        else:
            result = standardized(x, mask, self.eps)
        compat.set_entries(tensordict, [(path, result)])
        return tensordict

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.forward(next_tensordict)  # TorchRL calls this when a buffer is written to.


def standardized(
    x: Tensor, mask: Tensor | None, eps: float = 0.0, least_std: float = 0.0
) -> Tensor:
    """Standardizes the elements of ``x`` that ``mask`` keeps, and sets the others to 0.

    If only one is kept, it becomes 0 too. The divisor is ``std + eps``, but at least ``least_std``.
    """
    dtype = x.dtype if x.is_floating_point() and x.element_size() >= 4 else torch.float32
    # In float32, the mean of large numbers would be rounded, and their squares would overflow.
    x = x.to(dtype if x.device.type == "mps" else torch.float64)  # Apple's GPUs have no float64.
    if mask is None:
        centred, count = x - x.mean(), x.new_full((), x.numel())
    else:
        mask = with_rank(mask.bool(), x.ndim).expand_as(x)
        count = mask.sum()
        centred = (x - x.where(mask, 0.0).sum() / count.clamp(min=1)).where(mask, 0.0)
    std = centred.norm() / (count - 1).clamp(min=1).to(x.dtype).sqrt()
    return (centred / (std + eps).clamp(min=max(least_std, 1e-30))).to(dtype)
