"""``Adapter``, the interface through which this package uses any vector environment.

A *lane* is one environment of the vector environment. A *partial reset* resets only some lanes.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from torchrl_traj.gym.spaces import Batch, changed, copied

Options = dict[str, Any]
# The options of ``reset`` that ask for a partial reset, with a mask or with lane indices.
LANE_OPTIONS = ("reset_mask", "env_idx")


class PartialReset(NamedTuple):
    """The result of ``Adapter.reset_lanes``."""

    result: tuple[Batch, Any]  # The observation and the info to return to the caller of ``reset``.
    present: Batch  # A copy of every lane's observation after the reset.
    lanes: np.ndarray  # A mask of the lanes that were reset, which may be more than were asked for.


class Adapter(VectorEnv):
    """Adapts an ordinary Gymnasium ``VectorEnv``, and is the base class of the other adapters.

    A subclass overrides the attributes and methods in which its simulator differs.
    """

    # False if ``reset`` only returns the observations of episodes that are already under way.
    starts_episodes = True
    seeds_by_lane = False  # Whether ``reset`` accepts a list with one seed for each lane.
    seeds_pytorch = False  # Whether a seeded reset also seeds PyTorch's global generator.
    # Whether a partial reset adds entries to the ``info`` of the step before it.
    completes_info_at_reset = False
    # The caller sets this before a step if it will call ``comes_of_reset`` afterwards.
    reads_info = False
    # If the simulator is known to give no final observations, this is the start of an error message
    # that says why and how to get them. It has no closing full stop.
    lacks_final_observations: str | None = None
    _names_of_reset: Collection[str] = ()

    @staticmethod
    def serves(env: Any) -> bool:
        """Returns whether this adapter class handles ``env``."""
        return isinstance(env, VectorEnv)

    def __init__(self, env: Any) -> None:
        self.env = env
        self._take_spaces()
        self.autoreset_mode = self._find_mode()
        self.metadata = {**getattr(env, "metadata", {}), "autoreset_mode": self.autoreset_mode}

    def _take_spaces(self) -> None:
        """Sets ``num_envs``, and the single and batched observation and action spaces."""
        env = self.env
        self.num_envs = env.num_envs
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def _find_mode(self) -> AutoresetMode:
        """Returns the environment's autoreset mode."""
        own = getattr(self.unwrapped, "autoreset_mode", None)
        # Environments of one class may share their metadata, so the attribute takes precedence.
        mode = own or self.env.metadata.get("autoreset_mode")
        if mode is None:
            raise ValueError(
                "The environment does not declare its autoreset mode, which is needed to find its "
                'final observations. Set its metadata["autoreset_mode"] to a '
                "gymnasium.vector.AutoresetMode."
            )
        return AutoresetMode(mode)

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, *, seed: Any = None, options: Options | None = None) -> Any:
        return self.env.reset(seed=seed, options=options and dict(options))

    def reset_lanes(
        self, lanes: np.ndarray, before: Batch, seed: Any, options: Options
    ) -> PartialReset:
        """Resets only some lanes.

        Args:
            lanes: a mask of the lanes to reset.
            before: every lane's observation before the reset.
            seed: passed on to the environment's ``reset``.
            options: the caller's options for ``reset``, which name the same lanes.
        """
        observation, _ = result = self.reset(seed=seed, options=options)
        if (changed(before, observation) & ~lanes).any():
            raise RuntimeError(
                "A reset of some lanes (sub-environments) changed the observations of the others. "
                "If the environment ignores the mask and resets every lane, use SAME_STEP or "
                "NEXT_STEP autoreset mode, in which it resets them itself. If it draws new noise "
                "for every lane, wrap it so that the lanes which were not reset keep their "
                "previous observation."
            )
        return PartialReset(result, copied(observation), lanes)

    def step(self, actions: Batch) -> Any:
        """Steps the environment. With ``reads_info``, it notes which info keys a reset wrote."""
        if not self.reads_info or self.autoreset_mode != AutoresetMode.SAME_STEP:
            return self.env.step(actions)
        # For a lane that is reset in this step, the innermost environment returns the reset's info.
        # Wrappers then add entries beside it that describe the episode that ended. The only way to
        # tell them apart is to intercept the innermost ``step`` and note its keys.
        base = innermost(self.env)
        own_step, step = vars(base).get("step"), base.step

        def noting_names(actions: Batch) -> Any:
            *_, info = result = step(actions)
            self._names_of_reset = set(info) if "final_info" in info else ()
            return result

        if base is self.env:
            return noting_names(actions)
        base.step = noting_names
        try:
            return self.env.step(actions)
        finally:
            del base.step
            if own_step is not None:
                base.step = own_step

    def comes_of_reset(self, name: str) -> bool:
        """Returns whether, in lanes that ended, the last ``info[name]`` came from the reset."""
        return name in self._names_of_reset

    def restarted_lanes(self) -> np.ndarray | None:
        """Returns a mask of the lanes that the last step reset, or None if the end flags tell."""
        return None

    def entries_of(self, info: Any) -> Any:
        """Returns a step's ``info`` in Gymnasium's form, where "_x" marks the lanes with "x"."""
        return info

    def end_stuck_workers(self, is_waiting: bool) -> None:
        """Ends worker processes that would make ``close`` hang. By default there are none.

        ``is_waiting`` is True if a call to ``step`` or ``reset`` was interrupted or raised.
        """

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **options: Any) -> None:
        self.env.close(**options)


def innermost(env: Any) -> Any:
    """Returns the environment inside any vector wrappers."""
    return innermost(env.env) if isinstance(env, VectorWrapper) else env


def derives_from(env: object, class_name: str) -> bool:
    """Works like ``isinstance``, but by name, since the class may not be importable."""
    return any(kind.__name__ == class_name for kind in type(env).__mro__)


def with_lane_option(name: str, lanes: object, options: Options) -> Options:
    """Returns ``options`` with the lanes to reset under the simulator's own key, ``name``."""
    return {key: x for key, x in options.items() if key not in LANE_OPTIONS} | {name: lanes}


def refuse_partial_steps(batch_size: int, num_envs: int) -> None:
    """Raises if the environment is asynchronous, and returns only some lanes at each step."""
    if 0 < batch_size < num_envs:
        raise ValueError(
            f"This environment has batch_size={batch_size} and num_envs={num_envs}, so it steps "
            "only some of its environments at a time, but all must step together. Set its "
            "batch_size to num_envs, or record the steps yourself with Recorder.append(..., "
            "env_ids=...)."
        )
