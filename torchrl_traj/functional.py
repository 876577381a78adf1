"""Return and advantage estimators on plain tensors.

They share these conventions.

* Step t is *linked* to t+1 unless t is the last step, is done or terminated, or either step is
  masked. In the formulas, ``<x>`` is x at t+1 where t is linked, and 0 elsewhere. V is ``value``.
  V' is ``next_value``, which is read as 0 where the step is terminated. Masked steps yield 0.
* Inputs of lower rank gain trailing axes, and then axes of size 1 broadcast. Flags may be bool,
  integer or float. ``gamma`` and ``lmbda`` are numbers in [0, 1], or tensors that broadcast.
* Under ``torch.compile``, ``grad``, ``jvp`` and ``vmap``, in any nesting, the estimators give the
  same results as a loop written in PyTorch.
* Results are float64 if the reward or a value is, and float32 otherwise.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.kernels.backends import require_binary
from torchrl_traj.kernels.recurrence import (
    GAE,
    NAMES,
    RETRACE,
    RETURNS,
    UNWEIGHTED,
    VTRACE,
    Operand,
    with_rank,
)
from torchrl_traj.kernels.solve import (
    as_traced,
    broadcast,
    checked_cap,
    checked_factor,
    pose,
    ratio,
    solve,
)

__all__ = ["gae", "retrace", "returns", "rho", "vtrace"]


def rho(
    log_prob: Tensor, behavior_log_prob: Tensor, *, max_log_ratio: float | Tensor = 80.0
) -> Tensor:
    """Returns the importance ratio ``exp(clamp(log_prob - behavior_log_prob, ±max_log_ratio))``.

    Args:
        log_prob: log π, the log-probability of the stored actions under the current policy. It may
            have any shape.
        behavior_log_prob: log μ, their log-probability under the policy that acted.
        max_log_ratio: the bound on the absolute log-ratio. The default keeps the ratio finite in
            float32.

    Example:
        >>> rho(torch.tensor([0.5]).log(), torch.tensor([0.25]).log())
        tensor([2.])
    """
    return ratio(log_prob, behavior_log_prob, checked_cap("max_log_ratio", max_log_ratio))


def returns(
    reward: Tensor,
    value: Tensor | None,
    next_value: Tensor | None,
    done: Tensor,
    terminated: Tensor,
    *,
    gamma: float | Tensor,
    time_dim: int,
    rho: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Computes discounted returns, optionally weighted by the importance ratio.

    ``G = V + min(rho, 1) * (r + gamma * (G at t+1 if linked, else V') - V)``.

    Args:
        reward: the reward r of each step.
        value: the value V of each step's observation. Without ``rho``, V cancels, and this may be
            None.
        next_value: the value V' of each step's next observation. None bootstraps from 0.
        done: True at the last step of an episode, whether it terminated or was truncated.
        terminated: True where the episode reached a terminal state, so that V' counts as 0.
        gamma: the discount factor, as a number or a tensor with one for each step.
        time_dim: the dimension of time. It may be negative only if the inputs have equal ranks.
        rho: the importance ratio of each step's action. None gives plain discounted returns.
        mask: False at padding. Such steps yield 0, and nothing flows across them.

    Returns:
        G, in the broadcast shape of the inputs.

    Example:
        >>> reward, no = torch.ones(3), torch.zeros(3, dtype=torch.bool)
        >>> returns(reward, None, torch.full((3,), 8.0), no, no, gamma=0.5, time_dim=0)
        tensor([2.7500, 3.5000, 5.0000])
    """
    if rho is not None and value is None:
        raise ValueError(
            "Returns that are weighted by rho need values, but got value=None. Pass value, or "
            "leave out rho."
        )
    operands: list[Operand] = [reward, value, next_value, done, terminated, rho, mask, gamma, None]
    return solve(RETURNS, operands, time_dim)[0]


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    *,
    gamma: float | Tensor,
    lmbda: float | Tensor,
    time_dim: int,
    mask: Tensor | None = None,
    skip: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes generalized advantage estimates (Schulman et al., 2016).

    ``A = r + gamma * V' - V + gamma * lmbda * <A>``, where ``<A>`` is the following step's
    advantage, or 0 at the end of an episode or of the data.

    Args:
        reward: the reward r of each step.
        value: the value V of each step's observation.
        next_value: the value V' of each step's next observation.
        done: True at the last step of an episode, whether it terminated or was truncated.
        terminated: True where the episode reached a terminal state, so that V' counts as 0.
        gamma: the discount factor, as a number or a tensor with one for each step.
        lmbda: the trace decay λ, as a number or a tensor with one for each step.
        time_dim: the dimension of time. It may be negative only if the inputs have equal ranks.
        mask: False at padding. Such steps yield 0, and nothing flows across them.
        skip: True at steps that the policy did not choose, such as a tool's tokens. The result is
            GAE over the other steps as if they were adjacent, and 0 at the skipped ones. The
            rewards and values of skipped steps are ignored, but an end flag on one still ends the
            episode.

    Returns:
        The advantage A and the TD(λ) return A + V, in the broadcast shape of the inputs.

    Example:
        >>> reward, value = torch.ones(2), torch.tensor([2.0, 4.0])
        >>> next_value, done = torch.tensor([4.0, 10.0]), torch.tensor([False, True])
        >>> terminated = torch.tensor([False, False])  # a time limit: the last step bootstraps
        >>> gae(reward, value, next_value, done, terminated, gamma=0.5, lmbda=1.0, time_dim=0)
        (tensor([2., 2.]), tensor([4., 6.]))
    """
    operands: list[Operand] = [
        reward,
        value,
        next_value,
        done,
        terminated,
        None,
        mask,
        gamma,
        lmbda,
    ]
    if skip is not None:
        return gae_with_gaps(operands, skip, time_dim)
    advantage, value_target = solve(GAE, operands, time_dim)
    return advantage, value_target


def vtrace(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    *,
    rho: Tensor,
    gamma: float | Tensor,
    time_dim: int,
    lmbda: float | Tensor = 1.0,
    rho_max: float | Tensor = 1.0,
    c_max: float | Tensor = 1.0,
    mask: Tensor | None = None,
    weighted: bool = True,
) -> tuple[Tensor, Tensor]:
    """Computes V-trace advantages and value targets (Espeholt et al., 2018).

    With ``delta = r + gamma * V' - V``, ``D = min(rho, rho_max) * delta + gamma * lmbda * min(rho,
    c_max) * <D>``. Here ``<D>`` is the following step's D, or 0 at the end of an episode or of the
    data.

    Args:
        reward: the reward r of each step.
        value: the value V of each step's observation.
        next_value: the value V' of each step's next observation.
        done: True at the last step of an episode, whether it terminated or was truncated.
        terminated: True where the episode reached a terminal state, so that V' counts as 0.
        rho: the importance ratio of each step's action.
        gamma: the discount factor, as a number or a tensor with one for each step.
        time_dim: the dimension of time. It may be negative only if the inputs have equal ranks.
        lmbda: the trace decay λ, as a number or a tensor with one for each step.
        rho_max: the cap on the ratio that weights a step's own TD error.
        c_max: the cap on the ratio that weights the trace of later steps.
        mask: False at padding. Such steps yield 0, and nothing flows across them.
        weighted: False leaves the leading ``min(rho, rho_max)`` out of the advantage. That suits
            PPO, whose loss already multiplies by the step's own ratio.

    Returns:
        The advantage ``min(rho, rho_max) * (delta + gamma * lmbda * <D>)`` and the value target V +
        D, in the broadcast shape of the inputs.

    Example:
        >>> one, zero, no = torch.ones(2), torch.zeros(2), torch.zeros(2, dtype=torch.bool)
        >>> vtrace(one, zero, one * 2, no, no, rho=one / 2, gamma=0.5, time_dim=0)
        (tensor([1.2500, 1.0000]), tensor([1.2500, 1.0000]))
    """
    operands: list[Operand] = [reward, value, next_value, done, terminated, rho, mask, gamma, lmbda]
    caps = checked_cap("rho_max", rho_max), checked_cap("c_max", c_max)
    advantage, value_target = solve(VTRACE if weighted else UNWEIGHTED, operands, time_dim, *caps)
    return advantage, value_target


def retrace(
    reward: Tensor,
    q: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    *,
    rho: Tensor,
    gamma: float | Tensor,
    time_dim: int,
    lmbda: float | Tensor = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    """Computes Retrace targets for action values (Munos et al., 2016).

    ``Q = r + gamma * V' + gamma * lmbda * <min(rho, 1) * (Q - q)>``, where ``<x>`` is the following
    step's x, or 0 at the end of an episode or of the data.

    Args:
        reward: the reward r of each step.
        q: the action value of each step's stored action.
        next_value: V', the expected action value at the next state under the target policy.
        done: True at the last step of an episode, whether it terminated or was truncated.
        terminated: True where the episode reached a terminal state, so that V' counts as 0.
        rho: the importance ratio of each step's action.
        gamma: the discount factor, as a number or a tensor with one for each step.
        time_dim: the dimension of time. It may be negative only if the inputs have equal ranks.
        lmbda: the trace decay λ, as a number or a tensor with one for each step.
        mask: False at padding. Such steps yield 0, and nothing flows across them.

    Returns:
        Q, in the broadcast shape of the inputs.

    Example:
        >>> one, no = torch.ones(2), torch.zeros(2, dtype=torch.bool)
        >>> retrace(one, one, one * 2, no, no, rho=one / 2, gamma=0.5, time_dim=0)
        tensor([2.2500, 2.0000])
    """
    operands: list[Operand] = [reward, q, next_value, done, terminated, rho, mask, gamma, lmbda]
    return solve(RETRACE, operands, time_dim)[0]


def gae_with_gaps(operands: list[Operand], skip: Tensor, time_dim: int) -> tuple[Tensor, Tensor]:
    """Computes GAE over the steps that are not skipped, by rewriting the inputs of plain GAE.

    A skipped step gets a reward and values of 0, and a gamma and lambda of 1, so it passes the
    advantage on unchanged. A *gap* is a run of skipped steps. The step before a gap takes its V'
    from the step after it, unless the episode or the data ends first.
    """
    given = dict(zip(NAMES, operands))
    problem, factors = pose(GAE, operands, time_dim), ("gamma", "lmbda")
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)} | {"skip": skip}
    shape, _ = broadcast(list(tensors), list(tensors.values()), range(len(tensors)))
    if not torch.compiler.is_compiling():
        for name in ("done", "terminated", "mask", "skip"):
            require_binary(name, tensors.get(name))
    full = {name: with_rank(x, len(shape)).expand(shape) for name, x in tensors.items()}
    skip, terminated = full["skip"].bool(), full["terminated"].bool()
    done = full["done"].bool() | terminated
    real = full["mask"].bool() if "mask" in full else torch.ones_like(skip)

    # For each step, find the first later one that is not skipped, is done, or is padding.
    dim = problem.time_dim
    found = _next_where(~skip | done | ~real, dim)
    goes_into_gap = ~done & skip.roll(-1, dim) & (found > _times(skip, dim))
    goes_into_gap = goes_into_gap & real.gather(dim, found)
    ends_in_gap = skip.gather(dim, found)
    terminated = terminated | (goes_into_gap & ends_in_gap & terminated.gather(dim, found))
    beyond = full["value"].gather(dim, found)
    next_value = beyond.where(goes_into_gap & ~ends_in_gap, full["next_value"])

    given |= {"done": done, "terminated": terminated, "mask": real}
    for name, x in (
        ("reward", full["reward"]),
        ("value", full["value"]),
        ("next_value", next_value),
    ):
        given[name] = x.masked_fill(skip, 0)
    for name in factors:
        factor = checked_factor(name, full.get(name, given[name]), full["reward"])
        ones = torch.ones(shape, dtype=problem.dtype, device=skip.device)
        given[name] = ones.where(skip, as_traced(factor, ones))
    advantage, value_target = solve(GAE, list(given.values()), dim)
    return advantage.masked_fill(skip, 0), value_target.masked_fill(skip, 0)


def _times(like: Tensor, dim: int) -> Tensor:
    """Returns the indices along ``dim``, shaped to broadcast against ``like``."""
    return with_rank(torch.arange(like.shape[dim], device=like.device), like.ndim - dim)


def _next_where(stops: Tensor, dim: int) -> Tensor:
    """Returns, for each time, the first later time at which ``stops`` is True, or else the last."""
    last = stops.shape[dim] - 1
    if last < 0:
        return stops.long()
    times = _times(stops, dim)
    later = (times + 1).where(stops.roll(-1, dim), last).clamp(max=last)
    return later.flip(dim).cummin(dim).values.flip(dim)
