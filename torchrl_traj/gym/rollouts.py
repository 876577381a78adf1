"""Lays steps out as ``[lanes, T]`` rollouts, as TorchRL's ``Collector`` does.

A *lane* is one environment of the vector environment.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.gym.info import InfoEntries, in_dtype
from torchrl_traj.gym.spaces import Batch, on_host
from torchrl_traj.gym.stepping import (
    DONE,
    IS_INIT,
    REWARD,
    EpisodeTotals,
    Outcome,
    Stepper,
    first_episodes,
    outcome_entries,
)
from torchrl_traj.kernels.plain import indexable, rows_of
from torchrl_traj.keys import DEFAULT_KEYS, END_FLAGS, Path, path_of
from torchrl_traj.tensors import Leaves, assemble, moved

MASK, _IDS = path_of(DEFAULT_KEYS, "mask"), path_of(DEFAULT_KEYS, "traj_ids")


class Rollouts:
    """Runs a ``Stepper``, and stacks its steps into rollouts.

    Entries that the policy does not read, such as trajectory ids, are computed once per rollout
    rather than at each step.

    Args:
        stepper: produces the steps.
        track_episodes: whether to add ``episode_reward`` and ``step_count``.
        first_id: the trajectory id of lane 0's first episode. ``take`` needs it to be a multiple of
            the number of lanes.
        info_dtypes: the dtype that each entry of ``info`` had in the run's first rollout. That
            rollout fills in this dictionary, and later ones are converted to match.
    """

    def __init__(
        self,
        stepper: Stepper,
        track_episodes: bool,
        first_id: int,
        info_dtypes: dict[Path, torch.dtype],
    ) -> None:
        lanes, device = stepper.lanes, stepper.device
        self._stepper, self._info_dtypes = stepper, info_dtypes
        self._infos = [InfoEntries(stepper.info_keys, lanes, device)] if stepper.info_keys else []
        self._tally = EpisodeTotals(lanes, device) if track_episodes else None
        # The trajectory id of each lane's current episode.
        self._ids = torch.arange(lanes, device=device) + first_id

    def take(self, length: int, random: bool) -> TensorDictBase:
        """Returns the next ``[lanes, length]`` steps, with random actions if ``random`` is True."""
        taken = [self._stepper.step(random, self._infos) for _ in range(length)]
        return self.assembled(self._laid_out(taken), [self._stepper.lanes, length])

    def take_episodes(self, in_each_lane: int, random: bool) -> tuple[Leaves, Tensor]:
        """Runs whole episodes, and returns their steps end to end, and the length of each.

        Call it right after a reset. Episode i comes from lane ``i % lanes``. Every lane contributes
        ``in_each_lane`` episodes, so short episodes are not favoured. If the environment cannot be
        reset, the episodes that are under way at the start are discarded.
        """
        stepper, lanes = self._stepper, self._stepper.lanes
        episode_of_lane = first_episodes(stepper.envs)
        taken, episodes = [], []
        while episode_of_lane.min() < in_each_lane * lanes:
            step, outcome = stepper.step(random, self._infos)
            taken.append((step, outcome))
            episodes.append(np.where(on_host(outcome.real), episode_of_lane, -1))
            episode_of_lane = episode_of_lane + lanes * on_host(outcome.over)
        episode = torch.from_numpy(np.stack(episodes, 1)).view(-1)
        kept = ((episode >= 0) & (episode < in_each_lane * lanes)).nonzero().view(-1)
        kept = kept[episode[kept].argsort(stable=True)]
        leaves = {
            p: rows_of(x.flatten(0, 1), moved(kept, x.device))
            for p, x in self._laid_out(taken).items()
        }
        return leaves, episode[kept].bincount()

    def assembled(self, leaves: Leaves, batch: Sequence[int]) -> TensorDictBase:
        """Builds a TensorDict from flat entries, with its last batch dim named "time"."""
        stepper = self._stepper
        groups = stepper.policy.groups if stepper.policy else {}
        return assemble(leaves, groups, batch, stepper.envs.tensor_device(), timed=True)

    def _laid_out(self, taken: list[tuple[Leaves, Outcome]]) -> Leaves:
        """Stacks steps as ``[lanes, T]`` entries, and adds rewards, flags, ids and any mask."""
        stepper, device = self._stepper, self._stepper.device
        steps, outcomes = zip(*taken)
        leaves = {path: _stacked([step[path] for step in steps], device) for path in steps[0]}
        if stepper.policy is not None:
            leaves = stepper.policy.with_log_prob(leaves)
        # As in TorchRL, keys that begin with an underscore are private to a module, and dropped.
        leaves = {p: x for p, x in leaves.items() if not any(name.startswith("_") for name in p)}
        for path in [path for info in self._infos for path in info.paths]:
            dtype = self._info_dtypes.setdefault(path, leaves[("next", *path)].dtype)
            for place in leaves.keys() & {path, ("next", *path)}:
                leaves[place] = in_dtype(path, leaves[place], dtype)

        by_step = Outcome(*zip(*outcomes))
        given = by_step.reward, by_step.terminated, by_step.truncated
        reward, terminated, truncated = [_stacked(x, device) for x in given]
        leaves |= outcome_entries(reward, terminated, truncated, 2)
        leaves |= {(field,): torch.zeros_like(leaves[DONE]) for field in END_FLAGS}
        if self._tally is not None:
            leaves |= self._tally.advance(leaves[REWARD], _stacked(by_step.fresh, device))
        leaves[_IDS] = self._numbered(leaves[DONE].squeeze(2))
        if stepper.pads:
            real = _stacked(by_step.real, device)
            leaves |= {MASK: real, _IDS: leaves[_IDS].where(real, -1)}
            if IS_INIT in leaves:
                leaves[IS_INIT] &= real.unsqueeze(2)
        return leaves

    def _numbered(self, done: Tensor) -> Tensor:
        """Returns the trajectory ids of ``[lanes, T]`` steps, and advances the current ids."""
        lanes = self._stepper.lanes
        if self._stepper.pads:
            # Keep ``id % lanes`` equal to the lane, so that a buffer can tell a step's lane even
            # after a TorchRL Trainer has dropped the padding.
            ended = done.cumsum(1) * lanes + self._ids.unsqueeze(1)
            self._ids = ended[:, -1]
            return ended - done * lanes
        # As in TorchRL, each new episode takes the next free number.
        numbers = done.T.reshape(-1).cumsum(0).view(-1, lanes).T + self._ids.max()
        ids = torch.cat([self._ids.unsqueeze(1), numbers * done], 1).cummax(1).values
        self._ids = ids[:, -1]
        return ids[:, :-1].contiguous()

    def ids_used(self) -> int:
        """Returns a multiple of the number of lanes that is greater than every id so far."""
        lanes = self._stepper.lanes
        return (int(self._ids.max()) // lanes + 1) * lanes


def padded_episodes(parts: list[tuple[Leaves, Tensor]], first_id: int) -> Leaves:
    """Lays the results of ``take_episodes`` out as ``[episodes, T]``, with one episode per row.

    The padding is masked and filled with zeros, and its trajectory id is -1.
    """
    lengths = torch.cat([lengths for _, lengths in parts])
    is_real = torch.arange(int(lengths.max()), device="cpu") < lengths.unsqueeze(1)
    padded: Leaves = {}
    for path in parts[0][0]:
        steps = torch.cat([leaves[path] for leaves, _ in parts])
        padded[path] = steps.new_zeros(*is_real.shape, *steps.shape[1:])
        indexable(padded[path])[moved(is_real, steps.device)] = indexable(steps)
    ids = (torch.arange(len(lengths), device="cpu") + first_id).unsqueeze(1).where(is_real, -1)
    device = padded[DONE].device
    return padded | {MASK: moved(is_real, device), _IDS: moved(ids, device)}


def _stacked(values: Sequence[Batch], device: torch.device) -> Tensor:
    """Stacks T arrays or tensors of shape ``[lanes, ...]`` into one ``[lanes, T, ...]`` tensor."""
    if isinstance(values[0], Tensor):
        return moved(torch.stack(list(values), 1), device)
    return moved(torch.from_numpy(np.array(values).swapaxes(0, 1).copy()), device)
