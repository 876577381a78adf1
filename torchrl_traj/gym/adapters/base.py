"""``Adapter``: what the package asks of a vector environment, and how any ``VectorEnv`` answers."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from torchrl_traj.gym.spaces import Batch, changed, copied

Options = dict[str, Any]
LANE_OPTIONS = ("reset_mask", "env_idx")  # Each asks for a reset of some lanes: a mask, or numbers.


class PartialReset(NamedTuple):
    result: tuple[Batch, Any]  # the observation and the info, for whoever asked for the reset
    present: Batch  # a copy of every lane's observation
    lanes: np.ndarray  # a mask of those that were reset


class Adapter(VectorEnv):
    """Serves a ``VectorEnv`` of a class that has no adapter of its own. The others subclass it."""

    starts_episodes = True  # False if ``reset`` only looks at the episodes that are under way
    seeds_by_lane = False  # ``reset`` takes a list with a seed for each lane.
    seeds_pytorch = False  # A reset with a seed also seeds PyTorch's own generator.
    completes_info_at_reset = False  # A partial reset adds to the ``info`` of the step before it.
    reads_info = False  # The caller sets this if it will ask ``comes_of_reset``.
    # If the simulator is known to give no final observations: why, and how it could.
    lacks_final_observations: str | None = None
    _names_of_reset: Collection[str] = ()

    @staticmethod
    def serves(env: Any) -> bool:
        return isinstance(env, VectorEnv)

    def __init__(self, env: Any) -> None:
        self.env = env
        self._take_spaces()
        self.autoreset_mode = self._find_mode()
        self.metadata = {**getattr(env, "metadata", {}), "autoreset_mode": self.autoreset_mode}

    def _take_spaces(self) -> None:
        env = self.env
        self.num_envs = env.num_envs
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def _find_mode(self) -> AutoresetMode:
        own = getattr(self.unwrapped, "autoreset_mode", None)
        # Environments of one kind may share their metadata, so an environment's own word counts.
        mode = own or self.env.metadata.get("autoreset_mode")
        if mode is None:
            raise ValueError(
                'The environment does not say how it resets: set its metadata["autoreset_mode"].'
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
        """Resets the ``lanes`` of a mask, which the ``options`` name too.

        Args:
            before: every lane's observation so far.
        """
        observation, _ = result = self.reset(seed=seed, options=options)
        if (changed(before, observation) & ~lanes).any():
            raise RuntimeError(
                "A reset of some lanes has changed the observations of others. Either the "
                "environment ignores the mask and resets every lane: then let it reset them "
                "itself, in SAME_STEP or NEXT_STEP mode. Or it draws new noise for every lane: "
                "then wrap it, so that the lanes which go on keep the observation that they had."
            )
        return PartialReset(result, copied(observation), lanes)

    def step(self, actions: Batch) -> Any:
        if not self.reads_info or self.autoreset_mode != AutoresetMode.SAME_STEP:
            return self.env.step(actions)
        # A lane that is reset in this step has its reset's info. Wrappers add entries beside those,
        # which are of the episode that ended. Only the innermost step shows which are which.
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
        """Whether the last step's entry ``name``, for a lane that ended, is that of its reset."""
        return name in self._names_of_reset

    def restarted_lanes(self) -> np.ndarray | None:
        """Which lanes the last step has reset; None if the end flags tell that."""
        return None

    def entries_of(self, info: Any) -> Any:
        """A step's ``info`` in Gymnasium's form, in which "_x" marks the lanes that have "x"."""
        return info

    def end_stuck_workers(self, is_waiting: bool) -> None:
        """Makes ``close`` safe after a call that may still be waiting for the environment."""

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **options: Any) -> None:
        self.env.close(**options)


def innermost(env: Any) -> Any:
    """The environment inside any vector wrappers."""
    return innermost(env.env) if isinstance(env, VectorWrapper) else env


def derives_from(env: object, class_name: str) -> bool:
    """``isinstance``, for a class of a package that may not be installed."""
    return any(kind.__name__ == class_name for kind in type(env).__mro__)


def asking_by(name: str, lanes: object, options: Options) -> Options:
    """The same ``options``, with the lanes to reset under the one name that a simulator knows."""
    return {key: x for key, x in options.items() if key not in LANE_OPTIONS} | {name: lanes}


def refuse_partial_steps(batch_size: int, num_envs: int) -> None:
    if 0 < batch_size < num_envs:
        raise ValueError(
            "This environment steps only some of its lanes at a time. Set its batch_size to "
            "num_envs, or call Recorder.append with env_ids=."
        )
