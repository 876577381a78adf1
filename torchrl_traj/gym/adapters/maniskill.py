"""ManiSkill's ``ManiSkillVectorEnv``."""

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
    asking_by,
    derives_from,
    innermost,
)
from torchrl_traj.gym.spaces import Batch, copied, tensor_device


class ManiSkill(Adapter):
    @staticmethod
    def serves(env: Any) -> bool:
        """Its earlier releases name no autoreset mode, so their ``auto_reset`` decides too."""
        base = innermost(env)
        if not Adapter.serves(env) or not hasattr(base, "auto_reset"):
            return False
        return derives_from(base, "ManiSkillVectorEnv") or "autoreset_mode" not in env.metadata

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # With one lane, its own is not batched.
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def _find_mode(self) -> AutoresetMode:
        """Its metadata says SAME_STEP even if it resets nothing."""
        resets = innermost(self.env).auto_reset
        return AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED

    def reset_lanes(
        self, lanes: np.ndarray, before: Batch, seed: Any, options: Options
    ) -> PartialReset:
        numbers = torch.as_tensor(np.flatnonzero(lanes), device=tensor_device(before))
        options = asking_by("env_idx", numbers, options)
        observation, _ = result = self.reset(seed=seed, options=options)
        return PartialReset(result, copied(observation), lanes)

    def entries_of(self, info: Any) -> Any:
        """In a step that resets some lanes, only "final_info" has the step's own, for all lanes.

        And "_elapsed_steps" marks the lanes that ended, not those that have "elapsed_steps".
        """
        if not isinstance(info, dict) or "final_info" not in info:
            return info
        return info["final_info"] | {k: x for k, x in info.items() if k != "_elapsed_steps"}
