"""A picture of lanes against time."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torchrl_traj._checks import missing_extra, whole
from torchrl_traj.buffer._view import View
from torchrl_traj.inspection._subject import examine, is_empty
from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._keys import Key, Keys, as_path, path_of, require, show
from torchrl_traj.ring._scores import NothingToDraw, candidates
from torchrl_traj.samplers._topk import TopKAdvantageSampler, top_steps


class _Picture(NamedTuple):
    """``[lanes, columns]`` arrays; the columns are a buffer's physical rows, or else time."""

    label: str
    values: np.ndarray
    layers: dict[str, np.ndarray]
    head: int | None


def plot(
    data: Any,
    key: Key | None = None,
    *,
    k: int | None = None,
    ax: Any = None,
    keys: Keys | None = None,
) -> Any:
    """Draws lanes against time, with terminations, truncations, padding and the top-K steps.

    A buffer is drawn in physical order, with its write head. Needs the ``plot`` extra.

    Args:
        data: a ``[B, T]`` rollout, a replay buffer over a tensor storage, or a ``Recorder``.
        key: the entry that colours each step, averaged over its trailing dims. By default the
            advantage, or else the reward.
        k: mark the k steps of greatest ``|advantage|``. By default, mark what the buffer's
            ``TopKAdvantageSampler`` selects, if it has one.
        ax: matplotlib axes to draw on; by default those of a new pyplot figure.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

    Returns:
        The matplotlib figure.

    Example:
        >>> plot(rollout(lanes=2, steps=8), "observation").axes[0].get_xlabel()
        'time'
    """
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise missing_extra("plot", "matplotlib", "plot") from error
    if is_empty(data):
        raise ValueError(f"There is nothing to plot: the {type(data).__name__} is empty.")
    picture = examine(
        data, keys, partial(_picture, key=key, k=None if k is None else whole("k", k))
    )
    if ax is None:
        height = min(1.9 + 0.22 * len(picture.values), 8)
        ax = pyplot.subplots(figsize=(10, height), layout="constrained")[1]
    _draw(ax, picture)
    return ax.figure


def _picture(view: View, key: Key | None, k: int | None) -> _Picture:
    ring, span = view.ring, view.ring.span()
    path = path_of(ring.keys, "advantage") if key is None else as_path(key)
    if key is None and not ring.columns.has(path):
        path = require(ring.keys, "reward", ring.columns.has)
    if path not in view.reader.paths:
        raise KeyError(
            f"The data has no {show(path)}, only {', '.join(map(show, view.reader.paths))}."
        )
    values = torch.cat(
        [
            view.reader.read(ring, steps, [path])[path].reshape(len(steps), -1).float().mean(1)
            for steps in torch.arange(ring.size, device=ring.device).split(4096)
        ]
    )
    layers = {
        "padding": ~span.mask,
        "terminated": span.terminated & span.mask,
        "truncated": span.done & ~span.terminated & span.mask,
        "top-K": _selection(view, k),
    }
    layers["unscored or NaN"] = values.isnan() & span.mask.reshape(-1)

    def laid_out(x: torch.Tensor, fill: float) -> np.ndarray:
        grid = torch.full((ring.rows * ring.lanes,), fill, dtype=x.dtype)
        grid[ring.cells(torch.arange(ring.size))] = x.reshape(-1).cpu()
        return grid.view(ring.rows, ring.lanes)[: ring.oldest + ring.length].T.numpy()

    values = values.where(span.mask.reshape(-1), float("nan"))
    end = ring.oldest + ring.length
    head = None if view.storage is None else end if end <= ring.rows else end - ring.rows
    arrays = {name: laid_out(x, False) for name, x in layers.items()}
    return _Picture(show(path), laid_out(values, float("nan")), arrays, head)


def _selection(view: View, k: int | None) -> torch.Tensor:
    ring, storage = view.ring, view.storage
    chosen = torch.zeros(ring.size, dtype=torch.bool, device=ring.device)
    samplers = [] if storage is None else _torchrl.samplers(storage)
    sampler = next((s for s in samplers if isinstance(s, TopKAdvantageSampler)), None)
    try:
        if k is not None:
            allowed = ring.usable() if storage is None else candidates(storage, ring, "skip")
            chosen[top_steps(ring, allowed, k)] = True
        elif sampler is not None and ring.columns.has(path_of(ring.keys, "advantage")):
            chosen[sampler._select(storage, ring)] = True
    except NothingToDraw:  # Then nothing is selected, and the unscored steps show why.
        pass
    return chosen


def _draw(ax: Any, picture: _Picture) -> None:
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    values, layers = picture.values, picture.layers
    finite = values[np.isfinite(values)]
    colours: dict[str, Any] = {"cmap": "YlGn"}
    if finite.size and finite.min() < 0 < finite.max():
        limit = np.quantile(np.abs(finite), 0.99) or np.abs(finite).max()
        colours = {"cmap": "coolwarm", "vmin": -limit, "vmax": limit}
    cells: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
    ax.figure.colorbar(ax.imshow(values, **colours, **cells), ax=ax, label=picture.label, pad=0.01)

    handles = []
    for name, colour in (("padding", "0.35"), ("unscored or NaN", "khaki")):
        if layers[name].any():
            ax.imshow(
                np.ma.masked_equal(layers[name], False), cmap=ListedColormap([colour]), **cells
            )
            handles.append(Patch(color=colour, label=name))
    size = float(np.clip(500 / max(values.shape), 1.5, 7))
    for name, marker, scale, fill in (
        ("top-K", ".", 0.7, "black"),
        ("terminated", "X", 1.5, "white"),
        ("truncated", ">", 1.5, "gold"),
    ):
        lanes, columns = np.nonzero(layers[name])
        if len(lanes):
            style = {"markersize": size * scale, "markerfacecolor": fill, "markeredgewidth": 0.7}
            handles += ax.plot(columns, lanes, marker, color="black", label=name, **style)
    if picture.head is not None:
        line = ax.axvline(
            picture.head - 0.5, color="green", linewidth=2.5, label="write head", clip_on=False
        )
        handles.append(line)
    ax.set(xlabel="time" if picture.head is None else "physical row", ylabel="lane")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if handles:
        ax.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False)
