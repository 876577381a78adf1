"""Choosing goals in plain PyTorch. docs/goals.md puts it in words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels._goals import (
    FIRST_FACTOR,
    INCREMENT,
    KEPT,
    MOST_TRIES,
    SCALE_UNIT,
    SECOND_FACTOR,
    WHOLE,
    Aim,
)
from torchrl_traj.kernels.plain._ring import Held


class Aimed(NamedTuple):
    """One goal of each step."""

    state: Tensor
    offset: Tensor  # from the step to that state, or 0 if it is not ``in_segment``
    in_segment: Tensor


def _random(seed: Tensor, counter: Tensor | int) -> Tensor:
    """63 random bits. Signed products wrap as unsigned ones do, but shifts need a mask."""
    z = seed + torch.as_tensor(counter, device=seed.device) * (INCREMENT - (1 << 64))
    for shift, factor in ((30, FIRST_FACTOR), (27, SECOND_FACTOR)):
        z = (z ^ _shifted(z, shift)) * (factor - (1 << 64))
    return _shifted(z ^ _shifted(z, 31), 1)


def _shifted(z: Tensor, bits: int) -> Tensor:
    return z >> bits & (1 << 64 - bits) - 1


def aim(held: Held, aims: Sequence[Aim], own: Tensor, present: Tensor, seed: Tensor) -> list[Aimed]:
    """For ``[rows, width]`` steps, of which each row is a slice, or one step."""
    lanes, length = held.lanes, held.head.length
    later, real = held.ahead(own, length), present & (held.age(own) >= 0)
    # A goal is drawn for its *owner*: the row's last step of the same segment.
    lag = later.minimum((own[:, -1:] - own) // lanes).clamp(min=0)
    owner, row = own + lag * lanes, torch.arange(len(own), device=own.device).unsqueeze(1)
    stream = _random(seed, row * held.size + owner)
    results: list[Aimed] = []
    for number, goal in enumerate(aims):
        key = _random(stream, number)
        share, bits = _random(key, 0) >> 10, _random(key, 1)
        last = later - lag + goal.has_next
        behind = (
            held.usable_behind(owner, length) if goal.needs_history else held.linked_behind(owner)
        )
        behind = behind.clamp(min=0)

        future = (1 + bits % last.clamp(min=1)).minimum(last)
        if goal.scale:
            uniform = ((bits >> 10) + 1).double() / WHOLE
            future = (1 - uniform.log() * (goal.scale / SCALE_UNIT)).long().minimum(last)
        final = last.clamp(max=goal.steps) if goal.steps else last
        if goal.before >= 0:
            other = results[goal.before]
            bounds = other.in_segment & (other.offset >= lag)
            final = final.minimum(other.offset - lag).where(bounds, final)
        in_episode = (1 - behind + bits % (last + behind).clamp(min=1)).minimum(last)
        ahead = future.where(share < goal.future, final.where(share < goal.final, in_episode))
        ahead = ahead.where(share >= goal.current, 0)
        is_next = ((ahead > 0) | (share >= goal.final)).long() * goal.has_next
        state = 2 * (owner + (ahead - is_next) * lanes) + is_next

        in_segment, random = real & (share >= goal.keep), share >= goal.episode
        if goal.episode < WHOLE:
            step = _any_step(held, goal, key, owner, random)
            apart = (step - owner) // lanes
            near = (step % lanes == owner % lanes) & (-held.linked_behind(owner) <= apart)
            in_segment = in_segment & (~random | (near & (apart <= later - lag)))
            state, ahead = (2 * step).where(random, state), apart.where(random, ahead)
        state = state.where(share >= goal.keep, KEPT)
        results.append(Aimed(state, (ahead + lag) * in_segment, in_segment))
    return results


def _any_step(held: Held, goal: Aim, key: Tensor, owner: Tensor, wanted: Tensor) -> Tensor:
    """An unmasked step for each that is ``wanted``."""

    def fit(steps: Tensor) -> Tensor:
        return (held.usable_behind(steps, 0) if goal.needs_history else held.age(steps)) >= 0

    found, wanted = owner, wanted & fit(owner)  # There is then at least one to find.
    for attempt in range(MOST_TRIES):
        step = _random(key, 2 + attempt) % held.size
        fits = fit(step)
        found, wanted = step.where(wanted & fits, found), wanted & ~fits
        if not wanted.any():
            break
    return found
