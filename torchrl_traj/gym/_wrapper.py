"""``RecordTrajectories``."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Tuple
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from torch import Tensor

from torchrl_traj.gym._batches import (
    Batch,
    arrays_in,
    chosen,
    copied,
    for_env,
    mapped,
    on_host,
    with_lanes,
)
from torchrl_traj.gym._conventions import (
    as_vector_env,
    autoreset_mode,
    episode_origins,
    info_entry,
    lanes_asked,
    lanes_reset,
    with_finals,
)
from torchrl_traj.kernels import Later
from torchrl_traj.recording import Recorder, check_step, end_episodes, record_all
from torchrl_traj.schema import moved

_RECORDED = {
    "observation",
    "next_observation",
    "action",
    "reward",
    "terminated",
    "truncated",
    "env_ids",
}


class RecordTrajectories(VectorWrapper):
    """Records every transition of a vector environment, with the true final observations.

    All three autoreset modes record the same real transitions; NEXT_STEP's reset-only step is
    masked. A reset in mid-episode ends that trajectory, so its last step bootstraps. The parts of
    a Tuple space are stored under "0", "1", and so on. An environment that gives tensors gets its
    actions as tensors on the same device, and a step does not wait for that device.

    Args:
        env: a Gymnasium vector environment, or one of Isaac Lab, ManiSkill, EnvPool or ale-py.
        buffer, flush_every: for the :class:`Recorder`, which is ``self.recorder``.

    Example:
        >>> import gymnasium
        >>> envs = RecordTrajectories(gymnasium.make_vec("CartPole-v1", num_envs=2))
        >>> _ = envs.reset(seed=0)
        >>> _ = envs.step(torch.tensor([0, 1]), action_log_prob=torch.zeros(2))
        >>> envs.recorder.to_tensordict()["observation"].shape
        torch.Size([2, 1, 4])
    """

    _origins: np.ndarray | None = None  # see ``episode_origins``
    _unexplained: Later | None = None  # whether a lane ended in a step without final observations
    _warned = False

    def __init__(self, env: VectorEnv, buffer: Any = None, *, flush_every: int = 32) -> None:
        super().__init__(env := as_vector_env(env))
        self._mode = autoreset_mode(env)
        self.recorder = Recorder(env.num_envs, buffer, flush_every=flush_every)
        self._observation: Batch = None
        self._ended: Any = np.zeros(env.num_envs, bool)  # and not yet reset; perhaps on a card

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Resets all environments, or those of ``options["reset_mask"]`` or ``["env_idx"]``."""
        asked = lanes_asked(options, self.num_envs)
        observation, info = self.env.reset(seed=seed, options=options and dict(options))
        lanes = np.ones(self.num_envs, bool)
        fresh = copied(observation)
        origins = episode_origins(info)
        if asked is not None and self._observation is not None:
            if len(arrays_in(fresh)[0]) < self.num_envs:  # EnvPool gives the reset lanes alone.
                order = info_entry(info, "env_id")
                order = np.flatnonzero(asked) if order is None else np.asarray(order)
                lanes, fresh, origins = asked, with_lanes(self._observation, order, fresh), None
            else:
                lanes = lanes_reset(self.env, asked, self._observation, fresh)
        self._observation, self._origins = fresh, origins
        self._ended = on_host(self._ended) & ~lanes
        if (device := self._device()) is not None and device.type != "cpu":
            self._ended = moved(torch.from_numpy(self._ended), device)
        end_episodes(self.recorder, lanes)
        return observation, info

    def _device(self) -> torch.device | None:
        """Where the environment's tensors are, if it gives any."""
        return next((x.device for x in arrays_in(self._observation) if isinstance(x, Tensor)), None)

    def step(self, actions: Any, **extras: Any) -> Any:
        """Steps the environments, and records ``extras`` as :meth:`Recorder.append` does."""
        if self._observation is None:
            raise RuntimeError("Call reset before step: the first observation is not known yet.")
        if isinstance(actions, tuple) and not isinstance(self.single_action_space, Tuple):
            actions = list(actions)
        for name in _RECORDED & extras.keys():
            raise ValueError(
                f"The extra {name!r} clashes with what the wrapper records. Rename it."
            )
        before = self._observation
        values = {"observation": before, "next_observation": before, "action": copied(actions)}
        values |= {name: mapped(_kept, extra) for name, extra in extras.items()}
        # Refused before the environments move, so that no transition is lost.
        check_step(self.recorder, values)

        result = self.env.step(for_env(actions, self._device()))
        observation, reward, terminated, truncated, info = result
        self._observation = values["next_observation"] = copied(observation)
        done, real = self._flag(terminated) | self._flag(truncated), True
        origins, self._origins = self._origins, episode_origins(info)
        were_reset = True if origins is None or self._origins is None else origins != self._origins
        if self._mode == AutoresetMode.SAME_STEP:
            values["next_observation"] = self._finals(before, info, done & were_reset)
        elif self._mode == AutoresetMode.NEXT_STEP:
            real = ~(self._ended & were_reset)
        self._ended = done
        record_all(self.recorder, values, reward, terminated, truncated, real)
        return result

    def _flag(self, flag: Any) -> Any:
        """A flag of each lane, where ``_ended`` is."""
        if isinstance(self._ended, Tensor):
            return moved(torch.as_tensor(flag), self._ended.device).bool().reshape(-1)
        return on_host(flag).astype(bool).reshape(-1)

    def _finals(self, before: Batch, info: Any, ended: Any) -> Batch:
        """The next observations of a step in which the lanes that ``ended`` were reset."""
        if isinstance(ended, np.ndarray) and not ended.any():
            return self._observation
        if (finals := with_finals(self._observation, info, ended)) is not None:
            return finals
        if not self._warned:
            if self._unexplained is None:
                self._unexplained = Later(torch.as_tensor(ended).any())
            if self._unexplained.ready():
                self._warned, self._unexplained = bool(self._unexplained.get()), None
            if self._warned:
                warnings.warn(
                    'A lane ended, but info has no "final_obs" or "final_observation". Its last '
                    "observation stands in, so a time limit bootstraps from the step before.",
                    stacklevel=3,
                )
        return chosen(ended, before, self._observation)

    def close(self, **kwargs: Any) -> None:
        """Closes the environments, and writes the steps still held to the buffer, if any."""
        super().close(**kwargs)
        if self.recorder.buffer is not None:
            self.recorder.flush()


def _kept(extra: Any) -> Any:
    """An extra may be one of the environment's own buffers, which its step overwrites."""
    return extra.clone() if isinstance(extra, Tensor) else copy.copy(extra)
