"""A policy with a camera, from demonstrations on a disk to its score in the environment.

A dot must move to a target that only the camera shows. The frames lie in image files, and a step
holds its frame's number. The workers of a DataLoader read windows of steps, and decode the frames.

python examples/camera_policy.py
python examples/camera_policy.py --blind   # a control: the policy gets no images
python examples/camera_policy.py --lerobot pusht/   # your own dataset; it needs the read extra
"""

from __future__ import annotations

import argparse
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.utils.data import DataLoader

from torchrl_traj import TrajectoryBuffer, episode_table, read, statistics

PIXELS, SPEED, REACHED, TIME_LIMIT = 24, 0.06, 0.06, 40
SEEN, PLANNED = [-1, 0], range(8)  # It sees two frames, and plans eight actions.
STATE = "observation.state"  # LeRobot's name for what a robot senses of itself
EXECUTED = 4  # It takes so many of them, and then looks again.


class Reach:
    """Several environments at once. The dot and its target lie in the unit square."""

    def __init__(self, count: int, generator: torch.Generator) -> None:
        self.position, self.target = 0.1 + 0.8 * torch.rand(2, count, 2, generator=generator)

    def render(self) -> Tensor:
        """``[count, height, width, 3]`` bytes: a red dot, and a green target."""
        axis = torch.linspace(0, 1, PIXELS)
        pixels = torch.stack(torch.meshgrid(axis, axis, indexing="ij"), -1)
        red, green = [
            (-((pixels - centre[:, None, None]) / 0.08).square().sum(-1)).exp()
            for centre in (self.position, self.target)
        ]
        return (255 * torch.stack([red, green, torch.zeros_like(red)], -1)).byte()

    def step(self, action: Tensor) -> Tensor:
        """Returns whether each dot has reached its target."""
        self.position = (self.position + action.clamp(-SPEED, SPEED)).clamp(0, 1)
        return (self.position - self.target).norm(dim=-1) < REACHED


def demonstrations(count: int, frames: Path, generator: torch.Generator) -> Iterator[dict]:
    """A shaky expert's episodes. It writes the frames into files."""
    number = 0
    for _ in range(count):
        env, episode = Reach(1, generator), {STATE: [], "action": [], "frame": []}
        for _ in range(TIME_LIMIT):
            Image.fromarray(env.render()[0].numpy()).save(frames / f"{number}.png")
            way = env.target - env.position
            action = SPEED * (way / way.norm() + 0.2 * torch.randn(2, generator=generator))
            episode[STATE].append(env.position[0])
            episode["action"].append(action[0])
            episode["frame"].append(number)
            number += 1
            if env.step(action):
                break
        yield episode


class Decode:
    """A transform that turns a window of frame numbers into images. It runs in the workers."""

    def __init__(self, frames: Path) -> None:
        self.frames = frames

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        numbers, places = batch["frame_window"].unique(return_inverse=True)
        images = [Image.open(self.frames / f"{number}.png") for number in numbers.tolist()]
        return batch.set("images", torch.from_numpy(np.stack(images)).movedim(-1, 1)[places])


class Shrink:
    """A transform that decodes LeRobot's cameras, and stacks them at the policy's image size."""

    def __init__(self, cameras: Callable[[TensorDictBase], TensorDictBase]) -> None:
        self.cameras = cameras

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        batch, images = self.cameras(batch), []
        for name in self.cameras.out_keys:
            frames = batch.pop(name).flatten(1, 2).float()
            images.append(nn.functional.adaptive_avg_pool2d(frames, PIXELS))
        return batch.set("images", torch.cat(images, 1))


def own_demonstrations(count: int, folder: Path, generator: torch.Generator) -> TrajectoryBuffer:
    """Records the expert into a folder, and opens the steps there."""
    frames, steps = folder / "frames", folder / "steps"
    frames.mkdir()
    recorded = demonstrations(count, frames, generator)
    TrajectoryBuffer.from_episodes(recorded, next_keys=()).dumps(steps)
    offsets = {"frame": SEEN, "action": PLANNED}
    return TrajectoryBuffer.open(steps, offsets=offsets, transform=Decode(frames))


def lerobot_demonstrations(root: Path) -> TrajectoryBuffer:
    robot = read.lerobot(root)
    transform = Shrink(robot.cameras(offsets=SEEN))
    return TrajectoryBuffer.from_episodes(
        robot, next_keys=(), offsets={"action": PLANNED}, transform=transform
    )


class Scale(nn.Module):
    """Maps an entry's low and high quantile to -1 and 1."""

    def __init__(self, quantiles: Tensor) -> None:
        super().__init__()
        low, high = quantiles
        self.centre = nn.Buffer((low + high) / 2)
        self.radius = nn.Buffer(((high - low) / 2).clamp(min=1e-6))  # It may never change.

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.radius

    def inverse(self, x: Tensor) -> Tensor:
        return x * self.radius + self.centre


class Policy(nn.Module):
    """Gives a chunk of scaled actions."""

    def __init__(self, stats: TensorDictBase, channels: int, blind: bool) -> None:
        super().__init__()
        self.blind = blind
        self.scale_position = Scale(stats[STATE, "quantiles"])
        self.scale_action = Scale(stats["action", "quantiles"])
        self.eyes = nn.Sequential(
            nn.Conv2d(channels, 16, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * (PIXELS // 2) ** 2, 64),
        )
        states, actions = len(stats[STATE, "mean"]), len(stats["action", "mean"])
        self.head = nn.Sequential(
            nn.Linear(64 + states, 128), nn.ReLU(), nn.Linear(128, len(PLANNED) * actions)
        )

    def forward(self, position: Tensor, images: Tensor) -> Tensor:
        channels = images.flatten(1, -3) / 255
        seen = self.eyes(torch.zeros_like(channels) if self.blind else channels)
        chunk = self.head(torch.cat([seen, self.scale_position(position).float()], 1))
        return chunk.unflatten(1, (len(PLANNED), -1))


def loss_of(policy: Policy, batch: TensorDictBase) -> Tensor:
    chunk = policy(batch[STATE], batch["images"])
    errors = (chunk - policy.scale_action(batch["action_window"])).square()
    return errors[batch["action_window_mask"]].mean()  # The mask is False past an episode's end.


@torch.no_grad()
def evaluate(policy: Policy, count: int = 200) -> float:
    """The share of new episodes in which the dot reaches its target."""
    env = Reach(count, torch.Generator().manual_seed(10**6))
    frames = [env.render()] * 2  # As in training, a window is held to the episode's first step.
    reached = torch.zeros(count, dtype=torch.bool)
    for _ in range(TIME_LIMIT // EXECUTED):
        images = torch.stack(frames[-2:], 1).movedim(-1, 2)
        chunk = policy.scale_action.inverse(policy(env.position, images))
        for action in chunk[:, :EXECUTED].unbind(1):
            reached |= env.step(action)
            frames.append(env.render())
    return reached.float().mean().item()


def loader(buffer: TrajectoryBuffer, **options: object) -> DataLoader:
    dataset = buffer.dataset()
    return DataLoader(dataset, collate_fn=dataset.collate, **options)


def run(arguments: list[str] | None = None) -> tuple[float, float | None]:
    """Returns the validation loss and, on the dot's task, the share of targets reached."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lerobot", type=Path, help="the folder of a dataset to train on")
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--blind", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    generator = torch.manual_seed(args.seed)

    with tempfile.TemporaryDirectory() as folder:
        if args.lerobot:
            buffer = lerobot_demonstrations(args.lerobot)
        else:
            buffer = own_demonstrations(args.episodes, Path(folder), generator)
        count = len(episode_table(buffer))
        held_out = torch.randperm(count) < max(count // 10, 1)
        training, validation = buffer.subset(~held_out), buffer.subset(held_out)

        stats = statistics(training, STATE, "action", quantiles=(0.01, 0.99))
        channels = training.dataset()[0]["images"].shape[:-2].numel()
        policy = Policy(stats, channels, args.blind)
        optimizer = torch.optim.Adam(policy.parameters(), 2e-3)
        workers = {"num_workers": args.workers, "persistent_workers": args.workers > 0}
        batches = loader(training, batch_size=64, shuffle=True, **workers)
        for _ in range(args.epochs):
            for batch in batches:
                optimizer.zero_grad()
                loss_of(policy, batch).backward()
                optimizer.step()
        with torch.no_grad():
            losses = [loss_of(policy, x) * len(x) for x in loader(validation, batch_size=256)]
    return sum(losses).item() / len(validation), None if args.lerobot else evaluate(policy)


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    validation_loss, success = run()
    print(f"validation loss: {validation_loss:.3f}")
    if success is not None:
        print(f"targets reached: {success:.0%}")
