"""The adapter for Isaac Lab, whose environments are vectorized but subclass ``gymnasium.Env``."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode

from torchrl_traj.gym.adapters.base import Adapter, Options, PartialReset
from torchrl_traj.gym.spaces import Batch, copied


class IsaacLab(Adapter):
    seeds_pytorch = True

    @staticmethod
    def serves(env: Any) -> bool:
        """Recognizes ``is_vector_env``, which its manager-based and direct classes both set."""
        is_plain_env = isinstance(env, Env) and not Adapter.serves(env)
        return is_plain_env and getattr(env.unwrapped, "is_vector_env", False)

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        config = getattr(env.unwrapped, "cfg", None)
        self._is_finite = getattr(config, "is_finite_horizon", False)
        gives_finals = getattr(config, "compute_final_obs", "autoreset_mode" in env.metadata)
        if not (gives_finals or self._is_finite):
            self.lacks_final_observations = (
                "Isaac Lab gives final observations only with cfg.compute_final_obs = True, an "
                "option that it added in June 2026. Upgrade Isaac Lab if necessary, and set that "
                "option"
            )

    def _take_spaces(self) -> None:
        take = self.env.get_wrapper_attr
        self.num_envs = take("num_envs")
        self.single_observation_space = take("single_observation_space")
        self.single_action_space = take("single_action_space")
        self.observation_space, self.action_space = take("observation_space"), take("action_space")

    def _find_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP

    def reset_lanes(
        self, lanes: np.ndarray, before: Batch, seed: Any, options: Options
    ) -> PartialReset:
        """Resets every environment, since Isaac Lab's ``reset`` ignores the options."""
        observation, _ = result = self.reset(seed=seed)
        return PartialReset(result, copied(observation), np.ones_like(lanes))

    def step(self, actions: Batch) -> Any:
        result = self.env.step(actions)
        return with_finite_horizon(result) if self._is_finite else result


def with_finite_horizon(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns a step's result with its truncations turned into terminations.

    With ``cfg.is_finite_horizon``, the time limit is part of the task, so nothing may bootstrap
    from it.
    """
    observation, reward, terminated, truncated, info = result
    return observation, reward, terminated | truncated, truncated & False, info
