"""Keeps pickles opening. A pickle names each class by its module, and modules have moved.

The tables here lead from the names in earlier releases' pickles to today's. Since version 0.3, a
public class is saved under ``torchrl_traj`` itself, so it can move without an entry here.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from torch import Tensor
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import Sampler

from torchrl_traj.buffer.subset import SubsetBehaviour, taken_again
from torchrl_traj.saving.state import State
from torchrl_traj.store.view import own_store

# Each key is a module of an earlier release, and its value is the module that has its contents.
_MOVED = {
    "advantages._gae": "advantages",
    "advantages._vtrace": "advantages",
    "buffer._buffer": "buffer.buffer",
    "buffer._construction": "buffer.buffer",
    "buffer._epochs": "buffer.loader",
    "buffer._members": "mixing.member",
    "buffer._mixed": "mixing.mix",
    "buffer._subset": "buffer.subset",
    "buffer._trajectories": "buffer.contents",
    "datasets.subset": "buffer.subset",
    "datasets.tables": "datasets.episode_table",
    "functional._estimators": "functional",
    "goals._goal": "goals.goal",
    "inspection._describe": "inspection.describe",
    "inspection._episodes": "datasets.episode_table",
    "inspection._plot": "inspection.plot",
    "inspection._statistics": "datasets.statistics",
    "kernels._ring": "kernels.operands",
    "recording._recorder": "recorder",
    "samplers._custom": "samplers.custom",
    "samplers._prioritized": "samplers.prioritized",
    "samplers._slices": "samplers.slices",
    "samplers._steps": "samplers.steps",
    "samplers._topk": "samplers.topk",
    "schema._keys": "keys",
    "scoring._refresh": "scoring.refresh",
    "store._stock": "store.stock",
    "timeline._streams": "ring.windows",
    "transforms._estimators": "transforms",
    "transforms._rho": "transforms",
    "transforms._standardize": "transforms",
    "windows._env": "windows.acting",
    "windows._future": "windows.ahead",
    "windows._history": "windows.history",
    "windows._nstep": "windows.ahead",
    "windows._online": "windows.acting",
    "windows._window": "windows.history",
    "buffer._loader": "buffer.loader",
    "ring._keys": "keys",
    "ring._scores": "store.stock",
    "windows._streams": "ring.windows",
}
# These names have changed, or have gone to another module than their neighbours did.
_RENAMED = {
    "buffer._loader._Request": "buffer.loader._Wanted",
    "buffer._loader._Moment": "migrations._Cache",
    "buffer._loader._Selection": "migrations._Cache",
    "buffer._subset._rebuilt": "migrations._subset_of_third_release",
    "datasets.tables.statistics": "datasets.statistics.statistics",
    "ring._scores.Ledger": "store.stock.StockStore",
    "windows._streams.Window": "windows.history.Window",
}


class _Cache:
    """Stands in for a cached value in an old pickle. Its owner computes the value again."""

    def __new__(cls, *fields: object) -> _Cache:
        return super().__new__(cls)


class _Released(ModuleType):
    """Stands in for a module of an earlier release, and finds each name in today's modules."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        old = self.__name__.removeprefix("torchrl_traj.")
        module, _, name = _RENAMED.get(f"{old}.{name}", f"{_MOVED[old]}.{name}").rpartition(".")
        return getattr(importlib.import_module(f"torchrl_traj.{module}"), name)


def save_under(package: str, names: list[str]) -> None:
    """Makes pickles name these classes by the package that exports them, and not by their files."""
    for name in names:
        if isinstance(exported := getattr(sys.modules[package], name), type):
            exported.__module__ = package


def serve_released_names() -> None:
    """Makes the modules of earlier releases importable, as ``pickle`` needs them to be."""
    for old in _MOVED:
        sys.modules[f"torchrl_traj.{old}"] = _Released(f"torchrl_traj.{old}")


def _subset_of_third_release(
    kind: type[SubsetBehaviour],
    parent: ReplayBuffer,
    rows: Tensor,
    sampler: Sampler,
    options: State,
) -> ReplayBuffer:
    """Rebuilds a subset of that release, whose ``rows`` counted episodes lane by lane."""
    ring = own_store(parent).ring(one_step=True)
    first, _ = ring.segments()
    lane_by_lane = (first % ring.lanes).argsort(stable=True).cpu()
    return taken_again(kind, parent, lane_by_lane[rows], sampler, options)
