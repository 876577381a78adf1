"""The adapter for EnvPool.

EnvPool's spaces describe a single environment rather than the batch. When only some environments
are reset, it returns the observations of those alone.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from torchrl_traj.gym.adapters.base import (
    Adapter,
    Options,
    PartialReset,
    derives_from,
    innermost,
    refuse_partial_steps,
    with_lane_option,
)
from torchrl_traj.gym.spaces import Batch, copied, with_lanes


class EnvPool(Adapter):
    @staticmethod
    def serves(env: Any) -> bool:
        return derives_from(innermost(env), "EnvPoolMixin") and Adapter.serves(env)

    def __init__(self, env: Any) -> None:
        refuse_partial_steps(innermost(env).config["batch_size"], env.num_envs)
        super().__init__(env)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset_lanes(
        self, lanes: np.ndarray, before: Batch, seed: Any, options: Options
    ) -> PartialReset:
        options = with_lane_option("reset_mask", lanes.copy(), options)
        observation, _ = result = self.reset(seed=seed, options=options)
        present = with_lanes(copied(before), np.flatnonzero(lanes), observation)
        return PartialReset(result, present, lanes)
