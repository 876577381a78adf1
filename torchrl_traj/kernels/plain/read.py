"""Reads a batch in plain PyTorch: chooses goals, then finds and copies entries.

Gradients flow through these reads. ``kernels/jobs.py`` defines takes, routes and notes, and
``kernels/operands.py`` defines steps, segments and goal states. The manual's page on goals
describes each kind of goal.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.kernels.jobs import (
    NEW_GOALS,
    UNMASKED_STEPS,
    VALID_STEPS,
    Draw,
    Lookahead,
    Reading,
    Share,
    Take,
)
from torchrl_traj.kernels.operands import (
    BEGINS,
    BURN_IN,
    FIRST_FACTOR,
    INCREMENT,
    KEPT,
    LEARNING,
    MOST_TRIES,
    OPENS,
    SCALE_UNIT,
    SECOND_FACTOR,
    WHOLE,
    Ages,
    GoalSpec,
    Head,
    Pool,
)
from torchrl_traj.kernels.plain.held import Held, coordinates
from torchrl_traj.kernels.recurrence import with_rank


class ChosenGoals(NamedTuple):
    """What was chosen for one goal, at each step of a batch."""

    state: Tensor  # the goal's state, or KEPT
    offset: Tensor  # the number of steps to that state, or 0 if it is not ``in_segment``
    in_segment: Tensor  # whether the state is in the step's own segment


def _random(seed: Tensor, counter: Tensor | int) -> Tensor:
    """Returns 63 random bits for each seed and counter, by SplitMix64.

    It computes in int64. Signed products wrap as unsigned ones do, but shifts need a mask.
    """
    z = seed + torch.as_tensor(counter, device=seed.device) * (INCREMENT - (1 << 64))
    for shift, factor in ((30, FIRST_FACTOR), (27, SECOND_FACTOR)):
        z = (z ^ _shifted(z, shift)) * (factor - (1 << 64))
    return _shifted(z ^ _shifted(z, 31), 1)


def _shifted(z: Tensor, bits: int) -> Tensor:
    """Shifts int64 numbers right as if they were unsigned."""
    return z >> bits & (1 << 64 - bits) - 1


def choose_goals(
    held: Held, goal_specs: Sequence[GoalSpec], own: Tensor, present: Tensor, seed: Tensor
) -> list[ChosenGoals]:
    """Chooses each goal of ``goal_specs`` for the steps ``own``.

    ``own`` is ``[rows, width]``, where each row is a slice or a single step. ``present`` is False
    for a step that is not held, or is a slice's padding.
    """
    lanes, length = held.lanes, held.head.length
    later, real = held.ahead(own, length), present & (held.age(own) >= 0)
    # The steps of a row that are in one segment share a goal. It is drawn for the last of them,
    # their *owner*, which lies ``lag`` steps after each.
    lag = later.minimum((own[:, -1:] - own) // lanes).clamp(min=0)
    owner, row = own + lag * lanes, torch.arange(len(own), device=own.device).unsqueeze(1)
    stream = _random(seed, row * held.size + owner)
    results: list[ChosenGoals] = []
    for number, goal in enumerate(goal_specs):
        key = _random(stream, number)
        # ``share`` selects the kind of goal, and ``bits`` a state of that kind. ``last`` is the
        # distance from the owner to the segment's final state.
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
        results.append(ChosenGoals(state, (ahead + lag) * in_segment, in_segment))
    return results


def _any_step(held: Held, goal: GoalSpec, key: Tensor, owner: Tensor, wanted: Tensor) -> Tensor:
    """Draws a random unmasked step wherever ``wanted`` is True, and gives ``owner`` elsewhere.

    If the goal's source is a history window, the step must also have its history.
    """

    def fit(steps: Tensor) -> Tensor:
        return (held.usable_behind(steps, 0) if goal.needs_history else held.age(steps)) >= 0

    found, wanted = owner, wanted & fit(owner)  # If the owner fits, the search has a step to find.
    for attempt in range(MOST_TRIES):
        step = _random(key, 2 + attempt) % held.size
        fits = fit(step)
        found, wanted = step.where(wanted & fits, found), wanted & ~fits
        if not wanted.any():
            break
    return found


# The notes that are bits of a slot's role, by their field in ``Notes``.
ROLE_NOTED = {"burn_in": BURN_IN, "opens": OPENS, "begins": BEGINS}

# PyTorch cannot index or fill these dtypes, so we view them as signed integers of the same size.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def indexable(x: Tensor) -> Tensor:
    """Returns ``x``, viewed in a dtype that all of PyTorch's indexing supports."""
    return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x


def rows_of(x: Tensor, rows: Tensor) -> Tensor:
    """Returns ``x[rows]``, for any dtype of ``x`` and for 1-D ``rows`` on any device."""
    if x.dtype in _SIGNED:
        return rows_of(indexable(x), rows).view(x.dtype)
    return x.index_select(0, rows if rows.is_cpu and x.is_cpu else rows.to(x.device))


def with_finite_padding(x: Tensor, roles: Tensor) -> Tensor:
    """Returns ``x`` with NaN and infinity replaced by 0 in the padding slots of slices."""
    if not x.is_floating_point() or (x.is_cpu and x.sum().isfinite()):
        return x
    return x.where(with_rank(roles != 0, x.ndim), x.nan_to_num(0.0, 0.0, 0.0))


def discounted(
    held: Held, reward: Tensor, steps: Tensor, taken: Tensor, n: int, gamma: float
) -> Tensor:
    """Returns the discounted sum of ``taken`` rewards from each of the 1-D ``steps`` on.

    ``taken`` is at most ``n``. It may also have the reward's first axes, to give a count for each
    agent.
    """
    dtype = torch.float64 if reward.dtype is torch.float64 else torch.float32
    total = reward.new_zeros(len(steps), *reward.shape[1:], dtype=dtype)
    most = taken.flatten(1).amax(1) if taken.ndim > 1 else taken
    longest = n if n <= 16 or not len(steps) else int(taken.max())
    for lags in torch.arange(longest, device=steps.device).unsqueeze(1).split(16):
        cells = held.cells(steps + lags.minimum(most - 1) * held.lanes)
        terms = reward[cells].to(dtype) * with_rank(gamma ** lags.to(dtype), total.ndim + 1)
        counted = with_rank(lags, taken.ndim + 1) < taken
        total = total + terms.where(with_rank(counted, terms.ndim), 0.0).sum(0)
    return total


class _Found(NamedTuple):
    """What is known about each step that is read. Each field is ``[steps, 1]``."""

    steps: Tensor
    ends: Tensor  # the step's n-step endpoint
    seen: Tensor  # how many steps after it a route may read
    valid: Tensor  # Whether it is usable or, in a slice, a learning step.
    present: Tensor  # Whether it is held, and is not a slice's padding.


class Reader:
    """Implements ``jobs.Reader`` for one ``Reading``."""

    def __init__(self, ages: Ages, reading: Reading) -> None:
        self._ages, self._reading = ages, reading
        self._shapes = [shape for shape, _ in reading.results()]

    def __call__(
        self, head: Head, draw: Draw, ahead: Lookahead, pin: bool, share: Share | None = None
    ) -> list[Tensor]:
        results = self._read(head, draw, ahead.n, ahead.gamma)
        if share is None:
            return [x.pin_memory() for x in results] if pin else results
        rows: Tensor | slice = slice(None)
        if share.order is not None:
            rows = share.order.argsort()[share.start : share.start + len(draw.steps)]
        # Inference mode lets us overwrite any tensor, as the compiled kernels can.
        with torch.inference_mode():
            for whole, part in zip(share.outputs.results, results):
                indexable(whole)[rows] = indexable(part)
        return share.outputs.results

    def _read(self, head: Head, draw: Draw, n: int, gamma: float) -> list[Tensor]:
        steps, roles, seed = draw.steps, draw.roles, draw.seed
        held, reading, asked = Held(self._ages, head), self._reading, steps.view(-1, 1)
        present = (asked >= 0) & (asked < held.size)
        own = asked.where(present, asked % held.lanes)
        valid = present & held.usable(own) if reading.checks else torch.ones_like(present)
        if roles is not None:
            roles = roles.view(-1, 1)
            valid, present = (roles & LEARNING).bool(), present & roles.bool()
        ahead = held.ahead(own, max(n - 1, reading.sight))
        taken = ahead.clamp(max=n - 1) + 1
        found = _Found(own, own + (taken - 1) * held.lanes, ahead * present, valid, present)

        goals = []
        if seed is not None:
            width = steps.shape[-1] if reading.sliced else 1
            goals = choose_goals(
                held, reading.goal_specs, own.view(-1, width), present.view(-1, width), seed
            )
        results = [
            _goal(held, take, found, goals[take.route.goal].state.view(-1, 1))
            if take.route.serves == NEW_GOALS
            else _take(held, take, found)
            for take in reading.takes
        ]
        if roles is not None:
            results = [with_finite_padding(x, roles) for x in results]
        for name in reading.notes:
            if name in ("place", "end_place"):
                cells = held.cells(found.steps if name == "place" else found.ends)
                results.append(coordinates(cells, held.lanes))
            elif name == "serial":
                results.append(asked + head.first_serial(held.lanes))
            elif name == "total" and reading.reward is not None:
                results.append(discounted(held, reading.reward, own[:, 0], taken[:, 0], n, gamma))
            elif name == "weight" and draw.probabilities is not None:
                results.append(draw.probabilities.weights(steps.shape))
            elif name in ROLE_NOTED and roles is not None:
                results.append((roles & ROLE_NOTED[name]).bool())
            else:
                results.append({"taken": taken, "valid": valid}[name])
        results = [x.view(steps.shape + shape) for x, shape in zip(results, self._shapes)]
        for goal in goals:
            results += [
                x.view(steps.shape) for x in (goal.offset, goal.in_segment, goal.state == KEPT)
            ]
        return results


def _goal(held: Held, take: Take, found: _Found, state: Tensor) -> Tensor:
    """Reads a take around each step's goal state, or its ``kept`` take where the goal is kept.

    A state that is a next entry is read one time later than its step.
    """
    at = found._replace(steps=state.clamp(min=0) // 2, seen=torch.zeros_like(state))
    later = take._replace(route=take.route._replace(first=take.route.first + 1))
    x, following = [indexable(_take(held, one, at)) for one in (take, later)]
    x = following.where(with_rank(state % 2 == 1, x.ndim), x)
    if take.kept is not None:
        kept = indexable(_take(held, take.kept, found)).view(x.shape)
        x = kept.where(with_rank(state == KEPT, x.ndim), x)
    return x.view(take.column.dtype)


def _take(held: Held, take: Take, found: _Found) -> Tensor:
    """Reads one take at the steps in ``found``, and returns it as ``[steps, times, ...]``."""
    route, column = take.route, indexable(take.column)
    steps, wanted = found.ends if route.at_end else found.steps, None
    if (route.first, route.times) != (0, 1):
        if route.offsets:
            offsets, behind = torch.tensor(route.offsets, device=steps.device), held.linked_behind
        else:
            times = torch.arange(route.first, route.first + route.times, device=steps.device)
            offsets = times if take.following is None else times - (times > 0).long()
            behind = held.behind
        nearest = offsets.minimum(found.seen)
        if route.first < 0:
            nearest = nearest.maximum(-behind(steps).clamp(min=0))
        steps, wanted = steps + nearest * held.lanes, None if route.repeat else nearest == offsets
    if route.serves == VALID_STEPS:
        wanted = found.valid if wanted is None else wanted & found.valid
    elif route.serves == UNMASKED_STEPS:
        unmasked = found.present & (held.age(found.steps) >= 0)
        wanted = unmasked if wanted is None else wanted & unmasked

    x = column.index_select(0, held.cells(steps).view(-1)).view(steps.shape + column.shape[1:])
    if take.following is not None:
        later = slice(0 if route.offsets else max(1 - route.first, 0), None)
        x[:, later] = _next_entries(held, column, take.following, steps[:, later])
    if wanted is not None:
        x.masked_fill_(with_rank(~wanted, x.ndim), 0)
    return x if column is take.column else x.view(take.column.dtype)


def _next_entries(held: Held, column: Tensor, following: Tensor | Pool, steps: Tensor) -> Tensor:
    """Returns the next entries of ``steps``, from a column of them or from a pool.

    A step that has no entry in the pool gets the following step's own entry in ``column``.
    """
    cells, lanes = held.cells(steps), held.lanes
    if isinstance(following, Tensor):
        return indexable(following)[cells]
    entry_ids, newest = following.entry_ids[cells], steps >= held.size - lanes
    places = torch.where(
        newest, steps % lanes + held.head.parity * lanes, following.place(entry_ids - 1)
    )
    kept = indexable(following.entries)[places]
    return kept.where(
        with_rank(newest | (entry_ids > 0), kept.ndim), column[held.cells(steps + lanes)]
    )


reader = Reader
