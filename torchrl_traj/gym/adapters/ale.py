"""The adapter for ale-py's ``AtariVectorEnv``."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_traj.gym.adapters.base import (
    Adapter,
    Options,
    PartialReset,
    derives_from,
    innermost,
    refuse_partial_steps,
    with_lane_option,
)
from torchrl_traj.gym.info import info_entry
from torchrl_traj.gym.spaces import Batch, copied


class Ale(Adapter):
    """Detects real resets from ale-py's frame counters.

    The end flags are not enough: with ``life_loss_info``, a lost life sets one, but the game goes
    on.
    """

    # The frame at which each environment's game began. Only a reset changes it.
    _first_frames: np.ndarray
    _restarted: np.ndarray  # A mask of the environments that the last step reset.

    @staticmethod
    def serves(env: Any) -> bool:
        return derives_from(innermost(env), "AtariVectorEnv")

    def __init__(self, env: Any) -> None:
        refuse_partial_steps(innermost(env).batch_size, env.num_envs)
        super().__init__(env)

    def reset(self, *, seed: Any = None, options: Options | None = None) -> Any:
        _, info = result = super().reset(seed=seed, options=options)
        self._first_frames = _first_frames(info)
        return result

    def reset_lanes(
        self, lanes: np.ndarray, before: Batch, seed: Any, options: Options
    ) -> PartialReset:
        options = with_lane_option("reset_mask", lanes.copy(), options)
        observation, _ = result = self.reset(seed=seed, options=options)
        return PartialReset(result, copied(observation), lanes)

    def step(self, actions: Batch) -> Any:
        *_, info = result = super().step(actions)
        earlier, self._first_frames = self._first_frames, _first_frames(info)
        self._restarted = earlier != self._first_frames
        return result

    def restarted_lanes(self) -> np.ndarray:
        return self._restarted


def _first_frames(info: Any) -> np.ndarray:
    """Returns the frame number at which each environment's current game began."""
    total, own = info_entry(info, "frame_number"), info_entry(info, "episode_frame_number")
    return np.asarray(total) - np.asarray(own)
