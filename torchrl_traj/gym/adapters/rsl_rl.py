"""The adapter for rsl_rl's ``VecEnv``, as in Isaac Lab, mjlab, Genesis and MuJoCo Playground.

The caller cannot reset such an environment. It resets each of its sub-environments within the step
that ends an episode, and it gives no final observation.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from torch import Tensor

from torchrl_traj.gym.adapters.base import Adapter, Options, PartialReset
from torchrl_traj.gym.spaces import Batch
from torchrl_traj.tensors import moved


class RslRl(Adapter):
    starts_episodes = False
    lacks_final_observations = (
        "An rsl_rl VecEnv gives no final observations. Pass the simulator's own environment "
        "instead, configured to give them: mjlab's with cfg.auto_reset = False, or Isaac Lab's "
        "with cfg.compute_final_obs = True"
    )

    @staticmethod
    def serves(env: Any) -> bool:
        """Recognizes a ``VecEnv`` by its attributes, since those of Genesis inherit nothing."""
        has_names = hasattr(type(env), "get_observations") and hasattr(env, "num_actions")
        return has_names and not Adapter.serves(env)

    def _take_spaces(self) -> None:
        observations = self.env.get_observations()
        if not isinstance(observations, Mapping):
            raise TypeError(
                f"get_observations() returned a {type(observations).__name__}, as rsl_rl expected "
                "before its release 3. Make get_observations() and step() return a TensorDict of "
                "observation groups."
            )
        self.num_envs = self.env.num_envs
        self.single_observation_space = _space_of(observations)
        self.single_action_space = spaces.Box(-np.inf, np.inf, (self.env.num_actions,))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def _find_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: Any = None, options: Options | None = None) -> Any:
        """Returns the current observations, without resetting anything."""
        return self.env.get_observations(), {}

    def reset_lanes(
        self, lanes: np.ndarray, before: Batch, seed: Any, options: Options
    ) -> PartialReset:
        raise ValueError(
            "An rsl_rl VecEnv resets its lanes itself, and cannot be asked to reset some of them. "
            "Remove this call to reset."
        )

    def step(self, actions: Batch) -> Any:
        """Steps the environment. A done step is truncated if in ``time_outs``, else terminated."""
        observations, reward, dones, extras = self.env.step(actions)
        done, time_outs = dones.bool().reshape(-1), extras.get("time_outs")
        if time_outs is None:
            return observations, reward, done, torch.zeros_like(done), extras
        truncated = done & moved(time_outs, done.device).bool().reshape(-1)
        return observations, reward, done ^ truncated, truncated, extras

    def close_extras(self, **options: Any) -> None:
        if hasattr(self.env, "close"):  # rsl_rl's interface does not require ``close``.
            self.env.close()


def _space_of(observations: Mapping[str, Any] | Tensor) -> spaces.Space:
    """Returns the observation space of one environment. Its bounds and dtype are never read."""
    if isinstance(observations, Tensor):
        return spaces.Box(-np.inf, np.inf, tuple(observations.shape[1:]))
    return spaces.Dict({name: _space_of(x) for name, x in observations.items()})
