"""The study's tables and picture."""

from __future__ import annotations

import math

from matplotlib.figure import Figure
from scipy import stats

from .measure import Curves, estimates, final_return
from .training import Settings

CONTROL = "none"
# For each column: the figure, its divisor and its format.
COLUMNS = {
    "final return": ("final", 1, ",.0f"),
    "over the control": ("gain", 1, "+,.0f"),
    "thousand steps to the target": ("steps", 1000, ".0f"),
    "share of the control's": ("share", 1, ".2f"),
    "seconds to the target": ("seconds", 1, ".1f"),
    "seconds a run": ("run", 1, ".1f"),
}


def cell(estimate: tuple[float, float, float], divisor: float, form: str) -> str:
    texts = ["never" if math.isinf(x) else format(x / divisor, form) for x in estimate]
    return "{} ({} to {})".format(*texts).replace("-", "−")


def result_rows(study: dict[str, dict[str, Curves]]) -> list[dict]:
    rows = []
    for task, arms in study.items():
        for arm, curves in arms.items():
            found, row = estimates(curves, arms[CONTROL]), {"task": task, "method": arm}
            for title, (name, *how) in COLUMNS.items():
                against_itself = arm == CONTROL and name in ("gain", "share")
                row[title] = "" if against_itself else cell(found[name], *how)
            rows.append(row)
    return rows


def setting_rows(chosen: dict[tuple[str, str], Settings]) -> list[dict]:
    rows = []
    for (family, method), settings in chosen.items():
        rows.append({"tasks": family, "method": method, **settings._asdict()})
        del rows[-1]["estimator"]  # It is not tuned.
    return rows


def picture(study: dict[str, dict[str, Curves]]) -> Figure:
    figure = Figure(figsize=(3.4 * len(study), 3.2), layout="constrained")
    for axes, (task, arms) in zip(figure.subplots(1, len(study), squeeze=False)[0], study.items()):
        for arm, (steps, returns, _) in arms.items():
            mean = returns.mean(0)
            half = stats.t.ppf(0.975, len(returns) - 1) * stats.sem(returns)
            axes.plot(steps / 1000, mean, label=arm)
            axes.fill_between(steps / 1000, mean - half, mean + half, alpha=0.12)
        axes.axhline(final_return(arms[CONTROL]), color="black", linestyle=":", linewidth=1)
        axes.set(title=task, xlabel="thousands of steps")
    figure.axes[0].set_ylabel("training return")
    figure.axes[-1].legend()
    return figure
