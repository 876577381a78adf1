"""``VectorCollector``, which steps a vector environment with a policy and yields rollouts.

A *lane* is one environment of the vector environment.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from torch import nn

from torchrl_traj import compat
from torchrl_traj.checks import integer
from torchrl_traj.gym.envs import Transitions
from torchrl_traj.gym.info import InfoKeys, stand_ins_of
from torchrl_traj.gym.policy import Policy, exploration_of
from torchrl_traj.gym.rollouts import MASK, Rollouts, padded_episodes
from torchrl_traj.gym.spaces import Actions
from torchrl_traj.gym.stepping import COUNT, RETURN, Stepper, reset_all, streams_for
from torchrl_traj.keys import Path, as_path
from torchrl_traj.saving.state import State
from torchrl_traj.windows.history import HistoryWindows

_GROUP = ("group",)


class VectorCollector:
    """Steps a Gymnasium vector environment with a policy, and yields ``[num_envs, T]`` rollouts.

    The rollouts have the same keys, dtypes and shapes as those of TorchRL's ``Collector`` over
    ``GymWrapper(categorical_action_encoding=True)``. They are on the device of the environment's
    observations. In NEXT_STEP autoreset mode, the steps that only reset an environment are masked.
    An exception during collection closes the environments, as ``shutdown`` does.

    The environments are reset when the collector is built, not at the first rollout. So any state
    that you set in them after building it is kept.

    Args:
        envs: any vector environment that :class:`RecordTrajectories` accepts.
        policy: a TensorDict module that writes the action. It runs on the device of its parameters.
            It is not copied, so it always has the latest weights. Its dropout, normalization,
            attention and recurrent layers run in eval mode. Without a policy, actions are random.
        frames_per_batch: the number of steps in a rollout, including masked ones. It must be a
            multiple of ``num_envs``.
        episodes_per_batch: the number of whole episodes in a batch. Give it instead of
            ``frames_per_batch``. It must be a multiple of ``num_envs``. Each row of a batch is then
            one episode, padded to the length of the longest, with the padding masked. All episodes
            of a batch begin under the current policy. Only unmasked steps count as frames.
        group_size: with ``episodes_per_batch``, the number of consecutive rows that are reset with
            the same seed and get the same number in the entry "group". It needs a ``SyncVectorEnv``
            or an ``AsyncVectorEnv``.
        total_frames: iteration stops after the rollout that reaches this many steps. With -1, it
            never stops.
        init_random_frames: rollouts that begin before this many steps have been collected use
            random actions. They hold the log-probability of those random actions, and zeros for the
            policy's other outputs.
        seed: the seed of the first reset and of random actions. The seeds of later resets are
            derived from it.
        history: history windows to compute for the policy, as ``history.transform()`` would.
        track_episodes: whether to add ``episode_reward`` and ``step_count``, as TorchRL's
            ``RewardSum`` and ``StepCounter`` would.
        info_keys: the entries of ``info`` to store under "next". It may also be a mapping from each
            key to a default value (a *stand-in*), which is used where an environment lacks the
            entry, and which sets its dtype and shape. Entries that the policy reads are also stored
            at the root. Random actions respect an ``action_mask`` entry.
        exploration_type: how the policy's distributions and exploration modules choose actions.
        missing_final: what to do if an environment is reset at a time limit without reporting its
            final observation: "raise" or "repeat", as in :class:`RecordTrajectories`.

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
        frames_per_batch: int | None = None,
        episodes_per_batch: int | None = None,
        group_size: int | None = None,
        total_frames: int = -1,
        init_random_frames: int = 0,
        seed: int | None = None,
        history: HistoryWindows | None = None,
        track_episodes: bool = False,
        info_keys: InfoKeys = (),
        exploration_type: InteractionType = InteractionType.RANDOM,
        missing_final: str = "raise",
    ) -> None:
        self._envs = envs = Transitions(envs, missing_final)
        lanes = envs.num_envs
        self._frames_per_batch = _multiple_of_lanes("frames_per_batch", frames_per_batch, lanes)
        self._episodes = _multiple_of_lanes("episodes_per_batch", episodes_per_batch, lanes)
        if (frames_per_batch is None) == (episodes_per_batch is None):
            raise TypeError(
                "VectorCollector needs either frames_per_batch or episodes_per_batch, but not "
                f"both. Got frames_per_batch={frames_per_batch} and "
                f"episodes_per_batch={episodes_per_batch}."
            )
        self._group_size = _checked_group_size(group_size, self._episodes, envs)
        self.total_frames = integer("total_frames", total_frames, minimum=-1)
        self.init_random_frames = integer("init_random_frames", init_random_frames or 0, minimum=0)
        self._seed = None if seed is None else integer("seed", seed, minimum=0)
        self._exploration = exploration_of(exploration_type)
        self._policy = None if policy is None else Policy(policy, lanes, self._exploration)
        self._actions = Actions(envs.adapter.action_space, envs.single_action_space, lanes)
        self._streams, self._track_episodes = streams_for(history), track_episodes
        self._info_keys = stand_ins_of(info_keys)
        self._rollouts: Rollouts | None = None  # This is None from a reset until the first step.
        self._info_dtypes: dict[Path, torch.dtype] = {}
        self._frames = self._first_id = 0
        self._is_seed_used = False
        # Group g is reset with this seed plus g.
        self._first_group_seed = _derived_seed(self._seed, 0)
        self._first_info: object = None  # The ``info`` of the last reset of all lanes.
        self._closed = False
        self._reset()

    @property
    def frames_per_batch(self) -> int | None:
        """The number of steps in a rollout, or None if ``episodes_per_batch`` was given."""
        return self._frames_per_batch

    def __len__(self) -> int:
        if self.total_frames < 0 or self._frames_per_batch is None:
            raise TypeError(
                "This collector's number of batches is not known in advance. A collector has a "
                "length only if it was built with total_frames and frames_per_batch."
            )
        return -(-self.total_frames // self._frames_per_batch)

    def __iter__(self) -> Iterator[TensorDictBase]:
        trainer = compat.iterating_trainer()
        logged = compat.logged_episode_reward(trainer)
        while self.total_frames < 0 or self._frames < self.total_frames:
            if self._closed:
                raise RuntimeError(
                    "The collector was shut down, by shutdown() or by an earlier exception, and "
                    "its environments are closed. Build a new one."
                )
            try:
                rollout = self._next_rollout(self._track_episodes or logged is not None)
            except BaseException:
                self.shutdown()
                raise
            if logged is not None and ("next", *as_path(logged)) not in rollout.keys(True):
                rollout["next", logged] = rollout["next", RETURN]
            # A TorchRL Trainer counts only unmasked steps, and fails on a rollout that has none.
            masked = self._episodes or (trainer is not None and MASK in rollout.keys(True))
            frames = int(rollout[MASK].sum()) if masked else rollout.numel()
            self._frames += frames
            if frames:
                yield rollout

    @torch.no_grad()
    def _next_rollout(self, track_episodes: bool) -> TensorDictBase:
        envs = self._envs
        modes = nullcontext() if self._policy is None else self._policy.collecting()
        with set_interaction_type(self._exploration), modes:
            random = self._frames < self.init_random_frames
            if self._episodes is not None:
                return self._next_episodes(self._episodes, random, track_episodes)
            if envs.was_taken_over():
                self._reset()
            assert self._frames_per_batch is not None
            self._rollouts = self._rollouts or self._start_rollouts(track_episodes)
            return self._rollouts.take(self._frames_per_batch // envs.num_envs, random)

    def _start_rollouts(self, track_episodes: bool) -> Rollouts:
        """Returns a ``Rollouts`` that starts from the last reset, and marks that reset as used."""
        reserved = [RETURN, COUNT] if track_episodes else []
        stepper = Stepper(
            self._envs,
            self._actions,
            self._policy,
            self._streams,
            self._info_keys,
            self._first_info,
            reserved=reserved + ([_GROUP] if self._group_size else []),
        )
        self._seed, self._is_seed_used = self._next_seed(), True
        self._is_reset = False
        return Rollouts(stepper, track_episodes, self._first_id, self._info_dtypes)

    def _next_episodes(self, count: int, random: bool, track_episodes: bool) -> TensorDictBase:
        """Collects ``count`` whole episodes, and returns them as a padded ``[count, T]`` batch."""
        envs, lanes, size = self._envs, self._envs.num_envs, self._group_size
        if size is None:
            if envs.was_taken_over() or not self._is_reset:
                self._reset()
            rollouts = self._start_rollouts(track_episodes)
            leaves = padded_episodes(
                [rollouts.take_episodes(count // lanes, random)], self._first_id
            )
        else:
            self._first_id = -(-self._first_id // size) * size
            groups, parts = (self._first_id + torch.arange(count, device="cpu")) // size, []
            # Each episode needs a reset with its group's seed.
            for of_lanes in groups.split(lanes):
                seeds = (self._first_group_seed + of_lanes).tolist()
                (_, self._first_info), _ = envs.restart(seeds, None)
                rollouts = self._start_rollouts(track_episodes)
                parts.append(rollouts.take_episodes(1, random))
            leaves = padded_episodes(parts, self._first_id)
            mask = leaves[MASK]
            leaves[_GROUP] = groups.unsqueeze(1).repeat(1, mask.shape[1]).to(mask.device)
        self._first_id += count
        return rollouts.assembled(leaves, leaves[MASK].shape)

    @torch.no_grad()
    def _reset(self) -> None:
        """Resets every lane, so that the next rollout starts with new episodes."""
        if self._closed:
            return
        seed = self._next_seed()
        if seed is None and self._is_seed_used and self._envs.was_seeded_by_another():
            seed = _derived_seed(None, self._frames)
        self._first_id, self._rollouts, self._is_reset = self._next_id(), None, True
        try:
            self._first_info = reset_all(self._envs, self._actions, seed)
        except BaseException:
            self.shutdown()
            raise

    def _next_id(self) -> int:
        """Returns the first trajectory id to use after the next reset."""
        return self._first_id if self._rollouts is None else self._rollouts.ids_used()

    def _next_seed(self) -> int | None:
        """Returns the seed for the next reset of all lanes.

        Each seed is used only once, so that episodes do not repeat.
        """
        if self._seed is None or not self._is_seed_used:
            return self._seed
        return _derived_seed(self._seed, self._frames)

    def shutdown(self) -> None:
        """Closes the environments."""
        if not self._closed:
            self._closed = True
            self._envs.end_stuck_workers()
            self._envs.close()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Resets the environments with a new seed, and returns the last environment's seed.

        Args:
            seed: the seed of the reset. Gymnasium gives environment i the seed ``seed + i``.
            static_seed: must be False. It exists to match the signature of TorchRL's collectors.
        """
        if static_seed:
            raise ValueError(
                "static_seed=True is not supported, because a vector environment gives each of "
                "its environments a different seed. Leave static_seed out."
            )
        self._seed = integer("seed", seed, minimum=0)
        self._is_seed_used, self._first_group_seed = False, _derived_seed(self._seed, 0)
        self._reset()
        return seed + self._envs.num_envs - 1

    def state_dict(self) -> State:
        """Returns the step and episode counters, and the seed with which a resumed run continues.

        It does not include the state of the environments, or of PyTorch's random number generator,
        which policies use.
        """
        dtypes = [[list(path), str(dtype)] for path, dtype in self._info_dtypes.items()]
        counts = {"frames": self._frames, "first_id": self._next_id()}
        seeds = {"seed": self._next_seed(), "first_group_seed": self._first_group_seed}
        return counts | seeds | {"info_dtypes": dtypes}

    def load_state_dict(self, state_dict: State) -> None:
        """Restores the counters and the seed, and starts new episodes with new trajectory ids.

        Args:
            state_dict: the result of :meth:`state_dict`.
        """
        frames, first_id = int(state_dict["frames"]), int(state_dict["first_id"])
        self._info_dtypes = {
            tuple(path): getattr(torch, dtype.removeprefix("torch."))
            for path, dtype in state_dict.get("info_dtypes", ())
        }
        if (seed := state_dict.get("seed")) is not None:
            self._seed, self._is_seed_used = int(seed), False
        else:  # The saved run may have begun with this collector's seed, so do not use it again.
            self._is_seed_used |= frames > 0
        self._first_group_seed = int(state_dict.get("first_group_seed", self._first_group_seed))
        self._frames, self._first_id, self._rollouts = frames, first_id, None
        self._reset()

    def update_policy_weights_(self, weights: TensorDictBase | nn.Module | None = None) -> None:
        """Copies ``weights`` into the policy. A policy that is trained in place does not need this.

        Args:
            weights: a TensorDict of parameters, or a module with the same structure as the policy.
                With None, the call does nothing.
        """
        if weights is not None and self._policy is not None:
            self._policy.take_weights(weights)

    def getattr_env(self, name: str) -> object:
        """Returns an attribute of the environment. TorchRL's Trainers call this.

        Args:
            name: the attribute's name. ``full_action_spec_unbatched`` returns a TorchRL spec that
                is built from the action space.
        """
        if name == "full_action_spec_unbatched":
            return compat.action_spec_of(self._envs.single_action_space)
        return getattr(self._envs.adapter.env, name)


def _multiple_of_lanes(name: str, count: int | None, lanes: int) -> int | None:
    if count is not None and integer(name, count) % lanes:
        raise ValueError(f"{name} must be a multiple of num_envs={lanes}, got {count}.")
    return None if count is None else integer(name, count)


def _checked_group_size(size: int | None, episodes: int | None, envs: Transitions) -> int | None:
    if size is None:
        return None
    if episodes is None:
        raise ValueError(
            f"group_size={size} groups whole episodes, so it needs an episodes_per_batch. Pass "
            "that instead of frames_per_batch."
        )
    if episodes % integer("group_size", size, minimum=2):
        raise ValueError(
            f"group_size={size} needs an episodes_per_batch that is a multiple of it, but got "
            f"episodes_per_batch={episodes}."
        )
    if not envs.adapter.seeds_by_lane:
        raise ValueError(
            "group_size resets each lane (sub-environment) with its group's seed, but this "
            "environment cannot be seeded by lane. Build it with gymnasium.make_vec and "
            'vectorization_mode="sync" or "async".'
        )
    return int(size)


def _derived_seed(seed: int | None, frames: int) -> int:
    """Derives a new seed from ``seed`` and ``frames``, or a random one if ``seed`` is None.

    The result has 30 bits, so it still fits an int32 after a lane's index is added.
    """
    return int(np.random.SeedSequence(seed, spawn_key=[frames]).generate_state(1)[0]) >> 2
