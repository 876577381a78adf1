"""``VectorCollector``: stepping a vector environment with a policy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from torch import Tensor, nn

from torchrl_traj import compat
from torchrl_traj.checkpoint.state import State
from torchrl_traj.checks import whole
from torchrl_traj.gym.envs import Transition, Transitions, info_of_step
from torchrl_traj.gym.policy import Policy
from torchrl_traj.gym.spaces import Actions, copied, observation_entries
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import DEFAULT_KEYS, END_FLAGS, Key, Path, as_path, path_of, show
from torchrl_traj.ring.windows import Stream
from torchrl_traj.tensors import Leaves, assemble, moved, tensors_of, under
from torchrl_traj.windows.acting import StepWindows
from torchrl_traj.windows.history import HistoryWindows, streams_of

# Stepping an environment with a policy, and laying the steps out as Collector does.

_REWARD, _DONE, _TERMINATED, _TRUNCATED, _MASK, _IS_INIT, _IDS = [
    path_of(DEFAULT_KEYS, field)
    for field in ("reward", "done", "terminated", "truncated", "mask", "is_init", "traj_ids")
]
_RETURN, _COUNT = ("episode_reward",), ("step_count",)


class Rollouts:
    """All that lasts from one step to the next, since a reset of every lane."""

    def __init__(
        self,
        envs: Transitions,
        actions: Actions,
        policy: Policy | None,
        streams: Sequence[Stream],
        track_episodes: bool,
        info_keys: Sequence[Path],
    ) -> None:
        self._envs, self._actions, self._policy, self._info_keys = envs, actions, policy, info_keys
        lanes = self._lanes = envs.num_envs
        self._pads = envs.reset_mode == AutoresetMode.NEXT_STEP
        self._device = envs.tensor_device() or torch.device("cpu")
        self._policy_device = policy and policy.device() or self._device
        self._ids = torch.arange(lanes, device=self._device)  # of the episodes under way

        # What an episode starts with, beside its observation. Each step hands these on.
        self._initial = policy.initial_states() if policy else {}
        self._initial = {p: moved(x, self._policy_device) for p, x in self._initial.items()}
        column = torch.zeros(lanes, 1, device=self._device)
        if track_episodes:
            self._initial |= {_RETURN: column, _COUNT: column.long()}
        if streams or (policy and policy.needs_is_init()):
            self._initial[_IS_INIT] = column == 0
        self._present = self._observed(envs.present) | self._initial

        example = self._present | {("next", *path): x for path, x in self._present.items()}
        example |= {path: moved(x, self._device) for path, x in actions.zeros.items()}
        example |= {_REWARD: column} | dict.fromkeys((_DONE, _TERMINATED, _TRUNCATED), column != 0)
        self._windows = StepWindows(streams, example) if streams else None
        if self._windows is not None:
            self._present |= self._windows.restart(column[:, 0] == 0, self._present)
        self._idle: Leaves = {}  # zeros for what the policy writes, at steps that it does not take
        self._kept: Leaves = {}  # the same, for what it may read again a step later
        if policy is not None:
            self._idle = {p: torch.zeros_like(x) for p, x in self._tried(policy).items()}
            states = {p[1:]: x for p, x in self._idle.items() if p[0] == "next"}
            self._initial |= {p: x for p, x in states.items() if p not in self._present}
            self._kept = {
                p: self._idle[p]
                for p in policy.may_reread - actions.zeros.keys()
                if p in self._idle and p[0] != "next"
            }
            self._present = self._initial | self._kept | self._present

    def _observed(self, observation: Any) -> Leaves:
        return observation_entries(observation, self._envs.single_observation_space)

    def _act(self, policy: Policy) -> Leaves:
        return policy({path: moved(x, self._policy_device) for path, x in self._present.items()})

    def _tried(self, policy: Policy) -> Leaves:
        """What the policy writes. This draws nothing from the generators that later steps use."""
        on_gpu = [self._policy_device] if self._policy_device.type == "cuda" else []
        try:
            with torch.random.fork_rng(on_gpu):
                step = self._act(policy)
        except Exception as error:
            lacking = [path for path in policy.reads if not under(self._present, [path])]
            if not lacking:
                raise
            raise KeyError(
                f"The policy reads {', '.join(map(show, lacking))}, but the environment gives "
                f"{', '.join(map(show, self._present))}. Change the policy's in_keys or, for a "
                "recurrent state, give its module a make_tensordict_primer()."
            ) from error
        self._actions.for_env(step)
        written = [path for path in step if path not in self._present]
        return {p: step[p] for p in written if p[0] != "next" or p[1:] not in self._initial}

    def take(self, length: int, random: bool) -> TensorDictBase:
        """The next ``[lanes, length]`` steps."""
        steps, outcomes = zip(*[self._step(random) for _ in range(length)])
        # As in TorchRL, a key that begins with an underscore is a module's own.
        paths = [path for path in steps[0] if not any(name.startswith("_") for name in path)]
        leaves = {path: _stacked([step[path] for step in steps], self._device) for path in paths}
        reward, terminated, truncated, real = [_stacked(x, self._device) for x in zip(*outcomes)]
        leaves |= _outcome_entries(reward, terminated, truncated, 2)
        leaves |= {(field,): torch.zeros_like(leaves[_DONE]) for field in END_FLAGS}
        leaves[_IDS] = self._numbered(leaves[_DONE].squeeze(2))
        if self._pads:
            leaves |= {_MASK: real, _IDS: leaves[_IDS].where(real, -1)}
            if _IS_INIT in leaves:
                leaves[_IS_INIT] &= real.unsqueeze(2)
        groups = self._policy.groups if self._policy else {}
        return assemble(
            leaves, groups, (self._lanes, length), self._envs.tensor_device(), timed=True
        )

    def _step(self, random: bool) -> tuple[Leaves, tuple[Any, ...]]:
        """A step's entries; and its reward, end flags and mask, in the environment's own form."""
        if random or self._policy is None:
            drawn = self._actions.random()
            step = self._present | self._idle | drawn | self._actions.log_probs(drawn, self._idle)
            step |= {p: x.to(self._idle[p].dtype) for p, x in step.items() if p in self._idle}
        else:
            step = self._act(self._policy)
        transition = self._envs.advance(self._actions.for_env(step))
        _, reward, terminated, truncated, info = transition.result
        outcome = copied(reward), copied(terminated), copied(truncated)
        # A copy, since the policy may change the next step's observation in place.
        for path, x in self._observed(copied(transition.next_observation)).items():
            step[("next", *path)] = x
        for path in self._info_keys:
            step |= tensors_of({("next", *path): info_of_step(info, path, transition.done)}, {})
        fresh = self._reset_if_need_be(transition)
        self._present = self._observed(self._envs.present)
        if self._initial or self._kept:
            self._hand_on(step, outcome, fresh)
        return step, (*outcome, transition.real if self._pads else transition.done)

    def _reset_if_need_be(self, transition: Transition) -> Any:
        """The lanes whose next step may begin an episode."""
        if self._pads:
            return transition.done | ~transition.real
        if self._envs.reset_mode == AutoresetMode.DISABLED:
            self._envs.restart_ended()
        return transition.done

    def _hand_on(self, step: Leaves, outcome: tuple[Any, ...], fresh: Any) -> None:
        """Completes the step's "next" entries, and starts the next step from them."""
        fresh = moved(torch.as_tensor(fresh), self._device)
        reward, terminated, truncated = [moved(torch.as_tensor(x), self._device) for x in outcome]
        results = _outcome_entries(reward, terminated, truncated, 1)
        if _RETURN in self._initial:
            step[("next", *_RETURN)] = moved(step[_RETURN], self._device) + results[_REWARD]
            step[("next", *_COUNT)] = step[_COUNT] + 1
        if _IS_INIT in self._initial:
            step[("next", *_IS_INIT)] = ~self._initial[_IS_INIT]
        handed_on = {path: step.setdefault(("next", *path), step[path]) for path in self._initial}
        for path, first in (self._kept | self._initial).items():
            later = moved(handed_on.get(path, step[path]), first.device)
            restarts = with_rank(moved(fresh, first.device), first.ndim)
            self._present[path] = first.where(restarts, later)
        if self._windows is not None:
            step |= self._windows.push(step | results)
            self._present |= self._windows.restart(fresh, self._present)

    def _numbered(self, done: Tensor) -> Tensor:
        """The trajectory ids of ``[lanes, T]`` steps."""
        if self._pads:  # The id then tells the lane, even after a Trainer has dropped the padding.
            ended = done.cumsum(1) * self._lanes + self._ids.unsqueeze(1)
            self._ids = ended[:, -1]
            return ended - done * self._lanes
        # As in TorchRL, each new episode takes the next free number.
        numbers = done.T.reshape(-1).cumsum(0).view(-1, self._lanes).T + self._ids.max()
        ids = torch.cat([self._ids.unsqueeze(1), numbers * done], 1).cummax(1).values
        self._ids = ids[:, -1]
        return ids[:, :-1].contiguous()

    def number_after(self, episodes: int) -> None:
        """Makes all ids at least ``episodes``, which is a multiple of the lanes."""
        self._ids = self._ids + episodes

    def ids_used(self) -> int:
        """A multiple of the lanes that is above every id so far."""
        return (int(self._ids.max()) // self._lanes + 1) * self._lanes


def _outcome_entries(reward: Tensor, terminated: Tensor, truncated: Tensor, rank: int) -> Leaves:
    """A float32 reward and bool flags, each with an axis after the ``rank`` of the batch."""
    terminated, truncated = [with_rank(x.bool(), rank + 1) for x in (terminated, truncated)]
    return {
        _REWARD: with_rank(reward.float(), rank + 1),
        _DONE: terminated | truncated,
        _TERMINATED: terminated,
        _TRUNCATED: truncated,
    }


def _stacked(values: Sequence[Any], device: torch.device) -> Tensor:
    if isinstance(values[0], Tensor):
        return moved(torch.stack(list(values), 1), device)
    return moved(torch.from_numpy(np.stack(values, 1)), device)


class VectorCollector:
    """Steps a Gymnasium vector environment with a policy, and yields ``[num_envs, T]`` rollouts.

    They have the keys, dtypes and shapes of TorchRL's ``Collector`` over
    ``GymWrapper(categorical_action_encoding=True)``, and lie where the environment's observations
    do. In NEXT_STEP mode, the steps that only reset a lane are masked. An exception closes the
    environments, as ``shutdown`` does.

    Args:
        envs: any environment that :class:`RecordTrajectories` takes.
        policy: a TensorDict module, which explores and acts where its parameters are. It is not
            copied, so it is always up to date. Without one, actions are random.
        frames_per_batch: steps in a rollout, masked ones included; a multiple of ``num_envs``.
        total_frames: stop after the rollout that reaches so many; -1 never stops.
        init_random_frames: rollouts that begin before so many steps have random actions, with
            their own log-probability, and zeros for the policy's other outputs.
        seed: for the first reset, and for random actions.
        history: windows to give the policy, as ``history.transform()`` would.
        track_episodes: add ``episode_reward`` and ``step_count``, as ``RewardSum`` and
            ``StepCounter`` would.
        info_keys: entries of ``info`` to store under "next".

    Example:
        >>> import gymnasium
        >>> envs = gymnasium.make_vec("CartPole-v1", num_envs=4)
        >>> collector = VectorCollector(envs, frames_per_batch=32, total_frames=64, seed=0)
        >>> [rollout["observation"].shape for rollout in collector]
        [torch.Size([4, 8, 4]), torch.Size([4, 8, 4])]
    """

    def __init__(
        self,
        envs: VectorEnv,
        policy: TensorDictModuleBase | None = None,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        init_random_frames: int = 0,
        seed: int | None = None,
        history: HistoryWindows | None = None,
        track_episodes: bool = False,
        info_keys: Iterable[Key] = (),
    ) -> None:
        self._envs = envs = Transitions(envs)
        lanes = envs.num_envs
        self._frames_per_batch = whole("frames_per_batch", frames_per_batch)
        if frames_per_batch % lanes:
            raise ValueError(
                f"frames_per_batch must be a multiple of num_envs={lanes}, got {frames_per_batch}."
            )
        if history is not None and not isinstance(history, HistoryWindows):
            raise TypeError(f"history must be a HistoryWindows, got {type(history).__name__}.")
        self.total_frames = whole("total_frames", total_frames, minimum=-1)
        self.init_random_frames = whole("init_random_frames", init_random_frames or 0, minimum=0)
        self._seed = None if seed is None else whole("seed", seed, minimum=0)
        self._policy = None if policy is None else Policy(policy, lanes)
        self._actions = Actions(envs.action_space, envs.single_action_space, lanes)
        self._streams, self._track_episodes = streams_of(history, DEFAULT_KEYS), track_episodes
        self._info_keys = list(
            map(as_path, [info_keys] if isinstance(info_keys, str) else info_keys)
        )
        self._rollouts: Rollouts | None = None  # None until the environments are reset
        self._frames = self._first_id = 0
        self._closed = False

    @property
    def frames_per_batch(self) -> int:
        """The steps in a rollout."""
        return self._frames_per_batch

    def __len__(self) -> int:
        if self.total_frames < 0:
            raise TypeError("A collector without total_frames has no length.")
        return -(-self.total_frames // self._frames_per_batch)

    def __iter__(self) -> Iterator[TensorDictBase]:
        while self.total_frames < 0 or self._frames < self.total_frames:
            if self._closed:
                raise RuntimeError("The collector was shut down. Build a new one.")
            try:
                rollout = self._next_rollout()
            except BaseException:
                self.shutdown()
                raise
            yield rollout

    @torch.no_grad()
    @set_interaction_type(InteractionType.RANDOM)
    def _next_rollout(self) -> TensorDictBase:
        if self._rollouts is None:
            if self._seed is not None:
                self._actions.seed(self._seed)
            self._envs.restart(self._seed, None)
            self._rollouts = Rollouts(
                self._envs, self._actions, self._policy,
                self._streams, self._track_episodes, self._info_keys,
            )  # fmt: skip
            self._rollouts.number_after(self._first_id)
            self._seed = None
        random = self._frames < self.init_random_frames
        rollout = self._rollouts.take(self._frames_per_batch // self._envs.num_envs, random)
        self._frames += self._frames_per_batch
        return rollout

    def shutdown(self) -> None:
        """Closes the environments."""
        if not self._closed:
            self._closed = True
            self._envs.close()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """The next rollout begins with a reset under this seed. Returns the last lane's seed."""
        if static_seed:
            raise ValueError("A vector environment gives each lane its own seed. Drop static_seed.")
        self._seed = whole("seed", seed, minimum=0)
        self._first_id, self._rollouts = self.state_dict()["first_id"], None
        return seed + self._envs.num_envs - 1

    def state_dict(self) -> State:
        """The counts of steps and episodes. The environments' own state is not saved."""
        first_id = self._first_id if self._rollouts is None else self._rollouts.ids_used()
        return {"frames": self._frames, "first_id": first_id}

    def load_state_dict(self, state_dict: State) -> None:
        """Goes on counting from a ``state_dict``, in new episodes with new ids."""
        self._frames, self._first_id = int(state_dict["frames"]), int(state_dict["first_id"])
        self._rollouts = None

    def update_policy_weights_(self, weights: TensorDictBase | nn.Module | None = None) -> None:
        """Copies ``weights`` into the policy. One that is trained in place needs no such call."""
        if weights is not None and self._policy is not None:
            self._policy.take_weights(weights)

    def getattr_env(self, name: str) -> Any:
        """For TorchRL's Trainers: ``full_action_spec_unbatched``, or the environment's own."""
        if name == "full_action_spec_unbatched":
            return compat.action_spec_of(self._envs.single_action_space)
        return getattr(self._envs.env, name)
