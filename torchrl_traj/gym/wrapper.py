"""``RecordTrajectories``."""

from __future__ import annotations

import copy
from typing import Any

from gymnasium.spaces import Tuple
from gymnasium.vector import VectorEnv
from torch import Tensor

from torchrl_traj.gym.envs import Transitions
from torchrl_traj.gym.spaces import copied, mapped
from torchrl_traj.recorder import Recorder, check_step, end_episodes, record_all, restart_midway

_RECORDED = {
    "observation",
    "next_observation",
    "action",
    "reward",
    "terminated",
    "truncated",
    "env_ids",
}


class RecordTrajectories(Transitions):
    """Records every transition of a vector environment, with the true final observations.

    All three autoreset modes record the same real transitions; NEXT_STEP's reset-only step is
    masked. A reset in mid-episode ends that trajectory, so its last step bootstraps. The parts of
    a Tuple space are stored under "0", "1", and so on. An environment that gives tensors gets its
    actions as tensors on the same device, and a step does not wait for that device.

    Args:
        env: a Gymnasium vector environment, or that of a simulator which docs/recording.md lists.
        buffer, flush_every: for the :class:`Recorder`, which is ``self.recorder``.
        missing_final: for an environment that resets a lane at a time limit without giving its
            final observation. "raise" refuses it; with "repeat", the step's own observation
            stands in.

    Example:
        >>> import gymnasium
        >>> envs = RecordTrajectories(gymnasium.make_vec("CartPole-v1", num_envs=2))
        >>> _ = envs.reset(seed=0)
        >>> _ = envs.step(torch.tensor([0, 1]), action_log_prob=torch.zeros(2))
        >>> envs.recorder.to_tensordict()["observation"].shape
        torch.Size([2, 1, 4])
    """

    def __init__(
        self,
        env: VectorEnv,
        buffer: Any = None,
        *,
        flush_every: int = 32,
        missing_final: str = "raise",
    ) -> None:
        super().__init__(env, missing_final)
        self.recorder = Recorder(self.num_envs, buffer, flush_every=flush_every)
        if not self.adapter.starts_episodes:
            restart_midway(self.recorder)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Resets all environments, or those of ``options["reset_mask"]`` or ``["env_idx"]``."""
        result, lanes = self.restart(seed, options)
        end_episodes(self.recorder, lanes)
        return result

    def step(self, actions: Any, **extras: Any) -> Any:
        """Steps the environments, and records ``extras`` as :meth:`Recorder.append` does."""
        if self.present is None:
            raise RuntimeError("Call reset before step: the first observation is not known yet.")
        if isinstance(actions, tuple) and not isinstance(self.single_action_space, Tuple):
            actions = list(actions)
        for name in _RECORDED & extras.keys():
            raise ValueError(
                f"The extra {name!r} clashes with what the wrapper records. Rename it."
            )
        before = self.present
        values = {"observation": before, "next_observation": before, "action": copied(actions)}
        values |= {name: mapped(_kept, extra) for name, extra in extras.items()}
        # Refused before the environments move, so that no transition is lost.
        check_step(self.recorder, values)

        step = self.advance(actions)
        _, reward, terminated, truncated, _ = step.result
        values["next_observation"] = step.next_observation
        record_all(self.recorder, values, reward, terminated, truncated, step.real)
        return step.result

    def close(self, **kwargs: Any) -> None:
        """Closes the environments, and writes the steps still held to the buffer, if any."""
        super().close(**kwargs)
        if self.recorder.buffer is not None:
            self.recorder.flush()


def _kept(extra: Any) -> Any:
    """An extra may be one of the environment's own buffers, which its step overwrites."""
    return extra.clone() if isinstance(extra, Tensor) else copy.copy(extra)
