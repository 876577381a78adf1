"""``VectorCollector``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from gymnasium.vector import VectorEnv
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from torch import nn

from torchrl_traj import compat
from torchrl_traj._checks import whole
from torchrl_traj.gym._policy import Policy
from torchrl_traj.gym._rollouts import Rollouts
from torchrl_traj.gym._spaces import Actions
from torchrl_traj.gym._transitions import Transitions
from torchrl_traj.schema import DEFAULT_KEYS, Key, as_path
from torchrl_traj.windows import HistoryWindows, streams_of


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
            self._envs._restart(self._seed, None)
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

    def state_dict(self) -> dict[str, Any]:
        """The counts of steps and episodes. The environments' own state is not saved."""
        first_id = self._first_id if self._rollouts is None else self._rollouts.ids_used()
        return {"frames": self._frames, "first_id": first_id}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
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
