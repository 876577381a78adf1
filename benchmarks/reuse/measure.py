"""What the study reports of a method's learning curves, with bootstrap intervals over seeds."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

RESAMPLES = 4000


class Curves(NamedTuple):
    """`steps` is [points]; the others are [seeds, points]."""

    steps: np.ndarray
    returns: np.ndarray
    seconds: np.ndarray

    def resampled(self, generator: np.random.Generator) -> Curves:
        seeds = generator.integers(len(self.returns), size=len(self.returns))
        return Curves(self.steps, self.returns[seeds], self.seconds[seeds])


def final_return(curves: Curves) -> float:
    """The mean over the last tenth of the steps."""
    return curves.returns[:, curves.steps > 0.9 * curves.steps[-1]].mean()


def reach(curves: Curves, target: float) -> tuple[float, float]:
    """The steps and seconds at which the mean curve first meets `target`; infinite if never."""
    mean = curves.returns.mean(0)
    # The tolerance lets a curve meet the mean of its own last point, however that was rounded.
    met = np.flatnonzero(mean >= target - 1e-9 * abs(target))
    if not len(met):
        return np.inf, np.inf
    pair = [max(met[0] - 1, 0), met[0]]
    steps = np.interp(target, mean[pair], curves.steps[pair])
    return steps, np.interp(steps, curves.steps, curves.seconds.mean(0))


def figures(curves: Curves, control: Curves) -> dict[str, float]:
    target = final_return(control)
    steps, seconds = reach(curves, target)
    return {
        "final": final_return(curves),
        "gain": final_return(curves) - target,
        "steps": steps,
        "share": steps / reach(control, target)[0],
        "seconds": seconds,
        "run": curves.seconds[:, -1].mean(),
    }


def estimates(curves: Curves, control: Curves) -> dict[str, tuple[float, float, float]]:
    """Each figure, with its 95% interval. The control is resampled too, so the target varies."""
    generator, draws = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        other = control.resampled(generator)
        draws.append(figures(other if curves is control else curves.resampled(generator), other))
    return {
        # "nearest" interpolates nothing, so a bound may be infinite.
        name: (value, *np.quantile([d[name] for d in draws], [0.025, 0.975], method="nearest"))
        for name, value in figures(curves, control).items()
    }
