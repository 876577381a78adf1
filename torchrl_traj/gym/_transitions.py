"""The true transitions of a vector environment, whichever way it resets."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from torch import Tensor

from torchrl_traj.gym._batches import Batch, arrays_in, chosen, copied, for_env, on_host, with_lanes
from torchrl_traj.gym._conventions import (
    as_vector_env,
    autoreset_mode,
    episode_origins,
    info_entry,
    lanes_asked,
    lanes_reset,
    partial_reset,
    reports_lost_lives,
    with_finals,
)
from torchrl_traj.kernels import check_values
from torchrl_traj.schema import moved

Flags = Any  # one bool for each lane: an array, or a tensor where the environment's are


class Transition(NamedTuple):
    """One step of all lanes."""

    result: tuple[Any, ...]  # as the environment gave it, perhaps in buffers that it reuses
    next_observation: Batch  # a copy; at an episode's end, the final one
    done: Flags
    real: Flags | bool  # False where the step only reset its lane


class Transitions(VectorWrapper):
    """The base of ``RecordTrajectories``, and what ``VectorCollector`` steps."""

    _origins: np.ndarray | None = None  # see ``episode_origins``
    _reports_lost_lives = False

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env := as_vector_env(env))
        self._mode, self._reports_lost_lives = autoreset_mode(env), reports_lost_lives(env)
        self._observation: Batch = None  # a copy of the one that the next step starts from
        self._ended: Flags = np.zeros(env.num_envs, bool)  # and not yet reset

    def _restart(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, np.ndarray]:
        """The result of the environment's ``reset``, and which lanes it has reset."""
        asked = lanes_asked(options, self.num_envs)
        result = observation, info = self.env.reset(seed=seed, options=options and dict(options))
        lanes = np.ones(self.num_envs, bool)
        fresh = copied(observation)
        origins = episode_origins(info) if self._reports_lost_lives else None
        if asked is not None and self._observation is not None:
            if len(arrays_in(fresh)[0]) < self.num_envs:  # EnvPool gives the reset lanes alone.
                order = info_entry(info, "env_id")
                order = np.flatnonzero(asked) if order is None else np.asarray(order)
                fresh = with_lanes(copied(self._observation), order, fresh)
                lanes, origins = asked, None
            else:
                lanes = lanes_reset(self.env, asked, self._observation, fresh)
        self._observation, self._origins = fresh, origins
        self._ended = on_host(self._ended) & ~lanes
        if (device := self._device()) is not None and device.type != "cpu":
            self._ended = moved(torch.from_numpy(self._ended), device)
        return result, lanes

    def _restart_ended(self) -> None:
        """Resets the lanes that have ended, for an environment that leaves that to its user."""
        if not (ended := on_host(self._ended)).any():
            return
        _, were_reset = self._restart(None, partial_reset(self.env, ended, self._device()))
        if (were_reset != ended).any():
            raise RuntimeError(
                "The environment reset every lane, though only some had ended. Let it reset them "
                "itself, in SAME_STEP or NEXT_STEP mode."
            )

    def _device(self) -> torch.device | None:
        """Where the environment's tensors are, if it gives any."""
        return next((x.device for x in arrays_in(self._observation) if isinstance(x, Tensor)), None)

    def _advance(self, actions: Batch) -> Transition:
        before = self._observation
        result = self.env.step(for_env(actions, self._device()))
        observation, _, terminated, truncated, info = result
        self._observation = after = copied(observation)
        done, real, were_reset = self._flag(terminated) | self._flag(truncated), True, True
        if self._reports_lost_lives:
            origins, self._origins = self._origins, episode_origins(info)
            were_reset = origins is None or origins != self._origins
        if self._mode == AutoresetMode.SAME_STEP:
            after = self._finals(before, info, done & were_reset, self._flag(terminated))
        elif self._mode == AutoresetMode.NEXT_STEP:
            real = ~(self._ended & were_reset)
        self._ended = done
        return Transition(result, after, done, real)

    def _flag(self, flag: Any) -> Any:
        """A flag of each lane, where ``_ended`` is."""
        if isinstance(self._ended, Tensor):
            return moved(torch.as_tensor(flag), self._ended.device).bool().reshape(-1)
        return on_host(flag).astype(bool).reshape(-1)

    def _finals(self, before: Batch, info: Any, ended: Any, terminated: Any) -> Batch:
        """The next observations of a step in which the lanes that ``ended`` were reset."""
        if isinstance(ended, np.ndarray) and not ended.any():
            return self._observation
        if (finals := with_finals(self._observation, info, ended)) is not None:
            return finals
        # Nothing bootstraps from a termination, so there the last observation can stand in.
        check_values(torch.as_tensor(ended > terminated), _refuse_time_limits)
        return chosen(ended, before, self._observation)


def _refuse_time_limits(truncated: Tensor) -> None:
    if truncated.numpy().any():
        raise ValueError(
            'A lane was truncated and reset, but info has no "final_obs" or "final_observation" to '
            "bootstrap from. Have the environment give it, or use NEXT_STEP or DISABLED mode."
        )
