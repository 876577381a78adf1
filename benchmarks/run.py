"""Runs every benchmark in a process of its own, and writes a table, JSON and a picture."""

from __future__ import annotations

import argparse
import json
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from harness import markdown, verdicts
from matplotlib.figure import Figure

NAMES = ["estimators", "buffer", "training", "sampling", "windows"]
NAMES += ["sequences", "priorities", "intake", "scaling", "gpu_work", "cold_start"]
NAMES += ["whole_runs", "online", "advantages", "goals", "demonstrations", "offline"]
NAMES += ["readers", "episodes", "checkpoints"]


def hardware(device: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    parts = [names[0] if names else platform.processor(), torch.backends.cpu.get_cpu_capability()]
    parts += [torch.cuda.get_device_name(device)] if device != "cpu" else []
    parts += [f"{name} {version(name)}" for name in ("torch", "torchrl", "numba")]
    return ", ".join(parts)


def draw(targets: list[dict], file: Path) -> None:
    figure = Figure(figsize=(10, 1 + 0.26 * len(targets)), layout="constrained")
    axes, margins = figure.subplots(), [target["margin"] for target in targets]
    bars = axes.barh(
        [target["what"] for target in targets],
        [margin - 1 for margin in margins],
        left=1,
        color=["tab:blue" if margin >= 1 else "tab:red" for margin in margins],
    )
    labels = [f" {target['measured']:.4g} ({target['target']}) " for target in targets]
    axes.bar_label(bars, labels, fontsize=8)
    axes.axvline(1, color="black")
    axes.set(xscale="log", xlim=(min(*margins, 1) / 3, max(margins) * 5))
    axes.set(xlabel="times better than the target", ylim=(len(targets), -1))
    axes.tick_params(labelsize=8)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--learning", action="store_true", help="also learning.py, which is slow")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    def run(name: str, *options: object) -> None:
        script = Path(__file__).with_name(f"{name}.py")
        if subprocess.run([sys.executable, script, *map(str, options)]).returncode:
            sys.exit(f"{script.name} failed.")

    merged: dict = {"tables": [], "targets": [], "notes": []}
    for name in args.only:
        file = args.out / f"{name}.json"
        run(name, "--device", args.device, "--json", file)
        for field, entries in json.loads(file.read_text()).items():
            merged[field] += entries
        file.unlink()
    merged["hardware"] = hardware(args.device)
    summary = verdicts(merged["targets"])
    sections = [merged["hardware"], summary, *merged["notes"]]
    sections += [f"{table['title']}\n\n{markdown(table['rows'])}" for table in merged["tables"]]
    (args.out / "benchmarks.md").write_text("\n\n".join(sections) + "\n")
    (args.out / "benchmarks.json").write_text(json.dumps(merged, indent=1))
    draw(merged["targets"], args.out / "benchmarks.png")
    print(f"\n{summary}\n\nWrote benchmarks.md, .json and .png in {args.out}.")
    if args.learning:
        run("learning", "--out", args.out)


if __name__ == "__main__":
    main()
