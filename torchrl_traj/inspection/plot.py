"""``plot``, which draws a rollout or a buffer as an image of lanes (environments) against time."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from torchrl_traj.checks import integer, missing_extra
from torchrl_traj.keys import Key, Keys, as_path, path_of, require, show
from torchrl_traj.samplers.topk import TopKAdvantageSampler, selected_by, top_steps
from torchrl_traj.store.base import NothingToDraw, drawable_steps
from torchrl_traj.store.view import View
from torchrl_traj.subject import Subject, examine, is_empty

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class _Picture(NamedTuple):
    """The data to draw, as ``[lanes, columns]`` arrays.

    The columns are the rows of a buffer's storage, or the time steps of a rollout.

    Attributes:
        label: the name of the entry that colours the steps.
        values: that entry's mean at each step. It is NaN on padding.
        layers: a bool array for each kind of marker, by its label in the legend.
        head: the column before which the write head is drawn. None for a rollout.
    """

    label: str
    values: np.ndarray
    layers: dict[str, np.ndarray]
    head: int | None


def plot(
    data: Subject,
    key: Key | None = None,
    *,
    k: int | None = None,
    ax: Axes | None = None,
    keys: Keys | None = None,
) -> Figure:
    """Draws lanes against time, and marks terminations, truncations, padding and the top-K steps.

    A buffer is drawn in the order of its storage, with a line at the write head, which separates
    the newest steps from the oldest. This function needs matplotlib, which the ``plot`` extra
    installs.

    Args:
        data: a ``[B, T]`` rollout, a replay buffer over a tensor storage, or a ``Recorder``.
        key: the entry that colours each step, averaged over its trailing dims. The default is the
            advantage or, if the data has none, the reward.
        k: the number of steps to mark, chosen by greatest absolute advantage. By default, the steps
            that the buffer's ``TopKAdvantageSampler`` selects are marked, if it has one.
        ax: the matplotlib axes to draw on. By default, a new pyplot figure is made.
        keys: the names of the data's entries. By default, a ``TrajectoryBuffer``'s own are used.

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
        data, keys, partial(_picture, key=key, k=None if k is None else integer("k", k))
    )
    if ax is None:
        height = min(1.9 + 0.22 * len(picture.values), 8)
        ax = pyplot.subplots(figsize=(10, height), layout="constrained")[1]
    _draw(ax, picture)
    return ax.figure  # type: ignore[return-value]


def _picture(view: View, key: Key | None, k: int | None) -> _Picture:
    ring, links = view.ring, view.ring.links()
    path = path_of(ring.keys, "advantage") if key is None else as_path(key)
    if key is None and not ring.table.has(path):
        path = require(ring.keys, "reward", ring.table.has)
    if path not in ring.table.paths:
        raise KeyError(
            f"The data has no {show(path)}, only {', '.join(map(show, ring.table.paths))}."
        )
    values = torch.cat(
        [
            ring.read(steps, [path])[path].reshape(len(steps), -1).float().mean(1)
            for steps in torch.arange(ring.size, device=ring.device).split(4096)
        ]
    )
    layers = {
        "padding": ~links.mask,
        "terminated": links.terminated & links.mask,
        "truncated": links.done & ~links.terminated & links.mask,
        "top-K": _selection(view, k),
    }
    layers["unscored or NaN"] = values.isnan() & links.mask.reshape(-1)

    def laid_out(x: torch.Tensor, fill: float) -> np.ndarray:
        grid = torch.full((ring.table.rows * ring.lanes,), fill, dtype=x.dtype)
        grid[ring.cells(torch.arange(ring.size))] = x.reshape(-1).cpu()
        return grid.view(ring.table.rows, ring.lanes)[: ring.head.oldest + ring.length].T.numpy()

    values = values.where(links.mask.reshape(-1), float("nan"))
    end = ring.head.oldest + ring.length
    head = None if view.store is None else end if end <= ring.table.rows else end - ring.table.rows
    arrays = {name: laid_out(x, False) for name, x in layers.items()}
    return _Picture(show(path), laid_out(values, float("nan")), arrays, head)


def _selection(view: View, k: int | None) -> torch.Tensor:
    """Returns a bool for each step, which is True if it is marked as one of the top K."""
    ring, store = view.ring, view.store
    chosen = torch.zeros(ring.size, dtype=torch.bool, device=ring.device)
    sampler = view.sampler if isinstance(view.sampler, TopKAdvantageSampler) else None
    try:
        if k is not None:
            allowed = ring.usable() if store is None else drawable_steps(store, ring, "skip")
            chosen[top_steps(ring, allowed, k)] = True
        elif store and sampler is not None and ring.table.has(path_of(ring.keys, "advantage")):
            chosen[selected_by(sampler, store, ring)] = True
    except NothingToDraw:  # Mark nothing. The picture shows the unscored steps that caused this.
        pass
    return chosen


def _draw(ax: Axes, picture: _Picture) -> None:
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
    ax.figure.colorbar(ax.imshow(values, **colours, **cells), ax=ax, pad=0.01).set_label(
        picture.label, parse_math=False
    )

    handles: list[object] = []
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
            style: dict[str, Any] = {
                "markersize": size * scale,
                "markerfacecolor": fill,
                "markeredgewidth": 0.7,
            }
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
