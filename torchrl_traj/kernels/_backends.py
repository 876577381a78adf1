"""Choosing a back end, and falling back to plain PyTorch when a compiler does not work."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import torch

from torchrl_traj._checks import is_shortage, one_of

Result = TypeVar("Result")

_VARIABLE = "TORCHRL_TRAJ_BACKEND"
_PACKAGES = {"torch": "plain", "numba": "cpu", "triton": "gpu"}
_NATIVE = {"cpu": "numba", "cuda": "triton"}
_broken: set[str] = set()


def backend_setting() -> str | None:
    """The back end that the user has forced, if any. Cached plans depend on it."""
    return os.environ.get(_VARIABLE)


def on_backend(device: torch.device, job: str, prepare: Callable[[ModuleType], Result]) -> Result:
    """``prepare(module)``, with the module that does ``job`` on the best back end for ``device``.

    ``prepare`` compiles what it needs, and changes nothing. If it fails, that back end is given up
    with one warning, and plain PyTorch serves from then on.
    """
    native, forced = _NATIVE.get(device.type, "torch"), backend_setting()
    name = one_of(_VARIABLE, forced, tuple(_PACKAGES)) if forced else native
    interpreted = name == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET")
    if name not in (native, "torch") and not interpreted:
        raise RuntimeError(f"{_VARIABLE}={name} cannot run on {device} tensors. Unset it.")
    if name != "torch" and (forced or name not in _broken):
        try:
            return prepare(_module(name, job))
        except Exception as error:  # A compiler that is broken may raise anything.
            if is_shortage(error):
                raise
            if forced:
                raise RuntimeError(
                    f"{_VARIABLE}={name}, but that back end does not work here ({error!r}). "
                    f"Install {name}, or unset the variable."
                ) from error
            _broken.add(name)
            warnings.warn(
                f"The {name} back end does not work here ({error!r}); using slower plain PyTorch.",
                stacklevel=1,
            )
    return prepare(_module("torch", job))


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded on this thread's stream."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def runs_ahead(device: torch.device) -> bool:
    """Whether the host would have to wait to look at a number there.

    CPU tensors count too while the Triton back end is forced on them, so that tests without a GPU
    take a GPU's path.
    """
    return device.type != "cpu" or backend_setting() == "triton"


def _module(name: str, job: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{_PACKAGES[name]}._{job}")


def is_bare_memory(x: object) -> bool:
    """False for a tensor whose operations PyTorch must see, so that no kernel may read it."""
    if not isinstance(x, torch.Tensor):
        return True
    wrapped = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (
        wrapped or x.requires_grad or x.is_meta or torch._C._are_functorch_transforms_active()
    )
