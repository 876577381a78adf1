"""The adapters for Gymnasium's own vector environments.

They work around two faults of Gymnasium 1.4: a worker may reset twice (see ``SyncOrAsync``), and a
wrapper may miss the mask of a partial reset (see ``_LastingOptions``). A *lane* is one environment
of the vector environment.
"""

from __future__ import annotations

import copy
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from torchrl_traj.gym.adapters.base import (
    Adapter,
    Options,
    PartialReset,
    innermost,
    with_lane_option,
)
from torchrl_traj.gym.spaces import Batch, copied, on_host

# For each environment with the fault that ``SyncOrAsync`` describes, a mask of the lanes whose last
# step ended an episode, and whose automatic reset is therefore due.
_due_resets: WeakKeyDictionary[AsyncVectorEnv, np.ndarray] = WeakKeyDictionary()


class SyncOrAsync(Adapter):
    """Adapts ``SyncVectorEnv`` and ``AsyncVectorEnv``.

    In NEXT_STEP mode without shared memory, a worker of an ``AsyncVectorEnv`` resets at the step
    after an episode's end, even if it was reset explicitly in between. This adapter therefore
    triggers such a due reset before it makes an explicit one.
    """

    seeds_by_lane = True

    @staticmethod
    def serves(env: Any) -> bool:
        return isinstance(innermost(env), (SyncVectorEnv, AsyncVectorEnv))

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._base = base = innermost(env)
        # Whether the workers still make a due reset after an explicit one.
        self._keeps_due_resets = (
            isinstance(base, AsyncVectorEnv)
            and not base.shared_memory
            and self.autoreset_mode == AutoresetMode.NEXT_STEP
        )

    def reset(self, *, seed: Any = None, options: Options | None = None) -> Any:
        self._make_due_resets(np.ones(self.num_envs, bool))
        return super().reset(seed=seed, options=options)

    def reset_lanes(
        self, lanes: np.ndarray, before: Batch, seed: Any, options: Options
    ) -> PartialReset:
        self._make_due_resets(lanes)
        options = _LastingOptions(with_lane_option("reset_mask", lanes.copy(), options))
        observation, _ = result = self.env.reset(seed=seed, options=options)
        return PartialReset(result, copied(observation), lanes)

    def step(self, actions: Batch) -> Any:
        _, _, terminated, truncated, _ = result = super().step(actions)
        if self._keeps_due_resets:
            _due_resets[self._base] = np.logical_or(on_host(terminated), on_host(truncated))
        return result

    def _make_due_resets(self, lanes: np.ndarray) -> None:
        """Steps the workers among ``lanes`` that have just ended, so that they reset at once."""
        if not self._keeps_due_resets or (due := _due_resets.get(self._base)) is None:
            return
        for lane in np.flatnonzero(due & lanes):
            unused_action = copy.deepcopy(self._base.single_action_space).sample()
            self._base.parent_pipes[lane].send(("step", unused_action))
            _, succeeded = self._base.parent_pipes[lane].recv()
            if not succeeded:
                raise RuntimeError(
                    f"Environment {lane} of the AsyncVectorEnv raised an error while it was being "
                    "reset. Run it in a SyncVectorEnv to see the traceback."
                )
        _due_resets[self._base] = due & ~lanes

    def end_stuck_workers(self, is_waiting: bool) -> None:
        """Kills all workers if one has died or has not answered.

        Gymnasium's ``close`` would wait forever for such a worker.
        """
        base = self._base
        if not isinstance(base, AsyncVectorEnv) or base.closed:
            return
        if is_waiting or not all(worker.is_alive() for worker in base.processes):
            for worker in base.processes:
                worker.kill()
                worker.join()
            for pipe in filter(None, base.parent_pipes):
                pipe.close()
            base.closed = True


class _LastingOptions(dict):
    """The options of a reset, in which a key can still be looked up after it was popped.

    ``SyncVectorEnv.reset`` pops "reset_mask" before the vector wrapper ``RecordEpisodeStatistics``
    reads it. With a plain dict, that wrapper would restart the counts of every lane at a partial
    reset.
    """

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._given = options

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._given

    def __missing__(self, name: str) -> Any:
        return self._given[name]

    def pop(self, name: str, *default: Any) -> Any:  # type: ignore[override]
        return super().pop(name, *([self._given[name]] if name in self._given else default))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class NativelyVectorized(Adapter):
    """Adapts the environments that Gymnasium steps as one array, such as its vector CartPole.

    They ignore a reset's mask, and always reset every lane.
    """

    @staticmethod
    def serves(env: Any) -> bool:
        is_gymnasiums = type(innermost(env)).__module__.startswith("gymnasium.envs")
        return is_gymnasiums and Adapter.serves(env)

    def reset_lanes(
        self, lanes: np.ndarray, before: Batch, seed: Any, options: Options
    ) -> PartialReset:
        observation, _ = result = self.reset(seed=seed, options=options)
        return PartialReset(result, copied(observation), np.ones_like(lanes))
