"""PPO with reuse on Ray: collector actors write into a TrajectoryBuffer that lives in an actor.

python examples/ray_reuse.py                        # starts a Ray that listens on 127.0.0.1 alone
RAY_ADDRESS=HOST:PORT python examples/ray_reuse.py  # joins a cluster that has this package
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

if "RAY_ADDRESS" not in os.environ:
    # This keeps Ray on loopback, on Linux too. Ray reads it on import, and TorchRL imports Ray.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors.distributed import RayCollector
from torchrl.envs import Compose, EnvBase, GymEnv, RewardScaling, SerialEnv, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from tqdm import tqdm

from torchrl_traj import (
    GAETransform,
    ReturnsTransform,
    RhoTransform,
    StandardizeTransform,
    TrajectoryBuffer,
    refresh,
)

WORKERS, LANES, STEPS, GAMMA = 2, 4, 128, 0.99


def cartpole() -> EnvBase:
    return GymEnv("CartPole-v1", categorical_action_encoding=True)


def make_env() -> EnvBase:
    return SerialEnv(LANES, cartpole).append_transform(RewardScaling(0.0, 0.1))


def start_local_ray(home: str) -> None:
    """Unless its home describes a cluster, Ray asks the cloud metadata services where it runs."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0")
    ray.init(
        "local",
        num_cpus=WORKERS + 2,
        object_store_memory=200 << 20,
        include_dashboard=False,
        log_to_driver=False,
    )


def train(frames: int, device: str) -> ProbabilisticActor:
    actor = ProbabilisticActor(
        TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]))
    size = WORKERS * LANES * STEPS
    buffer = TrajectoryBuffer(4 * size, transform=StandardizeTransform(), service_backend="ray")
    collector = RayCollector(
        [make_env] * WORKERS,
        actor,
        frames_per_batch=size,
        total_frames=frames,
        replay_buffer=buffer,
        sync=True,
        weight_sync_schemes={},  # The default one listens on every interface; see below.
        remote_configs={"num_cpus": 1},
        collector_kwargs={"auto_register_policy_transforms": False},
    )
    minibatches = buffer.loader(128, num_rollouts=WORKERS)  # Each worker's write is a rollout.
    score = Compose(
        RhoTransform(), ReturnsTransform(GAMMA, off_policy=True), GAETransform(GAMMA, 0.95)
    )
    loss = ClipPPOLoss(actor, critic, functional=False, entropy_coeff=0.005, loss_critic_type="l2")
    loss.set_keys(sample_log_prob="target_log_prob", value_target="returns")
    optimizer = torch.optim.Adam(loss.to(device).parameters(), 1e-3)

    for _ in tqdm(collector, total=-(-frames // size), unit="rollout"):
        refresh(buffer, actor=actor, critic=critic, transform=score)  # Runs where the steps are.
        for batch in (batch.to(device) for _ in range(4) for batch in minibatches):
            batch["advantage"] *= batch["rho"]
            terms = loss(batch).select("loss_objective", "loss_critic", "loss_entropy")
            optimizer.zero_grad()
            terms.sum(reduce=True).backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimizer.step()
        weights = TensorDict.from_module(actor).data.cpu()
        ray.get([w.update_policy_weights_.remote(weights) for w in collector.remote_collectors])
    collector.shutdown()
    buffer.shutdown()
    return actor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--frames", type=int, default=40_960)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="of the learner; workers use the CPU")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as home:
        if "RAY_ADDRESS" in os.environ:
            ray.init()
        else:
            start_local_ray(home)
        actor = train(args.frames, args.device).cpu()
        ray.shutdown()
    with torch.no_grad(), set_exploration_type("deterministic"):
        lengths = [len(cartpole().rollout(500, actor)) for _ in range(10)]
    print(f"evaluation return: {sum(lengths) / len(lengths):.1f}")


if __name__ == "__main__":
    main()
