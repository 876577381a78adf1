"""Does reuse help? The PPO example with each mode, at equal environment steps and equal updates.

python benchmarks/learning.py --seeds 8
"""

from __future__ import annotations

import argparse
import itertools
import json
import logging
import multiprocessing
import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import stats

sys.path.append(str(Path(__file__).parents[1]))

from examples import ppo_reuse

MODES = ("none", "random", "topk")
TASKS = {
    "CartPole": "--env CartPole-v1 --frames 30000",
    "Acrobot": "--env Acrobot-v1 --frames 40000",
    "Pendulum": "--env Pendulum-v1 --gamma 0.9 --frames 80000",
    "Pendulum, 16 epochs": "--env Pendulum-v1 --gamma 0.9 --frames 50000 --epochs 16",
    "FrozenLake 8x8": "--env FrozenLake8x8-v1 --frames 100000",
}


def run(job: tuple[str, str, int]) -> dict:
    """The mean return of the episodes that ended in each rollout, and the final evaluation."""
    task, mode, seed = job
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    args = ppo_reuse.parse([*TASKS[task].split(), "--reuse", mode, "--seed", str(seed)])
    actor, episodes = ppo_reuse.train(args, progress=False)
    frames, returns = np.array(episodes).T
    size = ppo_reuse.ENVS * ppo_reuse.STEPS
    grid, seen = np.arange(size, args.frames + size, size), np.unique(frames)
    curve = np.interp(grid, seen, [returns[frames == at].mean() for at in seen])
    return {
        "task": task,
        "mode": mode,
        "seed": seed,
        "frames": grid.tolist(),
        "curve": curve.tolist(),
        "average": curve.mean(),
        "final": ppo_reuse.evaluate(actor, args),
    }


def interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over seeds, and the half-width of its 95% Student interval."""
    return values.mean(0), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def report(runs: list[dict], folder: Path) -> None:
    def column(task: str, mode: str, field: str) -> np.ndarray:
        return np.array([r[field] for r in runs if (r["task"], r["mode"]) == (task, mode)])

    tasks = list(dict.fromkeys(r["task"] for r in runs))
    lines = [f"| task | return | {' | '.join(MODES)} |", "|---|---|---|---|---|"]
    for task, field in itertools.product(tasks, ("average", "final")):
        cells = ["{:.3g} ± {:.2g}".format(*interval(column(task, m, field))) for m in MODES]
        lines.append(f"| {task} | {field} | {' | '.join(cells)} |")
    print(*lines, sep="\n")
    (folder / "learning.md").write_text("\n".join(lines) + "\n")

    figure = Figure(figsize=(3 * len(tasks), 3), layout="constrained")
    for axes, task in zip(figure.subplots(1, len(tasks), squeeze=False)[0], tasks):
        for mode in MODES:
            frames = column(task, mode, "frames")[0] / 1000
            mean, half = interval(column(task, mode, "curve"))
            axes.plot(frames, mean, label=mode)
            axes.fill_between(frames, mean - half, mean + half, alpha=0.2)
        axes.set(title=task, xlabel="thousands of steps")
    figure.axes[0].set_ylabel("training return")
    figure.axes[0].legend()
    figure.savefig(folder / "learning.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("an interval needs at least 2 seeds")
    args.out.mkdir(parents=True, exist_ok=True)
    jobs = list(itertools.product(args.tasks, MODES, range(args.seeds)))
    runs = []
    with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
        for result in pool.imap(run, jobs):
            runs.append(result)
            print(f"{len(runs)}/{len(jobs)}", *jobs[len(runs) - 1], result["final"], flush=True)
    (args.out / "learning.json").write_text(json.dumps(runs))
    report(runs, args.out)


if __name__ == "__main__":
    main()
