"""PPO on one of mjlab's tasks, with the settings that mjlab gives rsl_rl for it.

python examples/ppo_simulator.py
python examples/ppo_simulator.py --task Mjlab-Velocity-Flat-Unitree-Go1 --envs 4096 --device cuda

It needs the mjlab extra. docs/rsl_rl.md says what each part replaces.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import logging
import math
import statistics
from collections.abc import Callable, Iterator

import mjlab.tasks  # noqa: F401 (Importing it registers the tasks.)
import torch
from matplotlib.figure import Figure
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import RslRlModelCfg, RslRlOnPolicyRunnerCfg, RslRlPpoAlgorithmCfg
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.envs.transforms import RunningMeanStd
from torchrl.modules import IndependentNormal, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from tqdm import tqdm

from torchrl_traj import GAE, TrajectoryBuffer
from torchrl_traj.gym import VectorCollector, evaluate

Loss = Callable[[TensorDictBase], tuple[Tensor, Tensor]]  # gives a batch's loss, and its KL


def make_env(task: str, envs: int, device: str, seed: int) -> ManagerBasedRlEnv:
    config = load_env_cfg(task)
    config.scene.num_envs, config.seed = envs, seed
    return ManagerBasedRlEnv(config, device)


class Network(nn.Module):
    """An MLP over some groups of observations, which it lays side by side and may normalize."""

    def __init__(self, inputs: int, outputs: int, settings: RslRlModelCfg) -> None:
        super().__init__()
        self.moments = RunningMeanStd((inputs,)) if settings.obs_normalization else None
        sizes, layers = [inputs, *settings.hidden_dims], []
        for size, next_size in itertools.pairwise(sizes):
            layers += nn.Linear(size, next_size), nn.ELU()
        self.layers = nn.Sequential(*layers, nn.Linear(sizes[-1], outputs))

    def joined(self, *groups: Tensor) -> Tensor:
        return torch.cat([group.flatten(1).float() for group in groups], 1)

    def forward(self, *groups: Tensor) -> Tensor:
        inputs = self.joined(*groups)
        return self.layers(inputs if self.moments is None else self.moments.normalize(inputs))


class Gaussian(Network):
    """A mean for each state, and one spread for all."""

    def __init__(self, inputs: int, outputs: int, settings: RslRlModelCfg) -> None:
        super().__init__(inputs, outputs, settings)
        self.scale = nn.Parameter(torch.full([outputs], settings.distribution_cfg["init_std"]))

    def forward(self, *groups: Tensor) -> tuple[Tensor, Tensor]:
        loc = super().forward(*groups)
        return loc, self.scale.clamp(min=1e-6).expand_as(loc)


def make_models(
    env: ManagerBasedRlEnv, settings: RslRlOnPolicyRunnerCfg
) -> tuple[ProbabilisticActor, TensorDictModule]:
    """The actor reads noisy observations, and the critic its own, which may be privileged."""
    spaces, groups = env.single_observation_space.spaces, settings.obs_groups
    sizes = {who: sum(math.prod(spaces[name].shape) for name in groups[who]) for who in groups}
    (actions,) = env.single_action_space.shape
    gaussian = Gaussian(sizes["actor"], actions, settings.actor)
    actor = ProbabilisticActor(
        TensorDictModule(gaussian, list(groups["actor"]), ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    network = Network(sizes["critic"], 1, settings.critic)
    critic = TensorDictModule(network, list(groups["critic"]), ["state_value"])
    return actor.to(env.device), critic.to(env.device)


def torchrl_loss(
    actor: ProbabilisticActor, critic: TensorDictModule, ppo: RslRlPpoAlgorithmCfg
) -> Loss:
    module = ClipPPOLoss(
        actor,
        critic,
        clip_epsilon=ppo.clip_param,
        entropy_coeff=ppo.entropy_coef,
        critic_coeff=ppo.value_loss_coef,
        loss_critic_type="l2",
        clip_value=ppo.clip_param if ppo.use_clipped_value_loss else None,
        log_explained_variance=False,
        functional=False,
    )

    def loss(batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        terms = module(batch)
        total = terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]
        return total, terms["kl_approx"]

    return loss


def following_the_kl(step_size: float, kl: float, desired_kl: float) -> float:
    """rsl_rl's rule for the step size."""
    if kl > 2 * desired_kl:
        return max(step_size / 1.5, 1e-5)
    return min(step_size * 1.5, 1e-2) if 0 < kl < desired_kl / 2 else step_size


def train(
    env: ManagerBasedRlEnv,
    actor: ProbabilisticActor,
    critic: TensorDictModule,
    loss: Loss,
    settings: RslRlOnPolicyRunnerCfg,
) -> Iterator[TensorDictBase]:
    """Yields each rollout after learning from it, without end."""
    ppo, size = settings.algorithm, env.num_envs * settings.num_steps_per_env
    # As in rsl_rl, a time limit bootstraps from the step's own observation. With the environment's
    # cfg.auto_reset = False, it would bootstrap from the true final one.
    collector = VectorCollector(
        env, actor, frames_per_batch=size, track_episodes=True, missing_final="repeat"
    )
    env.episode_length_buf.random_(env.max_episode_length)  # This spreads the time limits out.

    gae = GAE(
        gamma=ppo.gamma, lmbda=ppo.lam, value_network=critic, average_gae=True, sequences=False
    )
    buffer = TrajectoryBuffer(size, device=env.device)
    minibatches = buffer.loader(num_minibatches=ppo.num_mini_batches)
    read_by_the_loss = [*actor.in_keys, *critic.in_keys, "action", "action_log_prob"]
    read_by_the_loss += ["loc", "scale", "state_value", "advantage", "value_target"]
    weights = [list(actor.parameters()), list(critic.parameters())]
    optimizer = torch.optim.Adam(itertools.chain(*weights), ppo.learning_rate, fused=True)
    (options,) = optimizer.param_groups

    for rollout in collector:
        buffer.extend(gae(rollout).select(*read_by_the_loss))
        for _ in range(ppo.num_learning_epochs):
            for batch in minibatches:
                total, kl = loss(batch)
                if ppo.schedule == "adaptive":
                    options["lr"] = following_the_kl(options["lr"], kl.item(), ppo.desired_kl)
                optimizer.zero_grad()
                total.backward()
                for own in weights:
                    nn.utils.clip_grad_norm_(own, ppo.max_grad_norm, foreach=True)
                optimizer.step()
        # After the epochs, so that they began with the very policy that acted.
        for module in (actor[0], critic):
            if (moments := module.module.moments) is not None:
                groups = [rollout[key].flatten(0, 1) for key in module.in_keys]
                moments.update(module.module.joined(*groups))
        yield rollout


def run(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", default="Mjlab-Cartpole-Swingup")
    parser.add_argument("--envs", type=int, default=256)
    parser.add_argument("--iterations", type=int, default=65)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--picture", default="ppo_simulator.png", help="where the curve goes")
    args = parser.parse_args(arguments)

    env, settings = make_env(args.task, args.envs, args.device, args.seed), load_rl_cfg(args.task)
    actor, critic = make_models(env, settings)
    rollouts = train(env, actor, critic, torchrl_loss(actor, critic, settings.algorithm), settings)

    returns, curve = collections.deque(maxlen=100), []
    bar = tqdm(itertools.islice(rollouts, args.iterations), total=args.iterations, unit="rollout")
    for iteration, rollout in enumerate(bar, 1):
        # With time as the first dimension, the newest episodes come last.
        after = rollout["next"].transpose(0, 1)
        returns += after["episode_reward"][after["done"]].tolist()
        if returns:
            curve.append((iteration * rollout.numel(), statistics.mean(returns)))
            bar.set_postfix_str(f"return {statistics.mean(returns):.1f}", refresh=False)

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot([steps for steps, _ in curve], [mean for _, mean in curve])
    axes.set(title=args.task, xlabel="steps", ylabel="return of the last 100 episodes")
    figure.savefig(args.picture)
    return evaluate(env, actor, episodes=args.envs)["return"].mean().item()


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    print(f"evaluation return: {run():.1f}")
