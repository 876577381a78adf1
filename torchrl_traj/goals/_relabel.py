"""Giving steps the rewards and the ends that their new goals bring."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchrl_traj.goals._goal import Goal, Judge
from torchrl_traj.kernels import with_rank
from torchrl_traj.schema import (
    END_FLAGS,
    ENDPOINT,
    STEPS_TO_NEXT,
    Key,
    Leaves,
    Path,
    as_path,
    moved,
    path_of,
    require,
)
from torchrl_traj.timeline import Lookahead, Ring, Table, Target, put_mask


class Relabeller:
    """For the one goal that has a ``reward`` or a ``terminated`` function."""

    def __init__(self, goal: Goal, name: Path, targets: Sequence[Target]) -> None:
        self._goal, self._targets = goal, targets
        self._target = next(target for target in targets if target.name == name)
        self._achieved = ("next", *self._target.source)

    def replaces(self, table: Table) -> list[Path]:
        """Beside flags, which are never written back."""
        return [_reward_path(table)] if table.leaves and self._goal.reward is not None else []

    def __call__(self, ring: Ring, steps: Tensor, ahead: Lookahead | None, leaves: Leaves) -> None:
        """Changes the ``leaves`` that were read at ``steps``."""
        if ahead is not None:
            return self._relabel_sums(ring, steps, ahead, leaves)
        achieved = leaves.get(self._achieved)
        if achieved is None:
            achieved = self._next_states(ring, _held(ring, steps))
        goal, rank = leaves[self._target.name], steps.ndim
        if self._goal.reward is not None:
            reward = _judged("reward", self._goal.reward, achieved, goal, rank)
            self._replace(leaves, _reward_path(ring.table), reward)
        if self._goal.terminated is not None:
            ended = _judged("terminated", self._goal.terminated, achieved, goal, rank)
            self._replace_flags(ring.table, leaves, ended.bool())

    def _next_states(self, ring: Ring, steps: Tensor) -> Tensor:
        """Where none is stored, they are the following steps' own, or at an end the step's."""
        path = self._achieved if self._achieved in ring.table.paths else self._target.source
        if path != self._achieved:
            steps = steps + ring.held().ahead(steps, 1) * ring.lanes
        return ring.read(steps, [path])[path]

    def _relabel_sums(self, ring: Ring, steps: Tensor, ahead: Lookahead, leaves: Leaves) -> None:
        """Each of up to n steps is judged alone. The sum stops at the first that terminates."""
        table, goal, shape = ring.table, self._goal, steps.shape
        steps = _held(ring, steps).unsqueeze(-1)
        last = leaves[STEPS_TO_NEXT].reshape(*shape, -1).amax(-1, keepdim=True) - 1
        lags = torch.arange(min(ahead.n, ring.length), device=ring.device)
        along = steps + lags.minimum(last) * ring.lanes
        achieved = self._next_states(ring, along)
        wanted = leaves[self._target.name].unsqueeze(len(shape)).expand(achieved.shape)
        if goal.terminated is not None:
            ended = _judged("terminated", goal.terminated, achieved, wanted, along.ndim).bool()
            if self._target.aim.keep:
                ended = ended & ~leaves[self._target.kept_key].unsqueeze(-1)
            last = (~ended).cumprod(-1).sum(-1, keepdim=True).minimum(last)
            self._move_endpoint(ring, leaves, (steps + last * ring.lanes).squeeze(-1))
            self._replace(leaves, STEPS_TO_NEXT, last.squeeze(-1) + 1)
            self._replace_flags(table, leaves, ended.any(-1))
            if ahead.drop:  # A stored termination that the new goal undoes leaves a short sum.
                whole = ended.any(-1) | (last.squeeze(-1) == ahead.n - 1)
                put_mask(leaves, table.mask_path, whole | leaves[self._target.kept_key])

        path = _reward_path(table)
        if goal.reward is None:
            rewards = ring.read(along, [path])[path]
        else:
            rewards = _judged("reward", goal.reward, achieved, wanted, along.ndim)
        discounts = ahead.gamma ** lags.to(leaves[path].dtype)
        terms = rewards * with_rank(discounts, rewards.ndim - len(shape))
        self._replace(
            leaves, path, terms.where(with_rank(lags <= last, terms.ndim), 0).sum(len(shape))
        )

    def _move_endpoint(self, ring: Ring, leaves: Leaves, ends: Tensor) -> None:
        """Reads the next entries again, but for the goals and the reward."""
        goals = [("next", *target.name) for target in self._targets]
        flags = [ring.table.flag_paths.get(field) for field in END_FLAGS]
        paths = [path for path in ring.table.paths if path[0] == "next" or path in flags]
        paths = [path for path in paths if path not in (*goals, _reward_path(ring.table))]
        leaves |= ring.read(ends, paths) | {ENDPOINT: ring.index(ends)}

    def _replace(self, leaves: Leaves, path: Path, new: Tensor) -> None:
        """Gives an entry the ``new`` values, at the steps that did not keep their goal."""
        old = leaves[path]
        if new.is_floating_point() and not old.is_floating_point():  # a reward stored as integers
            old = old.to(new.dtype)
        new = with_rank(new, old.ndim)
        if self._target.aim.keep:
            if new.dtype is not torch.bool:  # ``where`` converts flags itself.
                new = new.to(old.dtype)
            leaves[path] = old.where(with_rank(leaves[self._target.kept_key], old.ndim), new)
        else:
            leaves[path] = torch.empty_like(old).copy_(new)

    def _replace_flags(self, table: Table, leaves: Leaves, terminated: Tensor) -> None:
        """A time limit stays."""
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


def _reward_path(table: Table) -> Path:
    return table.derived("reward", lambda: require(table.keys, "reward", table.has))


def _held(ring: Ring, steps: Tensor) -> Tensor:
    """One of TorchRL's samplers may give a step that is not held. It reads time 0, masked."""
    return steps.where(steps < ring.size, steps % ring.lanes)


def _judged(name: str, judge: Judge, achieved: Tensor, goal: Tensor, rank: int) -> Tensor:
    """One of the user's functions, over the first ``rank`` dims as one."""
    shape, count = goal.shape[:rank], goal.shape[:rank].numel()
    if rank > 1:
        achieved, goal = achieved.flatten(0, rank - 1), goal.flatten(0, rank - 1)
    result = judge(achieved, goal)
    result = result if isinstance(result, Tensor) else torch.as_tensor(result)
    if result.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"A goal's {name} function must return [N] or [N, 1] for N = {count} pairs, got "
            f"{list(result.shape)}. Reduce over the state's dims."
        )
    return moved(result if result.shape == shape else result.reshape(shape), goal.device)


def relabeller_of(goals: Mapping[Key, Goal] | None, targets: Sequence[Target]) -> Relabeller | None:
    for name, goal in (goals or {}).items():
        if goal.reward is not None or goal.terminated is not None:
            return Relabeller(goal, as_path(name), targets)
    return None
