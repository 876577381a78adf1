"""Relabels a batch for its new goals: the reward, the end flags, and windows over the goal.

The read kernels have already chosen the goals. The code here changes ``leaves``, the batch's flat
dictionary of tensors. ``ahead`` holds the n-step settings, or is None for one-step transitions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from torchrl_traj.goals.goal import Goal, GoalFunction
from torchrl_traj.kernels.backends import require_binary
from torchrl_traj.kernels.jobs import Lookahead
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import (
    END_FLAGS,
    ENDPOINT,
    STEPS_TO_NEXT,
    Key,
    Path,
    as_path,
    path_of,
)
from torchrl_traj.ring.read import put_mask
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.ring.targets import Target, reward_path
from torchrl_traj.tensors import Leaves, moved, own_copy, under


class _Outcomes:
    """Replaces rewards and end flags, for the one goal that has functions to compute them."""

    def __init__(self, goal: Goal, name: Path, targets: Sequence[Target]) -> None:
        self._goal, self._targets = goal, targets
        self._target = next(target for target in targets if target.name == name)
        self._achieved = ("next", *self._target.source)

    def replaces(self, table: Table) -> list[Path]:
        """Returns the reward's path in a list if the goal replaces it, or else an empty list."""
        return [self._reward_path(table)] if table.leaves and self._goal.reward is not None else []

    def __call__(self, ring: Ring, steps: Tensor, ahead: Lookahead | None, leaves: Leaves) -> None:
        if ahead is not None:
            return self._relabel_sums(ring, steps, ahead, leaves)
        if self._goal.reward is not None:
            reward = self._evaluate("reward", ring, steps, leaves)
            self._replace_reward(ring.table, leaves, reward)
        if self._goal.terminated is not None:
            ended = self._evaluate("terminated", ring, steps, leaves)
            self._replace_flags(ring.table, leaves, ended)

    def _evaluate(self, function: str, ring: Ring, steps: Tensor, leaves: Leaves) -> Tensor:
        """Calls the goal's "reward" or "terminated" function on one-step transitions."""
        achieved, goal = map(leaves.get, self._target.arguments(function))
        assert goal is not None
        if achieved is None:
            achieved = self._next_states(ring, _held(ring, steps))
        return _call_function(function, getattr(self._goal, function), achieved, goal, steps.ndim)

    def _reward_path(self, table: Table) -> Path:
        return table.derived("reward", partial(reward_path, table, self._targets))

    def _next_states(self, ring: Ring, steps: Tensor) -> Tensor:
        """Returns the state that each step reached.

        If no next state is stored, it is the following step's state, or the step's own at the end
        of a segment.
        """
        path = self._achieved if self._achieved in ring.table.paths else self._target.source
        if path != self._achieved:
            steps = steps + ring.held().ahead(steps, 1) * ring.lanes
        return ring.read(steps, [path])[path]

    def _relabel_sums(self, ring: Ring, steps: Tensor, ahead: Lookahead, leaves: Leaves) -> None:
        """Relabels n-step transitions, by calling the functions on each of their steps.

        The sum of rewards stops at the first step that terminates under the new goal.
        """
        table, goal, shape = ring.table, self._goal, steps.shape
        steps = _held(ring, steps).unsqueeze(-1)
        last = leaves[STEPS_TO_NEXT].reshape(*shape, -1).amax(-1, keepdim=True) - 1
        lags = torch.arange(min(ahead.n, ring.length), device=ring.device)
        along = steps + lags.minimum(last) * ring.lanes
        achieved = self._next_states(ring, along)
        wanted = leaves[self._target.name].unsqueeze(len(shape)).expand(achieved.shape)
        if goal.terminated is not None:
            copies = own_copy(achieved), own_copy(wanted)  # The function may work in place.
            ended = _call_function("terminated", goal.terminated, *copies, along.ndim)
            if self._target.goal_spec.keep:
                ended = ended & ~leaves[self._target.kept_key].unsqueeze(-1)
            last = (~ended).cumprod(-1).sum(-1, keepdim=True).minimum(last)
            self._move_endpoint(ring, leaves, (steps + last * ring.lanes).squeeze(-1))
            self._replace(leaves, STEPS_TO_NEXT, last.squeeze(-1) + 1)
            self._replace_flags(table, leaves, ended.any(-1))
            # If the new goal undoes a stored termination, the sum has fewer than n steps without
            # terminating. NStep was asked to drop such transitions, so they are masked.
            if ahead.drop:
                whole = ended.any(-1) | (last.squeeze(-1) == ahead.n - 1)
                put_mask(leaves, table.mask_path, whole | leaves[self._target.kept_key])

        path = self._reward_path(table)
        if goal.reward is None:
            rewards = ring.read(along, [path])[path]
        else:
            rewards = _call_function("reward", goal.reward, achieved, own_copy(wanted), along.ndim)
        discounts = ahead.gamma ** lags.to(leaves[path].dtype if path in leaves else torch.float32)
        terms = rewards * with_rank(discounts, rewards.ndim - len(shape))
        counted = terms.where(with_rank(lags <= last, terms.ndim), 0)
        self._replace_reward(table, leaves, counted.sum(len(shape)))

    def _replace_reward(self, table: Table, leaves: Leaves, reward: Tensor) -> None:
        """Replaces the reward of the steps that have a new goal.

        If no reward is stored, every step gets ``reward``, even one that kept its goal.
        """
        if (path := self._reward_path(table)) in leaves:
            self._replace(leaves, path, reward)
        else:
            leaves[path] = reward.float().unsqueeze(-1)

    def _move_endpoint(self, ring: Ring, leaves: Leaves, ends: Tensor) -> None:
        """Makes ``ends`` the last steps of the n-step transitions.

        It reads the next entries again at those steps, except for the goals and the reward.
        """
        goals = [("next", *target.name) for target in self._targets]
        flags = [ring.table.flag_paths.get(field) for field in END_FLAGS]
        paths = [path for path in ring.table.paths if path[0] == "next" or path in flags]
        paths = [path for path in paths if path not in (*goals, self._reward_path(ring.table))]
        leaves |= ring.read(ends, paths) | {ENDPOINT: ring.index(ends)}

    def _replace(self, leaves: Leaves, path: Path, new: Tensor) -> None:
        """Gives an entry the ``new`` values, at the steps that did not keep their goal."""
        old = leaves[path]
        if (
            new.is_floating_point() and not old.is_floating_point()
        ):  # The stored reward is an integer.
            old = old.to(new.dtype)
        new = with_rank(new, old.ndim)
        if self._target.goal_spec.keep:
            if new.dtype is not torch.bool:  # ``where`` promotes bool by itself.
                new = new.to(old.dtype)
            leaves[path] = old.where(with_rank(leaves[self._target.kept_key], old.ndim), new)
        else:
            leaves[path] = torch.empty_like(old).copy_(new)

    def _replace_flags(self, table: Table, leaves: Leaves, terminated: Tensor) -> None:
        """Replaces the end flags by ``terminated``. A step cut by a time limit stays done."""
        paths = {f: table.flag_paths[f] for f in END_FLAGS if f in table.flag_paths}
        group = next(iter(paths.values()), path_of(table.keys, "done"))[:-1]
        if not paths.keys() & {"done", "terminated"}:
            like = leaves[paths["truncated"]] if paths else terminated.unsqueeze(-1)
            paths["terminated"] = (*group, "terminated")
            leaves[paths["terminated"]] = torch.zeros_like(like)
        if "done" not in paths:
            return self._replace(leaves, paths["terminated"], terminated)
        done, truncated = leaves[paths["done"]].bool(), leaves.get((*group, "truncated"))
        if "terminated" not in paths:
            time_limit = done & (False if truncated is None else truncated.bool())
            return self._replace(
                leaves, paths["done"], with_rank(terminated, done.ndim) | time_limit
            )
        ended = leaves[paths["terminated"]].bool()
        time_limit = done > ended if truncated is None else truncated.bool().where(ended, done)
        self._replace(leaves, paths["terminated"], terminated)
        new_done = leaves[paths["terminated"]].logical_or(time_limit)
        leaves[paths["done"]] = new_done.to(leaves[paths["done"]].dtype)


def _held(ring: Ring, steps: Tensor) -> Tensor:
    """Replaces each step that is not held by the oldest step of its lane.

    One of TorchRL's samplers may draw such a step. The batch masks it.
    """
    return steps.where(steps < ring.size, steps % ring.lanes)


def _call_function(
    name: str, function: GoalFunction, achieved: Tensor, goal: Tensor, rank: int
) -> Tensor:
    """Calls a user's function with the first ``rank`` dims flattened into one.

    It checks the result, and returns it in the shape of those dims.
    """
    shape, count = goal.shape[:rank], goal.shape[:rank].numel()
    if rank > 1:
        achieved, goal = achieved.flatten(0, rank - 1), goal.flatten(0, rank - 1)
    result = function(achieved, goal)
    result = result if isinstance(result, Tensor) else torch.as_tensor(result)
    if result.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"A goal's {name} function must return [N] or [N, 1] for N = {count} pairs, got "
            f"{list(result.shape)}. Reduce over the state's dims."
        )
    if name == "terminated":
        require_binary("The result of a goal's terminated function", result)
        result = result.bool()
    return moved(result if result.shape == shape else result.reshape(shape), goal.device)


def _relabel_windows(
    target: Target, ring: Ring, steps: Tensor, ahead: Lookahead | None, leaves: Leaves
) -> None:
    """Puts the new goal into each window over the stored goal, except at padding of zeros."""
    table, goal, batch = ring.table, leaves[target.name], steps.shape
    changed = ~leaves[target.kept_key].unsqueeze(-1)
    sources = target.name, ("next", *target.name)
    places = {
        path: changed
        for path, window in table.offset_windows.items()
        if path == window.out and window.source in sources
    }
    for path, stream in table.windows.items():
        if stream.source not in sources:
            continue
        is_next, origin = path != stream.out, _held(ring, steps)
        if is_next and ahead is not None:
            origin = ring.steps(*leaves[ENDPOINT].unbind(-1))
        lags = stream.reach - is_next - torch.arange(stream.length, device=ring.device)
        is_real = lags <= ring.held().behind(origin).clamp(min=0).unsqueeze(-1)
        places[path] = changed if stream.repeat else changed & is_real
    for path, where in places.items():
        window = leaves[path].view(*batch, -1, *goal.shape[len(batch) :])
        new = goal.unsqueeze(len(batch)).where(with_rank(where, window.ndim), window)
        leaves[path] = new.view(leaves[path].shape)


class Relabeller:
    """Applies the changes that goals make to a batch, beyond their own entries.

    It is falsy if there are no such changes.

    Args:
        goals: the user's goals, by name.
        targets: the same goals, from ``targets_of``.
        windowed: the sources of the buffer's windows.
    """

    def __init__(
        self, goals: Mapping[Key, Goal], targets: Sequence[Target], windowed: Sequence[Path]
    ) -> None:
        self._outcomes = [
            _Outcomes(goal, as_path(name), targets)
            for name, goal in goals.items()
            if goal.reward is not None or goal.terminated is not None
        ]
        self._in_windows = [x for x in targets if under([x.name, ("next", *x.name)], windowed)]

    def __bool__(self) -> bool:
        return bool(self._outcomes or self._in_windows)

    def replaces(self, table: Table) -> list[Path]:
        """Returns the paths of the relabelled rewards, which ``write_back`` must refuse.

        Relabelled flags and windows are not listed, since those are never written back.
        """
        return [path for outcomes in self._outcomes for path in outcomes.replaces(table)]

    def __call__(self, ring: Ring, steps: Tensor, ahead: Lookahead | None, leaves: Leaves) -> None:
        """Relabels the ``leaves`` that were read at ``steps``, in place."""
        for outcomes in self._outcomes:
            outcomes(ring, steps, ahead, leaves)
        for target in self._in_windows:
            _relabel_windows(target, ring, steps, ahead, leaves)
