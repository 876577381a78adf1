"""The transforms that run along time."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchrl_traj import compat, functional
from torchrl_traj._checks import nonnegative, unit
from torchrl_traj.kernels import hard_flag, plain, with_rank
from torchrl_traj.schema import (
    END_FLAGS,
    STEPS_TO_NEXT,
    Keys,
    flag_paths,
    moved,
    path_of,
    renumbering,
    require_end_flags,
    require_time_dim,
    take_apart,
    time_dim_in_force,
)
from torchrl_traj.transforms._base import Entries, ScoreTransform, trimmed


class AlongTime(ScoreTransform):
    """Finds time and the links, and leaves the estimator to ``_estimate``."""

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
        else:  # A flag's trailing axis of size 1 adds none to the result.
            wanted = trimmed(shape, max([x.ndim for x in inputs.values()]))
        return results if shape == wanted else tuple([x.reshape(wanted) for x in results])

    def _estimate(self, inputs: dict[str, Any], **rule: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError


def boundaries(entries: Entries, dim: int, who: str) -> dict[str, Any]:
    """The rule along ``dim``, as the arguments that the estimators of ``functional`` take."""
    paths = flag_paths(entries.keys, entries.has)
    require_end_flags(paths, entries.keys, who)
    flags = {field: entries.at(path) for field, path in paths.items()}
    if "traj_ids" in flags and (renumbered := _renumbered(entries, flags, dim)) is not None:
        flags["renumbered"] = renumbered
    if "done" in flags and "terminated" in flags:  # The estimators take these as they are.
        done, terminated = flags["done"], flags["terminated"]
    else:
        for field in END_FLAGS if not torch.compiler.is_compiling() else ():
            hard_flag(field, flags.get(field))
        ends = {field: flags[field].bool() for field in END_FLAGS if field in flags}
        rank = max([flag.ndim for flag in ends.values()])
        done, terminated = plain.endings({field: with_rank(x, rank) for field, x in ends.items()})
    if done.is_floating_point() and not torch.compiler.is_compiling():
        hard_flag("done", done)
    done, mask = plain.stops(done, flags, dim), flags.get("mask")
    return {"done": done, "terminated": terminated, "mask": mask, "time_dim": dim}


def _renumbered(entries: Entries, flags: dict[str, Tensor], dim: int) -> Tensor | None:
    """Where a new id is no missing link, as ``schema.renumbering`` says; None with one agent."""
    data, after = entries.data, compat.entry_at(entries.data, ("next",))
    grouped = after is not None and not all(
        [isinstance(x, Tensor) for _, x in compat.children(after)]
    )
    if not grouped and all([x.numel() <= data.batch_size.numel() for x in flags.values()]):
        return None
    likes = take_apart(data)[0]
    ends, seen = renumbering(likes, entries.keys, data.ndim)
    if not ends:
        return None

    def by_step(x: Tensor) -> Tensor:
        return x.detach().reshape(*data.batch_size, math.prod(x.shape[data.ndim :]))

    result = torch.stack([by_step(entries.at(path)).bool().any(-1) for path in ends]).any(0)
    for path, agent_ends in seen.items():
        following, own = by_step(likes[("next", *path)]), by_step(likes[path]).roll(-1, dim)
        ended = [moved(by_step(likes[flag]), own.device) for flag in agent_ends]
        result = result & ~moved(plain.unlike(following, own, ended), result.device)
    return result


class ReturnsTransform(AlongTime):
    """Writes ``returns``, by :func:`torchrl_traj.functional.returns`, shaped like the value.

    Args:
        gamma: the discount.
        off_policy: weight each step by ``rho``; also reads the value.
        bootstrap: continue unfinished episodes with the next value, else with 0.
        keys: entry names, over those of the buffer or ``refresh`` that runs it.
        time_dim: by default the dim named "time", else the last of two or more batch dims. It is
            ignored where a buffer lays the steps out itself: in ``refresh``, and on its writes.
        differentiable: whether the result keeps its graph.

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
        self.gamma = unit("gamma", gamma)

    def _estimate(self, inputs: dict[str, Any], **rule: Any) -> tuple[Tensor, ...]:
        value, next_value, rho = [inputs.get(field) for field in ("value", "next_value", "rho")]
        return (
            functional.returns(
                inputs["reward"], value, next_value, gamma=self.gamma, rho=rho, **rule
            ),
        )


class GAETransform(AlongTime):
    """Writes ``advantage`` and ``value_target``, by :func:`torchrl_traj.functional.gae`.

    Both are shaped like the value. The keywords are those of :class:`ReturnsTransform`.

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
        self.gamma, self.lmbda = unit("gamma", gamma), unit("lmbda", lmbda)

    def _estimate(self, inputs: dict[str, Any], **rule: Any) -> tuple[Tensor, ...]:
        return functional.gae(**inputs, **rule, gamma=self.gamma, lmbda=self.lmbda)


class VTraceTransform(AlongTime):
    """Writes ``advantage`` and ``value_target``, by :func:`torchrl_traj.functional.vtrace`.

    It reads ``rho``, so run :class:`RhoTransform` first. Both results are shaped like the value.
    ``weighted=False`` leaves the step's own rho out of the advantage, for PPO. The other keywords
    are those of :class:`ReturnsTransform`.

    Example:
        >>> data = rollout(lanes=2, steps=2)  # rewards of 1
        >>> data["state_value"] = data["next", "state_value"] = torch.zeros(2, 2, 1)
        >>> data["rho"] = torch.full((2, 2, 1), 0.5)
        >>> VTraceTransform(gamma=0.5)(data)["value_target"][0, :, 0]
        tensor([0.6250, 0.5000])
    """

    _reads = ("reward", "value", "next_value", "rho")
    _writes = ("advantage", "value_target")
    weighted = True  # for the first release's pickles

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
        self.gamma, self.lmbda = unit("gamma", gamma), unit("lmbda", lmbda)
        self.rho_max, self.c_max = nonnegative("rho_max", rho_max), nonnegative("c_max", c_max)

    def _estimate(self, inputs: dict[str, Any], **rule: Any) -> tuple[Tensor, ...]:
        return functional.vtrace(
            **inputs,
            **rule,
            gamma=self.gamma,
            lmbda=self.lmbda,
            rho_max=self.rho_max,
            c_max=self.c_max,
            weighted=self.weighted,
        )
