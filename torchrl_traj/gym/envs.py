"""The true transitions of a vector environment, whichever way it resets.

docs/recording.md lists the simulators, and where each puts its final observations.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gymnasium import Env
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from torch import Tensor

from torchrl_traj.gym.gymnasium_faults import (
    LastingOptions,
    keeps_due_resets,
    make_due_resets,
    note_due_resets,
)
from torchrl_traj.gym.spaces import (
    Batch,
    arrays_in,
    changed,
    check_space,
    chosen,
    copied,
    for_env,
    mapped,
    on_host,
    with_lanes,
)
from torchrl_traj.kernels.backends import check_values
from torchrl_traj.tensors import moved

_FINAL_KEYS = ("final_obs", "final_observation")  # Gymnasium's, and ManiSkill's


class _Reset(NamedTuple):
    by: int  # the ``id`` of a ``Transitions``
    is_seeded: bool  # by that reset, or by an earlier one of the same ``Transitions``


_last_resets: WeakKeyDictionary[object, _Reset] = WeakKeyDictionary()  # by innermost environment


class _Batched(VectorEnv):
    """Isaac Lab's environments step many lanes, but are no ``VectorEnv``."""

    def __init__(self, env: Env) -> None:
        self.env, self.metadata = env, env.metadata
        names = ("num_envs", "single_observation_space", "single_action_space")
        for name in (*names, "observation_space", "action_space"):
            setattr(self, name, env.get_wrapper_attr(name))

    def reset(self, **options: Any) -> Any:  # type: ignore[override]
        return self.env.reset(**options)

    def step(self, actions: Batch) -> Any:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **options: Any) -> None:
        self.env.close()

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped


def as_vector_env(env: Any) -> VectorEnv:
    if isinstance(env, VectorEnv):
        return env
    if isinstance(env, Env) and getattr(env.unwrapped, "is_vector_env", False):
        return _Batched(env)
    raise TypeError(
        f"Expected a vector environment, got {type(env).__name__}: use make_vec, or the "
        "simulator's own vector wrapper."
    )


def _layers(env: Any) -> list[Any]:
    """The environment and those that it wraps, outermost first."""
    inner = vars(env).get("env")
    return [env] if inner is None else [env, *_layers(inner)]


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """Raises if the environment's steps could not be recorded rightly."""
    base = env.unwrapped
    if getattr(base, "is_async", False) or 0 < getattr(base, "batch_size", 0) < env.num_envs:
        raise ValueError(
            "This environment steps only some of its lanes at a time. Set its batch_size to "
            "num_envs, or call Recorder.append with env_ids=."
        )
    config = getattr(base, "cfg", None)
    if getattr(config, "compute_final_obs", True) is False:
        raise ValueError(
            "This environment resets a lane without giving its final observation. Set its "
            "cfg.compute_final_obs = True."
        )
    for layer in _layers(env):
        if isinstance(automatic := vars(layer).get("auto_reset"), bool):  # ManiSkill
            return AutoresetMode.SAME_STEP if automatic else AutoresetMode.DISABLED
    # Sync and async environments of one kind share their metadata, so their own word counts.
    mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None and config is not None and getattr(base, "is_vector_env", False):
        raise ValueError(
            "This version of Isaac Lab gives no final observations: cfg.compute_final_obs came in "
            "June 2026. Upgrade it, and set that to True."
        )
    if mode is None:
        raise ValueError(
            'The environment does not say how it resets: set its metadata["autoreset_mode"].'
        )
    return AutoresetMode(mode)


def lanes_asked(options: Mapping[str, Any] | None, count: int) -> np.ndarray | None:
    """The mask of a partial reset; None for a whole one."""
    for name in ("reset_mask", "env_idx"):  # Gymnasium's, and ManiSkill's
        if (asked := (options or {}).get(name)) is not None:
            lanes, asked = np.zeros(count, bool), on_host(asked)
            lanes[
                asked.astype(bool)
                if name == "reset_mask" or asked.dtype == bool
                else asked.astype(int)
            ] = True
            return lanes
    return None


def partial_reset(env: VectorEnv, lanes: np.ndarray, device: torch.device | None) -> dict[str, Any]:
    """The options that ask for a reset of the lanes of a mask."""
    if any("auto_reset" in vars(layer) for layer in _layers(env)):  # ManiSkill
        return {"env_idx": torch.as_tensor(np.flatnonzero(lanes), device=device)}
    return {"reset_mask": lanes.copy()}


def lanes_reset(env: VectorEnv, asked: np.ndarray, before: Batch, after: Batch) -> np.ndarray:
    """A natively vectorized environment may ignore a partial reset's mask, and reset every lane."""
    *wrappers, base = _layers(env)
    if isinstance(base, (SyncVectorEnv, AsyncVectorEnv)):
        return asked
    if type(base).__module__.startswith("gymnasium.envs"):
        return np.ones_like(asked)
    # Observations tell, unless a wrapper may have made them anew.
    known = all(type(wrapper).__module__.startswith("gymnasium.") for wrapper in wrappers)
    if not known or any(isinstance(wrapper, VectorObservationWrapper) for wrapper in wrappers):
        return asked
    return asked | changed(before, after)


def info_entry(info: Any, *names: str) -> Any:
    """An entry of ``info``, which ``DictInfoToList`` has made a list of one for each lane."""
    for name in names:
        if isinstance(info, Mapping) and info.get(name) is not None:
            return info[name]
        if isinstance(info, (list, tuple)) and any(name in part for part in info):
            return [part.get(name) for part in info]
    return None


def reports_lost_lives(env: VectorEnv) -> bool:
    """Only ale-py's own vector environment may report an end, and then go on without a reset."""
    return any(kind.__name__ == "AtariVectorEnv" for kind in type(env.unwrapped).__mro__)


def episode_origins(info: Any) -> np.ndarray | None:
    """For ale-py, a number by lane that only a reset changes. A lost life may be terminated too."""
    total, own = info_entry(info, "frame_number"), info_entry(info, "episode_frame_number")
    if total is None or own is None or any(x is None for x in (*total, *own)):
        return None
    return np.asarray(total) - np.asarray(own)


def with_finals(observation: Batch, info: Any, ended: Tensor | np.ndarray) -> Batch | None:
    """A copy of ``observation`` with the final ones of the lanes that ended, if given."""
    finals = info_entry(info, *_FINAL_KEYS)
    if finals is None:
        return None
    if not _by_lane(finals):
        if all(len(x) == len(ended) for x in arrays_in(finals)):
            return chosen(ended, finals, observation)
        # They are those of the lanes that ended, alone; or old ones, if none did.
        lanes = np.flatnonzero(on_host(ended))
        return with_lanes(copied(observation), lanes, finals) if len(lanes) else observation
    result = copied(observation)
    for lane in np.flatnonzero(on_host(ended)).tolist():
        own = finals[lane] if not isinstance(finals, Mapping) else mapped(itemgetter(lane), finals)
        with_lanes(result, lane, own)
    return result


def _by_lane(finals: Batch) -> bool:
    """Whether it holds an object for each lane, as Gymnasium's own environments give."""
    arrays = arrays_in(finals)
    return any(
        isinstance(x, list) or (isinstance(x, np.ndarray) and x.dtype == object) for x in arrays
    )


Flags = Any  # one bool for each lane: an array, or a tensor where the environment's are


class Transition(NamedTuple):
    """One step of all lanes."""

    result: tuple[Any, ...]  # as the environment gave it, perhaps in buffers that it reuses
    next_observation: Batch  # a copy; at an episode's end, the final one
    done: Flags
    real: Flags | bool  # False where the step only reset its lane


class Transitions(VectorWrapper):
    """The base of ``RecordTrajectories``, and what ``VectorCollector`` steps."""

    _origins: np.ndarray | None = None  # see ``episode_origins``
    _reports_lost_lives = _keeps_due_resets = False
    _is_seeded = False
    _names_of_reset: Collection[str] = ()
    _is_waiting = False  # for the environment. It stays True if that call raised.

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env := as_vector_env(env))
        self.reset_mode, self._reports_lost_lives = autoreset_mode(env), reports_lost_lives(env)
        check_space(env.single_observation_space, "observation")
        check_space(env.single_action_space, "action")
        self._keeps_due_resets = keeps_due_resets(env.unwrapped)
        self.present: Batch = None  # a copy of the one that the next step starts from
        self._ended: Flags = np.zeros(env.num_envs, bool)  # and not yet reset

    def restart(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, np.ndarray]:
        """The result of the environment's ``reset``, and which lanes it has reset."""
        asked = lanes_asked(options, self.num_envs)
        lanes = np.ones(self.num_envs, bool)
        self._is_seeded |= seed is not None
        _last_resets[self.unwrapped] = _Reset(id(self), self._is_seeded)
        self._is_waiting = True
        if self._keeps_due_resets:
            make_due_resets(self.unwrapped, lanes if asked is None else asked)
        options = options and LastingOptions(options)
        result = observation, info = self.env.reset(seed=seed, options=options)
        self._is_waiting = False
        fresh = copied(observation)
        origins = episode_origins(info) if self._reports_lost_lives else None
        if asked is not None and self.present is not None:
            if len(arrays_in(fresh)[0]) < self.num_envs:  # EnvPool gives the reset lanes alone.
                order = info_entry(info, "env_id")
                order = np.flatnonzero(asked) if order is None else np.asarray(order)
                fresh = with_lanes(copied(self.present), order, fresh)
                lanes, origins = asked, None
            else:
                lanes = lanes_reset(self.env, asked, self.present, fresh)
        self.present, self._origins = fresh, origins
        self._ended = on_host(self._ended) & ~lanes
        if (device := self.tensor_device()) is not None and device.type != "cpu":
            self._ended = moved(torch.from_numpy(self._ended), device)
        return result, lanes

    def was_taken_over(self) -> bool:
        """Whether ``evaluate`` or another collector has reset the environment since we did."""
        last = _last_resets.get(self.unwrapped)
        return last is None or last.by != id(self)

    def was_seeded_by_another(self) -> bool:
        """Whether a reset without a seed would go on from the seed of ``evaluate``, say."""
        last = _last_resets.get(self.unwrapped)
        return last is not None and last.by != id(self) and last.is_seeded

    def comes_of_reset(self, name: str) -> bool:
        """Whether the last step's entry ``name``, for a lane that ended, is that of its reset."""
        return name in self._names_of_reset

    def _step_noting_names(self, actions: Batch) -> Any:
        """Steps, and notes which entries of ``info`` the environment gave, before any wrapper.

        A lane that is reset in the same step has its reset's info there. A wrapper adds entries
        beside those, which are of the episode that ended, and nothing else tells the two apart.
        """
        base = next(layer for layer in _layers(self.env) if not isinstance(layer, VectorWrapper))
        own_step, step = vars(base).get("step"), base.step

        def noting(actions: Batch) -> Any:
            *_, info = result = step(actions)
            self._names_of_reset = set(info) if "final_info" in info else set()
            return result

        base.step = noting
        try:
            return self.env.step(actions)
        finally:
            vars(base).pop("step")
            if own_step is not None:
                base.step = own_step

    def end_stuck_workers(self) -> None:
        """Gymnasium's ``close`` would wait for good for a worker that has died or not answered."""
        base = self.unwrapped
        if not isinstance(base, AsyncVectorEnv) or base.closed:
            return
        if self._is_waiting or not all(worker.is_alive() for worker in base.processes):
            for worker in base.processes:
                worker.kill()
                worker.join()
            for pipe in filter(None, base.parent_pipes):
                pipe.close()
            base.closed = True

    def restart_ended(self) -> Batch | None:
        """Resets the lanes that have ended, if any have, and gives that reset's info."""
        if not (ended := on_host(self._ended)).any():
            return None
        options = partial_reset(self.env, ended, self.tensor_device())
        (_, info), were_reset = self.restart(None, options)
        if (were_reset != ended).any():
            raise RuntimeError(
                "The environment reset every lane, though only some had ended. Let it reset them "
                "itself, in SAME_STEP or NEXT_STEP mode."
            )
        return info

    def tensor_device(self) -> torch.device | None:
        """Where the environment's tensors are, if it gives any."""
        return next((x.device for x in arrays_in(self.present) if isinstance(x, Tensor)), None)

    def advance(self, actions: Batch, reads_info: bool = False) -> Transition:
        before, actions = self.present, for_env(actions, self.tensor_device())
        self._is_waiting = True
        notes_names = reads_info and self.reset_mode == AutoresetMode.SAME_STEP
        result = self._step_noting_names(actions) if notes_names else self.env.step(actions)
        self._is_waiting = False
        observation, _, terminated, truncated, info = result
        self.present = after = copied(observation)
        done, real, were_reset = self._flag(terminated) | self._flag(truncated), True, True
        if self._reports_lost_lives:
            origins, self._origins = self._origins, episode_origins(info)
            were_reset = origins is None or origins != self._origins
        if self.reset_mode == AutoresetMode.SAME_STEP:
            after = self._finals(before, info, done & were_reset, self._flag(terminated))
        elif self.reset_mode == AutoresetMode.NEXT_STEP:
            real = ~(self._ended & were_reset)
        self._ended = done
        if self._keeps_due_resets:
            note_due_resets(self.unwrapped, on_host(done))
        return Transition(result, after, done, real)

    def _flag(self, flag: Any) -> Any:
        """A flag of each lane, where ``_ended`` is."""
        if isinstance(self._ended, Tensor):
            return moved(torch.as_tensor(flag), self._ended.device).bool().reshape(-1)
        return on_host(flag).astype(bool).reshape(-1)

    def _finals(self, before: Batch, info: Any, ended: Any, terminated: Any) -> Batch:
        """The next observations of a step in which the lanes that ``ended`` were reset."""
        if isinstance(ended, np.ndarray) and not ended.any():
            return self.present
        if (finals := with_finals(self.present, info, ended)) is not None:
            return finals
        # Nothing bootstraps from a termination, so there the last observation can stand in.
        check_values(torch.as_tensor(ended > terminated), _refuse_time_limits)
        return chosen(ended, before, self.present)


def _refuse_time_limits(truncated: Tensor) -> None:
    if truncated.numpy().any():
        raise ValueError(
            'A lane was truncated and reset, but info has no "final_obs" or "final_observation" to '
            "bootstrap from. Have the environment give it, or use NEXT_STEP or DISABLED mode."
        )
