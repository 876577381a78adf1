"""Plain PyTorch: the reference for the other back ends, and the fallback on any device."""

from torchrl_traj.kernels.plain._draw import Drawer, Windows, all_windows
from torchrl_traj.kernels.plain._lottery import Weigher
from torchrl_traj.kernels.plain._read import (
    Reader,
    coordinates,
    discounted,
    indexable,
    with_finite_padding,
)
from torchrl_traj.kernels.plain._rule import (
    Links,
    awaiting,
    cells_of,
    ended_any,
    endings,
    episode_starts,
    linked_behind,
    links,
    links_and_usable,
    positions,
    renumbered,
    stops,
)
from torchrl_traj.kernels.plain._scan import ratio, ratio_solver, solve
from torchrl_traj.kernels.plain._write import Writer, fill_rows, mark_starts, waiting_after

__all__ = [
    "Drawer",
    "Links",
    "Reader",
    "Weigher",
    "Windows",
    "Writer",
    "all_windows",
    "awaiting",
    "cells_of",
    "coordinates",
    "discounted",
    "ended_any",
    "endings",
    "episode_starts",
    "fill_rows",
    "indexable",
    "linked_behind",
    "links",
    "links_and_usable",
    "mark_starts",
    "positions",
    "ratio",
    "ratio_solver",
    "renumbered",
    "solve",
    "stops",
    "waiting_after",
    "with_finite_padding",
]
