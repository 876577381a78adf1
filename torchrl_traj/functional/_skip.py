"""GAE over the policy's own steps alone, as an ordinary problem for the scan."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.functional._dispatch import solve
from torchrl_traj.functional._problem import broadcast, checked_factor, pose
from torchrl_traj.kernels import GAE, NAMES, Operand, hard_flag, with_rank


def gae_with_gaps(operands: list[Operand], skip: Tensor, time_dim: int) -> tuple[Tensor, Tensor]:
    """A skipped step has no reward, no value and no discount, so it hands the advantage on."""
    given = dict(zip(NAMES, operands))
    problem, factors = pose(GAE, operands, time_dim), ("gamma", "lmbda")
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)} | {"skip": skip}
    shape, _ = broadcast(list(tensors), list(tensors.values()), range(len(tensors)))
    for name in ("done", "terminated", "mask", "skip") if not torch.compiler.is_compiling() else ():
        hard_flag(name, tensors.get(name))
    full = {name: with_rank(x, len(shape)).expand(shape) for name, x in tensors.items()}
    skip, terminated = full["skip"].bool(), full["terminated"].bool()
    done = full["done"].bool() | terminated
    real = full["mask"].bool() if "mask" in full else torch.ones_like(skip)

    # Each step looks ahead to the first that is kept, ends the episode, or is padding.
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
        factor = checked_factor(name, full.get(name, given[name]))
        given[name] = torch.ones(shape, dtype=problem.dtype, device=skip.device).where(skip, factor)
    advantage, value_target = solve(GAE, list(given.values()), dim)
    return advantage.masked_fill(skip, 0), value_target.masked_fill(skip, 0)


def _times(like: Tensor, dim: int) -> Tensor:
    return with_rank(torch.arange(like.shape[dim], device=like.device), like.ndim - dim)


def _next_where(stops: Tensor, dim: int) -> Tensor:
    """The first later time at which ``stops`` holds, or else the last time."""
    last = stops.shape[dim] - 1
    if last < 0:
        return stops.long()
    times = _times(stops, dim)
    later = (times + 1).where(stops.roll(-1, dim), last).clamp(max=last)
    return later.flip(dim).cummin(dim).values.flip(dim)
