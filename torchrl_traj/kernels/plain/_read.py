"""Walking and gathering in plain PyTorch. Gradients flow through it."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_traj.kernels._jobs import (
    END_PLACE,
    PLACE,
    ROLE_NOTED,
    SEEN,
    SERIAL,
    TAKEN,
    Reading,
    Take,
)
from torchrl_traj.kernels._recurrence import with_rank
from torchrl_traj.kernels._ring import LEARNING, Head, Pool, Rule
from torchrl_traj.kernels.plain._rule import cells_of, links, run_length

# PyTorch cannot index or fill these, but can their signed twins.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def indexable(x: Tensor) -> Tensor:
    """``x``, viewed in a dtype that all of PyTorch's indexing takes."""
    return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x


def coordinates(rule: Rule, cells: Tensor) -> Tensor:
    """Physical ``[..., 2]`` (row, lane)."""
    return torch.stack([cells // rule.lanes, cells % rule.lanes], -1)


def with_finite_padding(x: Tensor, roles: Tensor) -> Tensor:
    if not x.is_floating_point() or (x.is_cpu and x.sum().isfinite()):
        return x
    return x.where(with_rank(roles != 0, x.ndim), x.nan_to_num(0.0, 0.0, 0.0))


def discounted(
    rule: Rule, head: Head, reward: Tensor, steps: Tensor, taken: Tensor, n: int, gamma: float
) -> Tensor:
    """The discounted sum of ``taken`` rewards from each of 1-D ``steps`` on."""
    dtype = torch.float64 if reward.dtype is torch.float64 else torch.float32
    total = reward.new_zeros(len(steps), *reward.shape[1:], dtype=dtype)
    longest = n if n <= 16 or not len(steps) else int(taken.max())
    for lags in torch.arange(longest, device=steps.device).unsqueeze(1).split(16):
        cells = cells_of(rule, head, steps + lags.minimum(taken - 1) * rule.lanes)
        terms = reward[cells].to(dtype) * with_rank(gamma ** lags.to(dtype), total.ndim + 1)
        total = total + terms.where(with_rank(lags < taken, terms.ndim), 0.0).sum(0)
    return total


class Reader:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._shapes = reading, [shape for shape, _ in reading.results()]

    def __call__(
        self, head: Head, steps: Tensor, roles: Tensor | None, n: int, gamma: float, pin: bool
    ) -> list[Tensor]:
        reading, batch = self._reading, steps.shape
        rule, steps = reading.rule, steps.view(-1)
        valid, asked = torch.ones_like(steps, dtype=torch.bool), steps
        if reading.checks:
            valid = steps < head.length * rule.lanes
            steps = steps.where(valid, steps % rule.lanes)
        behind = run_length(rule, head, steps, head.reach, forwards=False)
        seen = run_length(rule, head, steps, max(n, reading.sight) - 1, forwards=True)
        ahead = seen.clamp(max=n - 1) if reading.sight else seen
        ends = steps + ahead * rule.lanes
        if reading.checks:
            oldest = links(rule, head, steps - behind * rule.lanes)
            valid &= oldest.mask[0]
            if head.reach and oldest.start is not None:
                valid &= (behind == head.reach) | oldest.start[0]
            if head.horizon > 1:
                valid &= (ahead == head.horizon - 1) | links(rule, head, ends).terminated[0]
        if roles is not None:
            roles = roles.view(-1)
            valid = (roles & LEARNING).bool()

        results = []
        for take in reading.takes:
            if take.ahead:
                later = torch.arange(take.times, device=steps.device).minimum(seen.unsqueeze(1))
                later = (steps.unsqueeze(1) + later * rule.lanes).view(-1)
                x = self._take(head, take._replace(times=1), later, torch.zeros_like(later))
                x = x.view(len(steps), *take.shape)
            else:
                x = self._take(
                    head, take, *((ends, behind + ahead) if take.at_end else (steps, behind))
                )
            x = x & with_rank(valid, x.ndim) if take.gated else x
            results.append(x if roles is None else with_finite_padding(x, roles))
        for shape, offset in reading.notes:
            if offset in (PLACE, END_PLACE):
                where = steps if offset == PLACE else ends
                results.append(coordinates(rule, cells_of(rule, head, where)))
                continue
            if offset == SEEN:
                real = links(rule, head, asked).mask[0] & (True if roles is None else roles != 0)
                inside = torch.arange(shape[-1], device=steps.device) <= seen.unsqueeze(1)
                results.append(inside & real.unsqueeze(1))
                continue
            x = ahead + 1 if offset == TAKEN else valid
            x = asked + head.serial * rule.lanes if offset == SERIAL else x
            if roles is not None and offset in ROLE_NOTED:
                x = (roles & ROLE_NOTED[offset]).bool()
            results.append(with_rank(x, 1 + len(shape)).repeat(1, *shape))
        if reading.reward is not None:
            results.append(discounted(rule, head, reading.reward, steps, ahead + 1, n, gamma))
        results = [x.view(batch + shape) for x, shape in zip(results, self._shapes)]
        return [x.pin_memory() for x in results] if pin else results

    def _take(self, head: Head, take: Take, steps: Tensor, depth: Tensor) -> Tensor:
        """``depth`` counts the linked steps behind each one, at least as far as the take looks."""
        rule, column = self._reading.rule, indexable(take.column)
        if (take.first, take.times) == (0, 1):
            x = column.index_select(0, cells_of(rule, head, steps))
            return x if column is take.column else x.view(take.column.dtype)
        lags = torch.arange(take.first, take.first + take.times, device=steps.device)
        depth = depth.unsqueeze(1)
        sources = steps.unsqueeze(1) + lags.maximum(-depth) * rule.lanes
        x = column[cells_of(rule, head, sources) % len(column)]
        if take.following is not None:
            x[:, -1] = self._next(head, take.following, steps, x[:, -1])
        if not take.repeat and take.first < 0:
            x.masked_fill_(with_rank(lags < -depth, x.ndim), 0)
        return x if column is take.column else x.view(take.column.dtype)

    def _next(self, head: Head, source: Tensor | Pool, steps: Tensor, following: Tensor) -> Tensor:
        """The steps' next entries, given the entries of the ``following`` steps."""
        rule = self._reading.rule
        cells = cells_of(rule, head, steps)
        if isinstance(source, Tensor):
            return indexable(source).index_select(0, cells)
        slots, newest = source.slots[cells], steps >= (head.length - 1) * rule.lanes
        places = source.place(slots - 1).where(
            ~newest, steps % rule.lanes + head.parity * rule.lanes
        )
        kept = indexable(source.entries)[places]
        return kept.where(with_rank(newest | (slots > 0), kept.ndim), following)


reader = Reader
