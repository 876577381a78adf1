"""``RecordTrajectories``, a wrapper that records the steps of a vector environment."""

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

    The same real transitions are recorded in all three of Gymnasium's autoreset modes. In NEXT_STEP
    mode, the step that only resets an environment is recorded too, but masked. A reset in the
    middle of an episode ends that trajectory, so its last step bootstraps.

    The parts of a Tuple space are stored under "0", "1", and so on. An environment that returns
    tensors receives its actions as tensors on the same device, and a step does not wait for that
    device.

    Args:
        env: a Gymnasium vector environment, or the environment of a supported simulator. See the
            manual's page on recording for the list.
        buffer: the replay buffer to which the steps are written. Without one, they stay in
            ``self.recorder``, which is a :class:`~torchrl_traj.Recorder`.
        flush_every: how many steps of each environment to gather for one write to ``buffer``.
        missing_final: what to do if an environment is reset at a time limit without reporting its
            final observation. "raise" raises an error. "repeat" uses the observation from which the
            last step started in place of the final one.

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
        """Resets the environments, and ends the recorded trajectory of each one that was reset.

        Args:
            seed: passed on to the environment's ``reset``.
            options: passed on to the environment's ``reset``. To reset only some environments, give
                a mask as ``options["reset_mask"]`` or their indices as ``options["env_idx"]``.

        Returns:
            The observation and the info that the environment returned.
        """
        result, lanes = self.restart(seed, options)
        end_episodes(self.recorder, lanes)
        return result

    def step(self, actions: Any, **extras: Any) -> Any:
        """Steps the environments, records the transition, and returns the environment's result.

        Args:
            actions: one action for each environment, as arrays or tensors.
            **extras: further values to record with this step, such as ``action_log_prob``. They are
                treated as in :meth:`torchrl_traj.Recorder.append`.
        """
        if self.present is None:
            raise RuntimeError("Call reset before step: the first observation is not known yet.")
        if isinstance(actions, tuple) and not isinstance(self.single_action_space, Tuple):
            actions = list(actions)
        if clashes := _RECORDED & extras.keys():
            raise ValueError(
                f"The extra {min(clashes)!r} clashes with a name that the wrapper uses for its own "
                "records. Pass it to step under another name."
            )
        before = self.present
        values = {"observation": before, "next_observation": before, "action": copied(actions)}
        values |= {name: mapped(_copy_of_extra, extra) for name, extra in extras.items()}
        # Check the values before stepping, so that an error does not lose a transition.
        check_step(self.recorder, values)

        step = self.advance(actions)
        _, reward, terminated, truncated, _ = step.result
        values["next_observation"] = step.next_observation
        record_all(self.recorder, values, reward, terminated, truncated, step.real)
        return step.result

    def close(self, **kwargs: Any) -> None:
        """Closes the environments, and flushes the recorder if it has a buffer.

        Args:
            **kwargs: passed on to the environment's ``close``.
        """
        super().close(**kwargs)
        if self.recorder.buffer is not None:
            self.recorder.flush()


def _copy_of_extra(extra: Any) -> Any:
    """Copies an extra, since it may be an array that the environment's next step overwrites."""
    return extra.clone() if isinstance(extra, Tensor) else copy.copy(extra)
