"""Two faults of Gymnasium 1.4's vector environments, each of which would spoil what is recorded."""

from __future__ import annotations

import copy
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode


class LastingOptions(dict):
    """The options of a reset, in which a name can still be looked up after it was popped.

    ``SyncVectorEnv.reset`` pops "reset_mask" before the vector ``RecordEpisodeStatistics`` reads
    it. That wrapper would then restart the counts of every lane at a partial reset.
    """

    def __init__(self, options: dict[str, Any]) -> None:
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


# For each environment that ``keeps_due_resets``, the lanes whose last step ended an episode.
_due: WeakKeyDictionary[AsyncVectorEnv, np.ndarray] = WeakKeyDictionary()


def keeps_due_resets(base: object) -> bool:
    """Whether a lane that has just ended resets at its next step, even if it is reset before."""
    return (
        isinstance(base, AsyncVectorEnv)
        and not base.shared_memory
        and AutoresetMode(base.autoreset_mode) == AutoresetMode.NEXT_STEP
    )


def note_due_resets(base: Any, ended: np.ndarray) -> None:
    _due[base] = ended.copy()


def make_due_resets(base: Any, lanes: np.ndarray) -> None:
    """Steps the workers of those ``lanes`` that have just ended, so that they reset themselves."""
    due = _due.get(base, np.zeros_like(lanes))
    for lane in np.flatnonzero(due & lanes):
        unused_action = copy.deepcopy(base.single_action_space).sample()
        base.parent_pipes[lane].send(("step", unused_action))
        _, succeeded = base.parent_pipes[lane].recv()
        if not succeeded:
            raise RuntimeError(f"The environment of lane {lane} failed as it was reset.")
    _due[base] = due & ~lanes
