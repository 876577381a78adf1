"""``GAE`` on a rollout, critic included, beside TorchRL's at each of its settings."""

from __future__ import annotations

from functools import partial

import gymnasium as gym
import torch
from harness import Report, main, race
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import MLP, LSTMModule, ValueOperator, set_recurrent_mode
from torchrl.objectives import value

from torchrl_traj import GAE
from torchrl_traj.gym import VectorCollector


def compare(report: Report, name: str, critic: torch.nn.Module, size: tuple, target: float) -> None:
    """A random policy plays CartPole, while the critic runs along and leaves its states."""
    lanes, length = size
    envs = gym.make_vec("CartPole-v1", lanes, "sync", {"autoreset_mode": "SameStep"})
    toss = TensorDictModule(lambda x: torch.randint(2, x.shape[:1]), ["observation"], ["action"])
    policy = TensorDictSequential(critic, toss)
    data = next(iter(VectorCollector(envs, policy, frames_per_batch=lanes * length, seed=0)))
    data = data.exclude("state_value", "features").to(next(critic.parameters()).device)
    common = {"gamma": 0.99, "lmbda": 0.95, "value_network": critic}
    runners = {"ours": partial(GAE(**common), data.copy())}
    for shifted in (False, True):
        for vectorized in (False, True):
            options = {"shifted": shifted, "vectorized": vectorized, "deactivate_vmap": True}
            stock = value.GAE(**common, **options)
            runners[f"stock, {shifted=}, {vectorized=}"] = partial(stock, data.copy())
    # Sequences see the present weights all along; stock's single steps trust the stored states.
    by_step = "stock, each step from its stored state"
    runners[by_step] = set_recurrent_mode(False)(runners["stock, shifted=False, vectorized=True"])
    with torch.no_grad():  # The weights have not moved, so the stored states are still right.
        checked = critic(data.clone())
        critic(checked["next"])
    expected = value.GAE(gamma=0.99, lmbda=0.95, value_network=None)(checked)["advantage"]
    torch.testing.assert_close(runners["ours"]()["advantage"], expected, atol=1e-3, rtol=1e-3)
    with set_recurrent_mode(True):
        times = race(runners)
    rows = [{"": key, "ms": t * 1e3, "/ ours": t / times["ours"]} for key, t in times.items()]
    report.table(f"GAE of {lanes}×{length} steps with {name}", rows)
    best = min(time for key, time in times.items() if key not in ("ours", by_step))
    report.at_least(f"GAE, {name}, {lanes}×{length}: speed-up", best / times["ours"], target)


def with_an_mlp(report: Report, device: str) -> None:
    for size in ((16, 128), (64, 1024)):
        compare(
            report, "an MLP", ValueOperator(MLP(4, 1, num_cells=[64, 64], device=device)), size, 1.5
        )


def with_an_lstm(report: Report, device: str) -> None:
    lstm = LSTMModule(4, 128, in_key="observation", out_key="features")
    critic = TensorDictSequential(lstm, ValueOperator(torch.nn.Linear(128, 1), ["features"]))
    for size in ((16, 128), (64, 1024)):
        compare(report, "an LSTM", critic.to(device), size, 10)


if __name__ == "__main__":
    main(with_an_mlp, with_an_lstm)
