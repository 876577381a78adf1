"""Carries out runs in parallel, and keeps each result in a file, so that a study can resume."""

from __future__ import annotations

import functools
import json
import logging
import multiprocessing
from pathlib import Path

import torch

from .training import Result, Run, Settings, train


@functools.cache
def warm_up(task: str, method: str) -> None:
    """Compiles what a run needs, which would otherwise count in a worker's first run alone."""
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    train(Run(task, method, Settings(256, 1, 1e-3, 0.2, "drift", 2), seed=0), steps=1024)


class Ledger:
    def __init__(self, folder: Path, workers: int) -> None:
        self.folder, self.workers = folder, workers
        folder.mkdir(parents=True, exist_ok=True)

    def path(self, run: Run) -> Path:
        name = "_".join(map(str, (run.task, run.method, *run.settings, run.seed)))
        return self.folder / f"{name}.json"

    def carry_out(self, run: Run) -> str:
        warm_up(run.task, run.method)
        # A file takes its name only when it is whole.
        draft = self.path(run).with_suffix(".part")
        draft.write_text(json.dumps(train(run)))
        return draft.replace(self.path(run)).stem

    def results(self, runs: list[Run]) -> dict[Run, Result]:
        missing = [run for run in dict.fromkeys(runs) if not self.path(run).exists()]
        if missing:
            with multiprocessing.get_context("spawn").Pool(self.workers) as pool:
                for done, name in enumerate(pool.imap_unordered(self.carry_out, missing), 1):
                    print(f"{done}/{len(missing)} {name}", flush=True)
                pool.close()
                pool.join()
        return {run: json.loads(self.path(run).read_text()) for run in runs}
