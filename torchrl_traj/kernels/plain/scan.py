"""The estimators in plain PyTorch. ``kernels/recurrence.py`` gives the equations.

This scan is differentiable. Its depth is logarithmic in the number of steps, and its memory linear.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torchrl_traj.kernels.recurrence import (
    GAE,
    RETRACE,
    RETURNS,
    VTRACE,
    Cap,
    Operand,
    Problem,
    Solver,
    with_rank,
)


def solver(problem: Problem, operands: Sequence[Operand]) -> Solver:
    return partial(solve, problem)


def solve(problem: Problem, operands: Sequence[Operand], rho_max: Cap, c_max: Cap) -> list[Tensor]:
    """Returns an estimator's results. ``operands`` are in the order of ``recurrence.NAMES``."""
    kind, time_dim, shape, dtype = problem

    def laid_out(x: Operand, wanted: torch.dtype) -> Tensor:
        assert isinstance(x, Tensor)
        return with_rank(x, len(shape)).to(wanted).expand(shape).movedim(time_dim, 0)

    done, terminated = laid_out(operands[3], torch.bool), laid_out(operands[4], torch.bool)
    exists = torch.ones_like(done) if operands[6] is None else laid_out(operands[6], torch.bool)

    def numbers(x: Operand) -> Tensor:
        # Padding is cleared first, so that it cannot put NaN into a gradient.
        return laid_out(x, dtype) if operands[6] is None else laid_out(x, dtype).where(exists, 0.0)

    gamma, lmbda = [
        numbers(x) if isinstance(x, Tensor) else 1.0 if x is None else x for x in operands[7:]
    ]
    link = ~(done | terminated) & exists & _shift(exists)
    target = numbers(operands[0])
    if operands[2] is not None:
        unused = terminated | link if kind == RETURNS else terminated
        target = target + gamma * numbers(operands[2]).where(~unused, 0.0)
    value = 0.0 if operands[1] is None else numbers(operands[1])
    decay = gamma * lmbda
    if operands[5] is None:
        x = _scan(torch.ones_like(target) * decay, target - value, link)
        results = [x, x + value] if kind == GAE else [x]
    else:
        rho = numbers(operands[5])
        weight = _capped(rho, rho_max)
        b = weight * (target - value)
        x = _scan(decay * _capped(rho, c_max), b + value if kind == RETURNS else b, link)
        if kind == RETURNS:
            results = [x]
        else:
            ahead = target + decay * _shift(x).where(link, 0.0)
            advantage = weight * (ahead - value) if kind == VTRACE else ahead - value
            results = [ahead] if kind == RETRACE else [advantage, x + value]
    return [result.movedim(0, time_dim) for result in results]


def _capped(rho: Tensor, cap: Cap) -> Tensor:
    return rho.clamp(max=cap.to(rho) if isinstance(cap, Tensor) else cap)


def _shift(x: Tensor) -> Tensor:
    """Returns x at t + 1 for each t along axis 0, with zero past the end."""
    return torch.cat([x[1:], torch.zeros_like(x[:1])])


def _scan(a: Tensor, b: Tensor, link: Tensor) -> Tensor:
    """Solves ``x = b + a * <x>`` along axis 0, where ``<x>`` is the next x if ``link``, else 0.

    It merges each pair of steps, solves that shorter problem for the even steps, and then fills in
    the odd ones. Operands are selected with ``where`` before each product, so NaN cannot cross a
    missing link, in either the forward or the backward pass.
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
