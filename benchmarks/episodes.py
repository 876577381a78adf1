"""Whole episodes: the loader's padding and speed, and group advantages beside TorchRL's."""

from __future__ import annotations

import torch
from harness import Report, main, race, steps
from tensordict import TensorDict
from torchrl.objectives.llm import MCAdvantage

from torchrl_traj import GroupAdvantageTransform, TrajectoryBuffer

BATCH_SIZE, GROUP_SIZE = 4096, 8


def log_normal_episodes(count: int) -> list[TensorDict]:
    """Their median length is 55, and one in a hundred is longer than 550."""
    lengths = (4 + torch.randn(count)).exp().clamp(1, BATCH_SIZE).long()
    episodes = steps(1, int(lengths.sum()), done=0)[0].rename(None).split(lengths.tolist())
    for episode in episodes:
        episode["next", "done"][-1] = episode["next", "terminated"][-1] = True
    return list(episodes)


def _epoch(count: int, device: str) -> dict[str, float]:
    buffer = TrajectoryBuffer.from_episodes(log_normal_episodes(count), device=device)
    loader = buffer.loader(BATCH_SIZE, whole_episodes=True)
    batches = list(loader)
    assert sum(int(batch["collector", "mask"].sum()) for batch in batches) == len(buffer)
    rows = [batch["index"][..., 0].reshape(-1) for batch in batches]
    columns = [x.flatten(0, 1) for x in buffer.storage[:].values(True, True)]

    def bare() -> None:
        for index in rows:
            for column in columns:
                column.index_select(0, index)

    times = race({"ours": lambda: sum(1 for _ in loader), "bare": bare})
    return {
        "episodes": count,
        "share of real steps": len(buffer) / sum(map(len, rows)),
        "ms": times["ours"] * 1e3,
        "/ bare": times["ours"] / times["bare"],
    }


def epochs(report: Report, device: str) -> None:
    small, large = rows = [_epoch(count, device) for count in (1024, 10_240)]
    report.table(f"An epoch of whole episodes, with batch_size={BATCH_SIZE}", rows)
    report.at_least("real steps in an epoch of whole episodes", small["share of real steps"], 0.85)
    report.at_most("an epoch of whole episodes / bare", small["/ bare"], 2)
    report.at_most("its time at ten times the episodes", large["ms"] / small["ms"], 12.5)


def group_advantages(report: Report, device: str) -> None:
    count, longest = 4096, 64
    lengths = torch.randint(8, longest + 1, (count, 1))
    mask, done = torch.arange(longest) < lengths, (torch.arange(longest) == lengths - 1)[..., None]
    group = (torch.arange(count) // GROUP_SIZE).unsqueeze(1).repeat(1, longest)
    after = {"reward": torch.randn(count, longest, 1), "done": done}
    batch = TensorDict(group=group, next=after, collector={"mask": mask}, batch_size=mask.shape)
    batch, ours = batch.to(device), GroupAdvantageTransform()
    theirs = MCAdvantage(GROUP_SIZE, prompt_key="group", trajectory_return="sum")
    end_to_end = batch[batch["collector", "mask"]]  # MCAdvantage takes no padding.
    found = ours(batch.copy())["advantage"][batch["collector", "mask"]]
    expected = theirs.inv(end_to_end.copy())["advantage"]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    runners = {
        "ours": lambda: ours(batch.copy()),
        "MCAdvantage": lambda: theirs.inv(end_to_end.copy()),
    }
    times = race(runners, rounds=5)
    report.table("Group advantages of 4,096 episodes, ms", [{n: t * 1e3 for n, t in times.items()}])
    report.at_least(
        "group advantages, speed over MCAdvantage", times["MCAdvantage"] / times["ours"], 10
    )


if __name__ == "__main__":
    main(epochs, group_advantages)
