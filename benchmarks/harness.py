"""Timing beside peers, and the tables and targets that each benchmark reports."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import dataclasses
import gc
import importlib
import json
import logging
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

CORES = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


@dataclasses.dataclass
class Report:
    tables: list[dict] = dataclasses.field(default_factory=list)
    targets: list[dict] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    file: Path | None = None  # It is rewritten with each result, so a stopped run loses none.
    small: bool = False  # Use tiny sizes. The figures then mean nothing.

    def save(self) -> None:
        if self.file is not None:
            results = {"tables": self.tables, "targets": self.targets, "notes": self.notes}
            write_whole(self.file, json.dumps(results))

    def table(self, title: str, rows: list[dict]) -> None:
        self.tables.append({"title": title, "rows": rows})
        print(f"\n{title}\n\n{markdown(rows)}\n", flush=True)
        self.save()

    def at_least(self, what: str, measured: float, target: float) -> None:
        self._target(what, measured, f"≥ {target:g}", measured / target)

    def at_most(self, what: str, measured: float, target: float) -> None:
        self._target(what, measured, f"≤ {target:g}", target / max(measured, target / 100))

    def _target(self, what: str, measured: float, target: str, margin: float) -> None:
        self.targets.append(dict(what=what, measured=measured, target=target, margin=margin))
        print(f"{'met' if margin >= 1 else 'MISSED'}: {what}: {cell(measured)} ({target})")
        self.save()

    def note(self, text: str) -> None:
        self.notes.append(text)
        print(text)
        self.save()

    def peer(self, name: str) -> Any:
        """An optional peer's module, or None."""
        try:
            return importlib.import_module(name)
        except ImportError:
            self.note(f"{name} was not run: it is not installed.")
            return None


def write_whole(file: Path, text: str) -> None:
    """A reader finds the old text or the new."""
    draft = file.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(file)


def verdicts(targets: list[dict]) -> str:
    return markdown(
        [
            {field: target[field] for field in ("what", "measured", "target")}
            | {"met": "yes" if target["margin"] >= 1 else "**no**"}
            for target in targets
        ]
    )


def cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def markdown(rows: list[dict]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *[map(cell, row.values()) for row in rows]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def turn(runner: Callable[[], Any], calls: int) -> float:
    """Seconds a call."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    if calls > 1:
        runner()  # Untimed: the runner before has left the caches and the heap its way.
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        runner()
    wait()
    return (time.perf_counter() - start) / calls


def race(runners: dict[str, Callable[[], Any]], rounds: int = 9) -> dict[str, float]:
    """Median seconds a call. The runners take turns of about 30 ms, so noise hits them alike."""
    calls = {
        name: max(int(0.03 / min(turn(runner, 1) for _ in range(2))), 1)
        for name, runner in runners.items()
    }
    turns = [{name: turn(runners[name], calls[name]) for name in runners} for _ in range(rounds)]
    return {name: statistics.median(times[name] for times in turns) for name in runners}


def resident(field: str = "VmRSS") -> int:
    """Bytes of this process by Linux's account, after handing back what is free."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak(work: Callable[[], Any]) -> int:
    """The most bytes that ``work`` adds to the resident memory."""
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return resident("VmHWM") - before


def steps(
    lanes: int, length: int, device: str = "cpu", done: float = 0.005, width: int = 17
) -> TensorDict:
    """``[lanes, length]`` steps with observations of ``width`` floats and actions of 6."""
    states = torch.randn(lanes, length + 1, width)
    ended = torch.rand(lanes, length, 1) < done
    after = {
        "observation": states[:, 1:] + ended,
        "reward": torch.randn(lanes, length, 1),
        "done": ended,
        "terminated": ended.clone(),
    }
    entries = {"observation": states[:, :-1].clone(), "action": torch.randn(lanes, length, 6)}
    return TensorDict(entries | {"next": after}, [lanes, length], device, [None, "time"])


def at_rest(data: TensorDict) -> TensorDict:
    """With one observation a lane, so that any of its steps can be written after any other."""
    resting = data["observation"][:, :1].expand_as(data["observation"])
    return data.clone().update(
        {"observation": resting.clone(), "next": {"observation": resting.clone()}}
    )


@contextlib.contextmanager
def all_cores() -> Iterator[None]:
    pinned = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORES)
    try:
        yield
    finally:
        os.sched_setaffinity(0, pinned)


def main(*parts: Callable[[Report, str], None]) -> None:
    """Runs the parts of one benchmark on one thread of one core."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--parts", nargs="+", choices=[part.__name__ for part in parts])
    parser.add_argument("--small", action="store_true", help="tiny sizes, for gpu_*.py")
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error(f"--device {args.device} needs a GPU, and torch sees none")
    importlib.import_module("torchrl")
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    if CORES:
        os.sched_setaffinity(0, {max(CORES)})
    torch.set_num_threads(1)
    report = Report(file=args.json, small=args.small)
    for part in parts:
        if not args.parts or part.__name__ in args.parts:
            torch.manual_seed(0)
            part(report, args.device)
    report.save()
