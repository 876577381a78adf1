"""Extracts the true transitions of a vector environment, in each of Gymnasium's autoreset modes.

A *lane* is one environment of the vector environment. When a lane's episode ends:

- In NEXT_STEP mode, the next step only resets that lane, and is not a real transition.
- In SAME_STEP mode, the lane is reset at once, and the final observation comes in ``info``.
- In DISABLED mode, the caller must reset the lane.
"""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from torch import Tensor

from torchrl_traj.checks import one_of
from torchrl_traj.gym.adapters import adapter_for
from torchrl_traj.gym.adapters.base import LANE_OPTIONS
from torchrl_traj.gym.info import info_entry
from torchrl_traj.gym.spaces import (
    Batch,
    arrays_in,
    check_space,
    chosen,
    copied,
    for_env,
    mapped,
    on_host,
    tensor_device,
    with_lanes,
)
from torchrl_traj.kernels.backends import check_values, is_asynchronous
from torchrl_traj.tensors import moved

# Gymnasium's key in ``info`` since its release 1.0, and its key before that.
_FINAL_KEYS = ("final_obs", "final_observation")
_OR_REPEAT = (
    'Alternatively, pass missing_final="repeat", which uses the observation from which the last '
    "step started in place of the final one."
)

Flags = Any  # One bool for each lane: a NumPy array, or a tensor on the environment's device.


class _Reset(NamedTuple):
    """Records who last reset an environment, since a collector and ``evaluate`` may share one."""

    by: int  # The ``id`` of the ``Transitions`` object that made the reset.
    is_seeded: bool  # Whether that object has passed a seed, at this reset or an earlier one.


# The last reset of each unwrapped environment.
_last_resets: WeakKeyDictionary[object, _Reset] = WeakKeyDictionary()


class Transition(NamedTuple):
    """One step of all lanes."""

    # What the environment's ``step`` returned. The environment may overwrite these arrays later.
    result: tuple[Any, ...]
    next_observation: Batch  # A copy. At an episode's end, it is the final observation.
    done: Flags  # Terminated or truncated.
    # False where the step only reset its lane. A plain True applies to all lanes.
    real: Flags | bool
    # True where this step shows that the episode is really over. It equals ``done``, except in
    # Atari games, which may go on after a done flag that only marks a lost life.
    over: Flags


class Transitions(VectorWrapper):
    """Wraps a vector environment so that each step reports its true next observation.

    ``RecordTrajectories`` subclasses it. ``VectorCollector`` and ``evaluate`` use it directly.
    """

    _is_seeded = False
    # True during a call to the environment's ``step`` or ``reset``, and afterwards if it raised.
    _is_waiting = False

    def __init__(self, env: Any, missing_final: str) -> None:
        self._repeats = one_of("missing_final", missing_final, ("raise", "repeat")) == "repeat"
        self.adapter = adapter = adapter_for(env)
        if adapter.lacks_final_observations is not None and not self._repeats:
            raise ValueError(f"{adapter.lacks_final_observations}. {_OR_REPEAT}")
        check_space(adapter.single_observation_space, "observation")
        check_space(adapter.single_action_space, "action")
        super().__init__(env if isinstance(env, VectorEnv) else adapter)
        self.reset_mode = adapter.autoreset_mode
        self.present: Batch = None  # A copy of the observation from which the next step starts.
        # The lanes whose last step was done, and which we have not reset since.
        self._ended: Flags = np.zeros(adapter.num_envs, bool)

    def restart(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, np.ndarray]:
        """Resets the environment, and returns its result and a mask of the lanes it reset."""
        asked, before = _lanes_asked(options, self.num_envs), self.present
        self._is_seeded |= seed is not None
        _last_resets[self.adapter.unwrapped] = _Reset(id(self), self._is_seeded)
        self._is_waiting = True
        if asked is None or before is None:
            observation, _ = result = self.adapter.reset(seed=seed, options=options)
            self.present, lanes = copied(observation), np.ones(self.num_envs, bool)
        else:
            assert options is not None
            # If the reset raises, no step may continue from the old observation.
            self.present = None
            result, self.present, lanes = self.adapter.reset_lanes(asked, before, seed, options)
        self._is_waiting = False
        self._ended = on_host(self._ended) & ~lanes
        if (device := self.tensor_device()) is not None and is_asynchronous(device):
            self._ended = moved(torch.from_numpy(self._ended), device)
        return result, lanes

    def was_taken_over(self) -> bool:
        """Returns whether the last reset was not ours, but by ``evaluate`` or another collector."""
        last = _last_resets.get(self.adapter.unwrapped)
        return last is None or last.by != id(self)

    def was_seeded_by_another(self) -> bool:
        """Returns whether an unseeded reset would continue from another user's seed.

        That happens, for example, after ``evaluate`` has seeded the same environment.
        """
        last = _last_resets.get(self.adapter.unwrapped)
        return last is not None and last.by != id(self) and last.is_seeded

    def end_stuck_workers(self) -> None:
        """Kills the worker processes if one has died or not answered, so ``close`` cannot hang."""
        self.adapter.end_stuck_workers(self._is_waiting)

    def restart_ended(self) -> Batch | None:
        """Resets the lanes that have ended, and returns the reset's info, or None if none has."""
        if not (ended := on_host(self._ended)).any():
            return None
        (_, info), were_reset = self.restart(None, {"reset_mask": ended.copy()})
        if (were_reset != ended).any():
            raise RuntimeError(
                "The vector environment reset every lane (sub-environment), although only those "
                "whose episodes had ended were to be reset. Use SAME_STEP or NEXT_STEP autoreset "
                "mode, in which it resets them itself."
            )
        return info

    def tensor_device(self) -> torch.device | None:
        """Returns the device of the environment's observations, or None if they are not tensors."""
        return tensor_device(self.present)

    def advance(self, actions: Batch) -> Transition:
        """Steps all lanes with ``actions``, and returns the transition."""
        before, actions = self.present, for_env(actions, self.tensor_device())
        self._is_waiting = True
        result = self.adapter.step(actions)
        self._is_waiting = False
        observation, _, terminated, truncated, info = result
        self.present = after = copied(observation)
        terminated, restarted = self._flag(terminated), self.adapter.restarted_lanes()
        done = over = terminated | self._flag(truncated)
        real = True
        if self.reset_mode == AutoresetMode.SAME_STEP:
            over = done if restarted is None else done & restarted
            after = self._finals(before, info, over, terminated)
        elif self.reset_mode == AutoresetMode.NEXT_STEP:
            real = ~self._ended if restarted is None else ~(self._ended & restarted)
            over = done if restarted is None else ~real
        self._ended = done
        return Transition(result, after, done, real, over)

    def _flag(self, flag: Any) -> Any:
        """Converts a flag to one bool per lane, of the same array type and device as ``_ended``."""
        if isinstance(self._ended, Tensor):
            return moved(torch.as_tensor(flag), self._ended.device).bool().reshape(-1)
        return on_host(flag).astype(bool).reshape(-1)

    def _finals(self, before: Batch, info: Any, ended: Any, terminated: Any) -> Batch:
        """Returns the true next observations of a step that reset the ``ended`` lanes at once."""
        if isinstance(ended, np.ndarray) and not ended.any():
            return self.present
        if (finals := _with_finals(self.present, info, ended)) is not None:
            return finals
        # The environment gave no final observations, so the previous ones take their place. That is
        # harmless at a termination, where nothing bootstraps, but not at a time limit.
        if not self._repeats:
            check_values(torch.as_tensor(ended > terminated), _refuse_time_limits)
        return chosen(ended, before, self.present)


def _refuse_time_limits(truncated: Tensor) -> None:
    if truncated.numpy().any():
        raise ValueError(
            'An episode was truncated and reset, but info has no "final_obs" or '
            '"final_observation" to bootstrap from. Make the environment report it, or use '
            f"NEXT_STEP or DISABLED autoreset mode. {_OR_REPEAT}"
        )


def _lanes_asked(options: Mapping[str, Any] | None, count: int) -> np.ndarray | None:
    """Returns a mask of the lanes that a reset's ``options`` name, or None for a full reset."""
    for name in LANE_OPTIONS:
        if (asked := (options or {}).get(name)) is not None:
            lanes, asked = np.zeros(count, bool), on_host(asked)
            is_mask = name == "reset_mask" or asked.dtype == bool
            lanes[asked.astype(bool if is_mask else int)] = True
            return lanes
    return None


def _with_finals(observation: Batch, info: Any, ended: Tensor | np.ndarray) -> Batch | None:
    """Returns ``observation`` with the final observations from ``info`` in the ``ended`` lanes.

    It returns None if ``info`` has no final observations. ``observation`` itself is not changed.
    """
    finals = info_entry(info, *_FINAL_KEYS)
    if finals is None:
        return None
    if not _by_lane(finals):
        if all(len(x) == len(ended) for x in arrays_in(finals)):
            return chosen(ended, finals, observation)
        # The arrays have rows only for the lanes that ended. If none ended, they are left over from
        # an earlier step.
        lanes = np.flatnonzero(on_host(ended))
        return with_lanes(copied(observation), lanes, finals) if len(lanes) else observation
    result = copied(observation)
    for lane in np.flatnonzero(on_host(ended)).tolist():
        own = finals[lane] if not isinstance(finals, Mapping) else mapped(itemgetter(lane), finals)
        with_lanes(result, lane, own)
    return result


def _by_lane(finals: Batch) -> bool:
    """Returns whether ``finals`` has one object per lane, as in Gymnasium's own environments."""
    arrays = arrays_in(finals)
    return any(
        isinstance(x, list) or (isinstance(x, np.ndarray) and x.dtype == object) for x in arrays
    )
