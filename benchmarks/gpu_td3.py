"""A TD3 iteration whose acting and update are CUDA graphs: with our buffer, FastTD3's, and none.

Writes and draws run between the graphs. Their share of the iteration is the most that capturing
them too could gain.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from buffer import check
from gpu_ppo import ACTIONS, WIDTH, dynamics
from harness import Report, main, race
from tensordict import TensorDict
from torch import Tensor, nn

from torchrl_traj import NStep, TrajectoryBuffer

GAMMA, N = 0.99, 3


class Sizes(NamedTuple):
    lanes: int
    rows: int  # of the ring
    batch: int
    updates: int  # after each step of the simulator
    cells: tuple[int, ...]


SIZES = {
    "small": Sizes(lanes=16, rows=256, batch=256, updates=1, cells=(256, 256)),
    "large": Sizes(lanes=1024, rows=256, batch=32_768, updates=2, cells=(1024, 512, 256)),
}
REHEARSAL = {"tiny": Sizes(lanes=2, rows=4, batch=4, updates=1, cells=(8,))}


def as_graph(work: Callable[[], None], device: str) -> Callable[[], None]:
    """``work`` reads and writes tensors that stay where they are. The CPU just calls it."""
    if device == "cpu":
        return work
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Lazy set-up must have run before the capture.
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def network(*widths: int) -> nn.Sequential:
    layers = [x for pair in pairwise(widths) for x in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def transitions(count: int, device: str) -> TensorDict:
    def zeros(width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(count, width, dtype=dtype, device=device)

    after = {"observation": zeros(WIDTH), "reward": zeros(1), "terminated": zeros(1, torch.bool)}
    entries = {"observation": zeros(WIDTH), "action": zeros(ACTIONS), "next": after}
    return TensorDict(entries, [count], device)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


class Agent:
    """``act`` fills ``step`` from the simulator, and ``update`` learns from ``batch``."""

    def __init__(self, sizes: Sizes, device: str) -> None:
        self.actor = network(WIDTH, *sizes.cells, ACTIONS).append(nn.Tanh()).to(device)
        critics = [network(WIDTH + ACTIONS, *sizes.cells, 1) for _ in range(2)]
        self.critics = nn.ModuleList(critics).to(device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.critic_optimizer, self.actor_optimizer = [
            torch.optim.Adam(module.parameters(), 1e-6, fused=True, capturable=device != "cpu")
            for module in (self.critics, self.actor)
        ]
        self.step, self.batch = transitions(sizes.lanes, device), transitions(sizes.batch, device)
        self.batch["steps_to_next_obs"] = torch.ones(sizes.batch, 1, dtype=torch.int64)
        self.batch["collector", "mask"] = torch.ones(sizes.batch, dtype=torch.bool)
        self.mean_reward = torch.zeros((), device=device)  # of the batch that ``update`` last saw
        self.act, self.update = as_graph(self._act, device), as_graph(self._update, device)

    @torch.no_grad()
    def _act(self) -> None:
        step, after = self.step, self.step["next"]
        step["observation"].copy_(after["observation"] * ~after["terminated"])
        step["action"].copy_(self.actor(step["observation"]) + torch.randn_like(step["action"]) / 9)
        state, reward, ended = dynamics(step["observation"], step["action"])
        after["observation"].copy_(state)
        after["reward"].copy_(reward.unsqueeze(1))
        after["terminated"].copy_(ended.unsqueeze(1))

    def _update(self) -> None:
        batch, after = self.batch, self.batch["next"]
        with torch.no_grad():
            action = self.actor(after["observation"])
            action = (action + (torch.randn_like(action) / 5).clamp(-0.5, 0.5)).clamp(-1, 1)
            later = torch.cat([after["observation"], action], 1)
            value = torch.minimum(*[target(later) for target in self.targets])
            discount = GAMMA ** batch["steps_to_next_obs"] * ~after["terminated"]
            wanted = after["reward"] + discount * value
            self.mean_reward.copy_(after["reward"].mean())
        taken = torch.cat([batch["observation"], batch["action"]], 1)
        error = sum((critic(taken) - wanted).square().mean() for critic in self.critics)
        descend(self.critic_optimizer, error)
        chosen = torch.cat([batch["observation"], self.actor(batch["observation"])], 1)
        descend(self.actor_optimizer, -self.critics[0](chosen).mean())
        with torch.no_grad():
            torch._foreach_lerp_([*self.targets.parameters()], [*self.critics.parameters()], 0.005)


class Replay(NamedTuple):
    write: Callable[[], Any]  # stores the agent's step
    draw: Callable[[], Any]  # fills the agent's batch


def ours(agent: Agent, sizes: Sizes, device: str) -> Replay:
    buffer = TrajectoryBuffer(sizes.lanes * sizes.rows, n_step=NStep(N, GAMMA), device=device)
    for _ in range(sizes.rows + N):
        agent.act()
        buffer.add(agent.step)
    check(buffer, buffer.sample(out=buffer.sample(sizes.batch)))
    return Replay(lambda: buffer.add(agent.step), lambda: buffer.sample(out=agent.batch))


def fast_td3(peer: Any, agent: Agent, sizes: Sizes, device: str) -> Replay:
    buffer = peer.SimpleReplayBuffer(
        sizes.lanes, sizes.rows, WIDTH, ACTIONS, WIDTH, n_steps=N, gamma=GAMMA, device=device
    )
    # Its step is views of ours, so that it pays for no conversion.
    step, after = agent.step, agent.step["next"]
    ended = after["terminated"][:, 0]
    outcome = {"observations": after["observation"], "rewards": after["reward"][:, 0]}
    outcome |= {"dones": ended, "truncations": torch.zeros_like(ended)}
    entries = {"observations": step["observation"], "actions": step["action"], "next": outcome}
    theirs, batch = TensorDict(entries, step.shape, device), agent.batch
    inputs = {
        "observations": batch["observation"],
        "actions": batch["action"],
        ("next", "observations"): batch["next", "observation"],
        ("next", "rewards"): batch["next", "reward"][:, 0],
        ("next", "dones"): batch["next", "terminated"][:, 0],
        ("next", "effective_n_steps"): batch["steps_to_next_obs"][:, 0],
    }
    for _ in range(sizes.rows + N):
        agent.act()
        buffer.extend(theirs)

    def draw() -> None:
        drawn = buffer.sample(sizes.batch // sizes.lanes)
        for key, target in inputs.items():
            target.copy_(drawn[key])

    return Replay(lambda: buffer.extend(theirs), draw)


def iteration_with(agent: Agent, replay: Replay, updates: int) -> Callable[[], None]:
    def iteration() -> None:
        agent.act()
        replay.write()
        for _ in range(updates):
            replay.draw()
            agent.update()

    iteration()
    torch.testing.assert_close(agent.mean_reward, agent.batch["next", "reward"].mean())
    return iteration


def iterations(report: Report, device: str) -> None:
    torch.set_float32_matmul_precision("high")
    peer = report.peer("fast_td3.fast_td3_utils")
    for name, sizes in (REHEARSAL if report.small else SIZES).items():
        # Each has a simulator of its own, so that its buffer gets steps that follow each other.
        agents = {rival: Agent(sizes, device) for rival in ("ours", "no buffer", "FastTD3")}
        replays = {"ours": ours(agents["ours"], sizes, device)}
        replays["no buffer"] = Replay(write=lambda: None, draw=lambda: None)
        if peer is not None:
            replays["FastTD3"] = fast_td3(peer, agents["FastTD3"], sizes, device)
        runners = {x: iteration_with(agents[x], replays[x], sizes.updates) for x in replays}
        assert agents["ours"].mean_reward < 0  # The graph has seen a drawn batch, and not zeros.
        times = race(runners, rounds=1 if report.small else 9)
        title = f"A {name} TD3 iteration: {sizes.lanes} lanes, {sizes.updates}×{sizes.batch} drawn"
        report.table(f"{title}, µs", [{rival: time * 1e6 for rival, time in times.items()}])
        share = 1 - times["no buffer"] / times["ours"]
        report.note(f"torchrl_traj takes {share:.0%} of its {name} TD3 iteration.")
        if peer is not None:
            ratio = times["ours"] / times["FastTD3"]
            report.at_most(f"a {name} TD3 iteration / with FastTD3's buffer", ratio, 1)


if __name__ == "__main__":
    main(iterations)
