"""The true transitions of a vector environment, in each of Gymnasium's autoreset modes."""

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
from torchrl_traj.kernels.backends import check_values, runs_ahead
from torchrl_traj.tensors import moved

_FINAL_KEYS = ("final_obs", "final_observation")  # Gymnasium's name since 1.0, and the one before
_OR_REPEAT = (
    'Or pass missing_final="repeat", which lets a step\'s own observation stand in for its final '
    "one."
)

Flags = Any  # one bool for each lane: an array, or a tensor where the environment's are


class _Reset(NamedTuple):
    by: int  # the ``id`` of a ``Transitions``
    is_seeded: bool  # by that reset, or by an earlier one of the same ``Transitions``


_last_resets: WeakKeyDictionary[object, _Reset] = WeakKeyDictionary()  # by innermost environment


class Transition(NamedTuple):
    """One step of all lanes."""

    result: tuple[Any, ...]  # as the environment gave it, perhaps in buffers that it reuses
    next_observation: Batch  # a copy; at an episode's end, the final one
    done: Flags
    real: Flags | bool  # False where the step only reset its lane
    # Where it is now certain that the episode is over. That is ``done``, unless a game may go on
    # after a lost life.
    over: Flags


class Transitions(VectorWrapper):
    """The base of ``RecordTrajectories``, and what ``VectorCollector`` and ``evaluate`` step."""

    _is_seeded = False
    _is_waiting = False  # for the environment. It stays True if that call raised.

    def __init__(self, env: Any, missing_final: str) -> None:
        self._repeats = one_of("missing_final", missing_final, ("raise", "repeat")) == "repeat"
        self.adapter = adapter = adapter_for(env)
        if adapter.lacks_final_observations is not None and not self._repeats:
            raise ValueError(f"{adapter.lacks_final_observations}. {_OR_REPEAT}")
        check_space(adapter.single_observation_space, "observation")
        check_space(adapter.single_action_space, "action")
        super().__init__(env if isinstance(env, VectorEnv) else adapter)
        self.reset_mode = adapter.autoreset_mode
        self.present: Batch = None  # a copy of the one that the next step starts from
        self._ended: Flags = np.zeros(adapter.num_envs, bool)  # and not yet reset

    def restart(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, np.ndarray]:
        """The result of the environment's ``reset``, and which lanes it has reset."""
        asked, before = _lanes_asked(options, self.num_envs), self.present
        self._is_seeded |= seed is not None
        _last_resets[self.adapter.unwrapped] = _Reset(id(self), self._is_seeded)
        self._is_waiting = True
        if asked is None or before is None:
            observation, _ = result = self.adapter.reset(seed=seed, options=options)
            self.present, lanes = copied(observation), np.ones(self.num_envs, bool)
        else:
            assert options is not None
            self.present = None  # If the reset is refused, no step may go on from the old one.
            result, self.present, lanes = self.adapter.reset_lanes(asked, before, seed, options)
        self._is_waiting = False
        self._ended = on_host(self._ended) & ~lanes
        if (device := self.tensor_device()) is not None and runs_ahead(device):
            self._ended = moved(torch.from_numpy(self._ended), device)
        return result, lanes

    def was_taken_over(self) -> bool:
        """Whether ``evaluate`` or another collector has reset the environment since we did."""
        last = _last_resets.get(self.adapter.unwrapped)
        return last is None or last.by != id(self)

    def was_seeded_by_another(self) -> bool:
        """Whether a reset without a seed would go on from the seed of ``evaluate``, say."""
        last = _last_resets.get(self.adapter.unwrapped)
        return last is not None and last.by != id(self) and last.is_seeded

    def end_stuck_workers(self) -> None:
        self.adapter.end_stuck_workers(self._is_waiting)

    def restart_ended(self) -> Batch | None:
        """Resets the lanes that have ended, if any have, and gives that reset's info."""
        if not (ended := on_host(self._ended)).any():
            return None
        (_, info), were_reset = self.restart(None, {"reset_mask": ended.copy()})
        if (were_reset != ended).any():
            raise RuntimeError(
                "The environment reset every lane, though only some had ended. Let it reset them "
                "itself, in SAME_STEP or NEXT_STEP mode."
            )
        return info

    def tensor_device(self) -> torch.device | None:
        """Where the environment's tensors are, if it gives any."""
        return tensor_device(self.present)

    def advance(self, actions: Batch) -> Transition:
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
        """A flag of each lane, where ``_ended`` is."""
        if isinstance(self._ended, Tensor):
            return moved(torch.as_tensor(flag), self._ended.device).bool().reshape(-1)
        return on_host(flag).astype(bool).reshape(-1)

    def _finals(self, before: Batch, info: Any, ended: Any, terminated: Any) -> Batch:
        """The next observations of a step in which the lanes that ``ended`` were reset."""
        if isinstance(ended, np.ndarray) and not ended.any():
            return self.present
        if (finals := _with_finals(self.present, info, ended)) is not None:
            return finals
        # Nothing bootstraps from a termination, so there the last observation can always stand in.
        if not self._repeats:
            check_values(torch.as_tensor(ended > terminated), _refuse_time_limits)
        return chosen(ended, before, self.present)


def _refuse_time_limits(truncated: Tensor) -> None:
    if truncated.numpy().any():
        raise ValueError(
            'A lane was truncated and reset, but info has no "final_obs" or "final_observation" to '
            "bootstrap from. Have the environment give it, or use NEXT_STEP or DISABLED mode. "
            + _OR_REPEAT
        )


def _lanes_asked(options: Mapping[str, Any] | None, count: int) -> np.ndarray | None:
    """The mask of a partial reset; None for a whole one."""
    for name in LANE_OPTIONS:
        if (asked := (options or {}).get(name)) is not None:
            lanes, asked = np.zeros(count, bool), on_host(asked)
            is_mask = name == "reset_mask" or asked.dtype == bool
            lanes[asked.astype(bool if is_mask else int)] = True
            return lanes
    return None


def _with_finals(observation: Batch, info: Any, ended: Tensor | np.ndarray) -> Batch | None:
    """A copy of ``observation`` with the final ones of the lanes that ended, if given."""
    finals = info_entry(info, *_FINAL_KEYS)
    if finals is None:
        return None
    if not _by_lane(finals):
        if all(len(x) == len(ended) for x in arrays_in(finals)):
            return chosen(ended, finals, observation)
        # They are those of the lanes that ended, alone; or old ones, if none did.
        lanes = np.flatnonzero(on_host(ended))
        return with_lanes(copied(observation), lanes, finals) if len(lanes) else observation
    result = copied(observation)
    for lane in np.flatnonzero(on_host(ended)).tolist():
        own = finals[lane] if not isinstance(finals, Mapping) else mapped(itemgetter(lane), finals)
        with_lanes(result, lane, own)
    return result


def _by_lane(finals: Batch) -> bool:
    """Whether it holds an object for each lane, as Gymnasium's own environments give."""
    arrays = arrays_in(finals)
    return any(
        isinstance(x, list) or (isinstance(x, np.ndarray) and x.dtype == object) for x in arrays
    )
