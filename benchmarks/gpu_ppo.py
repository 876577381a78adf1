"""A whole PPO iteration on a GPU, with a simulator on tensors: ours, and stock TorchRL's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from harness import Report, main, race
from tensordict import TensorDict
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.data import (
    Composite,
    LazyTensorStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    Unbounded,
)
from torchrl.envs import EnvBase
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss, value

from torchrl_traj import GAE, TrajectoryBuffer
from torchrl_traj.gym import VectorCollector

WIDTH, ACTIONS, EPOCHS, MINIBATCHES = 48, 12, 5, 4
FACTORS = {"gamma": 0.99, "lmbda": 0.95}


def dynamics(state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The next state, the reward, and whether the episode ends: about one step in 100."""
    after = (0.9 * state.roll(1, 1) + action.repeat(1, WIDTH // ACTIONS)).sin()
    return after, -action.square().mean(1), torch.rand_like(after[:, 0]) < 0.01


class Simulator(gym.vector.VectorEnv):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, lanes: int, device: str) -> None:
        self.num_envs, self.state = lanes, torch.zeros(lanes, WIDTH, device=device)
        self.single_observation_space = gym.spaces.Box(-1, 1, (WIDTH,))
        self.single_action_space = gym.spaces.Box(-9, 9, (ACTIONS,))
        self.observation_space = gym.spaces.Box(-1, 1, (lanes, WIDTH))
        self.action_space = gym.spaces.Box(-9, 9, (lanes, ACTIONS))

    def reset(self, **options: Any) -> tuple[Tensor, dict]:
        return self.state, {}

    def step(self, action: Tensor) -> tuple:
        final, reward, ended = dynamics(self.state, action)
        self.state = final * ~ended.unsqueeze(1)
        return self.state, reward, ended, torch.zeros_like(ended), {"final_obs": final}


class StockSimulator(EnvBase):
    def __init__(self, lanes: int, device: str) -> None:
        super().__init__(batch_size=[lanes], device=device)
        self.observation_spec = Composite(observation=Unbounded((lanes, WIDTH)), shape=[lanes])
        self.action_spec, self.reward_spec = Unbounded((lanes, ACTIONS)), Unbounded((lanes, 1))

    def _set_seed(self, seed: int | None) -> None:
        """It draws from torch's own generator."""

    def _reset(self, data: TensorDict | None) -> TensorDict:
        return self.observation_spec.zero()

    def _step(self, data: TensorDict) -> TensorDict:
        after, reward, ended = dynamics(data["observation"], data["action"])
        entries = {"observation": after, "reward": reward[:, None], "terminated": ended[:, None]}
        return TensorDict(entries | {"done": ended[:, None]}, self.batch_size, self.device)


class Learner:
    def __init__(self, cells: list[int], device: str) -> None:
        self.body = nn.Sequential(
            MLP(WIDTH, ACTIONS, num_cells=cells), AddStateIndependentNormalScale(ACTIONS)
        )
        self.actor = ProbabilisticActor(
            TensorDictModule(self.body, ["observation"], ["loc", "scale"]),
            ["loc", "scale"],
            distribution_class=IndependentNormal,
            return_log_prob=True,
        ).to(device)
        self.critic = ValueOperator(MLP(WIDTH, 1, num_cells=cells)).to(device)
        self.loss = ClipPPOLoss(self.actor, self.critic, normalize_advantage=True).to(device)
        self.optimizer = torch.optim.Adam(self.loss.parameters(), 1e-7, fused=True)

    def learn(self, minibatches: Any) -> int:
        """Returns how many steps it has seen."""
        seen = 0
        for _ in range(EPOCHS):
            for batch in minibatches:
                terms = self.loss(batch)
                self.optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                self.optimizer.step()
                seen += len(batch)
        return seen


def iteration(report: Report, device: str) -> None:
    lanes, length, cells = (4, 4, [8]) if report.small else (4096, 24, [512, 256, 128])
    size, learner = lanes * length, Learner(cells, device)
    actor, critic = learner.actor, learner.critic

    rollouts = iter(VectorCollector(Simulator(lanes, device), actor, frames_per_batch=size))
    gae, buffer = (
        GAE(**FACTORS, value_network=critic, device=device),
        TrajectoryBuffer(size, device=device),
    )
    loader = buffer.loader(num_minibatches=MINIBATCHES)

    stock_rollouts = iter(Collector(StockSimulator(lanes, device), actor, frames_per_batch=size))
    stock_gae = value.GAE(**FACTORS, value_network=critic, device=device)
    stock_buffer = ReplayBuffer(
        storage=LazyTensorStorage(size, device=device),
        sampler=SamplerWithoutReplacement(),
        batch_size=size // MINIBATCHES,
    )

    def ours() -> int:
        buffer.extend(gae(next(rollouts)))
        return learner.learn(loader)

    def stock() -> int:
        with torch.no_grad():
            stock_buffer.extend(stock_gae(next(stock_rollouts)).reshape(-1))
        return learner.learn(stock_buffer)

    rollout = next(rollouts)
    with torch.no_grad():
        expected = stock_gae(rollout.clone())["advantage"]
    torch.testing.assert_close(gae(rollout)["advantage"], expected, rtol=1e-3, atol=1e-3)
    buffer.extend(rollout)
    runners = {"ours": ours, "stock TorchRL": stock}
    runners["the simulator, networks and loss alone"] = bare_work(learner, rollout, list(loader))
    assert [run() for run in runners.values()] == [EPOCHS * size] * 3

    times = race(runners, rounds=1 if report.small else 5)
    report.table(
        f"A PPO iteration of {lanes}×{length} steps, ms", [{n: t * 1e3 for n, t in times.items()}]
    )
    own, theirs, alone = times.values()
    report.at_most("a PPO iteration / stock TorchRL", own / theirs, 1)
    report.note(f"torchrl_traj takes {1 - alone / own:.0%} of its PPO iteration.")


def bare_work(learner: Learner, rollout: TensorDict, minibatches: list) -> Callable[[], int]:
    """What no library can spare: acting, simulating, one pass of the critic, and the updates."""
    simulator = Simulator(len(rollout), rollout.device)

    def work() -> int:
        with torch.no_grad():
            for _ in range(rollout.shape[1]):
                distribution = IndependentNormal(*learner.body(simulator.state))
                distribution.log_prob(action := distribution.sample())
                simulator.step(action)
            learner.critic.module(rollout["observation"])
        return learner.learn(minibatches)

    return work


if __name__ == "__main__":
    main(iteration)
