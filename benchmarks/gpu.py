"""Proves a GPU in under 8 minutes: the CUDA tests, the main example, and the timings.

Each stage is a process of its own, with a limit on its time. The report is rewritten as results
arrive, so a run that is stopped keeps what it has.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import torch
from harness import markdown, verdicts, write_whole

ROOT = Path(__file__).parents[1]
TARGET_RETURN = 475
# The seconds after the start by which each round of stages must have ended.
CHECKS_END = 220
TIMINGS_END = {"gpu_buffer": 280, "gpu_ppo": 325, "gpu_td3": 365, "gpu_estimators": 465}
# The comparison with rsl_rl runs last, where mjlab is installed, if it has this long to compile.
SIMULATOR_SECONDS, SIMULATOR_END = 100, 470


@dataclasses.dataclass
class Stage:
    name: str
    arguments: list[str]  # for Python
    log: Path
    least_return: float | None = None
    outcome: str = "not run"
    seconds: float = 0.0

    @property
    def results(self) -> dict[str, list]:
        file = self.log.with_suffix(".json")
        return json.loads(file.read_text()) if file.exists() else {}

    @property
    def last_line(self) -> str:
        lines = (
            self.log.read_text(errors="replace").strip().splitlines() if self.log.exists() else []
        )
        return lines[-1].strip("= ") if lines else ""

    def judge(self, status: int) -> None:
        found = re.fullmatch(r"evaluation return: (\S+)", self.last_line)
        learned = self.least_return is None or (found and float(found[1]) >= self.least_return)
        self.outcome = "passed" if status == 0 and learned else "FAILED"


class Proof:
    def __init__(self, folder: Path, rehearsal: bool) -> None:
        self.file, self.start, self.environment = (
            folder / "gpu.md",
            time.monotonic(),
            dict(os.environ),
        )
        device = "cpu" if rehearsal else "cuda"
        workers = min(max((os.cpu_count() or 1) - 2, 1), 8)
        tests = ["-m", "pytest", "-q", "-m", "cuda and not slow", "-n", str(workers)]
        example = [
            "examples/ppo_reuse.py",
            "--device",
            device,
            "--picture",
            str(folder / "gpu.png"),
        ]
        if rehearsal:
            self.environment |= {"TRITON_INTERPRET": "1", "TORCHRL_TRAJ_BACKEND": "triton"}
            tests = ["-m", "pytest", "-q", "tests/functional/test_known_answers.py", "-k", "triton"]
            example += ["--frames", "1024", "--epochs", "1"]
        least_return = 0 if rehearsal else TARGET_RETURN
        self.checks = [
            Stage("the CUDA tests", tests, folder / "gpu_tests.log"),
            Stage("the main example", example, folder / "gpu_example.log", least_return),
        ]
        self.timings = []
        for name in TIMINGS_END:
            arguments = [
                f"benchmarks/{name}.py",
                "--device",
                device,
                "--json",
                f"{folder / name}.json",
            ]
            self.timings.append(
                Stage(name, arguments + ["--small"] * rehearsal, folder / f"{name}.log")
            )
        options = ["--device", device, "--json", str(folder / "simulator.json")]
        options += ["--parts", "times_alone", *["--small"] * rehearsal]
        self.simulator = Stage(
            "beside rsl_rl", ["benchmarks/simulator.py", *options], folder / "simulator.log"
        )
        self.stages = [*self.checks, *self.timings, self.simulator]
        for stage in self.stages:  # Those of an earlier run.
            stage.log.unlink(missing_ok=True)
            stage.log.with_suffix(".json").unlink(missing_ok=True)
        versions = [
            f"{x} {version(x)}"
            for x in ("torch", "triton", "torchrl", "tensordict", "torchrl_traj")
        ]
        gpu = "No GPU: a rehearsal, whose figures mean nothing"
        if not rehearsal:
            gpu = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
        self.heading = f"# {gpu}\n\nPython {platform.python_version()}, {', '.join(versions)}"

    def run(self, stages: list[Stage], end: float) -> None:
        """Runs stages side by side, until so many seconds after the start."""
        began, running = time.monotonic(), []
        try:
            for stage in stages:
                print(f"Running {stage.name}; see {stage.log}", flush=True)
                stage.outcome = "stopped"  # unless it ends by itself
                with stage.log.open("w") as log:
                    process = subprocess.Popen(
                        [sys.executable, *stage.arguments], cwd=ROOT, env=self.environment,
                        stdout=log, stderr=subprocess.STDOUT, start_new_session=True,
                    )  # fmt: skip
                running.append((stage, process))
            while running and time.monotonic() < self.start + end:
                self.write()
                time.sleep(1)
                for stage, process in list(running):
                    stage.seconds = time.monotonic() - began
                    if process.poll() is not None:
                        stage.judge(process.returncode)
                        running.remove((stage, process))
            for stage, _ in running:
                stage.outcome = "OUT OF TIME"
        finally:
            for _, process in running:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with pytest's workers
                process.wait()
            self.write()

    def write(self) -> None:
        rows = [
            {"stage": x.name, "outcome": x.outcome, "seconds": round(x.seconds)}
            for x in self.stages
        ]
        sections = [self.heading, markdown(rows)]
        sections += [
            f"{x.name}: {x.last_line}"
            for x in self.stages
            if x in self.checks or x.outcome == "FAILED"
        ]
        results = [stage.results for stage in (*self.timings, self.simulator)]
        targets, notes, tables = [
            [entry for found in results for entry in found.get(kind, [])]
            for kind in ("targets", "notes", "tables")
        ]
        sections += [verdicts(targets)] if targets else []
        sections += dict.fromkeys(notes)
        sections += [f"{table['title']}\n\n{markdown(table['rows'])}" for table in tables]
        write_whole(self.file, "\n\n".join(sections) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument(
        "--rehearsal", action="store_true", help="run small, in Triton's interpreter"
    )
    args = parser.parse_args()
    if not (args.rehearsal or torch.cuda.is_available()):
        sys.exit(f"There is no GPU to prove: torch {torch.__version__} sees none.")
    args.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    proof = Proof(args.out.resolve(), args.rehearsal)
    with contextlib.suppress(KeyboardInterrupt):
        proof.run(proof.checks, CHECKS_END)
        for stage in proof.timings:  # one at a time, with nothing else on the GPU
            proof.run([stage], TIMINGS_END[stage.name])
        if importlib.util.find_spec("mjlab") is None:
            proof.simulator.outcome = "left out: mjlab is not installed"
        elif time.monotonic() - proof.start > SIMULATOR_END - SIMULATOR_SECONDS:
            proof.simulator.outcome = "left out: too little time was left"
        else:
            proof.run([proof.simulator], SIMULATOR_END)
        proof.write()
    print(f"\n{proof.file.read_text()}\nThis report is {proof.file}.")
    sys.exit(not all(stage.outcome.startswith(("passed", "left out")) for stage in proof.stages))


if __name__ == "__main__":
    main()
