"""Does reuse reach tuned PPO's return in fewer steps? Tunes each method, then reports on new seeds.

python benchmarks/learning.py

It needs the `study` extra, and a C++ compiler for torch.compile.
Run it again after an interruption, or with more seeds: finished runs are kept under --out.
They are found by their settings alone, so use another --out after changing the code.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from harness import markdown
from reuse import report
from reuse.ledger import Ledger
from reuse.measure import Curves
from reuse.tasks import TASKS
from reuse.training import METHODS, Result, Run
from reuse.tuning import SEEDS, tune


def curves(results: list[Result]) -> Curves:
    returns, seconds = (np.array([r[name] for r in results]) for name in ("returns", "seconds"))
    return Curves(np.array(results[0]["steps"]), returns, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=8, help="how many to report on")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    if not 2 <= args.seeds <= min(first.start for first, _ in SEEDS.values()):
        parser.error("--seeds must be at least 2, and stop short of the tuning seeds")
    ledger = Ledger(args.out / "learning", args.workers)

    chosen = {}
    for family in dict.fromkeys(TASKS[task].family for task in args.tasks):
        tasks = [task for task in dict.fromkeys(args.tasks) if TASKS[task].family == family]
        for method, settings in tune(family, tasks, METHODS, ledger.results).items():
            chosen[family, method] = settings
    tuned = markdown(report.setting_rows(chosen))
    print(tuned, flush=True)

    arms = {}
    for task in args.tasks:
        best = {method: chosen[TASKS[task].family, method] for method in METHODS}
        arms[task] = {method: Run(task, method, best[method], 0) for method in METHODS}
        arms[task]["topk, GAE"] = Run(task, "topk", best["topk"]._replace(estimator="gae"), 0)
    # Seed by seed, so that a slow spell of the machine falls on every method alike.
    seeds, runs = range(args.seeds), [run for own in arms.values() for run in own.values()]
    found = ledger.results([run._replace(seed=seed) for seed in seeds for run in runs])
    study = {
        task: {
            arm: curves([found[run._replace(seed=s)] for s in seeds]) for arm, run in own.items()
        }
        for task, own in arms.items()
    }

    results = markdown(report.result_rows(study))
    print(results)
    (args.out / "learning.md").write_text(f"{tuned}\n\n{results}\n")
    report.picture(study).savefig(args.out / "learning.png", dpi=90)


if __name__ == "__main__":
    main()
