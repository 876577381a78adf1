"""Continuous PPO on a MuJoCo task, from the first step to the reported score.

python examples/ppo_mujoco.py --env Hopper-v5

It needs the "mujoco" extra. Run the same command again to resume a run that was stopped.
"""

from __future__ import annotations

import argparse
import json
import logging
import math
from pathlib import Path

import gymnasium as gym
import torch
from matplotlib.figure import Figure
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.envs.transforms import RunningMeanStd
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from tqdm import tqdm

from torchrl_traj import GAETransform, StandardizeTransform, TrajectoryBuffer, refresh
from torchrl_traj.gym import VectorCollector, evaluate

ENVS, STEPS, EPOCHS, MINIBATCHES = 8, 256, 10, 16
GAMMA, LAMBDA, LEARNING_RATE = 0.99, 0.95, 3e-4
EVALUATE_EVERY, EVALUATION_EPISODES = 25, 10  # rollouts; episodes
TRUE_RETURN = ("episode", "r")  # RecordEpisodeStatistics puts it in the info of a last step.


class Normalize(RunningMeanStd):
    """It is saved with the weights, so training and evaluation always scale alike."""

    def forward(self, observation: Tensor) -> Tensor:
        return self.normalize(observation).clamp(-10, 10)


class Gaussian(nn.Module):
    """A mean for each state, and one spread for all."""

    def __init__(self, mean: nn.Module, actions: int) -> None:
        super().__init__()
        self.mean, self.log_scale = mean, nn.Parameter(torch.full([actions], -0.5))

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        loc = self.mean(observation)
        return loc, self.log_scale.exp().expand_as(loc)


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Module:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def network(normalize: Normalize, outputs: int, gain: float) -> nn.Module:
    hidden = linear(len(normalize.mean), 64), nn.Tanh(), linear(64, 64), nn.Tanh()
    return nn.Sequential(normalize, *hidden, linear(64, outputs, gain))


def make_envs(name: str, count: int) -> gym.vector.VectorEnv:
    return gym.wrappers.vector.ClipAction(gym.make_vec(name, count, "sync"))


def plot(curves: dict[str, list], title: str, file: Path) -> None:
    """Each curve is a list of (steps so far, return)."""
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curves["training"]), ".", markersize=2, alpha=0.4, label="training episodes")
    axes.plot(*zip(*curves["evaluation"]), "o-", label="evaluation, without noise")
    axes.set(title=title, xlabel="steps", ylabel="return")
    axes.legend()
    figure.savefig(file)


def run(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--frames", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument(
        "--control", action="store_true", help="take time limits for terminations, which is wrong"
    )
    args = parser.parse_args(arguments)
    name = f"{args.env}-{args.frames}-seed{args.seed}{'-control' * args.control}"
    folder = args.out / name
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)

    # Returns are recorded inside the wrapper that scales the rewards, so they stay true.
    recorded = gym.wrappers.vector.RecordEpisodeStatistics(make_envs(args.env, ENVS))
    envs = gym.wrappers.vector.NormalizeReward(recorded, gamma=GAMMA)
    test_envs = make_envs(args.env, EVALUATION_EPISODES)
    (actions,) = envs.single_action_space.shape

    normalize = Normalize(envs.single_observation_space.shape)
    gaussian = Gaussian(network(normalize, actions, gain=0.01), actions)
    actor = ProbabilisticActor(
        TensorDictModule(gaussian, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    critic = ValueOperator(network(normalize, 1, gain=1.0))

    collector = VectorCollector(
        envs,
        actor,
        frames_per_batch=ENVS * STEPS,
        total_frames=args.frames,
        seed=args.seed * ENVS,
        info_keys={TRUE_RETURN: math.nan},
    )
    gae = GAETransform(gamma=GAMMA, lmbda=LAMBDA)
    buffer = TrajectoryBuffer(ENVS * STEPS, transform=StandardizeTransform())
    loss = ClipPPOLoss(
        actor,
        critic,
        entropy_bonus=False,
        critic_coeff=0.25,
        loss_critic_type="l2",
        functional=False,
    )
    optimizer = torch.optim.Adam(loss.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(collector))

    parts = {"loss": loss, "optimizer": optimizer, "schedule": schedule, "collector": collector}
    curves: dict[str, list] = {"training": [], "evaluation": []}
    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for key, part in parts.items():
            part.load_state_dict(saved[key])
        curves = saved["curves"]
        vars(envs.return_rms).update(saved["reward_scale"])

    for rollout in (bar := tqdm(collector, initial=schedule.last_epoch, unit="rollout")):
        if args.control:
            rollout["next", "terminated"] = rollout["next", "done"]
        buffer.extend(rollout)
        for _ in range(EPOCHS):
            refresh(buffer, critic=critic, transform=gae)  # Advantages follow the critic.
            for batch in buffer.loader(num_minibatches=MINIBATCHES):
                terms = loss(batch)
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"]).backward()
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
                optimizer.step()
        schedule.step()
        # After the epochs, so that they began with the very policy that acted.
        normalize.update(rollout["observation"][rollout["collector", "mask"]])

        frames = schedule.last_epoch * ENVS * STEPS
        returns = rollout["next", TRUE_RETURN][rollout["next", "done"].squeeze(-1)]
        curves["training"] += [(frames, value) for value in returns.tolist()]
        if schedule.last_epoch % EVALUATE_EVERY and frames < args.frames:
            continue
        episodes = evaluate(test_envs, actor, episodes=EVALUATION_EPISODES, seed=10**6 + frames)
        curves["evaluation"].append((frames, score := episodes["return"].mean().item()))
        bar.set_postfix_str(f"evaluation {score:.0f}")
        state = {key: part.state_dict() for key, part in parts.items()}
        state["reward_scale"] = {key: float(x) for key, x in vars(envs.return_rms).items()}
        torch.save(state | {"curves": curves}, draft := checkpoint.with_suffix(".draft"))
        draft.replace(checkpoint)  # A run that is killed leaves the old one or the new one.
    collector.shutdown()
    test_envs.close()

    plot(curves, name, folder / "curve.png")
    last_returns = torch.tensor([value for _, value in curves["training"][-100:]])
    scores = {
        "last 100 training episodes": last_returns.mean().item(),
        "best evaluation": max(value for _, value in curves["evaluation"]),
    }
    (folder / "scores.json").write_text(json.dumps(scores))
    return scores


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)  # The networks are too small to gain from more.
    for measure, value in run().items():
        print(f"{measure}: {value:.0f}")
