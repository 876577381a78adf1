"""The adapter for ManiSkill's ``ManiSkillVectorEnv``."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from torchrl_traj.gym.adapters.base import (
    Adapter,
    Options,
    PartialReset,
    derives_from,
    innermost,
    with_lane_option,
)
from torchrl_traj.gym.spaces import Batch, copied, tensor_device


class ManiSkill(Adapter):
    @staticmethod
    def serves(env: Any) -> bool:
        """Recognizes the class by name, or by an ``auto_reset`` attribute without a declared mode.

        Earlier releases of ManiSkill declare no autoreset mode in their metadata.
        """
        base = innermost(env)
        if not Adapter.serves(env) or not hasattr(base, "auto_reset"):
            return False
        return derives_from(base, "ManiSkillVectorEnv") or "autoreset_mode" not in env.metadata

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # With a single environment, ManiSkill's own action space has no batch dim.
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def _find_mode(self) -> AutoresetMode:
        """Reads ``auto_reset``, since the metadata says SAME_STEP even if that is turned off."""
        resets = innermost(self.env).auto_reset
        return AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED

    def reset_lanes(
        self, lanes: np.ndarray, before: Batch, seed: Any, options: Options
    ) -> PartialReset:
        numbers = torch.as_tensor(np.flatnonzero(lanes), device=tensor_device(before))
        options = with_lane_option("env_idx", numbers, options)
        observation, _ = result = self.reset(seed=seed, options=options)
        return PartialReset(result, copied(observation), lanes)

    def entries_of(self, info: Any) -> Any:
        """Returns a step's ``info`` in Gymnasium's form.

        When a step resets some environments, ManiSkill moves the step's own entries, for all
        environments, into "final_info". They are merged back here. "_elapsed_steps" is dropped,
        because it marks the environments that ended, not those that have "elapsed_steps".
        """
        if not isinstance(info, dict) or "final_info" not in info:
            return info
        return info["final_info"] | {k: x for k, x in info.items() if k != "_elapsed_steps"}
