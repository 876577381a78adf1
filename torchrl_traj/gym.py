"""Recording from Gymnasium vector environments. Needs the ``gym`` extra."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchrl_traj._checks import missing_extra
from torchrl_traj.recording import Recorder, check_step, end_episodes, record_all

try:
    from gymnasium.spaces import Tuple
    from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
except ImportError as error:
    raise missing_extra("torchrl_traj.gym", "gymnasium", "gym") from error

__all__ = ["RecordTrajectories"]


class RecordTrajectories(VectorWrapper):
    """Records every transition of a vector environment, with the true final observations.

    All three autoreset modes record the same real transitions; NEXT_STEP's reset-only step is
    masked. A reset in mid-episode ends that trajectory, so its last step bootstraps. The parts of
    a Tuple space are stored under "0", "1", and so on.

    Args:
        env: a Gymnasium vector environment.
        buffer, flush_every: for the :class:`Recorder`, which is ``self.recorder``.

    Example:
        >>> import gymnasium
        >>> envs = RecordTrajectories(gymnasium.make_vec("CartPole-v1", num_envs=2))
        >>> _ = envs.reset(seed=0)
        >>> _ = envs.step(torch.tensor([0, 1]), action_log_prob=torch.zeros(2))
        >>> envs.recorder.to_tensordict()["observation"].shape
        torch.Size([2, 1, 4])
    """

    def __init__(self, env: VectorEnv, buffer: Any = None, *, flush_every: int = 32) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(
                f"Expected a vector environment, got {type(env).__name__}: use make_vec."
            )
        super().__init__(env)
        self.recorder = Recorder(env.num_envs, buffer, flush_every=flush_every)
        # Sync and async environments of one kind share their metadata, so their own word counts.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if mode is None:
            raise ValueError(
                'The environment does not say how it resets: set its metadata["autoreset_mode"].'
            )
        self._mode = AutoresetMode(mode)
        self._observation: Any = None
        self._ended = np.zeros(env.num_envs, bool)  # and not yet reset

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Resets all environments, or those of ``options["reset_mask"]``."""
        mask = (options or {}).get("reset_mask")
        observation, info = self.env.reset(seed=seed, options=options and dict(options))
        lanes, fresh = np.ones(self.num_envs, bool), _copied(observation)
        if mask is not None and self._observation is not None:
            # A natively vectorized environment may ignore the mask, and reset every lane.
            lanes = np.asarray(mask, bool) | _changed(self._observation, fresh)
        self._observation = fresh
        self._ended &= ~lanes
        end_episodes(self.recorder, lanes)
        return observation, info

    def step(self, actions: Any, **extras: Any) -> Any:
        """Steps the environments, and records ``extras`` as :meth:`Recorder.append` does."""
        if self._observation is None:
            raise RuntimeError("Call reset before step: the first observation is not known yet.")
        if isinstance(actions, tuple) and not isinstance(self.single_action_space, Tuple):
            actions = list(actions)
        recorder, before = self.recorder, self._observation
        values = {"observation": before, "next_observation": before, "action": _copied(actions)}
        for name in (
            values.keys() | {"reward", "terminated", "truncated", "env_ids"}
        ) & extras.keys():
            raise ValueError(
                f"The extra {name!r} clashes with what the wrapper records. Rename it."
            )
        values |= extras
        # Refused before the environments move, so that no transition is lost.
        check_step(recorder, values)

        result = self.env.step(_for_env(actions))
        observation, reward, terminated, truncated, info = result
        done = _on_host(terminated).astype(bool) | _on_host(truncated).astype(bool)
        self._observation = values["next_observation"] = _copied(observation)
        if self._mode == AutoresetMode.SAME_STEP and done.any():
            values["next_observation"] = _copied(observation)
            for lane in np.flatnonzero(done).tolist():
                _put(values["next_observation"], lane, info["final_obs"], lane)
        real = ~self._ended if self._mode == AutoresetMode.NEXT_STEP else True
        self._ended = done
        record_all(recorder, values, reward, terminated, truncated, real)
        return result

    def close(self, **kwargs: Any) -> None:
        """Closes the environments, and writes the steps still held to the buffer, if any."""
        super().close(**kwargs)
        if self.recorder.buffer is not None:
            self.recorder.flush()


def _parts(value: Any) -> dict[str, Any] | None:
    if isinstance(value, tuple):
        return {str(position): part for position, part in enumerate(value)}
    return {str(key): part for key, part in value.items()} if isinstance(value, Mapping) else None


def _copied(value: Any) -> Any:
    """A batch as nested dicts of arrays that the environment cannot overwrite."""
    parts = _parts(value)
    if parts is not None:
        return {name: _copied(part) for name, part in parts.items()}
    return value.detach().clone() if isinstance(value, Tensor) else np.array(value)


def _on_host(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)


def _for_env(actions: Any) -> Any:
    if isinstance(actions, tuple):
        return tuple(map(_for_env, actions))
    if isinstance(actions, Mapping):
        return {key: _for_env(part) for key, part in actions.items()}
    return _on_host(actions)


def _changed(old: Any, new: Any) -> np.ndarray:
    if isinstance(old, dict):
        return np.any([_changed(part, new[name]) for name, part in old.items()], 0)
    old, new = _on_host(old), _on_host(new)
    return ((old != new) & (old == old)).reshape(len(old), -1).any(1)


def _put(batch: Any, lane: int, finals: Any, position: int | None) -> None:
    """Writes a final observation, ``finals[position]`` or ``finals`` itself, into one lane."""
    parts = _parts(finals)
    if parts is not None:
        for name, part in batch.items():
            _put(part, lane, parts[name], position)
    elif position is not None:
        _put(batch, lane, finals[position], None)
    else:
        batch[lane] = batch.new_tensor(finals) if isinstance(batch, Tensor) else finals
