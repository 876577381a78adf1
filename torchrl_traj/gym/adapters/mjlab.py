"""The adapter for mjlab's ``ManagerBasedRlEnv``.

It has Isaac Lab's interface, but uses its own space classes instead of Gymnasium's.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from torchrl_traj.gym.adapters.base import Adapter, Options, PartialReset, derives_from
from torchrl_traj.gym.adapters.isaac_lab import with_finite_horizon
from torchrl_traj.gym.spaces import Batch, chosen, copied


class Mjlab(Adapter):
    seeds_pytorch = completes_info_at_reset = True

    @staticmethod
    def serves(env: Any) -> bool:
        is_mjlab = derives_from(getattr(env, "unwrapped", None), "ManagerBasedRlEnv")
        # A ``VectorEnv`` around mjlab has already been adapted.
        return is_mjlab and not Adapter.serves(env)

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._is_finite = env.unwrapped.cfg.is_finite_horizon
        self._step_info: dict[str, Any] = {}
        if self.autoreset_mode == AutoresetMode.SAME_STEP and not self._is_finite:
            self.lacks_final_observations = (
                "mjlab gives final observations only with cfg.auto_reset = False, but this "
                "environment resets automatically. Set that option to False"
            )

    def _take_spaces(self) -> None:
        self.num_envs = self.env.num_envs
        self.single_observation_space = _as_gymnasiums(self.env.single_observation_space)
        self.single_action_space = _as_gymnasiums(self.env.single_action_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def _find_mode(self) -> AutoresetMode:
        resets = self.unwrapped.cfg.auto_reset
        return AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED

    def reset_lanes(
        self, lanes: np.ndarray, before: Batch, seed: Any, options: Options
    ) -> PartialReset:
        """Resets the environments in the mask ``lanes``, and keeps the others' observations.

        mjlab itself draws new observation noise for every environment at any reset.
        """
        numbers = torch.as_tensor(np.flatnonzero(lanes), device=self.unwrapped.device)
        redrawn, info = self.env.reset(seed=seed, env_ids=numbers)
        # mjlab logs an episode's statistics when it resets it. Add them to the last step's info,
        # where they would be if that step had made the reset.
        self._step_info["log"] = self._step_info.get("log", {}) | info["log"]
        observation = chosen(lanes, redrawn, before)
        return PartialReset((observation, info), copied(observation), lanes)

    def step(self, actions: Batch) -> Any:
        *outcome, info = self.env.step(actions)
        self._step_info = dict(info)  # Copy it, since mjlab returns the same dict at every call.
        result = *outcome, self._step_info
        return with_finite_horizon(result) if self._is_finite else result

    def close_extras(self, **options: Any) -> None:
        self.env.close()


def _as_gymnasiums(space: Any) -> spaces.Space:
    """Converts one of mjlab's spaces to the equivalent Gymnasium space."""
    if derives_from(space, "Dict"):
        return spaces.Dict({name: _as_gymnasiums(part) for name, part in space.spaces.items()})
    return spaces.Box(space.low, space.high, space.shape, np.dtype(space.dtype).type)
