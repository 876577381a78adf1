"""Checks on data that joins earlier data: the same keys, shapes, and no lossy dtype."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.schema._columns import Leaves
from torchrl_traj.schema._keys import Key, Path, as_path, show


def tensors_of(
    values: Mapping[Key, object] | Mapping[str, object] | Mapping[Path, object],
    known: Mapping[Path, Tensor],
    prefix: Path = (),
) -> Leaves:
    """Tensors, arrays, lists and nested mappings of them, as tensors that may share their memory.

    Lists have no dtype of their own, so they take that of a ``known`` tensor where it fits.
    """
    leaves: Leaves = {}
    for name, value in values.items():
        path = (*prefix, name) if type(name) is str else prefix + as_path(name)
        if isinstance(value, Tensor):
            leaves[path] = value
        elif isinstance(value, (dict, TensorDictBase, Mapping)):
            leaves |= tensors_of(value, known, path)
        elif value is not None:
            leaves[path] = _converted(path, value, known.get(path))
    return leaves


def _converted(path: Path, value: object, like: Tensor | None) -> Tensor:
    try:
        if isinstance(value, np.ndarray):
            direct = value.flags.writeable and value.flags.c_contiguous
            return torch.from_numpy(value if direct else value.copy())
        if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
            return torch.stack(list(value))
        if isinstance(value, (list, tuple)) and value and isinstance(value[0], np.ndarray):
            return torch.from_numpy(np.stack(value))
        if like is not None and like.is_floating_point():
            return torch.as_tensor(value, dtype=like.dtype)
        tensor = torch.as_tensor(value)
        if like is not None and not tensor.is_floating_point():
            narrowed = tensor.to(like.dtype)
            return narrowed if (narrowed.to(tensor.dtype) == tensor).all() else tensor
        return tensor
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{show(path)} must be a tensor, a numeric array or an even list of numbers, got "
            f"{type(value).__name__}: {error}"
        ) from error


def _lossless(source: torch.dtype, target: torch.dtype) -> bool:
    if source is torch.bool:
        return True
    if target.is_floating_point and not source.is_floating_point and not source.is_complex:
        return torch.iinfo(source).max * torch.finfo(target).eps <= 2
    return torch.promote_types(source, target) is target


def check_fits(path: Path, new: Tensor, old: Tensor, new_dims: int, old_dims: int = 1) -> None:
    """``new`` must fit where ``old`` is, past their leading ``*_dims``."""
    if new.shape[new_dims:] != old.shape[old_dims:]:
        raise ValueError(
            f"{show(path)} has shape {list(new.shape[new_dims:])} a step, but earlier steps have "
            f"{list(old.shape[old_dims:])}. Reshape it to match them."
        )
    check_dtype(path, new, old)


def check_dtype(path: Path, new: Tensor, old: Tensor) -> None:
    if new.dtype is not old.dtype and not _lossless(new.dtype, old.dtype):
        raise ValueError(
            f"{show(path)} is {new.dtype}, but earlier steps are {old.dtype}, which cannot hold it "
            f"exactly. Convert it with .to({old.dtype}), or store {new.dtype} from the start."
        )


def check_keys(
    new: Collection[Path], old: Collection[Path], optional: Collection[Path] = ()
) -> None:
    """``new`` must be ``old``, but for ``optional`` keys that it may lack."""
    added = [show(path) for path in new if path not in old]
    lacking = [show(path) for path in old if path not in new and path not in optional]
    if added or lacking:
        faults = [f"has {', '.join(added)}, which earlier steps lack"] if added else []
        faults += [f"lacks {', '.join(lacking)}, which earlier steps have"] if lacking else []
        raise ValueError(f"The data {', and '.join(faults)}. Give the same keys every time.")
