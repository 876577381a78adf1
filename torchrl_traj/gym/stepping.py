"""Steps a vector environment with a policy, and carries state from one step to the next.

The collector and ``evaluate`` share this code. A *lane* is one environment of the vector
environment. A *stream* describes the history window of one entry. A *stand-in* is the user's
default value for an entry of ``info``.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from torchrl_traj.gym.envs import Flags, Transition, Transitions
from torchrl_traj.gym.info import InfoEntries, StandIns, entries_under
from torchrl_traj.gym.policy import Policy
from torchrl_traj.gym.spaces import ACTION_MASK, Actions, Batch, copied, observation_entries
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import DEFAULT_KEYS, Path, path_of, show
from torchrl_traj.ring.windows import Stream
from torchrl_traj.tensors import Leaves, moved, under
from torchrl_traj.windows.acting import StepWindows
from torchrl_traj.windows.history import HistoryWindows, streams_of

REWARD, DONE, TERMINATED, TRUNCATED, IS_INIT = [
    path_of(DEFAULT_KEYS, field)
    for field in ("reward", "done", "terminated", "truncated", "is_init")
]
RETURN, COUNT = ("episode_reward",), ("step_count",)


class Outcome(NamedTuple):
    """The reward and flags of one step, with one value per lane, as arrays or tensors."""

    reward: Batch
    terminated: Flags
    truncated: Flags
    # True where the lane's next step may begin an episode, so its state must be reset.
    fresh: Flags
    real: Flags  # False where the step only reset its lane. A plain True applies to all lanes.
    over: Flags  # True where the episode is really over, and did not just lose a life.


def outcome_entries(reward: Tensor, terminated: Tensor, truncated: Tensor, rank: int) -> Leaves:
    """Returns a float32 reward and bool end flags, under TorchRL's keys.

    ``rank`` is the number of batch dims. An entry that has no further dim gets one of size 1.
    """
    terminated, truncated = [with_rank(x.bool(), rank + 1) for x in (terminated, truncated)]
    return {
        REWARD: with_rank(reward.float(), rank + 1),
        DONE: terminated | truncated,
        TERMINATED: terminated,
        TRUNCATED: truncated,
    }


class EpisodeTotals:
    """Keeps the sum of rewards and the number of steps of each lane's current episode."""

    def __init__(self, lanes: int, device: torch.device) -> None:
        self.sum = torch.zeros(lanes, 1, device=device)
        self.count = self.sum.long()

    def present(self) -> Leaves:
        """Returns ``episode_reward`` and ``step_count`` as they are before the next step."""
        return {RETURN: self.sum, COUNT: self.count}

    def advance(self, reward: Tensor, fresh: Tensor) -> Leaves:
        """Counts ``[lanes, T]`` steps, and returns the totals before each and, under "next", after.

        The totals restart after each step where ``fresh`` is True. Rewards are added one step at a
        time, so that the sums round exactly as those of TorchRL's ``RewardSum`` do.
        """
        sums = [with_rank(self.sum, reward.ndim - 1).expand_as(reward[:, 0])]
        for gain, restarts in zip(reward.unbind(1), with_rank(fresh, reward.ndim).unbind(1)):
            sums.append((sums[-1] + gain).masked_fill_(restarts, 0))
        self.sum = sums.pop()
        before = torch.stack(sums, 1)

        times = torch.arange(fresh.shape[1] + 1, device=fresh.device)
        began = torch.cat([-self.count, times[1:].where(fresh, -self.count)], 1).cummax(1).values
        counts = (times - began).unsqueeze(2)
        self.count, counts = counts[:, -1], counts[:, :-1].clone()
        return {
            RETURN: before,
            COUNT: counts,
            ("next", *RETURN): before + reward,
            ("next", *COUNT): counts + 1,
        }


def reset_all(envs: Transitions, actions: Actions, seed: int | None) -> Batch:
    """Resets all lanes, and returns the reset's ``info``. The seed also seeds random actions."""
    if seed is not None:
        actions.seed(seed)
    (_, info), _ = envs.restart(seed, None)
    return info


def first_episodes(envs: Transitions) -> np.ndarray:
    """Returns the number of each lane's first episode after a reset.

    A lane's later episodes are numbered in increments of ``num_envs``. If the environment cannot be
    reset, the episodes that are already under way get negative numbers.
    """
    return np.arange(envs.num_envs) - (0 if envs.adapter.starts_episodes else envs.num_envs)


class Stepper:
    """Takes one step at a time, and holds all state that lasts from one step to the next.

    Build it right after a reset of all lanes.

    Args:
        envs: the environments to step.
        actions: converts actions for ``envs``, and draws random ones.
        policy: the policy, or None for random actions.
        streams: the history windows to compute for the policy.
        info_keys: the entries of ``info`` that the user asked for. The policy is given those that
            it reads, and random actions follow an ``action_mask`` among them.
        info: the ``info`` that the reset returned.
        reserved: keys that the caller adds to the steps, and that nothing else may use.
    """

    def __init__(
        self,
        envs: Transitions,
        actions: Actions,
        policy: Policy | None,
        streams: Sequence[Stream],
        info_keys: StandIns,
        info: Batch,
        reserved: Collection[Path] = (),
    ) -> None:
        self.envs, self.policy, self._actions = envs, policy, actions
        self.lanes, self._space = envs.num_envs, envs.single_observation_space
        # In NEXT_STEP mode, the steps that only reset a lane become padding.
        self.pads = envs.reset_mode == AutoresetMode.NEXT_STEP
        self.device = envs.tensor_device() or torch.device("cpu")
        self._policy_device = policy and policy.device() or self.device
        self._every_lane = torch.ones(self.lanes, dtype=torch.bool, device=self.device)
        self._narrows = False  # Whether float64 observations are converted to float32.

        # The entries other than the observation with which an episode starts, such as an RNN's
        # state. Within an episode, each step passes their new values on to the next.
        self._first_states = self._initial_states()
        if streams or (policy and policy.needs_is_init()) or not envs.adapter.starts_episodes:
            self._first_states[IS_INIT] = self._every_lane.unsqueeze(1)
        observed = self._observed(envs.present)
        policy_reads = policy.reads if policy else []
        read = [*policy_reads, *[_at_root(x.source) for x in streams]]
        self._tally = None
        if {RETURN, COUNT} & set(read) & set(reserved):
            self._tally = EpisodeTotals(self.lanes, self.device)
        known = [*observed, *self._first_states, *actions.zeros, *reserved]
        self.info_keys = info_keys | {
            path: None
            for path in policy_reads
            if not under([*known, *info_keys], [path]) and self._info_has(info, path)
        }
        _check_names(observed, actions.zeros, self.info_keys, [*self._first_states, *reserved])

        for_acting = under(self.info_keys, [*read, ACTION_MASK])
        stand_ins = {path: self.info_keys[path] for path in for_acting}
        self._state_info = InfoEntries(stand_ins, self.lanes, self.device) if stand_ins else None
        # The entries of ``info`` that belong to the current observation.
        self._informed = (
            self._state_info.of_state(info, self._every_lane) if self._state_info else {}
        )

        # Zeros for the policy's outputs, used in steps with random actions.
        self._blank_outputs: Leaves = {}
        # Zeros for the outputs that the policy may read again at the next step.
        self._reread: Leaves = {}
        self._begin(streams)
        if policy is not None:
            self._learn_outputs(policy, streams)

    def _info_has(self, info: Batch, path: Path) -> bool:
        """Returns whether ``info`` can supply an input that the policy does not write itself."""
        written = self.policy.writes if self.policy else ()
        return path not in written and bool(entries_under(info, path, self.device))

    def _initial_states(self) -> Leaves:
        states = self.policy.initial_states() if self.policy else {}
        return {path: moved(x, self._policy_device) for path, x in states.items()}

    def _observed(self, observation: Batch) -> Leaves:
        """Returns an observation as entries, in float32 if the policy cannot take float64."""
        entries = observation_entries(observation, self._space)
        if self._narrows:
            return {p: x.float() if x.dtype is torch.float64 else x for p, x in entries.items()}
        return entries

    def _begin(self, streams: Sequence[Stream]) -> None:
        """Builds the policy's inputs for the first step, including its history windows."""
        self._present = self._observed(self.envs.present) | self._informed | self._first_states
        self._present |= self._tally.present() if self._tally else {}
        self._windows = None
        if streams:
            zeros = torch.zeros(self.lanes, device=self.device)
            example = self._present | {("next", *path): x for path, x in self._present.items()}
            example |= {path: moved(x, self.device) for path, x in self._actions.zeros.items()}
            self._windows = StepWindows(streams, example | outcome_entries(zeros, zeros, zeros, 1))
            self._present |= self._windows.restart(self._every_lane, self._present)
        if not self.envs.adapter.starts_episodes:
            self._present[IS_INIT] = ~self._present[IS_INIT]

    def _learn_outputs(self, policy: Policy, streams: Sequence[Stream]) -> None:
        """Runs the policy once, to find the keys, shapes and dtypes of its outputs."""
        try:
            step = self._trial_run(policy)
        # The cause may be a float32 network with float64 observations, such as MuJoCo's. If there
        # are any, try again with float32.
        except RuntimeError:
            if all(x.dtype is not torch.float64 for x in self._present.values()):
                raise
            self._narrows = True
            self._begin(streams)
            step = self._trial_run(policy)
        self._actions.for_env(step)
        outputs = self._blank_outputs = {
            path: torch.zeros_like(x)
            for path, x in step.items()
            if path not in self._present and (path[0] != "next" or path[1:] not in self._present)
        }
        self._first_states |= {p[1:]: x for p, x in outputs.items() if p[0] == "next"}
        reread = (policy.may_reread - self._actions.zeros.keys()) & outputs.keys()
        self._reread = {path: outputs[path] for path in reread if path[0] != "next"}
        self._present = self._first_states | self._reread | self._present

    def _trial_run(self, policy: Policy) -> Leaves:
        """Runs the policy and returns the step, leaving PyTorch's generators unchanged."""
        on_gpu = [self._policy_device] if self._policy_device.type == "cuda" else []
        try:
            with torch.random.fork_rng(on_gpu):
                return policy.with_log_prob(self._act(policy))
        except Exception as error:
            lacking = [path for path in policy.reads if not under(self._present, [path])]
            if not lacking:
                raise
            raise KeyError(
                f"The policy reads {', '.join(map(show, lacking))}, but the environment gives "
                f"{', '.join(map(show, self._present))}. Change the policy's in_keys or, for a "
                "recurrent state, give its module a make_tensordict_primer()."
            ) from error

    def _act(self, policy: Policy) -> Leaves:
        return policy({path: moved(x, self._policy_device) for path, x in self._present.items()})

    def _act_at_random(self) -> Leaves:
        """Returns a step with random actions, and with the same keys as the policy would write."""
        blank, mask = self._blank_outputs, self._present.get(ACTION_MASK)
        drawn = self._actions.random(mask)
        step = self._present | blank | drawn | self._actions.log_probs(drawn, blank, mask)
        return step | {path: step[path].to(x.dtype) for path, x in blank.items()}

    def step(self, random: bool, infos: Sequence[InfoEntries] = ()) -> tuple[Leaves, Outcome]:
        """Acts and steps all lanes once, and returns the step's entries and its ``Outcome``.

        The entries that the readers in ``infos`` find are added under "next".
        """
        step = self._act_at_random() if random or not self.policy else self._act(self.policy)
        adapter = self.envs.adapter
        adapter.reads_info = bool(infos)
        transition = self.envs.advance(self._actions.for_env(step))
        _, reward, terminated, truncated, _ = transition.result
        fresh = transition.done | ~transition.real if self.pads else transition.done
        flags = copied(terminated), copied(truncated), fresh, transition.real, transition.over
        outcome = Outcome(copied(reward), *flags)
        # Copy it, since the policy may change the next step's observation in place.
        following = self._observed(copied(transition.next_observation))
        if adapter.completes_info_at_reset:
            self._prepare_next_step(transition)
            following |= self._entries_of_info(transition, infos)
        else:  # Read the step's info first, since a reset may overwrite it.
            following |= self._entries_of_info(transition, infos)
            self._prepare_next_step(transition)
        for path, x in following.items():
            step[("next", *path)] = x
        if self._first_states or self._reread or self._tally:
            self._carry_state(step, outcome)
        return step, outcome

    def _entries_of_info(self, transition: Transition, infos: Sequence[InfoEntries]) -> Leaves:
        adapter = self.envs.adapter
        found: Leaves = {}
        for info in infos:
            *_, given = transition.result
            done, real = self._flags(transition.done), self._flags(transition.real)
            found |= info.of_step(adapter.entries_of(given), done, real, adapter.comes_of_reset)
        return found

    def _flags(self, flags: Flags) -> Tensor:
        """Returns flags as a tensor on the environment's device. A plain True means all lanes."""
        return self._every_lane if flags is True else moved(torch.as_tensor(flags), self.device)

    def _prepare_next_step(self, transition: Transition) -> None:
        """Resets ended lanes in DISABLED mode, and reads the next step's observation and info."""
        resets = self.envs.reset_mode == AutoresetMode.DISABLED
        if self._state_info is not None:
            done = self._flags(transition.done)
            # The action mask of a final state may allow no action, so a lane that still awaits its
            # reset keeps its previous entries.
            *_, info = transition.result
            lanes = ~done if resets or self.pads else self._every_lane
            self._update_state_info(self.envs.adapter.entries_of(info), lanes)
        reset_info = self.envs.restart_ended() if resets else None
        if self._state_info is not None and reset_info is not None:
            self._update_state_info(reset_info, done)
        self._present = self._observed(self.envs.present) | self._informed

    def _update_state_info(self, info: Batch, lanes: Tensor) -> None:
        """Updates the entries of ``info`` that are needed to act, in the masked ``lanes`` only."""
        assert self._state_info is not None
        self._informed = {
            path: x.where(with_rank(lanes, x.ndim), self._informed[path])
            for path, x in self._state_info.of_state(info, lanes).items()
        }

    def _carry_state(self, step: Leaves, outcome: Outcome) -> None:
        """Adds states, totals and windows to the step's "next" entries, and to the next step.

        Lanes that begin an episode get initial values in the next step instead.
        """
        fresh = self._flags(outcome.fresh)
        if self._tally or self._windows:
            given = outcome.reward, outcome.terminated, outcome.truncated
            reward, terminated, truncated = [moved(torch.as_tensor(x), self.device) for x in given]
            results = outcome_entries(reward, terminated, truncated, 1)
        if self._tally:
            tallied = self._tally.advance(results[REWARD].unsqueeze(1), fresh.unsqueeze(1))
            step |= {path: x.squeeze(1) for path, x in tallied.items()}
            self._present |= self._tally.present()
        if IS_INIT in self._first_states:
            step[("next", *IS_INIT)] = ~self._first_states[IS_INIT]
        if self.policy and self.policy.draws_states and fresh.any():
            self._first_states |= self._initial_states()
        handed_on = {p: step.setdefault(("next", *p), step[p]) for p in self._first_states}
        for path, first in (self._reread | self._first_states).items():
            later = moved(handed_on.get(path, step[path]), first.device)
            restarts = with_rank(moved(fresh, first.device), first.ndim)
            self._present[path] = first.where(restarts, later)
        if self._windows is not None:
            step |= self._windows.push(step | results)
            self._present |= self._windows.restart(fresh, self._present)


def streams_for(history: HistoryWindows | None) -> Sequence[Stream]:
    """Validates the ``history`` argument, and returns its streams under the default keys."""
    if history is not None and not isinstance(history, HistoryWindows):
        raise TypeError(f"history must be a HistoryWindows, got {type(history).__name__}.")
    return streams_of(history, DEFAULT_KEYS)


def _at_root(path: Path) -> Path:
    """Returns ``path`` without a leading "next"."""
    return path[1:] if path[0] == "next" else path


def _check_names(observed: Leaves, actions: Leaves, info: StandIns, added: list[Path]) -> None:
    """Raises if the observation, action, info and collector's entries have clashing keys."""
    added = [*added, *map(_at_root, (REWARD, DONE, TERMINATED, TRUNCATED))]
    added += [("next",), ("collector",)]
    sources: dict[str, Collection[Path]]
    sources = {"observation": observed, "action": actions, "info": info, "collector": added}
    owners: dict[Path, str] = {}
    for source, paths in sources.items():
        for path in paths:
            for other in [*under(owners, [path]), *[p for p in owners if under([path], [p])]]:
                if owners[other] != source:
                    raise ValueError(
                        f"{show(path)} names an entry of both the {owners[other]} and the "
                        f"{source}, so one would overwrite the other. Rename the environment's "
                        "entry in a wrapper."
                    )
            owners[path] = source
