"""``evaluate``, which runs a policy for whole episodes and reports their returns.

A *lane* is one environment of the vector environment. A *stand-in* is the user's default value for
an entry of ``info``, which is used where a lane lacks that entry.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type

from torchrl_traj.checks import integer
from torchrl_traj.gym.envs import Transitions
from torchrl_traj.gym.info import InfoEntries, InfoKeys, StandIns, stand_ins_of
from torchrl_traj.gym.policy import Policy, exploration_of
from torchrl_traj.gym.spaces import Actions, on_host
from torchrl_traj.gym.stepping import COUNT, RETURN, Stepper, first_episodes, reset_all, streams_for
from torchrl_traj.keys import Key, Path, show
from torchrl_traj.scoring.model import in_eval_mode
from torchrl_traj.tensors import Leaves, under
from torchrl_traj.windows.history import HistoryWindows

_RETURN, _LENGTH, _TERMINATED = ("return",), ("length",), ("terminated",)


@torch.no_grad()
def evaluate(
    envs: VectorEnv,
    policy: TensorDictModuleBase | None,
    *,
    episodes: int,
    seed: int | None = None,
    history: HistoryWindows | None = None,
    exploration_type: InteractionType = InteractionType.DETERMINISTIC,
    info_keys: InfoKeys = (),
    any_step: Iterable[Key] = (),
) -> TensorDictBase:
    """Resets ``envs``, runs whole episodes, and returns one row of results for each episode.

    Row i is an episode of environment ``i % num_envs``. Every environment thus contributes the same
    number of episodes, to within one, so short episodes are not favoured. If the environments
    cannot be reset, each one first finishes the episode that is under way, and that episode is not
    reported. The policy runs in eval mode, and the environments stay open.

    Args:
        envs: any vector environment that :class:`RecordTrajectories` accepts. It does not need to
            provide final observations.
        policy: a TensorDict module that writes the action, or None for random actions.
        episodes: the number of episodes to report.
        seed: the seed of the reset and of random actions.
        history: history windows to compute for the policy, as in :class:`VectorCollector`.
        exploration_type: how the policy's distributions and exploration modules choose actions.
        info_keys: the entries of ``info`` to report, each read at the episode's last step. It may
            also be a mapping from each key to a default value, as in :class:`VectorCollector`.
        any_step: entries of ``info``, such as "success", to report as True for an episode if they
            were True at any of its steps.

    Returns:
        A TensorDict on the CPU with batch size ``[episodes]``. Its entries are ``return``,
        ``length``, ``terminated``, and those named in ``info_keys`` and ``any_step``.

    Example:
        >>> import gymnasium
        >>> envs = gymnasium.make_vec("Pendulum-v1", num_envs=2)
        >>> evaluate(envs, None, episodes=3, seed=0)["length"]
        tensor([200, 200, 200])
    """
    episodes, stand_ins = integer("episodes", episodes), stand_ins_of(info_keys)
    any_step_paths = list(stand_ins_of(any_step))
    if clashes := under([*stand_ins, *any_step_paths], [_RETURN, _LENGTH]):
        raise ValueError(
            f"evaluate reports its own {show(clashes[0])}, so info_keys and any_step cannot use "
            "that name. Rename the entry of info in an environment wrapper."
        )
    seed = None if seed is None else integer("seed", seed, minimum=0)
    exploration, envs = exploration_of(exploration_type), Transitions(envs, missing_final="repeat")
    actor = None if policy is None else Policy(policy, envs.num_envs, exploration)
    actions = Actions(envs.adapter.action_space, envs.single_action_space, envs.num_envs)
    counted = {RETURN, COUNT} & set(actor.reads if actor else ())
    try:
        with (
            set_interaction_type(exploration),
            in_eval_mode([policy]),
            _preserving_torch_rng(envs, seed),
        ):
            first_info, streams = reset_all(envs, actions, seed), streams_for(history)
            stepper = Stepper(envs, actions, actor, streams, stand_ins, first_info, counted)
            rows = _episodes(stepper, stand_ins, any_step_paths, episodes)
    finally:
        envs.end_stuck_workers()
    return TensorDict(
        {path: torch.stack([row[path] for row in rows]) for path in rows[0]}, episodes
    )


def _preserving_torch_rng(envs: Transitions, seed: int | None) -> AbstractContextManager[object]:
    """Returns a context that restores PyTorch's generators if the reset is going to seed them.

    Some simulators seed PyTorch in a seeded reset. Without this context, training would repeat the
    same random numbers after each evaluation.
    """
    if seed is None or not envs.adapter.seeds_pytorch:
        return nullcontext()
    return torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized()))


class _AnyStep:
    """Tracks, for each lane, whether entries of ``info`` have been True in the current episode."""

    def __init__(self, paths: list[Path], stand_ins: StandIns, stepper: Stepper) -> None:
        absent = torch.tensor(math.nan, device="cpu")
        self.info = InfoEntries(dict.fromkeys(paths, absent), stepper.lanes, stepper.device)
        self.so_far = {path: np.zeros(stepper.lanes, bool) for path in paths}
        # The keys that no step has had yet. One that never appears is reported as a mistake, unless
        # the user gave it a stand-in.
        self._unseen = {path for path in paths if stand_ins.get(path) is None}

    def take(self, step: Leaves, real: np.ndarray) -> None:
        """Updates the flags from one step. NaN means that a lane's ``info`` lacked the entry."""
        for path, so_far in self.so_far.items():
            values = on_host(step[("next", *path)])
            is_given = ~np.isnan(values) & real
            so_far |= is_given & (values != 0)
            self._unseen -= {path} if is_given.any() else set()

    def check_seen(self) -> None:
        """Raises if a key without a stand-in appeared at no step."""
        if self._unseen:
            name = show(min(self._unseen))
            raise KeyError(
                f"any_step names {name}, but no step's info had that entry. Check its spelling. If "
                f"the environment reports it only when it is True, also pass info_keys={{{name}: "
                "False}}."
            )


def _episodes(
    stepper: Stepper, stand_ins: StandIns, any_step: list[Path], episodes: int
) -> list[Leaves]:
    """Steps until the first ``episodes`` episodes have ended, and returns the results of each."""
    lanes = stepper.lanes
    rows: dict[int, Leaves] = {}
    of_last_step = {path: x for path, x in stand_ins.items() if path not in any_step}
    at_end = InfoEntries(of_last_step, lanes, stepper.device, only_at_ends=True)
    at_any = _AnyStep(any_step, stand_ins, stepper)
    row_of_lane = first_episodes(stepper.envs)
    lengths, returns = np.zeros(lanes, np.int64), np.zeros(())
    infos = [info for info, paths in ((at_end, of_last_step), (at_any.info, any_step)) if paths]
    while row_of_lane.min() < episodes:
        step, outcome = stepper.step(random=False, infos=infos)
        reward, terminated = on_host(outcome.reward), on_host(outcome.terminated).reshape(lanes)
        real = np.broadcast_to(on_host(outcome.real), lanes)
        returns = returns + (reward.reshape(lanes) if reward.size == lanes else reward)
        lengths += 1
        at_any.take(step, real)
        done = np.logical_or(terminated, on_host(outcome.truncated).reshape(lanes))
        # If the game goes on after this done flag (a lost life), its next one replaces the row.
        for lane in np.flatnonzero(done & (row_of_lane >= 0) & (row_of_lane < episodes)):
            row: Leaves = {
                _RETURN: torch.tensor(returns[lane], dtype=torch.float32),
                _LENGTH: torch.tensor(lengths[lane]),
                _TERMINATED: torch.tensor(bool(terminated[lane])),
            }
            row |= {path: step[("next", *path)][lane].cpu() for path in at_end.paths}
            row |= {path: torch.tensor(x[lane]) for path, x in at_any.so_far.items()}
            rows[row_of_lane[lane]] = row
        over = on_host(outcome.over)
        row_of_lane += lanes * over
        for counts in (returns, lengths, *at_any.so_far.values()):
            counts[over | ~real] = 0
    at_any.check_seen()
    return [rows[row] for row in range(episodes)]
