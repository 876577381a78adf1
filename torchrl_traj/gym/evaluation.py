"""``evaluate``: the returns of whole episodes."""

from __future__ import annotations

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type

from torchrl_traj.checks import whole
from torchrl_traj.gym.envs import Transitions
from torchrl_traj.gym.info import InfoEntries, InfoKeys, stand_ins_of
from torchrl_traj.gym.policy import Policy, exploration_of
from torchrl_traj.gym.spaces import Actions, on_host
from torchrl_traj.gym.stepping import COUNT, RETURN, Stepper, streams_for
from torchrl_traj.keys import show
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
) -> TensorDictBase:
    """Resets ``envs``, runs whole episodes, and gives a row for each, on the CPU.

    The entries are ``return``, ``length``, ``terminated``, and each of ``info_keys`` at the last
    step. Row i is an episode of lane ``i % num_envs``, so short episodes are not favoured. The
    policy runs in eval mode, and the environments stay open. The other arguments are those of
    :class:`VectorCollector`.

    Example:
        >>> import gymnasium
        >>> envs = gymnasium.make_vec("Pendulum-v1", num_envs=2)
        >>> evaluate(envs, None, episodes=3, seed=0)["length"]
        tensor([200, 200, 200])
    """
    episodes, stand_ins = whole("episodes", episodes), stand_ins_of(info_keys)
    for path in under(stand_ins, [_RETURN, _LENGTH]):
        raise ValueError(f"evaluate has its own {show(path)}. Rename the info's in a wrapper.")
    seed = None if seed is None else whole("seed", seed, minimum=0)
    exploration, envs = exploration_of(exploration_type), Transitions(envs)
    actor = None if policy is None else Policy(policy, envs.num_envs, exploration)
    actions = Actions(envs.action_space, envs.single_action_space, envs.num_envs)
    counted = {RETURN, COUNT} & set(actor.reads if actor else ())
    try:
        with set_interaction_type(exploration), in_eval_mode([policy]):
            stepper = Stepper(envs, actions, actor, streams_for(history), stand_ins, seed, counted)
            info = InfoEntries(stand_ins, stepper.lanes, stepper.device, only_at_ends=True)
            rows = _episodes(stepper, info, episodes)
    finally:
        envs.end_stuck_workers()
    return TensorDict(
        {path: torch.stack([row[path] for row in rows]) for path in rows[0]}, episodes
    )


def _episodes(stepper: Stepper, info: InfoEntries, episodes: int) -> list[Leaves]:
    lanes = stepper.lanes
    rows: dict[int, Leaves] = {}
    row_of_lane, lengths, returns = np.arange(lanes), np.zeros(lanes, np.int64), np.zeros(())
    while len(rows) < episodes:
        step, outcome = stepper.step(random=False, info=info)
        reward, terminated = on_host(outcome.reward), on_host(outcome.terminated).reshape(lanes)
        returns = returns + (reward.reshape(lanes) if reward.size == lanes else reward)
        lengths += 1
        done = np.logical_or(terminated, on_host(outcome.truncated).reshape(lanes))
        for lane in np.flatnonzero(done & (row_of_lane < episodes)):
            rows[row_of_lane[lane]] = {
                _RETURN: torch.tensor(returns[lane], dtype=torch.float32),
                _LENGTH: torch.tensor(lengths[lane]),
                _TERMINATED: torch.tensor(bool(terminated[lane])),
            } | {path: step[("next", *path)][lane].cpu() for path in info.paths}
        row_of_lane += lanes * done
        fresh = on_host(outcome.fresh)
        returns[fresh], lengths[fresh] = 0, 0
    return [rows[row] for row in range(episodes)]
