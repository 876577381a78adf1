"""The places at which released pickles look for classes that have since moved."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

# Old module, then old name, to the module and name of today.
_MOVED = {
    "ring": {},
    "ring._keys": {
        "Keys": ("schema._keys", "Keys"),
        "_DefaultName": ("schema._keys", "_DefaultName"),
        "_DefaultPath": ("schema._keys", "_DefaultPath"),
    },
    "windows._streams": {
        "Stream": ("timeline._streams", "Stream"),
        "Window": ("windows._window", "Window"),
    },
    "buffer._loader": {
        "Loader": ("buffer._epochs", "Loader"),
        "_Request": ("buffer._epochs", "_Wanted"),
        "_Moment": ("checkpoint.migrations", "_Cache"),
        "_Selection": ("checkpoint.migrations", "_Cache"),
    },
    "ring._scores": {"Ledger": ("store._stock", "StockStore")},
}


class _Cache:
    """Stands in for a saved value that is now worked out anew."""

    def __new__(cls, *fields: object) -> _Cache:
        return super().__new__(cls)


def serve_released_names() -> None:
    for old, names in _MOVED.items():
        module = sys.modules[f"torchrl_traj.{old}"] = ModuleType(f"torchrl_traj.{old}")
        for name, (new, new_name) in names.items():
            setattr(module, name, getattr(importlib.import_module(f"torchrl_traj.{new}"), new_name))
