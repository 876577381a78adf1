"""``VectorCollector``: stepping a vector environment with a policy."""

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
from torchrl_traj.checks import whole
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

    They have the keys, dtypes and shapes of TorchRL's ``Collector`` over
    ``GymWrapper(categorical_action_encoding=True)``, and lie where the environment's observations
    do. In NEXT_STEP mode, the steps that only reset a lane are masked. An exception closes the
    environments, as ``shutdown`` does.

    The environments are reset when the collector is built, so what you then set in them holds.

    Args:
        envs: any environment that :class:`RecordTrajectories` takes.
        policy: a TensorDict module, which acts where its parameters are. It is not
            copied, so it is always up to date. Its dropout, normalization, attention and
            recurrent layers act in eval mode. Without a policy, actions are random.
        frames_per_batch: steps in a rollout, masked ones included; a multiple of ``num_envs``.
        episodes_per_batch: in place of ``frames_per_batch``, a multiple of ``num_envs``. Each batch
            then has one whole episode in each of so many rows, padded to the longest and masked.
            All of them begin under the present policy. Only their real steps count as frames.
        group_size: with ``episodes_per_batch``, so many consecutive rows share a reset seed, and a
            number in "group". It needs a ``SyncVectorEnv`` or an ``AsyncVectorEnv``.
        total_frames: stop after the rollout that reaches so many; -1 never stops.
        init_random_frames: rollouts that begin before so many steps have random actions, with
            their own log-probability, and zeros for the policy's other outputs.
        seed: for the first reset, and for random actions. Later resets get seeds derived from it.
        history: windows to give the policy, as ``history.transform()`` would.
        track_episodes: add ``episode_reward`` and ``step_count``, as ``RewardSum`` and
            ``StepCounter`` would.
        info_keys: entries of ``info`` to store under "next"; or a mapping from each to the value
            that stands in where a lane lacks it, and gives its dtype and shape. Those that the
            policy reads are at the root too, and random actions keep to an ``action_mask``.
        exploration_type: how the policy's distributions and exploration modules act.
        missing_final: as for :class:`RecordTrajectories`.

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
            raise TypeError("Give either frames_per_batch or episodes_per_batch.")
        self._group_size = _checked_group_size(group_size, self._episodes, envs)
        self.total_frames = whole("total_frames", total_frames, minimum=-1)
        self.init_random_frames = whole("init_random_frames", init_random_frames or 0, minimum=0)
        self._seed = None if seed is None else whole("seed", seed, minimum=0)
        self._exploration = exploration_of(exploration_type)
        self._policy = None if policy is None else Policy(policy, lanes, self._exploration)
        self._actions = Actions(envs.adapter.action_space, envs.single_action_space, lanes)
        self._streams, self._track_episodes = streams_for(history), track_episodes
        self._info_keys = stand_ins_of(info_keys)
        self._rollouts: Rollouts | None = None  # None until the first step after a reset
        self._info_dtypes: dict[Path, torch.dtype] = {}
        self._frames = self._first_id = 0
        self._is_seed_used = False
        self._first_group_seed = _derived_seed(self._seed, 0)  # Each later group's is one higher.
        self._first_info: object = None  # What the last reset of all lanes gave.
        self._closed = False
        self._reset()

    @property
    def frames_per_batch(self) -> int | None:
        """The steps in a rollout; None with ``episodes_per_batch``."""
        return self._frames_per_batch

    def __len__(self) -> int:
        if self.total_frames < 0 or self._frames_per_batch is None:
            raise TypeError("A collector has a length only with total_frames and frames_per_batch.")
        return -(-self.total_frames // self._frames_per_batch)

    def __iter__(self) -> Iterator[TensorDictBase]:
        trainer = compat.iterating_trainer()
        logged = compat.logged_episode_reward(trainer)
        while self.total_frames < 0 or self._frames < self.total_frames:
            if self._closed:
                raise RuntimeError("The collector was shut down. Build a new one.")
            try:
                rollout = self._next_rollout(self._track_episodes or logged is not None)
            except BaseException:
                self.shutdown()
                raise
            if logged is not None and ("next", *as_path(logged)) not in rollout.keys(True):
                rollout["next", logged] = rollout["next", RETURN]
            # A Trainer counts only unmasked steps, and cannot take a rollout that has none.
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
        """Begins to step from the last reset."""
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
            for of_lanes in groups.split(lanes):  # Each episode needs a reset with its own seed.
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
        """Resets every lane, for the next rollout to start from."""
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
        return self._first_id if self._rollouts is None else self._rollouts.ids_used()

    def _next_seed(self) -> int | None:
        """For the next reset of all lanes. A seed serves once, so that no episode comes again."""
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
        """Resets the environments under this seed. Returns the last lane's seed."""
        if static_seed:
            raise ValueError("A vector environment gives each lane its own seed. Drop static_seed.")
        self._seed = whole("seed", seed, minimum=0)
        self._is_seed_used, self._first_group_seed = False, _derived_seed(self._seed, 0)
        self._reset()
        return seed + self._envs.num_envs - 1

    def state_dict(self) -> State:
        """The counts of steps and episodes, and the seed with which a resumed run goes on.

        The environments' own state is not saved, nor is PyTorch's generator, which policies use.
        """
        dtypes = [[list(path), str(dtype)] for path, dtype in self._info_dtypes.items()]
        counts = {"frames": self._frames, "first_id": self._next_id()}
        seeds = {"seed": self._next_seed(), "first_group_seed": self._first_group_seed}
        return counts | seeds | {"info_dtypes": dtypes}

    def load_state_dict(self, state_dict: State) -> None:
        """Goes on counting from a ``state_dict``, in new episodes with new ids."""
        frames, first_id = int(state_dict["frames"]), int(state_dict["first_id"])
        self._info_dtypes = {
            tuple(path): getattr(torch, dtype.removeprefix("torch."))
            for path, dtype in state_dict.get("info_dtypes", ())
        }
        if (seed := state_dict.get("seed")) is not None:
            self._seed, self._is_seed_used = int(seed), False
        else:  # The saved run may have begun with this collector's own seed.
            self._is_seed_used |= frames > 0
        self._first_group_seed = int(state_dict.get("first_group_seed", self._first_group_seed))
        self._frames, self._first_id, self._rollouts = frames, first_id, None
        self._reset()

    def update_policy_weights_(self, weights: TensorDictBase | nn.Module | None = None) -> None:
        """Copies ``weights`` into the policy. One that is trained in place needs no such call."""
        if weights is not None and self._policy is not None:
            self._policy.take_weights(weights)

    def getattr_env(self, name: str) -> object:
        """For TorchRL's Trainers: ``full_action_spec_unbatched``, or the environment's own."""
        if name == "full_action_spec_unbatched":
            return compat.action_spec_of(self._envs.single_action_space)
        return getattr(self._envs.adapter.env, name)


def _multiple_of_lanes(name: str, count: int | None, lanes: int) -> int | None:
    if count is not None and whole(name, count) % lanes:
        raise ValueError(f"{name} must be a multiple of num_envs={lanes}, got {count}.")
    return None if count is None else whole(name, count)


def _checked_group_size(size: int | None, episodes: int | None, envs: Transitions) -> int | None:
    if size is None:
        return None
    if episodes is None or episodes % whole("group_size", size, minimum=2):
        raise ValueError(
            f"group_size={size} needs an episodes_per_batch that is a multiple of it, got "
            f"{episodes}."
        )
    if not envs.adapter.seeds_by_lane:
        raise ValueError(
            "group_size resets each lane with its group's seed, but this environment cannot be "
            'seeded by lane. Use gymnasium.make_vec(..., vectorization_mode="sync") or "async".'
        )
    return int(size)


def _derived_seed(seed: int | None, frames: int) -> int:
    """A new seed, which with None is a random one. With a lane's number added, it fits an int32."""
    return int(np.random.SeedSequence(seed, spawn_key=[frames]).generate_state(1)[0]) >> 2
