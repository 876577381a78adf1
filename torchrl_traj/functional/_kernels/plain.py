"""Plain PyTorch: any device, differentiable, logarithmic depth and linear memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_traj.functional._problem import FLAGS, GAE, RETRACE, RETURNS, Problem


def ratio(
    target: Tensor, behavior: Tensor, limit: float, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return (target.to(dtype) - behavior.to(dtype)).clamp(-limit, limit).exp_()


def solve(problem: Problem) -> list[Tensor]:
    kind, time_dim = problem.kind, problem.time_dim
    operands: list[Any] = [
        x.to(torch.bool if at in FLAGS else problem.dtype)
        .expand(problem.shape)
        .movedim(time_dim, 0)
        if isinstance(x, Tensor)
        else x
        for at, x in enumerate(problem.operands)
    ]
    mask = operands[6]
    if mask is not None:  # Cleared first, so that padding cannot put NaN into a gradient.
        operands = [
            x.where(mask, 0.0) if isinstance(x, Tensor) and at not in FLAGS else x
            for at, x in enumerate(operands)
        ]
    reward, value, next_value, done, terminated, rho, _, gamma, lmbda = operands

    exists = torch.ones_like(done) if mask is None else mask
    link = ~(done | terminated) & exists & _shift(exists)
    unused = terminated | link if kind == RETURNS else terminated
    target = reward if next_value is None else reward + gamma * next_value.where(~unused, 0.0)
    weight = None if rho is None else rho.clamp(max=problem.rho_max)
    decay = gamma if kind == RETURNS else gamma * lmbda
    if weight is None:
        a = torch.ones_like(reward) * decay
        b = target if kind == RETURNS else target - value
    else:
        a = decay * rho.clamp(max=problem.c_max)
        b = weight * (target - value)
        if kind == RETURNS:
            b = b + value
    x = _scan(a, b, link)

    if kind == RETURNS:
        results = [x]
    elif kind == GAE:
        results = [x, x + value]
    else:
        ahead = target + decay * _shift(x).where(link, 0.0)
        results = [ahead] if kind == RETRACE else [weight * (ahead - value), x + value]
    return [result.movedim(0, time_dim) for result in results]


def _shift(x: Tensor) -> Tensor:
    """x at t+1, and zero past the end."""
    return torch.cat([x[1:], torch.zeros_like(x[:1])])


def _scan(a: Tensor, b: Tensor, link: Tensor) -> Tensor:
    """Solves ``x = b + a * <x>`` along axis 0: merges neighbours, recurses, and fills in the rest.

    Operands are selected before each product, so NaN crosses no missing link, in either pass.
    """
    steps = b.shape[0]
    if steps <= 1:
        return b.clone()
    if steps % 2:
        a, b, link = [torch.cat([x, torch.zeros_like(x[:1])]) for x in (a, b, link)]
    a_even, a_odd, link_even, link_odd = a[0::2], a[1::2], link[0::2], link[1::2]
    even = _scan(
        a_even * a_odd.where(link_even, 0.0),
        b[0::2] + a_even * b[1::2].where(link_even, 0.0),
        link_even & link_odd,
    )
    odd = b[1::2] + a_odd * _shift(even).where(link_odd, 0.0)
    return torch.stack([even, odd], 1).flatten(0, 1)[:steps]
