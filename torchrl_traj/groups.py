"""Computes the advantages of GRPO and RLOO, which compare the returns within a group."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from torchrl_traj.checks import boolean, finite, one_of
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import (
    INDEX,
    Key,
    Keys,
    as_path,
    is_laid_out_by_buffer,
    require_end_flags,
    show,
)
from torchrl_traj.ring.ring import ring_of
from torchrl_traj.tensors import moved, require_time_dim
from torchrl_traj.text import numbered_entry
from torchrl_traj.transforms import Entries, ScoreTransform


class _Episodes(NamedTuple):
    """Lists the unmasked steps of a batch, episode after episode."""

    places: Tensor  # For each step, its position in the flattened batch.
    episode: Tensor  # For each step, the number of its episode.
    first_places: Tensor  # For each episode, the position of its first step.


class GroupAdvantageTransform(ScoreTransform):
    """Writes ``advantage``: how much better an episode did than the others of its group.

    Let R be the sum of an episode's rewards. Each of its steps gets ``(R - mean) / (std + eps)``,
    where the mean and the standard deviation (with Bessel's correction) are those of R within the
    group. That is GRPO (Shao et al., 2024). Padding and skipped steps get 0, although a skipped
    step's reward counts in R.

    The batch must hold whole episodes in whole groups. A buffer cannot know that a group is whole,
    so apply this transform before you write the batch to one.

    Args:
        group: the entry that names each step's group, by numbers or by text.
        baseline: "mean" subtracts the group's mean return, and "others" the mean return of its
            other episodes. With ``standardize=False``, "others" is RLOO (Ahmadian et al., 2024).
        standardize: whether to divide by the group's standard deviation.
        eps: a number that is added to the standard deviation.
        keys: the names of the entries.

    Example:
        >>> data = rollout(lanes=2, steps=1)
        >>> data["next", "done"][:] = True
        >>> data["next", "reward"] = torch.tensor([[[1.0]], [[4.0]]])
        >>> data["group"] = torch.zeros(2, 1)
        >>> GroupAdvantageTransform(standardize=False)(data)["advantage"].flatten()
        tensor([-1.5000,  1.5000])
    """

    _reads = ("reward",)
    _writes = ("advantage",)

    def __init__(
        self,
        group: Key = "group",
        *,
        baseline: str = "mean",
        standardize: bool = True,
        eps: float = 1e-6,
        keys: Keys | None = None,
    ) -> None:
        super().__init__(keys, time_dim=None, differentiable=False)
        self.group, self.baseline = as_path(group), one_of("baseline", baseline, ("mean", "others"))
        self.standardize, self.eps = boolean("standardize", standardize), finite("eps", eps)
        self.in_keys = [*self.in_keys, self.group]

    def _call(self, next_tensordict: TensorDictBase) -> NoReturn:
        raise refused_in_buffer()

    def _inv_call(self, tensordict: TensorDictBase) -> NoReturn:
        raise refused_in_buffer()  # Every buffer calls this as it is written to.

    def _compute(self, entries: Entries, in_order: bool) -> tuple[Tensor, ...]:
        data = entries.data
        if is_laid_out_by_buffer() or INDEX in data:
            raise refused_in_buffer()
        reward = entries["reward"]
        by_step = reward.reshape(data.numel(), -1)
        found = _episodes_of(entries)
        returns = by_step.new_zeros(len(found.first_places), by_step.shape[1], dtype=torch.float64)
        returns.index_add_(0, found.episode, by_step[found.places].double())
        is_finite = returns.isfinite().all(1)
        if not is_finite.all():
            where = _position(found.first_places[~is_finite][0], data)
            raise ValueError(
                f"The episode that begins at {where} has a return that is NaN or infinite, which "
                "would spoil its whole group. Fix its rewards, or mask the episode."
            )
        advantage = torch.zeros_like(
            by_step, dtype=torch.promote_types(reward.dtype, torch.float32)
        )
        of_episodes = self._advantages(returns, self._groups(entries, found, reward.device))
        advantage[found.places] = of_episodes.to(advantage.dtype)[found.episode]
        advantage = advantage.view(reward.shape)
        if (skipped := entries.skipped()) is not None:
            advantage = advantage.masked_fill(with_rank(skipped, advantage.ndim), 0)
        return (advantage,)

    def _groups(self, entries: Entries, found: _Episodes, device: torch.device) -> Tensor:
        """Returns the number of each episode's group, counted from 0."""
        data, names = entries.data, entries.data.get(self.group, None)
        if is_non_tensor(names):
            names = numbered_entry(self.group, names, {})
        if not isinstance(names, Tensor):
            raise KeyError(
                f"The data has no {show(self.group)} of numbers or text. Add it, name another "
                "entry with group=, or collect with VectorCollector(group_size=...)."
            )
        names = moved(names, device).reshape(data.numel(), -1)
        of_episodes = names[found.first_places]
        changes = (names[found.places] != of_episodes[found.episode]).any(1)
        if changes.any():
            raise ValueError(
                f"{show(self.group)} changes within an episode, or is NaN, at "
                f"{_position(found.places[changes][0], data)}. Give all its steps one group."
            )
        _, groups, sizes = of_episodes.unique(dim=0, return_inverse=True, return_counts=True)
        is_alone = sizes[groups] == 1
        if is_alone.any():
            raise ValueError(
                f"The episode that begins at {_position(found.first_places[is_alone][0], data)} is "
                "alone in its group, so there is no return to compare it with. Give each group "
                "two or more episodes."
            )
        return groups

    def _advantages(self, returns: Tensor, groups: Tensor) -> Tensor:
        """Returns each episode's advantage, given each episode's return and group number."""

        def over_group(x: Tensor, reduction: str) -> Tensor:
            index = groups.unsqueeze(1).expand_as(x)
            return x.scatter_reduce(0, index, x, reduction, include_self=False)[groups]

        size = groups.bincount()[groups].unsqueeze(1).double()
        # Subtracting the group's minimum makes equal returns exactly 0, so that their mean has no
        # rounding error.
        returns = returns - over_group(returns, "amin")
        centred = returns - over_group(returns, "mean")
        advantage = centred * size / (size - 1) if self.baseline == "others" else centred
        if not self.standardize:
            return advantage
        std = (over_group(centred.square(), "sum") / (size - 1)).sqrt()
        return (advantage / (std + self.eps)).where(std > 0, 0.0)


def refused_in_buffer() -> ValueError:
    return ValueError(
        "GroupAdvantageTransform needs whole groups, but it was run by a buffer, or on a batch "
        "with a buffer's 'index', where a group may be incomplete. Apply it to the collected "
        "batch, before the write."
    )


def _episodes_of(entries: Entries) -> _Episodes:
    """Finds the batch's episodes, and raises unless every unmasked step is in a whole one."""
    data, keys, who = entries.data, entries.keys, "GroupAdvantageTransform"
    ring, step_at = ring_of(data, require_time_dim(data, who), keys)
    require_end_flags(ring.table.flag_paths, keys, who)
    place_of_step = torch.empty(ring.size, dtype=torch.int64, device=ring.device)
    place_of_step[step_at.reshape(-1)] = torch.arange(ring.size, device=ring.device)
    first, length = ring.segments()
    last = first + (length - 1) * ring.lanes
    # TorchRL's ``Collector(trajs_per_batch=)`` pads whole episodes, and does not mark their starts.
    is_whole = ring.are_whole(first, last, rows_are_episodes="mask" in ring.table.flag_paths)
    if not is_whole.all():
        start, end = first[~is_whole][0], last[~is_whole][0]
        where = _position(place_of_step[start], data)
        if ring.links().done.reshape(-1)[end]:
            raise ValueError(
                f"The episode at {where} began before this batch, or nothing shows its start, so "
                "its return is not known. Collect whole episodes, with episodes_per_batch=, or "
                "mark their starts with an InitTracker."
            )
        raise ValueError(
            f"The episode at {where} is unfinished, so its return is not known. Collect whole "
            "episodes, with episodes_per_batch=, or mark its end as truncated."
        )
    steps, episode = ring.steps_of_runs(first, length)
    return _Episodes(place_of_step[steps], episode, place_of_step[first])


def _position(place: Tensor, data: TensorDictBase) -> list[int]:
    """Converts a position in the flattened batch to an index into the batch, for errors."""
    return [int(x) for x in torch.unravel_index(place, data.shape)]
