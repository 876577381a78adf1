"""Chooses each method's settings. All get the same candidates, seeds and rule."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
from scipy import stats

from .training import Result, Run, Settings

CANDIDATES = [
    Settings(2048, 10, 1e-3, 0.2, "drift", 2),
    Settings(2048, 20, 1e-3, 0.3, "linear", 4),
    Settings(1024, 5, 1e-3, 0.2, "drift", 2),
    Settings(1024, 10, 3e-4, 0.2, "drift", 4),
    Settings(1024, 10, 3e-3, 0.2, "linear", 8),
    Settings(1024, 20, 1e-3, 0.2, "linear", 4),
    Settings(512, 5, 1e-3, 0.2, "linear", 2),
    Settings(512, 10, 5e-4, 0.3, "linear", 4),
    Settings(512, 20, 1e-3, 0.1, "drift", 8),
    Settings(256, 5, 5e-4, 0.1, "drift", 4),
]
FINALISTS = 3
# For each family, the seeds of all candidates and then those of the finalists. The report's seeds
# count up from 0. The classic family is one quick task, so it gets more.
SEEDS = {"MuJoCo": (range(1000, 1001), range(1000, 1003))}
SEEDS["classic"] = range(1000, 1002), range(1000, 1006)


def candidates(method: str) -> list[Settings]:
    return [c._replace(kept=1) if method == "none" else c for c in CANDIDATES]


def ranked(results: dict[Run, Result]) -> list[Settings]:
    """Best first, by the return over the second half of a run, standardized within each task."""
    scores: dict[Settings, float] = {}
    for task in dict.fromkeys(run.task for run in results):
        runs = [run for run in results if run.task == task]
        late = [np.array_split(results[run]["returns"], 2)[1].mean() for run in runs]
        for run, score in zip(runs, stats.zscore(late)):
            scores[run.settings] = scores.get(run.settings, 0) + score
    return sorted(scores, key=lambda settings: -scores[settings])


def tune(
    family: str,
    tasks: list[str],
    methods: tuple[str, ...],
    results: Callable[[list[Run]], dict[Run, Result]],
) -> dict[str, Settings]:
    left = {method: candidates(method) for method in methods}
    for seeds in SEEDS[family]:
        pairs = [(method, settings) for method in methods for settings in left[method]]
        jobs = itertools.product(pairs, tasks, seeds)
        found = results([Run(task, *pair, seed) for pair, task, seed in jobs])
        for method in methods:
            own = {run: result for run, result in found.items() if run.method == method}
            left[method] = ranked(own)[:FINALISTS]
    return {method: settings[0] for method, settings in left.items()}
